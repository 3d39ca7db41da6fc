"""How a random walk spreads over the core, from each level to those that share a leaf with it.

Where it soon forgets its start, a Cholesky factor is dense and conjugate gradients are quick.
Where it lingers, the levels lean on each other, and belong in one cluster. Only the pattern counts.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from mlmshrink.arrays import Floats, Ints, consecutive, probe_generator
from mlmshrink.engine import threads
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Pair, nesting_of
from mlmshrink.engine.sparse.pattern import crowded, leaf_factor

# The columns of a cluster. Beyond this, its factor costs more than a pass over its edges.
LARGEST_CLUSTER = 256
_STEPS, _SIGNALS, _STAYING = 6, 16, 1 / 3
# A factor this many times smaller than the core's largest would be a short cut between all levels.
_SMALL_FACTOR = 20
# The pairs tried for each level, and the squared distance of their signals, over their size, that
# joins them. Unrelated signals are at one.
_TRIALS, _ALIKE = 8, 0.25
# Short of this share of the nodes, the walk may just as well have gone along a narrow band.
_WIDE = 0.2
# With so few, the walk would show little, and an ordering is about as quick.
_FEW_NEIGHBOURS, _FEW_EDGES = 100, 500_000
# So few blocks are left to the probes' leading directions, if they are too large for clusters.
_FEW_BLOCKS = 32


class Mixing:
    """Smooths random signals by the walk. A *node* is a level of any factor but the leaves'.

    Attributes
    ----------
    sizes
        The columns of each node.
    nested
        Whether no two factors cross, so that a Cholesky factor has no fill.
    """

    def __init__(self, layout: Layout, edges: dict[Pair, Ints]) -> None:
        self._layout, self._edges, self._leaf = layout, edges, leaf_factor(layout, edges)
        counts = [n * (f != self._leaf) for f, n in enumerate(layout.levels)]
        self._spans, self.sizes = consecutive(counts), np.array(layout.widths, int).repeat(counts)
        inside = nesting_of(layout, {p: ends for p, ends in edges.items() if p[0] != p[1]})
        self.nested = bool((inside | inside.T).all())
        core = sorted((f for f in layout.factors if counts[f]), key=lambda f: -counts[f])
        self._nested = [(f, g) for i, g in enumerate(core) for f in core[:i] if inside[f, g]]
        parents = {g for _, g in self._nested}
        self._walked = [
            f for f in core if f not in parents and counts[f] * _SMALL_FACTOR >= max(counts)
        ]
        self._n_walked = sum(counts[f] for f in self._walked)

    def _ends(self, f: int, g: int) -> Ints:
        """The levels of f above the nodes of g that they share a row with."""
        left, right = self._edges[f, g] if f < g else self._edges[g, f][::-1]
        ends = np.array([left, right], np.int32)
        ends[1] += self._spans[g].start
        return ends

    @cached_property
    def _incidence(self) -> sparse.csr_array:
        """Leaves × nodes, without the few leaves that would join nearly all nodes."""
        count = self._layout.levels[self._leaf]
        ends = np.concatenate([self._ends(self._leaf, f) for f in self._walked], axis=1)
        if (hubs := crowded(np.bincount(ends[0], minlength=count))).any():
            ends = ends[:, ~hubs[ends[0]]]
        shape = count, len(self.sizes)
        return sparse.csr_array((np.ones(ends.shape[1], np.float32), tuple(ends)), shape)

    @cached_property
    def _signals(self) -> tuple[Floats, Floats]:
        """Each node's centred signals after the walk, and their mean square after one step."""
        incidence, count = self._incidence, len(self.sizes)
        shares = (1 / np.maximum(np.diff(incidence.indptr), 1)).astype(np.float32)[:, None]
        own = incidence.T @ shares
        leaving = incidence.T @ (1 - shares)
        halves = probe_generator().standard_normal((2, count, _SIGNALS // 2), np.float32)
        squares = np.empty((2, count))

        def walk(half: int) -> None:
            signals = halves[half]
            for step in range(_STEPS):
                others = incidence.T @ (shares * (incidence @ signals)) - own * signals
                others = np.where(leaving > 0, others / np.maximum(leaving, 0.1), signals)
                if not step:
                    squares[half] = (others**2).mean(axis=1)
                signals += (1 - _STAYING) * (others - signals)

        threads.run_tasks(walk, 2)
        signals, first = np.hstack(list(halves)), squares.mean(axis=0)
        return signals - (leaving * signals).sum(axis=0) / max(leaving.sum(), 1), first

    @property
    def _reach(self) -> Floats:
        """The nodes that each one's walk has spread over. A mean of n signals has variance 1/n."""
        return 1 / ((self._signals[0].astype(float) ** 2).mean(axis=1) + 1 / self._n_walked)

    def dense_part(self) -> tuple[float, float]:
        """About the entries and the work of the large dense blocks of a factor in any order."""
        pairs = [(min(self._leaf, f), max(self._leaf, f)) for f in self._walked]
        edges = sum(self._edges[pair].shape[1] for pair in pairs)
        neighbours = edges**2 / self._layout.levels[self._leaf] / self._n_walked
        if neighbours < _FEW_NEIGHBOURS and edges < _FEW_EDGES:
            return 0.0, 0.0
        reach, first = self._reach, self._signals[1]
        # Nodes with few neighbours can go first, and cause little fill.
        share = np.maximum(1 - 4 * np.sqrt(first), 0) * (reach > _WIDE * self._n_walked)
        columns, block = self.sizes * share, reach * self.sizes * share
        return float(columns @ block) / 2, float(columns @ block**2) / 3

    def clusters(self) -> list[Ints]:
        """For each factor but the leaves', a number for each level that its cluster shares."""
        return [self._roots[span] for span in self._spans]

    @cached_property
    def _roots(self) -> Ints:
        roots, sizes = np.arange(len(self.sizes)), self.sizes.copy()
        if sizes.sum() <= LARGEST_CLUSTER:
            return 0 * roots
        pairs = [*(self._family(f, g) for f, g in self._nested), self._alike()]
        _join(np.concatenate(pairs), LARGEST_CLUSTER, roots, sizes)
        while (roots != (further := roots[roots])).any():
            roots = further
        return roots

    def _family(self, f: int, g: int) -> Ints:
        """Each level of f with that of g which it is nested in, where they all fit a cluster."""
        children, parents = self._ends(f, g)
        fits = np.bincount(parents)[parents] * self._layout.widths[f] < LARGEST_CLUSTER
        return np.c_[children + self._spans[f].start, parents][fits].astype(int)

    def _alike(self) -> Ints:
        """Pairs of nodes that share a leaf and whose signals are alike, the closest first."""
        incidence, signals, generator = self._incidence, self._signals[0], probe_generator()
        start, nodes = incidence.indptr, incidence.indices
        local = self._reach < max(2 * LARGEST_CLUSTER, self._n_walked / _FEW_BLOCKS)
        (usable,) = ((np.diff(start) > 1).repeat(np.diff(start)) & local[nodes]).nonzero()
        if not len(usable):
            return np.zeros((0, 2), int)
        first = np.sort(generator.choice(usable, _TRIALS * local.sum()))
        leaves = start.searchsorted(first, side="right") - 1
        second = generator.integers(start[leaves], start[leaves + 1] - 1)
        pairs = np.c_[nodes[first], nodes[second + (second >= first)]].astype(int)
        left, right = signals[pairs[:, 0]], signals[pairs[:, 1]]
        distances = np.vecdot(left - right, left - right)
        distances /= np.vecdot(left, left) + np.vecdot(right, right) + 1e-30
        (alike,) = (distances < _ALIKE).nonzero()
        return pairs[alike[distances[alike].argsort(kind="stable")]]


@kernel(vectorised=False)
def _join(pairs: Ints, largest: int, roots: Ints, sizes: Ints) -> None:
    """Merge the sets of each pair in turn, unless that would make too large a set."""
    for pair in range(len(pairs)):
        a, b = pairs[pair, 0], pairs[pair, 1]
        while roots[a] != a:
            a = roots[a]
        while roots[b] != b:
            b = roots[b]
        if a != b and sizes[a] + sizes[b] <= largest:
            a, b = (a, b) if sizes[a] >= sizes[b] else (b, a)
            roots[b] = a
            sizes[a] += sizes[b]
