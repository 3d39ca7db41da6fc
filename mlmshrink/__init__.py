"""Multilevel models for Python, as a statsmodels extension."""

from mlmshrink import bayes
from mlmshrink.models.comparison import compare
from mlmshrink.models.linear import LinearMixedModel, lmer
from mlmshrink.models.loading import load, restore
from mlmshrink.models.results import LinearMixedResults

__version__ = "0.1.0"

__all__ = ["LinearMixedModel", "LinearMixedResults", "bayes", "compare", "lmer", "load", "restore"]
