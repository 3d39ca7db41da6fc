"""Showing a result as its main table."""

from abc import ABC, abstractmethod

import pandas as pd


class Tabular(ABC):
    """Prints as a table, and is one in a notebook."""

    @abstractmethod
    def _shown(self) -> pd.DataFrame: ...

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> str | None:
        return self._shown()._repr_html_()
