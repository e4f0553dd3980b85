"""Split search: one launch evaluates the features of all nodes, and a second selects the best.

A symmetric tree has its own pair of kernels, which find one split for all nodes at a depth.
"""

import numpy as np
from numba import cuda

from briskboost.engines.cuda.categorical import (
    MAX_BINS,
    SCAN_BUFFER_SIZE,
    SORT_STATE_SIZE,
    accumulate_category_stats,
    build_sorted_histogram,
    sort_categories,
    write_bitset,
)
from briskboost.engines.cuda.reduce import MAX_BLOCK_SIZE, reduce_max_split_key
from briskboost.engines.cuda.workspace import DeviceDataset, DeviceWorkspace, get_histogram_column
from briskboost.engines.protocol import NONE, SPLIT_INFO
from briskboost.engines.splitting.gain import (
    LeafBounds,
    NodeSums,
    center_split,
    encode_split_key,
    evaluate_leaf,
    has_higher_score,
    is_valid_leaf,
    write_split_info,
)
from briskboost.engines.splitting.numerical import (
    find_best_split_key,
    get_missing_sums,
    select_threshold_chunk,
)
from briskboost.engines.splitting.symmetric import HistogramColumn
from briskboost.utils.dtypes import Array, Integers, Record

EVALUATE_BLOCK_SIZE = 512
SPLIT_INFO_WORDS = SPLIT_INFO.itemsize // 8


def evaluate_features(
    workspace: DeviceWorkspace, dataset: DeviceDataset, n_partition_tasks: int
) -> None:
    """Make a job's histograms cumulative, derive its sibling's, and write both nodes' `candidates`.

    A block's x axis is over features, and its y axis is over segments of their bins.
    """
    scratch = cuda.shared.array((2, EVALUATE_BLOCK_SIZE), np.int64)
    lane, segment, n_features = cuda.threadIdx.x, cuda.threadIdx.y, len(workspace.features)
    n_groups = (n_features + cuda.blockDim.x - 1) // cuda.blockDim.x
    job_index = cuda.blockIdx.x // n_groups
    feature = cuda.blockIdx.x % n_groups * cuda.blockDim.x + lane
    job, n_lanes = workspace.jobs[n_partition_tasks + job_index], cuda.blockDim.x
    # This resets all counters: a batch has at least as many histogram tasks as partition tasks.
    if feature == 0 and segment < 2:
        workspace.partition_counters[2 * job_index + segment] = 0
    pool, slot_stride, length = get_histogram_column(
        workspace, dataset, min(feature, n_features - 1)
    )
    histogram = pool[job.target * slot_stride :][:length]
    sibling = pool[max(job.sibling_slot, 0) * slot_stride :][:length]
    n_bins = length // 2 if feature < n_features else 0
    start, stop = segment * n_bins // cuda.blockDim.y, (segment + 1) * n_bins // cuda.blockDim.y

    gradient = hessian_count = np.int64(0)
    for bin in range(start, stop):
        gradient += histogram[2 * bin]
        hessian_count += histogram[2 * bin + 1]
    thread = segment * n_lanes + lane
    scratch[0, thread], scratch[1, thread] = gradient, hessian_count
    cuda.syncthreads()
    gradient = hessian_count = np.int64(0)
    for previous in range(lane, thread, n_lanes):
        gradient += scratch[0, previous]
        hessian_count += scratch[1, previous]
    has_sibling = job.sibling_slot != NONE
    for bin in range(start, stop):
        gradient += histogram[2 * bin]
        hessian_count += histogram[2 * bin + 1]
        histogram[2 * bin], histogram[2 * bin + 1] = gradient, hessian_count
        if has_sibling:
            # Atomic only so that the thread need not wait to load the parent's values.
            cuda.atomic.add(sibling, 2 * bin, -gradient)
            cuda.atomic.add(sibling, 2 * bin + 1, -hessian_count)
    cuda.syncthreads()

    # Even segments search the node and odd ones its sibling, each in one chunk of the thresholds.
    is_sibling, chunk_index, n_chunks = segment & 1, segment >> 1, cuda.blockDim.y >> 1
    task_index = job.sibling_split_task if is_sibling else job.split_task
    slot = max(job.sibling_slot, 0) if is_sibling else job.target
    task_histogram = pool[slot * slot_stride :][:length]
    has_task = n_bins > 0 and task_index != NONE
    is_allowed = has_task and workspace.feature_mask[task_index * n_features + feature] > 0
    split_key = 0
    if is_allowed and not workspace.features[feature].is_categorical:
        task = workspace.split_tasks[task_index]
        bounds = workspace.features[feature].monotonic_cst, task.lower_bound, task.upper_bound
        chunk = select_threshold_chunk(task, feature, (np.int64(chunk_index), np.int64(n_chunks)))
        split_key = find_best_split_key(
            task_histogram, bounds, workspace.params[0], workspace.score_split, chunk
        )
    scratch[0, thread] = split_key
    cuda.syncthreads()
    if has_task and chunk_index == 0:
        candidate = workspace.candidates[task_index * n_features + feature]
        candidate.split_key = 0
        for other in range(is_sibling, cuda.blockDim.y, 2):
            split_key = max(split_key, scratch[0, other * n_lanes + lane])
        if split_key:
            write_split_info(candidate, feature, split_key, task_histogram)
            center_split(candidate, task_histogram)


