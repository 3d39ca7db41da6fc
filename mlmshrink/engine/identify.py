"""Whether the data can determine every covariance parameter.

A change of parameters that leaves the covariance of the residuals as it is makes the average
information singular for every response. If it is regular for the real response, that settles
it. Otherwise that response may be to blame, so simulated ones are added.
"""

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, diagonals, transposed
from mlmshrink.engine.criterion import Evaluation
from mlmshrink.engine.faults import Unidentified
from mlmshrink.engine.layout import Layout

_SINGULAR = 1e-9
# Information below this is rounding error, which must not be scaled up to look like some.
_NOTHING = 1e-8


def require_replicates(layout: Layout, counts: tuple[Ints, ...]) -> None:
    """Refuse a block whose effects could fit every row exactly."""
    for sizes, columns, rows in zip(layout.block_sizes, layout.columns, counts, strict=True):
        if rows.max() <= max(sizes):
            raise Unidentified("residual", list(range(columns.start, columns.stop)))


def require_identified(point: Evaluation) -> None:
    """Refuse the model if its information is singular at the first member of ``point``."""
    criterion, layout = point.criterion, point.criterion.layout
    modes, rss = point.modes, point.rss / point.scale
    information = _profiled_information(point, modes, rss)
    if _null_direction(information) is None:
        return

    generator = np.random.default_rng(0)
    spread = np.zeros((layout.n_columns, layout.n_columns))
    for _ in range(max(layout.widths) + 2):
        # Adding ZΛw to the response adds (I - S)w to the modes.
        w = generator.normal(size=(len(modes), 1, layout.n_effects))
        fixed = point.loadings[:, :-1]
        solved = point.cholesky.solve(point.cholesky.solve(w.copy()), transpose=True)
        added = (w - solved - w @ transposed(fixed) @ fixed)[:, 0]
        grown = rss + ((2 * modes + added) * w[:, 0]).sum(axis=1)
        information += _profiled_information(point, modes + added, grown)
        spread += layout.outer_sums(added, added)[0]
    if (direction := _null_direction(information)) is None:
        return

    involved = np.abs(layout.to_matrix(direction)).max(axis=0) > 1e-3
    blocks = [block for block in layout.blocks if involved[block].any()]
    columns = [column for block in blocks for column in range(block.start, block.stop)]
    if any(np.linalg.eigvalsh(spread[block, block])[0] < _NOTHING for block in blocks):
        raise Unidentified("fixed", columns)
    saturated = layout.n_effects + criterion.n_fixed >= criterion.nobs and criterion.scale is None
    at_fixed_sigma = _profiled_information(point, modes + added, np.full_like(rss, np.inf))
    if saturated and _null_direction(information + at_fixed_sigma) is None:
        raise Unidentified("residual", columns)
    raise Unidentified("each other", columns)


def surely_identified(point: Evaluation) -> Flags:
    """The members whose own response settles it."""
    information = _profiled_information(point, point.modes, point.rss / point.scale)
    return (
        np.linalg.eigvalsh(_standardised(np.nan_to_num(information, posinf=0, neginf=0)))[:, 0]
        > _SINGULAR
    )


def _profiled_information(point: Evaluation, modes: Floats, rss: Floats) -> Floats:
    layout = point.criterion.layout
    information = point.information(layout.directions[None], modes)
    if point.criterion.scale is None:
        with_sigma = layout.to_vector(layout.outer_sums(modes, modes))
        information -= with_sigma[:, :, None] * (with_sigma / rss[:, None])[:, None]
    return information


def _standardised(information: Floats) -> Floats:
    size = np.sqrt(np.maximum(diagonals(information), _NOTHING))
    return information / size[:, None] / size[:, :, None]


def _null_direction(information: Floats) -> Floats | None:
    values, vectors = np.linalg.eigh(_standardised(information[:1])[0])
    return vectors[:, 0] if values.min(initial=1) < _SINGULAR else None
