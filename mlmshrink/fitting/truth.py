"""The values of a model's parameters under which responses are drawn."""

from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.rows.problem import Problem

# A search cannot start at a zero variance, so it starts at this sd, relative to the residual's.
_NEAR_ZERO = 1e-3


class Truth(NamedTuple):
    """Parameters in the user's units, which hold on any rows of the same formula.

    Attributes
    ----------
    beta, root, scale, residual_params
        As in `Solution`, but ``beta`` has all of the reported coefficients.
    origin
        The solution that gave every value which the user did not. An estimator finds its own form
        of the ``residual_params`` there, as long as they are the same.
    """

    beta: Floats
    root: Floats
    scale: float
    residual_params: dict[str, float]
    origin: Solution

    @classmethod
    def of(cls, solution: Solution) -> "Truth":
        """A fit's estimates, with finite stand-ins for separated coefficients."""
        beta = solution.coefficients.values
        return cls(beta, solution.root, solution.scale, solution.residual_params, solution)

    def lambdas(self, problem: Problem) -> Floats:
        """Λ in the working basis of some rows."""
        return np.linalg.solve(problem.random_map, self.root) / self.scale**0.5

    def start(self, problem: Problem, units: Floats | float = 1.0) -> Floats:
        """A Λ of full rank with nearly the same covariance, from which a search can start.

        ``units`` is a column of each effect's, where that is not the residual sd.
        """
        lambdas = self.lambdas(problem)
        sizes = np.sqrt(problem.mean_squares.diagonal())[:, None] / units
        for block in problem.layout.blocks:
            axes, sds, _ = np.linalg.svd(sizes[block] * lambdas[block, block])
            lambdas[block, block] = (axes * np.maximum(sds, _NEAR_ZERO))[:, ::-1] / sizes[block]
        return lambdas
