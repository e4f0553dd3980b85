"""Convert dates and durations to numbers."""

import datetime
import re
import zoneinfo

import numpy as np

from briskboost.utils.dtypes import Array, Floats

_SECONDS_PER_DAY = 86_400
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_DATETIME_BOUNDS = -62_000_000_000, 253_000_000_000  # The range of `datetime`, in epoch seconds.


def to_seconds(values: Array) -> Floats:
    """Return durations, or times since 1970, in seconds, whatever the unit. NaT is NaN."""
    integer_seconds, fraction = _split_seconds(values)
    return np.where(np.isnat(values), np.nan, integer_seconds + fraction)


def _split_seconds(values: Array) -> tuple[Array, Floats]:
    """Return integer seconds and their fractional part.

    This uses integer division, because NumPy's unit conversion overflows on the earliest nanosecond
    timestamps.
    """
    unit = np.datetime_data(values.dtype)[0]
    unit = unit if unit in _TICKS_PER_SECOND else "s"
    ticks = values.astype(f"{values.dtype.kind}8[{unit}]", copy=False).view(np.int64)
    integer_seconds, remainder = np.divmod(ticks, _TICKS_PER_SECOND[unit])
    return integer_seconds, remainder / _TICKS_PER_SECOND[unit]


def compute_calendar_parts(instants: Array, zone: str | None) -> list[Array]:
    """Return the month, day of the month, weekday and hour in the local time of `zone`."""
    is_null = np.isnat(instants)
    local_seconds = np.where(is_null, 0, _split_seconds(instants)[0])
    if zone is not None:
        local_seconds += _compute_utc_offsets(
            local_seconds.clip(*_DATETIME_BOUNDS), find_zone(zone)
        )
    days = local_seconds // _SECONDS_PER_DAY
    months = days.view("M8[D]").astype("M8[M]")
    parts = (
        months.view(np.int64) % 12 + 1,
        days - months.astype("M8[D]").view(np.int64) + 1,
        (days + 3) % 7,  # Monday is 0.
        local_seconds % _SECONDS_PER_DAY / 3600,
    )
    return [np.where(is_null, np.nan, part.astype(np.float32)) for part in parts]


def get_zone_name(zone: datetime.tzinfo) -> str:
    """Return the name that `find_zone` reads. A fixed offset's own name is arbitrary text."""
    offset = None if isinstance(zone, zoneinfo.ZoneInfo) else zone.utcoffset(None)
    return str(zone if offset is None else datetime.timezone(offset))


def to_local_time(epoch_seconds: float, zone: datetime.tzinfo) -> datetime.datetime:
    """Replace `datetime.fromtimestamp`, which raises on Windows for instants before 1970."""
    return (_EPOCH + datetime.timedelta(0, epoch_seconds)).astimezone(zone)


def find_zone(name: str) -> datetime.tzinfo:
    """Return the time zone for an IANA name or a fixed offset such as "UTC+01:00"."""
    if fixed := re.fullmatch(r"(?:UTC)?([+-]\d\d:\d\d(?::\d\d)?)?", name):
        return datetime.datetime.strptime(fixed[1] or "Z", "%z").tzinfo or datetime.UTC
    try:
        return zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError) as error:
        raise ValueError(
            f"The time zone {name!r} is unknown: convert to an IANA zone or UTC."
        ) from error


def _compute_utc_offsets(epoch_seconds: Array, zone: datetime.tzinfo) -> Array:
    """Return the UTC offset of `zone`, in seconds, at each of `epoch_seconds`."""

    def lookup_offsets(timestamps: Array) -> Array:
        local = (to_local_time(time, zone) for time in timestamps.tolist())
        return np.array([time.utcoffset() for time in local], "m8[s]").view(np.int64)

    # Python is slow, so rows are looked up individually only on days when the offset changes.
    days, day_indices = np.unique(epoch_seconds // _SECONDS_PER_DAY, return_inverse=True)
    start_offsets = lookup_offsets(days * _SECONDS_PER_DAY)
    end_offsets = lookup_offsets((days + 1) * _SECONDS_PER_DAY)
    offsets = start_offsets[day_indices]
    is_transition_day = (start_offsets != end_offsets)[day_indices]
    offsets[is_transition_day] = lookup_offsets(epoch_seconds[is_transition_day])
    return offsets
