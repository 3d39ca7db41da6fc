"""Whether an expression's value in a row depends on other rows, as that of ``x.rank()`` does.

Such an expression changes its meaning when the rows are split, left out or replaced by new ones.
"""

import ast
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.formula.evaluate import Value, evaluate
from mlmshrink.formula.functions import FUNCTIONS, SUMMARIES
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.plain import to_plain
from mlmshrink.formula.summaries import (
    Memory,
    Place,
    TransformStates,
    is_statistic,
    is_summary,
    outermost,
)
from mlmshrink.formula.table import Column

Columns = Mapping[str, Column]

_SAMPLE = 50
_OVER_A_YEAR = np.timedelta64(400 * 86_400, "s")
_BY_ROW = [f for name, f in FUNCTIONS.items() if name not in SUMMARIES] + [np.where, np.clip]
# Of the values' range. It allows for a user's function that iterates or has single precision.
_ROUNDING = 1e-6


def learn_expression(
    expression: Expression, columns: Columns, variables: Mapping[str, Any], states: TransformStates
) -> Value:
    """Evaluate an expression on the fitted rows, and fill ``states`` with what new rows need."""
    if _surely_local(expression, variables):
        return evaluate(expression, columns, variables, states)
    parts: dict[Place, Any] = {}
    value = evaluate(expression, columns, variables, states, parts=parts)
    n_rows = value.column.values.shape[-1]
    # The len(x) of x / len(x) must be remembered, and that of np.ones(len(x)) must not.
    choices = [
        outermost({place: part for place, part in parts.items() if counts(part, n_rows)})
        for counts in (is_summary, is_statistic)
    ]
    for chosen in choices[: 1 + (choices[0].keys() != choices[1].keys())]:
        trial = [Memory({place: to_plain(part) for place, part in chosen.items()}, True).state()]
        if chosen:
            # A transform inside a summary is no longer called, so the others are numbered anew.
            evaluate(expression, columns, variables, trial)
        else:
            trial += states
        if not _changes_with_rows(expression, columns, variables, trial, value):
            states[:] = trial
            return value
    states.insert(0, Memory({}, False).state())
    return value


def uses_other_rows(
    expression: Expression, columns: Columns, variables: Mapping[str, Any],
    states: TransformStates, *, fitted: bool = False,
) -> bool:  # fmt: skip
    """Whether an expression with no `Memory` takes anything from the other rows of these.

    Once it is ``fitted``, a transform's settings, such as ``knots=x.median()``, are in its state.
    """
    if _surely_local(expression, variables):
        return False
    parts: dict[Place, Any] = {}
    value = evaluate(expression, columns, variables, states, parts=parts)
    n_rows, settings = value.column.values.shape[-1], _settings(expression, variables)
    for (start, _), part in parts.items():
        if any(node.col_offset <= start < node.end_col_offset for node in settings):
            if not fitted and is_summary(part, n_rows):
                return True
        elif is_statistic(part, n_rows):
            return True
    return _changes_with_rows(expression, columns, variables, states, value)


def _settings(expression: Expression, variables: Mapping[str, Any]) -> list[Any]:
    """The later arguments of an expression's stateful transforms."""
    functions = {**FUNCTIONS, **variables}
    return [
        argument
        for node in expression.nodes
        if isinstance(node, ast.Call)
        and hasattr(functions.get(ast.unparse(node.func)), "__patsy_stateful_transform__")
        for argument in [*node.args, *node.keywords][1:]
    ]


def learns_from_rows(states: TransformStates) -> bool:
    """Whether an expression would have other values in a fit to only some of the rows."""
    memory = Memory.of(states)
    return bool(states) and (
        memory is None or bool(states[1:] or memory.summaries) or not memory.local
    )


def require_new_rows_allowed(
    expression: Expression, columns: Columns, variables: Mapping[str, Any], states: TransformStates
) -> None:
    """Refuse an expression that would not mean in new rows what it meant in the fit."""
    memory = Memory.of(states)
    if memory is None and uses_other_rows(expression, columns, variables, states, fitted=True):
        raise ValueError(
            f"{expression.name} depends on other rows than its own, and a fit saved by 0.2.0 "
            "has not kept what it took from the fitted ones. Fit the model again."
        )
    if memory is not None and not memory.local:
        raise ValueError(
            f"{expression.name} depends on other rows than its own, so it has no value for new "
            "rows or marginal means. Compute it as a column of the data and fit again, or write it "
            "with center(), scale(), group_mean(), group_center() or summaries such as x.mean(), "
            "which the fit remembers."
        )


