"""Convert a file's cells to their columns' types, and report the cells that are invalid."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from briskboost.cli.options import FileOptions
from briskboost.cli.readers.base import FileReader, format_list
from briskboost.cli.readers.cells import (
    NUMERIC_NULL_MARKERS,
    Cells,
    RowBatch,
    find_first_true,
    is_text,
    is_unparsed,
    mask_cells,
    may_contain,
    trim_cells,
)
from briskboost.cli.readers.parsers import (
    CURRENCIES,
    DATE_ORDERS,
    DECIMAL_MARKS,
    UNIT_SAMPLE_SIZE,
    CategoryMatcher,
    has_bounds,
    infer_unit,
    mask_nulls_with_unit,
    parse_bounded_numbers,
    parse_dates,
    parse_numbers,
    parse_text,
    parse_times,
    select_unit_sample,
    try_cast_numbers,
)

ColumnType = Literal["number", "date", "time", "text"]
_STYLE_SAMPLE_SIZE = 100
_MAX_DETAILED_ERRORS = 20
_AMBIGUITY_MESSAGES = {
    "number": ("which could have decimals or thousands", "Give --decimal . or --decimal ,"),
    "date": (
        "whose day could be first or second",
        "Give --dates day-first or --dates month-first.",
    ),
}


@dataclass
class ColumnSpec:
    """A column's type and format. `TypeConverter` sets `unit` and `style` as it infers them."""

    column_type: ColumnType
    category_matcher: CategoryMatcher | None = None
    trained_unit: str | None = None
    trained_style: str | None = None
    """The column's `style` in the training file, if known."""
    unit: str | None = None
    style: str | None = None
    """The decimal mark, or the order of day and month. Once set, it applies to the whole file."""
    allows_bounds: bool = False
    """Whether `<1` is a number. Only the order of a feature's values matters, unlike a target's."""


class _ColumnError(ValueError):
    """A cell cannot be converted to its column's type. `hint` is printed once for all columns."""

    def __init__(self, description: str, hint: str = "") -> None:
        super().__init__(description)
        self.hint = hint


