"""The forest plot of one fit or several."""

import re
from collections.abc import Mapping
from typing import Any

from mlmshrink.keywords import explained
from mlmshrink.models.coefficients import coefficients, named_fits
from mlmshrink.plots import coefficients as forest

_CUT = r"cut\(.*\|.*\)$|(zero|one)_cut$"


@explained
def plot_coefficients(
    fits: Any,
    *,
    ratios: bool = False,
    intercept: bool = False,
    labels: Mapping[str, str] | None = None,
    ddf: str | None = None,
    alpha: float = 0.05,
    ax: Any = None,
    fig: Any = None,
) -> Any:
    """Draw the coefficients of some fits with their confidence intervals, as a forest plot.

    Parameters
    ----------
    fits, ratios, labels, ddf, alpha
        As in `table`. Ratios are on a logarithmic axis.
    intercept : bool
        Draw the intercepts and cut points too, which often dwarf the rest.
    ax : Axes, optional
    fig : Figure or SubFigure, optional
        Where to draw. By default pyplot makes a figure.

    Returns
    -------
    Figure
    """
    found = coefficients(named_fits(fits), alpha, ddf, ratios, labels)
    kinds = list(dict.fromkeys(kind for _, kind in found.values()))
    if ratios and "Estimate" in kinds:
        raise ValueError("Only some of the fits have ratios, so they cannot share that axis.")
    tables = {model: table for model, (table, _) in found.items()}
    constants = {"Intercept", "zero: Intercept", "dispersion: Intercept"}
    constants |= {str(new) for old, new in (labels or {}).items() if old in constants}
    rest = {
        model: table[[not (n in constants or re.match(_CUT, n)) for n in table.index]]
        for model, table in tables.items()
    }
    tables = tables if intercept or not any(map(len, rest.values())) else rest
    axis = f"{' or '.join(kinds).capitalize()}, with {100 * (1 - alpha):g}% interval"
    return forest.plot_coefficients(tables, axis, ratios, ax, fig)
