"""The expected information, from differences of the gradient of log|C|.

Its formula, tr(PVᵢPVⱼ), needs all of C⁻¹. But it is also minus the Hessian of log|C| in the
covariances, whose gradient needs only the selected inverse.
"""

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.coordinates import in_coordinates
from mlmshrink.engine.criterion import Evaluation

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

    def gradients(covariances: Floats) -> Floats:
        roots = np.linalg.cholesky(covariances)
        parts = [
            in_coordinates(criterion.at(basis @ batch).moments()[0], batch)
            for batch in criterion.batches(roots)
        ]
        return np.tensordot(np.concatenate(parts), steps, ((1, 2), (1, 2)))

    here, near, far = gradients(origin), *(gradients(origin + n * step * steps) for n in (1, 2))
    information = (3 * here - 4 * near + far) / (2 * step)
    inverse = np.linalg.inv(root)
    return (information + information.T) / 2, inverse @ steps @ inverse.T
