"""The four column types, which are independent of the input container.

Objects such as intervals and tuples are categories, labeled by their `str`. Equal objects can print
differently: `(0, 1]` and `(0.0, 1.0]`, or one instant in two time zones. A model stores the text
from training, so `normalize_label` is applied to both sides of a comparison.
"""

import datetime
import enum
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from briskboost.data.dates import get_zone_name
from briskboost.utils.dtypes import Array

CategoryLabel = str | int | float


@dataclass(frozen=True)
class NumericColumn:
    """A column of booleans, integers or floats."""

    value_type: ClassVar[str] = "numbers"
    values: Array
    """In the input's dtype, and where possible a view of the input's memory."""
    null_mask: Array | None = None
    """Marks the nulls of an integer column, which cannot hold NaN."""

    def is_null(self) -> Array:
        return self.values != self.values if self.null_mask is None else self.null_mask

    def to_categorical(self) -> "CategoricalColumn":
        values, is_null = np.ascontiguousarray(self.values), self.is_null()
        distinct, codes = _factorize_small_integers(values, is_null) or np.unique(
            values, return_inverse=True
        )
        codes[is_null] = -1
        return CategoricalColumn(
            codes, [_to_numeric_label(value) for value in distinct.tolist() if value == value]
        )


def _factorize_small_integers(values: Array, is_null: Array) -> tuple[Array, Array] | None:
    """Return `np.unique(values, return_inverse=True)` without sorting.

    Return None unless `values` are small non-negative integers.
    """
    filled = np.where(is_null, 0, values) if is_null.any() else values
    if not (len(values) and filled.min() >= 0 and float(filled.max()) <= 4 * len(values)):
        return None
    integers = filled.astype(np.intp)
    if (integers != filled).any():
        return None
    counts = np.bincount(integers)
    counts[0] -= np.count_nonzero(is_null)
    return np.flatnonzero(counts), (np.cumsum(counts > 0) - 1)[integers]


@dataclass(frozen=True)
class CategoricalColumn:
    """A dictionary-encoded column."""

    codes: Array
    """Indices into `categories`, or -1 for null."""
    categories: list[CategoryLabel]
    """All text or all numbers, in any order. Some may be unused."""
    exact_values: list[int | float] | None = None
    """The unrounded value of each of `categories`, if those may have been rounded."""
    is_stringified: bool = False
    """Whether `categories` are the `str` of objects such as intervals."""
    undeclared_type: str = ""
    """The type of those objects, if the column's dtype was not categorical. Otherwise empty."""

    @property
    def value_type(self) -> str:
        return "text" if self.categories and isinstance(self.categories[0], str) else "numbers"

    def is_null(self) -> Array:
        return self.codes < 0

    def match_categories(self, fitted: Collection[CategoryLabel]) -> list[CategoryLabel]:
        """Return `categories`, each replaced by the label of an equal object in `fitted`."""
        if not self.is_stringified or all(category in fitted for category in self.categories):
            return self.categories
        by_value = {normalize_label(label): label for label in fitted if isinstance(label, str)}
        return [
            category
            if category in fitted
            else by_value.get(normalize_label(str(category)), category)
            for category in self.categories
        ]

    def to_numeric(self) -> NumericColumn:
        numbers = self.exact_values or self.categories
        values = np.array([*numbers, 0])
        if values.dtype.kind == "f" and all(type(n) is int and 0 <= n < 2**64 for n in numbers):
            values = np.array([*numbers, 0], np.uint64)  # NumPy mixes int64 and uint64 as floats.
        if values.dtype.kind in "iu":
            return NumericColumn(values[self.codes], self.is_null())
        return NumericColumn(np.array([*numbers, np.nan], np.float64)[self.codes])


@dataclass(frozen=True)
class DatetimeColumn:
    """A column of `datetime64` values."""

    values: Array
    """In UTC if `zone` is not None."""
    zone: str | None = None

    @property
    def value_type(self) -> str:
        return "dates without a time zone" if self.zone is None else "dates with a time zone"

    def is_null(self) -> Array:
        return np.isnat(self.values)


@dataclass(frozen=True)
class DurationColumn:
    """A column of `timedelta64` values."""

    value_type: ClassVar[str] = "durations"
    values: Array

    def is_null(self) -> Array:
        return np.isnat(self.values)


