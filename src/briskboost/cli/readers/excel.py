"""Read one sheet of an xlsx file."""

import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from briskboost.cli.options import FileOptions
from briskboost.cli.readers.base import MAX_HEADER_SEARCH_ROWS, TextTableReader, format_list
from briskboost.cli.readers.cells import BATCH_CELLS, RowBatch, trim_cells


class ExcelReader(TextTableReader):
    def __init__(self, path: Path, options: FileOptions, expected_names: Collection[str]) -> None:
        super().__init__(path)
        self._sheet, self._decimal_mark = options.sheet, options.decimal or "."
        with self._wrap_errors(), closing(self._iter_rows()) as rows:
            first_rows = list(itertools.islice(rows, MAX_HEADER_SEARCH_ROWS))
            self._parse_header(first_rows, expected_names)

    def _iter_rows(self) -> Any:
        import openpyxl

        with self.path.open("rb") as file:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            titles = [
                sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"
            ]
            if self._sheet not in (None, *workbook.sheetnames):
                raise ValueError(f"its sheets are {format_list(titles)}, not {self._sheet!r}.")
            sheet = workbook[self._sheet or titles[0]]
            if len(titles) > 1 and not self._sheet:
                self.hint = f" For another sheet than {sheet.title!r}, give --sheet."
            sheet.reset_dimensions()  # Some writers record too few rows.
            for row in sheet.iter_rows():
                yield [_format_cell(cell, self._decimal_mark) for cell in row]

    def _read_all_columns(self) -> Iterator[RowBatch]:
        n_columns, row_number = len(self.names), self._first_row_number
        rows = _drop_trailing_blank_rows(itertools.islice(self._iter_rows(), row_number - 1, None))
        while block := list(itertools.islice(rows, BATCH_CELLS // n_columns + 1)):
            columns = [[row[i] if i < len(row) else "" for row in block] for i in range(n_columns)]
            table = pa.table([trim_cells(pa.array(cells)) for cells in columns], self.names)
            yield RowBatch(table, row_number + np.arange(len(block)))
            row_number += len(block)


def _drop_trailing_blank_rows(rows: Iterator[list[str]]) -> Iterator[list[str]]:
    """Drop trailing blank rows, which a sheet may store only for their cell formats."""
    n_blank = 0
    for row in rows:
        if any(map(str.strip, row)):
            yield from itertools.repeat([], n_blank)
            yield row
            n_blank = 0
        else:
            n_blank += 1


def _format_cell(cell: Any, decimal_mark: str) -> str:
    """Format `cell` as in a CSV export, but with full precision and no ambiguous separator."""
    if type(cell.value) not in (int, float):
        return "" if cell.value is None else str(cell.value)
    if cell.number_format.endswith("0%"):
        return f"{cell.value * 100:.15g}%".replace(".", decimal_mark)
    if re.fullmatch("00+", cell.number_format):  # A zero-padded format, as for postal codes.
        return str(cell.value).zfill(len(cell.number_format))
    # Append 0, or 1.234 could be parsed as having a thousands separator.
    digits = re.sub(r"\.\d{3}$", r"\g<0>0", str(cell.value))
    return digits.replace(".", decimal_mark)
