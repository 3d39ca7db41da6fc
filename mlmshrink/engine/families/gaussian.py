"""Normal responses, whose sd may have a formula."""

from typing import Any, ClassVar

from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At, Distribution
from mlmshrink.engine.families.shapes import Shape
from mlmshrink.engine.symbolic.expression import Expression, log
from mlmshrink.engine.symbolic.functions import HALF_LOG_TWO_PI


class Gaussian(Distribution):
    """The sd is σ."""

    links = ("identity",)
    shapes: ClassVar[tuple[Shape, ...]] = (Shape("sigma"),)

    def log_density(self, y: Expression, at: At) -> Expression:
        """A row's log-likelihood."""
        z = (y - at.eta) / at.sigma
        return -0.5 * z * z - log(at.sigma) - HALF_LOG_TWO_PI

    def law(self, at: At) -> tuple[Any, ...]:
        """The normal."""
        return stats.norm, at.mu, at.sigma

    def starts(self, y: Floats) -> list[list[float]]:
        """As if the model explained half of the variance."""
        return [[0.7 * y.std()]]

    def latent_variance(self, at: At) -> Floats:
        """The variance itself."""
        return self.variance(at)
