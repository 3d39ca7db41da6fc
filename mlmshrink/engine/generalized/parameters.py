"""Where each auxiliary parameter is, and how it is reported."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mlmshrink.arrays import Floats, consecutive
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.response import Response
from mlmshrink.engine.families.shapes import Shape


@dataclass(frozen=True)
class Parameters:
    """Those that cannot be negative come first, and the mean's coefficients last.

    An ordinal model has the *gaps* between its cut points, which may close. The cut points average
    zero, and the mean keeps its intercept.

    Attributes
    ----------
    maps
        For each role that has a formula, what takes its working coefficients to the user's.
    """

    response: Response
    maps: Mapping[str, Floats]

    @cached_property
    def places(self) -> dict[str, slice]:
        """Those of the gaps, of each shape, and of each formula's coefficients."""
        sizes = {"gaps": max(self.response.distribution.categories - 2, 0)}
        sizes |= {s.name: 1 for s in sorted(self.response.shapes, key=lambda s: not s.bounded)}
        sizes |= {role: len(self.maps[role]) for role in self.response.formulas[::-1]}
        return dict(zip(sizes, consecutive(sizes.values()), strict=True))

    @cached_property
    def size(self) -> int:
        """Their number."""
        return self.places["mean"].stop

    @cached_property
    def n_bounded(self) -> int:
        """The number that cannot be negative."""
        return self.places["gaps"].stop + sum(shape.bounded for shape in self.response.shapes)

    def feasible(self, auxiliary: Floats) -> Floats:
        """Raise those to zero, in place."""
        auxiliary[:, : self.n_bounded] *= auxiliary[:, : self.n_bounded] > 0
        return auxiliary

    @cached_property
    def cut_map(self) -> Floats:
        """Cut points × gaps."""
        count = max(self.response.distribution.categories - 1, 0)
        steps = np.tri(count, max(count - 1, 0), -1)
        return steps - steps.sum(axis=0) / max(count, 1)

    @cached_property
    def to_user(self) -> Floats:
        """The map to the same parameters with the user's columns in place of the working ones."""
        whole = np.eye(self.size)
        for role in self.response.formulas:
            whole[self.places[role], self.places[role]] = self.maps[role]
        return whole

    @cached_property
    def listed(self) -> Floats:
        """The reported coefficients as combinations of those: the mean's, cut points, the rest."""
        each, places = np.eye(self.size), self.places
        mean, cuts = each[places["mean"]], self.cut_map @ each[places["gaps"]]
        if len(cuts):
            mean, cuts = mean[1:], cuts - mean[0]
        shapes = [shape.name for shape in self.response.shapes if shape.listed]
        roles = [*shapes, *(role for role in ("zero", "dispersion") if role in places)]
        return np.vstack([mean, cuts, *(each[places[role]] for role in roles)])

    @property
    def unlisted(self) -> list[Shape]:
        """The shapes that are reported by themselves."""
        return [shape for shape in self.response.shapes if not shape.listed]

    def shown(self, auxiliary: Floats) -> Floats:
        """Their reported values, for a batch."""
        values = [shape.shown(auxiliary[:, self.places[shape.name]]) for shape in self.unlisted]
        return np.hstack([auxiliary[:, :0], *values])

    def from_reported(self, coefficients: Floats, shown: Mapping[str, float]) -> Floats:
        """The working parameters that give these coefficients and these shapes."""
        shapes = self.unlisted
        picks = np.eye(self.size)[[self.places[shape.name].start for shape in shapes]]
        values = np.r_[coefficients, [shape.coordinate(shown[shape.name]) for shape in shapes]]
        return np.linalg.solve(self.to_user, np.linalg.solve(np.r_[self.listed, picks], values))

    def at(self, auxiliary: Floats, predicted: Mapping[str, Floats], trials: Any = 1.0) -> At:
        """A batch's parameters for some rows, given batch × rows of each formula's predictor."""
        shapes = {
            shape.name: auxiliary[:, self.places[shape.name]] for shape in self.response.shapes
        }
        at = self.response.at({**predicted, **shapes}, trials)
        at.cuts = (self.cut_map @ auxiliary[:, self.places["gaps"]].T)[:, :, None]
        return at
