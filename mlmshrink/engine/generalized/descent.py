"""Newton's method on the cone for Λ and the extras together, with secant corrections.

The working linear model's Hessian leaves out how the weights move, which for binary data is much.
The last few gradients put that back.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.cone import minimise_on_cone
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.hessian import Observed
from mlmshrink.engine.generalized.model import Linearised
from mlmshrink.engine.generalized.modes import EXACT, POLISHED
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.generalized.secants import Secants
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.newton import Report
from mlmshrink.engine.paths import MAX_ITERATIONS, NEAR, Descent, Paths
from mlmshrink.engine.step import Local, Step

# After this many iterations, a gain that shrinks more slowly than this calls for the exact Hessian.
_PATIENCE, _SLOW = 12, 0.3
# The modes need to be no more exact than this share of the gain that led to them.
_FORCING = 1e-4
_NEARBY = 0.3
# A step with at most this gain is the last if the rate so far leaves less than that after it.
_SMALL_GAIN, _LEFTOVER = 1e-5, 1e-9
# A value may be off by this many times its modes' tolerance, which matters after short steps.
_MARGIN, _SHORT_STEP = 30, 0.1


class Ends(NamedTuple):
    """Where each member ended, and the linear model of its last evaluated point."""

    descent: Descent
    extras: Floats
    linear: Linearised


@lru_cache(maxsize=4)
def _with_dispersion(layout: Layout) -> Layout:
    """α may reach zero as a variance may, so it is one more block of the cone."""
    return Layout((*layout.levels, 1), (*layout.block_sizes, (1,)))


def _step(point: Point, local: Local, hessian: Floats) -> tuple[Step, Floats]:
    """The step in the covariances and that in the extras, with β eliminated first."""
    layout, m, value = point.model.layout, point.model.layout.n_parameters, local.value
    cone = _with_dispersion(layout) if point.model.outcome.dispersed else layout
    first = cone.n_parameters
    start = np.c_[layout.to_vector(local.origin), point.extras[:, : first - m]]
    gradient = np.c_[local.gradient, point.gradient]
    root = inverse_cholesky(hessian[:, first:, first:])
    check = value + (hessian.sum(axis=2) + gradient).sum(axis=1) + root.sum(axis=(1, 2))
    if (broken := ~np.isfinite(check)).any():
        value[broken], start[broken], gradient[broken], root[broken] = np.inf, 0, 0, 0
        hessian[broken] = np.eye(hessian.shape[1])

    across = np.concatenate([hessian[:, first:, :first], gradient[:, first:, None]], axis=2)
    solved = transposed(root) @ (root @ across)
    taken = transposed(across) @ solved
    change, gain = minimise_on_cone(
        cone,
        start,
        gradient[:, :first] - taken[:, :-1, -1],
        hessian[:, :first, :first] - taken[:, :-1, :-1],
    )
    change = np.c_[change, -solved[:, :, -1] - (solved[:, :, :-1] @ change[:, :, None])[:, :, 0]]
    gain, slope = gain + np.abs(taken[:, -1, -1]) / 2, (gradient * change).sum(axis=1)
    step = Step(local.basis, local.origin, layout.to_matrix(change[:, :m]), value, slope, gain)
    return step, change[:, m:]


def descend(point: Point, report: Report = lambda _: None, *, to_beat: float = np.inf) -> Ends:
    """Minimise from each member of ``point``. If all share one response, they compete."""
    model, paths, count = point.model, Paths(point.lambdas), len(point.lambdas)
    step, active, linear = paths.step, np.arange(count), point.linear
    secants = Secants(model.layout, count, point.extras.shape[1])
    origin, change = point.extras.copy(), np.zeros_like(point.extras)
    exactness = np.zeros(count)
    formed_at = linear.eta
    rival = to_beat if len(model.outcome.counts) == 1 else None
    for iteration in range(1, MAX_ITERATIONS + 1):
        local = point.local()
        # This costs most where X is wide, and while η stays put the secants keep it up to date.
        if iteration == 1 or count > 1 or not np.abs(point.linear.eta - formed_at).max() < _NEARBY:
            fixed, formed_at = point.fixed_information(), point.linear.eta
        hessian = point.information(local, step.gain[active] < NEAR, fixed)
        found, shift = _step(point, local, secants.corrected(active, point, local, hessian))
        # A value is only as exact as its modes, so one that no short step beats may be too low.
        doubt = _MARGIN * exactness[active] * (paths.length[active] < _SHORT_STEP)
        better = paths.judge(active, found, point.rounding + doubt)
        secants.keep(active, better)
        moved = active[better]
        origin[moved], change[moved] = point.extras[better], shift[better]
        exactness[moved] = point.tolerance[better]
        if len(moved) == count:
            linear = point.linear
        else:
            for kept, new in zip(linear.arrays, point.linear.arrays, strict=True):
                kept[moved] = new[better]
        del point  # Frees its factor before the next is made.
        report(min(float(step.value.min()), to_beat))

        converged = paths.converged()
        converged |= (step.gain < _SMALL_GAIN) & (step.gain * paths.rate < _LEFTOVER)
        searching = paths.searching(converged, iteration, rival)
        if iteration >= _PATIENCE:
            for member in np.flatnonzero(searching & paths.crawling(_SLOW)):
                own, near = model.members(np.array([member])), linear.members(np.array([member]))
                centre = Point(
                    own, paths.lambdas[member, None], origin[member, None], near, POLISHED
                )
                if (exact := Observed(centre, paths.zero[member]).newton_point()) is not None:
                    paths.aim(np.array([member]), exact[0] * ~paths.zero[member])
                    change[member] = exact[1] - origin[member]
        extras = origin + paths.advance(model.layout, searching, converged)[:, None] * change
        if model.outcome.dispersed:
            extras[:, 0] *= extras[:, 0] > 1e-12 * origin[:, 0]
        if not len(active := np.flatnonzero(searching)):
            break
        tolerance = np.clip(_FORCING * (step.gain * paths.length**2)[active], EXACT, 1)
        near = linear if len(active) == count else linear.members(active)
        point = Point(model.members(active), paths.lambdas[active], extras[active], near, tolerance)  # noqa: F841
    return Ends(paths.descent(converged, iteration), extras, linear)
