"""How far the probes' estimates may be off, and adding probes until that is little enough."""

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.iterative.lanes import LANES
from mlmshrink.engine.iterative.probes import Additions, Probes
from mlmshrink.engine.iterative.remainder import Remainder
from mlmshrink.engine.rows.crossproducts import Pair
from mlmshrink.engine.solver import TOLERANCE, NumericalError
from mlmshrink.progress import progress

# An error is so many of the probes' standard errors: for a sum, and for the worst of all levels.
_OF_SUM, _OF_LEVELS = 3.5, 4.0
# The leading directions at first and at most, and the factor between one try's and the next's.
# A try has twice as many random probes, and each direction takes three solves.
_FIRST_RANK, _MOST_RANK, _GROWTH = LANES, 512, 4
# The most numbers in all those directions, of which a QR decomposition holds a few copies.
_MOST_NUMBERS = 6e7
# More directions are worth their cost while (I - A)⁻¹ - I does this much to the last.
_OUTLYING = 0.5
# The most solves: these on any design, and on a small one as many as take this many products.
_MOST_SOLVES, _MOST_PRODUCTS = 2048, 2e10
# From this share of the tolerance, a search's estimates begin to move to those of the next try.
_BLENDED = 0.8
# How much less well a variance may be known for having to be told from the others.
_COLLINEAR = 2.0
# Conditional sds follow a variance that is only a few standard errors from zero, so a search asks
# up to so many times more of it.
_MOST_STRICTNESS = 4.0


class Estimator:
    """One member's additions, given its incomplete factor's ``squares`` of the inverse.

    The probes are always the same, so the estimates depend on Λ alone.

    Attributes
    ----------
    rough, doubt
        Additions whose sums are good enough for a gradient, and the error of their determinant.
    """

    def __init__(self, remainder: Remainder, squares: Floats, edges: dict[Pair, Ints]) -> None:
        self._remainder, self._squares, self._edges = remainder, squares, edges
        self._most = max(_MOST_SOLVES, _MOST_PRODUCTS / remainder.passes.entries)
        self._most_rank = min(_MOST_RANK, self._most / 5, _MOST_NUMBERS / remainder.size)
        self._probes = self._try(_FIRST_RANK)
        self.rough, self.doubt, share = self._probes.additions, self._criterion_error(), 1.0
        # A jump from one try to the next would spoil differences of the gradient.
        while (excess := self._estimates_error(_MOST_STRICTNESS) / TOLERANCE.estimates) > _BLENDED:
            if (rank := _GROWTH * self._probes.rank) > self._most_rank:
                break
            before, self._probes = self._probes.additions, self._try(rank)
            share *= min((excess - _BLENDED) / (1 - _BLENDED), 1)
            self.rough = self.rough.mixed(1, self._probes.additions.mixed(1, before, -1), share)
            self.doubt += share * (self._criterion_error() - self.doubt)
        self._of_search = self._estimates_error(1.0)

    def _try(self, rank: int) -> Probes:
        size = self._remainder.size
        probes = Probes(self._remainder, size if 5 * rank >= size else rank, self._edges)
        probes.add(2 * rank * (probes.rank < size))
        return probes

    def refine(self) -> tuple[Additions, NumericalError]:
        """Go on until the log determinant and each level's errors are within their tolerances."""
        size, most = self._remainder.size, self._most
        with progress("Probing") as advance:
            while True:
                probes, errors = self._probes, (self._levels_error(), self._criterion_error())
                needed = probes.count * np.divide(errors, TOLERANCE[1:]) ** 2
                if not (needed := needed[needed > probes.count]).size:
                    break
                rank = _GROWTH * probes.rank
                deflate = probes.least_gain > _OUTLYING and rank <= self._most_rank
                if deflate and needed.max() > probes.count + 5 * rank:
                    self._probes = self._try(rank)
                elif needed.max() > probes.count + size and size <= most:
                    self._probes = self._try(size)
                elif (within_reach := needed[needed <= most]).size:
                    probes.add(int(min(1.1 * within_reach.max(), 2 * probes.count)) - probes.count)
                else:
                    break
                advance(1, f"criterion within {errors[1]:.2g}")
        error = NumericalError(self._of_search, *errors)
        return probes.additions, error if probes.finished else NumericalError(*[np.inf] * 3)

    def _criterion_error(self) -> float:
        logs = self._probes.logs
        return _OF_SUM * float(np.std(logs, ddof=1)) / len(logs) ** 0.5 if logs else 0.0

    def _estimates_error(self, strictness: float) -> float:
        """The gradient's error over its sampling sd, which is also an estimate's over its error.

        Where each level has the reliability R, the gradient in R^-½ E R^-½ has a variance of twice
        the levels.
        """
        probes, layout = self._probes, self._remainder.passes.layout
        if not probes.count:
            return 0.0
        blocks = layout.level_blocks((self._squares + probes.additions.squares)[None])
        mean = layout.level_sums(blocks, 1)[0] / layout.column_levels
        if not np.isfinite(mean).all():
            return np.nan
        values, axes = np.linalg.eigh(np.eye(layout.n_columns) - mean)
        reliability = np.abs(values) + 1e-10
        from_zero = reliability * np.sqrt(layout.column_levels @ axes**2 / 2)
        weights = np.clip(TOLERANCE.estimates / (2 * TOLERANCE.errors * from_zero), 1, strictness)
        whiten = axes * np.sqrt(weights / reliability) @ axes.T
        each = whiten @ np.array(probes.traces) @ whiten * layout.in_block
        variance = (each.var(axis=0, ddof=1) / (2 * layout.column_levels)).sum() / probes.count
        return _COLLINEAR * _OF_SUM * float(variance) ** 0.5

    def _levels_error(self) -> float:
        """The largest relative error of a conditional sd."""
        layout, probes = self._remainder.passes.layout, self._probes
        both = np.array([probes.square_errors, self._squares + probes.additions.squares])
        diagonals = (blocks.diagonal(0, 1, 2) for blocks in layout.level_blocks(both))
        return _OF_LEVELS / 2 * max(float(np.abs(e / s).max()) for e, s in diagonals)
