"""Finding the rows that the fixed effects predict perfectly.

Rows are *separated* if some change of β moves them all towards the bounds at which they were
observed, and moves no other row. The likelihood's supremum is then that of the other rows.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.dense import inverse_cholesky, triangular_root
from mlmshrink.engine.generalized.model import Columns, Model

_MAX_ITERATIONS, _CONVERGED = 100, 1e-9
# Newton's method leaves a separated row with a larger logit than this.
_AT_BOUND = 12.0
_ZERO = 1e-7
# Above the rounding error of ill-conditioned columns, and below what an outlier leaves of its own.
_UNSEEN = 1e-9


class Separation(NamedTuple):
    """In the working columns.

    Attributes
    ----------
    signs
        The bound of each separated row, as ±1, and zero for the others.
    directions
        p × d: a basis of the changes of β that only those rows respond to.
    outward
        One of those changes, which takes them all at least one unit towards their bounds.
    """

    signs: Floats
    directions: Floats
    outward: Floats


def find_separation(model: Model) -> Separation | None:
    """That of the first response, if it has any. Beyond a hurdle, no row's probability is one."""
    outcome, fixed = model.outcome, model.fixed
    signs = outcome.response.distribution.bounds(outcome.y[0], outcome.trials)
    if outcome.response.hurdle or not signs.any():
        return None
    if not len(fixed) or (beta := _unbounded(fixed, signs)) is None:
        return None
    sizes = np.linalg.norm(fixed, axis=1)
    columns, suspects = fixed / sizes[:, None], signs * (beta @ fixed) > _AT_BOUND
    while suspects.any() and (free := _unseen(columns, ~suspects)).size:
        loads = free.T @ columns
        lengths = np.linalg.norm(loads, axis=0)
        # A row that is only extreme does not move with the others.
        sure = suspects & (lengths > _ZERO * np.linalg.norm(columns, axis=0))
        if (
            not sure.any()
            or (way := _unbounded(loads[:, sure] / lengths[sure], signs[sure])) is None
        ):
            return None
        margins = way @ loads * signs
        sure &= margins > _AT_BOUND * lengths
        if np.array_equal(sure, suspects):
            outward = free @ way / sizes / margins[sure].min()
            return Separation(signs * sure, free / sizes[:, None], outward)
        suspects = sure
    return None


def finite_columns(model: Model, separation: Separation) -> Floats:
    """The rows of this combine X's columns into those that the other rows determine."""
    sizes = np.linalg.norm(model.fixed, axis=1)
    return linalg.null_space(separation.directions.T * sizes).T / sizes * model.n_rows**0.5


def without_separated_rows(model: Model, separation: Separation | None) -> Model:
    """The model in which those rows have the weight zero."""
    if separation is None:
        return model
    weights = model.outcome.weights * (separation.signs == 0)
    return replace(model, outcome=model.outcome.with_values(weights=weights))


def limiting_model(model: Model, separation: Separation | None) -> Model:
    """The model that the likelihood tends to: the separated rows no longer count (Geyer 2009)."""
    if separation is None:
        return model
    kept, columns = separation.signs == 0, finite_columns(model, separation)
    mean = Columns(columns @ model.fixed * kept, model.formulas["mean"].offset * kept)
    parameters = replace(
        model.parameters, maps={**model.parameters.maps, "mean": np.eye(len(columns))}
    )
    model = without_separated_rows(model, separation)
    return replace(model, formulas=model.formulas | {"mean": mean}, parameters=parameters)


def _unbounded(fixed: Floats, signs: Floats) -> Floats | None:
    """Fit a logistic regression in which the rows between their bounds are held at zero.

    A Newton step that moves no row far proves that there is no separation, by Stiemke's lemma.
    That usually takes one or two steps. Otherwise this returns where the fit ended.
    """
    beta, eta, inside = np.zeros(len(fixed)), np.zeros(len(signs)), signs == 0

    def loss(eta: Floats) -> float:
        return float(np.where(inside, eta**2 / 2, np.logaddexp(0, -signs * eta)).sum())

    for _ in range(_MAX_ITERATIONS):
        misses = special.expit(-signs * eta)
        gradient = fixed @ np.where(inside, -eta, signs * misses)
        hessian = fixed * np.where(inside, 1, misses * (1 - misses)) @ fixed.T
        root = inverse_cholesky((hessian * (1 + 1e-13 * np.eye(len(beta))))[None])[0]
        step = root @ gradient @ root
        if not gradient @ step > _CONVERGED * (np.abs(eta).max() > _AT_BOUND) - 1e-300:
            break
        change = step @ fixed
        if (signs * change * (1 - misses)).max() < 0.9 and np.abs(eta).max() < _AT_BOUND:
            return None
        while np.abs(change).max() > 2 and not loss(eta + change) <= loss(eta):
            step, change = step / 2, change / 2
        beta, eta = beta + step, eta + change
    return beta


def _unseen(columns: Floats, rows: Flags) -> Floats:
    """An orthonormal basis of the combinations of unit columns that vanish in some rows."""
    size = len(columns)
    triangle = triangular_root(np.r_[np.zeros((size, size)), columns[:, rows].T])
    _, values, axes = linalg.svd(triangle)
    return axes[values < _UNSEEN].T
