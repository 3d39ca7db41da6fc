"""A fit as plain data: dicts, lists, strings, numbers, arrays and the user's own labels.

``docs/saving.md`` describes the format. It names none of our classes, so they may change.
"""

import pkgutil
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.engine.crossproducts import CrossProducts
from mlmshrink.engine.generalized.solution import Estimates, GeneralizedSolution
from mlmshrink.engine.problem import Problem, Spread
from mlmshrink.engine.search import Optimum
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.family import Family
from mlmshrink.fitting.reduce import layout_of
from mlmshrink.fitting.state import Fitted, Prepared
from mlmshrink.formula.design import Design, Group, Rows, Variable
from mlmshrink.formula.frame import Dropped
from mlmshrink.formula.matrix import Matrix
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.scope import Captured

FORMAT = 2
# The one name that a pickle needs from this package.
_LOADER = "mlmshrink:restore"

State = dict[str, Any]

# The keys are listed, not read off the classes, so that renaming a field cannot change the format.
_EXPRESSION = ("code", "name", "columns", "span")
_MATRIX = ("names", "terms", "products", "written")
_PRODUCTS = ("fixed", "random_fixed", "within", "edges", "between")
_PROBLEM = (
    "fixed_map", "random_map", "kept", "null_space", "counts",
    "mean_squares", "fixed_means", "fixed_squares", "nobs", "log_weights", "mean_inverse_weight",
)  # fmt: skip
_OPTIMUM = ("lambdas", "zero", "converged", "gain", "iterations")
_FAMILY = ("name", "link_name", "nagq")
_ESTIMATES = ("value", "alpha", "nodes", "separating")


class Pickled:
    """Pickles as a call of the loader on a fit's state."""

    def __init__(self, fit: Fitted) -> None:
        self._fit = fit

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name(_LOADER), (to_state(self._fit),)


def to_state(fit: Fitted) -> State:
    """The plain form of a fit."""
    return {
        "format": FORMAT,
        "options": {"reml": fit.reml, "scale": fit.known_scale},
        "design": _design_state(fit.design),
        "products": _fields(fit.problem.products, _PRODUCTS),
        "problem": _fields(fit.problem, _PROBLEM),
        "spread": fit.problem.spread and tuple(fit.problem.spread),
        "optimum": _fields(fit.solution.optimum, _OPTIMUM),
        "criterion": float(fit.solution.final.value[0]),
        "family": fit.family and _fields(fit.family, _FAMILY),
        "estimates": fit.family and _fields(fit.generalized.estimates, _ESTIMATES),
        "dropped": (fit.dropped.missing, fit.dropped.zero_weight),
        "rows": None if fit.kept_rows is None else _rows_state(fit.kept_rows),
    }


def from_state(state: State) -> tuple[Prepared, Solution]:
    """Rebuild a fit, and check that it still gives its criterion."""
    if state["format"] > FORMAT:
        raise ValueError(
            f"This fit was saved in format {state['format']}, and this mlmshrink reads up to "
            f"format {FORMAT}. Upgrade mlmshrink."
        )
    design, rows, options = _design(state["design"]), state["rows"], state["options"]
    if rows is not None:
        rows = Rows(_index(rows["index"]), rows["values"], rows["codes"], rows["weights"])
    if state["format"] == 1:
        state = _from_format_1(state, design, rows)
    products, spread = CrossProducts(**state["products"]), state["spread"]
    problem = Problem(
        layout_of(design), products, **state["problem"], spread=spread and Spread(*spread)
    )
    dropped, optimum = Dropped(*state["dropped"]), Optimum(**state["optimum"])
    family = state["family"] and Family(**state["family"])
    prepared = Prepared(design, problem, dropped, rows, options["reml"], options["scale"], family)
    with single_threaded_blas():
        if family is None:
            solution = Solution(problem, optimum, prepared.criterion().at(optimum.exact[None]))
        else:
            solution = GeneralizedSolution(problem, optimum, Estimates(**state["estimates"]))
    if (
        not abs(solution.final.value[0] - state["criterion"])
        <= 1e-6 + 100 * solution.final.rounding[0]
    ):
        raise ValueError(
            "This saved fit is damaged: it no longer gives its criterion. Fit it again."
        )
    return prepared, solution


def _from_format_1(state: State, design: Design, rows: Rows | None) -> State:
    """Format 2 added other kinds of model, and what the default priors need of the rows."""
    state = state | {"family": None}
    if rows is None:
        return state | {"spread": None}
    means = [rows.build(group, slice(0, len(rows))).mean(axis=1) for group in design.groups]
    response = rows.values[design.response][0] - rows.offset(design)
    working = np.concatenate(means) @ state["problem"]["random_map"]
    return state | {"spread": (working, response.std(ddof=1), rows.precisions.mean())}


def _fields(value: object, names: tuple[str, ...]) -> State:
    return {name: getattr(value, name) for name in names}


def _design_state(design: Design) -> State:
    variables = [
        {
            "expression": _fields(variable.expression, _EXPRESSION),
            "states": variable.states,
            "width": variable.width,
            "levels": None if variable.levels is None else _index_state(variable.levels),
        }
        for variable in design.variables.values()
    ]
    groups = [
        {
            "name": group.name,
            "parts": group.parts,
            "levels": _index_state(group.levels),
            "terms": [(_fields(matrix, _MATRIX), correlated) for matrix, correlated in group.terms],
        }
        for group in design.groups
    ]
    return {
        **_fields(design, ("formula", "response", "offsets")),
        "variables": variables,
        "typical": {name: _index_state(values) for name, values in design.typical.items()},
        "captured": design.captured.pickled,
        "fixed": _fields(design.fixed, _MATRIX),
        "groups": groups,
    }


def _design(state: State) -> Design:
    variables = {
        v["expression"]["code"]: Variable(
            Expression(**v["expression"]),
            v["states"],
            v["levels"] and _index(v["levels"]),
            v["width"],
        )
        for v in state["variables"]
    }
    groups = [
        Group(g["name"], g["parts"], _index(g["levels"]), [(Matrix(**m), c) for m, c in g["terms"]])
        for g in state["groups"]
    ]
    return Design(
        formula=state["formula"],
        variables=variables,
        typical={name: _index(values) for name, values in state["typical"].items()},
        captured=Captured(state["captured"]),
        response=state["response"],
        offsets=state["offsets"],
        fixed=Matrix(**state["fixed"]),
        groups=groups,
    )


def _rows_state(rows: Rows) -> State:
    return {"index": _index_state(rows.index), **_fields(rows, ("values", "codes", "weights"))}


def _index_state(index: pd.Index) -> State:
    """An index without pandas' classes, whose pickles do not pass between its versions."""
    if isinstance(index, pd.MultiIndex):
        levels = [_index_state(level) for level in index.levels]
        return {
            "levels": levels,
            "codes": [np.array(codes) for codes in index.codes],
            "names": list(index.names),
        }
    values = (
        range(index.start, index.stop, index.step)
        if isinstance(index, pd.RangeIndex)
        else np.asarray(index)
    )
    return {"values": values, "name": index.name}


def _index(state: State) -> pd.Index:
    if "levels" in state:
        levels = [_index(level) for level in state["levels"]]
        return pd.MultiIndex(levels, state["codes"], names=state["names"], verify_integrity=False)
    values = state["values"]
    labels = values if isinstance(values, range) or values.dtype.kind != "O" else values.tolist()
    return pd.Index(labels, name=state["name"], tupleize_cols=False)
