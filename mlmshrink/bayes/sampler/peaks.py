"""The peaks of a density, and the normal approximation at each."""

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.bayes.sampler.mixture import Mixture
from mlmshrink.bayes.sampler.state import Density, evaluate

_MAX_ITERATIONS = 60
_DIFFERENCE = 1e-4
# A step that gains less than this starts a twentieth of a standard deviation from the peak.
_ARRIVED = 1e-3
# The parameters are logarithms, whose prior alone gives about this much curvature.
_FLATTEST, _LONGEST_STEP = 0.05, 3.0
_LENGTHS = np.array([1, 0.3, 0.05])
# A peak whose mass is this much less than the best one's, as a logarithm, is never visited.
_NEGLIGIBLE = 20.0


def find_peaks(density: Density, generator: np.random.Generator) -> Mixture:
    """Climb from all starts at once, by Newton's method on differences of the gradient."""
    positions = density.starts.copy()
    count, size = positions.shape
    heights, roots = np.full(count, -np.inf), np.zeros((count, size, size)) + np.eye(size)
    climbing, nearby = np.arange(count), np.vstack([np.zeros(size), _DIFFERENCE * np.eye(size)])
    for _ in range(_MAX_ITERATIONS):
        around = (positions[climbing, None] + nearby).reshape(-1, size)
        found = evaluate(density, around, generator, gradient=True)
        slopes = np.nan_to_num(found.gradient.reshape(-1, size + 1, size), posinf=0, neginf=0)
        hessian = (slopes[:, 1:] - slopes[:, :1]) / _DIFFERENCE
        curvatures, axes = np.linalg.eigh((hessian + transposed(hessian)) / 2)
        root = axes / np.sqrt(np.maximum(np.abs(curvatures), _FLATTEST))[:, None]
        heights[climbing], roots[climbing] = found.log_density[:: size + 1], root

        step = (slopes[:, :1] @ root @ transposed(root))[:, 0]
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True) / _LONGEST_STEP, 1)
        trials = positions[climbing, None] + _LENGTHS[:, None] * step[:, None]
        reached = evaluate(density, trials.reshape(-1, size), generator).log_density
        reached = reached.reshape(len(climbing), -1)
        rising = reached.max(axis=1) > heights[climbing] + _ARRIVED
        positions[climbing[rising]] = trials[rising, reached.argmax(axis=1)[rising]]
        if not len(climbing := climbing[rising]):
            break
    return _distinct(positions, heights + np.linalg.slogdet(roots)[1], roots)


def _distinct(positions: Floats, masses: Floats, roots: Floats) -> Mixture:
    kept: list[int] = []
    for peak in np.argsort(-masses):
        apart = (np.linalg.solve(roots[k], positions[peak] - positions[k]) for k in kept)
        if masses[peak] > masses.max() - _NEGLIGIBLE and all(gap @ gap > 0.25 for gap in apart):
            kept.append(peak)
    if not kept:
        raise ValueError("The posterior is zero wherever it was tried. Widen the priors.")
    # The approximate masses can be well off, so a small peak gets more than its share.
    shares = np.exp(masses[kept] - masses.max()) + 0.05
    return Mixture.of(shares, positions[kept], roots[kept] @ transposed(roots[kept]))
