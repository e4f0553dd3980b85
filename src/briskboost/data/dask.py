"""A Dask array or dataframe as a partitioned table."""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from briskboost.data.columns import CategoricalColumn
from briskboost.data.dataframes import take_rows
from briskboost.data.partitioned import PartitionedTable, open_partition, slice_row_arrays
from briskboost.data.table import TableLike
from briskboost.utils.dask_client import DaskContext, serialize_value
from briskboost.utils.dtypes import Array

_FINGERPRINT_ROWS = 64


def rechunk_by_rows(collection: Any) -> Any:
    """Rechunk a 2-D Dask array so that each partition has all columns."""
    if hasattr(type(collection), "chunks") and collection.ndim == 2:
        return collection.rechunk({1: -1})
    return collection


class DaskTable(PartitionedTable):
    """A table whose input partitions stay on the cluster until `release_partitions`."""

    def __init__(self, cluster: DaskContext, X: Any) -> None:
        self.cluster, self._X = cluster, rechunk_by_rows(X)
        self._partitions: Sequence[Any] = ()

    def open(self, row_collections: Sequence[Any] = ()) -> list[Any]:
        """Compute the partitions, and return the values of `row_collections`, such as y.

        All are computed as one graph, so that a shuffle leaves them in the same row order.
        """
        cluster = self.cluster
        self._partitions, *row_futures = self._compute_partitions(
            [self._X, *map(rechunk_by_rows, row_collections)]
        )
        summaries = cluster.gather(
            [cluster.submit(_summarize_partition, partition) for partition in self._partitions]
        )
        row_counts, self._fingerprints, layouts = zip(*summaries, strict=True)
        self._row_offsets = np.cumsum([0, *row_counts]).tolist()
        if not self._row_offsets[-1]:
            raise ValueError("X is empty: none of its partitions has a row.")
        self.names, n_columns = next(filter(None, layouts))
        self.shape = self._row_offsets[-1], n_columns
        return [_concatenate(cluster.gather(futures)) for futures in row_futures]

    def _compute_partitions(self, collections: list[Any]) -> list[Sequence[Any]]:
        client = self.cluster.client
        return [
            self.cluster.track(
                client.compute(get_delayed_partitions(collection), optimize_graph=False)
            )
            for collection in client.persist(collections)
        ]

    def release_partitions(self) -> None:
        """Free the partitions. Dask keeps their graph, and recomputes any that it needs."""
        self.cluster.release(self._partitions)
        self._partitions = ()

    def submit(self, function: Callable[..., Any], *row_arrays: Array | None) -> list[Any]:
        """Like `map_partitions`, but return futures: the results stay on the cluster."""
        self._partitions = self._partitions or self._compute_partitions([self._X])[0]
        # Sent once for each worker, as a schema can be large.
        function_future = self.cluster.submit(partial(_identity, serialize_value(function)))
        futures = [
            self.cluster.submit(
                partial(
                    _apply_to_partition, fingerprint, slice_row_arrays(row_arrays, start, stop)
                ),
                function_future,
                partition,
            )
            for partition, fingerprint, start, stop in zip(
                self._partitions,
                self._fingerprints,
                self._row_offsets,
                self._row_offsets[1:],
                strict=False,
            )
            if stop > start
        ]
        self.cluster.release([function_future])
        return futures

    def map_partitions(
        self, function: Callable[..., Any], *row_arrays: Array | None
    ) -> Iterator[Any]:
        return iter(self.cluster.gather(self.submit(function, *row_arrays)))

    def count_rows(self, mask: Array | None) -> list[int]:
        """Return the number of rows in `mask` for each future that `submit` returns."""
        offsets = np.unique(self._row_offsets)
        if mask is None:
            return np.diff(offsets).tolist()
        return [int(np.count_nonzero(part)) for part in np.split(mask, offsets[1:-1])]

    def wrap_in_memory(self, X: TableLike) -> PartitionedTable:
        import dask

        table = DaskTable(self.cluster, dask.delayed(partial(_identity, X), pure=False)())
        table.open()
        return table


def get_delayed_partitions(collection: Any) -> list[Any]:
    """Return each partition of `collection` as a `Delayed`."""
    if hasattr(type(collection), "chunks"):
        return list(collection.to_delayed().ravel())
    return collection.to_delayed() if hasattr(type(collection), "to_delayed") else [collection]


def _identity(value: Any) -> Any:
    return value


def _concatenate(parts: list[Any]) -> Any:
    parts = [part for part in parts if len(part)] or parts
    if hasattr(parts[0], "iloc"):
        import pandas

        return pandas.concat(parts)
    return np.ma.concatenate(parts) if np.ma.isMaskedArray(parts[0]) else np.concatenate(parts)


def _summarize_partition(partition: TableLike) -> tuple[int, str, Any]:
    """Return the row count, a fingerprint of the row order, and (names, n_columns)."""
    n_rows = np.shape(partition)[0]
    if not n_rows:
        return 0, "", None
    rows = np.unique(np.linspace(0, n_rows - 1, _FINGERPRINT_ROWS).astype(np.int64))
    table = open_partition(take_rows(partition, rows))
    values = [
        str([column.categories[code] if code >= 0 else None for code in column.codes])
        if isinstance(column, CategoricalColumn)
        else column.values.tobytes()
        for column in table.read_columns(range(table.shape[1]))
    ]
    return (
        n_rows,
        hashlib.sha256(repr((n_rows, values)).encode()).hexdigest(),
        (table.names, table.shape[1]),
    )


def _apply_to_partition(
    fingerprint: str, slices: list[Any], function: bytes, partition: TableLike
) -> Any:
    """Call the pickled `function` on `partition`, if its rows still match `fingerprint`."""
    if _summarize_partition(partition)[1] != fingerprint:
        raise ValueError(
            "A partition of X was recomputed, and has different rows or has them in "
            "another order. Write X to Parquet, and train on the Parquet files."
        )
    return pickle.loads(function)(partition, *slices)
