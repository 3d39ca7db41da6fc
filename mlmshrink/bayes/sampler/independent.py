"""Proposals that do not depend on where the chain is, and so cross between peaks freely."""

import math
from collections.abc import Callable

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.bayes.sampler.mixture import Mixture
from mlmshrink.bayes.sampler.state import Density, State, evaluate

_ROUNDS, _POINTS_PER_PARAMETER = 7, 200
# A thin tail or a shoulder shows in few points, so an early good score ends the search only
# where points are dear. Those are large designs, whose posteriors are close to normal.
_CHEAP_BATCH, _FEWEST_CHEAP_ROUNDS = 10, 4
_GOOD_ENOUGH, _USELESS = 0.75, 0.05
# Proposals between two looks at the progress, in batches.
_BATCHES_PER_CALL = 8


def adapt(density: Density, peaks: Mixture, generator: np.random.Generator) -> tuple[Mixture, int]:
    """Fit the proposal by importance sampling (Cappé et al. 2008).

    Also returns how many tries a step should take, or zero if too few of its points count.
    """
    mixture, size = peaks, peaks.centres.shape[1]
    count = _POINTS_PER_PARAMETER * min(size + 1, 20)
    cheap = density.batch_size >= _CHEAP_BATCH
    points, weights = np.zeros((0, size)), np.zeros(0)
    for number in range(_ROUNDS):
        proposal = mixture.with_tails()
        drawn = proposal.draw(count, generator)
        ratios = evaluate(density, drawn, generator).log_density - proposal.log_density(drawn)
        ratios = np.exp(ratios - ratios.max())
        ratios *= ratios.sum() / (ratios @ ratios)
        efficiency = float(ratios.sum() / count)
        hopeless = number >= 2 and ratios.sum() < 4 * size
        good = efficiency > _GOOD_ENOUGH and number + 1 >= cheap * _FEWEST_CHEAP_ROUNDS
        if good or hopeless or number == _ROUNDS - 1:
            break
        points, weights = np.r_[points, drawn], np.r_[weights, ratios]
        if weights.sum() > 10 * size * len(mixture.shares):
            mixture = mixture.split(points, weights)
        mixture = mixture.refitted(points, weights)
    tries = round((1 + cheap) / efficiency) if efficiency > _USELESS else 0
    return proposal, tries


def run(
    density: Density,
    proposal: Mixture,
    tries: int,
    length: int,
    generator: np.random.Generator,
    advance: Callable[[int], None],
) -> State:
    """One chain by multiple-try Metropolis (Liu 2001, section 5.5.2)."""
    step = max(_BATCHES_PER_CALL * density.batch_size // tries, 1)
    parts = []
    for first in range(0, length, step):
        parts.append(_candidates(density, proposal, min(step, length - first), tries, generator))
        advance(min(step, length - first))
    *state, picked_ratios, others = map(np.concatenate, zip(*parts, strict=True))
    visited = _accepted(picked_ratios, others, generator)
    return State(*(field[visited] for field in state))


def _candidates(
    density: Density, proposal: Mixture, count: int, tries: int, generator: np.random.Generator
) -> tuple[Floats, ...]:
    """One of each step's tries, picked by weight, with its log weight and the others' total."""
    drawn = proposal.draw(count * tries, generator)
    found = evaluate(density, drawn, generator)
    ratios = (found.log_density - proposal.log_density(drawn)).reshape(count, tries)
    picked = (ratios + generator.gumbel(size=ratios.shape)).argmax(axis=1) + tries * np.arange(
        count
    )
    picked_ratios = ratios.take(picked)
    ratios.put(picked, -np.inf)
    return *(field[picked] for field in found), picked_ratios, np.logaddexp.reduce(ratios, axis=1)


def _accepted(picked_ratios: Floats, others: Floats, generator: np.random.Generator) -> Ints:
    """The candidate that the chain is at after each step."""
    # A move is accepted with the probability (others + own) / (others + current).
    needed = np.logaddexp(picked_ratios, others) + generator.exponential(size=len(picked_ratios))
    limits = needed + np.log(-np.expm1(others - needed))
    visited, current, weight = [], 0, -math.inf
    for number, (limit, offered) in enumerate(
        zip(limits.tolist(), picked_ratios.tolist(), strict=True)
    ):
        if weight < limit:
            current, weight = number, offered
        visited.append(current)
    return np.array(visited)
