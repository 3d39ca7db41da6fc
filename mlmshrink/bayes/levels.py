"""Each level's coefficient and rank, with the uncertainty of the variances in them."""

from numbers import Integral

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.bayes.sample import Batch, Sample
from mlmshrink.bayes.tally import Tally
from mlmshrink.effects.group_level import pooled_contrasts
from mlmshrink.effects.shrinkage import own_effects
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.limits import require_memory


@single_threaded_blas()
def shrinkage(draws: Sample, factor: str, term: str, alpha: float) -> pd.DataFrame:
    """The fit's table, with posterior means, standard deviations and quantiles in it."""
    fit, layout = draws.fit, draws.fit.problem.layout
    f, column = fit.design.effect_position(factor, term)
    contrasts, beta = (
        pooled_contrasts(fit, f, column),
        draws.coefficients[fit.design.groups[f].role],
    )
    tally, reliability = Tally(len(draws), layout.levels[f], alpha), np.zeros(layout.levels[f])
    for batch in draws.batches():
        tally.add(layout.of_factor(batch.effects, f)[:, column] + beta[batch.numbers] @ contrasts)
        reliability += (
            _reliabilities(batch, f, column).mean(axis=0) * len(batch.numbers) / len(draws)
        )
    (shrunk, se), (lower, upper) = tally.moments(), tally.interval()
    pooled = np.broadcast_to(beta.mean(axis=0) @ contrasts, len(shrunk))
    # Separated rows have no weight, and leave a level without an estimate of its own.
    with np.errstate(divide="ignore", invalid="ignore"):
        own = own_effects(fit, f, column, draws.coefficients["mean"].mean(axis=0))
    columns = {
        "n": fit.problem.counts[f],
        "unpooled": pooled + own,
        "pooled": pooled,
        "shrunk": shrunk,
        "reliability": reliability,
    }
    columns |= {"se": se, "lower": lower, "upper": upper}
    return pd.DataFrame(columns, fit.design.groups[f].levels.copy())


def _reliabilities(batch: Batch, f: int, column: int) -> Floats:
    """For each draw and level, one less an effect's conditional variance over its whole one."""
    blocks = (solver := batch.solver()).inverse_blocks[f]
    root = solver.layout.corner(batch.roots[: len(blocks)], f)[:, column]
    unit = root / np.linalg.norm(root, axis=1, keepdims=True)
    return 1 - np.einsum("da,dabl,db->dl", unit, blocks, unit) / solver.layout.level_variances(f)


@single_threaded_blas()
def ranks(
    draws: Sample, factor: str, term: str, top: int, ascending: bool, alpha: float
) -> pd.DataFrame:
    """A row for each level, from the best mean rank to the worst."""
    layout = draws.fit.problem.layout
    f, column = draws.fit.design.effect_position(factor, term)
    count = layout.levels[f]
    if not isinstance(top, Integral) or not 1 <= top <= count:
        raise ValueError(
            f"top must be a whole number from 1 to {count:,}, the number of levels of "
            f"{factor!r}, not {top!r:.60}."
        )
    tally, inside = Tally(len(draws), count, alpha), np.zeros(count)
    for batch in draws.batches():
        values = layout.of_factor(batch.effects, f)[:, column]
        order, places = np.argsort(values if ascending else -values), np.empty_like(values)
        np.put_along_axis(places, order, np.arange(1.0, count + 1), axis=1)
        tally.add(places)
        inside += (places <= top).sum(axis=0)
    lower, upper = (end.astype(int) for end in tally.interval(interpolate=False))
    columns = {"n": draws.fit.problem.counts[f], "rank": tally.moments()[0]}
    columns |= {"lower": lower, "upper": upper, "p_top": inside / len(draws)}
    table = pd.DataFrame(columns, draws.fit.design.groups[f].levels.copy())
    return table.sort_values("rank", kind="stable")


@single_threaded_blas()
def effect_draws(draws: Sample, f: int, levels: pd.Index) -> Floats:
    """Draws × columns × some levels of one factor."""
    layout = draws.fit.problem.layout
    chosen = draws.fit.design.groups[f].levels.get_indexer(levels)
    shape = (layout.widths[f], len(levels))
    what = f"Keeping {len(draws):,} draws of {len(levels):,} levels"
    require_memory(
        16 * len(draws) * shape[0] * shape[1], what, "Name some levels, or use shrinkage()."
    )
    values = np.empty((len(draws), *shape))
    for batch in draws.batches():
        values[batch.numbers] = layout.of_factor(batch.effects, f)[..., chosen]
    return values
