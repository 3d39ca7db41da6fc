"""A group's regression on one predictor, with no, complete and partial pooling."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints, scattered
from mlmshrink.effects.choice import columns_behind, level_values
from mlmshrink.effects.predict import mean_response
from mlmshrink.effects.shrinkage import own_effects
from mlmshrink.fitting.serial import whitened
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Rows, Variable
from mlmshrink.formula.matrix import Matrix
from mlmshrink.notices import examples, warn

_STEPS, _NEWTON_STEPS = 40, 15
# A larger group is drawn, and its other predictors are averaged, from this many of its rows.
_MOST_ROWS = 1000


def predictor(fit: Fitted, f: int, x: str | None) -> Variable:
    """The predictor of that name. By default, the likeliest to have a slope within the groups."""
    design, group = fit.design, fit.design.groups[f]
    slopes = [code for matrix, _ in group.terms for code in _codes(matrix)]
    # Each expression is followed by its columns, which stand in for one as wide as poly(x, 2).
    variables = {
        variable.expression.name: (variable, code in slopes)
        for code in [*_codes(design.fixed), *slopes]
        for variable in (design.variables[code], *columns_behind(fit, code))
        if variable.width == 1
    }
    named = {name: own for name, own in variables.items() if level_values(fit, f, own[0]) is None}
    if x in list(variables) and x not in named:
        raise ValueError(
            f"{x!r} is constant within each {group.name!r}, so no group has a line along it. "
            f"Use plot_shrinkage(x={x!r})."
        )
    if not named:
        raise ValueError(
            f"Lines need a predictor that varies within {group.name!r}, and the model has none. "
            "Use plot_shrinkage()."
        )
    if x is not None and x not in list(named):
        raise ValueError(f"There is no predictor {x!r}. Choose x= from {list(named)}.")
    return named[x or min(named, key=lambda n: (not named[n][1], named[n][0].levels is not None))][
        0
    ]


def _codes(matrix: Matrix) -> list[str]:
    return [code for term in matrix.written for code in matrix.terms[term][0]]


def group_lines(
    fit: Fitted, f: int, x: Variable, levels: Ints
) -> tuple[list[pd.DataFrame], list[pd.DataFrame]]:
    """For each level, its points, and its three lines."""
    rows, code = fit.rows, x.expression.code
    codes = rows.codes[fit.design.groups[f].name]
    steps = _steps(np.ravel(rows.values[code]), np.isin(codes, levels), x.levels is not None)
    grid = {c: rows.values[c][..., steps] for c in _functions_of(fit, x)}

    points, lines, own_estimates = [], [], _table_estimates(fit, f)
    for level in levels:
        own = rows.take(np.flatnonzero(codes == level))
        some = own.take(scattered(len(own), _MOST_ROWS))
        y = fit.observed(some)
        points.append(pd.DataFrame({"x": np.ravel(some.values[code]), "y": y}))
        swept = some.take(np.tile(np.arange(len(some)), len(steps)))
        moved = {c: along.repeat(len(some), axis=-1) for c, along in grid.items()}
        swept = replace(swept, values=swept.values | moved)
        table = pd.DataFrame(
            _lines(fit, f, level, own, swept, len(steps), own_estimates[:, level]),
            np.ravel(grid[code]),
        )
        lines.append(table if fit.family is None else table.apply(fit.link.mean))
    return points, lines


def _table_estimates(fit: Fitted, f: int) -> Floats:
    """Each level's own effects as in its shrinkage table, or NaN where a line cannot use them.

    Those of a level inside another factor's leave that one's effects out, and a generalized
    model's are only a first step towards the level's own fit.
    """
    layout = fit.problem.layout
    if fit.family is not None or fit.problem.nesting[f].sum() > 1:
        return np.full((layout.widths[f], layout.levels[f]), np.nan)
    return np.array([own_effects(fit, f, c, fit.solution.beta) for c in range(layout.widths[f])])


def _steps(x: Floats, shown: Flags, categorical: bool) -> Ints:
    """Rows whose x runs across that of the shown ones.

    Fitted rows serve as the grid, since they hold every function of x, already evaluated.
    """
    distinct, firsts = np.unique(x, return_index=True)
    if categorical:
        return firsts
    spanned = x[shown] if np.ptp(x[shown]) else distinct
    wanted = np.linspace(spanned.min(), spanned.max(), _STEPS)
    return firsts[np.unique(np.searchsorted(distinct, wanted))]


def _functions_of(fit: Fitted, x: Variable) -> list[str]:
    """The expressions that move with x: itself, and the others of the same one column."""
    columns = set(x.expression.columns.values())
    if len(columns) != 1:
        return [x.expression.code]
    used = {
        code: set(fit.design.variables[code].expression.columns.values())
        for code in fit.rows.values
        if code != fit.design.response
    }
    if mixed := [fit.design.variables[c].expression.name for c in used if used[c] > columns]:
        warn(
            f"The lines hold {examples(mixed)} fixed while {x.expression.name!r} moves. "
            "Write a product as an interaction, such as x:z, to have it follow."
        )
    return [code for code in used if used[code] == columns]


def _lines(
    fit: Fitted, f: int, level: int, own: Rows, swept: Rows, steps: int, estimates: Floats
) -> dict[str, Floats]:
    """The mean over the level's rows at each step of x. ``swept`` repeats them for each step."""
    group = fit.design.groups[f]
    # The effects of the groups inside this one are part of its own scatter.
    others = np.flatnonzero(~fit.problem.nesting[:, f]).tolist()
    pooled = mean_response(fit, swept, others).reshape(steps, -1).mean(axis=1)
    along = swept.build(group, slice(0, len(swept)))
    along = along.reshape(len(along), steps, -1).mean(axis=2).T

    columns, base = own.build(group, slice(0, len(own))).T, mean_response(fit, own, others)
    if np.isfinite(estimates).all():
        unpooled = along @ estimates
    elif fit.family is None:
        white = whitened(fit, own, np.vstack([columns.T, fit.observed(own) - base]))
        unpooled = _least_squares(white[:-1].T, white[-1], along)
    else:
        unpooled = _maximum_likelihood(
            fit, own, columns, base, fit.solution.effects[f][:, level], along
        )
    return {
        "unpooled": pooled + unpooled,
        "pooled": pooled,
        "shrunk": pooled + along @ fit.solution.effects[f][:, level],
    }


