"""Minimising the criterion with a function of the covariances held fixed.

A chart builds the constraint into a triangular root A of the covariance, and a quasi-Newton
method searches over what remains of A, and σ. A singular A is as good as any other, so the
boundary needs no care.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import optimize

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.step import in_coordinates, move

# A root's zero diagonal is a stationary point, so a search never starts nearer to one than this.
_OFF_BOUNDARY = 0.03
_RANDOM_STARTS = 4
_OPTIONS = {"ftol": 1e-15, "gtol": 2e-4, "maxcor": 30}
_DIFFERENCE = 1e-5


class Chart:
    """The minimum for each held value, with the working covariance (basis A)(basis A)'.

    Parameters
    ----------
    estimate
        The fit's A.
    place
        Puts a batch of A onto the constraint, given each one's σ² and the held value.
    held, positive
        The entries of A that do not matter to ``place``, and those that must not turn negative.
    """

    def __init__(
        self,
        solution: Solution,
        basis: Floats,
        estimate: Floats,
        place: Callable[[Floats, Floats, float], Floats],
        held: Flags,
        positive: Flags,
    ) -> None:
        self._solution, self._basis, self._estimate, self._place = solution, basis, estimate, place
        self._free = np.tril(solution.layout.in_block) & ~held
        rows, columns = np.nonzero(self._free)
        # The variables are the free entries and the change in log σ, which a known scale bounds.
        self._diagonal = np.append(rows == columns, False)
        self._positive = np.append(positive[self._free], False)
        sigma = (None, None) if solution.criterion.scale is None else (0, 0)
        self._bounds = [*((0 if p else None, None) for p in positive[self._free]), sigma]
        # One unit of each changes the criterion by about one.
        counts = np.append(solution.layout.column_levels[rows], solution.criterion.df)
        self._units = counts**-0.5 / 2
        self._ends = {np.inf: np.append(estimate[self._free], 0)}

    def __call__(self, value: float, thorough: bool) -> float:
        """Search from the end of the nearest earlier search, and if ``thorough`` from afar."""
        starts = [self._ends[min(self._ends, key=lambda held: abs(held - value))]]
        if thorough:
            starts += self._distant(starts[0])
        found = min((self._search(start, value) for start in starts), key=lambda end: end.fun)
        self._ends[value] = found.x * self._units
        return float(found.fun)

    def _distant(self, near: Floats) -> list[Floats]:
        """Other sizes and signs, and each variance gone that the held correlation depends on."""
        if len(near) == 1:
            return []
        generator, shape = np.random.default_rng(0), (_RANDOM_STARTS, len(near))
        scattered = generator.normal(size=shape) * np.exp(generator.normal(size=shape))
        scattered *= np.maximum(np.abs(near), 0.3)
        scattered[:, self._positive], scattered[:, -1] = np.abs(scattered[:, self._positive]), 0
        return [*scattered, *(near * (1 - unit) for unit in np.eye(len(near))[self._positive])]

    def _search(self, start: Floats, value: float) -> optimize.OptimizeResult:
        stuck = self._diagonal & (np.abs(start) < _OFF_BOUNDARY)
        # The gradient does not vanish at a bound, unless both of a correlation's variances do.
        stuck &= ~self._positive | stuck[self._positive].all()
        start = np.where(stuck, _OFF_BOUNDARY, start)
        return optimize.minimize(
            self._objective, start / self._units, (value,), "L-BFGS-B",
            jac=True, bounds=self._bounds, options=_OPTIONS,
        )  # fmt: skip

    def _objective(self, scaled: Floats, value: float) -> tuple[float, Floats]:
        # The chart is cheap, so central differences carry the gradient through it.
        steps = _DIFFERENCE * np.eye(len(scaled))
        points = (scaled + np.vstack([np.zeros(len(scaled)), steps, -steps])) * self._units
        roots = np.repeat(self._estimate[None], len(points), axis=0)
        roots[:, self._free] = points[:, :-1]
        scales = self._solution.scale * np.exp(2 * points[:, -1])
        roots = self._place(roots, scales, value)
        covariances = roots @ transposed(roots)

        criterion, gradient, in_log_scale = self._derivatives(covariances[0], scales[0])
        if not np.isfinite(criterion + gradient.sum()):
            return self._solution.value + 1e6, np.zeros_like(scaled)
        linear = np.tensordot(covariances[1:], gradient) + 2 * points[1:, -1] * in_log_scale
        return criterion, np.subtract(*linear.reshape(2, -1)) / (2 * _DIFFERENCE)

    def _derivatives(self, covariance: Floats, scale: float) -> tuple[float, Floats, float]:
        """The criterion, and its gradients in AA' and in log σ²."""
        criterion = replace(self._solution.criterion, scale=scale)
        root = move(criterion.layout, np.eye(len(covariance)), covariance[None])[0]
        point = criterion.at(self._basis @ root / scale**0.5)
        moments = np.subtract(*point.moments())
        gradient = in_coordinates(moments, root)[0]
        # `move` puts a floor under the variances, and the gradient takes it out again.
        value = point.value[0] + np.vdot(gradient, covariance - root[0] @ root[0].T)
        return value, gradient, point.scale_slope(moments)[0]
