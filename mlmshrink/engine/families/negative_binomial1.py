"""Counts whose variance is a multiple of their mean."""

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.negative_binomial import NegativeBinomial
from mlmshrink.engine.families.shapes import Vanishing
from mlmshrink.engine.symbolic.expression import Expression, exp
from mlmshrink.engine.symbolic.functions import lgamma, log1p, log1p_ratio, log_rising, maximum


class NegativeBinomial1(NegativeBinomial):
    """The variance is μ(1 + φ). The formulas hold down to φ = 0, the Poisson."""

    shapes = (Vanishing("phi", "phi", 1, "the counts vary no more than Poisson counts do"),)

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        rising = log_rising(at.phi * exp(-maximum(at.eta, -100)), y)
        kernel = y * at.eta + rising - exp(at.eta) * log1p_ratio(at.phi)
        return kernel - y * log1p(at.phi) - lgamma(y + 1)

    def excess(self, at: At) -> Floats:
        """φ."""
        return at.phi

    def starts(self, y: Floats) -> list[list[float]]:
        """The excess of a moderate overdispersion at the mean count."""
        return [[0.3 * y.mean()]]
