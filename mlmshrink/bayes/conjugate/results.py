"""What a conjugate model returns."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Floats, Ints
from mlmshrink.bayes.conjugate.distributions import Beta, BetaMixture, Normal
from mlmshrink.bayes.conjugate.groups import Groups
from mlmshrink.confidence import require_alpha
from mlmshrink.notices import examples
from mlmshrink.plots.conjugate import plot_update
from mlmshrink.readonly import ReadOnly


@dataclass(frozen=True)
class Update:
    """Each group's step from prior to posterior. The likelihood is scaled to be a density.

    If the posterior only has the moments of a ``mixture``, that gives the intervals.
    """

    quantity: str
    prior: Beta | Normal
    likelihood: Beta | Normal
    posterior: Beta | Normal
    n: Floats
    mle: Floats
    reliability: Floats
    mixture: BetaMixture | None = None


class ConjugateResults(ReadOnly):
    """The result of `beta_binomial` or `normal_normal`."""

    _remedy = "Call the function again with the prior that you want."

    def __init__(self, update: Update, groups: Groups, *, singular: bool) -> None:
        self._update, self._index, self._singular = update, groups.index, singular
        self._named, self._labelled = not groups.scalar, groups.labelled

    @property
    def prior(self) -> Any:
        """A frozen SciPy distribution."""
        return self._update.prior.frozen()

    @property
    def posterior(self) -> Any:
        """A frozen SciPy distribution with parameters for each group, in the order of `summary`."""
        return (self._update.posterior if self._named else self._update.posterior[0]).frozen()

    @property
    def mle(self) -> Any:
        """Each group's own estimate, or NaN if it has no data."""
        return self._like_input(self._update.mle, "mle")

    @property
    def reliability(self) -> Any:
        """The weight of `mle` in the posterior mean. The prior's mean has the rest."""
        return self._like_input(self._update.reliability, "reliability")

    @property
    def singular(self) -> bool:
        """Whether the prior was estimated to have no spread, which pools the groups completely.

        `prior` is then a very narrow distribution, since SciPy has none of zero width.
        """
        return bool(self._singular)

    def _like_input(self, values: Floats, name: str) -> Any:
        if self._labelled:
            return pd.Series(values, self._index.copy(), name=name, copy=True)
        return values.copy() if self._named else float(values[0])

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_()

    def __repr__(self) -> str:
        count, empty = len(self._index), int((self._update.n == 0).sum())
        facts = [f"{count:,} {self._update.quantity}{'s' * (count > 1)}"]
        facts += [f"{empty:,} without data"] * bool(empty) + ["pooled completely"] * self.singular
        return f"<ConjugateResults: {', '.join(facts)}>"

    def summary(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each group, with the columns of a mixed model's ``shrinkage``.

        Parameters
        ----------
        alpha : float
            The posterior probability outside the interval, half of it on each side.

        Returns
        -------
        DataFrame
            ``n``, which is 0 without data; ``unpooled``, the group's own estimate; ``pooled``, the
            prior's mean; ``shrunk``, the posterior's; ``reliability``; ``se``, the posterior's sd;
            and the interval's ``lower`` and ``upper`` limits.
        """
        require_alpha(alpha)
        update = self._update
        lower, upper = (update.mixture or update.posterior).interval(alpha)
        whole = ((update.n % 1 == 0) & (update.n < 2**63)).all()
        return pd.DataFrame(
            {
                "n": update.n.astype(np.int64 if whole else float),
                "unpooled": update.mle,
                "pooled": update.prior.mean[()],
                "shrunk": update.posterior.mean,
                "reliability": update.reliability,
                "se": update.posterior.sd,
                "lower": lower,
                "upper": upper,
            },
            index=self._index.copy(),
        )

    def plot(self, groups: Any = None, *, ax: Any = None) -> Any:
        """Draw the prior, the likelihood and the posterior.

        Up to twelve groups get a row of the three curves each. For more, the prior is drawn over
        histograms of the likelihoods' peaks and of the posterior means.

        Parameters
        ----------
        groups : label or list of labels, optional
            The rows of `summary` to draw. The default is all of them.
        ax : matplotlib.axes.Axes, optional
            Where to draw. The default is a new figure.

        Returns
        -------
        matplotlib.figure.Figure
        """
        update = self._update
        rows = np.arange(len(self._index)) if groups is None else self._positions(groups)
        curves = update.prior[rows], update.likelihood[rows], update.posterior[rows]
        labels = self._index[rows] if self._named else None
        return plot_update(*curves, update.mle[rows], labels, update.quantity, ax)

    def _positions(self, groups: Any) -> Ints:
        several = pd.api.types.is_list_like(groups) and not isinstance(groups, tuple)
        labels: list[Hashable] = list(groups) if several else [groups]
        index = self._index.to_flat_index()
        unknown = [label for label in labels if label not in index]
        if unknown or not labels:
            raise ValueError(
                f"groups must be labels of the summary's rows, such as {examples(index[:3])}, "
                f"not {examples(unknown) or 'an empty list'}."
            )
        return index.get_indexer_for(pd.Index(labels, tupleize_cols=False))
