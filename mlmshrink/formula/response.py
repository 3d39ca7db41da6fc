"""Reading the left side of a formula."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.formula import labels
from mlmshrink.formula.evaluate import Value
from mlmshrink.formula.frame import squarable
from mlmshrink.formula.parse import Expression
from mlmshrink.limits import MAX_CATEGORIES
from mlmshrink.notices import examples, warn

# Gives the response as columns × rows, and its labels if it has any.
Reader = Callable[[Expression, Value], tuple[Floats, pd.Index | None]]


def one_number(expression: Expression, value: Value, role: str) -> Floats:
    """A single numeric or boolean column."""
    column = value.column
    if role == "The response" and getattr(column.values, "ordered", False):
        raise ValueError(
            f"The {len(column.values):,} rows of the response {expression.name!r} are ordered "
            f"categories ({examples(column.values.categories.tolist())}), and not numbers. Use "
            "glmer(family='ordinal'). To take them as equally spaced, fit their .cat.codes."
        )
    if column.kind not in ("number", "boolean"):
        seen = pd.Series(column.values).drop_duplicates().astype(str)
        unreadable = seen[pd.to_numeric(seen, errors="coerce").isna()]
        raise ValueError(
            f"{role} {expression.name!r} must be numeric, but is of the kind {column.kind!r} "
            f"(see {examples(unreadable if len(unreadable) else seen, 3)}). Convert it to numbers, "
            "for instance with read_csv's decimal=, thousands= or na_values=."
            + " For a response of two labels, use glmer(family='binomial')." * (len(seen) == 2)
            + " For ordered categories, use glmer(family='ordinal')."
            * (role == "The response" and 2 < len(seen) <= MAX_CATEGORIES)
        )
    if column.values.ndim != 1:
        raise ValueError(
            f"{role} {expression.name} must be one column. Only glmer's binomial families take two."
        )
    return squarable(expression, value)


def numbers(expression: Expression, value: Value) -> tuple[Floats, None]:
    """The response of a linear or a count model."""
    return one_number(expression, value, "The response"), None


def successes(expression: Expression, value: Value) -> tuple[Floats, pd.Index | None]:
    """Numbers, two columns of counts, or two labels of which the later is a success."""
    column = value.column
    if column.values.ndim == 2 and len(column.values) == 2:
        return squarable(expression, value), None
    if column.kind not in ("text", "category"):
        return numbers(expression, value)
    codes, levels = column.encode()
    if len(levels) != 2:
        raise ValueError(
            f"A binomial response needs two labels, and {expression.name!r} has {len(levels):,} "
            f"({examples(levels.tolist())}). Clean them, or write a condition such as "
            f"I({expression.name} == {levels.tolist()[-1]!r})."
            + " For ordered categories, use family='ordinal'."
            * (len(levels) > 2)
        )
    labels.question_labels(expression.name, levels)
    if column.kind == "text" and str(levels[0]).casefold() > str(levels[1]).casefold():
        warn(
            f"Capitals sort first, so the success in {expression.name!r} is {levels[1]!r}, "
            f"not {levels[0]!r}."
        )
    return np.array(codes[None], dtype=float), levels


def categories(expression: Expression, value: Value) -> tuple[Floats, pd.Index]:
    """The numbers from zero of ordered categories, or of the distinct values of numbers.

    The labels are those in use. They keep a Categorical's type, and with it the others.
    """
    column, name = value.column, expression.name
    if column.kind in ("text", "category") and not getattr(column.values, "ordered", False):
        raise ValueError(
            f"The {len(column.missing):,} rows of {name!r} have labels whose order is not known "
            f"({examples(column.encode()[1].tolist())}). Give numbers, or state the order with "
            f"pd.Categorical(data[{name!r}], categories=[...], ordered=True)."
        )
    if column.kind != "category":
        one_number(expression, value, "The response")
    codes, levels = column.encode()
    if column.kind == "category":
        levels = pd.CategoricalIndex(levels, dtype=column.values.dtype)
    return np.array(codes[None], dtype=float), levels
