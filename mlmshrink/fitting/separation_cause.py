"""Which rows are separated, in the user's own columns and levels."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.spelling import variable_label

_MOST_NAMED = 4


def cause_of_separation(design: Design, rows: Rows, separated: Flags, *, binomial: bool) -> str:
    """Such as "every row with task = naming is a success", from the simplest conditions."""
    response = rows.values[design.response]
    outcome = response[0] / response.sum(axis=0) if len(response) == 2 else response[0]
    left, found = separated.copy(), dict[float, list[str]]()
    for condition, chosen in _conditions(design, rows, separated, outcome):
        if left[chosen].any() and separated[chosen].all() and np.ptp(outcome[chosen]) == 0:
            found.setdefault(outcome[chosen][0], []).append(condition)
            left &= ~chosen
    name, levels = design.response_name, design.variables[design.response].levels
    causes = []
    for value, conditions in found.items():
        more = len(conditions) - _MOST_NAMED
        listed = ", or with ".join(conditions[:_MOST_NAMED])
        listed += f", or in {more:,} more cells" * (more > 0) + "," * (len(conditions) > 1)
        shown = f"{value:g}" if levels is None else levels[int(value)]
        what = ("is a failure", "is a success")[int(value)] if binomial else f"has {name} = {shown}"
        causes.append(f"every row with {listed} {what}")
    if left.any():
        other = " other" * bool(causes)
        causes.append(
            f"the predictors together give {name!r} exactly in {left.sum():,}{other} rows"
        )
    return "; ".join(causes)


def _conditions(
    design: Design, rows: Rows, separated: Flags, outcome: Floats
) -> Iterator[tuple[str, Flags]]:
    """Levels, then the cells of interactions, and then the ends of the numeric predictors."""
    terms = [codes for codes, _ in design.fixed.terms.values()]
    single = [c for c in dict.fromkeys(chain(*terms)) if design.variables[c].width == 1]
    values = {code: np.ravel(rows.values[code]) for code in single}
    factors = [
        code
        for code in single
        if design.variables[code].levels is not None or len(np.unique(values[code])) == 2
    ]

    def cells(codes: tuple[str, ...]) -> Iterator[tuple[list[str], Flags]]:
        table = np.array([values[code] for code in codes]).reshape(len(codes), len(rows))
        for cell in np.unique(table[:, separated], axis=1).T if codes else [np.zeros(0)]:
            texts = [_equality(design, *pair) for pair in zip(codes, cell, strict=True)]
            yield texts, (table == cell[:, None]).all(axis=0)

    within = [tuple(code for code in codes if code in factors) for codes in terms]
    for codes in sorted(dict.fromkeys([*((code,) for code in factors), *within]), key=len):
        yield from ((" and ".join(texts), chosen) for texts, chosen in cells(codes) if texts)
    for term, codes in zip(terms, within, strict=True):
        for code in (code for code in term if code in single and code not in factors):
            name, x = variable_label(design.variables[code]), values[code]
            for texts, inside in cells(codes):
                for sign, symbol in ((1, ">="), (-1, "<=")):
                    end = outcome[inside][np.argmax(sign * x[inside])]
                    others = inside & ~(separated & (outcome == end))
                    chosen = inside & (sign * x > (sign * x[others]).max(initial=-np.inf))
                    if chosen.any() and others.any():
                        bound = sign * (sign * x[chosen]).min()
                        yield " and ".join([*texts, f"{name} {symbol} {bound:g}"]), chosen


def _equality(design: Design, code: str, value: float) -> str:
    variable = design.variables[code]
    level = f"{value:g}" if variable.levels is None else variable.levels[int(value)]
    return f"{variable_label(variable)} = {level}"
