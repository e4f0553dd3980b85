"""Row partitioning, and splits packed in one int64 so that a row needs one load for each node.

From the lowest bit, a packed split has the start and length of the range of bins that go right, two
flags, the feature, and the left child. The right child follows the left.
"""

import numpy as np
from numba import cuda

from briskboost.engines.cuda.workspace import (
    DeviceDataset,
    DeviceWorkspace,
    find_job,
    is_single_chunk,
)
from briskboost.engines.protocol import get_right_bin_range, is_in_bin_range, is_right_bin
from briskboost.jit.decorators import jitable
from briskboost.utils.dtypes import Array, Record

_BIN_BITS = 9
_BIN_MASK = (1 << _BIN_BITS) - 1
_CATEGORICAL_FLAG = 1 << 2 * _BIN_BITS
LEAF_FLAG = 2 * _CATEGORICAL_FLAG
"""Set if the children are leaf indices in the finished tree."""
_FEATURE_SHIFT = LEAF_FLAG.bit_length()

PARTITION_CHUNK_ROWS = 4096
_ROWS_PER_THREAD = 16  # Their loads overlap, and one atomic reserves the output for all of them.
_WARP_SIZE = 32
_COUNT_BITS = 16  # A block's counter has the number of right rows above the number of left rows.


@jitable
def pack_split(partition_task: Record, n_bins: int, feature_bits: int) -> int:
    """There are under 2 * n_rows nodes, so 64 bits suffice for any dataset that fits on a GPU."""
    packed = partition_task.left * (1 << feature_bits + _FEATURE_SHIFT)
    if partition_task.left == partition_task.right:
        return packed
    packed += partition_task.feature * (1 << _FEATURE_SHIFT)
    if partition_task.is_categorical:
        return packed + _CATEGORICAL_FLAG + n_bins
    start, length = get_right_bin_range(partition_task, n_bins)
    return packed + (length << _BIN_BITS) + start


def unpack_feature(packed_split: int, feature_bits: int) -> np.uint32:
    return np.uint32((packed_split >> _FEATURE_SHIFT) & ((1 << feature_bits) - 1))


def unpack_left_child(packed_split: int, feature_bits: int) -> int:
    return packed_split >> (_FEATURE_SHIFT + feature_bits)


def is_right_of_split(packed_split: int, bin: int, partition_tasks: Array, index: int) -> bool:
    """A bitset does not fit in `packed_split`, so it is read from `partition_tasks[index]`."""
    if packed_split & _CATEGORICAL_FLAG:
        return is_right_bin(partition_tasks[index], bin, packed_split & _BIN_MASK)
    return is_in_bin_range(bin, (packed_split & _BIN_MASK, (packed_split >> _BIN_BITS) & _BIN_MASK))


def partition_rows_and_clear_slots(
    workspace: DeviceWorkspace,
    dataset: DeviceDataset,
    n_partition_tasks: int,
    n_partition_chunks: int,
    histogram_chunk_rows: int,
    blocks_per_slot: int,
) -> None:
    """One block for each partition chunk, then `blocks_per_slot` for each histogram job."""
    block = cuda.blockIdx.x - n_partition_chunks
    if block < 0:
        _partition_chunk(workspace, dataset, n_partition_tasks)
        return
    job = workspace.jobs[n_partition_tasks + block // blocks_per_slot]
    slot_size = 2 * workspace.max_feature_bins * len(workspace.features)
    if not is_single_chunk(job, histogram_chunk_rows):
        slot = workspace.histogram_pool[job.target * slot_size :]
        start = block % blocks_per_slot * cuda.blockDim.x + cuda.threadIdx.x
        for index in range(start, slot_size, blocks_per_slot * cuda.blockDim.x):
            slot[index] = 0


def _partition_chunk(
    workspace: DeviceWorkspace, dataset: DeviceDataset, n_partition_tasks: int
) -> None:
    """Partition the block's chunk in shared memory, then append each side to its child's range.

    Blocks run in any order, so a node's rows are unordered. Integer sums do not depend on order.
    """
    partitioned = cuda.shared.array(PARTITION_CHUNK_ROWS, np.uint32)
    is_right_by_bin = cuda.shared.array(256, np.uint8)
    counters = cuda.shared.array(3, np.uint32)  # The block's counter, then its two output offsets.
    job_index = find_job(workspace.jobs[:n_partition_tasks], cuda.blockIdx.x)
    thread = cuda.threadIdx.x
    job = workspace.jobs[job_index]
    chunk_start = (cuda.blockIdx.x - job.first_chunk) * PARTITION_CHUNK_ROWS
    n_rows = min(PARTITION_CHUNK_ROWS, job.n_rows - chunk_start)
    source = dataset.row_indices[job.source + chunk_start :]
    feature = np.int64(unpack_feature(job.packed_split, dataset.feature_bits))
    column = dataset.bins_by_feature[feature * dataset.n_training_rows :]
    for bin in range(thread, workspace.max_feature_bins, cuda.blockDim.x):
        is_right_by_bin[bin] = is_right_of_split(
            job.packed_split, bin, workspace.partition_tasks, job_index
        )
    if thread == 0:
        counters[0] = 0
    cuda.syncthreads()

    # Indices are uint32: in 64 bits, their arithmetic would cost more than the memory accesses.
    thread_rows, last = cuda.local.array(_ROWS_PER_THREAD, np.uint32), np.uint32(n_rows - 1)
    for group in range(thread, PARTITION_CHUNK_ROWS // _ROWS_PER_THREAD, cuda.blockDim.x):
        start = np.uint32((group & -_WARP_SIZE) * _ROWS_PER_THREAD + (group & (_WARP_SIZE - 1)))
        if start > last:
            continue
        for k in range(_ROWS_PER_THREAD):
            thread_rows[k] = source[min(np.uint32(start + k * _WARP_SIZE), last)]
        right_mask = np.int64(0)
        for k in range(_ROWS_PER_THREAD):
            right_mask |= np.int64(is_right_by_bin[column[thread_rows[k]]]) << k
        n_valid = min(int(np.int64(last - start)) // _WARP_SIZE + 1, _ROWS_PER_THREAD)
        n_right = cuda.popc(np.uint32(right_mask & ((1 << n_valid) - 1)))
        offsets = cuda.atomic.add(
            counters, 0, np.uint32((n_right << _COUNT_BITS) + n_valid - n_right)
        )
        left, right = np.uint32(np.uint16(offsets)), np.uint32(last - (offsets >> _COUNT_BITS))
        for k in range(_ROWS_PER_THREAD):
            is_right = np.uint32((right_mask >> k) & 1)
            if k < n_valid:
                partitioned[cuda.selp(is_right > 0, right, left)] = thread_rows[k]
            left, right = np.uint32(left + 1 - is_right), np.uint32(right - is_right)
    cuda.syncthreads()

    n_left = np.int64(np.uint16(counters[0]))
    if thread < 2:
        n_child_rows = n_rows - n_left if thread else n_left
        counters[1 + thread] = cuda.atomic.add(
            workspace.partition_counters, 2 * job_index + thread, n_child_rows
        )
    cuda.syncthreads()
    target = dataset.row_indices[job.target :]
    left, right = counters[1], np.uint32(job.left_count + np.int64(counters[2]) + n_rows - 1)
    for i in range(thread, n_rows, cuda.blockDim.x):
        index = np.uint32(i)
        target[np.uint32(left + index if index < np.uint32(n_left) else right - index)] = (
            partitioned[index]
        )
