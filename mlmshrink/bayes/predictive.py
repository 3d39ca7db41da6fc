"""What the posterior says of rows: new responses, a population's mean, and the fitted rows' fit."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mlmshrink.arrays import Floats, Ints
from mlmshrink.bayes.sample import Sample
from mlmshrink.bayes.tally import Tally
from mlmshrink.effects.predict import Random, Target
from mlmshrink.engine.threads import single_threaded_blas
from mlmshrink.formula.frame import precision_weights
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.table import Table
from mlmshrink.inference.simulation import response_table
from mlmshrink.limits import require_count, require_memory


@single_threaded_blas()
def predictive(
    sample: Sample, count: int, new: Any, random: Random, weights: Any, seed: Any
) -> pd.DataFrame:
    """A column of responses for each of ``count`` draws, taken at even distances."""
    require_count("The number of replicates", count)
    fit, generator = sample.fit, np.random.default_rng(seed)
    target = Target.of(fit, new, random, all_slopes=True)
    what = f"Simulating {count:,} responses of {len(target.table):,} rows"
    require_memory(32 * count * len(target.table), what, "Draw fewer at a time.")
    chosen = np.arange(count) * len(sample) // count
    responses = sample.responder(target, weights, generator)
    batches = sample.predictors(target, fit.problem.layout.factors, generator, chosen)
    values = np.vstack([responses(*batch) for batch in batches]).T
    known = ~np.isnan(values).any(axis=1)
    table = response_table(fit, values[known], np.flatnonzero(target.complete)[known])
    return table.reindex(range(len(target.table))).set_axis(target.table.index)


@single_threaded_blas()
def log_likelihood(sample: Sample) -> Floats:
    """Draws × fitted rows."""
    fit, count = sample.fit, len(sample.fit.rows)
    what = f"The log-likelihood of {count:,} rows in {len(sample):,} draws"
    require_memory(16 * len(sample) * count, what, "Take fewer draws.")
    result, generator = np.empty((len(sample), count)), np.random.default_rng(0)
    target = Target.of(fit, None, True)
    for numbers, predictors in sample.predictors(target, target.factors, generator):
        result[numbers] = sample.log_likelihood(numbers, predictors)
    return result


@single_threaded_blas()
def poststratify(
    sample: Sample, cells: Any, weights: Any, by: Any, random: Random, alpha: float, seed: Any
) -> pd.DataFrame:
    """The posterior of the weighted mean response of each group of cells."""
    fit, target = sample.fit, Target.of(sample.fit, cells, random, all_slopes=True)
    count = len(target.table)
    sizes = np.ones(count) if weights is None else precision_weights(target.table, weights)
    # To leave such a cell out would quietly describe another population.
    if not count or (gaps := np.isnan(sizes) | (~target.complete & (sizes > 0))).any():
        raise ValueError(
            f"{gaps.sum():,} cells lack a weight or a predictor. Fill those in, or drop them."
            if count
            else "There are no cells."
        )
    codes, index = _groups(target.table, by)
    totals, used = np.bincount(codes, sizes), (sizes > 0)[target.complete]
    cell_codes, cell_sizes = codes[target.complete][used], sizes[target.complete][used]
    entries = cell_sizes / totals[cell_codes], (cell_codes, np.flatnonzero(used))
    shares = sparse.csr_array(entries, shape=(len(index), len(used)))

    tally, generator = None, np.random.default_rng(seed)
    for batch in sample.predictors(target, fit.problem.layout.factors, generator):
        means = sample.means(*batch)
        averages = shares @ means.reshape(-1, len(used)).T
        averages[totals == 0] = np.nan
        tally = tally or Tally(len(sample), len(index) * len(means), alpha)
        tally.add(averages.reshape(-1, means.shape[1]).T)
    assert tally is not None
    columns = zip(
        ("mean", "sd", "lower", "upper"), (*tally.moments(), *tally.interval()), strict=True
    )
    if len(means) > 1:
        categories = fit.design.variables[fit.design.response].levels
        assert categories is not None
        keys = index.repeat(len(means)).to_frame(index=False).iloc[:, : 0 if by is None else None]
        keys[fit.design.response_name] = np.tile(categories, len(index))
        index = keys.set_index(list(keys)).index
    return pd.DataFrame(dict(columns), index)


def _groups(table: Table, by: Any) -> tuple[Ints, pd.Index]:
    """Each cell's group, and their labels in order."""
    names = [] if by is None else list(by) if pd.api.types.is_list_like(by) else [by]
    if not names:
        return np.zeros(len(table), int), pd.Index(["all"])
    for name in names:
        if not isinstance(name, str) or name not in table.names:
            raise ValueError(f"by: {unknown_column(str(name), table.names)}")
        if table.column(name).missing.any():
            raise ValueError(f"by: {name!r} is missing in some cells. Fill it in, or drop them.")
    keys = pd.DataFrame({name: table.column(name).array for name in names})
    grouped = keys.groupby(list(keys), observed=True)
    return grouped.ngroup().to_numpy(), grouped.size().index
