"""The functions that every formula can call: patsy's, and those that R users expect."""

import math
from typing import Any

import numpy as np
import pandas as pd
import patsy
import patsy.builtins

from mlmshrink.arrays import Floats
from mlmshrink.formula.group_means import GROUP_MEANS


class _FromAllRows:
    """The part of patsy's stateful-transform protocol that only collects the rows.

    ``learn`` uses nothing but sums over them, so that it also takes a Dask array.
    """

    def memorize_chunk(self, x: Any, *args: Any, **kwargs: Any) -> None:
        vars(self).setdefault("chunks", []).append(np.asarray(x, dtype=float))
        self.arguments = args, kwargs

    def memorize_finish(self) -> None:
        args, kwargs = vars(self).pop("arguments")
        self.learn(np.concatenate(vars(self).pop("chunks")), *args, **kwargs)

    def learn(self, x: Floats, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError


class Polynomial(_FromAllRows):
    """R's ``poly``: polynomials that are orthonormal over the training rows."""

    def learn(self, x: Floats, degree: int = 1, raw: bool = False) -> None:
        """Find the three-term recurrence (Stieltjes' procedure)."""
        if x.ndim != 1 or degree != int(degree) or degree < 1:
            raise ValueError("poly takes one column and a whole degree of at least 1")
        self.mean = float(x.mean())
        self.centres: list[float] = []
        self.norms = [len(x) ** 0.5]
        x, previous, current = x - self.mean, np.zeros_like(x), np.full_like(x, 1 / self.norms[0])
        for _ in range(int(degree)):
            self.centres.append(float((x * current**2).sum()))
            following = (x - self.centres[-1]) * current - self.norms[-1] * previous
            self.norms.append(float((following**2).sum()) ** 0.5)
            if self.norms[-1] <= 1e-9 * max(self.norms[1:]) + 1e-15 * abs(self.mean):
                raise ValueError("the degree must be less than the number of distinct values")
            previous, current = current, following / self.norms[-1]

    def transform(self, x: Any, degree: int = 1, raw: bool = False) -> Floats:
        """One column for each degree."""
        x = np.asarray(x, dtype=float)
        if raw:
            return np.asarray(x[:, None] ** np.arange(1, degree + 1))
        columns = [np.zeros_like(x), np.full_like(x, 1 / self.norms[0])]
        for centre, before, norm in zip(self.centres, self.norms, self.norms[1:], strict=False):
            columns.append(((x - self.mean - centre) * columns[-1] - before * columns[-2]) / norm)
        return np.transpose(columns[2:])


class Standardize(_FromAllRows):
    """patsy's ``standardize`` without its Python loop over the rows, and with R's arguments."""

    # Whether the spread is that around the given centre, instead of around the mean.
    _AS_IN_R = False

    def learn(
        self, x: Floats, center: Any = True, rescale: Any = True, ddof: int | None = None,
        scale: Any = None,
    ) -> None:  # fmt: skip
        """Find the centre and the spread, unless numbers are given for them."""
        rescale, mean = rescale if scale is None else scale, np.asarray(x.mean(axis=0))
        self.mean = mean if _is_true(center) else np.asarray(center, dtype=float)
        as_in_r = self._AS_IN_R and not _is_true(center)
        squares = np.asarray(((x - (self.mean if as_in_r else mean)) ** 2).sum(axis=0))
        sd = np.sqrt(squares / (len(x) - (as_in_r if ddof is None else ddof)))
        self.sd = sd if _is_true(rescale) else np.where(rescale, rescale, 1.0)

    def transform(self, x: Any, *args: Any, **kwargs: Any) -> Floats:
        """Subtract the centre and divide by the spread."""
        return np.asarray((np.asarray(x, dtype=float) - self.mean) / self.sd)


class Scale(Standardize):
    """``standardize``, except that with another centre than the mean it is R's ``scale``."""

    _AS_IN_R = True


def _is_true(value: Any) -> bool:
    return isinstance(value, bool | np.bool_) and bool(value)


def _log(x: Any, base: float = math.e) -> Any:
    return np.log(x) / np.log(base)


def _factor(values: Any, levels: Any = None) -> Any:
    return patsy.builtins.C(values, levels=levels)


def _cbind(*columns: Any) -> Floats:
    return np.column_stack(columns)


_FROM_NUMPY = ("log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sin", "cos", "pi")

SUMMARIES: dict[str, Any] = {
    "mean": lambda x: pd.Series(x).mean(),
    "median": lambda x: pd.Series(x).median(),
    "sd": lambda x: pd.Series(x).std(),
    "var": lambda x: pd.Series(x).var(),
}

FUNCTIONS: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__ if name != "Q"},
    **{name: getattr(np, name) for name in _FROM_NUMPY},
    **SUMMARIES,
    **GROUP_MEANS,
    "standardize": patsy.stateful_transform(Standardize),
    "scale": patsy.stateful_transform(Scale),
    "poly": patsy.stateful_transform(Polynomial),
    "log": _log,
    "factor": _factor,
    "cbind": _cbind,
    "offset": patsy.builtins.I,
    "np": np,
    "TRUE": True,
    "FALSE": False,
}
