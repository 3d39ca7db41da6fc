"""Whether the residual structure says something that the random effects do not."""

import numpy as np

from mlmshrink.arrays import probe_generator
from mlmshrink.engine.dense import triangular_root
from mlmshrink.engine.serial.search import Profiled

# The differences below keep nine digits.
_STEP, _DEPENDENT = 1e-5, 1e-6
_AFFORDABLE = 1e9


def is_identified(profiled: Profiled) -> bool:
    """Whether each change of ψ changes the covariance of the residuals as no other parameter can.

    The n × n matrices are compared through their products with a random vector.
    """
    rows, structure, layout = profiled.rows, profiled.rows.structure, profiled.rows.problem.layout
    free, count = np.not_equal(*profiled.bounds), len(structure.order)
    free[1] = profiled.scale is None
    # A series that is longer than there are random columns has more lags than those can mimic.
    longest = np.diff(np.flatnonzero(np.r_[np.isinf(structure.gaps), True])).max()
    plain = longest > layout.n_columns + 2 and structure.n_strata == 1
    if plain or count * (layout.n_parameters + free.sum()) ** 2 > _AFFORDABLE:
        return True
    probe = rows.residuals(probe_generator().normal(size=(1, count)))[0]
    psi = np.r_[structure.coordinate(0.6) * structure.correlated, np.zeros(structure.n_strata)]
    changes = [
        structure.band(psi + step).covariance_times(probe)
        - structure.band(psi - step).covariance_times(probe)
        for step in _STEP * np.eye(len(psi))[free]
    ]
    columns = np.vstack([rows.random_products(probe), *changes])
    columns /= np.maximum(np.linalg.norm(columns, axis=1, keepdims=True), 1e-300)
    left = np.abs(triangular_root(rows.residuals(columns).T).diagonal()[layout.n_parameters :])
    return len(left) == len(changes) and bool((left > _DEPENDENT).all())
