"""Products with Z for rows that are held in memory, on a pattern that is found once.

They serve the models whose weights or whose columns change with the parameters.
"""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np

from mlmshrink.arrays import Floats, Ints, rank_keys
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Blocks, Incidence, Pair
from mlmshrink.engine.rows.members import Members, Shares, sorted_touches

# For each of the factors that were given, its columns × rows.
Columns = Sequence[Floats]

_FIRST = np.zeros(1, int)


class Refill:
    """A *touch* gives each row one level of a factor. A row may touch two levels of one factor.

    Codes that are `Members` make several touches, each of which takes its share of the columns.
    Effects, and sums over the levels, are in the coordinates of u.

    Results have the batch axis of the weights, effects or blocks that they are made from.

    A row may have several *channels*, such as the predictors of its mean and of its dispersion.
    ``channels`` then has their number and that of each of the K columns. Values by row get an axis
    for the channels after the batch's, and weights and forms get two.
    """

    def __init__(
        self, layout: Layout, factors: Sequence[int], codes: Sequence[Ints], count: int,
        channels: tuple[int, Ints] | None = None,
    ) -> None:  # fmt: skip
        self.ones = np.ones((1, count))
        self.channels: Ints
        self._width, self.channels = channels or (1, np.zeros(layout.n_columns, int))
        self._shape = (self._width, self._width, count) if channels else (count,)
        self.codes = [c if isinstance(c, Members) else c.astype(np.uint32) for c in codes]
        self._levels = self.codes
        self._shares: list[Shares] = []
        if layout.shared:
            factors, codes, self._shares = sorted_touches(factors, codes, layout.shared)
            self._levels = [levels.astype(np.uint32) for levels in codes]
        self._of_touch = [self.channels[layout.columns[f]] for f in factors]
        self.layout, self._factors = layout, factors
        self._places = [(layout.effects[f].start, int(layout.levels[f])) for f in factors]
        self.edges: dict[Pair, Ints] = {}
        self._slots = {(s, s): levels for s, levels in enumerate(self._levels)}
        for f, g in combinations_with_replacement(layout.factors, 2):
            every = range(len(codes))
            pairs = [(s, t) for s in every for t in every if (factors[s], factors[t]) == (f, g)]
            if pairs := [(s, t) for s, t in pairs if s < t]:
                ends = [np.concatenate([codes[p[i]] for p in pairs], dtype=int) for i in (0, 1)]
                self.edges[f, g], slots = _edges(ends, layout.levels[f], layout.levels[g], f == g)
                self._slots.update(zip(pairs, slots.reshape(len(pairs), -1), strict=True))

    def blocks(self, columns: Columns, weights: Floats) -> Blocks:
        """Z'WZ."""
        widths, batch, columns = self.layout.widths, len(weights), self._touched(columns)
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
            (block, _, count), (a, b) = self._block(result, s, t), self._pair(s, t)
            _add_sums(block, 0, count, slots, columns[s], columns[t], a, b, _by_channel(weights))
        return result

    def forms(self, blocks: Blocks, left: Columns, right: Columns) -> Floats:
        """The form a'Bc of each row's a and c, where B is symmetric and has these blocks."""
        result = np.zeros((len(blocks.within[0]) if blocks.within else 1, *self._shape))
        out, same, left = _by_channel(result), left is right, self._touched(left)
        right = left if same else self._touched(right)
        for (s, t), slots in self._slots.items():
            (block, _, count), twice = self._block(blocks, s, t), s != t and left is right
            place, pair = (0, count, slots), self._pair(s, t)
            _add_forms(block * 2 if twice else block, *place, left[s], right[t], *pair, out)
            if s != t and not twice:
                _add_forms(block, *place, right[s], left[t], *pair, out)
        return (result + result.swapaxes(1, 2)) / 2 if self._width > 1 else result

    def blocks_times(self, blocks: Blocks, columns: Columns) -> list[Floats]:
        """Bc for each row's c, in the columns of each touch, at a batch of one symmetric B."""
        columns = self._touched(columns)
        result: list[Floats] = [np.zeros(values.shape) for values in columns]
        for (s, t), slots in self._slots.items():
            f, g = self._factors[s], self._factors[t]
            block = (blocks.within[f] if s == t else blocks.between[f, g])[0]
            for a, b, side in [(s, t, block), (t, s, block.swapaxes(0, 1))][: 1 + (s != t)]:
                flat = np.ascontiguousarray(side).reshape(len(side), 1, -1)
                out, count, none = result[a][:, None], side.shape[2], 0 * self._of_touch[b]
                _add_forms(flat, 0, count, slots, self.ones, columns[b], _FIRST, none, out)
        if not self._shares:
            return result
        joined: dict[int, Floats] = {}
        for parts, values in zip(self._shares, result, strict=True):
            for n, shares in parts:
                joined[n] = joined.get(n, 0) + values * shares
        return [joined[n] for n in sorted(joined)]

    def transposed_times(self, columns: Columns, others: Floats, weights: Floats) -> Floats:
        """Z'W times some other columns, as batch × others × q. W has one axis of channels."""
        result = np.zeros((len(weights), len(others), self.layout.n_effects))
        none, weights = np.zeros(len(others), int), _by_channel(weights)
        for s, touched in enumerate(self._touched(columns)):
            (start, levels), codes, own = self._places[s], self._levels[s], self._of_touch[s]
            _add_sums(result, start, levels, codes, others, touched, none, own, weights)
        return self.layout.from_levels(result)

    def add_times(self, out: Floats, columns: Columns, effects: Floats) -> Floats:
        """Add Zb to batch × rows, in place."""
        effects = np.ascontiguousarray(self.layout.to_levels(effects))
        stacked = effects.reshape(len(effects), 1, self.layout.n_effects)
        by_channel = _by_channel(out)
        for s, touched in enumerate(self._touched(columns)):
            (start, levels), codes, own = self._places[s], self._levels[s], self._of_touch[s]
            _add_forms(stacked, start, levels, codes, self.ones, touched, _FIRST, own, by_channel)
        return out

    def _touched(self, columns: Columns) -> Columns:
        """The columns of each touch."""
        mixed = [np.sum([columns[n] * w for n, w in parts], axis=0) for parts in self._shares]
        return mixed or columns

    def _pair(self, s: int, t: int) -> tuple[Ints, Ints]:
        """What adds up to the place of two columns' channels in a matrix of them."""
        return self._of_touch[s] * self._width, self._of_touch[t]

    def _block(self, blocks: Blocks, s: int, t: int) -> tuple[Floats, int, int]:
        f, g = self._factors[s], self._factors[t]
        block = np.ascontiguousarray(blocks.within[f] if s == t else blocks.between[f, g])
        batch, rows, columns, count = block.shape
        return block.reshape(batch, rows, columns * count), 0, count


