"""What a formula learnt from its data, and the rows that it applies to."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints, consecutive
from mlmshrink.engine.related.relation import Relation
from mlmshrink.engine.rows.members import touches
from mlmshrink.formula.group_means import in_average_group
from mlmshrink.formula.matrix import Matrix
from mlmshrink.formula.membership import Membership
from mlmshrink.formula.parse import Expression
from mlmshrink.formula.residuals import INDEPENDENT, Residuals
from mlmshrink.formula.scope import Captured
from mlmshrink.formula.summaries import TransformStates
from mlmshrink.notices import examples
from mlmshrink.zones import Zones

# Values in a chunk of rows: small enough for the second-level cache.
_CHUNK_VALUES = 100_000


@dataclass(frozen=True)
class Variable:
    """An expression, what it learnt from the rows and, as a predictor, its levels or its width."""

    expression: Expression
    states: TransformStates
    levels: pd.Index | None
    width: int


@dataclass(frozen=True)
class Group:
    """A grouping factor and the random terms on it.

    Attributes
    ----------
    parts
        The codes of the expressions whose combinations are the levels.
    terms
        Each term's columns, and whether they are correlated.
    role
        The formula that it is in: "mean", "zero" or "dispersion".
    membership
        For ``mm(...)``, its columns. It then has no ``parts``, and the rows' codes are `Members`.
    relation
        The known covariance between the levels, of which some may have no rows.
    level_variance, squared_shares
        The relation's variance for a typical level, and the sum of the squares of a typical row's
        shares in its levels.
    """

    name: str
    parts: list[str]
    levels: pd.Index
    terms: list[tuple[Matrix, bool]]
    role: str = "mean"
    membership: Membership | None = None
    relation: Relation | None = None
    level_variance: float = 1.0
    squared_shares: float = 1.0

    @property
    def columns(self) -> list[str]:
        """The names of one level's random effects."""
        return [name for matrix, _ in self.terms for name in matrix.names]

    @property
    def unit(self) -> float:
        """The variance that effects with a variance of one give a typical row."""
        return self.level_variance * self.squared_shares

    @property
    def linked(self) -> bool:
        """Whether its levels are related or share rows, and so are no independent groups."""
        return self.membership is not None or self.relation is not None

    @property
    def block_sizes(self) -> list[int]:
        """The sizes of the runs of columns that may be correlated."""
        return [
            size
            for matrix, correlated in self.terms
            for size in ([len(matrix.names)] if correlated else [1] * len(matrix.names))
        ]

    @property
    def constant(self) -> Flags:
        """The columns that add up to one within their block."""
        return np.concatenate([matrix.constant & correlated for matrix, correlated in self.terms])

    def positions(self, levels: Any) -> Ints:
        """Where the levels that the user named are, or all of them."""
        if levels is None:
            return np.arange(len(self.levels))
        one = not pd.api.types.is_list_like(levels) or (
            isinstance(levels, tuple) and self.levels.nlevels > 1 and levels in self.levels
        )
        listed = [levels] if one else list(levels)
        chosen = self.levels.to_flat_index().get_indexer(pd.Index(listed, tupleize_cols=False))
        if (chosen < 0).any() or not listed:
            raise ValueError(
                f"levels= must name levels of {self.name!r}, such as "
                f"{examples(self.levels[:2].tolist())}, not {levels!r:.80}."
            )
        return np.asarray(chosen)

    def fill(self, out: Floats, values: Mapping[str, Any], rows: Any) -> Floats:
        """Write the columns × rows that one level's random effects multiply."""
        places = consecutive(len(matrix.names) for matrix, _ in self.terms)
        for (matrix, _), place in zip(self.terms, places, strict=True):
            matrix.fill(out[place], values, rows)
        return out


class Secondary(NamedTuple):
    """The fixed part of the formula of the extra zeros, or of the dispersion."""

    text: str
    fixed: Matrix
    offsets: list[str]


