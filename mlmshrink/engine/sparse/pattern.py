"""The symbolic analysis, done once for a design: the order, and where each cross-product goes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from mlmshrink.arrays import Flags, Ints, offsets
from mlmshrink.engine.crossproducts import Pair
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.sparse.leaves import Coupling
from mlmshrink.engine.sparse.ordering import eliminate
from mlmshrink.engine.sparse.supernodes import Supernodes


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
    """

    supernodes: Supernodes
    coupling: Coupling
    effects: Ints
    levels: list[Ints]
    within: list[Ints]
    between: dict[Pair, Ints]
    coupling_size: int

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


def analyse(layout: Layout, edges: dict[Pair, Ints]) -> Pattern:
    """Choose the leaves, order the core and lay out the factor."""
    # A level with an edge to another of its own factor cannot be a leaf.
    joined = {f: np.unique(ends) for (f, g), ends in edges.items() if f == g}
    free = [(n - len(joined.get(f, ()))) * layout.widths[f] for f, n in enumerate(layout.levels)]
    leaf = max(layout.factors, key=free.__getitem__, default=0)
    if not edges:
        return Pattern(layout, leaf, None)

    in_core = [np.ones(count, bool) for count in layout.levels]
    in_core[leaf] = _hubs(layout, leaf, edges)
    in_core[leaf][joined.get(leaf, [])] = True
    levels: list[Ints] = [np.flatnonzero(flags) for flags in in_core]
    counts = np.array([len(chosen) for chosen in levels])
    sizes = np.repeat(layout.widths, counts)
    nodes = [
        np.where(flags, first + np.cumsum(flags) - 1, -1)
        for flags, first in zip(in_core, offsets(counts), strict=False)
    ]
    cliques = _cliques(layout, leaf, edges, nodes, len(sizes))
    supernodes, first_column = Supernodes.lay_out(eliminate(cliques, sizes), sizes)

    # The core's column for each column and level of each factor. A leaf's is never read.
    columns: list[Ints] = []
    effects = np.empty(supernodes.n_columns, int)
    for f, chosen in enumerate(levels):
        columns.append(first_column[nodes[f]] + np.arange(layout.widths[f])[:, None])
        effects[columns[f][:, chosen]] = layout.of_factor(np.arange(layout.n_effects), f)[:, chosen]

    coupling, places = _couple(layout, leaf, edges, in_core[leaf], columns, supernodes.n_columns)
    coupling_size = layout.widths[leaf] * len(coupling.leaf)

    def in_panels(f: int, g: int, left: Ints, right: Ints) -> Ints:
        return coupling_size + supernodes.place(columns[f][:, None, left], columns[g][:, right])

    for (f, g), ends in edges.items():
        if (f == leaf) != (g == leaf):
            hub = in_core[leaf][ends[(f, g).index(leaf)]]
            places[f, g][..., hub] = in_panels(f, g, *ends[:, hub])
        else:
            places[f, g] = in_panels(f, g, *ends)
    within = [in_panels(f, f, chosen, chosen) for f, chosen in enumerate(levels)]
    core = Core(supernodes, coupling, effects, levels, within, places, coupling_size)
    return Pattern(layout, leaf, core)


def _leaf_edges(leaf: int, edges: dict[Pair, Ints]) -> list[tuple[int, Ints, Ints]]:
    """For each other factor: its number, and the leaf's and its own level on each edge."""
    return [
        (g, ends[0], ends[1]) if f == leaf else (f, ends[1], ends[0])
        for (f, g), ends in edges.items()
        if (f == leaf) != (g == leaf)
    ]


def _hubs(layout: Layout, leaf: int, edges: dict[Pair, Ints]) -> Flags:
    """The levels of the largest factor that are better left to the core.

    Eliminating a level joins all of its neighbours, so one giant group would make the core
    dense. And a level with many columns and neighbours is a job for BLAS.
    """
    reach = np.zeros(layout.levels[leaf], int)
    for other, leaves, _ in _leaf_edges(leaf, edges):
        reach += layout.widths[other] * np.bincount(leaves, minlength=len(reach))
    return np.asarray(reach > (32 if layout.widths[leaf] > 2 else max(64, 10 * np.mean(reach))))


def _cliques(
    layout: Layout, leaf: int, edges: dict[Pair, Ints], nodes: list[Ints], count: int
) -> sparse.csr_array:
    """A row for each leaf, with its neighbours, and a row for each edge inside the core."""
    rows, members, taken = [], [], layout.levels[leaf]
    for other, leaves, levels in _leaf_edges(leaf, edges):
        eliminated = nodes[leaf][leaves] < 0
        rows.append(leaves[eliminated])
        members.append(nodes[other][levels[eliminated]])
    for (f, g), ends in edges.items():
        pairs = np.stack([nodes[f][ends[0]], nodes[g][ends[1]]])
        pairs = pairs[:, (pairs >= 0).all(axis=0)]
        rows += [taken + np.arange(pairs.shape[1])] * 2
        members += list(pairs)
        taken += pairs.shape[1]
    where = np.concatenate(rows), np.concatenate(members)
    return sparse.csr_array((np.ones(len(where[0]), bool), where), shape=(taken, count))


def _couple(
    layout: Layout, leaf: int, edges: dict[Pair, Ints], hubs: Flags, columns: list[Ints], n: int
) -> tuple[Coupling, dict[Pair, Ints]]:
    """Sort the leaves' entries both ways, and place the blocks that they come from."""
    parts = _leaf_edges(leaf, edges)
    used = [np.tile(~hubs[leaves], (layout.widths[other], 1)) for other, leaves, _ in parts]
    keys = np.concatenate([np.zeros(0, int)] + [
        (leaves * n + columns[other][:, levels])[flags]
        for (other, leaves, levels), flags in zip(parts, used, strict=True)
    ])  # fmt: skip
    order = np.argsort(keys)
    leaf_of, column_of = np.array(np.divmod(keys[order], n), dtype=np.uint32)
    leaf_start = offsets(np.bincount(leaf_of, minlength=layout.levels[leaf]))
    entries = np.arange(len(keys), dtype=np.uint32)
    listed = sparse.csr_array((entries, column_of, leaf_start), shape=(len(hubs), n)).tocsc()
    ends = leaf_start[1:].astype(np.uint32)[listed.indices]
    coupling = Coupling(leaf_of, column_of, listed.indptr.astype(np.uint32), listed.data, ends)

    rank = np.empty(len(keys), int)
    rank[order] = entries
    places, taken = {}, 0
    for (other, _, _), flags in zip(parts, used, strict=True):
        block = np.zeros(flags.shape, int)
        block[flags] = rank[taken : (taken := taken + int(flags.sum()))]
        block = block + len(keys) * np.arange(layout.widths[leaf])[:, None, None]
        places[min(leaf, other), max(leaf, other)] = block if leaf < other else block.swapaxes(0, 1)
    return coupling, places
