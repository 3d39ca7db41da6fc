"""The draws of a generalized model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.bayes.generalized.coordinates import Coordinates
from mlmshrink.bayes.generalized.priors import generalized_priors
from mlmshrink.bayes.generalized.walk import walk
from mlmshrink.bayes.sample import Batch, Predictors, Sample
from mlmshrink.bayes.tally import Tally
from mlmshrink.effects.parameters import parameter_table
from mlmshrink.effects.predict import Target
from mlmshrink.effects.quantities import quantity_of
from mlmshrink.effects.rates import LevelRows, as_ratios, unpooled_means, without_empty_levels
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.modes import find_modes
from mlmshrink.engine.generalized.solution import latent_variance
from mlmshrink.fitting.generalized import GeneralizedFit
from mlmshrink.fitting.generalized_rows import model_of
from mlmshrink.formula.frame import precision_weights
from mlmshrink.formula.other_study import blank_response
from mlmshrink.limits import require_memory

# Beyond these, an sd on the scale of the link is one that the likelihood left at a limit.
_LARGEST_START, _SMALLEST_GAP = 5.0, 0.01


class GeneralizedSample(Sample):
    """The random effects are sampled with the parameters, and so must be kept."""

    fit: GeneralizedFit

    @np.errstate(all="ignore")
    def __init__(
        self, fit: GeneralizedFit, draws: int, chains: int, prior: Mapping[str, Any] | None,
        generator: np.random.Generator,
    ) -> None:  # fmt: skip
        model, count, layout = model_of(fit), draws * chains, fit.problem.layout
        what = f"Keeping {count:,} draws of {layout.n_effects:,} random effects"
        require_memory(8 * count * layout.n_effects, what, "Take fewer draws or chains.")
        coordinates = Coordinates(model, generalized_priors(fit, model, prior))
        start = _start(fit, model, coordinates)
        positions, self._effects, self.diverged, self._blocks = walk(
            model, coordinates, start, draws, chains, generator
        )
        values, self._parameters = coordinates.at(positions), model.parameters
        self.fit, self.roots, self._auxiliary = fit, values.lambdas, values.auxiliary
        self._outcome, self.batch_size = model.outcome, count // 200 + 1
        self._latent = latent_variance(model, self._auxiliary)
        own = self._auxiliary @ model.parameters.to_user.T
        self.coefficients = {role: own[:, model.parameters.places[role]] for role in model.formulas}

    def table(self) -> pd.DataFrame:  # noqa: D102
        parameters, roots = self._parameters, self.fit.problem.random_map @ self.roots
        beta = self._auxiliary @ (parameters.listed @ parameters.to_user).T
        shapes = parameters.shown(self._auxiliary)
        return parameter_table(self.fit, beta, roots, np.ones(len(self)), shapes)

    def batch(self, numbers: Ints) -> Batch:
        """The equations are the working linear model's, with the rows' mean weights."""
        problem, lambdas = self.fit.problem, self.roots[numbers]
        of_levels = problem.layout.to_levels(self._effects[numbers])
        effects = problem.layout.multiply(problem.random_map, of_levels)
        roots = problem.random_map @ lambdas
        return Batch(
            numbers, roots, effects, lambda: problem.plan.solver(self._blocks, lambdas[:1])
        )

    def residual_variances(self, strata: Ints | None) -> Floats:  # noqa: D102
        return self._latent

    @np.errstate(over="ignore")
    def means(self, numbers: Ints, predictors: Predictors) -> Floats:  # noqa: D102
        at = self._parameters.at(self._auxiliary[numbers], predictors)
        values = quantity_of(self.fit, "mean").function(at)
        return values if values.ndim == 3 else values[None]

    def responder(
        self, target: Target, weights: Any, generator: np.random.Generator
    ) -> Callable[[Ints, Predictors], Floats]:
        """New rows have the trials of their ``cbind``, or of ``weights``, or one each."""
        design, rows = self.fit.design, target.rows
        if rows is not self.fit.kept_rows:
            blank = blank_response(design, target.table, np.flatnonzero(target.complete))
            rows = replace(rows, values=rows.values | {design.response: blank})
        if weights is not None:
            rows = replace(rows, weights=precision_weights(target.table, weights)[target.complete])
        outcome = self.fit.family.outcome(design, rows)
        outcome.require_distribution()
        units = 1 if len(rows.values[design.response]) == 2 else outcome.trials

        @np.errstate(all="ignore")
        def responses(numbers: Ints, predictors: Predictors) -> Floats:
            known = {role: np.nan_to_num(values) for role, values in predictors.items()}
            at = self._parameters.at(self._auxiliary[numbers], known, outcome.trials)
            return outcome.response.draw(at, generator) / units + 0 * predictors["mean"]

        return responses

    def log_likelihood(self, numbers: Ints, predictors: Predictors) -> Floats:  # noqa: D102
        parameters, auxiliary, outcome = self._parameters, self._auxiliary[numbers], self._outcome
        shapes = {s.name: auxiliary[:, parameters.places[s.name]] for s in outcome.response.shapes}
        named = predictors | shapes
        if len(parameters.cut_map):
            cuts, y = auxiliary[:, parameters.places["gaps"]] @ parameters.cut_map.T, outcome.y[0]
            for role, place in (("lower", y - 1), ("upper", y)):
                named[role] = cuts.take(place.astype(int), axis=1, mode="clip")
        each = np.broadcast_arrays(*(named[role] for role in outcome.response.roles))
        return outcome.log_likelihood(np.stack(each, axis=1))

    def on_mean_scale(
        self, table: pd.DataFrame, factor: str, term: str, alpha: float
    ) -> pd.DataFrame:
        """An intercept becomes the mean of the level's own rows, and a slope a ratio."""
        fit, f = self.fit, self.fit.design.group_number(factor)
        if term != "Intercept":
            return as_ratios(fit, f, table)
        target, levels, columns = Target.of(fit, None, True), LevelRows(fit, f), {}
        for name, factors in (("pooled", []), ("shrunk", levels.factors)):
            tally = Tally(len(self), len(table), alpha)
            for numbers, predictors in self.predictors(target, factors, np.random.default_rng(0)):
                at = self._parameters.at(self._auxiliary[numbers], predictors)
                tally.add(levels.average(levels.quantity.function(at)))
            columns[name], columns["se"] = tally.moments()
        columns["lower"], columns["upper"] = tally.interval()
        return without_empty_levels(
            table.assign(unpooled=unpooled_means(fit, f, levels), **columns)
        )


