"""A design and its rows as plain data."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.formula.design import Design, Group, Rows, Variable
from mlmshrink.formula.matrix import Matrix
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.residuals import Residuals, Serial
from mlmshrink.formula.scope import Captured

State = dict[str, Any]

_EXPRESSION = ("code", "name", "columns", "span")
_MATRIX = ("names", "terms", "products", "written")
_RESIDUALS = ("time", "step", "regular", "origin")


def fields_of(value: object, names: tuple[str, ...]) -> State:
    """Some attributes by name. They are listed, so that renaming one cannot change the format."""
    return {name: getattr(value, name) for name in names}


def design_state(design: Design) -> State:
    """The plain form of a design."""
    variables = [
        {
            "expression": fields_of(variable.expression, _EXPRESSION),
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
            "terms": [
                (fields_of(matrix, _MATRIX), correlated) for matrix, correlated in group.terms
            ],
        }
        for group in design.groups
    ]
    return {
        **fields_of(design, ("formula", "response", "offsets")),
        "variables": variables,
        "typical": {name: _index_state(values) for name, values in design.typical.items()},
        "captured": design.captured.pickled,
        "fixed": fields_of(design.fixed, _MATRIX),
        "groups": groups,
        "residuals": design.residuals and _residuals_state(design.residuals),
    }


def design_of(state: State) -> Design:
    """The inverse."""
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
        residuals=state["residuals"] and _residuals(state["residuals"]),
    )


def _residuals_state(learnt: Residuals) -> State:
    levels = {"series": learnt.series, "strata": learnt.strata}
    return fields_of(learnt, _RESIDUALS) | {
        key: None if own is None else _index_state(own) for key, own in levels.items()
    }


def _residuals(state: State) -> Residuals:
    return Residuals(
        **state | {key: state[key] and _index(state[key]) for key in ("series", "strata")}
    )


def rows_state(rows: Rows) -> State:
    """The plain form of rows."""
    return {
        "index": _index_state(rows.index),
        "serial": rows.serial and tuple(rows.serial),
        **fields_of(rows, ("values", "codes", "weights")),
    }


def rows_of(state: State) -> Rows:
    """The inverse."""
    serial = state["serial"] and Serial(*state["serial"])
    return Rows(_index(state["index"]), state["values"], state["codes"], state["weights"], serial)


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
