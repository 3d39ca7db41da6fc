"""Posteriors: conjugate models, Bayesian regression, and what ``fit.sample()`` returns."""

from mlmshrink.bayes.conjugate.binomial import beta_binomial
from mlmshrink.bayes.conjugate.normal import normal_normal
from mlmshrink.bayes.conjugate.results import ConjugateResults
from mlmshrink.bayes.draws import Draws
from mlmshrink.bayes.posterior import Posterior
from mlmshrink.bayes.priors import LKJ
from mlmshrink.bayes.regression import regression

__all__ = [
    "LKJ",
    "ConjugateResults",
    "Draws",
    "Posterior",
    "beta_binomial",
    "normal_normal",
    "regression",
]
