"""The core's graph, from the cliques that its edges and the eliminated leaves make."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from mlmshrink.arrays import Flags, Ints, offsets
from mlmshrink.engine.jit import kernel
from mlmshrink.limits import affordable, require_memory

_ENTRIES_PER_CALL = 2**22


@dataclass(frozen=True)
class Graph:
    """Adjacency lists. A crowded node is eliminated last, and its own list may be left empty."""

    start: Ints
    neighbours: Ints
    crowded: Flags


def require_factor_memory(entries: float) -> None:
    """Refuse a factor with this many entries unless it and its selected inverse both fit."""
    require_memory(
        16 * entries,
        "The Cholesky factor of this design",
        "Its grouping factors are crossed with too many levels each: drop one of them, "
        "merge or drop rare levels, or fit a subset.",
    )


def union_of_cliques(cliques: sparse.csr_array, sizes: Ints) -> Graph:
    """Join the nodes in each row of a matrix. ``sizes`` counts each node's columns.

    This is the pattern of ``cliques.T @ cliques``, but it gives up on a node as soon as that
    touches half of the others, which on fully crossed data saves nearly all of the work.
    """
    count, by_node = len(sizes), cliques.tocsc()
    lists = [
        array.astype(np.uint32)
        for array in (by_node.indptr, by_node.indices, cliques.indptr, cliques.indices)
    ]
    degree = np.zeros(count, np.int64)
    buffer = np.empty(_ENTRIES_PER_CALL + 2 * count, np.uint32)

    def visit(nodes: Ints) -> Ints:
        seen, found = np.full(count, -1, np.int32), []
        while len(nodes):
            done, used = _list_neighbours(nodes, *lists, seen, degree, buffer)
            found.append(buffer[:used].copy())
            nodes = nodes[done:]
        return np.concatenate(found)

    if not affordable(8.0 * sizes.sum() ** 2):
        sample = np.arange(0, count, count // 200 + 1)
        visit(sample)
        require_factor_memory(float(np.median(degree[sample])) * sizes.sum() / 2)
    neighbours = visit(np.arange(count))
    # Rescanning a long list at every pivot takes quadratic time, and such nodes come last anyway.
    crowded = degree > min(count // 2, 10 * max(count**0.5, float(np.median(degree))))
    return Graph(offsets(np.where(degree > count // 2, 0, degree)), neighbours, crowded)


@kernel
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
