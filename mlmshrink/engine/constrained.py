"""The criterion's minimum with one quantity held fixed, as profiles need it.

Holding β or σ gives another criterion of the usual kind, which Newton's method minimises. Holding
a function of the covariances does not, and needs a `Chart`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.charts import Chart
from mlmshrink.engine.criterion import Criterion
from mlmshrink.engine.newton import descend
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.starts import Starts
from mlmshrink.engine.step import natural_coordinates

# The criterion's minimum as a function of the held value, and of whether to try many starts.
Section = Callable[[float, bool], float]


def _minimum(solution: Solution, criterion: Criterion, start: Floats, thorough: bool) -> float:
    others = Starts(solution.problem, criterion).first() if thorough else start[None][:0]
    descent = descend(criterion.at(np.concatenate([start[None], others])))
    best = descent.value.argmin()
    return float(descent.value[best] - descent.gain[best] * descent.converged[best])


def hold_sigma(solution: Solution) -> Section:
    """Fix the residual standard deviation."""

    def section(sigma: float, thorough: bool) -> float:
        start = solution.optimum.lambdas * solution.scale**0.5 / sigma
        return _minimum(solution, replace(solution.criterion, scale=sigma**2), start, thorough)

    return section


def hold_fixed_effect(solution: Solution, index: int) -> Section:
    """Fix one coefficient of an ML fit, by moving its column into the response."""
    criterion, products = solution.criterion, solution.criterion.products
    # In coordinates where β has unit covariance, the coefficient changes along one direction only.
    root, along = solution.final.cov_root[0], solution.cov_root[:, index]
    others = linalg.null_space(along[None]).T @ root

    def section(value: float, thorough: bool) -> float:
        beta = solution.final.beta[0] + (value - solution.beta[index]) * along @ root / (
            along @ along
        )
        mix = np.block([[others, np.zeros((len(others), 1))], [-beta, 1]])
        held = products.mixed(mix)
        return _minimum(
            solution, replace(criterion, products=held), solution.optimum.lambdas, thorough
        )

    return section


def _turned(solution: Solution, leading: list[int]) -> tuple[Floats, Floats, int]:
    """A basis in which some user columns of one block use only its first axes, from ``first`` on.

    Returns it, the estimate's triangular root in it, and ``first``.
    """
    basis, root = natural_coordinates(solution.near_final)
    basis, first = basis * solution.scale**0.5, 0
    for block in solution.layout.blocks:
        if leading and block.start <= leading[0] < block.stop:
            axes, triangle = linalg.qr((solution.problem.random_map @ basis)[leading, block].T)
            axes[:, : len(leading)] *= np.sign(triangle.diagonal())
            basis[:, block], root[block], first = (
                basis[:, block] @ axes,
                axes.T @ root[block],
                block.start,
            )
    return basis, np.linalg.cholesky(root @ root.T + 1e-13 * np.eye(len(root))), first


def hold_sd(solution: Solution, column: int) -> tuple[Section, float]:
    """Fix the standard deviation of one of the K columns. Also returns a typical step in it."""
    basis, start, first = _turned(solution, [column])
    size = (solution.problem.random_map @ basis)[column, first]
    held, positive = np.zeros((2, *start.shape), bool)
    held[first, first] = True

    def place(roots: Floats, _scales: Floats, sd: float) -> Floats:
        roots[:, first, first] = sd / size
        return roots

    levels = solution.layout.column_levels[column]
    step = size / np.sqrt(2 * levels) / max(start[first, first], levels**-0.25)
    return Chart(solution, basis, start, place, held, positive), step


def hold_correlation(solution: Solution, columns: tuple[int, int]) -> Section:
    """Fix the correlation of two columns of one block."""
    basis, start, a = _turned(solution, list(columns))
    b, (shared, own) = a + 1, (solution.problem.random_map @ basis)[columns[1], a : a + 2]
    held, positive = np.zeros((2, *start.shape), bool)
    held[b, a] = positive[a, a] = positive[b, b] = True
    # The entry (b, b) stands for the second column's standard deviation, over `own`.
    start[b, b] = np.hypot(shared / own * start[a, a] + start[b, a], start[b, b])

    def place(roots: Floats, _scales: Floats, correlation: float) -> Floats:
        roots[:, b, a] = correlation * roots[:, b, b] - shared / own * roots[:, a, a]
        roots[:, b, b] *= np.sqrt(1 - correlation**2)
        return roots

    return Chart(solution, basis, start, place, held, positive)


def hold_variance_ratio(solution: Solution, squares: Floats, inside: Flags) -> Section:
    """Fix the root of the ratio of the variance from some of the K columns to all the rest.

    ``squares`` has the mean products of the working columns in the rows that are meant.
    """
    basis, start, _ = _turned(solution, [])
    squares = basis.T @ squares @ basis
    held, positive = np.zeros((2, *start.shape), bool)
    held[inside, inside] = inside.sum() == 1

    def place(roots: Floats, scales: Floats, ratio: float) -> Floats:
        variances = (squares @ roots * roots).sum(axis=1)
        rest = variances[:, ~inside].sum(axis=1) + scales * solution.problem.mean_inverse_weight
        roots[:, inside] *= ratio * np.sqrt(rest / variances[:, inside].sum(axis=1))[:, None, None]
        return roots

    return Chart(solution, basis, start, place, held, positive)
