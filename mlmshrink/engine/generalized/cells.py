"""The rows of a model, arranged for quadrature within the levels of one factor.

Such a level is a *block*. Its rows share a few values s, which hold the effects of the block and of
the levels that it is nested in. What the other factors add to a row's predictors is t. Rows with
the same s and t make a *cell*, and (s, t) are the cell's D *channels*.
"""

from itertools import pairwise

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.rows.crossproducts import nesting_of
from mlmshrink.engine.rows.members import touches
from mlmshrink.engine.rows.refill import Refill, sums_by_code

# An outer factor's columns join s up to this size, beyond which the grid costs too much.
_MOST_SHARED = 3


class Cells:
    """For a ``factor``, or with -1 for none, so that each row is a block and a cell by itself.

    With ``every_predictor``, t has all R, even one that no random effect is in.

    Attributes
    ----------
    order, places
        The rows by block and cell, and each row's place among those.
    cell_of, block_of
        Each sorted row's cell, and each cell's block.
    loads
        D × R × sorted rows: what a unit of each channel adds to the predictors.
    n_shared
        The size of s.
    refill, columns
        The cells' channels, as products with the random effects.
    """

    def __init__(self, model: Model, factor: int = -1, *, every_predictor: bool = False) -> None:
        layout, refill, n = model.layout, model.refill, model.n_rows
        owners = np.repeat(layout.factors, layout.widths)
        values, predictors = np.vstack(model.random), refill.channels
        shared, channels = self._shared(model, factor, values, owners)
        self.n_shared, rest = len(shared), np.flatnonzero(channels < 0)
        loose = np.arange(model.n_random) if every_predictor else np.unique(predictors[rest])
        channels[rest] = len(shared) + np.searchsorted(loose, predictors[rest])

        keys: list[Floats | Ints] = [np.arange(n)]
        if factor >= 0:
            keys = [values[column] for column in rest if np.ptp(values[column])]
            for f in (*np.unique(owners[rest]), factor):
                keys += [key for touch in touches(refill.codes[f]) for key in touch if np.ndim(key)]  # type: ignore[misc]
        self.order = order = np.lexsort(keys)
        self.places = np.empty_like(order)
        self.places[order] = np.arange(n)
        changes = np.array([np.r_[True, np.diff(key.take(order)) != 0] for key in keys])
        firsts = np.flatnonzero(new := changes.any(axis=0))
        self.cell_of, self.block_of = new.cumsum() - 1, changes[-1, firsts].cumsum() - 1
        self._block_rows = np.r_[np.flatnonzero(changes[-1]), n]

        self.loads = np.zeros((len(shared) + len(loose), model.n_random, n))
        self.loads[range(len(shared)), predictors[shared]] = values[shared].take(order, axis=1)
        self.loads[range(len(shared), len(self.loads)), loose] = 1
        columns = values.take(order[firsts], axis=1)
        for column in np.flatnonzero(channels < len(shared)):
            columns[column] = _multiple(values[column], values[shared[channels[column]]])
        self.columns = [columns[part] for part in layout.columns]
        codes = [levels.take(order[firsts]) for levels in refill.codes]
        self.refill = Refill(
            layout, layout.factors, codes, len(firsts), (len(self.loads), channels)
        )
        self._shares = self._least_squares(loose)

    @staticmethod
    def _shared(model: Model, factor: int, values: Floats, owners: Ints) -> tuple[list[int], Ints]:
        """The columns that make s, and the one of those that each column repeats, or -1."""
        shared: list[int] = []
        channels, predictors = np.full(len(values), -1), model.refill.channels
        outer = nesting_of(model.layout, model.refill.edges)[factor, owners] & (factor >= 0)
        for column in sorted(np.flatnonzero(outer), key=lambda column: owners[column] != factor):
            own = owners[column] == factor
            for number, earlier in enumerate([] if own else shared):
                copy = _multiple(values[column], values[earlier]) * values[earlier]
                if predictors[earlier] == predictors[column] and np.allclose(
                    copy, values[column], rtol=0, atol=1e-9 * np.abs(copy).max()
                ):
                    channels[column] = number
            if channels[column] < 0 and (own or len(shared) < _MOST_SHARED):
                channels[column] = len(shared)
                shared.append(int(column))
        return shared, channels

    def _least_squares(self, loose: Ints) -> Floats:
        """The weights of `project`. A predictor that has a t needs no s."""
        shares = self.loads.copy()
        shares[: self.n_shared, loose] = 0
        gram = self.sums(np.einsum("drn,ern->den", shares, shares)).T
        if self.n_shared < 2 or len(loose) == self.loads.shape[1]:
            return shares / np.maximum(gram.diagonal(0, 1, 2), 1e-300)[self.cell_of].T[:, None]
        inverse = np.linalg.inv(gram + np.diag(1e-3 * gram.mean(axis=0).diagonal() + 1e-300))
        return np.einsum("nde,ern->drn", inverse[self.cell_of], shares)

    @property
    def n_cells(self) -> int:
        """Their number."""
        return len(self.block_of)

    def sums(self, values: Floats) -> Floats:
        """Those over each cell, of a last axis that runs over the sorted rows."""
        if self.n_cells == len(self.order):
            return values
        return sums_by_code(values, self.cell_of.astype(np.uint32), self.n_cells)

    def project(self, predictors: Floats) -> Floats:
        """Roughly the values of the channels that would add these to the sorted rows."""
        return self.sums(np.einsum("drn,brn->bdn", self._shares, predictors))

    def runs(self, size: int) -> list[slice]:
        """Runs of whole blocks, each of about so many sorted rows."""
        ends = self._block_rows
        chosen = np.unique(
            ends[np.searchsorted(ends, np.r_[0 : ends[-1] : max(size, 1), ends[-1]])]
        )
        return [slice(a, b) for a, b in pairwise(chosen.tolist())]


def _multiple(column: Floats, of: Floats) -> float:
    return float(column @ of / (of @ of))
