"""The symbolic analysis, done once for a design: the order, and where each cross-product goes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Ints, consecutive, offsets
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Pair
from mlmshrink.engine.sparse.buckets import bucketed
from mlmshrink.engine.sparse.graph import Cliques
from mlmshrink.engine.sparse.incomplete import loosened, within_clusters
from mlmshrink.engine.sparse.leaves import Coupling
from mlmshrink.engine.sparse.ordering import Elimination, eliminate
from mlmshrink.engine.sparse.supernodes import Supernodes

# From a factor and some of its levels to their nodes or columns in the core.
_Lookup = Callable[[int, Ints], Ints]
_NONE = np.zeros(0, int)
_NO_PAIRS: Ints = np.zeros((0, 2), np.uint32)


@dataclass(frozen=True)
class Core:
    """The levels that are not leaves.

    Attributes
    ----------
    effects
        The random effect that each column of the core stands for.
    levels
        For each factor, its levels that are in the core.
    within, between
        For the blocks of those levels and for those of the edges, the place of each entry in an
        array of the coupling's values followed by the panels'.
    cluster, loose
        For an incomplete factor, each column's cluster, and the row and the column of each entry
        of an edge that joins two clusters. Their values come last among the coupling's.
    """

    supernodes: Supernodes
    coupling: Coupling
    effects: Ints
    levels: list[Ints]
    within: list[Ints]
    between: dict[Pair, Ints]
    coupling_size: int
    cluster: Ints
    loose: Ints

    @cached_property
    def column_work(self) -> Ints:
        """The running count of pairs of a leaf's entries, by the core's columns."""
        _, _, column_start, by_column, ends = self.coupling
        return offsets(ends - by_column)[column_start]


@dataclass(frozen=True)
class Pattern:
    """The factor whose levels are the leaves, and the core if there is one."""

    layout: Layout
    leaf: int
    core: Core | None

    @cached_property
    def work(self) -> float:
        """Roughly the floating-point operations, at BLAS speed, of one factorisation."""
        if not self.layout.factors:
            return 0.0
        width = self.layout.widths[self.leaf]
        work = 30.0 * self.layout.levels[self.leaf] * width**2
        if self.core is not None:
            work += self.core.supernodes.work.sum() + 30.0 * width * self.core.column_work[-1]
        return work


class _Edges(NamedTuple):
    """Some edges of a pair of factors: which they are, and the factor and levels at each end."""

    chosen: Flags | slice
    f: int
    g: int
    left: Ints
    right: Ints


def leaf_factor(layout: Layout, edges: dict[Pair, Ints]) -> int:
    """The factor with the most effects in levels that can be leaves."""
    joined = _joined(edges)
    free = [(n - len(joined.get(f, ()))) * layout.widths[f] for f, n in enumerate(layout.levels)]
    return max(layout.factors, key=free.__getitem__, default=0)


def _joined(edges: dict[Pair, Ints]) -> dict[int, Ints]:
    """A level with an edge to another of the same factor cannot be a leaf."""
    return {f: np.unique(ends) for (f, g), ends in edges.items() if f == g}


def analyse(
    layout: Layout, edges: dict[Pair, Ints], *,
    most_work: float = np.inf, clusters: list[Ints] | None = None,
) -> Pattern:  # fmt: skip
    """Choose the leaves, order the core and lay out the factor.

    ``clusters`` numbers the levels of each factor but the leaves'. The factor is then incomplete:
    it leaves out whatever joins two levels of the core that have different numbers.
    """
    leaf, widths = leaf_factor(layout, edges), layout.widths
    if not edges:
        return Pattern(layout, leaf, None)

    hubs = _hubs(layout, leaf, edges) if clusters is None else np.zeros(layout.levels[leaf], bool)
    if (leaf, leaf) in edges:
        hubs[_joined(edges)[leaf]] = True
    levels: list[Ints] = [
        hubs.nonzero()[0] if f == leaf else np.arange(n) for f, n in enumerate(layout.levels)
    ]
    outer, inner = _split(edges, leaf, hubs if len(levels[leaf]) else None)
    counts = list(map(len, levels))
    spans, sizes = consecutive(counts), np.array(widths).repeat(counts)

    def nodes(f: int, chosen: Ints) -> Ints:
        """The numbers in the core's graph of some of a factor's levels."""
        return spans[f].start + ((hubs.cumsum() - 1)[chosen] if f == leaf else chosen)

    if clusters is None:
        elimination = eliminate(lambda: _cliques(len(hubs), outer, inner, nodes), sizes, most_work)
    else:
        given = [*clusters[:leaf], -1 - levels[leaf], *clusters[leaf + 1 :]]
        distinct, ranks = np.unique(np.concatenate(given), return_inverse=True)
        elimination = Elimination(ranks, np.zeros(len(distinct) + 1, int), _NONE)
    supernodes, first_column = Supernodes.lay_out(elimination, sizes)
    steps = [np.arange(width)[:, None] for width in widths]

    def columns(f: int, chosen: Ints) -> Ints:
        """The core's column for each of a factor's columns and some of its levels."""
        return first_column[nodes(f, chosen)] + steps[f]

    coupling, entries = _couple(outer, columns, len(hubs), supernodes.n_columns)
    coupling_size, loose = widths[leaf] * len(coupling.leaf), _NO_PAIRS
    ends = [(columns(f, left)[:, None], columns(g, right)) for _, f, g, left, right in inner]
    if clusters is None:
        cluster, inner_places = _NONE, [supernodes.place(*pair) for pair in ends]
    else:
        cluster = np.sort(elimination.supernode.repeat(sizes))
        coupling = within_clusters(coupling, cluster)
        loose, inner_places = loosened(supernodes, cluster, ends)
        coupling_size += len(loose)
    effects, within = np.empty(supernodes.n_columns, int), []
    for f, step in enumerate(steps):
        if not counts[f]:
            within.append(np.empty((widths[f], widths[f], 0), int))
            continue
        block = first_column[spans[f]] + step
        effects[block] = levels[f] + (layout.effects[f].start + step * layout.levels[f])
        # A level's block lies in one panel, so each entry is just below a diagonal one.
        depth = coupling_size + abs(step[:, None] - step)
        within.append(supernodes.diagonal[np.minimum(block[:, None], block)] + depth)

    between: dict[Pair, Ints] = {
        (f, g): np.empty((widths[f], widths[g], ends.shape[1]), int)
        for (f, g), ends in edges.items()
    }
    for (chosen, f, g, _, _), places in zip(inner, inner_places, strict=True):
        between[f, g][..., chosen] = coupling_size + places
    for (chosen, f, g, _, _), numbers in zip(outer, entries, strict=True):
        places = between[f, g] if f < g else between[g, f].swapaxes(0, 1)
        places[..., chosen] = numbers + len(coupling.leaf) * steps[f][:, None]
    core = Core(
        supernodes, coupling, effects, levels, within, between, coupling_size, cluster, loose
    )
    return Pattern(layout, leaf, core)


def _hubs(layout: Layout, leaf: int, edges: dict[Pair, Ints]) -> Flags:
    """The levels of the largest factor that are better left to the core.

    Eliminating a level joins all of its neighbours, so one giant group would make the core
    dense. And a level with many columns and neighbours is a job for BLAS.
    """
    reach = np.zeros(count := layout.levels[leaf], int)
    for _, _, other, leaves, _ in _split(edges, leaf, None)[0]:
        reach += layout.widths[other] * np.bincount(leaves, minlength=count)
    return reach > 32 if layout.widths[leaf] > 2 else crowded(reach)


def crowded(reach: Ints) -> Flags:
    """The leaves with far more neighbours than the others."""
    return reach > max(64, 10 * int(reach.sum()) // len(reach))


def _split(
    edges: dict[Pair, Ints], leaf: int, hubs: Flags | None
) -> tuple[list[_Edges], list[_Edges]]:
    """The edges from the leaves, with those on the left, and the edges inside the core."""
    outer, inner = [], []
    for (f, g), ends in edges.items():
        if (f == leaf) == (g == leaf):
            inner.append(_Edges(slice(None), f, g, ends[0], ends[1]))
            continue
        other, leaves, levels = (g, ends[0], ends[1]) if f == leaf else (f, ends[1], ends[0])
        chosen: Flags | slice = slice(None)
        if hubs is not None:
            chosen = ~(at_hub := hubs[leaves])
            inner.append(_Edges(at_hub, f, g, ends[0][at_hub], ends[1][at_hub]))
        outer.append(_Edges(chosen, leaf, other, leaves[chosen], levels[chosen]))
    return outer, inner


def _cliques(n_leaves: int, outer: list[_Edges], inner: list[_Edges], nodes: _Lookup) -> Cliques:
    """A clique of each leaf's neighbours, and one of the ends of each edge inside the core."""
    numbers, total = [part.left for part in outer], n_leaves
    members = [nodes(part.g, part.right) for part in outer]
    for _, f, g, left, right in inner:
        numbers += [np.arange(total, total := total + len(left))] * 2
        members += [nodes(f, left), nodes(g, right)]
    return Cliques(np.concatenate(numbers), np.concatenate(members), total)


