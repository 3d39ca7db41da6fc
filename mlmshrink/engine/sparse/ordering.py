"""A fill-reducing order for the core, and the supernodes that it gives.

This is approximate minimum degree (Amestoy, Davis and Duff 1996) without supervariables.
SciPy's only minimum-degree order comes with a numerical factorisation and cannot stop early.
Here the search ends as soon as the rest is dense or cannot fit in memory, and its elements
(the neighbours of each pivot) are already the rows of the supernodes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints, concatenated_ranges, offsets, rank_keys, run_sizes
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.sparse.graph import (
    Cliques,
    Graph,
    TooDense,
    dense_fits,
    require_factor_memory,
    some_edges,
    union_of_cliques,
)

# Up to this many columns, one dense block costs less than finding its zeros.
_DENSE_SIZE = 48
# The same holds up to this many, if the cliques could join this share of all pairs of nodes.
_SMALL_SIZE, _WELL_JOINED = 128, 0.25
# The rest is treated as dense once a pivot touches this share of it.
_DENSE_SHARE = 0.6
# A supernode's BLAS calls, and scattering each entry of its update, in floating-point operations.
_CALL_COST, _SCATTER_COST = 10_000, 12
_SAMPLED_EDGES = 15
_WORK_PER_CALL = 20_000_000
_LIVE, _CROWDED, _ELEMENT, _GONE = range(4)


class Elimination(NamedTuple):
    """Supernodes, numbered in the order of their elimination.

    Attributes
    ----------
    supernode
        The supernode of each node.
    below_start, below
        For each supernode, the later nodes that its columns reach.
    """

    supernode: Ints
    below_start: Ints
    below: Ints


def eliminate(
    find_cliques: Callable[[], Cliques], sizes: Ints, most_work: float = np.inf
) -> Elimination:
    """Order nodes with ``sizes`` columns each, which are joined within each clique.

    It raises `TooDense` once it sees that a factorisation would take more than ``most_work``.
    """
    count, nothing = len(sizes), np.zeros(0, int)
    dense = Elimination(np.zeros(count, int), np.zeros(2, int), nothing)
    if (size := sizes.sum()) <= _DENSE_SIZE:
        return dense
    cliques = find_cliques()
    if (members := np.bincount(cliques.clique)).max() <= 1:
        return Elimination(np.arange(count), np.zeros(count + 1, int), nothing)
    if size <= _SMALL_SIZE and members @ (members - 1) > _WELL_JOINED * count**2:
        return dense
    edges = _SAMPLED_EDGES * count
    in_doubt = float(size) ** 3 / 3 > most_work or not dense_fits(sizes)
    if in_doubt and (members**2.0).sum() > 10 * edges:
        # Fewer edges give less fill, so a sample shows a hopeless design, and far sooner.
        _minimum_degree(union_of_cliques(some_edges(cliques, edges), sizes), sizes, most_work)
    return _amalgamated(_minimum_degree(union_of_cliques(cliques, sizes), sizes, most_work), sizes)


def _minimum_degree(graph: Graph, sizes: Ints, most_work: float) -> Elimination:
    """Eliminate the graph's nodes, which uses up its lists."""
    count = len(sizes)
    weights = sizes * ~graph.crowded
    total = int(weights.sum())
    # What `_take_pivots` knows of each node is in one array, since each argument slows compiling.
    nodes = np.full((9, count), -1)
    nodes[:3] = weights, run_sizes(graph.start), np.where(graph.crowded, _CROWDED, _LIVE)
    supernode = nodes[3]
    # Nodes of one degree form a ring through that degree's entry, numbered after the nodes.
    rings = np.array([np.arange(count + total + 1)] * 2)
    element_start, pool = np.zeros(count + 2, int), np.empty(0, np.uint32)
    made, finished = 0, False
    while not finished:
        used = element_start[made]
        if used + count > len(pool):
            pool = np.concatenate([pool, np.empty(used + 16 * count, np.uint32)])
        made, finished, total, widest = _take_pivots(
            graph.start, graph.neighbours, nodes, rings, element_start, pool, made, total
        )
        require_factor_memory(element_start[made] + widest**2 / 2)
        if widest**3 / 3 > most_work:
            raise TooDense
    if (supernode < 0).any():
        supernode[supernode < 0] = made
        element_start[made + 1] = element_start[made]
        made += 1
    return Elimination(supernode, element_start[: made + 1], pool[: element_start[made]])


