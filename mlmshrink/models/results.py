"""What the results of every mixed model have."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import IO, Any, ClassVar, Self, TypeVar

import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.bayes.posterior import Posterior
from mlmshrink.bayes.sample import Sample
from mlmshrink.effects import blups, shrinkage, variance
from mlmshrink.fitting.clusters import Clusters
from mlmshrink.fitting.lasting import without_rows
from mlmshrink.fitting.sandwich import with_sandwich
from mlmshrink.fitting.solve import solve
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference import simulation
from mlmshrink.inference.bootstrap import Bootstrap, bootstrap
from mlmshrink.inference.profile import Profile, icc_intervals
from mlmshrink.models import files, saved
from mlmshrink.models.base import PreparedModel
from mlmshrink.models.pictures import Pictures
from mlmshrink.models.report import Summary
from mlmshrink.models.robust import RobustErrors
from mlmshrink.models.rowwise import detached
from mlmshrink.models.summary import summarise
from mlmshrink.models.terms import TermTests

Results = TypeVar("Results", bound="MixedResults")


class MixedResults(TermTests, RobustErrors, Pictures):
    """A fitted mixed model. A generalized one's coefficients are on the scale of its link.

    It is read-only, and what it returns is a copy.
    """

    _sampler: ClassVar[type[Sample]]

    @property
    def fittedvalues(self) -> pd.Series:
        """The fitted mean of each row that was used, random effects included."""
        return self.predict()

    def variance_components(self) -> pd.DataFrame:
        """The variances and covariances of the random effects, and the residual variance.

        Returns
        -------
        DataFrame
            A row for each parameter, named like ``sd(Days|Subject)``, with the columns
            ``group, term, term2, variance, sd, corr``. A correlation's ``variance`` is the
            covariance of ``term`` and ``term2``.
        """
        return variance.variance_components(self._fit)

    def icc(self, alpha: float | None = None, *, at: Any = None) -> pd.DataFrame:
        """Intraclass correlations, with a row for each grouping factor.

        Parameters
        ----------
        alpha : float, optional
            Adds ``lower, upper``: the interval of the level ``1 - alpha`` for ``icc``, from the
            profile of the REML criterion, or of a generalized model's deviance.
        at : dict or table, optional
            Values of the random slopes' variables, such as ``{"Days": 0}``. By default each
            variance is its mean over the fitted rows. It may also name a level of ``variance_by``.

        Returns
        -------
        DataFrame
            ``variance`` is what the factor adds to a row, and ``share`` its part of the total.
            ``icc`` is the correlation of two rows in one group, so it includes the share of every
            factor that this one is nested in, and is NaN for a factor with a level for each row.
            With weights, the residual variance is its mean
            over the rows. A generalized model's is that on the scale of the link, such as π²/3
            for the logit; the manual's page on families has each. Only the factors of the mean's
            formula have a share, and extra zeros are left out.
        """
        table = variance.icc(self._fit, at)
        return table if alpha is None else table.join(icc_intervals(self._fit, at, alpha))

    def r2(self) -> pd.Series:
        """The share of the variance that the model explains (Nakagawa and Schielzeth; Johnson).

        ``marginal`` is that of the fixed effects, and ``conditional`` adds the random ones.
        A factor with a level for each row counts as residual variance.
        """
        return variance.r2(self._fit)

    def ranef(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, the predicted random effects (BLUPs), with a row for each level."""
        return blups.ranef(self._fit)

    def coef(self) -> dict[str, pd.DataFrame]:
        """By grouping factor, each level's coefficients: the fixed effects plus its BLUPs."""
        return blups.coef(self._fit)

    def ranef_cov(self) -> dict[str, Floats]:
        """By grouping factor, lme4's ``condVar``: levels × k × k, in the order of `ranef`.

        These covariances are conditional on the estimated fixed effects and variances.
        """
        return blups.ranef_cov(self._fit)

    def shrinkage(self, factor: str, term: str = "Intercept", alpha: float = 0.05) -> pd.DataFrame:
        """How far each level's coefficient was pulled towards the pooled one.

        Parameters
        ----------
        factor : str
            A grouping factor.
        term : str
            One of its random effects.
        alpha : float
            The intervals have the level ``1 - alpha``.

        Returns
        -------
        DataFrame
            A row for each level: its rows ``n``; its own estimate ``unpooled``, or NaN if its
            rows cannot give one; ``pooled``, what the fixed effects say of it, group-level
            predictors included; the compromise ``shrunk``; ``reliability``, the share of the
            effect's variance that the data removes; and ``se, lower, upper``, which include the
            uncertainty of the fixed effects and of the variances.
        """
        return shrinkage.shrinkage(self._fit, factor, term, alpha)

    def profile(self, parameters: str | Sequence[str] | None = None) -> Profile:
        """The profile of the ML deviance for each parameter, or for those that are named.

        Returns
        -------
        Profile
            With ``conf_int(alpha)``, ``table()`` and ``plot()``.
        """
        self._fit.require_nonrobust("A profile")
        return Profile(self._fit, parameters)

    def simulate(
        self,
        n: int = 1,
        *,
        new: Any = None,
        params: Mapping[str, float] | None = None,
        weights: Any = None,
        seed: Any = None,
    ) -> pd.DataFrame:
        """Draw ``n`` new responses, one in each column, with new random effects.

        They are on the scale of the formula's left side: successes for ``cbind``, and 0 or 1 for
        two labels. An ordinal response gets its own labels or numbers.

        Parameters
        ----------
        n : int
        new : table, optional
            Rows to draw for in place of the fitted ones, with any levels of the grouping factors.
        params : dict, optional
            Values in place of some estimates, named as in `profile`.
        weights : str or array_like, optional
            Those of the new rows, if the fit has any.
        seed : optional
            Anything that ``numpy.random.default_rng`` takes.
        """
        return detached(simulation.simulate(self._fit, n, seed, new, params, weights))

    def refit(self, y: Any) -> Self:
        """Fit the same design to a new response.

        Parameters
        ----------
        y : array_like
            On the scale of the formula's left side, for the fitted rows or for all of the table's.
        """
        fit = solve(self._fit.with_response(simulation.new_response(self._fit, y)))
        if (old := self._fit.sandwich) and old.codes is not None:
            fit = with_sandwich(fit, Clusters(old.name, old.codes), old.kind)
        return results_of(type(self), type(self.model), fit)

    def bootstrap(
        self,
        n: int = 1000,
        statistic: Callable[[Self], Any] | None = None,
        *,
        seed: Any = None,
        n_jobs: int = 1,
    ) -> Bootstrap:
        """A parametric bootstrap: fit the model to each of the responses of `simulate`.

        Parameters
        ----------
        n : int
            The number of replicates.
        statistic : callable, optional
            Takes a replicate's results and returns a number, a sequence, a dict or a Series.
            By default, all parameters are kept. Each replicate has new groups, so for the interval
            of a particular group use `sample`.
        seed : optional
            Anything that ``numpy.random.default_rng`` takes. The draws do not depend on ``n_jobs``.
        n_jobs : int
            The number of joblib workers.

        Returns
        -------
        Bootstrap
            With ``draws``, ``failed``, ``conf_int(alpha)``, ``summary()`` and ``icc()``.
        """
        self._fit.require_nonrobust("The parametric bootstrap")
        if statistic is None:
            return bootstrap(self._fit, n, None, seed, n_jobs)
        wrap = partial(results_of, type(self), type(self.model))
        return bootstrap(self._fit, n, lambda fit: statistic(wrap(fit)), seed, n_jobs)

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        prior: Mapping[str, Any] | None = None,
        *,
        seed: Any = None,
    ) -> Posterior:
        """Sample the joint posterior of all parameters and random effects.

        Parameters
        ----------
        draws, chains : int
            Each chain keeps ``draws`` draws after its warm-up.
        prior : dict, optional
            By a parameter's name, or by "fixed", "sd" or "cor" for all of that kind: a frozen
            ``scipy.stats.norm`` for a fixed effect, any frozen continuous distribution for an sd
            or "sigma", and `mlmshrink.bayes.LKJ` for a term's correlations. The defaults are flat,
            half-Student-t(3) on the scale of the data, and LKJ(1). With a residual structure, each
            stratum's sd has the prior of "sigma", and "rho" or "range" takes any distribution.
            A generalized model's coefficients have wide normal defaults on the scale of the link,
            and a parameter of its family, such as "theta", takes any distribution.
        seed : optional
            Anything that ``numpy.random.default_rng`` takes.

        Returns
        -------
        Posterior
            With ``draws``, ``summary()``, ``conf_int()``, ``icc()``, ``shrinkage()``, ``ranks()``,
            ``ranef_draws()``, ``simulate()``, ``poststratify()``, ``to_datatree()`` and plots.
        """
        self._fit.require_nonrobust("The posterior")
        return Posterior(self._sampler, self._fit, draws, chains, prior, seed)

    def summary(self, alpha: float | None = None) -> Summary:
        """The fit in lmer's layout, with ``as_text()``, ``as_html()`` and ``as_latex()``.

        ``alpha`` adds the fixed effects' confidence intervals of the level ``1 - alpha``.
        A generalized model's summary checks the dispersion and the zeros, and warns of a fault.
        """
        notes = self._summary_notes()
        return summarise(self._fit, self.coef_table, lambda: self.resid_pearson, alpha, notes)

    def _summary_notes(self) -> list[str]:
        return []

    def remove_data(self) -> None:
        """Forget the rows. Only their sums by level and by pair of levels remain."""
        self._fit = without_rows(self._fit)
        self._model = self.model.of(self._fit.with_options())

    def save(self, fname: str | PathLike[str] | IO[bytes], remove_data: bool = False) -> None:
        """Write the fit for `mlmshrink.load`. If that fails, an existing file stays as it was.

        Parameters
        ----------
        fname : path or binary file
        remove_data : bool
            Leave the rows out of the file. The fit in memory keeps them.
        """
        fit = without_rows(self._fit) if remove_data else self._fit
        files.write(saved.Pickled(fit), fname)

    def __reduce__(self) -> tuple[Any, ...]:
        return saved.Pickled(self._fit).__reduce__()

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        return f"<{self._fit.title} mixed model {self.model.formula!r}, fitted by {self.method}>"


def results_of(results: type[Results], model: type[PreparedModel], fit: Fitted) -> Results:
    """A fit as the results of one of these classes."""
    return results(model.of(fit.with_options()), fit)
