"""Divides a batch's tasks into chunks of rows on the host, so that one launch runs all of them.

Each split has its left child's row count, so the host tracks all row ranges without a transfer.
"""

from dataclasses import dataclass

import numpy as np

from briskboost.engines.cuda.partition import LEAF_FLAG, PARTITION_CHUNK_ROWS, pack_split
from briskboost.engines.protocol import NONE, SplitBatch
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Integers, Record, make_record_dtype

MAX_HISTOGRAM_CHUNK_ROWS = 1 << 15
_MIN_HISTOGRAM_CHUNK_ROWS = 1024

NODE_RANGE = make_record_dtype(start=np.int64, n_rows=np.int64)


@dataclass(frozen=True)
class ChunkScheduler(Struct):
    """The host's record of the current tree, and the jobs of the current batch."""

    n_training_rows: int
    chunks_per_wave: int
    """The number of histogram chunks that occupy all multiprocessors."""
    first_scratch_slot: int
    """Slots from this index hold the histograms that are not cached."""
    bin_offsets: Integers
    feature_bits: int
    node_ranges: Array
    packed_splits: Integers
    partition_tasks: Array
    """Indexed by node, as are `node_ranges` and `packed_splits`."""
    jobs: Array
    """The partition jobs, then the histogram jobs."""


@kernel
def schedule_jobs(scheduler: ChunkScheduler, batch: SplitBatch) -> tuple[int, int, int]:
    """Fill `jobs`. Return `(n_partition_chunks, n_histogram_chunks, histogram_chunk_rows)`."""
    counts, ranges = batch.task_counts[0], scheduler.node_ranges
    n_partition_chunks = n_histogram_chunks = n_histogram_rows = 0
    for index in range(counts.n_partition_tasks):
        task, job = batch.partition_tasks[index], scheduler.jobs[index]
        job.packed_split, job.left_count = _record_split(scheduler, task), task.left_count
        parent, left, right = ranges[task.node], ranges[task.left], ranges[task.right]
        left.start, left.n_rows = parent.start, task.left_count
        right.start, right.n_rows = parent.start + left.n_rows, parent.n_rows - left.n_rows
        n_partition_chunks = _assign_chunks(
            scheduler, job, task.node, task.depth, n_partition_chunks, PARTITION_CHUNK_ROWS
        )
        job.target = parent.start + (1 - task.depth % 2) * scheduler.n_training_rows
    for index in range(counts.n_histogram_tasks):
        n_histogram_rows += ranges[batch.histogram_tasks[index].node].n_rows
    # Each node's last chunk is half empty on average, and one extra chunk costs an extra wave.
    n_waves = n_histogram_rows // (scheduler.chunks_per_wave * MAX_HISTOGRAM_CHUNK_ROWS) + 1
    n_full_chunks = max(
        n_waves * scheduler.chunks_per_wave - counts.n_histogram_tasks * 2 // 3,
        scheduler.chunks_per_wave // 2 + 1,
    )
    chunk_rows = max(n_histogram_rows // n_full_chunks + 1, _MIN_HISTOGRAM_CHUNK_ROWS)
    chunk_rows = min(chunk_rows, MAX_HISTOGRAM_CHUNK_ROWS)
    for index in range(counts.n_histogram_tasks):
        task, job = batch.histogram_tasks[index], scheduler.jobs[counts.n_partition_tasks + index]
        n_histogram_chunks = _assign_chunks(
            scheduler, job, task.node, task.depth, n_histogram_chunks, chunk_rows
        )
        job.target = scheduler.first_scratch_slot + index if task.slot == NONE else task.slot
        job.split_task, job.sibling_split_task = task.split_task, task.sibling_split_task
        job.sibling_slot = task.sibling_slot
    return n_partition_chunks, n_histogram_chunks, chunk_rows


@kernel
def record_final_splits(scheduler: ChunkScheduler, batch: SplitBatch) -> int:
    """Complete `packed_splits` with a tree's last partition tasks, and return the number in use."""
    n_splits = 0
    for index in range(batch.task_counts[0].n_partition_tasks):
        task = batch.partition_tasks[index]
        scheduler.packed_splits[task.node] = _record_split(scheduler, task) | LEAF_FLAG
        n_splits = max(n_splits, task.node + 1)
    return n_splits


@jitable
def _record_split(scheduler: ChunkScheduler, task: Record) -> int:
    """Store a PARTITION_TASK and its packed split at the task's node, and return the latter."""
    n_bins = scheduler.bin_offsets[task.feature + 1] - scheduler.bin_offsets[task.feature]
    scheduler.partition_tasks[task.node] = task
    scheduler.packed_splits[task.node] = pack_split(task, n_bins, scheduler.feature_bits)
    return scheduler.packed_splits[task.node]


@jitable
def _assign_chunks(
    scheduler: ChunkScheduler, job: Record, node: int, depth: int, first_chunk: int, chunk_rows: int
) -> int:
    """Give `job` the rows of `node` and chunks from `first_chunk`. Return the next free chunk."""
    node_range = scheduler.node_ranges[node]
    job.first_chunk, job.n_rows = first_chunk, node_range.n_rows
    job.source = node_range.start + depth % 2 * scheduler.n_training_rows
    return first_chunk + (node_range.n_rows + chunk_rows - 1) // chunk_rows
