"""Newton steps for Λ and ψ together, by their average information with secant corrections."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.linear import newton as linear
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.linear.curvature import LENGTHS
from mlmshrink.engine.optimiser.cone import Cone
from mlmshrink.engine.optimiser.coordinates import local_coordinates
from mlmshrink.engine.optimiser.minimise import Optimum, Pace, Report, minimise
from mlmshrink.engine.optimiser.paths import Paths, Step
from mlmshrink.engine.optimiser.quadratic import minimise_quadratic
from mlmshrink.engine.optimiser.secants import Secants
from mlmshrink.engine.residuals.curvature import residual_curvature
from mlmshrink.engine.residuals.structure import WIDEST
from mlmshrink.engine.residuals.visits import second_order
from mlmshrink.engine.residuals.whitened import StructuredRows, Whitened

# The entries of ψ are like logarithms, and a quadratic model holds for about this change.
_REACH = 1.0
_MOST_BOUNDS_MET = 6
# Each costs several whole searches for Λ. After so many that found no best one, there is none.
_MOST_FAILURES = 8
# A row that is fitted ever more exactly gives ψ a slope of one or two.
STEEP = 0.5
# With more values in the directions × rows, the strata are taken to be apart from all else.
_MOST_VALUES = 3e7
_RIDGE, _FLATTEST, _DIFFERENCE = 1e-10, 1e-6, 1e-6


class Estimate(NamedTuple):
    """A point at which a search has ended."""

    white: Whitened
    optimum: Optimum
    final: Evaluation

    @property
    def psi(self) -> Floats:
        """The parameters of the residuals."""
        return self.white.psi

    @property
    def value(self) -> float:
        """The criterion, which is infinite where it could not be computed."""
        return float(np.fmin(self.final.value[0], np.inf))


class Spring(NamedTuple):
    """Holds a function of ψ near a value, by adding ``stiffness`` times the square of the miss."""

    function: Callable[[Floats], Floats]
    value: float
    stiffness: float

    def penalty(self, psi: Floats) -> float:
        """What it adds to the criterion."""
        return self.stiffness * float(self.function(psi[None])[0] - self.value) ** 2

    def model(self, psi: Floats) -> Floats:
        """What it adds to the gradient, above what it adds to the Hessian."""
        steps = _DIFFERENCE * np.eye(len(psi))
        slopes = (self.function(psi + steps) - self.function(psi - steps)) / (2 * _DIFFERENCE)
        return (
            2
            * self.stiffness
            * np.outer(np.r_[self.function(psi[None]) - self.value, slopes], slopes)
        )


_SLACK = Spring(lambda psi: psi[:, 0], 0.0, 0.0)


@dataclass(frozen=True)
class StructuredCriterion:
    """The REML or ML criterion as a function of Λ and ψ."""

    rows: StructuredRows
    reml: bool
    scale: float | None

    @property
    def known(self) -> bool:
        """Whether σ is given."""
        return self.scale is not None

    def linear(self, white: Whitened) -> Criterion:
        """That in Λ at one ψ."""
        return white.problem.criterion(reml=self.reml, scale=self.scale)

    def at_best(self, psi: Floats, start: Floats) -> Estimate:
        """At one ψ, descend from one Λ."""
        criterion = self.linear(white := self.rows.at(psi))
        end = linear.descend(criterion.at(start[None]))
        return Estimate(white, end.optimum(0), criterion.at(end.exact))

    def descend(
        self, psi: Floats, lambdas: Floats, report: Report | None = None, spring: Spring = _SLACK
    ) -> Estimate:
        """The nearest minimum."""
        structure = self.rows.structure
        end = minimise(StructuredObjective(self, psi, lambdas, spring), report)
        reference = structure.reference(end.auxiliary[0], self.known)
        psi, lambdas = structure.rescaled(end.auxiliary[0], end.lambdas[0], reference)
        low, high = structure.bounds(reference)
        psi = np.where(
            structure.at_bounds(psi, self.known), np.where(2 * psi < low + high, low, high), psi
        )
        white, optimum = self.rows.at(psi), replace(end.optimum(0), lambdas=lambdas)
        return Estimate(white, optimum, self.linear(white).at(optimum.exact[None]))


class StructuredObjective:
    """The criterion for one search, with ψ as its auxiliary parameters."""

    one_response = True

    def __init__(
        self, criterion: StructuredCriterion, psi: Floats, lambdas: Floats, spring: Spring
    ) -> None:
        self._criterion, self._spring, self._structure = criterion, spring, criterion.rows.structure
        self._layout = criterion.rows.problem.layout
        self.paths = Paths(self._layout.cone, lambdas[None], psi[None])
        self._reference = self._structure.reference(psi, criterion.known)
        self._secants, self._unbounded, self._failures = self._new_secants(), False, 0
        # The observed Hessian costs a gradient for each parameter.
        self.pace = Pace(small_gain=1e-4, leftover=1e-9, patience=10 + len(psi) // 4, slow=0.3)

    def _new_secants(self) -> Secants:
        return Secants(self._layout.cone, 1, self.paths.step.origin.shape[1])

    def step(self, members: Ints) -> tuple[Step, Floats]:
        """Newton's step from the trial, and how far its value may be off."""
        paths, layout, structure = self.paths, self._layout, self._structure
        (psi,), before = paths.auxiliary, paths.step.origin[0, layout.n_parameters :]
        largest = structure.reference(psi, self._criterion.known)
        if psi[largest] > psi[self._reference] + _REACH or psi.min() < _REACH - WIDEST:
            self._reference = largest
        psi, lambdas = structure.rescaled(psi, paths.lambdas, self._reference)
        psi = np.clip(psi, *(bounds := structure.bounds(self._reference)))
        far = bool(np.abs(psi - before).max() > _REACH / 2 or before[self._reference])
        criterion = self._criterion.linear(white := self._criterion.rows.at(psi))
        point, penalty = criterion.at(lambdas), self._spring.penalty(psi)
        doubt = point.rounding + point.solver.slack(paths.step.gain)
        # Where a correlation stands in for a variance the valley is curved, and a step leaves it.
        if layout.factors and point.value[0] + penalty > paths.step.value[0] + doubt[0]:
            point = criterion.at(linear.descend(point).lambdas)
            doubt = point.rounding + point.solver.slack(paths.step.gain)
        self._trial = white, point, bounds - psi

        moments = point.moments()
        local = local_coordinates(
            layout, point.lambdas, point.value + penalty, moments, moments[0] - moments[1],
            np.zeros(1, bool),
        )  # fmt: skip
        origin, m = np.c_[local.origin, psi[None]], layout.n_parameters
        if not local.value[0] < paths.step.value[0] + doubt[0]:
            return Step(local.basis, origin, 0 * origin, *[local.value] * 3), doubt
        terms = white.terms(point)
        gradient = np.r_[local.gradient[0], white.whitening.gradient(terms)]
        # Next to a singular matrix, the way to no maximum is a long and narrow valley.
        outward = np.where(gradient[m:] > 0, psi - bounds[0], bounds[1] - psi) < 1e-9
        falling = (outward & (np.abs(gradient[m:]) > STEEP))[: structure.main.start]
        self._unbounded = len(falling) > 1 and bool(falling.any())
        hessian = exact = _observed(white, point, bounds[0] < bounds[1])
        if hessian is None:
            maps = layout.mapped(local.left, layout.multiply(local.left, point.modes))
            hessian = _information(white, point, terms[0][1][-1:], maps)
        model = np.vstack([gradient, hessian])
        if self._spring.stiffness:
            model[np.r_[0, m + 1 : len(model)], m:] += self._spring.model(psi)
        # Across a long step, a secant says little about the curvature here.
        if far or exact is not None:
            self._secants = self._new_secants()
        if exact is None:
            lambdas = np.ascontiguousarray(point.lambdas)
            self._secants.correct(members, lambdas, local.basis, origin, model[None])
        change, gain = _within_bounds(layout.cone, origin, model, bounds - psi)
        step = Step(local.basis, origin, change, local.value, change @ model[0], gain)
        return step, doubt

    def accept(self, members: Ints, better: Flags) -> None:
        """Keep the gradient of a trial that the search has moved to, or give up there."""
        self._secants.keep(members[better])
        if better[0] and self._unbounded:
            self.paths.length[:] = 0

    def observed_steps(self, members: Ints) -> None:
        """Aim along Newton's direction for ψ by the observed Hessian, with Λ at its best."""
        (white, point, room), spring = self._trial, self._spring
        psi, free = white.psi, np.abs(room).min(axis=0) > 1e-7
        centre = self._criterion.at_best(psi, point.lambdas[0])
        self._failures += not centre.optimum.converged
        if self._failures > _MOST_FAILURES:
            self.paths.length[:] = 0
            return
        lambdas, pull = centre.optimum.lambdas, spring.model(psi)[:, free]
        point = self._criterion.linear(white).at(lambdas[None])
        local = residual_curvature(white, point, centre.optimum.zero, free, pull[1:][free])
        slopes = local.psi[:, free] @ (white.gradient(point)[free] + pull[0])
        direction = -slopes / np.maximum(np.abs(local.curvatures), _FLATTEST) @ local.psi
        direction /= max(np.abs(direction).max() / _REACH, 1)
        trials = [
            centre,
            *(
                self._criterion.at_best(psi + np.clip(n * direction, *room), lambdas)
                for n in LENGTHS
            ),
        ]
        best = min(trials, key=lambda trial: trial.value + spring.penalty(trial.psi))
        if (
            best.value + spring.penalty(best.psi)
            < self.paths.step.value[0] - self.paths.step.gain[0] / 4
        ):
            self.paths.aim(members, best.optimum.exact[None], best.psi[None])


