"""The REML or ML criterion of a linear mixed model, with β and σ profiled out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints, diagonals, transposed
from mlmshrink.engine.dense import inverse_cholesky, row_products
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.optimiser.coordinates import natural_coordinates
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.solver import SolverPlan

_WORK_PER_BATCH = 2e6
_EPSILON = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Criterion:
    """Minus twice the log-likelihood, or the restricted one, as a function of Λ.

    Attributes
    ----------
    scale
        The residual variance if it is known, for all members or for each.
    nobs, constant
        The number of rows, and what the weights and the working basis add to the criterion. Where
        members have their own rows, these and all the cross-products have a batch axis.
    """

    products: CrossProducts
    plan: SolverPlan
    nobs: Any
    reml: bool
    scale: float | Floats | None
    constant: Any

    @classmethod
    def stacked(cls, each: Sequence["Criterion"]) -> "Criterion":
        """Criteria on one pattern, as the members of one."""
        first, parts = each[0].products, [criterion.products for criterion in each]
        products = CrossProducts(
            np.array([part.fixed for part in parts]),
            np.array([part.random_fixed for part in parts]),
            tuple(map(np.array, zip(*(part.within for part in parts), strict=True))),
            first.edges,
            {pair: np.array([part.between[pair] for part in parts]) for pair in first.between},
        )
        nobs, constant = np.array([(criterion.nobs, criterion.constant) for criterion in each]).T
        return replace(each[0], products=products, nobs=nobs, constant=constant)

    @property
    def layout(self) -> Layout:
        """The shape of the random effects."""
        return self.plan.layout

    @property
    def n_fixed(self) -> int:
        """p, the number of fixed effects."""
        return self.products.fixed.shape[-1] - 1

    @property
    def df(self) -> Any:
        """ν, which is n - p for REML and n for ML."""
        return self.nobs - self.reml * self.n_fixed

    @property
    def batch_size(self) -> int:
        """How many members make a batch that is still small enough for the cache."""
        columns = self.n_fixed + 1 + self.layout.n_parameters
        work = self.plan.work + 4 * columns * (self.layout.n_effects + columns)
        return int(_WORK_PER_BATCH // work) + 1

    @property
    def one_response(self) -> bool:
        """Whether all members of a batch share their response."""
        return self.products.fixed.ndim == 2

    @property
    def n_responses(self) -> int:
        """The number of members that have a response of their own, or one."""
        return 1 if self.one_response else len(self.products.fixed)

    def with_responses(self, random: Floats, fixed: Floats, squares: Floats) -> "Criterion":
        """The criterion for a batch of responses, given as Z'Wy, X'Wy and y'Wy."""
        gram = self.products.fixed[None].repeat(len(squares), axis=0)
        gram[:, -1] = gram[:, :, -1] = np.column_stack([fixed, squares])
        random_fixed = self.products.random_fixed[None].repeat(len(squares), axis=0)
        random_fixed[:, -1] = random
        return replace(self, products=replace(self.products, fixed=gram, random_fixed=random_fixed))

    def values(self, trials: Floats) -> Floats:
        """Those at trials × members of Λ, which are infinite where the factorisation fails."""
        count = trials.shape[1]
        size, found = max(self.batch_size // count, 1), []
        for part in (trials[first : first + size] for first in range(0, len(trials), size)):
            rows = self.members(np.arange(len(part) * count) % count)
            found.append(rows.at(part.reshape(len(part) * count, *part.shape[2:])).value)
        return np.fmin(np.concatenate(found), np.inf).reshape(len(trials), count)

    def batches(self, lambdas: Floats) -> list[Floats]:
        """Cut a stack into batches of that size."""
        size = self.batch_size
        return [lambdas[first : first + size] for first in range(0, len(lambdas), size)]

    def members(self, chosen: Ints) -> "Criterion":
        """The criterion of some members, where each has a response of its own."""
        products = self.products
        if self.one_response:
            return self
        some = replace(
            products, fixed=products.fixed[chosen], random_fixed=products.random_fixed[chosen]
        )
        if not np.ndim(self.nobs):
            return replace(self, products=some)
        some = replace(
            some,
            within=tuple(blocks[chosen] for blocks in products.within),
            between={pair: blocks[chosen] for pair, blocks in products.between.items()},
        )
        return replace(self, products=some, nobs=self.nobs[chosen], constant=self.constant[chosen])

    def at(self, lambdas: Floats) -> "Evaluation":
        """Evaluate at a batch of Λ."""
        return Evaluation(self, lambdas)


class Evaluation:
    """The criterion at a batch of Λ, and what its derivatives need.

    Henderson's matrix, bordered by y, has the Cholesky factor [[L, 0], [R_ZX', R]]. The last
    diagonal element of R is r, the root of the penalised residual sum of squares, and the last
    row of R⁻¹ is [-β, 1] / r.
    """

    def __init__(self, criterion: Criterion, lambdas: Floats) -> None:
        products, layout = criterion.products, criterion.layout
        self.criterion, self.lambdas = criterion, lambdas
        self.solver = criterion.plan.solver(products, lambdas)

        shared = products.random_fixed.ndim == 2
        border = products.random_fixed[None] if shared else products.random_fixed
        self._border = layout.multiply(lambdas, border, transpose=True)
        self.r_inverse = inverse_cholesky(products.fixed - self.solver.half_solve(self._border))

        pivots, known = diagonals(self.r_inverse), criterion.scale
        self.rss = pivots[:, -1] ** -2
        self.scale = self.rss / criterion.df if known is None else np.zeros(len(lambdas)) + known
        self._misfit = self.rss / self.scale

    @cached_property
    def value(self) -> Floats:
        """The criterion. It waits until asked for, since its log determinant may be dear."""
        criterion = self.criterion
        value = criterion.df * np.log(2 * np.pi * self.scale) + self._misfit
        value += self.solver.log_determinant + criterion.constant
        if criterion.reml:
            value -= 2 * np.add.reduce(np.log(diagonals(self.r_inverse)[:, :-1]), axis=1)
        return np.asarray(value)

    def at_estimate(self, cov_root: Floats) -> "Evaluation":
        """For a batch of one at a known scale of one: take β as zero, with the covariance F'F.

        A generalized model's working model has the fit's Xβ taken out of y, and its Cov(β).
        """
        self.r_inverse, self._misfit = np.eye(len(cov_root) + 1)[None], np.ones(1)
        self.r_inverse[0, :-1, :-1], self.rss = cov_root, self._misfit
        self.value = self.solver.log_determinant + np.vecdot(self.modes, self.modes)
        return self

    @property
    def rounding(self) -> Floats:
        """How far rounding may move the value, mostly through the subtractions that give R."""
        lost = self.criterion.products.fixed[..., -1, -1] / self.scale + np.abs(self.value)
        return 16 * (_EPSILON * lost + self.noise)

    @property
    def noise(self) -> Floats:
        """The relative rounding error of R's diagonal, and so of the derivatives."""
        squares = diagonals(self.criterion.products.fixed)
        return _EPSILON * np.vecdot(squares, diagonals(self.r_inverse) ** 2) + self.solver.noise

    @property
    def beta(self) -> Floats:
        """The fixed effects, in the working basis."""
        return -self.r_inverse[:, -1, :-1] / self.r_inverse[:, -1, -1:]

    @property
    def cov_root(self) -> Floats:
        """F with Cov(β) = F'F, in the working basis."""
        return self.r_inverse[:, :-1, :-1] * np.sqrt(self.scale)[:, None, None]

    @cached_property
    def loadings(self) -> Floats:
        """Batch × (p + 1) × q. The first p rows are V, with S = (LL')⁻¹ + V'V. The last is u/r."""
        return self.solver.finish_solve(self.r_inverse @ self._border)

    @property
    def modes(self) -> Floats:
        """u/σ."""
        return self.loadings[:, -1] * np.sqrt(self._misfit)[:, None]

    def moments(self) -> Floats:
        """What the model expects of Σuᵢuᵢ'/σ² in each block, Σ(I - Sᵢᵢ), and what it is.

        If a block's covariance ΛΛ' changes to Λ(I + E)Λ', the gradient in E is the first
        minus the second.
        """
        criterion, inverse = self.criterion, self.solver.inverse_squares
        first = 0 if criterion.reml else criterion.n_fixed
        moments = criterion.layout.moments(inverse, self.loadings, first)
        moments[1] *= self._misfit[:, None, None]
        return moments

    def scale_slope(self, moments: Floats) -> Floats:
        """The derivative in log σ² with the covariance held, from the difference of the moments."""
        return self.criterion.df - self._misfit - moments.trace(0, 1, 2)

    @property
    def fixed_sensitivity(self) -> Floats:
        """F such that adding D to ``[X y]'W[X y]`` changes the value by tr(FDF')."""
        sizes = np.full(self.r_inverse.shape[:2], float(self.criterion.reml))
        sizes[:, -1] = np.sqrt(self._misfit)
        return self.r_inverse * sizes[:, :, None]

    def natural_coordinates(self) -> tuple[Floats, Floats]:
        """For a batch of one, a step's basis B and the root A of its origin, with Λ = BA."""
        return natural_coordinates(self.criterion.layout, self.lambdas[0], self.moments()[0, 0])

    def explained_products(self, vectors: Floats) -> Floats:
        """a'(I - S)b for each pair of batch × m × q vectors, which are overwritten.

        For the maps Eu and Fu of the modes, that is the average information at a fixed σ.
        """
        through_fixed = row_products(vectors, self.loadings)[:, :, :-1]
        products = row_products(vectors, vectors) - through_fixed @ transposed(through_fixed)
        return products - self.solver.half_solve(vectors)
