"""Laying the core's factor out as dense panels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlmshrink.arrays import Floats, Ints, concatenated_ranges, offsets, run_sizes
from mlmshrink.engine.sparse.buckets import bucketed
from mlmshrink.engine.sparse.graph import require_factor_memory
from mlmshrink.engine.sparse.ordering import Elimination
from mlmshrink.engine.sparse.panels import Panels

# Wider supernodes are cut, which stores half of a dense block and gives threads tasks to share.
_PANEL_WIDTH = 128


@dataclass(frozen=True)
class Supernodes:
    """A pattern of panels. Values on it are arrays of batch × ``size``."""

    panels: Panels

    @classmethod
    def lay_out(cls, elimination: Elimination, sizes: Ints) -> tuple["Supernodes", Ints]:
        """The panels for nodes with ``sizes`` columns each, and each node's first column."""
        count = len(elimination.below_start) - 1
        first_column, extent = bucketed(elimination.supernode, count, sizes)
        if len(elimination.below) or run_sizes(extent).max() > _PANEL_WIDTH:
            column_start, row_start, rows = _cut(elimination, sizes, first_column, extent)
        else:
            # Nothing lies outside the diagonal blocks.
            column_start, row_start, rows = extent, extent, np.arange(extent[-1], dtype=np.uint32)
        widths = run_sizes(column_start)
        value_start = offsets(widths * run_sizes(row_start))
        owner = np.arange(len(widths)).repeat(widths)
        return cls(Panels(column_start, row_start, value_start, rows, owner)), first_column

    @property
    def size(self) -> int:
        """The number of stored entries."""
        return int(self.panels.value_start[-1])

    @property
    def n_columns(self) -> int:
        """The order of the matrix."""
        return len(self.panels.owner)

    @cached_property
    def diagonal(self) -> Ints:
        """Where the diagonal is stored."""
        column_start, _, value_start, _, owner = self.panels
        depth = np.arange(len(owner)) - column_start[owner]
        return value_start[owner] + depth * (self.heights + 1)[owner]

    @cached_property
    def work(self) -> Floats:
        """The floating-point operations of each panel's part in a factorisation."""
        return run_sizes(self.panels.column_start) * self.heights.astype(float) ** 2

    @cached_property
    def heights(self) -> Ints:
        """The number of rows of each panel."""
        return run_sizes(self.panels.row_start)

    def place(self, rows: Ints, columns: Ints) -> Ints:
        """Where entries are stored. One above the diagonal stands for its mirror image."""
        column_start, row_start, _, all_rows, owner = self.panels
        rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
        keys = (np.arange(len(self.heights)) * len(owner)).repeat(self.heights) + all_rows
        origins = self.diagonal - np.arange(len(owner)) - (row_start - column_start)[owner]
        return origins[columns] + keys.searchsorted((owner * len(owner))[columns] + rows)


def _cut(
    elimination: Elimination, sizes: Ints, first_column: Ints, extent: Ints
) -> tuple[Ints, Ints, Ints]:
    """The panels' ``column_start``, ``row_start`` and ``rows``, given the supernodes' bounds."""
    # Cut between nodes, so that a level's block stays inside one panel.
    columns, order = extent[-1], first_column.argsort()
    starts, supernode = first_column[order], elimination.supernode[order]
    piece = extent[supernode] + (starts - extent[supernode]) // _PANEL_WIDTH
    (leads,) = run_sizes(np.concatenate([[-1], piece])).nonzero()
    column_start = np.concatenate([starts[leads], extent[-1:]])

    # Sort all supernodes' rows at once, under keys of supernode and row.
    below, bases = elimination.below, np.arange(len(extent) - 1) * columns
    keys = bases.repeat(run_sizes(elimination.below_start)) + first_column[below]
    diagonal_keys = bases.repeat(run_sizes(extent)) + np.arange(columns)
    keys = np.concatenate([concatenated_ranges(keys, sizes[below]), diagonal_keys])
    keys.sort()
    bases = bases[supernode[leads]]
    low = keys.searchsorted(bases + column_start[:-1])
    heights = keys.searchsorted(bases + columns) - low
    require_factor_memory(float(run_sizes(column_start) @ heights))
    rows = (keys[concatenated_ranges(low, heights)] % columns).astype(np.uint32)
    return column_start, offsets(heights), rows
