"""Optima at infinity that only a fit shows: no extra zeros, or a dispersion without end."""

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats
from mlmshrink.engine.generalized.point import Point

# A direction is flat if its standard error, in the rows that it moves, is above this many units.
_HUGE_ERROR = 100.0
# The search has then taken those rows at least this far along it.
_FAR = 4.0
# What the other directions leave in a flat one, relative to its largest part.
_TRACE = 1e-3


def flat_directions(point: Point) -> tuple[Floats, Floats]:
    """Parameters × d, a basis of the directions that the likelihood no longer responds to.

    The second result has a row for each way in which data drove the search along them. The
    combinations that help have no negative product with any of those.
    """
    model, size = point.model, point.model.parameters.size
    nothing = np.zeros((size, 0)), np.zeros((0, 0))
    if (
        len(model.predictors) == 1
        or not np.isfinite(information := point.information.matrix[0]).all()
    ):
        return nothing
    gram = np.zeros((size, size))
    for j, (place, (matrix, _)) in enumerate(model.predictors):
        gram[place, place] += matrix @ matrix.T / model.n_rows / (1 if j else model.outcome.unit**2)
    # A parameter with a bound has its edge there, and units of its own.
    shapes = slice(model.parameters.places["gaps"].stop, model.parameters.n_bounded)
    gram[shapes] = gram[:, shapes] = 0
    # No row has a say in a parameter whose information is exactly the stand-in.
    information = information * np.where(information == 1, 1e-12, 1)
    units = 1 / np.sqrt(information.diagonal())
    variances, axes = linalg.eigh(
        gram * np.outer(units, units), information * np.outer(units, units)
    )
    if not (flat := variances > _HUGE_ERROR**2).any():
        return nothing
    directions = units[:, None] * axes[:, flat] / np.sqrt(variances[flat])
    parts = np.linalg.norm(directions, axis=1) * np.sqrt(gram.diagonal())
    directions *= (parts > _TRACE * parts.max())[:, None]

    travelled = directions.T @ gram @ point.auxiliary[0]
    loads = np.hstack([directions[place].T @ matrix for place, (matrix, _) in model.predictors])
    moves = travelled @ loads
    cone = (loads * np.sign(moves))[:, np.abs(moves) > _FAR]
    return directions, (cone / np.linalg.norm(cone, axis=0)).T
