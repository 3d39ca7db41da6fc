"""The bias, coverage and test sizes of generalized fits in simulations, beside lme4's."""

import argparse
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

import mlmshrink as mlm

Generator = np.random.Generator
UNEQUAL, LOPSIDED = [8, 12, 20, 35, 60, 105], [5, 5, 10, 20, 100, 100]


class Study(NamedTuple):
    """A model, what draws its table, the term of interest, and replicates for us and for lme4."""

    formula: str
    family: str
    draw: Callable[[Generator], pd.DataFrame]
    term: str = "arm"
    replicates: tuple[int, int] = (800, 0)
    zero: str | None = None


def respond(family: str, eta: np.ndarray, rng: Generator) -> np.ndarray:
    """One response for each row."""
    match family:
        case "binomial":
            return rng.binomial(1, special.expit(eta))
        case "gamma":
            return rng.gamma(2, np.exp(eta) / 2)
        case "ordinal":
            return np.digitize(rng.logistic(eta), [-1, 0, 1])
        case "gaussian":
            return rng.normal(eta)
    return rng.poisson(3 * np.exp(eta)) * (rng.random(len(eta)) > 0.3)


def trial(
    sizes: list[int], sd: float, family: str = "binomial", arms: int = 2, in_r: int = 0
) -> Study:
    """A cluster trial without an effect. Each cluster's rows are added up, as is equivalent."""
    n, g = np.array(sizes), np.arange(len(sizes))

    def draw(rng: Generator) -> pd.DataFrame:
        eta = rng.normal(-0.5, sd, len(n))
        counts = family == "poisson"
        y = rng.poisson(n * np.exp(eta)) if counts else rng.binomial(n, special.expit(eta))
        arm = g % 2 if arms == 2 else (g % arms).astype(str)
        return pd.DataFrame({"y": y, "n": n, "g": g, "arm": arm})

    left = "y ~ offset(log(n)) +" if family == "poisson" else "cbind(y, n - y) ~"
    return Study(f"{left} arm + (1 | g)", family, draw, replicates=(800, in_r))


def by_row(family: str, random: str = "(1 | g)", term: str = "arm", groups: int = 6) -> Study:
    """Clusters of 24 rows that cross 12 items, with an sd of 0.6 for each random term."""
    g, item = np.indices((groups, 24)).reshape(2, -1)

    def draw(rng: Generator) -> pd.DataFrame:
        x, (own, slopes) = rng.normal(size=len(g)), rng.normal(0, 0.6, (2, groups))[:, g]
        eta = own + ("x" in random) * slopes * x
        eta += ("item" in random) * rng.normal(0, 0.6, 12)[item % 12]
        columns = {"x": x, "g": g, "arm": g % 2, "item": item % 12}
        return pd.DataFrame(columns | {"y": respond(family, eta, rng)})

    zero = "~ 1" if family == "poisson" else None
    return Study(f"y ~ arm + x + {random}", family, draw, term, (400, 0), zero)


