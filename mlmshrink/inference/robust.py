"""Tests with cluster-robust errors, and the degrees of freedom that few clusters leave them.

One contrast has Bell and McCaffrey's (2002), and several have the approximate Hotelling test of
Pustejovsky and Tipton (2018). Both match the estimate's variance under the fitted model.
"""

import numpy as np

from mlmshrink.arrays import Floats, diagonals, transposed
from mlmshrink.engine.dense import triangular_root
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.robust.shares import Sandwich
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.inference.denominator import Denominator
from mlmshrink.notices import warn

_VALUES_AT_A_TIME = 1_000_000


class Robust(Denominator):
    """What no cluster's score shows keeps the model's variance, with the df of all clusters."""

    def __init__(self, solution: Solution, sandwich: Sandwich, root: Floats | None = None) -> None:
        self._solution, self._sandwich, self._shares = solution, sandwich, sandwich.shares
        root, size = solution.cov_root if root is None else root, len(self._shares.unseen)
        # The mean's coefficients come last, and only the last errors move them.
        root = np.concatenate([np.zeros((size - len(root), root.shape[1])), root])
        robust = triangular_root(sandwich.root @ root)
        super().__init__(root, robust, np.zeros((0, *robust.shape)))

    @property
    def listed(self) -> Denominator:
        """The same for contrasts of all the reported coefficients."""
        root = self._solution.coefficients.cov_root
        same = root is self._solution.cov_root
        return self if same else Robust(self._solution, self._sandwich, root)

    def df(self, contrasts: Floats) -> Floats:
        """Bell and McCaffrey's, for each row."""
        return self._each_df(contrasts @ self._estimated_root.T)

    def spread(self, rows: Floats, others: Floats) -> tuple[Floats, Floats]:
        """The other errors are those of the family's shapes, which the sandwich covers too."""
        spreads = rows @ self._estimated_root.T + (others if others.size else 0)
        return spreads @ self._sandwich.root.T, self._each_df(spreads)

    def of_errors(self, spreads: Floats) -> tuple[Floats, Floats]:
        """The variances and df of estimates, given as their loadings on the model's errors of β."""
        spreads = np.pad(spreads, ((0, 0), (len(self._shares.unseen) - spreads.shape[1], 0)))
        return ((spreads @ self._sandwich.root.T) ** 2).sum(axis=1), self._each_df(spreads)

    def _each_df(self, spreads: Floats) -> Floats:
        count = len(spreads) * self._shares.scores.size // _VALUES_AT_A_TIME + 1
        parts = np.array_split(spreads[:, None], max(min(count, len(spreads)), 1))
        return np.concatenate([self._wishart_df(part) for part in parts])

    def joint(self, contrasts: Floats) -> tuple[float, float]:
        """Hotelling's T² as an F test. There is none for too many rows."""
        axes = np.linalg.qr(self._estimated_root @ contrasts.T)[0].T
        sizes, turn = np.linalg.eigh(axes @ self._expected @ axes.T)
        whole = float(self._wishart_df(((turn / np.sqrt(sizes)).T @ axes)[None])[0])
        if (df := whole - len(axes) + 1) > 1e-6:
            return df, df / whole
        warn(
            f"{len(self._shares.scores)} clusters are too few for a robust test of these "
            f"{len(axes)} contrasts at once, so it is NaN. Test fewer at a time."
        )
        return np.nan, np.nan

    @property
    def _expected(self) -> Floats:
        return self._shares.variances.sum(axis=0) + self._shares.unseen

    @single_threaded_blas()
    @np.errstate(divide="ignore", invalid="ignore")
    def _wishart_df(self, spreads: Floats) -> Floats:
        """For tests × q × errors, those of the Wishart matrix that has the same total variance.

        The expectation of each test's q × q estimate must be a multiple of the identity.
        """
        _, variances, loadings, unseen = self._shares
        (tests, q, size), count = spreads.shape, len(variances)

        def times(stack: Floats) -> Floats:
            """Tests × clusters × q × errors."""
            product = spreads.reshape(-1, size) @ stack
            return product.reshape(count, tests, q, size).swapaxes(0, 1)

        own, shared = times(variances) @ transposed(spreads)[:, None], times(loadings)
        rest = spreads @ unseen @ transposed(spreads)
        # All pairs of clusters come from sums over single ones. Each with itself is then replaced.
        flat = shared.reshape(tests, count, q * size)
        if count < q * size:
            flat = shared.reshape(tests, count * q, size)
            pairs = (flat @ transposed(flat)).reshape(tests, count, q, count, q).swapaxes(2, 3)
            total = _variance(pairs).sum(axis=(1, 2))
        else:
            sums = (transposed(flat) @ flat).reshape(tests, q, size, q, size)
            total = (sums * (sums + sums.swapaxes(1, 3))).sum(axis=(1, 2, 3, 4))
        total += (_variance(own) - _variance(shared @ transposed(shared))).sum(axis=1)
        total += _variance(rest) / (count - 1)
        return (diagonals(own.sum(axis=1) + rest).mean(axis=1)) ** 2 * q * (q + 1) / total


def _variance(covariances: Floats) -> Floats:
    """The summed covariance of the entries of aa' and bb', for normal a and b with E ab' given."""
    squares = (covariances * transposed(covariances)).sum(axis=(-2, -1))
    return squares + diagonals(covariances).sum(axis=-1) ** 2
