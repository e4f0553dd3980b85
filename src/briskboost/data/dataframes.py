"""Read columns and select rows of pandas, Polars and Arrow tables."""

from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import indexable

from briskboost.data.columns import (
    Column,
    DatetimeColumn,
    NumericColumn,
    column_from_array,
    column_from_codes,
    column_from_objects,
)
from briskboost.data.dates import get_zone_name
from briskboost.data.named_rows import import_arrow_table
from briskboost.utils.dtypes import Array, Integers
from briskboost.utils.sklearn_private import safe_indexing

_FLOAT_DTYPES = np.dtype(np.float32), np.dtype(np.float64)
_MAX_SHORT_ROWS = 400

_VIEW_REPLACEMENTS = {"string_view": "large_string", "binary_view": "large_binary"}
_POLARS_INTEGERS = {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
_ARROW_INTEGERS = {name.lower() for name in _POLARS_INTEGERS}


def make_column_reader(frame: nw.DataFrame[Any]) -> Callable[[Any], Any]:
    """Return a function from a column name to the argument of `column_from_series`.

    The overhead of narwhals per column exceeds the cost of reading 1,000 values. So numeric
    columns, short text columns and pandas' text categoricals bypass it.
    """
    native, implementation = frame.to_native(), frame.implementation
    is_short = len(frame) <= _MAX_SHORT_ROWS
    if implementation.is_pandas():
        read: Callable[[Any, bool], Any] = _read_pandas_column
    elif implementation.is_polars():
        read = _read_polars_column
    elif implementation.is_pyarrow():
        read = _read_arrow_column
    else:
        return frame.get_column

    def read_column(name: Any) -> Any:
        column = native[name]
        converted = read(column, is_short)
        return nw.from_native(column, series_only=True) if converted is None else converted

    return read_column


def _read_pandas_column(column: Any, is_short: bool) -> Column | nw.Series[Any] | None:
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return NumericColumn(np.asarray(column.array)) if dtype.kind in "biuf" else None
    if hasattr(dtype, "pyarrow_dtype"):  # pandas partly supports string_view and dictionaries.
        return _read_arrow_column(column.array.__arrow_array__(), is_short)
    if zone := getattr(dtype, "tz", None):
        return DatetimeColumn(column.array.tz_convert(None).to_numpy(), get_zone_name(zone))
    categories = getattr(dtype, "categories", None)
    if (
        categories is not None
        and len(categories) <= len(column)
        and categories.inferred_type == "string"
    ):
        return column_from_codes(column.array.codes, categories.tolist(), categorical=True)
    return column_from_array(column.array.to_numpy()) if is_short and dtype.type is str else None


def _read_polars_column(column: Any, is_short: bool) -> Column | None:
    type_name = type(column.dtype).__name__
    if type_name in ("Float32", "Float64") or (
        type_name in _POLARS_INTEGERS and not column.null_count()
    ):
        return NumericColumn(column.to_numpy())
    is_text = type_name in ("String", "Categorical", "Enum")
    return column_from_objects(column.to_list()) if is_short and is_text else None


def _read_arrow_column(column: Any, is_short: bool) -> Column | nw.Series[Any]:
    type_name = str(column.type)
    if type_name in ("float", "double") or (type_name in _ARROW_INTEGERS and not column.null_count):
        return NumericColumn(column.to_numpy())
    if type_name.startswith("dictionary<") and "values=string_view" in type_name:
        arrow = nw.dependencies.get_pyarrow()  # It cannot unify dictionaries of string_view.
        column = column.cast(arrow.dictionary(column.type.index_type, arrow.large_string()))
    elif type_name == "time64[ns]":  # Times are read as `datetime.time`, which has no nanoseconds.
        column = column.cast("time64[us]", safe=False)
    return nw.from_native(decode_arrow_column(column), series_only=True)


def get_float_view(frame: Any) -> Array | None:
    """Return a pandas frame as a float array without a copy, or None if that is impossible."""
    if not (nw.dependencies.is_pandas_dataframe(frame) and len(frame)):
        return None
    dtypes = frame.dtypes.tolist()
    if dtypes[0] not in _FLOAT_DTYPES or dtypes.count(dtypes[0]) < len(dtypes):
        return None
    row = frame.iloc[:1]  # If pandas must concatenate blocks, each call returns a new array.
    return frame.to_numpy() if np.may_share_memory(row.to_numpy(), row.to_numpy()) else None


def column_from_series(series: nw.Series[Any] | Column) -> Column:
    if isinstance(series, Column):
        return series
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        return column_from_codes(*_factorize(series), categorical=dtype != nw.String)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return DatetimeColumn(in_utc.to_numpy(), dtype.time_zone)
    # The libraries convert these to arrays differently, so read them as Python objects.
    if dtype.is_decimal() or dtype.is_nested() or dtype in (nw.Int128, nw.UInt128, nw.Unknown):
        return column_from_objects(series.to_list())
    values = series.to_numpy()
    if dtype.is_integer() and values.dtype.kind == "f":  # Nulls forced a lossy cast to float.
        return NumericColumn(series.fill_null(0).to_numpy(), np.isnan(values))
    return column_from_array(values)


def _factorize(series: nw.Series[Any]) -> tuple[Array, list[Any]]:
    """Return codes, with -1 for null, and the distinct values. narwhals has no such call."""
    native = series.to_native()
    if series.implementation.is_pyarrow():
        return _factorize_arrow(native)
    if series.implementation.is_polars():
        if arrow := nw.dependencies.get_pyarrow():  # Twice as fast, but not worth an import.
            return _factorize_arrow(arrow.chunked_array([native.to_arrow()]))
        polars = nw.get_native_namespace(series)
        text = native.cast(polars.String)
        distinct = text.drop_nulls().unique()
        codes = text.cast(polars.Enum(distinct)).to_physical().cast(polars.Int32)
        return codes.fill_null(-1).to_numpy(), distinct.to_list()
    codes, distinct = native.factorize()
    return codes, distinct.tolist()


def _factorize_arrow(column: Any) -> tuple[Array, list[Any]]:
    encoded = column.dictionary_encode().combine_chunks()
    codes = encoded.indices.cast("int32")
    return codes.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()


def take_rows(X: Any, rows: Integers) -> Any:
    """Select `rows` by index, even from Arrow types that have no `take` kernel."""
    return safe_indexing(make_indexable(X), rows)


def make_indexable(X: Any) -> Any:
    """Return the values of `X` in a container that scikit-learn can index. `X` is not modified."""
    X = import_arrow_table(X)
    if nw.dependencies.is_pyarrow_table(X):
        for index, column in enumerate(X.columns):
            if (decoded := decode_arrow_column(column)) is not column:
                X = X.set_column(index, X.field(index).name, decoded)
    elif nw.dependencies.is_pandas_dataframe(X):
        for index in [i for i, dtype in enumerate(X.dtypes) if hasattr(dtype, "pyarrow_dtype")]:
            array = X.iloc[:, index].array
            column = array.__arrow_array__()
            if (decoded := decode_arrow_column(column)) is not column:
                X = X.copy(deep=False)
                X.isetitem(index, type(array)(decoded))
    return indexable(X)[0]


def decode_arrow_column(column: Any) -> Any:
    """Convert view and run-end encoded layouts, which most Arrow kernels do not support."""
    if hasattr(column.type, "run_end_type"):
        import pyarrow.compute

        column = pyarrow.compute.run_end_decode(column)
    replacement = _VIEW_REPLACEMENTS.get(str(column.type))
    return column.cast(replacement) if replacement else column
