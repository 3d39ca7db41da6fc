"""A learnt formula on the rows of another study, whose groups and series are all new."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.rows.members import renumbered
from mlmshrink.formula import labels
from mlmshrink.formula.apply import codes_in_table, known_codes, new_places, new_rows
from mlmshrink.formula.design import Design, Group, Rows
from mlmshrink.formula.evaluate import evaluate
from mlmshrink.formula.frame import complete_rows
from mlmshrink.formula.related import places_among
from mlmshrink.formula.residuals import Residuals
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.structures import STRUCTURES
from mlmshrink.formula.table import Column, Table
from mlmshrink.notices import examples


def study_of_table(design: Design, table: Table, weights: Any) -> tuple[Design, Rows, Ints]:
    """The design and the complete rows of a table without a response, and where those rows are.

    Transforms keep what they learnt, so that the coefficients keep their meaning.
    """
    codes = [*design.predictors, *design.offsets, *(c for g in design.groups for c in g.parts)]
    codes += [code for part in design.secondary.values() for code in part.offsets]
    names = [name for code in codes for name in design.variables[code].expression.columns.values()]
    names += _residual_columns(design.residuals)
    if missing := [name for name in names if name not in table]:
        raise ValueError(unknown_column(missing[0], table.names))
    gaps = {g.membership.name: g.membership.gaps(table) for g in design.groups if g.membership}
    frame = complete_rows([*names, *gaps], table, gaps, weights)
    frame.tally.require_rows(weights)
    kept = frame.dropped.others(len(table))
    whole = Table(pd.DataFrame({name: column.array for name, column in frame.columns.items()}))
    variables = {
        code: replace(v, states=[s | {"forgets": True} if "overall" in s else s for s in v.states])
        for code, v in design.variables.items()
    }
    rows, _ = new_rows(replace(design, variables=variables), whole, design.groups, fixed=True)
    values = rows.values | {design.response: blank_response(design, table, kept)}
    found = [_own_levels(design, group, table, whole, kept) for group in design.groups]
    design = replace(design, groups=[group for group, _ in found])
    levels = {group.name: codes for group, codes in found}
    learnt, positions = _placed(design.residuals, whole, len(kept))
    rows = Rows(frame.index, values, levels, frame.weights, positions)
    return *_renumbered(replace(design, residuals=learnt), rows), kept


def _own_levels(
    design: Design, group: Group, table: Table, whole: Table, kept: Ints
) -> tuple[Group, Any]:
    """A factor and its codes in the ``kept`` rows. Related levels stay as they are."""
    codes: Any
    if group.membership:
        codes, levels = group.membership.read(table, kept)
    elif group.relation:
        variable = design.variables[group.parts[0]]
        columns = {name: whole.column(name) for name in variable.expression.columns.values()}
        value = evaluate(variable.expression, columns, dict(design.captured), variable.states)
        codes, levels = value.column.encode()
    else:
        return group, codes_in_table(design, group, whole)
    if not group.relation:
        return replace(group, levels=levels), codes
    return group, renumbered(
        codes, places_among(group.levels, levels, f"level_cov[{group.name!r}]")
    )


def _residual_columns(learnt: Residuals) -> list[str]:
    series = [] if learnt.series is None else learnt.series.names
    return [*learnt.axes, *series, *learnt.strata_columns]


def blank_response(design: Design, table: Table, kept: Ints) -> Floats:
    """Zeros, and for ``cbind`` the trials as failures."""
    variable, zeros = design.variables[design.response], np.zeros(len(kept))
    if "cbind(" not in variable.expression.code:
        return zeros[None]
    columns = {
        name: table.column(name).take(kept) if name in table else Column.of(zeros)
        for name in variable.expression.columns.values()
    }
    counts = evaluate(variable.expression, columns, dict(design.captured), variable.states).numbers
    trials = counts.sum(axis=0)
    if not ((trials > 0) & (trials == trials.round())).all():
        raise ValueError(
            f"The new rows need the columns of {design.response_name} that give their numbers of "
            "trials, as positive whole numbers. The successes may be left out."
        )
    return np.array([zeros, trials])


def _placed(learnt: Residuals, table: Table, count: int) -> tuple[Residuals, dict[str, Any]]:
    """The rows' strata, their own series, and their places as the fit counts them."""
    if not learnt.labels:
        return learnt, {}
    strata: Ints = np.zeros(count, int)
    series: Ints = np.arange(count) * (not learnt.kind)
    if learnt.strata is not None:
        strata = known_codes(learnt.strata, table, "residual variance")
    if learnt.series is not None:
        series = labels.combinations([table.column(n).encode() for n in learnt.series.names])[0]
    places = new_places(replace(learnt, series=None), table)[0]
    if learnt.axes and pd.DataFrame(np.vstack([places, series]).T).duplicated().any():
        raise ValueError(f"A series of the new rows repeats a value of {examples(learnt.axes)}.")
    settings = learnt.settings | STRUCTURES[learnt.kind].in_other_study(learnt, places, series)
    return replace(learnt, settings=settings), {
        "places": places,
        "series": series,
        "strata": strata,
    }


