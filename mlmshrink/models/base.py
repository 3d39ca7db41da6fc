"""What statsmodels expects of a model, served from a prepared design."""

from functools import cached_property
from typing import Self

import pandas as pd
from statsmodels.base.data import PandasData
from statsmodels.base.model import LikelihoodModel

from mlmshrink.arrays import Floats
from mlmshrink.fitting.state import Prepared


class _Labels(PandasData):  # type: ignore[misc]
    """The names that statsmodels puts on results. Its own class would keep the rows as well."""

    def __init__(self, prepared: Prepared) -> None:
        self._cache: dict[str, object] = {}
        self._param_names = self._cov_names = None
        self.xnames, self.ynames = list(prepared.names), prepared.design.response_name

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.xnames)

    def attach_columns(self, result: Floats) -> pd.Series | pd.DataFrame:
        """Label a copy, and keep a single row of intervals a row, as the inherited one does not."""
        kind = pd.Series if result.ndim == 1 else pd.DataFrame
        return kind(result.copy(), self._index.view(), copy=False)


class PreparedModel(LikelihoodModel):  # type: ignore[misc]
    """A model whose matrices are built only when someone asks for them.

    statsmodels' own constructor would copy and scan them, which takes longer than a fit.
    """

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.formula = prepared.design.formula
        self.data = _Labels(prepared)
        self.k_constant = int(prepared.design.fixed.constant.any())

    @classmethod
    def of(cls, prepared: Prepared) -> Self:
        """The model for a design that has already been read."""
        model = cls.__new__(cls)
        PreparedModel.__init__(model, prepared)
        return model

    @property
    def endog(self) -> Floats:
        """The response in the rows that are fitted."""
        response: Floats = self.prepared.rows.values[self.prepared.design.response][0].copy()
        return response

    @property
    def exog(self) -> Floats:
        """The fixed effects' matrix, without its aliased columns."""
        rows = self.prepared.rows
        matrix = rows.build(self.prepared.design.fixed, slice(0, len(rows)))
        return matrix[self.prepared.problem.kept].T

    @property
    def weights(self) -> pd.Series | None:
        """The precision weights of the rows that are fitted, if there are any."""
        rows = self.prepared.rows
        return None if rows.weights is None else pd.Series(rows.weights, rows.index, copy=True)
