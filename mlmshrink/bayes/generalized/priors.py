"""The priors of a generalized model. The defaults are proper, and ignore units and codings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.bayes.priors import CovariancePriors, SdPrior, by_parameter, normal_rows
from mlmshrink.effects.parameters import apart_from
from mlmshrink.engine.families.shapes import Shape
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.starts import informative_responses
from mlmshrink.fitting.prepared import Prepared

# On the scale of a link, the usual reach of an effect and of an intercept (Gelman et al. 2008).
_EFFECT, _INTERCEPT = 2.5, 5.0


class GeneralizedPriors(NamedTuple):
    """Independent priors.

    Attributes
    ----------
    rows
        Rows (c, m), which say that c'a - m is standard normal for the auxiliary parameters a.
    shapes
        Those of the reported values of the shapes that are not among the coefficients.
    """

    rows: Floats
    covariance: CovariancePriors
    shapes: list[SdPrior]


@dataclass(frozen=True)
class _LogNormal:
    median: float

    def __call__(self, value: Floats) -> Floats:
        return -((np.log(value / self.median) / _EFFECT) ** 2) / 2 - np.log(value)


def generalized_priors(
    fit: Prepared, model: Model, prior: Mapping[str, Any] | None
) -> GeneralizedPriors:
    """Complete the user's priors, which are keyed by parameter or by kind."""
    parameters, outcome = model.parameters, model.outcome
    distribution, names = outcome.response.distribution, fit.coefficient_names
    shapes = {apart_from(names, shape.name): shape for shape in parameters.unlisted}
    given = by_parameter(fit, prior, list(shapes))
    starts = distribution.starts(informative_responses(model))
    typical = dict(zip(distribution.shapes, starts[0], strict=True))
    # The response's own sd is already more than any effect can be.
    reach = outcome.unit if distribution.link_name == "identity" else _EFFECT
    scales = np.where(model.refill.channels == 0, reach, _EFFECT)

    default, own = _default_rows(model, reach, typical), normal_rows(names, given)
    contrasts = parameters.listed @ parameters.to_user
    # The other coefficients keep their joint default, whatever is said of these.
    others = contrasts[[name not in given for name in names]] @ np.linalg.pinv(default[:, :-1])
    kept = np.linalg.qr(others.T)[0].T @ default
    return GeneralizedPriors(
        np.r_[kept, np.c_[own[:, :-1] @ contrasts, own[:, -1]]],
        CovariancePriors.of(fit, given, scales),
        [_shape_prior(name, shape, given, typical[shape]) for name, shape in shapes.items()],
    )


def _shape_prior(name: str, shape: Shape, given: dict[str, Any], typical: float) -> SdPrior:
    chosen = SdPrior.of(name, given[name]) if name in given else SdPrior(_LogNormal(abs(typical)))
    least, most = np.sort(shape.shown(np.array([0 if shape.bounded else -np.inf, np.inf])))
    lowest, highest = max(chosen.lowest, least), min(chosen.highest, most)
    if lowest >= highest:
        raise ValueError(f"The prior of {name} must allow values between {least:g} and {most:g}.")
    return SdPrior(chosen.log_density, lowest, highest)


def _default_rows(model: Model, reach: float, typical: dict[Shape, float]) -> Floats:
    """One for each gap between cut points, each listed shape, and each coefficient."""
    parameters, outcome = model.parameters, model.outcome
    distribution, each = outcome.response.distribution, np.eye(parameters.size + 1)
    rows = [each[parameters.places["gaps"]] / _EFFECT]
    for shape in (shape for shape in outcome.response.shapes if shape.listed):
        rows.append((each[parameters.places[shape.name]] + typical[shape] * each[-1]) / _INTERCEPT)

    used = (outcome.y[0] != 0) | (not outcome.response.hurdle)
    guess = distribution.first_guess(outcome.y[0, used], outcome.trials[used])
    centres = {"mean": float(np.average(guess, weights=outcome.weights[used])), "zero": 0.0}
    if "dispersion" in model.formulas:
        centres["dispersion"] = np.log(abs(typical[distribution.shapes[0]]))
    for role, (matrix, offset) in model.formulas.items():
        scale = reach / _EFFECT if role == "mean" else 1.0
        own = _formula_rows(matrix, centres[role] - float(np.mean(offset)), outcome.weights) / scale
        rows.append(own @ np.r_[each[parameters.places[role]], each[-1:]])
    return np.vstack(rows)


def _formula_rows(matrix: Floats, centre: float, weights: Floats) -> Floats:
    """The predictor's mean is normal, and so is its sd along each orthogonal contrast of rows."""
    shares = weights / weights.sum()
    means = matrix @ shares
    spread = np.pad((matrix.T - means) * shares[:, None] ** 0.5, ((0, 0), (0, 1)))
    stacked = np.vstack([spread / _EFFECT, np.r_[means, centre] / _INTERCEPT])
    return np.asarray(np.linalg.qr(stacked, mode="r"))[: len(matrix)]
