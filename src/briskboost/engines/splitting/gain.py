"""Split gain and leaf values, in the histograms' quantized units.

To second order, a leaf with value v changes the loss by G v + (H + l2) v^2 / 2, where G and H are
the sums of its rows' gradients and hessians. The minimum is -G^2 / (H + l2) / 2, at
v = -G / (H + l2). So a leaf's score is G^2 / (H + l2), and a split's gain is the sum of its
children's scores minus the parent's score.
"""

import numpy as np

from briskboost.engines.protocol import NONE
from briskboost.jit.decorators import jitable
from briskboost.jit.math import float_from_bits, float_to_bits, int_to_float
from briskboost.utils.dtypes import Integers, Record, make_record_dtype

NodeSums = tuple[int, int]
"""A node's quantized gradient sum and `hessian_count`."""
LeafBounds = tuple[int, float, float]
"""The feature's monotonic constraint, and the lower and upper bound on leaf values."""

QUANTIZED_PARAMS = make_record_dtype(
    gradient_scale=np.float64,  # Multiplies a stored gradient before rounding.
    hessian_scale=np.float64,
    packed_hessian_bits=np.int64,  # 0 if this tree's histograms are never packed.
    count_bits=np.int64,
    min_count=np.int64,
    min_hessian=np.int64,
    l1=np.float64,
    l2=np.float64,
    min_gain=np.float64,
    gain_unit=np.float64,  # Converts a quantized gain to the units of the loss.
    gradient_variance=np.float64,  # Per unit of hessian. Set only for high cardinality.
)

_TIE_BITS = 17
_TIE_MASK = (1 << _TIE_BITS) - 1
_BIN_MASK = _TIE_MASK >> 1


@jitable
def unpack_count(hessian_count: int, params: Record) -> int:
    return hessian_count & ((1 << params.count_bits) - 1)


@jitable
def unpack_hessian(hessian_count: int, params: Record) -> int:
    return np.int64(np.uint64(hessian_count) >> np.uint64(params.count_bits))


@jitable
def is_valid_leaf(hessian_count: int, params: Record) -> bool:
    """Return whether a node meets the minimum row count and the minimum hessian sum."""
    has_min_rows = unpack_count(hessian_count, params) >= params.min_count
    return has_min_rows & (unpack_hessian(hessian_count, params) >= params.min_hessian)


@jitable
def threshold_l1(gradient: float, l1: float) -> float:
    """Return the magnitude of a gradient sum after soft thresholding by `l1`."""
    thresholded = abs(gradient) - l1
    return thresholded if thresholded > 0 else 0.0


@jitable
def clip(value: float, lower_bound: float, upper_bound: float) -> float:
    value = lower_bound if value < lower_bound else value
    return upper_bound if value > upper_bound else value


@jitable
def compute_leaf_value(
    gradient: float, regularized_hessian: float, l1: float, lower_bound: float, upper_bound: float
) -> float:
    """Return the regularized Newton step, clipped to the bounds."""
    thresholded = threshold_l1(gradient, l1)
    numerator = -thresholded if gradient > 0 else thresholded
    return clip(numerator / regularized_hessian if thresholded else 0.0, lower_bound, upper_bound)


@jitable
def evaluate_leaf(sums: NodeSums, bounds: LeafBounds, params: Record) -> tuple[float, float]:
    """Return a leaf's optimal value within `bounds`, and its score at that value."""
    quantized_gradient, hessian_count = sums
    _, lower_bound, upper_bound = bounds
    gradient = int_to_float(quantized_gradient)
    regularized_hessian = int_to_float(unpack_hessian(hessian_count, params)) + params.l2
    value = compute_leaf_value(gradient, regularized_hessian, params.l1, lower_bound, upper_bound)
    return value, -(2 * gradient + regularized_hessian * value) * value - 2 * params.l1 * abs(value)


