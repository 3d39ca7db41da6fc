"""The rows of a generalized model, and the linear model that approximates it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.outcome import Outcome, Terms
from mlmshrink.engine.families.response import CUT_ROLES
from mlmshrink.engine.generalized.parameters import Parameters
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts
from mlmshrink.engine.rows.refill import Refill
from mlmshrink.engine.solver import SolverPlan

_WORK_PER_BATCH = 2e7


def weighted(weight: Floats, values: Floats) -> Floats:
    """Each row's matrix times its vector."""
    return (
        weight[:, 0] * values if weight.shape[1:3] == (1, 1) else (weight * values[:, None]).sum(2)
    )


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
        """The arrays that it is made of, each with the members along its first axis."""
        return [*self[:3], *self.blocks.within, *self.blocks.between.values()]

    def members(self, chosen: Ints) -> Self:
        """A copy of some members."""
        within, between = self.blocks
        blocks = Blocks(
            tuple(b[chosen] for b in within), {k: b[chosen] for k, b in between.items()}
        )
        eta, weight, response = (rows[chosen] for rows in self[:3])
        return type(self)(eta, weight, response, blocks)


class Columns(NamedTuple):
    """A predictor's working columns × rows, and its offset. Each member may have its own."""

    matrix: Floats
    offset: Floats | float = 0.0


@dataclass(frozen=True)
class Model:
    """The working columns × rows of each factor and of each formula, and the response."""

    plan: SolverPlan
    refill: Refill
    random: list[Floats]
    formulas: dict[str, Columns]
    parameters: Parameters
    outcome: Outcome

    @property
    def layout(self) -> Layout:
        """The shape of the random effects."""
        return self.refill.layout

    @property
    def n_rows(self) -> int:
        """Their number."""
        return self.outcome.data.shape[2]

    @property
    def n_random(self) -> int:
        """R."""
        return self.outcome.response.n_random

    @property
    def fixed(self) -> Floats:
        """The mean's X."""
        return self.formulas["mean"].matrix

    @property
    def batch_size(self) -> int:
        """How many members make a batch that is still small enough for the cache."""
        each = 100 * len(self.outcome.response.roles) + 4 * self.layout.n_columns**2
        return int(_WORK_PER_BATCH // (self.plan.work + self.n_rows * each)) + 1

    @cached_property
    def predictors(self) -> list[tuple[slice, Columns]]:
        """For each of the J, its auxiliary parameters and its columns."""
        places, cuts = self.parameters.places, self.parameters.cut_map
        found = {role: (places[role], columns) for role, columns in self.formulas.items()}
        for shape in self.outcome.response.shapes:
            found[shape.name] = places[shape.name], Columns(self.refill.ones)
        for below, role in enumerate(CUT_ROLES[::-1] if len(cuts) else ()):
            matrix = cuts.T.take(self.outcome.y.astype(int) - below, axis=1, mode="clip")
            matrix = matrix[:, 0] if matrix.shape[1] == 1 else matrix.swapaxes(0, 1)
            found[role] = places["gaps"], Columns(matrix)
        return [found[role] for role in self.outcome.response.roles]

    @cached_property
    def units(self) -> Floats:
        """A large change of each of the R predictors, as a column."""
        return np.array([[self.outcome.unit]] + [[1.0]] * (self.n_random - 1))

    @cached_property
    def mean_squares(self) -> Floats:
        """The mean products of each block's columns, over their predictors' units."""
        columns = np.vstack([self.refill.ones[:0], *self.random]) / self.units[self.refill.channels]
        return columns @ columns.T / self.n_rows * self.layout.in_block

    def members(self, chosen: Ints) -> "Model":
        """The model of some members, where each has a response of its own."""
        outcome = self.outcome.members(chosen)
        return self if outcome is self.outcome else replace(self, outcome=outcome)

    def fixed_part(self, auxiliary: Floats) -> Floats:
        """The J predictors without their random effects."""
        result = np.empty((len(auxiliary), len(self.predictors), self.n_rows))
        for j, (place, (matrix, offset)) in enumerate(self.predictors):
            some = auxiliary[:, place]
            product = some @ matrix if matrix.ndim == 2 else (some[:, None] @ matrix)[:, 0]
            np.add(product, offset, out=result[:, j])
        return result

    def pulled_back(self, slopes: Floats) -> Floats:
        """The gradient in the auxiliary parameters, from that in the rows' J predictors."""
        result = np.zeros((len(slopes), self.parameters.size))
        for j, (place, (matrix, _)) in enumerate(self.predictors):
            result[:, place] += np.matvec(matrix, slopes[:, j])
        return result

    def at(self, auxiliary: Floats, eta: Floats) -> At:
        """The rows' parameters, given the R predictors that have random effects."""
        fixed = self.fixed_part(auxiliary)
        fixed[:, : self.n_random] = eta
        predicted = dict(zip(self.outcome.response.formulas, fixed.swapaxes(0, 1), strict=False))
        return self.parameters.at(auxiliary, predicted, self.outcome.trials)

    def z_times(self, effects: Floats, added_to: Floats) -> Floats:
        """Add Zb to batch × R × rows, in place."""
        return self.refill.add_times(added_to, self.random, effects)

    def z_transposed_times(self, values: Floats) -> Floats:
        """Z'v for batch × R × rows."""
        return self.refill.transposed_times(self.random, self.refill.ones, values)[:, 0]

    def linearised(self, eta: Floats, terms: Terms) -> Linearised:
        """The approximation with these scores and weights at η."""
        response = weighted(terms.weight, eta) + terms.score
        return Linearised(
            eta, terms.weight, response, self.refill.blocks(self.random, terms.weight)
        )

    def products(self, linear: Linearised, fixed: Floats, count: int = 1) -> CrossProducts:
        """The working linear model of the first member, for a change of β from the ``fixed`` part.

        X has the columns of the first ``count`` formulas, in the auxiliary parameters' order.
        The scale is known, so the working response's square only adds a constant to a criterion.
        """
        weight = linear.weight[:1]
        residual = linear.weighted_response[:1] - weighted(weight, fixed[:1, : self.n_random])
        each = [(j, self.predictors[j][1].matrix) for j in range(count)[::-1]]
        border = [self.refill.transposed_times(self.random, x, weight[:, j])[0] for j, x in each]
        random_fixed = np.vstack([*border, self.z_transposed_times(residual)])
        across = np.concatenate([x @ residual[0, j] for j, x in each])
        sizes = np.maximum(np.abs(weight[0].diagonal().T), 1e-12 / self.units**2)
        square = (residual[0] ** 2 / sizes).sum()
        gram = np.empty((len(across) + 1,) * 2)
        gram[:-1, :-1] = np.block([[x * weight[0, j, k] @ z.T for k, z in each] for j, x in each])
        gram[-1, :-1], gram[:-1, -1], gram[-1, -1] = across, across, 2 * square + 1
        within, between = linear.blocks
        between = {pair: blocks[0] for pair, blocks in between.items()}
        return CrossProducts(
            gram, random_fixed, tuple(blocks[0] for blocks in within), self.refill.edges, between
        )
