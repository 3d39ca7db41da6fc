"""What the objectives ask of ``C = Λ'Z'WZΛ + I``, whichever way it is solved."""

from abc import ABC, abstractmethod
from copy import copy
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.rows.crossproducts import Blocks, CrossProducts, Pair

_VALUES_PER_SOLVE = 2_000_000


class NumericalError(NamedTuple):
    """How far an approximate solver's results may be from the exact ones.

    Attributes
    ----------
    estimates
        For coefficients, variances and BLUPs, as a share of their standard errors.
    errors
        For those standard errors, as a share of them.
    criterion
        For minus twice the log-likelihood.
    """

    estimates: float
    errors: float
    criterion: float

    @property
    def acceptable(self) -> bool:
        """Whether each is within its tolerance."""
        return all(found <= most for found, most in zip(self, TOLERANCE, strict=True))


TOLERANCE = NumericalError(estimates=0.05, errors=0.01, criterion=0.5)


class Solver(ABC):
    """C at a batch of K × K matrices Λ. Vectors are batch × m × q.

    Solves are exact, or as good as. The log determinant and the blocks of the inverse may be
    estimates. Those are smooth in Λ and good enough for a search; results come from `refined`.

    Attributes
    ----------
    log_determinant
        NaN for a member that is not positive definite, as far as rounding can tell.
    noise
        The relative error of the solves.
    """

    layout: Layout
    log_determinant: Floats
    noise = 0.0

    @abstractmethod
    def half_solve(self, vectors: Floats) -> Floats:
        """Overwrite vectors with a first half of their solve, and return a'C⁻¹b for each pair."""

    @abstractmethod
    def finish_solve(self, halves: Floats) -> Floats:
        """Overwrite those halves, or combinations of them, with C⁻¹ times the vectors."""

    @abstractmethod
    def solved(self, vectors: Floats) -> Floats:
        """Overwrite vectors with C⁻¹ times each."""

    @abstractmethod
    def draws(self, normal: Floats) -> Floats:
        """Overwrite standard normal vectors with ones that have the covariance C⁻¹."""

    def inverse_times(self, vectors: Floats) -> Floats:
        """C⁻¹ times one vector for each member."""
        return self.solved(vectors[:, None].copy())[:, 0]

    @property
    @abstractmethod
    def inverse_squares(self) -> Floats:
        """All levels' k × k blocks of C⁻¹, as the layout's ``squares`` lays them out.

        Of related levels only the sums count, which are in the coordinates of u.
        """

    @property
    @abstractmethod
    def inverse_between(self) -> dict[Pair, Floats]:
        """For each pair of factors, its edges' blocks of C⁻¹, as batch × k × k × edges."""

    @property
    def inverse_blocks(self) -> list[Floats]:
        """For each factor, its levels' blocks of C⁻¹ (or TC⁻¹T'), as batch × k × k × levels."""
        return self.layout.level_blocks(self.inverse_squares)

    @property
    def inverse_sums(self) -> Floats:
        """The K × K sums of the levels' blocks of C⁻¹, in the coordinates of u."""
        squares = self.inverse_squares
        return self.layout.level_sums(self.layout.level_blocks(squares), len(squares))

    @property
    def selected_inverse(self) -> Blocks:
        """The blocks of C⁻¹ wherever Z'WZ has one."""
        # In this order, one sweep of a factor gives both.
        between = self.inverse_between
        return Blocks(tuple(self.inverse_blocks), between)

    def inverse_at(self, f: int, g: int, left: Ints, right: Ints) -> Floats:
        """As batch × k × k × pairs, the blocks between levels of two factors that share no row."""
        # They take whole columns of the inverse, for the side that has fewer levels among them.
        if len(np.unique(left)) > len(np.unique(right)):
            return Solver.inverse_at(self, g, f, right, left).swapaxes(1, 2)
        layout, batch, width = self.layout, len(self.log_determinant), self.layout.widths[f]
        distinct, which = np.unique(left, return_inverse=True)
        blocks = np.empty((batch, width, layout.widths[g], len(left)))
        size = max(_VALUES_PER_SOLVE // (batch * layout.n_effects * width), 1)
        for start in range(0, len(distinct), size):
            chosen = distinct[start : start + size]
            units: Floats = np.zeros((batch, len(chosen), width, layout.n_effects))
            layout.of_factor(units, f)[:, np.arange(len(chosen)), :, :, chosen] = np.eye(width)
            stacked = layout.from_levels(units.reshape(batch, -1, layout.n_effects))
            units = layout.to_levels(self.solved(stacked)).reshape(units.shape)
            these = (which >= start) & (which < start + size)
            found = layout.of_factor(units, g)[:, which[these] - start, :, :, right[these]]
            blocks[..., these] = found.transpose(1, 2, 3, 0)
        return blocks

    def slack(self, gains: Floats) -> Floats | float:
        """How far the value may stray from the gradient's forecast, in steps with these gains."""
        return 0.0

    @property
    def refined(self) -> "Solver":
        """The same, with the log determinant and each level's block within the `TOLERANCE`."""
        return self

    @property
    def refinement(self) -> float:
        """What refining adds to the first member's log determinant."""
        return float(self.refined.log_determinant[0] - self.log_determinant[0])

    @property
    def error(self) -> NumericalError | None:
        """That of the first member's `refined` results, unless they are exact."""
        return None

    def _copy(self, **changes: object) -> Self:
        """With some attributes changed, and without what has been cached."""
        other, members = copy(self), vars(type(self))
        cached = [name for name in members if isinstance(members[name], cached_property)]
        other.__dict__ = {k: v for k, v in vars(self).items() if k not in cached} | changes
        return other


class SolverPlan(Protocol):
    """What is worked out once for a pattern of edges.

    Attributes
    ----------
    name
        The solver's, as users choose it.
    work
        Roughly the floating-point operations, at BLAS speed, of solving at one Λ.
    """

    name: str
    layout: Layout
    work: float

    def solver(self, products: Blocks | CrossProducts, lambdas: Floats) -> Solver:
        """C for these blocks of Z'WZ, at a batch of Λ."""
