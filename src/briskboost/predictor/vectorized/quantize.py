"""Quantize a block of rows into byte planes, on which every split is a byte comparison.

A value is first mapped to its threshold index. Index 0 is for missing values. A number's index is
1 plus the number of the ensemble's thresholds below it: a uniform grid of buckets gives a lower
bound, and a short binary search completes it. A category's index is 1 plus its code.

A plane has one byte for each row. A numeric plane covers 255 indices, with missing values at the
minimum or the maximum. A categorical plane has one bit for each of seven indices. A comparison
passes if `byte & mask >= minimum`, and a row goes right if any comparison of the split passes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from briskboost.jit.decorators import jitable
from briskboost.jit.intrinsics import select_branchless
from briskboost.jit.structs import Struct
from briskboost.predictor.vectorized.intrinsics import BLOCK_ROWS
from briskboost.utils.dtypes import Array, Floats, Integers, Record, make_record_dtype

_BUCKETS_PER_THRESHOLD = 4
_FINE_GRID_BUCKETS = 512  # Separates the edges of 255 bins, even if the trees use only a few.
_MAX_GRID_VALUE = 1e30  # A larger threshold would put all the others in one bucket.

_INDICES_PER_PLANE = 255
_CATEGORIES_PER_PLANE = 7  # Not 8, because byte comparisons are signed.
_MIN_BYTE = -128

# Quantizes one feature. A feature with both numeric and categorical splits has two quantizers.
_QUANTIZER = make_record_dtype(
    feature=np.int32,
    is_categorical=np.int32,
    max_code=np.int32,  # No split distinguishes higher codes from this one.
    search_step=np.int32,  # The first step of the binary search.
    low=np.float64,
    high=np.float64,
    scale=np.float64,
    bucket_start=np.int64,
    threshold_start=np.int64,
    plane_start=np.int32,
    plane_stop=np.int32,
)
_PLANE = make_record_dtype(index_start=np.int32, missing_right=np.int32)
COMPARISON = make_record_dtype(plane=np.int32, mask=np.int8, minimum=np.int8)


@dataclass(frozen=True)
class ThresholdIndex(Struct):
    """Lookup tables from a numeric value to its threshold index."""

    min_indices: Array
    """For each bucket. A quantizer's first bucket is for missing values."""
    thresholds: Floats
    """By the highest index that goes left. Each quantizer's are padded with infinity."""


@dataclass(frozen=True)
class BytePlanes(Struct):
    """The layout of the byte planes, and the tables that compute them."""

    quantizers: Array
    planes: Array
    threshold_index: ThresholdIndex


class SplitConditions(NamedTuple):
    """The distinct conditions of some splits, each as a range of `comparisons`."""

    split_condition: Integers
    comparison_offsets: Integers
    comparisons: Array


def compute_offsets(lengths: Array) -> Integers:
    """Return the cumulative sums of `lengths`, starting with 0."""
    return np.append(0, np.cumsum(lengths))


