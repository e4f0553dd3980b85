"""The tasks that the tree grower sends to an engine, and their results.

They are small record arrays whose size depends on the tree, not on the number of rows, so they can
be sent unchanged to a GPU or to another machine.
"""

from dataclasses import dataclass

import numpy as np

from briskboost.jit.decorators import jitable
from briskboost.jit.structs import Struct
from briskboost.model.ensemble import BITSET_WORDS, is_in_bitset
from briskboost.utils.dtypes import Array, Integers, Record, make_record_dtype

_BITSET = np.int64, BITSET_WORDS

NONE = -1
"""Sentinel for an absent node, slot, split task or feature."""

# `monotonic_cst` is 1 (increasing), -1 (decreasing) or 0 (unconstrained).
FEATURE_INFO = make_record_dtype(is_categorical=np.int64, monotonic_cst=np.int64)

# Partition a node's rows between the nodes `left` and `right`.
PARTITION_TASK = make_record_dtype(
    node=np.int32,
    depth=np.int32,
    feature=np.int32,
    bin=np.int32,  # Bins up to and including this one go left.
    missing_left=np.int32,
    left=np.int32,
    right=np.int32,
    left_count=np.int32,  # Number of in-bag rows that go left.
    is_categorical=np.int32,  # If set, `bitset` is used instead of `bin`.
    bitset=_BITSET,
)


@jitable
def get_right_bin_range(partition_task: Record, n_bins: int) -> tuple[int, int]:
    """Return `(start, length)` of the bins that go right.

    They are contiguous because the missing-value bin is the last one.
    """
    return partition_task.bin + 1, n_bins - partition_task.missing_left - partition_task.bin - 1


@jitable
def is_in_bin_range(bin: int, bin_range: tuple[int, int]) -> bool:
    start, length = bin_range
    return np.uint64(bin - start) < np.uint64(length)  # One comparison tests both ends.


@jitable
def is_right_bin(partition_task: Record, bin: int, n_bins: int) -> bool:
    """Return whether `partition_task` sends `bin` to the right child."""
    if not partition_task.is_categorical:
        return is_in_bin_range(bin, get_right_bin_range(partition_task, n_bins))
    return (
        not partition_task.missing_left
        if bin == n_bins - 1
        else is_in_bitset(partition_task.bitset, bin)
    )


# Build a node's histogram from its rows, and its sibling's by subtraction from the parent's. A slot
# is an index into the engine's histogram pool. With slot NONE, the histogram is not cached.
HISTOGRAM_TASK = make_record_dtype(
    node=np.int32,
    depth=np.int32,
    slot=np.int32,
    split_task=np.int32,
    sibling_slot=np.int32,  # Initially the parent's histogram. NONE if there is no sibling.
    sibling_split_task=np.int32,
)

# Find a node's best split. Its ancestors' monotonic constraints may bound the leaf values.
SPLIT_TASK = make_record_dtype(
    node=np.int32,
    slot=np.int32,
    lower_bound=np.float64,
    upper_bound=np.float64,
    threshold_key=np.int64,  # If nonzero, the key that draws one random threshold per feature.
)

# The result of a split task.
SPLIT_INFO = make_record_dtype(
    split_key=np.int64,  # 0 if there is no valid split. See `gain.encode_split_key`.
    feature=np.int32,
    bin=np.int32,
    missing_left=np.int32,  # NONE if the node has no missing values to learn a side from.
    gradient=np.int64,  # Quantized sums of the node, then of its left child. See `gradients`.
    hessian_count=np.int64,
    left_gradient=np.int64,
    left_hessian_count=np.int64,
    bitset=_BITSET,
)

TASK_COUNTS = make_record_dtype(
    n_partition_tasks=np.int64, n_histogram_tasks=np.int64, n_split_tasks=np.int64
)


@dataclass(frozen=True)
class SplitBatch(Struct):
    """The tasks and results of one engine call. `task_counts[0]` says how many are in use."""

    task_counts: Array
    partition_tasks: Array
    histogram_tasks: Array
    split_tasks: Array
    splits: Array
    feature_mask: Array
    """Shape (n_split_tasks, n_features): 1 where a split task may use the feature."""
    leaf_sums: Integers
    """Shape (n_nodes, 2): quantized gradient and hessian sums."""

    @classmethod
    def allocate(cls, buffer_sizes: "BufferSizes", n_features: int) -> "SplitBatch":
        return cls(
            task_counts=np.zeros(1, TASK_COUNTS),
            partition_tasks=np.zeros(buffer_sizes.n_nodes, PARTITION_TASK),
            histogram_tasks=np.zeros(buffer_sizes.n_split_tasks, HISTOGRAM_TASK),
            split_tasks=np.zeros(buffer_sizes.n_split_tasks, SPLIT_TASK),
            splits=np.zeros(buffer_sizes.n_split_tasks, SPLIT_INFO),
            feature_mask=np.ones((buffer_sizes.n_split_tasks, n_features), np.uint8),
            leaf_sums=np.zeros((2 * buffer_sizes.n_leaves, 2), np.int64),
        )

    def set_tasks(
        self, partition_tasks: Array, histogram_tasks: Array | None = None
    ) -> "SplitBatch":
        """Replace the tasks with these and no split tasks, and return `self`."""
        histogram_tasks = self.histogram_tasks[:0] if histogram_tasks is None else histogram_tasks
        self.task_counts[0] = len(partition_tasks), len(histogram_tasks), 0
        self.partition_tasks[: len(partition_tasks)] = partition_tasks
        self.histogram_tasks[: len(histogram_tasks)] = histogram_tasks
        return self


@dataclass(frozen=True)
class BufferSizes:
    """Upper bounds on what the tree grower requests from an engine."""

    n_leaves: int
    n_nodes: int
    n_slots: int
    n_split_tasks: int


@dataclass(frozen=True)
class SplitParams:
    """Regularization and sampling parameters that determine the splits and leaf values."""

    newton: bool
    min_samples_leaf: int
    l1: float
    l2: float
    min_split_gain: float
    weight_unit: float
    """The typical sample weight, which is the unit of the regularization parameters."""
    subsample: float = 1.0
    sample_by_gradient: bool = False
    line_search: bool = False
    """Whether to minimize each leaf's loss by line search instead of taking one Newton step."""
    weights_are_counts: bool = False
    """Whether the weights are frequencies: a row of weight w is w independent observations."""
    monotonic_cst: Integers | None = None
    """Each feature's monotonic constraint. See `FEATURE_INFO`."""
