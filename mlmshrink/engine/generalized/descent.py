"""Newton steps for Λ and the auxiliary parameters together, with secant corrections.

The working linear model's Hessian leaves out how the weights move, which for binary data is much.
The last few gradients put that back.
"""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.generalized.hessian import Observed
from mlmshrink.engine.generalized.model import Linearised
from mlmshrink.engine.generalized.modes import EXACT, POLISHED
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.optimiser.cone import cone_of
from mlmshrink.engine.optimiser.minimise import Descent, Pace, Report, minimise
from mlmshrink.engine.optimiser.paths import NEAR, Paths, Step
from mlmshrink.engine.optimiser.quadratic import minimise_quadratic
from mlmshrink.engine.optimiser.secants import Secants

# The modes need to be no more exact than this share of the gain that led to them.
_FORCING = 1e-4
_NEARBY = 0.3
# A predictor beside the mean may move this much, and more if it is far out already.
_LEAP = 4.0
# A value may be off by this many times its modes' tolerance, which matters after short steps.
_MARGIN, _SHORT_STEP = 30, 0.1


class Ends(NamedTuple):
    """Where each member ended, and the linear model of its last evaluated point."""

    descent: Descent
    linear: Linearised


class MarginalObjective:
    """The marginal likelihood for a search that starts at each member of ``point``.

    Attributes
    ----------
    linear
        The working linear model at each member's best point, from which the next modes start.
    """

    def __init__(self, point: Point, pace: Pace) -> None:
        self._model, self._integral, self.pace = point.model, point.integral, pace
        cone, count = point.model.layout.cone, len(point.lambdas)
        self.paths = Paths(cone, point.lambdas, point.auxiliary)
        self.one_response, self.linear = len(point.model.outcome.data) == 1, point.linear
        # A parameter that may reach zero, as a variance may, is one more block of the cone.
        self._cone = cone_of(cone.sizes + (1,) * point.model.parameters.n_bounded)
        self._secants = Secants(cone, count, self.paths.step.origin.shape[1])
        self._first, self._exactness = [point], np.zeros(count)
        self._inform(point)

    def _inform(self, point: Point) -> None:
        self._information = point.information.matrix
        self._informed_at = point.linear.eta, point.fixed[:, 1:]

    def step(self, members: Ints) -> tuple[Step, Floats]:
        """Newton's step from some members' trials, and how far each value may be off."""
        paths, point = self.paths, self._first.pop() if self._first else self._trial(members)
        local = point.local(paths.step.gain[members] < NEAR)
        origin = np.concatenate([local.origin, point.auxiliary], axis=1)
        gradient = np.concatenate([local.gradient, point.gradient], axis=1)
        model = point.quadratic_model(local, gradient, self._information)
        self._secants.correct(
            members, np.ascontiguousarray(point.lambdas), local.basis, origin, model
        )
        change, gain = minimise_quadratic(self._cone, origin, model)
        change *= self._trusted(point, change[:, local.origin.shape[1] :])
        self._pending = point.linear, point.tolerance
        # A value is only as exact as its modes, so one that no short step beats may be too low.
        doubt = _MARGIN * self._exactness * (paths.length < _SHORT_STEP)
        if slack := self._integral.slack:
            reach = paths.length * np.sqrt(paths.step.gain.clip(0, 100))
            doubt += np.sqrt(self._exactness) + slack * reach
        step = Step(local.basis, origin, change, local.value, np.vecdot(gradient, change), gain)
        return step, point.rounding + doubt[members] + point.solver.slack(paths.step.gain[members])

    def _trusted(self, point: Point, change: Floats) -> Floats | float:
        """The share of each step that keeps the other predictors from leaping onto a plateau."""
        model = point.model
        if len(model.predictors) == 1:
            return 1.0
        now = point.fixed[:, 1:]
        moves = np.abs(model.fixed_part(point.auxiliary + change)[:, 1:] - now)
        return 1 / np.fmax((moves / (_LEAP + np.abs(now) / _LEAP)).max(axis=(1, 2)), 1)[:, None]

    def _trial(self, members: Ints) -> Point:
        paths, everyone = self.paths, len(members) == len(self._exactness)
        tolerance = (_FORCING * paths.step.gain * paths.length**2)[members].clip(EXACT, 1)
        point = self._integral.at(
            self._model.members(members),
            paths.lambdas.take(members, 0),
            self.auxiliary().take(members, 0),
            self.linear if everyone else self.linear.members(members),
            tolerance,
        )
        # This costs most where X is wide, and while η stays put the secants keep it up to date.
        moves = zip((point.linear.eta, point.fixed[:, 1:]), self._informed_at, strict=True)
        if len(paths.length) > 1 or not all((np.abs(a - b) < _NEARBY).all() for a, b in moves):
            self._inform(point)
        return point

    def auxiliary(self) -> Floats:
        """Those of the paths, with any that only rounding keeps from its bound put there."""
        auxiliary, first = self.paths.auxiliary, self._model.layout.n_parameters
        if count := self._model.parameters.n_bounded:
            before = self.paths.step.origin[:, first : first + count]
            auxiliary[:, :count] *= auxiliary[:, :count] > 1e-12 * before
        return auxiliary

    def accept(self, members: Ints, better: Flags) -> None:
        """Keep the linear models and the gradients of the trials that the search has moved to."""
        (linear, tolerance), moved = self._pending, members[better]
        self._secants.keep(moved)
        self._exactness[moved] = tolerance[better]
        if len(moved) == len(self._exactness):
            self.linear = linear
        else:
            for kept, new in zip(self.linear.arrays, linear.arrays, strict=True):
                kept[moved] = new[better]

    def observed_steps(self, members: Ints) -> None:
        """Aim at better points of the same rank, for the valleys in which secants crawl."""
        paths, m = self.paths, self._model.layout.n_parameters
        for member in members[:, None]:
            model, near = self._model.members(member), self.linear.members(member)
            zero, auxiliary = paths.zero[member], paths.step.origin[member, m:]
            centre = self._integral.at(model, paths.lambdas[member], auxiliary, near, POLISHED)
            exact = Observed(centre, zero[0]).newton_point()
            if exact is not None and np.all(self._trusted(centre, exact[1] - auxiliary) == 1):
                paths.aim(member, exact[0][None] * ~zero, exact[1][None])


def descend(
    point: Point, report: Report | None = None, *, to_beat: float = np.inf, pace: Pace | None = None
) -> Ends:
    """Minimise from each member of ``point``. If all share one response, they compete."""
    descent = minimise(
        objective := MarginalObjective(point, pace or point.integral.pace), report, to_beat
    )
    descent.auxiliary[:] = objective.auxiliary()
    return Ends(descent, objective.linear)
