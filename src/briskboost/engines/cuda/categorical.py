"""Split search in a categorical feature, with a block per histogram and a thread per category.

These are block-wide versions of the functions in `engines.splitting.categorical`, and use its
formulas. All threads of a block must call them.

A category's excess is its gradient sum minus the node's mean gradient times its hessian sum.
`hessian_count` packs a hessian sum and a row count in one int64: see `engines.gradients`.
"""

import numpy as np
from numba import cuda

from briskboost.engines.cuda.reduce import reduce_block, reduce_max_split_key
from briskboost.engines.cuda.workspace import DeviceDataset, DeviceWorkspace, get_histogram_column
from briskboost.engines.protocol import NONE
from briskboost.engines.splitting.categorical import (
    compute_agreement,
    compute_excess,
    compute_mean_gradient,
    compute_prior,
    compute_sort_key,
    get_category_sums,
    is_high_cardinality,
    is_noise,
)
from briskboost.engines.splitting.gain import center_split, unpack_hessian, write_split_info
from briskboost.engines.splitting.numerical import find_best_split_key, select_threshold_chunk
from briskboost.model.ensemble import BITSET_WORDS
from briskboost.utils.dtypes import Integers, Record

MAX_BINS = 64 * BITSET_WORDS
# Offsets in a `sort_state`. Per category: excess gradient, `hessian_count` and sort key. Then the
# non-empty categories in sorted order, and their number.
_EXCESS, _HESSIAN_COUNT, _KEY, _ORDER, _N_PRESENT = range(0, 5 * MAX_BINS, MAX_BINS)
SORT_STATE_SIZE = _N_PRESENT + 1
# Offsets in a `scan_buffer`, which holds pairs of gradient sum and `hessian_count`: the cumulative
# histogram, each sorted category's sums, and their totals in groups of _GROUP_SIZE.
_GROUP_SIZE = 16
_TERMS, _GROUP_TOTALS = 2 * MAX_BINS, 4 * MAX_BINS
SCAN_BUFFER_SIZE = _GROUP_TOTALS + 2 * MAX_BINS // _GROUP_SIZE
_ABSENT_KEY = np.iinfo(np.int64).max


