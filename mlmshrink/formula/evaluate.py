"""Evaluating one expression of a formula on columns that have no gaps."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patsy.builtins

from mlmshrink.arrays import Floats
from mlmshrink.formula.functions import FUNCTIONS
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.plain import from_plain
from mlmshrink.formula.summaries import Memory, Parts, Place, TransformStates
from mlmshrink.formula.table import Column, plain_array
from mlmshrink.notices import examples

_MARKED_CATEGORICAL = type(patsy.builtins.C([]))
MAKES_CATEGORIES = re.compile(r"(?:C|factor)\((\w+[,)])?")

# What to say instead of some errors of pandas and patsy.
_HINTS = {
    "truth value of": "join comparisons with & or |, each in parentheses: I((x > 2) & (x < 8)).",
    "outermost knots": "some values lie outside the spline's range. Widen it with lower_bound= "
    "and upper_bound=, or use cr(), which extrapolates.",
    "_factor() got an unexpected": "factor() takes only levels=. To rename them, map the column. "
    "For R's contrasts of an ordered factor, write C(x, Poly).",
    "C() got an unexpected": "write C(x, Sum), C(x, Treatment('level')) or C(x, levels=[...]).",
}


class Unlearnt(Exception):  # noqa: N818
    """A transform has no state. The arguments are its class, arguments and options."""


class Value(NamedTuple):
    """What an expression gave: numbers as columns × rows, or one column of anything else."""

    column: Column
    contrast: Any = None

    @property
    def is_numeric(self) -> bool:
        """Whether the value enters a model matrix as it is."""
        return self.column.kind == "number"

    @property
    def numbers(self) -> Floats:
        """The values as floats, columns × rows."""
        return np.array(self.column.values, float, copy=None, ndmin=2)


def evaluate(
    expression: Expression,
    columns: Mapping[str, Column],
    variables: Mapping[str, Any],
    states: TransformStates,
    *,
    learn: bool = True,
    parts: dict[Place, Any] | None = None,
) -> Value:
    """Evaluate an expression.

    The n-th stateful transform that it calls uses the n-th of the states, or learns from these
    rows and appends its state if there is none yet. Without ``learn``, it raises `Unlearnt`
    instead. A `Memory` before those states gives the summaries of columns their values.
    ``parts`` is filled with the value of each part that could be such a summary.
    """
    if expression.column is not None:
        return Value(columns[expression.column])

    memory = Memory.of(states)
    calls = count(memory is not None)
    namespace = {name: f for name, f in FUNCTIONS.items() if name in expression.code}
    namespace.update(variables)
    for name, function in namespace.items():
        if transform := getattr(function, "__patsy_stateful_transform__", None):
            namespace[name] = _remembering(transform, states, calls.__next__, learn)
    namespace["_operand"] = _operand
    recording, recalled = parts is not None, tuple(memory.summaries if memory else ())
    if parts is not None:
        namespace["_part"] = lambda place, value: parts.update({place: value}) or value
    elif memory is not None:
        namespace["_known"] = {at: from_plain(plain) for at, plain in memory.summaries.items()}
    for alias, name in expression.columns.items():
        namespace[alias] = _as_series(columns[name], expression.code)
    try:
        with np.errstate(all="ignore"):
            code = _compiled(expression.code, tuple(expression.columns), recording, recalled)
            value = _as_value(eval(code, namespace))
    except Unlearnt:
        raise
    except Exception as error:
        raise ValueError(_failure(expression, columns, error)) from error

    n_rows = len(next(iter(columns.values())).values)
    if value.column.values.shape[-1:] != (n_rows,):
        raise ValueError(f"{expression.name} must give one value for each row, and does not.")
    return value


@lru_cache(maxsize=256)
def _compiled(
    code: str, aliases: tuple[str, ...], recording: bool, recalled: tuple[Place, ...]
) -> CodeType:
    """Code with R's arithmetic that records its parts, or else looks up the ``recalled`` ones."""
    tree = ast.parse(code, mode="eval")
    if recording or recalled:
        rewrite = _recorded if recording else partial(_recalled, recalled)
        tree = Parts(tree, aliases, rewrite).visit(tree)
    tree = _SafeArithmetic(code).visit(tree)
    return compile(ast.fix_missing_locations(tree), "<formula>", "eval")


