"""The distributions of a response. Each is a subclass of `Outcome` in a file of its own."""

from mlmshrink.engine.families.binomial import Binomial
from mlmshrink.engine.families.negative_binomial import NegativeBinomial
from mlmshrink.engine.families.outcome import Outcome, Terms
from mlmshrink.engine.families.poisson import Poisson

__all__ = ["FAMILIES", "Outcome", "Terms"]

FAMILIES: dict[str, type[Outcome]] = {
    "binomial": Binomial,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
}
