"""What the fixed effects say of each level's coefficients.

A fixed column speaks of a level's coefficients if, within every level, it is a combination of the
random columns. A county's uranium is the intercept times a constant, and ``sector:x`` is the
slope's column times one. All of this is read from the cross-products, so it needs no rows.
"""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.fitting.lasting import level_products
from mlmshrink.fitting.state import Fitted

# Below this share of its square, what is left of a column after some others counts as nothing.
_NOTHING_LEFT = 1e-11
# The same for a fixed column, which may be a group mean that was stored with seven digits.
_SPANNED = 1e-9


class _Sums(NamedTuple):
    """Weighted sums within each level: Z'Z as k × k × levels, and X'Z as p × k × levels."""

    random: Floats
    across: Floats


def pooled_contrasts(fit: Fitted, f: int, column: int) -> Floats:
    """As p × levels: the contrast of β that is each level's pooled value of one coefficient.

    The last axis has the length one if all levels share theirs. NaN marks a level whose rows do
    not show its predictor, such as the w of ``x:w`` without ``w`` where x is zero throughout.
    """
    group, layout = fit.design.groups[f], fit.problem.layout
    shared = np.reshape([float(name == group.columns[column]) for name in fit.names], (-1, 1))
    if (named := np.array([name in group.columns for name in fit.names], bool)).all():
        return shared
    products, gram = level_products(fit)
    sums = _Sums(products.within[f], layout.of_factor(products.random_fixed[:-1], f))
    to_user = np.linalg.inv(fit.solution.fixed_map)
    factor, half, present = _eliminated(sums)
    if not len(chosen := np.flatnonzero(_spanned(gram, half, to_user) & ~named)):
        return shared

    random_map, combined = layout.corner(fit.problem.random_map, f), to_user[:, chosen]
    from_working = np.linalg.inv(random_map)
    own = _Sums(sums.random, np.tensordot(combined, sums.across, (0, 0)))
    found, simple = _multiples(own, from_working, (gram @ combined * combined).sum(0))
    # Where no level has more rows than effects, any column is a combination of them.
    if not simple.all() and (fit.problem.counts[f] > present.sum(axis=0)).any():
        solved = _back_substituted(factor, np.tensordot(combined[:, ~simple], half, (0, 0)))
        found[~simple] = np.where(present.all(axis=0), random_map @ solved, np.nan)
    # Rounding must not leave traces of a column in coefficients that it has no part in.
    norms = np.sqrt(np.diag(from_working.T @ sums.random.sum(axis=2) @ from_working))
    sizes = np.abs(found)
    largest = (np.fmax.reduce(sizes, axis=2, initial=0) * norms).max(axis=1, keepdims=True)
    found *= sizes >= (_SPANNED * largest / norms)[:, :, None]

    contrasts = shared.repeat(layout.levels[f], axis=1)
    contrasts[chosen] = _completed(found)[:, column]
    return contrasts


def _eliminated(sums: _Sums) -> tuple[Floats, Floats, Flags]:
    """For all levels at once: R with R'R = Z'Z, X'ZR⁻¹, and which columns of Z add something."""
    size = len(sums.random)
    rows = np.concatenate([sums.random, sums.across])
    present = np.empty(rows.shape[1:], bool)
    for j in range(size):
        present[j] = rows[j, j] > _NOTHING_LEFT * sums.random[j, j]
        rows[:, j] /= np.sqrt(np.where(present[j], rows[j, j], np.inf))
        rows[:, j + 1 :] -= rows[:, j, None] * rows[j + 1 : size, j]
    return rows[:size].swapaxes(0, 1), rows[size:], present


def _back_substituted(factor: Floats, half: Floats) -> Floats:
    """Each level's regression coefficients of some columns on Z, as columns × k × levels."""
    solved = half.copy()
    for j in reversed(range(len(factor))):
        solved[:, j] /= np.where(factor[j, j], factor[j, j], np.inf)
        solved[:, :j] -= solved[:, j, None] * factor[:j, j]
    return solved


def _spanned(gram: Floats, half: Floats, to_user: Floats) -> Flags:
    """The user's columns of X that nothing is left of within the levels."""
    flat = half.reshape(len(half), -1)
    left = gram - flat @ flat.T
    # A working column that is spanned, as the intercept is, would only add its rounding error.
    parts = to_user * (left.diagonal() > _SPANNED * gram.diagonal())[:, None]
    return (left @ parts * parts).sum(axis=0) <= _SPANNED * gram.diagonal() @ parts**2


def _multiples(sums: _Sums, to_user: Floats, squares: Floats) -> tuple[Floats, Flags]:
    """Which columns are one random column times a constant of each level, and those constants."""
    found, simple = np.zeros(sums.across.shape), np.zeros(len(squares), bool)
    for column, mix in enumerate(to_user.T):
        own, across = np.tensordot(pairs := np.outer(mix, mix), sums.random), mix @ sums.across
        noise = _NOTHING_LEFT * pairs.diagonal() @ sums.random.diagonal().T
        ratios = across / np.where(own > noise, own, np.nan)
        fits = ~simple & (
            squares - np.nansum(ratios * across, axis=1) < 1e-2 * _NOTHING_LEFT * squares
        )
        found[fits, column], simple = ratios[fits], simple | fits
    return found, simple


def _completed(found: Floats) -> Floats:
    """Fill in the levels whose rows leave a coefficient open, where other columns determine it."""
    flat = found.reshape(-1, found.shape[2])
    if (complete := ~np.isnan(flat).any(axis=1)).all():
        return found
    known = np.vstack([np.ones(flat.shape[1]), flat[complete & flat.any(axis=1)]])
    known /= np.linalg.norm(known, axis=1, keepdims=True)
    for row in np.flatnonzero(~complete):
        if (seen := ~np.isnan(flat[row])).any():
            guess = np.linalg.lstsq(known[:, seen].T, flat[row, seen])[0] @ known
            if np.abs(guess - flat[row])[seen].max() <= 1e-6 * np.abs(flat[row, seen]).max():
                flat[row, ~seen] = guess[~seen]
    return flat.reshape(found.shape)
