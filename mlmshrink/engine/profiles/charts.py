"""Minimising the criterion with a function of the covariances held fixed.

A chart builds the constraint into a triangular root A of the covariance, and a quasi-Newton
method searches over what remains of A, and the other parameters. A singular A is as good as any
other, so the boundary needs no care.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from scipy import optimize

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.coordinates import in_coordinates, principal_roots

# A root's zero diagonal is a stationary point, so a search never starts nearer to one than this.
_OFF_BOUNDARY = 0.03
_RANDOM_STARTS = 4
_OPTIONS = {"ftol": 1e-15, "gtol": 2e-4, "maxcor": 30}
_DIFFERENCE = 1e-5

Bounds = list[tuple[float | None, float | None]]
Place = Callable[[Floats, Floats, float], Floats]


class Surface(Protocol):
    """The criterion as a function of the covariance and of the *other* parameters.

    Those are zero at the fit, and one unit of each changes the criterion by about one.
    ``rivals`` has a row of them for each region that may hold another peak.
    """

    solution: Solution
    bounds: Bounds
    rivals: Floats

    def residual(self, others: Floats) -> Floats:
        """The mean residual variance of a row, for a batch."""

    def derivatives(self, root: Floats, others: Floats) -> tuple[float, Floats, Floats]:
        """At a root of the working covariance: the value, and its gradients in E and the others."""


class Chart:
    """The minimum for each held value, with the working covariance (basis A)(basis A)'.

    Parameters
    ----------
    surface_at
        The surface for a held value, with any of the other parameters held by its bounds.
    estimate
        The fit's A.
    place
        Puts a batch of A onto the constraint, given each one's residual variance and the value.
    held, positive
        The entries of A that do not matter to ``place``, and those that must not turn negative.
    """

    def __init__(
        self,
        surface_at: Callable[[float], Surface],
        basis: Floats,
        estimate: Floats,
        place: Place = lambda roots, _residual, _value: roots,
        held: Flags | None = None,
        positive: Flags | None = None,
    ) -> None:
        self._surface_at, self._basis, self._estimate = surface_at, basis, estimate
        self._place, self._held, self._wanted_positive = place, held, positive
        self._ends: dict[float, Floats] = {}

    def _lay_out(self, surface: Surface) -> None:
        """The variables are the free entries of A, and then the other parameters."""
        layout, none = surface.solution.layout, np.zeros(len(surface.bounds), bool)
        nothing = np.zeros_like(layout.in_block)
        held, positive = (nothing if f is None else f for f in (self._held, self._wanted_positive))
        self._free = np.tril(layout.in_block) & ~held
        rows, columns = np.nonzero(self._free)
        self._diagonal = np.r_[rows == columns, none]
        self._positive = np.r_[positive[self._free], none]
        self._units = np.r_[layout.column_levels[rows] ** -0.5 / 2, ~none]
        self._ends[np.inf] = np.r_[self._estimate[self._free], none]

    def __call__(self, value: float, thorough: bool) -> float:
        """Search from the end of the nearest earlier search, and if ``thorough`` from afar."""
        surface = self._surface_at(value)
        if not self._ends:
            self._lay_out(surface)
        starts = [self._ends[min(self._ends, key=lambda held: abs(held - value))]]
        if thorough:
            entries = starts[0][: self._free.sum()]
            starts += [
                *self._distant(starts[0]),
                *(np.r_[entries, rival] for rival in surface.rivals),
            ]
        ends = [self._search(surface, start, value) for start in starts]
        found = min(ends, key=lambda end: end.fun)
        self._ends[value] = found.x * self._units
        return float(found.fun)

    def _distant(self, near: Floats) -> list[Floats]:
        """Other sizes and signs, and each variance gone that the held correlation depends on."""
        if not (count := int(self._free.sum())):
            return []
        generator, shape = np.random.default_rng(0), (_RANDOM_STARTS, len(near))
        scattered = generator.normal(size=shape) * np.exp(generator.normal(size=shape))
        scattered *= np.maximum(np.abs(near), 0.3)
        scattered[:, self._positive] = np.abs(scattered[:, self._positive])
        scattered[:, count:] = 0
        return [*scattered, *(near * (1 - unit) for unit in np.eye(len(near))[self._positive])]

    def _search(self, surface: Surface, start: Floats, value: float) -> optimize.OptimizeResult:
        stuck = self._diagonal & (np.abs(start) < _OFF_BOUNDARY)
        # The gradient does not vanish at a bound, unless both of a correlation's variances do.
        stuck &= ~self._positive | stuck[self._positive].all()
        start = np.where(stuck, _OFF_BOUNDARY, start)
        if not len(start):
            return optimize.OptimizeResult(x=start, fun=self._objective(start, surface, value)[0])
        signs = [(0 if p else None, None) for p in self._positive[: self._free.sum()]]
        return optimize.minimize(
            self._objective, start / self._units, (surface, value), "L-BFGS-B",
            jac=True, bounds=[*signs, *surface.bounds], options=_OPTIONS,
        )  # fmt: skip

    def _objective(self, scaled: Floats, surface: Surface, value: float) -> tuple[float, Floats]:
        # The chart is cheap, so central differences carry the gradient through it.
        steps, count = _DIFFERENCE * np.eye(len(scaled)), int(self._free.sum())
        points = (scaled + np.vstack([np.zeros(len(scaled)), steps, -steps])) * self._units
        roots = np.repeat(self._estimate[None], len(points), axis=0)
        roots[:, self._free], others = points[:, :count], points[:, count:]
        roots = self._place(roots, surface.residual(others), value)
        covariances = roots @ transposed(roots)

        cone, identity = surface.solution.layout.cone, np.eye(len(self._basis))[None]
        root = principal_roots(cone, identity, cone.to_vector(covariances[:1]))[0][0]
        criterion, in_e, in_others = surface.derivatives(self._basis @ root, others[0])
        gradient = in_coordinates(in_e, root)
        # The root has a floor under its variances, and the gradient takes it out again.
        criterion += np.vdot(gradient, covariances[0] - root @ root.T)
        if not np.isfinite(criterion + gradient.sum() + in_others.sum()):
            return surface.solution.value + 1e6, np.zeros_like(scaled)
        linear = np.tensordot(covariances[1:], gradient) + others[1:] @ in_others
        return criterion, np.subtract(*linear.reshape(2, len(scaled))) / (2 * _DIFFERENCE)
