"""Learning a design from a formula and its training data, and refusing data that is unfit."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import pandas as pd

from mlmshrink.formula import labels, response
from mlmshrink.formula.design import Design, Group, Rows, Secondary, Variable
from mlmshrink.formula.evaluate import Value
from mlmshrink.formula.frame import Dropped, Frame, complete_rows
from mlmshrink.formula.group_means import in_average_group
from mlmshrink.formula.matrix import Matrix, code_terms
from mlmshrink.formula.membership import Membership
from mlmshrink.formula.parse import Expression, Formula
from mlmshrink.formula.reading import ObservedLevels, States, read
from mlmshrink.formula.related import with_level_cov
from mlmshrink.formula.residual_spec import ResidualSpec
from mlmshrink.formula.residuals import INDEPENDENT, Residuals
from mlmshrink.formula.scope import Captured, resolve
from mlmshrink.formula.summaries import TransformStates
from mlmshrink.formula.table import Table
from mlmshrink.formula.typical import TypicalValues, partial_typical
from mlmshrink.limits import MAX_RANDOM_COLUMNS
from mlmshrink.notices import examples

_PLAIN = ResidualSpec()


def learn(
    text: str,
    data: Any,
    weights: Any,
    caller: Mapping[str, Any],
    reader: response.Reader = response.numbers,
    spec: ResidualSpec = _PLAIN,
    secondary: Mapping[str, str] | None = None,
    level_cov: Any = None,
) -> tuple[Design, Rows, Dropped]:
    """The design, the complete rows, and the positions of the other rows."""
    table = data if isinstance(data, Table) else Table(data)
    formula, arrays, variables = resolve(text, table, caller, secondary)
    others = spec.columns(table)
    shared = {name: Membership.parse(e, table) for name, e in formula.memberships.items()}
    gaps = {membership.name: membership.gaps(table) for membership in shared.values()}
    frame = complete_rows([*formula.columns, *others, *gaps], table, arrays | gaps, weights)
    frame.tally.require_rows(weights)

    states: States = {e: [] for e in formula.expressions}
    reading = read(formula, frame, variables, states, reader, learn=True)
    parts = partial_typical(formula, frame.columns, reading.factors, variables)
    typical = cast("dict[str, pd.Index]", TypicalValues(parts, reading.seen.levels))
    residuals, positions, precisions = spec.learn(table, frame)
    codes: dict[str, Any] = reading.codes
    for name, membership in shared.items():
        codes[name], levels = membership.read(table, frame.dropped.others(len(table)))
        labels.question_labels(name, reading.seen.groups.setdefault(name, levels))
    design = assemble(formula, variables, states, reading.seen, typical, residuals)
    for name, membership in shared.items():
        f, squares = design.group_number(name), float((codes[name].shares ** 2).sum(axis=0).mean())
        design.groups[f] = replace(
            design.groups[f], parts=[], membership=membership, squared_shares=squares
        )
    values = reading.values
    for bare in _numbers_behind(formula, frame, variables):
        design.variables.setdefault(bare.code, Variable(bare, [], None, 1))
        if bare.code not in values:
            values[bare.code] = Value(frame.columns[bare.name]).numbers
    rows = Rows(frame.index, values, codes, precisions, positions)
    if level_cov is not None:
        design, rows = with_level_cov(design, rows, level_cov)
    return design, rows, frame.dropped


def _numbers_behind(formula: Formula, frame: Frame, variables: dict[str, Any]) -> list[Expression]:
    """The numeric columns inside predictors such as ``log(x)``, which plots have on their axes."""
    return [
        Expression(alias, name, {alias: name}, predictor.span)
        for predictor in formula.predictors
        if predictor.column is None
        for alias, name in in_average_group(predictor, variables).columns.items()
        if frame.columns[name].kind == "number"
    ]


def assemble(
    formula: Formula,
    variables: dict[str, Any],
    states: States,
    seen: ObservedLevels,
    typical: dict[str, pd.Index],
    residuals: Residuals = INDEPENDENT,
) -> Design:
    """Check the levels of all rows, and make the design from them."""
    for expression, (shape, _) in seen.shapes.items():
        if not isinstance(shape, int):
            _require_two_levels(expression.name, shape)
        if expression in seen.text:
            labels.refuse_numbers_as_text(expression.name, shape)
    for expression, levels in seen.levels.items():
        labels.question_labels(expression.name, levels)
    shapes = {e: seen.shapes[e] for e in formula.predictors}
    fixed, *random = code_terms(formula.term_lists, shapes)
    groups, secondary = _groups(formula, "mean", random, seen.groups), {}
    for role, other in formula.secondary.items():
        matrix, *random = code_terms(other.term_lists, shapes)
        groups += _groups(other, role, random, seen.groups)
        text = " ".join(other.text.split()[1:])
        secondary[role] = Secondary(text, matrix, [offset.code for offset in other.offsets])
    _refuse_too_many_effects(groups)
    return Design(
        formula=formula.text,
        variables={
            e.code: _variable(e, states[e], seen.shapes.get(e, (1, None))[0]) for e in states
        },
        typical=typical,
        captured=Captured.of(variables),
        response=formula.response.code,
        offsets=[offset.code for offset in formula.offsets],
        fixed=fixed,
        groups=groups,
        zones=seen.zones,
        residuals=residuals,
        secondary=secondary,
    )


def _variable(expression: Expression, states: TransformStates, shape: int | pd.Index) -> Variable:
    if isinstance(shape, int):
        return Variable(expression, states, None, shape)
    return Variable(expression, states, shape, 1)


def _require_two_levels(name: str, levels: pd.Index) -> None:
    if len(levels) < 2:
        raise ValueError(
            f"{name!r} has only one level ({examples(levels.tolist())}) in the rows that are used, "
            "so nothing can be estimated for it. Remove it from the formula."
        )


def _groups(
    formula: Formula, role: str, matrices: list[Matrix], levels: dict[str, pd.Index]
) -> list[Group]:
    """Gather one formula's terms by grouping factor."""
    groups, prefix = [], "" if role == "mean" else f"{role}~"
    own = replace(formula, secondary={}) if formula.secondary else formula
    for name, parts in own.factors.items():
        _require_two_levels(name, known := levels[prefix + name])
        terms = zip(formula.random, matrices, strict=True)
        coded = [
            (matrix, term.correlated) for term, matrix in terms if set(term.group) == set(parts)
        ]
        groups.append(Group(prefix + name, [part.code for part in parts], known, coded, role))
    return groups


def _refuse_too_many_effects(groups: list[Group]) -> None:
    if (total := sum(len(group.columns) for group in groups)) > MAX_RANDOM_COLUMNS:
        widest = max(groups, key=lambda group: len(group.columns))
        raise ValueError(
            f"The random terms have {total:,} columns, {len(widest.columns):,} of them on "
            f"{widest.name!r}, and the limit is {MAX_RANDOM_COLUMNS}. For a factor f with many "
            f"levels, write (1 | {widest.name}:f) instead of (f | {widest.name})."
        )
