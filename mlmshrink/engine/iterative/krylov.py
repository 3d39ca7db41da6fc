"""Conjugate gradients for ``I - A``, and the functions of A that their steps give."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats
from mlmshrink.engine.iterative.lanes import LANES, load, plus, store, zeros
from mlmshrink.engine.iterative.remainder import Remainder
from mlmshrink.engine.jit import kernel

MOST_ITERATIONS = 2000


class Solved(NamedTuple):
    """The end of conjugate gradients in each lane.

    Attributes
    ----------
    solution
        NaN in all lanes if ``I - A`` has turned out not to be positive definite.
    lengths, squares
        Iterations × lanes: each step's length, which is zero once its lane is done, and the squared
        residual before it.
    """

    solution: Floats
    residual: Floats
    lengths: Floats
    squares: Floats

    @property
    def finished(self) -> bool:
        """Whether all lanes reached their tolerance."""
        return len(self.lengths) < MOST_ITERATIONS

    def expansions(self, function: Callable[[Floats], Floats]) -> Floats:
        """Iterations × lanes: the multiples of the residuals that add up to f(I - A)b.

        The steps give Lanczos's tridiagonal matrix, whose basis is the residuals.
        """
        result = np.zeros((max(len(self.lengths), 1), LANES))
        for lane, count in enumerate((self.lengths > 0).sum(axis=0).tolist()):
            if count:
                inverse, squares = 1 / self.lengths[:count, lane], self.squares[:count, lane]
                ratios = squares[1:] / squares[:-1]
                diagonal = inverse + np.r_[0, ratios * inverse[:-1]]
                values, vectors = linalg.eigh_tridiagonal(diagonal, -np.sqrt(ratios) * inverse[:-1])
                result[:count, lane] = vectors @ (function(np.maximum(values, 1e-15)) * vectors[0])
                result[:count, lane] *= np.sqrt(squares[0] / squares)
        return result

    def forms(self, function: Callable[[Floats], Floats]) -> Floats:
        """b'f(I - A)b in each lane, by Gauss quadrature."""
        return self.expansions(function)[0] * self.squares[:1].sum(axis=0) + 0 * self.solution[0]


def conjugate_gradients(
    remainder: Remainder, right: Floats, tolerance: float,
    visit: Callable[[int, Floats], None] = lambda _step, _residual: None,
) -> Solved:  # fmt: skip
    """Solve until each lane's residual is this share of its right side. ``visit`` sees each."""
    solution, residual, direction = zeros(3, remainder.size)
    residual[:] = direction[:] = right
    # Each lane's squared residual and its curvature along the direction, the step and the turn.
    scalars = zeros(4)
    scalars[0] = np.einsum("il,il->l", right, right)
    enough, lengths, squares = tolerance**2 * scalars[0], list[Floats](), list[Floats]()
    while (going := scalars[0] > enough).any() and len(lengths) < MOST_ITERATIONS:
        visit(len(lengths), residual)
        squares.append(scalars[0].copy())
        _step(remainder.times(direction), going, solution, residual, direction, scalars)
        lengths.append(scalars[2].copy())
        if not (scalars[1] > 0)[going].all():
            solution[:] = np.nan
            return Solved(solution, residual, *np.zeros((2, 0, LANES)))
    solution += 0 * enough
    return Solved(solution, residual, *np.reshape([lengths, squares], (2, -1, LANES)))


def inverse_root_times(remainder: Remainder, vectors: Floats, tolerance: float) -> Floats:
    """(I - A)^-½ times them. A second run gives the residuals again, so that none is kept."""
    multiples = conjugate_gradients(remainder, vectors, tolerance).expansions(lambda v: v**-0.5)
    result = zeros(remainder.size)

    def add(step: int, residual: Floats) -> None:
        result[:] += multiples[step] * residual

    conjugate_gradients(remainder, vectors, tolerance, add)
    return result


@kernel(vectorised=False)
def _step(
    image: Floats, going: Floats, solution: Floats, residual: Floats, direction: Floats,
    scalars: Floats,
) -> None:  # fmt: skip
    """One iteration, given A times the direction as ``image``, which is overwritten."""
    total = plus(0.0, 0.0, 0.0)
    for i in range(len(image)):
        store(image, i, plus(load(direction, i), -1.0, load(image, i)))
        total = plus(total, load(direction, i), load(image, i))
    store(scalars, 1, total)
    for lane in range(LANES):
        scalars[2, lane] = scalars[0, lane] / scalars[1, lane] if going[lane] else 0.0
        scalars[3, lane] = scalars[0, lane]
    length, total = load(scalars, 2), plus(0.0, 0.0, 0.0)
    for i in range(len(image)):
        store(solution, i, plus(load(solution, i), length, load(direction, i)))
        store(residual, i, plus(load(residual, i), plus(0.0, -1.0, length), load(image, i)))
        total = plus(total, load(residual, i), load(residual, i))
    store(scalars, 0, total)
    for lane in range(LANES):
        scalars[3, lane] = scalars[0, lane] / scalars[3, lane] if going[lane] else 0.0
    turn = load(scalars, 3)
    for i in range(len(image)):
        store(direction, i, plus(load(residual, i), turn, load(direction, i)))
