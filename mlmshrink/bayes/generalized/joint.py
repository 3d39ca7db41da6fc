"""The exact joint density of a generalized model's parameters and random effects."""

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.bayes.generalized.coordinates import Coordinates
from mlmshrink.bayes.generalized.standardised import Standardised
from mlmshrink.bayes.sampler.state import State
from mlmshrink.engine.generalized.model import Model


class Joint:
    """A position has the `Coordinates`, and then the effects as some maps standardise them.

    Each point carries the effects of the working columns.
    """

    def __init__(self, model: Model, coordinates: Coordinates, maps: list[Standardised]) -> None:
        self._model, self._coordinates, self._maps = model, coordinates, maps
        self._levels = np.diag(model.layout.column_levels)

    def start(self, parameters: Floats, effects: Floats) -> State:
        """The points that have these coordinates, and these effects of the working columns."""
        layout, inverses = self._model.layout, self._coordinates.at(parameters).inverses
        precision, positions = transposed(inverses) @ inverses, np.empty(effects.shape)
        for f, standardised in enumerate(self._maps):
            layout.of_factor(positions, f)[:] = standardised.positions(
                layout.corner(precision, f), layout.of_factor(effects, f)
            )
        return self.at(np.hstack([parameters, positions]))

    def at(self, positions: Floats, *, density: bool = True) -> State:
        """Evaluate a batch. Without ``density``, which a trajectory does not need, that is NaN."""
        model, layout, size = self._model, self._model.layout, self._coordinates.size
        values, standard = self._coordinates.at(positions[:, :size]), positions[:, size:]
        inverses, effects, placed = values.inverses, np.empty(standard.shape), []
        precision = transposed(inverses) @ inverses
        for f, standardised in enumerate(self._maps):
            own = layout.corner(precision, f), layout.of_factor(standard, f)
            placed.append(standardised.placed(*own))
            layout.of_factor(effects, f)[:] = placed[-1].effects

        fixed = model.fixed_part(values.auxiliary)
        eta = model.z_times(effects, np.ascontiguousarray(fixed[:, : model.n_random]))
        loglik, scores = model.outcome.joint(eta, fixed)
        in_effects = model.z_transposed_times(np.ascontiguousarray(scores[:, : model.n_random]))
        in_effects -= layout.multiply(precision, effects)

        gradient, squares = np.empty(positions.shape), layout.outer_sums(effects, effects)
        in_precision = squares / -2
        for f, standardised in enumerate(self._maps):
            pulled = standardised.pulled_back(placed[f], layout.of_factor(in_effects, f))
            layout.of_factor(gradient[:, size:], f)[:] = pulled[0]
            layout.corner(in_precision, f)[:] += pulled[1]
        growth = -2 * inverses @ in_precision @ transposed(inverses) - self._levels
        gradient[:, :size] = values.gradient(growth, model.pulled_back(scores))
        if not density:
            return State(positions, np.full(len(positions), np.nan), gradient, effects)

        standard = layout.multiply(inverses, effects)
        total = loglik.sum(axis=1) + values.log_prior() - np.vecdot(standard, standard) / 2
        for f, levels in enumerate(layout.levels):
            total += (
                placed[f].log_jacobian + levels * np.linalg.slogdet(layout.corner(inverses, f))[1]
            )
        sound = np.isfinite(total + gradient.sum(axis=1))
        return State(positions, np.where(sound, total, -np.inf), gradient, effects)
