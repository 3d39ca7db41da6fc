"""The REML or ML criterion of a linear mixed model, with β and σ profiled out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, Ints, diagonals, transposed
from mlmshrink.engine.crossproducts import CrossProducts
from mlmshrink.engine.dense import inverse_cholesky, row_products
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.sparse.cholesky import Cholesky
from mlmshrink.engine.sparse.pattern import Pattern

_WORK_PER_BATCH = 2e6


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
    pattern: Pattern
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
        return self.pattern.layout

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
        work = self.pattern.work + 4 * columns * (self.layout.n_effects + columns)
        return int(_WORK_PER_BATCH // work) + 1

    @property
    def one_response(self) -> bool:
        """Whether all members of a batch share their response."""
        return self.products.fixed.ndim == 2

    def batches(self, lambdas: Floats) -> list[Floats]:
        """Cut a stack into batches of that size."""
        size = self.batch_size
        return [lambdas[first : first + size] for first in range(0, len(lambdas), size)]

    def members(self, chosen: Ints) -> "Criterion":
        """The criterion of some members, where each has a response of its own."""
        products = self.products
        if self.one_response:
            return self
        own = replace(
            products, fixed=products.fixed[chosen], random_fixed=products.random_fixed[chosen]
        )
        if not np.ndim(self.nobs):
            return replace(self, products=own)
        own = replace(
            own,
            within=tuple(blocks[chosen] for blocks in own.within),
            between={pair: blocks[chosen] for pair, blocks in own.between.items()},
        )
        return replace(self, products=own, nobs=self.nobs[chosen], constant=self.constant[chosen])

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
        self.cholesky = Cholesky(criterion.pattern, products, lambdas)

        border = np.empty((len(lambdas), *products.random_fixed.shape[-2:]))
        for f in layout.factors:
            np.matmul(
                transposed(layout.corner(lambdas, f))[:, None],
                layout.of_factor(products.random_fixed, f),
                out=layout.of_factor(border, f),
            )
        self._border = self.cholesky.solve(border)
        self.r_inverse = inverse_cholesky(products.fixed - row_products(border, border))

        pivots = diagonals(self.r_inverse)
        self.rss = pivots[:, -1] ** -2
        known = criterion.scale
        self.scale = self.rss / criterion.df if known is None else np.full(len(lambdas), known)
        self.value = (
            self.cholesky.log_determinant
            + (-2 * np.log(pivots[:, :-1]).sum(axis=1) if criterion.reml else 0)
            + criterion.df * np.log(2 * np.pi * self.scale)
            + self.rss / self.scale
            + criterion.constant
        )

    @property
    def rounding(self) -> Floats:
        """How far rounding may move the value, mostly through the subtraction that gives r²."""
        lost = self.criterion.products.fixed[..., -1, -1] / self.scale + np.abs(self.value)
        return 16 * np.finfo(float).eps * lost

    @property
    def noise(self) -> Floats:
        """The relative rounding error of R's diagonal, and so of the derivatives."""
        cancelled = diagonals(self.criterion.products.fixed) * diagonals(self.r_inverse) ** 2
        return np.finfo(float).eps * cancelled.max(axis=1)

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
        return self.cholesky.solve(self.r_inverse @ self._border, transpose=True)

    @property
    def modes(self) -> Floats:
        """u/σ."""
        return self.loadings[:, -1] * np.sqrt(self.rss / self.scale)[:, None]

    def moments(self) -> tuple[Floats, Floats]:
        """What the model expects of Σuᵢuᵢ'/σ² in each block, Σ(I - Sᵢᵢ), and what it is.

        If a block's covariance ΛΛ' changes to Λ(I + E)Λ', the gradient in E is the first
        minus the second.
        """
        layout = self.criterion.layout
        expected, observed = np.zeros((2, *self.lambdas.shape))
        for f, blocks in enumerate(self.cholesky.inverse_blocks):
            loadings = layout.of_factor(self.loadings, f)
            squares = loadings @ transposed(loadings)
            unexplained = blocks.sum(axis=3)
            if self.criterion.reml:
                unexplained += squares[:, :-1].sum(axis=1)
            layout.corner(expected, f)[:] = (
                layout.levels[f] * np.eye(layout.widths[f]) - unexplained
            )
            layout.corner(observed, f)[:] = squares[:, -1]
        observed *= (self.rss / self.scale)[:, None, None]
        return expected * layout.in_block, observed * layout.in_block

    def scale_slope(self, moments: Floats) -> Floats:
        """The derivative in log σ² with the covariance held, from the difference of the moments."""
        return self.criterion.df - self.rss / self.scale - moments.trace(0, 1, 2)

    @property
    def fixed_sensitivity(self) -> Floats:
        """F such that adding D to ``[X y]'W[X y]`` changes the value by tr(FDF')."""
        sizes = np.full(self.r_inverse.shape[:2], float(self.criterion.reml))
        sizes[:, -1] = np.sqrt(self.rss / self.scale)
        return self.r_inverse * sizes[:, :, None]

    def information(self, maps: Floats, modes: Floats) -> Floats:
        """The average information (Eu)'(I - S)(Fu) at a fixed σ, for each pair of maps E and F.

        ``maps`` is batch × parameters × K × K, and ``modes`` is the batch × q that stands for u.
        """
        return self.explained_products(self.criterion.layout.mapped(maps, modes))

    def explained_products(self, vectors: Floats) -> Floats:
        """a'(I - S)b for each pair of batch × m × q vectors, which are overwritten."""
        through_fixed = row_products(vectors, self.loadings)[:, :, :-1]
        products = row_products(vectors, vectors) - through_fixed @ transposed(through_fixed)
        self.cholesky.solve(vectors)
        return products - row_products(vectors, vectors)
