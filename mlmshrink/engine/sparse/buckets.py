"""A counting sort, for the lists and layouts of the symbolic analysis."""

import numpy as np

from mlmshrink.arrays import Ints
from mlmshrink.engine.jit import kernel


def bucketed(keys: Ints, count: int, sizes: Ints) -> tuple[Ints, Ints]:
    """Lay items of these sizes end to end, stably sorted by their keys in ``[0, count)``.

    Returns where each item starts, and where each key's items do, followed by the total.
    """
    places, bounds = np.empty(len(keys), int), np.zeros(count + 1, int)
    _fill_buckets(keys, sizes, places, bounds[1:])
    _fill_buckets(keys, sizes, places, np.add.accumulate(bounds, out=bounds).copy())
    return places, bounds


@kernel(vectorised=False)
def _fill_buckets(keys: Ints, sizes: Ints, places: Ints, filled: Ints) -> None:
    for item in range(len(keys)):
        key = np.uint64(keys[item])
        places[item] = filled[key]
        filled[key] += sizes[item]
