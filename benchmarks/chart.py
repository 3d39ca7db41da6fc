"""The benchmark's times as a dot plot."""

import pandas as pd
from matplotlib.figure import Figure

_STYLES = {
    "mlmshrink": ("#000000", "D"),
    "glmm": ("#D55E00", "o"),
    "mixedlm": ("#0072B2", "s"),
    "mixedlm_rs": ("#56B4E9", "^"),
    "lme4": ("#009E73", "v"),
    "statsmodels": ("#CC79A7", "P"),
}


def draw(tables: dict[str, pd.DataFrame], worse: float) -> Figure:
    """A row for each workload and a mark for each package that finished."""
    figure = Figure(figsize=(8, 1.4 + 0.3 * len(tables)), layout="constrained")
    axes = figure.subplots()
    results = pd.concat(tables.values(), keys=range(len(tables)), names=["row"]).reset_index()
    for package, (colour, marker) in _STYLES.items():
        own = results[results["package"] == package].dropna(subset="seconds")
        for chosen, face, label in (
            (own["gap"] <= worse, colour, package),
            (own["gap"] > worse, "none", None),
        ):
            if chosen.any():
                axes.scatter(
                    own["seconds"][chosen], own["row"][chosen],
                    marker=marker, edgecolor=colour, facecolor=face, label=label, zorder=2,
                )  # fmt: skip
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Seconds on one thread. Hollow: a worse optimum. No mark: no result in time.")
    axes.set_yticks(range(len(tables)), list(tables))
    axes.invert_yaxis()
    axes.grid(color="0.9", zorder=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_STYLES), frameon=False, handletextpad=0.1)
    return figure
