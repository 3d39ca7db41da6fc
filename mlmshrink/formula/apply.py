"""Applying a learnt design to a new table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.formula import labels
from mlmshrink.formula.design import Design, Group, Rows, Secondary, Variable
from mlmshrink.formula.evaluate import Value, evaluate
from mlmshrink.formula.frame import finite_numbers
from mlmshrink.formula.locality import require_new_rows_allowed
from mlmshrink.formula.matrix import Matrix
from mlmshrink.formula.residuals import Residuals
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.table import Column, Table
from mlmshrink.formula.times import in_zone, read_times
from mlmshrink.notices import examples


def new_rows(
    design: Design,
    table: Table,
    groups: Sequence[Group],
    *,
    fixed: bool,
    levels: Sequence[Group] = (),
) -> tuple[Rows, Flags]:
    """Evaluate what some factors' columns need, X if asked, and the ``levels`` of some factors.

    Returns the rows that have every predictor, and which of the table's rows those are. Unless
    all factors' levels are asked for, a group mean can do without the column of its groups.
    """
    if len(levels) < len(design.groups):
        design = design.in_average_group(table)
    matrices: list[Matrix] = [matrix for group in groups for matrix, _ in group.terms]
    formulas: list[Design | Secondary] = [design, *design.secondary.values()] if fixed else []
    matrices += [formula.fixed for formula in formulas]
    needed = [code for matrix in matrices for codes, _ in matrix.terms.values() for code in codes]
    needed = list(dict.fromkeys(needed + [code for each in formulas for code in each.offsets]))
    predictors = [design.variables[code] for code in needed]
    parts = [[design.variables[code] for code in group.parts] for group in levels]

    columns: dict[str, Column] = {}
    for variable in [*predictors, *(part for group in parts for part in group)]:
        for name in variable.expression.columns.values():
            if name not in table.names:
                hint = "" if variable in predictors else " Pass random=False to do without it."
                raise ValueError(unknown_column(name, table.names) + hint)
            if name not in columns:
                columns[name] = table.column(name)

    results, complete = _evaluate_complete(design, predictors, columns, len(table))
    values = {
        code: _predictor(variable, results[i]) if results else _no_rows(variable)
        for i, (code, variable) in enumerate(zip(needed, predictors, strict=True))
    }
    codes: dict[str, Any] = {
        group.name: group.membership.read(table, complete, group.levels)[0]
        if group.membership
        else _group_codes(design, group, variables, columns, len(table))[complete]
        for group, variables in zip(levels, parts, strict=True)
    }
    return Rows(table.index[complete], values, codes), complete


def known_levels(design: Design, group: Group, table: Table, chosen: Flags) -> Any:
    """Some rows' codes among a factor's levels, or None if the table lacks one of its columns."""
    names = [n for code in group.parts for n in design.variables[code].expression.columns.values()]
    names += group.membership.all_columns if group.membership else []
    if not all(name in table for name in names):
        return None
    return new_rows(design, table, [], fixed=False, levels=[group])[0].codes[group.name][chosen]


def codes_in_table(design: Design, group: Group, table: Table) -> Ints:
    """Number the levels that a table has, whatever the fit saw. A gap is a level of its own."""
    codes = np.tile(-1 - np.arange(len(table)), (len(group.parts), 1))
    for row, variable in zip(codes, (design.variables[code] for code in group.parts), strict=True):
        names = variable.expression.columns.values()
        if all(name in table.names for name in names):
            columns = {name: table.column(name) for name in names}
            results, present = _evaluate_complete(design, [variable], columns, len(table))
            row[present] = labels.encode(results[0].column.values)[0] if results else 0
    return np.unique(codes, axis=1, return_inverse=True)[1].ravel()


def _evaluate_complete(
    design: Design, variables: list[Variable], columns: dict[str, Column], n_rows: int
) -> tuple[list[Value], Flags]:
    used = {name: columns[name] for v in variables for name in v.expression.columns.values()}
    complete = np.ones(n_rows, bool)
    for column in used.values():
        complete &= ~column.missing
    if not complete.any():
        return [], complete
    if not complete.all():
        used = {name: column.take(complete) for name, column in used.items()}
    for name in used.keys() & design.zones.keys():
        used[name] = in_zone(name, used[name], design.zones[name])
    captured = dict(design.captured)
    for variable in variables:
        require_new_rows_allowed(variable.expression, used, captured, variable.states)
    return [evaluate(v.expression, used, captured, v.states) for v in variables], complete


def _no_rows(variable: Variable) -> Any:
    """What a predictor gives without rows, on which many transforms cannot be evaluated."""
    return np.zeros((variable.width, 0)) if variable.levels is None else np.zeros(0, int)


def _predictor(variable: Variable, value: Value) -> Any:
    name = variable.expression.name
    if variable.levels is None:
        if value.column.kind not in ("number", "boolean"):
            raise ValueError(f"{name!r} was numeric in the fit, but is not here. Convert it.")
        return finite_numbers(variable.expression, value)
    codes = labels.look_up(value.column.values, variable.levels)
    if (codes < 0).any():
        strays = pd.Series(value.column.values[codes < 0]).drop_duplicates().tolist()
        raise ValueError(
            f"{name!r} has levels that the fit has no coefficient for: {examples(strays)}. "
            f"Use those that it saw: {examples(variable.levels.tolist())}."
        )
    return codes


def _group_codes(
    design: Design, group: Group, parts: list[Variable], columns: dict[str, Column], n_rows: int
) -> Ints:
    """Each row's level, with -1 for a new or missing one."""
    known = group.levels.levels if len(parts) > 1 else [group.levels]
    codes = np.full((len(parts), n_rows), -1)
    for row, variable, levels in zip(codes, parts, known, strict=True):
        results, present = _evaluate_complete(design, [variable], columns, n_rows)
        if results:
            row[present] = _look_up(variable.expression.name, results[0].column, levels)
    return _combined(group.levels, codes)


