"""Which terms, predictors, levels and rows a picture shows."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints, series_order
from mlmshrink.effects.group_level import pooled_contrasts
from mlmshrink.engine.rows.members import touches
from mlmshrink.fitting.residual_cov import positions_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Group, Variable

_ALL_ROWS, _SOME_ROWS = 200, 125
_ALL_LEVELS, _SOME_LEVELS = 24, 12


def _groups(fit: Fitted) -> list[Group]:
    if not fit.design.groups:
        raise ValueError("This model has no random effects to draw. Use plot_diagnostics().")
    return fit.design.groups


def terms(fit: Fitted, factor: str | None, term: Any) -> dict[str, list[str]]:
    """By factor, the random terms that were asked for. None stands for all."""
    groups = _groups(fit)
    if factor is not None:
        groups = [groups[fit.design.group_number(factor)]]
    available = {group.name: group.columns for group in groups}
    if term is None:
        return available
    wanted = list(term) if pd.api.types.is_list_like(term) else [term]
    found = {name: wanted for name, has in available.items() if all(t in has for t in wanted)}
    if not found or not wanted or len(set(wanted)) < len(wanted):
        raise ValueError(
            f"term={term!r} must name random effects of one factor, each once. "
            f"Choose from {available}."
        )
    return found


def constant_within(
    fit: Fitted, chosen: dict[str, list[str]], x: str | None
) -> dict[str, list[str]]:
    """Those of the chosen factors within which the predictor x is constant, or all if none is."""
    variables = fit.design.variables
    if x is None or len(chosen) == 1:
        return chosen
    named = [variables[code] for code in fit.rows.values if variables[code].expression.name == x]
    return {
        name: columns
        for name, columns in chosen.items()
        if any(level_values(fit, fit.design.group_number(name), v) is not None for v in named)
    } or chosen


def sloped_factor(fit: Fitted, factor: str | None) -> int:
    """The position of that factor, or of the first with a random slope, or of the first."""
    groups = [group for group in _groups(fit) if group.role == "mean"]
    if not groups or (factor is not None and fit.design.group_number(factor) >= len(groups)):
        raise ValueError("Lines are for the factors of the mean's formula. Use plot_shrinkage().")
    if factor is not None:
        return fit.design.group_number(factor)
    return int(np.argmax([group.columns != ["Intercept"] for group in groups]))


def columns_behind(fit: Fitted, code: str) -> list[Variable]:
    """The numeric columns that an expression uses, such as the x of ``poly(x, 2)``."""
    variables = fit.design.variables
    return [variables[c] for c in variables[code].expression.columns if c in fit.rows.values]


def level_values(fit: Fitted, f: int, variable: Variable) -> Floats | None:
    """Each level's numbers or code of a predictor, unless it varies within some level."""
    values, group = np.atleast_2d(fit.rows.values[variable.expression.code]), fit.design.groups[f]
    if group.linked:
        return None
    by_level = np.empty((len(values), len(group.levels)), values.dtype)
    by_level[:, fit.rows.codes[group.name]] = values
    gaps = np.abs(by_level[:, fit.rows.codes[group.name]] - values).max(axis=1)
    return by_level if (gaps <= 1e-6 * np.ptp(values, axis=1)).all() else None


def level_predictor(fit: Fitted, factor: str, term: str, x: str | None) -> pd.Series | None:
    """Each level's value of the predictor x, by default of the only one that moves ``pooled``."""
    f, column = fit.design.effect_position(factor, term)
    if x is None and fit.kept_rows is None:
        return None
    contrasts, design = pooled_contrasts(fit, f, column), fit.design
    fixed, kept = design.of_role(role := design.groups[f].role).fixed, fit.basis(role).kept
    moving = kept[np.ptp(contrasts, axis=1) > 1e-6 * np.abs(contrasts).max(axis=1)]
    codes = [
        code
        for name, place in fixed.term_columns.items()
        if x is not None or ((place.start <= moving) & (moving < place.stop)).any()
        for code in fixed.terms[name][0]
    ]
    found = {c: design.variables[c] for c in codes}
    found = {c: v for c, v in found.items() if level_values(fit, f, v) is not None}
    if x is not None or len(found) > 1 or any(v.width > 1 for v in found.values()):
        behind = {c: columns_behind(fit, c) for c in found}
        single = {c: v[0] for c, v in behind.items() if len(v) == 1}
        options = [*(found | single).values(), *(found.values() if x is not None else ())]
    else:
        options = list(found.values())
    named = {v.expression.name: v for v in options if v.width == 1}
    if x is not None and x not in list(named):
        raise ValueError(
            f"x={x!r} must be a predictor that is constant within each {factor!r}. "
            f"Choose from {list(named)}."
        )
    if x is None and len(named) != 1:
        return None
    variable = named[x or next(iter(named))]
    if (values := level_values(fit, f, variable)) is None:
        return None
    shown = (
        values[0]
        if variable.levels is None
        else pd.Categorical.from_codes(values[0], variable.levels)
    )
    return pd.Series(shown, design.groups[f].levels, name=variable.expression.name)


def levels(fit: Fitted, f: int, wanted: Any, room: int | None) -> Ints:
    """The positions of the wanted levels, or of some from the smallest group to the largest."""
    group, counts = fit.design.groups[f], fit.problem.counts[f]
    if wanted is None:
        count = room or (len(counts) if len(counts) <= _ALL_LEVELS else _SOME_LEVELS)
        ranks = np.linspace(0, len(counts) - 1, min(count, len(counts))).round().astype(int)
        return np.argsort(counts, kind="stable")[ranks]
    return group.positions(wanted)


def coarse_to_fine(fit: Fitted) -> list[int]:
    """The factors by their number of levels, so each follows those that it is nested in."""
    return np.argsort(fit.problem.layout.levels, kind="stable").tolist()


def telling_rows(fit: Fitted) -> Ints:
    """Few enough rows to tell apart, sorted by group, that show how the factors nest or cross.

    Rows taken at random from a large table would share no group. So each factor in turn keeps its
    commonest levels among the rows that remain, within each group that it is nested in.
    """
    places, series, _ = positions_of(fit.rows)
    order, by_time = coarse_to_fine(fit), series_order(places[0], series)
    if not order:
        return by_time[: _SOME_ROWS if len(by_time) > _ALL_ROWS else None]
    codes = {f: touches(fit.rows.codes[fit.design.groups[f].name])[0][0] for f in order}
    table = pd.DataFrame(codes).iloc[by_time]
    if len(table) > _ALL_ROWS:
        each = max(round(_SOME_ROWS ** (1 / (len(order) + 1))), 2)
        for number, f in enumerate(order):
            outer = [g for g in order[:number] if fit.problem.nesting[f, g]]
            counts = table.groupby([*outer, f]).size().sort_values(ascending=False, kind="stable")
            kept = (
                counts.groupby(level=list(range(len(outer)))).head(each)
                if outer
                else counts.head(each)
            )
            table = table[table[f].isin(kept.index.get_level_values(-1))]
        cells = table.groupby(order)
        table = cells.head(max(_SOME_ROWS // cells.ngroups, 1))
    return table.sort_values(order, kind="stable").index.to_numpy()[:_ALL_ROWS]
