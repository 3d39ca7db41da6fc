"""The peaks of a density, and the normal approximation at each."""

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.bayes.sampler.mixture import Mixture
from mlmshrink.bayes.sampler.state import Density, evaluate
from mlmshrink.engine.optimiser.smooth import minimise_smooth
from mlmshrink.engine.variances.posterior import ARRIVED

# The parameters are logarithms, whose prior alone gives about this much curvature.
_FLATTEST = 0.05
# A peak whose mass is this much less than the best one's, as a logarithm, is never visited.
_NEGLIGIBLE = 20.0


def find_peaks(density: Density, generator: np.random.Generator) -> Mixture:
    """Climb from all starts at once."""

    def depth(positions: Floats) -> tuple[Floats, Floats]:
        found = evaluate(density, positions, generator, gradient=True)
        return -found.log_density, -found.gradient

    ends = minimise_smooth(depth, density.starts, ARRIVED, flattest=_FLATTEST)
    roots = np.linalg.cholesky(np.linalg.inv(ends.hessians))
    return _distinct(ends.positions, np.linalg.slogdet(roots)[1] - ends.values, roots)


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
