"""From a generalized model's rows to its solution."""

import numpy as np

from mlmshrink.engine.generalized.accuracy import accurate, integral_of
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.point import Rule
from mlmshrink.engine.generalized.search import search
from mlmshrink.engine.generalized.separation import find_separation, limiting_model
from mlmshrink.engine.generalized.solution import GeneralizedSolution
from mlmshrink.engine.generalized.starts import variance_starts
from mlmshrink.engine.optimiser.minimise import Report
from mlmshrink.engine.rows.problem import Problem


# A trial point may overflow. It then has a NaN criterion and is rejected.
@np.errstate(all="ignore")
def fit_model(
    problem: Problem, model: Model, rule: Rule | None, report: Report = lambda _: None
) -> GeneralizedSolution:
    """The optimum and its standard errors. Without a rule, that of the likelihood itself."""
    starts, separated = variance_starts(problem, model), find_separation(model)
    integral = integral_of(model, rule or Rule())
    found = search(limiting_model(model, separated), integral, starts, report)
    if rule is None:
        found = accurate(found, starts, report)
    return GeneralizedSolution.of(problem, model, found, separated)
