"""Draws of the random effects. They are made in batches when asked for, and always the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.bayes.marginal import Marginal
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.fitting.state import Fitted
from mlmshrink.progress import progress


class Batch(NamedTuple):
    """Some draws: their numbers, their equations, Λ for the user's columns, and all q effects."""

    numbers: Ints
    point: Evaluation
    lambdas: Floats
    effects: Floats


@dataclass(frozen=True)
class EffectDraws:
    """What determines them: the variances, the standardised errors of β, and a seed."""

    fit: Fitted
    marginal: Marginal
    positions: Floats
    errors: Floats
    seed: int

    def __len__(self) -> int:
        return len(self.positions)

    def batches(self, chosen: Ints | None = None) -> Iterator[Batch]:
        """All draws, or the chosen ones."""
        chosen = np.arange(len(self)) if chosen is None else chosen
        layout, size = self.fit.problem.layout, self.marginal.batch_size
        with progress("Drawing random effects", len(chosen)) as advance:
            for first in range(0, len(chosen), size):
                numbers = chosen[first : first + size]
                point = self.marginal.conditional(self.positions[numbers])
                standard = point.solver.draws(self._normal(numbers))[:, 0]
                standard += point.modes
                standard -= (self.errors[numbers, None] @ point.loadings[:, :-1])[:, 0]
                lambdas = self.fit.problem.random_map @ point.lambdas
                roots = lambdas * np.sqrt(point.scale)[:, None, None]
                yield Batch(numbers, point, lambdas, layout.multiply(roots, standard))
                advance(len(numbers), "")

    def _normal(self, numbers: Ints) -> Floats:
        """Each draw has its own stretch of one stream, so a subset repeats what the whole has."""
        values = np.empty((len(numbers), 1, self.fit.problem.layout.n_effects))
        bits = np.random.PCG64DXSM(self.seed)
        generator, origin = np.random.Generator(bits), bits.state
        for out, number in zip(values, numbers.tolist(), strict=True):
            bits.state = origin
            bits.advance(number * 0x9E3779B97F4A7C15)
            generator.standard_normal(out=out)
        return values
