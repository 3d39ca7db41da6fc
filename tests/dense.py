"""The model's algebra on n × n matrices, with columns made by plain patsy: the tests' oracle."""

import numpy as np
import pandas as pd
import patsy
from scipy import linalg, optimize


class Dense:
    """``random`` maps each grouping column to the patsy formula of its effects."""

    def __init__(self, data, fixed, random, weights=None, reml=True):
        self.y, self.X = (np.asarray(m) for m in patsy.dmatrices(fixed, data))
        self.y = self.y[:, 0]
        self.columns = {g: np.asarray(patsy.dmatrix(terms, data)) for g, terms in random.items()}
        self.codes = {g: pd.factorize(data[g], sort=True)[0] for g in random}
        self.w = np.ones(len(data)) if weights is None else data[weights].to_numpy()
        self.reml, self.R = reml, np.diag(1 / self.w)

    def V(self, covariances, scale):
        return scale * self.R + sum(
            Z @ np.asarray(covariances[g]) @ Z.T * (self.codes[g][:, None] == self.codes[g])
            for g, Z in self.columns.items()
        )

    def Z(self, group, level):
        return self.columns[group] * (self.codes[group] == level)[:, None]

    def gls(self, covariances, scale):
        """V⁻¹, β and its covariance."""
        precision = np.linalg.inv(self.V(covariances, scale))
        cov = np.linalg.inv(self.X.T @ precision @ self.X)
        return precision, cov @ self.X.T @ precision @ self.y, cov

    def criterion(self, covariances, scale):
        precision, beta, cov = self.gls(covariances, scale)
        r, df = self.y - self.X @ beta, len(self.y) - self.reml * len(beta)
        determinants = np.linalg.slogdet(precision)[1] + self.reml * np.linalg.slogdet(cov)[1]
        return r @ precision @ r - determinants + df * np.log(2 * np.pi)

    def unpack(self, theta):
        """Covariances and the scale, from stacked Cholesky factors followed by σ."""
        covariances, first = {}, 0
        for group, Z in self.columns.items():
            root = np.zeros((Z.shape[1],) * 2)
            lower = np.tril_indices(len(root))
            root[lower] = theta[first : (first := first + len(lower[0]))]
            covariances[group] = root @ root.T
        return covariances, theta[-1] ** 2

    def pack(self, covariances, scale):
        roots = []
        for group in self.columns:
            values, vectors = np.linalg.eigh(covariances[group])
            spread = vectors * np.sqrt(values * (values > 1e-12 * values.max()))
            root = linalg.qr(spread.T, mode="r")[0].T
            roots.append(root[np.tril_indices(len(root))])
        return np.concatenate([*roots, [scale**0.5]])

    def best_criterion(self, starts):
        def objective(theta):
            return self.criterion(*self.unpack(theta))

        return min(optimize.minimize(objective, start, method="BFGS").fun for start in starts)

    def satterthwaite(self, covariances, scale):
        """Each coefficient's df, from second differences in the Cholesky factors and σ."""
        theta = self.pack(covariances, scale)
        steps = np.eye(len(theta)) * 1e-3 * theta[-1]

        def f(step):
            return self.criterion(*self.unpack(theta + step))

        def variances(step):
            return np.diag(self.gls(*self.unpack(theta + step))[2])

        hessian = [[(f(a + b) - f(a - b) - f(b - a) + f(-a - b)) / 4 for a in steps] for b in steps]
        slopes = np.array([(variances(a) - variances(-a)) / 2 for a in steps])
        return variances(0) ** 2 / (slopes * (np.linalg.pinv(hessian) @ slopes)).sum(axis=0)

    def kenward_roger(self, covariances, scale):
        """The adjusted covariance of β and each coefficient's df, by the paper's formulas."""
        parts = [np.diag(1 / self.w)]
        for group, Z in self.columns.items():
            same = self.codes[group][:, None] == self.codes[group]
            for i, j in zip(*np.tril_indices(Z.shape[1]), strict=True):
                parts.append((np.outer(Z[:, i], Z[:, j]) + np.outer(Z[:, j], Z[:, i])) * same)
        precision, _, phi = self.gls(covariances, scale)
        A = precision @ self.X
        projected = [(precision - A @ phi @ A.T) @ part for part in parts]
        W = 2 * np.linalg.inv([[(a * b.T).sum() for a in projected] for b in projected])
        extra = sum(W[i, j] * A.T @ parts[i] @ projected[j] @ A for i, j in np.ndindex(W.shape))
        slopes = np.array([np.diag(phi @ A.T @ part @ A @ phi) for part in parts])
        return phi + 2 * phi @ extra @ phi, 2 * np.diag(phi) ** 2 / (slopes * (W @ slopes)).sum(
            axis=0
        )

    def constrained_criterion(self, start, function, value):
        """The minimum where a function of the covariances and the scale has a value."""
        constraint = {"type": "eq", "fun": lambda theta: function(*self.unpack(theta)) - value}
        return optimize.minimize(
            lambda theta: self.criterion(*self.unpack(theta)),
            start, method="SLSQP", constraints=constraint, tol=1e-10,
        ).fun  # fmt: skip


class DenseSerial(Dense):
    """Series ``s`` along ``t``, and strata ``f``. Before σ come ρ and the log variance ratios."""

    def __init__(self, data, fixed, random, reml=True):
        super().__init__(data, fixed, random, "w", reml)
        self.lags = np.abs(np.subtract.outer(*[data["t"].to_numpy()] * 2))
        self.same = np.equal.outer(*[data["s"].to_numpy()] * 2)
        self.strata = pd.factorize(data["f"], sort=True)[0]

    def unpack(self, theta):
        rho, *logs = theta[-2 - self.strata.max() : -1]
        sds = np.sqrt(np.exp([0, *logs])[self.strata] / self.w)
        self.R = np.real((rho + 0j) ** self.lags) * self.same * np.outer(sds, sds)
        return super().unpack(theta)

    def pack(self, covariances, scale):
        return np.insert(super().pack(covariances, scale), -1, self.own)

    def at(self, fit):
        """The fit's parameters, which the other methods then use."""
        rho, *ratios = fit.residual_params
        self.own = [rho, *np.log(ratios)]
        theta = self.pack(fit.cov_re, fit.scale)
        self.unpack(theta)
        return theta

    def value(self, theta):
        return self.criterion(*self.unpack(theta))