def concatenate_ranges(starts: Integers, lengths: Integers) -> Integers:
    """Concatenate `range(start, start + length)` for each of `starts` and `lengths`."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def build_byte_planes(splits: Array, bitsets: Integers) -> tuple[BytePlanes, SplitConditions]:
    """Lay out the planes that the nodes `splits` need, and express each split as comparisons."""
    # A split's operand is its threshold, or the index of its deduplicated bitset.
    is_categorical, operands = splits["is_categorical"] > 0, splits["threshold"].copy()
    bitsets, bitset_index = np.unique(bitsets, axis=0, return_inverse=True)
    operands[is_categorical] = bitset_index.ravel()[operands[is_categorical].astype(np.int64)]
    unique_operands, operand_index = np.unique(operands, return_inverse=True)
    n_operands = max(len(unique_operands), 1)
    keys = (2 * splits["feature"].astype(np.int64) + is_categorical) * n_operands + operand_index
    keys, split_condition = np.unique(2 * keys + (splits["missing_left"] == 0), return_inverse=True)

    # From here on, arrays have one entry for each condition, sorted by quantizer and operand.
    missing_right, operands = keys & 1, unique_operands[(keys >> 1) % n_operands]
    quantizer_keys, quantizer = np.unique((keys >> 1) // n_operands, return_inverse=True)
    quantizers = np.zeros(len(quantizer_keys), _QUANTIZER)
    quantizers["feature"], quantizers["is_categorical"] = np.divmod(quantizer_keys, 2)
    numeric = np.flatnonzero(quantizers["is_categorical"][quantizer] == 0)
    categorical = np.flatnonzero(quantizers["is_categorical"][quantizer] == 1)
    threshold_index, indices = _index_thresholds(quantizers, quantizer[numeric], operands[numeric])
    bitsets = bitsets[operands[categorical].astype(np.int64)]
    masks = _compute_masks(quantizers, quantizer[categorical], bitsets, missing_right[categorical])

    # A numeric condition has one comparison, and a categorical one has one for each nonzero mask.
    mask_condition, mask_plane = np.nonzero(masks)
    condition, n_numeric = np.concatenate([numeric, categorical[mask_condition]]), len(numeric)
    index_in_plane = (indices - 1) % _INDICES_PER_PLANE
    comparisons = np.zeros(len(condition), COMPARISON)
    comparisons["mask"][:n_numeric] = -1
    comparisons["mask"][n_numeric:] = masks[mask_condition, mask_plane]
    comparisons["minimum"][:n_numeric] = index_in_plane + 1 + _MIN_BYTE
    comparisons["minimum"][n_numeric:] = 1
    index_start = np.append(indices - index_in_plane, mask_plane * _CATEGORIES_PER_PLANE)
    missing_side = np.append(missing_right[numeric], np.zeros_like(mask_condition))
    plane_keys, comparisons["plane"] = np.unique(
        (quantizer[condition] << 32) + 2 * index_start + missing_side, return_inverse=True
    )
    planes = np.zeros(len(plane_keys), _PLANE)
    planes["index_start"], planes["missing_right"] = np.divmod(plane_keys & 0xFFFFFFFF, 2)
    plane_offsets = np.searchsorted(plane_keys >> 32, np.arange(len(quantizers) + 1))
    quantizers["plane_start"], quantizers["plane_stop"] = plane_offsets[:-1], plane_offsets[1:]
    conditions = SplitConditions(
        split_condition,
        compute_offsets(np.bincount(condition, minlength=len(quantizer))),
        comparisons[condition.argsort(kind="stable")],
    )
    return BytePlanes(quantizers, planes, threshold_index), conditions


def _index_thresholds(
    quantizers: Array, quantizer: Integers, thresholds: Floats
) -> tuple[ThresholdIndex, Integers]:
    """Fill the numeric fields of `quantizers`. Return the tables and each threshold's index.

    `thresholds` must be sorted by `quantizer`, then by value.
    """
    is_first = np.ones(len(quantizer), bool)
    is_first[1:] = (quantizer[1:] != quantizer[:-1]) | (thresholds[1:] != thresholds[:-1])
    n_thresholds = np.bincount(quantizer[is_first], minlength=len(quantizers))
    offsets = compute_offsets(n_thresholds)
    indices = np.cumsum(is_first) - offsets[quantizer]
    quantizer, thresholds = quantizer[is_first], thresholds[is_first]

    is_in_range = np.abs(thresholds) < _MAX_GRID_VALUE
    low = np.full(len(quantizers), _MAX_GRID_VALUE)
    high = np.full(len(quantizers), -_MAX_GRID_VALUE)
    np.minimum.at(low, quantizer[is_in_range], thresholds[is_in_range])
    np.maximum.at(high, quantizer[is_in_range], thresholds[is_in_range])
    high = np.maximum(low, high)
    n_buckets = np.maximum(
        _BUCKETS_PER_THRESHOLD * n_thresholds, np.minimum(2 * n_thresholds**2, _FINE_GRID_BUCKETS)
    )
    scale = n_buckets / np.maximum(high - low, 1 / _MAX_GRID_VALUE)
    bucket_offsets = compute_offsets(n_buckets + 2)
    # `_find_bucket` rounds identically, so no value is in an earlier bucket than a lower threshold.
    shifted = thresholds.clip(low[quantizer], high[quantizer]) - low[quantizer]
    buckets = bucket_offsets[quantizer] + 1 + (shifted * scale[quantizer]).astype(np.int64)
    bucket_sizes = np.bincount(buckets, minlength=bucket_offsets[-1])
    min_indices = 1 + compute_offsets(bucket_sizes)[:-1] - np.repeat(offsets[:-1], n_buckets + 2)
    min_indices[bucket_offsets[:-1]] = 0

    max_bucket_sizes = np.ones(len(quantizers), np.int64)
    np.maximum.at(max_bucket_sizes, quantizer, bucket_sizes[buckets])
    search_steps = (1 << np.frexp(max_bucket_sizes)[1]) // 2
    padded_offsets = compute_offsets(1 + n_thresholds + 2 * search_steps)
    padded = np.full(padded_offsets[-1], np.inf)
    padded[padded_offsets[quantizer] + indices[is_first]] = thresholds
    quantizers["low"], quantizers["high"], quantizers["scale"] = low, high, scale
    quantizers["bucket_start"] = bucket_offsets[:-1]
    quantizers["threshold_start"] = padded_offsets[:-1]
    quantizers["search_step"] = search_steps
    return ThresholdIndex(min_indices.astype(np.uint32), padded), indices


def _compute_masks(
    quantizers: Array, quantizer: Integers, bitsets: Integers, missing_right: Integers
) -> Array:
    """Set `max_code`, and return the bits that go right, of shape (n_bitsets, n_planes)."""
    goes_right = np.unpackbits(bitsets.astype("<i8").view(np.uint8), axis=1, bitorder="little")
    codes = np.arange(goes_right.shape[1], dtype=np.uint8)
    differs_from_last = (goes_right != goes_right[:, -1:])[:, :-1]
    np.maximum.at(quantizers["max_code"], quantizer, (differs_from_last * codes[1:]).max(axis=1))
    max_codes = quantizers["max_code"][quantizer, None]
    n_codes = max_codes.max(initial=0) + 1
    n_planes = n_codes // _CATEGORIES_PER_PLANE + 1
    bits = np.zeros((len(bitsets), n_planes, _CATEGORIES_PER_PLANE), np.uint8)
    by_index = bits.reshape(len(bitsets), n_planes * _CATEGORIES_PER_PLANE)
    by_index[:, 0] = missing_right
    by_index[:, 1 : n_codes + 1] = goes_right[:, :n_codes] & (codes[:n_codes] <= max_codes)
    return np.packbits(bits, axis=2, bitorder="little")[:, :, 0]


@jitable
def quantize_values(
    layout: BytePlanes, quantizer: Record, values: Floats, indices: Array, out: Array
) -> None:
    """Write `values` to the start of each of the quantizer's planes. `indices` is scratch."""
    _find_indices(layout.threshold_index, quantizer, values, indices)
    for plane in range(quantizer.plane_start, quantizer.plane_stop):
        index_start, target = layout.planes[plane].index_start, out[plane * BLOCK_ROWS :]
        missing = np.int32(_INDICES_PER_PLANE * layout.planes[plane].missing_right)
        if quantizer.is_categorical:
            for i in range(len(values)):
                target[i] = _encode_categorical(indices[i], index_start)
        else:
            for i in range(len(values)):
                target[i] = _encode_numeric(indices[i], index_start, missing)


