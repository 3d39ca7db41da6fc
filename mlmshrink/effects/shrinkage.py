"""What partial pooling did to each level."""

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.effects.group_level import pooled_contrasts
from mlmshrink.effects.joint import coefficient_errors
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.state import Fitted

# A column of a level's rows is a combination of its others below this share of its square.
_DEPENDENT = 1e-11
# The contrast needs no such column if its share of it cancels to this share of the terms.
_CANCELLED = 1e-7
# A level's precision is one less a number near one, so below this it has under two digits.
_NO_DIGITS = 1e-14


@single_threaded_blas()
def shrinkage(fit: Fitted, factor: str, term: str, alpha: float) -> pd.DataFrame:
    """A row for each level: its own, the pooled and the partially pooled coefficient."""
    solution, (f, column) = fit.solution, fit.design.effect_position(factor, term)
    if (role := fit.design.groups[f].role) == "mean" and term in fit.separated:
        raise ValueError(f"{term!r} is separated, so each level's is infinite too. Use ranef().")
    contrasts, effect = pooled_contrasts(fit, f, column), np.eye(solution.layout.widths[f])[column]
    errors, reliability = coefficient_errors(fit, contrasts, f, effect[:, None])
    pooled = solution.coefficients.estimate(fit.listed(contrasts.T, role))
    shrunk = pooled + solution.effects[f][column]
    finite = np.where(np.isfinite(shrunk), 1, np.nan)
    below, above = errors.interval(alpha)
    return pd.DataFrame(
        {
            "n": solution.problem.counts[f],
            "unpooled": pooled + own_effects(fit, f, column, solution.beta),
            "pooled": np.broadcast_to(pooled, len(shrunk)),
            "shrunk": shrunk,
            "reliability": reliability,
            "se": errors.se * finite,
            "lower": shrunk + below * finite,
            "upper": shrunk + above * finite,
        },
        index=fit.design.groups[f].levels.copy(),
    )


def own_effects(fit: Fitted, f: int, column: int, beta: Floats) -> Floats:
    """One element of (Z'V⁻¹Z)⁻¹Z'V⁻¹r for each level, with NaN where it is not estimable.

    Z'V⁻¹Z has the rank of Z'WZ, which has more digits, so the two are eliminated side by side,
    for all levels at once.
    """
    problem, (precision, score, basis) = fit.problem, fit.solution.own_evidence(f, beta)
    to_user = problem.layout.corner(problem.random_map, f)
    back, within = np.linalg.solve(basis, to_user), problem.products.within[f]
    size, levels = within.shape[1:]
    # In the working columns, with the wanted contrast as a last row and the score as a last column.
    system = np.zeros((size + 1, size + 1, levels))
    system[:-1, :-1] = back.T @ np.tensordot(back, precision, (0, 0))
    system[:-1, -1] = back.T @ score
    system[-1, :-1] = to_user[column, :, None]
    gram = np.concatenate([within, system[-1:, :-1]])

    magnitude, estimable = np.abs(system[-1, :-1]), np.ones(levels, bool)
    # A term that should be zero is rounding error, on the scale of the contrast's largest.
    norms = np.sqrt(np.abs(within).sum(axis=2).diagonal() + 1e-300)
    rounding = _DEPENDENT * norms * np.abs(to_user[column] / norms).max()
    least = _NO_DIGITS * (back**2).sum(axis=0)
    for j in range(size):
        present = (gram[j, j] > _DEPENDENT * within[j, j]) & (system[j, j] > least[j])
        estimable &= present | (np.abs(gram[-1, j]) <= _CANCELLED * magnitude[j] + rounding[j])
        for matrix in (system, gram):
            row = matrix[j, j + 1 :] / np.where(present, matrix[j, j], np.inf)
            matrix[j + 1 :, j + 1 :] -= matrix[j + 1 :, j, None] * row
        magnitude[j + 1 :] += magnitude[j] * np.abs(row)
    return np.where(estimable, -system[-1, -1], np.nan)
