"""Reading the series and the visits that a correlation structure names, and checking them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints, series_order
from mlmshrink.formula import labels
from mlmshrink.formula.frame import Frame
from mlmshrink.limits import MAX_VISITS
from mlmshrink.notices import examples, level_text

# Each row's code, and the levels under their column's name.
Factor = tuple[Ints, pd.Index]


class Placed(NamedTuple):
    """What a structure makes of the rows.

    Attributes
    ----------
    learnt
        Its fields of `Residuals`.
    places, series
        Each row's, with places as coordinates × rows.
    shown
        The factors that label its table of covariances, with the visit last.
    strata, variances
        The factors that it gives variances of their own, and variances that it knows.
    """

    learnt: dict[str, Any]
    places: Floats
    series: Ints
    shown: Sequence[Factor] = ()
    strata: Sequence[Factor] = ()
    variances: Floats | None = None


def listed(names: Any) -> list[Any]:
    """An argument that takes no column, one or several."""
    return list(names) if isinstance(names, list | tuple) else [names] * (names is not None)


def encoded(frame: Frame, name: str) -> Factor:
    """A column as a factor."""
    codes, levels = frame.columns[name].encode()
    labels.question_labels(name, levels)
    return codes, levels.rename(name)


def varies_within(inner: Ints, outer: Ints) -> Ints:
    """The rows whose ``inner`` code is not that of the last row with their ``outer`` one."""
    last = np.empty(outer.max() + 1, int)
    last[outer] = inner
    return np.flatnonzero(last[outer] != inner)


class SeriesReader:
    """The series that some columns identify, of which one must have two rows."""

    def __init__(self, frame: Frame, within: Any) -> None:
        self._frame, self._within = frame, listed(within)
        self.codes, self.levels = np.zeros(len(frame.index), int), None
        if self._within:
            self.codes, self.levels = labels.combinations(list(map(self.encode, self._within)))
        if self.codes.max() + 1 == len(self.codes):
            raise ValueError(
                f"No series of {examples(self._within)} has two rows, so there is no correlation "
                "to estimate. within= names what is measured repeatedly, such as the subject."
            )

    def encode(self, name: str) -> Factor:
        """A column as a factor."""
        return encoded(self._frame, name)

    def placed(
        self, learnt: dict[str, Any], settings: dict[str, Any], places: Any, shown: list[Factor]
    ) -> Placed:
        """These series, with each row's place in its own."""
        learnt = learnt | {"settings": settings, "series": self.levels}
        return Placed(learnt, np.atleast_2d(np.asarray(places, float)), self.codes, shown)

    def coordinate(self, name: str) -> Floats:
        """A column of finite numbers."""
        column = self._frame.columns[name]
        if (
            column.kind != "number"
            or not np.isfinite(values := np.asarray(column.values, float)).all()
        ):
            raise ValueError(f"The coordinate {name!r} must be finite numbers. Convert it.")
        return values

    def constant(self, name: str) -> Factor:
        """A factor that has one level in each series."""
        codes, levels = self.encode(name)
        if len(rows := varies_within(codes, self.codes)):
            raise ValueError(
                f"by={name!r} changes within the series{self._name(rows[0])}. It must be constant "
                "in each, as an arm is. Use variance_by= for what is not."
            )
        return codes, levels

    def visits(self, name: str) -> Factor:
        """Few visits, with at most one row of each series at each."""
        codes, levels = self.encode(name)
        if len(levels) > MAX_VISITS:
            raise ValueError(
                f"{name!r} has {len(levels):,} different values, and this structure takes up to "
                f"{MAX_VISITS} visits. Name the planned visit instead of the time, or use AR1."
            )
        self.successive(name, codes)
        return codes, levels

    def ordered_visits(self, name: str, structure: str) -> Factor:
        """Visits whose order is known."""
        column = self._frame.columns[name]
        if column.kind == "text" or (column.kind == "category" and not column.values.ordered):
            raise ValueError(
                f"The time {name!r} must be numbers or dates, or an ordered Categorical, since "
                f"{structure} needs the order of the visits and 'Week 10' sorts before 'Week 2'. "
                f"Convert it with pd.Categorical(data[{name!r}], [...], ordered=True)."
            )
        return self.encode(name)

    def few_visits(self, name: str) -> list[Factor]:
        """The visits for a table, if they are few."""
        column = self._frame.columns[name]
        if len(pd.unique(column.values[: 20 * MAX_VISITS])) > MAX_VISITS:
            return []
        codes, levels = column.encode()
        return [(codes, levels.rename(name))] * (len(levels) <= MAX_VISITS)

    def successive(self, name: str, times: Any, noise: float = 0.0) -> tuple[Floats, Floats]:
        """The earlier and the later time of successive rows, which differ by more than noise."""
        order = series_order(times, self.codes)
        times, follows = times[order], np.diff(self.codes[order]) == 0
        self.refuse_repeats([name], order[1:][follows & (np.diff(times) <= noise)])
        return times[:-1][follows], times[1:][follows]

    def refuse_repeats(self, names: list[str], rows: Ints) -> None:
        """Refuse any rows that are at the place of another in their series."""
        if len(rows):
            place = ", ".join(f"{n} = {self._frame.columns[n].values[rows[0]]}" for n in names)
            raise ValueError(
                f"The series{self._name(rows[0])} has two rows at {place}, and {len(rows):,} in "
                "all repeat another's place. Average them, or add the column that tells them apart "
                "to within=."
            )

    def seen_together(self, visits: Ints) -> Floats:
        """For each pair of visits, the number of series that have both."""
        present = np.zeros((self.codes.max() + 1, visits.max() + 1))
        present[self.codes, visits] = 1
        return present.T @ present

    def _name(self, row: int) -> str:
        if self.levels is None:
            return ""
        return f" {level_text(self.levels[self.codes[row]])!r} of {examples(self._within)}"
