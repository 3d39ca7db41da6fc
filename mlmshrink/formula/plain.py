"""Values of pandas as built-in types and NumPy's, whose pickles pass between its versions."""

import datetime
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray


def to_plain(value: Any) -> Any:
    """The value itself, or a tuple of its kind and its parts."""
    match value:
        case pd.Timestamp():
            return "timestamp", value.to_datetime64(), _zone(value)
        case pd.Timedelta():
            return "timedelta", value.to_timedelta64()
        case pd.Period():
            return "period", value.ordinal, value.freqstr
        case pd.Interval():
            return "interval", to_plain(value.left), to_plain(value.right), value.closed
        case datetime.date() | datetime.time():
            return type(value).__name__, value.isoformat()
        case pd.Series():
            return "series", to_plain(value.array), to_plain(value.index)
        case pd.Index():
            return "index", to_plain(np.asarray(value))
        case np.ndarray() | ExtensionArray():
            array = np.array(value)
            if array.dtype.kind != "O" or pd.api.types.infer_dtype(array) == "string":
                return array
            return "objects", *map(to_plain, array)
        case list() | tuple():
            return "list" if isinstance(value, list) else "tuple", *map(to_plain, value)
    return value


def _zone(time: pd.Timestamp) -> str | float | None:
    """The zone's name, or for one without a name its offset in seconds."""
    if (offset := time.utcoffset()) is None:
        return None
    return getattr(time.tz, "key", None) or getattr(time.tz, "zone", offset.total_seconds())


def _timestamp(utc: np.datetime64, zone: str | float | None) -> pd.Timestamp:
    if zone is None:
        return pd.Timestamp(utc)
    tz = zone if isinstance(zone, str) else datetime.timezone(datetime.timedelta(seconds=zone))
    return pd.Timestamp(utc).tz_localize("UTC").tz_convert(tz)


_BUILDERS: dict[str, Any] = {
    "timestamp": _timestamp,
    "timedelta": pd.Timedelta,
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": pd.Interval,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "time": datetime.time.fromisoformat,
    "series": pd.Series,
    "index": lambda values: pd.Index(values.tolist() if values.dtype.kind == "O" else values),
    "objects": lambda *values: np.fromiter(values, object),
    "list": lambda *values: list(values),
    "tuple": lambda *values: values,
}


def from_plain(plain: Any) -> Any:
    """The value that `to_plain` was given."""
    return _BUILDERS[plain[0]](*map(from_plain, plain[1:])) if isinstance(plain, tuple) else plain
