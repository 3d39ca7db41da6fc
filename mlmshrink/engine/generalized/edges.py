"""Optima at infinity that only a fit shows: no extra zeros, or a dispersion without end."""

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.point import Point

# A direction is flat if its standard error, in the rows that it moves, is above this many units.
_HUGE_ERROR = 50.0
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
    gram, places = np.zeros((size, size)), model.parameters.places
    for j, (place, (matrix, _)) in enumerate(model.predictors):
        gram[place, place] += matrix @ matrix.T / model.n_rows / (1 if j else model.outcome.unit**2)
    # No row has a say in a parameter whose information is exactly the stand-in.
    information = information * np.where(information == 1, 1e-12, 1)
    # Each formula is taken with the others held: where two run off together, the mean may stay put.
    cuts = [shape.name for shape in model.outcome.response.shapes if shape.listed]
    found = []
    for roles in (["gaps", *cuts, "mean"], ["zero"], ["dispersion"]):
        own = np.r_[(np.arange(0), *(places[role] for role in roles if role in places))]
        for direction in _flat(gram[np.ix_(own, own)], information[np.ix_(own, own)]).T:
            found.append(np.bincount(own, direction, size))
    if not found:
        return nothing
    directions = np.array(found, float).T

    travelled = directions.T @ gram @ point.auxiliary[0]
    loads = np.hstack([directions[place].T @ matrix for place, (matrix, _) in model.predictors])
    moves = travelled @ loads
    cone = (loads * np.sign(moves))[:, np.abs(moves) > _FAR]
    return directions, (cone / np.linalg.norm(cone, axis=0)).T


def _flat(gram: Floats, information: Floats) -> Floats:
    """The directions with a huge error, each of which moves the rows by one in the mean square."""
    root = inverse_cholesky(information[None])[0]
    variances, axes = np.linalg.eigh(np.nan_to_num(root @ gram @ root.T))
    flat = variances > _HUGE_ERROR**2
    directions = root.T @ axes[:, flat] / np.sqrt(variances[flat])
    parts = np.linalg.norm(directions, axis=1) * np.sqrt(gram.diagonal())
    return directions * (parts > _TRACE * parts.max(initial=0))[:, None]
