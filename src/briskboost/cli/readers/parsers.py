"""Parse formatted numbers (1,234.5, 1.234,5, 81%, $12, 3 kg), dates, times and categories."""

import datetime
import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from briskboost.cli.readers.cells import (
    NUMERIC_NULL_MARKERS,
    SPREADSHEET_ERRORS,
    Cells,
    map_distinct,
    mask_cells,
    may_contain,
    trim_cells,
    try_cast,
)

DECIMAL_MARKS = ".", ","
CURRENCIES = "$€£¥₹"
_GROUP_SEPARATORS = " \u00a0\u202f'\u2019"
UNIT_SAMPLE_SIZE = 100
_UNIT_PATTERN = re.compile(
    rf"^[+-]?([{CURRENCIES}])\s?[-\d.]|\d\s?([%{CURRENCIES}])$|\d\s([^\W\d][^\s\d]{{0,7}})$"
)
_BOUND_PATTERN = r"^(?:[<>]=?|[≤≥])\s*|\+$"
_BOUND_OFFSET = 2.0**-20
"""The relative distance of `<x` and `>x` from x, which survives rounding to float32."""

DATE_ORDERS = "day-first", "month-first"
_DATE_FORMATS = {
    r"\d{4}([-/.]\d\d?){2}": ["%Y %m %d"],
    r"\d{8}": ["%Y%m%d"],
    r"\d\d?\.\d\d?\.\d{4}": ["%d %m %Y"],
    r"\d\d\.\d\d\.\d\d": ["%d %m %y"],
    r"(\d\d?[-/]){2}\d{4}": ["{} %Y"],
    r"(\d\d?/){2}\d\d": ["{} %y"],
    r"\d\d?[- ][A-Za-z]+[- ]\d+": ["%d %b %Y", "%d %B %Y", "%d %b %y"],
    r"[A-Za-z]+ \d\d?,? \d{4}": ["%b %d %Y", "%B %d %Y"],
}
_TIME_PATTERN = (
    r"(?:(-?\d{1,5}) days?,? \+?)?(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([AaPp])[Mm])?"
)
_DATETIME_PATTERN = (
    r"^(?P<date>[^:]*?)(?:,?[ T](?P<time>\d\d?:[\d:.]+(?: ?[AaPp][Mm])?)"
    r" ?(?P<zone>Z|UTC|[+-]\d\d(?::?\d\d)?)?)?$"
)

_TIMESTAMP = pa.timestamp("us")
_UTC_TIMESTAMP = pa.timestamp("us", "UTC")
_DURATION = pa.duration("us")

_MAX_CATEGORIES_TO_COMPARE = 300


def select_unit_sample(cells: Cells) -> Cells:
    """Return the first cells that have a digit. Others, such as `null kW`, do not show a unit."""
    return cells.filter(pc.match_substring_regex(cells, r"\d"))[:UNIT_SAMPLE_SIZE]


def infer_unit(cells: Cells) -> str:
    """Return the unit symbol or word of most of the first numbers, or an empty string."""
    matches = [
        _UNIT_PATTERN.search(text) for text in select_unit_sample(cells).to_pylist() if text != "0"
    ]
    units = Counter(match[match.lastindex or 0] if match else "" for match in matches)
    return next((unit for unit, n_cells in units.items() if 2 * n_cells > len(matches)), "")


def mask_nulls_with_unit(cells: Cells, unit: str | None, markers: Collection[str]) -> Cells:
    """Set to null each cell that is only `unit`, or a null marker with `unit`, as in `null kW`."""
    if not unit:
        return cells
    nulls = {"", *NUMERIC_NULL_MARKERS, *markers}
    templates = ["{null}{space}{unit}"]
    if unit in CURRENCIES:
        templates.append("{unit}{space}{null}")
        nulls -= {"-", "--"} - set(markers)  # Accounting formats display zero as `$ -`.
    variants = [
        template.format(null=null, space=space, unit=unit)
        for template in templates
        for null in nulls
        for space in ("", " ", "\u00a0", "\u202f")
    ]
    return mask_cells(cells, pc.is_in(cells, pa.array(variants)))


def is_bound(cells: Cells) -> Cells:
    """Return the mask of the cells that are written as a bound, such as `<1`, `>=20` or `20+`."""
    return pc.match_substring_regex(cells, _BOUND_PATTERN)


