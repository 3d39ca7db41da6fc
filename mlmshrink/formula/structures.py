"""The correlation structures as users name them. Each reads its columns and places the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
from scipy import sparse, spatial
from scipy.sparse import csgraph

from mlmshrink.arrays import Floats, Ints, series_order
from mlmshrink.formula import labels
from mlmshrink.formula.frame import Frame
from mlmshrink.formula.known import known_matrix
from mlmshrink.formula.residuals import Residuals, level_names
from mlmshrink.formula.series import Placed, SeriesReader, listed
from mlmshrink.formula.table import Table
from mlmshrink.formula.times import learn_clock, learn_grid, read_times, span_text
from mlmshrink.notices import level_text, warn


class Structure:
    """Independence. Other structures override what differs.

    Attributes
    ----------
    title, limit
        What the summary calls such residuals, and their correlation at a bound.
    default_scale
        The residual variance, if the structure gives it.
    """

    title: ClassVar[str] = ""
    limit: ClassVar[str] = "a singular matrix"
    default_scale: ClassVar[float | None] = None

    def columns(self) -> dict[str, list[Any]]:
        """By argument, the names of the columns that it reads."""
        return {}

    def place(self, table: Table, frame: Frame) -> Placed:
        """Read the complete rows of a table."""
        count = len(frame.index)
        return Placed({}, np.zeros((1, count)), np.arange(count))

    @classmethod
    def describe(cls, learnt: Residuals, values: Floats, nearest: float) -> str:
        """The summary's line, given the parameters and the correlation at the smallest gap."""
        along = f" in {', '.join(learnt.axes)}" * bool(learnt.axes)
        within = "" if learnt.series is None else f" within {':'.join(learnt.series.names)}"
        lone = f": {learnt.parameters[0]} = {values[0]:.4g}" if len(values) == 1 else ""
        return f"Residuals are {cls.title}{along}{within}{lone}"

    @classmethod
    def question(cls, learnt: Residuals, values: Floats, places: Floats, series: Ints) -> None:
        """Warn if the estimates may come from a mistake in the rows, which are sorted."""

    @classmethod
    def in_other_study(cls, learnt: Residuals, places: Floats, series: Ints) -> dict[str, Any]:
        """The ``settings`` that change when responses are drawn for other rows."""
        return {}


@dataclass(frozen=True, kw_only=True)
class AR1(Structure):
    """Residuals of one series have the correlation ``rho ** abs(time - other_time)``.

    Parameters
    ----------
    time : str
        A column of numbers, dates, periods or durations, or an ordered Categorical, whose levels
        are one step apart. Calendar steps, such as months, are regular steps. ``rho`` is per unit
        for numbers, and otherwise per day or per a span near the gaps, which the summary names.
    within : str or list of str, optional
        The columns that identify a series. Without any, all rows are one series.
    """

    time: str
    within: str | Sequence[str] = ()
    title, limit = "AR(1)", "±1"

    def columns(self) -> dict[str, list[Any]]:  # noqa: D102
        return {"time": [self.time], "within": listed(self.within)}

    def place(self, table: Table, frame: Frame) -> Placed:  # noqa: D102
        reader, column = SeriesReader(frame, self.within), frame.columns[self.time]
        clock, visits = learn_clock(self.time, column), None
        if column.kind in ("number", "date"):
            times = read_times(self.time, column, clock)
        else:
            codes, visits = reader.ordered_visits(self.time, "AR1")
            times = codes.astype(float)
        noise = 4 * np.spacing(np.abs(times).max())
        earlier, later = reader.successive(self.time, times, noise)
        step, regular, clock = learn_grid(clock, earlier, later, noise)
        typical = float(
            np.median(np.rint((later - earlier) / step) if regular else (later - earlier) / step)
        )
        settings = {
            "step": step,
            "typical": typical,
            "regular": regular,
            "unit": clock.unit if clock else 1.0,
        }
        learnt = {"parameters": ["rho"], "axes": [self.time], "visits": visits, "clock": clock}
        return reader.placed(learnt, settings, times, reader.few_visits(self.time))

    @classmethod
    def describe(cls, learnt: Residuals, values: Floats, nearest: float) -> str:  # noqa: D102
        (rho,), step, unit = values, learnt.settings["step"], learnt.settings["unit"]
        # Next to one, the digits that matter come after the nines.
        digits = 4 if not 0.99 < rho < 1 else 3 - int(np.log10(1 - rho))
        shown = f"rho = {rho:.{digits}g}" if rho or nearest <= 0 else "rho is below 1e-300"
        line = f"{super().describe(learnt, values[:0], nearest)}: {shown}"
        if learnt.clock is None and step == 1:
            return line
        if nearest < 0:
            return f"{line} per step of {learnt.step_text}"
        line += " per " + ("unit" if learnt.clock is None else span_text(unit).removeprefix("1 "))
        if np.isclose(step / unit, 1):
            return line
        return f"{line}, and {nearest:.4g} at the smallest gap of {learnt.step_text}"

    @classmethod
    def question(cls, learnt: Residuals, values: Floats, places: Floats, series: Ints) -> None:  # noqa: D102
        if values[0] >= 0:
            return
        odd = np.rint(np.diff(places[0])[np.diff(series) == 0] / learnt.settings["step"]) % 2
        if odd.mean() < 0.2:
            warn(
                f"rho is negative, but its sign rests on only {odd.sum():,.0f} of the {len(odd):,} "
                "gaps: those that are an odd multiple of the smallest. Check the times of the "
                "closest visits."
            )

    @classmethod
    def in_other_study(cls, learnt: Residuals, places: Floats, series: Ints) -> dict[str, Any]:  # noqa: D102
        times = places[0, order := series_order(places[0], series)]
        later = np.flatnonzero(np.diff(series[order]) == 0) + 1
        steps = learnt.steps_between(times[later - 1], times[later])
        return {"regular": learnt.settings["regular"] and np.allclose(steps, steps.round())}


