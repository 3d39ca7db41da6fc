"""Finding the best optimum of a generalized model."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.generalized.descent import Ends, descend
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.modes import POLISHED
from mlmshrink.engine.generalized.point import Integral, Point
from mlmshrink.engine.generalized.starts import SIZES, first_points, rivals
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.optimiser.minimise import SAME_CRITERION, Optimum, Report
from mlmshrink.engine.optimiser.paths import NEAR

_FEW_ROWS = 5000
# Effects with less than this mean reliability change nothing.
_IDLE = 1e-6


class Found(NamedTuple):
    """An optimum, and the criterion evaluated there with stand-ins for the zero variances.

    ``for_errors`` is a cheaper integral, if one is accurate enough for the Hessian.
    ``remainder`` is what the point's integral leaves out of the criterion, as far as is known.
    """

    optimum: Optimum
    point: Point
    for_errors: Integral | None = None
    remainder: float = 0.0

    @property
    def value(self) -> float:
        """The criterion with those variances at zero."""
        return self.point.value_at_zeros + self.remainder


def member_found(
    model: Model, integral: Integral, ends: Ends, member: int, tolerance: float = POLISHED
) -> Found:
    """Evaluate one member's end."""
    optimum, near = ends.descent.optimum(member), ends.linear.members(np.array([member]))
    auxiliary = ends.descent.auxiliary[member, None]
    return Found(optimum, integral.at(model, optimum.lambdas[None], auxiliary, near, tolerance))


def search(model: Model, integral: Integral, starts: Starts, report: Report) -> Found:
    """The best optimum from a few starts, or on a large design from one."""
    if not model.outcome.weights.any():
        return _nothing_left(model, integral, starts.small)
    small = model.n_rows <= _FEW_ROWS
    # For binary data Laplace's approximation has false peaks at huge variances, not to be sought.
    counts = model.outcome.response.distribution.form == "counts"
    sizes = SIZES[: 2 + counts if starts.many and small else 1]
    ends = descend(first_points(model, integral, starts.scaled(sizes)), report)
    found = member_found(model, integral, ends, ends.descent.best()[0])
    for size in SIZES[1::-1] if len(model.predictors) > 1 else ():
        if not found.optimum.converged:
            # Where a mode loses its curvature, Laplace's approximation has a spike and no optimum.
            ends = descend(first_points(model, integral, starts.scaled([size])), report)
            if ends.descent.converged[0] or not np.isfinite(found.value):
                found = member_found(model, integral, ends, 0)
    optimum, point = found[:2]
    if small and len(others := rivals(model, point.auxiliary[0])):
        lambdas = starts.scaled(SIZES[:1]) if optimum.zero.any() else point.lambdas
        found = _improved(found, lambdas.repeat(len(others), axis=0), others, report)
        optimum, point = found[:2]
    if small and starts.many and len(optimum.zero) > 1 and optimum.zero.any():
        lambdas = starts.toggled(optimum.lambdas[None], optimum.zero[None], np.zeros(1, int))[0]
        found = _improved(found, lambdas, point.auxiliary.repeat(len(lambdas), axis=0), report)
    return _without_idle_variances(found) if model.n_random > 1 else found


def _without_idle_variances(found: Found) -> Found:
    """Zero for each variance that no longer matters, as that of extra zeros if there are none."""
    (optimum, point), layout = found[:2], found.point.model.layout
    squares = point.solver.inverse_sums[0].diagonal()
    if not (idle := ~optimum.zero & (np.abs(1 - squares / layout.column_levels) < _IDLE)).any():
        return found
    lambdas = optimum.lambdas * np.where(idle, _IDLE**0.5, 1)
    closed = point.integral.at(point.model, lambdas[None], point.auxiliary, point.linear, POLISHED)
    return Found(replace(optimum, lambdas=lambdas, zero=optimum.zero | idle), closed)


def _improved(found: Found, lambdas: Floats, auxiliary: Floats, report: Report) -> Found:
    """The optimum, unless other starts lead to a better one, or to one at all."""
    model, integral = found.point.model, found.point.integral
    to_beat = found.value if found.optimum.converged else np.inf
    starts = integral.at(model, lambdas, auxiliary, found.point.linear, 1e-4)
    ends = descend(starts, report, to_beat=to_beat)
    values = np.where(ends.descent.gain < NEAR, ends.descent.value, np.inf)
    if values[best := int(values.argmin())] < to_beat - SAME_CRITERION:
        return member_found(model, integral, ends, best)
    return found


def _nothing_left(model: Model, integral: Integral, small: Floats) -> Found:
    """With every row separated the likelihood is one, whatever the variances."""
    auxiliary, zero = np.ones((1, model.parameters.size)).cumsum(1), np.ones(len(small), bool)
    point = integral.at(model, 1e-3 * small[None], auxiliary, np.zeros((1, model.layout.n_effects)))
    return Found(Optimum(point.lambdas[0], zero, True, 0.0, 0), point)


def search_replicates(model: Model, integral: Integral, truth: Floats, auxiliary: Floats) -> Ends:
    """Fit responses that were drawn from the model at Λ = ``truth`` and these parameters."""
    count, tolerance = len(model.outcome.data), 1e-4 * model.n_rows / integral.rule.cost**2
    lambdas, auxiliary = truth[None].repeat(count, 0), auxiliary[None].repeat(count, 0)
    near = np.zeros((count, model.layout.n_effects))
    return descend(integral.at(model, lambdas, auxiliary, near, tolerance))
