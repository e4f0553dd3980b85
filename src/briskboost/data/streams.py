"""Tables that one process reads in batches, in several passes."""

import os
import pickle
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from briskboost.data.dataframes import take_rows
from briskboost.data.named_rows import import_arrow_table, to_structured_array
from briskboost.data.partitioned import PartitionedTable, make_row_mask, slice_row_arrays
from briskboost.data.table import Name, Table, TableLike
from briskboost.utils.dtypes import Array, Integers

_VALUES_PER_BATCH = 1 << 22
_READ_BYTES = 1 << 20

PathLike = str | os.PathLike[str]


class Stream(ABC):
    """Base class of tables that can be read repeatedly, one batch at a time."""

    names: list[Name] | None
    shape: tuple[int, int]

    @abstractmethod
    def batches(self, columns: list[Name] | None = None) -> Iterator[TableLike]:
        """Iterate over the rows in order, one batch at a time.

        Parameters
        ----------
        columns : list of str, default=None
            The columns to read. None reads all columns.

        Yields
        ------
        batch : array or dataframe
            Consecutive rows of the table.
        """

    def column(self, name: str) -> Array:
        """Read one column into memory.

        Parameters
        ----------
        name : str
            The name of the column.

        Returns
        -------
        values : ndarray of shape (n_samples,)
            The values of the column.
        """
        return np.concatenate([_read_column(batch, name) for batch in self.batches([name])])


def _read_column(batch: TableLike, name: str) -> Array:
    if isinstance(batch, np.ndarray):
        return batch[name].copy()  # A view would keep the whole batch in memory.
    return nw.from_native(batch, eager_only=True).get_column(name).to_numpy()


