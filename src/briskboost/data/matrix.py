"""Feature matrices: lazily computed, restricted to a subset of rows, or strided for kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse

from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Floats, Integers

Feature = Callable[[slice | Integers], Array]
"""Returns a feature's values for the selected rows."""


@dataclass(frozen=True, slots=True)
class IdentityFeature:
    """A feature that is a column's values, unchanged."""

    values: Array

    def __call__(self, rows: slice | Integers) -> Array:
        return self.values[rows]


@dataclass(frozen=True)
class LazyFeatureMatrix:
    """A feature matrix that computes only the block that is indexed."""

    features: list[Feature]
    n_rows: int

    @classmethod
    def from_groups(cls, groups: list[list[Feature]], n_rows: int) -> "LazyFeatureMatrix":
        return cls([feature for group in groups for feature in group], n_rows)

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, len(self.features)

    def __len__(self) -> int:
        return self.n_rows

    def __getitem__(self, key: tuple[slice | Integers, slice]) -> Floats:
        rows, columns = key
        features = self.features[columns]
        n_rows = len(range(self.n_rows)[rows] if isinstance(rows, slice) else rows)
        block = np.empty((len(features), n_rows))
        for values, feature in zip(block, features, strict=True):
            values[:] = feature(rows)
        return block.T


@dataclass(frozen=True)
class RowSubset:
    """A subset of the rows of a feature matrix, in order and without a copy."""

    X: Any
    """A 2-D float array, a CSR matrix, or any object with a `shape` that returns one for `X[rows,
    columns]`, where `rows` is a slice or ascending indices and `columns` is a slice.
    """
    indices: Integers | None = None
    """Ascending row indices into `X`, or None for all rows."""

    def __len__(self) -> int:
        return self.X.shape[0] if self.indices is None else len(self.indices)

    def subset(self, rows: Integers) -> "RowSubset":
        return RowSubset(self.X, rows if self.indices is None else self.indices[rows])

    def take(self, rows: slice | Integers, columns: slice = slice(None)) -> Any:
        return self.X[rows if self.indices is None else self.indices[rows], columns]


@dataclass(frozen=True)
class StridedMatrix(Struct):
    """A 2-D block for kernels: [r, c] is `values[r * row_stride + c * column_stride]`."""

    values: Array
    n_rows: int
    row_stride: int
    column_stride: int

    @classmethod
    def from_array(cls, block: Any) -> "StridedMatrix":
        """Return a view of `block`, or a copy if it is sparse, reversed or misaligned."""
        if issparse(block):
            block = block.toarray()
        if min(block.strides) < 0 or not block.flags.aligned:
            block = block.copy()
        row_stride, column_stride = (stride // block.itemsize for stride in block.strides)
        n_rows, n_columns = block.shape
        extent = (
            (n_rows - 1) * row_stride + (n_columns - 1) * column_stride + 1 if block.size else 0
        )
        if block.flags.forc:
            values = block.ravel("K")
        else:
            values = np.lib.stride_tricks.as_strided(block, (extent,), (block.itemsize,))
        return cls(values, n_rows, row_stride, column_stride)
