"""Find one feature's best split from its cumulative histogram.

`histogram[2 * b]` and `histogram[2 * b + 1]` are the gradient sum and `hessian_count` of bins 0 to
b. The last bin is for missing values, so its entry holds the node's totals.
"""

from collections.abc import Callable

from briskboost.engines.splitting.categorical import (
    accumulate_category_stats,
    build_sorted_histogram,
    clear_category_stats,
    sort_categories,
    write_bitset,
)
from briskboost.engines.splitting.gain import (
    LeafBounds,
    center_split,
    encode_split_key,
    is_better_split,
    is_valid_leaf,
    write_split_info,
)
from briskboost.jit.decorators import jitable
from briskboost.jit.math import HASH_RANGE, hash_with_key
from briskboost.utils.dtypes import Integers, Record


@jitable
def get_missing_sums(histogram: Integers) -> tuple[int, int]:
    end = len(histogram)
    return histogram[end - 2] - histogram[end - 4], histogram[end - 1] - histogram[end - 3]


@jitable
def find_valid_bin_range(
    histogram: Integers, extra_hessian_count: int, params: Record
) -> tuple[int, int]:
    """Return the range of thresholds that give two valid leaves.

    `extra_hessian_count` is added to the left child. That child grows monotonically with the bin,
    so two binary searches replace a validity check per bin.
    """
    hessian_count = histogram[len(histogram) - 1]
    start = stop = 0
    n_candidates = len(histogram) // 2
    while n_candidates > 1:
        half = n_candidates >> 1
        left = histogram[2 * (start + half) - 1] + extra_hessian_count
        right = hessian_count - extra_hessian_count - histogram[2 * (stop + half) - 1]
        start += half * (not is_valid_leaf(left, params))  # Multiplying avoids a branch.
        stop += half * is_valid_leaf(right, params)
        n_candidates -= half
    return start, stop


@jitable
def find_numerical_split(
    split: Record,
    feature: int,
    histogram: Integers,
    split_task: Record,
    feature_info: Record,
    params: Record,
    score_split: Callable[..., float],
    scratch: Integers,
) -> None:
    """Replace `split` if this feature has a better one."""
    bounds = feature_info.monotonic_cst, split_task.lower_bound, split_task.upper_bound
    chunk = select_threshold_chunk(split_task, feature, (0, 1))
    split_key = find_best_split_key(histogram, bounds, params, score_split, chunk)
    if is_better_split(split_key, feature, split):
        write_split_info(split, feature, split_key, histogram)
        center_split(split, histogram)


@jitable
def find_numerical_or_categorical_split(
    split: Record,
    feature: int,
    histogram: Integers,
    split_task: Record,
    feature_info: Record,
    params: Record,
    score_split: Callable[..., float],
    scratch: Integers,
) -> None:
    """Like `find_numerical_split`, for a dataset that also has categorical features."""
    n_present = len(histogram) // 2 - 1
    if feature_info.is_categorical:
        clear_category_stats(scratch, n_present)
        accumulate_category_stats(scratch, histogram, params, False)
        n_present = sort_categories(scratch, n_present, params)
        histogram = build_sorted_histogram(scratch, n_present, histogram)
    if n_present:
        find_numerical_split(
            split, feature, histogram, split_task, feature_info, params, score_split, scratch
        )
    if feature_info.is_categorical and split.split_key and split.feature == feature:
        write_bitset(split, scratch, n_present, params)


@jitable
def select_threshold_chunk(
    split_task: Record, feature: int, default: tuple[int, int]
) -> tuple[int, int]:
    """Return `chunk` for `find_best_split_key`. Of HASH_RANGE chunks, each is one threshold."""
    return (
        (hash_with_key(split_task.threshold_key, feature), HASH_RANGE)
        if split_task.threshold_key
        else default
    )


@jitable
def find_best_split_key(
    histogram: Integers,
    bounds: LeafBounds,
    params: Record,
    score_split: Callable[..., float],
    chunk: tuple[int, int],
) -> int:
    """Return the best split key in the i-th of n chunks of thresholds, where `chunk` is (i, n)."""
    index, n_chunks = chunk
    gradient, hessian_count = histogram[len(histogram) - 2], histogram[len(histogram) - 1]
    missing_gradient, missing_hessian_count = get_missing_sums(histogram)
    best_key = 0
    for missing_left in range(1 + (missing_hessian_count > 0)):
        extra_gradient = missing_left * missing_gradient
        extra_hessian_count = missing_left * missing_hessian_count
        start, stop = find_valid_bin_range(histogram, extra_hessian_count, params)
        if start >= stop:
            continue
        if n_chunks > 1:
            n_thresholds = stop - start
            start, stop = (
                start + n_thresholds * index // n_chunks,
                start + n_thresholds * (index + 1) // n_chunks,
            )
            stop += start == stop
        for bin in range(start, stop):
            left = histogram[2 * bin] + extra_gradient, histogram[2 * bin + 1] + extra_hessian_count
            score = score_split(left, (gradient, hessian_count), bounds, params)
            split_key = encode_split_key(score, bin, missing_left)  # Negative if the score is.
            best_key = split_key if split_key > best_key else best_key
    return best_key