class TypeConverter:
    """Converts the batches of one file to the types in `columns`."""

    def __init__(
        self,
        reader: FileReader,
        options: FileOptions,
        columns: Mapping[str, ColumnSpec],
        training: bool,
    ) -> None:
        self.columns = columns
        self._reader, self._options, self._is_training = reader, options, training
        style_options = {"number": options.decimal, "date": options.dates}
        for column in columns.values():
            column.style = style_options.get(column.column_type)

    def convert(self, batch: RowBatch, remaining: Iterable[RowBatch] = ()) -> pa.Table:
        """Convert the columns of `batch` to their types.

        On failure, `remaining` is scanned too, so that one error names every invalid column.
        """
        errors: dict[str, _ColumnError] = {}
        values = self._convert_columns(batch, errors)
        if not errors:
            return pa.table(values)
        with contextlib.suppress(ValueError):  # A malformed later row must not hide `errors`.
            for later_batch in remaining:
                self._convert_columns(later_batch, errors)
        raise ValueError(f"{self._reader.path}, {_join_errors(errors)}")

    def convert_batches(self, batches: Iterator[RowBatch]) -> Iterator[tuple[RowBatch, pa.Table]]:
        return ((batch, self.convert(batch, batches)) for batch in batches)

    def _convert_columns(
        self, batch: RowBatch, errors: dict[str, _ColumnError]
    ) -> dict[str, Cells]:
        """Convert the columns that are not in `errors`, and add those that fail to it."""
        names = [name for name in self.columns if name not in errors]
        cells = {name: self._preprocess_cells(name, batch.table[name]) for name in names}
        ambiguous_indices = {name: self._infer_style(name, cells[name]) for name in names}
        values = {}
        for name, index in ambiguous_indices.items():  # Other columns' styles are known by now.
            try:
                if index >= 0:
                    self._resolve_ambiguous_style(batch, name, index)
                values[name] = self._convert_column(batch, name, cells[name])
            except _ColumnError as error:
                errors[name] = error
        return values

    def _preprocess_cells(self, name: str, cells: Cells) -> Cells:
        """Mask the null markers and infer the unit. Unformatted numbers are cast directly."""
        column, markers = self.columns[name], self._options.missing
        if not is_text(cells):
            if markers and not pa.types.is_nested(cells.type):
                cells = mask_cells(cells, pc.is_in(cells.cast(pa.string()), pa.array(markers)))
            return cells.cast(pa.string()) if column.column_type == "text" else cells
        if markers:
            cells = trim_cells(cells, markers)
        if column.column_type == "text":
            return cells
        if column.column_type == "number" and column.unit is None:
            self._infer_format_from_prefix(name, cells)
        if column.column_type == "number" and column.unit == "" and column.style != ",":
            is_unambiguous = column.style or not may_contain(cells, b".")
            if is_unambiguous and (numbers := try_cast_numbers(cells, ".")) is not None:
                return numbers
        cells = trim_cells(cells, NUMERIC_NULL_MARKERS)
        if column.column_type == "number" and column.unit is None and cells.null_count < len(cells):
            # Null markers do not determine the unit, so a later batch may still set it.
            cells = mask_nulls_with_unit(cells, column.trained_unit, markers)
            if cells.null_count < len(cells):
                column.unit = infer_unit(cells)
        return mask_nulls_with_unit(cells, column.unit, markers)

    def _infer_format_from_prefix(self, name: str, cells: Cells) -> None:
        """Infer the unit and style from the first cells, which usually enables the direct cast."""
        values = select_unit_sample(
            trim_cells(cells[: 10 * UNIT_SAMPLE_SIZE], NUMERIC_NULL_MARKERS)
        )
        if len(values) == UNIT_SAMPLE_SIZE:
            self.columns[name].unit = infer_unit(values)
            self._infer_style(name, values)

    def _get_parser(self, name: str) -> tuple[Callable[[Cells, str], Cells], Sequence[str]]:
        """Return the column's function `parse(cells, style)`, and its candidate styles."""
        column = self.columns[name]
        if column.column_type == "number":
            parse = parse_bounded_numbers if column.allows_bounds else parse_numbers
            return functools.partial(parse, unit=column.unit or ""), DECIMAL_MARKS
        if column.column_type == "date":
            return parse_dates, DATE_ORDERS
        return lambda cells, _: parse_times(cells), [""]

    def _infer_style(self, name: str, cells: Cells) -> int:
        """Set the style that parses more cells.

        On a tie, return the index of the first cell that the styles parse differently. Return -1 if
        no cell is ambiguous.
        """
        column = self.columns[name]
        if column.style or column.column_type not in ("number", "date") or not is_text(cells):
            return -1
        parse, styles = self._get_parser(name)
        for sample in (cells[:_STYLE_SAMPLE_SIZE], cells):
            first_values, second_values = (parse(sample, style) for style in styles)
            if first_values.null_count != second_values.null_count:
                column.style = styles[second_values.null_count < first_values.null_count]
                return -1
        return find_first_true(pc.not_equal(first_values, second_values))

    def _resolve_ambiguous_style(self, batch: RowBatch, name: str, index: int) -> None:
        """Choose a style for the ambiguous cell at `index` from other columns or from training."""
        column, cell = self.columns[name], batch.table[name][index].as_py()
        other_styles = {
            other.style
            for other in self.columns.values()
            if other.column_type == column.column_type
        } - {None}
        # Locales with a decimal comma separate cells with semicolons.
        has_decimal_point = (
            column.column_type == "number" and "." in cell and self._reader.separator != ";"
        )
        default_style = (
            "." if has_decimal_point and column.trained_style != "," else column.trained_style
        )
        column.style = other_styles.pop() if len(other_styles) == 1 else default_style
        if column.style is None:
            reason, hint = _AMBIGUITY_MESSAGES[column.column_type]
            raise _ColumnError(f"{_locate_cell(batch, name, index)}, {reason}", hint)

    def _convert_column(self, batch: RowBatch, name: str, cells: Cells) -> Cells:
        column = self.columns[name]
        if not is_text(cells):
            return self._check_unit(batch, name, cells)
        if column.column_type == "text":
            matcher = column.category_matcher
            return matcher.match(cells) if matcher else parse_text(cells)
        parse, styles = self._get_parser(name)
        values = parse(cells, column.style or styles[0])
        if values.null_count > cells.null_count:
            is_invalid = is_unparsed(cells, values)
            expected_type = column.column_type + (f" in {column.unit}" if column.unit else "")
            other_cells = cells.filter(is_invalid).unique()[1:].to_pylist()
            examples = f" (also {format_list(other_cells, 3)})" if other_cells else ""
            hint = ", or name the column with --categorical" if self._is_training else ""
            raise _ColumnError(
                f"{_locate_cell(batch, name, find_first_true(is_invalid))}, "
                f"where a {expected_type} is expected{examples}",
                f"Correct each cell, or name its text with --missing{hint}.",
            )
        if column.allows_bounds and column.column_type == "number" and has_bounds(cells):
            message = "is read as numbers, with a bound such as '<1' ordered just below 1"
            warnings.warn(f"Column {name!r} {message}.", stacklevel=1)
        return self._check_unit(batch, name, values)

    def _check_unit(self, batch: RowBatch, name: str, values: Cells) -> Cells:
        """Return `values`, after checking that their unit matches the unit in training."""
        unit, trained_unit = self.columns[name].unit, self.columns[name].trained_unit
        if (
            self._is_training
            or unit is None
            or unit == trained_unit
            or (unit in CURRENCIES and not trained_unit)
        ):
            return values
        if trained_unit is None:
            interpretation = "as fractions: 81% is 0.81" if unit == "%" else f"without its {unit!r}"
            warnings.warn(f"Column {name!r} is read {interpretation}.", stacklevel=1)
        elif unit or trained_unit == "%":
            # A fraction may replace a percentage, but 81 is not 8100%.
            index = find_first_true(values.is_valid() if unit else pc.greater(pc.abs(values), 1))
            if index >= 0:
                location = _locate_cell(batch, name, index)
                trained_description = f"was in {trained_unit}" if trained_unit else "had no unit"
                raise _ColumnError(f"{location}, but {trained_description} in training")
        return values


def _join_errors(errors: dict[str, _ColumnError]) -> str:
    details = list(errors.values())[:_MAX_DETAILED_ERRORS]
    sentences = ["; ".join(map(str, details)) + "."]
    if omitted_names := list(errors)[_MAX_DETAILED_ERRORS:]:
        sentences.append(f"Also invalid: {format_list(omitted_names, len(omitted_names))}.")
    return " ".join([*sentences, *dict.fromkeys(e.hint for e in errors.values() if e.hint)])


def _locate_cell(batch: RowBatch, name: str, index: int) -> str:
    return (
        f"row {batch.row_numbers[index]:,}: column {name!r} has {batch.get_cell(name, index)!r:.60}"
    )


def describe_cell(reader: FileReader, batch: RowBatch, name: str, index: int) -> str:
    return f"{reader.path}, {_locate_cell(batch, name, index)}"
