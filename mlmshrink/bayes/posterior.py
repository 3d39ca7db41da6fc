"""The joint posterior of a linear mixed model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.bayes import levels as by_level
from mlmshrink.bayes.draws import Draws, tree_name
from mlmshrink.bayes.effects import EffectDraws
from mlmshrink.bayes.marginal import Marginal
from mlmshrink.bayes.predictive import predictive
from mlmshrink.bayes.priors import priors
from mlmshrink.bayes.sampler.chains import run_chains
from mlmshrink.bayes.structured import StructuredMarginal
from mlmshrink.confidence import percentiles
from mlmshrink.effects import parameters, variance
from mlmshrink.effects.predict import Random, chosen_factors
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.structured import StructuredFit
from mlmshrink.limits import require_count, require_memory
from mlmshrink.notices import level_text


class Posterior(Draws):
    """Draws of the fixed effects, the variance parameters and, on request, the random effects.

    Attributes
    ----------
    draws : DataFrame
        A row for each ``chain`` and ``draw``, and a column for each parameter.
    """

    @single_threaded_blas()
    def __init__(
        self, fit: Fitted, draws: int, chains: int, prior: Mapping[str, Any] | None, seed: Any
    ) -> None:
        require_count("draws", draws)
        require_count("chains", chains)
        width = 10 * fit.n_parameters + 5 * fit.problem.layout.n_columns**2
        require_memory(8 * draws * chains * width, f"A sample of {draws:,} draws", "Take fewer.")
        generator = np.random.default_rng(seed)
        with np.errstate(all="ignore"):
            chosen = priors(fit, prior)
            marginal = (
                StructuredMarginal(fit, chosen)
                if isinstance(fit, StructuredFit)
                else Marginal(fit, chosen)
            )
        positions, carried = run_chains(marginal, draws, chains, generator)
        self._fit, (self._beta, errors) = fit, np.hsplit(carried, 2)
        self._effects = EffectDraws(
            fit, marginal, positions, errors, int(generator.integers(2**62))
        )
        roots, scales = marginal.variances(positions)
        roots, residual = fit.problem.random_map @ roots, marginal.residual_params(positions)
        table = parameters.parameter_table(fit, self._beta, roots, scales, residual)
        super().__init__(table, chains)

    def icc(self, alpha: float = 0.05, *, at: Any = None) -> pd.DataFrame:
        """The posterior means of the fit's ``icc()`` table, and credible intervals for ``icc``."""
        self._warn_unless_mixed()
        fit, marginal, positions = self._fit, self._effects.marginal, self._effects.positions
        (roots, scales), (squares, strata) = (
            marginal.variances(positions),
            variance.rows_at(fit, at),
        )
        residual = scales * marginal.inverse_weights(positions, strata)
        each = variance.batch_icc(fit, squares, roots, residual)
        index = variance.factor_index(fit)
        table = pd.DataFrame({name: values.mean(axis=0) for name, values in each.items()}, index)
        return table.join(percentiles(pd.DataFrame(each["icc"], columns=index), alpha))

    def shrinkage(
        self, factor: str | None = None, term: str | None = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """The fit's ``shrinkage`` table, with the uncertainty of the variances in it.

        ``pooled``, ``shrunk`` and ``reliability`` are posterior means, ``se`` is the posterior sd
        of ``shrunk``, and ``lower, upper`` its credible interval. ``unpooled`` is taken at
        the mean of β. By default it is for the first factor's first effect.
        """
        self._warn_unless_mixed()
        return by_level.shrinkage(self._effects, self._beta, *self._effect(factor, term), alpha)

    def ranks(
        self,
        factor: str | None = None,
        term: str | None = None,
        top: int = 1,
        *,
        ascending: bool = False,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """A league table of a factor's levels, by one of their random effects.

        Parameters
        ----------
        factor, term : str, optional
            By default, the first factor and its first effect.
        top : int
            How many places count as the top.
        ascending : bool
            Give rank 1 to the lowest effect instead of the highest.
        alpha : float
            The intervals have at least the level ``1 - alpha``.

        Returns
        -------
        DataFrame
            A row for each level, best first: its rows ``n``, its mean ``rank``, that rank's
            interval ``lower, upper``, and the probability ``p_top`` of being in the top.
        """
        self._warn_unless_mixed()
        return by_level.ranks(self._effects, *self._effect(factor, term), top, ascending, alpha)

    def ranef_draws(
        self, factor: str | None = None, levels: Sequence[Any] | None = None
    ) -> pd.DataFrame:
        """The random effects that go with each row of ``draws``, for all levels or for some.

        The columns are by term and then by level, so ``["Intercept"]`` picks one term.
        """
        f = self._fit.design.group_number(self._effect(factor, None)[0])
        group = self._fit.design.groups[f]
        chosen = group.levels[group.positions(levels)]
        values = by_level.effect_draws(self._effects, f, chosen)
        parts = [
            pd.DataFrame(of_term, self._table.index, chosen) for of_term in values.swapaxes(0, 1)
        ]
        return pd.concat(parts, axis=1, keys=group.columns)

    def simulate(
        self,
        n: int = 100,
        new: Any = None,
        random: Random = True,
        *,
        weights: Any = None,
        seed: Any = None,
    ) -> pd.DataFrame:
        """Posterior predictive draws: ``n`` columns of new observations.

        Parameters
        ----------
        n : int
            Each column comes from one of the draws.
        new : table, optional
            By default, the rows that were fitted.
        random : bool or list of str
            The factors whose levels keep their own effects. The others' levels, and levels that
            the fit has not seen, get new ones.
        weights, seed
            As in the fit's ``get_prediction`` and ``simulate``.
        """
        return predictive(self._effects, self._beta, n, new, random, weights, seed)

    def to_datatree(self, random: Random = False) -> Any:
        """The draws as an ``xarray.DataTree`` for ArviZ. Needs xarray.

        The random effects of the factors in ``random`` are added, named like ``Days|Subject``.
        """
        variables, coordinates = {}, {}
        for f in chosen_factors(self._fit, random):
            group = self._fit.design.groups[f]
            factor, axis = group.name, tree_name(f"{group.name} level")
            nested = group.levels.nlevels > 1
            coordinates[axis] = np.asarray(group.levels.map(level_text) if nested else group.levels)
            values = by_level.effect_draws(self._effects, f, group.levels)
            for term, of_term in zip(group.columns, values.swapaxes(0, 1), strict=True):
                variables[f"{term}|{factor}"] = (
                    ("chain", "draw", axis),
                    of_term.reshape(*self._shape, -1),
                )
        return self._datatree(variables, coordinates)

    def _effect(self, factor: str | None, term: str | None) -> tuple[str, str]:
        if not (design := self._fit.design).groups:
            raise ValueError("The model has no random term, and so no levels with effects.")
        group = design.groups[0 if factor is None else design.group_number(factor)]
        return group.name, group.columns[0] if term is None else term
