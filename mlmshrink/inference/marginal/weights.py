"""The weights of the usual contrasts among a factor's levels, and of the user's own."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mlmshrink.arrays import Ints
from mlmshrink.notices import examples

METHODS = ("pairwise", "control", "consecutive", "polynomial")
_DEGREES = ("linear", "quadratic", "cubic", "quartic", "degree 5", "degree 6")


class Contrasts(NamedTuple):
    """Some contrasts' names, and their weights as contrasts × levels."""

    names: list[str]
    weights: sparse.csr_array


def contrasts_of(method: Any, levels: pd.DataFrame, control: Any, sign: str) -> Contrasts:
    """Those of the levels in a table's rows. ``sign`` stands between the two of a comparison."""
    if isinstance(method, Mapping | pd.DataFrame | pd.Series):
        return _given(method, levels)
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(
            f"method must be one of {METHODS}, or weights by name such as "
            f"{{'a - b': [1, -1, 0]}}, not {method!r:.60}."
        )
    if method == "polynomial":
        weights = _polynomials(len(levels))
        return Contrasts(list(_DEGREES[: len(weights)]), sparse.csr_array(np.array(weights, float)))
    every = np.arange(len(levels))
    first: Ints
    second: Ints
    if method == "pairwise":
        first, second = np.triu_indices(len(levels), 1)
    elif method == "consecutive":
        first, second = every[1:], every[:-1]
    else:
        place = 0 if control is None else _position(levels, control)
        first, second = np.delete(every, place), np.full(len(levels) - 1, place)
    texts = [" ".join(map(str, level)) for level in levels.itertuples(index=False)]
    names = [f"{texts[i]} {sign} {texts[j]}" for i, j in zip(first, second, strict=True)]
    identity = sparse.eye_array(len(levels), format="csr")
    return Contrasts(names, identity[first] - identity[second])


def _position(levels: pd.DataFrame, level: Any) -> int:
    """A level is a tuple for several columns, or the last one's value if that is enough."""
    whole, last = list(levels.itertuples(index=False, name=None)), levels.iloc[:, -1].tolist()
    known = last if len(set(last)) == len(last) else whole
    for options in (known, whole):
        if level in options:
            return options.index(level)
    raise ValueError(
        f"{level!r} is not a level of {':'.join(levels)}. Choose from {examples(known, 12)}."
    )


def _given(method: Any, levels: pd.DataFrame) -> Contrasts:
    """By name, a weight for each level or some weights by level. Bare weights are one contrast."""
    named = dict(method.items())
    if not any(map(pd.api.types.is_list_like, named.values())):
        named = {"contrast": named}
    weights = np.zeros((len(named), len(levels)))
    for row, (name, given) in zip(weights, named.items(), strict=True):
        by_level = isinstance(given, Mapping) or (
            isinstance(given, pd.Series) and not isinstance(given.index, pd.RangeIndex)
        )
        pairs = dict(given.items()) if by_level else {}
        places = [_position(levels, level) for level in pairs] if by_level else range(len(row))
        numbers = pd.to_numeric(pd.Series([*pairs.values()] if by_level else given), "coerce")
        if len(numbers) != len(places) or not np.isfinite(numbers).all() or not numbers.any():
            raise ValueError(
                f"The contrast {name!r} needs a number for each of the {len(levels):,} levels of "
                f"{':'.join(levels)}, or a dict of numbers by level, and not all zero."
            )
        row[places] = numbers
    return Contrasts(list(map(str, named)), sparse.csr_array(weights))


def _polynomials(count: int) -> Sequence[Sequence[int]]:
    """Orthogonal polynomials at equal steps, in their smallest whole numbers."""
    steps, found = np.array(range(count), object), [np.ones(count, object)]
    for _ in _DEGREES[: count - 1]:
        row = steps * found[-1]
        for lower in found:
            row = row - lower * Fraction(row @ lower) / (lower @ lower)
        whole = [int(value * math.lcm(*(entry.denominator for entry in row))) for value in row]
        found.append(np.array(whole, object) // math.gcd(*whole))
    return [row.tolist() for row in found[1:]]
