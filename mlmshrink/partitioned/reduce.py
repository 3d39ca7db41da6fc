"""From partitions to a prepared model. Only sums reach the driver."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.dense import stacked_root
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.basis import Basis
from mlmshrink.engine.rows.problem import reduce_rows
from mlmshrink.engine.rows.shares import Share, added
from mlmshrink.engine.rows.source import RowSource, Totals, require_products_memory
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.reduce import constant_columns, layout_of, row_source
from mlmshrink.fitting.refusals import named_refusals, require_random_term
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped, Frame
from mlmshrink.formula.learn import assemble
from mlmshrink.formula.reading import read
from mlmshrink.formula.typical import finished_typical
from mlmshrink.partitioned.passes import Partitions, Recipe, folded
from mlmshrink.partitioned.survey import merged, survey
from mlmshrink.partitioned.transforms import learn_states

_CHANGED = "The table gave other rows when it was read again. Give it a fixed seed, or persist it."


def prepare(
    text: str, data: Any, weights: Any, caller: Mapping[str, Any], reml: bool, scale: float | None,
    solver: str,
) -> Prepared:  # fmt: skip
    """Learn the design and form its cross-products."""
    partitions = Partitions.of(text, data, weights, caller)
    formula, variables = partitions.recipe.formula, partitions.recipe.variables
    require_random_term(text, formula.random, "ols")
    if formula.memberships:
        raise TypeError("mm() needs the rows in memory. Call .compute() on the Dask DataFrame.")
    states = learn_states(partitions)
    found = folded(partitions.each(survey, states), partial(merged, formula))
    found.tally.require_rows(weights)
    typical = {
        name: finished_typical(summary, found.seen.levels)
        for name, summary in found.typical.items()
    }
    design = assemble(formula, variables, states, found.seen, typical)
    with named_refusals(design, None):
        problem = reduce_rows(_Source(partitions, design), solver)
    if problem.nobs != found.tally.kept:
        raise ValueError(_CHANGED)
    dropped = Dropped(range(found.tally.missing), range(found.tally.zero_weight))
    return Prepared(design, problem, dropped, None, reml, scale, partitions=partitions)


def local_rows(frame: Frame, recipe: Recipe, design: Design) -> tuple[Rows, list[Ints]]:
    """A partition's rows coded by the levels that it has, and those levels' places among all."""
    states = {e: design.variables[e.code].states for e in recipe.formula.expressions}
    reading = read(recipe.formula, frame, recipe.variables, states)
    values, places = dict(reading.values), []
    for expression, (codes, labels) in reading.factors.items():
        places.append(design.variables[expression.code].levels.get_indexer(labels))  # type: ignore[union-attr]
        values[expression.code] = places[-1][codes]
    levels = [group.levels.get_indexer(reading.seen.groups[group.name]) for group in design.groups]
    if min(positions.min() for positions in places + levels) < 0:
        raise ValueError(_CHANGED)
    return Rows(frame.index, values, reading.codes, frame.weights), levels


def _local_source(frame: Frame, recipe: Recipe, design: Design) -> tuple[RowSource, list[Ints]]:
    rows, levels = local_rows(frame, recipe, design)
    groups = [
        replace(group, levels=group.levels[positions])
        for group, positions in zip(design.groups, levels, strict=True)
    ]
    return row_source(replace(design, groups=groups), rows), levels


def _means(frame: Frame, *shared: Any) -> Floats | None:
    return (
        _local_source(frame, *shared)[0].sample().mean(axis=1, keepdims=True)
        if len(frame.index)
        else None
    )


def _share(frame: Frame, recipe: Recipe, design: Design, basis: Basis) -> Share | None:
    if not len(frame.index):
        return None
    source, levels = _local_source(frame, recipe, design)
    return Share(source.totals(basis), levels)


def _root(frame: Frame, recipe: Recipe, design: Design, basis: Basis, part: slice) -> Floats | None:
    if not len(frame.index):
        return None
    return stacked_root(_local_source(frame, recipe, design)[0].part(basis, part)).T


def _stacked(roots: list[Floats]) -> Floats:
    return stacked_root(roots).T


@dataclass(frozen=True)
class _Source:
    """The rows of a Dask DataFrame. Each pass runs on the workers, and is added up in a tree."""

    partitions: Partitions
    design: Design
    has_response = True

    @property
    def layout(self) -> Layout:
        return layout_of(self.design)

    @property
    def constant(self) -> Flags:
        return constant_columns(self.design)

    def sample(self) -> Floats:
        return np.asarray(self.partitions.first(_means, self.design))

    def totals(self, basis: Basis) -> Totals:
        require_products_memory(self.layout, {}, len(basis.kept))
        whole = folded(
            self.partitions.each(_share, self.design, basis), partial(added, self.layout)
        )
        if tuple(map(len, whole.levels)) != self.layout.levels:
            raise ValueError(_CHANGED)
        return whole.totals

    def part(self, basis: Basis, part: slice) -> list[Floats]:
        return [folded(self.partitions.each(_root, self.design, basis, part), _stacked)]
