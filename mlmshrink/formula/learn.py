"""Learning a design from a formula and its training data, and refusing data that is unfit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.formula import labels, response
from mlmshrink.formula.design import Design, Group, Rows, Variable
from mlmshrink.formula.evaluate import TransformStates, Value, evaluate
from mlmshrink.formula.frame import Dropped, squarable, training_frame
from mlmshrink.formula.matrix import Matrix, code_terms
from mlmshrink.formula.parse import Expression, Formula
from mlmshrink.formula.residuals import Wanted, learn_residuals
from mlmshrink.formula.scope import Captured, resolve
from mlmshrink.formula.table import Table
from mlmshrink.formula.typical import typical_values
from mlmshrink.limits import MAX_RANDOM_COLUMNS
from mlmshrink.notices import examples

Encoded = tuple[Ints, pd.Index]


def learn(
    text: str,
    data: Any,
    weights: Any,
    caller: Mapping[str, Any],
    read: response.Reader = response.numbers,
    wanted: Wanted | None = None,
) -> tuple[Design, Rows, Dropped]:
    """The design, the complete rows, and a count of the others."""
    table = data if isinstance(data, Table) else Table(data)
    formula, arrays, variables = resolve(text, table, caller)
    frame = training_frame(formula, table, arrays, weights, wanted.columns(table) if wanted else [])

    states: dict[Expression, TransformStates] = {e: [] for e in formula.expressions}
    results = {e: evaluate(e, frame.columns, variables, states[e]) for e in states}
    predictors = formula.predictors
    categorical = [e for e in predictors if not results[e].is_numeric]
    for expression in categorical:
        _check_categorical_predictor(expression, results[expression])
    encoded = {e: _encode(e, results[e]) for e in dict.fromkeys(categorical + formula.groupings)}
    for expression in categorical:
        _require_two_levels(expression.name, encoded[expression][1])
        if expression.column is not None and results[expression].column.kind == "text":
            labels.refuse_numbers_as_text(expression.name, encoded[expression][1])
    for expression, (_, levels) in encoded.items():
        labels.question_labels(expression.name, levels)

    values: dict[Expression, Any] = {
        e: encoded[e][0] if e in categorical else squarable(e, results[e]) for e in predictors
    }
    if formula.response in predictors:
        raise ValueError(
            f"The response {formula.response.name} is also a predictor. Remove it there."
        )
    values[formula.response], outcomes = read(formula.response, results[formula.response])
    values |= {e: response.one_number(e, results[e], "The offset") for e in formula.offsets}

    shapes = {
        e: (encoded[e][1] if e in categorical else len(values[e]), results[e].contrast)
        for e in predictors
    }
    fixed, *random = code_terms([formula.fixed, *(term.terms for term in formula.random)], shapes)
    groups, codes = _groups(formula, random, encoded)
    if outcomes is not None:
        shapes[formula.response] = outcomes, None
    residuals, serial = (
        learn_residuals(wanted, frame.columns, len(frame.index)) if wanted else (None, None)
    )
    design = Design(
        formula=text,
        variables={e.code: _variable(e, states[e], shapes.get(e, (1, None))[0]) for e in states},
        typical=typical_values(formula, frame.columns, {e: encoded[e] for e in categorical}),
        captured=Captured.of(variables),
        response=formula.response.code,
        offsets=[offset.code for offset in formula.offsets],
        fixed=fixed,
        groups=groups,
        residuals=residuals,
    )
    rows = Rows(
        frame.index, {e.code: value for e, value in values.items()}, codes, frame.weights, serial
    )
    return design, rows, frame.dropped


def _variable(expression: Expression, states: TransformStates, shape: int | pd.Index) -> Variable:
    if isinstance(shape, int):
        return Variable(expression, states, None, shape)
    return Variable(expression, states, shape, 1)


def _check_categorical_predictor(expression: Expression, value: Value) -> None:
    if value.column.kind == "date":
        name = expression.name
        raise ValueError(
            f"{name!r} holds dates or times, which have no unit in a formula. Convert it to a "
            f"number, such as days: (data[{name!r}] - start) / pd.Timedelta(days=1). "
            f"For one level per date, write C({name})."
        )


def _encode(expression: Expression, value: Value) -> Encoded:
    column = value.column
    if column.values.ndim != 1 or (expression.column is None and column.missing.any()):
        raise ValueError(f"{expression.name} must give one label for each row, with no gaps.")
    codes, levels = labels.encode(column.values)
    if levels.dtype.kind == "f" and np.isinf(levels).any():
        raise ValueError(f"{expression.name} has infinite values. Drop or replace those rows.")
    return codes, levels


def _require_two_levels(name: str, levels: pd.Index) -> None:
    if len(levels) < 2:
        raise ValueError(
            f"{name!r} has only one level ({examples(levels.tolist())}) in the rows that are used, "
            "so nothing can be estimated for it. Remove it from the formula."
        )


def _groups(
    formula: Formula, matrices: list[Matrix], encoded: dict[Expression, Encoded]
) -> tuple[list[Group], dict[str, Ints]]:
    """Gather the terms by grouping factor, in the order that the factors were written."""
    groups: dict[frozenset[Expression], Group] = {}
    codes = {}
    for term, matrix in zip(formula.random, matrices, strict=True):
        key = frozenset(term.group)
        if key not in groups:
            name = ":".join(part.name for part in term.group)
            parts = [(encoded[e][0], encoded[e][1].rename(e.name)) for e in term.group]
            codes[name], levels = labels.combinations(parts)
            _require_two_levels(name, levels)
            groups[key] = Group(name, [part.code for part in term.group], levels, [])
        groups[key].terms.append((matrix, term.correlated))

    if (total := sum(len(group.columns) for group in groups.values())) > MAX_RANDOM_COLUMNS:
        widest = max(groups.values(), key=lambda group: len(group.columns))
        raise ValueError(
            f"The random terms have {total:,} columns, {len(widest.columns):,} of them on "
            f"{widest.name!r}, and the limit is {MAX_RANDOM_COLUMNS}. For a factor f with many "
            f"levels, write (1 | {widest.name}:f) instead of (f | {widest.name})."
        )
    return list(groups.values()), codes
