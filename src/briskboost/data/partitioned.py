"""Tables that are processed one partition at a time, and never loaded whole.

A function of a `Table` is applied to each partition, together with that partition's slice of the
`row_arrays`, which have one entry per row. Only those arrays are held in full.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from briskboost.data.matrix import RowSubset
from briskboost.data.table import Name, Table, TableLike, describe_column
from briskboost.utils.dtypes import Array, Integers


class PartitionedTable(ABC):
    """Base class of streamed and distributed tables."""

    names: list[Name] | None
    shape: tuple[int, int]

    def __len__(self) -> int:
        return self.shape[0]

    def describe_column(self, index: int) -> str:
        return describe_column(self.names, index)

    def map(self, function: Callable[..., Any], *row_arrays: Array | None) -> Iterator[Any]:
        """Yield `function(table, *slices)` for each non-empty partition, in order."""
        return self.map_partitions(self.wrap_table_function(function), *row_arrays)

    def wrap_table_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt a function of a `Table` to a partition in its original container."""
        return partial(_apply_to_table, function, self.names, self.shape[1])

    @abstractmethod
    def map_partitions(
        self, function: Callable[..., Any], *row_arrays: Array | None
    ) -> Iterator[Any]:
        """Like `map`, but pass each partition in its original container."""

    @abstractmethod
    def wrap_in_memory(self, X: TableLike) -> "PartitionedTable":
        """Return a table with the same backend, whose only partition is the in-memory `X`."""


def open_partition(partition: TableLike) -> Table:
    if issparse(partition):
        raise TypeError("The partitions of X are sparse. Pass a sparse matrix whole.")
    return Table(partition)


def _apply_to_table(
    function: Callable[..., Any], names: Any, n_columns: int, partition: TableLike, *slices: Any
) -> Any:
    table = open_partition(partition)
    if (table.names, table.shape[1]) != (names, n_columns):
        raise ValueError(
            f"The partitions of X differ in their columns: {names or n_columns} "
            f"and {table.names or table.shape[1]}."
        )
    return function(table, *slices)


def slice_row_arrays(
    row_arrays: Sequence[Array | None], start: int, stop: int
) -> list[Array | None]:
    return [None if array is None else array[start:stop] for array in row_arrays]


def make_row_mask(rows: slice | Integers | None, n_rows: int) -> Array | None:
    """Return `rows` as a mask, which can be sliced by partition, or None for all rows."""
    if rows is None or (isinstance(rows, slice) and rows == slice(None)):
        return None
    if not (isinstance(rows, slice) or (rows[1:] > rows[:-1]).all()):
        raise ValueError("The rows of a partitioned table must be selected in ascending order.")
    mask = np.zeros(n_rows, bool)
    mask[rows] = True
    return mask


@dataclass(frozen=True)
class PartitionedMatrix:
    """The features of a partitioned table, computed one partition at a time."""

    table: PartitionedTable
    n_features: int
    make_matrix: Callable[..., Any]
    """Maps a partition's `Table` and its slices of `row_arrays` to a matrix for `RowSubset`."""
    row_arrays: tuple[Array, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.table), self.n_features

    def make_task(
        self, function: Callable[..., Any], selections: Sequence[Integers | None]
    ) -> tuple[Any, ...]:
        """Return arguments for `table.map` to call `function` with a `RowSubset` per selection."""
        masks = [make_row_mask(rows, len(self.table)) for rows in selections]
        return (
            partial(_apply_to_subsets, function, self.make_matrix, len(masks)),
            *masks,
            *self.row_arrays,
        )


def _apply_to_subsets(
    function: Callable[..., Any],
    make_matrix: Callable[..., Any],
    n_masks: int,
    table: Table,
    *slices: Any,
) -> Any:
    X = make_matrix(table, *slices[n_masks:])
    selections = (None if mask is None else np.flatnonzero(mask) for mask in slices[:n_masks])
    return function(*(RowSubset(X, rows) for rows in selections))


def collect_features(rows: RowSubset) -> Array:
    """Return the features of `rows` as one array."""
    return map_row_subset(_take_all_rows, rows)


def _take_all_rows(rows: RowSubset) -> Array:
    return rows.take(slice(None))


def map_row_subset(function: Callable[[RowSubset], Array], rows: RowSubset) -> Array:
    """Return `function(rows)`, one entry per row, whether or not `rows` is partitioned."""
    if not isinstance(rows.X, PartitionedMatrix):
        return function(rows)
    return np.concatenate(list(rows.X.table.map(*rows.X.make_task(function, [rows.indices]))))
