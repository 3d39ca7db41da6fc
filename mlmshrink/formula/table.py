"""Reading columns out of the user's table, whatever library it comes from."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from mlmshrink.arrays import Flags, Floats, Ints
from mlmshrink.formula.labels import as_list, encode

_NUMBERS = {"floating", "mixed-integer-float", "decimal", "empty"}
_TIMES = {"date", "datetime", "datetime64", "timedelta", "timedelta64", "time", "period"}


def is_partitioned(data: Any) -> bool:
    """Whether a table is a Dask DataFrame."""
    return bool(nw.dependencies.is_dask_dataframe(data))


def plain_array(series: pd.Series) -> Any:
    """A Series' values: NumPy's array if it has one of NumPy's types, and otherwise pandas'."""
    return series.values if isinstance(series.dtype, np.dtype) else series.array


class Column:
    """A column that shares no memory with the user's.

    Attributes
    ----------
    values
        A NumPy array of float64, int64 or bool; a Categorical for text and categories;
        a pandas array for integers or booleans with gaps; either for dates.
    kind
        "number", "boolean", "text", "category" or "date".
    dated
        Whether it is of the kind "date", or has timestamps as its categories.
    """

    def __init__(self, values: Any, kind: str, dated: bool = False) -> None:
        self.values, self.kind, self.dated = values, kind, dated or kind == "date"

    @classmethod
    def of(cls, values: Any) -> "Column":
        """Bring any one-dimensional array into this form."""
        dtype = values.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            values = pd.Categorical(values).copy()
            if isinstance(label_type := dtype.categories.dtype, pd.ArrowDtype):
                values = values.rename_categories(cls.of(dtype.categories.array).array)
            return cls(values, "category", label_type.kind == "M")
        if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
            wide = {"f": np.float64, "b": np.bool_}.get(dtype.kind, np.int64)
            wide = np.uint64 if dtype == np.uint64 else wide
            return cls(np.array(values, dtype=wide), "boolean" if dtype.kind == "b" else "number")
        if dtype.kind == "c":
            raise TypeError("it holds complex numbers")

        if isinstance(dtype, pd.ArrowDtype):
            return _from_arrow(values.__arrow_array__())

        content = pd.api.types.infer_dtype(values, skipna=True)
        if content == "string":
            return _Text(values)
        series = pd.Series(values, dtype=dtype if dtype.kind == "O" else None, copy=False)
        if content == "decimal" and all(
            v == v.to_integral() and v.is_finite() for v in series.dropna()
        ):
            # Databases export ids as decimals, with more digits than a float has.
            content = "integer"
            values = np.array([None if pd.isna(v) else int(v) for v in series], dtype=object)
        if content in _NUMBERS:
            return cls(series.to_numpy(dtype=float, na_value=np.nan, copy=True), "number")
        if content in _TIMES or dtype.kind in "mM":
            return cls(plain_array(series.infer_objects()).copy(), "date")
        if content in ("integer", "boolean"):
            # Integers beyond 64 bits can only be labels.
            with contextlib.suppress(OverflowError, TypeError):
                whole = "UInt64" if dtype.kind == "u" and dtype.itemsize == 8 else "Int64"
                gapped = pd.array(values, dtype="boolean" if content == "boolean" else whole)
                kind = "boolean" if content == "boolean" else "number"
                return cls(gapped, kind) if series.hasnans else cls._complete(gapped)
        return _Text(values)

    @classmethod
    def _complete(cls, gapped: Any) -> "Column":
        return cls.of(gapped.to_numpy(dtype=gapped.dtype.numpy_dtype))

    @property
    def array(self) -> Any:
        """The values, with text as text instead of categories."""
        return np.asarray(self.values) if self.kind == "text" else self.values

    @property
    def missing(self) -> Flags:
        """Which rows have no value."""
        return np.asarray(pd.isna(self.values))

    def encode(self) -> tuple[Ints, pd.Index]:
        """Each row's code, and the levels in use in their order. There must be no gaps."""
        return encode(self.values)

    def take(self, rows: Flags | Ints) -> "Column":
        """The column in some rows, none of which may be missing."""
        values = self.values[rows]
        if self.kind in ("number", "boolean") and not isinstance(values, np.ndarray):
            return self._complete(values)
        return Column(values, self.kind, self.dated)


