"""The criterion's minimum with one quantity held fixed, as profiles need it.

Holding β or σ gives another criterion of the usual kind, which Newton's method minimises. Holding
a function of the covariances does not. For those a chart builds the constraint into a root of
the covariance, and a quasi-Newton method searches over what remains.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, optimize

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.criterion import Criterion
from mlmshrink.engine.newton import descend
from mlmshrink.engine.solution import Solution
from mlmshrink.engine.step import in_coordinates, move, natural_coordinates

# The criterion's minimum as a function of the value that is held.
Section = Callable[[float], float]

# A root's zero diagonal is a stationary point, so a search never starts nearer to one than this.
_OFF_BOUNDARY = 0.03


def _minimum(criterion: Criterion, start: Floats) -> float:
    descent = descend(criterion.at(start[None]))
    return float(descent.value[0] - descent.gain[0])


def hold_sigma(solution: Solution) -> Section:
    """Fix the residual standard deviation."""

    def section(sigma: float) -> float:
        start = solution.optimum.lambdas * solution.scale**0.5 / sigma
        return _minimum(replace(solution.criterion, scale=sigma**2), start)

    return section


def hold_fixed_effect(solution: Solution, index: int) -> Section:
    """Fix one coefficient of an ML fit, by moving its column into the response."""
    criterion, products = solution.criterion, solution.criterion.products
    # In coordinates where β has unit covariance, the coefficient changes along one direction only.
    root, along = solution.final.cov_root[0], solution.cov_root[:, index]
    others = linalg.null_space(along[None]).T @ root

    def section(value: float) -> float:
        beta = solution.final.beta[0] + (value - solution.beta[index]) * along @ root / (
            along @ along
        )
        mix = np.block([[others, np.zeros((len(others), 1))], [-beta, 1]])
        held = replace(
            products, fixed=mix @ products.fixed @ mix.T, random_fixed=mix @ products.random_fixed
        )
        return _minimum(replace(criterion, products=held), solution.optimum.lambdas)

    return section


@dataclass(frozen=True)
class _Chart:
    """A search over lower triangular A and σ, with the working covariance (basis A)(basis A)'.

    ``place`` puts a batch of A, given σ² and the held value, onto the constraint. The entries
    that are ``held`` do not matter to it, and those that are ``positive`` must stay so.
    """

    solution: Solution
    basis: Floats
    start: Floats
    place: Callable[[Floats, Floats, float], Floats]
    held: Flags
    positive: Flags

    def section(self) -> Section:
        """Each search starts from the end of the nearest earlier one."""
        layout, known = self.solution.layout, self.solution.criterion.scale is not None
        free = np.tril(layout.in_block) & ~self.held
        rows, columns = np.nonzero(free)
        # One unit of each variable changes the criterion by about one.
        units = (
            np.append(layout.column_levels[rows], [self.solution.criterion.df] * (not known))
            ** -0.5
            / 2
        )
        bounds = [(0 if p else None, None) for p in self.positive[free]] + [(None, None)] * (
            not known
        )
        diagonal = np.append(rows == columns, [False] * (not known)).astype(bool)
        ends = {np.inf: np.append(self.start[free], [0.0] * (not known))}

        def at(variables: Floats, value: float) -> tuple[Floats, Floats]:
            roots = np.repeat(self.start[None], len(variables), axis=0)
            roots[:, free] = variables[:, : len(rows)]
            log_ratio = np.zeros(len(variables)) if known else 2 * variables[:, -1]
            roots = self.place(roots, self.solution.scale * np.exp(log_ratio), value)
            return roots @ transposed(roots), log_ratio

        def objective(scaled: Floats, value: float) -> tuple[float, Floats]:
            # The chart is cheap, so central differences carry the gradient through it.
            steps = 1e-5 * np.eye(len(scaled))
            points = (scaled + np.vstack([np.zeros(len(scaled)), steps, -steps])) * units
            covariances, log_ratios = at(points, value)
            criterion, gradient, in_scale = self._derivatives(covariances[0], log_ratios[0])
            linear = np.tensordot(covariances[1:], gradient) + log_ratios[1:] * in_scale
            return criterion, np.subtract(*linear.reshape(2, -1)) / 2e-5

        def section(value: float) -> float:
            start = ends[min(ends, key=lambda held: abs(held - value))]
            start = (
                np.where(diagonal & (np.abs(start) < _OFF_BOUNDARY), _OFF_BOUNDARY, start) / units
            )
            if not len(start):
                return objective(start, value)[0]
            options = {"ftol": 1e-15, "gtol": 2e-4, "maxcor": 30}
            found = optimize.minimize(
                objective, start, (value,), "L-BFGS-B", True, bounds=bounds, options=options
            )
            ends[value] = found.x * units
            return float(found.fun)

        return section

    def _derivatives(self, covariance: Floats, log_ratio: float) -> tuple[float, Floats, float]:
        """The criterion, and its gradient in AA' and in log σ², where σ² is e^log_ratio estimates."""
        scale = self.solution.scale * np.exp(log_ratio)
        criterion = replace(self.solution.criterion, scale=scale)
        root = move(criterion.layout, np.eye(len(covariance)), covariance[None])[0]
        point = criterion.at(self.basis @ root / scale**0.5)
        moments = np.subtract(*point.moments())
        gradient = in_coordinates(moments, root)[0]
        value = point.value[0] + np.vdot(gradient, covariance - root[0] @ root[0].T)
        if not np.isfinite(value):
            return self.solution.value + 1e6, np.zeros_like(gradient), 0.0
        return value, gradient, criterion.df - point.rss[0] / scale - moments[0].trace()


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
    return _Chart(solution, basis, start, place, held, positive).section(), step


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

    return _Chart(solution, basis, start, place, held, positive).section()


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

    return _Chart(solution, basis, start, place, held, positive).section()
