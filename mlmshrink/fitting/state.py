"""The state of a model before and after its fit. Every table and test is a function of these."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import dropwhile
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.generalized.surface import GeneralizedSurface
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.solution import Solution
from mlmshrink.engine.optimiser.minimise import Optimum, Report
from mlmshrink.engine.profiles.surfaces import LinearSurface
from mlmshrink.engine.residuals.solution import ResidualErrors
from mlmshrink.engine.robust.shares import Sandwich, Shares
from mlmshrink.engine.rows.members import touches
from mlmshrink.engine.rows.problem import Problem, obey
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.engine.variances.posterior import Likelihood, VariancePosterior
from mlmshrink.fitting.family import Family, Gaussian
from mlmshrink.fitting.residual_cov import Independent
from mlmshrink.fitting.truth import Truth
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped

if TYPE_CHECKING:
    from mlmshrink.fitting.replicates import Simulator


class Basis(NamedTuple):
    """The working columns of one formula's X. The fields are as in `Problem`, without y."""

    kept: Ints
    fixed_map: Floats
    null_space: Floats
    fixed_squares: Floats

    @classmethod
    def of(cls, problem: Problem) -> "Basis":
        """That of a problem's X."""
        fixed_map = problem.fixed_map[:-1, :-1]
        return cls(problem.kept, fixed_map, problem.null_space, problem.fixed_squares)

    def sizes(self) -> Floats:
        """The root mean square of each of the user's ``kept`` columns in the fitted rows."""
        back = np.linalg.inv(self.fixed_map)
        return np.sqrt((back * (self.fixed_squares @ back)).sum(axis=0))

    def estimable(self, contrasts: Floats) -> Flags:
        """Which rows, over all of X's columns, obey every relation that the fitted rows do."""
        return obey(self.null_space, contrasts)


@dataclass(frozen=True)
class Prepared:
    """A design, its cross-products, the options and, unless they were removed, its rows.

    A generalized model has those of its working linear model, in which all rows weigh the same
    until it is fitted, and the bases of its ``secondary`` formulas. A fit from a Dask DataFrame
    has its ``partitions`` instead of rows.
    """

    design: Design
    problem: Problem
    dropped: Dropped
    kept_rows: Rows | None
    reml: bool
    known_scale: float | None
    family: Gaussian | Family = Gaussian()  # noqa: RUF009
    partitions: Any = None
    secondary: Mapping[str, Basis] = field(default_factory=dict)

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

    def basis(self, role: str) -> Basis:
        """That of the mean's formula, or of a secondary one."""
        return Basis.of(self.problem) if role == "mean" else self.secondary[role]

    @cached_property
    def names(self) -> list[str]:
        """The names of the mean's fixed effects that are estimated."""
        return [self.design.fixed.names[column] for column in self.problem.kept]

    @cached_property
    def coefficient_names(self) -> list[str]:
        """Those that are reported: the mean's, any cut points, and the secondary formulas'."""
        others = [
            f"{role}~{part.fixed.names[column]}"
            for role, part in self.design.secondary.items()
            for column in self.secondary[role].kept
        ]
        return [*self.family.with_cuts(self.design, self.names), *others]

    @property
    def reported(self) -> Flags:
        """Which of the ``names`` are. Cut points take the place of an intercept."""
        return np.arange(len(self.names)) >= bool(self.family.categories)

    def formula_names(self, role: str) -> list[str]:
        """The estimated columns of one formula's X, without a prefix."""
        return [self.design.of_role(role).fixed.names[column] for column in self.basis(role).kept]

    def listed(self, contrasts: Floats, role: str = "mean") -> Floats:
        """Rows over those columns, as rows over all the ``coefficient_names``."""
        if role == "mean":
            contrasts, first = contrasts[:, self.reported], 0
        else:
            later = list(dropwhile(role.__ne__, self.design.secondary))
            first = len(self.coefficient_names) - sum(len(self.secondary[r].kept) for r in later)
        after = len(self.coefficient_names) - first - contrasts.shape[1]
        return np.pad(contrasts, ((0, 0), (first, after)))

    @property
    def aliased(self) -> list[str]:
        """The columns of X that were dropped as combinations of earlier ones."""
        kept = set(self.names)
        found = [name for name in self.design.fixed.names if name not in kept]
        for role, part in self.design.secondary.items():
            found += [f"{role}~{n}" for n in np.delete(part.fixed.names, self.secondary[role].kept)]
        return found

    @property
    def n_parameters(self) -> int:
        """The number of coefficients, covariance parameters and parameters of the residuals."""
        residual = (self.known_scale is None) + len(self.residual_names)
        return len(self.coefficient_names) + self.problem.layout.n_parameters + residual

    @property
    def residual_names(self) -> list[str]:
        """The names of the ``residual_params``."""
        return [*self.family.parameters, *self.design.residuals.names]

    def observed(self, rows: Rows) -> Floats:
        """The response of some rows, with two binomial columns as proportions."""
        values = rows.values[self.design.response]
        return values[0] / values.sum(axis=0) if len(values) == 2 else values[0]

    @property
    def categories(self) -> pd.Index:
        """All of an ordinal response's, with those of its Categorical that no row has."""
        used = self.design.variables[self.design.response].levels
        return pd.Index(getattr(used, "categories", used), name=self.design.response_name)

    @property
    def scores(self) -> Floats:
        """What its used categories count as: their numbers, or their codes in the Categorical."""
        used = self.design.variables[self.design.response].levels
        return np.array(getattr(used, "codes", used), float)

    def scored(self, rows: Rows) -> Floats:
        """`observed`, with ordered categories as their `scores`."""
        values = self.observed(rows)
        return self.scores[values.astype(int)] if self.family.categories else values

    def rows_with(self, response: Floats) -> Rows:
        """The rows with other values of the response. Of two columns, they are the successes."""
        old = self.rows.values[self.design.response]
        new = np.array([response, old.sum(axis=0) - response]) if len(old) == 2 else response[None]
        return replace(self.rows, values=self.rows.values | {self.design.response: new})

    def criterion(self) -> Criterion:
        """What the fit minimises."""
        return self.problem.criterion(reml=self.reml, scale=self.known_scale)

    def require_groups(self, what: str, instead: str, factor: int | None = None) -> None:
        """Refuse a method that takes the levels of one factor, or of all, as groups of rows."""
        for f, group in enumerate(self.design.groups):
            if group.linked and factor in (None, f):
                raise ValueError(
                    f"{what} needs independent groups of rows, and the levels of {group.name!r} "
                    f"are related or share rows. {instead}"
                )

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