def _observed(white: Whitened, point: Evaluation, free: Flags) -> Floats | None:
    """The Hessian where it has a closed form, if it has a minimum in the ``free`` entries."""
    if (exact := second_order(white, point)) is None:
        return None
    definite = np.isfinite(inverse_cholesky(exact.hessian[None, free][:, :, free])).all()
    return exact.hessian if definite else None


def _information(white: Whitened, point: Evaluation, residuals: Floats, maps: Floats) -> Floats:
    """The average information in the cone's coordinates and ψ, with σ profiled out.

    It is y'P Vᵢ P Vⱼ P y. ``maps`` has the changes of the modes along those coordinates.
    """
    structure, series = white.rows.structure, white.rows.series
    directions = expansion = np.eye(structure.size)
    own = np.zeros_like(directions)
    if structure.size * residuals.size > _MOST_VALUES and structure.size > 2 * structure.main.start:
        # The strata move together, and apart from that they have Fisher's information.
        counts = np.bincount(series.positions.strata, series.repeats, len(structure.log_sds))
        shares = counts @ structure.log_sds / counts.sum()
        own = 4 * (
            structure.log_sds.T * counts @ structure.log_sds
            - np.outer(shares, shares) * counts.sum()
        )
        directions = np.vstack([directions[: structure.main.start], structure.shift])
        expansion = np.vstack([expansion[: structure.main.start], shares])
    variates = white.whitening.changes(directions, residuals)[:, 0]
    products, modes = white.projected(point, variates)
    between = maps[0] @ modes.T @ expansion
    with_sigma = np.r_[maps[0] @ point.modes[0], variates @ residuals[0] @ expansion]
    information = np.block([
        [point.explained_products(maps)[0], between],
        [between.T, expansion.T @ products @ expansion + own],
    ])  # fmt: skip
    ridge = np.diag(_RIDGE * np.abs(information.diagonal()) + 1e-30)
    if point.criterion.scale is None:
        information -= np.outer(with_sigma, with_sigma / point.criterion.df)
    return information + ridge


