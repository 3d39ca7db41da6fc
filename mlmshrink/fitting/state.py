"""The state of a model before and after its fit. Every table and test is a function of these."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from mlmshrink.engine.criterion import Criterion
from mlmshrink.engine.problem import Problem
from mlmshrink.engine.solution import Solution
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped


@dataclass(frozen=True)
class Prepared:
    """A design, its cross-products, the options and, unless they were removed, its rows."""

    design: Design
    problem: Problem
    dropped: Dropped
    kept_rows: Rows | None
    reml: bool
    known_scale: float | None

    @property
    def rows(self) -> Rows:
        """The rows that are fitted."""
        if self.kept_rows is None:
            raise ValueError(
                "This needs the rows of the data, which remove_data() took away. "
                "Pass a table to predict(), or fit the model again."
            )
        return self.kept_rows

    @cached_property
    def names(self) -> list[str]:
        """The names of the fixed effects that are estimated."""
        return [self.design.fixed.names[column] for column in self.problem.kept]

    @property
    def aliased(self) -> list[str]:
        """The columns of X that were dropped as combinations of earlier ones."""
        kept = set(self.names)
        return [name for name in self.design.fixed.names if name not in kept]

    @property
    def n_parameters(self) -> int:
        """The number of fixed effects, covariance parameters and unknown residual variances."""
        return len(self.names) + self.problem.layout.n_parameters + (self.known_scale is None)

    def criterion(self) -> Criterion:
        """What the fit minimises."""
        return self.problem.criterion(reml=self.reml, scale=self.known_scale)

    def with_options(self, **changes: Any) -> "Prepared":
        """A copy with some fields changed, and without a solution."""
        return Prepared(**self.fields() | changes)

    def with_solution(self, solution: Solution) -> "Fitted":
        """The fitted state."""
        return Fitted(**self.fields(), solution=solution)

    def fields(self) -> dict[str, Any]:
        """What the model is made of, by name."""
        return {field.name: getattr(self, field.name) for field in fields(Prepared)}


@dataclass(frozen=True)
class Fitted(Prepared):
    """A prepared model and its solution."""

    solution: Solution

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self.solution.value + 2 * self.n_parameters

    @property
    def bic(self) -> float:
        """Schwarz's, with the number of rows as the sample size."""
        return self.solution.value + math.log(self.problem.nobs) * self.n_parameters
