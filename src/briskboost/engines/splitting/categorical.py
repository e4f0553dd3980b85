"""Splits on subsets of a feature's categories.

With the categories sorted by mean gradient, the best subset is a prefix (Fisher, 1958). So they are
sorted, then scanned like the bins of a numerical feature.

With k categories, noise alone gives the best subset a gain proportional to k. A high-cardinality
feature is therefore searched only if its categories pass an F-test.

These functions share a `scratch` of CATEGORY_SCRATCH_SIZE int64, and work for one node or many. All
histograms are cumulative. The CUDA engine shares the per-category formulas.
"""

import numpy as np

from briskboost.engines.splitting.gain import unpack_count, unpack_hessian
from briskboost.features.encoders import MAX_SMALL_CATEGORIES
from briskboost.jit.decorators import jitable
from briskboost.jit.math import float_to_bits, round_to_int
from briskboost.model.ensemble import BITSET_WORDS
from briskboost.utils.dtypes import Integers, Record

# Offsets in `scratch`. Per category: gradient sum in excess of the node's mean, `hessian_count` and
# sort key. Then the sorted categories, and the cumulative histogram in that order.
_EXCESS, _HESSIAN_COUNT, _KEY, _ORDER, _HISTOGRAM = range(0, 5 * 256, 256)
CATEGORY_SCRATCH_SIZE = _HISTOGRAM + 2 * 256
_PRIOR_ROWS = 10  # Smoothing: each category is sorted as if it had this many more average rows.
_MIN_F_RATIO, _EXTRA_DEGREES_OF_FREEDOM = 2.0, 5


@jitable
def clear_category_stats(scratch: Integers, n_categories: int) -> None:
    for category in range(n_categories):
        scratch[_EXCESS + category] = scratch[_HESSIAN_COUNT + category] = 0


@jitable
def is_high_cardinality(n_bins: int) -> bool:
    return n_bins > MAX_SMALL_CATEGORIES + 1  # The last bin is for all other categories.


@jitable
def get_category_sums(histogram: Integers, category: int) -> tuple[int, int]:
    """Return one category's gradient sum and `hessian_count`."""
    gradient = histogram[2 * category] - (histogram[2 * category - 2] if category else 0)
    hessian_count = histogram[2 * category + 1] - (histogram[2 * category - 1] if category else 0)
    return gradient, hessian_count


@jitable
def compute_mean_gradient(histogram: Integers, params: Record) -> float:
    hessian = unpack_hessian(histogram[len(histogram) - 1], params)
    return histogram[len(histogram) - 2] / (hessian + 1e-9)


@jitable
def compute_excess(
    histogram: Integers, category: int, mean: float, params: Record
) -> tuple[int, int]:
    """Return a category's gradient sum in excess of the node's `mean`, and its `hessian_count`."""
    gradient, hessian_count = get_category_sums(histogram, category)
    return gradient - round_to_int(mean * unpack_hessian(hessian_count, params)), hessian_count


@jitable
def compute_agreement(
    excess: int, pooled_excess: int, pooled_hessian_count: int, params: Record
) -> float:
    """Return a category's term of the inner product of one node's excess with other nodes'."""
    return excess * (pooled_excess / (unpack_hessian(pooled_hessian_count, params) + 1))


@jitable
def compute_prior(total_hessian_count: int, params: Record) -> float:
    """Return the hessian sum of _PRIOR_ROWS average rows."""
    hessian = unpack_hessian(total_hessian_count, params)
    return _PRIOR_ROWS * (hessian + 1) / (unpack_count(total_hessian_count, params) + 1)


@jitable
def compute_sort_key(
    category: int, excess: int, hessian_count: int, prior: float, params: Record
) -> tuple[int, float]:
    """Return a category's sort key, and its term of the F-test's sum of squares.

    The key is an integer with the same order as the smoothed mean, and `category` in its low byte.
    """
    mean = excess / (unpack_hessian(hessian_count, params) + prior)
    bits = float_to_bits(abs(mean)) & ~255
    return (bits if mean > 0 else -bits) + category, mean * excess


