"""Warming the walkers up, and collecting their draws."""

import math
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats
from mlmshrink.bayes.generalized.approximation import Approximation
from mlmshrink.bayes.generalized.coordinates import Coordinates
from mlmshrink.bayes.sampler.hamiltonian import acceptance
from mlmshrink.bayes.sampler.state import State
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.rows.crossproducts import Blocks
from mlmshrink.progress import progress

# The iterations between two fits of the approximation. The last ones tune only the step.
_WINDOWS, _LAST_WINDOW, _SETTLING, _MOST_REPEATS = (8, 12, 25), 15, 5, 12
# Points for the mean weights, and what a call costs in rows.
_POINTS, _ROWS_PER_CALL = 60, 12_000
# A step's three stages, which keep a normal density's energy far better than three leapfrogs do
# (Blanes, Casas and Sanz-Serna 2014). The last kick is shared with the next step.
_DRIFTS, _KICKS = (0.296195, 0.40761, 0.296195), (0.38112, 0.38112, 0.23776)
# A quarter of an orbit makes a normal draw independent, and tails need a little more.
_TURN = 1.8
# A trajectory with less than this chance is tried again, in steps that are so many times shorter.
_FAILED, _FINER = 1e-6, 5
_ACCEPTANCE, _MOST_STEPS, _LONGEST_STRIDE = 0.85, 40, 8


class Walked(NamedTuple):
    """Draws, chain after chain: the coordinates, the effects, and which followed a divergence."""

    positions: Floats
    effects: Floats
    diverged: Flags
    blocks: Blocks