def has_bounds(cells: Cells) -> bool:
    has_sign = any(may_contain(cells, sign.encode()) for sign in "<>≤≥+")  # Faster than the regex.
    return has_sign and bool(pc.any(is_bound(cells)).as_py())


def parse_bounded_numbers(cells: Cells, decimal_mark: str, unit: str = "") -> Cells:
    """Parse as `parse_numbers` does, and map a bound to a number that keeps the column's order."""
    numbers = parse_numbers(cells, decimal_mark, unit)
    if numbers.null_count == cells.null_count or not has_bounds(cells):
        return numbers
    limits = pc.replace_substring_regex(cells, _BOUND_PATTERN, "", max_replacements=1)
    limits = parse_numbers(limits, decimal_mark, unit).cast(pa.float64(), safe=False)
    offsets = pc.multiply(pc.if_else(pc.equal(limits, 0), 1e-24, pc.abs(limits)), _BOUND_OFFSET)
    for pattern, shift in (("^<[^=]", pc.subtract), ("^>[^=]", pc.add)):
        is_strict = pc.match_substring_regex(cells, pattern)
        limits = pc.if_else(is_strict, shift(limits, offsets), limits)
    return limits


def try_cast_numbers(cells: Cells, decimal_mark: str) -> Cells | None:
    """Cast `cells` directly, which is the fast path. Return None if any cell needs parsing."""
    if not may_contain(cells, b"."):
        return try_cast(cells, pa.int64(), pa.float64())
    return try_cast(cells, pa.float64()) if decimal_mark == "." else None


def parse_numbers(cells: Cells, decimal_mark: str, unit: str = "") -> Cells:
    """Parse `cells`, with null where a cell is not a number with `decimal_mark` and `unit`."""
    if unit:
        if unit not in CURRENCIES:  # Next to 5% or 5 M, the scale of a bare 5 is ambiguous.
            cells = mask_cells(
                cells, pc.and_not(pc.not_equal(cells, "0"), pc.ends_with(cells, unit))
            )
        cells = pc.utf8_trim_whitespace(pc.replace_substring(cells, unit, "", max_replacements=1))
    numbers = try_cast_numbers(cells, decimal_mark)
    if numbers is None:
        numbers = _parse_formatted_numbers(cells, decimal_mark)
    return pc.divide(numbers.cast(pa.float64(), safe=False), 100) if unit == "%" else numbers


def _parse_formatted_numbers(cells: Cells, decimal_mark: str) -> Cells:
    """Parse numbers with digit grouping, a Unicode minus sign, or the words true and false."""
    separator = f"[{_GROUP_SEPARATORS}{',' if decimal_mark == '.' else '.'}]"
    integer_pattern = (
        rf"\d+|[1-9]\d{{0,2}}({separator}\d{{3}})+|[1-9]\d?({separator}\d\d)+{separator}\d{{3}}"
    )
    mantissa_pattern = rf"({integer_pattern})([{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    number_pattern = rf"^[+-]?(({mantissa_pattern})(e[+-]?\d+)?|inf|infinity)$"
    cells = pc.ascii_lower(cells)
    for token, replacement in (("\u2212", "-"), ("true", "1"), ("false", "0")):
        if may_contain(cells, token.encode()):
            pattern = f"^{token}$" if replacement.isdigit() else f"^{token}"
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    cells = mask_cells(cells, pc.invert(pc.match_substring_regex(cells, number_pattern)))
    for character in separator[1:-1]:
        if may_contain(cells, character.encode()):
            cells = pc.replace_substring(cells, character, "")
    return pc.replace_substring(cells, ",", ".").cast(pa.float64())


def parse_dates(cells: Cells, order: str) -> Cells:
    """Parse `cells`, with null for non-dates. `order` applies only to forms like 01/02/2024."""
    if (timestamps := try_cast(cells, _TIMESTAMP, _UTC_TIMESTAMP)) is not None:
        return timestamps
    parts = pc.extract_regex(cells, _DATETIME_PATTERN)
    dates, times, zones = (pc.struct_field(parts, name) for name in ("date", "time", "zone"))
    timestamps = pc.add(
        map_distinct(dates, functools.partial(_parse_date, order), _TIMESTAMP),
        parse_times(pc.if_else(pc.equal(times, ""), "0:00", times)),
    )
    # Naive and zone-aware values are not comparable, so the less frequent form becomes null.
    has_zone = pc.not_equal(zones, "")
    if (pc.mean(has_zone).as_py() or 0) <= 0.5:
        return mask_cells(timestamps, has_zone)
    utc_offsets = map_distinct(zones, _parse_utc_offset, _DURATION)
    return pc.subtract(timestamps, utc_offsets).cast(_UTC_TIMESTAMP)


