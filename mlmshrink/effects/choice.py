"""Which terms, levels and rows a picture shows, when it cannot show them all."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Group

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
    found = {name: wanted for name, own in available.items() if all(t in own for t in wanted)}
    if not found or not wanted or len(set(wanted)) < len(wanted):
        raise ValueError(
            f"term={term!r} must name random effects of one factor, each once. "
            f"Choose from {available}."
        )
    return found


def sloped_factor(fit: Fitted, factor: str | None) -> int:
    """The position of that factor, or of the first with a random slope, or of the first."""
    if factor is not None:
        return fit.design.group_number(factor)
    return int(np.argmax([group.columns != ["Intercept"] for group in _groups(fit)]))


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
    order, serial = coarse_to_fine(fit), fit.rows.serial
    by_time = np.arange(len(fit.rows)) if serial is None else serial.sorted_gaps()[0]
    if not order:
        return by_time[: _SOME_ROWS if len(by_time) > _ALL_ROWS else None]
    table = pd.DataFrame({f: fit.rows.codes[fit.design.groups[f].name] for f in order}).iloc[
        by_time
    ]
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
