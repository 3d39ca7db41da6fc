"""A group's regression on one predictor, with no, complete and partial pooling."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints, scattered
from mlmshrink.effects.choice import columns_behind, level_values
from mlmshrink.effects.quantities import mean_response
from mlmshrink.effects.shrinkage import own_effects
from mlmshrink.effects.sweep import Sweep
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.generalized_rows import model_of
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.design import Rows, Variable
from mlmshrink.formula.group_means import in_average_group
from mlmshrink.formula.matrix import Matrix
from mlmshrink.notices import examples, warn

_NEWTON_STEPS = 15
# A larger group is drawn, and its other predictors are averaged, from this many of its rows.
_MOST_ROWS = 1000

LinesOf = Callable[[Any, "_Level", Floats], dict[str, Floats]]


def predictor(fit: Fitted, f: int, x: str | None) -> Variable:
    """The predictor of that name. By default, the likeliest to have a slope within the groups."""
    fit.require_groups("A line for each level", "Use plot_shrinkage() or plot_ranef().", f)
    design, group = fit.design, fit.design.groups[f]
    slopes = [code for matrix, _ in group.terms for code in _codes(matrix)]
    others = [code for part in design.secondary.values() for code in _codes(part.fixed)]
    codes = dict.fromkeys([*_codes(design.fixed), *slopes, *others])
    varying = [code for code in codes if level_values(fit, f, design.variables[code]) is None]
    # Each expression is followed by its columns, which stand in for one as wide as poly(x, 2).
    variables = {
        variable.expression.name: (variable, code in slopes)
        for code in codes
        for variable in (design.variables[code], *columns_behind(fit, code))
        if variable.width == 1 and (code in varying or level_values(fit, f, variable) is not None)
    }
    named = {name: v for name, v in variables.items() if level_values(fit, f, v[0]) is None}
    if x in list(variables) and x not in named:
        raise ValueError(
            f"{x!r} is constant within each {group.name!r}, so no group has a line along it. "
            f"Use plot_shrinkage(x={x!r})."
        )
    if not named or (x is not None and x not in list(named)):
        for code in varying:
            if design.variables[code].width > 1:
                _require_axis(fit, design.variables[code], x if named else None)
    if not named:
        raise ValueError(
            f"Lines need a predictor that varies within {group.name!r}, and the model has none. "
            "Use plot_shrinkage()."
        )
    if x is not None and x not in list(named):
        raise ValueError(f"There is no predictor {x!r}. Choose x= from {list(named)}.")
    x = x or min(named, key=lambda name: (not named[name][1], named[name][0].levels is not None))
    return named[x][0]


def _require_axis(fit: Fitted, variable: Variable, x: str | None) -> None:
    """Refuse a term whose column x, or else any that could be its axis, the rows do not have."""
    expression = variable.expression
    columns = in_average_group(expression, fit.design.captured.pickled).columns
    missing = [name for alias, name in columns.items() if alias not in fit.rows.values]
    if not (missing := [name for name in missing if x in (None, name)]):
        return
    # Today's fits keep every numeric column.
    if (typical := fit.design.typical.get(missing[0])) is not None and typical.dtype.kind == "f":
        raise ValueError(
            f"Lines along {expression.name} need the column {missing[0]!r}, which a fit saved by "
            "0.2.0 has not kept. Fit the model again."
        )
    raise ValueError(
        f"Lines along {expression.name} need numbers for their axis, and the fit has none for "
        f"{missing[0]!r}. Compute the numbers as a column of the data, and fit again."
    )


def _codes(matrix: Matrix) -> list[str]:
    return [code for term in matrix.written for code in matrix.terms[term][0]]


def group_lines(
    fit: Fitted, f: int, x: Variable, levels: Ints, lines_of: LinesOf
) -> tuple[list[pd.DataFrame], list[pd.DataFrame]]:
    """For each level, its points, and its three lines."""
    rows, code = fit.rows, x.expression.code
    codes = rows.codes[fit.design.groups[f].name]
    sweep = Sweep(fit, f, x, np.isin(codes, levels))

    points, lines, own_estimates = [], [], _table_estimates(fit, f)
    for level in levels:
        inside = rows.take(np.flatnonzero(codes == level))
        some = inside.take(scattered(len(inside), _MOST_ROWS))
        y = fit.scored(some)
        points.append(pd.DataFrame({"x": np.ravel(some.values[code]), "y": y}))
        steps, swept = sweep.of(some)
        found = lines_of(
            fit, _Level(fit, f, level, inside, swept, len(steps)), own_estimates[:, level]
        )
        lines.append(pd.DataFrame(found, steps))
    if sweep.held:
        warn(
            f"The lines hold {examples(list(sweep.held))} fixed while {x.expression.name!r} moves. "
            "Write a product as an interaction, such as x:z, to have it follow."
        )
    return points, lines


def _table_estimates(fit: Fitted, f: int) -> Floats:
    """Each level's own effects as in its shrinkage table, or NaN where a line cannot use them.

    Those of a level inside another factor's leave that one's effects out.
    """
    layout = fit.problem.layout
    if fit.problem.nesting[f].sum() > 1:
        return np.full((layout.widths[f], layout.levels[f]), np.nan)
    return np.array([own_effects(fit, f, c, fit.solution.beta) for c in range(layout.widths[f])])


class _Level:
    """One level's rows, and their mean at each step of x. ``swept`` repeats them for each step.

    Attributes
    ----------
    columns, base
        The factor's columns in the rows, and the rest of their linear predictor.
    along, pooled
        The same at the steps.
    """

    def __init__(
        self, fit: Fitted, f: int, level: int, rows: Rows, swept: Rows, steps: int
    ) -> None:
        group, self.f, self.rows, self.swept = fit.design.groups[f], f, rows, swept
        # The effects of the groups inside this one are part of its own scatter.
        self.others = np.flatnonzero(~fit.problem.nesting[:, f]).tolist()
        self.pooled = fit.linear_predictor(swept, self.others).reshape(steps, -1).mean(axis=1)
        along = swept.build(group, slice(0, len(swept)))
        self.along = along.reshape(len(along), steps, -1).mean(axis=2).T
        self.columns = rows.build(group, slice(0, len(rows))).T
        self.base, self.blups = (
            fit.linear_predictor(rows, self.others),
            fit.solution.effects[f][:, level],
        )

    def lines(self, unpooled: Floats) -> dict[str, Floats]:
        """The three linear predictors, given what the level's own effects add."""
        shrunk = self.pooled + self.along @ self.blups
        return {"unpooled": self.pooled + unpooled, "pooled": self.pooled, "shrunk": shrunk}


