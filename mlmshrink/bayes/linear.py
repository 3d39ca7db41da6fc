"""The draws of a linear model. Its random effects are made in batches when they are asked for."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.bayes.marginal import Marginal
from mlmshrink.bayes.priors import priors
from mlmshrink.bayes.sample import Batch, Predictors, Sample
from mlmshrink.bayes.sampler.chains import run_chains
from mlmshrink.bayes.structured import StructuredMarginal
from mlmshrink.effects.parameters import parameter_table
from mlmshrink.effects.predict import Target
from mlmshrink.fitting.state import Fitted
from mlmshrink.fitting.structured import StructuredFit


class LinearSample(Sample):
    """The variances, the standardised errors of β and a seed determine the random effects."""

    def __init__(
        self, fit: Fitted, draws: int, chains: int, prior: Mapping[str, Any] | None,
        generator: np.random.Generator,
    ) -> None:  # fmt: skip
        with np.errstate(all="ignore"):
            chosen = priors(fit, prior)
            self._marginal = marginal = (
                StructuredMarginal(fit, chosen)
                if isinstance(fit, StructuredFit)
                else Marginal(fit, chosen)
            )
        self._positions, carried, self.diverged = run_chains(marginal, draws, chains, generator)
        beta, self._errors = np.hsplit(carried, 2)
        self.fit, self.coefficients, self.batch_size = fit, {"mean": beta}, marginal.batch_size
        self.roots, self._scales = marginal.variances(self._positions)
        self._seed = int(generator.integers(2**62))

    def table(self) -> pd.DataFrame:  # noqa: D102
        roots, beta = self.fit.problem.random_map @ self.roots, self.coefficients["mean"]
        residual = self._marginal.residual_params(self._positions)
        return parameter_table(self.fit, beta, roots, self._scales, residual)

    def batch(self, numbers: Ints) -> Batch:  # noqa: D102
        problem, point = self.fit.problem, self._marginal.conditional(self._positions[numbers])
        standard = point.solver.draws(self._normal(numbers))[:, 0]
        standard += point.modes
        standard -= (self._errors[numbers, None] @ point.loadings[:, :-1])[:, 0]
        roots = problem.random_map @ self.roots[numbers]
        effects = problem.layout.to_levels(problem.layout.multiply(roots, standard))
        return Batch(numbers, roots, effects, lambda: point.solver)

    def _normal(self, numbers: Ints) -> Floats:
        """Each draw has its own stretch of one stream, so a subset repeats what the whole has."""
        values = np.empty((len(numbers), 1, self.fit.problem.layout.n_effects))
        bits = np.random.PCG64DXSM(self._seed)
        generator, origin = np.random.Generator(bits), bits.state
        for out, number in zip(values, numbers.tolist(), strict=True):
            bits.state = origin
            bits.advance(number * 0x9E3779B97F4A7C15)
            generator.standard_normal(out=out)
        return values

    def residual_variances(self, strata: Ints | None) -> Floats:  # noqa: D102
        return self._scales * self._marginal.inverse_weights(self._positions, strata)

    def means(self, numbers: Ints, predictors: Predictors) -> Floats:  # noqa: D102
        return predictors["mean"][None]

    def responder(  # noqa: D102
        self, target: Target, weights: Any, generator: np.random.Generator
    ) -> Callable[[Ints, Predictors], Floats]:
        residuals = self._marginal.residuals(target, weights)

        def responses(numbers: Ints, predictors: Predictors) -> Floats:
            mean, sigma = predictors["mean"], np.sqrt(self._scales[numbers, None])
            normal = generator.standard_normal(mean.shape)
            return mean + residuals(self._positions[numbers], normal) * sigma

        return responses

    def log_likelihood(self, numbers: Ints, predictors: Predictors) -> Floats:
        """A row's normal density given the others' residuals (Bürkner, Gabry and Vehtari 2021)."""
        residuals = self.fit.observed(self.fit.rows) - predictors["mean"]
        pull, precision = self._marginal.precisions(self._positions[numbers], residuals)
        scales = self._scales[numbers, None]
        return (np.log(precision / (2 * np.pi * scales)) - pull**2 / (precision * scales)) / 2