def _start(fit: GeneralizedFit, model: Model, coordinates: Coordinates) -> tuple[Floats, Floats]:
    """The estimates as the normal priors would move them, away from any limit, and their modes."""
    solution, layout, rows = fit.solution, model.layout, coordinates.rows
    root, auxiliary = solution.estimates.cov_root, solution.auxiliary.copy()
    loads = rows[:, :-1] @ root.T
    system = np.r_[loads, np.eye(len(root))]
    misfits = np.r_[rows[:, -1] - rows[:, :-1] @ auxiliary, np.zeros(len(root))]
    moves = np.linalg.lstsq(system, misfits, rcond=1e-14)[0] @ root
    moves[coordinates.positive[layout.n_columns :] - layout.n_parameters] = 0
    auxiliary += moves
    bounded = auxiliary[: model.parameters.n_bounded]
    bounded[bounded <= 0] = _SMALLEST_GAP

    # A zero variance has no logarithm, and the posterior reaches about a level's own error.
    within = [blocks.mean(axis=2).diagonal() for blocks in fit.problem.products.within]
    units = model.units[model.refill.channels, 0] / np.sqrt(fit.problem.mean_squares.diagonal())
    least = 1 / (np.abs(np.concatenate([[], *within])) * layout.column_levels**0.5 + units**-2)
    lambdas = solution.optimum.exact
    sds = np.linalg.norm(lambdas, axis=1)
    lambdas = lambdas / np.maximum(sds / (_LARGEST_START * units), 1)[:, None]
    lambdas = np.linalg.cholesky(lambdas @ lambdas.T + np.diag(least / 2 + 1e-9 * sds**2))

    position = coordinates.position(lambdas, auxiliary)[None]
    values = coordinates.at(position)
    fixed, origin = model.fixed_part(values.auxiliary), np.zeros((1, layout.n_effects))
    modes = find_modes(model, values.lambdas, fixed, origin, 0.01).trial.u
    return position, layout.multiply(values.lambdas, modes)
