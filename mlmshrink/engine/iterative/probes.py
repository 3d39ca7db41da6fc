"""What the remainder adds to the log determinant and to the inverse, estimated from probes.

Any vectors z with E[Σzz'] = I will do. With w = Az and y = (I - A)⁻¹w, the inverse gains
L⁻ᵀ(Σzy')L⁻¹. Within a cluster, where A is zero, Σwy' has the same mean and far less variance.
And since A has no trace, log|I - A| = tr(log(I - A) + A), which is a quadratic form in w.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints, probe_generator
from mlmshrink.engine.iterative.krylov import conjugate_gradients
from mlmshrink.engine.iterative.lanes import LANES, empty, in_lanes
from mlmshrink.engine.iterative.remainder import Remainder
from mlmshrink.engine.jit import kernel, prefetch
from mlmshrink.engine.rows.crossproducts import Pair
from mlmshrink.engine.sparse.panels import Panels

# The probes' solves need only be smooth enough for differences of the gradient.
_TOLERANCE = 1e-6


class Additions(NamedTuple):
    """To the log determinant, to all levels' blocks of the inverse, and to some pairs' edges'.

    ``in_clusters`` has, in the places of the core's panels, what Σwy' gives beyond Σzy'. The core's
    blocks have it already, and the leaves' do not.
    """

    log_determinant: float
    squares: Floats
    between: dict[Pair, Floats]
    in_clusters: Floats

    def mixed(self, own: float, other: "Additions", share: float) -> "Additions":
        """A multiple of these plus one of the others."""
        return Additions(
            own * self.log_determinant + share * other.log_determinant,
            own * self.squares + share * other.squares,
            {pair: own * b + share * other.between[pair] for pair, b in self.between.items()},
            own * self.in_clusters + share * other.in_clusters,
        )


class Probes:
    """An orthonormal basis of A's leading directions, and random signs in what it leaves.

    With a ``rank`` of the core's size the basis is complete, and the additions are exact.

    Attributes
    ----------
    count, logs, traces
        The number of random probes, and what each gives for the log determinant and for the
        K × K sums of the levels' blocks.
    least_gain
        What (I - A)⁻¹ - I does to the last of the leading directions. If much, there are more.
    finished
        Whether all solves reached their tolerance.
    """

    def __init__(self, remainder: Remainder, rank: int, edges: dict[Pair, Ints]) -> None:
        self._remainder, self._edges, self._generator = remainder, edges, probe_generator()
        self.rank, self.count, self.finished, self.least_gain = rank, 0, True, 0.0
        self.logs: list[float] = []
        self.traces: list[Floats] = []
        self._known, self._drawn = self._nothing(), self._nothing()
        self._second = np.zeros(remainder.passes.layout.n_squares)
        batches: Iterator[Floats]
        if rank >= (size := remainder.size):
            batches = (np.eye(size, LANES, -first) for first in range(0, size, LANES))
        else:
            self._basis = self._leading_directions()
            batches = (lanes for _, lanes in in_lanes(self._basis.T))
        for vectors in batches:
            self._known = self._added(self._known, vectors, random=False)

    def _nothing(self) -> Additions:
        passes, layout = self._remainder.passes, self._remainder.passes.layout
        between: dict[Pair, Floats] = {
            (f, g): np.zeros((layout.widths[f], layout.widths[g], ends.shape[1]))
            for (f, g), ends in self._edges.items()
        }
        return Additions(0.0, np.zeros(layout.n_squares), between, np.zeros(passes.in_panels))

    def _signs(self, count: int) -> Floats:
        return self._generator.integers(2, size=(self._remainder.size, count), dtype=bool) * 2.0 - 1

    def _leading_directions(self) -> Floats:
        """Two steps of subspace iteration with (I - A)⁻¹ - I."""
        remainder, basis = self._remainder, self._signs(self.rank)
        for _ in range(2):
            for part, lanes in in_lanes(basis.T):
                image = remainder.times(lanes)
                basis[:, part] = conjugate_gradients(remainder, image, _TOLERANCE).solution
            basis = np.linalg.qr(basis)[0]
        return basis

    def add(self, count: int) -> None:
        """Draw so many more probes, rounded up to whole lanes."""
        for _ in range(0, count, LANES):
            signs = self._signs(LANES)
            signs -= self._basis @ (self._basis.T @ signs)
            self._drawn = self._added(self._drawn, signs, random=True)
            self.count += LANES

    @property
    def additions(self) -> Additions:
        """The estimates so far."""
        return self._known.mixed(1, self._drawn, 1 / max(self.count, 1))

    @property
    def square_errors(self) -> Floats:
        """The standard errors of their ``squares``."""
        count = max(self.count, 2)
        spread = np.maximum(self._second - self._drawn.squares**2 / count, 0) / (count - 1)
        return np.sqrt(spread / count)

    def _added(self, total: Additions, vectors: Floats, *, random: bool) -> Additions:
        """Add eight probes' products to a total, whose arrays are overwritten."""
        remainder, passes = self._remainder, self._remainder.passes
        layout, image = passes.layout, remainder.times(vectors)
        solved = conjugate_gradients(remainder, image, _TOLERANCE)
        logs = solved.forms(_beyond_first_order)
        self.finished &= solved.finished

        left, right = remainder.in_effects(vectors), remainder.in_effects(solved.solution)
        within = empty(layout.n_effects)
        within[:], within[passes.effects] = left, remainder.in_core(image)
        traces = np.zeros((LANES, layout.n_columns, layout.n_columns))
        second = self._second if random else self._second[:0]
        _add_squares(layout.table, within, right, total.squares, second, traces)
        _add_in_clusters(passes.panels, passes.effects, left, within, right, total.in_clusters)
        for (f, g), ends in self._edges.items():
            first, other = (layout.table[layout.columns[h], 3] for h in (f, g))
            _add_between(
                first, other, ends[0], ends[1], g == passes.leaf, passes.cluster,
                left, within, right, total.between[f, g],
            )  # fmt: skip
        if random:
            self.logs += logs.tolist()
            self.traces += list(traces)
        else:
            self.least_gain = np.abs(np.einsum("il,il->l", vectors, solved.solution)).min()
        return total._replace(log_determinant=total.log_determinant + logs.sum())


