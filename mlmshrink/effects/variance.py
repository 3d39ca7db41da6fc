"""Variance components, intraclass correlations, and the covariance that they imply."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.effects.parameters import Component, components, correlation
from mlmshrink.effects.strata import strata_of, stratum_ratios
from mlmshrink.engine.rows.members import touches
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.reduce import column_units
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.working import random_columns
from mlmshrink.formula.apply import new_rows
from mlmshrink.formula.design import Group, Rows
from mlmshrink.formula.residuals import Residuals, level_names
from mlmshrink.formula.table import Table
from mlmshrink.limits import require_memory
from mlmshrink.notices import examples, level_text


def cov_re(fit: Fitted) -> dict[str, pd.DataFrame]:
    """By factor, the covariance matrix of one level's random effects."""
    return {
        group.name: pd.DataFrame(fit.solution.covariance(f), group.columns, group.columns)
        for f, group in enumerate(fit.design.groups)
    }


def variance_components(fit: Fitted) -> pd.DataFrame:
    """A row for each variance and each covariance, indexed by the parameter's name."""
    covariance = fit.solution.root @ fit.solution.root.T
    return component_table(components(fit), covariance[None], residual_variances(fit))


def component_table(
    listed: list[Component], covariances: Floats, residuals: Mapping[str, tuple[str | None, Any]]
) -> pd.DataFrame:
    """That table for each member of a batch, one below the other."""
    labels: list[tuple[str, str | None, str | None]] = [
        (group, terms[0], None if i == j else terms[1]) for _, group, terms, (i, j) in listed
    ]
    labels += [("Residual", stratum, None) for stratum, _ in residuals.values()]
    names = [*(component.name for component in listed), *residuals]
    i, j = np.array([component.columns for component in listed], int).reshape(-1, 2).T
    variance = np.column_stack([covariances[:, i, j], *(value for _, value in residuals.values())])
    paired, corr = np.r_[i != j, np.zeros(len(residuals), bool)], np.full(variance.shape, np.nan)
    corr[:, paired] = correlation(covariances)[:, i[i != j], j[i != j]]
    sd = np.sqrt(np.where(paired, np.nan, variance))
    table = pd.DataFrame(labels, names, ["group", "term", "term2"])
    table = table.iloc[np.tile(np.arange(len(names)), len(covariances))]
    return table.assign(variance=variance.ravel(), sd=sd.ravel(), corr=corr.ravel())


def residual_variances(fit: Fitted) -> dict[str, tuple[str | None, float]]:
    """By name, each stratum, if any, and its variance. Only the identity link has one."""
    if not fit.family.latent:
        return stratum_variances(fit.design.residuals, fit.solution.scale * fit.residual_cov.ratios)
    name = "sigma" if fit.family.parameters == ("sigma",) else "residual"
    return {name: (None, fit.problem.mean_inverse_weight)} if fit.family.link is IDENTITY else {}


def stratum_variances(learnt: Residuals, variances: Floats) -> dict[str, tuple[str | None, Any]]:
    """The same from the variances of the strata, along a first axis."""
    if (strata := learnt.strata) is None:
        return {"sigma": (None, variances[0])}
    names = level_names("sigma", strata, [[n] for n in range(len(strata))])
    return dict(zip(names, zip(map(level_text, strata), variances, strict=True), strict=True))


def icc(fit: Fitted, at: Any) -> pd.DataFrame:
    """Each factor's share of the variance, and the correlation of two rows in one of its groups."""
    (squares, strata), scale = rows_at(fit, at), fit.solution.scale
    residual = fit.problem.mean_inverse_weight
    if strata is not None:
        residual = float(stratum_ratios(fit, strata).mean()) * fit.residual_cov.shares.sum()
    root = fit.solution.optimum.exact * scale**0.5
    columns = batch_icc(fit, squares, root, np.array(scale * residual))
    return pd.DataFrame(columns, factor_index(fit))


def factor_index(fit: Fitted) -> pd.Index:
    """The index of a table with a row for each factor of the mean's formula."""
    return pd.Index([group.name for group in fit.design.of_role("mean").groups], name="factor")


def of_mean(fit: Fitted) -> Flags:
    """The random columns of that formula. The others' effects are no part of a row's variance."""
    return np.array([g.role == "mean" for g in fit.design.groups for _ in g.columns], bool)


def batch_icc(fit: Fitted, squares: Floats, roots: Floats, residual: Floats) -> dict[str, Floats]:
    """`icc_columns` for those factors."""
    columns = icc_columns(fit.problem, fit.problem.nesting, squares * of_mean(fit), roots, residual)
    return {name: values[..., : len(factor_index(fit))] for name, values in columns.items()}


def icc_columns(
    problem: Problem, nesting: Flags, squares: Floats, roots: Floats, residual: Floats
) -> dict[str, Floats]:
    """That table's columns, for roots of the working covariance and mean residual variances."""
    owners = np.repeat(np.eye(len(problem.counts)), problem.layout.widths, axis=0)
    variances = (squares @ roots * roots).sum(axis=-2) @ owners
    total = variances.sum(axis=-1) + residual
    share = variances / total[..., None]
    icc = np.where(problem.of_single_rows, np.nan, (nesting @ share[..., None])[..., 0])
    return {"variance": variances, "share": share, "icc": icc}


