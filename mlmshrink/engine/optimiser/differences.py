"""Hessians, and the other derivatives that go with them, by differences of a gradient."""

from collections.abc import Callable, Sequence

import numpy as np

from mlmshrink.arrays import Floats, diagonals, transposed

# From a batch of positions to their values and gradients, which need not be finite.
Smooth = Callable[[Floats], tuple[Floats, Floats]]
# For variables whose standard errors are not far from one.
DIFFERENCE = 1e-4


def differences(
    function: Callable[[Floats], Sequence[Floats]],
    steps: Floats,
    centre: Sequence[Floats],
    batch_size: int,
    *,
    central: bool = False,
) -> list[Floats]:
    """The derivatives of some arrays in each variable, along a new first axis.

    ``function`` takes up to ``batch_size`` rows of changes to the variables, and returns each
    array with a row for each. ``centre`` is what it returns for one row of zeros. Central
    differences use only its shapes.
    """
    slopes: list[Floats] = [np.empty((len(steps), *array.shape[1:])) for array in centre]
    changes, spans = np.diag(steps), steps * (1 + central)
    for first in range(0, len(steps), batch_size):
        part = slice(first, first + batch_size)
        ahead, behind = function(changes[part]), function(-changes[part]) if central else centre
        for out, a, b in zip(slopes, ahead, behind, strict=True):
            out[part] = ((a - b).T / spans[part]).T
    return slopes


def second_order(
    function: Smooth, positions: Floats, signs: Floats | None = None
) -> tuple[Floats, Floats, Floats]:
    """Values, gradients and Hessians at a batch, in one call. ``signs`` are those of the steps."""
    (count, size), signs = positions.shape, np.ones(positions.shape) if signs is None else signs
    changes = DIFFERENCE * np.eye(size + 1, size, -1)[:, None] * signs
    values, gradients = function((positions + changes).reshape(-1, size))
    around = np.where(np.isfinite(gradients), gradients, 0).reshape(changes.shape)
    slopes = (around[1:] - around[0]).swapaxes(0, 1) * signs[:, :, None] / DIFFERENCE
    return values[:count], gradients[:count], (slopes + transposed(slopes)) / 2


def principal_axes(hessians: Floats) -> tuple[Floats, Floats]:
    """Curvatures, and the directions that have them as columns, whatever the variables' units.

    Each variable is first scaled to a curvature of one. What is not finite counts as flat.
    """
    sizes = np.sqrt(np.abs(diagonals(hessians)))[..., None] + 1e-150
    scaled = (hessians + transposed(hessians)) / 2 / sizes / transposed(sizes)
    curvatures, axes = np.linalg.eigh(np.where(np.isfinite(scaled), scaled, 0))
    return curvatures, axes / sizes
