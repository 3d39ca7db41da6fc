"""A fit with a residual structure, and what the errors of ψ add to those of the variances."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, transposed
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.differences import differences
from mlmshrink.engine.optimiser.minimise import Optimum
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.serial.search import Profiled

# In units of the curvature, and at most in ψ.
_STEP, _LONGEST = 0.05, 0.01
_FLAT = 1e-8


class ResidualErrors(NamedTuple):
    """How things move along independent errors of ψ, each of variance two, with Λ at its best.

    Attributes
    ----------
    fixed
        F⁻ᵀCov(β)F⁻¹.
    random
        The K × K covariance of the user's random effects.
    strata
        The logarithm of each stratum's variance.
    """

    fixed: Floats
    random: Floats
    strata: Floats


class SerialSolution(Solution):
    """That of the whitened rows, with the first stratum's sd as σ.

    Attributes
    ----------
    free
        The entries of ψ that are estimated and off their bounds.
    shares
        Each stratum's part of the mean of 1/w.
    errors
        They cost two fits for each free entry, and so are None until they are needed.
    """

    def __init__(
        self, problem: Problem, optimum: Optimum, reml: bool, scale: float | None,
        psi: Floats, free: Flags, shares: Floats, errors: ResidualErrors | None = None,
    ) -> None:  # fmt: skip
        final = problem.criterion(reml=reml, scale=scale).at(optimum.exact[None])
        super().__init__(problem, optimum, final)
        self.psi, self.free, self.shares, self.errors = psi, free, shares, errors

    @property
    def ratios(self) -> Floats:
        """Each stratum's variance over σ²."""
        return np.exp(2 * self.psi[1:])


@np.errstate(all="ignore")
def residual_errors(profiled: Profiled, solution: SerialSolution) -> ResidualErrors:
    """By central differences. Profiling Λ out makes ψ's errors independent of Λ's."""
    free, units = solution.free.copy(), profiled.rows.structure.units(solution.psi)
    if profiled.scale is None and free[1:].any():
        # σ is free already, so one stratum's sd is not needed.
        free[1 + np.argmin(np.where(free[1:], units[1:], np.inf))] = False
    steps, unroot = np.minimum(_STEP * units, _LONGEST), np.linalg.inv(solution.final.cov_root[0])

    def at(changes: Floats) -> list[Floats]:
        """For one row of changes to the free entries, in their units."""
        psi = solution.psi.copy()
        psi[free] += changes[0] * units[free]
        final = profiled.at(psi, solution.optimum.lambdas).final
        relative, root = final.cov_root @ unroot, solution.problem.random_map @ final.lambdas
        return [
            (profiled.rows.gradient(psi, final) * units)[None, free],
            transposed(relative) @ relative,
            root @ transposed(root) * final.scale,
            np.log(final.scale) + 2 * psi[None, 1:],
        ]

    shapes = (int(free.sum()),), unroot.shape, solution.root.shape, (len(units) - 1,)
    unused = [np.empty((1, *shape)) for shape in shapes]
    hessian, *slopes = differences(at, (steps / units)[free], unused, 1, central=True)
    curvatures, axes = np.linalg.eigh(np.nan_to_num(hessian + hessian.T) / 2)
    independent = axes[:, curvatures > _FLAT] / np.sqrt(curvatures[curvatures > _FLAT])
    return ResidualErrors(*(np.tensordot(independent, slope, (0, 0)) for slope in slopes))
