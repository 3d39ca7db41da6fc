"""Unbounded coordinates for a generalized model's parameters, and their prior density."""

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.bayes.generalized.priors import GeneralizedPriors
from mlmshrink.bayes.priors import SdPrior
from mlmshrink.bayes.variances import Sds
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.variances.correlations import Correlations

# A gap's prior is among the normal ones.
_FLAT = SdPrior(np.zeros_like)
_STEP = 1e-5


class Coordinates:
    """The K sds, then the correlations, then the auxiliary parameters.

    Attributes
    ----------
    positive
        The places of the sds, the gaps between cut points and the unlisted shapes.
    """

    def __init__(self, model: Model, priors: GeneralizedPriors) -> None:
        layout, parameters, covariance = model.layout, model.parameters, priors.covariance
        self.rows, self.to_working = priors.rows, covariance.to_working
        self.from_working = np.linalg.inv(self.to_working)
        self.size = layout.n_parameters + parameters.size
        self.sds, self.partial = (
            slice(layout.n_columns),
            slice(layout.n_columns, layout.n_parameters),
        )
        self.auxiliary = slice(layout.n_parameters, self.size)
        self.correlations = Correlations(layout.in_block, covariance.etas)
        self.correlated = layout.n_parameters > layout.n_columns

        places, first = parameters.places, layout.n_parameters
        self.shapes = {first + places[shape.name].start: shape for shape in parameters.unlisted}
        gaps = range(first, first + places["gaps"].stop)
        self.positive = np.array([*range(layout.n_columns), *gaps, *self.shapes], int)
        self.ranges = Sds([*covariance.sds, *[_FLAT] * len(gaps), *priors.shapes])

    def at(self, positions: Floats) -> "Values":
        """The parameters at a batch of positions."""
        return Values(self, positions)

    def position(self, lambdas: Floats, auxiliary: Floats) -> Floats:
        """The inverse for one member, which is first moved away from any bounds."""
        root = self.from_working @ lambdas
        covariance = root @ root.T * (1 + 1e-9 * np.eye(len(root)))
        partial = self.correlations.positions(covariance[None])[0]
        values = np.r_[np.sqrt(covariance.diagonal()), partial, auxiliary]
        for place, shape in self.shapes.items():
            values[place] = shape.shown(values[place])
        values[self.positive] = self.ranges.positions(values[self.positive])
        return values


class Values:
    """The parameters at a batch of positions.

    Attributes
    ----------
    lambdas, inverses
        Λ and its inverse.
    slopes
        The derivative of each sd and of each auxiliary parameter in its own coordinate.
    """

    def __init__(self, coordinates: Coordinates, positions: Floats) -> None:
        self._of, self._positions = coordinates, positions
        values, self.slopes = positions.copy(), np.ones(positions.shape)
        positive = coordinates.positive
        values[:, positive], self.slopes[:, positive] = coordinates.ranges.values(
            positions[:, positive]
        )
        if coordinates.shapes:
            ends, steps = np.empty((2, *positions.shape)), np.array([[[_STEP]], [[-_STEP]]])
            ends[:, :, positive] = coordinates.ranges.values(positions[:, positive] + steps)[0]
            for place, shape in coordinates.shapes.items():
                ahead, behind = shape.coordinate(ends[:, :, place])
                values[:, place] = shape.coordinate(values[:, place])
                self.slopes[:, place] = (ahead - behind) / (2 * _STEP)
        self.auxiliary, self._sds = values[:, coordinates.auxiliary], values[:, coordinates.sds]

        self.lambdas = coordinates.to_working * self._sds[:, None]
        self.inverses = coordinates.from_working / self._sds[:, :, None]
        if coordinates.correlated:
            self._roots = coordinates.correlations.roots(positions[:, coordinates.partial])
            # A root that rounding has made singular must spoil only its own member.
            steadied = np.nan_to_num(self._roots) + 1e-100 * np.eye(self._sds.shape[1])
            self._inverse_roots = transposed(np.linalg.inv(transposed(steadied)))
            self.lambdas = self.lambdas @ self._roots
            self.inverses = self._inverse_roots @ self.inverses
        self._misfits = self.auxiliary @ coordinates.rows[:, :-1].T - coordinates.rows[:, -1]

    def log_prior(self) -> Floats:
        """The log density of the positions."""
        of, positions = self._of, self._positions
        density = of.ranges.log_priors(positions[:, of.positive]).sum(axis=1)
        density += of.correlations.log_prior(positions[:, of.partial])
        return density - np.vecdot(self._misfits, self._misfits) / 2

    def gradient(self, growth: Floats, in_auxiliary: Floats) -> Floats:
        """That of the log prior plus a function, whose gradient in Λ is Λ⁻ᵀ times ``growth``."""
        of, positions = self._of, self._positions
        result = np.empty(positions.shape)
        if of.correlated:
            in_roots = transposed(self._inverse_roots) @ growth
            result[:, of.partial] = of.correlations.gradient(positions[:, of.partial], in_roots)
            result[:, of.sds] = np.vecdot(in_roots, self._roots) / self._sds
        else:
            result[:, of.sds] = growth.diagonal(0, 1, 2) / self._sds
        result[:, of.auxiliary] = in_auxiliary - self._misfits @ of.rows[:, :-1]
        result *= self.slopes
        result[:, of.positive] += of.ranges.prior_gradient(positions[:, of.positive])
        return result