def sums_by_code(values: Floats, codes: Ints, count: int) -> Floats:
    """The sums along the last axis for each of ``count`` codes, which are unsigned."""
    flat, ones = values.reshape(-1, 1, values.shape[-1]), np.ones((1, len(codes)))
    sums = np.zeros((len(flat), 1, count))
    _add_sums(sums, 0, 0, codes, ones, ones, _FIRST, _FIRST, np.ascontiguousarray(flat))
    return sums.reshape(*values.shape[:-1], count)


def _by_channel(values: Floats) -> Floats:
    shape = values.shape
    return (
        values if len(shape) == 3 else values.reshape(shape[0], math.prod(shape[1:-1]), shape[-1])
    )


def _edges(ends: list[Ints], n_left: int, n_right: int, one_factor: bool) -> tuple[Ints, Ints]:
    """The distinct pairs of levels, and each row's. A level has no edge to itself."""
    if not one_factor:
        found = Incidence.of(ends, [n_left, n_right])
        return found.edges[0, 1], found.edge_codes[0, 1].astype(np.uint32)
    used, slots = ends[0] != ends[1], np.zeros(len(ends[0]), np.uint32)
    keys, slots[used] = rank_keys((ends[0] * n_right + ends[1])[used], n_left * n_right)
    return np.stack(np.divmod(keys, n_right)), slots


# Both kernels take batch × left × flat blocks, in which a right column's slots begin at ``start``
# plus that column's number times ``stride``.
@kernel
def _add_sums(
    sums: Floats, start: int, stride: int, slots: Ints, left: Floats, right: Floats,
    left_channels: Ints, right_channels: Ints, weights: Floats,
) -> None:  # fmt: skip
    for member in range(len(weights)):
        for a in range(len(left)):
            for b in range(len(right)):
                out = sums[member, a, start + b * stride :]
                w, x, y = weights[member, left_channels[a] + right_channels[b]], left[a], right[b]
                for row in range(len(slots)):
                    out[slots[row]] += w[row] * x[row] * y[row]


@kernel
def _add_forms(
    blocks: Floats, start: int, stride: int, slots: Ints, left: Floats, right: Floats,
    left_channels: Ints, right_channels: Ints, forms: Floats,
) -> None:  # fmt: skip
    for member in range(len(forms)):
        for a in range(len(left)):
            for b in range(len(right)):
                block = blocks[member, a, start + b * stride :]
                out, x, y = forms[member, left_channels[a] + right_channels[b]], left[a], right[b]
                for row in range(len(slots)):
                    out[row] += block[slots[row]] * x[row] * y[row]
