"""Fitting one batch of responses, down to the numbers of the tables."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mlmshrink.arrays import Flags, Floats, Ints, diagonals, transposed
from mlmshrink.effects.variance import icc, icc_columns
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.linear.criterion import Criterion
from mlmshrink.engine.linear.identify import surely_identified
from mlmshrink.engine.linear.search import search_responses
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.rows.problem import Problem
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.fitting.linear import prepare_linear
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.fitting.responses import Responses
from mlmshrink.fitting.solve import solve
from mlmshrink.fitting.state import Fitted
from mlmshrink.inference.satterthwaite import Satterthwaite, coefficient_df
from mlmshrink.limits import MAX_MAGNITUDE
from mlmshrink.notices import quietly

# With less of its square left than this, a response or a column needs a single fit's care.
_NOTHING_LEFT, _LITTLE_LEFT = 1e-18, 1e-7


class Numbers(NamedTuple):
    """A row for each response. Those that are not ``sound`` are left to a single fit.

    Attributes
    ----------
    fixed
        The estimate, standard error and degrees of freedom of each coefficient.
    covariance
        The K × K one of the user's random effects.
    variances, residual_params
        The residual variance of each stratum, and the parameters of a residual structure.
    icc
        The variance, share and ICC of each factor.
    """

    fixed: Floats
    covariance: Floats
    variances: Floats
    residual_params: Floats
    icc: Floats
    nobs: Floats
    value: Floats
    singular: Floats
    converged: Floats
    sound: Flags

    @classmethod
    def empty(cls, count: int, model: Prepared) -> "Numbers":
        """With nothing known."""
        layout, learnt = model.problem.layout, model.design.residuals
        shapes = [(3, len(model.names)), (layout.n_columns,) * 2, learnt.factors.shape[1:]]
        shapes += [(len(learnt.names),), (3, len(layout.levels)), (), ()]
        unknown = [np.full((count, *shape), np.nan) for shape in shapes]
        return cls._make([*unknown, *np.zeros((2, count)), np.zeros(count, bool)])

    def forget(self, member: int) -> None:
        """Blank one response's estimates."""
        for field in self[: self._fields.index("singular")]:
            field[member] = np.nan


@single_threaded_blas()
@np.errstate(all="ignore")
def fit_batch(responses: Responses, values: Floats) -> Numbers:
    """Fit rows × responses, in which NaN is a missing value."""
    numbers = Numbers.empty(values.shape[1], responses.model)
    present, problem = ~np.isnan(values), responses.model.problem
    values, shifts, usable = _residuals(responses, values, present)
    complete = present.all(axis=0)
    if len(chosen := np.flatnonzero(usable & complete)):
        means = problem.mean_squares, problem.mean_inverse_weight, problem.nesting
        criterion = responses.criterion(values[:, chosen])
        _put_batch(numbers, chosen, problem, criterion, shifts[chosen], means)
    if len(chosen := np.flatnonzero(usable & ~complete)) and not problem.layout.linked:
        criterion = responses.criterion_of_some_rows(values[:, chosen], present[:, chosen])
        if len(kept := np.flatnonzero(_enough_rows(responses, criterion, present[:, chosen]))):
            criterion, chosen = criterion.members(kept), chosen[kept]
            own_means = _means_of_some_rows(responses, criterion, present[:, chosen])
            _put_batch(numbers, chosen, problem, criterion, shifts[chosen], own_means)
    return numbers


@single_threaded_blas()
def fit_each(model: Prepared, values: Floats) -> Numbers:
    """The same where each response whitens the rows in its own way, for those without gaps."""
    numbers, sizes = Numbers.empty(values.shape[1], model), np.abs(values).max(axis=0)
    for member in np.flatnonzero((sizes < MAX_MAGNITUDE) & (sizes > 1 / MAX_MAGNITUDE)).tolist():
        rows, options = model.rows_with(values[:, member]), (model.reml, model.known_scale)
        with quietly(), suppress(ValueError):
            fit = solve(prepare_linear(model.design, rows, model.dropped, *options))
            put_single(numbers, member, model.names, fit)
    return numbers


