"""A starting value for a very large nested design, from a fit to some of its top-level groups.

The first iterations from a blind start only find the right neighbourhood, and a small part of
the rows does that as well as all of them.
"""

from dataclasses import replace

import numpy as np

from mlmshrink.arrays import Floats, rank_keys
from mlmshrink.engine.faults import PerfectFit, Unidentified
from mlmshrink.engine.linear.search import search
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.reduce import reduce_design

# A whole fit to the pilot's rows costs less than two iterations on eight times as many.
_PILOT_ROWS, _SMALLEST_RATIO = 300_000, 8
_FEWEST_GROUPS = 200


def pilot_estimate(prepared: Prepared) -> Floats | None:
    """Λ in the full problem's basis, or None where a pilot would not pay or has no answer."""
    problem, design = prepared.problem, prepared.design
    if (
        problem.nobs < _SMALLEST_RATIO * _PILOT_ROWS
        or prepared.kept_rows is None
        or not design.groups
        or problem.layout.linked
    ):
        return None
    top = int(np.argmin(problem.layout.levels))
    count = int(np.searchsorted(np.cumsum(problem.counts[top]), _PILOT_ROWS))
    if count < _FEWEST_GROUPS or not problem.nesting[:, top].all():
        return None

    rows = prepared.rows.take(np.flatnonzero(prepared.rows.codes[design.groups[top].name] < count))
    groups, codes = [], {}
    for group in design.groups:
        used, codes[group.name] = rank_keys(rows.codes[group.name], len(group.levels))
        groups.append(replace(group, levels=group.levels[used]))
    try:
        part = reduce_design(replace(design, groups=groups), replace(rows, codes=codes))
        criterion = part.criterion(reml=prepared.reml, scale=prepared.known_scale)
        optimum, _ = search(part, criterion)
    except (PerfectFit, Unidentified):
        return None
    return np.linalg.solve(problem.random_map, part.random_map @ optimum.lambdas)
