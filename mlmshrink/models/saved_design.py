"""A design and its rows without our classes. `plain` takes pandas' out afterwards."""

from typing import Any

from mlmshrink.engine.related.pedigree import Ancestry
from mlmshrink.engine.related.spectrum import Spectrum
from mlmshrink.engine.rows.members import Members
from mlmshrink.formula.design import Design, Group, Rows, Secondary, Variable
from mlmshrink.formula.matrix import Matrix
from mlmshrink.formula.membership import Membership
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.residuals import Cells, Residuals
from mlmshrink.formula.times import Clock
from mlmshrink.models.saved_variables import SavedVariables, portable
from mlmshrink.zones import plain_zones, time_zone

State = dict[str, Any]

_EXPRESSION = ("code", "name", "columns", "span")
_MATRIX = ("names", "terms", "products", "written")
_RESIDUALS = (
    "kind", "settings", "parameters", "axes", "visits", "series", "strata", "variance_by",
    "factors", "ratios",
)  # fmt: skip
_ROWS = ("index", "values", "codes", "weights", "positions")
_GROUP = ("name", "parts", "levels", "role", "level_variance", "squared_shares")
_MEMBERS = ("name", "codes", "shares")
_CLOCK = ("origin", "kind", "zone", "counts", "unit")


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
            "levels": variable.levels,
        }
        for variable in design.variables.values()
    ]
    groups = [
        {
            **fields_of(group, _GROUP),
            "membership": group.membership and tuple(group.membership),
            "relation": group.relation and group.relation.arrays(),
            "terms": [
                (fields_of(matrix, _MATRIX), correlated) for matrix, correlated in group.terms
            ],
        }
        for group in design.groups
    ]
    return {
        **fields_of(design, ("formula", "response", "offsets")),
        "variables": variables,
        "typical": dict(design.typical),
        "captured": portable(design.captured),
        "fixed": fields_of(design.fixed, _MATRIX),
        "groups": groups,
        "secondary": {
            role: (text, fields_of(fixed, _MATRIX), offsets)
            for role, (text, fixed, offsets) in design.secondary.items()
        },
        "zones": plain_zones(design.zones),
        "residuals": _residuals_state(design.residuals),
    }


def design_of(state: State) -> Design:
    """The design whose plain form this is."""
    variables = {
        v["expression"]["code"]: Variable(
            Expression(**v["expression"]), v["states"], v["levels"], v["width"]
        )
        for v in state["variables"]
    }
    groups = list(map(_group, state["groups"]))
    # Formats 1 and 2 have no zones.
    zones = state.get("zones", {})
    return Design(
        formula=state["formula"],
        variables=variables,
        typical=state["typical"],
        captured=SavedVariables(state["captured"]),
        response=state["response"],
        offsets=state["offsets"],
        fixed=Matrix(**state["fixed"]),
        groups=groups,
        secondary={
            role: Secondary(text, Matrix(**fixed), offsets)
            for role, (text, fixed, offsets) in state["secondary"].items()
        },
        zones={name: None if zone is None else time_zone(zone) for name, zone in zones.items()},
        residuals=_residuals(state["residuals"]),
    )


def _group(state: State) -> Group:
    relation = state["relation"]
    return Group(
        **{key: state[key] for key in _GROUP},
        terms=[(Matrix(**matrix), correlated) for matrix, correlated in state["terms"]],
        membership=state["membership"] and Membership(*state["membership"]),
        relation=relation and (Ancestry if "parents" in relation else Spectrum)(**relation),
    )


def _residuals_state(learnt: Residuals) -> State:
    clock = learnt.clock and fields_of(learnt.clock, _CLOCK)
    return fields_of(learnt, _RESIDUALS) | {
        "clock": clock,
        "cells": learnt.cells and tuple(learnt.cells),
    }


def _residuals(state: State) -> Residuals:
    clock = state["clock"] and Clock(**state["clock"])
    cells = state["cells"] and Cells(*state["cells"])
    return Residuals(**{key: state[key] for key in _RESIDUALS}, clock=clock, cells=cells)


def rows_state(rows: Rows) -> State:
    """The plain form of rows."""
    codes = {
        name: fields_of(levels, _MEMBERS) if isinstance(levels, Members) else levels
        for name, levels in rows.codes.items()
    }
    return fields_of(rows, _ROWS) | {"codes": codes}


def rows_of(state: State) -> Rows:
    """The rows whose plain form this is."""
    codes: State = {
        name: Members(**levels) if isinstance(levels, dict) else levels
        for name, levels in state["codes"].items()
    }
    return Rows(**{name: state[name] for name in _ROWS if name != "codes"}, codes=codes)
