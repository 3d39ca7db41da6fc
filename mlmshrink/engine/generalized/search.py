"""Finding the best optimum of a generalized model, with as many nodes as it needs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.generalized.descent import Ends, descend
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.modes import POLISHED
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.optimiser.minimise import SAME_CRITERION, Optimum, Report

# Standard deviations on the scale of the link, and a dispersion, to start from.
_SIZES, _ALPHA = [0.7, 0.05, 3.0], 0.3
_FEW_ROWS = 5000
# An offset that varies widely can put a start's η this far above a row's own value.
_FAR_ABOVE = 10
# Each count of nodes is checked by the next, and is enough if the criterion moves less than this.
_LADDER, _MEASURABLE = (1, 7, 15, 31, 63, 127, 255), 0.01


class Found(NamedTuple):
    """An optimum, and the criterion evaluated there with stand-ins for the zero variances."""

    optimum: Optimum
    point: Point

    @property
    def value(self) -> float:
        """The criterion with those variances at zero."""
        return self.point.value_at_zeros


def member_found(model: Model, ends: Ends, member: int) -> Found:
    """Evaluate one member's end."""
    optimum, near = ends.descent.optimum(member), ends.linear.members(np.array([member]))
    auxiliary = ends.descent.auxiliary[member, None]
    return Found(optimum, Point(model, optimum.lambdas[None], auxiliary, near, POLISHED))


def _best(model: Model, ends: Ends) -> Found:
    return member_found(model, ends, ends.descent.best()[0])


def _first_points(model: Model, lambdas: Floats) -> Point:
    """Each start takes the β of the linear model at the rows' own values."""
    near = model.linearised(guess := model.outcome.first_guess(), _ALPHA)
    products = model.products(near, np.zeros(len(model.fixed)))
    beta = Criterion(products, model.plan, len(model.offset), False, 1.0, 0.0).at(lambdas).beta
    if model.offset.any() and (beta @ model.fixed + model.offset - guess).max() > _FAR_ABOVE:
        # Newton's method comes down an exponential one unit at a time, so start below every row.
        level = np.full(len(model.offset), (guess - model.offset).min())
        beta[:] = np.linalg.lstsq(model.fixed.T, level)[0]
        near = model.linearised(beta[:1] @ model.fixed + model.offset, _ALPHA)
    auxiliary = np.c_[np.full((len(beta), int(model.outcome.dispersed)), _ALPHA), beta]
    return Point(model, lambdas, auxiliary, near, 1e-4 * len(model.offset) / model.nodes**4)


def _nothing_left(model: Model, small: Floats) -> Found:
    """With every row separated the likelihood is one, whatever the variances."""
    auxiliary, zero = np.zeros((1, int(model.outcome.dispersed))), np.ones(len(small), bool)
    point = Point(model, 1e-3 * small[None], auxiliary, np.zeros((1, model.layout.n_effects)))
    return Found(Optimum(point.lambdas[0], zero, True, 0.0, 0), point)


def search(model: Model, starts: Starts, report: Report) -> Found:
    """The best optimum from a few starts, or on a large design from one."""
    if not model.outcome.weights.any():
        return _nothing_left(model, starts.small)
    many = starts.many and len(model.offset) <= _FEW_ROWS
    # For binary data Laplace's approximation has false peaks at huge variances, not to be sought.
    sizes = _SIZES[: 3 - model.outcome.bounded if many else 1]
    found = _best(model, descend(_first_points(model, starts.scaled(sizes)), report))
    optimum, point = found
    if many and len(optimum.zero) > 1 and optimum.zero.any():
        lambdas = starts.toggled(optimum.lambdas[None], optimum.zero[None], np.zeros(1, int))[0]
        auxiliary = np.repeat(point.auxiliary, len(lambdas), axis=0)
        ends = descend(Point(model, lambdas, auxiliary, point.linear), report, to_beat=found.value)
        if ends.descent.value.min() < found.value - SAME_CRITERION:
            return _best(model, ends)
    return found


def with_enough_nodes(found: Found, starts: Starts, report: Report) -> Found:
    """Go on from Laplace's optimum until more nodes make no measurable difference."""
    for nodes in _LADDER[1:]:
        point, model = found.point, replace(found.point.model, nodes=nodes)
        finer = Point(model, point.lambdas, point.auxiliary, point.linear)
        ends = descend(finer, report)
        if (
            np.abs(point.lambdas).max() > starts.scaled(_SIZES[-1:]).max()
            or not ends.descent.converged[0]
        ):
            # Too few nodes make false peaks at large variances, which more nodes may not leave.
            fresh = _first_points(model, starts.scaled(_SIZES[:1]))
            ends = min(ends, descend(fresh, report), key=lambda end: end.descent.value[0])
        here = finer.value_at_zeros
        if abs(here - found.value) + here - ends.descent.value[0] < _MEASURABLE + point.rounding[0]:
            break
        found = _best(model, ends)
    return found


def search_replicates(model: Model, truth: Floats, auxiliary: Floats) -> Ends:
    """Fit responses that were drawn from the model at Λ = ``truth`` and these parameters."""
    count, (alpha, beta) = len(model.outcome.counts), model.split(auxiliary[None])
    near = model.linearised(np.tile(beta @ model.fixed + model.offset, (count, 1)), alpha.item())
    lambdas, auxiliary = (truth[None].repeat(count, 0), auxiliary[None].repeat(count, 0))
    return descend(Point(model, lambdas, auxiliary, near, 1e-4 * len(model.offset)))
