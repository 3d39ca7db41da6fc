"""Evaluating a whole formula on some complete rows, with the levels that those rows have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.formula import labels, response
from mlmshrink.formula.evaluate import Value, evaluate
from mlmshrink.formula.frame import Frame, squarable
from mlmshrink.formula.locality import learn_expression
from mlmshrink.formula.parse import Expression, Formula
from mlmshrink.formula.summaries import TransformStates
from mlmshrink.formula.times import zone_of
from mlmshrink.zones import Zones

Encoded = tuple[Ints, pd.Index]
States = dict[Expression, TransformStates]


class ObservedLevels(NamedTuple):
    """The levels and widths that some rows give a formula's expressions.

    Attributes
    ----------
    shapes
        Each predictor's levels or width, and its contrast. A response's labels are here too.
    levels
        The levels of each expression that is categorical or groups the rows.
    groups
        The levels of each grouping factor.
    text
        The predictors that are bare columns of text.
    zones
        The time zone of each column of dates.
    """

    shapes: dict[Expression, tuple[int | pd.Index, Any]]
    levels: dict[Expression, pd.Index]
    groups: dict[str, pd.Index]
    text: list[Expression]
    zones: Zones


@dataclass(frozen=True)
class Reading:
    """Each expression's result, the numbers or codes that go into `Rows`, and the levels."""

    results: dict[Expression, Value]
    values: dict[str, Any]
    codes: dict[str, Ints]
    factors: dict[Expression, Encoded]
    seen: ObservedLevels


def read(
    formula: Formula, frame: Frame, variables: Mapping[str, Any], states: States,
    reader: response.Reader = response.numbers, *, learn: bool = False,
) -> Reading:  # fmt: skip
    """Evaluate and encode each expression of a formula on a frame's rows.

    With ``learn`` these are all the rows of a fit, and the empty ``states`` are filled.
    """
    results = {}
    for e in formula.expressions:
        # The response is never evaluated on new rows.
        run = learn_expression if learn and e is not formula.response else evaluate
        results[e] = run(e, frame.columns, variables, states[e])
    predictors = formula.predictors
    categorical = [e for e in predictors if not results[e].is_numeric]
    for expression in categorical:
        _refuse_dates(expression, results[expression])
    encoded = {e: _encode(e, results[e]) for e in dict.fromkeys(categorical + formula.groupings)}

    values: dict[Expression, Any] = {
        e: encoded[e][0] if e in categorical else squarable(e, results[e]) for e in predictors
    }
    if formula.response in predictors:
        raise ValueError(
            f"The response {formula.response.name} is also a predictor. Remove it there."
        )
    shapes = {
        e: (encoded[e][1] if e in categorical else len(values[e]), results[e].contrast)
        for e in predictors
    }
    values[formula.response], outcomes = reader(formula.response, results[formula.response])
    values |= {e: response.one_number(e, results[e], "The offset") for e in formula.all_offsets}
    if outcomes is not None:
        shapes[formula.response] = outcomes, None

    codes, groups = {}, {}
    for name, parts in formula.factors.items():
        if name in formula.memberships:
            continue
        named = [(encoded[e][0], encoded[e][1].copy(name=e.name)) for e in parts]
        codes[name], groups[name] = labels.combinations(named)
    text = [e for e in categorical if e.column is not None and results[e].column.kind == "text"]
    zones: Zones = {}
    for name in frame.columns:
        if frame.columns[name].dated:
            zones |= zone_of(name, frame.columns[name])
    each = {e: levels for e, (_, levels) in encoded.items()}
    seen = ObservedLevels(shapes, each, groups, text, zones)
    factors = {e: encoded[e] for e in categorical}
    return Reading(results, {e.code: value for e, value in values.items()}, codes, factors, seen)


def _refuse_dates(expression: Expression, value: Value) -> None:
    if value.column.kind == "date":
        name = expression.name
        raise ValueError(
            f"{name!r} holds dates or times, which have no unit in a formula. Convert it to a "
            f"number, such as days: (data[{name!r}] - start) / pd.Timedelta(days=1). "
            f"For one level per date, write C({name})."
        )


def _encode(expression: Expression, value: Value) -> Encoded:
    column = value.column
    if expression.column is None and (column.values.ndim != 1 or column.missing.any()):
        raise ValueError(f"{expression.name} must give one label for each row, with no gaps.")
    codes, levels = column.encode()
    if levels.dtype.kind == "f" and np.isinf(levels).any():
        raise ValueError(f"{expression.name} has infinite values. Drop or replace those rows.")
    return codes, levels
