"""What the fixed effects say of each level's coefficients.

A fixed column speaks of a level's coefficients if, within every level, it is a combination of the
random columns. A county's uranium is the intercept times a constant, and ``sector:x`` is the
slope's column times one. All of this is read from the cross-products, so it needs no rows.
"""

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.effects.completion import completed_coefficients, completed_multipliers
from mlmshrink.effects.within import NOTHING_LEFT, Sums, back_substituted, eliminated
from mlmshrink.fitting.lasting import level_products
from mlmshrink.fitting.state import Fitted

# Below this share of its square, nothing is left of a fixed column within the levels. It may be a
# group mean that was stored with seven digits.
_SPANNED = 1e-9


def pooled_contrasts(fit: Fitted, f: int, column: int) -> Floats:
    """As p × levels: the contrast of β that is each level's pooled value of one coefficient.

    β is that of the factor's own formula. The last axis has the length one if all levels share
    their contrast. An intercept that is not reported has no part in it.
    """
    contrasts = _contrasts(fit, f, column)
    return contrasts * fit.reported[:, None] if fit.design.groups[f].role == "mean" else contrasts


def _contrasts(fit: Fitted, f: int, column: int) -> Floats:
    group, layout = fit.design.groups[f], fit.problem.layout
    names = fit.formula_names(group.role)
    shared = np.reshape([float(name == group.columns[column]) for name in names], (-1, 1))
    if (named := np.array([name in group.columns for name in names], bool)).all() or group.linked:
        return shared
    products, gram = level_products(fit, group.role)
    sums = Sums(products.within[f], layout.of_factor(products.random_fixed[:-1], f))
    to_user = np.linalg.inv(fit.basis(group.role).fixed_map)
    factor, half, present = eliminated(sums, sums.random.diagonal().T)
    if not len(chosen := np.flatnonzero(_spanned(gram, half, to_user) & ~named)):
        return shared

    random_map, combined = layout.corner(fit.problem.random_map, f), to_user[:, chosen]
    from_working = np.linalg.inv(random_map)
    combined_sums = Sums(sums.random, np.tensordot(combined, sums.across, (0, 0)))
    half = np.tensordot(combined, half, (0, 0))
    # A column that is constant within levels belongs to all of a full set of dummies.
    usual = np.eye(len(random_map))
    usual = np.vstack([group.constant, usual]) if group.constant.sum() > 1 else usual
    squares = (gram @ combined * combined).sum(axis=0)
    mixes, multipliers = _multiples(combined_sums, half, usual @ from_working.T, squares)
    simple = mixes.any(axis=1)
    multipliers[simple] = completed_multipliers(multipliers[simple])
    found = (mixes @ random_map.T)[:, :, None] * multipliers[:, None]
    # Where no level has more rows than effects, any column is a combination of them.
    if not simple.all() and (fit.problem.counts[f] > present.sum(axis=0)).any():
        solved = completed_coefficients(
            Sums(combined_sums.random, combined_sums.across[~simple]),
            back_substituted(factor, half[~simple]),
            np.asarray(present.all(axis=0)),
            multipliers[simple],
        )
        found[~simple] = random_map @ solved
    # Rounding must not leave traces of a column in coefficients that it has no part in.
    norms = np.sqrt(np.diag(from_working.T @ sums.random.sum(axis=2) @ from_working))
    sizes = np.abs(found)
    largest = (sizes.max(axis=2) * norms).max(axis=1, keepdims=True)
    found *= sizes >= (_SPANNED * largest / norms)[:, :, None]

    contrasts = shared.repeat(layout.levels[f], axis=1)
    contrasts[chosen] = found[:, column]
    return contrasts


def _spanned(gram: Floats, half: Floats, to_user: Floats) -> Flags:
    """The user's columns of X that nothing is left of within the levels."""
    flat = half.reshape(len(half), -1)
    left = gram - flat @ flat.T
    # A working column that is spanned, as the intercept is, would only add its rounding error.
    parts = to_user * (left.diagonal() > _SPANNED * gram.diagonal())[:, None]
    return (left @ parts * parts).sum(axis=0) <= _SPANNED * gram.diagonal() @ parts**2


def _multiples(sums: Sums, half: Floats, usual: Floats, squares: Floats) -> tuple[Floats, Floats]:
    """Each column as one mix of the random columns, p × k, times a constant of each level.

    The ``usual`` mixes are tried first. Both results are zero for a column that is no such
    product, and a constant is NaN in a level where the mix is zero throughout.
    """
    mixes, multipliers = np.zeros(sums.across.shape[:2]), np.zeros(sums.across.shape[::2])
    for mix in usual:
        ratios, fits = _along(sums, mix, squares)
        # Of two mixes that fit, one that is the column itself says more.
        itself = np.nanstd(ratios, axis=1) <= _SPANNED * np.abs(np.nanmean(ratios, axis=1))
        fits &= itself | ~mixes.any(axis=1)
        mixes[fits], multipliers[fits] = mix, ratios[fits]
    for c in np.flatnonzero(~mixes.any(axis=1)):
        column_sums = Sums(sums.random, sums.across[c, None])
        if (mix := _only_mix(column_sums, (half[c] ** 2).sum(axis=0))) is not None:
            ratios, fits = _along(column_sums, mix, squares[c, None])
            if fits[0]:
                mixes[c], multipliers[c] = mix, ratios[0]
    return mixes, multipliers


def _along(sums: Sums, mix: Floats, squares: Floats) -> tuple[Floats, Flags]:
    """Each level's regressions of the columns on one mix, and which columns they fit exactly."""
    gram, across = np.tensordot(np.outer(mix, mix), sums.random), mix @ sums.across
    # In units of the columns' sizes, since a mix may have rounding error for its zeros.
    totals = sums.random.sum(axis=2).diagonal()
    noise = NOTHING_LEFT * (mix**2 + NOTHING_LEFT * (mix**2 @ totals) / totals)
    ratios = across / np.where(gram > sums.random.diagonal() @ noise, gram, np.nan)
    return ratios, squares - np.nansum(ratios * across, axis=1) < 1e-2 * NOTHING_LEFT * squares


def _only_mix(sums: Sums, squares: Floats) -> Floats | None:
    """The mix d that makes Zd most nearly parallel to one column x within levels, unless two do.

    It minimises the sum of |x|²|Zd|² − (x'Zd)², to which levels of any rank contribute.
    """
    norms = np.sqrt(sums.random.sum(axis=2).diagonal())
    whole, across = sums.random @ squares / np.outer(norms, norms), sums.across[0] / norms[:, None]
    values, vectors = np.linalg.eigh(whole - across @ across.T)
    return None if (values[1:] <= NOTHING_LEFT * whole.trace()).any() else vectors[:, 0] / norms
