"""The core's graph, from the cliques that its edges and the eliminated leaves make."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Ints, offsets
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.sparse.buckets import bucketed
from mlmshrink.limits import affordable, require_memory

_ENTRIES_PER_CALL = 2**22


class Cliques(NamedTuple):
    """Sets of nodes that are all joined: a clique's number and a node, for each membership."""

    clique: Ints
    node: Ints
    total: int


class Graph(NamedTuple):
    """Adjacency lists. A crowded node is eliminated last, and its list may be left empty."""

    start: Ints
    neighbours: Ints
    crowded: Flags


class TooDense(ValueError):  # noqa: N818
    """A Cholesky factor would take too much memory, or more work than its caller allows."""


def require_factor_memory(entries: float) -> None:
    """Refuse a factor with this many entries unless it and its selected inverse both fit."""
    remedy = 'Its grouping factors are crossed with many levels each: use solver="iterative".'
    require_memory(16 * entries, "The Cholesky factor of this design", remedy, TooDense)


def dense_fits(sizes: Ints) -> bool:
    """Whether memory would hold the factor of nodes with these sizes even if it were dense."""
    return affordable(8.0 * float(sizes.sum()) ** 2)


def _lists(keys: Ints, count: int, values: Ints) -> tuple[Ints, Ints]:
    """Where each key's list of values starts, and those lists end to end."""
    places, start = bucketed(keys, count, np.ones(len(keys), int))
    listed = np.empty(len(keys), np.uint32)
    listed[places] = values
    return start.astype(np.uint32), listed


def some_edges(cliques: Cliques, count: int) -> Cliques:
    """A random sample of the pairs within cliques, as cliques of two."""
    generator = np.random.default_rng(0)
    start, members = _lists(cliques.clique, cliques.total, cliques.node)
    first = generator.integers(len(members), size=count)
    clique = start.searchsorted(first, side="right") - 1
    second = generator.integers(start[clique], start[clique + 1])
    nodes = members[np.column_stack([first, second]).ravel()].astype(int)
    return Cliques(np.arange(count).repeat(2), nodes, count)


def union_of_cliques(cliques: Cliques, sizes: Ints) -> Graph:
    """Join the nodes in each clique. ``sizes`` counts each node's columns.

    It gives up on a node as soon as that touches half of the others, which on fully crossed data
    saves nearly all of the work.
    """
    count = len(sizes)
    node_start, node_cliques = _lists(cliques.node, count, cliques.clique)
    clique_start, members = _lists(cliques.clique, cliques.total, cliques.node)
    degree = np.zeros(count, np.int64)
    buffer = np.empty(min(_ENTRIES_PER_CALL, count * count // 2) + 2 * count, np.uint32)

    def visit(nodes: Ints) -> Ints:
        seen, found = np.full(count, -1, np.int32), []
        while len(nodes):
            done, used = _list_neighbours(
                nodes, node_start, node_cliques, clique_start, members, seen, degree, buffer
            )
            found.append(buffer[:used].copy())
            nodes = nodes[done:]
        return np.concatenate(found)

    if not dense_fits(sizes):
        sample = np.arange(0, count, count // 200 + 1)
        visit(sample)
        require_factor_memory(float(np.median((degree * sizes)[sample])) * sizes.sum() / 2)
    neighbours = visit(np.arange(count))
    # Rescanning a long list at every pivot takes quadratic time, and such nodes come last anyway.
    crowded = degree > min(count // 2, 10 * max(count**0.5, np.sort(degree)[count // 2]))
    return Graph(offsets(degree * (degree <= count // 2)), neighbours, crowded)


@kernel(vectorised=False)
def _list_neighbours(
    nodes: Ints,
    node_start: Ints,
    node_cliques: Ints,
    clique_start: Ints,
    members: Ints,
    seen: Ints,
    degree: Ints,
    out: Ints,
) -> tuple[int, int]:
    """List neighbours until ``out`` is full; return how many nodes and entries that took."""
    done = used = 0
    while done < len(nodes) and used + len(seen) < len(out):
        node, end = nodes[done], used
        seen[node] = node
        for place in range(node_start[node], node_start[node + 1]):
            clique = node_cliques[place]
            for entry in range(clique_start[clique], clique_start[clique + 1]):
                other = members[entry]
                out[end] = other
                end += seen[other] != node
                seen[other] = node
            if end - used > len(seen) // 2:
                break
        degree[node] = end - used
        if end - used <= len(seen) // 2:
            used = end
        done += 1
    return done, used
