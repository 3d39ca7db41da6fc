"""A fit as plain data: dicts, lists, strings, numbers, arrays and the user's own labels.

``docs/saving.md`` describes the format. It names none of our classes, so they may change.
"""

import pkgutil
from dataclasses import replace
from typing import Any

import numpy as np

from mlmshrink.engine.linear.solution import Nodes
from mlmshrink.engine.optimiser.minimise import Optimum
from mlmshrink.engine.robust.shares import Sandwich, Shares
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.problem import Problem, Spread
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.family import Family, Gaussian
from mlmshrink.fitting.prepared import Basis, Prepared
from mlmshrink.fitting.reduce import layout_of
from mlmshrink.fitting.solve import estimator_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.frame import Dropped
from mlmshrink.models.files import LOADER
from mlmshrink.models.migrations import migrated
from mlmshrink.models.plain import plain, revived
from mlmshrink.models.saved_design import (
    State,
    design_of,
    design_state,
    fields_of,
    rows_of,
    rows_state,
)

FORMAT = 4

_PRODUCTS = ("fixed", "random_fixed", "within", "edges", "between")
_PROBLEM = (
    "fixed_map", "random_map", "kept", "null_space", "counts", "nesting",
    "mean_squares", "fixed_means", "fixed_squares", "nobs", "log_weights", "mean_inverse_weight",
)  # fmt: skip
_SANDWICH = ("kind", "name", "codes")
_OPTIMUM = ("lambdas", "zero", "converged", "gain", "iterations")


class Pickled:
    """Pickles as a call of the loader on a fit's state."""

    def __init__(self, fit: Fitted) -> None:
        self._fit = fit

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name(LOADER), (to_state(self._fit),)


def to_state(fit: Fitted) -> State:
    """The plain form of a fit."""
    state = {
        "format": FORMAT,
        "options": {"reml": fit.reml, "scale": fit.known_scale},
        "solver": fit.solution.criterion.plan.name,
        "design": design_state(fit.design),
        "products": fields_of(fit.problem.products, _PRODUCTS),
        "problem": fields_of(fit.problem, _PROBLEM),
        "bases": {role: tuple(basis) for role, basis in fit.secondary.items()},
        "spread": fit.problem.spread and tuple(fit.problem.spread),
        "optimum": fields_of(fit.solution.optimum, _OPTIMUM),
        "criterion": float(fit.solution.final.value[0]),
        **dict.fromkeys(("family", "estimates", "limits", "structure")) | fit.saved(),
        "lasting": _lasting_state(fit),
        "sandwich": fit.sandwich
        and fields_of(fit.sandwich, _SANDWICH) | {"shares": tuple(fit.sandwich.shares)},
        "dropped": (fit.dropped.missing, fit.dropped.zero_weight),
        "rows": None if fit.kept_rows is None else rows_state(fit.kept_rows),
    }
    return {key: plain(part) for key, part in state.items()}


def from_state(state: State) -> Fitted:
    """Rebuild a fit, and check that it still gives its criterion."""
    if state["format"] > FORMAT:
        raise ValueError(
            f"This fit was saved in format {state['format']}, and this mlmshrink reads up to "
            f"format {FORMAT}. Upgrade mlmshrink."
        )
    state = migrated(revived(state))
    design, options = design_of(state["design"]), state["options"]
    rows = state["rows"] and rows_of(state["rows"])
    products, spread = CrossProducts(**state["products"]), state["spread"]
    problem = Problem(
        layout_of(design),
        products,
        **state["problem"],
        spread=spread and Spread(*spread),
        solver=state["solver"],
    )
    dropped, optimum = Dropped(*state["dropped"]), Optimum(**state["optimum"])
    family = Family(**state["family"]) if state["family"] else Gaussian()
    prepared = Prepared(design, problem, dropped, rows, options["reml"], options["scale"], family)
    prepared = prepared.with_options(secondary={r: Basis(*b) for r, b in state["bases"].items()})
    with single_threaded_blas():
        fit = estimator_of(prepared).restore(prepared, optimum, state)
    final = (solution := fit.solution).final
    # Another machine or release may draw other probes.
    allowed = 1e-6 + 100 * final.rounding + 2 * final.solver.slack(np.array([np.inf]))
    if not abs(final.value[0] - state["criterion"]) <= allowed[0]:
        raise ValueError(
            "This saved fit is damaged: it no longer gives its criterion. Fit it again."
        )
    if (lasting := state["lasting"]) is not None:
        parts = [(CrossProducts(**sums), lambdas) for sums, lambdas in lasting["nodes"]]
        solution.nodes = Nodes(parts, lasting["weights"]) if parts else None
        solution.plain_products = lasting["products"] and CrossProducts(**lasting["products"])
    if sandwich := state["sandwich"]:
        fit = replace(fit, sandwich=Sandwich(**sandwich | {"shares": Shares(*sandwich["shares"])}))
    return fit


def _lasting_state(fit: Fitted) -> State | None:
    """What the groups' tables need in place of the rows, where those are gone."""
    if fit.kept_rows is not None or not fit.needs_rows:
        return None
    parts, weights = fit.solution.nodes or ([], None)
    products = fit.solution.plain_products
    return {
        "nodes": [(fields_of(sums, _PRODUCTS), lambdas) for sums, lambdas in parts],
        "weights": weights,
        "products": products and fields_of(products, _PRODUCTS),
    }