@dataclass(frozen=True, kw_only=True)
class Unstructured(Structure):
    """Each visit has its own variance, and each pair of visits its own correlation.

    Parameters
    ----------
    time : str
        The column that names the visit, or the outcome. It may hold labels.
    within : str or list of str
        The columns that identify a series, such as the subject.
    by : str, optional
        A column that is constant within each series, such as the arm. Each of its levels gets a
        matrix of its own.
    """

    time: str
    within: str | Sequence[str]
    by: str | None = None
    title = "unstructured"

    def columns(self) -> dict[str, list[Any]]:  # noqa: D102
        return {
            "time": [self.time],
            "within": listed(self.within),
            "by": [self.by] * (self.by is not None),
        }

    def place(self, table: Table, frame: Frame) -> Placed:  # noqa: D102
        reader = SeriesReader(frame, self.within)
        parts = [*([reader.constant(self.by)] if self.by else []), reader.visits(self.time)]
        codes, visits = labels.combinations(parts)
        groups = np.asarray(visits.codes[0], int) if self.by else np.zeros(len(visits), int)
        pairs = [(a, b) for a, b in combinations(range(len(visits)), 2) if groups[a] == groups[b]]
        together = reader.seen_together(codes)
        if apart := [[level_text(visits[n]) for n in pair] for pair in pairs if not together[pair]]:
            raise ValueError(
                f"No series has rows at both {apart[0][0]!r} and {apart[0][1]!r} of {self.time!r}, "
                f"so their correlation cannot be estimated. {len(apart):,} of {len(pairs):,} pairs "
                "are like that. Merge or drop visits, or use Toeplitz or AR1."
            )
        names = level_names("cor", visits, pairs)
        learnt = {"parameters": names, "axes": [self.time], "visits": visits}
        return reader.placed(learnt, {"groups": groups}, codes, parts)._replace(strata=parts)


@dataclass(frozen=True, kw_only=True)
class Toeplitz(Structure):
    """Residuals that are equally many visits apart have one correlation.

    Parameters
    ----------
    time : str
        Numbers, dates or an ordered Categorical. Only the order of the visits counts.
    within : str or list of str
        The columns that identify a series.
    """

    time: str
    within: str | Sequence[str]
    title = "Toeplitz"

    def columns(self) -> dict[str, list[Any]]:  # noqa: D102
        return {"time": [self.time], "within": listed(self.within)}

    def place(self, table: Table, frame: Frame) -> Placed:  # noqa: D102
        reader = SeriesReader(frame, self.within)
        reader.ordered_visits(self.time, "Toeplitz")
        codes, visits = reader.visits(self.time)
        together, lags = reader.seen_together(codes), range(1, len(visits))
        if unseen := [lag for lag in lags if not together.diagonal(lag).any()]:
            raise ValueError(
                f"No series has two rows that are {unseen[0]} visits apart, such as at "
                f"{level_text(visits[0])!r} and {level_text(visits[unseen[0]])!r} of "
                f"{self.time!r}, so their correlation cannot be estimated. Merge or drop visits, "
                "or use AR1."
            )
        learnt = {
            "parameters": [f"rho({lag})" for lag in lags],
            "axes": [self.time],
            "visits": visits,
        }
        return reader.placed(learnt, {"lags": len(lags)}, codes, [(codes, visits)])


