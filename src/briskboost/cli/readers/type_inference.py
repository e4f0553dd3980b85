"""Infer the column types of a training file."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from briskboost.cli.readers.cells import (
    NUMERIC_NULL_MARKERS,
    Cells,
    is_text,
    is_unparsed,
    trim_cells,
)
from briskboost.cli.readers.converter import ColumnType
from briskboost.cli.readers.parsers import (
    DATE_ORDERS,
    DECIMAL_MARKS,
    infer_unit,
    is_bound,
    mask_nulls_with_unit,
    parse_dates,
    parse_numbers,
    parse_times,
)

_SAMPLE_SIZE = 2000
_MAX_RARE_FRACTION = 0.05
_ZERO_PADDED = r"^0\d+$"
_MAX_PLACEHOLDERS, _HIGH_CARDINALITY = 3, 20
_DAY_AND_MONTH = r"\d{1,4}[-/. ]+(\d\d?|\pL{3,9})[-/., ]+|\pL{3,9}\.? \d\d?\pL{0,2},? "
_DOTTED_TIME = r"^([01]?\d|2[0-4])\.[0-5]\d\.[0-5]\d$"
_UNSUPPORTED_PATTERNS: dict[ColumnType, str] = {
    "date": rf"^(\pL+,? )?(\d{{4}}-\d\d|({_DAY_AND_MONTH})\d\d(\d\d)?)([ T].+)?$",
    "number": r"^[(<>~]?(\pL{0,3}\p{Sc}|\pL{3} )?[+-]?\d[\d., ]*([^\d\s]{0,3}|[^\d\sA-Z]{4})$",
}


def get_declared_type(cells: Cells) -> ColumnType:
    """Return the column type that corresponds to the Arrow type of `cells`."""
    if pa.types.is_time(cells.type) or pa.types.is_duration(cells.type):
        return "time"
    return "text" if is_text(cells) else "date" if pa.types.is_temporal(cells.type) else "number"


def infer_column_type(name: str, cells: Cells, missing: tuple[str, ...]) -> ColumnType:
    """Return the type that most `cells` parse as, or "text" if too many do not.

    A few invalid cells do not make the column text: conversion then fails and names them.
    """
    markers = {*NUMERIC_NULL_MARKERS, *missing}
    sample_indices = np.linspace(0, len(cells) - 1, min(len(cells), _SAMPLE_SIZE)).astype(np.int64)
    sample = trim_cells(cells.take(sample_indices), markers).drop_null()
    if len(sample) < _SAMPLE_SIZE // 10:
        sample = trim_cells(cells, markers).drop_null()[:_SAMPLE_SIZE]
    if not len(sample) or _is_zero_padded(sample, cells):
        return "text"
    unit = infer_unit(sample)
    sample = mask_nulls_with_unit(sample, unit, missing).drop_null()
    if not len(sample):
        return "text"
    column_type, values = _parse_best_type(sample, unit)
    unparsed = sample.filter(is_unparsed(sample, values))
    is_majority = 2 * len(unparsed) < len(sample)
    are_rare = is_majority and len(unparsed) <= max(2, _MAX_RARE_FRACTION * len(sample))
    has_high_cardinality = len(values.unique()) > _HIGH_CARDINALITY
    are_placeholders = has_high_cardinality and len(unparsed.unique()) <= _MAX_PLACEHOLDERS
    are_bounds = (
        has_high_cardinality and column_type == "number" and pc.all(is_bound(unparsed)).as_py()
    )
    if are_rare or are_placeholders or are_bounds:
        return column_type
    _warn_text_column(name, sample, unparsed, column_type if is_majority else None)
    return "text"


def _warn_text_column(
    name: str, sample: Cells, unparsed: Cells, majority: ColumnType | None
) -> None:
    """Warn if `sample` may not be text. All but `unparsed` parse as `majority`, if set."""
    if pc.any(pc.match_substring_regex(sample, "(?i)^(true|false)$")).as_py():
        return  # With further values, TRUE and FALSE are categories and not numbers.
    distinct = sample.unique()
    patterns = _UNSUPPORTED_PATTERNS if not majority and len(distinct) > _HIGH_CARDINALITY else {}
    if (majority or patterns) and pc.all(pc.match_substring_regex(distinct, _DOTTED_TIME)).as_py():
        majority, patterns = None, {"time": _DOTTED_TIME}  # Some of them also parse as dates.
    if majority:
        warnings.warn(
            f"Column {name!r} is mostly {majority}s, but is read as text, because "
            f"{len(unparsed) / len(sample):.0%} of it is like {unparsed[0].as_py()!r:.60}.",
            stacklevel=1,
        )
    distinct_unparsed = unparsed.unique()
    for column_type, pattern in patterns.items():
        examples = distinct_unparsed.filter(pc.match_substring_regex(distinct_unparsed, pattern))
        if len(examples) and pc.mean(pc.match_substring_regex(distinct, pattern)).as_py() > 0.5:
            warnings.warn(
                f"Column {name!r} is read as text. If it holds {column_type}s, rewrite them: "
                f"the format of {examples[0].as_py()!r:.60} is not supported.",
                stacklevel=1,
            )
            return


def _parse_best_type(sample: Cells, unit: str) -> tuple[ColumnType, Cells]:
    """Return the type that parses the most cells of `sample`, and the parsed values."""
    numbers = parse_numbers(sample, DECIMAL_MARKS[0], unit)
    if not numbers.null_count:
        return "number", numbers
    candidates: list[tuple[ColumnType, Cells]] = [
        ("number", numbers),
        ("number", parse_numbers(sample, DECIMAL_MARKS[1], unit)),
        *(("date", parse_dates(sample, order)) for order in DATE_ORDERS),
        ("time", parse_times(sample)),
    ]
    return min(candidates, key=lambda candidate: candidate[1].null_count)


def _is_zero_padded(sample: Cells, cells: Cells) -> bool:
    """Return whether the cells are digit strings with significant leading zeros (postal codes)."""
    if pc.mean(pc.ascii_is_decimal(sample)).as_py() <= 0.5:
        return False
    if pc.sum(pc.match_substring_regex(sample, _ZERO_PADDED)).as_py() > max(
        2, _MAX_RARE_FRACTION * len(sample)
    ):
        return True
    # If all lengths are equal, one leading zero is enough, and the sample may not include it.
    has_fixed_length = len(pc.binary_length(sample).unique()) == 1
    return has_fixed_length and bool(pc.any(pc.match_substring_regex(cells, _ZERO_PADDED)).as_py())
