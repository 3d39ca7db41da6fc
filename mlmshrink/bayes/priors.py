"""The priors of a linear mixed model: the user's, and defaults that ignore units and origins."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import stats

from mlmshrink.arrays import Floats
from mlmshrink.effects.parameters import Component, apart_from, components
from mlmshrink.engine.rows.problem import Spread
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.reduce import constant_columns
from mlmshrink.notices import examples


@dataclass(frozen=True)
class LKJ:
    """The prior of a correlation matrix R whose density is proportional to ``det(R)^(eta - 1)``.

    ``eta=1`` is uniform over such matrices, and larger values favour weak correlations.
    """

    eta: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.eta, Real) and 0 < self.eta < np.inf):
            raise ValueError(f"LKJ's eta must be a positive number, not {self.eta!r:.60}.")


class SdPrior(NamedTuple):
    """A standard deviation's log density, up to a constant, and where it is positive."""

    log_density: Callable[[Floats], Floats]
    lowest: float = 0.0
    highest: float = np.inf

    @classmethod
    def half_t(cls, scale: float) -> "SdPrior":
        """The default: half of a Student's t with three degrees of freedom."""
        return cls(_HalfT(scale))

    @classmethod
    def of(cls, name: str, given: Any) -> "SdPrior":
        """A frozen SciPy distribution, cut off at zero."""
        if not isinstance(getattr(given, "dist", None), stats.rv_continuous):
            raise ValueError(
                f"The prior of {name} must be a frozen continuous SciPy distribution, "
                f"such as stats.halfnorm(scale=10), not {given!r:.60}."
            )
        lowest, highest = given.support()
        if np.ndim(highest) or not highest > 0:
            raise ValueError(
                f"The prior of {name} must be one distribution that allows positive values. "
                "Check its arguments."
            )
        return cls(given.logpdf, max(float(lowest), 0.0), float(highest))


@dataclass(frozen=True)
class _HalfT:
    """SciPy's own takes longer to call than a small batch takes to evaluate."""

    scale: float

    def __call__(self, sd: Floats) -> Floats:
        return -2 * np.log1p((sd / self.scale) ** 2 / 3)


@dataclass(frozen=True)
class Priors:
    """Independent priors.

    Attributes
    ----------
    fixed
        A row (c, m) for each normal prior, which says that c'β - m is standard normal.
    sds
        For each of the K columns, and then for σ unless it is known.
    etas
        The LKJ parameter of each column's block.
    to_working
        Takes the effects that ``sds`` and ``etas`` are about to those of the working columns.
    sigma
        That of σ, which the sds of other strata have too.
    lone, residual_eta
        The log density that was given for the one parameter of the residuals' correlation, if any,
        and the LKJ parameter of an unstructured one.
    """

    fixed: Floats
    sds: list[SdPrior]
    etas: Floats
    to_working: Floats
    sigma: SdPrior
    lone: Callable[[Floats], Floats] | None
    residual_eta: float


class CovariancePriors(NamedTuple):
    """Those of the K columns. The fields are as in `Priors`."""

    sds: list[SdPrior]
    etas: Floats
    to_working: Floats

    @classmethod
    def of(cls, model: Prepared, given: dict[str, Any], scales: Floats | float) -> Self:
        """The user's, and defaults under which each column's effects are of about these sizes."""
        problem, layout, spread = model.problem, model.problem.layout, _spread(model)
        constant = constant_columns(model.design)[: layout.n_columns]
        to_working = np.linalg.inv(problem.random_map)
        means = spread.random_means @ to_working
        # Column j is the j-th predictor less its mean, where its block has the columns for that.
        centring = np.eye(len(means)) - np.outer(constant, means * ~constant) * layout.in_block
        centred, left = to_working @ centring, means @ centring
        variances = (problem.mean_squares @ centred * centred).sum(axis=0) - left**2
        # A column of one value has only rounding error for a variance, and is an intercept too.
        units = np.where(variances > 1e-13 * left**2, np.sqrt(np.abs(variances)), np.abs(means))

        sds = [SdPrior.half_t(scale) for scale in scales / np.where(constant, 1, units)]
        etas, shapes = np.ones(layout.n_columns), dict[int, LKJ]()
        for name, _, _, (i, j) in (c for c in _listed(model) if c.name in given):
            block = next(block for block in layout.blocks if i < block.stop)
            if i == j:
                sds[i] = SdPrior.of(name, given[name])
            elif not isinstance(given[name], LKJ):
                raise ValueError(f"The prior of {name} must be an mlm.bayes.LKJ(eta).")
            elif shapes.setdefault(block.start, given[name]) != given[name]:
                raise ValueError(f"{name} shares one LKJ prior with its term's other correlations.")
            else:
                etas[block] = given[name].eta
            if i == j and constant[i]:
                # A prior on an intercept is about the intercept that is reported.
                centred[:, block] = to_working[:, block]
        return cls(sds, etas, centred)