def _beyond_first_order(values: Floats) -> Floats:
    """(log(1 - a) + a) / a², at values of 1 - a."""
    a = 1 - values
    small = np.abs(a) < 1e-4
    return np.where(small, -1 / 2 - a / 3, (np.log(values) + a) / (a**2 + small))


@kernel
def _add_squares(
    table: Ints, left: Floats, right: Floats, sums: Floats, second: Floats, traces: Floats
) -> None:
    """Add each level's symmetric products to ``sums``, and any ``second`` moments of those."""
    for i in range(len(table)):
        for j in range(table[i, 0], table[i, 1]):
            first = table[i, 4] + (j - table[i, 0]) * table[i, 2]
            for level in range(table[i, 2]):
                a, b = np.uint64(table[i, 3] + level), np.uint64(table[j, 3] + level)
                total = squares = 0.0
                for lane in range(LANES):
                    term = (left[a, lane] * right[b, lane] + right[a, lane] * left[b, lane]) / 2
                    total, squares = total + term, squares + term * term
                    traces[lane, i, j] += term
                sums[first + level] += total
                if len(second):
                    second[first + level] += squares


@kernel
def _add_in_clusters(
    panels: Panels, effects: Ints, left: Floats, within: Floats, right: Floats, sums: Floats
) -> None:
    """Add the symmetric products of ``within - left`` with ``right``, for each cluster's pairs."""
    column_start, row_start, value_start, rows, owner = panels
    for column in range(len(owner)):
        s, a = owner[column], effects[column]
        depth, height = column - column_start[s], row_start[s + 1] - row_start[s]
        stored = sums[value_start[s] - value_start[0] + depth * height :]
        for i in range(depth, height):
            b, total = effects[rows[row_start[s] + i]], 0.0
            for lane in range(LANES):
                total += (within[a, lane] - left[a, lane]) * right[b, lane]
                total += (within[b, lane] - left[b, lane]) * right[a, lane]
            stored[i] += total / 2


@kernel
def _add_between(
    starts: Ints, other_starts: Ints, levels: Ints, other_levels: Ints, swap: bool, cluster: Ints,
    left: Floats, within: Floats, right: Floats, sums: Floats,
) -> None:  # fmt: skip
    """Add each edge's products. A leaf's end takes ``left``, so ``swap`` if that is the other."""
    count = len(levels)
    for i in range(len(starts)):
        for j in range(len(other_starts)):
            for edge in range(count):
                a = np.uint64(starts[i] + levels[edge])
                b = np.uint64(other_starts[j] + other_levels[edge])
                a, b = (b, a) if swap else (a, b)
                ahead = min(edge + 16, count - 1)
                row = starts[i] + levels[ahead] if swap else other_starts[j] + other_levels[ahead]
                prefetch(right, LANES * row)
                total = 0.0
                if cluster[a] >= 0 and cluster[a] == cluster[b]:
                    for lane in range(LANES):
                        total += (
                            within[a, lane] * right[b, lane] + right[a, lane] * within[b, lane]
                        ) / 2
                else:
                    for lane in range(LANES):
                        total += left[a, lane] * right[b, lane]
                sums[i, j, edge] += total
