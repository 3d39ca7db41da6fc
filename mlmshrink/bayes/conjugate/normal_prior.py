"""Estimating a normal prior from means with known standard errors."""

from dataclasses import dataclass

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.bayes.conjugate.spread import highest_peak, spread_posterior, weight_between
from mlmshrink.limits import MAX_MAGNITUDE


def weighted_mean(means: Floats, sd: Floats) -> tuple[Floats, float]:
    """The precision-weighted mean and its standard error."""
    weights, origin = (sd.min() / sd) ** 2, means[sd.argmin()]
    centre = origin + np.average(means - origin, weights=weights)
    return np.asarray(centre), float(sd.min() / np.sqrt(weights.sum()))


def estimate_sd(
    means: Floats, se: Floats, sigma: Floats, method: str, *, centred: bool
) -> tuple[Floats, Floats, Floats]:
    """The sd of the true means: around zero if ``centred``, and otherwise around their mean.

    Also returns sds that stand for its posterior, and their weights.
    """
    unit = float(se.min())
    deviations = means if centred else means - means[se.argmin()]
    if max(np.abs(deviations).max(), se.max()) > MAX_MAGNITUDE * unit:
        raise ValueError(
            f"sigma gives a standard error of {unit:.3g}, and others or the differences in mean "
            f"are over {MAX_MAGNITUDE:g} times that. Put all groups in the same units."
        )
    model = _Marginal(deviations / unit, (se / unit) ** 2, centred)
    # No residual is larger than this, and a variance above every squared residual is too large.
    reach = 2 * float(np.abs(model.means).max())
    if method == "moments":
        estimate = model.by_moments()
    else:
        estimate = highest_peak(model.height, model.slope, 1, reach**2)
    total = estimate + max(float(np.median(sigma / unit)) ** 2, 1)
    spreads, weights = spread_posterior(model.restricted, 1, total)
    return np.asarray(unit * np.sqrt(estimate)), unit * np.sqrt(spreads), weights


@dataclass(frozen=True)
class _Marginal:
    """meanᵢ ~ N(μ, τ² + varianceᵢ), with μ at zero or at its best value for each τ²."""

    means: Floats
    variances: Floats
    centred: bool

    def _terms(self, spread: float) -> tuple[Floats, Floats]:
        """The weights and the squared standardised residuals."""
        weights = 1 / (spread + self.variances)
        centre = 0 if self.centred else weights @ self.means / weights.sum()
        return weights, weights * (self.means - centre) ** 2

    def height(self, spread: float) -> float:
        weights, squares = self._terms(spread)
        return float((np.log(weights) - squares).sum() / 2)

    def restricted(self, spread: float) -> float:
        """The height with μ integrated out."""
        lost = 0 if self.centred else np.log((1 / (spread + self.variances)).sum()) / 2
        return self.height(spread) - lost

    def slope(self, spread: float) -> float:
        weights, squares = self._terms(spread)
        return float(spread * (weights @ (squares - 1)) / 2)

    def by_moments(self) -> float:
        """The τ² at which Cochran's Q equals its expectation."""
        weights, squares = self._terms(0)
        excess = float(squares.sum()) - len(squares) + (not self.centred)
        return max(excess, 0) / (float(weights.sum()) if self.centred else weight_between(weights))
