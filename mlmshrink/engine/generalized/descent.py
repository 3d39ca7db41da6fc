"""Newton's method on the cone for Λ and the extras together, with secant corrections.

The working linear model's Hessian leaves out how the weights move, which for binary data is much.
The last few gradients put that back.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, diagonals, transposed
from mlmshrink.engine.cone import minimise_on_cone
from mlmshrink.engine.generalized.model import Linearised
from mlmshrink.engine.generalized.point import EXACT, Point
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.newton import Report
from mlmshrink.engine.paths import MAX_ITERATIONS, NEAR, Descent, Paths
from mlmshrink.engine.step import Local, Step

_MEMORY = 8
# The modes need to be no more exact than this share of the gain that led to them.
_FORCING = 1e-4


class Ends(NamedTuple):
    """Where each member ended, and the linear model of its last evaluated point."""

    descent: Descent
    extras: Floats
    linear: Linearised


class _Secants:
    """The last points of each member and their gradients, in the working covariance itself."""

    def __init__(self, layout: Layout, count: int, n_extras: int) -> None:
        self._layout = layout
        size = layout.n_columns
        self._covariances = np.full((2, count, _MEMORY, size, size), np.nan)
        self._extras = np.full((2, count, _MEMORY, n_extras), np.nan)

    def corrected(self, members: Ints, point: Point, local: Local, hessian: Floats) -> Floats:
        """Apply BFGS's update for each of the steps that led to these points."""
        basis, layout = local.basis, self._layout
        inverse = np.linalg.inv(np.where(np.isfinite(basis), basis, np.eye(basis.shape[1])))
        slope = transposed(inverse) @ layout.to_matrix(local.gradient) @ inverse
        own = np.array([point.lambdas @ transposed(point.lambdas), slope])
        self._trial = (
            np.concatenate([self._covariances[:, members], own[:, :, None]], axis=2),
            np.concatenate(
                [self._extras[:, members], np.array([point.extras, point.gradient])[:, :, None]],
                axis=2,
            ),
        )
        (steps, changes), extras = (np.diff(history, axis=2) for history in self._trial)
        steps = layout.to_vector(inverse[:, None] @ steps @ transposed(inverse)[:, None])
        changes = layout.to_vector(transposed(basis)[:, None] @ changes @ basis[:, None])
        steps, changes = np.concatenate([np.array([steps, changes]), extras], axis=3)
        return _updated(hessian, steps, changes, layout.n_parameters)

    def keep(self, members: Ints, better: Flags) -> None:
        """Remember the points that were accepted."""
        for kept, trial in zip((self._covariances, self._extras), self._trial, strict=True):
            kept[:, members[better]] = trial[:, better, 1:]


def _updated(hessian: Floats, steps: Floats, changes: Floats, m: int) -> Floats:
    # Across a large change of the reliabilities, a secant says little about the curvature here.
    usable = np.abs(steps[:, :, :m]).max(axis=2, initial=0) < LONG
    usable &= np.isfinite(changes.sum(axis=2))
    usable = np.cumprod(usable[:, ::-1], axis=1)[:, ::-1] > 0
    for pair in np.flatnonzero(usable.any(axis=0)):
        step, change = steps[:, pair], changes[:, pair]
        modelled = (hessian @ step[:, :, None])[:, :, 0]
        expected, found = (step * modelled).sum(axis=1), (step * change).sum(axis=1)
        # Powell's damping keeps the matrix positive definite.
        share = np.where(found < 0.2 * expected, 0.8 * expected / (expected - found), 1)[:, None]
        change = share * change + (1 - share) * modelled
        update = change[:, :, None] * (change / (step * change).sum(axis=1)[:, None])[:, None]
        update -= modelled[:, :, None] * (modelled / expected[:, None])[:, None]
        hessian = np.where(
            (usable[:, pair] & (expected > 1e-12))[:, None, None], hessian + update, hessian
        )
    return hessian


LONG = 0.3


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
    sizes = diagonals(hessian)[:, first:]
    if (
        broken := ~np.isfinite(value + (hessian.sum(axis=2) + gradient).sum(axis=1))
        | (sizes <= 0).any(axis=1)
    ).any():
        value[broken], start[broken], gradient[broken] = np.inf, 0, 0
        hessian[broken] = np.eye(hessian.shape[1])

    across = np.concatenate([hessian[:, first:, :first], gradient[:, first:, None]], axis=2)
    solved = np.linalg.solve(hessian[:, first:, first:], across)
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
    secants = _Secants(model.layout, count, point.extras.shape[1])
    origin, change = point.extras.copy(), np.zeros_like(point.extras)
    rival = to_beat if len(model.outcome.counts) == 1 else None
    for iteration in range(1, MAX_ITERATIONS + 1):
        local = point.local()
        hessian = point.information(local, step.gain[active] < NEAR)
        found, shift = _step(point, local, secants.corrected(active, point, local, hessian))
        # The last value was only as exact as its modes.
        slack = point.rounding + np.minimum(_FORCING * step.gain[active], 1) / 10
        better = paths.judge(active, found, slack)
        secants.keep(active, better)
        moved = active[better]
        origin[moved], change[moved] = point.extras[better], shift[better]
        if len(moved) == count:
            linear = point.linear
        else:
            for kept, new in zip(linear.arrays, point.linear.arrays, strict=True):
                kept[moved] = new[better]
        del point  # Frees its factor before the next is made.
        report(min(float(step.value.min()), to_beat))

        converged = paths.converged()
        searching = paths.searching(converged, iteration, rival)
        extras = origin + paths.advance(model.layout, searching, converged)[:, None] * change
        if model.outcome.dispersed:
            extras[:, 0] *= extras[:, 0] > 1e-12 * origin[:, 0]
        if not len(active := np.flatnonzero(searching)):
            break
        tolerance = np.clip(_FORCING * (step.gain * paths.length**2)[active], EXACT, 1)
        near = linear if len(active) == count else linear.members(active)
        point = Point(model.members(active), paths.lambdas[active], extras[active], near, tolerance)  # noqa: F841
    return Ends(paths.descent(converged, iteration), extras, linear)
