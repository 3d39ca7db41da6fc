"""What separation makes infinite, and in which direction."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.separation import Separation

_TRACE, _IN_CONE = 1e-7, 1e-6


class Limits(NamedTuple):
    """Where contrasts of the user's auxiliary parameters go as the likelihood rises.

    Attributes
    ----------
    directions
        Parameters × d: a basis of the changes that do not lower the likelihood.
    cone
        Their combinations that help have no negative product with any row of this.
    """

    directions: Floats
    cone: Floats

    @classmethod
    def of(cls, directions: Floats, cone: Floats, to_user: Floats) -> "Limits":
        """From directions of the working parameters."""
        mapped, noise = to_user @ directions, np.abs(to_user) @ np.abs(directions)
        return cls(
            mapped * (np.abs(mapped) > _TRACE**0.5 * noise), np.unique(cone.round(10), axis=0)
        )

    @classmethod
    def of_separation(cls, found: Separation, model: Model) -> "Limits":
        """Those of the mean's coefficients."""
        rows, fixed, to_user = found.signs != 0, model.fixed, model.parameters.maps["mean"]
        loads = (found.directions.T @ fixed[:, rows] * found.signs[rows]).T
        loads /= np.linalg.norm(loads, axis=1, keepdims=True)
        # Rounding leaves traces in coefficients that have no part in a direction.
        noise = np.abs(to_user) @ (1 / np.linalg.norm(fixed, axis=1, keepdims=True))
        mapped = to_user @ found.directions
        mapped *= np.abs(mapped) > _TRACE * noise
        before = model.parameters.size - len(mapped)
        return cls(np.pad(mapped, ((before, 0), (0, 0))), np.unique(loads.round(10), axis=0))

    def joined(self, other: "Limits") -> "Limits":
        """With the directions of both."""
        return Limits(np.c_[self[0], other[0]], linalg.block_diag(self.cone, other.cone))

    def diverging(self, contrasts: Floats) -> Flags:
        """The rows that have no finite estimate. They may be of the last parameters alone."""
        directions = self._last(contrasts.shape[1])
        sizes = np.abs(contrasts) @ np.abs(directions)
        return (np.abs(contrasts @ directions) > 1e-6 * sizes).any(axis=1)

    def _last(self, count: int) -> Floats:
        return self.directions[len(self.directions) - count :]

    def applied(self, contrasts: Floats, estimates: Floats) -> Floats:
        """Make those estimates infinite, or NaN if they could go either way (Farkas' lemma)."""
        if not self.directions.size:
            return estimates
        estimates, rows = estimates.copy(), self.diverging(contrasts)
        along = contrasts[rows] @ self._last(contrasts.shape[1])
        along /= np.linalg.norm(along, axis=1, keepdims=True)
        ways = [self._in_cone(along), self._in_cone(-along)]
        estimates[rows] = np.select(ways, [np.inf, -np.inf], np.nan)
        return estimates

    def _in_cone(self, points: Floats) -> Flags:
        """Each solve gives a few rays or a dividing plane, which settle many other points too."""
        inside, undecided, rays = np.zeros(len(points), bool), np.arange(len(points)), self.cone[:1]
        while len(rays) and len(rest := points[undecided]):
            weights, gap = optimize.nnls(rays.T, rest[0])
            if gap < _IN_CONE:
                used = rays[weights > 0]
                nearest = np.maximum(rest @ np.linalg.pinv(used), 0) @ used
                settled = np.linalg.norm(rest - nearest, axis=1) < _IN_CONE
            else:
                normal = (rest[0] - weights @ rays) / gap
                # Taking only the rays that stick out furthest keeps them few and wide apart.
                if (reach := self.cone @ normal).max() > max((rays @ normal).max(), 0) + 1e-9:
                    rays = np.r_[rays, self.cone[reach.argmax(), None]]
                    continue
                settled = rest @ normal > _IN_CONE
            settled[0] = True
            inside[undecided[settled]], undecided = gap < _IN_CONE, undecided[~settled]
        return inside
