"""Order-preserving maps from 64-bit integers to float64 that keep distinct values distinct."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from briskboost.data.columns import NumericColumn
from briskboost.utils.dtypes import Array, Floats, Integers

MAX_EXACT_INTEGER = 2**53

# A piecewise feature is at most 2^64 / COARSE_STEP + MAX_SEGMENTS * SEGMENT_WIDTH = 2^53.
COARSE_STEP, MAX_SEGMENTS, SEGMENT_WIDTH = 2.0**12, 64, 2.0**46
_SAMPLE_SIZE = 8192


def require_exact_floats(integers: Any) -> None:
    """Raise ValueError if float64 cannot represent all `integers` exactly."""
    if integers.size and max(int(integers.max()), -int(integers.min())) > MAX_EXACT_INTEGER:
        raise ValueError("X has integers too large for float64. Pass it as a dense NumPy array.")


def subtract_origin(values: Array, origin: float) -> Floats:
    """Return `values - origin`, which is exact wherever the result fits a float64."""
    low_bits = values & 2047 if _is_64_bit_integer(values) else 0  # The high bits fit a float64.
    return (values - low_bits).astype(np.float64) - origin + low_bits


def map_piecewise(values: Array, segment_starts: Sequence[float]) -> Floats:
    """Map with slope 1 inside each segment, and slope 1 / COARSE_STEP between segments."""
    feature = np.floor(values.astype(np.float64) / COARSE_STEP)
    for start in segment_starts:
        feature += subtract_origin(values, start).clip(0, SEGMENT_WIDTH)
    return feature


def invert_piecewise(threshold: float, segment_starts: Sequence[float]) -> int:
    """Return the largest integer that `map_piecewise` maps to at most `threshold`."""
    lower, upper = -(2**63), 2**64  # Too wide for `bisect`, whose indices are 64-bit.
    while upper - lower > 1:
        middle = (lower + upper) // 2
        is_below = map_piecewise(np.array([middle]), segment_starts)[0] <= threshold
        lower, upper = (middle, upper) if is_below else (lower, middle)
    return lower


def sample_rows(rows: slice | Integers, n_rows: int) -> slice | Integers:
    """Sample the `rows` from which a column's map is fitted, independently of partitioning."""
    row_indices = range(n_rows)[rows] if isinstance(rows, slice) else rows
    if len(row_indices) <= _SAMPLE_SIZE:
        return rows
    sample_indices = _draw_indices(len(row_indices))
    return (
        row_indices.start + row_indices.step * sample_indices
        if isinstance(row_indices, range)
        else row_indices[sample_indices]
    )


def sample_integers(column: NumericColumn, rows: slice | Integers) -> Array:
    """Return the non-null values in `sample_rows`. Empty unless they are 64-bit integers."""
    if not _is_64_bit_integer(column.values):
        return np.empty(0, np.int64)
    rows = sample_rows(rows, len(column.values))
    values = column.values[rows]
    return values if column.null_mask is None else values[~column.null_mask[rows]]


def choose_mapping(samples: Sequence[Array]) -> tuple[float, list[float]]:
    """Return an origin, or else segment starts, under which the sampled values stay distinct."""
    if all(
        np.abs(sample, dtype=np.float64).max(initial=0) < MAX_EXACT_INTEGER for sample in samples
    ):
        return 0.0, []
    values = sorted({value for sample in samples for value in sample.tolist()})
    is_beyond_exact_range = values[0] > MAX_EXACT_INTEGER or values[-1] < -MAX_EXACT_INTEGER
    origin = float(values[0]) if is_beyond_exact_range else 0.0
    if not (collisions := _find_collisions(values, origin)):
        return origin, []
    # An origin is preferred: it is linear, so sums and differences of columns keep their meaning.
    origin = float(collisions[len(collisions) // 2] & ~2047)
    if not _find_collisions(values, origin):
        return origin, []
    pairs = itertools.pairwise(values)
    segments = Counter(a // int(SEGMENT_WIDTH) for a, b in pairs if b - a < 2 * COARSE_STEP)
    return 0.0, sorted(index * SEGMENT_WIDTH for index, _ in segments.most_common(MAX_SEGMENTS))


@functools.lru_cache(maxsize=1)  # Every column of a table uses the same indices.
def _draw_indices(n_rows: int) -> Integers:
    return np.unique(np.random.default_rng(0).integers(n_rows, size=_SAMPLE_SIZE))


def _find_collisions(values: list[int], origin: float) -> list[int]:
    """Return the sorted `values` that round to the same float64 as their successor."""
    shift = int(origin)
    return [a for a, b in itertools.pairwise(values) if float(a - shift) == float(b - shift)]


def _is_64_bit_integer(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.itemsize == 8
