"""Turning labels into codes, and noticing labels that are probably mistakes."""

import re
from collections import defaultdict
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints, rank_keys
from mlmshrink.notices import examples, warn

# Bare text with at least this many values, most of them numbers, was meant as numbers.
_MANY = 10
_NUMBER = re.compile(
    r"\s*[(<>~]?[-+−]?[$€£]?\s*[-+−]?[.,]?\d[\d.,'’\s]*(e[-+]?\d+)?\s*[%$€£)]?\s*", re.I
)
_DECIMAL = re.compile(r"\d[.,]\d")
# Leading zeros, a whole number's ".0", midnight and a time zone.
_DECORATION = r"^0+|\.0$|( 00:00:00)?[+-]\d\d:\d\d$| 00:00:00$"
_GAP_MARKERS = {"", ".", "-", "--", "?", "n/a", "#n/a", "na", "nan", "null"}


def encode(values: Any) -> tuple[Ints, pd.Index]:
    """Codes for values with no gaps, and the levels in use, in sorted or category order."""
    if isinstance(values, pd.Categorical):
        used, codes = rank_keys(values.codes.astype(int), len(values.categories))
        return codes, values.categories.take(used)
    if values.dtype == np.int64:
        lowest = int(values.min())
        if (bound := int(values.max()) - lowest + 1) <= 4 * len(values):
            used, codes = rank_keys(values - lowest if lowest else values, bound)
            return codes, pd.Index(used + lowest, copy=False)
    codes, levels = pd.factorize(values, sort=True)
    return codes, pd.Index(levels)


def look_up(values: Any, levels: pd.Index) -> Ints:
    """Codes in known levels, with -1 for anything else."""
    if isinstance(values, pd.Categorical):
        return np.append(look_up(values.categories, levels), -1)[values.codes]
    # Arrow's and Polars' dates are read as timestamps, and are the same labels as Python's.
    if values.dtype.kind == "M" and levels.inferred_type == "date":
        levels = pd.Index(np.asarray(levels, "M8[us]"))
    elif levels.dtype.kind == "M" and pd.api.types.infer_dtype(values) == "date":
        values = np.asarray(values, "M8[us]")
    return np.asarray(levels.get_indexer(values))


def as_list(levels: pd.Index) -> list[Any]:
    """The labels as Python's objects. ``tolist`` takes twice the calls on Arrow's text."""
    return list(levels.to_numpy(object))


def refuse_numbers_as_text(name: str, levels: pd.Index) -> None:
    """Refuse, or with few values question, a bare text column that looks like numbers."""
    labels = [str(label) for label in as_list(levels)]
    numbers = [label for label in labels if _NUMBER.fullmatch(label)]
    if 2 * len(numbers) <= len(labels):
        return
    unreadable = np.isnan(pd.to_numeric(pd.Series(labels), errors="coerce").to_numpy(float))
    culprits = sorted(
        np.array(labels, object)[unreadable], key=lambda v: bool(_NUMBER.fullmatch(v))
    )
    message = (
        f"Column {name!r} is text, but {len(numbers):,} of its {len(labels):,} values look like "
        f"numbers (see {examples(culprits or labels, 3)}). Read it as numbers, for instance with "
        f"read_csv's decimal=, thousands= or na_values=, or write C({name}) if they are categories."
    )
    if len(labels) >= _MANY:
        raise ValueError(message)
    if any(_DECIMAL.search(label) for label in numbers):
        warn(message)


def question_labels(name: str, levels: pd.Index) -> None:
    """Warn of labels that differ only in case or surrounding spaces, or that mark a gap."""
    if levels.dtype.kind not in "OU":
        return
    labels = as_list(levels)
    plain = [normalize("NFKC", str(label)).strip().casefold() for label in labels]
    distinct = set(plain)
    if len(distinct) < len(labels):
        alike = defaultdict(list)
        for key, label in zip(plain, labels, strict=True):
            alike[key].append(label)
        twins = [tuple(group) for group in alike.values() if len(group) > 1]
        warn(
            f"{name!r} has labels that differ only in case or surrounding spaces: "
            f"{examples(twins)}. Each is a level of its own; if they mean the same, "
            "clean them with .astype(str).str.strip().str.lower()."
        )
    if gaps := distinct & _GAP_MARKERS - ({"-", "--"} if "+" in distinct else set()):
        markers = [label for key, label in zip(plain, labels, strict=True) if key in gaps]
        warn(
            f"{name!r} has labels that look like missing values: {examples(markers)}. "
            "Each is a level of its own; replace them with None to drop those rows."
        )


def combinations(parts: list[tuple[Ints, pd.Index]]) -> tuple[Ints, pd.Index]:
    """Codes and levels for the combinations that occur, of some parts' codes and named levels."""
    codes, levels = parts[0]
    if len(parts) == 1:
        return codes, levels
    part_codes: list[Ints] = [np.arange(len(levels))]
    for inner_codes, inner_levels in parts[1:]:
        count = len(inner_levels)
        used, codes = rank_keys(codes * count + inner_codes, len(part_codes[0]) * count)
        part_codes = [*(outer[used // count] for outer in part_codes), used % count]
    each = [levels for _, levels in parts]
    names = [levels.name for levels in each]
    return codes, pd.MultiIndex(each, part_codes, names=names, verify_integrity=False)


def union(what: str, each: dict[str, pd.Index]) -> pd.Index:
    """The sorted levels of several columns. A gap may have made whole numbers floats."""
    numeric = [name for name, levels in each.items() if levels.dtype.kind in "iuf"]
    if 0 < len(numeric) < len(each):
        raise ValueError(
            f"The columns of {what} must have labels of one type, but only {examples(numeric)} "
            "has numbers. Convert them."
        )
    whole = [
        levels.astype(int) if levels.dtype.kind == "f" and (levels % 1 == 0).all() else levels
        for levels in each.values()
    ]
    return pd.Index(pd.factorize(whole[0].append(whole[1:]), sort=True)[1] if whole else [])


def refuse_other_type(
    what: str, new: pd.Index, levels: pd.Index, where: str = "in the fit"
) -> None:
    """Ids read as text in one table and as numbers or dates in the other would all count as new."""

    def loosely(index: pd.Index) -> pd.Index:
        return index.astype(str).str.replace(_DECORATION, "", regex=True)

    alike = new.inferred_type == levels.inferred_type and getattr(new, "tz", 0) == getattr(
        levels, "tz", 0
    )
    if not alike and loosely(new).isin(loosely(levels)).any():
        raise ValueError(
            f"The labels of {what} have another type here ({examples(new.tolist(), 2)}) than "
            f"{where} ({examples(levels.tolist(), 2)}). Convert them."
        )
