"""The tidy tables of many fits."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from statsmodels.stats.multitest import multipletests

from mlmshrink.effects.parameters import components
from mlmshrink.effects.variance import component_table, stratum_variances
from mlmshrink.fitting.prepared import Prepared
from mlmshrink.inference.wald import t_table
from mlmshrink.many.batch import Numbers


class ManyResults:
    """The fits of one design to many responses. Each table's outer index is the response.

    Attributes
    ----------
    flags : DataFrame
        A row for each response: ``nobs, llf, converged, singular``, whether it ``failed``, and
        a ``note`` with the reason. A response that failed is NaN in the other tables.
    """

    def __init__(
        self, model: Prepared, responses: pd.Index, numbers: Numbers, notes: list[str]
    ) -> None:
        self._responses, self._numbers, self._terms = responses, numbers, model.names
        self._components, self._factors = components(model), [g.name for g in model.design.groups]
        self._learnt = model.design.residuals
        self.flags = pd.DataFrame(
            {
                "nobs": pd.array(numbers.nobs, dtype="Int64"),
                "llf": -numbers.value / 2,
                "converged": numbers.sound & (numbers.converged > 0),
                "singular": numbers.sound & (numbers.singular > 0),
                "failed": ~numbers.sound,
                "note": notes,
            },
            responses,
        )

    def _index(self, inner: Sequence[str], name: str) -> pd.MultiIndex:
        codes = np.divmod(np.arange(len(self._responses) * len(inner)), max(len(inner), 1))
        return pd.MultiIndex([self._responses, inner], codes, names=["response", name])

    def coef_table(self, alpha: float = 0.05) -> pd.DataFrame:
        """The columns of a single fit's table, by response and term, and ``p_fdr``.

        That is Benjamini and Hochberg's adjusted p-value, over the responses within each term.
        """
        estimate, se, df = (self._numbers.fixed[:, part].ravel() for part in range(3))
        table = t_table(estimate, se, df, alpha, self._index(self._terms, "term"))
        adjusted = table["p"].to_numpy(copy=True).reshape(len(self._responses), -1)
        for p in adjusted.T:
            if (known := ~np.isnan(p)).any():
                p[known] = multipletests(p[known], method="fdr_bh")[1]
        return table.assign(p_fdr=adjusted.ravel())

    def variance_components(self) -> pd.DataFrame:
        """A single fit's table, by response and parameter."""
        residual = stratum_variances(self._learnt, self._numbers.variances.T)
        table = component_table(self._components, self._numbers.covariance, residual)
        names = [*(component.name for component in self._components), *residual]
        return table.set_axis(self._index(names, "parameter"))

    @property
    def residual_params(self) -> pd.DataFrame:
        """A row for each response, and a column for each parameter of a residual structure."""
        return pd.DataFrame(
            self._numbers.residual_params, self._responses, self._learnt.names, copy=True
        )

    def icc(self) -> pd.DataFrame:
        """``variance, share, icc``, by response and factor."""
        values = self._numbers.icc.swapaxes(1, 2).reshape(-1, 3)
        return pd.DataFrame(
            values, self._index(self._factors, "factor"), ["variance", "share", "icc"], copy=True
        )

    def __repr__(self) -> str:
        failed, singular = self.flags[["failed", "singular"]].sum()
        return f"<Fits of {len(self.flags):,} responses: {failed:,} failed, {singular:,} singular>"
