"""Fitting one design to a batch of responses."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.criterion import Criterion, Evaluation
from mlmshrink.engine.newton import descend
from mlmshrink.engine.paths import Descent
from mlmshrink.engine.search import SAME_CRITERION
from mlmshrink.engine.starts import Starts

# Descents that end within this of each other in the criterion count as having found one peak.
_AGREED = 0.05


def with_responses(criterion: Criterion, random: Floats, fixed: Floats, own: Floats) -> Criterion:
    """The criterion for a batch of responses, given as Z'Wy, X'Wy and y'Wy."""
    products = criterion.products
    gram = np.repeat(products.fixed[None], len(own), axis=0)
    gram[:, -1] = gram[:, :, -1] = np.column_stack([fixed, own])
    random_fixed = np.repeat(products.random_fixed[None], len(own), axis=0)
    random_fixed[:, -1] = random
    return replace(criterion, products=replace(products, fixed=gram, random_fixed=random_fixed))


@np.errstate(all="ignore")
def fit_replicates(
    criterion: Criterion, start: Floats, starts: Starts
) -> tuple[Descent, Evaluation]:
    """Fit responses that were drawn from the model at Λ = ``start``, and evaluate the ends.

    The truth is a start that a real fit lacks, so only the members that fail or end on the
    boundary, where a second peak is likely, get another.
    """
    count = len(criterion.products.fixed)
    first = descend(criterion.at(np.repeat(start[None], count, axis=0)))
    if len(doubtful := np.flatnonzero(first.zero.any(axis=1) | ~first.converged)):
        _try_more(criterion, first, doubtful, starts.large(len(doubtful))[:, None])
    return first, criterion.at(first.lambdas * ~first.zero[:, None])


@np.errstate(all="ignore")
def fit_responses(criterion: Criterion, starts: Starts) -> tuple[Descent, Evaluation]:
    """Fit responses of which nothing is known, from the starts that a single fit would try."""
    count = len(criterion.products.fixed)
    everyone, first = np.arange(count), starts.first()
    best, ends = best_of_starts(
        criterion,
        everyone,
        first * starts.sizes(criterion)[:, None, None, None],
        np.full(count, np.inf),
    )
    # Where the first starts agree on an optimum inside the cone, more are not worth their cost.
    doubtful = best.zero.any(axis=1) | ~best.converged | (np.ptp(ends, axis=1) > _AGREED)
    if not starts.many:
        for member in everyone:
            point = criterion.members(np.array([member])).at(best.lambdas[member, None])
            if len(rivals := starts.rivals(point)):
                _try_more(criterion, best, np.array([member]), rivals[None])
    elif len(chosen := np.flatnonzero(doubtful)):
        more = starts.second_round(best.lambdas[chosen], best.zero[chosen])
        if len(moved := _try_more(criterion, best, chosen, more)):
            _try_more(
                criterion, best, moved, starts.third_round(best.lambdas[moved], best.zero[moved])
            )
    return best, criterion.at(best.lambdas * ~best.zero[:, None])


def best_of_starts(
    criterion: Criterion, chosen: Ints, starts: Floats, to_beat: Floats
) -> tuple[Descent, Floats]:
    """Each chosen member's best end from its row of starts, and where each was heading."""
    each = starts.shape[1]
    point = criterion.members(chosen.repeat(each)).at(starts.reshape(-1, *starts.shape[2:]))
    found = descend(point, to_beat=to_beat)
    values = (found.value + SAME_CRITERION * ~found.converged).reshape(-1, each)
    best = found.members(values.argmin(axis=1) + each * np.arange(len(chosen)))
    return best, (found.value - found.gain).reshape(-1, each)


def _try_more(criterion: Criterion, best: Descent, chosen: Ints, starts: Floats) -> Ints:
    """Replace the ends that other starts improve on, and return whose they were."""
    to_beat = np.where(best.converged, best.value - SAME_CRITERION, np.inf)[chosen]
    again, _ = best_of_starts(criterion, chosen, starts, to_beat)
    better = np.flatnonzero(again.value < to_beat)
    best.put(chosen[better], again.members(better))
    return chosen[better]
