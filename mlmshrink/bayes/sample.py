"""What a posterior asks of its draws, whichever sampler made them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.effects.predict import Target
from mlmshrink.engine.solver import Solver
from mlmshrink.fitting.state import Fitted
from mlmshrink.progress import progress

# By role, each formula's predictor, as draws × rows.
Predictors = dict[str, Floats]
# The values of the rows that are held at a time.
_VALUES_PER_BATCH = 2**20


class Batch(NamedTuple):
    """Some draws: their numbers, roots of the user's columns' covariance, and all q effects.

    ``solver`` gives their equations, or those of the first for all.
    """

    numbers: Ints
    roots: Floats
    effects: Floats
    solver: Callable[[], Solver]


class Sample(ABC):
    """Draws of all of a fit's parameters and random effects, chain after chain.

    Attributes
    ----------
    coefficients
        By role, those of each formula's columns.
    roots
        Those of the working columns' covariance.
    diverged
        The draws that followed a Hamiltonian trajectory which diverged.
    """

    fit: Fitted
    coefficients: dict[str, Floats]
    roots: Floats
    diverged: Flags
    batch_size: int

    def __len__(self) -> int:
        return len(self.roots)

    @abstractmethod
    def table(self) -> pd.DataFrame:
        """The parameters under their public names."""

    @abstractmethod
    def batch(self, numbers: Ints) -> Batch:
        """The random effects of some draws, which are the same each time."""

    @abstractmethod
    def residual_variances(self, strata: Ints | None) -> Floats:
        """The mean on the scale of the link, of the fitted rows or of rows in these strata."""

    @abstractmethod
    def means(self, numbers: Ints, predictors: Predictors) -> Floats:
        """The mean response as 1 × draws × rows, or the probability of each category."""

    @abstractmethod
    def responder(
        self, target: Target, weights: Any, generator: np.random.Generator
    ) -> Callable[[Ints, Predictors], Floats]:
        """What draws new responses for some rows, on the scale of the formula's left side."""

    @abstractmethod
    def log_likelihood(self, numbers: Ints, predictors: Predictors) -> Floats:
        """That of each fitted row, given the random effects and the other rows."""

    def on_mean_scale(
        self, table: pd.DataFrame, factor: str, term: str, alpha: float
    ) -> pd.DataFrame:
        """A shrinkage table on the scale of the response, from that on the scale of the link."""
        return table

    def batches(self, chosen: Ints | None = None, rows: int = 1) -> Iterator[Batch]:
        """All draws or the chosen ones, few enough at a time for an array of so many rows."""
        chosen = np.arange(len(self)) if chosen is None else chosen
        size = min(self.batch_size, _VALUES_PER_BATCH // max(rows, 1) + 1)
        with progress("Drawing random effects", len(chosen)) as advance:
            for first in range(0, len(chosen), size):
                yield self.batch(numbers := chosen[first : first + size])
                advance(len(numbers), "")

    def predictors(
        self, target: Target, factors: Sequence[int], generator: np.random.Generator,
        chosen: Ints | None = None,
    ) -> Iterator[tuple[Ints, Predictors]]:  # fmt: skip
        """Those of some rows, with some factors' effects. Unknown levels get new ones."""
        fit, rows, layout = self.fit, target.rows, self.fit.problem.layout
        whole, designs = slice(0, len(rows)), {r: fit.design.of_role(r) for r in self.coefficients}
        offsets = {role: rows.offset(design) for role, design in designs.items()}
        if fit.aliased:
            offsets["mean"] += sum(0 * target.predictor(fit, role) for role in designs)
            target.report_unknown(fit, offsets["mean"])
        terms = {
            f: (rows.build(fit.design.groups[f], whole), target.all_touches(fit, f))
            for f in factors
        }
        for batch in self.batches(chosen, len(rows)):
            values = {role: np.tile(o, (len(batch.numbers), 1)) for role, o in offsets.items()}
            for role, design in designs.items():
                beta, kept = self.coefficients[role][batch.numbers], fit.basis(role).kept
                for chunk in rows.chunks(len(kept)):
                    values[role][:, chunk] += beta @ rows.build(design.fixed, chunk)[kept]
            for f, (columns, each) in terms.items():
                last = max(codes.max(initial=0) for codes, _ in each)
                unseen = max(last + 1 - layout.levels[f], 0)
                normal = generator.standard_normal((len(batch.numbers), layout.widths[f], unseen))
                fresh = layout.corner(batch.roots, f) @ normal
                known = layout.of_factor(batch.effects, f)
                if f in layout.linked and f not in target.factors:
                    linked = layout.to_levels(generator.standard_normal(batch.effects.shape))
                    known = layout.corner(batch.roots, f) @ layout.of_factor(linked, f)
                effects = np.dstack([known, fresh])
                for effect, column in zip(effects.swapaxes(0, 1), columns, strict=True):
                    for codes, shares in each:
                        values[fit.design.groups[f].role] += effect[:, codes] * (column * shares)
            yield batch.numbers, values