Column = NumericColumn | CategoricalColumn | DatetimeColumn | DurationColumn


def column_from_array(values: Array) -> Column:
    """Convert a 1-D array to the column type that matches its dtype."""
    if values.ndim != 1:
        raise _make_type_error(f"found arrays of shape {values.shape[1:]}")
    if isinstance(values, np.ma.MaskedArray):
        if values.dtype.kind not in "Mm":
            return column_from_objects(values.tolist())  # Masked entries become None.
        values = values.filled(values.dtype.type("NaT", "s"))
    if values.dtype.kind in "biuf":
        return NumericColumn(values)
    if values.dtype.kind in "Mm":
        return DatetimeColumn(values) if values.dtype.kind == "M" else DurationColumn(values)
    return column_from_objects(values.tolist())


def column_from_objects(objects: list[Any]) -> Column:
    """Convert Python objects to the column type that matches their classes."""
    try:
        value_to_code = {value: code for code, value in enumerate(dict.fromkeys(objects))}
    except TypeError as error:
        raise _make_type_error(str(error)) from error
    if any(issubclass(cls, datetime.datetime) for cls in set(map(type, value_to_code))):
        # When daylight saving time ends, datetimes that differ only in `fold` compare as equal.
        keys = [(value, getattr(value, "fold", 0) == 1) for value in objects]
        value_to_code = {key: code for code, key in enumerate(dict.fromkeys(keys))}
        codes = np.fromiter(map(value_to_code.__getitem__, keys), np.int64, len(keys))
        return column_from_codes(codes, [value for value, _ in value_to_code])
    codes = np.fromiter(map(value_to_code.__getitem__, objects), np.int64, len(objects))
    return column_from_codes(codes, list(value_to_code))


def column_from_codes(codes: Array, distinct: list[Any], categorical: bool = False) -> Column:
    """Return the column `distinct[codes]`, typed by its values. A code of -1 is a null."""
    if set(map(type, distinct)) <= {str}:
        return CategoricalColumn(_downcast_codes(codes, len(distinct)), distinct)
    is_valid = np.array([not _is_null(value) for value in distinct] + [False])
    codes = np.where(is_valid, is_valid.cumsum() - 1, -1)[codes]
    distinct = [value for value, keep in zip(distinct, is_valid, strict=False) if keep]
    codes = _downcast_codes(codes, len(distinct))

    def has_only_types(*classes: type) -> bool:
        return all(issubclass(cls, classes) for cls in set(map(type, distinct)))

    def expand_times(convert: Callable[[Any], Any], dtype_kind: str) -> Array:
        values = np.array([*map(convert, distinct), "NaT"], f"{dtype_kind}8[us]")
        nanoseconds = np.array([*map(_get_nanoseconds, distinct), 0], "m8[ns]")
        if nanoseconds.any() and np.abs(values[:-1].view(np.int64)).max() < 2**63 // 1000:
            values = values + nanoseconds
        return values[codes]

    if has_only_types(str, bytes):
        return CategoricalColumn(codes, [_to_text(value) for value in distinct])
    if has_only_types(datetime.timedelta, np.timedelta64, datetime.time):
        return DurationColumn(expand_times(_to_timedelta, "m"))
    if has_only_types(Real, Decimal, np.bool_):
        exact_values = [_to_number(value) for value in distinct]
        if categorical:
            return CategoricalColumn(
                codes, [_to_numeric_label(value) for value in exact_values], exact_values
            )
        return CategoricalColumn(codes, list(exact_values)).to_numeric()
    if has_only_types(datetime.date, np.datetime64):
        return DatetimeColumn(expand_times(_to_naive_utc, "M"), _find_common_zone(distinct))
    examples = list({type(value): value for value in distinct}.values())
    if len(examples) == 1 and (categorical or _is_identified_by_str(examples[0])):
        # Such as the intervals of `pandas.cut`. A single row has no categorical dtype.
        undeclared_type = "" if categorical else type(examples[0]).__name__
        labels: list[CategoryLabel] = list(map(str, distinct))
        return CategoricalColumn(
            codes, labels, is_stringified=True, undeclared_type=undeclared_type
        )
    raise _make_type_error("found " + " and ".join(f"{value!r:.40}" for value in examples[:3]))


