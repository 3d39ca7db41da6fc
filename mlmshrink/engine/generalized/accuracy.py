"""Choosing how to integrate, so that the optimum is that of the likelihood itself.

The next terms of Laplace's expansion say whether it is enough, and which factor needs quadrature.
Nodes are then added until more make no difference.
"""

from collections.abc import Iterator

import numpy as np

from mlmshrink.arrays import Floats, transposed
from mlmshrink.engine.dense import inverse_cholesky
from mlmshrink.engine.generalized.cells import Cells
from mlmshrink.engine.generalized.descent import descend
from mlmshrink.engine.generalized.laplace import LAPLACE, ModalPoint
from mlmshrink.engine.generalized.model import Model
from mlmshrink.engine.generalized.point import Integral, Point, Rule
from mlmshrink.engine.generalized.propagation import Propagation
from mlmshrink.engine.generalized.quadrature import Quadrature
from mlmshrink.engine.generalized.search import Found, member_found
from mlmshrink.engine.generalized.starts import SIZES, first_points
from mlmshrink.engine.linear.starts import Starts
from mlmshrink.engine.optimiser.coordinates import NEGLIGIBLE, natural_coordinates
from mlmshrink.engine.optimiser.minimise import Pace, Report
from mlmshrink.engine.rows.crossproducts import nesting_of
from mlmshrink.limits import MAX_GRID

# The changes of the deviance that do not matter: with a lone random effect, and with more.
_LONE_TOLERANCE, _TOLERANCE = 0.01, 0.15
# The same for an sd with all else held: as a share of it, but within these standard errors. With
# the coefficients free it moves up to four times as far.
_SHARE, _SHIFTS = 0.001, (0.01, 0.04)
# Three nodes miss half of what a quartic term does to a variance, so blocks start with four.
_LONE_NODES, _NODES = (7, 15, 31, 63, 127, 255), (3, 4, 6, 9, 13, 18, 25, 35, 50, 70)
# Laplace's approximation has false peaks beyond this multiple of a large start, and where it takes
# this much off the deviance for each level.
_WILD, _FLATTERY = 2, 0.25
# Where no sd has moved by more than this share, the nodes and Laplace's Hessian still hold.
_MILD = 0.05
# An error of the deviance for each level that leaves the standard errors two digits.
_PER_LEVEL = 1e-3
# The tolerance of the modes or sites where rules are compared.
_ROUGH = 1e-6
# A search that fails may have had too few nodes, and gets more this many times.
_MOST_ROUNDS, _RETRIES = 4, 1
_HASTY = Pace(small_gain=0.1, leftover=0.05, patience=20, slow=0.5)


def integral_of(model: Model, rule: Rule) -> Integral:
    """The rule, made ready for a model's design."""
    if rule.cell_nodes:
        return Propagation(rule, Cells(model, rule.factor))
    return Quadrature(rule, Cells(model, 0)) if rule.nodes > 1 and model.random else LAPLACE


def accurate(found: Found, starts: Starts, report: Report) -> Found:
    """Go on from the optimum of Laplace's approximation, if that is not accurate enough."""
    laplace, model = found.point, found.point.model
    assert isinstance(laplace, ModalPoint)
    sizes = np.linalg.solve(starts.scaled(SIZES[-1:])[0], laplace.lambdas[0])
    wild = not found.optimum.converged or np.abs(sizes).max(initial=0) > _WILD
    if (integral := first_integral(laplace, needed=wild)) is LAPLACE:
        return found
    pace = None if model.layout.n_columns == 1 else Propagation.pace
    if not wild:
        point = _again(laplace, integral)
        wild = not point.value[0] - laplace.value[0] < _FLATTERY * max(model.layout.levels)
        integral = first_integral(laplace, needed=True) if wild else integral
    point = _from_afar(model, integral, starts, report) if wild else refined(point)
    failures = 0
    for _ in range(_MOST_ROUNDS):
        if not np.isfinite((ends := descend(point, report, pace=pace)).descent.value[0]):
            break
        before, found = point, member_found(model, point.integral, ends, 0, _ROUGH)
        failures = 0 if found.optimum.converged else failures + 1
        settled = not failures and _near(before, found.point)
        if settled or failures > _RETRIES or (finer := _finer(found.point, failures == 1)) is None:
            break
        point = refined(finer)
    if wild and (rival := _again(laplace, point.integral)).value[0] < found.value - _TOLERANCE:
        other = member_found(model, point.integral, descend(rival, report), 0, _ROUGH)
        found = other if other.value < found.value else found
    remainder = _of_crossed_factors(laplace, found.point)
    return found._replace(for_errors=_for_errors(laplace, found.point), remainder=remainder)


