"""Reading arguments that hold one number, or one for each group."""

from collections.abc import Mapping, Set, Sized
from typing import Any

import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats
from mlmshrink.formula.table import Column, Table
from mlmshrink.notices import examples


class Groups:
    """The arguments of a call as copies in float64, with NaN where a value is missing.

    Attributes
    ----------
    index
        The labels of the first Series, or the positions.
    scalar, labelled
        Whether every argument was one number, and whether any was a pandas Series.
    prior
        The parameters of the prior that were given. One that all groups share has no axis.
    """

    def __init__(self, data: dict[str, Any], prior: dict[str, Any]) -> None:
        prior = {name: value for name, value in prior.items() if value is not None}
        arguments = data | prior
        vectors = {name: v for name, v in arguments.items() if _is_vector(name, v)}
        series = [name for name, v in vectors.items() if isinstance(v, pd.Series)]
        for name in series[1:]:
            vectors[name] = _in_order(vectors[name], name, vectors[series[0]].index, series[0])
        if len({len(v) for v in vectors.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(v):,}" for name, v in vectors.items())
            raise ValueError(
                f"The numbers of values differ: {lengths}. "
                "Give one value for each group, or one number for all."
            )
        table = Table(vectors)
        if vectors and not len(table):
            raise ValueError(f"{next(iter(vectors))} is empty. Give at least one group.")

        self.scalar, self.labelled = not vectors, bool(series)
        self.index: pd.Index = table.index if vectors else pd.RangeIndex(1)
        self._values: dict[str, Floats] = {}
        for name, value in arguments.items():
            if name in vectors:
                self._values[name] = _numbers(table.outside_array(vectors[name], name), name)
            else:
                single = np.reshape(value, 1)
                column = Table({name: single}).outside_array(single, name)
                self._values[name] = _numbers(column, name).reshape(())
            self.refuse(name, np.isinf(self._values[name]), "finite", "Correct or remove it.")
        self.prior = {name: self._values[name] for name in prior}
        for name, values in self.prior.items():
            self.refuse(name, np.isnan(values), "a number", "Fill it in, or omit the argument.")

    def __getitem__(self, name: str) -> Floats:
        return np.broadcast_to(self._values[name], len(self.index))

    def refuse(self, name: str, bad: Flags, rule: str, remedy: str) -> None:
        """Raise a ``ValueError`` that names the groups in which an argument breaks a rule."""
        if not bad.any():
            return
        where = ""
        if bad.ndim and not self.scalar:
            more = f" and {bad.sum() - 1:,} more" if bad.sum() > 1 else ""
            where = f" in group {examples(self.index[bad][:1])}{more}"
        first = self[name][np.argmax(bad)]
        raise ValueError(f"{name} must be {rule}, but is {first:.15g}{where}. {remedy}")


def require_method(method: str) -> None:
    """Refuse an unknown way to estimate the prior."""
    if method not in ("ml", "moments"):
        raise ValueError(f'method must be "ml" or "moments", not {method!r:.60}.')


def require_several(observed: Flags, parameters: str) -> None:
    """Refuse to estimate a prior from fewer than two groups."""
    if observed.sum() < 2:
        raise ValueError(
            f"Estimating the prior needs at least two groups with data, not {observed.sum()}. "
            f"Give {parameters}, or pass all the groups in one call."
        )


def _is_vector(name: str, value: Any) -> bool:
    if value is None:
        raise ValueError(f"{name} is needed, and cannot be estimated here. Give its values.")
    if not pd.api.types.is_list_like(value):
        return False
    if isinstance(value, Mapping | Set) or not isinstance(value, Sized):
        raise ValueError(
            f"{name} must be a number, a list, an array or a Series, not a "
            f"{type(value).__name__}. Convert it to one of those."
        )
    return True


def _in_order(values: pd.Series, name: str, index: pd.Index, first: str) -> pd.Series:
    """A Series in the order of the first one's labels."""
    if values.index.equals(index):
        return values
    unique = index.is_unique and values.index.is_unique
    if unique and len(values) == len(index) and index.nlevels == values.index.nlevels:
        positions = values.index.get_indexer(index)
        if (positions >= 0).all():
            return values.iloc[positions].set_axis(index)
    raise ValueError(
        f"{name} cannot be matched to {first} by label, because their indexes hold "
        f"{'different' if unique else 'repeated'} labels. Give them one index, or pass "
        ".to_numpy() to match them by position."
    )


def _numbers(column: Column, name: str) -> Floats:
    if column.missing.all():
        return np.full(len(column.values), np.nan)
    if column.kind not in ("number", "boolean"):
        raise ValueError(
            f"{name} must hold numbers, not values such as "
            f"{examples(column.values[~column.missing][:1])}. Pass the values themselves, "
            "converted with pandas.to_numeric if need be."
        )
    return pd.Series(column.values).to_numpy(dtype=float, na_value=np.nan)