def _maximum_likelihood(
    fit: Fitted, rows: Rows, columns: Floats, base: Floats, start: Floats, at: Floats
) -> Floats:
    """Reweighted least squares. Under separation the line just gets steep, as it should."""
    assert fit.family is not None
    outcome, eta = fit.family.outcome(fit.design, rows), base + columns @ start
    for _ in range(_NEWTON_STEPS):
        terms = outcome.terms(eta[None], np.full((1, 1), fit.generalized.alpha))
        root = np.sqrt(terms.weight[0] + 1e-12)
        weighted, pull = columns * root[:, None], terms.score[0] / root
        change = _least_squares(weighted, pull, columns)
        eta = eta + change / max(np.abs(change).max() / 2, 1)
    return _least_squares(columns, eta - base, at)


def _least_squares(columns: Floats, y: Floats, at: Floats) -> Floats:
    """The regression's values at some rows, or all NaN if the data leave one of them open."""
    units = np.abs(np.vstack([columns, at])).max(axis=0)
    units[units == 0] = 1
    columns, at = columns / units, at / units
    inverse = np.linalg.pinv(columns, rtol=1e-12)
    estimable = np.allclose(at @ (inverse @ columns), at, rtol=0, atol=1e-6)
    return at @ (inverse @ y) if estimable else np.full(len(at), np.nan)
