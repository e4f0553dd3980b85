"""Find the split with the highest total gain over all nodes at one depth of a symmetric tree.

A node that the split would not improve, or would leave with an invalid child, is not split and
contributes no gain.
"""

from collections.abc import Callable

from briskboost.engines.splitting.categorical import (
    accumulate_category_stats,
    build_sorted_histogram,
    clear_category_stats,
    sort_categories,
    write_bitset,
)
from briskboost.engines.splitting.gain import encode_split_key, evaluate_leaf, write_split_info
from briskboost.engines.splitting.numerical import find_valid_bin_range, get_missing_sums
from briskboost.jit.decorators import jitable
from briskboost.utils.dtypes import Array, Floats, Integers, Record

HistogramColumn = tuple[Integers, int, int]
"""One feature's histograms in all slots: `(pool, slot_stride, histogram_length)`.

The cumulative histogram of slot s starts at `pool[s * slot_stride]`.
"""


@jitable
def find_symmetric_split_key(
    column: HistogramColumn,
    split_tasks: Array,
    feature_info: Record,
    params: Record,
    score_split: Callable[..., float],
    scratch: Integers,
    gains: Floats,
) -> int:
    """Return the key of this feature's split with the highest total gain."""
    n_present = _prepare_bins(column, split_tasks, feature_info, params, scratch)
    best_key, missing_left, n_missing_directions = 0, 0, 1
    while missing_left < n_missing_directions and n_present:
        for bin in range(n_present):
            gains[bin] = 0.0
        for index in range(len(split_tasks)):
            split_task = split_tasks[index]
            histogram = _get_ordered_histogram(column, split_task, feature_info, scratch, n_present)
            gradient, hessian_count = histogram[len(histogram) - 2], histogram[len(histogram) - 1]
            extra_gradient, extra_hessian_count = get_missing_sums(histogram)
            if extra_hessian_count:
                n_missing_directions = 2
            extra_gradient = missing_left * extra_gradient
            extra_hessian_count = missing_left * extra_hessian_count
            start, stop = find_valid_bin_range(histogram, extra_hessian_count, params)
            bounds = feature_info.monotonic_cst, split_task.lower_bound, split_task.upper_bound
            _, parent_score = evaluate_leaf((gradient, hessian_count), bounds, params)
            for bin in range(start, stop):
                left = (
                    histogram[2 * bin] + extra_gradient,
                    histogram[2 * bin + 1] + extra_hessian_count,
                )
                gain = score_split(left, (gradient, hessian_count), bounds, params) - parent_score
                gains[bin] += gain if gain > 0 else 0.0
        for bin in range(n_present):
            split_key = encode_split_key(gains[bin], bin, missing_left) if gains[bin] > 0 else 0
            best_key = split_key if split_key > best_key else best_key
        missing_left += 1
    return best_key


@jitable
def write_symmetric_splits(
    column: HistogramColumn,
    split_tasks: Array,
    feature_info: Record,
    params: Record,
    scratch: Integers,
    feature: int,
    split_key: int,
    splits: Array,
) -> None:
    """Write each node's SPLIT_INFO for the split given by `feature` and `split_key`."""
    n_present = _prepare_bins(column, split_tasks, feature_info, params, scratch)
    for index in range(len(split_tasks)):
        split = splits[index]
        split.split_key = 0
        if split_key:
            histogram = _get_ordered_histogram(
                column, split_tasks[index], feature_info, scratch, n_present
            )
            write_split_info(split, feature, split_key, histogram)
            if feature_info.is_categorical:
                write_bitset(split, scratch, n_present, params)


@jitable
def _get_histogram(column: HistogramColumn, split_task: Record) -> Integers:
    pool, slot_stride, histogram_length = column
    return pool[split_task.slot * slot_stride : split_task.slot * slot_stride + histogram_length]


@jitable
def _prepare_bins(
    column: HistogramColumn,
    split_tasks: Array,
    feature_info: Record,
    params: Record,
    scratch: Integers,
) -> int:
    """Sort the categories, if any. Return the number of bins to scan, without the missing bin."""
    _, _, histogram_length = column
    if not feature_info.is_categorical:
        return histogram_length // 2 - 1
    clear_category_stats(scratch, histogram_length // 2 - 1)
    for index in range(len(split_tasks)):
        accumulate_category_stats(
            scratch, _get_histogram(column, split_tasks[index]), params, index > 0
        )
    return sort_categories(scratch, histogram_length // 2 - 1, params)


@jitable
def _get_ordered_histogram(
    column: HistogramColumn,
    split_task: Record,
    feature_info: Record,
    scratch: Integers,
    n_present: int,
) -> Integers:
    histogram = _get_histogram(column, split_task)
    return (
        build_sorted_histogram(scratch, n_present, histogram)
        if feature_info.is_categorical
        else histogram
    )
