"""Posteriors: conjugate models, Bayesian regression, and what ``fit.sample()`` returns."""

from mlmshrink.bayes.draws import Draws
from mlmshrink.bayes.posterior import Posterior
from mlmshrink.bayes.priors import LKJ
from mlmshrink.bayes.regression import regression

__all__ = ["LKJ", "Draws", "Posterior", "regression"]
