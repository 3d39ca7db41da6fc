"""Fitting one design to a batch of responses."""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.engine.criterion import Criterion, Evaluation
from mlmshrink.engine.newton import descend
from mlmshrink.engine.paths import Descent
from mlmshrink.engine.search import SAME_CRITERION
from mlmshrink.engine.starts import Starts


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
    found = first.lambdas, first.zero, first.converged, first.gain
    if len(doubtful := np.flatnonzero(first.zero.any(axis=1) | ~first.converged)):
        again = descend(criterion.members(doubtful).at(starts.large(len(doubtful))))
        better = (
            again.value < np.where(first.converged, first.value - SAME_CRITERION, np.inf)[doubtful]
        )
        for kept, new in zip(
            found, (again.lambdas, again.zero, again.converged, again.gain), strict=True
        ):
            kept[doubtful[better]] = new[better]
    return first, criterion.at(first.lambdas * ~first.zero[:, None])
