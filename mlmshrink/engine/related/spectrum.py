"""A covariance between levels that is given as a dense matrix, and may be singular."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from mlmshrink.arrays import Floats
from mlmshrink.engine.related.relation import Relation

# The error of an entry that was written with four decimals or so, relative to the diagonal.
_ROUNDED = 1e-4
# Eigenvalues are raised to this share of their mean, which no likelihood can tell from zero.
_FLOOR = 1e-14


class Indefinite(Exception):  # noqa: N818
    """The matrix is no covariance."""


class Spectrum(Relation):
    """A ``root`` T for which T'NT is the diagonal of ``values``, where N has the levels' weights.

    In the coordinates of u, the levels are then independent given the data too.
    """

    def __init__(self, root: Floats, weights: Floats, values: Floats) -> None:
        self.root, self.weights, self.values = root, weights, values
        self.variances = np.einsum("ij,ij->i", root, root)

    @classmethod
    def of(cls, matrix: Floats, weights: Floats) -> "Spectrum":
        """Decompose the levels that have rows, and then what those leave open of the others."""
        seen, unseen = np.flatnonzero(weights), np.flatnonzero(weights == 0)
        roots = np.sqrt(weights[seen])
        scaled = (matrix[np.ix_(seen, seen)] if len(unseen) else matrix) * roots
        scaled *= roots[:, None]
        values, vectors = linalg.eigh(scaled.T, overwrite_a=True, check_finite=False, driver="evd")
        noise = max(-2 * values[0], len(seen) * np.finfo(float).eps * values[-1])
        # Independent errors in the entries move an eigenvalue by twice their size times √n.
        allowed = 2 * _ROUNDED * matrix.diagonal().mean() * len(matrix) ** 0.5
        negative = np.flatnonzero(values < 0)
        unweighted = values[negative] / (weights[seen] @ vectors[:, negative] ** 2)
        if not values[-1] > 0 or (unweighted < -allowed).any():
            raise Indefinite
        values = np.maximum(values, _FLOOR * values.mean())
        if not len(unseen):
            vectors *= np.sqrt(values)
            vectors /= roots[:, None]
            return cls(vectors, weights, values)

        root, across = np.zeros(matrix.shape), matrix[np.ix_(unseen, seen)] * roots @ vectors
        root[np.ix_(seen, seen)] = vectors * np.sqrt(values) / roots[:, None]
        root[np.ix_(unseen, seen)] = known = across / np.sqrt(values) * (values > noise)
        own = matrix[np.ix_(unseen, unseen)]
        # With the rounding that is allowed added to it, all of the matrix must be definite.
        loose = across / np.sqrt(values + allowed * weights.max())
        if linalg.lapack.dpotrf(own - loose @ loose.T + allowed * np.eye(len(own)))[1]:
            raise Indefinite
        left, axes = linalg.eigh(own - known @ known.T, check_finite=False, driver="evd")
        floor = _FLOOR * matrix.diagonal().mean()
        root[np.ix_(unseen, unseen)] = axes * np.sqrt(np.maximum(left, floor))
        padded = np.zeros(len(matrix))
        padded[seen] = values
        return cls(root, weights, padded)

    def to_levels(self, vectors: Floats) -> Floats:
        """T times each vector."""
        return vectors @ self.root.T

    def from_levels(self, vectors: Floats) -> Floats:
        """T' times each vector."""
        return vectors @ self.root

    def level_scores(self, vectors: Floats) -> Floats:
        """For the levels with rows, where T'NT being diagonal gives the inverse at once."""
        per_unit = np.divide(vectors, self.values, np.zeros_like(vectors), where=self.values > 0)
        return self.to_levels(per_unit) * self.weights

    @cached_property
    def squares(self) -> Floats:
        """Those of T's entries, which take variances in the coordinates of u to the levels."""
        return self.root**2

    def arrays(self) -> dict[str, Any]:
        """The arguments that make it again."""
        return {"root": self.root, "weights": self.weights, "values": self.values}
