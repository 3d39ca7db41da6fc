"""Whether an expression's value in a row depends on other rows, as ``I(x - x.mean())`` does.

Such an expression changes its meaning when the rows are split or some are left out.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mlmshrink.arrays import Ints
from mlmshrink.formula.evaluate import TransformStates, Value, evaluate
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.table import Column

_SAMPLE = 50


def uses_other_rows(
    expression: Expression,
    columns: Mapping[str, Column],
    variables: Mapping[str, Any],
    states: TransformStates,
) -> bool:
    """Try one row alone, and some rows among copies of themselves and among other numbers."""
    if expression.column is not None or not expression.columns:
        return False
    own = {name: columns[name] for name in expression.columns.values()}
    count = len(next(iter(own.values())).values)
    rows = np.arange(0, count, count // _SAMPLE + 1)

    def value(chosen: Ints, shift: float = 0) -> Value:
        taken = {name: column.take(chosen) for name, column in own.items()}
        for column in (
            c for c in taken.values() if c.kind == "number" and c.values.dtype.kind != "u"
        ):
            column.values[len(rows) :] += int(
                shift * min(1 + 2 * np.abs(column.values).max(), 1e15)
            )
        return evaluate(expression, taken, variables, states)

    try:
        expected = value(rows)
        if not _same(value(rows[-1:]), 0, expected, len(rows) - 1):
            return True
    except ValueError:
        return True
    for shift in (0, 1, -1):
        try:
            if not _same(value(np.r_[rows, rows], shift), slice(len(rows)), expected, slice(None)):
                return True
        except ValueError:
            # The other numbers are out of a function's range, which says nothing either way.
            continue
    return False


def _same(left: Value, left_rows: Any, right: Value, right_rows: Any) -> bool:
    if not (left.is_numeric and right.is_numeric):
        return np.array_equal(left.column.values[left_rows], right.column.values[right_rows])
    ours, theirs = left.numbers[:, left_rows], right.numbers[:, right_rows]
    size = np.nan_to_num(np.abs(right.numbers), posinf=0).max()
    return ours.shape == theirs.shape and np.allclose(
        ours, theirs, 1e-9, 1e-12 * size, equal_nan=True
    )


def require_own_rows(
    learnt: Iterable[tuple[Expression, TransformStates]],
    columns: Mapping[str, Column],
    variables: Mapping[str, Any],
) -> None:
    """Refuse, in a partition, an expression that would mean something else in the others."""
    for expression, states in learnt:
        if uses_other_rows(expression, columns, variables, states):
            raise ValueError(
                f"{expression.name} depends on other rows than its own, so it would differ between "
                "partitions. Use center(), scale() or poly(), which learn from all rows, or "
                "compute it as a column."
            )
