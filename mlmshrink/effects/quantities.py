"""What a generalized model can say of a row, and how that moves with the model's parameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.families.distribution import At
from mlmshrink.engine.families.links import LINKS, Link
from mlmshrink.engine.generalized.solution import GeneralizedSolution
from mlmshrink.fitting.family import IDENTITY
from mlmshrink.fitting.generalized import GeneralizedFit

# By role, each formula's predictor for some rows.
Predictors = Mapping[str, Floats]

_WHICH = ("mean", "linear", "conditional", "zero", "dispersion")
_STEP = 1e-5


class Slopes(NamedTuple):
    """A quantity's derivatives in each formula's predictor, and in the parameters without one.

    Each is columns × rows, and ``shapes`` has the auxiliary parameters along a first axis.
    """

    roles: Mapping[str, Floats]
    shapes: Floats


class Quantity(NamedTuple):
    """A function of a row's parameters. It has one column, or one for each category.

    Attributes
    ----------
    link
        To the scale on which its errors are nearly normal.
    role
        The formula whose predictor is its value on that scale, if there is one.
    """

    solution: GeneralizedSolution
    function: Callable[[At], Floats]
    link: Link
    role: str | None = None

    def _at(self, predictors: Predictors, shift: Floats | float = 0.0) -> At:
        batch = {role: np.atleast_2d(values) for role, values in predictors.items()}
        return self.solution.parameters.at(self.solution.auxiliary[None] + shift, batch)

    @np.errstate(all="ignore")
    def values(self, predictors: Predictors, shift: Floats | float = 0.0) -> Floats:
        """Columns × the predictors' shape. ``shift`` is added to the auxiliary parameters."""
        found, shape = self.function(at := self._at(predictors, shift)), predictors["mean"].shape
        found = found + np.zeros(at.eta.shape)
        return found.reshape(found.shape[0] if found.ndim == 3 else 1, *shape)

    @np.errstate(all="ignore")
    def linked(self, predictors: Predictors) -> Floats:
        """The same on the link's scale, where a predictor keeps the digits that a mean loses."""
        if self.role is not None:
            return predictors[self.role][None]
        return self.link.of_mean(self.values(predictors))

    @np.errstate(all="ignore")
    def slopes(self, predictors: Predictors) -> Slopes:
        """Those of the `values`, by central differences."""
        parameters, roles = self.solution.parameters, {}
        for role, eta in predictors.items():
            step = _STEP * np.maximum(np.abs(np.nan_to_num(eta, posinf=0, neginf=0)), 1)
            low, high = (self.values({**predictors, role: eta + s}) for s in (-step, step))
            roles[role] = (high - low) / (2 * step)
        shapes = np.zeros((min(parameters.places[r].start for r in predictors), *low.shape))
        for out, step in zip(shapes, _STEP * np.eye(len(shapes), parameters.size), strict=True):
            out[:] = (self.values(predictors, step) - self.values(predictors, -step)) / (2 * _STEP)
        return Slopes(roles, shapes)

    @np.errstate(all="ignore")
    def linked_slopes(self, predictors: Predictors) -> Slopes:
        """Those of `linked`."""
        if self.role is not None:
            ones = np.ones((1, len(predictors["mean"])))
            return Slopes({self.role: ones}, np.zeros((0, *ones.shape)))
        (roles, shapes), steepness = (
            self.slopes(predictors),
            self.link.slope(self.linked(predictors)),
        )
        return Slopes({role: each / steepness for role, each in roles.items()}, shapes / steepness)


def quantity_of(fit: GeneralizedFit, which: Any) -> Quantity:
    """The one that ``predict`` knows by this name."""
    if not isinstance(which, str) or which not in _WHICH:
        raise ValueError(
            "which must be 'mean', for the response's scale, 'linear', for the link's, or one of "
            f"{_WHICH[2:]}, not {which!r:.60}."
        )
    family, solution = fit.family, fit.solution
    distribution = family.model.distribution
    if which == "linear":
        return Quantity(solution, lambda at: at.eta, IDENTITY, "mean")
    if which == "zero":
        if "zero" not in family.formulas:
            raise ValueError("which='zero' needs a model with extra zeros, such as zero='~ 1'.")
        return Quantity(solution, lambda at: at.extra, LINKS["logit"], "zero")
    if which == "dispersion":
        return _dispersion(fit)
    if family.categories:
        return Quantity(solution, distribution.probabilities, LINKS["logit"])
    if which == "mean" and "zero" in family.formulas:
        return Quantity(solution, family.model.mean, family.link)
    if distribution.mean_is_link:
        return Quantity(solution, distribution.mean, family.link, "mean")
    return Quantity(solution, distribution.mean, family.link.stretched(1, -distribution.least_mean))


def mean_response(fit: GeneralizedFit) -> Quantity:
    """The mean in one column. That of ordered categories is the mean of their scores."""
    if not fit.family.categories:
        return quantity_of(fit, "mean")
    chances, scores = fit.family.model.distribution.probabilities, fit.scores
    return Quantity(fit.solution, lambda at: np.tensordot(scores, chances(at), 1), IDENTITY)


def gradient_of(fit: GeneralizedFit, fixed: Mapping[str, Floats], shapes: Floats) -> Floats:
    """Auxiliary parameters × estimates, from some formulas' working columns and the shapes."""
    parameters = fit.solution.parameters
    gradient = np.zeros((parameters.size, shapes.shape[1]))
    gradient[: len(shapes)] = np.nan_to_num(shapes, posinf=0, neginf=0)
    for role, columns in fixed.items():
        gradient[parameters.places[role]] = columns
    return gradient


def in_coefficients(fit: GeneralizedFit, gradient: Floats) -> Floats:
    """The same as a row for each estimate, over the reported coefficients and then unit errors.

    A shape that is not among the coefficients moves with them, and has an error of its own too.
    """
    parameters, root = fit.solution.parameters, fit.solution.coefficients.cov_root
    places = [parameters.places[shape.name].start for shape in parameters.unlisted]
    listed = np.r_[parameters.listed @ parameters.to_user, np.eye(parameters.size)[places]]
    rows, shapes = np.split(np.linalg.solve(listed.T, gradient).T, [root.shape[1]], axis=1)
    sizes, errors = (
        np.linalg.norm(root, axis=0) + 1e-300,
        fit.solution.estimates.cov_root[:, places],
    )
    slopes = np.linalg.lstsq(root / sizes, errors, rcond=1e-10)[0] / sizes[:, None]
    return np.c_[rows + shapes @ slopes.T, shapes @ (errors - root @ slopes).T]


def _dispersion(fit: GeneralizedFit) -> Quantity:
    if not (shapes := fit.family.kind.shapes):
        raise ValueError(f"The {fit.family.name} family has no dispersion.")
    if "dispersion" in fit.family.formulas:
        return Quantity(fit.solution, lambda at: np.exp(at.dispersion), LINKS["log"], "dispersion")
    shown, symbol = shapes[0].shown_value, shapes[0].symbol
    return Quantity(fit.solution, lambda at: shown(getattr(at, symbol)), LINKS["log"])
