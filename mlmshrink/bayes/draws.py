"""What any posterior sample offers: summaries, diagnostics, plots and export."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags
from mlmshrink.confidence import percentiles
from mlmshrink.display import Tabular
from mlmshrink.effects.parameters import positions_of
from mlmshrink.notices import examples, warn
from mlmshrink.plots import posterior

# The limits that Vehtari et al. (2021) recommend.
_MOST_RHAT, _LEAST_ESS_PER_CHAIN = 1.01, 100
# With fewer, what the chains can have missed is too little to move a 95% interval.
_MOST_DIVERGENT = 0.005
_MOST_PANELS = 8


def tree_name(name: str) -> str:
    """A name without the slash, which would separate the nodes of a ``DataTree``."""
    return name.replace("/", "÷")


class Draws(Tabular):
    """A sample from a posterior."""

    def __init__(self, table: pd.DataFrame, chains: int, diverged: Flags | None = None) -> None:
        self._shape = chains, len(table) // chains
        self._diverged = np.zeros(len(table), bool) if diverged is None else diverged
        index = pd.MultiIndex.from_product(map(range, self._shape), names=["chain", "draw"])
        self._table = table.set_axis(index)

    @property
    def draws(self) -> pd.DataFrame:
        """A row for each ``chain`` and ``draw``, and a column for each parameter."""
        return self._table.copy()

    @property
    def divergences(self) -> int:
        """The number of Hamiltonian trajectories after the warm-up whose energy ran away.

        Each was rejected, so the target is intact, but many are a sign of a part that is missed.
        """
        return int(self._diverged.sum())

    def summary(self, alpha: float = 0.05) -> pd.DataFrame:
        """Each parameter's posterior, with a warning if the chains have not mixed.

        Returns
        -------
        DataFrame
            ``mean, sd``, the `conf_int`, and ArviZ's ``r_hat, ess_bulk, ess_tail``.
        """
        moments = pd.DataFrame({"mean": self._table.mean(), "sd": self._table.std()})
        table = pd.concat([moments, self.conf_int(alpha), self._diagnostics], axis=1)
        return table.rename_axis(columns=f"{n:,} divergent" if (n := self.divergences) else None)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Equal-tailed credible intervals of the level ``1 - alpha``, as ``lower, upper``."""
        self._warn_unless_mixed()
        return percentiles(self._table, alpha)

    @cached_property
    def _diagnostics(self) -> pd.DataFrame:
        # With xarray installed this import takes a second, which a plain fit should not pay.
        from arviz_stats.base.array import array_stats

        values = self._table.to_numpy().T.reshape(-1, *self._shape)
        # ArviZ takes a range below 1e-15 for a constant, whatever the units.
        values = values / np.abs(values).max(axis=(1, 2), keepdims=True)
        half = self._shape[1] // 2
        chains = (
            values if self._shape[0] > 1 else values[:, 0, : 2 * half].reshape(len(values), 2, half)
        )
        columns = {
            "r_hat": array_stats.rhat(chains),
            "ess_bulk": array_stats.ess(values, method="bulk"),
            "ess_tail": array_stats.ess(values, method="tail", prob=(0.05, 0.95)),
        }
        return pd.DataFrame(columns, self._table.columns)

    def _warn_unless_mixed(self) -> None:
        table = self._diagnostics
        ess = table[["ess_bulk", "ess_tail"]].min(axis=1)
        mixed = (table["r_hat"] <= _MOST_RHAT) & (ess >= _LEAST_ESS_PER_CHAIN * self._shape[0])
        if ess.isna().all():
            warn("There are too few draws to tell whether the chains have mixed. Take more.")
        elif not mixed.all():
            warn(
                f"The chains have not mixed for {examples(table.index[~mixed])}: R-hat is up to "
                f"{table['r_hat'].max():.3f}, and the effective sample size as low as "
                f"{ess.min():.0f}. Take more draws, or give tighter priors."
            )
        if self._diverged.mean() > _MOST_DIVERGENT:
            warn(
                f"{self.divergences:,} of {len(self._table):,} trajectories diverged, so the "
                "chains may have missed a narrow part of the posterior. Give tighter priors."
            )

    def to_datatree(self) -> Any:
        """The draws as an ``xarray.DataTree`` for ArviZ. Needs xarray."""
        return self._datatree({})

    def _datatree(self, more: dict[str, Any], coordinates: dict[str, Any] | None = None) -> Any:
        try:
            import xarray
        except ImportError as error:
            raise ImportError("to_datatree() needs xarray. Install it, or ArviZ.") from error
        dimensions = {"chain": np.arange(self._shape[0]), "draw": np.arange(self._shape[1])}
        scalars = [
            (name, (tuple(dimensions), values.to_numpy().reshape(self._shape)))
            for name, values in self._table.items()
        ]
        variables = {}
        for name, variable in [*scalars, *more.items()]:
            while (name := tree_name(name)) in variables or name in dimensions:
                name += "_"
            variables[name] = variable
        dataset = xarray.Dataset(variables, dimensions | (coordinates or {}))
        flags = {"diverging": (tuple(dimensions), self._diverged.reshape(self._shape).copy())}
        groups = {"posterior": dataset.copy(deep=True)}
        return xarray.DataTree.from_dict(
            groups | {"sample_stats": xarray.Dataset(flags, dimensions)}
        )

    def plot_trace(self, parameters: str | Sequence[str] | None = None, fig: Any = None) -> Any:
        """Draw each chain's histogram and path, and return the figure.

        By default for all parameters, or for eight: the sds first, and the correlations last.
        """
        return posterior.plot_trace(self._chosen(parameters), fig)

    def plot_pairs(self, parameters: str | Sequence[str] | None = None, fig: Any = None) -> Any:
        """Draw each pair of parameters, chosen as in `plot_trace`, and return the figure."""
        return posterior.plot_pairs(self._chosen(parameters), fig)

    def _chosen(self, parameters: str | Sequence[str] | None) -> pd.DataFrame:
        if parameters is None:
            names = self._table.columns
            ranks = 1.0 * names.str.startswith("cor(") - names.str.match(r"sd\(|sigma_*$")
            return self._table.iloc[:, np.sort(np.argsort(ranks, kind="stable")[:_MOST_PANELS])]
        return self._table.iloc[:, positions_of(parameters, self._table.columns)]

    def _shown(self) -> pd.DataFrame:
        return self.summary()
