"""Values of pandas, time zones and long doubles, as built-in types and portable NumPy arrays.

pandas' pickles do not pass between its versions, and not every machine has long doubles. Each such
value becomes a dict of its parts, with its kind under the key `_KIND`.
"""

import datetime
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype

from mlmshrink.formula.table import Column
from mlmshrink.zones import Zone, plain_zone, time_zone

_KIND = "__kind__"
_ATOMS = (str, int, float, bool, bytes, type(None), range)
# What `infer_dtype` calls arrays of objects that need no look at each.
_PLAIN_OBJECTS = ("string", "bytes", "integer", "boolean", "empty")
_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_STANDARD_ZONES = (ZoneInfo, datetime.timezone, type(None))
_NARROWER = {"g": np.float64, "G": np.complex128}


def plain(value: Any) -> Any:
    """A value, and all that it contains, in plain form. Other classes stay as they are."""
    if type(value) in _ATOMS:
        return value
    if type(value) is dict:
        if all(type(key) is str and key != _KIND for key in value):
            return {key: plain(item) for key, item in value.items()}
        return _parts("dict", items=list(value.items()))
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if type(value) in (set, frozenset):
        return _parts(type(value).__name__, items=list(value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        if pd.api.types.infer_dtype(value.ravel(), skipna=False) in _PLAIN_OBJECTS:
            return value
        return _parts("objects", items=list(value.flat), shape=value.shape)
    if isinstance(value, datetime.tzinfo) and not isinstance(value, _STANDARD_ZONES):
        return _parts("zone", zone=plain_zone(value))
    return value if (parts := plain_parts(value)) is None else parts


def plain_parts(value: Any) -> Any:
    """The plain form of a value of pandas, a zoned date or a long double. None for any other."""
    match value:
        case np.ndarray() | np.generic() if value.dtype.char in _NARROWER:
            return value.astype(_NARROWER[value.dtype.char])
        case pd.MultiIndex():
            codes = [np.array(level_codes) for level_codes in value.codes]
            return _parts("multi", levels=list(value.levels), codes=codes, names=list(value.names))
        case pd.RangeIndex():
            values = range(value.start, value.stop, value.step)
            return _parts("range", values=values, name=value.name)
        case pd.Index():
            freq = value.freqstr if value.dtype.kind in "mM" and hasattr(value, "freq") else None
            return _parts("index", values=value.array, name=value.name, freq=freq)
        case pd.Series():
            return _parts("series", values=value.array, index=value.index, name=value.name)
        case pd.DataFrame():
            arrays = [column.array for _, column in value.items()]
            return _parts("frame", arrays=arrays, index=value.index, columns=value.columns)
        case ExtensionArray():
            return _array_parts(value)
        case ExtensionDtype():
            return _parts("dtype", values=pd.array([], value))
        case pd.Timestamp():
            return _parts("timestamp", utc=value.asm8, zone=value.tz and plain_zone(value.tz))
        case pd.Timedelta():
            return _parts("timedelta", value=value.asm8)
        case pd.Period():
            return _parts("period", ordinal=value.ordinal, freq=value.freqstr)
        case pd.Interval():
            return _parts("interval", left=value.left, right=value.right, closed=value.closed)
        case _ if value is pd.NA or value is pd.NaT:
            return _parts("missing", name="NA" if value is pd.NA else "NaT")
        case datetime.datetime() if not isinstance(value.tzinfo, _STANDARD_ZONES):
            utc = value.astimezone(datetime.UTC).replace(tzinfo=None)
            return _parts("datetime", utc=utc, zone=plain_zone(value.tzinfo))
    return None


def _array_parts(array: Any) -> Any:
    dtype = array.dtype
    if isinstance(dtype, pd.ArrowDtype):
        # The ordinary type, so that a file opens without pyarrow.
        return plain(Column.of(array).array)
    if isinstance(dtype, pd.CategoricalDtype):
        codes = np.array(array.codes)
        return _parts("categorical", codes=codes, levels=dtype.categories, ordered=dtype.ordered)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return _parts("zoned", utc=np.asarray(array.tz_convert(None)), zone=plain_zone(dtype.tz))
    if isinstance(dtype, pd.PeriodDtype):
        return _parts("periods", ordinals=array.asi8, dtype=str(dtype))
    if isinstance(dtype, pd.IntervalDtype):
        return _parts("intervals", left=array.left, right=array.right, closed=array.closed)
    if isinstance(array, _MASKED):
        values = array.to_numpy(dtype.numpy_dtype, na_value=0)
        return _parts("masked", values=values, missing=array.isna())
    if isinstance(dtype, pd.StringDtype) and dtype.na_value is pd.NA:
        return _parts("strings", values=array.to_numpy(object, na_value=None))
    values = np.asarray(array)
    # Text in this pandas' default type gets the default type of the pandas that reads it.
    if dtype == pd.Index([""]).array.dtype and pd.api.types.infer_dtype(values) == "string":
        return _parts("text", values=values)
    return plain(values)


def _parts(kind: str, **parts: Any) -> dict[str, Any]:
    return {_KIND: kind} | {key: plain(part) for key, part in parts.items()}


def revived(value: Any) -> Any:
    """The value that has this plain form."""
    if type(value) in (list, tuple):
        return type(value)(map(revived, value))
    if type(value) is not dict:
        return value
    parts = {key: revived(part) for key, part in value.items()}
    return _BUILDERS[parts.pop(_KIND)](**parts) if _KIND in parts else parts


def _index(values: Any, name: Any, freq: str | None) -> pd.Index:
    index = pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
    if freq is not None:
        # The name of a custom calendar leaves out its holidays, and may not fit the dates.
        with suppress(ValueError):
            index.freq = freq
    return index


def _series(values: Any, index: pd.Index | None = None, name: Any = None) -> pd.Series:
    return pd.Series(values, index, values.dtype, name)


def _frame(arrays: list[Any], index: pd.Index, columns: pd.Index) -> pd.DataFrame:
    numbered = pd.DataFrame(dict(enumerate(map(_series, arrays))), pd.RangeIndex(len(index)))
    return numbered.set_axis(index).set_axis(columns, axis=1)


def _timestamp(utc: np.datetime64, zone: Zone | None) -> pd.Timestamp:
    stamp = pd.Timestamp(utc)
    return stamp if zone is None else stamp.tz_localize("UTC").tz_convert(time_zone(zone))


def _masked(values: Any, missing: Any) -> Any:
    array = pd.array(values)
    array[missing] = pd.NA
    return array


_BUILDERS: dict[str, Callable[..., Any]] = {
    "dict": lambda items: dict(items),
    "set": lambda items: set(items),
    "frozenset": lambda items: frozenset(items),
    "objects": lambda items, shape: np.fromiter(items, object, len(items)).reshape(shape),
    "zone": time_zone,
    "multi": lambda **parts: pd.MultiIndex(**parts, verify_integrity=False),
    "range": lambda values, name: pd.RangeIndex.from_range(values, name),
    "index": _index,
    "series": _series,
    "frame": _frame,
    "dtype": lambda values: values.dtype,
    "timestamp": _timestamp,
    "timedelta": pd.Timedelta,
    "period": pd.Period,
    "interval": pd.Interval,
    "missing": lambda name: getattr(pd, name),
    "datetime": lambda utc, zone: utc.replace(tzinfo=datetime.UTC).astimezone(time_zone(zone)),
    "categorical": lambda codes, levels, ordered: pd.Categorical.from_codes(codes, levels, ordered),
    "zoned": lambda utc, zone: pd.array(utc).tz_localize("UTC").tz_convert(time_zone(zone)),
    "periods": lambda ordinals, dtype: pd.arrays.PeriodArray(ordinals, dtype),
    "intervals": lambda **parts: pd.arrays.IntervalArray.from_arrays(**parts),
    "masked": _masked,
    "strings": lambda values: pd.array(values, "string"),
    "text": lambda values: pd.Index(values).array,
}

# pandas 2 pickled its zones as these calls of pytz, which pandas 3 does not install.
_PYTZ: dict[str, Callable[..., datetime.tzinfo]] = {
    "_p": lambda name, *_: ZoneInfo(name),
    "_UTC": lambda: datetime.UTC,
    "FixedOffset": lambda minutes: time_zone(60 * minutes),
}


class Unpickler(pickle.Unpickler):
    """Reads plain forms that stand in a pickle as persistent ids, and pytz's zones without it."""

    def persistent_load(self, pid: Any) -> Any:
        """The value that has this plain form."""
        return revived(pid)

    def find_class(self, module: str, name: str) -> Any:
        """A class or function by name."""
        try:
            return super().find_class(module, name)
        except ModuleNotFoundError:
            if module == "pytz" and name in _PYTZ:
                return _PYTZ[name]
            raise
