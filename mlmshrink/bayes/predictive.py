"""Draws of new observations from the posterior."""

from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats
from mlmshrink.bayes.effects import EffectDraws
from mlmshrink.effects.predict import Random, Target
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.limits import require_count, require_memory


@single_threaded_blas()
def predictive(
    draws: EffectDraws, beta: Floats, count: int, new: Any, random: Random, weights: Any, seed: Any
) -> pd.DataFrame:
    """A column of responses for each of ``count`` draws, taken at even distances."""
    require_count("The number of replicates", count)
    fit, layout, generator = draws.fit, draws.fit.problem.layout, np.random.default_rng(seed)
    target = Target.of(fit, new, random, all_slopes=True)
    rows, whole = target.rows, slice(0, len(target.rows))
    what = f"Simulating {count:,} responses of {len(target.table):,} rows"
    require_memory(24 * count * len(target.table), what, "Draw fewer at a time.")
    chosen = np.arange(count) * len(draws) // count

    values = np.tile(
        np.where(np.isnan(target.mean(fit)), np.nan, rows.offset(fit.design)), (count, 1)
    )
    for chunk in rows.chunks(len(fit.names)):
        values[:, chunk] += beta[chosen] @ rows.build(fit.design.fixed, chunk)[fit.problem.kept]
    residuals = draws.marginal.residuals(target, weights)
    columns = [rows.build(group, whole) for group in fit.design.groups]
    codes = [target.all_codes(fit, f) for f in layout.factors]
    done = 0
    for batch in draws.batches(chosen):
        sigma = np.sqrt(batch.point.scale)[:, None]
        out = values[done : (done := done + len(sigma))]
        for f, levels in enumerate(layout.levels):
            shape = len(out), layout.widths[f], max(codes[f].max(initial=0) + 1 - levels, 0)
            fresh = layout.corner(batch.lambdas, f) @ generator.standard_normal(shape)
            effects = np.dstack([layout.of_factor(batch.effects, f), fresh * sigma[:, None]])
            for effect, column in zip(effects.swapaxes(0, 1), columns[f], strict=True):
                out += effect[:, codes[f]] * column
        out += (
            residuals(draws.positions[batch.numbers], generator.standard_normal(out.shape)) * sigma
        )
    result = np.full((len(target.table), count), np.nan)
    result[target.complete] = values.T
    return pd.DataFrame(result, target.table.index, copy=False)
