"""A fitted linear mixed model's numbers, in the user's own columns and units."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.congruence import congruence
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.optimiser.minimise import Optimum
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.threads import single_threaded_blas


class Nodes(NamedTuple):
    """Values of the variances that stand for their posterior.

    Attributes
    ----------
    parts
        The cross-products of some linear models, each with its stack of Λ.
    weights
        Those of all the Λ in turn, which sum to one.
    """

    parts: list[tuple[CrossProducts, Floats]]
    weights: Floats


class Coefficients(NamedTuple):
    """All the coefficients that a fit reports, with finite stand-ins for infinite ones.

    Attributes
    ----------
    cov_root
        F, with their covariance F'F.
    in_the_limit
        Takes contrasts and their values to what those are where the likelihood is highest.
    """

    values: Floats
    cov_root: Floats
    in_the_limit: Callable[[Floats, Floats], Floats]

    def estimate(self, contrasts: Floats) -> Floats:
        """Those of some contrasts."""
        return self.in_the_limit(contrasts, contrasts @ self.values)


class Solution:
    """The estimates. Whatever needs another solve or the selected inverse waits until asked for.

    Attributes
    ----------
    beta, cov_root
        The fixed effects, and F with Cov(β) = F'F.
    root
        The K × K matrix whose square is the covariance of the random effects.
    numerical_error, refinement
        For an iterative solver, its error, and what more probes added to the search's value.
    residual_params
        What else was estimated of the residuals, by name.
    nodes, plain_products
        The posterior of the variances, and the unweighted rows' cross-products. They may need the
        rows, and so are kept once they have been computed.
    nagq
        The nodes of the integral over the random effects. One is exact for a linear model.
    positive_weights
        Whether the cross-products are those of rows with positive weights.
    """

    nagq, positive_weights = 1, True

    def __init__(self, problem: Problem, optimum: Optimum, final: Evaluation) -> None:
        self.problem, self.optimum, self.final = problem, optimum, final
        self.layout = problem.layout
        self.criterion: Criterion = final.criterion
        self.numerical_error = error = final.solver.error
        self.refinement = final.solver.refinement
        self.value = float(final.value[0]) + self.refinement
        if error is not None and not error.acceptable:
            self.optimum = replace(optimum, converged=False)
        self.scale = float(final.scale[0])
        self.fixed_map = problem.fixed_map[:-1, :-1]
        self.beta = self.fixed_map @ final.beta[0] - problem.fixed_map[:-1, -1]
        self.cov_root = final.cov_root[0] @ self.fixed_map.T
        self.root = problem.random_map @ optimum.exact * self.scale**0.5
        self.residual_params: dict[str, float] = {}
        self.nodes: Nodes | None = None
        self.plain_products: CrossProducts | None = None

    def estimate(self, contrasts: Floats) -> Floats:
        """Contrasts of β."""
        return self.in_the_limit(contrasts, contrasts @ self.beta)

    def in_the_limit(self, contrasts: Floats, estimates: Floats) -> Floats:
        """Estimates that hold these contrasts of β, as they are where the likelihood is highest."""
        return estimates

    @property
    def coefficients(self) -> Coefficients:
        """Here they are β alone."""
        return Coefficients(self.beta, self.cov_root, self.in_the_limit)

    @property
    def skewed(self) -> bool:
        """Whether some factor's levels have posteriors that are far from normal."""
        return False

    @property
    def singular(self) -> bool:
        """Whether a variance is zero, in any direction."""
        return bool(self.optimum.zero.any()) or self.no_residual

    @cached_property
    def no_residual(self) -> bool:
        """Whether σ is heading for zero, which needs as many effects as rows.

        Λ is relative to σ, so the search stops short of that, where the criterion is flat.
        """
        criterion = self.criterion
        if (
            criterion.scale is not None
            or self.layout.n_effects + criterion.n_fixed < criterion.nobs
        ):
            return False
        with single_threaded_blas(), np.errstate(all="ignore"):
            further = criterion.at(2 * self.optimum.exact[None])
        dwarfed = self.final.noise[0] > 1e3 * np.finfo(float).eps
        return bool(dwarfed and further.value[0] <= self.value + further.rounding[0])

    def covariance(self, factor: int) -> Floats:
        """The covariance of one level's random effects."""
        root = self.layout.corner(self.root, factor)
        return root @ root.T

    @cached_property
    def effects(self) -> list[Floats]:
        """For each factor, the BLUPs as columns × levels."""
        with single_threaded_blas():
            modes = self.layout.to_levels(self.final.modes[0])
            # Adding zero turns the -0.0 of a zero variance into 0.0.
            return [
                self.layout.corner(self.root, f) @ self.layout.of_factor(modes, f) + 0.0
                for f in self.layout.factors
            ]

    @cached_property
    def near_final(self) -> Evaluation:
        """The criterion with stand-ins for the zero variances, so that Λ has an inverse."""
        if not self.optimum.zero.any():
            return self.final
        return self.criterion.at(self.optimum.lambdas[None])

    @single_threaded_blas()
    def conditional_covariances(self, factor: int) -> Floats:
        """Levels × k × k: the covariance of the random effects given y and β."""
        root = self.layout.corner(self.root, factor)
        blocks = self.near_final.solver.refined.inverse_blocks[factor][0]
        half = np.tensordot(root, blocks, (1, 0))
        return np.tensordot(transposed(half), root, (2, 1)).swapaxes(0, 1).copy()

    @single_threaded_blas()
    def fixed_loadings(self, factor: int) -> Floats:
        """As p × k × levels, the G for which an error F'z in β goes with one of -G'z in b."""
        loadings = self.layout.of_factor(self.layout.to_levels(self.final.loadings[0, :-1]), factor)
        return self.layout.corner(self.root, factor) @ loadings

    @single_threaded_blas()
    def own_evidence(self, factor: int, beta: Floats) -> tuple[Floats, Floats, Floats]:
        """Each level's Z'V⁻¹Z (k × k × levels) and Z'V⁻¹r (k × levels) at this β, in a basis.

        The third result takes coefficients in that basis to the user's. For related levels these
        are of the level's own rows alone, with the BLUPs of all other levels taken out.
        """
        point, layout = self.near_final, self.layout
        blocks = point.solver.refined.inverse_blocks[factor][0]
        precision = np.eye(layout.widths[factor])[:, :, None] - blocks
        basis = layout.corner(self.problem.random_map @ self.optimum.lambdas, factor)
        modes = point.modes[0]
        if beta is not self.beta:
            modes = (
                modes - np.linalg.solve(self.cov_root.T, beta - self.beta) @ point.loadings[0, :-1]
            )
        score = layout.of_factor(modes, factor)
        if (relation := layout.relations.get(factor)) is not None:
            first, within = layout.columns[factor].start, self.problem.products.within[factor]
            precision = congruence(point.lambdas, first, first, within)[0]
            own = np.einsum("abl,bl->al", precision, relation.to_levels(score))
            score = relation.level_scores(score) + own
        return precision, score, basis * self.scale**0.5
