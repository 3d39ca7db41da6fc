"""Several fits' coefficients under common labels, for a table or a figure."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.effects.mean_scale import mean_scale
from mlmshrink.formula import spelling
from mlmshrink.notices import examples


class Coefficients(NamedTuple):
    """One fit's ``estimate, lower, upper, p`` by label, and what its estimates are called."""

    table: pd.DataFrame
    kind: str


def named_fits(fits: Any) -> dict[str, Any]:
    """One fit, a list or a dict, by name: their responses' if those differ, or else numbered."""
    listed = list(fits.values()) if isinstance(fits, Mapping) else fits
    listed = list(listed) if isinstance(listed, list | tuple) else [fits]
    if not listed or not all(hasattr(fit, "_fit") for fit in listed):
        raise ValueError("Give a fit of lmer or glmer, a list of them, or a dict of them by name.")
    names = [fit._fit.design.response_name for fit in listed]
    names = list(map(str, fits)) if isinstance(fits, Mapping) else names
    if len(set(names)) < len(names):
        names = [f"Model {number}" for number in range(1, len(names) + 1)]
    return dict(zip(names, listed, strict=True))


def coefficients(
    fits: Mapping[str, Any], alpha: float, ddf: str | None, ratios: bool, labels: Any
) -> dict[str, Coefficients]:
    """By fit, main effects first. ``a:b`` and ``b:a`` share a label, but two codings do not."""
    tables = {model: fit.coef_table(ddf=ddf, alpha=alpha) for model, fit in fits.items()}
    first: dict[tuple[str, ...], str] = {}
    readable: dict[str, str] = {}
    for model, table in tables.items():
        design, of_mean = fits[model]._fit.design, set(fits[model]._fit.names)
        degrees = {
            n: len(spelling.parts(design, n)) if n in of_mean else np.inf for n in table.index
        }
        tables[model] = table = table.loc[sorted(degrees, key=degrees.__getitem__)]
        table.index = [first.setdefault(spelling.identity(design, n), n) for n in table.index]
        readable = {name: spelling.label(design, name) for name in table.index} | readable
    readable = _relabelled(spelling.distinct(readable), labels)

    found = {}
    for model, table in tables.items():
        table, kind = table[["estimate", "lower", "upper", "p"]].rename(readable), "Estimate"
        if ratios and (scale := mean_scale(fits[model]._fit)) and scale.ratio:
            bases = np.where(table.index.str.startswith("dispersion: "), 1, scale.log_base)
            with np.errstate(over="ignore"):
                table.iloc[:, :3], kind = np.exp(table.iloc[:, :3] * bases[:, None]), scale.ratio
        found[model] = Coefficients(table, kind)
    if ratios and all(kind == "Estimate" for _, kind in found.values()):
        raise ValueError("ratios=True needs a log, logit or cloglog link, or log(y) on the left.")
    return found


def _relabelled(readable: dict[str, str], labels: Any) -> dict[str, str]:
    if labels is not None and not isinstance(labels, Mapping):
        raise ValueError("labels= must be a dict from coefficients to their new labels.")
    given = dict(labels or {})
    if unknown := [key for key in given if key not in (*readable, *readable.values())]:
        known = examples(readable.values(), 20)
        raise ValueError(f"There is no coefficient {unknown[0]!r}. Choose from {known}.")
    changed = {n: str(given.get(n, given.get(text, text))) for n, text in readable.items()}
    return spelling.distinct(changed)
