"""Bringing the state of a fit that an earlier release saved to today's format."""

import numpy as np

from mlmshrink.engine.problem import nesting_of
from mlmshrink.fitting.reduce import layout_of
from mlmshrink.models.saved_design import State, design_of, rows_of


def migrated(state: State) -> State:
    """The state in the latest format."""
    return _from_format_1(state) if state["format"] == 1 else state


def _from_format_1(state: State) -> State:
    """Format 2 added other kinds of model, the nesting, and what the default priors need."""
    state = (
        state | dict.fromkeys(("family", "estimates", "limits", "serial", "spread")) | {"format": 2}
    )
    state["design"] = state["design"] | {"residuals": None}
    design = design_of(state["design"])
    nesting = nesting_of(layout_of(design), state["products"]["edges"])
    state["problem"] = state["problem"] | {"nesting": nesting}
    if state["rows"] is not None:
        state["rows"] = state["rows"] | {"serial": None}
        rows = rows_of(state["rows"])
        means = [rows.build(group, slice(0, len(rows))).mean(axis=1) for group in design.groups]
        response = rows.values[design.response][0] - rows.offset(design)
        working = np.concatenate(means) @ state["problem"]["random_map"]
        state["spread"] = working, response.std(ddof=1), rows.precisions.mean()
    return state
