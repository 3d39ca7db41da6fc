"""What the summary says, in lmer's order."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from mlmshrink.arrays import consecutive
from mlmshrink.effects import variance
from mlmshrink.effects.parameters import correlation
from mlmshrink.effects.residual_table import matrices, residual_table
from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.sandwich import sandwich_notes
from mlmshrink.fitting.solve import solver_note
from mlmshrink.fitting.state import Fitted
from mlmshrink.models.report import Section, Summary, figures
from mlmshrink.notices import examples, level_text

# As in lmer, a larger matrix of correlations is left to cov_params().
_MAX_CORRELATED = 12


def summarise(
    fit: Fitted,
    coef_table: Callable[..., pd.DataFrame],
    pearson: Callable[[], pd.Series],
    alpha: float | None,
    notes: list[str],
) -> Summary:
    """The summary of a fit with these tests and residuals. An ``alpha`` shows intervals too."""
    level = 0.05 if alpha is None else alpha
    coefficients = coef_table(alpha=level)
    ends = [f"[{level / 2:g}", f"{1 - level / 2:g}]"]
    sections = [
        _heading(fit),
        _residuals(fit, pearson),
        _random_effects(fit),
        *_residual_covariances(fit),
        _iccs(fit),
        _fixed_effects(coefficients, [] if alpha is None else ends),
        _correlations(fit),
        Section(lines=[*notes, *_notes(fit)]),
    ]
    shown = [section for section in sections if section.rows or section.lines]
    return Summary(shown, partial(_numbered, _facts(fit), coefficients, ends))


def _facts(fit: Fitted) -> dict[str, object]:
    """What statsmodels' first table says of a model, in its words."""
    return {
        "Dependent Variable:": fit.design.response_name,
        "No. Observations:": fit.problem.nobs,
        **{f"No. Groups ({group.name}):": len(group.levels) for group in fit.design.groups},
        "Method:": "REML" if fit.reml else "ML",
        "Scale:": fit.solution.scale,
        "Log-Likelihood:": -fit.solution.value / 2,
        "Converged:": "Yes" if fit.solution.optimum.converged else "No",
    }


def _numbered(
    facts: dict[str, object], coefficients: pd.DataFrame, ends: list[str]
) -> list[pd.DataFrame]:
    """The two tables of a MixedLM's summary."""
    columns = ["Coef.", "Std.Err.", "t", "P>|t|", *ends]
    table = coefficients[["estimate", "se", "t", "p", "lower", "upper"]].set_axis(columns, axis=1)
    return [pd.DataFrame(list(facts.items())), table]


def _heading(fit: Fitted) -> Section:
    values = {
        "REML criterion" if fit.reml else "Deviance": fit.solution.value,
        "AIC": fit.aic,
        "BIC": fit.bic,
    }
    formula = " ".join(fit.design.formula.split())
    criteria = ", ".join(f"{name}: {value:.3f}" for name, value in values.items())
    return Section(lines=[*fit.heading(), f"Formula: {formula}", criteria])


def _residuals(fit: Fitted, pearson: Callable[[], pd.Series]) -> Section:
    if fit.kept_rows is None:
        return Section()
    scaled = pearson().to_numpy() / fit.solution.scale**0.5
    quantiles = [f"{value:.4f}" for value in np.quantile(scaled, [0, 0.25, 0.5, 0.75, 1])]
    return Section("Scaled residuals", ["Min", "1Q", "Median", "3Q", "Max"], [quantiles], labels=0)


def _random_effects(fit: Fitted) -> Section:
    labels, variances, correlations = [], [], []
    for f, group in enumerate(fit.design.groups):
        covariance = fit.solution.covariance(f)
        matrix = correlation(covariance)
        for block in consecutive(group.block_sizes):
            for i in range(block.start, block.stop):
                labels.append([group.name if i == block.start else "", group.columns[i]])
                variances.append(covariance[i, i])
                correlations.append([f"{value:.2f}" for value in matrix[i, block.start : i]])
    for stratum, variance_of_rows in variance.residual_variances(fit).values():
        known = "(known)" * bool(fit.known_scale == variance_of_rows and not fit.family.latent)
        stratum = "(mean)" if "dispersion" in fit.design.secondary else stratum
        labels.append(["Residual", f"{stratum or ''} {known}".strip()])
        variances.append(variance_of_rows)
        correlations.append([])

    width = max(map(len, correlations))
    columns = zip(
        labels, figures(variances), figures(np.sqrt(variances)), correlations, strict=True
    )
    rows = [[*label, v, sd, *corr, *[""] * (width - len(corr))] for label, v, sd, corr in columns]
    header = ["Groups", "Name", "Variance", "Std.Dev.", *["Corr", *[""] * width][:width]]
    groups = "; ".join(f"{group.name}, {len(group.levels)}" for group in fit.design.groups)
    lines = [
        *fit.residual_cov.description(),
        f"Number of obs: {fit.problem.nobs}" + f", groups: {groups}" * bool(groups),
    ]
    counts = [len(positions) for positions in fit.dropped]
    causes = zip(counts, ("with missing values", "with a weight of zero"), strict=True)
    if any(counts):
        lines.append("Rows dropped: " + ", ".join(f"{n} {cause}" for n, cause in causes if n))
    return Section("Random effects" if groups else "Variances", header, rows, labels=2, lines=lines)