def series_in_table(learnt: Residuals, table: Table, chosen: Flags) -> tuple[Floats, Ints]:
    """Some rows' places, and series that are the table's own. A row that lacks one is alone."""
    places: Floats = np.zeros((max(len(learnt.axes), 1), len(table)))
    series = -1 - np.arange(len(table))
    within = [] if learnt.series is None else list(learnt.series.names)
    names = [*within, *(learnt.axes if learnt.visits is None else learnt.visits.names)]
    if learnt.parameters and all(name in table for name in names):
        places = new_places(replace(learnt, series=None), table)[0]
        keys = pd.DataFrame({n: table.column(n).array for n in within}, range(len(table))).assign(
            **{"": 0}
        )
        codes = keys.groupby(list(keys), observed=True).ngroup().to_numpy()
        # Two rows at one place are two draws of it.
        again = pd.DataFrame(np.vstack([places, codes]).T).duplicated().to_numpy() & bool(
            learnt.axes
        )
        series = np.where(np.isnan(places.sum(axis=0) + codes) | again, series, codes)
    return np.nan_to_num(places[:, chosen]), np.unique(series[chosen], return_inverse=True)[1]


def resized(design: Design, rows: Rows, factor: str, count: int) -> tuple[Design, Rows]:
    """The study with so many levels of a factor, which repeat its own in turn.

    What is nested in those levels is repeated with them, and what crosses them is shared.
    """
    if linked := [group.name for group in design.groups if group.linked]:
        raise ValueError(
            f"groups= cannot add or remove levels beside {linked[0]!r}, whose levels are related "
            "or share rows. Call power() with a design of each size."
        )
    own = level_codes(design, rows, factor)
    order = _in_proportion(design, rows, own)
    members = np.split(np.argsort(own, kind="stable"), np.cumsum(np.bincount(own))[:-1])
    chosen = [members[level] for level in np.resize(order, count)]
    positions = np.concatenate(chosen)
    copies = np.repeat(np.arange(count) // len(order), list(map(len, chosen)))

    def repeated(codes: Ints) -> Ints:
        return codes[positions] + copies * (codes.max() + 1) * _is_constant(own, codes)

    taken = rows.take(positions)
    placed = taken.positions
    if placed:
        if count > len(order) and not _is_constant(own, rows.positions["series"]):
            raise ValueError(f"A series spans several levels of {factor!r}, which cannot be added.")
        placed = placed | {"series": repeated(rows.positions["series"])}
    codes = {name: repeated(levels) for name, levels in rows.codes.items()}
    index = pd.RangeIndex(len(positions))
    return _renumbered(design, replace(taken, index=index, codes=codes, positions=placed))


def level_codes(design: Design, rows: Rows, factor: str) -> Ints:
    """Each row's level of a grouping factor, or its series under the name of ``within=``."""
    known, series = dict(rows.codes), design.residuals.series
    if series is not None:
        known.setdefault(":".join(series.names), rows.positions["series"])
    if factor not in known:
        raise ValueError(f"There is no grouping factor {factor!r}. Choose from {list(known)}.")
    return np.unique(known[factor], return_inverse=True)[1]


def _is_constant(values: Any, within: Ints) -> bool:
    """Whether some columns × rows have one value in each level."""
    first = np.zeros(within.max() + 1, int)
    first[within] = np.arange(len(within))
    return bool((values == values[..., first[within]]).all())


def _in_proportion(design: Design, rows: Rows, own: Ints) -> Ints:
    """The levels in an order that keeps the shares of their arms, however many are taken."""
    firsts = np.unique(own, return_index=True)[1]
    between = [rows.values[c] for c in design.predictors if _is_constant(rows.values[c], own)]
    between += [codes for codes in rows.codes.values() if _is_constant(codes, own)]
    arms = np.zeros(len(firsts), int)
    for values in between:
        split = np.unique(np.vstack([arms, values[..., firsts]]), axis=1, return_inverse=True)[1]
        # A covariate would put each level in an arm of its own.
        arms = split.ravel() if 2 * split.max() < len(arms) else arms
    places = (pd.Series(arms).groupby(arms).cumcount() + 0.5) / np.bincount(arms)[arms]
    return np.lexsort((arms, places))


def _renumbered(design: Design, rows: Rows) -> tuple[Design, Rows]:
    """With each factor's levels numbered from zero, and none without rows, unless it is linked."""
    groups, codes = list(design.groups), dict(rows.codes)
    for f, group in enumerate(groups):
        if not group.linked:
            used, codes[group.name] = np.unique(codes[group.name], return_inverse=True)
            groups[f] = replace(group, levels=pd.RangeIndex(len(used)))
    return replace(design, groups=groups), replace(rows, codes=codes)
