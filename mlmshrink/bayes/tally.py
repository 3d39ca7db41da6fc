"""Means, standard deviations and exact quantiles of draws that are too many to keep."""

import math

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.confidence import require_alpha
from mlmshrink.limits import require_memory


class Tally:
    """Takes ``count`` draws of some values in batches, and keeps only each value's two tails."""

    def __init__(self, count: int, width: int, alpha: float) -> None:
        require_alpha(alpha)
        self._count, self._place = count, alpha / 2 * (count - 1)
        self._tail = min(math.floor(self._place) + 2, count)
        capacity = min(count, max(4 * self._tail, 2**22 // width))
        what = f"Summarising {count:,} draws of {width:,} levels"
        require_memory(8 * capacity * width, what, "Take fewer draws, or a smaller alpha.")
        self._kept, self._used = np.empty((width, capacity)), 0
        self._origin, self._sums = np.zeros(width), np.zeros((2, width))

    def add(self, draws: Floats) -> None:
        """Take a batch of draws × values."""
        if not self._used:
            self._origin = draws[0].copy()
        gaps = draws - self._origin
        self._sums += gaps.sum(axis=0), np.einsum("dv,dv->v", gaps, gaps)
        while len(draws):
            if self._used == self._kept.shape[1]:
                self._kept.sort(axis=1)
                self._kept[:, self._tail : 2 * self._tail] = self._kept[:, -self._tail :]
                self._used = 2 * self._tail
            taken, draws = np.split(draws, [self._kept.shape[1] - self._used])
            self._kept[:, self._used : self._used + len(taken)] = taken.T
            self._used += len(taken)

    def moments(self) -> tuple[Floats, Floats]:
        """The means and standard deviations."""
        first, second = self._sums / self._count
        variance = np.maximum(second - first**2, 0) * self._count / max(self._count - 1, 1)
        return self._origin + first, np.sqrt(variance)

    def interval(self, *, interpolate: bool = True) -> tuple[Floats, Floats]:
        """The two quantiles, or without ``interpolate`` the nearest draws beyond them."""
        kept = self._kept[:, : self._used]
        kept.sort(axis=1)
        share, below = math.modf(self._place)
        pair = [int(below), min(int(below) + 1, self._used - 1)]
        weights = np.array([1 - share, share] if interpolate else [1, 0])
        return kept[:, pair] @ weights, kept[:, ::-1][:, pair] @ weights
