"""What the sampler asks of a density."""

from typing import NamedTuple, Protocol

import numpy as np

from mlmshrink.arrays import Flags, Floats


class State(NamedTuple):
    """A batch of points. ``carried`` goes with each, such as a draw of what was integrated out."""

    position: Floats
    log_density: Floats
    gradient: Floats
    carried: Floats

    def where(self, chosen: Flags, other: "State") -> "State":
        """The chosen members, with the other state's in place of the rest."""
        return State(*(np.where(chosen, a.T, b.T).T for a, b in zip(self, other, strict=True)))


class Density(Protocol):
    """A log density that is minus infinity wherever it cannot be computed.

    Attributes
    ----------
    starts
        Points from which its peaks can be reached.
    batch_size
        How many points to evaluate at once.
    """

    starts: Floats
    batch_size: int

    def at(self, positions: Floats, generator: np.random.Generator, *, gradient: bool) -> State:
        """Evaluate one batch. Without ``gradient``, that field has no columns."""


def evaluate(
    density: Density, positions: Floats, generator: np.random.Generator, *, gradient: bool = False
) -> State:
    """Evaluate any number of points."""
    size = density.batch_size
    parts = [
        density.at(positions[first : first + size], generator, gradient=gradient)
        for first in range(0, len(positions), size)
    ]
    return parts[0] if len(parts) == 1 else State(*map(np.concatenate, zip(*parts, strict=True)))
