"""Newton steps for the criterion of a linear model."""

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, diagonals
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.linear.criterion import Criterion, Evaluation
from mlmshrink.engine.linear.curvature import LENGTHS, observed_curvature, same_zeros
from mlmshrink.engine.optimiser.coordinates import NEGLIGIBLE, local_coordinates
from mlmshrink.engine.optimiser.minimise import Descent, Pace, Report, minimise
from mlmshrink.engine.optimiser.paths import NEAR, Paths, Step
from mlmshrink.engine.optimiser.quadratic import minimise_quadratic

# One step lets σ² fall by this share of its value at most.
_MAX_FALL = 0.99
# A squared gradient this small, as a balanced design has after one step, needs no Hessian.
_STATIONARY = 1e-12
# The effects above which it pays to look for that.
_MANY_EFFECTS = 1000


def leftover(criterion: Criterion) -> float:
    """What a hasty last step may leave of the criterion, which loses digits as the rows grow."""
    return max(1e-7, 1e-13 * float(np.max(criterion.nobs)))


class LinearObjective:
    """The criterion for a search that starts at each member of ``point``.

    A ``hasty`` search saves its last gradient, so the caller must check the last step's fall.
    """

    def __init__(self, point: Evaluation, *, hasty: bool = False) -> None:
        self._criterion = criterion = point.criterion
        self._first = [point]
        self.paths = Paths(criterion.layout.cone, point.lambdas, np.empty((len(point.value), 0)))
        self.pace = Pace(0.05, leftover(criterion) if hasty else -np.inf, patience=5, slow=0.15)
        self.one_response = criterion.one_response

    def step(self, members: Ints) -> tuple[Step, Floats]:
        """Newton's step from some members' trials, and how far each value may be off."""
        if self._first:
            point = self._first.pop()
        else:
            point = self._criterion.members(members).at(self.paths.lambdas.take(members, 0))
        gains = self.paths.step.gain[members]
        return newton_step(point, gains < NEAR), point.rounding + point.solver.slack(gains)

    def accept(self, members: Ints, better: Flags) -> None:
        """A step depends on no earlier one."""

    def observed_steps(self, members: Ints) -> None:
        """Aim at better Λ of the same rank, at the cost of a gradient for each parameter.

        This is for the flat and curved valleys that few groups can give.
        """
        criterion, lambdas = self._criterion.members(members), self.paths.lambdas[members]
        everyone, numbers = criterion.at(lambdas), np.arange(len(members))
        zero = diagonals(everyone.moments()[0]) < NEGLIGIBLE * criterion.layout.column_levels
        trials = np.repeat(lambdas[None], len(LENGTHS) + 1, axis=0)
        for pattern, alike in same_zeros(zero):
            whole = len(alike) == len(zero)
            centre = everyone if whole else criterion.members(alike).at(lambdas[alike])
            local = observed_curvature(centre, pattern)
            direction = -local.gradient / np.maximum(np.abs(local.curvatures), 1e-6)
            step = lambdas[alike] @ np.einsum("bi,bijk->bjk", direction, local.moves)
            trials[1:, alike] += LENGTHS[:, None, None, None] * step
        trials = trials * ~zero[:, None]
        best = criterion.values(trials).argmin(axis=0)
        found = trials[best, numbers][best > 0]
        self.paths.aim(members[best > 0], found, np.empty((len(found), 0)))


def descend(
    point: Evaluation, report: Report | None = None, *,
    hasty: bool = False, to_beat: Floats | float = np.inf,
) -> Descent:  # fmt: skip
    """Minimise a linear model's criterion from each member of ``point``."""
    objective = LinearObjective(point, hasty=hasty)
    del point  # Frees its factor before the next is made.
    return minimise(objective, report, to_beat)


def newton_step(point: Evaluation, near: Flags) -> Step:
    """The step to the minimum of a quadratic model over positive semidefinite covariances."""
    criterion, layout, moments = point.criterion, point.criterion.layout, point.moments()
    local = local_coordinates(
        layout, point.lambdas, point.value, moments, moments[0] - moments[1], near
    )
    cone, value, origin, gradient = layout.cone, local.value, local.origin, local.gradient
    if not layout.factors or (
        layout.n_effects > _MANY_EFFECTS
        and (gradient**2 @ (1 / layout.column_levels[cone.entries[:, 0]]) < _STATIONARY).all()
    ):
        return Step(local.basis, origin, 0 * origin, value, 0 * value, 0 * value)

    hessian = point.explained_products(local.mapped(layout, point.modes))
    if criterion.scale is not None:
        model = np.concatenate([gradient[:, None], hessian], axis=1)
        change, gain = minimise_quadratic(cone, origin, model)
    else:
        # Stepping in the ratios to σ² would need many steps wherever σ² has far to go. So σ²
        # changes too, by the share d, with the covariances held in units of the old σ².
        model = _with_sigma(layout.traces, criterion.df, origin, gradient, hessian)
        change, gain = minimise_quadratic(cone, origin, model)
        d = change[:, -1:]
        change = (change[:, :-1] - d * origin) / (np.maximum(d / -_MAX_FALL, 1) + d)
    return Step(local.basis, origin, change, value, np.vecdot(gradient, change), gain)


def _with_sigma(
    traces: Floats, df: Floats | int, origin: Floats, gradient: Floats, hessian: Floats
) -> Floats:
    """The gradient above the Hessian, with the relative change of σ² as a last variable."""
    batch, m = origin.shape
    model, explained = np.empty((batch, m + 2, m + 1)), origin @ traces
    cross = traces - np.vecdot(hessian, origin[:, None])
    model[:, 0, :m], model[:, 0, m] = gradient, -np.vecdot(gradient, origin)
    model[:, 1:-1, :m], model[:, 1:-1, m], model[:, -1, :m] = hessian, cross, cross
    # The imitated Hessian must leave σ some information of its own, as the real one does.
    hessian.reshape(batch, -1)[:, :: m + 1] += 1e-6 * max(traces)
    whitened = inverse_cholesky(hessian) @ traces
    shared = np.fmin(np.vecdot(whitened, whitened), 4 * df)
    at_fixed_ratios = np.maximum(df, shared + 0.3 * (df - explained))
    model[:, -1, m] = np.maximum(at_fixed_ratios - explained - np.vecdot(cross, origin), 1e-3 * df)
    return model
