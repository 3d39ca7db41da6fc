"""Variance components, intraclass correlations, and the covariance that they imply."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, consecutive
from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.apply import new_rows
from mlmshrink.formula.design import Rows
from mlmshrink.formula.table import Table
from mlmshrink.limits import require_memory


def cov_re(fit: Fitted) -> dict[str, pd.DataFrame]:
    """By factor, the covariance matrix of one level's random effects."""
    return {
        group.name: pd.DataFrame(fit.solution.covariance(f), group.columns, group.columns)
        for f, group in enumerate(fit.design.groups)
    }


def correlation(covariance: Floats) -> Floats:
    """The correlation matrix, with NaN beside a zero variance."""
    sd = np.sqrt(covariance.diagonal())
    sd[sd == 0] = np.nan
    return np.asarray(np.clip(covariance / sd / sd[:, None], -1, 1))


def variance_components(fit: Fitted) -> pd.DataFrame:
    """A row for each variance and each covariance, indexed by the parameter's name."""
    rows: dict[str, tuple[Any, ...]] = {}
    for f, group in enumerate(fit.design.groups):
        covariance, names = fit.solution.covariance(f), group.columns
        sd, correlations = np.sqrt(covariance.diagonal()), correlation(covariance)
        for block in consecutive(group.block_sizes):
            own = range(block.start, block.stop)
            for i in own:
                label = f"sd({names[i]}|{group.name})"
                rows[label] = group.name, names[i], None, covariance[i, i], sd[i], np.nan
            for i, j in combinations(own, 2):
                label, pair = f"cor({names[i]},{names[j]}|{group.name})", (names[i], names[j])
                rows[label] = group.name, *pair, covariance[i, j], np.nan, correlations[i, j]
    rows["sigma"] = "Residual", None, None, fit.solution.scale, fit.solution.scale**0.5, np.nan
    columns = ["group", "term", "term2", "variance", "sd", "corr"]
    return pd.DataFrame(list(rows.values()), list(rows), columns)


def icc(fit: Fitted, at: Any) -> pd.DataFrame:
    """Each factor's share of the variance, and the correlation of two rows in one of its groups."""
    variances = mean_variances(fit) if at is None else _variances_at(fit, at)
    residual = fit.solution.scale * fit.problem.mean_inverse_weight
    share = variances / (variances.sum() + residual)
    index = pd.Index([group.name for group in fit.design.groups], name="factor")
    return pd.DataFrame(
        {"variance": variances, "share": share, "icc": fit.problem.nesting @ share}, index
    )


def mean_variances(fit: Fitted) -> Floats:
    """The variance that each factor adds to a row, on average over the rows."""
    solution, exact = fit.solution, fit.solution.optimum.exact
    by_column = (solution.problem.mean_squares @ exact * exact).sum(axis=0) * solution.scale
    return np.array([by_column[columns].sum() for columns in solution.layout.columns])


def _variances_at(fit: Fitted, at: Any) -> Floats:
    if isinstance(at, Mapping) and at:
        at = dict(zip(at, np.broadcast_arrays(*map(np.atleast_1d, at.values())), strict=True))
    rows, complete = new_rows(fit.design, Table(at), fit.design.groups, fixed=False, levels=False)
    if not len(rows) or not complete.all():
        raise ValueError("at= needs a value, with no gaps, for each variable of the random slopes.")
    return np.array([(loads**2).sum(axis=0).mean() for loads in _loads(fit, rows)])


def _loads(fit: Fitted, rows: Rows) -> list[Floats]:
    """For each factor, k × rows: what a level's standardised effects add to each row."""
    solution, everything = fit.solution, slice(0, len(rows))
    return [
        solution.layout.corner(solution.root, f).T @ rows.build(group, everything)
        for f, group in enumerate(fit.design.groups)
    ]


def marginal_cov(fit: Fitted, positions: Any) -> pd.DataFrame:
    """ZΣZ' + σ²/w for the fitted rows at some positions."""
    try:
        chosen = np.atleast_1d(np.arange(len(fit.rows))[positions])
    except IndexError as error:
        raise ValueError(
            f"rows must be positions among the {len(fit.rows):,} fitted rows, a slice, "
            f"or a mask of that length: {error}."
        ) from None
    require_memory(
        25 * len(chosen) ** 2, f"The covariance of {len(chosen):,} rows", "Ask for fewer rows."
    )
    rows = fit.rows.take(chosen)
    weights = 1.0 if rows.weights is None else rows.weights
    covariance = (chosen[:, None] == chosen) * (fit.solution.scale / weights)
    for group, loads in zip(fit.design.groups, _loads(fit, rows), strict=True):
        codes = rows.codes[group.name]
        covariance += loads.T @ loads * (codes[:, None] == codes)
    return pd.DataFrame(covariance, rows.index, rows.index, copy=False)
