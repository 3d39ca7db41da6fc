"""What a level's own rows leave open of a fixed column's coefficients, the other levels supply.

A girls' school does not show its value of ``boy:w``, but the mixed schools show that it is that of
``w``. Where nothing determines a value, the level gets the average of the others.
"""

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.effects.within import Sums, back_substituted, eliminated

# A relation among the levels' values is exact if it holds to this share of their size.
_EXACT = 1e-6
# The values come from cross-products, so smaller differences among them are rounding error.
_ROUNDING = 1e-10


def completed_multipliers(values: Floats) -> Floats:
    """Columns × levels of group-level values, with each NaN filled in."""
    values = values.copy()
    if (partial := np.isnan(values).any(axis=1)).any():
        values[partial] = _joined(values[partial])
    seen = ~np.isnan(values)
    complete = seen.all(axis=1)
    known, alike = values[complete], dict[bytes, list[int]]()
    for row in np.flatnonzero(~complete).tolist():
        alike.setdefault(seen[row].tobytes(), []).append(row)
    for rows in alike.values():
        shown = values[rows][:, seen[rows[0]]]
        guess = _regressed(shown, known, seen[rows[0]])
        misfit = np.abs(guess[:, seen[rows[0]]] - shown).max(axis=1)
        wrong = misfit > _EXACT * np.abs(shown).max(axis=1)
        guess[wrong] = shown[wrong].mean(axis=1, keepdims=True)
        values[rows] = np.where(seen[rows], values[rows], guess)
    return values


def _joined(values: Floats) -> Floats:
    """Rows that are proportional where both are seen are one predictor, and fill each other in."""
    for _ in range(len(values)):
        seen, plain = 1.0 * ~np.isnan(values), np.nan_to_num(values)
        products, squares, overlap = plain @ plain.T, plain**2 @ seen.T, seen @ seen.T
        real = squares > _ROUNDING**2 * squares.diagonal()[:, None]
        twins = products**2 > (1 - _EXACT**2) * squares * squares.T
        # Any two rows are proportional in one level.
        twins &= real & real.T & (overlap > 1) & (overlap < overlap.diagonal())
        if not twins.any():
            break
        ratios, donors = twins * products / np.where(twins, squares.T, 1), twins @ seen
        values = np.where(seen, values, ratios @ plain / np.where(donors, donors, np.nan))
    return values


def completed_coefficients(sums: Sums, solved: Floats, full: Flags, known: Floats) -> Floats:
    """Columns × k × levels of coefficients, solved anew in the levels that are not of full rank.

    Such a level starts from what the ``full`` ones and its ``known`` values suggest. It then moves
    until it fits its own rows, first in the directions in which the full ones depart most.
    """
    if full.all():
        return solved
    norms = np.sqrt(sums.random.sum(axis=2).diagonal())[:, None]
    gram = sums.random[..., ~full] / (norms * norms.T)[:, :, None]
    squares = np.broadcast_to(gram.trace(), gram.shape[1:])
    solved = solved * norms
    flat = solved.reshape(-1, len(full))
    guesses = _regressed(flat[:, full], known, full).reshape(solved.shape)
    for coefficients, guess, across in zip(solved, guesses, sums.across, strict=True):
        departures, start = (coefficients - guess)[:, full], guess[:, ~full]
        axes = np.linalg.eigh(-departures @ departures.T)[1]
        left = across[:, ~full] / norms - (gram * start).sum(axis=1)
        turned = Sums(axes.T @ np.tensordot(axes, gram, (0, 0)), (axes.T @ left)[None])
        coefficients[:, ~full] = (
            start + axes @ back_substituted(*eliminated(turned, squares)[:2])[0]
        )
    return solved / norms


def _regressed(shown: Floats, known: Floats, seen: Flags) -> Floats:
    """For all levels, the regression on the ``known`` rows of some that only the ``seen`` show."""
    if not seen.any():
        return np.zeros((len(shown), len(seen)))
    # Centred, so that a constant stays one in a level unlike any that is seen.
    centred = known - known[:, seen].mean(axis=1, keepdims=True)
    centred /= np.linalg.norm(known, axis=1, keepdims=True)
    columns = np.vstack([np.full(len(seen), len(seen) ** -0.5), centred])
    return np.linalg.lstsq(columns[:, seen].T, shown.T, _ROUNDING)[0].T @ columns
