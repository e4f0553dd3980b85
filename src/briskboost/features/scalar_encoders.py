"""Encode a single value in pure Python, which avoids NumPy's per-call overhead.

These functions support only common types. For any other value they raise `UnsupportedValueError`,
and the caller falls back to `Table`, which also produces the user-facing errors.
"""

import datetime
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from briskboost.data.dates import find_zone, to_local_time
from briskboost.data.integers import COARSE_STEP, MAX_EXACT_INTEGER, SEGMENT_WIDTH
from briskboost.features.encoders import (
    CategoricalEncoder,
    DatetimeEncoder,
    DurationEncoder,
    Encoder,
    NumericEncoder,
    OrderedCategoricalEncoder,
    PiecewiseNumericEncoder,
)
from briskboost.features.imported import GroupedCategoricalEncoder, MissingRangeEncoder

ScalarEncoder = Callable[[Any], Sequence[float]]

_INTEGER_TYPES = frozenset([int, bool, np.bool_, *(np.dtype(code).type for code in "bhilqBHILQ")])
_FLOAT_TYPES = frozenset([float, np.float32, np.float64])
NUMERIC_TYPES = _INTEGER_TYPES | _FLOAT_TYPES
_TEXT_TYPES = frozenset([str, np.str_])
_PANDAS_NULLS = "NAType", "NaTType"
_EPOCH = datetime.datetime(1970, 1, 1)


class UnsupportedValueError(Exception):
    """The value has no scalar fast path, so its row must be encoded through `Table`."""


def is_null(value: Any) -> bool:
    cls = type(value)
    return value != value if cls in _FLOAT_TYPES else value is None or cls.__name__ in _PANDAS_NULLS


def _require_null(value: Any, result: Any) -> Any:
    """Return `result` if `value` is null, and raise `UnsupportedValueError` otherwise."""
    if is_null(value):
        return result
    raise UnsupportedValueError


def _encode_number(value: Any) -> tuple[float]:
    if type(value) in NUMERIC_TYPES or (type(value) is Decimal and value.is_finite()):
        return (float(value),)
    return (_require_null(value, math.nan),)


def _subtract_origin(value: int, origin: float) -> float:
    """The scalar form of `integers.subtract_origin`."""
    if not -(2**63) <= value < 2**64:
        raise UnsupportedValueError
    return float(value & ~2047) - origin + (value & 2047)


def _make_numeric_encoder(encoder: NumericEncoder) -> ScalarEncoder:
    def encode(value: Any) -> tuple[float]:
        if type(value) in _INTEGER_TYPES:
            return (_subtract_origin(int(value), encoder.origin),)
        return (_require_null(value, math.nan),)

    return encode if encoder.origin else _encode_number


def _make_piecewise_encoder(encoder: PiecewiseNumericEncoder) -> ScalarEncoder:
    def encode(value: Any) -> tuple[float]:
        if type(value) not in _INTEGER_TYPES:
            return (_require_null(value, math.nan),)
        feature = float(value) // COARSE_STEP
        for start in encoder.segment_starts:
            feature += min(max(_subtract_origin(int(value), start), 0.0), SEGMENT_WIDTH)
        return (feature,)

    return encode


def _make_missing_range_encoder(encoder: MissingRangeEncoder) -> ScalarEncoder:
    def encode(value: Any) -> tuple[float]:
        (number,) = _encode_number(value)
        return (math.nan if encoder.lower_bound <= number <= encoder.upper_bound else number,)

    return encode


def _split_timedelta(delta: datetime.timedelta, nanoseconds: int) -> tuple[int, float]:
    """Return the integer seconds and the total seconds. Only pandas has `nanoseconds`."""
    integer_seconds = delta.days * 86_400 + delta.seconds
    return integer_seconds, integer_seconds + (delta.microseconds * 1000 + nanoseconds) / 10**9


def _encode_duration(value: Any) -> tuple[float]:
    if isinstance(value, datetime.timedelta) and abs(value.days) < 10**8:
        return (_split_timedelta(value, getattr(value, "nanoseconds", 0))[1],)
    return (_require_null(value, math.nan),)


