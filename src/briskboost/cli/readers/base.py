"""The base classes of the file readers, header detection, and column lookup by name."""

import difflib
import itertools
import re
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from briskboost.cli.readers.cells import RowBatch, trim_cells
from briskboost.utils.dtypes import Array

MAX_HEADER_SEARCH_ROWS = 50
UNNAMED_PREFIX = "Unnamed: "  # pandas' prefix, so a model fitted on a DataFrame finds the column.

_TOTAL_PATTERN = r"(?i)^\s*((grand |sub)?totals?|sum):?\s*$"


def normalize_name(name: str) -> str:
    """Normalize case, spacing and Unicode form. LightGBM saves spaces as `_`, so those match."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def find_header(rows: Sequence[Sequence[str]], expected_names: Collection[str]) -> int:
    """Return the index of the row in `rows` that has the most of `expected_names`.

    A title or note above the header may contain one of the names, so ties go to the first row that
    has more than half as many non-blank cells as the fullest row.
    """
    normalized_names = set(map(normalize_name, expected_names))
    nonblank_cells = [[normalize_name(cell) for cell in row if cell.strip()] for row in rows]
    half_max_cells = max(map(len, nonblank_cells)) / 2

    def score_row(index: int) -> tuple[int, bool]:
        cells = nonblank_cells[index]
        return len(normalized_names.intersection(cells)), len(cells) > half_max_cells

    return max(range(len(rows)), key=score_row)


def find_first_name_line(lines: Sequence[str], expected_names: Collection[str]) -> int:
    """Return the index of the first line that has one of `expected_names` as a word, or 0."""
    alternatives = "|".join(
        re.escape(normalize_name(name)) for name in itertools.islice(expected_names, 20)
    )
    pattern = re.compile(rf"(?<!\w)({alternatives})(?!\w)")
    normalized_lines = map(normalize_name, lines[:MAX_HEADER_SEARCH_ROWS])
    return next((i for i, line in enumerate(normalized_lines) if pattern.search(line)), 0)


def make_column_names(header: Sequence[str]) -> list[str]:
    return [cell.strip() or f"{UNNAMED_PREFIX}{i}" for i, cell in enumerate(header)]


def find_column_indices(
    required_names: Sequence[str], names: Sequence[str], file_name: str, hint: str = ""
) -> list[int]:
    """Return the index in `names` of each of `required_names`.

    Case and spacing are ignored unless they distinguish two columns.
    """
    indices_by_key = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_key[normalize_name(name)].append(index)
    missing_names = [name for name in required_names if normalize_name(name) not in indices_by_key]
    if missing_names:
        other_names = [name for name in names if name not in required_names]
        if close_matches := difflib.get_close_matches(missing_names[0], other_names, 1):
            suggestion = f"Is it {close_matches[0]!r}?"
        else:
            suggestion = f"Its columns are {format_list(names)}.{hint}"
        raise ValueError(f"{file_name} has no column {format_list(missing_names)}. {suggestion}")
    indices = []
    for name in required_names:
        candidates = indices_by_key[normalize_name(name)]
        index, *duplicates = [i for i in candidates if names[i] == name] or candidates
        if duplicates:
            raise ValueError(f"{file_name} has several columns named {name!r}. Rename all but one.")
        indices.append(index)
    return indices


def format_list(items: Sequence[object], max_items: int = 8) -> str:
    """Join the reprs of the first `max_items` of `items`, and append the number omitted."""
    text = ", ".join(f"{item!r:.60}" for item in items[:max_items])
    return text + (f" and {len(items) - max_items:,} more" if len(items) > max_items else "")


class FileReader(ABC):
    """Reads the column names of a data file, and its rows in batches."""

    names: list[str]
    has_types = False
    """Whether the format stores column types, so that a string column needs no inference."""
    hint = ""
    """The hint that is appended to the error for a missing column."""
    separator: str | None = None
    keeps_every_row = False
    """Whether to keep blank rows and a totals row, so that output rows align with input rows."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def find_columns(self, required_names: Sequence[str]) -> list[int]:
        return find_column_indices(required_names, self.names, str(self.path), self.hint)

    def read_batches(self, required_names: Sequence[str]) -> Iterator[RowBatch]:
        """Yield non-empty batches in file order. Their columns are named as in `required_names`."""
        required_names, n_rows = list(dict.fromkeys(required_names)), 0
        indices = self.find_columns(required_names)
        with self._wrap_errors():
            for batch in filter(len, self._read_columns(indices)):
                n_rows += len(batch)
                yield RowBatch(batch.table.rename_columns(required_names), batch.row_numbers)
        if not n_rows:
            raise ValueError(f"{self.path} has no rows below its column names.")

    @abstractmethod
    def _read_columns(self, indices: list[int]) -> Iterator[RowBatch]: ...

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        """Re-raise any parser error as a ValueError that includes the file's path."""
        try:
            yield
        except Exception as error:
            raise ValueError(
                f"{self.path} cannot be read: {self._describe_error(error)}"
            ) from error

    def _describe_error(self, error: Exception) -> str:
        return str(error)