def select_best_splits(workspace: DeviceWorkspace) -> None:
    """Write each split task's best candidate to `results`, with one block for each task."""
    start, n_features = cuda.blockIdx.x * len(workspace.features), len(workspace.features)
    best = start + _find_best_feature(workspace.candidates[start : start + n_features])
    _write_result(workspace, best)


def evaluate_symmetric_features(
    workspace: DeviceWorkspace, dataset: DeviceDataset, n_split_tasks: int
) -> None:
    """Like `find_symmetric_split_key`, with a block per feature and a thread per threshold.

    The nodes' gains are added in the same order as on the CPU.
    """
    scan_buffer = cuda.shared.array(SCAN_BUFFER_SIZE, np.int64)
    gains = cuda.shared.array((2, MAX_BINS), np.float64)  # Indexed by `missing_left`, then bin.
    feature, thread, params = cuda.blockIdx.x, cuda.threadIdx.x, workspace.params[0]
    column = get_histogram_column(workspace, dataset, feature)
    feature_info = workspace.features[feature]
    sort_state = workspace.sort_states[feature * SORT_STATE_SIZE :]
    n_thresholds = column[2] // 2 - 1 if workspace.feature_mask[feature] else 0
    if n_thresholds and feature_info.is_categorical:
        total_hessian_count = 0
        for index in range(n_split_tasks):
            histogram = _get_histogram(column, workspace.split_tasks[index])
            accumulate_category_stats(sort_state, histogram, params, index > 0)
            total_hessian_count += histogram[len(histogram) - 3]
        n_thresholds = sort_categories(sort_state, n_thresholds, total_hessian_count, params)
    for bin in range(thread, n_thresholds, cuda.blockDim.x):
        gains[0, bin] = gains[1, bin] = 0.0
    for index in range(n_split_tasks if n_thresholds else 0):
        task = workspace.split_tasks[index]
        histogram = _get_histogram(column, task)
        bounds = feature_info.monotonic_cst, task.lower_bound, task.upper_bound
        # CUDA 13.0's compiler does not terminate if one variable can be either of these arrays.
        if feature_info.is_categorical:
            _add_gains(
                workspace, build_sorted_histogram(sort_state, histogram, scan_buffer), bounds, gains
            )
        else:
            _add_gains(workspace, histogram, bounds, gains)
    split_key = 0
    for bin in range(thread, n_thresholds, cuda.blockDim.x):
        for missing_left in range(2):
            if gains[missing_left, bin] > 0:
                split_key = max(
                    split_key, encode_split_key(gains[missing_left, bin], bin, missing_left)
                )
    split_key = reduce_max_split_key(split_key)
    if thread == 0:
        workspace.candidates[feature].split_key = split_key


