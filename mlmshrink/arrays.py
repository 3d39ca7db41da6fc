"""Array types, and the few small array idioms that several packages share."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

# Scanning this many flags takes less time than calling `numpy.unique` on anything.
_SMALL_TABLE = 2**15


def consecutive(sizes: Iterable[int], start: int = 0) -> tuple[slice, ...]:
    """Slices of the given sizes, laid end to end."""
    return tuple(slice(a, b) for a, b in pairwise(accumulate(sizes, initial=start)))


def offsets(sizes: Ints) -> Ints:
    """Where each of the runs of these sizes starts, followed by their total."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


def run_sizes(bounds: Ints) -> Ints:
    """The sizes of the runs between these bounds, without the overhead of `numpy.diff`."""
    return bounds[1:] - bounds[:-1]


def concatenated_ranges(starts: Ints, sizes: Ints) -> Ints:
    """``range(start, start + size)`` for each pair, end to end."""
    bounds = offsets(sizes)
    return (starts - bounds[:-1]).repeat(sizes) + np.arange(bounds[-1])


def rank_keys(keys: Ints, bound: int) -> tuple[Ints, Ints]:
    """The sorted distinct values of keys in ``[0, bound)``, and each key's rank among them."""
    if bound > max(4 * len(keys), _SMALL_TABLE):
        return _sorted_ranks(keys, bound)
    # A table of all possible keys takes linear time, and a tenth of a sort's.
    present, ranks = np.zeros(bound, bool), np.empty(bound, int)
    present[keys] = True
    (distinct,) = present.nonzero()
    ranks[distinct] = np.arange(len(distinct))
    return distinct, ranks.take(keys)


def series_order(times: Floats, series: Ints) -> Ints:
    """The order of some rows by series, and within those by time."""
    same = np.diff(series)
    if ((same > 0) | ((same == 0) & (np.diff(times) >= 0))).all():
        return np.arange(len(times))
    return np.lexsort((times, series))


def _sorted_ranks(keys: Ints, bound: int) -> tuple[Ints, Ints]:
    """Sorting keys with their positions in the low bits is several times quicker than argsort."""
    bits = len(keys).bit_length()
    if not len(keys) or int(bound) << bits >= 2**63:
        return np.unique(keys, return_inverse=True)
    packed = keys.astype(np.int64) << bits
    packed |= np.arange(len(keys))
    packed.sort()
    ordered, ranks, first = packed >> bits, np.empty(len(keys), int), np.ones(len(keys), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    packed &= (1 << bits) - 1
    counts = first.astype(int)
    counts[0] = 0
    ranks[packed] = counts.cumsum(out=counts)
    return ordered[first], ranks


def scattered(count: int, most: int) -> Ints:
    """All positions, or some by the golden ratio. Equal steps could miss a phase of a design."""
    if count <= most:
        return np.arange(count)
    return np.unique((np.arange(most) * (5**0.5 - 1) / 2 % 1 * count).astype(int))


def transposed(stack: Floats) -> Floats:
    """Each matrix of a stack, transposed."""
    return stack.swapaxes(-1, -2)


def diagonals(stack: Floats) -> Floats:
    """The diagonal of each matrix of a stack."""
    return stack.diagonal(0, -2, -1)


def probe_generator() -> np.random.Generator:
    """For stand-in responses and probes, which must not repeat a column that a user simulated."""
    return np.random.default_rng(0x6D6C6D73_6872696E_6B)