class TextTableReader(FileReader):
    """A reader for formats in which every cell is text and the header may be below row 1."""

    def _parse_header(self, rows: list[list[str]], expected_names: Collection[str]) -> int:
        """Set `names` from the header in `rows`, and return the header's index."""
        if not any(cell.strip() for row in rows for cell in row):
            raise ValueError("it is empty.")
        index = find_header(rows, expected_names)
        self.names = make_column_names(rows[index])
        self._first_row_number = index + 2
        return index

    @abstractmethod
    def _read_all_columns(self) -> Iterator[RowBatch]:
        """Yield all rows below the header, with all columns."""

    def _iter_empty_line_flags(self) -> Iterator[bool]:
        """Yield for each row whether it is an empty line, as opposed to a row of blank cells."""
        return itertools.repeat(False)

    def _read_columns(self, indices: list[int]) -> Iterator[RowBatch]:
        batches = itertools.chain(self._skip_blank_rows(), [None])
        for batch, next_batch in itertools.pairwise(batches):
            assert batch
            if next_batch is None and _has_totals_row(batch):
                location = f"row {batch.row_numbers[-1]:,} of {self.path}"
                action = "Predicted" if self.keeps_every_row else "Skipped"
                warnings.warn(f"{action} {location}, which seems to hold totals.", stacklevel=1)
                batch = batch if self.keeps_every_row else batch[:-1]
            yield RowBatch(batch.table.select(indices), batch.row_numbers)

    def _skip_blank_rows(self) -> Iterator[RowBatch]:
        """Yield the batches without the rows to skip, and warn of blank rows."""
        n_rows = n_blank = 0
        empty_line_flags = self._iter_empty_line_flags()
        next_flag_row = stop_row = self._first_row_number
        for batch in self._read_all_columns():
            is_skipped = is_blank = _find_blank_rows(batch)
            if self.keeps_every_row and is_blank.any():
                offsets = batch.row_numbers - next_flag_row
                next_flag_row = batch.row_numbers[-1] + 1
                is_empty_line = np.fromiter(
                    itertools.islice(empty_line_flags, offsets[0], offsets[-1] + 1), bool
                )
                is_skipped = is_blank & is_empty_line[offsets - offsets[0]]
                n_blank += int(np.count_nonzero(is_blank & ~is_skipped))
            if batch := batch.filter(~is_skipped):
                n_rows, stop_row = n_rows + len(batch), batch.row_numbers[-1] + 1
                yield batch
        if n_skipped := stop_row - self._first_row_number - n_rows:
            description = "empty line(s)" if self.keeps_every_row else "blank row(s)"
            warnings.warn(f"Skipped {n_skipped:,} {description} of {self.path}.", stacklevel=1)
        if n_blank:
            scored = f"Predicted {n_blank:,} blank row(s) of {self.path}"
            warnings.warn(f"{scored}, with every value missing.", stacklevel=1)


def _find_blank_rows(batch: RowBatch) -> Array:
    # With a single column, a blank cell is a null value and not a blank row.
    is_blank = np.full(len(batch), batch.table.num_columns > 1)
    for cells in batch.table.itercolumns():
        if not is_blank.any():
            break
        is_blank &= np.asarray(trim_cells(cells).is_null())
    return is_blank


def _has_totals_row(batch: RowBatch) -> bool:
    """Return whether the last row starts with a word such as "Total" that no earlier row has."""
    for cells in batch.table.itercolumns():
        if cells[-1].is_valid:
            is_total = pc.match_substring_regex(cells, _TOTAL_PATTERN)
            return bool(is_total[-1].as_py() and pc.sum(is_total).as_py() == 1)
    return False
