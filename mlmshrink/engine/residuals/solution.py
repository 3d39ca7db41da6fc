"""A fit with a residual structure, and what the errors of ψ add to those of the variances."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.minimise import Optimum
from mlmshrink.engine.residuals.curvature import FLAT, residual_curvature
from mlmshrink.engine.residuals.structure import Structure
from mlmshrink.engine.residuals.whitened import Whitened
from mlmshrink.engine.rows.problem import Problem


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
    psi, moves
        ψ itself, and the N in Λ(I + N). These two go on with the errors of Λ at a fixed ψ.
    """

    fixed: Floats
    random: Floats
    strata: Floats
    psi: Floats
    moves: Floats


class StructuredSolution(Solution):
    """That of the whitened rows, with the first stratum's sd as σ.

    Attributes
    ----------
    shares
        Each stratum's part of the mean of 1/w.
    errors, inflation
        What `residual_errors` and `covariance_inflation` give. They need the rows, and so are kept
        once they have been computed.
    """

    def __init__(
        self, problem: Problem, optimum: Optimum, reml: bool, scale: float | None,
        structure: Structure, psi: Floats, shares: Floats,
    ) -> None:  # fmt: skip
        final = problem.criterion(reml=reml, scale=scale).at(optimum.exact[None])
        super().__init__(problem, optimum, final)
        self.structure, self.psi, self.shares = structure, psi, shares
        self.at_bounds = structure.at_bounds(psi, scale is not None)
        self.errors: ResidualErrors | None = None
        self.inflation: Floats | None = None

    @property
    def reference(self) -> int:
        """The entry of ψ that σ makes redundant."""
        return self.structure.reference(self.psi, self.criterion.scale is not None)


@np.errstate(all="ignore")
def residual_errors(white: Whitened, solution: StructuredSolution) -> ResidualErrors:
    """From the observed Hessian. Profiling Λ out makes ψ's errors independent of Λ's."""
    free = ~solution.at_bounds & (np.arange(len(solution.psi)) != solution.reference)
    local = residual_curvature(white, solution.near_final, solution.optimum.zero, free)

    def unit(values: Floats, curvatures: Floats = local.curvatures) -> Floats:
        return (values[curvatures > FLAT].T / np.sqrt(curvatures[curvatures > FLAT])).T

    psi, moves, log_scale = unit(local.psi), unit(local.moves), unit(local.scale_slopes)
    root = solution.problem.random_map @ solution.optimum.lambdas * solution.scale**0.5
    half = (root @ moves + log_scale[:, None, None] / 2 * solution.root) @ solution.root.T
    others = unit(local.at_fixed_psi.moves[0], local.at_fixed_psi.curvatures[0])
    return ResidualErrors(
        unit(local.cov_slopes),
        half + transposed(half),
        log_scale[:, None] + 2 * psi @ solution.structure.log_sds.T,
        np.pad(psi, ((0, len(others)), (0, 0))),
        np.concatenate([moves, others]),
    )


def covariance_inflation(white: Whitened, solution: Solution, errors: ResidualErrors) -> Floats:
    """Kenward and Roger's adjusted Cov(β), in the basis where the estimated one is the identity.

    Their Qᵢⱼ - PᵢΦPⱼ is X'V⁻¹Vᵢ P VⱼV⁻¹X. It is summed over independent errors, of which that of σ
    adds nothing.
    """
    point, layout = solution.near_final, solution.layout
    left, loadings = white.terms(point, slice(-1))[0][1], point.loadings[0, :-1]
    inflation = np.eye(len(left))
    for psi, move in zip(errors.psi, errors.moves, strict=True):
        effects = layout.multiply(point.lambdas[0] @ (move + move.T), loadings)
        moved = white.add_effects(white.whitening.changes(psi[None], left)[0], effects)
        inflation += 4 * white.projected(point, moved)[0]
    return inflation