def _recorded(place: Place, node: ast.expr) -> ast.expr:
    return ast.Call(ast.Name("_part", ast.Load()), [_literal(repr(place)), node], [])


def _recalled(places: tuple[Place, ...], place: Place, node: ast.expr) -> ast.expr:
    return _literal(f"_known[{place}]") if place in places else node


def _literal(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


class _SafeArithmetic(ast.NodeTransformer):
    """Makes arithmetic mean what it does in R.

    Left to NumPy, ``+`` on booleans is OR, unsigned differences wrap around, and products of
    integers overflow, all without a word. Integers that become a factor's labels stay integers.
    """

    def __init__(self, code: str) -> None:
        self._labels = bool(MAKES_CATEGORIES.match(code))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        grows = isinstance(node.op, ast.Mult | ast.Pow)
        if grows or isinstance(node.op, ast.Add | ast.Sub | ast.Div):
            node.left, node.right = self._wrap(node.left, grows), self._wrap(node.right, grows)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub):
            node.operand = self._wrap(node.operand, False)
        return node

    def _wrap(self, node: ast.expr, grows: bool) -> ast.expr:
        dtype = ast.Constant("float64" if grows and not self._labels else "int64")
        return ast.Call(ast.Name("_operand", ast.Load()), [node, dtype], [])


def _operand(value: Any, dtype: str) -> Any:
    whole = isinstance(value, pd.Series | np.ndarray) and value.dtype.kind in "biu"
    return value.astype(dtype) if whole else value


def learnt_state(
    transform_class: type, arguments: Sequence[Any], options: dict[str, Any]
) -> dict[str, Any]:
    """What a stateful transform makes of all its rows."""
    transform = transform_class()
    transform.memorize_chunk(*arguments, **options)
    transform.memorize_finish()
    return vars(transform)


def _remembering(
    transform_class: type, states: TransformStates, next_call: Callable[[], int], learn: bool
) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if (number := next_call()) == len(states):
            if not learn:
                raise Unlearnt(transform_class, args, kwargs)
            states.append(learnt_state(transform_class, args, kwargs))
        transform = transform_class()
        vars(transform).update(states[number])
        return transform.transform(*args, **kwargs)

    return call


def _as_series(column: Column, code: str) -> pd.Series:
    series, categories = pd.Series(column.values), MAKES_CATEGORIES.match(code)
    if column.kind == "text" and not (categories and categories[1]):
        return series.astype(column.values.categories.dtype)
    return series


def _as_value(result: Any) -> Value:
    if isinstance(result, _MARKED_CATEGORICAL):
        values = _as_value(result.data).column.values
        if result.levels is not None:
            known = pd.Index(list(result.levels))
            codes = known.get_indexer(np.asarray(values))
            if (codes < 0).any():
                strays = pd.unique(np.asarray(values)[codes < 0]).tolist()
                raise ValueError(f"its levels= leaves out {examples(strays)}")
            values = pd.Categorical.from_codes(codes, known)
        return Value(Column(values, "category"), result.contrast)
    if np.ndim(result) == 2:
        numbers = np.array(np.asarray(result, dtype=float).T, order="C")
        return Value(Column(numbers[0] if len(numbers) == 1 else numbers, "number"))
    if np.ndim(result) != 1:
        raise ValueError("it must give one value for each row")
    return Value(Column.of(plain_array(pd.Series(result))))


def _failure(expression: Expression, columns: Mapping[str, Column], error: Exception) -> str:
    message = f"{expression.name} could not be evaluated: {type(error).__name__}: {error}"
    message = next(
        (f"{expression.name}: {hint}" for sign, hint in _HINTS.items() if sign in message), message
    )
    for alias, name in expression.columns.items():
        message = message.replace(alias, name)
        if columns[name].kind == "text":
            message += (
                f"\nColumn {name!r} is text ({examples(columns[name].values.categories, 3)}). "
                "If it holds numbers, see read_csv's decimal=, thousands= and na_values=."
            )
    return message