def _is_identified_by_str(value: Any) -> bool:
    """Whether `value` is compared by value, or is an enum member, so that `str` identifies it."""
    if hasattr(value, "as_py"):  # A null Arrow scalar prints as "None".
        return False
    return type(value).__eq__ is not object.__eq__ or isinstance(value, enum.Enum)


def _get_nanoseconds(value: Any) -> int:
    """Return the part of a date or duration below one microsecond."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return int(value.astype(np.int64)) % 1000 if value.dtype.str.endswith("[ns]") else 0
    return getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)


def _make_type_error(detail: str) -> TypeError:
    return TypeError(
        "the argument must be all strings, all numbers, all dates or all durations, "
        f"apart from nulls ({detail})"
    )


def _downcast_codes(codes: Array, n_categories: int) -> Array:
    return codes.astype(np.min_scalar_type(-1 - n_categories), copy=False)


def _is_null(value: Any) -> bool:
    # pandas.NA has no truth value. It is detected by name to avoid importing pandas.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _to_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str.__str__(value)


def _to_number(number: Any) -> int | float:
    if isinstance(number, Integral) or (abs(float(number)) < 2**64 and number == int(number)):
        return int(number)
    return float(number)


def _to_numeric_label(number: Any) -> int | float:
    """Return the same label for equal numbers, whatever their type."""
    if isinstance(number := _to_number(number), int):
        return number
    # Use a float32's shortest decimal, so that 0.1 is one category in either precision.
    is_float32 = abs(number) < 1e38 and float(np.float32(number)) == number
    return float(str(np.float32(number)) if is_float32 else number)


def _to_timedelta(value: Any) -> Any:
    if isinstance(value, datetime.time):
        return datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
    return value


def _to_naive_utc(timestamp: Any) -> Any:
    if getattr(timestamp, "tzinfo", None) is None:
        return timestamp
    return timestamp.astimezone(datetime.UTC).replace(tzinfo=None)


def _find_common_zone(timestamps: Sequence[Any]) -> str | None:
    tzinfos = (getattr(timestamp, "tzinfo", None) for timestamp in timestamps)
    zones = {"" if tzinfo is None else get_zone_name(tzinfo) for tzinfo in tzinfos}
    if "" not in zones:
        return zones.pop() if len(zones) == 1 else "UTC"
    if len(zones) > 1:
        raise ValueError("some of its dates have a time zone and some have none")
    return None


_LABEL_TOKEN = re.compile(
    r"""
    Timestamp\('(?P<timestamp>[^']+)'(?:,\ tz='[^']*')?\)
    | (?:np\.\w+|Decimal)\('?(?P<wrapped>[-+.\de]+)'?\)
    | '[^']*' | "[^"]*"
    | (?P<instant>\d{4}-\d\d-\d\d(?:\ \d\d:\d\d:\d\d(?:\.\d+)?(?:[+-]\d\d:\d\d)?)?)
    | (?<![\w.:])(?P<number>-?\d+(?:\.\d+)?(?:e[+-]\d+)?|True|False)(?![\w.:])
    """,
    re.VERBOSE,
)


def normalize_label(label: str) -> str:
    """Rewrite the numbers, instants and set order in `label` in one canonical form."""
    label = _LABEL_TOKEN.sub(_normalize_token, label)
    if members := re.fullmatch(r"frozenset\(\{([^()]*)\}\)", label):
        return str(sorted(members[1].split(", ")))
    return label


def _normalize_token(match: re.Match[str]) -> str:
    try:
        if text := match["timestamp"] or match["instant"]:
            instant = datetime.datetime.fromisoformat(text)
            nanoseconds = "".join(re.findall(r"\.\d{6}(\d+)", text))
            return f"{instant.astimezone(datetime.UTC) if instant.tzinfo else instant}{nanoseconds}"
        if text := match["wrapped"] or match["number"]:
            text = {"True": "1", "False": "0"}.get(text, text)
            if text.lstrip("-").isdigit():
                return text
            return str(int(number) if (number := float(text)).is_integer() else number)
    except (ValueError, OverflowError):
        pass  # The token only resembles a date or a number.
    return match[0]