def _of_crossed_factors(laplace: ModalPoint, point: Point) -> float:
    """What quadrature in the levels of each crossed factor would change of the deviance.

    Each adds what it would gain over propagation row by row. That grows with the levels, and moves
    no sd by more than a few parts in a thousand.
    """
    model, (nodes, _, own) = point.model, point.integral.rule
    if own < 0:
        return 0.0
    nesting, nodes = nesting_of(model.layout, model.refill.edges), max(nodes, _NODES[2])
    crossed = ~nesting[own] & ~nesting[:, own] & (_skew_errors(laplace) > _TOLERANCE)
    # Of those that are nested in one another, the finest.
    chosen = np.flatnonzero(crossed & (nesting[crossed].sum(axis=0) == 1))
    if not len(chosen):
        return 0.0
    rules = [Rule(1, nodes + 3), *(Rule(_NODES[1] + 1, nodes, int(f)) for f in chosen)]
    rows, *others = (_again(point, integral_of(model, rule)).value[0] for rule in rules)
    return float(np.nansum(np.array(others) - rows))


def _for_errors(laplace: Point, point: Point) -> Integral | None:
    """The deviance needs more nodes the more levels there are, and the standard errors do not."""
    layout, integral = point.model.layout, point.integral
    # Where rows curve the wrong way, a rougher integral has spikes, which ruin its curvature.
    if point.model.n_random > 1 or laplace.linear.weight.min() < 0:
        return None
    if layout.n_columns > 1 and _near(laplace, point):
        return LAPLACE
    if not isinstance(integral, Propagation) or integral.rule.nodes < 2 * _NODES[1]:
        return None
    coarser = Propagation(integral.rule._replace(nodes=integral.rule.nodes // 2), integral.cells)
    gap = abs(_again(point, coarser).value[0] - point.value[0])
    return coarser if gap < _PER_LEVEL * layout.levels[integral.rule.factor] else None


def _from_afar(model: Model, integral: Integral, starts: Starts, report: Report) -> Point:
    """Near the optimum from a fresh start. Each count of nodes has a rough search."""
    for _ in range(2 * (model.layout.n_columns == 2)):
        integral = next(integral.finer(_NODES), integral)
    point: Point | None = first_points(model, integral, starts.scaled(SIZES[:1]))
    while point is not None:
        ends = descend(reached := point, report, pace=_HASTY)
        if not ends.descent.converged[0]:
            break
        reached = member_found(model, point.integral, ends, 0, _ROUGH).point
        point = _finer(reached)
    return reached


@np.errstate(all="ignore")
def integral_around(model: Model, lambdas: Floats, auxiliary: Floats) -> Integral:
    """One that is accurate up to two standard errors above a Λ, for profiles and replicates."""
    layout, start = model.layout, np.zeros((1, model.layout.n_effects))
    point = LAPLACE.at(model, lambdas[None], auxiliary[None], start, _ROUGH)
    if not layout.factors or not np.isfinite(point.value[0]):
        return LAPLACE
    basis, root = natural_coordinates(layout, lambdas, point.moments[0, 0])
    above = basis @ np.linalg.cholesky(root @ root.T + np.diag(np.sqrt(8 / layout.column_levels)))
    point = LAPLACE.at(model, above[None], auxiliary[None], point.linear, _ROUGH)
    if (integral := first_integral(point)) is LAPLACE:
        return integral
    return refined(_again(point, integral)).integral


def _near(before: Point, after: Point) -> bool:
    """Whether the sds are much the same."""
    sds = [np.linalg.norm(point.lambdas[0], axis=1) for point in (before, after)]
    return bool((np.abs(sds[0] - sds[1]) < _MILD * np.maximum(sds[1], 0.3 * sds[1].max())).all())


def first_integral(point: ModalPoint, needed: bool = False) -> Integral:
    """The coarsest of the kind that suits a point of Laplace's approximation."""
    model, layout = point.model, point.model.layout
    third, fourth = model.outcome.higher(point.linear.eta, point.fixed)
    leverage = point.leverage.diagonal(0, 1, 2).swapaxes(1, 2)
    pull = model.z_transposed_times(third * leverage)
    pull = layout.multiply(point.lambdas, pull, transpose=True)
    cubic = 5 / 12 * np.vdot(pull, point.solver.inverse_times(pull))
    # The two terms cancel in part, but not at every Λ.
    error = max(cubic, (np.abs(fourth) * leverage**2).sum() / 4)
    if not error > 0 or (error < _tolerance(model) and not needed):
        return LAPLACE
    widths = np.array(layout.widths)
    # Nodes around the modes reach huge variances best, but turn wildly at a singular covariance.
    lone = len(widths) == 1 and not layout.linked
    if lone and (layout.n_columns == 1 or (needed and 4 ** widths[0] <= MAX_GRID)):
        return integral_of(model, Rule(7 if layout.n_columns == 1 else 4))
    errors = _skew_errors(point)
    if not errors.max() > _TOLERANCE / 2 and not (needed and errors.any()):
        return integral_of(model, Rule(1, 4))
    return integral_of(model, Rule(4, 3, int(errors.argmax())))


def _skew_errors(point: ModalPoint) -> Floats:
    """What propagation row by row misses in each factor's levels, if the other effects were known.

    It is zero for a factor that can have no grid, having many effects, or several in a row.
    """
    model, layout = point.model, point.model.layout
    third = model.outcome.higher(point.linear.eta, point.fixed)[0][0]
    errors, inner = np.zeros(len(layout.factors)), 3 ** (model.n_random * (len(layout.factors) > 1))
    for f, z in enumerate(model.random):
        if f in layout.shared or 4 ** len(z) * inner > MAX_GRID:
            continue
        root, codes = layout.corner(point.lambdas[0], f), model.refill.codes[f]
        blocks = root @ point.solver.inverse_blocks[f][0].transpose(2, 0, 1) @ transposed(root)
        skews = np.einsum("an,nab,bn->n", z, blocks.take(codes, axis=0), z)
        skews *= third[model.refill.channels[layout.columns[f].start]]
        pull = np.array([np.bincount(codes, skews * column, len(blocks)) for column in z])
        errors[f] = np.einsum("al,lab,bl->", pull, blocks, pull) / 6
    return errors


def _tolerance(model: Model) -> float:
    return _LONE_TOLERANCE if model.layout.n_columns == 1 else _TOLERANCE


def _again(point: Point, integral: Integral) -> Point:
    """The same parameters under another rule."""
    cells = [getattr(each, "cells", None) for each in (integral, point.integral)]
    near = point.linear if cells[0] is cells[1] or cells[1] is None else point.modes
    return integral.at(point.model, point.lambdas, point.auxiliary, near, _ROUGH)


def refined(point: Point) -> Point:
    """The point under the first rule, from its own on, that the finer ones agree with."""
    while (finer := _finer(point)) is not None:
        point = finer
    return point


def _finer(point: Point, regardless: bool = False) -> Point | None:
    """The point under a finer rule that disagrees with its own, or ``regardless`` under any."""
    model, first = point.model, None
    if regardless and model.layout.n_columns > 1 and isinstance(point.integral, Quadrature):
        return _again(point, integral_of(model, Rule(point.integral.rule.nodes, 3, 0)))
    for integral in _finer_rules(point):
        if np.isfinite((finer := _again(point, integral)).value[0]):
            if not _agree(point, finer):
                return finer
            first = first or finer
    return first if regardless else None


def _agree(point: Point, other: Point) -> bool:
    """Whether two rules give the same deviance, and would give the same estimates."""
    if not abs(other.value[0] - point.value[0]) < _tolerance(point.model) + point.rounding[0]:
        return False
    levels = point.model.layout.column_levels
    # The sd of the gradient in the logarithm of each variance, unless the variance is about zero.
    reliabilities = point.moments[0, 0].diagonal() / levels
    errors = np.where(reliabilities > NEGLIGIBLE, reliabilities * np.sqrt(2 * levels), np.inf)
    shifts = np.abs(other.gradient_in_e - point.gradient_in_e)[0].diagonal() / errors
    moves = inverse_cholesky(point.information.matrix)[0] @ (other.gradient - point.gradient)[0] / 2
    settled = (shifts < np.clip(_SHARE * errors, *_SHIFTS)).all()
    return bool(settled and not np.abs(moves).max(initial=0) > _SHIFTS[1] / 2)


def _finer_rules(point: Point) -> Iterator[Integral]:
    model, (nodes, cell_nodes, factor) = point.model, point.integral.rule
    layout = model.layout
    yield from point.integral.finer(_LONE_NODES if layout.n_columns == 1 else _NODES)
    if factor < 0 or max(layout.widths) > 1 or len(layout.widths) == 1:
        return
    if nesting_of(layout, model.refill.edges)[factor].all():
        # With the levels of the next factor for blocks, these are its cells, and both are exact.
        outer = max((f for f in layout.factors if f != factor), key=layout.levels.__getitem__)
        if layout.levels[outer] < layout.levels[factor] and model.n_random == 1:
            yield integral_of(model, Rule(max(min(nodes, 9), cell_nodes), nodes, outer))
