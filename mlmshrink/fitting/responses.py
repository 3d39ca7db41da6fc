"""A design's criterion for a batch of other responses."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.refill import Refill
from mlmshrink.fitting import working
from mlmshrink.fitting.prepared import Prepared


class Responses:
    """Takes rows × responses, with the offsets taken off, in place of the working y."""

    def __init__(self, model: Prepared) -> None:
        self.model = model
        self.z = working.random_matrix(model)
        self.weights = model.rows.precisions

    def fixed_products(self, weighted: Floats) -> Floats:
        """X' times rows × responses."""
        model, rows = self.model, self.model.rows
        return sum(
            (
                working.fixed_columns(model, rows, c) @ weighted[c]
                for c in rows.chunks(len(model.names))
            ),
            np.zeros((len(model.names), weighted.shape[1])),
        )

    def criterion(self, values: Floats) -> Criterion:
        """With each column as one member's response."""
        weighted = values * self.weights[:, None]
        random, squares = self.z.T @ weighted, np.einsum("ij,ij->j", weighted, values)
        fixed = self.fixed_products(weighted)
        random = self.model.problem.layout.from_levels(random.T)
        return self.model.criterion().with_responses(random, fixed.T, squares)

    @cached_property
    def columns(self) -> Floats:
        """The working columns [Z X] × rows."""
        return working.all_columns(self.model, self.model.rows)[:-1]

    @cached_property
    def refill(self) -> Refill:
        """The pattern, for members with weights of their own."""
        layout, rows = self.model.problem.layout, self.model.rows
        codes = [rows.codes[group.name] for group in self.model.design.groups]
        return Refill(layout, layout.factors, codes, len(rows))

    def criterion_of_some_rows(self, values: Floats, present: Flags) -> Criterion:
        """The same where each member has only some rows, and zeros for its values in the others."""
        whole, layout = self.criterion(values), self.model.problem.layout
        weights = np.ascontiguousarray(present.T * self.weights)
        random = [self.columns[columns] for columns in layout.columns]
        fixed = self.columns[layout.n_columns :]
        gram, border = whole.products.fixed, whole.products.random_fixed
        gram[:, :-1, :-1] = fixed * weights[:, None] @ fixed.T
        border[:, :-1] = self.refill.transposed_times(random, fixed, weights)
        within, between = self.refill.blocks(random, weights)
        return replace(
            whole,
            products=CrossProducts(gram, border, within, whole.products.edges, between),
            nobs=present.sum(axis=0),
            constant=whole.constant + np.log(self.weights) @ ~present,
        )