def _within_bounds(
    cone: Cone, origin: Floats, model: Floats, room: Floats
) -> tuple[Floats, Floats]:
    """A quadratic's minimum, and its fall, with the changes of ψ between the rows of ``room``.

    It is an active-set method: go towards the minimum, and hold each entry that meets its bound.
    """
    m, gradient, hessian = cone.n_parameters, model[0], model[1:].copy()
    low, high = np.clip(room, -_REACH, _REACH)
    ahead, own = np.where(gradient[m:] > 0, -low, high), np.arange(m, len(gradient))
    free, change = np.r_[np.ones(m, bool), ahead > 1e-12], np.zeros(len(gradient))
    # Where the criterion flattens towards a bound, the information falls faster than the slope.
    least = np.abs(gradient[m:]) / (1.5 * np.maximum(ahead, _REACH / 2))
    hessian[own, own] = np.maximum(hessian[own, own], least)
    for _ in range(_MOST_BOUNDS_MET):
        part = np.vstack([(gradient + hessian @ change)[free], hessian[np.ix_(free, free)]])
        found, gain = minimise_quadratic(cone, (origin + change)[:, free], part[None])
        if not np.isfinite(gain[0]):
            return 0 * origin, gain
        step = np.zeros(len(change))
        step[free] = found[0]
        left = np.where(step[m:] < 0, low, high) - change[m:]
        shares = np.divide(left, step[m:], np.full(len(left), np.inf), where=step[m:] != 0)
        change += min(max(shares.min(), 0), 1) * step
        if shares.min() >= 1:
            break
        free[m:] &= shares > max(shares.min(), 0) * (1 + 1e-9)
    return change[None], -(gradient + hessian @ change / 2) @ change[:, None]
