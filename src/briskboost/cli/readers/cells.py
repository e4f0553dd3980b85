"""Row batches, null markers, and operations on Arrow columns of unparsed cells."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from briskboost.utils.dtypes import Integers

Cells = Any
"""A column of an Arrow table."""

BATCH_CELLS = 1 << 20
SPREADSHEET_ERRORS = {
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", "#SPILL!", "#CALC!"),
    *("#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#GETTING_DATA", "#ERROR!"),
    # A CSV export has them in the spreadsheet's language: German, French, Spanish.
    *("#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#VALEUR!", "#NOMBRE!", "#NOM?", "#NUL!"),
    *("#N/D", "#¡DIV/0!", "#¡VALOR!", "#¡REF!", "#¡NUM!", "#¿NOMBRE?", "#¡NULO!"),
}
"""Error values, which are null in a column of any type."""
NULL_MARKERS = {
    *SPREADSHEET_ERRORS,
    *("?", "N/A", "n/a", "NaN", "nan", "NAN", "NaT", "NULL", "null", "<NA>", "\\N", "#NA"),
}
NUMERIC_NULL_MARKERS = NULL_MARKERS | {"NA", "na", "N.A.", "n.a.", "None", "none", ".", "-", "--"}
"""The additional markers are null only among numbers or dates: NA may be Namibia, or a class."""


@dataclass(frozen=True)
class RowBatch:
    """Consecutive or filtered rows of a file, with their row numbers for error messages."""

    table: pa.Table
    row_numbers: Integers
    """The 1-based number of each row, as a spreadsheet displays it."""

    def __len__(self) -> int:
        return len(self.row_numbers)

    def __getitem__(self, row_slice: slice) -> "RowBatch":
        return RowBatch(self.table[row_slice], self.row_numbers[row_slice])

    def get_cell(self, name: str, index: int) -> Any:
        """Return a cell for display. Nanosecond types become strings, as `datetime` lacks them."""
        cell = self.table[name][index]
        if getattr(cell.type, "unit", None) == "ns":
            cell = cell.cast(pa.string())
        return cell.as_py()

    def filter(self, mask: Any) -> "RowBatch":
        mask = np.asarray(mask)
        return self if mask.all() else RowBatch(self.table.filter(mask), self.row_numbers[mask])

    @staticmethod
    def concatenate(batches: Collection["RowBatch"]) -> "RowBatch":
        tables = [batch.table for batch in batches]
        return RowBatch(
            pa.concat_tables(tables), np.concatenate([batch.row_numbers for batch in batches])
        )


def is_text(cells: Cells) -> bool:
    return bool(pa.types.is_string(cells.type))


def trim_cells(cells: Cells, markers: Collection[str] = ()) -> Cells:
    """Strip whitespace from each cell, and replace blank cells and `markers` with null."""
    cells = pc.utf8_trim_whitespace(cells)
    return mask_cells(cells, pc.is_in(cells, pa.array(["", *markers])))


def mask_cells(cells: Cells, mask: Cells) -> Cells:
    """Return `cells` with null where `mask` is true."""
    return pc.if_else(mask, None, cells) if pc.any(mask).as_py() else cells


def may_contain(cells: Cells, character: bytes) -> bool:
    """Return False only if no cell has `character`. A buffer scan is faster than one per cell."""
    return any(character in bytes(chunk.buffers()[2] or b"") for chunk in cells.chunks)


def map_distinct(cells: Cells, convert: Callable[[str], Any], data_type: pa.DataType) -> Cells:
    """Apply `convert` to `cells`, calling it once for each distinct non-null value."""
    distinct = pc.unique(cells).drop_null()
    converted = pa.array([convert(text) for text in distinct.to_pylist()], data_type)
    return converted.take(pc.index_in(cells, distinct))


def try_cast(cells: Cells, *data_types: pa.DataType) -> Cells | None:
    """Cast `cells` to the first of `data_types` that fits all of them, or return None."""
    for data_type in data_types:
        try:
            cells[:20].cast(data_type)  # A cast that fails is slow, so fail early.
            return cells.cast(data_type)
        except pa.ArrowInvalid:
            continue
    return None


def is_unparsed(cells: Cells, values: Cells) -> Cells:
    """Return the mask of the non-null `cells` whose parsed `values` are null."""
    return pc.and_(cells.is_valid(), values.is_null())


def find_first_true(mask: Cells) -> int:
    """Return the index of the first true value in `mask`, or -1."""
    return int(pc.index(mask, True).as_py())
