"""Estimated marginal means and their pairwise differences, as emmeans defines them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.multitest import multipletests

from mlmshrink.arrays import Floats
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.apply import new_rows
from mlmshrink.formula.design import Design
from mlmshrink.formula.table import Table
from mlmshrink.inference import tukey, wald
from mlmshrink.inference.denominator import Denominator
from mlmshrink.limits import require_memory
from mlmshrink.notices import examples, warn

Names = str | Sequence[str] | None
_ADJUSTMENTS = ("tukey", "holm", "bonferroni", "none")


@dataclass(frozen=True)
class Grid:
    """The cells of some factors within those of ``by``, and each one's mean row of [X offset]."""

    factors: pd.MultiIndex
    by: pd.MultiIndex | None
    rows: Floats

    @classmethod
    def of(cls, fit: Fitted, factors: Names, by: Names, at: Mapping[str, Any] | None) -> "Grid":
        """Average each term over the levels of its other factors, with equal weights."""
        values = dict(fit.design.typical)
        for name, chosen in (at or {}).items():
            if not np.size(chosen):
                raise ValueError(f"at= has no value for {name!r}.")
            values[_column(fit, name)] = pd.Index(np.atleast_1d(chosen))
        inner, outer = ([_column(fit, name) for name in _listed(names)] for names in (factors, by))
        if not inner or len({*inner, *outer}) < len(inner + outer):
            raise ValueError("Name at least one factor, and none twice, counting those in by=.")

        # A group mean follows its groups only where they are a fixed factor too.
        design = fit.design.in_average_group(
            [n for n, v in fit.design.typical.items() if len(v) > 1]
        )
        places = defaultdict(list)
        pieces = [
            (design.fixed.terms[t][0], place) for t, place in design.fixed.term_columns.items()
        ]
        for codes, place in [*pieces, (design.offsets, slice(-1, None))]:
            used = {
                name
                for code in codes
                for name in design.variables[code].expression.columns.values()
            }
            others = [
                n for n in values if n in used and n not in inner + outer and len(values[n]) > 1
            ]
            places[tuple(others)].append(place)
        cells = math.prod(len(values[name]) for name in inner + outer)
        rows = np.empty((0, 0))
        for averaged, cell_places in places.items():
            means = _evaluate(design, values, [*outer, *inner, *averaged]).reshape(
                cells, -1, len(design.fixed.names) + 1
            )
            rows = rows if rows.size else np.empty_like(means[:, 0])
            for place in cell_places:
                rows[:, place] = means[:, :, place].mean(axis=1)
        shown = values | _level_labels(fit, [*_listed(factors), *_listed(by)], values)
        return cls(_cells(shown, inner), _cells(shown, outer) if outer else None, rows)

    def index(self, inner: pd.Index) -> pd.Index:
        """Labels for rows that run through ``inner`` within each cell of ``by``."""
        frame = inner.to_frame(index=False)
        if self.by is not None:
            frame = self.by.to_frame(index=False).merge(frame, how="cross")
        return (
            pd.Index(frame.iloc[:, 0]) if frame.shape[1] == 1 else pd.MultiIndex.from_frame(frame)
        )


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _column(fit: Fitted, name: str) -> str:
    """The column behind a name, which may also be a term's, such as ``C(dose)``."""
    design = fit.design
    spelt = {
        variable.expression.name: next(iter(variable.expression.columns.values()))
        for variable in design.variables.values()
        if len(variable.expression.columns) == 1
    }
    column = name if name in design.typical else spelt.get(name)
    if column not in design.typical:
        raise ValueError(
            f"{name!r} is not among the fixed terms' columns: {examples(design.typical, 12)}."
        )
    return column


def _level_labels(
    fit: Fitted, names: list[str], values: dict[str, pd.Index]
) -> dict[str, pd.Index]:
    """A factor such as ``C(x > 2)`` shows its own levels, not the x that stands for each."""
    labels = {}
    for variable in fit.design.variables.values():
        if variable.expression.name in names and variable.levels is not None:
            column = _column(fit, variable.expression.name)
            if values[column] is fit.design.typical[column] and len(values[column]) == len(
                variable.levels
            ):
                labels[column] = variable.levels
    return labels


def _cells(values: dict[str, pd.Index], names: list[str]) -> pd.MultiIndex:
    return pd.MultiIndex.from_product([values[name] for name in names], names=names)


