"""The rows of a generalized model, and the linear model that approximates it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.families import Outcome
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts
from mlmshrink.engine.rows.refill import Refill
from mlmshrink.engine.sparse.schedule import Plan

_WORK_PER_BATCH = 2e7


class Linearised(NamedTuple):
    """The quadratic approximation of the rows' log-likelihood at some η, for a batch.

    Attributes
    ----------
    weighted_response
        W times the working response, η + score/W.
    blocks
        Z'WZ.
    """

    eta: Floats
    weight: Floats
    weighted_response: Floats
    blocks: Blocks

    @property
    def arrays(self) -> list[Floats]:
        """All of it."""
        return [*self[:3], *self.blocks.within, *self.blocks.between.values()]

    def members(self, chosen: Ints) -> "Linearised":
        """A copy of some members."""
        within, between = self.blocks
        blocks = Blocks(
            tuple(b[chosen] for b in within), {k: b[chosen] for k, b in between.items()}
        )
        return Linearised._make([*(rows[chosen] for rows in self[:3]), blocks])


@dataclass(frozen=True)
class Model:
    """The working columns × rows of each factor and of X, the offset and the response.

    Attributes
    ----------
    nodes
        Those of the quadrature, for each random effect. One is Laplace's approximation.
    """

    plan: Plan
    refill: Refill
    random: list[Floats]
    fixed: Floats
    offset: Floats
    outcome: Outcome
    nodes: int

    @property
    def layout(self) -> Layout:
        """The shape of the random effects."""
        return self.plan.layout

    @property
    def batch_size(self) -> int:
        """How many members make a batch that is still small enough for the cache."""
        work = self.plan.work + len(self.offset) * (100 + 4 * self.layout.n_columns**2)
        return int(_WORK_PER_BATCH // work) + 1

    def members(self, chosen: Ints) -> "Model":
        """The model of some members, where each has a response of its own."""
        outcome = self.outcome.members(chosen)
        return self if outcome is self.outcome else replace(self, outcome=outcome)

    def split(self, auxiliary: Floats) -> tuple[Floats, Floats]:
        """α as a column, which is zero in a family without one, and β."""
        if self.outcome.dispersed:
            return auxiliary[:, :1], auxiliary[:, 1:]
        return np.zeros((len(auxiliary), 1)), auxiliary

    def feasible(self, auxiliary: Floats) -> Floats:
        """Raise a negative α to zero, in place."""
        alpha, _ = self.split(auxiliary)
        alpha *= alpha > 0
        return auxiliary

    def z_times(self, effects: Floats, added_to: Floats) -> Floats:
        """Add Zb to batch × rows, in place."""
        return self.refill.add_times(added_to, self.random, effects)

    def z_transposed_times(self, values: Floats) -> Floats:
        """Z'v for batch × rows."""
        return self.refill.transposed_times(self.random, self.refill.ones, values)[:, 0]

    def linearised(self, eta: Floats, alpha: float) -> Linearised:
        """The approximation at any η."""
        terms = self.outcome.terms(eta, np.full((1, 1), alpha))
        blocks = self.refill.blocks(self.random, terms.weight)
        return Linearised(eta, terms.weight, terms.weight * eta + terms.score, blocks)

    def products(self, linear: Linearised, beta: Floats) -> CrossProducts:
        """The cross-products of the first member, with its Xβ and the offset taken off.

        The working response's own square does not matter, and is only made large enough.
        """
        weight = linear.weight[:1]
        residual = linear.weighted_response[0] - weight[0] * (beta @ self.fixed + self.offset)
        border = self.refill.transposed_times(self.random, self.fixed, weight)[0]
        random_fixed = np.vstack([border, self.z_transposed_times(residual[None])])
        across, square = self.fixed @ residual, (residual**2 / np.maximum(weight[0], 1e-300)).sum()
        fixed = np.block(
            [[self.fixed * weight @ self.fixed.T, across[:, None]], [across, 2 * square + 1]]
        )
        within, between = linear.blocks
        between = {pair: blocks[0] for pair, blocks in between.items()}
        return CrossProducts(
            fixed, random_fixed, tuple(blocks[0] for blocks in within), self.refill.edges, between
        )
