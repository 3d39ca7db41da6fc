"""Regressions on the random columns within every level at once, from their cross-products."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats

# Below this share of its square, what is left of a column after some others counts as nothing.
NOTHING_LEFT = 1e-11


class Sums(NamedTuple):
    """Weighted sums within each level: Z'Z as k × k × levels, and X'Z as p × k × levels."""

    random: Floats
    across: Floats


def eliminated(sums: Sums, squares: Floats) -> tuple[Floats, Floats, Flags]:
    """R with R'R = Z'Z, X'ZR⁻¹, and which columns of Z add something.

    What a column adds is measured against its ``squares``, k × levels.
    """
    size = len(sums.random)
    rows = np.concatenate([sums.random, sums.across])
    present = np.empty(rows.shape[1:], bool)
    for j in range(size):
        present[j] = rows[j, j] > NOTHING_LEFT * squares[j]
        rows[:, j] /= np.sqrt(np.where(present[j], rows[j, j], np.inf))
        rows[:, j + 1 :] -= rows[:, j, None] * rows[j + 1 : size, j]
    return rows[:size].swapaxes(0, 1), rows[size:], present


def back_substituted(factor: Floats, half: Floats) -> Floats:
    """The coefficients as p × k × levels, with zero for a column of Z that adds nothing."""
    solved = half.copy()
    for j in reversed(range(len(factor))):
        solved[:, j] /= np.where(factor[j, j], factor[j, j], np.inf)
        solved[:, :j] -= solved[:, j, None] * factor[:j, j]
    return solved
