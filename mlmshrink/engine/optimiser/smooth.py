"""Any smooth function of a vector as an `Objective`: one with a cone of no covariances."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.optimiser.cone import cone_of
from mlmshrink.engine.optimiser.differences import DIFFERENCE, Smooth, second_order
from mlmshrink.engine.optimiser.minimise import Pace, minimise
from mlmshrink.engine.optimiser.paths import Paths, Step

# A step moves no variable further than this, or with secants than so many times the one before.
_LONGEST, _GROWTH = 3.0, 4.0
# A refused step that should have gained less than this is too short for a hill to hide in.
_SHORT_GAIN = 1e-3
_PATIENCE, _SLOW = 15, 0.5


class Minima(NamedTuple):
    """Where each start led, the value there, and the Hessian that its steps have learnt."""

    positions: Floats
    values: Floats
    hessians: Floats


def _positive_definite(hessians: Floats, flattest: float) -> Floats:
    """The same axes, with curvatures that are as large and at least ``flattest``."""
    curvatures, axes = np.linalg.eigh(hessians)
    return axes * np.maximum(np.abs(curvatures), flattest)[:, None] @ transposed(axes)


def minimise_smooth(
    function: Smooth, starts: Floats, tolerance: float, *, hessians: Floats | None = None,
    bounds: Floats | None = None, flattest: float = 1e-6,
) -> Minima:  # fmt: skip
    """Minimise from each start. One that can descend no further ends at its best point.

    Parameters
    ----------
    tolerance
        A step that should gain less than this is the last.
    hessians
        First guesses, for secants to correct. Without them, each step has its own by differences.
    bounds
        The lowest values above the highest. A variable is held where the two are equal.
    flattest
        The least curvature that differences are believed to show.
    """
    objective = _SmoothObjective(function, starts, hessians, bounds, tolerance, flattest)
    found = minimise(objective)
    return Minima(
        found.auxiliary, found.value - np.where(found.converged, found.gain, 0), objective.hessians
    )


class _SmoothObjective:
    """Newton's steps within bounds. Secants that make slow progress give way to differences."""

    one_response = False

    def __init__(
        self, function: Smooth, starts: Floats, hessians: Floats | None, bounds: Floats | None,
        tolerance: float, flattest: float,
    ) -> None:  # fmt: skip
        count, size = starts.shape
        self._function, self._flattest = function, flattest
        self._bounds = np.array([[-np.inf], [np.inf]]).repeat(size, 1) if bounds is None else bounds
        self._held = self._bounds[0] == self._bounds[1]
        starts = starts.clip(*self._bounds)
        self.paths = Paths(cone_of(()), np.zeros((count, 0, 0)), starts)
        self.pace = Pace(tolerance, np.inf, _PATIENCE + size, _SLOW)
        self.hessians = np.zeros((count, size, size)) + (
            np.eye(size) if hessians is None else hessians
        )
        self._secants = hessians is not None
        self._gradients = np.zeros((count, size))

    def step(self, members: Ints) -> tuple[Step, Floats]:
        """The step from some members' trials, with the Hessian that the way there suggests."""
        best = self.paths.step
        positions = self.paths.auxiliary.take(members, 0).clip(*self._bounds)
        if self._secants:
            values, gradients = self._function(positions)
        else:
            values, gradients, hessians = self._observed(positions)
        sound = np.isfinite(values + gradients.sum(axis=1))
        values, gradients = np.where(sound, values, np.nan), np.where(sound[:, None], gradients, 0)
        moves = (positions - best.origin[members]) * (best.value[members, None] < np.inf)
        before = self._gradients[members]
        if self._secants:
            hessians = _updated(self.hessians[members], moves, gradients - before)
        self._trial = gradients, hessians, sound & (np.vecdot(gradients + before, moves) < 0)
        longest = np.maximum(
            _GROWTH * self._secants * np.abs(moves).max(axis=1, initial=0), _LONGEST
        )
        change, slope, gain = self._newton(positions, gradients, hessians, longest)
        return Step(best.basis[members], positions, change, values, slope, gain), 0.0 * members

    def accept(self, members: Ints, better: Flags) -> None:
        """Keep what the better trials have shown, and end the searches that cannot descend."""
        (gradients, hessians, downhill), paths = self._trial, self.paths
        moved = members[better]
        self._gradients[moved], self.hessians[moved] = gradients[better], hessians[better]
        # If the value rose where the gradients at both ends say that it fell, one of them has
        # reached the limit of its accuracy, and shorter steps would do no better.
        if len(refused := members[downhill & ~better]):
            paths.length[refused] *= paths.step.gain[refused] > _SHORT_GAIN

    def observed_steps(self, members: Ints) -> None:
        """Forget the secants of some members, and aim them by differences of the gradient."""
        step, positions = self.paths.step, self.paths.step.origin[members]
        self.hessians[members] = hessians = self._observed(positions)[2]
        longest = np.maximum(_GROWTH * np.abs(step.change[members]).max(axis=1), _LONGEST)
        found = self._newton(positions, self._gradients[members], hessians, longest)
        step.change[members], step.slope[members], _ = found

    def _observed(self, positions: Floats) -> tuple[Floats, Floats, Floats]:
        free = ~self._held
        signs = np.where(positions + DIFFERENCE > self._bounds[1], -1.0, 1.0) * free
        values, gradients, hessians = second_order(self._function, positions, signs)
        hessians = hessians * (free[:, None] & free) + np.diag(self._held)
        return values, gradients, _positive_definite(hessians, self._flattest)

    def _newton(
        self, positions: Floats, gradients: Floats, hessians: Floats, longest: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """The steps, the slopes along them, and the falls of the quadratic models."""
        # One huge secant, as beside a pole, can round the rest of a Hessian away.
        hessians = hessians * (1 + 1e-14 * np.eye(gradients.shape[1]))
        change = -np.linalg.solve(hessians, gradients[:, :, None])[:, :, 0]
        low, high = self._bounds[:, None] - positions
        for i in ((change < low) | (change > high)).any(axis=1).nonzero()[0]:
            change[i] = _within(hessians[i], gradients[i], low[i], high[i])
        slope = np.vecdot(gradients, change)
        gain = -slope - np.vecdot(np.vecdot(hessians, change[:, None]), change) / 2
        share = longest / np.maximum(np.abs(change).max(axis=1, initial=0), longest)
        return change * share[:, None], slope * share, gain


def _updated(hessians: Floats, moves: Floats, changes: Floats) -> Floats:
    """BFGS's update, with Powell's damping to keep the matrices positive definite."""
    modelled = np.vecdot(hessians, moves[:, None])
    expected, found = np.vecdot(modelled, moves) + 1e-300, np.vecdot(changes, moves)
    share = 0.8 * expected / np.maximum(expected - found, 0.8 * expected) * (expected > 1e-14)
    changes = modelled + share[:, None] * (changes - modelled)
    plus = changes / (expected + share * (found - expected))[:, None]
    minus = modelled / expected[:, None]
    return hessians + (plus[:, :, None] * changes[:, None] - minus[:, :, None] * modelled[:, None])


def _within(hessian: Floats, gradient: Floats, low: Floats, high: Floats) -> Floats:
    """Descend a quadratic, holding each variable from where it meets one of its bounds."""
    change = np.zeros(len(gradient))
    free = np.flatnonzero(np.where(gradient > 0, low < 0, high > 0))
    while len(free):
        rows = hessian[free]
        further = -np.linalg.solve(rows[:, free], gradient[free] + rows @ change)
        room = np.abs(np.where(further < 0, low[free], high[free]) - change[free])
        shares = room / (np.abs(further) + 1e-150)
        change[free] += min(shares[first := shares.argmin()], 1) * further
        if shares[first] >= 1:
            break
        free = np.delete(free, first)
    return change
