"""Read a Parquet file, or a directory of Parquet files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from briskboost.cli.readers.base import FileReader
from briskboost.cli.readers.cells import BATCH_CELLS, RowBatch

PARQUET_SUFFIXES = ".parquet", ".pq"


class ParquetReader(FileReader):
    has_types = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._wrap_errors(), self._open_file() as file:
            self.names = file.schema_arrow.names

    def _open_file(self) -> Any:
        from pyarrow.parquet import ParquetFile

        return ParquetFile(pa.OSFile(str(self.path.absolute())), pre_buffer=False)

    def _read_columns(self, indices: list[int]) -> Iterator[RowBatch]:
        names = [self.names[i] for i in indices]
        unique_names = list(dict.fromkeys(names))
        with self._open_file() as file:
            batch_rows = BATCH_CELLS // len(names) + 1
            yield from _number_rows(file.iter_batches(batch_rows, columns=unique_names), names)


class ParquetDirectoryReader(FileReader):
    has_types = True

    def __init__(self, path: Path) -> None:
        from briskboost.data.streams import Parquet

        super().__init__(path)
        with self._wrap_errors():
            self._stream = Parquet(path)
            self.names = list(map(str, self._stream.names or ()))

    def _read_columns(self, indices: list[int]) -> Iterator[RowBatch]:
        names = [self.names[i] for i in indices]
        tables = self._stream.batches(list(dict.fromkeys(names)))
        return _number_rows((records for table in tables for records in table.to_batches()), names)


def _number_rows(batches: Iterator[Any], names: list[str]) -> Iterator[RowBatch]:
    """Yield the columns in `names` of each Arrow record batch, with row numbers from 1."""
    row_number = 1
    for records in batches:
        columns = [_normalize_string_type(records[name]) for name in names]
        yield RowBatch(pa.table(columns, names), row_number + np.arange(len(records)))
        row_number += len(records)


def _normalize_string_type(cells: Any) -> Any:
    """Decode a dictionary column, and cast the other string types and null to `pa.string()`."""
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    is_text = cells.type in (pa.large_string(), pa.string_view(), pa.null())
    return pc.cast(cells, pa.string()) if is_text else cells
