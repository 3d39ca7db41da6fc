"""How often the 95% intervals of groups hold their true values, for each kind of model."""

import argparse
import warnings
from collections.abc import Callable
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special

import mlmshrink as mlm

GROUPS, ROWS, ICCS = (6, 20, 100), (2, 6, 20), (0.05, 0.2, 0.5)
_RHO = 0.5

Result = tuple[pd.DataFrame, np.ndarray]


class Draw:
    """Balanced groups, their true effects in units of the residual sd, and unit noise."""

    def __init__(self, groups: int, rows: int, icc: float, rng: np.random.Generator) -> None:
        self.rows, self.icc, self.rng = rows, icc, rng
        self.g, self.t = np.divmod(np.arange(groups * rows), rows)
        self.effects, self.others = rng.normal(0, (icc / (1 - icc)) ** 0.5, (2, groups))
        self.noise = rng.normal(size=len(self.g))

    def intercept(self) -> Result:
        """A random intercept."""
        data = {"y": self.effects[self.g] + self.noise, "g": self.g}
        return mlm.lmer("y ~ 1 + (1 | g)", data).shrinkage("g"), self.effects

    def slope(self) -> Result:
        """The slope on a standard normal predictor, beside an intercept of the same variance."""
        x = self.rng.normal(size=len(self.g))
        y = self.others[self.g] + self.effects[self.g] * x + self.noise
        fit = mlm.lmer("y ~ x + (x | g)", {"y": y, "x": x, "g": self.g})
        return fit.shrinkage("g", "x"), self.effects

    def nested(self) -> Result:
        """The outer factor, over pairs of rows whose variance is a quarter of the residuals'."""
        pair = np.arange(len(self.g)) // 2
        y = self.effects[self.g] + self.rng.normal(0, 0.5, len(pair))[pair] + self.noise
        fit = mlm.lmer("y ~ 1 + (1 | g) + (1 | pair)", {"y": y, "g": self.g, "pair": pair})
        return fit.shrinkage("g"), self.effects

    def serial(self) -> Result:
        """With AR(1) residuals."""
        lags = np.abs(np.subtract.outer(*[np.arange(self.rows)] * 2))
        noise = self.noise.reshape(-1, self.rows) @ np.linalg.cholesky(_RHO**lags).T
        data = {"y": self.effects[self.g] + noise.ravel(), "g": self.g, "t": self.t}
        fit = mlm.lmer("y ~ 1 + (1 | g)", data, correlation=mlm.AR1(time="t", within="g"))
        return fit.shrinkage("g"), self.effects

    def binary(self) -> Result:
        """A logistic model, with the ICC on the latent scale."""
        truth = self.effects * np.pi / 3**0.5 - 0.5
        data = {"y": self.rng.binomial(1, special.expit(truth[self.g])), "g": self.g}
        return mlm.glmer("y ~ 1 + (1 | g)", data, "binomial").shrinkage("g"), truth

    def poisson(self) -> Result:
        """Counts with a median of one, and the ICC on the latent scale."""
        truth = self.effects * np.log(2) ** 0.5
        data = {"y": self.rng.poisson(np.exp(truth[self.g])), "g": self.g}
        return mlm.glmer("y ~ 1 + (1 | g)", data, "poisson").shrinkage("g"), truth

    def normal_normal(self) -> Result:
        """The conjugate model of means."""
        means = self.effects + self.noise.reshape(-1, self.rows).mean(axis=1)
        return mlm.bayes.normal_normal(mean=means, sigma=1, n=self.rows).summary(), self.effects

    def beta_binomial(self) -> Result:
        """The conjugate model of rates, around 0.3."""
        truth = self.rng.beta(*np.array([0.3, 0.7]) * (1 / self.icc - 1), len(self.effects))
        counts = self.rng.binomial(self.rows, truth)
        return mlm.bayes.beta_binomial(counts, self.rows).summary(), truth


KINDS: dict[str, Callable[[Draw], Result]] = {
    name: kind for name, kind in vars(Draw).items() if not name.startswith("_")
}
_NEED_MORE_THAN_TWO_ROWS = ("slope", "nested", "serial")


def coverage(name: str, cell: tuple[int, int, float], replicates: int, seed: int) -> float:
    """The percentage of groups that are covered, in the replicates that can be fitted."""
    if cell[1] == 2 and name in _NEED_MORE_THAN_TWO_ROWS:
        return np.nan
    warnings.simplefilter("ignore", UserWarning)
    rng, shares = np.random.default_rng([seed, *cell[:2], round(100 * cell[2])]), []
    for _ in range(replicates):
        try:
            table, truth = KINDS[name](Draw(*cell, rng))
        except ValueError:
            # No group of binary rows had both outcomes.
            if name != "binary":
                raise
        else:
            shares.append(((table["lower"] < truth) & (truth < table["upper"])).mean())
    return 100 * float(np.mean(shares))


def main() -> None:
    """Print a row for each design."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.group_coverage", description=__doc__
    )
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=-1)
    options, cells = parser.parse_args(), list(product(GROUPS, ROWS, ICCS))
    found = Parallel(options.jobs)(
        delayed(coverage)(name, cell, options.replicates, options.seed)
        for cell, name in product(cells, options.kinds)
    )
    index = pd.MultiIndex.from_tuples(cells, names=["groups", "rows", "icc"])
    print(
        pd.DataFrame(np.reshape(found, (len(cells), -1)), index, options.kinds).round(1).to_string()
    )


if __name__ == "__main__":
    main()
