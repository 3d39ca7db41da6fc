"""Leaving out of a factor's pattern whatever joins two clusters of the core's columns."""

import numpy as np

from mlmshrink.arrays import Ints
from mlmshrink.engine.sparse.leaves import Coupling
from mlmshrink.engine.sparse.supernodes import Supernodes


def cluster_ends(coupling: Coupling, cluster: Ints) -> Ints:
    """For each entry, the end of its leaf's entries in its cluster."""
    of_entries = cluster.astype(np.uint32).take(coupling.column)
    last = np.ones(len(of_entries), bool)
    last[:-1] = (of_entries[1:] != of_entries[:-1]) | (coupling.leaf[1:] != coupling.leaf[:-1])
    stops = np.where(last, np.arange(1, len(last) + 1, dtype=np.uint32), np.uint32(len(last)))
    np.minimum.accumulate(stops[::-1], out=stops[::-1])
    return stops


def within_clusters(coupling: Coupling, cluster: Ints) -> Coupling:
    """Pair each entry only with its leaf's later entries in the same cluster."""
    return coupling._replace(ends=cluster_ends(coupling, cluster).take(coupling.by_column))


def loosened(
    supernodes: Supernodes, cluster: Ints, entries: list[tuple[Ints, Ints]]
) -> tuple[Ints, list[Ints]]:
    """Of some arrays of rows and columns, the loose entries, and all entries' places.

    The loose ones lie just before the panels, and so have negative places.
    """
    apart = [cluster[rows] != cluster[columns] for rows, columns in entries]
    loose, places = [np.zeros((0, 2), int)], []
    first = -sum(int(flags.sum()) for flags in apart)
    for pair, flags in zip(entries, apart, strict=True):
        rows, columns = np.broadcast_arrays(*pair)
        loose.append(np.c_[rows[flags], columns[flags]])
        places.append(found := np.empty(flags.shape, int))
        found[flags] = np.arange(first, first := first + len(loose[-1]))
        found[~flags] = supernodes.place(rows[~flags], columns[~flags])
    return np.concatenate(loose).astype(np.uint32), places
