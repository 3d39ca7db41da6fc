"""A generalized model's clusters: each one's score and curvature of the marginal likelihood.

Both come from the fit's own integral, the curvature by differences. The scores are net of what the
cluster does to the coefficients by moving the random effects' variances.
"""

import numpy as np
from scipy import sparse

from mlmshrink.arrays import Flags, Floats, Ints, transposed
from mlmshrink.engine.generalized.point import Point
from mlmshrink.engine.linear.curvature import RankMoves
from mlmshrink.engine.optimiser.differences import differences, principal_axes
from mlmshrink.engine.robust.shares import POWERS, Shares, shares_of

# An error that moves a predictor this far belongs to an estimate that is infinite, or as good as.
_ENDLESS = 300
# A direction of the variances in which the criterion is flat adds nothing.
_FLAT = 1e-6
# Keeps a cluster's score in the directions where its own curvature is not positive.
_LEAST_LEVERAGE = 1e-10


def generalized_shares(
    centre: Point, zero: Flags, cov_root: Floats, codes: Ints, owners: list[Ints], kind: str
) -> Shares:
    """At the optimum. ``codes`` are the rows' clusters, and ``owners`` each factor's levels'."""
    model, rank = centre.model, RankMoves(centre.model.layout, zero, centre.moments[0])
    axes, changes, reach = _finite_errors(centre, cov_root)
    (first, width), members = rank.moves.shape[1:3], _members(codes)
    shifts = np.pad(axes @ cov_root, ((first, 0), (0, 0)))

    def gradients(point: Point, growth: Floats) -> list[Floats]:
        """Those of the log-likelihood: by cluster in the errors, and in all in the variances."""
        by_cluster = [members @ np.einsum("ejr,jr->re", changes, rows) for rows in point.slopes]
        return [np.array(by_cluster), rank.gradient(growth, point.gradient_in_e) / -2]

    def nearby(steps: Floats) -> list[Floats]:
        growth = np.eye(width) + np.tensordot(steps[:, :first], rank.moves[0], 1)
        return gradients(centre.nearby(growth, steps @ shifts), growth)

    here = gradients(centre, np.eye(width)[None])
    steps = np.r_[np.full(first, 1 / 4), 1 / np.maximum(reach, 1)] * centre.integral.step
    batch_size = model.batch_size // centre.integral.rule.cost + 1
    in_errors, in_variances = differences(nearby, steps, here, batch_size)

    curvatures, directions = principal_axes(-in_variances[:first])
    half = directions[:, curvatures > _FLAT] / np.sqrt(curvatures[curvatures > _FLAT])
    of_variances = rank.gradient(np.eye(width), _variance_scores(centre, owners, codes.max() + 1))
    scores = here[0][0] + of_variances @ half @ half.T @ in_errors[:first].sum(axis=1)

    # The leverages are the clusters' parts of the curvature, where that is positive.
    sizes, vectors = _spectrum(-in_errors[first:].swapaxes(0, 1))
    own = vectors * sizes[:, None] @ transposed(vectors)
    totals, turn = np.linalg.eigh(own.sum(axis=0))
    whiten = turn / np.sqrt(totals) @ turn.T
    leverages, vectors = _spectrum(whiten @ own @ whiten)
    roots, back = np.sqrt(leverages), transposed(vectors)
    residuals = np.matvec(back, scores - scores.mean(axis=0)) / roots
    found = shares_of(roots[:, :, None] * back @ axes, residuals, POWERS[kind], None)
    return found._replace(unseen=found.unseen + np.eye(len(cov_root)) - axes.T @ axes)


def _members(codes: Ints) -> sparse.csr_array:
    """Clusters × their members."""
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))


def _spectrum(stack: Floats) -> tuple[Floats, Floats]:
    values, vectors = np.linalg.eigh((stack + transposed(stack)) / 2)
    return np.maximum(values, _LEAST_LEVERAGE), vectors


def _finite_errors(centre: Point, cov_root: Floats) -> tuple[Floats, Floats, Floats]:
    """Orthonormal combinations of the errors, how each moves the J predictors, and at most how far.

    Those of parameters that are held at a bound, or have no finite estimate, are left out.
    """
    model, free = centre.model, np.eye(len(cov_root))[cov_root.any(axis=1)]
    changes = model.fixed_part(free @ cov_root) - model.fixed_part(0 * centre.auxiliary)
    units = np.r_[model.outcome.unit, np.ones(changes.shape[1] - 1)][:, None]
    flat = (changes / units).reshape(len(free), -1)
    turn = np.linalg.eigh(flat @ flat.T)[1].T
    reach = np.abs(turn @ flat).max(axis=1)
    turn = turn[reach < _ENDLESS]
    return turn @ free, np.tensordot(turn, changes, 1), reach[reach < _ENDLESS]


def _variance_scores(centre: Point, owners: list[Ints], count: int) -> Floats:
    """Each cluster's gradient of the log-likelihood in E, from its levels' posterior moments.

    The means are the integral's own, and the covariances those of its normal approximation.
    """
    model, layout = centre.model, centre.model.layout
    sums = model.z_transposed_times(np.ascontiguousarray(centre.slopes[:, : model.n_random]))
    means = layout.multiply(centre.lambdas, sums, transpose=True)[0]
    found = np.zeros((count, layout.n_columns, layout.n_columns))
    for f, (blocks, clusters) in enumerate(zip(centre.solver.inverse_blocks, owners, strict=True)):
        u = layout.of_factor(means, f)
        moments = (u[:, None] * u + blocks[0]).T - np.eye(len(u))
        np.add.at(layout.corner(found, f), clusters, moments / 2)
    return found
