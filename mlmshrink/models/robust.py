"""The same fit with cluster-robust errors."""

from dataclasses import replace
from typing import Any, Self

from mlmshrink.engine.robust.shares import POWERS
from mlmshrink.fitting.clusters import clusters_of
from mlmshrink.fitting.sandwich import with_sandwich
from mlmshrink.inference.robust import Robust
from mlmshrink.models.estimates import Estimates


class RobustErrors(Estimates):
    """A fit whose state has a sandwich takes all its tests of the coefficients from that."""

    def get_robustcov_results(self, groups: Any = None, cov_type: str = "CR2") -> Self:
        """The same estimates, with errors that hold even if the model's covariance is wrong.

        Every test, interval, marginal mean and table of the coefficients then has those errors
        and Bell and McCaffrey's degrees of freedom. Joint tests are clubSandwich's "HTZ".

        Parameters
        ----------
        groups : str or array_like, optional
            The independent clusters: the name of a factor or of a column in the model, or a label
            for each row. By default, the outermost grouping factor or the residuals' series.
        cov_type : {"CR2", "CR0", "CR1", "CR3", "nonrobust"}
            CR2 is unbiased if the model is right. CR0 has no correction for few clusters, CR1
            multiplies it by m / (m - 1), and CR3 is like the jackknife. "nonrobust" gives the
            model's own errors back.

        Raises
        ------
        ValueError
            If a random effect or a series has rows in more than one cluster.
        """
        if (kind := str(cov_type).upper()) == "NONROBUST":
            fit = replace(self._fit, sandwich=None)
        elif kind in POWERS:
            fit = with_sandwich(self._fit, clusters_of(self._fit, groups), kind)
        else:
            raise ValueError(
                f"cov_type must be 'CR2', 'CR0', 'CR1', 'CR3' or 'nonrobust', not {cov_type!r}. "
                "The clusters go in groups=."
            )
        return type(self)(self._model, fit)

    @property
    def cov_type(self) -> str:
        """The kind of standard errors: "nonrobust", or that of `get_robustcov_results`."""
        return "nonrobust" if self._fit.sandwich is None else self._fit.sandwich.kind

    def _robust(self, ddf: str | None) -> Robust | None:
        if ddf is not None:
            self._fit.require_nonrobust(f"ddf={ddf!r}")
        sandwich = self._fit.sandwich
        return None if sandwich is None else Robust(self._fit.solution, sandwich)
