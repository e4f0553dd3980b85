"""The partition of the rows among the nodes of a tree.

Each thread has a shard of the rows, and each shard has two lists of row indices: the *in-bag* rows,
to which the tree is fitted, and the *out-of-bag* rows (unsampled and validation rows), which only
need to be assigned to leaves. A node's rows are one range of each list.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from briskboost.binning.thresholds import BinThresholds
from briskboost.engines.cpu.histogram_intrinsics import PREFETCH_DISTANCE
from briskboost.engines.protocol import (
    SplitBatch,
    get_right_bin_range,
    is_in_bin_range,
    is_right_bin,
)
from briskboost.jit.decorators import jitable
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Integers, Record, make_record_dtype

BLOCK_ROWS = 256
"""Shards start at multiples of this, so per-block float sums do not depend on the thread count."""

IN_BAG, OUT_OF_BAG = 0, 1
ROW_RANGE = make_record_dtype(start=np.uint32, stop=np.uint32)
SplitCondition = tuple[Array, tuple[int, int], bool, Array]
"""`(column, right_bin_range, is_categorical, right_categories)` of a partition task."""


@dataclass(frozen=True)
class RowPartition(Struct):
    """The row indices of each shard, grouped by node."""

    n_shards: int
    n_training_rows: int
    n_rows: int
    row_offsets: Integers
    """Shape (2, n_shards + 1): the shards' offsets in the training, then the validation rows."""
    n_nodes: int
    ranges: Array
    """Shape (n_shards, n_nodes, 2): each node's in-bag and out-of-bag range of `order`."""
    order: Array
    """Shape (2, n_rows), padded. A split copies a node's row indices to the other half."""
    layout: Any
    """The bins: a `DenseLayout` or a `SparseLayout`."""
    bin_offsets: Integers
    has_categorical: bool
    right_categories: Array
    """Shape (n_shards, 256): which categories go right in the current partition task."""

    @classmethod
    def allocate(
        cls,
        layout: Any,
        bin_thresholds: BinThresholds,
        n_training_rows: int,
        n_rows: int,
        n_shards: int,
        n_nodes: int,
    ) -> "RowPartition":
        validation = n_training_rows + compute_shard_offsets(n_rows - n_training_rows, n_shards)
        row_offsets = np.array([compute_shard_offsets(n_training_rows, n_shards), validation])
        ranges = np.empty((n_shards, n_nodes, 2), ROW_RANGE)
        order = np.empty(2 * n_rows + PREFETCH_DISTANCE, np.uint32)
        return cls(
            n_shards=n_shards,
            n_training_rows=n_training_rows,
            n_rows=n_rows,
            row_offsets=row_offsets,
            n_nodes=n_nodes,
            ranges=ranges,
            order=order,
            layout=layout,
            bin_offsets=bin_thresholds.bin_offsets,
            has_categorical=bool(bin_thresholds.is_categorical.any()),
            right_categories=np.zeros((n_shards, 256), np.uint8),
        )


def compute_shard_offsets(n_rows: int, n_shards: int) -> Integers:
    """Return the `n_shards + 1` offsets that divide `n_rows` evenly, in whole blocks."""
    n_blocks = -(-n_rows // BLOCK_ROWS)
    return np.minimum(np.arange(n_shards + 1) * n_blocks // n_shards * BLOCK_ROWS, n_rows)


@jitable
def get_shard_range(partition: RowPartition, shard: int, validation: int) -> tuple[int, int]:
    """Return the range of the shard's training rows (`validation=0`) or validation rows (1)."""
    index = validation * (partition.n_shards + 1) + shard
    return partition.row_offsets[index], partition.row_offsets[index + 1]


@jitable
def get_node_range(partition: RowPartition, shard: int, node: int, bag: int) -> Record:
    return partition.ranges[(shard * partition.n_nodes + node) * 2 + bag]


@jitable
def get_node_rows(partition: RowPartition, shard: int, node: int, depth: int, bag: int) -> Array:
    """Return a node's row indices in one shard. `bag` is IN_BAG or OUT_OF_BAG."""
    node_range = get_node_range(partition, shard, node, bag)
    return partition.order[(depth & 1) * partition.n_rows :][node_range.start : node_range.stop]


@jitable(inline=True)
def get_split_condition(
    partition: RowPartition, shard: int, partition_task: Record, rows: Array
) -> SplitCondition:
    n_bins = (
        partition.bin_offsets[partition_task.feature + 1]
        - partition.bin_offsets[partition_task.feature]
    )
    start, stop = get_shard_range(partition, shard, 0)
    validation_start, validation_stop = get_shard_range(partition, shard, 1)
    shard_ranges = start, stop, validation_start, validation_stop
    column = partition.layout.get_column(
        partition.layout, partition_task.feature, rows, shard_ranges
    )
    right_categories = partition.right_categories[256 * shard :]
    is_categorical = partition.has_categorical and partition_task.is_categorical > 0
    if is_categorical:
        for bin in range(n_bins):
            right_categories[bin] = is_right_bin(partition_task, bin, n_bins)
    return column, get_right_bin_range(partition_task, n_bins), is_categorical, right_categories


@jitable(inline=True)
def is_right_row(condition: SplitCondition, row: int) -> bool:
    column, right_bin_range, is_categorical, right_categories = condition
    return (
        right_categories[column[row]] > 0
        if is_categorical
        else is_in_bin_range(column[row], right_bin_range)
    )


@jitable
def partition_rows(shard: int, thread: int, partition: RowPartition, batch: SplitBatch) -> None:
    """Run the batch's partition tasks on one shard."""
    for index in range(2 * batch.task_counts[0].n_partition_tasks):
        partition_task, bag = batch.partition_tasks[index >> 1], index & 1
        rows = get_node_rows(partition, shard, partition_task.node, partition_task.depth, bag)
        destination = get_node_rows(
            partition, shard, partition_task.node, partition_task.depth + 1, bag
        )
        condition = get_split_condition(partition, shard, partition_task, rows)
        # Left rows fill from the front and right rows from the back. Writing each row to both ends
        # of the gap between them avoids an unpredictable branch.
        front = 0
        for gap in range(len(rows) - 1, -1, -1):
            row = rows[gap]
            right = is_right_row(condition, row)
            destination[front] = destination[front + gap] = row
            front += not right
        parent = get_node_range(partition, shard, partition_task.node, bag)
        left_range = get_node_range(partition, shard, partition_task.left, bag)
        right_range = get_node_range(partition, shard, partition_task.right, bag)
        left_range.start = parent.start
        left_range.stop = right_range.start = parent.start + front
        right_range.stop = parent.stop
