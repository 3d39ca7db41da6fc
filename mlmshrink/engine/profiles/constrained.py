"""The criterion's minimum with one quantity held fixed by a `Chart`, as profiles need it."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.profiles.charts import Chart, Surface

# The criterion's minimum as a function of the held value, and of whether to try many starts.
Section = Callable[[float, bool], float]


class Held(NamedTuple):
    """A quantity's section, estimate, rough standard error and limits, and its public form."""

    section: Section
    estimate: float
    step: float
    limits: tuple[float, float]
    shown: Callable[[float], float] = float


def _turned(solution: Solution, leading: list[int]) -> tuple[Floats, Floats, int]:
    """A basis in which some user columns of one block use only its first axes, from ``first`` on.

    Returns it, the estimate's triangular root in it, and ``first``.
    """
    basis, root = solution.near_final.natural_coordinates()
    basis, first = basis * solution.scale**0.5, 0
    for block in solution.layout.blocks:
        if leading and block.start <= leading[0] < block.stop:
            axes, triangle = linalg.qr((solution.problem.random_map @ basis)[leading, block].T)
            axes[:, : len(leading)] *= np.sign(triangle.diagonal())
            basis[:, block] = basis[:, block] @ axes
            root[block] = axes.T @ root[block]
            first = block.start
    return basis, np.linalg.cholesky(root @ root.T + 1e-13 * np.eye(len(root))), first


def free_chart(solution: Solution, surface_at: Callable[[float], Surface]) -> Section:
    """Search over all covariances, on a surface that holds something else."""
    return Chart(surface_at, *_turned(solution, [])[:2])


def hold_others(surface: Surface, number: int, coordinate: Callable[[float], float]) -> Section:
    """Fix one of a surface's other parameters, which is a function of the held value."""
    pinned = copy(surface)
    pinned.bounds = list(surface.bounds)

    def surface_at(value: float) -> Surface:
        pinned.bounds[number] = coordinate(value), coordinate(value)
        return pinned

    return free_chart(surface.solution, surface_at)


def hold_sd(surface: Surface, column: int) -> Held:
    """Fix the standard deviation of one of the K columns."""
    solution = surface.solution
    basis, start, first = _turned(solution, [column])
    size = (solution.problem.random_map @ basis)[column, first]
    held, positive = np.zeros((2, *start.shape), bool)
    held[first, first] = True

    def place(roots: Floats, _residual: Floats, sd: float) -> Floats:
        roots[:, first, first] = sd / size
        return roots

    levels = solution.layout.column_levels[column]
    step = size / np.sqrt(2 * levels) / max(start[first, first], levels**-0.25)
    chart = Chart(lambda _: surface, basis, start, place, held, positive)
    return Held(chart, float(np.linalg.norm(solution.root[column])), step, (0.0, np.inf))


def hold_correlation(surface: Surface, columns: tuple[int, int]) -> Section:
    """Fix the correlation of two columns of one block."""
    solution = surface.solution
    basis, start, a = _turned(solution, list(columns))
    b, (shared, unshared) = a + 1, (solution.problem.random_map @ basis)[columns[1], a : a + 2]
    held, positive = np.zeros((2, *start.shape), bool)
    held[b, a] = positive[a, a] = positive[b, b] = True
    # The entry (b, b) stands for the second column's standard deviation, over `unshared`.
    start[b, b] = np.hypot(shared / unshared * start[a, a] + start[b, a], start[b, b])

    def place(roots: Floats, _residual: Floats, correlation: float) -> Floats:
        roots[:, b, a] = correlation * roots[:, b, b] - shared / unshared * roots[:, a, a]
        roots[:, b, b] *= np.sqrt(1 - correlation**2)
        return roots

    return Chart(lambda _: surface, basis, start, place, held, positive)


def hold_variance_ratio(surface: Surface, squares: Floats, inside: Flags) -> Section:
    """Fix the root of the ratio of the variance from some of the K columns to all the rest.

    ``squares`` has the mean products of the working columns in the rows that are meant.
    """
    basis, start, _ = _turned(surface.solution, [])
    squares = basis.T @ squares @ basis
    held, positive = np.zeros((2, *start.shape), bool)
    held[inside, inside] = inside.sum() == 1

    def place(roots: Floats, residual: Floats, ratio: float) -> Floats:
        variances = (squares @ roots * roots).sum(axis=1)
        rest = variances[:, ~inside].sum(axis=1) + residual
        roots[:, inside] *= ratio * np.sqrt(rest / variances[:, inside].sum(axis=1))[:, None, None]
        return roots

    return Chart(lambda _: surface, basis, start, place, held, positive)
