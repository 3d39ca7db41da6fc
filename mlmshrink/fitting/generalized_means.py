"""A generalized model's mean response, with its gradient in the reported coefficients."""

from collections.abc import Mapping

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.generalized.solution import GeneralizedSolution

_STEP = 1e-5


def means_of(
    solution: GeneralizedSolution, predictors: Mapping[str, Floats], columns: Mapping[str, Floats]
) -> tuple[Floats, Floats]:
    """Given each formula's predictor and X by role. Categories give their probabilities in turn.

    A shape that is not among the coefficients, such as a truncated family's theta, is held.
    """
    parameters, auxiliary = solution.parameters, solution.auxiliary
    response, count = parameters.response, len(predictors["mean"])

    def means(shapes: Floats, role: str = "mean", step: float = 0.0) -> Floats:
        moved = {name: eta[None] + step * (name == role) for name, eta in predictors.items()}
        at = parameters.at(shapes[None], moved)
        chances = getattr(response.distribution, "probabilities", response.mean)
        return np.reshape(chances(at), (-1, count))

    values = means(auxiliary)
    gradients = np.zeros((*values.shape, parameters.size))
    for role in predictors:
        slope = (means(auxiliary, role, _STEP) - means(auxiliary, role, -_STEP)) / (2 * _STEP)
        gradients[..., parameters.places[role]] = slope[..., None] * columns[role]
    shapes = min(parameters.places[role].start for role in predictors)
    for place in np.flatnonzero(parameters.listed[:, :shapes].any(axis=0)):
        step = _STEP * np.eye(parameters.size)[place]
        gradients[..., place] = (means(auxiliary + step) - means(auxiliary - step)) / (2 * _STEP)
    return values.ravel(), gradients.reshape(values.size, -1) @ np.linalg.pinv(parameters.listed)
