"""The state of a model before its fit: its design, cross-products, options and rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.rows.problem import Problem, obey
from mlmshrink.fitting.family import Family, Gaussian
from mlmshrink.formula.design import Design, Rows
from mlmshrink.formula.frame import Dropped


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
