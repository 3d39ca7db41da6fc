"""Marginal means along one predictor, and the fitted rows in the same coordinates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.effects.mean_scale import mean_scale, require_mean_scale
from mlmshrink.engine.rows.members import touches
from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.spelling import variable_label
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.marginal.columns import Columns
from mlmshrink.inference.marginal.grid import Grid, Names, listed
from mlmshrink.inference.marginal.tables import of_cells
from mlmshrink.plots.effects import Effects

_STEPS, _BINS, _MOST_POINTS, _MOST_PANELS = 100, 10, 5000, 36
# A proportion of fewer rows than this says little.
_FEW_ROWS = 4


def effects_of(
    fit: Fitted, x: str | None, by: Names, at: Mapping[str, Any] | None, weights: str,
    which: str | None, data: bool, denominator: Denominator, alpha: float,
) -> Effects:  # fmt: skip
    """The first of ``by`` makes the series, and the others make the panels."""
    which = ("linear" if mean_scale(fit) is None else "mean") if which is None else which
    columns = Columns(fit, [*listed(x), *listed(by)], at)
    taken = [*map(columns.find, listed(by))]
    x = next((name for name in columns.values if name not in taken), None) if x is None else x
    if not isinstance(x, str):
        raise ValueError("Name one column of the fixed part as x, and any others in by=.")
    along, given = columns.find(x), set(map(columns.find, at or ()))
    continuous = not columns.is_factor(along)
    chosen = {name: _typical_three(columns, name) for name in taken if name not in given}
    if continuous:
        chosen[along] = _steps(columns, along, along in given)
    settings = {name: columns.values[name] for name in given}
    settings |= {name: values for name, values in chosen.items() if not columns.is_factor(name)}
    outer = [_shown(columns, name) for name in listed(by)]
    grid = Grid(fit, _shown(columns, x), outer, settings, weights, which=which)
    table, mean = of_cells(grid, denominator, alpha), grid.mean

    # An ordinal response's categories take the colours. A nested x has its parents in its labels.
    categories = grid.scale.categories if mean else None
    coloured = taken[: categories is None]
    panels = [name for name in grid.by if name not in coloured]
    roles = {"panel": panels, "series": coloured, "x": grid.factors[0]}
    places = {role: _distinct(grid.cells, names) for role, names in roles.items()}
    if len(places["panel"]) > _MOST_PANELS:
        raise ValueError(f"by= makes over {_MOST_PANELS} panels. Choose some levels with at=.")
    predicted = pd.DataFrame({role: _among(places[role], grid.cells) for role in roles})
    if continuous:
        predicted["x"] = grid.columns.values[along][grid.cells[along].to_numpy()]
    series = [", ".join(row.values()) for row in _texts(grid, places["series"])]
    key = _label(columns, coloured[0]) if coloured else ""
    if categories is not None:
        series, key = list(map(str, categories)), str(categories.name)
        predicted = pd.concat([predicted.assign(series=j) for j in range(len(categories))])
    predicted[["estimate", "lower", "upper"]] = table[["estimate", "lower", "upper"]].to_numpy()

    response, observed = _response_label(grid), predicted.iloc[:0].assign(y=0.0)
    for name in _held_offsets(grid) if which not in ("zero", "dispersion") else ():
        values = grid.columns.values[name]
        response += f" at {name} = {values[0]:.4g}" if len(values) == 1 else ""
    on_scale = which == "mean" or (not mean and fit.family.link is IDENTITY)
    dated = continuous and grid.columns.values[along].dtype.kind not in "fiu"
    if data and fit.kept_rows is not None and on_scale and not dated:
        observed = _observed(grid, places, along if continuous else None, mean)
    levels = pd.MultiIndex.from_frame(grid.labels(places["x"])).to_flat_index()
    titles = [
        ", ".join(f"{_label(columns, name)} = {text}" for name, text in row.items())
        for row in _texts(grid, places["panel"])
    ]
    return Effects(
        predicted, observed, titles, series, None if continuous else levels,
        categories is not None or not all(map(columns.is_factor, coloured)),
        (_label(columns, along), response, key),
    )  # fmt: skip


def _shown(columns: Columns, name: str) -> str:
    """A column that enters only as a factor such as ``C(x > 2)`` is shown by that one's levels."""
    design, column = columns.fit.design, columns.find(name)
    users = [design.variables[c] for c in design.predictors if columns.used_by([c]) == {column}]
    return users[0].expression.name if len(users) == 1 and users[0].levels is not None else column


def _label(columns: Columns, column: str) -> str:
    code = columns.code_of(_shown(columns, column))
    return column if code is None else variable_label(columns.fit.design.variables[code])


def _numbers(columns: Columns, column: str) -> Floats:
    if columns.fit.kept_rows is None or (numbers := columns.observed(column)) is None:
        raise ValueError(
            f"The fit does not have the values of {column!r}. Give some: at={{{column!r}: [...]}}."
        )
    return numbers


def _steps(columns: Columns, column: str, given: bool) -> Any:
    """Across the rows' range, or across the user's values."""
    if given and columns.values[column].dtype.kind not in "fiu":
        return columns.values[column].sort_values()
    numbers = columns.values[column] if given else _numbers(columns, column)
    if numbers.min() == numbers.max():
        raise ValueError(
            f"{column!r} is held at one value. Give its ends: at={{{column!r}: [...]}}."
        )
    return np.linspace(numbers.min(), numbers.max(), _STEPS)


