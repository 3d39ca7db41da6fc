"""What the names in a formula refer to: a column, a variable of the caller's, or a function."""

import ast
import builtins
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import cloudpickle
import pandas as pd
import patsy

from mlmshrink.formula import r_names
from mlmshrink.formula.functions import FUNCTIONS, SUMMARIES
from mlmshrink.formula.group_means import GROUP_MEANS
from mlmshrink.formula.parse import Expression, Formula, parse
from mlmshrink.formula.summaries import bound_names
from mlmshrink.formula.table import Table
from mlmshrink.formula.tokens import formula_error
from mlmshrink.notices import examples


class Captured(Mapping[str, Any]):
    """The caller's variables that a formula uses, as they were when it was fitted.

    Each is kept as cloudpickle's bytes, so that a saved fit carries the user's own functions,
    and still opens where one of them cannot be rebuilt.
    """

    def __init__(self, pickled: dict[str, bytes]) -> None:
        self.pickled = pickled

    @classmethod
    def of(cls, variables: dict[str, Any]) -> "Captured":
        """Take a snapshot."""
        pickled = {}
        for name, value in variables.items():
            try:
                pickled[name] = cloudpickle.dumps(value)
            except (TypeError, AttributeError, cloudpickle.pickle.PicklingError) as error:
                raise ValueError(
                    f"The formula uses {name!r}, which cannot be stored with the fit ({error}). "
                    "Compute that term as a column of the data."
                ) from None
        return cls(pickled)

    def __getitem__(self, name: str) -> Any:
        return cloudpickle.loads(self.pickled[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.pickled)

    def __len__(self) -> int:
        return len(self.pickled)


def environment(eval_env: Any) -> patsy.EvalEnvironment:
    """The scope that ``eval_env`` stands for, counted from whoever called our caller."""
    if isinstance(eval_env, Mapping):
        return patsy.EvalEnvironment([eval_env])
    return patsy.EvalEnvironment.capture(eval_env, reference=2)


def unknown_column(name: str, columns: list[Any]) -> str:
    """The message for a column that is not there, with the nearest that is."""
    folded = {str(column).strip().casefold(): column for column in columns}
    if nearest := get_close_matches(name.casefold(), folded, n=1):
        return f"The data has no column {name!r}. Did you mean {folded[nearest[0]]!r}?"
    return f"The data has no column {name!r}. Its columns are {examples(columns, 12)}."


def resolve(
    text: str, table: Table, caller: Mapping[str, Any], secondary: Mapping[str, str] | None = None
) -> tuple[Formula, dict[str, Any], dict[str, Any]]:
    """Parse a formula, and find what it needs from the caller.

    Returns the formula, the caller's arrays that serve as columns, and its other variables.
    """
    formula, written_in = parse(text, table.names, secondary), text
    arrays, variables = {}, {}
    for expression in formula.expressions:
        if secondary:
            text = next(
                f.text for f in formula.each if expression in replace(f, secondary={}).expressions
            )
        for column in expression.columns.values():
            if column not in table:
                raise formula_error(unknown_column(column, table.names), text, *expression.span)
        for name, written, is_function in _free_names(expression):
            value, is_bare = caller.get(name), name == expression.code
            # Unless it is called, a name such as sd is the user's number or a misspelt column.
            ours = name in FUNCTIONS and (is_function or name not in SUMMARIES | GROUP_MEANS)
            if name in caller and _has_a_value_for_each_row(value, table):
                if isinstance(value, pd.DataFrame):
                    message = f"Name columns by themselves, without the table {name!r}."
                    raise formula_error(message, text, *expression.span)
                arrays[name] = value
            elif name in caller and not is_bare and (not ours or _outranks_ours(name, value)):
                variables[name] = value
            elif is_bare or not (ours or _is_builtin(name, is_function)):
                message = unknown_column(written, table.names)
                if is_function and name == written:
                    remedy = r_names.FUNCTIONS.get(name, "Define or import it before the fit")
                    message = f"There is no function {name!r}. {remedy}."
                elif written in r_names.CONTRASTS and expression.code.startswith("C("):
                    message = r_names.message(written, r_names.CONTRASTS)
                raise formula_error(message, text, *expression.span)
    if arrays:
        formula = parse(written_in, [*table.names, *arrays], secondary)
    return formula, arrays, variables


def _free_names(expression: Expression) -> Iterator[tuple[str, str, bool]]:
    """Each name that is not a column, with its attributes as written and whether it is called."""
    if expression.column is not None:
        return
    nodes, bound = expression.nodes, bound_names(expression.nodes)
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    parents = {node.value: node for node in nodes if isinstance(node, ast.Attribute)}
    for node in (node for node in nodes if isinstance(node, ast.Name)):
        if node.id not in expression.columns and node.id not in bound:
            whole: ast.expr = node
            while whole in parents:
                whole = parents[whole]
            yield node.id, node.id if whole is node else ast.unparse(whole), whole in called


def _has_a_value_for_each_row(value: Any, table: Table) -> bool:
    is_array = pd.api.types.is_list_like(value, allow_sets=False) and isinstance(value, Sized)
    return is_array and not isinstance(value, Mapping) and len(value) == len(table)


def _outranks_ours(name: str, value: Any) -> bool:
    """A user's own ``log`` wins, but not a logger of that name, nor ``math.log``."""
    if not callable(FUNCTIONS.get(name)):
        return True
    return callable(value) and getattr(value, "__module__", None) != "math"


def _is_builtin(name: str, is_function: bool) -> bool:
    """A stray ``id`` or ``type`` is a misspelt column, not Python's."""
    return hasattr(builtins, name) and (is_function or name in ("int", "float", "str", "bool"))