def priors(model: Prepared, prior: Mapping[str, Any] | None) -> Priors:
    """Complete the user's priors, which are keyed by parameter or by kind."""
    sigma, unknown = apart_from(model.coefficient_names, "sigma"), model.known_scale is None
    given = by_parameter(model, prior, [sigma] * unknown)
    spread = _spread(model)
    sds, etas, centred = CovariancePriors.of(model, given, spread.response_sd)
    of_sigma = SdPrior.half_t(spread.response_sd * spread.mean_weight**0.5)
    of_sigma = SdPrior.of(sigma, given[sigma]) if sigma in given else of_sigma
    sds += [of_sigma] * unknown
    residual = _of_correlation(
        {name: given[name] for name in _correlation_names(model) if name in given}
    )
    return Priors(normal_rows(model.names, given), sds, etas, centred, of_sigma, *residual)


def _spread(model: Prepared) -> Spread:
    if model.problem.spread is None:
        raise ValueError(
            "This fit was saved without its rows by a release that did not keep what the default "
            "priors need. Fit it again."
        )
    return model.problem.spread


def _listed(model: Prepared) -> list[Component]:
    names = model.coefficient_names
    return [c._replace(name=apart_from(names, c.name)) for c in components(model)]


def _correlation_names(model: Prepared) -> list[str]:
    """The parameters of the residuals' correlation that can be given a prior."""
    names = model.design.residuals.parameters
    return [apart_from(model.names, n) for n in names if len(names) == 1 or n.startswith("cor(")]


def _of_correlation(given: dict[str, Any]) -> tuple[Callable[[Floats], Floats] | None, float]:
    if not given:
        return None, 1.0
    name, first = next(iter(given.items()))
    if name.startswith("cor("):
        if not isinstance(first, LKJ) or any(other != first for other in given.values()):
            raise ValueError(
                f"{name} shares one mlm.bayes.LKJ(eta) with the other visits' correlations."
            )
        return None, first.eta
    if not isinstance(getattr(first, "dist", None), stats.rv_continuous):
        raise ValueError(
            f"The prior of {name} must be a frozen continuous SciPy distribution, such as "
            f"stats.beta(2, 2), not {first!r:.60}."
        )
    return first.logpdf, 1.0


def by_parameter(
    model: Prepared, prior: Mapping[str, Any] | None, others: list[str]
) -> dict[str, Any]:
    """The user's priors by name. ``others`` are the parameters that are each of their own kind."""
    if not isinstance(prior := {} if prior is None else prior, Mapping):
        raise ValueError(
            "prior must be a dict from parameters' names to distributions, "
            "such as {'sigma': stats.halfnorm(scale=10)}."
        )
    kinds = dict.fromkeys(names := model.coefficient_names, "fixed")
    kinds |= {c.name: c.name.partition("(")[0] for c in _listed(model)}
    kinds |= {name: name.partition("(")[0] for name in _correlation_names(model)}
    kinds |= {name: name for name in others}
    kinds = {name: apart_from(names, kind) for name, kind in kinds.items()}
    if unknown := [key for key in prior if key not in kinds and key not in kinds.values()]:
        raise ValueError(
            f"prior has the key {unknown[0]!r}, which is not a parameter of this model. Choose "
            f"from {examples(kinds, 20)}, or for all of one kind from "
            f"{examples(sorted(set(kinds.values()) - set(others)))}."
        )
    by_kind = {name: prior[kind] for name, kind in kinds.items() if kind in prior}
    return by_kind | {name: prior[name] for name in kinds if name in prior}


def normal_rows(names: list[str], given: dict[str, Any]) -> Floats:
    """A row (c, m) for each coefficient that has a prior, as in `Priors`."""
    rows = []
    for unit, name in zip(np.eye(len(names)), names, strict=True):
        if name in given:
            normal = getattr(getattr(given[name], "dist", None), "name", None) == "norm"
            mean, sd = (given[name].mean(), given[name].std()) if normal else (np.nan, np.nan)
            if np.ndim(mean) or not np.isfinite(mean + sd):
                raise ValueError(
                    f"The prior of the fixed effect {name!r} must be one normal distribution, "
                    "such as stats.norm(0, 10). Leave it out for the default."
                    + f" The variance parameters of that name are {apart_from(names, name)!r}."
                    * (name in ("sigma", "sd", "cor"))
                )
            rows.append(np.append(unit, mean) / sd)
    return np.reshape(rows, (-1, len(names) + 1))
