"""The observed responses, and their log-likelihood with its derivatives in the predictors.

Arrays run by member, then by predictor, then by row. R predictors have random effects, of J in all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.families.response import Response
from mlmshrink.engine.symbolic.expression import Expression, derivative, number, split, symbol
from mlmshrink.engine.symbolic.program import Program


class Terms(NamedTuple):
    """For each row: ℓ, the *score* dℓ/dη, and the *weight* W = -d²ℓ/dη², which is a matrix."""

    loglik: Floats
    score: Floats
    weight: Floats


def _derivatives(of: Expression, *roles: Sequence[str]) -> list[Expression]:
    """Those in one role from each list, with the last varying fastest."""
    found = []
    for chosen in product(*roles):
        found.append(of)
        for role in sorted(chosen):
            found[-1] = derivative(found[-1], role)
    return found


@cache
def _program(response: Response, wanted: str) -> Program:
    """What one of `Outcome`'s methods runs."""
    roles, random = response.roles, response.roles[: response.n_random]
    loglik, constant = split(symbol("weight") * response.log_density(), frozenset(random))
    pairs = list(product(random, random))
    match wanted:
        case "terms":
            outputs = [
                [loglik],
                _derivatives(loglik, random),
                _derivatives(-loglik, random, random),
            ]
        case "scores":
            outputs = [[loglik], _derivatives(loglik, roles)]
        case "joint" | "joint_weights":
            whole, _ = split(loglik + constant, frozenset(roles))
            outputs = [[whole], _derivatives(whole, roles)]
            if wanted == "joint_weights":
                outputs = [outputs[1], _derivatives(-whole, roles, roles)]
        case "log_likelihood":
            outputs = [[loglik + constant]]
        case "constant":
            outputs = [[constant], _derivatives(constant, roles)]
            outputs.append(_derivatives(-constant, roles, roles))
        case "slopes":
            weights = zip(pairs, _derivatives(-loglik, random, random), strict=True)
            trace = sum((symbol(pair) * weight for pair, weight in weights), number(0))
            outputs = [_derivatives(trace / 2, roles), _derivatives(loglik, roles)]
            outputs.append(_derivatives(-loglik, roles, roles))
        case _:
            outputs = [[_derivatives(loglik, *[[r]] * k)[0] for r in random] for k in (3, 4)]
    return Program([random, roles, ("y", "trials", "weight"), pairs], outputs)


@dataclass(frozen=True)
class Outcome:
    """A response's distribution, bound to its observed values.

    The methods take ``eta``, the R predictors with their random effects, and ``fixed``, all J
    without them. ℓ leaves out the terms that do not depend on ``eta``.

    Attributes
    ----------
    data
        Responses × 3 × rows, for all members of a batch or for each: the value, the trials, which
        are one where there are none, and a multiplier of the row's log-likelihood.
    """

    response: Response
    data: Floats

    @property
    def y(self) -> Floats:
        """Responses × rows."""
        return self.data[:, 0]

    @property
    def trials(self) -> Floats:
        """Each row's."""
        return self.data[0, 1]

    @property
    def weights(self) -> Floats:
        """Each row's multiplier."""
        return self.data[0, 2]

    def members(self, chosen: Ints) -> Self:
        """Some members' responses."""
        return self if len(self.data) == 1 else replace(self, data=self.data[chosen])

    def with_values(self, y: Floats | None = None, weights: Floats | None = None) -> Self:
        """The same rows with other responses × rows, or other weights."""
        parts = (
            self.y if y is None else y,
            self.trials,
            self.weights if weights is None else weights,
        )
        return replace(self, data=np.stack(np.broadcast_arrays(*parts), axis=1))

    @cached_property
    def unit(self) -> float:
        """A large change of the mean's predictor: one, unless it has the response's units."""
        return float(self.y[0].std()) if self.response.distribution.link_name == "identity" else 1.0

    @cached_property
    def magnitude(self) -> Floats:
        """The size of the terms that cancel in ℓ, to which its rounding error is proportional."""
        distribution = self.response.distribution
        sized = distribution.form != "numbers" or distribution.link_name == "identity"
        return (4 * sized / self.unit * np.abs(self.y) + self.trials) @ self.weights

    def terms(self, eta: Floats, fixed: Floats) -> Terms:
        """ℓ and its derivatives in the R predictors."""
        loglik, score, weight = _program(self.response, "terms")(eta, fixed, self.data)
        return Terms(loglik[:, 0], score, _square(weight, score))

    def scores(self, eta: Floats, fixed: Floats) -> tuple[Floats, Floats]:
        """ℓ and its scores in all J. ``eta`` may have a run of members for each of ``fixed``."""
        loglik, score = _program(self.response, "scores")(eta, fixed, self.data)
        return loglik[:, 0], score

    def joint(self, eta: Floats, fixed: Floats) -> tuple[Floats, Floats]:
        """The same with the terms that depend on any of the J."""
        loglik, score = _program(self.response, "joint")(eta, fixed, self.data)
        return loglik[:, 0], score

    def joint_weights(self, eta: Floats, fixed: Floats) -> tuple[Floats, Floats]:
        """The scores of that, and its weights in all J."""
        score, weight = _program(self.response, "joint_weights")(eta, fixed, self.data)
        return score, _square(weight, score)

    def log_likelihood(self, predictors: Floats) -> Floats:
        """Each row's, with all its constants, from all J predictors with their random effects."""
        return _program(self.response, "log_likelihood")(predictors, predictors, self.data)[0][:, 0]

    def require_distribution(self) -> None:
        """Refuse to draw responses for rows whose log-likelihoods have multipliers."""
        if (self.weights != 1).any():
            raise ValueError(
                "Weights other than whole numbers of binomial trials define no distribution to "
                "draw from. Fit again with the rows repeated, or with an exposure as an offset."
            )

    def constant(self, fixed: Floats) -> Terms:
        """What ℓ leaves out, summed over the rows, and each row's derivatives of it in all J."""
        return self._plain_constant if len(self.response.roles) == 1 else self._constant(fixed)

    @cached_property
    def _plain_constant(self) -> Terms:
        return self._constant(self.data[:, :1])

    def _constant(self, fixed: Floats) -> Terms:
        loglik, score, weight = _program(self.response, "constant")(fixed, fixed, self.data)
        return Terms(loglik[:, 0].sum(axis=1), score, _square(weight, score))

    def slopes(self, eta: Floats, fixed: Floats, spread: Floats) -> tuple[Floats, Floats, Floats]:
        """In all J: the derivatives of tr(HW) / 2, for R × R matrices H, the scores, and W."""
        flat = spread.reshape(len(spread), -1, spread.shape[-1])
        half, score, weight = _program(self.response, "slopes")(eta, fixed, self.data, flat)
        return half, score, _square(weight, score)

    def higher(self, eta: Floats, fixed: Floats) -> list[Floats]:
        """The third and the fourth derivative of ℓ in each of the R predictors."""
        return _program(self.response, "higher")(eta, fixed, self.data)


def _square(weight: Floats, score: Floats) -> Floats:
    return weight.reshape(*score.shape[:2], *score.shape[1:])