def evaluate_categorical_features(
    workspace: DeviceWorkspace, dataset: DeviceDataset, n_partition_tasks: int
) -> None:
    """Write the categorical `candidates`. A block has one feature of a node or of its sibling."""
    sort_state = cuda.shared.array(SORT_STATE_SIZE, np.int64)
    scan_buffer = cuda.shared.array(SCAN_BUFFER_SIZE, np.int64)
    index, n_categorical = cuda.blockIdx.x >> 1, len(workspace.categorical_features)
    job = workspace.jobs[n_partition_tasks + index // n_categorical]
    is_sibling = cuda.blockIdx.x & 1
    feature, params = workspace.categorical_features[index % n_categorical], workspace.params[0]
    task_index = job.sibling_split_task if is_sibling else job.split_task
    candidate_index = task_index * len(workspace.features) + feature
    if task_index == NONE or not workspace.feature_mask[candidate_index]:
        return
    pool, slot_stride, length = get_histogram_column(workspace, dataset, feature)
    histogram = pool[(job.sibling_slot if is_sibling else job.target) * slot_stride :][:length]
    accumulate_category_stats(sort_state, histogram, params, False)
    n_present = sort_categories(sort_state, length // 2 - 1, histogram[length - 3], params)
    if n_present == 0:
        return
    ordered = build_sorted_histogram(sort_state, histogram, scan_buffer)
    task = workspace.split_tasks[task_index]
    bounds = workspace.features[feature].monotonic_cst, task.lower_bound, task.upper_bound
    chunk = select_threshold_chunk(
        task, feature, (np.int64(cuda.threadIdx.x), np.int64(cuda.blockDim.x))
    )
    split_key = reduce_max_split_key(
        find_best_split_key(ordered, bounds, params, workspace.score_split, chunk)
    )
    if split_key == 0:
        return
    candidate = workspace.candidates[candidate_index]
    if cuda.threadIdx.x == 0:
        write_split_info(candidate, feature, split_key, ordered)
        center_split(candidate, ordered)
    write_bitset(candidate, sort_state, params)


def accumulate_category_stats(
    sort_state: Integers, histogram: Integers, params: Record, is_pooled: bool
) -> None:
    """Add one node's statistics to `sort_state` if `is_pooled`. Otherwise overwrite it."""
    mean, n_categories, sign = compute_mean_gradient(histogram, params), len(histogram) // 2 - 1, 1
    if is_pooled and is_high_cardinality(n_categories):
        agreement = 0.0
        for category in range(cuda.threadIdx.x, n_categories, cuda.blockDim.x):
            excess, _ = compute_excess(histogram, category, mean, params)
            pooled_excess = sort_state[_EXCESS + category]
            pooled_hessian_count = sort_state[_HESSIAN_COUNT + category]
            agreement += compute_agreement(excess, pooled_excess, pooled_hessian_count, params)
        sign = -1 if reduce_block(agreement, False) < 0 else 1
    for category in range(cuda.threadIdx.x, n_categories, cuda.blockDim.x):
        excess, hessian_count = compute_excess(histogram, category, mean, params)
        if is_pooled:
            excess = sort_state[_EXCESS + category] + sign * excess
            hessian_count += sort_state[_HESSIAN_COUNT + category]
        sort_state[_EXCESS + category] = excess
        sort_state[_HESSIAN_COUNT + category] = hessian_count


def sort_categories(
    sort_state: Integers, n_categories: int, total_hessian_count: int, params: Record
) -> int:
    """Sort the non-empty categories and return their number, or 0 if they fail the F-test.

    `total_hessian_count` excludes the rows with a missing value.
    """
    prior, sum_of_squares, n_keys = compute_prior(total_hessian_count, params), 0.0, 0.0
    for category in range(cuda.threadIdx.x, n_categories, cuda.blockDim.x):
        excess = sort_state[_EXCESS + category]
        hessian_count = sort_state[_HESSIAN_COUNT + category]
        sort_state[_KEY + category] = _ABSENT_KEY
        if hessian_count:
            key, square = compute_sort_key(category, excess, hessian_count, prior, params)
            sort_state[_KEY + category] = key
            sum_of_squares, n_keys = sum_of_squares + square, n_keys + 1
    n_present = int(reduce_block(n_keys, False))
    if is_noise(reduce_block(sum_of_squares, False), n_present, n_categories, params):
        return 0
    for category in range(cuda.threadIdx.x, n_categories, cuda.blockDim.x):
        key, position = sort_state[_KEY + category], 0
        if key != _ABSENT_KEY:
            for other in range(n_categories):
                position += sort_state[_KEY + other] < key
            sort_state[_ORDER + position] = category
    if cuda.threadIdx.x == 0:
        sort_state[_N_PRESENT] = n_present
    return n_present


def build_sorted_histogram(
    sort_state: Integers, histogram: Integers, scan_buffer: Integers
) -> Integers:
    """Return the cumulative histogram over the sorted categories, as a view of `scan_buffer`."""
    cuda.syncthreads()
    thread, n_present = cuda.threadIdx.x, sort_state[_N_PRESENT]
    terms, group_totals = scan_buffer[_TERMS:], scan_buffer[_GROUP_TOTALS:]
    for position in range(thread, n_present, cuda.blockDim.x):
        gradient, hessian_count = get_category_sums(histogram, sort_state[_ORDER + position])
        terms[2 * position], terms[2 * position + 1] = gradient, hessian_count
    cuda.syncthreads()
    for group in range(thread, n_present // _GROUP_SIZE, cuda.blockDim.x):
        gradient, hessian_count = _sum_pairs(terms, group * _GROUP_SIZE, (group + 1) * _GROUP_SIZE)
        group_totals[2 * group], group_totals[2 * group + 1] = gradient, hessian_count
    cuda.syncthreads()
    for position in range(thread, n_present, cuda.blockDim.x):
        group = position // _GROUP_SIZE
        prefix_gradient, prefix_hessian_count = _sum_pairs(group_totals, 0, group)
        gradient, hessian_count = _sum_pairs(terms, group * _GROUP_SIZE, position + 1)
        scan_buffer[2 * position] = prefix_gradient + gradient
        scan_buffer[2 * position + 1] = prefix_hessian_count + hessian_count
    if thread < 2:
        scan_buffer[2 * n_present + thread] = histogram[len(histogram) - 2 + thread]
    cuda.syncthreads()
    return scan_buffer[: 2 * n_present + 2]


def _sum_pairs(pairs: Integers, start: int, stop: int) -> tuple[int, int]:
    gradient = hessian_count = 0
    for index in range(start, stop):
        gradient, hessian_count = gradient + pairs[2 * index], hessian_count + pairs[2 * index + 1]
    return gradient, hessian_count


def write_bitset(split: Record, sort_state: Integers, params: Record) -> None:
    """Set the bits of the categories that go right. One thread may just have set `split.bin`."""
    cuda.syncthreads()
    n_present, last_left, hessian_difference = sort_state[_N_PRESENT], split.bin, 0.0
    for position in range(cuda.threadIdx.x, n_present, cuda.blockDim.x):
        hessian = unpack_hessian(sort_state[_HESSIAN_COUNT + sort_state[_ORDER + position]], params)
        hessian_difference += hessian if position > last_left else -hessian  # Exact below 2**53.
    is_default_right = reduce_block(hessian_difference, False) >= 0
    for word in range(cuda.threadIdx.x, BITSET_WORDS, cuda.blockDim.x):
        split.bitset[word] = -1 if is_default_right else 0
    cuda.syncthreads()
    for position in range(cuda.threadIdx.x, n_present, cuda.blockDim.x):
        category = sort_state[_ORDER + position]
        if (position > last_left) != is_default_right:
            cuda.atomic.xor(split.bitset, category >> 6, np.int64(1) << (category & 63))
