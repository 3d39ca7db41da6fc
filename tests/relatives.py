"""Simulated pedigrees and memberships, and the dense algebra of a model with any covariance."""

import numpy as np
import pandas as pd


def pedigree(seed=0, size=90, founders=14):
    """A small, inbred population with some unknown parents, and its A by the tabular method."""
    rng, a = np.random.default_rng(seed), np.eye(size + 1)
    a[-1, -1], parents = 0, np.full((size, 2), -1)
    for i in range(founders, size):
        earliest = max(i - 30, 0) // 2
        parents[i] = 2 * rng.integers(earliest, i // 2, 2) + [0, 1]
        parents[i, rng.random(2) < 0.1] = -1
        a[i, :i] = a[:i, i] = a[parents[i], :i].mean(axis=0)
        a[i, i] = 1 + a[tuple(parents[i])] / 2
    names = np.array([f"a{i}" for i in range(size)] + [None])
    table = pd.DataFrame(
        {"id": names[:-1], "sire": names[parents[:, 0]], "dam": names[parents[:, 1]]}
    )
    return table.sample(frac=1, random_state=0), pd.DataFrame(a[:-1, :-1], names[:-1], names[:-1])


def genomic(labels, seed=0, markers=25):
    """A relationship matrix of low rank."""
    codes = np.random.default_rng(seed).integers(3, size=(len(labels), markers))
    centred = codes - codes.mean(axis=0)
    return pd.DataFrame(centred @ centred.T / markers, labels, labels)


def records(k, seed=0, count=240, first=10):
    """Rows for some of the levels of ``k``, with a second membership that may be missing."""
    rng, (values, axes) = np.random.default_rng(seed), np.linalg.eigh(k)
    effects = axes * np.sqrt(values.clip(0)) @ axes.T @ rng.normal(size=(len(k), 2))
    own, other = rng.integers(first, len(k), (2, count))
    data = pd.DataFrame({"id": k.index[own], "other": k.index[other], "x": rng.normal(1, 1, count)})
    data["pen"], data["w"] = rng.integers(12, size=count), rng.uniform(0.5, 2, count)
    data["share"] = rng.uniform(0.3, 1, count)
    data["rest"] = 1 - data["share"]
    data.loc[::5, "other"] = None
    data["t"] = data.groupby("pen").cumcount()
    eta = (
        effects[own, 0] + 0.6 * effects[own, 1] * data["x"] + 0.7 * rng.normal(size=12)[data["pen"]]
    )
    data["y"] = 1 + data["x"] + eta + rng.normal(size=count)
    data["count"] = rng.poisson(np.exp(0.5 * eta))
    return data


def incidence(data, levels, shares):
    """Rows × levels, from a share for each column of labels."""
    labels = np.asarray(levels)
    return sum(
        (data[column].to_numpy()[:, None] == labels) * np.reshape(np.asarray(share), (-1, 1))
        for column, share in shares.items()
    )


class Gls:
    """``terms`` has each factor's rows × levels, its K, its columns and their covariance."""

    def __init__(self, y, x, terms, residual):
        self.z = np.hstack(
            [m * column[:, None] for m, _, columns, _ in terms for column in columns.T]
        )
        sizes = np.cumsum([0] + [len(k) * len(cov) for _, k, _, cov in terms])
        self.g = np.zeros((sizes[-1],) * 2)
        for start, end, (_, k, _, cov) in zip(sizes, sizes[1:], terms, strict=False):
            self.g[start:end, start:end] = np.kron(cov, k)
        self.v = self.z @ self.g @ self.z.T + residual
        inverse = np.linalg.inv(self.v)
        self.cov = np.linalg.inv(x.T @ inverse @ x)
        self.beta = self.cov @ x.T @ inverse @ y
        left, gain = y - x @ self.beta, self.g @ self.z.T @ inverse
        self.blups, self.conditional = gain @ left, self.g - gain @ self.z @ self.g
        self.through_fixed, self.x = gain @ x, x
        self.reml = np.linalg.slogdet(self.v)[1] - np.linalg.slogdet(self.cov)[1]
        self.reml += left @ inverse @ left + (len(y) - x.shape[1]) * np.log(2 * np.pi)

    def fitted_variances(self):
        """Those of the errors of Xβ + Zb."""
        loads = self.x - self.z @ self.through_fixed
        return np.diag(loads @ self.cov @ loads.T + self.z @ self.conditional @ self.z.T)