def straight_lines(fit: Fitted, level: _Level, estimates: Floats) -> dict[str, Floats]:
    """Those of a linear model. The ``estimates`` are the level's own effects, if it has any."""
    if np.isfinite(estimates).all():
        return level.lines(level.along @ estimates)
    both = np.vstack([level.columns.T, fit.observed(level.rows) - level.base])
    white = fit.residual_cov.root(level.rows).whiten(both)
    return level.lines(_least_squares(white[:-1].T, white[-1], level.along))


def mean_curves(fit: GeneralizedFit, level: _Level, _first_step: Floats) -> dict[str, Floats]:
    """A generalized model's mean response. Only the pooled curve lacks the level's zeros too."""
    own = _maximum_likelihood(fit, level.rows, level.columns, level.base, level.blups, level.along)
    mean, curves = mean_response(fit), {}
    for name, eta in level.lines(own).items():
        factors = level.others + fit.design.same_levels(level.f) * (name != "pooled")
        each = fit.predictors(level.swept, factors).items()
        others = {role: values.reshape(len(eta), -1).mean(axis=1) for role, values in each}
        (curves[name],) = mean.values(others | {"mean": eta})
    return curves


def _maximum_likelihood(
    fit: GeneralizedFit, rows: Rows, columns: Floats, base: Floats, start: Floats, at: Floats
) -> Floats:
    """Reweighted least squares. Under separation the line just gets steep, as it should."""
    model, eta = model_of(fit.with_options(kept_rows=rows)), base + columns @ start
    fixed = model.fixed_part(fit.solution.auxiliary[None])
    others = fit.predictors(rows, fit.problem.layout.factors)
    predictors = np.array([list(others.values())[: model.n_random]])
    for _ in range(_NEWTON_STEPS):
        predictors[0, 0] = eta
        terms = model.outcome.terms(predictors, fixed)
        root = np.sqrt(np.abs(terms.weight[0, 0, 0]) + 1e-12 / model.outcome.unit**2)
        change = _least_squares(columns * root[:, None], terms.score[0, 0] / root, columns)
        eta = eta + change / max(np.abs(change).max() / 2 / model.outcome.unit, 1)
    return _least_squares(columns, eta - base, at)


def _least_squares(columns: Floats, y: Floats, at: Floats) -> Floats:
    """The regression's values at some rows, or all NaN if the data leave one of them open."""
    units = np.abs(np.vstack([columns, at])).max(axis=0)
    units[units == 0] = 1
    columns, at = columns / units, at / units
    inverse = np.linalg.pinv(columns, rtol=1e-12)
    estimable = np.allclose(at @ (inverse @ columns), at, rtol=0, atol=1e-6)
    return at @ (inverse @ y) if estimable else np.full(len(at), np.nan)