def rows_at(fit: Fitted, at: Any) -> tuple[Floats, Ints | None]:
    """The mean products of each block's working columns in the fitted rows or in ``at``.

    Also returns the strata, if ``at`` has any.
    """
    if at is None:
        return fit.problem.mean_squares, None
    if isinstance(at, Mapping) and at:
        known = {
            name for v in fit.design.variables.values() for name in v.expression.columns.values()
        }
        known |= set(fit.design.residuals.strata_columns)
        if not known & set(at):
            raise ValueError(
                f"at= names none of the model's columns: {examples(sorted(known), 12)}."
            )
        at = dict(zip(at, np.broadcast_arrays(*map(np.atleast_1d, at.values())), strict=True))
    table, layout = Table(at), fit.problem.layout
    columns = fit.design.residuals.strata_columns
    if (
        columns
        and set(table.names) == set(columns)
        and not any(_has_slope(fit, c) for c in columns)
    ):
        return fit.problem.mean_squares, strata_of(fit, table)
    rows, complete = new_rows(fit.design, table, fit.design.groups, fixed=False)
    if not len(rows) or not complete.all():
        raise ValueError("at= needs a value, with no gaps, for each variable of the random slopes.")
    parts = [random_columns(fit, rows, slice(0, len(rows)), f) for f in layout.factors]
    random = (
        np.vstack([np.zeros((0, len(rows))), *parts]) * column_units(fit.design)[:, None] ** 0.5
    )
    return random @ random.T / len(rows) * layout.in_block, strata_of(fit, table)


def _has_slope(fit: Fitted, column: str) -> bool:
    terms = (t for g in fit.design.groups for matrix, _ in g.terms for t in matrix.terms.values())
    variables = (fit.design.variables[code] for codes, _ in terms for code in codes)
    return any(column in variable.expression.columns.values() for variable in variables)


def r2(fit: Fitted) -> pd.Series:
    """The shares of the fixed effects, and of all effects, in the variance of a row."""
    problem, solution = fit.problem, fit.solution
    # In the working basis, β lacks the part that was taken out of y.
    beta = solution.final.beta[0] - np.linalg.solve(solution.fixed_map, problem.fixed_map[:-1, -1])
    spread = problem.fixed_squares - np.outer(problem.fixed_means, problem.fixed_means)
    constant = fit.design.fixed.constant[problem.kept]
    if constant.any():
        # A constant has no variance, but a huge one would leave its rounding error.
        beta -= np.linalg.solve(solution.fixed_map, constant) * (problem.fixed_means @ beta)
    fixed = max(beta @ spread @ beta, 0) * problem.nobs / (problem.nobs - 1)
    fixed = fixed if np.isfinite(fit.beta[fit.reported]).all() else np.nan
    variances = icc(fit, None)["variance"]
    total = fixed + variances.sum() + solution.scale * problem.mean_inverse_weight
    random = variances[~problem.of_single_rows[: len(variances)]].sum()
    return pd.Series({"marginal": fixed / total, "conditional": (fixed + random) / total})


def _loads(fit: Fitted, rows: Rows) -> list[Floats]:
    """For each factor, k × rows: what a level's standardised effects add to each row."""
    solution, everything = fit.solution, slice(0, len(rows))
    return [
        solution.layout.corner(solution.root, f).T @ rows.build(group, everything)
        for f, group in enumerate(fit.design.groups)
    ]


def marginal_cov(fit: Fitted, positions: Any) -> pd.DataFrame:
    """ZΣZ' plus the residuals' covariance, for the fitted rows at some positions."""
    try:
        chosen = np.atleast_1d(np.arange(len(fit.rows))[positions])
    except IndexError as error:
        raise ValueError(
            f"rows must be positions among the {len(fit.rows):,} fitted rows, a slice, "
            f"or a mask of that length: {error}."
        ) from None
    require_memory(
        50 * len(chosen) ** 2, f"The covariance of {len(chosen):,} rows", "Ask for fewer rows."
    )
    rows = fit.rows.take(chosen)
    sds = np.sqrt(fit.solution.scale * fit.residual_cov.variances(rows))
    covariance = fit.residual_cov.correlations(fit.rows, chosen) * sds * sds[:, None]
    for group, loads in zip(fit.design.groups, _loads(fit, rows), strict=True):
        covariance += loads.T @ loads * _overlap(group, rows)
    return pd.DataFrame(covariance, rows.index, rows.index, copy=False)


def _overlap(group: Group, rows: Rows) -> Floats:
    """The covariance between rows that a factor's effects would give, with a variance of one."""
    codes = rows.codes[group.name]
    if not group.linked:
        return np.asarray(codes[:, None] == codes)
    size = 24 * len(rows) * len(group.levels)
    require_memory(size, f"The covariance of {len(rows):,} rows", "Ask for fewer rows.")
    loads = np.zeros((len(rows), len(group.levels)))
    for levels, shares in touches(codes):
        loads[np.arange(len(rows)), levels] += shares
    root = group.relation.from_levels(loads) if group.relation else loads
    return root @ root.T
