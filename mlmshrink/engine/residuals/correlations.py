"""The correlation structures. Each says how two rows of a series at given places are correlated.

*Places* are coordinates × rows: a time, the number of a visit, or a point on a map.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg, sparse, special

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.variances.correlations import Correlations

# Whitening loses digits as one less a correlation falls to this.
_SMALLEST = 1e-8
STRONGEST = float(np.arctanh(1 - _SMALLEST))
# A moment estimate that is stronger than this is a poor start.
_STRONG_START = 0.95
# Correlations across a typical gap. A high one competes with a random intercept for a peak.
_SCAN, _SHORT_SCAN, _RIVALS = (0.3, 0.6, 0.85, 0.97, 0.999), (0.3, 0.85), (0.3, 0.95, 0.999)
# Below those, where only the closest rows are correlated, the scan takes steps of this size.
_SPACING = 0.3
_NEXT_TO_ZERO = 1e-5


class Correlation:
    """Independence. Other structures override what differs.

    The ``size`` parameters x are inverse hyperbolic tangents, or like them, so that any values
    between the ``bounds`` give a positive definite matrix.

    Attributes
    ----------
    markov
        Whether a row's predecessor says all about it that the earlier rows do.
    """

    size, markov = 0, True

    @property
    def bounds(self) -> Floats:
        """The lowest and the highest x."""
        return np.outer([-STRONGEST, STRONGEST], np.ones(self.size))

    def between(self, x: Floats, first: Floats, second: Floats) -> Floats:
        """Batch × pairs: the correlation of two rows at each pair of places. x may be complex."""
        return np.zeros((len(x), first.shape[1]))

    def slopes(self, x: Floats, first: Floats, second: Floats) -> Floats:
        """Its derivatives at one x. An imaginary step takes no difference, and loses no digits."""
        return self.between(x + 1e-30j * np.eye(self.size), first, second).imag * 1e30

    def reported(self, x: Floats) -> Floats:
        """The parameters as users see them, for a batch."""
        return x

    def coordinates(self, reported: Floats) -> Floats:
        """The x that has those values. It is not finite if there is none."""
        return reported

    def profiled(self, x: Floats) -> Floats:
        """For a batch, the reported parameters on the scale along which profiles run."""
        return x

    def from_profiled(self, value: float) -> float:
        """One of them as it is reported."""
        return float(self.reported(np.array([[value]]))[0, 0])

    def scan(self, thorough: bool) -> Floats:
        """Rows of x along a line that passes every peak, starting with a moderate one."""
        return np.zeros((1, self.size))

    def guess(self, first: Floats, second: Floats, observed: Floats, counts: Floats) -> Floats:
        """A start, from the correlations that so many pairs of rows have at these places."""
        return self.scan(False)[0]

    def rivals(self, x: Floats) -> tuple[Floats, Floats]:
        """Rows of x that may have peaks of their own, and the changes of log σ² to go with them."""
        return np.zeros((0, self.size)), np.zeros(0)

    def extreme(self, x: Floats, gap: float) -> Flags:
        """The entries at which a correlation is within ``gap`` of a bound."""
        return np.abs(x) > np.arctanh(1 - gap)

    def bounded(self, free: Floats) -> Floats:
        """A batch of x, from the coordinates without bounds that posteriors use."""
        return np.clip(free, *self.bounds)

    def unbounded(self, x: Floats) -> Floats:
        """The inverse at one x, which is first moved well inside its bounds."""
        return np.clip(x, -2, 2)

    def log_prior(self, free: Floats) -> Floats:
        """Their log density, by which each hyperbolic tangent is uniform."""
        return -2 * np.log(np.cosh(free)).sum(axis=1)


class Unstructured(Correlation):
    """Places are the numbers of visits, and x has their partial correlations within ``groups``."""

    markov = False

    def __init__(self, groups: Ints) -> None:
        together = groups[:, None] == groups
        self._partial, self._count = Correlations(together, np.ones(len(groups))), len(groups)
        self._pairs = np.array(np.nonzero(np.triu(together, 1)))
        self.size = self._pairs.shape[1]

    def between(self, x: Floats, first: Floats, second: Floats) -> Floats:  # noqa: D102
        roots = self._partial.roots(x)
        return (roots @ transposed(roots))[:, first[0].astype(int), second[0].astype(int)]

    def reported(self, x: Floats) -> Floats:  # noqa: D102
        return self.between(x, *self._pairs[:, None])

    def coordinates(self, reported: Floats) -> Floats:  # noqa: D102
        matrix = self._matrix(self._pairs, reported)
        if np.linalg.eigvalsh(matrix)[0] <= 0:
            return reported * np.nan
        return self._partial.positions(matrix[None], 1 - _SMALLEST)[0]

    def profiled(self, x: Floats) -> Floats:  # noqa: D102
        return np.arctanh(np.clip(self.reported(x), _SMALLEST - 1, 1 - _SMALLEST))

    def from_profiled(self, value: float) -> float:  # noqa: D102
        return float(np.tanh(value))

    def guess(self, first: Floats, second: Floats, observed: Floats, counts: Floats) -> Floats:
        """Each pair has its own series, so the matrix may need shrinking to be a correlation."""
        matrix = self._matrix(
            np.array([first[0], second[0]], int), observed * counts / (counts + 1)
        )
        matrix += np.eye(self._count) * max(1 - _STRONG_START - np.linalg.eigvalsh(matrix)[0], 0)
        return self._partial.positions(matrix[None])[0]

    def log_prior(self, free: Floats) -> Floats:
        """Uniform over correlation matrices."""
        return self._partial.log_prior(free)

    def _matrix(self, pairs: Ints, values: Floats) -> Floats:
        matrix = np.eye(self._count)
        matrix[pairs[0], pairs[1]] = matrix[pairs[1], pairs[0]] = values
        return matrix


class Toeplitz(Correlation):
    """Places are the numbers of visits, and x has the partial autocorrelation at each lag."""

    markov = False

    def __init__(self, lags: int) -> None:
        self.size = lags

    def between(self, x: Floats, first: Floats, second: Floats) -> Floats:  # noqa: D102
        lags = np.abs(first[0] - second[0]).astype(int)
        return np.insert(self.reported(x), 0, 1, axis=1)[:, lags]

    def reported(self, x: Floats) -> Floats:
        """The autocorrelations, by Durbin and Levinson's recursion."""
        partial, left = np.tanh(x), np.ones(len(x))
        found, weights = np.zeros_like(x), np.zeros_like(x)
        for lag in range(self.size):
            earlier = weights[:, :lag]
            found[:, lag] = (earlier[:, ::-1] * found[:, :lag]).sum(axis=1) + partial[:, lag] * left
            weights[:, :lag] = earlier - partial[:, lag, None] * earlier[:, ::-1]
            weights[:, lag], left = partial[:, lag], left / np.cosh(x[:, lag]) ** 2
        return found

    def coordinates(self, reported: Floats) -> Floats:  # noqa: D102
        matrix = linalg.toeplitz(np.r_[1, reported])
        if np.linalg.eigvalsh(matrix)[0] <= 0:
            return reported * np.nan
        lags = range(1, len(matrix))
        return np.arctanh([np.linalg.solve(matrix[:n, :n], reported[:n])[-1] for n in lags])

    profiled, from_profiled = Unstructured.profiled, Unstructured.from_profiled

    def guess(self, first: Floats, second: Floats, observed: Floats, counts: Floats) -> Floats:
        """The mean at each lag, shrunk until it is a correlation."""
        lags, length = np.abs(first[0] - second[0]).astype(int), self.size + 1
        means = np.bincount(lags, observed * counts, length) / (
            np.bincount(lags, counts, length) + 1
        )
        least = np.linalg.eigvalsh(linalg.toeplitz(np.r_[1, means[1:]]))[0]
        return self.coordinates(means[1:] / (1 + max(1 - _STRONG_START - least, 0)))