@jitable
def score_bounded_split(
    left: NodeSums, parent: NodeSums, bounds: LeafBounds, params: Record
) -> float:
    """Return the sum of the children's scores, or -inf if they violate the monotonic constraint."""
    left_gradient, left_hessian_count = left
    gradient, hessian_count = parent
    monotonic_cst, _, _ = bounds
    left_value, left_score = evaluate_leaf(left, bounds, params)
    right = gradient - left_gradient, hessian_count - left_hessian_count
    right_value, right_score = evaluate_leaf(right, bounds, params)
    return left_score + right_score if (right_value - left_value) * monotonic_cst >= 0 else -np.inf


@jitable
def score_unbounded_split(
    left: NodeSums, parent: NodeSums, bounds: LeafBounds, params: Record
) -> float:
    """`score_bounded_split` without bounds, over a common denominator because division is slow."""
    (left_gradient, left_hessian_count), (gradient, hessian_count) = left, parent
    left_sum = int_to_float(left_gradient)
    left_hessian = int_to_float(unpack_hessian(left_hessian_count, params))
    right_thresholded = threshold_l1(int_to_float(gradient) - left_sum, params.l1)
    right_hessian = int_to_float(unpack_hessian(hessian_count, params)) - left_hessian + params.l2
    left_thresholded = threshold_l1(left_sum, params.l1)
    left_hessian += params.l2
    numerator = (
        left_thresholded * left_thresholded * right_hessian
        + right_thresholded * right_thresholded * left_hessian
    )
    return numerator / (left_hessian * right_hessian)


@jitable
def encode_split_key(score: float, bin: int, missing_left: int) -> int:
    """Pack a non-negative score and its split into one integer, whose maximum is the best split.

    Non-negative floats have the same order as their bit patterns. The low bits break ties: in favor
    of sending missing values right, then of the lowest bin.
    """
    return (float_to_bits(score) | _TIE_MASK) - (missing_left << (_TIE_BITS - 1)) - bin


@jitable
def decode_score(split_key: int) -> float:
    return float_from_bits(split_key & ~_TIE_MASK)


@jitable
def has_higher_score(split_key: int, other_key: int) -> bool:
    """Compare two features' split keys by score only, so that the earlier feature wins a tie."""
    return (split_key > 0) & ((other_key == 0) | (split_key >> _TIE_BITS > other_key >> _TIE_BITS))


@jitable
def is_better_split(split_key: int, feature: int, split: Record) -> bool:
    """Like `has_higher_score`, for features that are evaluated in any order."""
    wins_tie = (
        (split_key > 0)
        & (feature < split.feature)
        & (not has_higher_score(split.split_key, split_key))
    )
    return has_higher_score(split_key, split.split_key) | wins_tie


@jitable
def write_split_info(split: Record, feature: int, split_key: int, histogram: Integers) -> None:
    """Fill a SPLIT_INFO from `split_key` and the feature's cumulative `histogram`."""
    last_bin = len(histogram) // 2 - 2  # The last bin before the missing-value bin.
    bin = ~split_key & _BIN_MASK
    missing_left = (~split_key & _TIE_MASK) >> (_TIE_BITS - 1)
    split.split_key = split_key
    split.feature = feature
    split.bin = bin
    split.missing_left = missing_left
    split.gradient = histogram[2 * last_bin + 2]
    split.hessian_count = histogram[2 * last_bin + 3]
    missing_gradient = split.gradient - histogram[2 * last_bin]
    missing_hessian_count = split.hessian_count - histogram[2 * last_bin + 1]
    split.left_gradient = histogram[2 * bin] + missing_left * missing_gradient
    split.left_hessian_count = histogram[2 * bin + 1] + missing_left * missing_hessian_count
    if missing_hessian_count == 0:
        split.missing_left = NONE


@jitable
def center_split(split: Record, histogram: Integers) -> None:
    """Move the threshold to the middle of the empty bins after it, where new rows may fall."""
    last_bin = len(histogram) // 2 - 2
    end = split.bin
    while end < last_bin and histogram[2 * end + 3] == histogram[2 * end + 1]:
        end += 1
    split.bin = last_bin if end == last_bin else (split.bin + end) // 2