@kernel(vectorised=False)
def _take_pivots(
    start: Ints,
    lists: Ints,
    nodes: Ints,
    rings: Ints,
    element_start: Ints,
    pool: Ints,
    made: int,
    remaining: int,
) -> tuple[int, bool, int, int]:
    """Eliminate until done, out of room, or due to let Python see a Ctrl-C.

    A node's list holds its neighbours and its elements, each element under the name of its
    pivot. An element's ``degree`` is its weight.
    """
    count, after, before = nodes.shape[1], rings[0], rings[1]
    weights, length, status, supernode, degree = nodes[0], nodes[1], nodes[2], nodes[3], nodes[4]
    member_of, measured_for, outside, queue = nodes[5], nodes[6], nodes[7], nodes[8]
    # The first call finds the degrees and fills their rings.
    for node in range(count - 1 if made == 0 else -1, -1, -1):
        if status[node] == _LIVE:
            degree[node] = 0
            for place in range(start[node], start[node + 1]):
                degree[node] += weights[lists[place]]
            ring = count + degree[node]
            after[node], before[node] = after[ring], ring
            before[after[ring]] = node
            after[ring] = node

    lowest = work = widest = 0
    while remaining > 0 and work < _WORK_PER_CALL and element_start[made] + count <= len(pool):
        while after[count + lowest] == count + lowest:
            lowest += 1
        pivot = after[count + lowest]
        first = end = element_start[made]
        after[before[pivot]], before[after[pivot]] = after[pivot], before[pivot]
        queue[0], queued, taken, weight, was_remaining = pivot, 1, 0, 0, remaining
        member_of[pivot] = pivot

        while taken < queued:
            # Join the node's neighbours and the members of its elements into the new element.
            node = queue[taken]
            status[node], supernode[node] = _GONE, made
            remaining -= weights[node]
            for place in range(start[node], start[node] + length[node]):
                item = lists[place]
                source, low, high = lists, place, place + 1
                if status[item] == _ELEMENT:
                    status[item], source = _GONE, pool
                    low, high = element_start[supernode[item]], element_start[supernode[item] + 1]
                for entry in range(low, high):
                    other = source[entry]
                    if status[other] <= _CROWDED and member_of[other] != pivot:
                        member_of[other], pool[end] = pivot, other
                        weight += weights[other]
                        end += 1
            taken += 1
            if taken > 1:
                weight -= weights[node]
                continue
            widest = max(widest, weight)
            if weight > _DENSE_SHARE * was_remaining:
                supernode[pivot] = -1
                return made, True, was_remaining, was_remaining

            # How much of each older element lies outside the new one.
            for entry in range(first, end):
                other = pool[entry]
                if status[other] == _LIVE:
                    work += length[other]
                    for place in range(start[other], start[other] + length[other]):
                        item = lists[place]
                        if status[item] == _ELEMENT:
                            if measured_for[item] != pivot:
                                measured_for[item], outside[item] = pivot, degree[item]
                            outside[item] -= weights[other]

            # Prune each member's list and add up what it reaches outside the new element.
            for entry in range(first, end):
                other = pool[entry]
                if status[other] == _LIVE:
                    kept, beyond = start[other], 0
                    for place in range(start[other], start[other] + length[other]):
                        item = lists[place]
                        if status[item] == _ELEMENT:
                            beyond += outside[item]
                        elif status[item] != _GONE and member_of[item] != pivot:
                            beyond += weights[item]
                        else:
                            continue
                        lists[kept] = item
                        kept += 1
                    lists[kept], length[other] = pivot, kept + 1 - start[other]
                    after[before[other]], before[after[other]] = after[other], before[other]
                    degree[other] = min(degree[other], beyond)
                    if beyond == 0:
                        queue[queued] = other
                        queued += 1

        kept = first
        for entry in range(first, end):
            other = pool[entry]
            if status[other] == _LIVE:
                degree[other] = min(degree[other] + weight, remaining) - weights[other]
                lowest, ring = min(lowest, degree[other]), count + degree[other]
                after[other], before[other] = after[ring], ring
                before[after[ring]] = other
                after[ring] = other
            pool[kept] = other
            kept += status[other] != _GONE
        status[pivot], degree[pivot] = _ELEMENT, weight
        made += 1
        element_start[made] = kept
    return made, remaining == 0, remaining, widest


def _amalgamated(exact: Elimination, sizes: Ints) -> Elimination:
    """Merge supernodes into their parents where storing some zeros is the faster way."""
    reach = run_sizes(exact.below_start)
    width = np.bincount(exact.supernode, weights=sizes).astype(float)
    height = run_sizes(offsets(sizes[exact.below])[exact.below_start]).astype(float)
    target, (children,) = np.arange(len(reach)), reach.nonzero()
    target[children] = np.minimum.reduceat(
        exact.supernode[exact.below], exact.below_start[children]
    )
    _merge_into_parents(target, width, height)
    kept, renumbered = rank_keys(target, len(target))
    below = exact.below[concatenated_ranges(exact.below_start[kept], reach[kept])]
    return Elimination(renumbered[exact.supernode], offsets(reach[kept]), below)


@kernel(vectorised=False)
def _merge_into_parents(target: Ints, width: Floats, height: Floats) -> None:
    """Turn each supernode's parent into the supernode that it ends up in."""
    for child in range(len(target)):
        parent, reach = target[child], height[child]
        grown = width[parent] + height[parent]
        # The child's columns are also in each other's rows, or a chain would become one block.
        extra = width[child] * (grown - reach) * (grown + reach + width[child])
        if parent != child and extra <= _CALL_COST + _SCATTER_COST * reach * reach:
            width[parent] += width[child]
        else:
            target[child] = child
    for child in range(len(target) - 1, -1, -1):
        target[child] = target[target[child]]