def parse_times(cells: Cells) -> Cells:
    """Parse times of day or durations, such as 13:05, 1:05:30 PM and 2 days 01:00:00."""
    cells = mask_cells(cells, pc.invert(pc.match_substring(cells, ":")))
    return map_distinct(cells, _parse_time, _DURATION)


def _parse_date(order: str, text: str) -> datetime.datetime | None:
    patterns = (pattern for pattern in _DATE_FORMATS if re.fullmatch(pattern, text))
    formats = _DATE_FORMATS.get(next(patterns, ""), [])
    normalized_text = re.sub("[-/., ]+", " ", text)
    for date_format in formats:
        try:
            day_and_month = "%d %m" if order == "day-first" else "%m %d"
            return datetime.datetime.strptime(normalized_text, date_format.format(day_and_month))
        except ValueError:
            continue
    return None


def _parse_utc_offset(zone: str) -> datetime.timedelta | None:
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    offset = datetime.timedelta(hours=int(digits[:2]), minutes=int(digits[2:]))
    return None if not zone else -offset if zone[0] == "-" else offset


def _parse_time(text: str) -> datetime.timedelta | None:
    if not (match := re.fullmatch(_TIME_PATTERN, text)):
        return None
    days, hours, minutes, seconds, meridiem = match.groups("")
    hour = int(hours) % 12 + 12 * (meridiem in "Pp") if meridiem else int(hours)
    return datetime.timedelta(int(days or 0), float(seconds or 0), hours=hour, minutes=int(minutes))


def parse_text(cells: Cells) -> Cells:
    """Trim `cells`, mask spreadsheet errors, and normalize the text to NFC."""
    cells = trim_cells(cells, SPREADSHEET_ERRORS)
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    return map_distinct(cells, lambda text: unicodedata.normalize("NFC", text), pa.string())


def find_near_duplicates(cells: Cells) -> tuple[str, str] | None:
    """Return two categories that are probably the same, such as Oslo and OSLO, or None."""
    categories, seen = cells.unique().drop_null(), dict[str, str]()
    for category in categories.to_pylist() if len(categories) <= _MAX_CATEGORIES_TO_COMPARE else ():
        key = unicodedata.normalize("NFKC", category).casefold().strip(" .")
        other = seen.setdefault(key, category)
        if other != category:
            return other, category
    return None


class CategoryMatcher:
    """Maps cells to a model's categories, and counts the cells that match none.

    A category also matches after a spreadsheet has dropped its leading zeros or changed the case of
    true and false.
    """

    def __init__(self, categories: Collection[str]) -> None:
        self._categories = set(categories)
        self.n_unseen, self.unseen_example = 0, ""
        self._categories_by_key: dict[str, str] | None = None

    def match(self, cells: Cells) -> Cells:
        matched = map_distinct(cells, self._match_category, pa.string())
        counts = pc.value_counts(matched.drop_null())
        for text, n_cells in zip(*(field.to_pylist() for field in counts.flatten()), strict=True):
            if text not in self._categories:
                self.n_unseen += n_cells
                self.unseen_example = self.unseen_example or text
        return matched

    def _match_category(self, text: str) -> str | None:
        if text in self._categories:
            return text
        if self._categories_by_key is None:
            keys = {category: _normalize_key(category) for category in self._categories}
            counts = Counter(keys.values())
            self._categories_by_key = {
                key: category for category, key in keys.items() if counts[key] == 1
            }
        text = unicodedata.normalize("NFC", text.strip())
        if text in self._categories:
            return text
        # pandas reads NA as null, so a model fitted on its DataFrame learned it as null.
        fallback = None if not text or text in NUMERIC_NULL_MARKERS else text
        return self._categories_by_key.get(_normalize_key(text), fallback)


def _normalize_key(text: str) -> str:
    text = unicodedata.normalize("NFC", text.strip())
    if integer_match := re.fullmatch(r"(\d+)(\.0+)?", text):
        return integer_match[1].lstrip("0") or "0"
    return text.lower() if text.lower() in ("true", "false") else text
