"""The normal approximation that sets the sampler's coordinates and its metric."""

from collections.abc import Sequence

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.bayes.generalized.coordinates import Coordinates
from mlmshrink.bayes.generalized.joint import Joint
from mlmshrink.bayes.generalized.standardised import Standardised
from mlmshrink.engine.generalized.information import Information
from mlmshrink.engine.generalized.model import Model, weighted

# A skewed level, or one that other factors' effects can stand in for, is held less tightly than
# its rows' weights say. These shares of them are tried, and a smaller one must gain clearly.
_SHARES, _CLEARLY = (1.0, 0.4, 0.15), 0.1
_DIFFERENCE = 1e-4

# Batches of the parameters' coordinates and of the effects.
Points = Sequence[tuple[Floats, Floats]]


class Approximation:
    """The working linear model, with its weights averaged over batches of parameters and effects.

    Given the parameters, the positions of the effects have about the covariance C⁻¹, and a mean
    that is linear in the sds' coordinates and in the auxiliary parameters.

    Attributes
    ----------
    root
        A root of the parameters' own covariance, which the warm-up refines.
    blocks
        Z'WZ.
    """

    def __init__(self, model: Model, coordinates: Coordinates, points: Points) -> None:
        layout, r, self._size = model.layout, model.n_random, coordinates.size
        centre = np.mean([parameters for parameters, _ in points], axis=(0, 1))
        values, (score, weight) = coordinates.at(centre[None]), _means(model, coordinates, points)
        self.blocks = model.refill.blocks(model.random, np.ascontiguousarray(weight[:, :r, :r]))
        self._solver = model.plan.solver(self.blocks, values.lambdas)

        pull = model.z_transposed_times(np.ascontiguousarray(score[:, :r]))
        self._shear = np.zeros((self._size, layout.n_effects))
        self.joint = self._best_joint(model, coordinates, points, pull, values.lambdas[0])

        information = Information(model, values.lambdas, self._solver, weight)
        own, slopes = coordinates.auxiliary, values.slopes[0, coordinates.auxiliary, None]
        self._shear[own] = -slopes * self._solver.solved(information.border.copy())[0]

        # A logarithm's prior alone gives about one for a precision, and each level at most two.
        precision, rows = np.eye(self._size), coordinates.rows[:, :-1]
        known = 1 - self._solver.inverse_sums[0] / layout.column_levels
        counts = layout.column_levels * known.diagonal() ** 2
        counts = np.r_[2 * counts, counts[np.nonzero(np.tril(layout.in_block, -1))[0]]]
        precision[: own.start, : own.start] += np.diag(counts)
        precision[own, own] *= np.isin(np.arange(self._size), coordinates.positive)[own]
        precision[own, own] += slopes * (information.matrix[0] + rows.T @ rows) * slopes.T
        self.root: Floats = np.linalg.inv(np.linalg.cholesky(precision)).T

    def _best_joint(
        self, model: Model, coordinates: Coordinates, points: Points, pull: Floats, lambdas: Floats
    ) -> Joint:
        """Give each factor the map under which its effects' positions say least of its sds."""
        layout, chosen = model.layout, dict[int, tuple[float, Standardised]]()
        effects = np.mean([effects.mean(axis=0) for _, effects in points], axis=0)[None]
        for share in _SHARES[: None if len(points) * len(points[0][0]) > 1 else 1]:
            maps = []
            for f, within in enumerate(self.blocks.within):
                own = weighted(share * within, layout.of_factor(effects, f))
                linear = layout.of_factor(pull, f) + own
                # The rows of a related level say little of any one u, so that is only scaled.
                given = f not in layout.relations
                maps.append(
                    Standardised(given * share * within, given * linear, layout.corner(lambdas, f))
                )
            shear, variances = self._along_sds(
                Joint(model, coordinates, maps), points, len(lambdas)
            )
            for f, columns in enumerate(layout.columns):
                score = float(np.log(variances[columns]).mean())
                if f not in chosen or score < chosen[f][0] - _CLEARLY:
                    chosen[f], self._shear[columns] = (score, maps[f]), shear[columns]
        return Joint(model, coordinates, [best for _, best in chosen.values()])

    def _along_sds(self, joint: Joint, points: Points, count: int) -> tuple[Floats, Floats]:
        """How the positions' mean still moves with each sd, and the variance of that slope."""
        pulls, gradients = np.zeros((1, count, self._shear.shape[1])), []
        for point in points:
            gradients.append((start := joint.start(*point)).gradient)
            for place, pull in enumerate(pulls[0]):
                moved = start.position.copy()
                moved[:, place] += _DIFFERENCE
                change = joint.at(moved, density=False).gradient - start.gradient
                pull += change[:, self._size :].mean(axis=0) / (_DIFFERENCE * len(points))
        shear, gradient = self._solver.solved(pulls)[0], np.concatenate(gradients)
        return shear, (gradient[:, :count] + gradient[:, self._size :] @ shear.T).var(axis=0)

    def draw(self, count: int, generator: np.random.Generator) -> Floats:
        """Deviations that have this approximation's covariance."""
        normal = generator.standard_normal((1, count, self._shear.shape[1]))
        own = generator.standard_normal((count, self._size)) @ self.root.T
        return self._joined(own, self._solver.draws(normal)[0])

    def times(self, gradients: Floats) -> Floats:
        """That covariance times each."""
        solved = self._solver.solved(gradients[None, :, self._size :].copy())[0]
        return self._joined(self.in_parameters(gradients) @ self.root @ self.root.T, solved)

    def in_parameters(self, gradients: Floats) -> Floats:
        """The gradients in the parameters, as the effects follow them."""
        return gradients[:, : self._size] + gradients[:, self._size :] @ self._shear.T

    def _joined(self, parameters: Floats, effects: Floats) -> Floats:
        effects += parameters @ self._shear
        return np.concatenate([parameters, effects], axis=1)


def _means(model: Model, coordinates: Coordinates, points: Points) -> tuple[Floats, Floats]:
    """The rows' mean scores and weights in all J predictors, as a batch of one."""
    sums = []
    for parameters, effects in points:
        fixed = model.fixed_part(coordinates.at(parameters).auxiliary)
        eta = model.z_times(effects, fixed[:, : model.n_random].copy())
        sums.append([part.mean(axis=0) for part in model.outcome.joint_weights(eta, fixed)])
    score, weight = (np.mean(part, axis=0) for part in zip(*sums, strict=True))
    if len(weight) == 1:
        return score[None], np.maximum(weight, 0)[None]
    # Mixtures and heavy tails curve the wrong way in some rows. An own scale keeps units out.
    scales = np.sqrt(np.abs(weight.diagonal()).mean(axis=0)) + 1e-100
    curvatures, axes = np.linalg.eigh(weight.T / scales / scales[:, None])
    axes *= scales[:, None]
    upright = axes * np.maximum(curvatures, 0)[:, None] @ transposed(axes)
    return score[None], np.ascontiguousarray(upright.T)[None]
