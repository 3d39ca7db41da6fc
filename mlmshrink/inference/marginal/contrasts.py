"""Contrasts among a grid's means or slopes, adjusted within each cell of ``by``."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from mlmshrink.arrays import consecutive
from mlmshrink.effects.response_scale import back_transformed
from mlmshrink.engine.families.links import LINKS
from mlmshrink.inference.denominator import Denominator
from mlmshrink.inference.marginal.grid import Grid
from mlmshrink.inference.marginal.scales import Linearised, linear, on_mean_scale, through_link
from mlmshrink.inference.marginal.tables import as_index, tested
from mlmshrink.inference.marginal.weights import contrasts_of
from mlmshrink.inference.multiplicity import ADJUSTMENTS, adjusted
from mlmshrink.limits import require_memory

_USUAL_ADJUSTMENTS = {"pairwise": "tukey", "control": "dunnett", "consecutive": "dunnett"}


@dataclass(frozen=True)
class Plan:
    """What to compare: sets of a grid's columns, each with its method and its control."""

    factors: list[list[str]]
    methods: list[Any]
    controls: list[Any]

    @classmethod
    def of(cls, grid: Grid, method: Any, control: Any = None, *, cells: bool = False) -> "Plan":
        """Read the user's method, which is for each factor, or else for the ``cells`` as one."""
        if not (factors := grid.factors):
            raise ValueError("Name the factor whose levels are to be compared.")
        if cells or isinstance(method, Mapping | pd.DataFrame | pd.Series):
            factors = [[name for names in factors for name in names]]
        methods = list(method) if isinstance(method, list | tuple) else [method] * len(factors)
        if len(methods) != len(factors):
            raise ValueError(
                f"method has {len(methods)} entries, and needs one for each factor. Give weights "
                "a name, as in {'a - b': [1, -1, 0]}."
            )
        controlled = [n[-1] for n, m in zip(factors, methods, strict=True) if _is(m, "control")]
        if not isinstance(control, Mapping):
            control = (
                {} if control is None else dict.fromkeys(controlled or [factors[0][-1]], control)
            )
        levels = {grid.columns.find(name): level for name, level in control.items()}
        if not levels.keys() <= set(controlled):
            raise ValueError("control= is for the factors whose method is 'control'.")
        return cls(factors, methods, [levels.get(names[-1]) for names in factors])

    def adjustment(self, adjust: str | None) -> str:
        """The one that the user named, or for "auto" that of emmeans."""
        usual = _USUAL_ADJUSTMENTS.get(str(self.methods[0])) if len(self.methods) == 1 else None
        if (name := str(adjust).lower()) == "auto":
            return usual or "none"
        if name not in ADJUSTMENTS:
            raise ValueError(f"adjust must be one of {ADJUSTMENTS}, not {adjust!r}.")
        if name == "tukey" and usual != "tukey":
            raise ValueError(
                "Tukey's method is for all pairs. adjust='dunnett' suits any contrasts."
            )
        return name


def _is(method: Any, name: str) -> bool:
    return isinstance(method, str) and method == name


def of_contrasts(
    grid: Grid, plan: Plan, adjust: str | None, denominator: Denominator, alpha: float,
    *, ratios: bool | None,
) -> pd.DataFrame:  # fmt: skip
    """A row for each contrast. On the response's scale they are ratios, or else differences."""
    fit, adjust, ratios = grid.fit, plan.adjustment(adjust), _are_ratios(grid, ratios)
    families = [cells for _, cells in grid.cells.groupby(grid.by)] if grid.by else [grid.cells]
    families = [cells for cells in families if len(cells) > 1] or families
    parts = [_family(grid, plan, cells, "/" if ratios else "-") for cells in families]
    index = as_index(grid, pd.concat([labels for labels, _ in parts], ignore_index=True))
    weights = sparse.vstack([weights for _, weights in parts], format="csr")
    if ratios and (np.abs(weights.sum(axis=1)) > 1e-9 * abs(weights).sum(axis=1)).any():
        raise ValueError("Weights make a ratio only if they sum to zero. Use ratios=False.")
    categories = len(index) // weights.shape[0]
    weights = sparse.block_diag([weights] * categories, format="csr")
    weights *= grid.scale.log_base if ratios else 1

    if ratios:
        cells = through_link(grid, grid.scale.link)
    else:
        cells = (on_mean_scale if grid.mean else linear)(grid)
    rows = weights @ cells.rows
    # What cancels must be exactly zero, or it would seem to need an aliased column.
    rows *= ~(np.abs(rows) <= (1e-7 if grid.slope else 1e-13) * (abs(weights) @ np.abs(cells.rows)))
    found = Linearised(rows, None if cells.values is None else weights @ cells.values)
    table, spread = tested(fit, found, index, denominator, alpha)

    values, sizes = table.to_numpy(copy=True), [len(labels) for labels, _ in parts] * categories
    for place in consecutive(sizes) if adjust != "none" else ():
        if (known := np.isfinite((family := values[place])[:, 3])).sum() > 1:
            estimate, se, df, t = family[known, :4].T
            p, critical = adjusted(adjust, t, df, spread[place][known], alpha)
            family[known, 4:] = np.c_[p, estimate - critical * se, estimate + critical * se]
    table.iloc[:] = values
    table.attrs["adjust"] = adjust
    if ratios:
        table = back_transformed(table, LINKS["log"], "estimate", [])
    return table.assign(null=float(ratios)) if grid.mean else table


def _are_ratios(grid: Grid, asked: bool | None) -> bool:
    possible = grid.mean and grid.slope is None and grid.scale.ratio is not None
    if asked and not possible:
        raise ValueError(
            "Ratios need which='mean', means and not slopes, and a log, logit or cloglog link or "
            "log(y) on the left side. Leave ratios= out for differences."
        )
    if asked is None:
        return possible and grid.scale.categories is None
    return bool(asked)


def _family(
    grid: Grid, plan: Plan, cells: pd.DataFrame, sign: str
) -> tuple[pd.DataFrame, sparse.csr_array]:
    """The labels of the contrasts in one cell of ``by``, and their weights on all of the grid's."""
    levels = [grid.labels(cells[names].drop_duplicates()) for names in plan.factors]
    for names, own in zip(plan.factors, levels, strict=True):
        if len(own) < 2:
            name = names[-1]
            raise ValueError(
                f"{name!r} is held at one value. Give several: at={{{name!r}: [...]}}."
            )
    if math.prod(map(len, levels)) != len(cells):
        raise ValueError("Nested factors have no interaction. Name the outer one in by=.")
    count = math.prod(
        len(own) ** 2 / 2 if _is(method, "pairwise") else len(own)
        for own, method in zip(levels, plan.methods, strict=True)
    )
    size = 48 * count * len(grid.cells) / len(cells) * (len(grid.fit.design.fixed.names) + 10)
    require_memory(size, f"Comparing {len(cells):,} means", "Ask for fewer.")
    each = [
        contrasts_of(*arguments, sign)
        for arguments in zip(plan.methods, levels, plan.controls, strict=True)
    ]
    titles = [names[-1] for names in plan.factors] if len(each) > 1 else ["contrast"]
    labels = pd.MultiIndex.from_product([c.names for c in each], names=titles).to_frame(index=False)
    outer = grid.labels(cells[grid.by].iloc[np.zeros(len(labels), int)])
    chosen = sparse.eye_array(len(grid.cells), format="csr")[cells.index.to_numpy()]
    weights = reduce(sparse.kron, [c.weights for c in each]).tocsr() @ chosen
    weights.eliminate_zeros()
    return pd.concat([outer, labels], axis=1), weights
