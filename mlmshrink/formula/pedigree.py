"""A table of individuals and their parents, as the covariance between a factor's levels."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.engine.related.pedigree import Ancestry, parents_first
from mlmshrink.formula import labels
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples, warn

# What pedigree files have for an unknown parent, unless an individual has a row under that label.
_UNKNOWN = r"(0+|-\d+)(\.0)?|[-.*?]*|#?n/?a|<na>|nan|null|none|unk|unknown"


class Pedigree:
    """The additive relationships between individuals, for ``level_cov=``.

    Parameters
    ----------
    table : table
        A row for each individual, in any order. A parent without a row is taken as a founder. An
        unknown parent is a missing value, zero, a negative number, or text such as ``""``,
        ``"."``, ``"*"`` or ``"NA"``, unless an individual has a row under that label.
    id, sire, dam : str
        The columns of the individual and of its parents.
    selfing : bool, optional
        Whether an individual may be both a sire and a dam, as in plants. By default that is taken
        for a mistake, unless some row has one individual as both of its parents.

    Examples
    --------
    >>> import mlmshrink as mlm
    >>> table = {"id": ["c", "d", "e"], "sire": ["a", "a", "c"], "dam": ["b", "b", "d"]}
    >>> print(mlm.Pedigree(table).inbreeding["e"])
    0.25
    """

    def __init__(
        self, table: Any, id: str = "id", sire: str = "sire", dam: str = "dam",
        *, selfing: bool | None = None,
    ) -> None:  # fmt: skip
        self._levels, own, parents = _read(Table(table), [id, sire, dam])
        if (repeated := np.bincount(own) > 1).any():
            raise ValueError(
                f"The pedigree has several rows for {self._named(np.flatnonzero(repeated))} in "
                f"{id!r}. Keep one row for each individual."
            )
        by_level = np.full((2, len(self._levels)), -1)
        by_level[:, own] = parents
        if len(order := parents_first(by_level)) < len(self._levels):
            raise ValueError(
                f"The pedigree has a loop: each of {self._named(_loop(by_level, order))} is its "
                "own ancestor. Correct their parents."
            )
        if selfing is None:
            selfed = np.unique(parents[0, (parents[0] == parents[1]) & (parents[0] >= 0)])
            selfing = bool(len(selfed))
            if len(selfed) == 1 and selfed[0] not in own and (parents >= 0).all():
                warn(
                    f"The pedigree has {self._named(selfed)} as a selfed founder. If that means "
                    "an unknown parent, replace it with a missing value. If not, pass selfing=True."
                )
        both = np.intersect1d(*parents)
        if not selfing and len(both := both[both >= 0]):
            raise ValueError(
                f"The pedigree has {self._named(both)} in both {sire!r} and {dam!r}. Correct that, "
                "or pass selfing=True if an individual can be both, as in plants."
            )
        self._ancestry = Ancestry.of(by_level, order)

    @property
    def inbreeding(self) -> pd.Series:
        """Each individual's coefficient of inbreeding."""
        return pd.Series(self._ancestry.inbreeding, self._levels.copy(), name="F", copy=True)

    def __repr__(self) -> str:
        return f"<Pedigree of {len(self._levels):,} individuals>"

    def _named(self, numbers: Ints) -> str:
        return examples(self._levels[numbers].tolist())


def _read(table: Table, names: list[str]) -> tuple[pd.Index, Ints, Ints]:
    """All individuals, each row's, and each row's parents."""
    for name in names:
        if name not in table:
            raise ValueError(f"Pedigree: {unknown_column(str(name), table.names)}")
    if len(set(names)) < 3:
        raise ValueError(f"id, sire and dam must be three different columns, not {names}.")
    if not len(table) or table.column(names[0]).missing.any():
        raise ValueError(f"The pedigree needs rows, each with its individual in {names[0]!r}.")
    parts: dict[str, tuple[Ints, pd.Index]] = {}
    for name in names:
        column, codes = table.column(name), np.full(len(table), -1)
        if column.missing.all():
            continue
        codes[~column.missing], levels = column.take(~column.missing).encode()
        if parts:
            codes, levels = _known_parents(codes, levels, parts[names[0]][1])
        parts[name] = codes, levels
    each = {name: levels for name, (_, levels) in parts.items() if len(levels)}
    everyone = labels.union("the pedigree", each)
    found = np.full((3, len(table)), -1)
    for name, levels in each.items():
        found[names.index(name)] = np.append(everyone.get_indexer(levels), -1)[parts[name][0]]
    return everyone.rename(names[0]), found[0], found[1:]


def _known_parents(codes: Ints, levels: pd.Index, ids: pd.Index) -> tuple[Ints, pd.Index]:
    """A column of parents without its codes for an unknown one."""
    numeric = ids.dtype.kind in "iuf"
    if levels.dtype.kind in "iuf":
        unknown = levels <= 0
    else:
        unknown = levels.astype(str).str.strip().str.fullmatch(_UNKNOWN, case=False)
        numbers = pd.to_numeric(levels.where(~unknown, "0"), errors="coerce") if numeric else None
        if numbers is not None and not numbers.hasnans:
            # It is only such codes that made text of the numbers.
            levels = pd.Index(numbers).where(~unknown, ids.min() - 1)
    known = ~unknown | levels.isin(ids)
    return np.append(np.where(known, known.cumsum() - 1, -1), -1)[codes], levels[known]


def _loop(parents: Ints, ordered: Ints) -> Ints:
    """One loop. Whoever cannot be ordered has such a parent, so going up must come round."""
    stuck = np.append(np.ones(parents.shape[1], bool), False)
    stuck[ordered] = False
    path: dict[int, int] = {}
    animal = int(stuck.argmax())
    while animal not in path:
        path[animal] = len(path)
        animal = int(parents[stuck[parents[:, animal]].argmax(), animal])
    return np.array(list(path)[path[animal] :])