@jitable
def _find_indices(
    tables: ThresholdIndex, quantizer: Record, values: Floats, indices: Array
) -> None:
    """Each stage is a separate loop, so that it is vectorized or its memory reads overlap."""
    if quantizer.is_categorical:
        max_code = quantizer.max_code
        for i in range(len(values)):
            indices[i] = _find_category_index(values[i], max_code)
        return
    low, high, scale, step = quantizer.low, quantizer.high, quantizer.scale, quantizer.search_step
    for i in range(len(values)):
        indices[i] = _find_bucket(values[i], low, high, scale)
    min_indices = tables.min_indices[quantizer.bucket_start :]
    thresholds = tables.thresholds[quantizer.threshold_start + step - 1 :]
    for i in range(len(values)):
        index = min_indices[indices[i]]
        indices[i] = select_branchless(values[i] > thresholds[index], index + step, index)
    step >>= 1
    while step:
        thresholds = tables.thresholds[quantizer.threshold_start + step - 1 :]
        for i in range(len(values)):
            index = indices[i]
            indices[i] = select_branchless(values[i] > thresholds[index], index + step, index)
        step >>= 1


@jitable(inline=True)
def _find_bucket(value: float, low: float, high: float, scale: float) -> np.int32:
    clipped = value if value > low else low
    clipped = clipped if clipped < high else high
    return np.int32(np.int32((clipped - low) * scale) + (value == value))


@jitable
def _find_category_index(value: float, max_code: int) -> int:
    code = int(value) & 255
    return 0 if value != value else 1 + (code if code < max_code else max_code)


@jitable(inline=True)
def _encode_numeric(index: np.int32, index_start: np.int32, missing: np.int32) -> np.int32:
    offset = np.int32(index - index_start)
    offset = np.int32(0) if offset < 0 else offset
    offset = np.int32(_INDICES_PER_PLANE) if offset > _INDICES_PER_PLANE else offset
    return np.int32((offset if index else missing) + _MIN_BYTE)


@jitable(inline=True)
def _encode_categorical(index: np.int32, index_start: np.int32) -> np.int32:
    bit = np.uint32(index - index_start)
    return np.int32(1 << (bit & 7)) if bit < _CATEGORIES_PER_PLANE else np.int32(0)
