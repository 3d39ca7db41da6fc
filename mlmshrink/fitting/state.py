"""The state of a model before and after its fit. Every table and test is a function of these."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.criterion import Criterion
from mlmshrink.engine.generalized.families import Outcome
from mlmshrink.engine.generalized.families.links import Link
from mlmshrink.engine.generalized.solution import GeneralizedSolution
from mlmshrink.engine.problem import Problem
from mlmshrink.engine.serial.solution import SerialSolution
from mlmshrink.engine.solution import Solution
from mlmshrink.fitting.family import Family
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped


@dataclass(frozen=True)
class Prepared:
    """A design, its cross-products, the options and, unless they were removed, its rows.

    A generalized model has a ``family``, and the cross-products of a linear model like it. A fit
    from a Dask DataFrame has its ``partitions`` instead of rows.
    """

    design: Design
    problem: Problem
    dropped: Dropped
    kept_rows: Rows | None
    reml: bool
    known_scale: float | None
    family: Family | None = None
    partitions: Any = None

    @property
    def rows(self) -> Rows:
        """The rows that are fitted."""
        if self.kept_rows is None and self.partitions is not None:
            raise ValueError(
                "This needs the rows in memory, and those of a Dask DataFrame are never collected. "
                "Fit a sample of the groups in memory for it."
            )
        if self.kept_rows is None:
            raise ValueError(
                "This needs the rows of the data, which are gone after remove_data(), or from a "
                "saved Dask fit. Pass a table to predict(), or fit the model again."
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
        """The number of fixed effects, covariance parameters and parameters of the residuals."""
        residual = (self.known_scale is None) + len(self.residual_names)
        return len(self.names) + self.problem.layout.n_parameters + residual

    @property
    def residual_names(self) -> list[str]:
        """The names of the ``residual_params``."""
        if self.design.residuals is not None:
            return self.design.residuals.names
        return ["theta"] if self.family is not None and self.family.kind.dispersed else []

    @property
    def link(self) -> Link:
        """A generalized model's link."""
        assert self.family is not None
        return self.family.link

    @property
    def outcome(self) -> Outcome:
        """A generalized model's response."""
        assert self.family is not None
        return self.family.outcome(self.design, self.rows)

    def observed(self, rows: Rows) -> Floats:
        """The response of some rows, with two binomial columns as proportions."""
        values = rows.values[self.design.response]
        return values[0] / values.sum(axis=0) if len(values) == 2 else values[0]

    def criterion(self) -> Criterion:
        """What the fit minimises."""
        return self.problem.criterion(reml=self.reml, scale=self.known_scale)

    def with_options(self, **changes: Any) -> "Prepared":
        """A copy with some fields changed, and without a solution."""
        return Prepared(**self.fields() | changes)

    def with_solution(self, solution: Solution) -> "Fitted":
        """The fitted state."""
        changes: dict[str, Any] = {"problem": solution.problem, "solution": solution}
        return Fitted(**self.fields() | changes)

    def fields(self) -> dict[str, Any]:
        """What the model is made of, by name."""
        return {field.name: getattr(self, field.name) for field in fields(Prepared)}


@dataclass(frozen=True, kw_only=True)
class Fitted(Prepared):
    """A prepared model and its solution."""

    solution: Solution

    @property
    def generalized(self) -> GeneralizedSolution:
        """A generalized model's solution."""
        assert isinstance(self.solution, GeneralizedSolution)
        return self.solution

    @property
    def serial(self) -> SerialSolution:
        """The solution of a model with a residual structure."""
        assert isinstance(self.solution, SerialSolution)
        return self.solution

    def residual_variances(self, rows: Rows) -> Floats:
        """Those of some fitted rows, over σ²."""
        ratios = 1 if rows.serial is None else self.serial.ratios[rows.serial.strata]
        return ratios / rows.precisions

    @cached_property
    def beta(self) -> Floats:
        """The fixed effects as they are reported: not finite where there is separation."""
        solution = self.solution
        return solution.beta if self.family is None else solution.estimate(np.eye(len(self.names)))

    @property
    def separated(self) -> list[str]:
        """The fixed effects that separation leaves without a finite estimate."""
        return [self.names[column] for column in np.flatnonzero(~np.isfinite(self.beta))]

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self.solution.value + 2 * self.n_parameters

    @property
    def bic(self) -> float:
        """Schwarz's, with the number of rows as the sample size."""
        return self.solution.value + math.log(self.problem.nobs) * self.n_parameters