@dataclass(frozen=True, kw_only=True)
class CompoundSymmetry(Structure):
    """All residuals of one series have one correlation, which may be negative.

    Parameters
    ----------
    time : str, optional
        The column that names the visit. It labels the table of covariances, and gives the lags of
        ``autocorrelation``.
    within : str or list of str
        The columns that identify a series.
    """

    time: str | None = None
    within: str | Sequence[str]
    title = "compound symmetric"

    def columns(self) -> dict[str, list[Any]]:  # noqa: D102
        return {"time": [self.time] * (self.time is not None), "within": listed(self.within)}

    def place(self, table: Table, frame: Frame) -> Placed:  # noqa: D102
        reader = SeriesReader(frame, self.within)
        visits = 0 * reader.codes
        if self.time is not None:
            reader.successive(self.time, visits := reader.encode(self.time)[0])
        shown = [] if self.time is None else reader.few_visits(self.time)
        settings = {"longest": int(np.bincount(reader.codes).max())}
        return reader.placed({"parameters": ["rho"]}, settings, visits, shown)

    @classmethod
    def in_other_study(cls, learnt: Residuals, places: Floats, series: Ints) -> dict[str, Any]:  # noqa: D102
        return {"longest": max(int(np.bincount(series).max()), 2)}


@dataclass(frozen=True, kw_only=True)
class Exponential(Structure):
    """Residuals of one series have the correlation ``exp(-distance / range)``.

    Parameters
    ----------
    coords : str or list of str
        Numeric columns in one unit, between which the distance is Euclidean.
    within : str or list of str, optional
        The columns that identify a series. Without any, all rows are one series.
    """

    coords: str | Sequence[str]
    within: str | Sequence[str] | None = None
    title = "exponentially correlated"

    def columns(self) -> dict[str, list[Any]]:  # noqa: D102
        return {"coords": listed(self.coords) or [None], "within": listed(self.within)}

    def place(self, table: Table, frame: Frame) -> Placed:  # noqa: D102
        reader, axes = SeriesReader(frame, self.within), listed(self.coords)
        points = np.array([reader.coordinate(name) for name in axes])
        # One more coordinate puts the other series further off than any point of a row's own.
        far = 2 * np.ptp(points, axis=1).sum() + 1
        tree = spatial.KDTree(np.vstack([points, far * reader.codes]).T)
        nearest = tree.query(tree.data, 2)[0][:, 1]
        reader.refuse_repeats(
            axes, np.flatnonzero(nearest <= 4 * np.spacing(np.abs(points).max()))[1::2]
        )
        step = float(nearest.min())
        settings = {"step": step, "typical": float(np.median(nearest[nearest < far])) / step}
        shown = reader.few_visits(axes[0]) if len(axes) == 1 else []
        return reader.placed({"parameters": ["range"], "axes": axes}, settings, points, shown)


@dataclass(frozen=True, eq=False)
class KnownCovariance(Structure):
    """The residuals have a given covariance, as correlated effect sizes in a meta-analysis do.

    Parameters
    ----------
    V : array, DataFrame or SciPy sparse matrix
        A row and a column for each row of the data, in its order. A DataFrame is aligned on the
        data's index. Rows that the fit drops are dropped here too.
    """

    V: Any
    title, default_scale = "correlated as given", 1.0

    def place(self, table: Table, frame: Frame) -> Placed:  # noqa: D102
        variances, matrix = known_matrix(self.V, table, frame.dropped.others(len(table)))
        series = csgraph.connected_components(sparse.csr_matrix(matrix), directed=False)[1]
        learnt = {"settings": {"matrix": (matrix.data, matrix.indices, matrix.indptr)}}
        places = np.arange(len(series), dtype=float)[None]
        return Placed(learnt, places, series.astype(int), variances=variances)

    @classmethod
    def in_other_study(cls, learnt: Residuals, places: Floats, series: Ints) -> dict[str, Any]:  # noqa: D102
        raise ValueError(
            "KnownCovariance has a matrix for the fitted rows only. Leave out the other rows, or "
            "give power() a formula with their own matrix."
        )


STRUCTURES: dict[str, type[Structure]] = {"": Structure} | {
    kind.__name__: kind
    for kind in (AR1, Unstructured, Toeplitz, CompoundSymmetry, Exponential, KnownCovariance)
}
