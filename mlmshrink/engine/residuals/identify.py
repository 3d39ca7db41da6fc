"""Whether each part of the residual structure says something that the other parts do not."""

import numpy as np

from mlmshrink.arrays import probe_generator, run_sizes
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.faults import Confounded
from mlmshrink.engine.residuals.newton import StructuredCriterion

# An eigenvalue of products of unit vectors that is this small is rounding error.
_DEPENDENT = 1e-12
# One series tells apart as many changes as it has rows, so a few short ones need several probes.
_MOST_PROBES = 20
_AFFORDABLE = 2e9


def require_identified(criterion: StructuredCriterion) -> None:
    """Refuse a model in which different parameters give the residuals the same covariance.

    The n × n changes of that covariance are compared through their products with random vectors.
    """
    rows, structure, layout = (
        criterion.rows,
        criterion.rows.structure,
        criterion.rows.problem.layout,
    )
    correlation, count, m = structure.correlation, len(rows.series.order), layout.n_parameters
    one_variance = structure.size == correlation.size + 1
    # A series that is longer than there are random columns has more lags than those can mimic.
    plain = correlation.markov and run_sizes(rows.series.bounds).max() > layout.n_columns + 2
    if (one_variance and (plain or not correlation.size)) or count * (
        m + structure.size
    ) ** 2 > _AFFORDABLE:
        return
    white = rows.at(structure.joined(correlation.bounded(np.full((1, correlation.size), 0.2))[0]))
    free = np.arange(structure.size) != (structure.main.start if criterion.known else -1)
    basis = inverse_cholesky(white.problem.products.fixed[None, :-1, :-1])[0] @ white.fixed[:-1]
    generator, (gram, whole) = probe_generator(), np.zeros((2, m + free.sum(), m + free.sum()))
    for _ in range(_MOST_PROBES):
        probe = generator.normal(size=(1, count))
        probe -= probe @ basis.T @ basis
        effects = layout.multiply(layout.cone.directions, white.level_sums(probe))
        random = white.add_effects(np.zeros((m, count)), effects)
        columns = np.vstack([random, white.whitening.changes(np.eye(len(free))[free], probe)[:, 0]])
        explained = columns @ basis.T
        whole += columns @ columns.T
        gram += explained @ explained.T
        # What the fixed effects leave of a change is measured against its size with them.
        sizes = np.sqrt(whole.diagonal() + 1e-9 * whole.diagonal().max())
        values, vectors = np.linalg.eigh((whole - gram) / sizes / sizes[:, None])
        if values[0] > _DEPENDENT:
            return
    involved = (vectors[:, values <= _DEPENDENT] ** 2).sum(axis=1) > 1e-8
    entries = np.zeros(len(free), bool)
    entries[free] = involved[m:]
    # Random terms that repeat each other or σ are refused as they are in any model.
    if entries[: correlation.size if one_variance else None].any():
        raise Confounded(np.unique(layout.cone.entries[involved[:m]]).tolist(), entries)
