"""Where Newton's method starts, and when one start is not enough.

The criterion can have several peaks for two reasons. Few groups of unequal size can disagree
about a variance. And at any size, a covariate's slope within groups can disagree with its slope
between them, so that each choice of β has variances that suit it.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.optimiser.cone import Cone
from mlmshrink.engine.optimiser.minimise import Descent
from mlmshrink.engine.rows.problem import Problem

# Standard deviations of the effects of standardised columns, relative to the residual's.
_USUAL, _SMALL, _LARGE = 0.5, 0.02, 20.0
# The work of a factorisation up to which more starts cost little beside Python's own overhead,
# and up to which they are worth their cost if a factor has few levels for each column.
_CHEAP, _AFFORDABLE, _FEW_LEVELS = 1e5, 1e7, 20
# Only a criterion that is nearly quadratic brings three distant starts together this fast.
_AT_ONCE = 3
# Starts that end within this of each other agree. That settles it if the optimum is inside the
# cone and each factor has more than so many levels for each column.
_AGREED, _VERY_FEW_LEVELS = 0.05, 8
_RANDOM_STARTS = 4
_GRID = np.geomspace(1e-3, 1e3, 37)

# Some responses, and a row of starts for each.
Round = tuple[Ints, Floats]


def affords_many(criterion: Criterion) -> bool:
    """Whether a design is small enough to be searched from several starts."""
    if not criterion.layout.factors:
        return False
    few = _levels_per_column(criterion) <= _FEW_LEVELS
    return criterion.plan.work <= (_AFFORDABLE if few else _CHEAP)


def _levels_per_column(criterion: Criterion) -> float:
    layout = criterion.layout
    return min(n / k for n, k in zip(layout.levels, layout.widths, strict=True))


@lru_cache(maxsize=32)
def _scattered(cone: Cone) -> Floats:
    """Starts for standardised columns that do not depend on an optimum.

    They have one variance large and the others small, random axes and sizes, or the huge
    variances that collinear ``||`` columns can have.
    """
    in_block, generator, identity = cone.in_block, np.random.default_rng(0), np.eye(cone.n_columns)
    alone = identity * np.where(identity, 4 * _USUAL, _SMALL)[:, None]
    axes = np.linalg.qr(generator.normal(size=(_RANDOM_STARTS, *in_block.shape)) * in_block)[0]
    sizes = 10 ** generator.uniform(-2, 2, (_RANDOM_STARTS, 1, len(in_block)))
    return np.concatenate([alone, axes * in_block * sizes, _LARGE**2 * identity[None]])


class Starts:
    """The starting values for one criterion. They depend on its size, never on the clock."""

    def __init__(self, problem: Problem, criterion: Criterion) -> None:
        self._criterion, self.many = criterion, affords_many(criterion)
        typical_weight = np.exp(problem.log_weights / problem.nobs)
        unit = transposed(inverse_cholesky(problem.mean_squares[None] * typical_weight))
        # A known residual variance may be a tiny part of each response's, and then Λ is large.
        spread = criterion.products.fixed[..., -1, -1] / criterion.nobs
        sizes = np.sqrt(np.maximum(spread / (criterion.scale or np.inf), 1))
        self._units = unit * sizes.reshape(-1, 1, 1)

    def scaled(self, sizes: list[float]) -> Floats:
        """Uncorrelated effects of these sizes, for each response in turn."""
        rows = self._units[:, None] * np.array(sizes)[:, None, None]
        return rows.reshape(len(rows) * len(sizes), *rows.shape[2:])

    def first(self) -> Floats:
        """The batch to begin with."""
        return self.scaled([_USUAL, _SMALL, _LARGE] if self.many else [_USUAL])

    def ordinary(self) -> Floats:
        """For each response a Λ that is far from any boundary, to test identification at."""
        return self.scaled([_USUAL])

    def large(self) -> Floats:
        """For each response a Λ that pools next to nothing."""
        return self.scaled([_LARGE])

    @property
    def small(self) -> Floats:
        """A Λ that makes next to no difference."""
        return _SMALL * self._units[0]

    def everywhere(self) -> Floats:
        """For one response, all the starts that do not depend on an optimum."""
        return np.concatenate([self.first(), self._units @ _scattered(self._criterion.layout.cone)])

    def from_afar(self, chosen: Ints) -> Round:
        """One large start for some responses."""
        return chosen, self.large()[chosen, None]

    def second_rounds(self, first: Descent, best: Descent) -> Iterator[Round]:
        """What to try in a small design, once the ``first`` starts have led to each ``best``."""
        count, layout = len(best.value), self._criterion.layout
        ends = (first.value - first.gain).reshape(count, -1)
        doubtful = ~(ends.max(axis=1) - ends.min(axis=1) <= _AGREED)
        if layout.n_columns == 1 or _levels_per_column(self._criterion) <= _VERY_FEW_LEVELS:
            doubtful |= first.iterations.reshape(count, -1).max(axis=1) > _AT_ONCE
        if not len(chosen := (doubtful | best.zero.any(axis=1) | ~best.converged).nonzero()[0]):
            return
        if layout.n_columns == 1:
            yield from self._other_valleys(chosen, np.abs(best.lambdas[chosen, 0, 0]))
        else:
            toggled = self.toggled(best.lambdas[chosen], best.zero[chosen], chosen)
            scattered = self._units[chosen, None] @ _scattered(layout.cone)
            yield chosen, np.concatenate([toggled, scattered], axis=1)

    def third_round(self, best: Descent, chosen: Ints) -> Round:
        """The starts around the optima that only a second round found."""
        return chosen, self.toggled(best.lambdas[chosen], best.zero[chosen], chosen, _USUAL)

    def toggled(
        self, lambdas: Floats, zero: Flags, chosen: Ints, size: float = 4 * _USUAL
    ) -> Floats:
        """For some responses' optima, rows of starts with one variance closed or reopened."""
        sizes = np.sqrt((np.linalg.solve(self._units[chosen], lambdas) ** 2).sum(axis=1))
        factors = np.where(zero, size, 1e-3 * np.minimum(sizes, 1)) / sizes
        return lambdas[:, None] * np.where(np.eye(zero.shape[1]), factors[:, None], 1)[:, :, None]

    def _other_valleys(self, chosen: Ints, optima: Floats) -> Iterator[Round]:
        """With one variance, those of a grid that spans all its sizes."""
        grid = _GRID[:, None, None, None] * self._units[chosen]
        values, sizes = self._criterion.members(chosen).values(grid), grid[:, :, 0, 0]
        valleys = (values[1:-1] < values[:-2]) & (values[1:-1] < values[2:])
        valleys &= (optima < sizes[:-2]) | (sizes[2:] < optima)
        while len(left := np.flatnonzero(valleys.any(axis=0))):
            places = valleys[:, left].argmax(axis=0)
            valleys[places, left] = False
            yield chosen[left], grid[places + 1, left, None]

    def rivals(self, best: Evaluation) -> Iterator[Round]:
        """In a large design, the starts whose β is so different that it might have its own peak."""
        criterion = best.criterion
        if criterion.n_fixed < 2 or not criterion.layout.factors:
            return
        gram = criterion.products.fixed.reshape(best.r_inverse.shape)
        beta = best.r_inverse[:, -1] / best.r_inverse[:, -1, -1:]

        def misfit(r_inverse: Floats) -> Floats:
            """How much more r² is at our β than at the best one for that Λ, as a ratio."""
            roots = np.linalg.solve(transposed(r_inverse), beta[:, :, None])
            return (roots**2).sum(axis=(1, 2)) * r_inverse[:, -1, -1] ** 2

        random_share = 1 - best.rss / np.einsum("bi,bij,bj->b", beta, gram, beta)
        explained = 1 - 1 / misfit(inverse_cholesky(gram))
        within = criterion.df * np.log(misfit(criterion.at(self.large()).r_inverse))
        by_chance = 3 * criterion.n_fixed + 10 + min(criterion.layout.levels) / 2
        for size, wanted in (_SMALL, explained > 0.3 * random_share), (_LARGE, within > by_chance):
            if len(chosen := np.flatnonzero(wanted)):
                yield chosen, self.scaled([size])[chosen, None]
