"""Minimising the criterion with a function of the covariances held fixed.

A chart builds the constraint into a triangular root A of the covariance, and a quasi-Newton
method searches over what remains of A, and the other parameters. A singular A is as good as any
other, so the boundary needs no care.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.coordinates import in_coordinates, principal_roots
from mlmshrink.engine.optimiser.smooth import Minima, minimise_smooth

# A root's zero diagonal is a stationary point, so a search never starts nearer to one than this.
_OFF_BOUNDARY = 0.03
_RANDOM_STARTS = 4
_DIFFERENCE = 1e-5
# A last step with this gain moves the end of an interval by a millionth of a standard error.
_ARRIVED = 1e-6
# The curvatures that one search passes on to the next. Too steep a one would end it early.
_CURVATURES = 1e-2, 10.0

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
        self._ends: dict[float, tuple[Floats, Floats]] = {}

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
        identity = np.eye(len(self._units))
        self._steps = _DIFFERENCE * np.vstack([0 * self._units, identity, -identity])
        self._ends[np.inf] = np.r_[self._estimate[self._free], none], identity

    def __call__(self, value: float, thorough: bool) -> float:
        """Search from the end of the nearest earlier search, and if ``thorough`` from afar."""
        surface = self._surface_at(value)
        if not self._ends:
            self._lay_out(surface)
        nearest = sorted(self._ends, key=lambda held: abs(held - value))[:2]
        near, hessian = self._ends[nearest[0]]
        starts = [self._foreseen(value, *nearest)]
        if thorough:
            entries = near[: self._free.sum()]
            starts += [*self._distant(near), *(np.r_[entries, rival] for rival in surface.rivals)]
        hessians = np.array([hessian, *[np.eye(len(near))] * (len(starts) - 1)])
        ends, values, hessians = self._search(surface, value, np.array(starts), hessians)
        best = values.argmin()
        curvatures, axes = np.linalg.eigh(hessians[best])
        self._ends[value] = ends[best] * self._units, axes * curvatures.clip(*_CURVATURES) @ axes.T
        # Where nothing could be computed, the profile is far above any level that matters.
        return min(float(values[best]), surface.solution.value + 1e6)

    def _foreseen(self, value: float, nearest: float, second: float = np.inf) -> Floats:
        """The line through two earlier ends, if they are close enough to be on one path."""
        near, gap = self._ends[nearest][0], self._ends[second][0] - self._ends[nearest][0]
        share = (value - nearest) / (second - nearest) if second < np.inf else 0.0
        return near + share * gap * (np.abs(gap / self._units).max(initial=0) < 1 and share > -2)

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

    def _search(self, surface: Surface, value: float, starts: Floats, hessians: Floats) -> Minima:
        stuck = self._diagonal & (np.abs(starts) < _OFF_BOUNDARY)
        # The gradient does not vanish at a bound, unless both of a correlation's variances do.
        stuck &= ~self._positive | stuck[:, self._positive].all(axis=1, keepdims=True)
        starts = np.where(stuck, _OFF_BOUNDARY, starts) / self._units
        signs = [(0 if p else None, None) for p in self._positive[: self._free.sum()]]
        bounds = np.array([*signs, *surface.bounds], float).reshape(-1, 2).T
        bounds = np.where(np.isnan(bounds), [[-np.inf], [np.inf]], bounds)
        function = partial(self._objective, surface, value)
        return minimise_smooth(function, starts, _ARRIVED, hessians=hessians, bounds=bounds)

    def _objective(self, surface: Surface, value: float, scaled: Floats) -> tuple[Floats, Floats]:
        # The chart is cheap, so central differences carry the gradient through it.
        (batch, size), count, k = scaled.shape, int(self._free.sum()), len(self._basis)
        points = ((scaled[:, None] + self._steps) * self._units).reshape(
            batch * (2 * size + 1), size
        )
        roots = np.repeat(self._estimate[None], len(points), axis=0)
        roots[:, self._free], others = points[:, :count], points[:, count:]
        roots = self._place(roots, surface.residual(others), value)
        covariances = (roots @ transposed(roots)).reshape(batch, 2 * size + 1, k * k)
        others = others.reshape(batch, 2 * size + 1, size - count)

        cone, identity = surface.solution.layout.cone, np.eye(k)[None].repeat(batch, axis=0)
        centres = covariances[:, 0].reshape(batch, k, k)
        roots = principal_roots(cone, identity, cone.to_vector(centres))[0]
        each = map(surface.derivatives, self._basis @ roots, others[:, 0])
        criteria, in_e, in_others = map(np.array, zip(*each, strict=True))
        gradients = in_coordinates(in_e, roots).reshape(batch, 1, k * k)
        # The roots have a floor under their variances, and the gradients take it out again.
        floors = (roots @ transposed(roots) - centres).reshape(gradients.shape)
        linear = np.vecdot(covariances, gradients) + np.vecdot(others, in_others[:, None])
        slopes = (linear[:, 1 : size + 1] - linear[:, size + 1 :]) / (2 * _DIFFERENCE)
        return criteria - np.vecdot(gradients, floors)[:, 0], slopes
