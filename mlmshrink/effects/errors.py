"""Estimates that combine fixed and random effects, and their errors at given variances."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints, transposed
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.rows.members import touches
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.fitting import working
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Rows

_FEW_PARTS = 3


class RandomPart(NamedTuple):
    """One factor's part in some estimates.

    Attributes
    ----------
    levels
        Each estimate's level, or None where there is one estimate for each level, in order.
    columns
        k × estimates, or k × 1 for all: what multiplies that level's effects.
    """

    factor: int
    levels: Ints | None
    columns: Floats

    def of_levels(self, values: Floats) -> Floats:
        """Each estimate's entry of a last axis that runs over the levels."""
        return values if self.levels is None else values.take(self.levels, axis=-1)


class Combination(NamedTuple):
    """Estimates of c'β + z'b in the working columns, with c as p × estimates or p × 1."""

    fixed: Floats
    random: list[RandomPart]

    @classmethod
    def of_rows(
        cls, fit: Fitted, parts: Sequence[tuple[Rows, Floats]], chunk: slice,
        factors: Sequence[int],
    ) -> "Combination":  # fmt: skip
        """Xβ and some factors' effects, for a weighted sum of sets of rows.

        A level that the fit has not seen adds nothing.
        """
        fixed = [
            working.fixed_columns(fit, rows, chunk) * weights[chunk] for rows, weights in parts
        ]
        random = []
        for f in factors:
            each = [
                (levels, working.random_columns(fit, rows, chunk, f) * (by[chunk] * shares))
                for rows, by in parts
                for levels, shares in touches(rows.codes[fit.design.groups[f].name][chunk])
            ]
            codes, columns = map(np.array, zip(*each, strict=True))
            columns *= (codes >= 0)[:, None]
            if len(parts) > _FEW_PARTS:
                codes, columns = _by_level(codes, columns)
            codes = np.where(columns.any(axis=1), codes, -1)
            random += [RandomPart(f, *part) for part in zip(codes, columns, strict=True)]
        return cls(sum(fixed[1:], fixed[0]), random)


def _by_level(codes: Ints, columns: Floats) -> tuple[Ints, Floats]:
    """Add up each estimate's parts that have one level, since every pair of parts costs a form."""
    order, estimates = codes.argsort(axis=0), np.arange(codes.shape[1])
    codes = np.take_along_axis(codes, order, 0)
    ranks = np.cumsum(np.diff(codes, axis=0, prepend=codes[:1]) > 0, axis=0)
    levels = np.full((ranks.max(initial=0) + 1, len(estimates)), -1)
    sums = np.zeros((*levels.shape, columns.shape[1]))
    levels[ranks, estimates] = codes
    np.add.at(sums, (ranks, estimates), columns[order, :, estimates])
    return levels, transposed(sums)


class Errors(NamedTuple):
    """Some estimates at each of a batch of variances, as batch × estimates.

    Attributes
    ----------
    means
        Their values, apart from a part that does not depend on the variances.
    through_fixed
        Batch × p × estimates: how their errors move with independent unit errors of β.
    conditional
        Their variances given β.
    """

    means: Floats
    through_fixed: Floats
    conditional: Floats

    @property
    def variances(self) -> Floats:
        """The whole variances."""
        return np.einsum("bpr,bpr->br", self.through_fixed, self.through_fixed) + self.conditional


def errors_at(problem: Problem, point: Evaluation, estimates: Combination) -> Errors:
    """From Henderson's equations at a batch of Λ."""
    layout, roots = problem.layout, point.lambdas * np.sqrt(point.scale)[:, None, None]
    means, through_fixed = point.beta @ estimates.fixed, point.cov_root @ estimates.fixed
    loads = [transposed(layout.corner(roots, p.factor)) @ p.columns for p in estimates.random]
    conditional: Floats = np.zeros_like(means)
    all_modes, all_loadings = map(layout.to_levels, (point.modes, point.loadings[:, :-1]))
    for part, load in zip(estimates.random, loads, strict=True):
        modes = part.of_levels(layout.of_factor(all_modes, part.factor))
        loadings = part.of_levels(layout.of_factor(all_loadings, part.factor))
        means = means + np.einsum("bkr,bkr->br", modes, load)
        through_fixed = through_fixed - np.einsum("bpkr,bkr->bpr", loadings, load)
        blocks = part.of_levels(point.solver.refined.inverse_blocks[part.factor])
        conditional = conditional + _form(load, blocks, load)
    for (left, a), (right, b) in combinations(zip(estimates.random, loads, strict=True), 2):
        conditional += 2 * _form(a, _between(problem, point, left, right), b)
    return Errors(means, through_fixed, np.maximum(conditional, 0))


def _form(left: Floats, blocks: Floats, right: Floats) -> Floats:
    return np.einsum("bcr,bcr->br", np.einsum("bar,bacr->bcr", left, blocks), right)


def _between(problem: Problem, point: Evaluation, first: RandomPart, second: RandomPart) -> Floats:
    """The blocks of C⁻¹ between pairs of levels. The selected inverse has those of edges."""
    solver, (f, left, _), (g, right, _) = point.solver.refined, first, second
    assert left is not None
    assert right is not None
    if f == g:
        blocks, missing = solver.inverse_blocks[f][..., left], left != right
        if f in problem.layout.linked and (f, f) in problem.products.edges:
            edges = problem.edge_numbers(f, f, left, right)
            blocks[..., edges >= 0] = solver.inverse_between[f, f][..., edges[edges >= 0]]
            missing &= edges < 0
    else:
        edges = problem.edge_numbers(f, g, left, right)
        blocks, missing = solver.inverse_between[f, g][..., edges], edges < 0
    new = np.flatnonzero(missing & (left >= 0) & (right >= 0))
    if len(new):
        blocks[..., new] = solver.inverse_at(f, g, left[new], right[new])
    return blocks
