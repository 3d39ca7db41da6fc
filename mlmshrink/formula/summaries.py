"""The parts of an expression that sum up its columns, as ``x.mean()`` does in ``x - x.mean()``.

They are known by what they give, whatever their spelling, and named by their place in the code.
"""

import ast
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

Place = tuple[int, int]
TransformStates = list[dict[str, Any]]

# No transform's attribute can have this name.
_KEY = "of all rows"


class Memory(NamedTuple):
    """What a fit found out about an expression.

    Attributes
    ----------
    summaries
        Their values in the fitted rows, as plain data.
    local
        Whether, given those, its value in a row depends on that row alone.
    """

    summaries: dict[Place, Any]
    local: bool

    @classmethod
    def of(cls, states: TransformStates) -> "Memory | None":
        """The memory among an expression's states. A fit from Dask or from 0.2.0 has none."""
        return cls(**states[0][_KEY]) if states and _KEY in states[0] else None

    def state(self) -> dict[str, Any]:
        """The memory as plain data, to go before the states of the expression's transforms."""
        return {_KEY: self._asdict()}


class Parts(ast.NodeTransformer):
    """Rewrites each call, attribute and subscript that is a function of whole columns."""

    def __init__(
        self, tree: ast.AST, aliases: Container[str], rewrite: Callable[[Place, ast.expr], ast.expr]
    ) -> None:
        self._aliases, self._rewrite = aliases, rewrite
        self._bound = bound_names(ast.walk(tree))

    def visit_Call(self, node: ast.expr) -> ast.expr:
        """Rewrite the inner parts, and then this one."""
        names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
        # The argument of a lambda or a comprehension around it has many values.
        varies = names & self._bound - bound_names(ast.walk(node))
        self.generic_visit(node)
        if varies or not any(name in self._aliases for name in names):
            return node
        return self._rewrite((node.col_offset, node.end_col_offset or 0), node)

    visit_Attribute = visit_Subscript = visit_Call  # noqa: N815


def bound_names(walk: Iterable[ast.AST]) -> set[str]:
    """The names that lambdas, comprehensions and assignments bind in some code."""
    nodes = list(walk)
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def is_summary(value: Any, n_rows: int) -> bool:
    """Whether a value is a scalar, or a collection such as quantiles that is not by row."""
    if isinstance(value, list | tuple):
        return len(value) != n_rows and all(map(pd.api.types.is_scalar, value))
    if isinstance(value, np.ndarray | pd.Series | pd.Index | ExtensionArray):
        return n_rows not in value.shape
    return value is not None and bool(pd.api.types.is_scalar(value))


def is_statistic(value: Any, n_rows: int) -> bool:
    """Whether a value is a scalar, other than a number of rows that may only size an array."""
    if isinstance(value, int) and value == n_rows:
        return False
    return value is not None and bool(pd.api.types.is_scalar(value))


def outermost(found: Mapping[Place, Any]) -> dict[Place, Any]:
    """The parts that lie in no other."""
    return {
        place: value
        for place, value in found.items()
        if not any(a <= place[0] and place[1] <= b and (a, b) != place for a, b in found)
    }
