"""Read CSV and TSV files, optionally compressed."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from briskboost.cli.options import FileOptions
from briskboost.cli.readers.base import (
    MAX_HEADER_SEARCH_ROWS,
    TextTableReader,
    find_first_name_line,
)
from briskboost.cli.readers.cells import RowBatch, may_contain

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
BATCH_BYTES = 1 << 21
"""Uncompressed bytes per batch, which also limits a row's size. Arrow prefetches about 30."""
_SNIFF_SAMPLE_LENGTH = 16_000
_LINE_BREAKS = r"[\r\n]+"
_MAX_COINCIDENTAL_SEPARATORS = 20
"""Above this many separators, a cell with the layout of rows is not taken as multi-line text."""


class CsvReader(TextTableReader):
    def __init__(self, path: Path, options: FileOptions, expected_names: Collection[str]) -> None:
        super().__init__(path)
        self._encoding, self._invalid_row_message = options.encoding, ""
        csv.field_size_limit(BATCH_BYTES)
        with self._wrap_errors(), self._open_text() as lines:
            self.separator = options.separator or self._detect_separator(expected_names)
            self.hint = f" If cells are not separated by {self.separator!r}, give --separator."
            reader = csv.reader(lines, delimiter=self.separator)
            first_rows = [
                (row, reader.line_num) for row in itertools.islice(reader, MAX_HEADER_SEARCH_ROWS)
            ]
            header_index = self._parse_header([row for row, _ in first_rows], expected_names)
            _, self._n_header_lines = first_rows[header_index]

    def _open_binary(self) -> Any:
        """Open the file as a decompressed stream of UTF-8 bytes."""
        compression = COMPRESSIONS.get(self.path.suffix.lower())
        stream = pa.input_stream(pa.OSFile(str(self.path.absolute())), compression)
        return pa.transcoding_input_stream(stream, self._encoding, "utf-8")

    def _open_text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self._open_binary(), "utf-8-sig")

    def _detect_separator(self, expected_names: Collection[str]) -> str:
        with self._open_text() as text:
            lines = list(filter(str.strip, text.readlines(_SNIFF_SAMPLE_LENGTH)))
        # Skip any title lines, which would mislead the sniffer.
        sample = "".join(lines[find_first_name_line(lines, expected_names) :])
        sample = sample[:_SNIFF_SAMPLE_LENGTH]  # The sniffer can take quadratic time.
        try:
            return csv.Sniffer().sniff(sample.rpartition("\n")[0] or sample, ",;\t|").delimiter
        except csv.Error:
            # Raised for a single column. If the fallback is wrong, the column lookup fails.
            return "\t" if ".tsv" in self.path.name.lower() else ","

    def _read_all_columns(self) -> Iterator[RowBatch]:
        column_keys = list(map(str, range(len(self.names))))
        skipped_indices: list[int] = []

        def handle_invalid_row(row: Any) -> str:
            if row.text.replace(self.separator, "").strip():
                row_number = row.number - self._n_header_lines + self._first_row_number - 1
                self._invalid_row_message = (
                    f"row {row_number:,} has {row.actual_columns} cell(s), but there are "
                    f"{row.expected_columns} column names: {row.text!r:.60}"
                )
                if (n_lines := len(re.split(_LINE_BREAKS, row.text.strip()))) > 1:
                    self._invalid_row_message += (
                        f". Quotes join {n_lines:,} lines there: check for stray ones."
                    )
                return "error"
            skipped_indices.append(row.number - self._n_header_lines - 1 - len(skipped_indices))
            return "skip"

        n_rows_read, quotes_checked = 0, False
        with pa.csv.open_csv(
            self._open_binary(),
            pa.csv.ReadOptions(
                use_threads=False,  # With threads, invalid rows have no row number.
                block_size=BATCH_BYTES,
                skip_rows=self._n_header_lines,
                column_names=column_keys,
            ),
            pa.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pa.csv.ConvertOptions(
                column_types=dict.fromkeys(column_keys, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        ) as reader:
            for records in reader:
                table = pa.table(records)
                row_indices = n_rows_read + np.arange(len(table))
                n_rows_read += len(table)
                n_skipped_before = np.searchsorted(skipped_indices, row_indices, "right")
                batch = RowBatch(table, self._first_row_number + row_indices + n_skipped_before)
                for index, cells in enumerate(table.itercolumns()):
                    if may_contain(cells, b"\n") or may_contain(cells, b"\r"):
                        if not quotes_checked:
                            self._check_quotes()
                            quotes_checked = True
                        self._check_merged_rows(batch, index)
                yield batch

    def _iter_records(self, strict: bool) -> Iterator[list[str]]:
        """Yield the rows below the header with the `csv` module, for checks that Arrow lacks."""
        with self._open_text() as text:
            lines = itertools.islice(text, self._n_header_lines, None)
            yield from csv.reader(lines, delimiter=self.separator or ",", strict=strict)

    def _iter_empty_line_flags(self) -> Iterator[bool]:
        return (len(cells) != len(self.names) for cells in self._iter_records(strict=False))

    def _check_quotes(self) -> None:
        """Raise for an unclosed quote. Arrow would read the following rows as part of its cell."""
        row_number = self._first_row_number
        try:
            for _ in self._iter_records(strict=True):
                row_number += 1
        except csv.Error as error:
            raise ValueError(
                f"a quote in row {row_number:,} is not closed at a cell's end."
            ) from error

    def _check_merged_rows(self, batch: RowBatch, column_index: int) -> None:
        """Detect two stray quotes in one column, which are valid CSV but merge the rows between.

        Without the quotes, each line of such a cell would be a row with one cell for each column.
        """
        cells, separator = batch.table.column(column_index), self.separator or ","
        n_breaks = pc.count_substring_regex(cells, _LINE_BREAKS).fill_null(0).to_numpy()
        n_separators = pc.count_substring(cells, separator).fill_null(0).to_numpy()
        separators_per_row, merged_indices = len(self.names) - 1, []
        is_candidate = (n_breaks > 0) & (n_separators == n_breaks * separators_per_row)
        for index in np.flatnonzero(is_candidate):
            lines = re.split(_LINE_BREAKS, separator * column_index + cells[index].as_py())
            if all(line.count(separator) == separators_per_row for line in lines[:-1]):
                merged_indices.append(index)
        if not merged_indices:
            return
        index = max(merged_indices, key=lambda index: n_breaks[index])
        message = (
            f"quotes in row {batch.row_numbers[index]:,} join {n_breaks[index] + 1:,} lines "
            f"that look like rows into one cell of column {self.names[column_index]!r}. "
            "Remove stray quotes."
        )
        if n_separators[index] > _MAX_COINCIDENTAL_SEPARATORS:
            raise ValueError(message)
        # If other cells have line breaks too, the column is multi-line text.
        if len(merged_indices) == np.count_nonzero(n_breaks):
            warnings.warn(f"In {self.path}, {message}", stacklevel=1)

    def _describe_error(self, error: Exception) -> str:
        if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
            return f"it is not {self._encoding} text. Give --encoding, such as cp1252 or utf-16."
        if re.search("Empty CSV file|Could not skip initial", str(error)):
            return "it has no rows below its column names."
        if "straddl" in str(error) or "field limit" in str(error):
            return f"a quote is not closed, or a row is over {BATCH_BYTES >> 20} MiB long."
        return self._invalid_row_message or str(error)
