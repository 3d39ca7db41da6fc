"""A fit's model on other rows or under other parameters, as the user states them."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.effects.parameters import components, estimates
from mlmshrink.fitting.reduce import layout_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.other_study import study_of_table
from mlmshrink.formula.spelling import respelt, squeezed
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples


def truth_of(fit: Fitted, params: Any, *, complete: bool = False) -> Truth:
    """The parameters by their public names. Unless they are ``complete``, the fit has the rest."""
    values, truth = estimates(fit), Truth.of(fit.solution)
    given = _read(fit, values.index, {} if params is None else params)
    if complete and (missing := [name for name in values.index if name not in given]):
        raise ValueError(
            f"params has no value for {examples(missing, 30)}. "
            f"The model's parameters are {examples(values.index, 60)}."
        )
    # A separated coefficient keeps its finite stand-in, and a zero variance has no correlations.
    values.iloc[: len(truth.beta)] = truth.beta
    values = values.fillna(0)
    values[list(given)] = list(given.values())
    listed, unknown_scale = components(fit), fit.known_scale is None
    ends = np.cumsum([len(truth.beta), len(listed), unknown_scale])
    beta, random, sigma, residual = np.split(values.to_numpy(), ends)
    names = values.index[ends[0] : ends[1]]
    if (sigma <= 0).any():
        raise ValueError(f"sigma must be positive, not {sigma[0]:g}.")
    return truth._replace(
        beta=beta,
        root=_root(fit, random) if names.isin(given).any() else truth.root,
        scale=float(sigma[0] ** 2) if unknown_scale else truth.scale,
        residual_params=dict(zip(truth.residual_params, residual.tolist(), strict=True)),
    )


def _read(fit: Fitted, names: pd.Index, params: Any) -> dict[str, float]:
    if not isinstance(params, Mapping | pd.Series):
        raise ValueError(f"params must be a dict with values for {examples(names, 60)}.")
    given, known = {}, {squeezed(name): name for name in names}
    for key, value in params.items():
        spelt = squeezed(respelt(fit.design, fit.coefficient_names, str(key)))
        if (name := key if key in names else known.get(spelt)) is None:
            raise ValueError(
                f"There is no parameter {key!r}. The model's are {examples(names, 60)}."
            )
        if not isinstance(value, Real) or not np.isfinite(float(value)):
            raise ValueError(f"The parameter {key!r} must be a finite number, not {value!r:.40}.")
        given[name] = float(value)
    return given


def _root(fit: Fitted, values: Floats) -> Floats:
    """The K × K root of the covariance that has these sds and correlations."""
    layout, listed = fit.problem.layout, components(fit)
    sds, root = np.zeros(layout.n_columns), np.eye(layout.n_columns)
    for (name, _, _, (i, j)), value in zip(listed, values, strict=True):
        if i != j:
            root[i, j] = root[j, i] = value
        elif value < 0:
            raise ValueError(f"{name} must not be negative, and is {value:g}.")
        else:
            sds[i] = value
    for block in layout.blocks:
        sizes, axes = np.linalg.eigh(root[block, block])
        if sizes[0] < -1e-8:
            names = [n for n, _, _, (i, j) in listed if i != j and block.start <= i < block.stop]
            raise ValueError(f"No covariance matrix has these values of {examples(names, 10)}.")
        root[block, block] = axes * np.sqrt(np.maximum(sizes, 0)) @ axes.T
    return sds[:, None] * root


def on_rows(fit: Fitted, design: Design, rows: Rows) -> Fitted:
    """The fit with another study's rows: good for drawing responses and for ``with_response``."""
    changes: dict[str, Any] = {"layout": layout_of(design), "known_plan": fit.problem.plan}
    problem = replace(fit.problem, nobs=len(rows), **changes)
    return replace(fit, design=design, kept_rows=rows, problem=problem, partitions=None)


def on_table(fit: Fitted, table: Table, weights: Any, truth: Truth) -> tuple[Fitted, Ints]:
    """The same for a table's complete rows, and their positions in it."""
    design, rows, kept = study_of_table(fit.design, table, weights)
    weighted = fit.problem.log_weights if fit.kept_rows is None else fit.rows.weights is not None
    if weighted and weights is None:
        raise ValueError("The fit has weights, so give those of the new rows too, as weights=.")
    for role in fit.family.formulas if fit.aliased else ():
        fixed, basis = design.of_role(role).fixed, fit.basis(role)
        chunks = rows.chunks(len(fixed.names))
        if not all(basis.estimable(rows.build(fixed, chunk).T).all() for chunk in chunks):
            raise ValueError(
                "The new rows depend on columns that the fit could not estimate: "
                f"{examples(fit.aliased)}. Leave out those cells."
            )
    if truth.residual_params.get("rho", 0) < 0 and not design.residuals.settings.get(
        "regular", True
    ):
        raise ValueError("A negative rho needs gaps that are multiples of the fit's smallest.")
    return on_rows(fit, design, rows), kept
