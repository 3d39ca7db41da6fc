"""Choosing a sampler and running it."""

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.bayes.sampler import hamiltonian, independent
from mlmshrink.bayes.sampler.peaks import find_peaks
from mlmshrink.bayes.sampler.state import Density
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.progress import progress

_WARM_UP = 30


@single_threaded_blas()
@np.errstate(all="ignore")
def run_chains(
    density: Density, draws: int, chains: int, generator: np.random.Generator
) -> tuple[Floats, Floats, Flags]:
    """The positions, what they carry and any divergences, for each draw, chain after chain."""
    peaks = find_peaks(density, generator)
    proposal, tries = independent.adapt(density, peaks, generator)
    length = draws + (_WARM_UP if tries else hamiltonian.WARM_UP)
    with progress("Sampling", chains * length) as report:

        def advance(steps: int) -> None:
            report(steps, "")

        if tries:
            whole = independent.run(density, proposal, tries, chains * length, generator, advance)
            # Each stretch forgets the one before within a few steps, and so is a chain of its own.
            positions, carried = (
                field.reshape(chains, length, field.shape[1])[:, _WARM_UP:]
                for field in (whole.position, whole.carried)
            )
            diverged = np.zeros((chains, draws), bool)
        else:
            (positions, _, _, carried), diverged = hamiltonian.run(
                density, peaks, chains, draws, generator, advance
            )
    return np.concatenate(positions), np.concatenate(carried), diverged.ravel()
