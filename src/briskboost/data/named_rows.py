"""Containers other than dataframes whose columns must be matched by name, not by index."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np


def import_arrow_table(X: Any) -> Any:
    """Return a `pyarrow.Table` if `X` exports Arrow records and is no dataframe, or else `X`."""
    cls = type(X)  # A lazy dataframe may compute on any attribute access.
    is_stream = hasattr(cls, "__arrow_c_stream__")
    if not (is_stream or hasattr(cls, "__arrow_c_array__")) or hasattr(cls, "__dask_graph__"):
        return X
    if (
        nw.dependencies.is_into_dataframe(X)
        or nw.dependencies.is_pandas_like_series(X)
        or nw.dependencies.is_polars_lazyframe(X)
    ):
        return X
    import pyarrow

    try:
        reader = pyarrow.RecordBatchReader.from_stream(X) if is_stream else pyarrow.record_batch(X)
    except pyarrow.ArrowInvalid:  # It is a single column, not a struct of columns.
        return X
    return pyarrow.table(reader)


def get_field_names(X: Any) -> tuple[str, ...] | None:
    """Return the field names if `X` is a structured array."""
    names = X.dtype.names if isinstance(X, np.ndarray) else None
    if names and X.ndim != 1:
        raise ValueError(f"X is a structured array of shape {X.shape}, but it must be 1-D.")
    return names


def get_named_values(row: Any) -> dict[Any, Any] | None:
    """Return the values of `row` by column name, or None if it has no names."""
    if nw.dependencies.is_pandas_series(row):
        if not row.index.is_unique:
            raise ValueError("The row has two values with the same name.")
        return dict(zip(row.index.tolist(), row.tolist(), strict=True))
    if isinstance(row, np.void | np.ndarray):
        if row.ndim or not row.dtype.names:
            return None
        return {name: None if row[name] is np.ma.masked else row[name] for name in row.dtype.names}
    if hasattr(row, "_fields"):
        return dict(zip(row._fields, row, strict=True))
    if hasattr(row, "as_py"):  # A pyarrow.StructScalar.
        row = row.as_py()
    return dict(row) if hasattr(row, "keys") else None


def has_named_rows(rows: Sequence[Any]) -> bool:
    """Whether the first row has string keys. `itertuples` renames invalid ones to `_1`."""
    if not rows or type(rows[0]) is list or not (names := get_named_values(rows[0])):
        return False
    if hasattr(rows[0], "_fields") and any(name.startswith("_") for name in names):
        return False
    return all(isinstance(name, str) and name for name in names)


def to_structured_array(rows: Sequence[Any]) -> Any:
    """Return a structured array of objects if `rows` have names, or else `rows`."""
    if not has_named_rows(rows):
        return rows
    records = [get_named_values(row) or {} for row in rows]
    names = records[0].keys()
    for index, record in enumerate(records):
        if record.keys() != names:
            raise ValueError(f"Row {index} of X has columns {[*record]}, but row 0 has {[*names]}.")
    table = np.empty(len(records), [(name, object) for name in names])
    for name in names:
        table[name] = np.fromiter((record[name] for record in records), object)
    return table
