"""statsmodels' tests and intervals, with each one's own degrees of freedom."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.stats.contrast import (
    ContrastResults,
    MultiCompResult,
    WaldTestResults,
    t_test_multi,
)

from mlmshrink.arrays import Floats
from mlmshrink.inference import wald
from mlmshrink.inference.denominator import Denominator
from mlmshrink.models.estimates import Estimates


class FixedEffectTests(Estimates):
    """The inherited tests know one number of degrees of freedom. Here each has its own."""

    _denominator: Callable[[str | None], Denominator]

    @cached_property
    def _df(self) -> Floats:
        return self._denominator(None).listed.df(np.eye(len(self._fit.coefficient_names)))

    @property
    def df_resid_inference(self) -> Floats:
        """Each coefficient's degrees of freedom, which ``pvalues`` and ``conf_int`` use."""
        return self._df.copy()

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided p-values of the fixed effects, as in `coef_table`."""
        return self._by_coefficient(self.coef_table()["p"].to_numpy())

    def coef_table(self, ddf: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The fixed effects with their tests and confidence intervals.

        Parameters
        ----------
        ddf : {"satterthwaite", "kenward-roger", "asymptotic"}
            How the degrees of freedom are found, by default the first way. The second is for a
            linear REML fit, and widens the standard errors for the uncertainty of the variances.
            The third is for a generalized model: z tests with ``bse``, as in lme4. By default
            such a model's ``se`` is corrected for few groups, and so is larger than ``bse``.
        alpha : float
            The intervals have the level ``1 - alpha``.

        Returns
        -------
        DataFrame
            The columns ``estimate, se, df, t, p, lower, upper``.
        """
        denominator, each = self._denominator(ddf).listed, np.eye(len(self._fit.coefficient_names))
        estimate, se = wald.estimates_of(
            self._fit.solution.coefficients, each, denominator.cov_root
        )
        return wald.t_table(estimate, se, denominator.df(each), alpha, self._fit.coefficient_names)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Confidence intervals of the level ``1 - alpha`` for the fixed effects."""
        return self._by_coefficient(self.coef_table(alpha=alpha)[["lower", "upper"]].to_numpy())

    def t_test(
        self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None
    ) -> ContrastResults:
        """Test each row of a linear hypothesis, such as ``"x = 0"``, by itself.

        The arguments are those of statsmodels. ``use_t=False`` gives z tests.
        """
        contrasts, values = wald.hypothesis(self._fit.design, self._fit.coefficient_names, r_matrix)
        effect, se = wald.estimates_of(
            self._fit.solution.coefficients, contrasts, self._root(cov_p)
        )
        t, df = (effect - values) / se, self._denominator(None).listed.df(contrasts)
        if use_t is None or use_t:
            return ContrastResults(effect=effect, t=t, sd=se, df_denom=df if len(df) > 1 else df[0])
        return ContrastResults(effect=effect, statistic=t, sd=se, df_denom=df, distribution="norm")

    def f_test(self, r_matrix: Any, cov_p: Any = None, invcov: Any = None) -> ContrastResults:
        """`wald_test` as an F test. The arguments are those of statsmodels."""
        return self.wald_test(r_matrix, cov_p, invcov, use_f=True)

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: int | None = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """Test the rows of a linear hypothesis, such as ``"x = 0, z = 0"``, together.

        The arguments are those of statsmodels. ``use_f=False`` gives a chi-squared test.
        Rows that follow from the others are not counted.
        """
        contrasts, values = wald.hypothesis(self._fit.design, self._fit.coefficient_names, r_matrix)
        effect = contrasts @ self._fit.solution.coefficients.values - values
        spread = contrasts @ self._root(cov_p).T
        rows = wald.independent_rows(spread)
        if not rows:
            raise ValueError("The hypothesis involves none of the coefficients.")
        implied = np.linalg.lstsq(contrasts[rows].T, contrasts.T, rcond=None)[0].T @ values[rows]
        if not np.allclose(implied, values, atol=1e-8 * np.abs(values).max()):
            raise ValueError("The rows of the hypothesis contradict each other.")
        statistic: Any = (
            wald.chi_square(effect[rows], spread[rows])
            if invcov is None
            else effect @ invcov @ effect
        )
        statistic = (
            statistic
            if np.isfinite(self._fit.solution.coefficients.estimate(contrasts)).all()
            else np.nan
        )
        statistic = statistic if scalar else np.full((1, 1), statistic)
        count = df_constraints or len(rows)
        if not (use_f is None or use_f):
            return ContrastResults(
                chi2=statistic, statistic=statistic, df_denom=count,
                distribution="chi2", distargs=(count,),
            )  # fmt: skip
        df, multiplier = self._denominator(None).listed.joint(contrasts[rows])
        statistic, df = multiplier * statistic, min(df, wald.HUGE_DF)
        test = ContrastResults(F=statistic / count, df_num=count, df_denom=df)
        test.pvalue = wald.f_tail(statistic, count, df)[()]
        return test

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Sequence[tuple[str, Any]] | None = None,
        combine_terms: Sequence[str] | None = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """Test that all coefficients of a term are zero, for each term, in the coding in use.

        The arguments are those of statsmodels, whose own method would miscount the columns
        after an aliased one.
        """
        terms = {t: rows for t, rows in wald.term_contrasts(self._fit).items() if len(rows)}
        hypotheses = [(name, rows) for name, rows in terms.items() if len(rows) > skip_single]
        for part in combine_terms or ():
            hypotheses.append(
                (part, np.vstack([rows for name, rows in terms.items() if part in name]))
            )
        hypotheses += extra_constraints or ()
        tests = [self.wald_test(rows, scalar=scalar) for _, rows in hypotheses]
        table = pd.DataFrame(
            [(test.statistic, float(np.squeeze(test.pvalue))) for test in tests],
            [name for name, _ in hypotheses],
            ["statistic", "pvalue"],
        )
        table["df_constraint"] = [int(test.df_num) for test in tests]
        table["df_denom"] = [test.df_denom for test in tests]
        return WaldTestResults(None, "F", None, table=table)

    def t_test_pairwise(
        self,
        term_name: str,
        method: str | list[str] = "hs",
        alpha: float = 0.05,
        factor_labels: Sequence[str] | None = None,
    ) -> MultiCompResult:
        """Compare the coefficients of a factor's levels in pairs, as statsmodels does.

        In a model with interactions those hold at the other terms' baselines. `pairwise`
        averages over them instead.
        """
        levels, coding, contrasts = wald.level_differences(self._fit, term_name)
        if factor_labels is not None and len(factor_labels) != len(levels):
            raise ValueError(f"factor_labels must have {len(levels)} labels, one for each level.")
        names = levels if factor_labels is None else factor_labels
        labels = [f"{b}-{a}" for a, b in combinations(names, 2)]
        return MultiCompResult(
            result_frame=t_test_multi(self, contrasts, method, alpha, contrast_names=labels),
            contrasts=contrasts,
            term=term_name,
            contrast_labels=labels,
            term_encoding_matrix=coding,
        )

    def _root(self, cov_p: Any) -> Floats:
        """F with Cov(β) = F'F, which keeps digits that the square loses."""
        return (
            self._denominator(None).listed.cov_root
            if cov_p is None
            else np.linalg.cholesky(cov_p).T
        )