class _Walk:
    """The walkers, and what they have in common: the approximation, the step and the duration."""

    def __init__(
        self, model: Model, coordinates: Coordinates, start: tuple[Floats, Floats], count: int,
        generator: np.random.Generator,
    ) -> None:  # fmt: skip
        self._model, self._coordinates, self._generator = model, coordinates, generator
        self.normal = Approximation(model, coordinates, [start])
        centre = self.normal.joint.start(*(part.repeat(count, axis=0) for part in start))
        if not np.isfinite(centre.log_density).all():
            raise ValueError("The posterior is zero wherever it was tried. Widen the priors.")
        # They start apart, but not beyond a cliff that the approximation does not know of.
        self.state, waiting = centre, np.ones(count, bool)
        moves = self.normal.draw(count, generator)
        lowest = centre.log_density - moves.shape[1] - 10
        for share in (1, 0.3, 0.1):
            moved = self.normal.joint.at(centre.position + share * moves)
            self.state = moved.where(waiting & (moved.log_density > lowest), self.state)
            waiting &= moved.log_density <= lowest
        self.stride = 1
        self.step, self.duration = min(6 * moves.shape[1] ** -0.25, _TURN), _TURN

    def advance(self, *, retry: bool = True) -> tuple[Floats, Flags]:
        """One transition. Returns the chances of accepting its first try, and where it diverged."""
        start, generator = self.state, self._generator
        count, duration = len(start.position), self.duration * generator.uniform(0.7, 1.3)
        steps = min(math.ceil(duration / self.step), _MOST_STEPS)
        # Steps of many lengths keep a trajectory from returning to where it began.
        sizes = generator.uniform(0.1, 1.7, (count, 1)) ** 0.4
        sizes *= min(self.step, 1.1 * duration / steps)
        velocity = self.normal.draw(count, generator)
        end, _, gain = self._trajectory(start, velocity, sizes, steps)
        chances, diverged = acceptance(gain)
        accepted = generator.random(count) < chances
        self.state = end.where(accepted, start)
        if retry and (again := ~accepted & (chances < _FAILED)).any():
            own = State(*(field[again] for field in start))
            moved, diverged[again] = self._retry(
                own, velocity[again], sizes[again], steps, chances[again]
            )
            for field, values in zip(self.state, moved, strict=True):
                field[again] = values
        return chances, diverged

    def _retry(
        self, start: State, velocity: Floats, sizes: Floats, steps: int, first: Floats
    ) -> tuple[State, Flags]:
        """Cross a narrow part in short steps, by delayed rejection (Modi et al. 2024).

        To be reversible, the long steps must fail on the way back too.
        """
        end, velocity, gain = self._trajectory(start, velocity, sizes / _FINER, steps * _FINER)
        back, _ = acceptance(self._trajectory(end, -velocity, sizes, steps)[2])
        chances, diverged = acceptance(gain + np.log((1 - back * (back < _FAILED)) / (1 - first)))
        accepted = (back < _FAILED) & (self._generator.random(len(gain)) < chances)
        return end.where(accepted, start), diverged

    def _trajectory(
        self, start: State, velocity: Floats, sizes: Floats, steps: int
    ) -> tuple[State, Floats, Floats]:
        """Its end, the velocity there, and the fall in energy."""
        drifts, kicks = np.tile(_DRIFTS, steps), np.tile(_KICKS, steps)
        end, velocity, kinetic = start, velocity.copy(), np.zeros(len(sizes))
        for stage, share in enumerate([kicks[-1] / 2, *kicks[:-1], kicks[-1] / 2]):
            if stage:
                moved = end.position + sizes * drifts[stage - 1] * velocity
                end = self.normal.joint.at(moved, density=stage == len(drifts))
            # The work of each kick adds up to the change of energy, with no need of the mass.
            kick = end.gradient * (sizes * share)
            kinetic += np.vecdot(kick, velocity) / 2
            velocity += self.normal.times(kick)
            kinetic += np.vecdot(kick, velocity) / 2
        return end, velocity, end.log_density - start.log_density - kinetic

    def tune(self, iterations: int, *, last: bool = False) -> bool:
        """Adapt the step, and then the approximation. Returns whether the walkers had settled."""
        size, count, logs = self._coordinates.size, len(self.state.position), []
        positions, gradients, moved = [], [], np.zeros(count)
        points: list[tuple[Floats, Floats]] = []
        for iteration in range(iterations):
            chances, _ = self.advance(retry=False)
            error = chances.mean() - _ACCEPTANCE
            self.step *= math.exp(2 * error / (iteration + 2) ** 0.6)
            self.step = min(self.step, 1.3 * self.duration)
            logs.append(math.log(self.step))
            positions.append(self.state.position[:, :size].copy())
            gradients.append(self.normal.in_parameters(self.state.gradient))
            points = [*points, (positions[-1], self.state.carried)][-math.ceil(_POINTS / count) :]
            moved += chances
        self.step = math.exp(np.mean(logs[iterations // 2 :]))
        if last:
            self.stride = _stride(np.array(positions))
            return True

        root = self.normal.root
        visited = np.array(positions[iterations // 4 :]) @ np.linalg.inv(root).T
        gaps = (visited - visited.mean(axis=(0, 1))).reshape(-1, size)
        slopes = np.concatenate(gradients[iterations // 4 :]) @ root
        stretch = _balanced(gaps, slopes - slopes.mean(axis=0))
        spread = np.linalg.solve(stretch, gaps.T).std(axis=1)
        self.duration = _TURN * max(spread.max(), 1)

        # A walker that is stuck far out would stay there, since the step suits the others.
        stuck = moved < 0.1 * moved.max()
        others = self._generator.choice(np.flatnonzero(~stuck), count)
        chosen = np.where(stuck, others, range(count))
        points = [(parameters[chosen], effects[chosen]) for parameters, effects in points]
        self.normal = Approximation(self._model, self._coordinates, points)
        self.normal.root, self.state = root @ stretch, self.normal.joint.start(*points[-1])
        scales = np.linalg.svdvals(stretch)
        early, late = (half.mean(axis=(0, 1)) for half in np.array_split(visited, 2))
        drift = np.abs(late - early) / (gaps.std(axis=0) + 1e-100)
        return bool(drift.max() < 1 and scales.min() > 0.5 and scales.max() < 2)


def _stride(positions: Floats) -> int:
    """The transitions that a draw needs to be worth half of an independent one."""
    gaps = positions - positions.mean(axis=(0, 1))
    jumps = (np.diff(positions, axis=0) ** 2).mean(axis=(0, 1))
    correlation = np.nan_to_num(1 - jumps / (2 * (gaps**2).mean(axis=(0, 1))), nan=1).max()
    needed = math.log(1 / 3) / math.log(np.clip(correlation, 0.1, 0.99))
    return min(math.ceil(needed), _LONGEST_STRIDE)


def _balanced(gaps: Floats, slopes: Floats) -> Floats:
    """A root of the geometric mean of the positions' covariance and the gradients' inverse one.

    For a normal density, the errors of the two cancel, so few points are enough.
    """
    steady = np.eye(gaps.shape[1]) * (gaps.shape[1] / 2 + 5)
    half = np.linalg.cholesky(gaps.T @ gaps + steady)
    values, vectors = np.linalg.eigh(half.T @ (slopes.T @ slopes + steady) @ half)
    return half @ vectors * np.maximum(values, 1e-12 * values.max()) ** -0.25


def walk(
    model: Model, coordinates: Coordinates, start: tuple[Floats, Floats], draws: int, chains: int,
    generator: np.random.Generator,
) -> Walked:  # fmt: skip
    """Each chain is the runs of some walkers, end to end. ``start`` is a position and effects."""
    # More walkers share the cost of a call, and each needs a warm-up.
    rows = model.n_rows * len(model.predictors) + 3 * model.layout.n_squares + coordinates.size
    best = math.sqrt(draws * chains / (sum(_WINDOWS) + _LAST_WINDOW) * _ROWS_PER_CALL / rows)
    each = min(math.ceil(min(max(best, 4), 64) / chains), draws)
    count, length = each * chains, math.ceil(draws / each)
    longer = max(math.sqrt(16 / count), 1)

    walkers, repeats = _Walk(model, coordinates, start, count, generator), 0
    with progress("Warming up", len(_WINDOWS) + 1) as report:
        for window in _WINDOWS:
            while not walkers.tune(round(longer * window)) and repeats < _MOST_REPEATS:
                repeats += 1
                if window != _WINDOWS[-1]:
                    break
            report(1, "")
        walkers.tune(round(longer * _LAST_WINDOW), last=True)
        # Walkers that move slowly need longer to forget where they began.
        for _ in range(_LAST_WINDOW * (walkers.stride - 1) + _SETTLING):
            walkers.advance()
        report(1, "")

    positions = np.empty((chains, draws, coordinates.size))
    effects = np.empty((chains, draws, model.layout.n_effects))
    diverged, firsts = np.empty((chains, draws), bool), np.arange(each + 1) * draws // each
    with progress("Sampling", length) as report:
        for iteration in range(length):
            flags = np.any([walkers.advance()[1] for _ in range(walkers.stride)], axis=0)
            going = firsts[:-1] + iteration < firsts[1:]
            new = walkers.state.position[:, : coordinates.size], walkers.state.carried, flags
            for kept, values in zip((positions, effects, diverged), new, strict=True):
                values = values.reshape(chains, each, *values.shape[1:])
                kept[:, firsts[:-1][going] + iteration] = values[:, going]
            report(1, "")
    total = chains * draws
    flat = positions.reshape(total, -1), effects.reshape(total, effects.shape[2])
    return Walked(*flat, diverged.ravel(), walkers.normal.blocks)
