"""Each cluster's share of the coefficients' error, corrected for its leverage.

Coefficients are in the units that make the model's own covariance of them the identity. A cluster
is a small regression with independent errors, columns U and residuals r. Its estimating equations
are W'r, where W is U without a correction. The corrections are those of Bell and McCaffrey (2002).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Floats, Ints, transposed
from mlmshrink.engine.dense import triangular_root

# The power of one less the leverage that each kind divides the residuals by.
POWERS = {"CR0": 0.0, "CR1": 0.0, "CR2": 0.5, "CR3": 1.0}
# A leverage within this of one belongs to a direction that the other clusters say nothing of.
_ALONE = 1e-7
# Keeps the rank with few clusters, so that a joint test never drops rows without saying so.
_TRACE = 1e-8


class Shares(NamedTuple):
    """The arrays run by cluster first. Two clusters' scores have the covariance -HᵢHⱼ'.

    Attributes
    ----------
    scores, variances
        W'r, and its covariance if the model is right.
    loadings
        H = W'U.
    unseen
        The projection on the directions whose errors leave no trace in any cluster's score.
    """

    scores: Floats
    variances: Floats
    loadings: Floats
    unseen: Floats


@dataclass(frozen=True)
class Sandwich:
    """A fit's robust errors.

    Attributes
    ----------
    kind, name
        One of the `POWERS`, and what the clusters are called.
    codes
        Each row's cluster, while the fit has its rows.
    """

    kind: str
    name: str
    codes: Ints | None
    shares: Shares

    @cached_property
    def root(self) -> Floats:
        """F, for the robust covariance F'F. Where the scores show nothing, it is the model's."""
        scores, _, _, unseen = self.shares
        factor = len(scores) / (len(scores) - 1) if self.kind == "CR1" else 1
        return triangular_root(np.r_[scores * factor**0.5, unseen, _TRACE * np.eye(len(unseen))])


def shares_of(columns: Floats, residuals: Floats, power: float, metric: Floats | None) -> Shares:
    """From a stack of U and r.

    Any rotation of the corrected residuals is as unbiased. If the rows were whitened by L⁻¹, a
    ``metric`` of L'L picks the correction that is a symmetric matrix on the rows as they were.
    """
    leverages, axes = np.linalg.eigh(columns @ transposed(columns))
    seen = (leverages < 1 - _ALONE)[:, :, None]
    left = np.where(seen, 1 - leverages[:, :, None], 1)
    turned = (back := transposed(axes)) @ columns
    weights: Floats = turned
    if metric is not None:
        outer, _, inner = np.linalg.svd(np.sqrt(left) * seen * back @ metric)
        weights = outer @ (inner @ columns)
    weights = transposed(weights * seen / left**power)
    alone = turned[~seen[:, :, 0]]
    return Shares(
        np.matvec(weights, np.matvec(back, residuals)),
        weights @ (left * transposed(weights)),
        weights @ turned,
        alone.T @ alone,
    )
