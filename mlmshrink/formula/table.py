"""Reading columns out of the user's table, whatever library it comes from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags

_NUMBERS = {"floating", "mixed-integer-float", "decimal", "empty"}
_TIMES = {"date", "datetime", "datetime64", "timedelta", "timedelta64", "time", "period"}


def plain_array(series: pd.Series) -> Any:
    """A Series' values: NumPy's array if it has one of NumPy's types, and otherwise pandas'."""
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


@dataclass(frozen=True)
class Column:
    """A column that shares no memory with the user's.

    Attributes
    ----------
    values
        A NumPy array of float64, int64 or bool; a Categorical for text and categories;
        a pandas array for integers or booleans with gaps; either for dates.
    kind
        "number", "boolean", "text", "category" or "date".
    """

    values: Any
    kind: str

    @classmethod
    def of(cls, values: Any) -> "Column":
        """Bring any one-dimensional array into this form."""
        dtype = values.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            return cls(pd.Categorical(values).copy(), "category")
        if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
            wide = {"f": np.float64, "b": np.bool_}.get(dtype.kind, np.int64)
            wide = np.uint64 if dtype == np.uint64 else wide
            return cls(np.array(values, dtype=wide), "boolean" if dtype.kind == "b" else "number")
        if dtype.kind == "c":
            raise TypeError("it holds complex numbers")

        content = pd.api.types.infer_dtype(values, skipna=True)
        series = pd.Series(values, copy=False)
        if content in _NUMBERS:
            return cls(series.to_numpy(dtype=float, na_value=np.nan, copy=True), "number")
        if content in _TIMES or dtype.kind in "mM":
            return cls(plain_array(series.infer_objects()).copy(), "date")
        if content in ("integer", "boolean"):
            gapped = series.convert_dtypes(dtype_backend="numpy_nullable").array
            if gapped.dtype.kind in "iub":
                kind = "boolean" if content == "boolean" else "number"
                return cls(gapped.copy(), kind) if series.hasnans else cls._complete(gapped)
        codes, labels = pd.factorize(values, sort=True)
        labels = pd.Index(labels, tupleize_cols=False)
        return cls(pd.Categorical.from_codes(codes, labels, validate=False), "text")

    @classmethod
    def _complete(cls, gapped: Any) -> "Column":
        return cls.of(gapped.to_numpy(dtype=gapped.dtype.numpy_dtype))

    @property
    def missing(self) -> Flags:
        """Which rows have no value."""
        return np.asarray(pd.isna(self.values))

    def take(self, rows: Flags) -> "Column":
        """Some rows, none of them missing."""
        values = self.values[rows]
        if self.kind in ("number", "boolean") and not isinstance(values, np.ndarray):
            return self._complete(values)
        return Column(values, self.kind)


class Table:
    """A pandas, Polars or Arrow table, or a dict of arrays, read one column at a time."""

    def __init__(self, data: Any) -> None:
        self.index: pd.Index
        if isinstance(data, Mapping):
            longest = max(
                (len(v) for v in data.values() if pd.api.types.is_list_like(v)), default=0
            )
            self.names, self.index = list(data), pd.RangeIndex(longest)
        elif isinstance(data, pd.DataFrame):
            self.names, self.index = data.columns.tolist(), data.index.copy()
        else:
            frame = nw.from_native(data, eager_only=True, pass_through=True)
            if not isinstance(frame, nw.DataFrame):
                raise TypeError(
                    "data must be a pandas or Polars DataFrame, an Arrow table or a dict of "
                    f"arrays, not {type(data).__name__}. Collect a lazy frame first."
                )
            data, self.names, self.index = frame, frame.columns, pd.RangeIndex(len(frame))
        self._data = data

    def __len__(self) -> int:
        return len(self.index)

    def column(self, name: str) -> Column:
        """One of the table's columns."""
        if self.names.count(name) > 1:
            raise ValueError(f"The data has more than one column named {name!r}. Rename one.")
        return self._aligned(self._data[name], f"Column {name!r}")

    def outside_array(self, values: Any, what: str) -> Column:
        """An array from outside the table, matched to its rows by position."""
        reordered = (
            isinstance(values, pd.Series)
            and len(values) == len(self)
            and not values.index.equals(self.index)
            and values.index.isin(self.index).all()
        )
        if reordered:
            raise ValueError(
                f"The index of {what} has the data's labels in another order, so its rows could be "
                "matched by label or by position. Put it in the data's order, or pass .to_numpy()."
            )
        return self._aligned(values, what)

    def _aligned(self, values: Any, what: str) -> Column:
        """Any sequence with one value for each of the table's rows."""
        if not isinstance(values, pd.Series | np.ndarray):
            values = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(values, list | tuple | np.ma.MaskedArray):
            values = pd.Series(values)
        shape = np.shape(values) if not isinstance(values, nw.Series) else values.shape
        if shape != (len(self),):
            raise ValueError(
                f"{what} has the shape {shape}, but the data has {len(self):,} rows. "
                "Give one value for each row."
            )
        try:
            if isinstance(values, nw.Series):
                return _from_narwhals(values)
            if isinstance(values, pd.Series):
                values = plain_array(values)
            return Column.of(values if hasattr(values, "dtype") else np.asarray(values))
        except TypeError as error:
            raise ValueError(f"{what} must hold numbers or labels: {error}.") from None


def _from_narwhals(series: nw.Series[Any]) -> Column:
    """Convert without pyarrow, and without making a Python object for each row."""
    dtype, missing = series.dtype, series.is_null().to_numpy()
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        text = series.cast(nw.String)
        if dtype != nw.String and nw.is_ordered_categorical(series):
            labels = series.cat.get_categories().to_list()
        else:
            labels = text.drop_nulls().unique().sort().to_list()
        codes = np.full(len(series), -1)
        if labels:
            numbered = text.drop_nulls().replace_strict(
                labels, range(len(labels)), return_dtype=nw.Int64
            )
            codes[~missing] = numbered.to_numpy()
        kind = "text" if dtype == nw.String else "category"
        return Column(pd.Categorical.from_codes(codes, labels, validate=False), kind)
    if missing.any() and (dtype.is_integer() or dtype == nw.Boolean):
        gapped = pd.array(series.fill_null(False if dtype == nw.Boolean else 0).to_numpy())
        gapped[missing] = pd.NA
        return Column.of(gapped)
    return Column.of(series.to_numpy())
