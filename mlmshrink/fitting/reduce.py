"""Handing a design's rows to the engine."""

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.linked import LinkedSource
from mlmshrink.engine.rows.problem import Problem, reduce_rows
from mlmshrink.engine.rows.source import RowSource
from mlmshrink.formula.design import Design, Rows


def layout_of(design: Design) -> Layout:
    """The shape of a design's random effects."""
    groups = design.groups
    return Layout(
        [len(group.levels) for group in groups],
        [group.block_sizes for group in groups],
        {f: group.relation for f, group in enumerate(groups) if group.relation},
        [f for f, group in enumerate(groups) if group.membership],
    )


def column_units(design: Design) -> Floats:
    """The ``unit`` of each of the K random columns."""
    return np.array([group.unit for group in design.groups for _ in group.columns])


def constant_columns(design: Design) -> Flags:
    """Among the columns [Z X y], those that add up to one within their block or within X."""
    return np.concatenate([*(g.constant for g in design.groups), design.fixed.constant, [False]])


def reduce_design(design: Design, rows: Rows, solver: str = "auto") -> Problem:
    """The cross-products of a design's rows."""
    return reduce_rows(row_source(design, rows), solver)


def row_source(design: Design, rows: Rows, *, response: bool = True) -> RowSource:
    """A design's rows, with the offsets taken off the response.

    Without ``response``, y is zero and neither it nor the offsets are read. That is enough for the
    basis, the aliased columns and the pattern.
    """
    groups, layout, constant = design.groups, layout_of(design), constant_columns(design)

    def build(chunk: slice) -> Floats:
        out = np.empty((len(constant), chunk.stop - chunk.start))
        for group, columns in zip(groups, layout.columns, strict=True):
            group.fill(out[columns], rows.values, chunk)
        design.fixed.fill(out[layout.n_columns : -1], rows.values, chunk)
        out[-1] = rows.values[design.response][0, chunk] if response else 0
        for offset in design.offsets if response else ():
            out[-1] -= rows.values[offset][0, chunk]
        return out

    chunks, codes = rows.chunks(len(constant)), [rows.codes[group.name] for group in groups]
    given = layout, chunks, build, constant, codes, rows.weights, response
    return LinkedSource(*given, units=column_units(design)) if layout.linked else RowSource(*given)
