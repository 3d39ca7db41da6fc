"""What a paper's table says of some fits."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.sandwich import sandwich_notes
from mlmshrink.formula import spelling
from mlmshrink.keywords import explained
from mlmshrink.models.coefficients import coefficients, named_fits
from mlmshrink.models.results import MixedResults
from mlmshrink.models.table_layout import ModelTable

_FIXED, _RANDOM, _FIT, _SIZE = "Fixed effects", "Variance components", "Fit", "Sample"


@explained
def table(
    fits: MixedResults | Sequence[MixedResults] | Mapping[str, MixedResults],
    *,
    ratios: bool = False,
    labels: Mapping[str, str] | None = None,
    digits: int | None = None,
    ddf: str | None = None,
    alpha: float = 0.05,
) -> ModelTable:
    """Put fits side by side: coefficients, variances, ICCs, R², AIC, and the rows and groups.

    Parameters
    ----------
    fits : a fit, a list of fits, or a dict of fits by heading
    ratios : bool
        Show odds, rate or hazard ratios for the fits whose link, or ``log(y)``, gives them.
    labels : dict, optional
        New labels for some coefficients, by their names or their usual labels.
    digits : int, optional
        The decimals of the coefficients and variances. By default two, or more for a small one.
    ddf, alpha
        As in ``coef_table``.

    Returns
    -------
    ModelTable
        With ``as_text()``, ``as_markdown()``, ``as_html()``, ``as_latex()`` and ``to_frame()``.
    """
    if digits is not None and not (isinstance(digits, Integral) and 0 <= digits <= 15):
        raise ValueError(f"digits must be a whole number from 0 to 15, not {digits!r:.60}.")
    named = named_fits(fits)
    fixed = coefficients(named, alpha, ddf, ratios, labels)
    parts = {_FIXED: {model: found.table for model, found in fixed.items()}}
    for title, figures in ((_RANDOM, _variances), (_FIT, _measures), (_SIZE, _sizes)):
        parts[title] = {
            model: pd.Series(figures(fit), dtype=float).to_frame("estimate")
            for model, fit in named.items()
        }
    columns = pd.MultiIndex.from_product([named, fixed[next(iter(named))].table.columns])
    joined = {
        title: pd.concat(part, axis=1).reindex(_merged_order(part), columns=columns)
        for title, part in parts.items()
    }
    rows = {
        title: [_row(title, label, values, digits) for label, values in part.iterrows()]
        for title, part in joined.items()
        if len(part)
    }
    interval = f"{100 * (1 - alpha):g}% CI"
    header = ["", *(cell for found in fixed.values() for cell in (found.kind, interval, "p"))]
    numbers = pd.concat(joined, names=["part", "label"])
    return ModelTable(numbers, list(named), header, rows, _notes(named))


def _variances(fit: MixedResults) -> dict[str, float]:
    design, found = fit._fit.design, {}
    for row in fit.variance_components().itertuples():
        terms = [spelling.label(design, t) for t in (row.term, row.term2) if isinstance(t, str)]
        if row.Index.startswith(("sigma", "residual")):
            # A known scale only says that the weights, or a matrix, are the rows' variances.
            if terms or fit._fit.family.latent or fit._fit.known_scale is None:
                found["Residual variance" + f" ({row.term})" * bool(terms)] = row.variance
        elif len(terms) == 1:
            found[f"Var({terms[0]} | {row.group})"] = row.variance
        else:
            found[f"Cor({terms[0]}, {terms[1]} | {row.group})"] = row.corr
    # The strata's own variances stand for their ratios.
    others = fit.residual_params.drop(fit.variance_components().index, errors="ignore")
    return found | {n: v for n, v in others.items() if not n.startswith("ratio(")}


def _measures(fit: MixedResults) -> dict[str, float]:
    icc, r2 = fit.icc()["icc"].dropna(), fit.r2()
    found = {f"ICC ({factor})": value for factor, value in icc.items()}
    return found | {f"{kind.title()} R²": value for kind, value in r2.items()} | {"AIC": fit.aic}


def _sizes(fit: MixedResults) -> dict[str, float]:
    groups: dict[str, float] = {
        f"Groups ({group.name})": len(group.levels) for group in fit._fit.design.groups
    }
    return {"Observations": fit.nobs, **groups}


def _merged_order(part: Mapping[str, pd.DataFrame]) -> list[str]:
    """All labels, with the residuals' after the random effects'.

    A new one goes before the first known one that follows it in its own fit.
    """
    order: list[str] = []
    for own in part.values():
        place = len(order)
        for label in reversed(own.index):
            if label in order:
                place = order.index(label)
            else:
                order.insert(place, label)
    return sorted(order, key=lambda label: not label.startswith(("Var(", "Cor(")))


def _row(part: str, label: str, values: pd.Series, digits: int | None) -> list[str]:
    """A row has one number of decimals, at which its shortest interval still has two digits."""
    models = values.to_numpy().reshape(-1, 4)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(models[:, 2] - models[:, 1] if part == _FIXED else models[:, 0])
    smallest = sizes[sizes > 0].min(initial=1)
    decimals = max(2, 1 - int(np.floor(np.log10(smallest)))) if digits is None else digits
    if part in (_FIT, _SIZE) or (part == _RANDOM and label.lower().startswith("cor(")):
        decimals = 0 if part == _SIZE else 1 if label == "AIC" else 2

    def number(value: float) -> str:
        if not np.isfinite(value):
            return {np.inf: "∞", -np.inf: "-∞"}.get(value, "")
        extreme = abs(value) >= 1e9 or (digits is None and decimals > 6)
        return f"{value:.2e}" if extreme and value else f"{value:z.{min(decimals, 15)}f}"

    cells = [label]
    for estimate, lower, upper, p in models:
        interval = "" if np.isnan(lower) else f"[{number(lower)}, {number(upper)}]"
        cells += [number(estimate), interval, "<0.001" if p < 0.001 else f"{p:.3f}" * bool(p > 0)]
    return cells


def _notes(fits: Mapping[str, MixedResults]) -> list[str]:
    """What a reader must know before comparing the numbers."""
    notes = []
    for model, fit in fits.items():
        separated = spelling.labels(fit._fit.design, fit._fit.separated).values()
        findings = ["the fit did not converge"] * (not fit.converged)
        findings += ["the fit is singular"] * fit.singular
        findings += [f"no finite estimate of {', '.join(separated)}"] * bool(separated)
        notes += [f"{model}: {'; '.join(findings)}."] * bool(findings)
        notes += [f"{model}: {note}" for note in sandwich_notes(fit._fit)]
    if any("zero" in fit._fit.design.secondary for fit in fits.values()):
        notes.append("The rows that begin with zero: are about the odds of an extra zero.")
    if any("dispersion" in fit._fit.design.secondary for fit in fits.values()):
        notes.append("The rows that begin with dispersion: are about the family's dispersion.")
    if any(fit._fit.family.link is not IDENTITY for fit in fits.values()):
        notes.append("A generalized model's variances, ICC and R² are on the scale of its link.")
    if unlike := _other_references(fits):
        notes.append(f"The models differ in the reference level of {', '.join(unlike)}.")
    alike = {
        (fit._fit.design.response_name, fit.nobs, fit.method == "REML" and _fixed_part(fit))
        for fit in fits.values()
    }
    if len(alike) > 1:
        reml = ", and under REML the same fixed effects" * any(key[2] for key in alike)
        notes.append(f"AIC compares only models with the same response and rows{reml}.")
    return notes


def _other_references(fits: Mapping[str, MixedResults]) -> list[str]:
    """The factors whose coefficients share a name in two fits, but not the level they are from."""
    references: dict[tuple[str, str], set[frozenset[str]]] = {}
    for fit in (fit._fit for fit in fits.values()):
        parts = [
            part for name in fit.coefficient_names for part in spelling.parts(fit.design, name)
        ]
        texts = {text for text, _ in parts}
        for text, variable in parts:
            stem = f"{variable.expression.name}[T." if variable else ""
            if variable and variable.levels is not None and text.startswith(stem):
                omitted = (n for n in map(str, variable.levels) if f"{stem}{n}]" not in texts)
                key = spelling.variable_label(variable), text
                references.setdefault(key, set()).add(frozenset(omitted))
    unlike = (key for key, each in references.items() if not frozenset.intersection(*each))
    return list(dict.fromkeys(label for label, _ in unlike))


def _fixed_part(fit: Any) -> frozenset[tuple[str, ...]]:
    return frozenset(spelling.identity(fit._fit.design, name) for name in fit._fit.names)
