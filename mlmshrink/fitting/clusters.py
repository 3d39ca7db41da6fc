"""The clusters of a robust fit: which rows are in which, and whether they are independent."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples


class Clusters(NamedTuple):
    """What they are called, and each fitted row's, numbered from zero without gaps."""

    name: str
    codes: Ints


def clusters_of(fit: Fitted, groups: Any) -> Clusters:
    """Those that the user named or gave, or else the outermost units of the model."""
    fit.require_groups("A cluster-robust covariance", "Use the model's errors, or bootstrap().")
    units = _units(fit)
    outermost = [name for name, codes in units.items() if not _crossing(units, codes)]
    if groups is None and not units:
        raise ValueError(
            "This model has no grouping factor and no series. Give each row's cluster as groups=."
        )
    if groups is None and not outermost:
        raise ValueError(
            f"Robust errors need independent clusters, and none of {examples(units)} holds all the "
            "others. Give groups= that hold them all, or fit the crossed factor as a fixed effect."
        )
    groups = outermost[0] if groups is None else groups
    name, labels = _named(fit, units, groups) if isinstance(groups, str) else _given(fit, groups)
    codes, levels = pd.factorize(labels)
    if len(levels) < 2:
        raise ValueError(f"Robust errors need several clusters, and {name!r} has only one.")
    if crossing := _crossing(units, codes):
        remedy = f"Fit {crossing[0]!r} as a fixed effect instead"
        remedy = f"Use groups={outermost[0]!r}, or groups that hold it" if outermost else remedy
        raise ValueError(
            f"The clusters of {name!r} are not independent in this model: a level of "
            f"{crossing[0]!r} has rows in more than one. {remedy}."
        )
    return Clusters(name, codes)


def owners(inner: Ints, codes: Ints) -> Ints:
    """For each level of ``inner``, the cluster of one of its rows."""
    found = np.zeros(inner.max() + 1, int)
    found[inner] = codes
    return found


def _units(fit: Fitted) -> dict[str, Ints]:
    """By name, the sets of rows that the model correlates."""
    units, cov = dict(fit.rows.codes), fit.residual_cov
    if cov.correlated:
        name = "the series" if cov.series_levels is None else ":".join(cov.series_levels.names)
        units[f"the series of {name}" if name in units else name] = cov.series(fit.rows)
    return units


def _crossing(units: dict[str, Ints], codes: Ints) -> list[str]:
    return [name for name, inner in units.items() if (owners(inner, codes)[inner] != codes).any()]


def _named(fit: Fitted, units: dict[str, Ints], name: str) -> tuple[str, Any]:
    """A factor, the series, a predictor, or one column of a factor, the series or the strata."""
    design, rows, known = fit.design, fit.rows, {}
    for code, values in rows.values.items():
        if code != design.response and values.size == len(rows):
            known[design.variables[code].expression.name] = values.ravel()
    indexes: list[tuple[Any, Any]] = [
        (group.levels, rows.codes[group.name]) for group in design.groups
    ]
    indexes += [(design.residuals.series, rows.positions.get("series"))]
    indexes += [(design.residuals.strata, rows.positions.get("strata"))]
    for index, codes in indexes:
        for place, column in enumerate([] if index is None else index.names):
            known[column] = pd.factorize(index.get_level_values(place))[0][codes]
    known = units | known | units
    for spelling in (name, f"C({name})", f"factor({name})"):
        if spelling in known:
            return name, known[spelling]
    raise ValueError(
        f"The fit has no factor or column {name!r}. Choose from {examples(known, 12)}, or give the "
        f"values themselves, as in groups=data[{name!r}]."
    )


def _given(fit: Fitted, values: Any) -> tuple[str, Any]:
    """Labels for the fitted rows, or for all rows of the original table."""
    name, total = getattr(values, "name", None), len(fit.rows) + len(fit.dropped.positions)
    if np.ndim(values) != 1 or len(values) not in (len(fit.rows), total):
        raise ValueError(
            f"groups= must be a name, or one label for each of the table's {total:,} rows."
        )
    index = fit.rows.index
    kept: Ints = np.arange(len(values))
    if len(values) > len(index):
        kept = fit.dropped.others(total)
        labelled = isinstance(values, pd.Series) and index.isin(values.index).all()
        if labelled and not values.index[kept].equals(index):
            raise ValueError(
                "groups=: its index has the data's labels in another order. Put it in the data's "
                "order, or pass .to_numpy()."
            )
        index = values.index if labelled else pd.RangeIndex(total)
    column = Table(pd.DataFrame(index=index)).outside_array(values, "groups=").take(kept)
    if count := np.count_nonzero(column.missing):
        raise ValueError(
            f"groups= is missing in {count:,} of the fitted rows. Fill it in, or fit without them."
        )
    return name if isinstance(name, str) and name else "groups", column.values
