"""Run a `SplitBatch` on a thread pool: partition rows, build histograms and find splits.

A thread's unit of work is one feature block of one histogram task. It accumulates, subtracts and
searches in one pass, while the histograms are in its core's cache. If that would leave threads
idle, as at the root with few features, the largest nodes are first accumulated in row *chunks*. A
unit of work is then a *slice* of a feature block's bundles.

The split search for symmetric trees, and for histograms from cluster workers, is here too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from briskboost.engines.base import Engine
from briskboost.engines.cpu.gain_bound import can_exceed_gain
from briskboost.engines.cpu.histogram import (
    COUNT_LIMIT,
    SAFE_COUNT,
    HistogramBuffers,
    flush_histogram,
)
from briskboost.engines.cpu.partition import IN_BAG, RowPartition, get_node_rows, partition_rows
from briskboost.engines.gradients import PACKED_ROWS
from briskboost.engines.protocol import NONE, SPLIT_INFO, SplitBatch
from briskboost.engines.splitting.categorical import CATEGORY_SCRATCH_SIZE
from briskboost.engines.splitting.gain import decode_score, has_higher_score, is_better_split
from briskboost.engines.splitting.symmetric import (
    HistogramColumn,
    find_symmetric_split_key,
    write_symmetric_splits,
)
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import as_span
from briskboost.jit.structs import Struct
from briskboost.jit.thread_pool import ThreadPool, bind_task, run_tasks
from briskboost.utils.dtypes import (
    Array,
    Floats,
    Integers,
    Record,
    allocate_aligned_int64,
    make_record_dtype,
)

_TASKS_PER_THREAD = 8

# A range of shards of one histogram task, for one feature block.
ROW_CHUNK = make_record_dtype(
    histogram_task=np.int32, feature_block=np.int32, shard_start=np.int32, shard_stop=np.int32
)
# A histogram task's row count, and its chunks per feature block.
WORKLOAD = make_record_dtype(n_rows=np.int64, chunk_start=np.int32, n_chunks=np.int32)


@dataclass(frozen=True)
class SplitFinder(Struct):
    """The histogram pool and the state of the split search. The cluster engine uses it too."""

    thread_pool: ThreadPool
    find_feature_split: Callable[..., None]
    score_split: Callable[..., float]
    params: Array
    features: Array
    bin_offsets: Integers
    max_feature_bins: int
    histogram_pool: Integers
    """Shape (n_slots, n_bins, 2): cumulative histograms. See `splitting.numerical`."""
    scratch: Integers
    """Per thread: CATEGORY_SCRATCH_SIZE int64, then one histogram for a node without a slot."""

    @classmethod
    def allocate(cls, engine: Engine, thread_pool: ThreadPool, n_slots: int) -> "SplitFinder":
        bin_offsets, max_feature_bins = engine.bin_thresholds.bin_offsets, engine.max_feature_bins
        histogram_pool = allocate_aligned_int64(2 * n_slots * int(bin_offsets[-1]), np.empty)
        scratch = allocate_aligned_int64(
            thread_pool.n_threads * (CATEGORY_SCRATCH_SIZE + 2 * max_feature_bins)
        )
        return cls(
            thread_pool=thread_pool,
            find_feature_split=engine.find_feature_split,
            score_split=engine.score_split,
            params=engine.params,
            features=engine.features,
            bin_offsets=bin_offsets,
            max_feature_bins=max_feature_bins,
            histogram_pool=histogram_pool,
            scratch=scratch,
        )


@jitable
def get_thread_scratch(finder: SplitFinder, thread: int) -> Integers:
    return finder.scratch[thread * (CATEGORY_SCRATCH_SIZE + 2 * finder.max_feature_bins) :]


@jitable
def get_histogram(finder: SplitFinder, slot: int, feature: int, thread: int) -> Integers:
    """Return a feature's cumulative histogram in `slot`, or in the thread's scratch if NONE."""
    offsets = finder.bin_offsets
    length = 2 * (offsets[feature + 1] - offsets[feature])
    if slot == NONE:
        return get_thread_scratch(finder, thread)[CATEGORY_SCRATCH_SIZE:][:length]
    start = 2 * (slot * offsets[len(offsets) - 1] + offsets[feature])
    return finder.histogram_pool[start:][:length]


@dataclass(frozen=True)
class HistogramBuilder(Struct):
    """The state of `find_best_splits`."""

    finder: SplitFinder
    partition: RowPartition
    buffers: HistogramBuffers
    gradient_pairs: Array
    """The rows' gradients and hessians."""
    candidates: Array
    """Shape (n_threads, n_split_tasks): the best split that each thread has found."""
    workloads: Array
    chunks: Array

    @classmethod
    def allocate(
        cls, finder: SplitFinder, partition: RowPartition, gradient_pairs: Array, n_split_tasks: int
    ) -> "HistogramBuilder":
        n_threads = finder.thread_pool.n_threads
        n_chunks = _get_max_chunks(partition, n_threads)
        buffers = HistogramBuffers.allocate(
            partition.layout.buffer_size, finder.max_feature_bins, n_threads, n_chunks
        )
        candidates = np.zeros((n_threads, n_split_tasks), SPLIT_INFO)
        workloads, chunks = np.zeros(n_split_tasks, WORKLOAD), np.zeros(n_chunks, ROW_CHUNK)
        return cls(finder, partition, buffers, gradient_pairs, candidates, workloads, chunks)


