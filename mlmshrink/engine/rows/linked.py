"""The pass over the rows of a model with related levels or multiple membership."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.rows.basis import Basis
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.members import level_totals
from mlmshrink.engine.rows.refill import Refill
from mlmshrink.engine.rows.source import RowSource, Totals, require_products_memory


def weighted_products(refill: Refill, columns: Floats, weights: Floats) -> CrossProducts:
    """Those of the working columns [Z X y] × rows, with one row of weights."""
    random = [columns[part] for part in refill.layout.columns]
    fixed = columns[refill.layout.n_columns :]
    within, between = refill.blocks(random, weights)
    return CrossProducts(
        fixed * weights @ fixed.T,
        refill.transposed_times(random, fixed, weights)[0],
        tuple(blocks[0] for blocks in within),
        refill.edges,
        {pair: blocks[0] for pair, blocks in between.items()},
    )


@dataclass
class LinkedSource(RowSource):
    """Rows whose products go through `Refill`.

    Attributes
    ----------
    units
        For each of the K columns, the variance that effects with a variance of one give a typical
        row. The columns' mean squares take it in, so that starts, priors and ICCs do.
    """

    units: Floats = field(kw_only=True)

    @cached_property
    def _refill(self) -> Refill:
        return Refill(self.layout, self.layout.factors, self.codes, self.chunks[-1].stop)

    def totals(self, basis: Basis) -> Totals:
        """The sums over all rows of the working columns and their products."""
        layout, refill, width = self.layout, self._refill, self.layout.n_columns
        require_products_memory(layout, refill.edges, len(basis.kept))
        columns = np.hstack([self.build(rows) for rows in self.chunks])
        gaps = columns[-1] - basis.typical_response
        basis.apply(columns)
        weights = refill.ones if self.weights is None else self.weights[None]
        products = weighted_products(refill, columns[: width + len(basis.kept)], weights)
        counts = tuple(
            level_totals(codes, count).astype(int)
            for codes, count in zip(self.codes, layout.levels, strict=True)
        )
        of_weights = np.log(weights).sum(), (1 / weights).sum(), weights.sum()
        scalars = np.array([len(gaps), gaps.sum(), gaps @ gaps, *of_weights])
        columns[:width] *= np.sqrt(self.units)[:, None]
        return Totals(products, counts, columns.sum(axis=1), columns @ columns.T, scalars)