def _look_up(name: str, column: Column, levels: pd.Index) -> Ints:
    codes = labels.look_up(column.values, levels)
    if (codes < 0).any():
        labels.refuse_other_type(repr(name), labels.encode(column.values[codes < 0])[1], levels)
    return codes


def _combined(levels: pd.Index, codes: Ints) -> Ints:
    if len(codes) == 1:
        return codes[0]
    return np.asarray(
        levels.get_indexer(pd.MultiIndex(levels.levels, codes, verify_integrity=False))
    )


def column_codes(levels: pd.Index, table: Table) -> Ints:
    """Each row's place among levels named after columns, or -1 for a new or missing one."""
    codes = np.full((levels.nlevels, len(table)), -1)
    for row, name, known in zip(
        codes, levels.names, getattr(levels, "levels", [levels]), strict=True
    ):
        column = _named_column(table, name)
        present = column.take(~column.missing)
        if isinstance(known, pd.DatetimeIndex):
            present = in_zone(name, present, known.tz)
        row[~column.missing] = _look_up(name, present, known)
    return _combined(levels, codes)


def new_places(learnt: Residuals, table: Table) -> tuple[Floats, Ints]:
    """Each row's place, which is NaN where it is missing, and its series."""
    places = np.zeros((max(len(learnt.axes), 1), len(table)))
    if learnt.visits is not None:
        codes = known_codes(learnt.visits, table, "correlation")
        places[0] = np.where(codes < 0, np.nan, codes)
    for out, name in zip(places, learnt.axes if learnt.visits is None else (), strict=False):
        column, out[:] = _named_column(table, name), np.nan
        out[~column.missing] = read_times(name, column.take(~column.missing), learnt.clock)
    series = (
        np.zeros(len(table), int) if learnt.series is None else column_codes(learnt.series, table)
    )
    return places, series


def known_codes(levels: pd.Index, table: Table, what: str) -> Ints:
    """`column_codes` where a new level is refused, since the fit has ``what`` for each."""
    codes = column_codes(levels, table)
    missing = np.any([table.column(name).missing for name in levels.names], axis=0)
    if ((codes < 0) & ~missing).any():
        raise ValueError(
            f"{':'.join(levels.names)!r} has levels that the fit has no {what} for. "
            f"Use those that it saw: {examples(levels.tolist())}."
        )
    return codes


def _named_column(table: Table, name: str) -> Column:
    if name not in table.names:
        raise ValueError(unknown_column(name, table.names))
    return table.column(name)
