"""Handing a design's rows to the engine."""

from functools import lru_cache

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.problem import Problem, reduce_rows
from mlmshrink.engine.rows import RowSource
from mlmshrink.formula.design import Design, Rows

# Simulations fit one shape many times.
_layout = lru_cache(maxsize=4)(Layout)


def layout_of(design: Design) -> Layout:
    """The shape of a design's random effects."""
    levels = tuple(len(group.levels) for group in design.groups)
    return _layout(levels, tuple(tuple(group.block_sizes) for group in design.groups))


def constant_columns(design: Design) -> Flags:
    """Among the columns [Z X y], those that add up to one within their block or within X."""
    return np.concatenate([*(g.constant for g in design.groups), design.fixed.constant, [False]])


def reduce_design(design: Design, rows: Rows) -> Problem:
    """The cross-products of a design's rows."""
    return reduce_rows(row_source(design, rows))


def row_source(design: Design, rows: Rows) -> RowSource:
    """A design's rows, with the offsets taken off the response."""
    groups, layout, constant = design.groups, layout_of(design), constant_columns(design)

    def build(chunk: slice) -> Floats:
        out = np.empty((len(constant), chunk.stop - chunk.start))
        for group, columns in zip(groups, layout.columns, strict=True):
            group.fill(out[columns], rows.values, chunk)
        design.fixed.fill(out[layout.n_columns : -1], rows.values, chunk)
        out[-1] = rows.values[design.response][0, chunk]
        for offset in design.offsets:
            out[-1] -= rows.values[offset][0, chunk]
        return out

    codes = [rows.codes[group.name] for group in groups]
    return RowSource(layout, rows.chunks(len(constant)), build, constant, codes, rows.weights)
