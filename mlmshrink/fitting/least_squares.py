"""A least-squares fit in the form of a mixed one, so that the two can be compared."""

from dataclasses import dataclass, replace

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.search import Optimum
from mlmshrink.engine.solution import Solution
from mlmshrink.fitting.solve import prepare
from mlmshrink.fitting.state import Fitted, Prepared
from mlmshrink.formula.learn import learn


@dataclass(frozen=True)
class LeastSquares(Fitted):
    """A mixed model with a stand-in for a grouping factor, whose variance is held at zero."""

    @classmethod
    def of(cls, name: str, y: Floats, x: Floats, weights: Floats, *, reml: bool) -> "LeastSquares":
        """Fit a response to a model matrix."""
        columns = {f"_x{number}": column for number, column in enumerate(x.T)}
        formula = f"_y ~ 0 + {' + '.join(columns)} + (1 | _g)"
        design, rows, dropped = learn(
            formula, columns | {"_y": y, "_g": np.arange(len(y)) % 2}, weights, {}
        )
        design = replace(design, formula=name)
        return cls.solved(Prepared(design, prepare(design, rows), dropped, rows, reml, None))

    @classmethod
    def solved(cls, prepared: Prepared) -> "LeastSquares":
        """Evaluate such a model."""
        optimum = Optimum(np.ones((1, 1)), np.ones(1, bool), converged=True, gain=0.0, iterations=0)
        final = prepared.criterion().at(optimum.exact[None])
        return cls(**prepared.fields(), solution=Solution(prepared.problem, optimum, final))

    @property
    def n_parameters(self) -> int:
        """The coefficients and the residual variance."""
        return len(self.names) + 1
