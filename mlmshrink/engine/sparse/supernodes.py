"""Laying the core's factor out as dense panels."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlmshrink.arrays import Floats, Ints, concatenated_ranges, offsets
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
        order = np.argsort(elimination.supernode, kind="stable")
        bounds, supernode = offsets(sizes[order]), elimination.supernode[order]
        first_column = np.empty(len(sizes), int)
        first_column[order] = bounds[:-1]
        count, columns = len(elimination.below_start) - 1, bounds[-1]
        extent = bounds[np.searchsorted(supernode, np.arange(count + 1))]

        # Cut between nodes, so that a level's block stays inside one panel.
        piece = extent[supernode] + (bounds[:-1] - extent[supernode]) // _PANEL_WIDTH
        leads = np.flatnonzero(np.diff(piece, prepend=-1))
        column_start, whole = np.append(bounds[leads], columns), supernode[leads]

        # Sort all supernodes' rows at once, under keys of supernode and row.
        below, reach = elimination.below, np.diff(elimination.below_start)
        keys = np.repeat(np.arange(count), reach) * columns + first_column[below]
        keys = np.r_[
            concatenated_ranges(keys, sizes[below]),
            np.repeat(np.arange(count), np.diff(extent)) * columns + np.arange(columns),
        ]
        keys.sort()
        low = np.searchsorted(keys, whole * columns + column_start[:-1])
        heights = np.searchsorted(keys, (whole + 1) * columns) - low
        widths = np.diff(column_start)
        require_factor_memory(float(widths @ heights))
        rows = (keys[concatenated_ranges(low, heights)] % columns).astype(np.uint32)
        owner = np.repeat(np.arange(len(widths)), widths)
        starts = column_start, offsets(heights), offsets(widths * heights)
        return cls(Panels(*starts, rows, owner)), first_column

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
        columns = np.arange(self.n_columns)
        return self.place(columns, columns)

    @cached_property
    def work(self) -> Floats:
        """The floating-point operations of each panel's part in a factorisation."""
        return np.diff(self.panels.column_start) * self.heights.astype(float) ** 2

    @cached_property
    def heights(self) -> Ints:
        """The number of rows of each panel."""
        return np.diff(self.panels.row_start)

    def place(self, rows: Ints, columns: Ints) -> Ints:
        """Where entries are stored. One above the diagonal stands for its mirror image."""
        column_start, row_start, value_start, all_rows, owner = self.panels
        rows, columns = np.maximum(rows, columns), np.minimum(rows, columns)
        panel = owner[columns]
        keys = np.repeat(np.arange(len(self.heights)) * len(owner), self.heights) + all_rows
        depth = np.searchsorted(keys, panel * len(owner) + rows) - row_start[panel]
        return value_start[panel] + (columns - column_start[panel]) * self.heights[panel] + depth
