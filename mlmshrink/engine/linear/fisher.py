"""The expected information, from differences of the gradient of log|C|.

Its formula, tr(PVᵢPVⱼ), needs all of C⁻¹. But it is also minus the Hessian of log|C| in the
covariances, whose gradient needs only the selected inverse.
"""

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.optimiser.coordinates import in_coordinates
from mlmshrink.engine.optimiser.differences import differences

_STEP = 2e-4
# The gradient is too noisy to difference at the floor itself.
_SMALLEST_RELIABILITY = 2e-6


def expected_information(centre: Evaluation) -> tuple[Floats, Floats]:
    """tr(PVᵢPVⱼ) at a fixed σ, and the E in Λ(I + E)Λ' that each parameter stands for."""
    criterion, layout = centre.criterion, centre.criterion.layout
    basis, root = centre.natural_coordinates()
    values, axes = np.linalg.eigh((root @ root.T)[None])
    origin = axes * np.maximum(values, _SMALLEST_RELIABILITY) @ transposed(axes) * layout.in_block
    # Steps must keep a zero variance's matrix positive semidefinite, and (eᵢ + eⱼ)(eᵢ + eⱼ)' does.
    ends = np.eye(layout.n_columns)[layout.cone.entries].max(axis=1)
    steps = ends[:, :, None] * ends[:, None]
    step = max(_STEP, centre.noise[0] ** (1 / 3) / 2)

    def gradients(changes: Floats) -> list[Floats]:
        roots = np.linalg.cholesky(origin + np.tensordot(changes, steps, 1))
        expected = in_coordinates(criterion.at(basis @ roots).moments()[0], roots)
        return [np.tensordot(expected, steps, ((1, 2), (1, 2)))]

    # Richardson's extrapolation gives one-sided differences the order of central ones.
    here, ones = gradients(np.zeros((1, len(steps)))), np.ones(len(steps))
    near, far = (
        differences(gradients, n * step * ones, here, criterion.batch_size) for n in (1, 2)
    )
    information = far[0] - 2 * near[0]
    inverse = np.linalg.inv(root)
    return (information + information.T) / 2, inverse @ steps @ inverse.T