def _put_batch(
    numbers: Numbers,
    chosen: Ints,
    problem: Problem,
    criterion: Criterion,
    shifts: Floats,
    means: tuple[Floats, Floats | float, Flags],
) -> None:
    """Fit the chosen responses and enter them."""
    descent, final = search_responses(problem, criterion)
    to_user = problem.fixed_map[:-1, :-1]
    df = coefficient_df(criterion, descent.lambdas, descent.zero, to_user)
    se = np.linalg.norm(final.cov_root @ to_user.T, axis=1)
    numbers.fixed[chosen] = np.stack([(final.beta + shifts) @ to_user.T, se, df], axis=1)

    roots = final.lambdas * np.sqrt(final.scale)[:, None, None]
    numbers.covariance[chosen] = (user := problem.random_map @ roots) @ transposed(user)
    squares, inverse_weight, nesting = means
    shares = icc_columns(problem, nesting, squares, roots, final.scale * inverse_weight)
    numbers.icc[chosen] = np.stack(list(shares.values()), axis=1)

    numbers.variances[chosen, 0], numbers.value[chosen] = final.scale, final.value
    numbers.nobs[chosen], numbers.singular[chosen] = criterion.nobs, descent.zero.any(axis=1)
    left = final.rss > _LITTLE_LEFT * criterion.products.fixed[:, -1, -1]
    numbers.converged[chosen] = numbers.sound[chosen] = descent.converged & left


def _residuals(
    responses: Responses, values: Floats, present: Flags
) -> tuple[Floats, Floats, Flags]:
    """Take the least-squares fit out of each response, so that its square keeps its digits."""
    model, fixed = responses.model, responses.columns[responses.model.problem.layout.n_columns :]
    values = values - model.rows.offset(model.design)[:, None]
    mean = np.where(present, values, 0).sum(axis=0) / present.sum(axis=0)
    values = np.where(present, values, mean)
    size = np.abs(values).max(axis=0)
    root = inverse_cholesky(model.problem.products.fixed[None, :-1, :-1])[0]
    shifts = ((values.T * responses.weights) @ fixed.T @ root.T) @ root
    left = (values - (shifts @ fixed).T) * present
    usable = (size < MAX_MAGNITUDE) & (size > 1 / MAX_MAGNITUDE)
    return left, shifts, usable & ((left**2).mean(axis=0) > _NOTHING_LEFT * size**2)


def _enough_rows(responses: Responses, criterion: Criterion, present: Flags) -> Flags:
    """The members whose own rows surely identify the same model."""
    problem, layout, gram = responses.model.problem, criterion.layout, criterion.products.fixed
    enough = (diagonals(inverse_cholesky(gram)) ** 2 * diagonals(gram) < _LITTLE_LEFT**-0.5).all(
        axis=1
    )
    for codes, sizes in zip(responses.refill.codes, layout.block_sizes, strict=True):
        counts = np.array([np.bincount(codes, flags) for flags in present.T])
        enough &= ((counts > 0).sum(axis=1) > 1) & (
            (counts.max(axis=1) > max(sizes)) | (criterion.scale is not None)
        )
    start = Starts(problem, criterion).ordinary()
    return enough & surely_identified(criterion.at(start))


def _means_of_some_rows(
    responses: Responses, criterion: Criterion, present: Flags
) -> tuple[Floats, Floats, Flags]:
    """Each member's own mean squares of Z's columns, mean of 1/w, and nesting."""
    layout, refill = criterion.layout, responses.refill
    shares = np.ascontiguousarray((present / present.sum(axis=0)).T)
    random = responses.columns[: layout.n_columns]
    squares = random * shares[:, None] @ random.T * layout.in_block
    within, between = refill.blocks([refill.ones] * len(layout.levels), shares)
    levels = [np.count_nonzero(blocks[:, 0, 0], axis=1) for blocks in within]
    nesting = np.tile(np.eye(len(levels), dtype=bool), (len(shares), 1, 1))
    for (f, g), blocks in between.items():
        edges = np.count_nonzero(blocks[:, 0, 0], axis=1)
        nesting[:, f, g], nesting[:, g, f] = edges == levels[f], edges == levels[g]
    return squares, shares @ (1 / responses.weights), nesting


def put_single(numbers: Numbers, member: int, names: list[str], fit: Fitted) -> None:
    """Enter a single fit. A coefficient that its rows do not have stays NaN."""
    solution = fit.solution
    df = Satterthwaite(solution, fit.residual_errors()).df(np.eye(len(fit.names)))
    figures = np.array([solution.beta, np.linalg.norm(solution.cov_root, axis=0), df])
    numbers.fixed[member][:, [names.index(name) for name in fit.names]] = figures
    numbers.covariance[member] = solution.root @ solution.root.T
    numbers.icc[member] = icc(fit, None).to_numpy().T
    numbers.variances[member] = solution.scale * fit.residual_cov.ratios
    numbers.residual_params[member] = list(solution.residual_params.values())
    numbers.value[member], singular = (
        solution.value,
        solution.singular or bool(fit.residual_cov.at_bounds),
    )
    numbers.nobs[member], numbers.singular[member] = fit.problem.nobs, singular
    numbers.converged[member], numbers.sound[member] = solution.optimum.converged, True