class CompoundSymmetry(Correlation):
    """x is Fisher's z of the one correlation, which the ``longest`` series bounds from below."""

    size, markov = 1, False

    def __init__(self, longest: int) -> None:
        self._others = longest - 1

    def between(self, x: Floats, first: Floats, second: Floats) -> Floats:  # noqa: D102
        return self.reported(x).repeat(first.shape[1], axis=1)

    def reported(self, x: Floats) -> Floats:  # noqa: D102
        return 1 - (1 + self._others) / (np.exp(2 * x) + self._others)

    def coordinates(self, reported: Floats) -> Floats:  # noqa: D102
        return np.log((1 + self._others * reported) / (1 - reported)) / 2

    def spectrum(self, x: float, lengths: Ints) -> tuple[Floats, Floats]:
        """The eigenvalues for series' deviations and for their means, and their logs' slopes."""
        counts, odds = np.array([0 * lengths, lengths]), np.exp(2 * x)
        above, below = counts * odds + (self._others + 1 - counts), odds + self._others
        return above / below, 2 * odds * (counts / above - 1 / below)

    def guess(self, first: Floats, second: Floats, observed: Floats, counts: Floats) -> Floats:  # noqa: D102
        limits = -_STRONG_START / self._others, _STRONG_START
        return self.coordinates(np.clip([observed @ counts / counts.sum()], *limits))

    def log_prior(self, free: Floats) -> Floats:
        """The correlation is uniform over its range."""
        return (2 * free - 2 * np.logaddexp(2 * free, np.log(self._others)))[:, 0]


