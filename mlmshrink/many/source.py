"""The responses as the user gave them, read a few at a time."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples

_FORMS = "responses must be a list of column names, a 2-D array of numbers, or a table."


class Source:
    """Columns of the data by name, or of an array or a table of their own.

    Attributes
    ----------
    names
        Their labels, or their numbers.
    """

    def __init__(self, table: Table, responses: Any) -> None:
        self._table, self._array = table, None
        numeric = isinstance(responses, np.ndarray) and responses.dtype.kind in "fiub"
        if numeric or (isinstance(responses, list | tuple) and np.ndim(responses) == 2):
            self._array = responses if np.ma.isMaskedArray(responses) else np.asarray(responses)
            if self._array.ndim != 2 or self._array.dtype.kind not in "fiub":
                raise ValueError(_FORMS)
            listed: list[Any] = list(range(self._array.shape[1]))
        elif isinstance(responses, str | list | tuple | pd.Index | np.ndarray):
            listed = (
                [responses]
                if isinstance(responses, str)
                else list(np.ravel(np.array(responses, object)))
            )
            if unknown := [name for name in listed if name not in table]:
                raise ValueError(f"responses: {unknown_column(str(unknown[0]), table.names)}")
        else:
            try:
                self._table = Table(responses)
            except TypeError:
                raise ValueError(_FORMS) from None
            listed = self._table.names
            if len(self._table) == len(table) and _is_labelled(responses):
                table.outside_array(pd.Series(0, self._table.index), "responses")
        if (count := len(self._table if self._array is None else self._array)) != len(table):
            raise ValueError(
                f"responses has {count:,} rows, and the data has {len(table):,}. "
                "Give a column for each response: transpose it if need be."
            )
        if not listed:
            raise ValueError("Give at least one response.")
        if twice := [name for name, times in Counter(listed).items() if times > 1]:
            raise ValueError(f"The responses need different names: see {examples(twice)}.")
        self.names = pd.Index(listed, name="response", tupleize_cols=False)

    def block(self, chosen: Ints) -> Floats:
        """Rows × some responses, with NaN for a gap and for all of a column that is no number."""
        if self._array is None:
            return self._table.numbers(self.names[chosen].tolist())
        return np.ma.filled(self._array[:, chosen].astype(float), np.nan)

    def one(self, number: int) -> Any:
        """One response as it is."""
        if self._array is None:
            return pd.Series(self._table.column(self.names[number]).values).array
        return self.block(np.array([number]))[:, 0]


def _is_labelled(responses: Any) -> bool:
    columns = responses.values() if isinstance(responses, Mapping) else [responses]
    return any(isinstance(column, pd.Series | pd.DataFrame) for column in columns)