class _Text(Column):
    """A column of text. Its Categorical is made on demand, since pandas checks one slowly."""

    kind, dated = "text", False

    def __init__(self, values: Any) -> None:
        if isinstance(values.dtype, pd.StringDtype):
            # pd.factorize's sort allows for labels of mixed types, at three times the calls.
            codes, labels = values.factorize()
            order = labels.argsort()
            self._codes, labels = np.concatenate([order.argsort(), [-1]])[codes], labels.take(order)
        else:
            self._codes, labels = pd.factorize(values, sort=True)
        self._labels = pd.Index(labels, copy=False, tupleize_cols=False)

    @cached_property
    def values(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self._codes, self._labels, validate=False)

    @property
    def missing(self) -> Flags:
        return np.asarray(self._codes < 0)

    def encode(self) -> tuple[Ints, pd.Index]:
        return self._codes, self._labels

    def take(self, rows: Flags | Ints) -> Column:
        part, codes = object.__new__(_Text), self._codes[rows]
        used = np.bincount(codes + 1, minlength=len(self._labels) + 1)[1:] > 0
        part._codes = np.append(used.cumsum() - 1, -1)[codes]
        part._labels = self._labels if used.all() else self._labels[used]
        return part


class Table:
    """A pandas, Polars or Arrow table, or a dict of arrays, read one column at a time.

    A scalar in a dict holds for every row. A dict of scalars is one row, and so is a Series that
    is indexed by column names.
    """

    def __init__(self, data: Any) -> None:
        self.index: pd.Index
        if isinstance(data, pd.Series) and data.index.inferred_type == "string":
            data = data.to_frame().T
        if isinstance(data, Mapping):
            lengths = (len(v) for v in data.values() if pd.api.types.is_list_like(v))
            longest = max(lengths, default=min(len(data), 1))
            self.names, self.index = list(data), pd.RangeIndex(longest)
            labelled = (
                v.index for v in data.values() if isinstance(v, pd.Series) and len(v) == longest
            )
            self.index = next(labelled, self.index).copy()
        elif isinstance(data, pd.DataFrame):
            self.names, self.index = as_list(data.columns), data.index.copy()
        elif is_partitioned(data):
            raise TypeError(
                "This needs the rows in memory. A Dask DataFrame works with a plain predict(), and "
                "with lmer without correlation=, variance_by= or level_cov=. Call .compute() on a "
                "sample."
            )
        else:
            frame = nw.from_native(data, eager_only=True, pass_through=True)
            if not isinstance(frame, nw.DataFrame):
                raise TypeError(
                    "data must be a pandas or Polars DataFrame, an Arrow table or a dict of "
                    f"arrays, not {type(data).__name__}. Read a file or collect a lazy frame first."
                )
            data, self.names, self.index = frame, frame.columns, pd.RangeIndex(len(frame))
        self._data, self._counts = data, Counter(self.names)

    def __len__(self) -> int:
        return len(self.index)

    def __contains__(self, name: object) -> bool:
        return name in self._counts

    def numbers(self, names: list[Any]) -> Floats:
        """Rows × some columns, with NaN for a gap and for all of a column that is no number."""
        if isinstance(self._data, pd.DataFrame) and all(self._counts[name] == 1 for name in names):
            part = self._data[names]
            if all(kind.kind in "fiub" for kind in part.dtypes):
                return np.asarray(part.to_numpy(float, na_value=np.nan))
        elif isinstance(self._data, nw.DataFrame):
            chosen = self._data[names]
            if all(kind.is_numeric() for kind in chosen.schema.values()):
                return np.asarray(chosen.to_numpy(), float)
        result = np.full((len(self), len(names)), np.nan)
        for out, name in zip(result.T, names, strict=True):
            with contextlib.suppress(ValueError):
                if (column := self.column(name)).kind in ("number", "boolean"):
                    out[:] = pd.Series(column.values).to_numpy(float, na_value=np.nan)
        return result

    def column(self, name: str) -> Column:
        """One of the table's columns."""
        if self._counts[name] > 1:
            raise ValueError(f"The data has more than one column named {name!r}. Rename one.")
        values, what = self._data[name], f"Column {name!r}"
        if not isinstance(self._data, Mapping):
            return self._aligned(values, what)
        if not pd.api.types.is_list_like(values):
            values = [values[()] if isinstance(values, np.ndarray) else values] * len(self)
        return self.outside_array(values, what)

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
                f"{what}: its index has the data's labels in another order, so its rows could be "
                "matched by label or by position. Put it in the data's order, or pass .to_numpy()."
            )
        return self._aligned(values, what)

    def _aligned(self, values: Any, what: str) -> Column:
        """The column of a sequence, which must have one value for each of the table's rows."""
        if not isinstance(values, pd.Series | np.ndarray):
            values, pa = nw.to_native(values, pass_through=True), nw.dependencies.get_pyarrow()
            if pa is not None and isinstance(values, pa.Array | pa.ChunkedArray):
                values = pd.arrays.ArrowExtensionArray(values)
            values = nw.from_native(values, series_only=True, pass_through=True)
        if isinstance(values, list | tuple | np.ma.MaskedArray):
            values = pd.Series(values, dtype=None if isinstance(values, np.ndarray) else object)
        shape = values.shape if isinstance(values, pd.Series | nw.Series) else np.shape(values)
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
    """Convert without needing pyarrow, and mostly without a Python object for each row."""
    dtype, missing = series.dtype, series.is_null().to_numpy()
    if dtype.is_nested():
        raise TypeError("it holds lists or records")
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        text = series.cast(nw.String).drop_nulls()
        labels = list(dtype.categories if isinstance(dtype, nw.Enum) else text.unique().sort())
        codes = np.full(len(series), -1)
        if len(text):
            numbered = text.replace_strict(labels, range(len(labels)), return_dtype=nw.Int64)
            codes[~missing] = numbered.to_numpy()
        kind = "text" if dtype == nw.String else "category"
        ordered = isinstance(dtype, nw.Enum)
        return Column(pd.Categorical.from_codes(codes, labels, ordered, validate=False), kind)
    if dtype in (nw.Decimal, nw.Int128, nw.UInt128):
        return Column.of(np.array(series.to_list(), dtype=object))
    if missing.any() and (dtype.is_integer() or dtype == nw.Boolean):
        gapped = pd.array(series.fill_null(False if dtype == nw.Boolean else 0).to_numpy())
        gapped[missing] = pd.NA
        return Column.of(gapped)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return Column.of(pd.DatetimeIndex(utc, tz="UTC").tz_convert(dtype.time_zone).array)
    return Column.of(series.to_numpy())


