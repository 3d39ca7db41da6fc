"""A mixture of multivariate t distributions, fitted to weighted points."""

from dataclasses import dataclass

import numpy as np

from mlmshrink.arrays import Floats, diagonals, transposed

# Polynomial tails outlast the posterior's exponential ones, which bounds the weights.
_DF = 7.0
_EM_STEPS, _TAILS = 3, 0.15


@dataclass(frozen=True)
class Mixture:
    """Each component's share, its centre, and the Cholesky factor of its scale matrix."""

    shares: Floats
    centres: Floats
    roots: Floats

    @classmethod
    def of(cls, shares: Floats, centres: Floats, scales: Floats) -> "Mixture":
        """From shares of any total, and the scale matrices themselves."""
        return cls(shares / shares.sum(), centres, np.linalg.cholesky(scales))

    @property
    def scales(self) -> Floats:
        """The scale matrices."""
        return self.roots @ transposed(self.roots)

    def draw(self, count: int, generator: np.random.Generator) -> Floats:
        """Independent points."""
        points = generator.standard_normal((count, self.centres.shape[1]))
        points /= np.sqrt(generator.chisquare(_DF, (count, 1)) / _DF)
        chosen = generator.choice(len(self.shares), count, p=self.shares)
        for number, (centre, root) in enumerate(zip(self.centres, self.roots, strict=True)):
            in_component = chosen == number
            points[in_component] = centre + points[in_component] @ root.T
        return points

    def log_density(self, points: Floats) -> Floats:
        """Up to a constant that all mixtures of this dimension share."""
        terms, _ = self._terms(points)
        largest = terms.max(axis=0)
        return largest + np.log(np.exp(terms - largest).sum(axis=0))

    def _terms(self, points: Floats) -> tuple[Floats, Floats]:
        """Components × points: each one's part of the log density, and the squared distances."""
        standard = np.linalg.inv(self.roots) @ (points.T - self.centres[:, :, None])
        squares = np.einsum("cdn,cdn->cn", standard, standard)
        heights = np.log(self.shares) - np.log(diagonals(self.roots)).sum(axis=1)
        return heights[:, None] - (_DF + points.shape[1]) / 2 * np.log1p(squares / _DF), squares

    def with_tails(self) -> "Mixture":
        """Cover what the fitted points did not reach: far out along each axis, and along all."""
        centre = self.shares @ self.centres
        gaps = self.centres - centre
        whole = np.tensordot(self.shares, self.scales, 1) + gaps.T * self.shares @ gaps
        axes = np.eye(len(whole))[:, :, None] * np.diag(whole.diagonal())[:, None]
        added = np.r_[whole + 12 * axes, 6 * whole[None]]
        return Mixture.of(
            np.r_[self.shares, np.full(len(added), _TAILS / len(added))],
            np.r_[self.centres, np.tile(centre, (len(added), 1))],
            np.r_[self.scales, added],
        )

    def split(self, points: Floats, weights: Floats) -> "Mixture":
        """Halve the largest component along the direction in which its points are most skewed."""
        largest, (terms, _) = int(self.shares.argmax()), self._terms(points)
        standard = np.linalg.solve(self.roots[largest], (points - self.centres[largest]).T)
        skewness = standard @ (
            weights * (terms.argmax(axis=0) == largest) * (standard**2).sum(axis=0)
        )
        shift = 0.5 * self.roots[largest] @ skewness / (np.linalg.norm(skewness) or 1)
        order = np.append(np.arange(len(self.shares)), largest)
        shares, centres = self.shares[order], self.centres[order]
        shares[[largest, -1]] /= 2
        centres[[largest, -1]] += [shift, -shift]
        return Mixture(shares, centres, self.roots[order])

    def refitted(self, points: Floats, weights: Floats) -> "Mixture":
        """A few EM steps. The weights add up to the effective number of points.

        Each component counts as some points of its own, so one that got few stays as it was.
        """
        mixture, size = self, points.shape[1]
        prior_count = 2.0 * size + 2
        for _ in range(_EM_STEPS):
            terms, squares = mixture._terms(points)
            parts = np.exp(terms - terms.max(axis=0))
            parts *= weights / parts.sum(axis=0)
            counts, robust_weights = (
                parts.sum(axis=1) + prior_count,
                parts * (_DF + size) / (_DF + squares),
            )
            centres = (robust_weights @ points + prior_count * self.centres) / (
                robust_weights.sum(axis=1) + prior_count
            )[:, None]
            gaps = points.T - centres[:, :, None]
            scatter = gaps * robust_weights[:, None] @ transposed(gaps) + prior_count * self.scales
            mixture = Mixture.of(counts, centres, scatter / counts[:, None, None])
        return mixture
