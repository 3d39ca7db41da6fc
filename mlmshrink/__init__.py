"""Multilevel models for Python, as a statsmodels extension."""

from mlmshrink import bayes
from mlmshrink.bayes.regression import ExactPosterior
from mlmshrink.formula.pedigree import Pedigree
from mlmshrink.formula.structures import (
    AR1,
    CompoundSymmetry,
    Exponential,
    KnownCovariance,
    Toeplitz,
    Unstructured,
)
from mlmshrink.inference.bootstrap import Bootstrap
from mlmshrink.inference.intervals import Prediction
from mlmshrink.inference.mean_intervals import MeanPrediction
from mlmshrink.inference.profile import Profile
from mlmshrink.keywords import explain_methods
from mlmshrink.many.tables import ManyResults
from mlmshrink.models.comparison import compare
from mlmshrink.models.forest import plot_coefficients
from mlmshrink.models.generalized import GeneralizedMixedModel, glmer
from mlmshrink.models.generalized_results import GeneralizedMixedResults
from mlmshrink.models.linear import LinearMixedModel, lmer
from mlmshrink.models.linear_results import LinearMixedResults
from mlmshrink.models.loading import load, restore
from mlmshrink.models.many import lmer_many
from mlmshrink.models.planning import plot_power, power
from mlmshrink.models.report import Summary
from mlmshrink.models.results import MixedResults
from mlmshrink.models.table import table
from mlmshrink.models.table_layout import ModelTable

__version__ = "0.2.0"

__all__ = [
    "AR1",
    "CompoundSymmetry",
    "Exponential",
    "GeneralizedMixedModel",
    "GeneralizedMixedResults",
    "KnownCovariance",
    "LinearMixedModel",
    "LinearMixedResults",
    "ManyResults",
    "MixedResults",
    "Pedigree",
    "Toeplitz",
    "Unstructured",
    "bayes",
    "compare",
    "glmer",
    "lmer",
    "lmer_many",
    "load",
    "plot_coefficients",
    "plot_power",
    "power",
    "restore",
    "table",
]

explain_methods(
    AR1, CompoundSymmetry, Exponential, KnownCovariance, Pedigree, Toeplitz, Unstructured,
    LinearMixedModel, GeneralizedMixedModel, LinearMixedResults, GeneralizedMixedResults,
    ManyResults, Summary, ModelTable, Profile, Bootstrap, Prediction, MeanPrediction,
    bayes.LKJ, bayes.ConjugateResults, bayes.Posterior, ExactPosterior,
)  # fmt: skip
