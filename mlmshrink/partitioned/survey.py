"""The first pass: the levels, the typical values and the counts of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.formula import labels
from mlmshrink.formula.frame import Frame, Tally
from mlmshrink.formula.locality import uses_other_rows
from mlmshrink.formula.parse import Expression, Formula
from mlmshrink.formula.reading import ObservedLevels, States, read
from mlmshrink.formula.typical import Typical, merged_typical, partial_typical
from mlmshrink.partitioned.passes import Recipe
from mlmshrink.zones import Zones, plain_zones


class Survey(NamedTuple):
    """What some partitions hold. Without complete rows, they have only their tally.

    Attributes
    ----------
    categories
        For each expression with an order of its own, all of its categories.
    """

    tally: Tally
    seen: ObservedLevels | None
    categories: dict[Expression, pd.CategoricalDtype]
    typical: dict[str, Typical]


def survey(frame: Frame, recipe: Recipe, states: States) -> Survey:
    """Survey one partition's complete rows."""
    if not len(frame.index):
        return Survey(frame.tally, None, {}, {})
    for expression, learnt in states.items():
        if uses_other_rows(expression, frame.columns, recipe.variables, learnt):
            raise ValueError(
                f"{expression.name} depends on other rows than its own, so it would differ between "
                "partitions. Use center(), scale(), poly(), group_mean() or group_center(), which "
                "learn from all rows, or compute it as a column."
            )
    reading = read(recipe.formula, frame, recipe.variables, states)
    values = {e: reading.results[e].column.values for e in reading.seen.levels}
    categories = {e: v.dtype for e, v in values.items() if isinstance(v, pd.Categorical)}
    return Survey(
        frame.tally,
        reading.seen,
        categories,
        partial_typical(recipe.formula, frame.columns, reading.factors, recipe.variables),
    )


def merged(formula: Formula, surveys: Sequence[Survey]) -> Survey:
    """The survey of several sets of partitions together."""
    tally = Tally.sum([part.tally for part in surveys])
    full = [part for part in surveys if part.seen is not None]
    seen = [part.seen for part in surveys if part.seen is not None]
    if not full:
        return Survey(tally, None, {}, {})
    for expression, (shape, _) in seen[0].shapes.items():
        if any(
            isinstance(part.shapes[expression][0], int) != isinstance(shape, int) for part in seen
        ):
            raise ValueError(
                f"{expression.name!r} is numeric in some partitions and not in others. "
                "Give the column one type, for instance with read_csv's dtype=."
            )
    zones = _common_zones([part.zones for part in seen])
    categories = {
        e: _union([part.categories[e] for part in full if e in part.categories])
        for e in full[0].categories
    }
    levels = {
        e: _levels(e, [part.levels[e] for part in seen], categories.get(e)) for e in seen[0].levels
    }
    shapes = {
        e: (shape if isinstance(shape, int) else levels[e], contrast)
        for e, (shape, contrast) in seen[0].shapes.items()
    }
    groups = {
        name: _combinations(
            [part.groups[name] for part in seen], [levels[e].rename(e.name) for e in parts]
        )
        for name, parts in formula.factors.items()
    }
    typical = {
        name: merged_typical([part.typical[name] for part in full]) for name in full[0].typical
    }
    whole = ObservedLevels(shapes, levels, groups, seen[0].text, zones)
    return Survey(tally, whole, categories, typical)


def _common_zones(each: list[Zones]) -> Zones:
    first, *others = map(plain_zones, each)
    for other in others:
        for name in first.keys() & other.keys():
            # UTC goes by its name in some libraries, and by its offset in others.
            if first[name] != other[name] and {first[name], other[name]} != {"UTC", 0}:
                raise ValueError(
                    f"Column {name!r} is in different time zones in different partitions. "
                    "Put them in one with .dt.tz_convert or .dt.tz_localize."
                )
    return each[0]


def _union(kinds: list[pd.CategoricalDtype]) -> pd.CategoricalDtype:
    """All partitions' categories: sorted if each one's are, or else in order of appearance."""
    each = [kind.categories for kind in kinds]
    if all(index.equals(each[0]) for index in each):
        return kinds[0]
    whole = each[0].append(each[1:]).unique()
    plain = not kinds[0].ordered and all(index.is_monotonic_increasing for index in each)
    return pd.CategoricalDtype(whole.sort_values() if plain else whole, kinds[0].ordered)


def _levels(
    expression: Expression, each: list[pd.Index], kind: pd.CategoricalDtype | None
) -> pd.Index:
    if len({index.dtype.kind in "iufb" for index in each}) > 1:
        raise ValueError(
            f"The labels of {expression.name!r} are numbers in some partitions and not in others. "
            "Give the column one type, for instance with read_csv's dtype=."
        )
    # Signed and unsigned integers together would become floats, and lose digits.
    exact = {"i", "u"} <= {index.dtype.kind for index in each}
    used = (
        each[0]
        .astype(object if exact else each[0].dtype)
        .append([index.astype(object) if exact else index for index in each[1:]])
    )
    if kind is None:
        return labels.encode(used.to_numpy() if isinstance(used.dtype, np.dtype) else used.array)[1]
    categories = kind.categories
    return categories[np.bincount(categories.get_indexer(used), minlength=len(categories)) > 0]


def _combinations(each: list[pd.Index], parts: list[pd.Index]) -> pd.Index:
    if len(parts) == 1:
        return parts[0]
    codes = [
        np.concatenate([levels.get_indexer(index.levels[i])[index.codes[i]] for index in each])
        for i, levels in enumerate(parts)
    ]
    return labels.combinations(list(zip(codes, parts, strict=True)))[1]
