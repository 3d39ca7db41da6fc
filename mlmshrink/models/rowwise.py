"""Results with a value for each row: at once for a table in memory, and lazily for Dask's."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from mlmshrink.fitting.state import Fitted
from mlmshrink.formula.table import is_partitioned


def new_table(new: Any, exog: Any) -> Any:
    """The table to predict, under our name for it or statsmodels'."""
    if new is not None and exog is not None:
        raise TypeError("new and exog are two names for the table to predict. Give one of them.")
    return exog if new is None else new


def detached(result: Any) -> Any:
    """Give a new table an index of its own. Before pandas 3, naming it would name the fit's."""
    result.index = result.index.copy()
    return result


def of_fitted_rows(fit: Fitted, function: Callable[[Fitted], pd.Series]) -> Any:
    """A function of a fit's own rows."""
    if fit.partitions is None:
        return detached(function(fit))
    from mlmshrink.partitioned import lazy

    return lazy.of_fitted_rows(fit, function)


def of_rows(
    fit: Fitted, new: Any, function: Callable[[Fitted, Any], Any], columns: pd.Index | None = None
) -> Any:
    """A function of a fit and a table, or of None for the fit's own rows.

    It gives a Series, or else a table with these ``columns``.
    """
    if new is None:
        return of_fitted_rows(fit, lambda rows_of_fit: function(rows_of_fit, None))
    if not is_partitioned(new):
        return function(fit, new)
    from mlmshrink.partitioned import lazy

    return lazy.of_new_rows(fit, new, function, columns)