def _residual_covariances(fit: Fitted) -> list[Section]:
    """Where the correlation has more than the one parameter that its own line gives."""
    learnt, sections = fit.design.residuals, []
    if len(learnt.parameters) < 2:
        return []
    for label, table in matrices(residual_table(fit, False)).items():
        values, names = table.to_numpy(), list(map(level_text, table.index))
        if len(values) <= _MAX_CORRELATED:
            cells = np.array([[f"{r:z.3f}" for r in row] for row in correlation(values)], object)
            lower = np.tril_indices(len(values))
            cells[lower] = figures(values[lower])
            title = "Residual covariance" + f" for {level_text(label)}" * (label != "")
            rows = [[name, *row] for name, row in zip(names, cells, strict=True)]
            sections.append(
                Section(f"{title} (correlations above the diagonal)", ["", *names], rows)
            )
    return sections


def _iccs(fit: Fitted) -> Section:
    table, residual = variance.icc(fit, None), fit.problem.mean_inverse_weight
    rows = [
        [name, f"{share:.4f}", "" if np.isnan(icc) else f"{icc:.4f}"]
        for name, _, share, icc in table.itertuples()
    ]
    varies = any(group.columns != ["Intercept"] for group in fit.design.groups)
    varies |= not fit.family.latent and not np.isclose(residual, 1, rtol=1e-12)
    varies |= "dispersion" in fit.design.secondary
    title = "Intraclass correlations" + " (variances averaged over the rows)" * varies
    latent = f"On the latent scale, where the residual variance is {residual:.4g}"
    apart = "For rows too far apart to share their residuals"
    lines = [latent] * bool(rows and fit.family.link is not IDENTITY)
    lines += ["Tails this heavy have no finite variance"] * bool(rows and np.isinf(residual))
    lines += [apart] * bool(rows and fit.residual_cov.correlated)
    return Section(title, ["Groups", "Share", "ICC"], rows, lines=lines)


def _fixed_effects(table: pd.DataFrame, ends: list[str]) -> Section:
    # An estimate that is zero but for rounding must not ask for sixteen decimals.
    estimates = table["estimate"].mask(table["t"].abs() <= 1e-9, 0.0)
    columns = [
        table.index,
        figures(estimates),
        figures(table["se"]),
        [f"{df:.1f}" for df in table["df"]],
        [f"{t:z.3f}" for t in table["t"]],
        ["<2e-16" if p < 2e-16 else f"{p:#.3g}" for p in table["p"]],
    ]
    header = ["", "Estimate", "Std. Error", "df", "t value", "Pr(>|t|)"]
    if ends:
        header += ends
        columns += [figures(table["lower"]), figures(table["upper"])]
    return Section("Fixed effects", header, list(zip(*columns, strict=True)))


def _correlations(fit: Fitted) -> Section:
    names, root = fit.coefficient_names, fit.cov_root
    if len(names) > _MAX_CORRELATED or fit.separated:
        return Section()
    matrix = correlation(root.T @ root)
    rows = [
        [names[i], *(f"{matrix[i, j]:z.3f}" if j < i else "" for j in range(len(names) - 1))]
        for i in range(1, len(names))
    ]
    short = [name if len(name) <= 10 else f"{name[:4]}..{name[-4:]}" for name in names[:-1]]
    short = short if len(set(short)) == len(short) else names[:-1]
    return Section("Correlation of fixed effects", ["", *short], rows)


def _notes(fit: Fitted) -> list[str]:
    notes, optimum = sandwich_notes(fit), fit.solution.optimum
    notes += [
        f"The levels of {group.name} are related as level_cov gives; {np.count_nonzero(counts):,} "
        f"of the {len(counts):,} have rows."
        for group, counts in zip(fit.design.groups, fit.problem.counts, strict=True)
        if group.relation
    ]
    if fit.aliased:
        notes.append(f"Aliased columns dropped: {examples(fit.aliased, 20)}")
    notes += fit.separation()
    notes += fit.edges()
    columns = zip(fit.design.groups, fit.solution.layout.columns, strict=True)
    if singular := [group.name for group, place in columns if optimum.zero[place].any()]:
        notes.append(
            f"Singular fit: for {', '.join(singular)}, the estimate of a variance, or of that of "
            "a combination of effects, is exactly zero."
        )
    notes += [f"Singular fit: {finding}." for finding in fit.residual_cov.at_bounds]
    notes += fit.residual_cov.notes
    if fit.solution.no_residual:
        notes.append("Singular fit: the estimate of the residual variance tends to zero.")
    if (error := fit.solution.numerical_error) is not None:
        notes.append("The fit did not converge. " * (not error.acceptable) + solver_note(error))
    if not optimum.converged and (error is None or error.acceptable):
        notes.append(f"The fit did not converge: the criterion could fall by {optimum.gain:.2g}.")
    return notes
