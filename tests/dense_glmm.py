"""A generalized model's likelihood from SciPy's distributions and numerical derivatives."""

import numpy as np
import patsy
from scipy import linalg, special, stats

INVERSE_LINKS = {
    "logit": special.expit,
    "probit": special.ndtr,
    "cloglog": lambda eta: -np.expm1(-np.exp(eta)),
    "log": np.exp,
}


class DenseGlmm:
    """The table has ``y`` and, if binomial, ``n``. A point is β, Cholesky entries, then log θ."""

    def __init__(self, data, fixed, random, family, link):
        self.data, self.family, self.mean = data, family, INVERSE_LINKS[link]
        self.X = np.asarray(patsy.dmatrix(fixed, data))
        self.columns = {g: np.asarray(patsy.dmatrix(terms, data)) for g, terms in random.items()}
        self.dummies = {g: data[g].to_numpy()[:, None] == np.unique(data[g]) for g in random}

    def pack(self, fit):
        roots = [np.linalg.cholesky(fit.cov_re[g]) for g in self.columns]
        entries = [root[np.tril_indices(len(root))] for root in roots]
        return np.concatenate([fit.params, *entries, np.log(fit.residual_params)])

    def loglik(self, eta, point):
        y, mean, theta = self.data["y"].to_numpy(), self.mean(eta), np.exp(point[-1])
        if self.family == "binomial":
            return stats.binom.logpmf(y, self.data["n"].to_numpy(), mean)
        if self.family == "poisson":
            return stats.poisson.logpmf(y, mean)
        return stats.nbinom.logpmf(y, theta, theta / (theta + mean))

    def loads(self, point):
        """By factor, each row's columns times Λ."""
        first, loads = self.X.shape[1], {}
        for group, Z in self.columns.items():
            root, lower = np.zeros((Z.shape[1],) * 2), np.tril_indices(Z.shape[1])
            root[lower] = point[first : (first := first + len(lower[0]))]
            loads[group] = Z @ root
        return loads

    def modes(self, point):
        """ZΛ, the modes, and the Hessian there."""
        loads = self.loads(point)
        A = np.hstack([linalg.khatri_rao(1.0 * self.dummies[g].T, loads[g].T).T for g in loads])
        fixed, u, h = self.X @ point[: self.X.shape[1]], np.zeros(A.shape[1]), 0.02
        for _ in range(12):
            values = self.loglik(fixed + A @ u + h * np.arange(-2, 3)[:, None], point)
            score, weight = (
                [[1, -8, 0, 8, -1], [1, -16, 30, -16, 1]] @ values / [[12 * h], [12 * h**2]]
            )
            hessian = A.T * weight @ A + np.eye(len(u))
            step = np.linalg.solve(hessian, A.T @ score - u)
            u = u + step / max(np.abs(A @ step).max(), 1)
        return A, u, hessian

    def laplace(self, point):
        A, u, hessian = self.modes(point)
        loglik = self.loglik(self.X @ point[: self.X.shape[1]] + A @ u, point).sum()
        return u @ u - 2 * loglik + np.linalg.slogdet(hessian)[1]

    def exact(self, point):
        """One factor's integral by the trapezoid rule on a fixed grid."""
        ((group, loads),) = self.loads(point).items()
        axis = np.linspace(-6, 6, 241 if loads.shape[1] == 1 else 61)
        grid = np.reshape(np.meshgrid(*[axis] * loads.shape[1]), (loads.shape[1], -1)).T
        eta = self.X @ point[: self.X.shape[1]] + grid @ loads.T
        logs = np.maximum(self.loglik(eta, point), -1e5) @ self.dummies[group]
        logs += (stats.norm.logpdf(grid) + np.log(axis[1] - axis[0])).sum(axis=1)[:, None]
        return -2 * special.logsumexp(logs, axis=0).sum()


def derivatives(function, point, step=2e-3):
    """The gradient and the Hessian, by central differences."""
    steps = step * np.eye(len(point))
    gradient = np.array([function(point + a) - function(point - a) for a in steps]) / (2 * step)
    hessian = np.zeros((len(point),) * 2)
    for i, j in zip(*np.tril_indices(len(point)), strict=True):
        a, b = steps[i], steps[j]
        ends = [function(point + change) for change in (a + b, a - b, b - a, -a - b)]
        hessian[i, j] = hessian[j, i] = np.dot(ends, [1, -1, -1, 1]) / (4 * step**2)
    return gradient, hessian
