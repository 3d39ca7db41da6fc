"""Bringing the state of a fit that an earlier release saved to today's format."""

import numpy as np
import pandas as pd

from mlmshrink.engine.rows.problem import nesting_of
from mlmshrink.fitting.reduce import layout_of
from mlmshrink.models.saved_design import State, design_of, rows_of


def migrated(state: State) -> State:
    """The state in the latest format."""
    for step in (_from_format_1, _from_format_2, _from_format_3)[state["format"] - 1 :]:
        state = step(state)
    return state


def _from_format_1(state: State) -> State:
    """Format 2 added other kinds of model, the nesting, and what the default priors need."""
    state = (
        state | dict.fromkeys(("family", "estimates", "limits", "serial", "spread")) | {"format": 2}
    )
    state["design"] = state["design"] | {"residuals": None}
    design = design_of(_design_from_format_2(state["design"]))
    nesting = nesting_of(layout_of(design), state["products"]["edges"])
    state["problem"] = state["problem"] | {"nesting": nesting}
    if state["rows"] is not None:
        state["rows"] = state["rows"] | {"serial": None}
        rows = rows_of(_rows_from_format_2(state["rows"]))
        means = [rows.build(group, slice(0, len(rows))).mean(axis=1) for group in design.groups]
        response = rows.values[design.response][0] - rows.offset(design)
        working = np.concatenate(means) @ state["problem"]["random_map"]
        state["spread"] = working, response.std(ddof=1), rows.precisions.mean()
    return state


def _from_format_2(state: State) -> State:
    """Format 3 keeps the type of each index, the clock of dates, and what groups' tables need."""
    return state | {
        "format": 3,
        "estimates": state["estimates"] and state["estimates"] | {"fixed_gram": None},
        "lasting": None,
        "design": _design_from_format_2(state["design"]),
        "rows": state["rows"] and _rows_from_format_2(state["rows"]),
    }


def _from_format_3(state: State) -> State:
    """Format 4 has more families and residual structures."""
    return state | {"format": 4}


def _design_from_format_2(design: State) -> State:
    return design | {
        "variables": [entry | {"levels": _index(entry["levels"])} for entry in design["variables"]],
        "groups": [entry | {"levels": _index(entry["levels"])} for entry in design["groups"]],
        "typical": {name: _index(values) for name, values in design["typical"].items()},
        "residuals": design["residuals"] and _residuals_from_format_2(design["residuals"]),
    }


def _residuals_from_format_2(residuals: State) -> State:
    """Dates counted in elapsed days, and whether they had a zone was not recorded."""
    kept = {key: residuals[key] for key in ("time", "step", "regular")}
    origin = residuals["origin"]
    clock = {"origin": origin, "kind": None, "zone": None, "counts": "elapsed", "unit": 1.0}
    levels = {key: _index(residuals[key]) for key in ("series", "strata")}
    return kept | levels | {"clock": None if origin is None else clock}


def _rows_from_format_2(rows: State) -> State:
    return rows | {"index": _index(rows["index"])}


def _index(state: State | None) -> pd.Index | None:
    """An index as formats 1 and 2 wrote it."""
    if state is None:
        return None
    if "levels" in state:
        levels = [_index(level) for level in state["levels"]]
        return pd.MultiIndex(levels, state["codes"], names=state["names"], verify_integrity=False)
    values = state["values"]
    labels = values if isinstance(values, range) or values.dtype.kind != "O" else values.tolist()
    return pd.Index(labels, name=state["name"], tupleize_cols=False)
