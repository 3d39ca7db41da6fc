"""What statsmodels expects of a model, served from a prepared design."""

from collections.abc import Callable
from typing import Any, Self

import pandas as pd
from statsmodels.base.data import PandasData
from statsmodels.base.model import LikelihoodModel

from mlmshrink.arrays import Floats
from mlmshrink.engine.choice import SOLVERS
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.formula.scope import environment
from mlmshrink.keywords import explained
from mlmshrink.models.subset import take_subset
from mlmshrink.notices import examples, warn
from mlmshrink.readonly import ReadOnly


class _Labels(ReadOnly, PandasData):  # type: ignore[misc]
    """The names that statsmodels puts on results. Its own class would keep the rows as well."""

    _remedy = "Rename the data's columns before the fit, or the rows of a table after it."

    def __init__(self, prepared: Prepared) -> None:
        self._param_names = self._cov_names = None
        self._names, self._response = prepared.coefficient_names, prepared.design.response_name

    @property
    def xnames(self) -> list[str]:
        return list(self._names)

    @property
    def ynames(self) -> str:
        return self._response


class PreparedModel(ReadOnly, LikelihoodModel):  # type: ignore[misc]
    """A model whose matrices are built only when someone asks for them.

    statsmodels' own constructor would copy and scan them, which takes longer than a fit.
    """

    _remedy = "A model is read-only: make another, with the formula, data and options you want."
    _reserved = frozenset({
        "reml", "scale", "correlation", "variance_by", "family", "link", "nagq", "eval_env",
        "method", "groups", "offset", "exposure", "exog_re", "exog_vc", "subset", "zero",
        "dispersion", "solver", "level_cov",
    })  # fmt: skip

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared

    @classmethod
    def of(cls, prepared: Prepared) -> Self:
        """The model for a design that has already been read."""
        model = cls.__new__(cls)
        PreparedModel.__init__(model, prepared)
        return model

    @classmethod
    @explained
    def from_formula(
        cls, formula: str, data: Any, subset: Any = None, *, eval_env: Any = 0, **options: Any
    ) -> Self:
        """Make the model, as statsmodels spells it. The options are the constructor's.

        ``subset`` chooses the rows ``data.loc[subset]``, by a boolean for each row or by labels.
        An array of ``weights`` may then be for all rows or for the chosen ones.
        """
        if subset is not None:
            data, options["weights"] = take_subset(data, subset, options.get("weights"))
        make: Callable[..., Self] = cls
        return make(formula, data, eval_env=environment(eval_env), **options)

    @property
    def prepared(self) -> Prepared:
        """The design, its cross-products and the options."""
        return self._prepared

    @property
    def formula(self) -> str:
        """The formula, as it was written."""
        return self._prepared.design.formula

    @property
    def data(self) -> _Labels:
        """The names of the response and the fixed effects, where statsmodels looks for them."""
        return _Labels(self._prepared)

    @property
    def k_constant(self) -> int:
        """1 if the fixed effects have an intercept, and otherwise 0."""
        return int(self._prepared.design.fixed.constant.any())

    @property
    def endog(self) -> Floats:
        """The response in the rows that are fitted. An ordered Categorical gives its codes."""
        return self.prepared.scored(self.prepared.rows).copy()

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
        if rows.weights is None:
            return None
        return pd.Series(rows.weights, rows.index.copy(), copy=True)


def checked_solver(solver: object) -> str:
    """The user's choice of a solver."""
    if not isinstance(solver, str) or solver not in SOLVERS:
        raise ValueError(f'solver must be "auto", "direct" or "iterative", not {solver!r:.60}.')
    return solver


def warn_of_aliased(model: Prepared) -> None:
    """Name the columns of X that were dropped."""
    if aliased := model.aliased:
        warn(
            "Dropped from the fixed effects, as empty or as combinations of earlier "
            f"columns: {examples(aliased, 10)}."
        )
