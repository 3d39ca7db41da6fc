"""The responses as the user gave them, read a few at a time."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.table import Table
from mlmshrink.notices import examples


class Source:
    """Columns of the data by name, or of an array or a table of their own.

    Attributes
    ----------
    names
        Their labels, or their numbers.
    """

    def __init__(self, table: Table, responses: Any) -> None:
        self._table, self._array = table, None
        if isinstance(responses, str) or np.ndim(responses) == 1:
            listed = [responses] if isinstance(responses, str) else list(responses)
            if unknown := [name for name in listed if name not in table]:
                raise ValueError(f"responses: {unknown_column(str(unknown[0]), table.names)}")
        elif isinstance(responses, np.ndarray | list | tuple):
            self._array = np.asanyarray(responses)
            if self._array.ndim != 2 or self._array.dtype.kind not in "fiub":
                raise ValueError("responses must be column names, or a 2-D array of numbers.")
            listed = list(range(self._array.shape[1]))
        else:
            self._table = Table(responses)
            listed = self._table.names
            if isinstance(responses, pd.DataFrame) and len(responses) == len(table):
                table.outside_array(pd.Series(0, responses.index), "responses")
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
