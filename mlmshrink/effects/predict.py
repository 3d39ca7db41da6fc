"""Fitted values and predictions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.effects.strata import strata_of, stratum_ratios
from mlmshrink.engine.rows.members import touches
from mlmshrink.fitting.neighbours import Neighbours
from mlmshrink.fitting.residual_cov import positions_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.apply import codes_in_table, known_levels, new_rows
from mlmshrink.formula.design import Rows
from mlmshrink.formula.frame import precision_weights
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples, warn

Random = bool | str | Sequence[str]


@dataclass(frozen=True)
class Target:
    """The rows to predict, which of the table's rows they are, and the factors to include."""

    table: Table
    rows: Rows
    complete: Flags
    factors: list[int]

    @classmethod
    def of(cls, fit: Fitted, new: Any, random: Random, *, all_slopes: bool = False) -> "Target":
        """Read a table, or without one take the fitted rows."""
        factors, groups = chosen_factors(fit, random), fit.design.groups
        if new is None:
            table = Table(pd.DataFrame(index=fit.rows.index))
            return cls(table, fit.rows, np.ones(len(table), bool), factors)
        table, used = Table(new), [groups[f] for f in factors]
        rows, complete = new_rows(
            fit.design, table, groups if all_slopes else used, fixed=True, levels=used
        )
        return cls(table, rows, complete, factors)

    def mean(self, fit: Fitted) -> Floats:
        """The linear predictor of the complete rows, with NaN where it cannot be estimated."""
        values = self.predictor(fit, "mean")
        self.report_unknown(fit, values)
        return values

    def predictor(self, fit: Fitted, role: str) -> Floats:
        """The same for any formula, with finite stand-ins for infinite coefficients."""
        values = fit.linear_predictor(self.rows, self.factors, fit.formula_beta(role), role)
        fixed, basis = fit.design.of_role(role).fixed, fit.basis(role)
        if basis.null_space.size and self.rows is not fit.kept_rows:
            for chunk in self.rows.chunks(len(fixed.names)):
                values[chunk][~basis.estimable(self.rows.build(fixed, chunk).T)] = np.nan
        return values

    def report_unknown(self, fit: Fitted, values: Floats) -> None:
        """Say why some predictions are NaN."""
        if fit.aliased and (count := np.isnan(values).sum()):
            warn(
                f"{count:,} predictions are NaN, because they depend on columns that the "
                f"data could not estimate: {examples([*fit.aliased, *fit.separated])}."
            )

    def strata(self, fit: Fitted) -> Ints | None:
        """Each complete row's stratum, or -1 for a missing one, if the model and table have any."""
        if self.rows.positions:
            return positions_of(self.rows).strata
        strata = strata_of(fit, self.table)
        return None if strata is None else strata[self.complete]

    def inverse_weights(self, fit: Fitted, weights: Any) -> Floats:
        """Each complete row's residual variance over σ², by default the fitted rows' mean."""
        ratios = stratum_ratios(fit, self.strata(fit))
        if weights is not None:
            with np.errstate(divide="ignore"):
                return ratios / precision_weights(self.table, weights)[self.complete]
        if self.rows.weights is not None:
            return ratios / self.rows.weights
        return np.full(len(self.rows), ratios * fit.residual_cov.shares.sum())

    def forecast(self, fit: Fitted, weights: Any) -> Neighbours:
        """The fitted rows whose residuals say something of these rows'."""
        if self.rows is fit.kept_rows or len(self.factors) < len(fit.design.groups):
            raise ValueError("forecast=True needs a table of new rows, and all random effects.")
        if (columns := fit.design.residuals.strata_columns) and self.strata(fit) is None:
            raise ValueError(f"forecast=True needs the column {examples(columns)} too.")
        variances = self.inverse_weights(fit, weights)
        return fit.residual_cov.neighbours(fit.rows, self.table, self.complete, variances)

    def all_touches(self, fit: Fitted, f: int) -> list[tuple[Ints, Floats | float]]:
        """`all_codes` for each of a row's levels, with what multiplies that level's effects.

        Linked levels keep their numbers even where they get new effects, to stay linked.
        """
        group, sd = fit.design.groups[f], fit.design.groups[f].level_variance ** 0.5
        count, codes = len(group.levels), self.rows.codes.get(group.name)
        if group.linked and codes is None:
            codes = known_levels(fit.design, group, self.table, self.complete)
        if group.membership and codes is not None:
            each = [(np.where(c < 0, count - 1 - c, c), shares) for c, shares in touches(codes)]
        elif group.membership:
            each = [(count + np.arange(len(self.rows)), group.squared_shares**0.5)]
        else:
            each = [(self.all_codes(fit, f), 1.0)]
            if group.relation and codes is not None:
                each = [(np.where(codes < 0, each[0][0], codes), 1.0)]
        return [(c, shares * np.where(c < count, 1, sd)) for c, shares in each]

    def all_codes(self, fit: Fitted, f: int) -> Ints:
        """Each row's level, with those whose effects are not known numbered after the rest."""
        group = fit.design.groups[f]
        known = self.rows.codes[group.name] if f in self.factors else np.full(len(self.rows), -1)
        if self.rows is fit.kept_rows:
            codes = self.rows.codes[group.name]
        else:
            codes = codes_in_table(fit.design, group, self.table)[self.complete]
        return np.where(known < 0, len(group.levels) + codes, known)

    def spread(self, values: Floats) -> pd.Series:
        """Values of the complete rows on the table's index, with NaN for the other rows."""
        if len(values) < len(self.table):
            values, known = np.full(len(self.table), np.nan), values
            values[self.complete] = known
        return pd.Series(values, self.table.index, copy=False)


def predict(fit: Fitted, new: Any, random: Random, forecast: bool = False) -> pd.Series:
    """The mean response of a table's rows, or of the fitted ones."""
    target = Target.of(fit, new, random)
    mean = target.mean(fit)
    return target.spread(mean + carried_over(fit, target.forecast(fit, None)) if forecast else mean)


def carried_over(fit: Fitted, near: Neighbours) -> Floats:
    """The expected residuals of new rows."""
    return (near.weights * residuals(fit).to_numpy()[near.positions]).sum(axis=0)


def residuals(fit: Fitted) -> pd.Series:
    """The response less the fitted values."""
    fitted = fit.linear_predictor(fit.rows, fit.solution.layout.factors)
    return pd.Series(fit.rows.values[fit.design.response][0] - fitted, fit.rows.index, copy=False)


def pearson_residuals(fit: Fitted) -> pd.Series:
    """The residuals over their standard deviations in units of σ."""
    return residuals(fit) / np.sqrt(fit.residual_cov.variances(fit.rows))


def normalized_residuals(fit: Fitted) -> pd.Series:
    """The residuals with their variances and their correlation taken out."""
    (values,) = fit.residual_cov.root(fit.rows).whiten(residuals(fit).to_numpy()[None])
    values /= fit.solution.scale**0.5
    return pd.Series(values, fit.rows.index, copy=False)


def chosen_factors(fit: Fitted, random: Random) -> list[int]:
    """The positions of all factors, of none, or of the named ones."""
    if isinstance(random, bool | np.bool_):
        return list(fit.solution.layout.factors) if random else []
    if not isinstance(random, Iterable):
        raise ValueError(
            f"random must be True, False or a list of grouping factors, not {random!r:.60}."
        )
    names = [random] if isinstance(random, str) else random
    return sorted({fit.design.group_number(name) for name in names})