def _make_datetime_encoder(encoder: DatetimeEncoder) -> ScalarEncoder:
    zone = None if encoder.zone is None else find_zone(encoder.zone)
    epoch = _EPOCH if zone is None else _EPOCH.replace(tzinfo=datetime.UTC)

    def encode(value: Any) -> Sequence[float]:
        nanoseconds = 0
        if type(value) is datetime.date:
            value = datetime.datetime(value.year, value.month, value.day)
        elif type(value).__name__ == "Timestamp" and isinstance(value, datetime.datetime):
            value, nanoseconds = _split_pandas_timestamp(value)
        elif type(value) is not datetime.datetime:
            return _require_null(value, (math.nan,) * 5)
        if (value.tzinfo is None) != (zone is None) or not 10 < value.year < 9980:
            raise UnsupportedValueError
        integer_seconds, instant = _split_timedelta(value - epoch, nanoseconds)
        local = value if zone is None else to_local_time(integer_seconds, zone)
        hour = np.float32((local.hour * 3600 + local.minute * 60 + local.second) / 3600)
        return instant, local.month, local.day, local.weekday(), float(hour)

    return encode


def _split_pandas_timestamp(timestamp: Any) -> tuple[datetime.datetime, int]:
    return timestamp.to_pydatetime(warn=False), timestamp.nanosecond


def make_code_lookup(encoder: CategoricalEncoder, strict: bool) -> Callable[[Any], int]:
    """Return a function from a value to its code. If `strict`, it raises on unseen ones."""
    label_to_code, unseen_code = encoder.label_to_code, len(encoder.categories)
    supported_types = _TEXT_TYPES if encoder.expected_type == "text" else NUMERIC_TYPES

    def encode(value: Any) -> int:
        cls = type(value)
        if cls not in supported_types or value != value:
            return _require_null(value, unseen_code + 1)
        if cls in _FLOAT_TYPES:
            value = float(value)
            if abs(value) >= MAX_EXACT_INTEGER:  # It may be an integer that has lost digits.
                raise UnsupportedValueError
        code = label_to_code.get(value, unseen_code)
        if code == unseen_code and (strict or (cls in _FLOAT_TYPES and not value.is_integer())):
            raise UnsupportedValueError
        return code

    return encode


def _make_categorical_encoder(encoder: CategoricalEncoder, strict: bool) -> ScalarEncoder:
    lookup_code, table = make_code_lookup(encoder, strict), encoder.feature_table.T
    if not encoder.has_native_splits:
        return lambda value: table[lookup_code(value)].tolist()
    features = table.tolist()
    return lambda value: features[lookup_code(value)]


def _raise_unsupported(value: Any) -> Sequence[float]:
    raise UnsupportedValueError


def make_scalar_encoder(encoder: Encoder, had_nulls: bool | None) -> ScalarEncoder:
    """Return a function from a value to its features.

    `had_nulls` is whether the column had nulls in training, or None if unseen values are allowed.
    """
    strict = had_nulls is not None
    factories: dict[type, Callable[[Any], ScalarEncoder]] = {
        NumericEncoder: _make_numeric_encoder,
        PiecewiseNumericEncoder: _make_piecewise_encoder,
        MissingRangeEncoder: _make_missing_range_encoder,
        DurationEncoder: lambda _: _encode_duration,
        DatetimeEncoder: _make_datetime_encoder,
        CategoricalEncoder: partial(_make_categorical_encoder, strict=strict),
        OrderedCategoricalEncoder: partial(_make_categorical_encoder, strict=strict),
        GroupedCategoricalEncoder: partial(_make_categorical_encoder, strict=strict),
    }
    encode = factories.get(type(encoder), lambda _: _raise_unsupported)(encoder)
    if had_nulls is None or had_nulls:
        return encode
    return lambda value: _raise_unsupported(value) if is_null(value) else encode(value)