def _couple(
    outer: list[_Edges], columns: _Lookup, n_leaves: int, n_columns: int
) -> tuple[Coupling, list[Ints]]:
    """The leaves' entries sorted both ways, and their numbers for each set, as columns × edges."""
    blocks = [columns(part.g, part.right) for part in outer]
    runs = [part.left for part, block in zip(outer, blocks, strict=True) for _ in range(len(block))]
    leaves, keys = np.concatenate([_NONE, *runs]), np.concatenate([_NONE, *blocks], axis=None)
    # Sorting by column and then by leaf keeps each leaf's columns in order.
    ones, listed_leaves = np.ones(len(keys), int), np.empty(len(keys), int)
    entries, column_start = bucketed(keys, n_columns, ones)
    listed_leaves[entries] = leaves
    by_column, leaf_start = bucketed(listed_leaves, n_leaves, ones)
    entries = by_column[entries]
    leaf_of, column_of = np.empty(len(keys), np.uint32), np.empty(len(keys), np.uint32)
    leaf_of[entries], column_of[entries] = leaves, keys
    ends = leaf_start[1:].astype(np.uint32)[listed_leaves]
    for block in blocks:
        block[:], entries = entries[: block.size].reshape(block.shape), entries[block.size :]
    listing = column_start.astype(np.uint32), by_column.astype(np.uint32), ends
    return Coupling(leaf_of, column_of, *listing), blocks
