"""Whether the data can determine every covariance parameter.

A change of parameters that leaves the covariance of the residuals as it is makes the average
information singular for every response. If it is regular for the real response, that settles
it. Otherwise that response may be to blame, so simulated ones are added.
"""

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, diagonals, probe_generator, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.faults import Unidentified
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.linear.criterion import Evaluation
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.rows.problem import Problem

_SINGULAR = 1e-9
# Information below this is rounding error, which must not be scaled up to look like some.
_NOTHING = 1e-8
# σ takes away this share too much, so that rounding leaves nothing where it should take all.
_CANCELLED = 1e-12


def require_replicates(layout: Layout, counts: tuple[Ints, ...]) -> None:
    """Refuse a block whose effects could fit every row exactly."""
    for f, (sizes, columns) in enumerate(zip(layout.block_sizes, layout.columns, strict=True)):
        # Linked levels give a covariance between rows, which no residual does.
        if counts[f].max() <= max(sizes) and f not in layout.linked:
            raise Unidentified("residual", list(range(columns.start, columns.stop)))


def require_identified_design(problem: Problem, scale: float | None) -> None:
    """Refuse a problem that no response would identify. Its own response is not read."""
    if scale is None:
        require_replicates(problem.layout, problem.counts)
    # A response that is orthogonal to X and Z says nothing, which leaves it to the simulated ones.
    random, fixed = np.zeros((1, problem.layout.n_effects)), np.zeros((1, len(problem.kept)))
    criterion = problem.criterion(reml=True, scale=scale)
    criterion = criterion.with_responses(random, fixed, np.array([1.0 * problem.nobs]))
    require_identified(criterion.at(Starts(problem, criterion).ordinary()))


def require_identified(point: Evaluation) -> None:
    """Refuse the model if its information is singular at the first member of ``point``."""
    criterion, layout = point.criterion, point.criterion.layout
    modes, rss = point.modes, point.rss / point.scale
    information = profiled_information(point, modes, rss)
    if _null_direction(information) is None:
        return

    generator = probe_generator()
    spread = np.zeros((layout.n_columns, layout.n_columns))
    for _ in range(max(layout.widths) + 2):
        # Adding ZΛw to the response adds (I - S)w to the modes.
        w = generator.normal(size=(len(modes), 1, layout.n_effects))
        fixed = point.loadings[:, :-1]
        solved = point.solver.solved(w.copy())
        added = (w - solved - w @ transposed(fixed) @ fixed)[:, 0]
        grown = rss + ((2 * modes + added) * w[:, 0]).sum(axis=1)
        information += profiled_information(point, modes + added, grown)
        if (direction := _null_direction(information)) is None:
            return
        spread += layout.outer_sums(added, added)[0]

    assert direction is not None
    involved = np.abs(layout.cone.to_matrix(direction)).max(axis=0) > 1e-3
    blocks = [block for block in layout.blocks if involved[block].any()]
    columns = [column for block in blocks for column in range(block.start, block.stop)]
    if any(np.linalg.eigvalsh(spread[block, block])[0] < _NOTHING for block in blocks):
        raise Unidentified("fixed", columns)
    saturated = layout.n_effects + criterion.n_fixed >= criterion.nobs and criterion.scale is None
    at_fixed_sigma = profiled_information(point, modes + added, np.full_like(rss, np.inf))
    if saturated and _null_direction(information + at_fixed_sigma) is None:
        raise Unidentified("residual", columns)
    raise Unidentified("each other", columns)


def surely_identified(point: Evaluation) -> Flags:
    """The members whose own response settles it."""
    information = profiled_information(point, point.modes, point.rss / point.scale)
    return (
        np.linalg.eigvalsh(_standardised(np.nan_to_num(information, posinf=0, neginf=0)))[:, 0]
        > _SINGULAR
    )


def profiled_information(point: Evaluation, modes: Floats, rss: Floats) -> Floats:
    """The average information in the E of Λ(I + E)Λ' at these modes, with σ profiled out."""
    layout = point.criterion.layout
    identity = np.eye(layout.n_columns)[None].repeat(len(modes), axis=0)
    information = point.explained_products(layout.mapped(identity, np.ascontiguousarray(modes)))
    if point.criterion.scale is None:
        with_sigma = layout.cone.to_vector(layout.outer_sums(modes, modes))
        taken = with_sigma[:, :, None] * (with_sigma / rss[:, None])[:, None]
        information -= taken * (1 + _CANCELLED)
    return information


def _standardised(information: Floats) -> Floats:
    size = np.sqrt(np.maximum(diagonals(information), _NOTHING))
    return information / size[:, None] / size[:, :, None]


def _null_direction(information: Floats) -> Floats | None:
    standardised = _standardised(information[:1])
    # The trace of the inverse bounds its largest eigenvalue, and is quicker to find.
    if np.vdot(root := inverse_cholesky(standardised), root) < 1 / _SINGULAR:
        return None
    values, vectors = np.linalg.eigh(standardised[0])
    return vectors[:, 0] if values.min(initial=1) < _SINGULAR else None
