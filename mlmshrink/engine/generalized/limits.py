"""What separation makes infinite, and in which direction."""

from typing import NamedTuple

import numpy as np
from scipy import optimize

from mlmshrink.arrays import Flags, Floats
from mlmshrink.engine.generalized.separation import Separation

_TRACE, _IN_CONE = 1e-7, 1e-6


class Limits(NamedTuple):
    """Where contrasts of the user's β go as the likelihood rises.

    Attributes
    ----------
    directions
        p × d, as in `Separation`.
    cone
        Their combinations that help have no negative product with any row of this.
    """

    directions: Floats
    cone: Floats

    @classmethod
    def of(cls, found: Separation | None, fixed: Floats, to_user: Floats) -> "Limits":
        """From the working columns and the map of their coefficients."""
        if found is None:
            return cls(np.zeros((len(fixed), 0)), np.zeros((0, 0)))
        rows = found.signs != 0
        loads = (found.directions.T @ fixed[:, rows] * found.signs[rows]).T
        loads /= np.linalg.norm(loads, axis=1, keepdims=True)
        # Rounding leaves traces in coefficients that have no part in a direction.
        noise = np.abs(to_user) @ (1 / np.linalg.norm(fixed, axis=1, keepdims=True))
        mapped = to_user @ found.directions
        return cls(mapped * (np.abs(mapped) > _TRACE * noise), np.unique(loads.round(10), axis=0))

    def diverging(self, contrasts: Floats) -> Flags:
        """The rows that have no finite estimate."""
        sizes = np.abs(contrasts) @ np.abs(self.directions)
        return (np.abs(contrasts @ self.directions) > 1e-6 * sizes).any(axis=1)

    def applied(self, contrasts: Floats, estimates: Floats) -> Floats:
        """Make those estimates infinite, or NaN if they could go either way (Farkas' lemma)."""
        estimates, rows = estimates.copy(), self.diverging(contrasts)
        along = contrasts[rows] @ self.directions
        along /= np.linalg.norm(along, axis=1, keepdims=True)
        ways = [self._in_cone(along), self._in_cone(-along)]
        estimates[rows] = np.select(ways, [np.inf, -np.inf], np.nan)
        return estimates

    def _in_cone(self, points: Floats) -> Flags:
        """Each solve gives a few rays or a dividing plane, which settle many other points too."""
        inside, undecided, rays = np.zeros(len(points), bool), np.arange(len(points)), self.cone[:1]
        while len(rest := points[undecided]):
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