def _surely_local(expression: Expression, variables: Mapping[str, Any]) -> bool:
    """Whether it has only operators and functions that are known to work row by row.

    That spares the usual formula the trials, which take longer than a small fit.
    """
    if expression.column is not None or not expression.columns:
        return True

    def by_row(node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(name)):
                function = variables.get(name, FUNCTIONS.get(name))
            case ast.Call(func=ast.Attribute(ast.Name("np"), name)):
                function = getattr(variables.get("np", np), name, None)
            case ast.Attribute(ast.Name(name)):
                return name not in expression.columns
            case ast.Call() | ast.Attribute() | ast.Subscript() | ast.comprehension():
                return False
            case _:
                return not isinstance(node, ast.MatMult | ast.In | ast.NotIn | ast.Starred)
        elementwise = isinstance(function, np.ufunc) and function.signature is None
        return elementwise or any(function is known for known in _BY_ROW)

    return all(map(by_row, expression.nodes))


def _changes_with_rows(
    expression: Expression, columns: Columns, variables: Mapping[str, Any],
    states: TransformStates, value: Value,
) -> bool:  # fmt: skip
    """Whether some rows lose their ``value`` in other company."""
    used = {name: columns[name] for name in expression.columns.values()}
    for number, (table, place, rows) in enumerate(_trials(used, value)):
        try:
            found = evaluate(expression, table, variables, states)
        except ValueError:
            # After the first trial, values out of a function's range say nothing either way.
            if number:
                continue
            return True
        if not _same(found, place, value, rows):
            return True
    return False


def _trials(columns: Columns, value: Value) -> Iterator[tuple[Columns, slice, Ints]]:
    """Tables, a place in each, and which rows are there.

    Some rows stand among copies of themselves, then among copies with other values, then alone.
    """
    count = value.column.values.shape[-1]
    ends = [count - 1, *_extremes(value.column)]
    extremes = [row for column in columns.values() for row in _extremes(column)]
    rows = np.unique([*range(0, count, count // _SAMPLE + 1), *ends, *extremes])[::-1]
    rows = np.r_[rows, rows[0]] if 3 * len(rows) == count else rows
    copies = {name: column.take(np.tile(rows, 3)) for name, column in columns.items()}
    middle = slice(len(rows), 2 * len(rows))
    yield copies, middle, rows
    outer = np.repeat([True, False, True], len(rows))
    for name, column in copies.items():
        for sign in (1, -1):
            if (moved := _moved(column, outer, sign)) is not None:
                yield copies | {name: moved}, middle, rows
    for row in np.unique(ends)[:, None]:
        yield {name: _alone(column.take(row)) for name, column in columns.items()}, slice(1), row


def _extremes(column: Column) -> list[int]:
    values = getattr(column.values, "codes", column.values)
    if not isinstance(values, np.ndarray) or values.dtype.kind == "O":
        return []
    return [int(np.atleast_2d(values)[0].argmin()), int(np.atleast_2d(values)[0].argmax())]


def _moved(column: Column, where: Any, sign: int) -> Column | None:
    """The column with some values beyond all others, if its type has such values."""
    values = column.values.copy()
    if column.kind == "number" and values.dtype.kind != "u":
        values[where] += sign * int(min(1 + 2 * np.abs(values).max(), 1e15))
    elif column.kind == "boolean":
        values[where] = sign > 0
    elif values.dtype.kind in "mM":
        # Dates at the end of their type's range stay where they are.
        with contextlib.suppress(OverflowError, ValueError):
            values[where] = values[where] + sign * _OVER_A_YEAR
    elif column.kind == "text" and np.ptp(values.codes) == 0 and isinstance(values[0], str):
        values = pd.Categorical(np.where(where, "~" if sign > 0 else " ", np.asarray(values)))
    else:
        return None
    return Column(values, column.kind)


def _alone(column: Column) -> Column:
    """A new table need not have the same categories, so their codes mean nothing there."""
    if column.kind != "category":
        return column
    return Column(column.values.remove_unused_categories(), column.kind)


def _same(found: Value, place: slice, value: Value, rows: Ints) -> bool:
    if not (found.is_numeric and value.is_numeric):
        ours, theirs = (
            # A gap in another row turns whole numbers into floats, also on their way into text.
            [str(label).removesuffix(".0") for label in result.column.values[..., at].tolist()]
            for result, at in ((found, place), (value, rows))
        )
        return ours == theirs
    left, right = found.numbers[:, place], value.numbers[:, rows]
    spread = np.ptp(np.nan_to_num(value.numbers, posinf=0, neginf=0))
    return left.shape == right.shape and np.allclose(
        left, right, 1e-12, _ROUNDING * spread, equal_nan=True
    )