class Decaying(Correlation):
    """tanh x is the correlation at the smallest distance, the ``step``, and others are its powers.

    ``typical`` is a usual number of steps between neighbours. Only where all are whole, and so
    ``regular``, can the correlation be negative.
    """

    size = 1

    def __init__(self, step: float, typical: float, regular: bool = False) -> None:
        self.step, self.typical, self.regular = step, typical, regular

    def steps(self, distances: Floats) -> Floats:
        """Distances in steps. Rounding evens out a calendar's."""
        return np.rint(distances / self.step) if self.regular else distances / self.step

    def across(self, x: float, steps: Floats) -> tuple[Floats, Floats, Floats]:
        """The correlation φ across some steps, 1 - φ² with all its digits, and dφ/dx."""
        if not x:
            # Powers just above one are flat only so close to zero that no search can see it.
            slopes = steps == 1 if self.regular else self.across(_NEXT_TO_ZERO, steps)[2]
            return 1.0 * (steps == 0), 1.0 * (steps > 0), 1.0 * slopes
        logs = steps * -np.log1p(2 / np.expm1(2 * abs(x)))
        phi = np.exp(logs) * (1 - 2 * (np.minimum(steps, 2.0**53) % 2) if x < 0 else 1)
        return phi, -np.expm1(2 * logs), np.minimum(steps, 1e150) * phi * (2 / np.sinh(2 * x))

    def between(self, x: Floats, first: Floats, second: Floats) -> Floats:  # noqa: D102
        steps = self.steps(np.linalg.norm(first - second, axis=0))
        return np.array([self.across(value, steps)[0] for value in x[:, 0]])

    def slopes(self, x: Floats, first: Floats, second: Floats) -> Floats:  # noqa: D102
        return self.across(x[0], self.steps(np.linalg.norm(first - second, axis=0)))[2][None]

    def _at_typical(self, correlation: Floats | Sequence[float] | float) -> Floats:
        """The x at which typical neighbours have this correlation, but for its sign."""
        log_rho = np.log(np.maximum(np.abs(correlation), 1e-300)) / self.typical
        return np.sign(correlation) * np.log1p(2 / np.expm1(-log_rho)) / 2

    def _of_typical(self, x: Floats) -> Floats:
        return np.sign(x) * self.across(abs(x[0]), np.array([self.typical]))[0]

    @property
    def bounds(self) -> Floats:  # noqa: D102
        return self._at_typical(1 - _SMALLEST) * np.array([[-1.0 * self.regular], [1]]) + 0.0

    def scan(self, thorough: bool) -> Floats:  # noqa: D102
        grid = self._at_typical(_SCAN if thorough else _SHORT_SCAN)
        # Without many gaps of one step, the criterion is flat at zero and no search gets across.
        if thorough or self.typical != 1:
            grid = np.r_[grid, np.arange(_SPACING / 3, grid[0] - _SPACING / 3, _SPACING)]
            grid = np.r_[grid, -grid[grid < self._at_typical(0.9)]] if self.regular else grid
        return grid[:, None]

    def rivals(self, x: Floats) -> tuple[Floats, Floats]:
        """A high correlation can stand in for a random intercept. Neighbours stay as far apart."""
        changes = np.log((1 - self._of_typical(x)) / (1 - np.array(_RIVALS)))
        return self._at_typical(_RIVALS)[:, None], changes

    def extreme(self, x: Floats, gap: float) -> Flags:  # noqa: D102
        weak = (x < _SPACING * gap / 0.01) & (not self.regular)
        return weak | (np.abs(x) > self._at_typical(1 - gap))

    def bounded(self, free: Floats) -> Floats:
        """The coordinate is half the logit of typical neighbours' correlation within its range."""
        share = special.expit(2 * np.clip(free, -9, 9))
        return self._at_typical((1 + self.regular) * share - self.regular)

    def unbounded(self, x: Floats) -> Floats:  # noqa: D102
        share = (self._of_typical(x) + self.regular) / (1 + self.regular)
        return special.logit(np.clip(share, 0.02, 0.98)) / 2


