"""The joint posterior of a mixed model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.bayes import levels as by_level
from mlmshrink.bayes import predictive as by_row
from mlmshrink.bayes.draws import Draws, tree_name
from mlmshrink.bayes.sample import Sample
from mlmshrink.confidence import percentiles
from mlmshrink.effects import variance
from mlmshrink.effects.predict import Random, chosen_factors
from mlmshrink.effects.response_scale import on_response_scale
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.state import Fitted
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
        self, sampler: Callable[..., Sample], fit: Fitted, draws: int, chains: int,
        prior: Mapping[str, Any] | None, seed: Any,
    ) -> None:  # fmt: skip
        require_count("draws", draws)
        require_count("chains", chains)
        width = 10 * fit.n_parameters + 5 * fit.problem.layout.n_columns**2
        require_memory(8 * draws * chains * width, f"A sample of {draws:,} draws", "Take fewer.")
        self._fit, self._sample = (
            fit,
            sampler(fit, draws, chains, prior, np.random.default_rng(seed)),
        )
        super().__init__(self._sample.table(), chains, self._sample.diverged)

    def icc(self, alpha: float = 0.05, *, at: Any = None) -> pd.DataFrame:
        """The posterior means of the fit's ``icc()`` table, and credible intervals for ``icc``."""
        self._warn_unless_mixed()
        fit, (squares, strata) = self._fit, variance.rows_at(self._fit, at)
        residual = self._sample.residual_variances(strata)
        each = variance.batch_icc(fit, squares, self._sample.roots, residual)
        index = variance.factor_index(fit)
        table = pd.DataFrame({name: values.mean(axis=0) for name, values in each.items()}, index)
        return table.join(percentiles(pd.DataFrame(each["icc"], columns=index), alpha))

    def shrinkage(
        self,
        factor: str | None = None,
        term: str | None = None,
        alpha: float = 0.05,
        *,
        which: str = "linear",
    ) -> pd.DataFrame:
        """The fit's ``shrinkage`` table, with the uncertainty of the variances in it.

        ``pooled``, ``shrunk`` and ``reliability`` are posterior means, ``se`` is the posterior sd
        of ``shrunk``, and ``lower, upper`` its credible interval. ``unpooled`` is taken at
        the mean of β. By default it is for the first factor's first effect. For a generalized
        model, ``which="mean"`` gives probabilities, rates or ratios, as in the fit's table.
        """
        self._warn_unless_mixed()
        effect, means = self._effect(factor, term), on_response_scale(which)
        table = by_level.shrinkage(self._sample, *effect, alpha)
        return self._sample.on_mean_scale(table, *effect, alpha) if means else table

    def poststratify(
        self,
        cells: Any,
        weights: Any = None,
        by: str | Sequence[str] | None = None,
        alpha: float = 0.05,
        *,
        random: Random = True,
        seed: Any = 0,
    ) -> pd.DataFrame:
        """The mean response of a population that is given as cells, or of its parts.

        Parameters
        ----------
        cells : table
            The model's predictors and grouping factors for each cell. A level that the fit has
            not seen gets a new effect in each draw, which all of its cells share.
        weights : str or array_like, optional
            The size of each cell. By default all are the same.
        by : str or list of str, optional
            The columns whose combinations each get a row. By default there is one for all cells.
        alpha : float
            The credible intervals have the level ``1 - alpha``.
        random : bool or list of str
            The factors whose levels keep their own effects. The others get new ones: one for each
            level, or for each cell if the table lacks that factor.
        seed : optional
            For the new effects.

        Returns
        -------
        DataFrame
            ``mean, sd, lower, upper`` of the weighted mean, which for a binomial response is a
            probability. An ordinal one has a row for the probability of each category.
        """
        self._warn_unless_mixed()
        return by_row.poststratify(self._sample, cells, weights, by, random, alpha, seed)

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
        return by_level.ranks(self._sample, *self._effect(factor, term), top, ascending, alpha)

    def ranef_draws(
        self, factor: str | None = None, levels: Sequence[Any] | None = None
    ) -> pd.DataFrame:
        """The random effects that go with each row of ``draws``, for all levels or for some.

        The columns are by term and then by level, so ``["Intercept"]`` picks one term.
        """
        f = self._fit.design.group_number(self._effect(factor, None)[0])
        group = self._fit.design.groups[f]
        chosen = group.levels[group.positions(levels)]
        values = by_level.effect_draws(self._sample, f, chosen)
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
        return by_row.predictive(self._sample, n, new, random, weights, seed)

    def to_datatree(self, random: Random = False, *, log_likelihood: bool = False) -> Any:
        """The draws as an ``xarray.DataTree`` for ArviZ. Needs xarray.

        The random effects of the factors in ``random`` are added, named like ``Days|Subject``.
        ``log_likelihood`` adds each fitted row's, given the random effects, for ArviZ's ``loo``.
        """
        variables, coordinates = {}, {}
        for f in chosen_factors(self._fit, random):
            group = self._fit.design.groups[f]
            factor, axis = group.name, tree_name(f"{group.name} level")
            nested = group.levels.nlevels > 1
            coordinates[axis] = np.asarray(group.levels.map(level_text) if nested else group.levels)
            values = by_level.effect_draws(self._sample, f, group.levels)
            for term, of_term in zip(group.columns, values.swapaxes(0, 1), strict=True):
                variables[f"{term}|{factor}"] = (
                    ("chain", "draw", axis),
                    of_term.reshape(*self._shape, -1),
                )
        tree = self._datatree(variables, coordinates)
        if log_likelihood:
            name, index = tree_name(self._fit.design.response_name), self._fit.rows.index
            name += "_" * (name in ("chain", "draw", "row"))
            values = by_row.log_likelihood(self._sample).reshape(*self._shape, -1)
            rows = np.asarray(index.map(level_text) if index.nlevels > 1 else index)
            axes = tree["sample_stats"].to_dataset().drop_vars("diverging").assign_coords(row=rows)
            tree["log_likelihood"] = axes.assign({name: (("chain", "draw", "row"), values)})
            observed = {name: ("row", self._fit.observed(self._fit.rows).copy())}
            tree["observed_data"] = axes.drop_vars(["chain", "draw"]).assign(observed)
        return tree

    def _effect(self, factor: str | None, term: str | None) -> tuple[str, str]:
        if not (design := self._fit.design).groups:
            raise ValueError("The model has no random term, and so no levels with effects.")
        group = design.groups[0 if factor is None else design.group_number(factor)]
        return group.name, group.columns[0] if term is None else term
