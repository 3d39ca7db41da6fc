"""The distributions of a response. Each is a subclass of `Distribution` in a file of its own."""

from mlmshrink.engine.families.beta import Beta
from mlmshrink.engine.families.beta_binomial import BetaBinomial
from mlmshrink.engine.families.binomial import Binomial
from mlmshrink.engine.families.distribution import Distribution
from mlmshrink.engine.families.gamma import Gamma
from mlmshrink.engine.families.gaussian import Gaussian
from mlmshrink.engine.families.negative_binomial import NegativeBinomial
from mlmshrink.engine.families.negative_binomial1 import NegativeBinomial1
from mlmshrink.engine.families.ordered_beta import OrderedBeta
from mlmshrink.engine.families.ordinal import Ordinal
from mlmshrink.engine.families.poisson import Poisson
from mlmshrink.engine.families.student_t import StudentT
from mlmshrink.engine.families.truncated import TruncatedNegativeBinomial, TruncatedPoisson
from mlmshrink.engine.families.tweedie import Tweedie

FAMILIES: dict[str, type[Distribution]] = {
    "binomial": Binomial,
    "beta_binomial": BetaBinomial,
    "ordinal": Ordinal,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "negative_binomial1": NegativeBinomial1,
    "truncated_poisson": TruncatedPoisson,
    "truncated_negative_binomial": TruncatedNegativeBinomial,
    "gamma": Gamma,
    "tweedie": Tweedie,
    "beta": Beta,
    "ordered_beta": OrderedBeta,
    "gaussian": Gaussian,
    "student_t": StudentT,
}
