"""What the columns that the user named say of the residuals: their series, places and strata."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.formula.labels import as_list
from mlmshrink.formula.times import Clock, span_text
from mlmshrink.notices import level_text


class Cells(NamedTuple):
    """The rows of tables of covariances: visits, after any labels that have their own tables."""

    index: pd.Index
    places: Floats
    strata: Ints


@dataclass(frozen=True)
class Residuals:
    """A residual structure as the fitted rows define it. The default is independence.

    Attributes
    ----------
    kind, settings, parameters
        The name of the correlation's class, what the engine makes it from, and the names of its
        parameters.
    axes
        The columns that give a row's place in its series.
    visits
        If the places are the numbers of some labels, those labels.
    clock
        How dates or durations are counted. None for numbers.
    series, strata
        The levels of each, with an index level for each of their columns.
    factors, ratios
        A stratum's variance is a product. For each factor of it, each stratum's level, and the
        names of all levels but each factor's first.
    cells
        If there are few visits, those of the table of covariances.
    """

    kind: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)
    axes: list[str] = field(default_factory=list)
    visits: pd.Index | None = None
    clock: Clock | None = None
    series: pd.Index | None = None
    strata: pd.Index | None = None
    variance_by: str = ""
    factors: Ints = field(default_factory=lambda: np.zeros((1, 1), int))
    ratios: list[str] = field(default_factory=list)
    cells: Cells | None = None

    @property
    def names(self) -> list[str]:
        """The names of all parameters."""
        return [*self.parameters, *self.ratios]

    @property
    def labels(self) -> list[str]:
        """The structure in a word or two for each part. Independence has none."""
        return [self.kind] * bool(self.kind) + [f"by {self.variance_by}"] * bool(self.variance_by)

    @property
    def strata_columns(self) -> list[str]:
        """The columns whose levels have their own variances."""
        return [] if self.strata is None else list(self.strata.names)

    def steps_between(self, earlier: Floats, later: Floats) -> Floats:
        """How many of the smallest gap lie between pairs of times that need not be on the grid."""
        gaps = later - earlier if self.clock is None else self.clock.gaps(earlier, later)
        return np.abs(gaps) / float(self.settings["step"])

    @property
    def step_text(self) -> str:
        """The smallest gap in any series, for a message."""
        step = self.settings["step"]
        return f"{step:g}" if self.clock is None else span_text(step)


INDEPENDENT = Residuals()


def level_names(what: str, levels: pd.Index, chosen: Iterable[Iterable[int]]) -> list[str]:
    """The names of parameters that are each about some levels, such as ``ratio(Male|Sex)``."""
    texts, name = list(map(level_text, as_list(levels))), ":".join(levels.names)
    return [f"{what}({','.join([texts[n] for n in some])}|{name})" for some in chosen]


def ratio_names(levels: pd.Index) -> list[str]:
    """Those of each level's variance over the first level's."""
    return level_names("ratio", levels, ([n] for n in range(1, len(levels))))
