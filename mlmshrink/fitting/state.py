"""The state of a model after its fit. Every table and test is a function of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.generalized.surface import GeneralizedSurface
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.minimise import Optimum, Report
from mlmshrink.engine.profiles.surfaces import LinearSurface
from mlmshrink.engine.residuals.solution import ResidualErrors
from mlmshrink.engine.robust.shares import Sandwich, Shares
from mlmshrink.engine.rows.members import touches
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.engine.variances.posterior import Likelihood, VariancePosterior
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.residual_cov import Independent
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.design import Rows

if TYPE_CHECKING:
    from mlmshrink.fitting.replicates import Simulator


@dataclass(frozen=True, kw_only=True)
class Fitted(Prepared, ABC):
    """A prepared model and its solution. Each estimator is a subclass.

    Attributes
    ----------
    title
        The kind of mixed model, in a word or two.
    has_reml
        Whether there is a restricted likelihood.
    needs_rows
        Whether the cross-products hold only at the estimated variances.
    sandwich
        The cluster-robust errors that all tests of the coefficients use, if any were asked for.
    """

    title: ClassVar[str] = "Linear"
    has_reml: ClassVar[bool] = True
    needs_rows: ClassVar[bool] = False

    solution: Solution
    sandwich: Sandwich | None = None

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
    def cluster_shares(self, codes: Ints, kind: str) -> Shares:
        """What each of some independent clusters of the rows adds to the coefficients' errors."""

    @abstractmethod
    def heading(self) -> list[str]:
        """The summary's first lines: the kind of model, and how it was fitted."""

    def saved(self) -> dict[str, Any]:
        """The entries of a saved file that only this estimator fills."""
        return {}

    def edges(self) -> list[str]:
        """What there is to say of the family's own parameters that are at a limit."""
        return []

    def separation(self) -> list[str]:
        """What there is to say of estimates that are infinite, or as good as."""
        return []

    def residual_errors(self) -> ResidualErrors | None:
        """What the errors of a residual structure's parameters add to those of the variances."""
        return None

    def covariance_inflation(self) -> Floats | None:
        """Kenward and Roger's adjustment of Cov(β), unless the cross-products give it."""
        return None

    def whitened_leverages(self) -> Floats | None:
        """The rows' leverages, unless each row's own values give its leverage."""
        return None

    def variance_posterior(self, varied: Flags) -> VariancePosterior:
        """The posterior of the variances of some random columns."""
        likelihood = Likelihood(replace(self.solution.criterion, reml=True))
        return VariancePosterior(self.solution, likelihood, varied)

    @cached_property
    def residual_cov(self) -> Independent:
        """The residuals' variances and correlations."""
        return Independent(self.solution)

    def require_nonrobust(self, what: str) -> None:
        """Refuse a method that would silently drop the robust errors."""
        if self.sandwich is not None:
            raise ValueError(
                f"{what} takes the model's covariance to be right, so it cannot be cluster-robust. "
                'Use the original fit for it, which is get_robustcov_results(cov_type="nonrobust").'
            )

    @property
    def cov_root(self) -> Floats:
        """F, with the reported coefficients' covariance F'F."""
        root = self.solution.coefficients.cov_root
        return root if self.sandwich is None else self.sandwich.root @ root

    @single_threaded_blas()
    def linear_predictor(
        self, rows: Rows, factors: Sequence[int], coefficients: Floats | None = None,
        role: str = "mean",
    ) -> Floats:  # fmt: skip
        """A formula's Xβ, offsets and some factors' BLUPs. ``coefficients`` replace β."""
        design, groups = self.design.of_role(role), self.design.groups
        beta = np.zeros(len(design.fixed.names))
        beta[self.basis(role).kept] = self.solution.beta if coefficients is None else coefficients
        # A negative code, of a level that was not seen, picks the column of zeros at the end.
        own = [f for f in factors if groups[f].role == role]
        effects = {f: np.pad(self.solution.effects[f], ((0, 0), (0, 1))) for f in own}
        result = rows.offset(design)
        for chunk in rows.chunks(len(beta) + self.solution.layout.n_columns):
            result[chunk] += beta @ rows.build(design.fixed, chunk)
            for f, padded in effects.items():
                columns = rows.build(groups[f], chunk)
                for codes, shares in touches(rows.codes[groups[f].name][chunk]):
                    blups = padded.take(np.maximum(codes, -1), axis=1)
                    result[chunk] += np.einsum("kr,kr->r", blups, columns) * shares
        return result

    @cached_property
    def beta(self) -> Floats:
        """The fixed effects as they are reported: not finite where there is separation."""
        return self.solution.beta

    def formula_beta(self, role: str) -> Floats:
        """One formula's coefficients, with finite stand-ins for infinite ones."""
        if role == "mean":
            return self.solution.beta
        picks = self.listed(np.eye(len(self.basis(role).kept)), role)
        return picks @ self.solution.coefficients.values

    @property
    def params(self) -> Floats:
        """The same for all of the ``coefficient_names``."""
        return self.beta

    @property
    def separated(self) -> list[str]:
        """The coefficients that have no finite estimate."""
        return [self.coefficient_names[at] for at in np.flatnonzero(~np.isfinite(self.params))]

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return self.solution.value + 2 * self.n_parameters

    @property
    def bic(self) -> float:
        """Schwarz's, with the number of rows as the sample size."""
        return self.solution.value + math.log(self.problem.nobs) * self.n_parameters
