"""Multilevel models for Python, as a statsmodels extension."""

from mlmshrink.models.comparison import compare
from mlmshrink.models.linear import LinearMixedModel, lmer
from mlmshrink.models.loading import load, restore
from mlmshrink.models.results import LinearMixedResults

__version__ = "0.1.0"

__all__ = ["LinearMixedModel", "LinearMixedResults", "compare", "lmer", "load", "restore"]
