"""Products with Z for rows that are held in memory, on a pattern that is found once.

They serve the models whose weights or whose columns change with the parameters.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from mlmshrink.arrays import Floats, Ints, rank_keys
from mlmshrink.engine.crossproducts import Blocks, Incidence, Pair
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.layout import Layout

# For each touch, its columns × rows.
Columns = Sequence[Floats]


class Refill:
    """A *touch* gives each row one level of a factor. A row may touch two levels of one factor.

    Results have the batch axis of the weights, effects or blocks that they are made from.
    """

    def __init__(
        self, layout: Layout, factors: Sequence[int], codes: Sequence[Ints], count: int
    ) -> None:
        self.ones = np.ones((1, count))
        self.layout, self._factors = layout, factors
        self.codes = [own.astype(np.uint32) for own in codes]
        self.edges: dict[Pair, Ints] = {}
        self._slots = {(s, s): own for s, own in enumerate(self.codes)}
        for f, g in combinations_with_replacement(layout.factors, 2):
            touches = range(len(codes))
            pairs = [(s, t) for s in touches for t in touches if (factors[s], factors[t]) == (f, g)]
            if pairs := [(s, t) for s, t in pairs if s < t]:
                ends = [np.concatenate([codes[pair[side]] for pair in pairs]) for side in (0, 1)]
                self.edges[f, g], slots = _edges(ends, layout.levels[f], layout.levels[g], f == g)
                self._slots.update(zip(pairs, slots.reshape(len(pairs), -1), strict=True))

    def blocks(self, columns: Columns, weights: Floats) -> Blocks:
        """Z'WZ."""
        widths, batch = self.layout.widths, len(weights)
        result = Blocks(
            tuple(
                np.zeros((batch, k, k, n)) for k, n in zip(widths, self.layout.levels, strict=True)
            ),
            {
                (f, g): np.zeros((batch, widths[f], widths[g], ends.shape[1]))
                for (f, g), ends in self.edges.items()
            },
        )
        for (s, t), slots in self._slots.items():
            _add_sums(self._block(result, s, t), slots, columns[s], columns[t], weights)
        return result

    def forms(self, blocks: Blocks, left: Columns, right: Columns) -> Floats:
        """The form a'Bc of each row's a and c, where B is symmetric and has these blocks."""
        result = np.zeros((len(blocks.within[0]) if blocks.within else 1, self.ones.size))
        for (s, t), slots in self._slots.items():
            block, twice = self._block(blocks, s, t), s != t and left is right
            _add_forms(result, slots, left[s], right[t], block * 2 if twice else block)
            if s != t and not twice:
                _add_forms(result, slots, right[s], left[t], block)
        return result

    def transposed_times(self, columns: Columns, others: Floats, weights: Floats) -> Floats:
        """Z'W times some other columns, as batch × others × q."""
        result = np.empty((len(weights), len(others), self.layout.n_effects))
        for f, (k, n) in enumerate(zip(self.layout.widths, self.layout.levels, strict=True)):
            sums = np.zeros((len(weights), len(others), k, n))
            for s in (s for s, factor in enumerate(self._factors) if factor == f):
                _add_sums(sums, self.codes[s], others, columns[s], weights)
            self.layout.of_factor(result, f)[:] = sums
        return result

    def level_sums(self, values: Floats) -> Floats:
        """The sums along the last axis within the levels of the first touch."""
        flat, ones = values.reshape(-1, values.shape[-1]), self.ones
        sums = np.zeros((len(flat), 1, 1, self.layout.levels[self._factors[0]]))
        _add_sums(sums, self.codes[0], ones, ones, flat)
        return sums.reshape(*values.shape[:-1], -1)

    def add_times(self, out: Floats, columns: Columns, effects: Floats) -> Floats:
        """Add Zb to batch × rows, in place."""
        for f, codes, own in zip(self._factors, self.codes, columns, strict=True):
            _add_forms(
                out, codes, self.ones, own, self.layout.of_factor(effects[:, None], f).copy()
            )
        return out

    def _block(self, blocks: Blocks, s: int, t: int) -> Floats:
        f, g = self._factors[s], self._factors[t]
        return np.ascontiguousarray(blocks.within[f] if s == t else blocks.between[f, g])


def _edges(ends: list[Ints], n_left: int, n_right: int, one_factor: bool) -> tuple[Ints, Ints]:
    """The distinct pairs of levels, and each row's. A level has no edge to itself."""
    if not one_factor:
        found = Incidence.of(ends, [n_left, n_right])
        return found.edges[0, 1], found.edge_codes[0, 1].astype(np.uint32)
    used, slots = ends[0] != ends[1], np.zeros(len(ends[0]), np.uint32)
    keys, slots[used] = rank_keys((ends[0] * n_right + ends[1])[used], n_left * n_right)
    return np.stack(np.divmod(keys, n_right)), slots


@kernel
def _add_sums(sums: Floats, slots: Ints, left: Floats, right: Floats, weights: Floats) -> None:
    for member in range(len(weights)):
        for a in range(len(left)):
            for b in range(len(right)):
                out, w, x, y = sums[member, a, b], weights[member], left[a], right[b]
                for row in range(len(slots)):
                    out[slots[row]] += w[row] * x[row] * y[row]


@kernel
def _add_forms(forms: Floats, slots: Ints, left: Floats, right: Floats, blocks: Floats) -> None:
    for member in range(len(forms)):
        for a in range(len(left)):
            for b in range(len(right)):
                out, block, x, y = forms[member], blocks[member, a, b], left[a], right[b]
                for row in range(len(slots)):
                    out[row] += block[slots[row]] * x[row] * y[row]
