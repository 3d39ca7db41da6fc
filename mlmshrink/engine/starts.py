"""Where Newton's method starts, and when one start is not enough.

The criterion can have several peaks for two reasons. Few groups of unequal size can disagree
about a variance. And at any size, a covariate's slope within groups can disagree with its slope
between them, so that each choice of β has variances that suit it.
"""

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.criterion import Criterion, Evaluation
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.problem import Problem

# Standard deviations of the effects of standardised columns, relative to the residual's.
_USUAL, _SMALL, _LARGE = 0.5, 0.02, 20.0
# The work of a factorisation up to which more starts cost little beside Python's own overhead,
# and up to which they are worth their cost if a factor has few levels for each column.
_CHEAP, _AFFORDABLE, _FEW_LEVELS = 1e5, 1e7, 20
# Only a criterion that is nearly quadratic brings three distant starts together this fast.
_AT_ONCE = 3
_RANDOM_STARTS = 4
_GRID = np.geomspace(1e-3, 1e3, 37)


def affords_many(criterion: Criterion) -> bool:
    """Whether a design is small enough to be searched from several starts."""
    if not (layout := criterion.layout).factors:
        return False
    few = any(n <= _FEW_LEVELS * k for n, k in zip(layout.levels, layout.widths, strict=True))
    return criterion.pattern.work <= (_AFFORDABLE if few else _CHEAP)


class Starts:
    """The starting values for one criterion. They depend on its size, never on the clock."""

    def __init__(self, problem: Problem, criterion: Criterion) -> None:
        self._criterion = criterion
        typical_weight = np.exp(problem.log_weights / problem.nobs)
        self._unit = inverse_cholesky(problem.mean_squares[None] * typical_weight)[0].T
        if criterion.one_response:
            self._unit = self._unit * self.sizes(criterion)
        self.many = affords_many(criterion)

    @staticmethod
    def sizes(criterion: Criterion) -> Floats:
        """A known residual variance may be a tiny part of each response's, and then Λ is large."""
        spread = criterion.products.fixed[..., -1, -1] / criterion.nobs
        return np.sqrt(np.maximum(spread / (criterion.scale or np.inf), 1))

    def first(self) -> Floats:
        """The batch to begin with."""
        return self.scaled([_USUAL, _SMALL, _LARGE] if self.many else [_USUAL])

    def more(self, best: Evaluation, lambdas: Floats, zero: Flags, iterations: int) -> Floats:
        """The batch, often empty, to try after the first has led to ``best``."""
        if not self.many:
            return self.rivals(best)
        if iterations <= _AT_ONCE and not zero.any():
            return self.scaled([])
        if len(zero) == 1:
            return self._scanned(best)
        return self.second_round(lambdas[None], zero[None])[0]

    def second_round(self, lambdas: Floats, zero: Flags) -> Floats:
        """A row of starts for each of a batch of optima."""
        others = (
            np.r_[self._alone(), self._scattered()]
            if zero.shape[1] > 1
            else self.scaled([0.1, 2, 6])
        )
        shared = np.broadcast_to(others, (len(lambdas), *others.shape))
        return np.concatenate([self.toggled(lambdas, zero), shared], axis=1)

    def third_round(self, lambdas: Floats, zero: Flags) -> Floats:
        """The starts around an optimum that only the second round found, or around a batch."""
        return self.toggled(lambdas, zero, _USUAL)

    def large(self, count: int) -> Floats:
        """A batch that starts far from the boundary."""
        return self.scaled([_LARGE] * count)

    def everywhere(self) -> Floats:
        """All the starts that do not depend on an optimum."""
        return np.concatenate([self.first(), self._alone(), self._scattered()])

    @property
    def small(self) -> Floats:
        """A Λ that makes next to no difference."""
        return _SMALL * self._unit

    def scaled(self, sizes: list[float]) -> Floats:
        """Uncorrelated effects of these sizes."""
        return np.reshape(sizes, (-1, 1, 1)) * self._unit

    def ordinary(self, count: int = 1) -> Floats:
        """For each member a Λ that is far from any boundary, to test identification at."""
        return self.scaled([0.5] * count)

    def toggled(self, lambdas: Floats, zero: Flags, size: float = 4 * _USUAL) -> Floats:
        """The optimum with one variance closed or reopened, for each."""
        sizes = np.linalg.norm(np.linalg.solve(self._unit, lambdas), axis=-2)
        factors = np.where(zero, size, 1e-3 * np.minimum(sizes, 1)) / sizes
        return (
            lambdas[..., None, :, :]
            * np.where(np.eye(zero.shape[-1]), factors[..., None, :], 1)[..., None, :]
        )

    def _scanned(self, best: Evaluation) -> Floats:
        """With one variance, the other valleys of a grid that spans all its sizes."""
        grid = _GRID[:, None, None] * self._unit
        values = np.concatenate(
            [self._criterion.at(b).value for b in self._criterion.batches(grid)]
        )
        valleys = (values[1:-1] < values[:-2]) & (values[1:-1] < values[2:])
        own = (grid[:-2, 0, 0] <= abs(best.lambdas.item())) & (
            abs(best.lambdas.item()) <= grid[2:, 0, 0]
        )
        return grid[1:-1][valleys & ~own]

    def _alone(self) -> Floats:
        """One variance large and the others small, for each."""
        return self._unit * np.where(np.eye(len(self._unit)), 4 * _USUAL, _SMALL)[:, None]

    def _scattered(self) -> Floats:
        """Random axes and sizes, and the huge variances that collinear ``||`` columns can have."""
        in_block, generator = self._criterion.layout.in_block, np.random.default_rng(0)
        count = _RANDOM_STARTS
        axes = np.linalg.qr(generator.normal(size=(count, *in_block.shape)) * in_block)[0]
        sizes = 10 ** generator.uniform(-2, 2, (count, 1, len(in_block)))
        return np.concatenate([self._unit @ (axes * in_block * sizes), self.scaled([_LARGE**2])])

    def rivals(self, best: Evaluation) -> Floats:
        """The starts at which β would be so different that it might have a peak of its own."""
        criterion = best.criterion
        if criterion.n_fixed < 2 or not criterion.layout.factors:
            return self.scaled([])
        gram = criterion.products.fixed.reshape(best.r_inverse.shape[1:])
        beta = np.append(-best.beta[0], 1)

        def misfit(r_inverse: Floats) -> float:
            """How much more r² is at our β than at the best one for that Λ, as a ratio."""
            return float((np.linalg.solve(r_inverse.T, beta) ** 2).sum() * r_inverse[-1, -1] ** 2)

        pooled = inverse_cholesky(gram[None])[0]
        random_share = 1 - best.rss[0] / (beta @ gram @ beta)
        explained = 1 - 1 / misfit(pooled)
        within = criterion.df * np.log(misfit(criterion.at(self.scaled([_LARGE])).r_inverse[0]))
        by_chance = 3 * criterion.n_fixed + 10
        small = explained > 0.3 * random_share
        large = within > by_chance + min(criterion.layout.levels) / 2
        return self.scaled([_SMALL] * bool(small) + [_LARGE] * bool(large))
