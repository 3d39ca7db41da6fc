"""The model frame: the columns that a formula uses, in the rows where all of them are present."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.formula.evaluate import Value
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.table import Column, Table
from mlmshrink.limits import MAX_MAGNITUDE
from mlmshrink.notices import examples


class Dropped(NamedTuple):
    """The positions in the table of the rows that a fit left out. Dask's are only counted."""

    missing: Ints | range
    zero_weight: Ints | range

    @property
    def positions(self) -> Ints:
        """The positions of all dropped rows, in order."""
        return np.union1d(self.missing, self.zero_weight)

    def others(self, total: int) -> Ints:
        """The positions of the fitted rows in a table of this length."""
        return np.delete(np.arange(total), self.positions)


class Tally(NamedTuple):
    """The counts of rows that were kept and dropped, and of each column's gaps."""

    kept: int
    missing: int
    zero_weight: int
    gaps: dict[str, int]

    @classmethod
    def sum(cls, tallies: Sequence["Tally"]) -> "Tally":
        """The tally of several tables together."""
        kept, missing, zero, gaps = zip(*tallies, strict=True)
        return cls(sum(kept), sum(missing), sum(zero), sum(map(Counter, gaps), Counter()))

    def require_rows(self, weights: Any) -> None:
        """Refuse a table with no row left, and say why."""
        if self.kept:
            return
        if not (total := self.missing + self.zero_weight):
            raise ValueError("The data has no rows.")
        for name, count in self.gaps.items():
            if count == total:
                raise ValueError(f"Every value of {name} is missing. Fill it in or leave it out.")
        causes = [f"{name} is missing in {count:,}" for name, count in self.gaps.items()]
        causes += [f"{_weights_name(weights)} is zero in {self.zero_weight:,}"] * bool(
            self.zero_weight
        )
        raise ValueError(f"None of the {total:,} rows can be used: {'; '.join(causes)}.")


@dataclass(frozen=True)
class Frame:
    """The columns in the complete rows, with each column's count of ``gaps`` in the others."""

    index: pd.Index
    columns: dict[str, Column]
    weights: Floats | None
    dropped: Dropped
    gaps: dict[str, int]

    @property
    def tally(self) -> Tally:
        """The counts of the rows that were kept and dropped."""
        return Tally(
            len(self.index), len(self.dropped.missing), len(self.dropped.zero_weight), self.gaps
        )


def complete_rows(names: list[str], table: Table, arrays: dict[str, Any], weights: Any) -> Frame:
    """Read the columns and drop, once, the rows with a gap or a zero weight."""
    columns = {
        name: table.outside_array(arrays[name], repr(name))
        if name in arrays
        else table.column(name)
        for name in dict.fromkeys(names)
    }
    gaps = {repr(name): column.missing for name, column in columns.items()}
    precision = None if weights is None else precision_weights(table, weights)
    if precision is not None:
        gaps[_weights_name(weights)] = np.isnan(precision)

    gaps = {name: flags for name, flags in gaps.items() if np.count_nonzero(flags)}
    if not gaps and (precision is None or precision.all()):
        return Frame(
            table.index, columns, precision, Dropped(np.zeros(0, int), np.zeros(0, int)), {}
        )
    missing = np.any([np.zeros(len(table), bool), *gaps.values()], axis=0)
    keep = ~missing if precision is None else ~missing & (precision > 0)
    return Frame(
        table.index[keep],
        {name: column.take(keep) for name, column in columns.items()},
        None if precision is None else precision[keep],
        Dropped(np.flatnonzero(missing), np.flatnonzero(~missing & ~keep)),
        {name: int(flags.sum()) for name, flags in gaps.items()},
    )


def finite_numbers(expression: Expression, value: Value) -> Floats:
    """A numeric value as columns × rows, unless some of it is infinite or undefined."""
    numbers = value.numbers
    if not np.isfinite(numbers).all():
        bad = ~np.isfinite(numbers).all(axis=0)
        what = "infinite" if np.isinf(numbers).any() else "undefined (NaN)"
        remedy = "Drop or replace them."
        if expression.column is None:
            remedy = (
                f"Check {examples(expression.columns.values())} for values that the transform "
                "cannot take, and drop those rows or change the transform."
            )
        raise ValueError(f"{expression.name} is {what} in {bad.sum():,} of the rows. {remedy}")
    return numbers


def squarable(expression: Expression, value: Value) -> Floats:
    """A numeric value as columns × rows, unless its squares would overflow or vanish."""
    numbers = value.numbers
    largest = max(numbers.max(), -numbers.min())
    if largest != 0 and not 1 / MAX_MAGNITUDE <= largest <= MAX_MAGNITUDE:
        finite_numbers(expression, value)
        raise ValueError(
            f"{expression.name} reaches {largest:.3g}, which is too large or too small to compute "
            f"with. Rescale it to between {1 / MAX_MAGNITUDE:.0e} and {MAX_MAGNITUDE:.0e}."
        )
    return numbers


def _weights_name(weights: Any) -> str:
    return f"the weights column {weights!r}" if isinstance(weights, str) else "weights"


def precision_weights(table: Table, weights: Any) -> Floats:
    """Weights from a column's name or an array, with NaN where one is missing."""
    name = _weights_name(weights)
    if not isinstance(weights, str):
        column = table.outside_array(weights, name)
    elif weights in table.names:
        column = table.column(weights)
    else:
        raise ValueError(f"weights: {unknown_column(weights, table.names)}")
    if column.kind not in ("number", "boolean"):
        raise ValueError(f"Numbers are needed in {name}, which is of the kind {column.kind!r}.")
    values = pd.Series(column.values).to_numpy(dtype=float, na_value=np.nan)
    for problem, flags in (("negative", values < 0), ("infinite", np.isinf(values))):
        if flags.any():
            raise ValueError(
                f"There are {flags.sum():,} {problem} values in {name}. Weights are precisions: "
                "make them finite and positive, or zero to drop a row."
            )
    return values
