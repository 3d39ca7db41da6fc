"""Kenward and Roger's (1997) adjusted covariance and F test."""

from collections.abc import Callable

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.linear.fisher import expected_information
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.denominator import Denominator


def kenward_roger(fit: Fitted, usual: Callable[[], Denominator]) -> "KenwardRoger":
    """The tests of a fit, which has Satterthwaite's as its ``usual`` ones.

    With a residual structure, the errors of the variances are those of the observed information,
    as Satterthwaite's are, and V's second derivatives are left out.
    """
    if not fit.reml:
        raise ValueError("Kenward-Roger tests need a REML fit. Fit again with reml=True.")
    if (inflation := fit.covariance_inflation()) is None:
        return KenwardRoger(fit.solution, *_by_expected_information(fit.solution))
    return KenwardRoger(fit.solution, usual().slopes, inflation)


@single_threaded_blas()
def _by_expected_information(solution: Solution) -> tuple[Floats, Floats]:
    """The slopes and the inflation of Cov(β), from all variances and covariances, zero ones too.

    The result is the same for any linear parameters. Here they are the E of each Λ(I + E)Λ' and
    a multiple of the whole covariance of y. With V the first p loadings, and β's estimated
    covariance made the identity, the paper's Pᵢ is -VEᵢV' and its Qᵢⱼ - PᵢΦPⱼ is VEᵢ(I - S)EⱼV'.
    """
    criterion, layout, point = solution.criterion, solution.layout, solution.near_final
    information, changes = expected_information(point)
    multiples = np.zeros(len(changes))
    if criterion.scale is None:
        shared = np.tensordot(changes, point.moments()[0][0])
        information = np.block([[information, shared[:, None]], [shared, criterion.df]])
        changes = np.concatenate([changes, np.zeros_like(changes[:1])])
        multiples = np.append(multiples, 1)
    independent = np.linalg.inv(np.linalg.cholesky(information))

    loadings, identity = point.loadings[0, :-1], np.eye(criterion.n_fixed)
    slopes, inflation = [], identity.copy()
    for weights in independent:
        moved = layout.multiply(np.tensordot(weights, changes, 1), loadings)
        slopes.append(moved @ loadings.T + weights @ multiples * identity)
        inflation += 4 * point.explained_products(moved[None])[0]
    return np.array(slopes), inflation


class KenwardRoger(Denominator):
    """``inflation`` is the adjusted Cov(β), in the basis where the estimated one is I."""

    def __init__(self, solution: Solution, slopes: Floats, inflation: Floats) -> None:
        adjusted = np.linalg.cholesky(inflation).T @ solution.cov_root
        super().__init__(solution.cov_root, adjusted, slopes)

    def joint(self, contrasts: Floats) -> tuple[float, float]:
        """The paper's m and λ, which match the first two moments of the statistic."""
        q, axes = len(contrasts), np.linalg.qr(self._estimated_root @ contrasts.T)[0]
        within = axes.T @ self.slopes @ axes
        a1, a2 = 2 * (within.trace(0, 1, 2) ** 2).sum(), 2 * (within**2).sum()
        # If all directions have one variance, as any one row has, the test is exact. That case
        # is taken first because the general formulas are 0/0 at two and at four df.
        if abs(a1 - q * a2) <= 1e-6 * a1:
            return float(2 * q / a2) if a2 else np.inf, 1.0
        b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        rho = ((1 - a2 / q) / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (1 - c3 * b) / q
        m = 4 + (q + 2) / (q * rho - 1)
        return float(m), float(m * (1 - a2 / q) / (m - 2))
