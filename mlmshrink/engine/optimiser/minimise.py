"""Newton's method on the cone of covariances, with backtracking, for a batch of starts at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.optimiser.paths import Paths, Step

MAX_ITERATIONS = 200
# Criteria closer than this are taken to be one optimum.
SAME_CRITERION = 1e-6

Report = Callable[[float], None]


class Pace(NamedTuple):
    """When an objective's search may stop early, and when it needs help.

    Attributes
    ----------
    small_gain, leftover
        A step that gains under the first is the last if, at the rate so far, it leaves less than
        the second. No gradient then confirms it.
    patience, slow
        After so many iterations, a gain that shrinks more slowly calls for the observed Hessian.
    """

    small_gain: float
    leftover: float
    patience: int
    slow: float


class Objective(Protocol):
    """Minus twice a log-likelihood, as one search sees it: of Λ and any auxiliary parameters.

    Attributes
    ----------
    paths
        The search's members, which begin at their starts.
    one_response
        Whether all members have the same response, and so compete.
    """

    paths: Paths
    pace: Pace
    one_response: bool

    def step(self, members: Ints) -> tuple[Step, Floats]:
        """Newton's step from some members' trials, and how far each value may be off."""

    def accept(self, members: Ints, better: Flags) -> None:
        """Learn which of those trials the search has moved to."""

    def observed_steps(self, members: Ints) -> None:
        """Aim some members at the better points, if any, that the observed Hessian leads to."""


@dataclass(frozen=True)
class Optimum:
    """The estimate of Λ in the working basis, and the evidence for it.

    Attributes
    ----------
    lambdas, zero
        The K × K matrix, with small stand-ins in the columns that ``zero`` marks.
    gain
        The fall in the criterion that the last Newton step predicted.
    """

    lambdas: Floats
    zero: Flags
    converged: bool
    gain: float
    iterations: int

    @property
    def exact(self) -> Floats:
        """Λ with its zeros."""
        return self.lambdas * ~self.zero


class Descent(NamedTuple):
    """Where each member of a batch ended, one step beyond the last point that was evaluated.

    Attributes
    ----------
    lambdas, zero
        Λ, and which of its columns stand for a zero variance.
    value, gain
        The criterion at the last evaluated point, and the fall predicted from there.
    """

    lambdas: Floats
    zero: Flags
    auxiliary: Floats
    value: Floats
    gain: Floats
    converged: Flags
    iterations: Ints

    @property
    def exact(self) -> Floats:
        """Each Λ with its zeros."""
        return self.lambdas * ~self.zero[:, None]

    def optimum(self, member: int) -> Optimum:
        """Where one member ended."""
        evidence = self.converged.item(member), self.gain.item(member), self.iterations.item(member)
        return Optimum(self.lambdas[member], self.zero[member], *evidence)

    def members(self, chosen: Ints) -> "Descent":
        """A copy of some members."""
        return Descent._make([field.take(chosen, 0) for field in self])

    def put(self, chosen: Ints, other: "Descent") -> None:
        """Replace some members by all of another descent's."""
        for field, new in zip(self, other, strict=True):
            field[chosen] = new

    def best(self, runs: int = 1) -> Ints:
        """The best member of each run. Among those at one optimum, it is one that knows it."""
        values = (self.value + SAME_CRITERION * ~self.converged).reshape(runs, -1)
        return values.argmin(axis=1) + np.arange(0, values.size, values.shape[1])


def minimise(
    objective: Objective, report: Report | None = None, to_beat: Floats | float = np.inf
) -> Descent:
    """Minimise from each start, reporting the best value after each iteration.

    If all share one response, a member is given up once it is clear that it will not beat the
    best one, or ``to_beat``. With an array of those, that holds within each run of members.
    """
    paths, pace = objective.paths, objective.pace
    active, iterations = np.arange(len(paths.lambdas)), np.zeros(len(paths.lambdas), int)
    if not isinstance(to_beat, np.ndarray):
        to_beat = np.array([to_beat] * (1 if objective.one_response else len(active)))
    for iteration in range(1, MAX_ITERATIONS + 1):
        objective.accept(active, paths.judge(active, *objective.step(active)))
        iterations[active] = iteration
        if report is not None:
            report(min(paths.step.value.tolist() + to_beat.tolist()))
        paths.settle(pace.small_gain, pace.leftover, to_beat, iteration == MAX_ITERATIONS)
        if iteration >= pace.patience and len(slow := paths.crawling(pace.slow).nonzero()[0]):
            objective.observed_steps(slow)
        paths.advance()
        if not len(active := paths.searching.nonzero()[0]):
            break
    evidence = paths.step.value, paths.step.gain, paths.converged, iterations
    return Descent(paths.lambdas, paths.zero, paths.auxiliary, *evidence)