def _typical_three(columns: Columns, column: str) -> Any:
    """A covariate's mean and one sd to each side, in round numbers. A few values are all kept."""
    if columns.is_factor(column):
        return None
    if len(distinct := np.unique(numbers := _numbers(columns, column))) <= 4:
        return distinct
    three = numbers.mean() + numbers.std() * np.array([-1, 0, 1])
    rounded = three.round(1 - int(np.floor(np.log10(numbers.std())))) + 0.0
    return rounded.clip(distinct[0], distinct[-1])


def _distinct(cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    return cells[names].drop_duplicates().sort_values(names) if names else cells[[]].iloc[:1]


def _among(places: pd.DataFrame, cells: pd.DataFrame) -> Ints:
    """Each cell's position among some distinct ones, or -1."""
    if not places.shape[1]:
        return np.zeros(len(cells), int)
    wanted = pd.MultiIndex.from_frame(cells[places.columns])
    return pd.MultiIndex.from_frame(places).get_indexer(wanted)


def _texts(grid: Grid, places: pd.DataFrame) -> list[dict[str, str]]:
    """For each cell, its columns' values as text."""
    labels = grid.labels(places).map(lambda v: f"{v:.6g}" if isinstance(v, float) else str(v))
    return labels.to_dict("records") or [{}]


def _held_offsets(grid: Grid) -> list[str]:
    """The offsets' columns, unless one of them varies in the figure."""
    used = grid.columns.pieces[-1][0]
    return [] if used & set(grid.cells) else sorted(used)


def _response_label(grid: Grid) -> str:
    fit = grid.fit
    name, levels = fit.design.response_name, fit.design.variables[fit.design.response].levels
    if not grid.mean:
        return name if fit.family.link is IDENTITY else f"{name} ({fit.family.labels[1]} scale)"
    if grid.which != "mean" and not fit.family.categories:
        return grid.scale.response + " without the extra zeros" * (grid.which == "conditional")
    if fit.family.categories:
        return "Probability"
    if levels is not None:
        return f"Probability of {name} = {levels[-1]}"
    if fit.family.form == "successes":
        successes = name[6:].split(",")[0].strip() if name.startswith("cbind(") else name
        return f"Probability of {successes}"
    return require_mean_scale(fit).response


def _observed(
    grid: Grid, places: dict[str, pd.DataFrame], along: str | None, mean: bool
) -> pd.DataFrame:
    """Each row goes with its own levels, and with the nearest of a covariate's values."""
    fit, columns, cells = grid.fit, grid.columns, {}
    for name in (name for name in grid.cells if name != along):
        if columns.is_factor(name):
            cells[name] = columns.positions(name)
        elif (numbers := columns.observed(name)) is not None:
            values = columns.values[name].to_numpy(float)
            cells[name] = np.abs(numbers[:, None] - values).argmin(axis=1)
        else:
            cells[name] = np.full(len(fit.rows), -1)
    rows = pd.DataFrame(cells, range(len(fit.rows)))
    roles = ["panel", "series", *["x"] * (along is None)]
    points = pd.DataFrame({role: _among(places[role], rows) for role in roles})
    shown = (points >= 0).all(axis=1)
    if along is not None:
        points["x"] = columns.observed(along)
        shown &= points["x"].between(*columns.values[along][[0, -1]])
    if count := fit.family.categories:
        y = fit.observed(fit.rows)
        each = (points.assign(series=j, y=1.0 * (y == j))[shown] for j in range(count))
        return pd.concat([_proportions(fit, own, along is not None) for own in each])
    points["y"] = _responses(grid, mean)
    if fit.family.latent and np.isin(fit.observed(fit.rows), (0, 1)).all():
        return _proportions(fit, points[shown], along is not None)
    return points[shown].sample(min(shown.sum(), _MOST_POINTS), random_state=0)


@np.errstate(divide="ignore")
def _responses(grid: Grid, mean: bool) -> Floats:
    """On the scale of the curves, and moved to their offset unless that varies along them."""
    fit, y = grid.fit, grid.fit.observed(grid.fit.rows)
    if _held_offsets(grid):
        link = fit.family.link
        y = link.mean(link.of_mean(y) - fit.rows.offset(fit.design) + grid.rows["mean"][0, -1])
    return require_mean_scale(fit).of_left_side.mean(y) if mean else y


def _proportions(fit: Fitted, points: pd.DataFrame, continuous: bool) -> pd.DataFrame:
    """Zeros and ones are averaged in bins of x, or by cell in each group of the coarsest factor."""
    keys = [points["panel"], points["series"]]
    if continuous and points["x"].nunique() > 2 * _BINS:
        keys.append(np.ceil(points.groupby(keys)["x"].rank(pct=True) * _BINS))
    else:
        keys.append(points["x"])
    for group in sorted(fit.design.groups, key=lambda g: len(g.levels))[: not continuous]:
        finer = [*keys, touches(fit.rows.codes[group.name])[0][0][points.index]]
        keys = finer if len(points) >= _FEW_ROWS * points.groupby(finer).ngroups else keys
    return points.groupby([np.asarray(key) for key in keys]).mean().reset_index(drop=True)
