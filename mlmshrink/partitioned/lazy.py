"""Results with a value for each row, as lazy Dask series."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from dask.delayed import delayed

from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.group_means import refusing_unseen
from mlmshrink.partitioned.passes import Opaque, Recipe
from mlmshrink.partitioned.reduce import local_rows

RowWise = Callable[[Fitted], pd.Series]


def _mapped(
    fit: Fitted,
    table: Any,
    function: Callable[[Any, Fitted], pd.Series],
    columns: pd.Index | None = None,
) -> Any:
    alone = delayed(
        Opaque((replace(fit, kept_rows=None, partitions=None),)), pure=False, traverse=False
    )
    meta = pd.Series([], table._meta.index, float)
    meta = meta if columns is None else pd.DataFrame([], meta.index, columns, float)
    return table.map_partitions(partial(_with_fit, function, meta), alone, meta=meta)


def _with_fit(
    function: Callable[[Any, Fitted], pd.Series], empty: pd.Series, partition: Any, alone: Opaque
) -> pd.Series:
    return function(partition, *alone.values) if len(partition) else empty


def of_fitted_rows(fit: Fitted, function: RowWise) -> Any:
    """What a function gives for a fit that has one partition's complete rows as its own."""
    return _mapped(
        fit, fit.partitions.table, partial(_on_own_rows, function, fit.partitions.recipe)
    )


def _on_own_rows(function: RowWise, recipe: Recipe, partition: Any, fit: Fitted) -> pd.Series:
    if not len((frame := recipe.frame(partition)).index):
        return pd.Series([], frame.index, float)
    rows, levels = local_rows(frame, recipe, fit.design)
    codes = {
        name: labels[codes]
        for (name, codes), labels in zip(rows.codes.items(), levels, strict=True)
    }
    return function(replace(fit, kept_rows=replace(rows, codes=codes)))


def of_new_rows(
    fit: Fitted, table: Any, function: Callable[[Fitted, Any], pd.Series], columns: pd.Index | None
) -> Any:
    """What a function of the fit and a table gives for each partition of another table."""
    used = {
        name
        for variable in fit.design.variables.values()
        for name in variable.expression.columns.values()
    }
    for membership in (group.membership for group in fit.design.groups if group.membership):
        used |= set(membership.all_columns)
    narrow = table[[name for name in table.columns if name in used]]
    variables = {
        code: replace(variable, states=refusing_unseen(variable.states))
        for code, variable in fit.design.variables.items()
    }
    fit = replace(fit, design=replace(fit.design, variables=variables))
    return _mapped(fit, narrow, lambda partition, narrowed: function(narrowed, partition), columns)