def _get_max_chunks(partition: RowPartition, n_threads: int) -> int:
    """Bound the result of `_plan_chunks`: no chunk is smaller than half its target size."""
    if partition.n_shards == 1:
        return 0
    max_by_rows = partition.layout.n_feature_blocks * (
        partition.n_training_rows // partition.layout.min_chunk_rows
    )
    return 2 * min(_TASKS_PER_THREAD * n_threads, max_by_rows)


@kernel
def find_best_splits(builder: HistogramBuilder, batch: SplitBatch) -> None:
    """See `Engine.find_splits`."""
    thread_pool, task_counts = builder.finder.thread_pool, batch.task_counts[0]
    run_tasks(
        thread_pool,
        builder.partition.n_shards,
        bind_task(partition_rows, (builder.partition, batch)),
    )
    for thread in range(thread_pool.n_threads):
        for index in range(task_counts.n_split_tasks):
            builder.candidates[thread * len(batch.split_tasks) + index].split_key = 0
    n_chunks = _plan_chunks(builder, batch)
    run_tasks(thread_pool, n_chunks, bind_task(_accumulate_chunk, (builder, batch)))
    n_feature_blocks = builder.partition.layout.n_feature_blocks
    n_slices = (
        max(1, thread_pool.n_threads // max(1, n_feature_blocks * task_counts.n_histogram_tasks))
        if n_chunks
        else 1
    )
    run_tasks(
        thread_pool,
        n_feature_blocks * n_slices * task_counts.n_histogram_tasks,
        bind_task(_process_feature_block, (builder, batch, n_slices)),
    )
    for index in range(task_counts.n_split_tasks):
        best = builder.candidates[index]
        for thread in range(1, thread_pool.n_threads):
            other = builder.candidates[thread * len(batch.split_tasks) + index]
            best = other if is_better_split(other.split_key, other.feature, best) else best
        batch.splits[index] = best


@jitable
def _plan_chunks(builder: HistogramBuilder, batch: SplitBatch) -> int:
    """Divide histogram tasks that are too large for load balancing. Return the chunk count."""
    n_shards = builder.partition.n_shards
    n_feature_blocks = builder.partition.layout.n_feature_blocks
    n_histogram_tasks = batch.task_counts[0].n_histogram_tasks
    total = 0
    for index in range(n_histogram_tasks):
        histogram_task, workload = batch.histogram_tasks[index], builder.workloads[index]
        workload.n_rows = 0
        for shard in range(n_shards):
            node, depth = histogram_task.node, histogram_task.depth
            workload.n_rows += len(get_node_rows(builder.partition, shard, node, depth, IN_BAG))
        total += workload.n_rows
    balanced_rows = (
        total * n_feature_blocks // (_TASKS_PER_THREAD * builder.finder.thread_pool.n_threads) + 1
    )
    chunk_rows = max(builder.partition.layout.min_chunk_rows, balanced_rows)
    n_chunks = 0
    for index in range(n_histogram_tasks):
        workload = builder.workloads[index]
        n_parts = min(n_shards, (workload.n_rows + chunk_rows - 1) // chunk_rows)
        workload.chunk_start, workload.n_chunks = n_chunks, n_parts if n_parts > 1 else 0
        for chunk_index in range(n_feature_blocks * workload.n_chunks):
            chunk, part = builder.chunks[n_chunks], chunk_index % n_parts
            chunk.histogram_task, chunk.feature_block = index, chunk_index // n_parts
            chunk.shard_start = part * n_shards // n_parts
            chunk.shard_stop = (part + 1) * n_shards // n_parts
            n_chunks += 1
    return n_chunks


@jitable
def _get_unpacked_buffer(builder: HistogramBuilder, index: int) -> Integers:
    return builder.buffers.unpacked[2 * builder.buffers.buffer_size * index :]


@jitable
def _get_packed_buffer(builder: HistogramBuilder, thread: int) -> Integers:
    return builder.buffers.packed[builder.buffers.buffer_size * thread :]


@jitable
def _accumulate_shards(
    builder: HistogramBuilder,
    histogram_task: Record,
    feature_block: int,
    start: int,
    stop: int,
    buffer_index: int,
    thread: int,
    entry_width: int,
) -> tuple[int, int]:
    """Accumulate in the unpacked buffer or, if `entry_width` is 1, in the thread's packed one."""
    layout = builder.partition.layout
    unpacked = _get_unpacked_buffer(builder, buffer_index)
    packed = _get_packed_buffer(builder, thread)
    gradient_pairs, params = builder.gradient_pairs, builder.finder.params[0]
    total_gradient = total_hessian_count = 0
    for shard in range(start, stop):
        rows = get_node_rows(
            builder.partition, shard, histogram_task.node, histogram_task.depth, IN_BAG
        )
        flush_counts = SAFE_COUNT, SAFE_COUNT if shard + 1 < stop else 1
        flush_counts = (COUNT_LIMIT, COUNT_LIMIT) if entry_width == 1 else flush_counts
        gradient, hessian_count = layout.accumulate_rows(
            layout, rows, feature_block, unpacked, packed, flush_counts, gradient_pairs, params
        )
        total_gradient += gradient
        total_hessian_count += hessian_count
    return total_gradient, total_hessian_count


@jitable
def _accumulate_chunk(
    index: int, thread: int, builder: HistogramBuilder, batch: SplitBatch
) -> None:
    chunk, buffer_index = builder.chunks[index], builder.finder.thread_pool.n_threads + index
    histogram_task = batch.histogram_tasks[chunk.histogram_task]
    _accumulate_shards(
        builder,
        histogram_task,
        chunk.feature_block,
        chunk.shard_start,
        chunk.shard_stop,
        buffer_index,
        thread,
        2,
    )


@jitable
def _process_feature_block(
    task: int, thread: int, builder: HistogramBuilder, batch: SplitBatch, n_slices: int
) -> None:
    """Build, subtract and search the histograms of one feature block, or of one slice of it."""
    n_histogram_tasks = batch.task_counts[0].n_histogram_tasks
    part, index = task // n_histogram_tasks, task % n_histogram_tasks
    feature_block, slice_index = part // n_slices, part % n_slices
    histogram_task = batch.histogram_tasks[index]
    workload = builder.workloads[index]
    finder = builder.finder
    layout, params = builder.partition.layout, finder.params[0]
    buffer_index, entry_width, totals = thread, 2, (0, 0)
    if workload.n_chunks:
        buffer_index = (
            finder.thread_pool.n_threads + workload.chunk_start + feature_block * workload.n_chunks
        )
    elif slice_index:
        return
    else:
        if layout.use_packing and params.packed_hessian_bits and workload.n_rows <= PACKED_ROWS:
            entry_width = 1
        totals = _accumulate_shards(
            builder,
            histogram_task,
            feature_block,
            0,
            builder.partition.n_shards,
            buffer_index,
            thread,
            entry_width,
        )
        n_slices = 1

    buffer = (
        _get_packed_buffer(builder, thread)
        if entry_width == 1
        else _get_unpacked_buffer(builder, buffer_index)
    )
    scratch = builder.buffers.scratch[thread * builder.buffers.scratch_size :]
    best_splits = builder.candidates[thread * len(batch.split_tasks) :]
    for feature in range(
        layout.feature_offsets[feature_block], layout.feature_offsets[feature_block + 1]
    ):
        if n_slices > 1 and layout.bundle_indices[feature] % n_slices != slice_index:
            continue
        for chunk in range(1, workload.n_chunks):
            layout.merge_buffers(
                layout, feature, _get_unpacked_buffer(builder, buffer_index + chunk), buffer
            )
        histogram = get_histogram(finder, histogram_task.slot, feature, thread)
        sibling = histogram[:0]
        if histogram_task.sibling_slot != NONE:
            sibling = get_histogram(finder, histogram_task.sibling_slot, feature, thread)
        entries = layout.extract_histogram(layout, feature, buffer, entry_width, totals, scratch)
        flush_histogram(entries, entry_width, histogram, sibling, params)
        evaluate_feature(
            finder, batch, histogram_task.split_task, feature, histogram, best_splits, thread
        )
        evaluate_feature(
            finder, batch, histogram_task.sibling_split_task, feature, sibling, best_splits, thread
        )


@jitable
def evaluate_feature(
    finder: SplitFinder,
    batch: SplitBatch,
    task_index: int,
    feature: int,
    histogram: Integers,
    best_splits: Array,
    thread: int,
) -> None:
    """Update `best_splits[task_index]` if `feature` is allowed and has a better split."""
    if task_index == NONE or not batch.feature_mask[task_index * len(finder.features) + feature]:
        return
    best = best_splits[task_index]
    split_task = batch.split_tasks[task_index]
    feature_info = finder.features[feature]
    params = finder.params[0]
    if (
        feature_info.is_categorical
        or split_task.threshold_key
        or can_exceed_gain(decode_score(best.split_key), histogram, params)
    ):
        scratch = get_thread_scratch(finder, thread)
        finder.find_feature_split(
            best, feature, histogram, split_task, feature_info, params, finder.score_split, scratch
        )


@dataclass(frozen=True)
class SymmetricSplitBuffers(Struct):
    gains: Floats
    """Shape (n_threads, max_feature_bins)."""
    split_keys: Integers
    """Each feature's best split key."""

    @classmethod
    def allocate(cls, finder: SplitFinder) -> "SymmetricSplitBuffers":
        gains = np.empty((finder.thread_pool.n_threads, finder.max_feature_bins))
        return cls(gains, np.empty(len(finder.features), np.int64))


@kernel
def find_symmetric_split(
    finder: SplitFinder, buffers: SymmetricSplitBuffers, batch: SplitBatch
) -> None:
    """Find the best split for all nodes at one depth, in parallel over features."""
    run_tasks(
        finder.thread_pool,
        len(buffers.split_keys),
        bind_task(_evaluate_symmetric_feature, (finder, buffers, batch)),
    )
    best = 0
    for feature in range(len(buffers.split_keys)):
        if has_higher_score(buffers.split_keys[feature], buffers.split_keys[best]):
            best = feature
    split_tasks = batch.split_tasks[: batch.task_counts[0].n_split_tasks]
    scratch = get_thread_scratch(finder, 0)
    column, feature_info = _get_histogram_column(finder, best), finder.features[best]
    write_symmetric_splits(
        column,
        split_tasks,
        feature_info,
        finder.params[0],
        scratch,
        best,
        buffers.split_keys[best],
        batch.splits,
    )


@jitable
def _evaluate_symmetric_feature(
    feature: int,
    thread: int,
    finder: SplitFinder,
    buffers: SymmetricSplitBuffers,
    batch: SplitBatch,
) -> None:
    buffers.split_keys[feature] = 0
    if batch.feature_mask[feature]:
        split_tasks = batch.split_tasks[: batch.task_counts[0].n_split_tasks]
        gains = buffers.gains[thread * finder.max_feature_bins :]
        column, feature_info = _get_histogram_column(finder, feature), finder.features[feature]
        buffers.split_keys[feature] = find_symmetric_split_key(
            column,
            split_tasks,
            feature_info,
            finder.params[0],
            finder.score_split,
            get_thread_scratch(finder, thread),
            gains,
        )


@jitable
def _get_histogram_column(finder: SplitFinder, feature: int) -> HistogramColumn:
    offsets = finder.bin_offsets
    length = 2 * (offsets[feature + 1] - offsets[feature])
    return finder.histogram_pool[2 * offsets[feature] :], 2 * offsets[len(offsets) - 1], length


@kernel
def evaluate_histograms(
    finder: SplitFinder, batch: SplitBatch, received: Integers, start: int, n_tasks: int
) -> None:
    """Cache and search the cumulative histograms in `received`.

    They are the results of `n_tasks` histogram tasks, beginning with task `start`.
    """
    n_features, remaining = len(finder.features), as_span(received)
    for index in range(start, start + n_tasks):
        histogram_task = batch.histogram_tasks[index]
        for task_index in (histogram_task.split_task, histogram_task.sibling_split_task):
            if task_index != NONE:
                batch.splits[task_index].split_key = 0
        for feature in range(n_features):
            histogram = get_histogram(finder, histogram_task.slot, feature, 0)
            for position in range(len(histogram)):
                histogram[position] = remaining[position]
            remaining = remaining[len(histogram) :]
            evaluate_feature(
                finder, batch, histogram_task.split_task, feature, histogram, batch.splits, 0
            )
            if histogram_task.sibling_slot != NONE:
                sibling = get_histogram(finder, histogram_task.sibling_slot, feature, 0)
                for position in range(len(histogram)):
                    sibling[position] -= histogram[position]
                evaluate_feature(
                    finder,
                    batch,
                    histogram_task.sibling_split_task,
                    feature,
                    sibling,
                    batch.splits,
                    0,
                )
