"""Hamiltonian Monte Carlo, with all chains in one batch, for densities that no mixture fits."""

from collections.abc import Callable

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.bayes.sampler.mixture import Mixture
from mlmshrink.bayes.sampler.state import Density, State, evaluate

# The iterations of the warm-up after which the metric is estimated again, and its end.
_WINDOWS, WARM_UP = (50, 130, 300), 380
_ACCEPTANCE = 0.85
# An error of the energy beyond this is a divergence, as in Stan.
_DIVERGED = 1000.0
# A quarter of an orbit makes a normal draw independent. Longer ones reach further into a tail.
_DURATIONS, _MOST_STEPS = (1.0, 3.5), 200


def run(
    density: Density,
    peaks: Mixture,
    chains: int,
    length: int,
    generator: np.random.Generator,
    advance: Callable[[int], None],
) -> tuple[State, Flags]:
    """Warm up, and return chains × length states, and which of their trajectories diverged."""
    root = peaks.roots[0]
    starts = peaks.centres[np.arange(chains) % len(peaks.centres)]
    state = evaluate(density, starts, generator, gradient=True)
    size, tuned, visited, diverged = 0.5 * len(root) ** -0.25, 0, [], []
    for iteration in range(1, WARM_UP + length + 1):
        state, accepted, flags = _transition(density, state, root, size, generator)
        diverged.append(flags)
        if len(peaks.centres) > 1:
            state = _jump(density, state, peaks, generator)
        visited.append(state)
        advance(chains)
        if iteration <= WARM_UP:
            tuned += 1
            size *= np.exp(2 * (accepted - _ACCEPTANCE) / (tuned + 3) ** 0.6)
        if iteration in _WINDOWS:
            root, tuned = _metric(np.stack([s.position for s in visited[-tuned:]]), root), 0
    fields = (np.stack(field, axis=1) for field in zip(*visited[WARM_UP:], strict=True))
    return State(*fields), np.stack(diverged[WARM_UP:], axis=1)


def _metric(positions: Floats, root: Floats) -> Floats:
    """A root of the covariance within chains, pulled towards the last one's correlations."""
    gaps = (positions - positions.mean(axis=0)).reshape(-1, len(root))
    before = root @ root.T
    stretch = np.sqrt(0.9 * gaps.var(axis=0) / before.diagonal() + 0.1)
    scatter = gaps.T @ gaps + 4 * len(root) * before * stretch * stretch[:, None]
    return np.linalg.cholesky(scatter / (len(gaps) + 4 * len(root)))


def _transition(
    density: Density, start: State, root: Floats, size: float, generator: np.random.Generator
) -> tuple[State, float, Flags]:
    """The next state, the mean probability of accepting it, and where it diverged."""
    steps = min(int(generator.uniform(*_DURATIONS) / size) + 1, _MOST_STEPS)
    # Now and then a short step gets a chain out of a narrow part of the density.
    sizes = size * generator.uniform(0.3, 1.7, (len(start.position), 1)) ** 0.5
    first = generator.standard_normal(start.position.shape)
    end, momentum = start, first.copy()
    for _ in range(steps):
        momentum += sizes / 2 * (end.gradient @ root)
        moved = np.nan_to_num(end.position + sizes * (momentum @ root.T))
        end = evaluate(density, moved, generator, gradient=True)
        momentum += sizes / 2 * (end.gradient @ root)
    gain = end.log_density - start.log_density + (first**2 - momentum**2).sum(axis=1) / 2
    chances, diverged = acceptance(gain)
    moved_to = end.where(generator.random(len(gain)) < chances, start)
    return moved_to, float(chances.mean()), diverged


def acceptance(gain: Floats) -> tuple[Floats, Flags]:
    """From the falls in energy, the chances of accepting some trajectories, and which diverged."""
    diverged = ~np.isfinite(gain) | (gain < -_DIVERGED)
    return np.where(diverged, 0, np.exp(np.minimum(gain, 0))), diverged


def _jump(density: Density, start: State, peaks: Mixture, generator: np.random.Generator) -> State:
    """Propose the corresponding point of a random peak, since no trajectory crosses a valley."""
    count = len(start.position)
    source, target = generator.integers(len(peaks.centres), size=(2, count))
    gaps = (start.position - peaks.centres[source])[:, :, None]
    stretch = peaks.roots[target] @ np.linalg.inv(peaks.roots[source])
    moved = peaks.centres[target] + (stretch @ gaps)[:, :, 0]
    end = evaluate(density, moved, generator, gradient=True)
    gain = end.log_density - start.log_density + np.linalg.slogdet(stretch)[1]
    return end.where(gain > -generator.exponential(size=count), start)
