"""The cross-products of the whitened rows, and the criterion's derivatives in ψ."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from mlmshrink.arrays import Floats, Ints, transposed
from mlmshrink.engine.dense import row_products
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.residuals.bands import Bands
from mlmshrink.engine.residuals.blocks import Blocks
from mlmshrink.engine.residuals.correlations import CompoundSymmetry
from mlmshrink.engine.residuals.exchangeable import Exchangeable
from mlmshrink.engine.residuals.series import Columns, Positions, Series, Term
from mlmshrink.engine.residuals.structure import Structure
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.members import touches
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.rows.refill import Refill

# With fewer rows, an iteration takes as long however many there are.
_FEW_ROWS = 2000


def series_of(structure: Structure, positions: Positions, repeats: Floats | None = None) -> Series:
    """Sort some rows into the form that suits their structure."""
    if isinstance(structure.correlation, CompoundSymmetry):
        return Exchangeable(structure, positions, repeats)
    return (Bands if structure.correlation.markov else Blocks)(structure, positions, repeats)


class StructuredRows:
    """The rows of a model whose residuals have a structure, ready to be whitened at any ψ.

    Without random effects, series with the same R are condensed, so that the cost of a ψ stops
    growing with their number.

    Parameters
    ----------
    problem
        That of the same rows with independent residuals, for its basis.
    columns, codes, weights
        The working columns [Z X y] × rows, each factor's levels and the weights, in the order that
        ``series`` was given.

    Attributes
    ----------
    all, series
        The series as they were given, and as they are whitened.
    shares
        Each stratum's part of the mean of 1/w.
    """

    def __init__(
        self, problem: Problem, series: Series, columns: Floats, codes: list[Ints], weights: Floats,
        *, condense: bool = True,
    ) -> None:  # fmt: skip
        self.problem, self.structure, layout = problem, series.structure, problem.layout
        self.all, self._roots = series, np.sqrt(weights[series.order])
        strata, count = series.positions.strata, len(series.order)
        self.shares = np.bincount(strata, self._roots**-2, len(self.structure.log_sds)) / count
        self.log_weights = float(np.log(weights).sum())
        columns = columns.take(series.order, axis=1)
        columns *= self._roots * (series.repeats > 0)
        self._condense = condense and not layout.factors and count > _FEW_ROWS
        self._set_fixed(columns[layout.n_columns :])

        count, codes = len(self.series.order), [levels[series.order] for levels in codes]
        self.random = [columns[part] for part in layout.columns]
        parts = [
            (f, *part)
            for f in layout.factors
            for levels, shares in touches(codes[f])
            for part in series.split(levels, self.random[f] * shares)
        ]
        self.parts: list[Columns] = [part[2] for part in parts]
        self.refill = Refill(
            layout, [part[0] for part in parts], [part[1] for part in parts], count
        )
        unsplit = len(parts) == len(codes) and not layout.shared
        self.plain = self.refill if unsplit else Refill(layout, layout.factors, codes, count)
        self.plan = problem.plan_for(self.refill.edges)

    def _set_fixed(self, fixed: Floats) -> None:
        self._all_fixed = fixed
        self.series, self.fixed = self.all.condensed(fixed) if self._condense else (self.all, fixed)

    def with_fixed(self, mix: Floats) -> Self:
        """With combinations of the columns of [X y] in their place."""
        changed = copy(self)
        changed.fixed = mix @ self.fixed
        return changed

    def with_response(self, response: Floats) -> Self:
        """With another working y, in the order of the rows as they were given."""
        changed = copy(self)
        changed._set_fixed(
            np.vstack([self._all_fixed[:-1], response[self.all.order] * self._roots])
        )
        return changed

    def at(self, psi: Floats) -> "Whitened":
        """The rows as one ψ whitens them."""
        return Whitened(self, psi)


class Whitened:
    """The ordinary linear model at one ψ. Its methods take the criterion at a batch of one Λ.

    Attributes
    ----------
    random, fixed
        The whitened parts of Z, and [X y].
    """

    def __init__(self, rows: StructuredRows, psi: Floats) -> None:
        self.rows, self.psi, self.whitening = rows, psi, rows.series.at(psi)
        self.random = [self.whitening.whiten(*part) for part in rows.parts]
        self.fixed = self.whitening.whiten(rows.fixed)

    @cached_property
    def problem(self) -> Problem:
        """The cross-products."""
        rows, refill, fixed = self.rows, self.rows.refill, self.fixed[None]
        within, between = refill.blocks(self.random, refill.ones)
        products = CrossProducts(
            row_products(fixed, fixed)[0],
            self.level_sums(self.fixed),
            tuple(blocks[0] for blocks in within),
            refill.edges,
            {pair: blocks[0] for pair, blocks in between.items()},
        )
        return replace(
            rows.problem,
            products=products,
            log_weights=rows.log_weights - self.whitening.log_determinant,
            mean_inverse_weight=float(rows.structure.ratios(self.psi) @ rows.shares),
            known_plan=rows.plan,
        )

    def level_sums(self, values: Floats) -> Floats:
        """Z' times whitened columns × rows."""
        refill = self.rows.refill
        return refill.transposed_times(self.random, np.ascontiguousarray(values), refill.ones)[0]

    def add_effects(self, out: Floats, effects: Floats) -> Floats:
        """Add Zb to whitened columns × rows, for as many vectors b."""
        return self.rows.refill.add_times(out, self.random, effects)

    def terms(self, point: Evaluation, used: slice | None = None) -> list[Term]:
        """How the criterion follows the whitened rows.

        Its derivative in their cross-products is ΛC⁻¹Λ' plus a matrix of rank p + 1, which is the
        first term. That has what the random effects leave of X, in the basis where Cov(β) is σ²I,
        and then the residuals over σ. Of those, ``used`` picks others than the criterion has.
        """
        rows, layout = self.rows, self.problem.layout
        used = used or slice(None if point.criterion.reml else -1, None)
        sensitivity = point.r_inverse[0].copy()
        sensitivity[-1], loadings = point.fixed_sensitivity[0, -1], point.loadings[0, :-1]
        left = sensitivity[used] @ rows.fixed
        if not layout.factors:
            white = sensitivity[used] @ self.fixed
            return [(Columns(left, left), white, white)]
        effects = layout.multiply(point.lambdas[0], np.vstack([loadings, point.modes])[used])
        white = self.whitening.whiten(rows.plain.add_times(left, rows.random, -effects))
        spread = point.solver.selected_inverse.sandwiched(layout, transposed(point.lambdas))
        weights = rows.refill.blocks_times(spread, self.random)
        return [
            (Columns(left, left), white, white),
            *zip(rows.parts, self.random, weights, strict=True),
        ]

    def gradient(self, point: Evaluation) -> Floats:
        """That in ψ."""
        return self.whitening.gradient(self.terms(point))

    def leverages(self, point: Evaluation) -> Floats:
        """The diagonal of the matrix that takes y to the fitted values."""
        return self.whitening.leverages(self.terms(point, slice(-1)))

    def projected(self, point: Evaluation, values: Floats) -> tuple[Floats, Floats]:
        """For whitened columns × rows a and b: each a'Pb, and each Λ'Z'Pb.

        P takes out the fixed and the random effects, as it takes the residuals out of y.
        """
        layout, loadings = self.problem.layout, point.loadings[0, :-1]
        random = layout.multiply(point.lambdas, self.level_sums(values)[None], transpose=True)
        fixed = values @ self.fixed[:-1].T @ point.r_inverse[0, :-1, :-1].T - random[0] @ loadings.T
        products = values @ values.T - point.solver.half_solve(random)[0] - fixed @ fixed.T
        return products, point.solver.finish_solve(random)[0] - fixed @ loadings
