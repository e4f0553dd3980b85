"""A uniform interface to every supported container of X."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from sklearn.utils import check_array

from briskboost.data.columns import (
    CategoricalColumn,
    CategoryLabel,
    Column,
    NumericColumn,
    column_from_array,
    column_from_codes,
)
from briskboost.data.dataframes import column_from_series, get_float_view, make_column_reader
from briskboost.data.gpu import GpuMatrix, is_on_gpu
from briskboost.data.integers import MAX_EXACT_INTEGER, require_exact_floats
from briskboost.data.named_rows import get_field_names, import_arrow_table, to_structured_array
from briskboost.utils.parallel import get_thread_count, thread_map

TableLike = Any
"""An array, a list of rows, a SciPy sparse matrix, or a pandas, Polars or Arrow table."""
Name = str | int
_FLOAT_DTYPES = (np.float32, np.float64)
_MIN_PARALLEL_ROWS = 20_000


class Table:
    """A read-only view of X. Each column is converted on first access, and cached."""

    names: list[Name] | None = None
    column_labels: Sequence[Any] = ()
    """`names` before conversion to text, such as the tuples of a MultiIndex."""
    matrix: Any = None
    """X itself, if it is a float array or a sparse matrix, which kernels read directly."""

    def __init__(self, X: TableLike, n_jobs: int | None = 1, min_rows: int = 0) -> None:
        self._X = X
        self._columns: dict[int, Column] = {}
        self._convert: Callable[[Any], Column]
        if nw.dependencies.is_polars_lazyframe(X):
            raise TypeError("X is a LazyFrame: call its collect() first.")
        X = import_arrow_table(X)
        X = to_structured_array(X) if isinstance(X, list | tuple) else X
        if fields := get_field_names(X):
            self.shape, self.names = (len(X), len(fields)), list(fields)
            self._get_native_column = lambda i: X[fields[i]]
            self._convert = column_from_array
        elif type(X) is not np.ndarray and nw.dependencies.is_into_dataframe(X):
            frame = nw.from_native(X, eager_only=True)  # Raises on duplicate names.
            names = frame.columns
            self.shape = frame.shape
            self.names, self.column_labels = _normalize_names(names), names
            read_column = make_column_reader(frame)
            self._get_native_column = lambda i: read_column(names[i])
            self._convert = column_from_series
        else:
            array = GpuMatrix(X, min_rows) if is_on_gpu(X) else _to_array(X, min_rows)
            self.shape = array.shape
            self.matrix = (
                array if isinstance(array, GpuMatrix) or array.dtype in _FLOAT_DTYPES else None
            )
            self._get_native_column = lambda i: array[:, i]
            self._convert = column_from_array
        if self.shape[0] < min_rows or not self.shape[1]:
            raise ValueError(f"X is empty: its shape is {self.shape}.")
        self._n_jobs = n_jobs

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> "Table":
        """Return a one-row table from a mapping of column names to values."""
        table = cls(np.fromiter([*row.values(), None], object)[None])  # None avoids zero columns.
        table.shape = 1, len(row)
        table.names, table.column_labels = _normalize_names(list(row)), list(row)
        return table

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def float_matrix(self) -> Any:
        """`matrix`, or else a view of a dataframe that is stored as one float array, or None."""
        return get_float_view(self._X) if self.matrix is None else self.matrix

    def describe_column(self, index: int) -> str:
        return describe_column(self.names, index)

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        """Return the typed columns at `indices`."""
        if scipy.sparse.issparse(self.matrix):
            raise TypeError("A sparse X can hold only numbers, not categories or dates.")
        if not len(self):  # Without values, a column's type is arbitrary.
            return [NumericColumn(np.empty(0))] * len(indices)
        tasks = [(i, self._get_native_column(i)) for i in indices if i not in self._columns]
        n_threads = get_thread_count(self._n_jobs) if len(self) >= _MIN_PARALLEL_ROWS else 1
        thread_map(self._convert_column, tasks, n_threads)
        return [self._columns[index] for index in indices]

    def read_category_order(self, index: int) -> list[CategoryLabel]:
        """Return the labels of an ordered categorical from lowest to highest, or an empty list."""
        if not self.column_labels:
            return []
        series = self._get_native_column(index)
        if not isinstance(series, nw.Series):  # A fast path has read it without its dtype.
            frame = nw.from_native(import_arrow_table(self._X), eager_only=True)
            series = frame.get_column(self.column_labels[index])
        if not nw.is_ordered_categorical(series):
            return []
        values = series.cat.get_categories().to_list()
        order = column_from_codes(np.arange(len(values)), values, categorical=True)
        return (
            order.categories
            if isinstance(order, CategoricalColumn)
            else order.values.view(np.int64).tolist()
        )

    def _convert_column(self, task: tuple[int, Any]) -> None:
        index, native_column = task
        try:
            self._columns[index] = self._convert(native_column)
        except (TypeError, ValueError, OverflowError) as error:
            error_class = TypeError if isinstance(error, TypeError) else ValueError
            raise error_class(f"{self.describe_column(index)} cannot be read: {error}.") from error


def describe_column(names: list[Name] | None, index: int) -> str:
    return f"Column {names[index] if names else index!r}"


def map_names_to_indices(names: list[Name] | None) -> dict[Name, int]:
    return dict(zip(names or (), itertools.count()))


def _normalize_names(labels: list[Any]) -> list[Name]:
    return [label if type(label) is int else str(label) for label in labels]


def list_to_array(items: Sequence[Any], exact_integers: bool = False) -> Any:
    """Convert `items` to an array, of objects if NumPy's common dtype would change a value."""
    array = np.asarray(items)
    dtype_kind = array.dtype.kind
    # Next to text, NumPy would turn numbers and NaN into text too.
    is_lossy = dtype_kind in "US"
    if (
        exact_integers
        and dtype_kind == "f"
        and (is_large := np.abs(array) >= MAX_EXACT_INTEGER).any()
    ):
        large = np.array(items, object)[is_large]
        is_lossy = any(isinstance(value, Integral) for value in large)
    return np.array(items, object) if is_lossy else array


def _to_array(X: Any, min_rows: int) -> Any:
    """Return a 2-D array, or a float CSR array with sorted indices and no duplicates."""
    is_matrix = type(X) is np.ndarray and X.ndim == 2 and len(X) >= min_rows and X.shape[1]
    if is_matrix and X.dtype.kind in "biufOU":  # Skip `check_array`, which takes 0.1 ms.
        return X
    if isinstance(X, np.ma.MaskedArray):
        if X.dtype.kind in "Mm":
            X = X.filled(X.dtype.type("NaT", "s"))
        else:
            X = np.ma.filled(X if X.dtype.kind == "f" else X.astype(object), np.nan)
    elif isinstance(X, list | tuple):
        X = list_to_array(X, exact_integers=True)
    elif isinstance(X, Mapping) and not scipy.sparse.issparse(X):  # SciPy's DOK is a dict too.
        raise TypeError(
            "X is a dict. Make a dataframe of a dict of columns, as pandas.DataFrame(X) does. "
            "To predict a single row, pass it to predict_row."
        )
    options = {"ensure_all_finite": False, "ensure_min_samples": min_rows, "input_name": "X"}
    if not scipy.sparse.issparse(X):
        return check_array(X, dtype=None, **options)
    if X.dtype.kind in "iu" and X.dtype.itemsize == 8:
        require_exact_floats(X.tocsr().data)
    matrix = scipy.sparse.csr_array(check_array(X, "csr", dtype=_FLOAT_DTYPES[::-1], **options))
    matrix.check_format()  # Kernels check no bounds.
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix
