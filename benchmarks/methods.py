"""The first call of every public method, on a small and on a million-row fit of each kind."""

import argparse
import io
import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import mlmshrink as mlm
from benchmarks.measure import seconds
from benchmarks.processes import environment
from benchmarks.workloads import draw, skewed

FORMULA = "y ~ t + f + (1 + t | g)"
FITS = {
    "linear": partial(mlm.lmer, FORMULA),
    "binomial": partial(mlm.glmer, "y > 1 ~ t + f + (1 + t | g)", family="binomial"),
    "AR1": partial(mlm.lmer, FORMULA, correlation=mlm.AR1(time="t", within="g")),
}


def table(rows: int) -> pd.DataFrame:
    """Unbalanced groups of about 20 visits, in no order."""
    rng = np.random.default_rng(2)
    g, f = skewed(rng, rows // 20, rows, 0.4), rng.choice(list("abc"), rows)
    t = pd.Series(g).groupby(g).cumcount().to_numpy() / 10
    y = draw(rng, g, 1) + (0.5 + draw(rng, g, 0.5)) * t + (f == "b") + rng.normal(size=rows)
    return pd.DataFrame({"y": y, "t": t, "f": f, "g": g})


def drawn(name: str) -> Callable[[Any, Any], None]:
    """A plot, to its PNG."""
    return lambda fit, _: getattr(fit, name)(fig=Figure(layout="constrained")).savefig(io.BytesIO())


def saved(fit: Any, _: Any) -> None:
    """Save and load."""
    fit.save(file := io.BytesIO())
    mlm.load(io.BytesIO(file.getvalue()))


PLAIN = "summary coef_table anova variance_components icc r2 ranef ranef_cov coef leverage"
PLOTS = "plot_shrinkage plot_ranef plot_lines plot_diagnostics plot_covariance plot_autocorrelation"
CALLS: dict[str, Callable[[Any, pd.DataFrame], object]] = {
    **{name: lambda fit, _, name=name: getattr(fit, name)() for name in PLAIN.split()},
    "Kenward-Roger": lambda fit, _: fit.coef_table("kenward-roger"),
    "marginal_means, pairwise": lambda fit, _: (fit.marginal_means("f"), fit.pairwise("f")),
    "shrinkage": lambda fit, _: fit.shrinkage("g"),
    "resid": lambda fit, _: fit.resid,
    "predict": lambda fit, data: fit.predict(data),
    "predict, averaged": lambda fit, data: fit.predict(data, False, average=True),
    "predict, forecast": lambda fit, data: fit.predict(data.eval("t = t + 0.1"), forecast=True),
    "get_prediction": lambda fit, data: fit.get_prediction(data).summary_frame(),
    "marginal_cov, 200 rows": lambda fit, _: fit.marginal_cov(slice(200)),
    "autocorrelation": lambda fit, _: fit.autocorrelation(),
    "quantile_residuals": lambda fit, _: fit.quantile_residuals(seed=1),
    "simulate(10)": lambda fit, _: fit.simulate(10, seed=1),
    "refit": lambda fit, _: fit.refit(fit.model.endog),
    "compare": lambda fit, _: mlm.compare(fit, fit),
    "bootstrap(10)": lambda fit, _: fit.bootstrap(10, seed=1),
    "influence, 5 levels": lambda fit, _: fit.influence("g", range(5)),
    "profile, one sd": lambda fit, _: fit.profile("sd(t|g)").conf_int(),
    "icc(alpha)": lambda fit, _: fit.icc(0.05),
    "sample": lambda fit, _: fit.sample(seed=1),
    "save, load": saved,
    **{name: drawn(name) for name in PLOTS.split()},
}


def timings(make: Callable[[pd.DataFrame], Any], data: pd.DataFrame) -> dict[str, float]:
    """Each call gets a fit with nothing cached. One that this kind of fit lacks is left out."""
    times = {"fit": seconds(partial(make, data))}
    fit = make(data)
    for name, call in CALLS.items():
        fresh = mlm.restore(fit.__reduce__()[1][0])
        try:
            times[name] = seconds(partial(call, fresh, data))
        except (AttributeError, TypeError, ValueError):
            times[name] = np.nan
    return times


def main() -> None:
    """Print the seconds."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.methods", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[400, 1_000_000])
    parser.add_argument("--kinds", nargs="+", choices=FITS, default=list(FITS))
    options, columns = parser.parse_args(), {}
    for kind in options.kinds:
        timings(FITS[kind], table(400))
        columns |= {(kind, rows): timings(FITS[kind], table(rows)) for rows in options.rows}
    print(pd.DataFrame(columns).to_string(float_format="{:.2g}".format, na_rep=""))


if __name__ == "__main__":
    os.environ.update(environment(1))
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=UserWarning):
        main()
