"""Seeded simulated designs."""

import numpy as np
import pandas as pd
from responses import SHAPES, draw
from scipy import stats

RANDOM_PARTS = [
    "(1 | a)",
    "(1 | a)",
    "(1 + x | a)",
    "(1 + x | a)",
    "(1 + x || a)",
    "(0 + x | a)",
    "(1 + x + z | a)",
    "(1 | a) + (1 | b)",
    "(1 | a / b)",
    "(1 + x | a) + (1 | b)",
    "(1 + x | a) + (1 + z | b)",
    "(1 | a) + (1 | b) + (1 | c)",
]


def skewed(rng, levels, n, spread=1.0):
    popularity = rng.lognormal(0, spread, levels)
    ids = rng.choice(levels, n, p=popularity / popularity.sum())
    ids[:levels] = np.arange(levels)
    return rng.permutation(ids)


def awkward(seed, size=1):
    """A formula and data with few groups, singletons, zero and huge variances and wild units."""
    rng = np.random.default_rng(seed)
    n = int(rng.choice([40, 80, 150, 300])) * size
    random = RANDOM_PARTS[seed % len(RANDOM_PARTS)]
    data = {
        name: skewed(rng, int(rng.integers(3, most)), n, rng.choice([0, 1, 2]))
        for name, most in (("a", n // 5), ("b", 9 * size), ("c", 6))
    }
    x, z, y = rng.normal(size=(3, n))
    # A covariate that varies mostly between groups can pull β two ways, which makes two peaks.
    between = rng.normal(size=n)[data["a"]]
    x += rng.choice([0, 0, 5]) * between
    y += 0.5 * x + rng.choice([0, 0, 10]) * between
    for ids in data.values():
        root = rng.normal(size=(3, rng.integers(1, 4))) * rng.choice([0, 0.1, 0.5, 2, 30], (3, 1))
        effects = (rng.normal(size=(n, root.shape[1])) @ root.T)[ids]
        if ids is data["a"] or (ids is data["b"] and "b" in random) or "c" in random:
            y += effects[:, 0] + ("x" in random) * effects[:, 1] * x * (ids is data["a"])
    data |= {
        "x": x * 10.0 ** rng.integers(-2, 3) + rng.choice([0, 0, 20]),
        "z": z,
        "y": y * 10.0 ** rng.integers(-3, 4),
        "w": rng.lognormal(0, rng.choice([0, 1]), n),
    }
    return f"y ~ x + z + {random}", pd.DataFrame(data)


def crossed(seed, n=300, levels=(25, 8)):
    """Two partly crossed factors with slopes, a text covariate and weights."""
    rng = np.random.default_rng(seed)
    a, b = (skewed(rng, count, n, 0.6) for count in levels)
    x, z = rng.normal(size=(2, n))
    f = rng.choice(["lo", "mid", "top"], n)
    w = rng.uniform(0.5, 2, n)
    y = 2 + x + 0.5 * (f == "top") + rng.normal(size=n) / np.sqrt(w)
    for ids, slope in ((a, x), (b, z)):
        y += rng.normal(size=n)[ids] + 0.7 * rng.normal(size=n)[ids] * slope
    return pd.DataFrame({"y": y, "x": x, "z": z, "f": f, "w": w, "a": a, "b": b})


FAMILIES = [
    ("binomial", "logit"),
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("binomial", "cloglog"),
    ("poisson", "log"),
    ("poisson", "log"),
    ("negative_binomial", "log"),
]


def _awkward_predictor(formula, data, rng):
    n, x = len(data), stats.zscore(data["x"].to_numpy())
    eta = rng.choice([-1.5, 0, 1]) + 0.4 * x
    for name in (name for name in "abc" if name in formula):
        root = rng.normal(size=(2, rng.integers(1, 3))) * rng.choice([0, 0.2, 0.6, 1.5], (2, 1))
        effects = (rng.normal(size=(n, root.shape[1])) @ root.T)[data[name]]
        eta += effects[:, 0] + effects[:, 1] * x * (name == "a") * ("x |" in formula) / 2
    return eta


def awkward_family(seed, size=1):
    """The same designs with any family, and some with extra zeros or a dispersion formula."""
    formula, data = awkward(seed, size)
    rng, family = np.random.default_rng([seed, 4]), list(SHAPES)[seed % len(SHAPES)]
    eta, shapes = _awkward_predictor(formula, data, rng).clip(-6, 6), dict(SHAPES[family])
    options, n, z = {"family": family}, len(data), data["z"].to_numpy()
    if (first := next(iter(shapes), "cuts")) != "cuts":
        shapes[first] *= rng.choice([0.3, 1, 1, 30])
        if rng.random() < 0.25:
            options["dispersion"] = "~ z" if rng.random() < 0.7 else "~ (1 | a)"
            shapes[first] *= np.exp(0.3 * z)
    y = draw(family, eta, trials := rng.integers(2, 20, n), shapes, rng)
    plain = family in ("ordinal", "ordered_beta", "gaussian", "student_t")
    if not plain and rng.random() < (0.9 if len(shapes) + len(options) == 1 else 0.3):
        options["zero"] = rng.choice(["~ 1", "~ 1", "~ z", "~ (1 | a)"]).item()
        y = y * (rng.logistic(size=n) > rng.choice([-30, -2, -0.5, -0.5]) + 0.5 * z)
    if family.endswith("binomial") and "negative" not in family:
        formula = formula.replace("y", "cbind(y, m)", 1)
    return formula, data.assign(y=y, m=trials - y), options


def awkward_counts(seed, size=1):
    """The same designs with a generalized response: the formula, the data and glmer's options."""
    formula, data = awkward(seed, size)
    rng, (family, link) = np.random.default_rng([seed, 1]), FAMILIES[seed % len(FAMILIES)]
    n, eta = len(data), _awkward_predictor(formula, data, rng)
    if family == "binomial":
        trials = rng.integers(1, 1 + rng.choice([1, 1, 30]), n)
        y = rng.binomial(trials, stats.logistic.cdf(eta))
        formula, data = formula.replace("y", "cbind(y, m)", 1), data.assign(m=trials - y)
    else:
        spread = rng.gamma(shape := rng.choice([0.5, 3, 1e6]), 1 / shape, n)
        mean = np.exp(eta.clip(max=8) + rng.choice([0, 0, 4]))
        y = rng.poisson(mean * (spread if family == "negative_binomial" else 1))
    return formula, data.assign(y=y), {"family": family, "link": link}


def counted(family, seed=0, n=150, levels=(14, 6), trials=4):
    """The crossed design with counts, or successes among ``n`` trials, as its response."""
    data, rng = crossed(seed, n, levels), np.random.default_rng([seed, 2])
    a, b = rng.normal(size=(levels[0], 2))[data["a"]], rng.normal(size=levels[1])[data["b"]]
    eta = 0.4 * data["x"] + 0.7 * a[:, 0] + 0.5 * a[:, 1] * data["x"] + 0.6 * b
    data["n"] = rng.integers(1, trials + 1, n)
    if family == "binomial":
        return data.assign(y=rng.binomial(data["n"], stats.logistic.cdf(eta)))
    spread = rng.gamma(2, 0.5, n) if family == "negative_binomial" else 1
    return data.assign(y=rng.poisson(np.exp(eta + 0.5) * spread))


def visits(seed=0, rho=0.6, regular=True, subjects=16, most=12):
    """Unsorted series ``s`` with missed visits, crossed with raters ``b``, in strata ``f``."""
    rng = np.random.default_rng(seed)
    s, t = np.divmod(np.arange(subjects * most), most)
    t = t + (0 if regular else rng.uniform(0, 0.9, len(t)))
    root = np.linalg.cholesky(
        rho ** np.abs(np.subtract.outer(*[t.reshape(-1, most)] * 2)).diagonal(0, 0, 2).T
    )
    errors = (root @ rng.normal(size=(subjects, most, 1))).ravel()
    b, f, w = (
        rng.integers(6, size=len(s)),
        rng.choice(["p", "q", "r"], len(s)),
        rng.uniform(0.5, 2, len(s)),
    )
    x, effects = rng.normal(size=len(s)), rng.normal(size=(4, subjects + 6))
    y = 1 + 0.3 * t + x + errors * np.where(f == "q", 2, 1) / np.sqrt(w)
    y += 2 * effects[0, s] + effects[1, s] * x + effects[2, b] + effects[3, b] * x
    table = pd.DataFrame({"y": y, "x": x, "t": t, "s": s, "b": b, "f": f, "w": w})
    return table.sample(frac=0.75, random_state=seed).reset_index(drop=True)