def _evaluate(design: Design, values: dict[str, pd.Index], varied: list[str]) -> Floats:
    """[X offset] for all combinations of some columns, with the others at their first values."""
    count = math.prod(len(values[name]) for name in varied)
    size = 24 * count * (len(design.fixed.names) + len(values))
    require_memory(size, f"A grid of {count:,} cells", "Ask for fewer factors.")
    cells = _cells(values, varied)
    table = {
        name: cells.get_level_values(name) if name in varied else options[:1].repeat(count)
        for name, options in values.items()
    }
    rows, complete = new_rows(design, Table(pd.DataFrame(table)), [], fixed=True)
    if not complete.all():
        raise ValueError("at= must not hold missing values.")
    return np.vstack([rows.build(design.fixed, slice(0, count)), rows.offset(design)]).T


def _table(
    fit: Fitted, rows: Floats, index: pd.Index, denominator: Denominator, alpha: float
) -> pd.DataFrame:
    contrasts = rows[:, fit.problem.kept]
    estimate, se = wald.estimates_of(fit, contrasts, denominator.cov_root)
    table = wald.t_table(
        estimate + rows[:, -1], np.where(se, se, np.nan), denominator.df(contrasts), alpha, index
    )
    if (unknown := ~fit.problem.estimable(rows[:, :-1])).any():
        table.iloc[unknown] = np.nan
        table.attrs["reason"] = (
            f"{examples(index[unknown].tolist())} cannot be estimated, because of empty cells or "
            f"aliased columns: {examples(fit.aliased)}."
        )
        warn(table.attrs["reason"])
    return table


def marginal_means(fit: Fitted, grid: Grid, denominator: Denominator, alpha: float) -> pd.DataFrame:
    """The columns of ``coef_table`` for each cell."""
    return _table(fit, grid.rows, grid.index(grid.factors), denominator, alpha)


def pairwise(
    fit: Fitted,
    grid: Grid,
    denominator: Denominator,
    alpha: float,
    adjust: str | None,
    sign: str = "-",
) -> pd.DataFrame:
    """The same for the difference of each pair, adjusted within each cell of ``by``."""
    if (adjust := str(adjust).lower()) not in _ADJUSTMENTS:
        raise ValueError(f"adjust must be one of {_ADJUSTMENTS}, not {adjust!r}.")
    count = len(grid.factors)
    if count < 2:
        name = grid.factors.names[0]
        raise ValueError(f"{name!r} is held at one value. Give several: at={{{name!r}: [...]}}.")
    require_memory(16.0 * count * grid.rows.size, f"Comparing {count:,} means", "Ask for fewer.")
    first, second = np.triu_indices(count, 1)
    means = grid.rows.reshape(-1, count, grid.rows.shape[1])
    differences = means[:, first] - means[:, second]
    differences *= np.abs(differences) > 1e-13 * np.abs(means[:, first])
    labels = [" ".join(map(str, cell)) for cell in grid.factors]
    index = grid.index(
        pd.Index([f"{a} {sign} {b}" for a, b in combinations(labels, 2)], name="contrast")
    )
    table = _table(fit, differences.reshape(len(index), -1), index, denominator, alpha)

    values = table.to_numpy(copy=True)
    for family in values.reshape(len(means), len(first), -1) if adjust != "none" else ():
        if (known := np.isfinite(family[:, 3])).sum() > 1:
            estimate, se, df, t, p, _, _ = family[known].T
            p, critical = _adjusted(adjust, t, df, p, alpha)
            family[known, 4:] = np.column_stack(
                [p, estimate - critical * se, estimate + critical * se]
            )
    table.iloc[:] = values
    return table


def _adjusted(adjust: str, t: Floats, df: Floats, p: Floats, alpha: float) -> tuple[Floats, Floats]:
    """The p-values and critical values. Holm's method has no intervals, so it gets Bonferroni's."""
    if adjust != "tukey":
        return multipletests(p, method=adjust)[1], special.stdtrit(df, 1 - alpha / (2 * len(p)))
    means = (1 + (1 + 8 * len(p)) ** 0.5) / 2
    return tukey.range_sf(np.abs(t) * 2**0.5, means, df), tukey.range_isf(alpha, means, df) / 2**0.5