class AR1(Decaying):
    """Places are times. A positive correlation is reported per ``unit``, and another per step."""

    def __init__(self, step: float, typical: float, regular: bool, unit: float) -> None:
        super().__init__(step, typical, regular)
        self._power = unit / step

    @np.errstate(all="ignore")
    def reported(self, x: Floats) -> Floats:  # noqa: D102
        positive = np.exp(-np.log1p(2 / np.expm1(2 * x)) * self._power)
        return np.where(x > 0, positive, np.tanh(x) + 0.0)

    def coordinates(self, reported: Floats) -> Floats:  # noqa: D102
        negative = reported if self.regular else np.where(reported, np.nan, 0)
        return np.arctanh(np.where(reported > 0, np.abs(reported) ** (1 / self._power), negative))


class Exponential(Decaying):
    """Places are points. The range, over which the correlation falls to 1/e, is reported."""

    markov = False

    @np.errstate(all="ignore")
    def reported(self, x: Floats) -> Floats:  # noqa: D102
        return self.step / np.log1p(2 / np.expm1(2 * x))

    def coordinates(self, reported: Floats) -> Floats:  # noqa: D102
        return np.arctanh(np.exp(-self.step / reported))


class KnownCovariance(Correlation):
    """Places are the rows of a given correlation matrix, which comes in compressed sparse rows."""

    markov = False

    def __init__(self, matrix: tuple[Floats, Ints, Ints]) -> None:
        self._matrix = sparse.csr_array(matrix, shape=(len(matrix[2]) - 1,) * 2)

    def between(self, x: Floats, first: Floats, second: Floats) -> Floats:  # noqa: D102
        return np.tile(self._matrix[first[0].astype(int), second[0].astype(int)], (len(x), 1))


def correlation_of(kind: str, settings: dict[str, Any]) -> Correlation:
    """The structure that has this name."""
    kinds = (AR1, Unstructured, Toeplitz, CompoundSymmetry, Exponential, KnownCovariance)
    return {each.__name__: each for each in kinds}.get(kind, Correlation)(**settings)