def _from_arrow(arrow: Any) -> Column:
    """Convert a chunked array, after unpacking the layouts that few of Arrow's functions take."""
    pa = nw.dependencies.get_pyarrow()
    if pa.types.is_dictionary(arrow.type):
        # Each chunk has its own dictionary. Arrow's way of merging them garbles half floats.
        each = pa.chunked_array([part.dictionary for part in arrow.chunks], arrow.type.value_type)
        # An unordered dictionary lists its values as they came, so they are sorted.
        codes, levels = pd.factorize(_from_arrow(each).array, sort=not arrow.type.ordered)
        rows = [np.zeros(0, int)]
        for part in arrow.chunks:
            ranks, codes = np.split(codes, [len(part.dictionary)])
            rows.append(np.r_[ranks, -1][part.indices.cast(pa.int64()).fill_null(-1).to_numpy()])
        values = pd.Categorical.from_codes(np.concatenate(rows), levels)
        return Column(values, "category", levels.dtype.kind == "M")
    if pa.types.is_run_end_encoded(arrow.type):
        return _from_arrow(pa.compute.run_end_decode(arrow))
    if isinstance(arrow.type, pa.BaseExtensionType):
        return Column.of(plain_array(arrow.to_pandas()))
    if str(arrow.type) in ("string_view", "binary_view"):
        plain = f"large_{str(arrow.type).removesuffix('_view')}"
        try:
            arrow = arrow.cast(plain)
        except pa.ArrowNotImplementedError:
            # Older releases of pyarrow, such as 16, can hold views but not cast them.
            arrow = pa.chunked_array([pa.array(arrow.to_numpy(), plain)])
    return _from_narwhals(nw.from_native(arrow, series_only=True))
