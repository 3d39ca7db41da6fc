"""Each correlation structure on n × n matrices, in the parameters that a fit reports."""

import numpy as np
import pandas as pd
from dense import Dense
from scipy import linalg

import mlmshrink as mlm

VISITS = 4


def trial(seed=0, subjects=40, kept=0.8):
    """Unsorted visits ``t`` of subjects ``s`` in arms, with raters ``b`` and strata ``f``."""
    rng = np.random.default_rng(seed)
    s, t = np.divmod(np.arange(subjects * VISITS), VISITS)
    root = np.linalg.cholesky(linalg.toeplitz([1, 0.6, 0.45, 0.2]))
    errors = (rng.normal(size=(subjects, VISITS)) @ root.T * [1, 1.2, 1.5, 1.4]).ravel()
    b, x, w = rng.integers(5, size=len(s)), rng.normal(size=len(s)), rng.uniform(0.5, 2, len(s))
    y = (
        1
        + 0.3 * t
        + x
        + errors / np.sqrt(w)
        + 1.5 * rng.normal(size=5)[b]
        + rng.normal(size=8)[s % 8]
    )
    table = pd.DataFrame({"y": y, "x": x, "t": t, "s": s, "b": b, "w": w, "site": s % 8})
    table["arm"], table["f"] = np.array(["a", "b"])[s // 8 % 2], rng.choice(["p", "q"], len(s))
    table["u"], table["v"] = t + rng.uniform(0, 0.8, len(s)), rng.uniform(0, 1, len(s))
    return table.sample(frac=kept, random_state=seed).reset_index(drop=True)


def known(data):
    """A covariance matrix with a block for each subject."""
    same = np.equal.outer(*[data["s"].to_numpy()] * 2)
    return same * (0.4 + 0.6 * np.eye(len(data))) * np.outer(*[1 + data["v"]] * 2)


def structure(kind, data):
    return {
        "unstructured": mlm.Unstructured(time="t", within="s"),
        "by arm": mlm.Unstructured(time="t", within="s", by="arm"),
        "toeplitz": mlm.Toeplitz(time="t", within="s"),
        "symmetric": mlm.CompoundSymmetry(within="s"),
        "exponential": mlm.Exponential(coords=["u", "v"], within="s"),
        "ar1": mlm.AR1(time="t", within="s"),
        "known": mlm.KnownCovariance(known(data)),
    }[kind]


class DenseBlocks(Dense):
    """θ has the random effects' parameters, the ``residual_params`` and σ."""

    def __init__(self, data, kind, random, reml=True, strata=True):
        super().__init__(data, "y ~ t + x", random, "w", reml)
        self.data, self.kind, self.strata = data, kind, strata

    def residual_matrix(self, values):
        data, values = self.data, list(values)
        t, same = data["t"].to_numpy(), np.equal.outer(*[data["s"].to_numpy()] * 2)
        lags, variances = np.abs(t - t[:, None]), 1 / self.w
        if self.strata:
            variances = variances * np.where(data["f"] == "q", values.pop(), 1)
        if self.kind in ("unstructured", "by arm"):
            arms = 1 + (self.kind == "by arm")
            cell, whole = (
                t + VISITS * (data["arm"] == "b").to_numpy() * (arms - 1),
                np.eye(arms * VISITS),
            )
            pairs = np.nonzero(np.triu(np.kron(np.eye(arms), np.ones((VISITS, VISITS))), 1))
            whole[pairs] = whole[pairs[::-1]] = values[: len(pairs[0])]
            matrix, variances = (
                whole[np.ix_(cell, cell)],
                variances * np.r_[1, values[len(pairs[0]) :]][cell],
            )
        elif self.kind == "exponential":
            points = data[["u", "v"]].to_numpy()
            matrix = np.exp(-np.linalg.norm(points - points[:, None], axis=2) / values[0])
        elif self.kind == "known":
            matrix = known(data)
        elif self.kind == "toeplitz":
            matrix = np.r_[1, values][lags]
        else:
            matrix = values[0] ** (lags if self.kind == "ar1" else lags > 0)
        return matrix * same * np.sqrt(np.outer(variances, variances))

    def at(self, fit):
        """The fit's parameters, which the other methods then use."""
        self.own = fit.residual_params.to_numpy()
        self.unpack(theta := self.pack(fit.cov_re, fit.scale))
        return theta

    def pack(self, covariances, scale):
        theta = super().pack(covariances, scale)
        return np.r_[theta[:-1], self.own, theta[-1:][: self.kind != "known"]]

    def unpack(self, theta):
        theta = np.r_[theta, [1.0] * (self.kind == "known")]
        self.R = self.residual_matrix(theta[len(theta) - 1 - len(self.own) : -1])
        return super().unpack(theta)

    def value(self, theta):
        return self.criterion(*self.unpack(theta))

    def derivatives(self, theta, step=2e-4):
        """The criterion's gradient and Hessian, and V's slopes."""
        steps = step * np.eye(len(theta))
        gradient = [(self.value(theta + a) - self.value(theta - a)) / (2 * step) for a in steps]
        hessian, centre = np.zeros((len(theta),) * 2), self.value(theta)
        for i, j in zip(*np.tril_indices(len(theta)), strict=True):
            both = steps[i] + steps[j]
            hessian[i, j] = hessian[j, i] = (
                self.value(theta + both) + self.value(theta - both) - 2 * centre
            )
        own = hessian.diagonal() / 4
        slopes = [
            (self.V(*self.unpack(theta + a)) - self.V(*self.unpack(theta - a))) / (2 * step)
            for a in steps
        ]
        self.unpack(theta)
        return np.array(gradient), (hessian - own - own[:, None]) / (2 * step**2), np.array(slopes)
