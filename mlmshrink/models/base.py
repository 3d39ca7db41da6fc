"""What statsmodels expects of a model, served from a prepared design."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Self

import pandas as pd
from statsmodels.base.data import PandasData
from statsmodels.base.model import LikelihoodModel

from mlmshrink.arrays import Floats
from mlmshrink.fitting.state import Prepared
from mlmshrink.formula.scope import environment
from mlmshrink.notices import examples, warn


@lru_cache(maxsize=16)
def _index(*names: str) -> pd.Index:
    """An index of text takes a twentieth of a small fit to make."""
    return pd.Index(names)


class _Labels(PandasData):  # type: ignore[misc]
    """The names that statsmodels puts on results. Its own class would keep the rows as well."""

    def __init__(self, prepared: Prepared) -> None:
        self._cache: dict[str, object] = {}
        self._param_names = self._cov_names = None
        self.xnames, self.ynames = list(prepared.names), prepared.design.response_name

    def attach_columns(self, result: Floats) -> pd.Series | pd.DataFrame:
        """Label a copy, and keep a single row of intervals a row, as the inherited one does not."""
        kind = pd.Series if result.ndim == 1 else pd.DataFrame
        return kind(result.copy(), _index(*self.xnames).view(), copy=False)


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

    @classmethod
    def from_formula(cls, formula: str, data: Any, *, eval_env: Any = 0, **options: Any) -> Self:
        """Make the model, as statsmodels spells it. The options are the constructor's."""
        make: Callable[..., Self] = cls
        return make(formula, data, eval_env=environment(eval_env), **options)

    @property
    def endog(self) -> Floats:
        """The response in the rows that are fitted."""
        return self.prepared.observed(self.prepared.rows).copy()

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


def warn_of_aliased(model: Prepared) -> None:
    """Name the columns of X that were dropped."""
    if aliased := model.aliased:
        warn(
            "Dropped from the fixed effects, as empty or as combinations of earlier "
            f"columns: {examples(aliased, 10)}."
        )
