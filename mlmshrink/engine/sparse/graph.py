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

    def degrees(self, weights: Ints) -> Ints:
        """The total weight of each node's listed neighbours."""
        totals = np.zeros(len(weights), np.int64)
        _add_weights(self.start, self.neighbours, weights, totals)
        return totals


def require_factor_memory(entries: float) -> None:
    """Refuse a factor with this many entries unless it and its selected inverse both fit."""
    require_memory(
        16 * entries,
        "The Cholesky factor of this design",
        "Its grouping factors are crossed with too many levels each: drop one of them, "
        "merge or drop rare levels, or fit a subset.",
    )


def dense_fits(sizes: Ints) -> bool:
    """Whether memory would hold the factor of nodes with these sizes even if it were dense."""
    return affordable(8.0 * float(sizes.sum()) ** 2)


def some_edges(cliques: sparse.csr_array, count: int) -> sparse.csr_array:
    """A random sample of the pairs within cliques, as cliques of two."""
    generator = np.random.default_rng(0)
    first = generator.integers(cliques.nnz, size=count)
    clique = np.searchsorted(cliques.indptr, first, side="right") - 1
    second = generator.integers(cliques.indptr[clique], cliques.indptr[clique + 1])
    where = np.tile(np.arange(count), 2), cliques.indices[np.r_[first, second]]
    return sparse.csr_array((np.ones(2 * count, bool), where), shape=(count, cliques.shape[1]))


def union_of_cliques(cliques: sparse.csr_array, sizes: Ints) -> Graph:
    """Join the nodes in each row of a matrix. ``sizes`` counts each node's columns.

    This is the pattern of ``cliques.T @ cliques``, but it gives up on a node as soon as that
    touches half of the others, which on fully crossed data saves nearly all of the work.
    """
    count, by_node = len(sizes), cliques.tocsc()
    node_start, node_cliques, clique_start, members = (
        array.astype(np.uint32)
        for array in (by_node.indptr, by_node.indices, cliques.indptr, cliques.indices)
    )
    degree = np.zeros(count, np.int64)
    buffer = np.empty(_ENTRIES_PER_CALL + 2 * count, np.uint32)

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


@kernel
def _add_weights(start: Ints, neighbours: Ints, weights: Ints, totals: Ints) -> None:
    # NumPy would need four times the lists' memory for this.
    for node in range(len(totals)):
        for place in range(start[node], start[node + 1]):
            totals[node] += weights[neighbours[place]]
