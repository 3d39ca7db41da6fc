"""Adding up the totals of sets of rows, each of which has only some of the levels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints, rank_keys
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import CrossProducts
from mlmshrink.engine.rows.source import Totals


class Share(NamedTuple):
    """The totals of some rows and, for each factor, their levels' places among all levels."""

    totals: Totals
    levels: list[Ints]


def _summed(parts: Sequence[Floats], places: Sequence[Ints], count: int) -> Floats:
    """Add up arrays along a last axis of ``count``, given each one's distinct places on it."""
    result = np.zeros((*parts[0].shape[:-1], count), parts[0].dtype)
    for part, where in zip(parts, places, strict=True):
        for out, values in zip(
            result.reshape(-1, count), part.reshape(-1, len(where)), strict=True
        ):
            out[where] += values
    return result


def _union(keys: Sequence[Ints], bound: int) -> tuple[Ints, list[Ints]]:
    distinct, places = rank_keys(np.concatenate(keys), bound)
    return distinct, np.split(places, np.cumsum([len(part) for part in keys[:-1]], dtype=int))


def added(whole: Layout, shares: Sequence[Share]) -> Share:
    """The sum of shares, with levels and edges in the order that all rows together give."""
    totals = [share.totals for share in shares]
    layouts = [Layout(list(map(len, share.levels)), whole.block_sizes) for share in shares]
    levels, places, counts, within, borders = [], [], [], [], []
    for f in whole.factors:
        distinct, ranks = _union([share.levels[f] for share in shares], whole.levels[f])
        levels.append(distinct)
        places.append(ranks)
        counts.append(_summed([t.counts[f] for t in totals], ranks, len(distinct)))  # type: ignore[misc]
        within.append(_summed([t.products.within[f] for t in totals], ranks, len(distinct)))
        parts = [
            layout.of_factor(t.products.random_fixed, f)
            for layout, t in zip(layouts, totals, strict=True)
        ]
        borders.append(_summed(parts, ranks, len(distinct)).reshape(len(parts[0]), -1))

    edges, between = {}, {}
    for f, g in totals[0].products.edges:
        order = [0, 1] if whole.levels[f] >= whole.levels[g] else [1, 0]
        fine, coarse = ((f, g)[side] for side in order)
        ends = [t.products.edges[f, g][order] for t in totals]
        count = len(levels[coarse])
        keys = [
            a[pairs[0]] * count + b[pairs[1]]
            for pairs, a, b in zip(ends, places[fine], places[coarse], strict=True)
        ]
        distinct, ranks = _union(keys, len(levels[fine]) * count)
        edges[f, g] = np.stack(np.divmod(distinct, count))[order]
        between[f, g] = _summed([t.products.between[f, g] for t in totals], ranks, len(distinct))

    gram = np.sum([t.products.fixed for t in totals], axis=0)
    products = CrossProducts(gram, np.hstack(borders), tuple(within), edges, between)
    others = (np.sum(field, axis=0) for field in zip(*(t[2:] for t in totals), strict=True))
    return Share(Totals(products, tuple(counts), *others), levels)  # type: ignore[arg-type]