def nested(rng: Generator) -> pd.DataFrame:
    """Like the immunisation data: one to three children of 600 mothers in 60 communities."""
    g = np.repeat(np.arange(600), rng.choice([1, 2, 3], 600, p=[0.6, 0.3, 0.1]))
    x = rng.binomial(1, 0.5, len(g))
    eta = -1 + 1.5 * x + rng.normal(0, 2.3, 600)[g] + rng.normal(0, 1, 60)[g // 10]
    return pd.DataFrame({"y": respond("binomial", eta, rng), "x": x, "g": g, "place": g // 10})


def sloped(rng: Generator) -> pd.DataFrame:
    """Like the toenail data: 200 patients at seven visits, most of them never infected."""
    g, time = np.repeat(np.arange(200), 7), np.tile([0, 1, 2, 3, 6, 9, 12], 200)
    own, slopes = rng.multivariate_normal([0, 0], [[36, -2.1], [-2.1, 0.49]], 200)[g].T
    y = respond("binomial", -2.5 + own + (slopes - 0.8) * time, rng)
    return pd.DataFrame({"y": y, "time": time, "g": g})


# With the true coefficient, and the true sd of the intercepts of g.
ESTIMATES = {
    "Nested": (
        Study("y ~ x + (1 | g) + (1 | place)", "binomial", nested, "x", (100, 20)),
        1.5,
        2.3,
    ),
    "Slope": (Study("y ~ time + (time | g)", "binomial", sloped, "Intercept", (40, 20)), -2.5, 6),
}
TESTS = {
    "Binary, 6 clusters of 40, sd 0.6": trial([40] * 6, 0.6, in_r=150),
    "Binary, 10 clusters": trial([40] * 10, 0.6, in_r=150),
    "Binary, 20 clusters": trial([40] * 20, 0.6, in_r=150),
    "Binary, 6 clusters, sd 0": trial([40] * 6, 0),
    "Binary, 6 clusters of 8 to 105, sd 0.35": trial(UNEQUAL, 0.35),
    "Binary, 6 clusters of 8 to 105, sd 1.5": trial(UNEQUAL, 1.5),
    "Binary, 6 clusters of 5 to 100, sd 0.5": trial(LOPSIDED, 0.5),
    "Counts, 6 clusters of 8 to 105, sd 0.1": trial(UNEQUAL, 0.1, "poisson"),
    "Counts, 6 clusters of 8 to 105, sd 1": trial(UNEQUAL, 1, "poisson"),
    "Binary, three arms in 9 clusters, 2 df": trial([40] * 9, 0.6, arms=3),
    "Binary, within 6 clusters": by_row("binomial", term="x"),
    "Binary, a random slope in 8 clusters": by_row("binomial", "(x | g)", "x", 8),
    "Binary, 8 clusters crossed with 12 items": by_row("binomial", "(1|g) + (1|item)", groups=8),
    "Gamma, 6 clusters": by_row("gamma"),
    "Ordinal, 6 clusters": by_row("ordinal"),
    "Gaussian, 6 clusters": by_row("gaussian"),
    "Zero-inflated Poisson, 6 clusters": by_row("poisson"),
}


def in_lme4(study: Study, tables: list[pd.DataFrame]) -> pd.DataFrame | None:
    """lme4's estimate, interval and sd for the first replicates, if R is installed."""
    if not study.replicates[1] or not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        data, out = (str(Path(folder, name)) for name in ("data.csv", "out.csv"))
        pd.concat(dict(enumerate(tables)), names=["replicate", "row"]).to_csv(data)
        term = study.term.replace("Intercept", "(Intercept)")
        script = str(Path(__file__).with_suffix(".R"))
        subprocess.run(
            ["Rscript", script, study.formula, study.family, term, data, out], check=True
        )
        return pd.read_csv(out)


def simulated(
    study: Study, statistic: Callable[..., list[float]], scale: float, seed: int
) -> tuple[list[list[float]], pd.DataFrame | None]:
    """A statistic of each of our fits, and lme4's results."""
    rng, (ours, theirs) = np.random.default_rng(seed), (int(scale * n) for n in study.replicates)
    tables = [study.draw(rng) for _ in range(ours)]
    fits = (mlm.glmer(study.formula, table, study.family, zero=study.zero) for table in tables)
    return [statistic(study.term, fit) for fit in fits], in_lme4(study, tables[:theirs])


def _estimates(term: str, fit: mlm.GeneralizedMixedResults) -> list[float]:
    row = fit.coef_table().loc[term, ["estimate", "lower", "upper"]]
    return [*row, fit.cov_re["g"].iloc[0, 0] ** 0.5]


def _rejections(term: str, fit: mlm.GeneralizedMixedResults) -> list[float]:
    return [fit.anova(2, ddf).loc[term, "p"] < 0.05 for ddf in (None, "asymptotic")]


def main() -> None:
    """Print the rows of both tables."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generalized", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a multiplier of the replicates")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    run, row = partial(simulated, scale=options.scale, seed=options.seed), partial(print, sep=" | ")
    row("Design", "Replicates", "Default rejects", "z rejects", "lme4 rejects")
    for name, study in TESTS.items():
        ours, peer = run(study, _rejections)
        cells = [f"{100 * share:.1f}" for share in np.mean(ours, axis=0)]
        if peer is not None:
            cells.append(f"{100 * (peer['lower'] * peer['upper'] > 0).mean():.0f}")
        row(name, len(ours), *cells, flush=True)
    row("Design", "Package", "Replicates", "Median coefficient", "Median sd", "Coverage")
    for name, (study, truth, sd) in ESTIMATES.items():
        row(name, "Truth", "", truth, sd, 95)
        ours, peer = run(study, _estimates)
        own = pd.DataFrame(ours, columns=["estimate", "lower", "upper", "sd"])
        for package, found in (("mlmshrink", own), ("lme4", peer)):
            if found is not None:
                covers = 100 * ((found["lower"] < truth) & (truth < found["upper"])).mean()
                medians = (f"{found[column].median():.2f}" for column in ("estimate", "sd"))
                row(name, package, len(found), *medians, f"{covers:.0f}", flush=True)


if __name__ == "__main__":
    main()
