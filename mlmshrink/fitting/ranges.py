"""Refusing a response that its family cannot give, or that leaves nothing to estimate."""

from collections.abc import Iterator

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import Invalid
from mlmshrink.fitting.family import Family
from mlmshrink.formula.design import Design, Rows
from mlmshrink.limits import MAX_CATEGORIES, MAX_COUNT
from mlmshrink.notices import examples, warn


def require_formulas(family: Family, design: Design) -> None:
    """Refuse a formula that the family has no use for."""
    if "dispersion" in design.secondary and not family.kind.shapes:
        remedy = {"binomial": "beta_binomial", "poisson": "negative_binomial"}.get(family.name)
        raise ValueError(
            f"The {family.name} family has no dispersion. Leave dispersion= out"
            + (f", or use family={remedy!r}." if remedy else ".")
        )
    for role in design.secondary:
        if not ((part := design.of_role(role)).fixed.names or part.groups or part.offsets):
            raise ValueError(
                f"The formula of {role}= has no terms. Leave {role}= out, or write '~ 1' for one "
                "value in all rows."
            )
    if not family.categories:
        return
    if "zero" in design.secondary:
        raise ValueError("An ordinal response has no extra zeros. Leave zero= out.")
    if design.fixed.names[:1] != ["Intercept"]:
        raise ValueError(
            "In an ordinal model the cut points take the intercept's place. Remove the '0 +' or "
            "'- 1' from the formula."
        )
    if family.categories > MAX_CATEGORIES:
        raise ValueError(
            f"The response {design.response_name!r} has {family.categories:,} categories, and the "
            f"limit is {MAX_CATEGORIES}. Merge some, or use lmer."
        )


def require_range(family: Family, design: Design, rows: Rows) -> None:
    """Refuse values that the family cannot give, with their count and the family that can."""
    values, name = rows.values[design.response], design.response_name
    given = values[:, values[0] != 0] if family.model.hurdle else values
    faults = [*_of_form(family.kind.form, given, rows), *family.model.distribution.invalid(given)]
    for flags, what, remedy in faults:
        if flags.any():
            some = examples(np.unique(given[flags][:1000]).tolist(), 3)
            raise ValueError(
                f"The response {name!r} is {what} in {flags.any(axis=0).sum():,} of the rows "
                f"({some}), which the {family.name} family cannot give. {remedy}"
            )
    if family.kind.form == "successes" and len(values) == 1 and rows.weights is not None:
        off = np.abs((values * rows.weights + 0.5) % 1 - 0.5) > 0.1
        if (off & _fractional(values)).any():
            warn(
                f"The proportions in {name!r} times the weights are not whole numbers of "
                "successes. The weights should be the numbers of trials."
            )


def _fractional(values: Floats) -> np.ndarray:
    return np.abs(values - values.round()) > 1e-9 * np.maximum(np.abs(values), 1)


def _of_form(form: str, values: Floats, rows: Rows) -> Iterator[Invalid]:
    if form not in ("counts", "successes"):
        return
    if len(values) == 2:
        remedy = "cbind takes the numbers of successes and of failures, not of trials."
    elif form == "successes":
        remedy = "Give 0 and 1, two labels, cbind(successes, failures), or proportions with their "
        remedy += "numbers of trials as weights. Without trials, use family='ordered_beta'."
        remedy += " Counts take family='poisson', and ratings family='ordinal'."
    else:
        remedy = "Give counts. For rates, add offset(log(exposure)) to the formula. For amounts, "
        remedy += "use family='gamma' or 'tweedie'."
    signed = "Use lmer, or family='ordinal' for a few ordered values."
    yield Invalid(values < 0, "negative", signed if form == "counts" else remedy)
    if len(values) == 2 or form == "counts":
        yield Invalid(
            values > MAX_COUNT, f"above {MAX_COUNT:.0e}", "Model its logarithm with lmer."
        )
        yield Invalid(_fractional(values), "not a whole number", remedy)
    else:
        yield Invalid(values > 1, "above 1", remedy)
        yield Invalid(_fractional(values) & (rows.weights is None), "between 0 and 1", remedy)


def require_estimable(family: Family, design: Design, rows: Rows) -> None:
    """Refuse a response that says nothing, or nothing that bounds a variance."""
    outcome, name, form = family.outcome(design, rows), design.response_name, family.kind.form
    y, signs = outcome.y[0], family.model.distribution.bounds(outcome.y[0], outcome.trials)
    own = y != 0 if family.model.hurdle else np.ones(len(y), bool)
    if not y.any() or abs(signs[own].mean()) == 1 or (form == "numbers" and not np.ptp(y[own])):
        what = "no failures" if form == "successes" else f"no value but {y[own].max(initial=0):g}"
        raise ValueError(
            f"The response {name!r} has {what if y.any() else 'only zeros'}, "
            "so there is nothing to model. Check the column."
        )
    if form == "successes" and family.kind.shapes and outcome.trials.max() == 1:
        raise ValueError(
            f"Each row of {name!r} is one trial, which cannot be overdispersed. Use "
            "family='binomial', or give cbind(successes, failures)."
        )
    for group in design.of_role("mean").groups if signs.all() else ():
        if group.linked:
            continue
        codes, highest = rows.codes[group.name], np.zeros(len(group.levels), bool)
        highest[codes[signs > 0]] = True
        if "Intercept" in group.columns and not (highest.take(codes) & (signs < 0)).any():
            raise ValueError(
                f"No level of {group.name!r} has both a success and a failure in {name!r}, so the "
                "data cannot bound its variance. Remove the term, and if the response is measured "
                "once for each level, keep one row a level."
            )
