"""Choosing rows of the user's table, as statsmodels' ``subset`` does."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from mlmshrink.arrays import Ints
from mlmshrink.formula.frame import precision_weights
from mlmshrink.formula.table import Table, is_partitioned

_REMEDY = "Give a boolean for each row, such as data['x'] > 0, or a list of the index's labels."


def take_subset(data: Any, subset: Any, weights: Any) -> tuple[Any, Any]:
    """``data.loc[subset]`` for any kind of table, and the weights of those rows."""
    subset = subset(data) if callable(subset) else subset
    if pd.api.types.is_scalar(subset):
        raise ValueError(f"subset={subset!r:.60} does not choose rows. {_REMEDY}")
    if is_partitioned(data):
        return data.loc[subset], weights
    table = Table(data)
    rows = _positions(table, subset)
    # statsmodels takes weights for the chosen rows, and R for all of them.
    if np.shape(weights) == (len(table),):
        if len(rows) == len(table) and (rows != np.arange(len(table))).any():
            raise ValueError(
                "subset has as many rows as the data, in another order, so the weights could be "
                "for either. Make them a column of the data, and pass its name."
            )
        weights = precision_weights(table, weights)[rows]
    if isinstance(data, pd.DataFrame):
        return data.iloc[rows], weights
    if isinstance(data, Mapping):
        return {name: _take(values, rows, len(table)) for name, values in data.items()}, weights
    return nw.from_native(data, eager_only=True)[rows].to_native(), weights


def _take(values: Any, rows: Ints, total: int) -> Any:
    """Some rows of a dict's column. What has no value for each row is left for `Table` to judge."""
    if not pd.api.types.is_list_like(values, allow_sets=False) or len(values) != total:
        return values
    if isinstance(values, Sequence):
        return [values[row] for row in rows.tolist()]
    return values.take(rows) if hasattr(values, "take") else values[rows]


def _positions(table: Table, subset: Any) -> Ints:
    if not isinstance(subset, pd.Series | pd.Index) and hasattr(subset, "to_numpy"):
        subset = np.asarray(subset)
    try:
        return np.asarray(pd.Series(np.arange(len(table)), table.index).loc[subset])
    except (LookupError, TypeError, ValueError, pd.errors.IndexingError) as error:
        raise ValueError(f"subset does not match the data ({error!s:.200}). {_REMEDY}") from None
