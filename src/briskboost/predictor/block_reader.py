"""Read the input of a prediction in blocks of rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from briskboost.data.matrix import Feature, IdentityFeature, LazyFeatureMatrix, RowSubset
from briskboost.features.imported import ImportedFeatureMatrix
from briskboost.jit.decorators import kernel
from briskboost.jit.intrinsics import as_span, prefetch, span_from_address
from briskboost.jit.structs import Struct, get_array_address
from briskboost.utils.dtypes import Array, Floats, Integers, make_record_dtype

_MAX_BLOCK_VALUES = 1 << 19
_MAX_COPIED_VALUES = 1 << 17  # A copied block should still be in the CPU cache when it is read.
_MIN_WIDE_FEATURES = 64
_PAGE_BYTES = 4096
_SPARSE_READ_COST = 12  # Reading a stored value takes as long as reading this many dense values.

_COPYABLE_DTYPES = frozenset(map(np.dtype, (np.float64, np.float32, np.int64, np.int32)))
_COLUMN_POINTER = make_record_dtype(position=np.int64, address=np.int64, stride=np.int64)
_PREFETCH_DISTANCE = 2  # In columns.
_ITEMS_PER_CACHE_LINE = 8


@dataclass(frozen=True)
class BlockReader:
    """Reads blocks of rows from an array, a sparse matrix or a lazy feature matrix."""

    rows: RowSubset
    fill_value: float = 0.0
    """The value of the entries that a sparse matrix does not store."""
    sparse_columns: Integers | None = None
    """If set, only these columns of a sparse matrix are read."""

    @classmethod
    def from_rows(cls, rows: RowSubset) -> "BlockReader":
        X = rows.X
        if isinstance(X, ImportedFeatureMatrix) and X.schema.is_identity and issparse(X.matrix):
            fill_value = np.nan if X.schema.library == "XGBoost" else 0.0
            return cls(RowSubset(X.matrix, rows.indices), fill_value)
        return cls(rows)

    @property
    def is_sparse(self) -> bool:
        """Whether the input is sparse enough that densifying all its columns would be slower."""
        X = self.rows.X
        if isinstance(X, ImportedFeatureMatrix):
            return issparse(X.matrix) and not X.schema.n_categories.any()
        if isinstance(X, np.ndarray) or not issparse(X):
            return False
        return X.shape[0] * X.shape[1] > X.nnz * _SPARSE_READ_COST

    @property
    def is_wide_frame(self) -> bool:
        return (
            isinstance(self.rows.X, LazyFeatureMatrix)
            and self.rows.X.shape[1] >= _MIN_WIDE_FEATURES
        )

    @property
    def is_wide_column_major(self) -> bool:
        """Whether a row has many features, all on different memory pages."""
        X = self.rows.X
        is_zero_copy = isinstance(X, np.ndarray) and self.rows.indices is None
        return is_zero_copy and X.shape[1] >= _MIN_WIDE_FEATURES and X.strides[1] >= _PAGE_BYTES

    def select_columns(self, columns: Integers) -> "BlockReader":
        """Return a reader of only `columns`."""
        if isinstance(X := self.rows.X, LazyFeatureMatrix):
            selected = LazyFeatureMatrix([X.features[i] for i in columns.tolist()], len(X))
            return BlockReader(RowSubset(ColumnCopier(selected), self.rows.indices))
        if isinstance(self.rows.X, ImportedFeatureMatrix):
            return BlockReader(
                RowSubset(replace(self.rows.X, feature_indices=columns), self.rows.indices)
            )
        return replace(self, sparse_columns=columns)

    def get_max_block_rows(self, dense: bool) -> int:
        X = self.rows.X
        if self.sparse_columns is not None:
            row_values = len(self.sparse_columns) if dense else X.nnz // X.shape[0] + 1
            return _MAX_BLOCK_VALUES // row_values
        if not isinstance(X, np.ndarray):
            return _MAX_COPIED_VALUES // X.shape[1]
        is_zero_copy = self.rows.indices is None and X.flags.forc and X.flags.aligned
        return len(X) if is_zero_copy else _MAX_BLOCK_VALUES // X.shape[1]

    def read_block(self, row_slice: slice, dense: bool) -> Any:
        """Return a 2-D array or, unless `dense`, possibly a CSR matrix."""
        block = self.rows.take(row_slice)
        if isinstance(block, np.ndarray):
            return block
        if self.sparse_columns is not None:
            block = block[:, self.sparse_columns]
            if not dense:
                return block
        if self.fill_value == 0:
            return block.toarray()
        coo, values = block.tocoo(), np.full(block.shape, self.fill_value, block.dtype)
        values[coo.row, coo.col] = coo.data
        return values


@dataclass(frozen=True)
class _ColumnPointers(Struct):
    """The addresses of columns of one dtype."""

    prototype: Array
    """An empty array of that dtype."""
    n_rows: int
    columns: Array


class ColumnCopier:
    """A view of `features` that copies its numeric columns in one call, without the GIL.

    For a wide dataframe, a Python loop over columns takes three times as long as the trees.
    """

    def __init__(self, features: LazyFeatureMatrix) -> None:
        self._features = features  # Keeps the columns alive.
        self.shape = features.shape
        self._computed_features: list[tuple[int, Feature]] = []
        n_rows = len(features)
        by_dtype: dict[Any, list[tuple[int, int, int]]] = {}
        for position, feature in enumerate(features.features):
            if isinstance(feature, IdentityFeature) and _is_copyable(
                values := feature.values, n_rows
            ):
                pointer = position, get_array_address(values), values.strides[0] // values.itemsize
                by_dtype.setdefault(values.dtype, []).append(pointer)
            else:
                self._computed_features.append((position, feature))
        self._groups = [
            _ColumnPointers(np.empty(0, dtype), n_rows, np.array(pointers, _COLUMN_POINTER))
            for dtype, pointers in by_dtype.items()
        ]

    def __getitem__(self, key: tuple[slice | Integers, slice]) -> Floats:
        rows, columns = key
        if not isinstance(rows, slice) or rows.step or columns != slice(None):
            return self._features[key]
        row_range = range(self.shape[0])[rows]
        block = np.empty((self.shape[1], len(row_range)))
        for group in self._groups:
            _copy_columns(group, row_range.start, block)
        for position, feature in self._computed_features:
            block[position] = feature(rows)
        return block.T


def _is_copyable(values: Array, n_rows: int) -> bool:
    has_simple_layout = values.flags.aligned and values.strides[0] > 0
    return has_simple_layout and values.dtype in _COPYABLE_DTYPES and values.shape == (n_rows,)


@kernel
def _copy_columns(group: _ColumnPointers, row_start: int, block: Floats) -> None:
    block_rows, columns = block.shape[1], group.columns
    for index in range(len(columns)):
        column = columns[index]
        values = span_from_address(
            column.address, (group.n_rows - 1) * column.stride + 1, group.prototype
        )
        values = values[row_start * column.stride :]
        out = as_span(block)[column.position * block_rows :]
        if index + _PREFETCH_DISTANCE < len(columns):
            # The hardware prefetcher cannot predict the address of another column.
            upcoming = span_from_address(
                columns[index + _PREFETCH_DISTANCE].address, 0, group.prototype
            )
            for i in range(row_start, row_start + block_rows, _ITEMS_PER_CACHE_LINE):
                prefetch(upcoming, i)
        for i in range(block_rows):
            out[i] = values[i * column.stride]
