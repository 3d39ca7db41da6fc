"""Choosing a design's solver, from its size and pattern alone."""

from contextlib import suppress

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.engine.iterative.bordered import BorderedPlan
from mlmshrink.engine.iterative.mixing import Mixing
from mlmshrink.engine.iterative.solver import IterativePlan, work_of_passes
from mlmshrink.engine.layout import Layout
from mlmshrink.engine.related.dense_solver import DensePlan
from mlmshrink.engine.related.pedigree import Ancestry
from mlmshrink.engine.related.sparse_solver import PedigreePlan
from mlmshrink.engine.rows.crossproducts import Pair
from mlmshrink.engine.solver import SolverPlan
from mlmshrink.engine.sparse.graph import TooDense, dense_fits, require_factor_memory
from mlmshrink.engine.sparse.pattern import analyse
from mlmshrink.engine.sparse.schedule import Plan

SOLVERS = ("auto", "direct", "iterative")
# A core of this many columns takes a few seconds at most, even if it is dense.
_SMALL_CORE = 3000
# How many times faster the iterative solver must be, to be worth its numerical error.
_ADVANTAGE = 4
# A border takes a solve and a vector for each of its effects. The most effects, and numbers in all.
_WIDEST_BORDER, _BORDER_NUMBERS = 128, 3e7


def plan_for(layout: Layout, edges: dict[Pair, Ints], squares: Floats, solver: str) -> SolverPlan:
    """The plan of one of the `SOLVERS` for some edges.

    ``squares`` has the mean products of each block's working columns.
    """
    if layout.linked:
        return _linked_plan(layout, edges, solver)
    if solver == "iterative" and layout.factors:
        return IterativePlan(layout, edges, squares, Mixing(layout, edges).clusters())
    if layout.n_effects <= _SMALL_CORE or not edges:
        return Plan(analyse(layout, edges))
    mixing, widths = Mixing(layout, edges), layout.widths
    entries = sum(widths[f] * widths[g] * ends.shape[1] for (f, g), ends in edges.items())
    columns = int(mixing.sizes.sum())
    most = max(_ADVANTAGE * work_of_passes(entries, columns), _SMALL_CORE**3 / 3)
    if solver == "direct" or mixing.nested:
        if not (mixing.nested or dense_fits(mixing.sizes)):
            require_factor_memory(mixing.dense_part()[0])
        return Plan(analyse(layout, edges))
    small = columns**3 / 3 <= most
    if small or mixing.dense_part()[1] <= most:
        # The ordering gives up before it becomes costly, or if the factor has no room.
        with suppress(TooDense):
            pattern = analyse(layout, edges, most_work=most)
            if small or pattern.work <= most:
                return Plan(pattern)
    return IterativePlan(layout, edges, squares, mixing.clusters())


def plan_varying(plan: SolverPlan, varied: Flags) -> SolverPlan:
    """The plan for many Λ that differ only in the blocks of these columns."""
    if not (isinstance(plan, IterativePlan) and plan.passes):
        return plan
    layout = plan.layout
    factors = [f for f in layout.factors if varied[layout.columns[f]].any()]
    effects = sum(layout.widths[f] * layout.levels[f] for f in factors)
    narrow = 0 < effects <= min(_WIDEST_BORDER, _BORDER_NUMBERS / layout.n_effects)
    return BorderedPlan(plan, factors) if narrow else plan


def _linked_plan(layout: Layout, edges: dict[Pair, Ints], solver: str) -> SolverPlan:
    """That for related levels or multiple membership."""
    if solver == "iterative":
        raise ValueError('solver="iterative" takes no level_cov= and no mm(). Leave solver= out.')
    if not all(isinstance(relation, Ancestry) for relation in layout.relations.values()):
        return DensePlan(layout, edges)
    try:
        return PedigreePlan(layout, edges) if layout.relations else Plan(analyse(layout, edges))
    except TooDense:
        raise TooDense(
            "The Cholesky factor of this design does not fit in memory, since its levels are "
            "linked too widely. Fit fewer generations or groups, or drop a crossed factor."
        ) from None
