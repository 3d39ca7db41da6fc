"""The state of a model before and after its fit. Every table and test is a function of these."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.generalized.surface import GeneralizedSurface
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.minimise import Optimum, Report
from mlmshrink.engine.profiles.surfaces import LinearSurface
from mlmshrink.engine.residuals.solution import ResidualErrors
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.engine.variances.posterior import Likelihood, VariancePosterior
from mlmshrink.fitting.family import Family, Gaussian
from mlmshrink.fitting.residual_cov import Independent
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped

if TYPE_CHECKING:
    from mlmshrink.fitting.replicates import Simulator


@dataclass(frozen=True)
class Prepared:
    """A design, its cross-products, the options and, unless they were removed, its rows.

    A generalized model has the cross-products of a linear model like it. A fit from a Dask
    DataFrame has its ``partitions`` instead of rows.
    """

    design: Design
    problem: Problem
    dropped: Dropped
    kept_rows: Rows | None
    reml: bool
    known_scale: float | None
    family: Gaussian | Family = Gaussian()  # noqa: RUF009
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
        return [*self.family.parameters, *self.design.residuals.names]

    def observed(self, rows: Rows) -> Floats:
        """The response of some rows, with two binomial columns as proportions."""
        values = rows.values[self.design.response]
        return values[0] / values.sum(axis=0) if len(values) == 2 else values[0]

    def rows_with(self, response: Floats) -> Rows:
        """The rows with other values of the response. Of two columns, they are the successes."""
        old = self.rows.values[self.design.response]
        new = np.array([response, old.sum(axis=0) - response]) if len(old) == 2 else response[None]
        return replace(self.rows, values=self.rows.values | {self.design.response: new})

    def criterion(self) -> Criterion:
        """What the fit minimises."""
        return self.problem.criterion(reml=self.reml, scale=self.known_scale)

    def with_options(self, **changes: Any) -> "Prepared":
        """A copy with some fields changed, and without a solution."""
        return Prepared(**self.fields() | changes)

    def fields(self) -> dict[str, Any]:
        """What the model is made of, by name."""
        return {name: getattr(self, name) for name in Prepared.__dataclass_fields__}


@dataclass(frozen=True, kw_only=True)
class Fitted(Prepared, ABC):
    """A prepared model and its solution. Each estimator is a subclass.

    Attributes
    ----------
    title
        The kind of mixed model, in a word or two.
    has_reml, use_t
        Whether there is a restricted likelihood, and whether tests have finite degrees of freedom.
    needs_rows
        Whether the cross-products hold only at the estimated variances.
    """

    title: ClassVar[str] = "Linear"
    has_reml: ClassVar[bool] = True
    use_t: ClassVar[bool] = True
    needs_rows: ClassVar[bool] = False

    solution: Solution

    @classmethod
    def of(cls, model: Prepared, solution: Solution) -> Self:
        """Join a model and its solution."""
        changes: dict[str, Any] = {"problem": solution.problem, "solution": solution}
        return cls(**model.fields() | changes)

    @classmethod
    @abstractmethod
    def solve(cls, model: Prepared, report: Report) -> Self:
        """Find the optimum."""

    @classmethod
    @abstractmethod
    def restore(cls, model: Prepared, optimum: Optimum, state: dict[str, Any]) -> Self:
        """The fit at a known optimum. ``state`` has what `saved` gave."""

    @abstractmethod
    def with_response(self, response: Floats) -> Prepared:
        """The same design and rows with other values of the response, ready to be solved."""

    @abstractmethod
    def simulator(self, truth: Truth | None = None) -> "Simulator":
        """What draws new responses and fits them, by default under the fit's own estimates."""

    @abstractmethod
    def surface(self, strata: Ints | None = None) -> LinearSurface | GeneralizedSurface:
        """The criterion for profiles. ICCs are for rows of these strata, or for the fitted rows."""

    @abstractmethod
    def heading(self) -> list[str]:
        """The summary's first lines: the kind of model, and how it was fitted."""

    def saved(self) -> dict[str, Any]:
        """The entries of a saved file that only this estimator fills."""
        return {}

    def separation(self) -> list[str]:
        """What there is to say of estimates that are infinite, or as good as."""
        return []

    def residual_errors(self) -> ResidualErrors | None:
        """What the errors of a residual structure's parameters add to those of the variances."""
        return None

    def covariance_inflation(self) -> Floats | None:
        """Kenward and Roger's adjustment of Cov(β), unless the cross-products give it."""
        return None

    def variance_posterior(self, varied: Flags) -> VariancePosterior:
        """The posterior of the variances of some random columns."""
        likelihood = Likelihood(replace(self.solution.criterion, reml=True))
        return VariancePosterior(self.solution, likelihood, varied)

    @cached_property
    def residual_cov(self) -> Independent:
        """The residuals' variances and correlations."""
        return Independent(self.solution)

    def require_independent(self, what: str, instead: str) -> None:
        """Refuse a method that would ignore a residual structure."""
        if self.design.residuals.labels:
            raise ValueError(f"{what} cannot allow for correlation= or variance_by=. {instead}")

    @single_threaded_blas()
    def linear_predictor(
        self, rows: Rows, factors: Sequence[int], coefficients: Floats | None = None
    ) -> Floats:
        """Xβ, the offsets, and the BLUPs of some factors. ``coefficients`` replace the fit's β."""
        design = self.design
        beta = np.zeros(len(design.fixed.names))
        beta[self.problem.kept] = self.solution.beta if coefficients is None else coefficients
        # The code -1, of a level that was not seen, picks the column of zeros at the end.
        effects = {f: np.pad(self.solution.effects[f], ((0, 0), (0, 1))) for f in factors}
        result = rows.offset(self.design)
        for chunk in rows.chunks(len(beta) + self.solution.layout.n_columns):
            result[chunk] += beta @ rows.build(design.fixed, chunk)
            for f, padded in effects.items():
                group = design.groups[f]
                blups = padded.take(rows.codes[group.name][chunk], axis=1)
                result[chunk] += np.einsum("kr,kr->r", blups, rows.build(group, chunk))
        return result

    @cached_property
    def beta(self) -> Floats:
        """The fixed effects as they are reported: not finite where there is separation."""
        return self.solution.beta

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