class Parquet(Stream):
    """Parquet files to pass as `X`, which are read in batches instead of loaded into memory.

    Parameters
    ----------
    source : path-like or list of path-like
        A file, a list of files, or a directory, whose files are read in the order of their paths.
        A directory named like `year=2024` adds a column (Hive partitioning).
    columns : list of str, default=None
        The columns to read, including the target if `y` is a column name. None reads all columns.

    Attributes
    ----------
    names : list of str
        The column names.
    shape : tuple of (int, int)
        The number of rows and of columns.
    """

    def __init__(
        self, source: PathLike | Sequence[PathLike], columns: Sequence[str] | None = None
    ) -> None:
        from pyarrow import dataset as datasets

        is_single_path = isinstance(source, str | os.PathLike)
        sources: Any = [source] if is_single_path else source
        paths = [os.path.abspath(path) for path in sources]
        partitioning = None if is_single_path and os.path.isfile(paths[0]) else "hive"
        dataset = datasets.dataset(
            paths[0] if is_single_path else paths, format="parquet", partitioning=partitioning
        )
        files = list(dataset.get_fragments())
        if not files:
            raise ValueError(f"There are no Parquet files in {source}.")
        # A frame's index is not one of its columns.
        index_columns = (files[0].physical_schema.pandas_metadata or {}).get("index_columns", [])
        all_names = [name for name in dataset.schema.names if name not in index_columns]
        self.names = list(all_names if columns is None else columns)
        self._files = []
        for file in files:
            partition_keys = datasets.get_partition_keys(file.partition_expression)
            file_names = {*file.physical_schema.names, *partition_keys}
            if missing := [name for name in self.names if name not in file_names]:
                raise ValueError(f"{file.path} has no column {missing[0]!r}.")
            if columns is None and (
                extra := sorted(file_names - {*all_names} - {*map(str, index_columns)})
            ):
                raise ValueError(f"{files[0].path} has no column {extra[0]!r}.")
            self._files.append((file.path, _get_file_version(file.path), partition_keys))
        self.shape = sum(file.metadata.num_rows for file in files), len(self.names)

    def batches(self, columns: list[Name] | None = None) -> Iterator[TableLike]:
        import pyarrow.parquet

        names: Any = columns or self.names
        batch_rows = max(1, _VALUES_PER_BATCH // self.shape[1])
        for path, version, partition_keys in self._files:
            stored_names = [name for name in names if name not in partition_keys]
            with pyarrow.parquet.ParquetFile(
                path, buffer_size=_READ_BYTES, pre_buffer=False
            ) as file:
                for batch in file.iter_batches(batch_rows, columns=stored_names):
                    arrays = [
                        pyarrow.repeat(partition_keys[name], len(batch))
                        if name in partition_keys
                        else batch[name]
                        for name in names
                    ]
                    if _get_file_version(path) != version:
                        raise ValueError(f"{path} has changed since it was opened.")
                    yield pyarrow.table(arrays, names)
        pyarrow.default_memory_pool().release_unused()


def _get_file_version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


class Batches(Stream):
    """An iterable of tables to pass as `X`, for data that does not fit in memory.

    The constructor consumes `stream`. A fit needs several passes, so the tables are written to an
    anonymous temporary file.

    Parameters
    ----------
    stream : iterable
        Yields tables, `(X, y)` tuples or `(X, y, sample_weight)` tuples, all in the same form.
    folder : path-like, default=None
        The directory of the temporary file. None uses the system's temporary directory.

    Attributes
    ----------
    y : ndarray or None
        The concatenated targets, if `stream` has them.
    sample_weight : ndarray or None
        The concatenated weights, if `stream` has them.
    names : list or None
        The column names, if the tables have them.
    shape : tuple of (int, int)
        The number of rows and of columns.
    """

    def __init__(self, stream: Iterable[Any], folder: PathLike | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file_offsets: list[int] = []
        row_arrays: list[list[Array]] = []
        n_rows = 0
        for item in stream:
            X, *arrays = item if isinstance(item, tuple) else (item,)
            X = to_structured_array(X) if isinstance(X, list) else import_arrow_table(X)
            if nw.dependencies.is_pyarrow_table(X) and X.get_total_buffer_size() > 2 * X.nbytes:
                X = take_rows(X, np.arange(len(X)))  # Pickling a slice writes its parent's buffers.
            table = Table(X)
            if len(arrays) > 2 or (row_arrays and len(arrays) != len(row_arrays[0])):
                raise ValueError("The batches must all be X, (X, y) or (X, y, sample_weight).")
            if any(len(array) != len(table) for array in arrays):
                raise ValueError(f"A batch has {len(table)} rows of X, but not of y or weights.")
            if len(table):
                self.names, n_rows = table.names, n_rows + len(table)
                self.shape = n_rows, table.shape[1]
                row_arrays.append([np.array(array) for array in arrays])
                self._file_offsets.append(self._file.tell())
                pickle.dump(X, self._file, pickle.HIGHEST_PROTOCOL)
        if not n_rows:
            raise ValueError("The stream has no rows.")
        concatenated = [np.concatenate(parts) for parts in zip(*row_arrays, strict=True)]
        self.y, self.sample_weight = [*concatenated, None, None][:2]

    def batches(self, columns: list[Name] | None = None) -> Iterator[TableLike]:
        for offset in self._file_offsets:
            self._file.seek(offset)
            batch = pickle.load(self._file)
            if columns is not None:
                names = Table(batch).names
                if set(names or ()) != set(self.names or ()):
                    raise ValueError(
                        f"The batches differ in their columns: {names} and {self.names}."
                    )
                if isinstance(batch, np.ndarray):
                    batch = batch[list(map(str, columns))]
                else:
                    batch = nw.from_native(batch, eager_only=True)[:, columns].to_native()
            yield batch


class _InMemoryStream(Stream):
    def __init__(self, parts: list[TableLike]) -> None:
        tables = list(map(Table, parts))
        self._parts, self.names = parts, tables[0].names
        self.shape = sum(map(len, tables)), tables[0].shape[1]

    def batches(self, columns: list[Name] | None = None) -> Iterator[TableLike]:
        return iter(self._parts)


class StreamedTable(PartitionedTable):
    """A stream as a partitioned table, without `excluded_columns`."""

    def __init__(self, stream: Stream, excluded_columns: Sequence[str] = ()) -> None:
        self._stream = stream
        self.names = stream.names and [
            name for name in stream.names if name not in excluded_columns
        ]
        self._columns = self.names if excluded_columns else None
        self.shape = stream.shape[0], stream.shape[1] - len(set(excluded_columns))

    def map_partitions(
        self, function: Callable[..., Any], *row_arrays: Array | None
    ) -> Iterator[Any]:
        start = 0
        for batch in self._stream.batches(self._columns):
            stop = start + (batch.shape[0] if hasattr(batch, "shape") else len(batch))
            if stop > start:
                yield function(batch, *slice_row_arrays(row_arrays, start, stop))
            start = stop

    def wrap_in_memory(self, X: TableLike) -> PartitionedTable:
        return StreamedTable(_InMemoryStream([X]))


class CollectedTable(StreamedTable):
    """The rows `row_indices` of a partitioned table, collected in local memory."""

    def __init__(self, table: PartitionedTable, row_indices: Integers) -> None:
        parts = table.map_partitions(_select_masked_rows, make_row_mask(row_indices, len(table)))
        super().__init__(_InMemoryStream([part for part in parts if part is not None]))
        self.row_indices = row_indices


def _select_masked_rows(partition: TableLike, mask: Array) -> TableLike | None:
    return take_rows(partition, np.flatnonzero(mask)) if mask.any() else None
