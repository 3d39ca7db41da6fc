"""The information about the auxiliary parameters, with the random effects at their modes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from mlmshrink.arrays import Floats, diagonals, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.optimiser.differences import principal_axes
from mlmshrink.engine.solver import Solver

# In the directions that curve the wrong way, the least curvature relative to each parameter's own.
_LEAST = 0.01


@dataclass(frozen=True)
class Information:
    """From the rows' weights in all J predictors, for a batch."""

    model: Model
    lambdas: Floats
    solver: Solver
    weight: Floats

    @cached_property
    def border(self) -> Floats:
        """Λ'Z'WX, as batch × parameters × q, with X the columns of all predictors."""
        model, batch = self.model, len(self.weight)
        border = np.zeros((batch, model.parameters.size, model.layout.n_effects))
        for j, (place, (matrix, _)) in enumerate(model.predictors):
            weight = np.ascontiguousarray(self.weight[:, j, : model.n_random])
            if matrix.ndim == 2:
                border[:, place] += model.refill.transposed_times(model.random, matrix, weight)
            for k in range(matrix.shape[1] * (matrix.ndim == 3)):
                border[:, place.start + k] += model.z_transposed_times(matrix[:, k, None] * weight)
        return model.layout.multiply(self.lambdas, border, transpose=True)

    @cached_property
    def matrix(self) -> Floats:
        """X'V⁻¹X of the working linear model, made positive definite."""
        predictors, size = self.model.predictors, self.model.parameters.size
        whole = np.zeros((len(self.weight), size, size))
        for a, b in combinations_with_replacement(range(len(predictors)), 2):
            (rows, (left, _)), (columns, (right, _)) = predictors[a], predictors[b]
            product = left * self.weight[:, a, b, None] @ transposed(right)
            whole[:, rows, columns] += product
            if a != b:
                whole[:, columns, rows] += transposed(product)
        # A separated direction has no information, and must not get less from rounding.
        own = diagonals(whole)
        found = whole + np.eye(size) * (1e-13 * own + (own == 0))[:, None]
        found -= self.solver.half_solve(self.border.copy())
        if len(predictors) > 1 and (bent := np.isnan(inverse_cholesky(found)[:, 0, 0])).any():
            curvatures, axes = principal_axes(found[bent])
            back = transposed(axes) * np.abs(diagonals(found[bent]))[:, None]
            found[bent] = transposed(back) * np.maximum(np.abs(curvatures), _LEAST)[:, None] @ back
        return found
