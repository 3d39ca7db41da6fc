"""The values at which marginal means hold each column, chosen as emmeans does."""

import datetime
from collections import UserDict
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.formula.evaluate import MAKES_CATEGORIES
from mlmshrink.formula.group_means import in_average_group
from mlmshrink.formula.parse import Expression, Formula
from mlmshrink.formula.table import Column

Factors = Mapping[Expression, tuple[Ints, pd.Index]]


class Typical(NamedTuple):
    """What some rows say of a column, in a form that merges with what others say.

    Attributes
    ----------
    rule, value
        "levels": none, since they are the expression's. "smallest": by level, the column's
        smallest value. "labels": its distinct ones. "dates": their counts. "numbers": their count,
        their mean, and the distinct ones unless there are over two.
    """

    rule: str
    value: Any
    expression: Expression | None = None


class TypicalValues(UserDict[str, pd.Index]):
    """Each column's typical values, made from its summary when marginal means first need them."""

    def __init__(self, summaries: dict[str, Typical], levels: dict[Expression, pd.Index]) -> None:
        self._summaries, self._levels = summaries, levels
        # Counted dates can be as many as the rows, and must not outlast remove_data().
        if any(summary.rule == "dates" for summary in summaries.values()):
            self.data, self._summaries = self.data, {}

    @cached_property
    def data(self) -> dict[str, pd.Index]:  # type: ignore[override]
        """The values by column."""
        return {name: finished_typical(s, self._levels) for name, s in self._summaries.items()}


def partial_typical(
    formula: Formula, columns: Mapping[str, Column], factors: Factors, variables: Container[str]
) -> dict[str, Typical]:
    """Summarise each column of the fixed part. ``factors`` has the categorical expressions."""
    fixed = [e for each in formula.each for term in each.fixed for e in term]
    expressions = list(dict.fromkeys([*fixed, *formula.all_offsets]))
    used = {e: in_average_group(e, variables).columns for e in expressions}
    covariates = {name for e in expressions if e not in factors for name in used[e].values()}
    known: dict[str, Typical] = {}
    for expression in (e for e in expressions if e in factors and len(e.columns) == 1):
        ((alias, name),), (codes, levels) = expression.columns.items(), factors[expression]
        wrapped = MAKES_CATEGORIES.match(expression.code)
        if expression.column is not None or (wrapped and (wrapped[1] or "")[:-1] == alias):
            known[name] = Typical("levels", None, expression)
        elif columns[name].kind in ("number", "date") and (wrapped or name not in covariates):
            smallest = pd.Series(columns[name].values).groupby(codes).min().set_axis(levels)
            known.setdefault(name, Typical("smallest", smallest, expression))
    names = dict.fromkeys(name for e in expressions for name in used[e].values())
    return {name: known[name] if name in known else _summary(columns[name]) for name in names}


def _summary(column: Column) -> Typical:
    values = column.values
    if column.kind == "date":
        return Typical("dates", pd.Series(values).value_counts())
    if column.kind != "number":
        return Typical("labels", column.encode()[1])
    ends = None
    if len(set(values[:20].tolist())) <= 2:
        low, high = values.min(), values.max()
        if ((values == low) | (values == high)).all():
            ends = np.array(sorted({low, high}))
    return Typical("numbers", (len(values), values.mean(), ends))


def merged_typical(parts: Sequence[Typical]) -> Typical:
    """Merge one column's summaries from several sets of rows."""
    rule, values = parts[0].rule, [part.value for part in parts]
    if rule in ("smallest", "dates"):
        by_label = pd.concat(values).groupby(level=0, sort=False)
        return parts[0]._replace(value=by_label.sum() if rule == "dates" else by_label.min())
    if rule == "labels":
        return Typical(rule, values[0].append(values[1:]).unique().sort_values())
    if rule == "numbers":
        counts, means, each = zip(*values, strict=True)
        ends = None if any(part is None for part in each) else np.unique(np.concatenate(each))
        ends = None if ends is None or len(ends) > 2 else ends
        return Typical(rule, (sum(counts), np.average(means, weights=counts), ends))
    return parts[0]


def finished_typical(typical: Typical, levels: Mapping[Expression, pd.Index]) -> pd.Index:
    """A value for each level that the column makes, or else its mean."""
    rule, value, expression = typical
    if expression is not None:
        return (
            levels[expression]
            if rule == "levels"
            else pd.Index(value.array[value.index.get_indexer(levels[expression])])
        )
    if rule == "dates":
        return _typical_dates(value.sort_index())
    if rule == "numbers":
        return pd.Index(np.array([value[1]]) if value[2] is None else value[2])
    return value


def _typical_dates(counts: pd.Series) -> pd.Index:
    """The mean of counted dates, times or durations. Two values are kept, as two numbers are."""
    dates = counts.index if hasattr(counts.index, "asi8") else pd.Index(counts.index.tolist())
    if len(dates) <= 2:
        return counts.index
    if dates.dtype == object:
        return pd.Index([_mean_of_objects(dates.tolist(), counts)], counts.index.dtype)
    # From the nearest date, since a difference of over 292 years overflows in nanoseconds.
    ticks = dates.asi8.astype(float)
    offsets = np.average(ticks, weights=counts) - ticks
    step = round(offsets[nearest := np.abs(offsets).argmin()])
    shift = step if isinstance(dates, pd.PeriodIndex) else np.timedelta64(step, dates.unit)
    return pd.Index([dates[nearest] + shift])


def _mean_of_objects(dates: list[Any], counts: pd.Series) -> Any:
    """The mean of Python's dates or times of day."""
    if isinstance(dates[0], datetime.time):
        day = datetime.date(2000, 1, 1)
        return _mean_of_objects([datetime.datetime.combine(day, t) for t in dates], counts).timetz()
    days = np.average([(date - dates[0]) / datetime.timedelta(1) for date in dates], weights=counts)
    return dates[0] + datetime.timedelta(round(days) if type(dates[0]) is datetime.date else days)