def select_symmetric_split(workspace: DeviceWorkspace, dataset: DeviceDataset) -> None:
    """Like `write_symmetric_splits`, with one block for each split task.

    `candidates` has each feature's split key, followed by each task's SPLIT_INFO.
    """
    scan_buffer = cuda.shared.array(SCAN_BUFFER_SIZE, np.int64)
    n_features, task_index = len(workspace.features), cuda.blockIdx.x
    feature = _find_best_feature(workspace.candidates[:n_features])
    split_key = workspace.candidates[feature].split_key
    split = workspace.candidates[n_features + task_index]
    column = get_histogram_column(workspace, dataset, feature)
    histogram = _get_histogram(column, workspace.split_tasks[task_index])
    if split_key and workspace.features[feature].is_categorical:
        sort_state = workspace.sort_states[feature * SORT_STATE_SIZE :]
        ordered = build_sorted_histogram(sort_state, histogram, scan_buffer)
        if cuda.threadIdx.x == 0:
            write_split_info(split, feature, split_key, ordered)
        write_bitset(split, sort_state, workspace.params[0])
    elif cuda.threadIdx.x == 0:
        split.split_key = 0
        if split_key:
            write_split_info(split, feature, split_key, histogram)
    cuda.syncthreads()
    _write_result(workspace, n_features + task_index)


def _find_best_feature(candidates: Array) -> int:
    """Each thread scans a contiguous range, so that the first feature wins a tie, as on the CPU."""
    best_by_thread = cuda.shared.array(MAX_BLOCK_SIZE, np.int64)
    thread, n_features = cuda.threadIdx.x, len(candidates)
    best = thread * n_features // cuda.blockDim.x
    for feature in range(best, (thread + 1) * n_features // cuda.blockDim.x):
        if has_higher_score(candidates[feature].split_key, candidates[best].split_key):
            best = feature
    best_by_thread[thread] = best
    stride = 1
    while stride < cuda.blockDim.x:
        cuda.syncthreads()
        if thread % (2 * stride) == 0:
            other = best_by_thread[thread + stride]
            if has_higher_score(candidates[other].split_key, candidates[best].split_key):
                best = best_by_thread[thread] = other
        stride *= 2
    cuda.syncthreads()
    return best_by_thread[0]


def _write_result(workspace: DeviceWorkspace, candidate_index: int) -> None:
    """Copy `candidates[candidate_index]` to the host, as the result of split task `blockIdx.x`."""
    result = workspace.results[cuda.blockIdx.x * SPLIT_INFO_WORDS :]
    for word in range(cuda.threadIdx.x, SPLIT_INFO_WORDS, cuda.blockDim.x):
        result[word] = workspace.candidates_int64[candidate_index * SPLIT_INFO_WORDS + word]


def _get_histogram(column: HistogramColumn, split_task: Record) -> Integers:
    pool, slot_stride, length = column
    return pool[split_task.slot * slot_stride :][:length]


def _add_gains(
    workspace: DeviceWorkspace, histogram: Integers, bounds: LeafBounds, gains: Array
) -> None:
    """Add one node's gain at each of this thread's thresholds to `gains`."""
    parent = histogram[len(histogram) - 2], histogram[len(histogram) - 1]
    missing_gradient, missing_hessian_count = get_missing_sums(histogram)
    for bin in range(cuda.threadIdx.x, len(histogram) // 2 - 1, cuda.blockDim.x):
        gradient, hessian_count = histogram[2 * bin], histogram[2 * bin + 1]
        gain = _compute_gain(workspace, (gradient, hessian_count), parent, bounds)
        gains[0, bin] += gain
        if missing_hessian_count:
            left = gradient + missing_gradient, hessian_count + missing_hessian_count
            gain = _compute_gain(workspace, left, parent, bounds)
        gains[1, bin] += gain


def _compute_gain(
    workspace: DeviceWorkspace, left: NodeSums, parent: NodeSums, bounds: LeafBounds
) -> float:
    """Return the split's gain, or 0 if it is negative or either child is invalid."""
    params = workspace.params[0]
    if not (is_valid_leaf(left[1], params) and is_valid_leaf(parent[1] - left[1], params)):
        return 0.0
    score = workspace.score_split(left, parent, bounds, params)
    gain = score - evaluate_leaf(parent, bounds, params)[1]
    return gain if gain > 0 else 0.0