@dataclass(frozen=True)
class Design:
    """Everything needed to turn a table into X and Z. It holds no rows.

    ``variables`` is keyed by each expression's code, which is what the other fields hold. For a
    table in memory it also has each numeric column inside a predictor, though that is in no term.
    ``typical`` has the levels, or else the mean, of each column in the fixed part.
    ``zones`` has the time zone of each column of dates, to which new rows are converted.
    ``groups`` has the mean's factors, and then those of the ``secondary`` formulas.
    """

    formula: str
    variables: dict[str, Variable]
    typical: dict[str, pd.Index]
    captured: Captured
    response: str
    offsets: list[str]
    fixed: Matrix
    groups: list[Group]
    zones: Zones
    residuals: Residuals = INDEPENDENT
    secondary: dict[str, Secondary] = field(default_factory=dict)

    def of_role(self, role: str) -> "Design":
        """The design of one formula alone."""
        if not self.secondary:
            return self
        _, fixed, offsets = self.secondary.get(role, ("", self.fixed, self.offsets))
        groups = [group for group in self.groups if group.role == role]
        return replace(self, fixed=fixed, offsets=offsets, groups=groups, secondary={})

    @property
    def response_name(self) -> str:
        """The response as the user wrote it."""
        return self.variables[self.response].expression.name

    @property
    def predictors(self) -> list[str]:
        """The codes of the expressions that make columns of X or Z."""
        matrices = [self.fixed, *(matrix for group in self.groups for matrix, _ in group.terms)]
        matrices += [part.fixed for part in self.secondary.values()]
        terms = (codes for matrix in matrices for codes, _ in matrix.terms.values())
        return list(dict.fromkeys(code for codes in terms for code in codes))

    def in_average_group(self, known: Container[str]) -> "Design":
        """The design with each group mean at its mean, unless its groups are ``known`` columns."""
        variables = {
            code: replace(
                variable,
                expression=in_average_group(variable.expression, self.captured.pickled, known),
            )
            for code, variable in self.variables.items()
        }
        return replace(self, variables=variables)

    def group_number(self, name: str) -> int:
        """The position of a grouping factor."""
        names = [group.name for group in self.groups]
        if name not in names:
            raise ValueError(f"There is no grouping factor {name!r}. Choose from {names}.")
        return names.index(name)

    def same_levels(self, f: int) -> list[int]:
        """A factor's position, and those that the same grouping has in the other formulas."""
        keys = [(group.parts, group.membership and group.membership[1:]) for group in self.groups]
        return [g for g, key in enumerate(keys) if key == keys[f]]

    def effect_position(self, factor: str, term: str) -> tuple[int, int]:
        """The position of a grouping factor, and of one of its random effects within it."""
        f = self.group_number(factor)
        if term not in (columns := self.groups[f].columns):
            raise ValueError(f"{factor!r} has no random {term!r}. Choose term= from {columns}.")
        return f, columns.index(term)


@dataclass(frozen=True)
class Rows:
    """A table's complete rows, evaluated.

    Attributes
    ----------
    values
        By code, each predictor's, offset's and the response's numbers (columns × rows) or codes.
        Fitted rows also have the numeric columns inside the predictors, such as x of ``log(x)``.
    codes
        By grouping factor, each row's level, or -1 for one that the design has not seen.
    positions
        What a residual structure knows of each fitted row: its "places", "series" and "strata".
    """

    index: pd.Index
    values: dict[str, Any]
    codes: dict[str, Ints]
    weights: Floats | None = None
    positions: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def precisions(self) -> Floats:
        """Each row's weight, which is one if there are none."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def offset(self, design: Design) -> Floats:
        """The sum of the offsets."""
        return sum((self.values[code][0] for code in design.offsets), np.zeros(len(self)))

    def unseen_sd(self, group: Group, rows: slice) -> Floats:
        """What multiplies a new level's effects in some rows, which is zero in the levels seen."""
        each = touches(self.codes[group.name][rows])
        squares = sum((codes < 0) * shares**2 for codes, shares in each)
        return np.sqrt(squares * group.level_variance)

    def chunks(self, width: int) -> list[slice]:
        """Runs of rows, each of which fills a small array of this many columns."""
        size = max(_CHUNK_VALUES // max(width, 1), 500)
        return [slice(first, min(first + size, len(self))) for first in range(0, len(self), size)]

    def build(self, recipe: Matrix | Group, rows: slice) -> Floats:
        """Some rows of X, or of one factor's columns, as columns × rows."""
        names = recipe.names if isinstance(recipe, Matrix) else recipe.columns
        return recipe.fill(np.empty((len(names), rows.stop - rows.start)), self.values, rows)

    def take(self, rows: Ints) -> "Rows":
        """The rows at some positions."""
        return Rows(
            self.index[rows],
            {code: values[..., rows] for code, values in self.values.items()},
            {name: codes[rows] for name, codes in self.codes.items()},
            None if self.weights is None else self.weights[rows],
            {name: values[..., rows] for name, values in self.positions.items()},
        )
