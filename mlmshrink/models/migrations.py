"""Bringing the state of a fit that an earlier release saved to today's format."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import series_order
from mlmshrink.engine.optimiser.minimise import Optimum
from mlmshrink.engine.rows.crossproducts import CrossProducts, nesting_of
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.fitting.reduce import layout_of
from mlmshrink.formula.residuals import ratio_names
from mlmshrink.models.saved_design import State, design_of, rows_of

_INDEPENDENT: State = {
    "kind": "", "settings": {}, "parameters": [], "axes": [], "variance_by": "", "ratios": [],
    "visits": None, "series": None, "strata": None, "clock": None, "cells": None,
    "factors": np.zeros((1, 1), int),
}  # fmt: skip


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
    earlier = _design_from_format_2(state["design"]) | {"residuals": _INDEPENDENT}
    design = design_of(_design_from_format_3(earlier))
    nesting = nesting_of(layout_of(design), state["products"]["edges"])
    state["problem"] = state["problem"] | {"nesting": nesting}
    if state["rows"] is not None:
        state["rows"] = state["rows"] | {"serial": None}
        rows = rows_of(_rows_from_format_2(state["rows"]) | {"positions": {}})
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
    """Format 4 has more families and residual structures, and a second solver."""
    state = _structure_from_format_3(state) | {"sandwich": None}
    state |= {"format": 4, "design": _design_from_format_3(state["design"]), "bases": {}}
    state["solver"] = "direct"
    return _generalized_from_format_3(state) if state["family"] else state


def _design_from_format_3(design: State) -> State:
    plain = {"role": "mean", "membership": None, "relation": None}
    units = dict.fromkeys(("level_variance", "squared_shares"), 1.0)
    groups = [entry | plain | units for entry in design["groups"]]
    return design | {"groups": groups, "secondary": {}}


def _generalized_from_format_3(state: State) -> State:
    """Cov(β) was held in the place of X'WX, which only format 3 kept too."""
    old, products, (directions, cone) = state["estimates"], state["products"], state["limits"]
    layout, fixed_map = layout_of(design_of(state["design"])), state["problem"]["fixed_map"]
    problem = Problem(
        layout, CrossProducts(**products), **state["problem"], spread=None, solver="direct"
    )
    criterion = problem.criterion(reml=False, scale=1.0)
    final = criterion.at(Optimum(**state["optimum"]).exact[None])
    alpha, gram = [] if old["alpha"] is None else [np.log1p(old["alpha"])], products["fixed"].copy()
    if old["fixed_gram"] is not None:
        gram[:-1, :-1] = old["fixed_gram"]
    estimates = {
        "value": old["value"],
        "rule": (old["nodes"], 0, -1),
        "auxiliary": np.r_[alpha, np.linalg.solve(fixed_map[:-1, :-1], -fixed_map[:-1, -1])],
        "cov_root": np.pad(final.cov_root[0], (len(alpha), 0)),
        "positive_weights": old["fixed_gram"] is not None,
    }
    # The check of the file now sees how far the old criterion is from what was saved.
    damage = state["criterion"] - final.value[0]
    return state | {
        # "auto" was Laplace's approximation wherever there was more than one random effect.
        "family": state["family"] | ({"nagq": old["nodes"]} if layout.n_columns > 1 else {}),
        "estimates": estimates,
        "products": products | {"fixed": gram},
        "limits": (np.pad(directions, ((len(alpha), 0), (0, 0))), cone),
        "criterion": final.at_estimate(final.cov_root[0].copy()).value[0] + damage,
    }


def _structure_from_format_3(state: State) -> State:
    """AR(1) was the one correlation, and ψ had its entry with or without it."""
    old, rows, estimates = state["design"]["residuals"], state["rows"], state["serial"]
    residuals, positions, structure = dict(_INDEPENDENT), {}, None
    if old is not None:
        psi, errors = estimates["psi"][old["time"] is None :], estimates["errors"]
        # Errors can be computed again from the rows, with what Kenward and Roger's method needs.
        errors = None if rows else errors and (*errors, np.zeros((0, 0)), np.zeros((0, 0, 0)))
        structure = {"psi": psi, "shares": estimates["shares"], "errors": errors, "inflation": None}
        residuals |= {key: old[key] for key in ("series", "strata", "clock")}
        if rows is not None:
            times, series, strata = rows["serial"]
            positions = {"places": times[None], "series": series, "strata": strata}
        if (levels := old["strata"]) is not None:
            ratios = ratio_names(levels)
            residuals |= {
                "variance_by": levels.name,
                "factors": np.arange(len(levels))[None],
                "ratios": ratios,
            }
        if old["time"] is not None:
            settings = {key: old[key] for key in ("step", "regular")}
            settings |= {"unit": old["clock"]["unit"] if old["clock"] else 1.0}
            settings["typical"] = _typical_steps(old, positions, estimates)
            residuals |= {
                "kind": "AR1",
                "settings": settings,
                "parameters": ["rho"],
                "axes": [old["time"]],
            }
    return state | {
        "design": state["design"] | {"residuals": residuals},
        "rows": rows and rows | {"positions": positions},
        "structure": structure,
    }


def _typical_steps(old: State, positions: State, estimates: State) -> float:
    """The median gap. Without the rows it only says where the correlation's bound is."""
    if not positions:
        at_bound = (x := abs(estimates["psi"][0])) and not estimates["free"][0]
        return float(np.log1p(-1e-8) / -np.log1p(2 / np.expm1(2 * x))) if at_bound else 1.0
    (times,), series = positions["places"], positions["series"]
    order = series_order(times, series)
    steps = np.diff(times[order])[np.diff(series[order]) == 0] / old["step"]
    return float(np.median(np.rint(steps) if old["regular"] else steps))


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
