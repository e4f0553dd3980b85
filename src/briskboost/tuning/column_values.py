"""Read and hash a table's values, with equal results in memory, sparse and by partition."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.sparse import issparse

from briskboost.data.matrix import RowSubset
from briskboost.data.partitioned import map_row_subset
from briskboost.features.encoders import CategoricalEncoder
from briskboost.features.schema import Schema
from briskboost.utils.dtypes import Array, Floats, Integers

_VALUES_PER_BLOCK = 1 << 17
_MIN_BLOCK_ROWS = 1024  # Reading a dataframe costs one Python call per column and block.


@dataclass(frozen=True)
class ColumnValues:
    """A table's rows as one float per column: a number, a timestamp or a category code."""

    rows: RowSubset
    schema: Schema

    @classmethod
    def from_table(cls, rows: RowSubset, schema: Schema) -> "ColumnValues":
        return cls(RowSubset(schema.encode_columns(rows.X), rows.indices), schema)

    def __len__(self) -> int:
        return len(self.rows)

    def select_rows(self, indices: Integers) -> "ColumnValues":
        """Return the rows at `indices`, which must be ascending."""
        return replace(self, rows=self.rows.subset(indices))

    def sample_rows(self, max_rows: int) -> Integers:
        """Return the ascending indices of at most `max_rows` random rows."""
        if len(self) <= max_rows:
            return np.arange(len(self))
        return np.sort(np.random.default_rng(0).choice(len(self), max_rows, replace=False))

    def sample_columns(self, max_columns: int) -> list[int]:
        """Return the first columns, where keys usually are, and evenly spaced later ones."""
        n_columns, n_first = len(self.schema.encoders), max_columns // 2
        if n_columns <= max_columns:
            return list(range(n_columns))
        return [*range(n_first), *np.linspace(n_first, n_columns - 1, n_first, dtype=int).tolist()]

    def read_columns(self, columns: Sequence[int]) -> Floats:
        """Return shape (n_columns, n_rows), with -inf for nulls so that they compare as equal."""
        values = np.ascontiguousarray(map_row_subset(partial(_read_columns, columns), self.rows).T)
        values[np.isnan(values)] = -np.inf
        return values

    def hash_rows(self) -> Array:
        """Return a uint64 for each row, which is equal for equal rows."""
        return map_row_subset(_hash_rows, self.rows)

    def is_categorical(self, column: int) -> bool:
        return isinstance(self.schema.encoders[column], CategoricalEncoder)

    def format_columns(self, columns: Sequence[int], max_names: int = 4) -> str:
        names = self.schema.names or range(len(self.schema.encoders))
        text = ", ".join(repr(names[column]) for column in columns[:max_names])
        return f"{text}, ..." if len(columns) > max_names else text


def _read_columns(columns: Sequence[int], rows: RowSubset) -> Floats:
    if issparse(rows.X):
        return rows.take(slice(None))[:, columns].toarray().astype(np.float64)
    values = np.empty((len(columns), len(rows)))
    for index, column in enumerate(columns if len(rows) else ()):
        values[index] = rows.take(slice(None), slice(column, column + 1))[:, 0]
    return values.T


def _hash_rows(rows: RowSubset) -> Array:
    hashes = np.empty(len(rows), np.uint64)
    n_columns = rows.X.shape[1]
    multipliers = _draw_multipliers(n_columns)
    if issparse(rows.X):
        matrix = rows.take(slice(None))
        terms = _hash_values(matrix.data, multipliers[matrix.indices])
        return np.diff(np.append(np.uint64(0), terms.cumsum())[matrix.indptr])
    block_rows = max(_MIN_BLOCK_ROWS, _VALUES_PER_BLOCK // n_columns)
    for start in range(0, len(rows), block_rows):
        block = slice(start, start + block_rows)
        hashes[block] = _hash_values(rows.take(block), multipliers).sum(axis=1)
    return hashes


def hash_array_rows(values: Array) -> Array:
    """Return a uint64 for each row of `values`, which has one or two axes."""
    return _hash_rows(RowSubset(values.reshape(len(values), -1)))


def _draw_multipliers(n_columns: int) -> Array:
    return np.random.default_rng(0).integers(1 << 64, size=n_columns, dtype=np.uint64) | 1


def _hash_values(values: Array, multipliers: Array) -> Array:
    """Hash each value. Zero hashes to zero, so sparse and dense rows have equal sums."""
    floats = np.add(values, 0.0, dtype=np.float64)  # Also converts -0.0 to 0.0.
    floats[np.isnan(floats)] = np.nan  # NaN has many bit patterns.
    bits = floats.view(np.uint64)
    bits ^= bits >> 32
    bits *= multipliers
    bits ^= bits >> 29
    return bits


def factorize(values: Array) -> Integers:
    """Return codes from 0 that are equal where `values` are, in the order of the values."""
    return np.unique(values, return_inverse=True)[1]


def compute_collision_rate(codes: Integers) -> float:
    """Return the probability that two different rows have the same code."""
    counts = np.bincount(codes)
    return float(counts @ (counts - 1)) / max(1, len(codes) * (len(codes) - 1))
