"""The options ``correlation=`` and ``variance_by=``, and learning a structure from the two."""

from typing import Any, NamedTuple, cast

import numpy as np

from mlmshrink.arrays import Floats
from mlmshrink.formula import labels
from mlmshrink.formula.frame import Frame
from mlmshrink.formula.residuals import INDEPENDENT, Cells, Residuals, ratio_names
from mlmshrink.formula.scope import unknown_column
from mlmshrink.formula.series import Factor, Placed, encoded, varies_within
from mlmshrink.formula.structures import STRUCTURES, Structure
from mlmshrink.formula.table import Table
from mlmshrink.limits import MAX_STRATA


class ResidualSpec(NamedTuple):
    """What the user asked of the residuals. The default is independence with one variance."""

    structure: Structure = Structure()
    variance_by: str | None = None

    @classmethod
    def of(cls, correlation: Any, variance_by: Any) -> "ResidualSpec":
        """Read the options of ``lmer``."""
        if correlation is None:
            return cls(variance_by=variance_by)
        if not isinstance(correlation, Structure):
            raise ValueError(
                "correlation must be mlm.AR1(time='column', within='column'), or likewise "
                f"{', '.join(list(STRUCTURES)[2:])}, not {correlation!r:.60}."
            )
        return cls(correlation, variance_by)

    @property
    def plain(self) -> bool:
        """Whether it is the default."""
        return not self.structure.title and self.variance_by is None

    def columns(self, table: Table) -> list[str]:
        """The names of the columns, which the table must have."""
        roles = self.structure.columns()
        roles["variance_by"] = [self.variance_by] * (self.variance_by is not None)
        for role, name in ((role, name) for role, names in roles.items() for name in names):
            if not isinstance(name, str):
                raise ValueError(
                    f"{role}= must be the name of a column, not a {type(name).__name__}."
                )
            if name not in table.names:
                raise ValueError(f"{role}=: {unknown_column(name, table.names)}")
        return [name for names in roles.values() for name in names]

    def learn(self, table: Table, frame: Frame) -> tuple[Residuals, dict[str, Any], Floats | None]:
        """The structure, the ``positions`` of a table's complete rows in it, and their weights."""
        if self.plain:
            return INDEPENDENT, {}, frame.weights
        placed = self.structure.place(table, frame)
        extra = [] if self.variance_by is None else [self._strata(frame, placed)]
        kind = next(
            name for name, each in reversed(STRUCTURES.items()) if isinstance(self.structure, each)
        )
        learnt, strata = (
            placed.learnt | {"kind": kind, "variance_by": self.variance_by or ""},
            np.zeros(len(placed.series), int),
        )
        if placed.strata or extra:
            strata, levels = labels.combinations([*placed.strata, *extra])
            factors = [
                labels.combinations(list(parts)) for parts in (placed.strata, extra) if parts
            ]
            of_strata = np.empty((len(factors), len(levels)), int)
            of_strata[:, strata] = [codes for codes, _ in factors]
            ratios = [name for _, each in factors for name in ratio_names(each)]
            learnt |= {"strata": levels, "factors": of_strata, "ratios": ratios}
        if placed.shown:
            cells = labels.combinations(list(placed.shown))[0]
            own_tables = [part for part in extra if len(varies_within(part[0], cells))]
            cells, index = labels.combinations([*own_tables, *placed.shown])
            rows = np.empty(len(index), int)
            rows[cells] = np.arange(len(cells))
            learnt["cells"] = Cells(index, placed.places[:, rows], strata[rows])
        weights = frame.weights
        if placed.variances is not None:
            weights = (1 if weights is None else weights) / placed.variances
        positions = {"places": placed.places, "series": placed.series, "strata": strata}
        return Residuals(**cast("dict[str, Any]", learnt)), positions, weights

    def _strata(self, frame: Frame, placed: Placed) -> Factor:
        codes, levels = encoded(frame, name := str(self.variance_by))
        if len(levels) == 1:
            raise ValueError(
                f"{name!r} has only one level in the rows that are used. Drop variance_by=."
            )
        if len(levels) > min(MAX_STRATA, len(codes) // 2):
            raise ValueError(
                f"{name!r} has {len(levels):,} levels in {len(codes):,} rows. variance_by= takes "
                f"up to {MAX_STRATA:,}, with two rows each on average. Merge levels, or use "
                "weights=."
            )
        if placed.strata and not len(
            varies_within(codes, labels.combinations(list(placed.strata))[0])
        ):
            raise ValueError(
                f"{type(self.structure).__name__} already gives each level of {name!r} variances "
                "of its own. Drop variance_by=."
            )
        return codes, levels