@jitable
def is_noise(sum_of_squares: float, n_present: int, n_categories: int, params: Record) -> bool:
    """Return whether the categories fail the F-test."""
    threshold = _MIN_F_RATIO * (n_present + _EXTRA_DEGREES_OF_FREEDOM) * params.gradient_variance
    return is_high_cardinality(n_categories) and sum_of_squares < threshold


@jitable
def accumulate_category_stats(
    scratch: Integers, histogram: Integers, params: Record, is_pooled: bool
) -> None:
    """Add one node's statistics to `scratch`, which holds other nodes' too if `is_pooled`."""
    mean = compute_mean_gradient(histogram, params)
    n_categories, agreement = len(histogram) // 2 - 1, 0.0
    # An interaction orders the categories oppositely in sibling nodes, which must not cancel.
    if is_pooled and is_high_cardinality(n_categories):
        for category in range(n_categories):
            excess, _ = compute_excess(histogram, category, mean, params)
            agreement += compute_agreement(
                excess, scratch[_EXCESS + category], scratch[_HESSIAN_COUNT + category], params
            )
    sign = -1 if agreement < 0 else 1
    for category in range(n_categories):
        excess, hessian_count = compute_excess(histogram, category, mean, params)
        scratch[_EXCESS + category] += sign * excess
        scratch[_HESSIAN_COUNT + category] += hessian_count


@jitable
def sort_categories(scratch: Integers, n_categories: int, params: Record) -> int:
    """Sort the non-empty categories and return their number, or 0 if they fail the F-test."""
    total_hessian_count = n_present = 0
    sum_of_squares = 0.0
    for category in range(n_categories):
        total_hessian_count += scratch[_HESSIAN_COUNT + category]
    prior = compute_prior(total_hessian_count, params)
    for category in range(n_categories):
        excess, hessian_count = scratch[_EXCESS + category], scratch[_HESSIAN_COUNT + category]
        # Branchless, because empty categories are unpredictable. Their square is zero.
        key, square = compute_sort_key(category, excess, hessian_count, prior, params)
        scratch[_KEY + n_present] = key
        n_present += hessian_count != 0
        sum_of_squares += square
    if is_noise(sum_of_squares, n_present, n_categories, params):
        return 0
    for i in range(n_present):
        key, position = scratch[_KEY + i], 0
        for other in range(n_present):  # Quadratic, but vectorized and branchless.
            position += scratch[_KEY + other] < key
        scratch[_ORDER + position] = key & 255
    return n_present


@jitable
def build_sorted_histogram(scratch: Integers, n_present: int, histogram: Integers) -> Integers:
    """Return a node's cumulative histogram over the sorted categories, then the missing bin."""
    ordered = scratch[_HISTOGRAM : _HISTOGRAM + 2 * n_present + 2]
    gradient = hessian_count = 0
    for position in range(n_present):
        category_sums = get_category_sums(histogram, scratch[_ORDER + position])
        gradient, hessian_count = gradient + category_sums[0], hessian_count + category_sums[1]
        ordered[2 * position], ordered[2 * position + 1] = gradient, hessian_count
    ordered[2 * n_present] = histogram[len(histogram) - 2]
    ordered[2 * n_present + 1] = histogram[len(histogram) - 1]
    return ordered


@jitable
def write_bitset(split: Record, scratch: Integers, n_present: int, params: Record) -> None:
    """Set the bits of the sorted categories after `split.bin`, which go right.

    Categories with no rows in the node go to the child with the larger hessian sum.
    """
    bitset, last_left = split.bitset, split.bin
    hessian_difference = 0  # Right minus left.
    for position in range(n_present):
        hessian = unpack_hessian(scratch[_HESSIAN_COUNT + scratch[_ORDER + position]], params)
        hessian_difference += hessian if position > last_left else -hessian
    for word in range(BITSET_WORDS):
        bitset[word] = -1 if hessian_difference >= 0 else 0
    for position in range(n_present):
        category = scratch[_ORDER + position]
        if (position > last_left) != (hessian_difference >= 0):
            bitset[category >> 6] ^= np.int64(1) << (category & 63)
