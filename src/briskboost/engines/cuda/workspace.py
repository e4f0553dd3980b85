"""The device buffers that the training kernels take as arguments.

A slot of the histogram pool has shape (n_bins, 2, n_features). Adjacent threads process adjacent
features, so their accesses are coalesced. One feature's histogram is a strided view, which is
searched by the same code as on the CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from briskboost.engines.splitting.symmetric import HistogramColumn
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Floats, Integers, Record, make_record_dtype

ROW_ALIGNMENT = 32
"""Each row of bins is padded to a multiple of this many bytes."""
N_PARTIAL_RESULTS = 3

# A partition task or a histogram task, with its range of `row_indices` and its first chunk.
JOB = make_record_dtype(
    first_chunk=np.int64,
    source=np.int64,  # The offset of the node's rows in `row_indices`.
    n_rows=np.int64,
    target=np.int64,  # The offset of the partitioned rows, or the slot of the histogram.
    packed_split=np.int64,  # The remaining fields are from the task, to save a second transfer.
    left_count=np.int32,
    split_task=np.int32,
    sibling_slot=np.int32,
    sibling_split_task=np.int32,
)


@dataclass(frozen=True)
class DeviceDataset(Struct):
    """The per-row arrays, and the tree that assigns the rows to leaves."""

    n_training_rows: int
    n_rows: int
    bins: Array
    """Shape (n_rows, row_stride)."""
    row_stride: int
    bins_by_feature: Array
    """Shape (n_features, n_training_rows), because a partition reads one feature of many rows."""
    bin_offsets: Integers
    gradient_pairs: Array
    """Shape (n_training_rows, 2), float32: gradient and hessian, or zeros for an out-of-bag row."""
    gradient_pairs_int64: Integers
    """A view of `gradient_pairs`, to load a pair with one instruction."""
    sample_threshold: int
    sample_by_gradient: bool
    row_indices: Array
    """Shape (2, n_training_rows). A partition copies a node's rows from one half to the other."""
    n_sampled: Array
    feature_bits: int
    packed_splits: Integers
    """Each node's split. See `partition.pack_split`."""
    partition_tasks: Array
    """Each node's PARTITION_TASK. Uploaded only if there are categorical features."""
    leaf_indices: Array
    leaf_sums: Integers
    leaf_values: Floats
    partial_results: Floats
    """Shape (N_PARTIAL_RESULTS, n_blocks): each block's sums or maxima, in host memory."""


@dataclass(frozen=True)
class DeviceWorkspace(Struct):
    """The tasks, histograms and results of one `SplitBatch`."""

    score_split: Callable[..., float]
    params: Array
    features: Array
    max_feature_bins: int
    bins_int64: Integers
    """A view of `DeviceDataset.bins`, with eight features in each element."""
    tile_words: int
    """A block's tile of features is this many elements of `bins_int64`: a power of two."""
    has_full_tiles: bool
    """Whether `tile_words` is the maximum, which is then a compile-time constant."""
    n_tiles: int
    jobs: Array
    """The partition jobs, then the histogram jobs."""
    partition_tasks: Array
    """Uploaded only if there are categorical features."""
    partition_counters: Array
    """Shape (n_partition_tasks, 2): the rows written to each child so far. Zero between batches."""
    split_tasks: Array
    feature_mask: Array
    histogram_pool: Integers
    categorical_features: Integers
    sort_states: Integers
    """Shape (n_features, SORT_STATE_SIZE) if any feature is categorical, for symmetric trees."""
    candidates: Array
    """Shape (n_split_tasks + 1, n_features): each feature's best split, as a SPLIT_INFO."""
    candidates_int64: Integers
    results: Integers
    """Each split task's SPLIT_INFO as int64, in host memory."""


def get_bin_count(dataset: DeviceDataset, feature: int) -> int:
    return dataset.bin_offsets[feature + 1] - dataset.bin_offsets[feature]


def get_histogram_column(
    workspace: DeviceWorkspace, dataset: DeviceDataset, feature: int
) -> HistogramColumn:
    length = 2 * get_bin_count(dataset, feature)
    pool = workspace.histogram_pool[feature :: len(workspace.features)]
    return pool, 2 * workspace.max_feature_bins, length


def find_job(jobs: Array, chunk: int) -> int:
    """Return the index of the last job whose `first_chunk` is at most `chunk`."""
    index, n_candidates = 0, len(jobs)
    while n_candidates > 1:
        half = n_candidates >> 1
        index += half * (jobs[index + half].first_chunk <= chunk)  # Multiplying avoids a branch.
        n_candidates -= half
    return index


def is_single_chunk(job: Record, chunk_rows: int) -> bool:
    """Such a histogram job overwrites its slot. Any other adds to it, so it must be cleared."""
    return 0 < job.n_rows <= chunk_rows
