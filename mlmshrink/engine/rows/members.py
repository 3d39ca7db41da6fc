"""The levels of rows that belong to several of one factor."""

from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from mlmshrink.arrays import Floats, Ints

# What a touch takes of the columns that were given: their number, and each row's share.
Shares = list[tuple[int, Floats | float]]


class Members:
    """It takes the place of a factor's codes. Whatever reads it as one level a row is refused.

    Attributes
    ----------
    codes, shares
        Memberships × rows. A row's levels ascend, and after its last, that one is repeated with
        shares of zero. The levels that a fit has not seen have negative codes.
    """

    def __init__(self, name: str, codes: Ints, shares: Floats) -> None:
        self.name, self.codes, self.shares = name, codes, shares

    @classmethod
    def of(cls, name: str, codes: Ints, shares: Floats) -> "Members":
        """Sort any memberships, and add up the shares of a level that a row names twice."""
        shares = shares.copy()
        for later in range(1, len(codes)):
            for earlier in range(later):
                same = codes[earlier] == codes[later]
                shares[earlier] += shares[later] * same
                shares[later, same] = 0
        order = np.argsort(np.where(shares != 0, codes, np.iinfo(int).max), axis=0, kind="stable")
        codes, shares = np.take_along_axis(codes, order, 0), np.take_along_axis(shares, order, 0)
        for later in range(1, len(codes)):
            codes[later] = np.where(shares[later] != 0, codes[later], codes[later - 1])
        return cls(name, codes, shares)

    def take(self, rows: Any) -> "Members":
        """Those of some rows."""
        return Members(self.name, self.codes[:, rows], self.shares[:, rows])

    __getitem__ = take

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            f"This needs each row to be in one level of a factor, and in {self.name!r} a row has "
            "several. Name another factor if there is one, or use ranef() or shrinkage()."
        )

    __lt__ = __ge__ = __eq__ = __ne__ = __iter__ = astype = max = __array__
    __hash__ = None  # type: ignore[assignment]


def touches(levels: Ints | Members) -> list[tuple[Ints, Floats | float]]:
    """Each of the levels that a factor gives a row, with its share."""
    if not isinstance(levels, Members):
        return [(levels, 1.0)]
    count = max(int(levels.shares.any(axis=1).sum()), 1)
    return list(zip(levels.codes[:count], levels.shares[:count], strict=True))


def sorted_touches(
    factors: Sequence[int], codes: Sequence[Ints | Members], shared: Collection[int]
) -> tuple[list[int], list[Ints], list[Shares]]:
    """The factor, levels and shares of touches whose levels ascend within each factor.

    Whitening a row's several levels gives them in any order, and some of them more than once.
    """
    found: list[tuple[int, Ints, Shares]] = []
    for f in dict.fromkeys(factors):
        given = [(n, *t) for n, own in enumerate(codes) if factors[n] == f for t in touches(own)]
        if f not in shared or factors.count(f) == 1:
            found += [(f, levels, [(n, shares)]) for n, levels, shares in given]
            continue
        stacked = np.array([levels for _, levels, _ in given], int)
        for levels, used in touches(Members.of("", stacked, np.ones(stacked.shape))):
            found.append((f, levels, [(n, w * (c == levels) * (used != 0)) for n, c, w in given]))
    return [f for f, _, _ in found], [c for _, c, _ in found], [s for _, _, s in found]


def level_totals(levels: Ints | Members, count: int, weights: Floats | None = None) -> Floats:
    """The rows in each level, or the sum of their weights."""
    totals = np.zeros(count)
    for codes, shares in touches(levels):
        each = np.ones(len(codes)) if weights is None else weights
        totals += np.bincount(codes, each * (shares != 0), count)
    return totals


def renumbered(levels: Any, numbers: Ints) -> Any:
    """Codes or members, with these numbers in place of the levels' own."""
    if isinstance(levels, Members):
        return Members.of(levels.name, numbers[levels.codes], levels.shares)
    return numbers[levels]
