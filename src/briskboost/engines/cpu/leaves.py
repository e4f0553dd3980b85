"""The CPU kernels that finish a tree: leaf assignment, sums, quantiles and prediction updates.

For a leaf's weighted quantile, a coarse histogram of its residuals identifies the buckets that
contain the quantile. Only the rows in those buckets are grouped by leaf and searched. The result
does not depend on the buckets.
"""

from dataclasses import dataclass

import numpy as np

from briskboost.engines.cpu.gradients import GradientBuffers
from briskboost.engines.cpu.histogram_intrinsics import add_rounded_pair
from briskboost.engines.cpu.partition import (
    RowPartition,
    get_node_rows,
    get_shard_range,
    get_split_condition,
    is_right_row,
)
from briskboost.engines.gradients import QUANTILE_TOLERANCE, LossContext
from briskboost.engines.protocol import SplitBatch
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.math import float_from_bits, float_to_bits, hash_with_key, round_to_int
from briskboost.jit.structs import Struct
from briskboost.jit.thread_pool import ThreadPool, bind_task, run_tasks
from briskboost.utils.dtypes import Array, Floats, Integers, make_record_dtype

N_BANKS = 4
"""Copies of each leaf's sums, used round-robin so that consecutive additions are independent."""

_MAX_BUCKETS, _ROWS_PER_BUCKET = 64, 4
_BUCKET_RANGE = 10  # In typical residuals. The outer buckets take values beyond it.
_SCALE_SAMPLE_ROWS = 64
_NODE_WEIGHTS = make_record_dtype(total=np.int64, skipped=np.int64)


@dataclass(frozen=True)
class LeafBuffers(Struct):
    """Each row's leaf, and the leaves' sums and values."""

    row_to_leaf: Array
    sums: Integers
    """Shape (n_shards, n_nodes, N_BANKS, 2)."""
    values: Floats
    raw_predictions: Floats


@kernel
def assign_leaves(
    thread_pool: ThreadPool, partition: RowPartition, leaves: LeafBuffers, batch: SplitBatch
) -> None:
    run_tasks(
        thread_pool, partition.n_shards, bind_task(_assign_leaves, (partition, leaves, batch))
    )


@jitable
def _assign_leaves(
    shard: int, thread: int, partition: RowPartition, leaves: LeafBuffers, batch: SplitBatch
) -> None:
    for index in range(2 * batch.task_counts[0].n_partition_tasks):
        partition_task = batch.partition_tasks[index >> 1]
        rows = get_node_rows(partition, shard, partition_task.node, partition_task.depth, index & 1)
        left = partition_task.left
        if partition_task.right == left:
            for i in range(len(rows)):
                leaves.row_to_leaf[rows[i]] = left
        else:
            condition = get_split_condition(partition, shard, partition_task, rows)
            for i in range(len(rows)):
                leaves.row_to_leaf[rows[i]] = left + is_right_row(condition, rows[i])


@kernel
def sum_leaves(
    thread_pool: ThreadPool,
    partition: RowPartition,
    gradients: GradientBuffers,
    leaves: LeafBuffers,
    batch: SplitBatch,
    n_nodes: int,
    scales: tuple[float, float],
) -> None:
    run_tasks(
        thread_pool,
        partition.n_shards,
        bind_task(_sum_leaves, (partition, gradients, leaves, n_nodes, scales)),
    )
    for index in range(2 * n_nodes):
        total = 0
        for shard in range(partition.n_shards):
            banks = leaves.sums[
                2 * N_BANKS * (shard * partition.n_nodes + (index >> 1)) + (index & 1) :
            ]
            for bank in range(N_BANKS):
                total += banks[2 * bank]
        batch.leaf_sums[index] = total


@jitable
def _sum_leaves(
    shard: int,
    thread: int,
    partition: RowPartition,
    gradients: GradientBuffers,
    leaves: LeafBuffers,
    n_nodes: int,
    scales: tuple[float, float],
) -> None:
    sums = leaves.sums[2 * N_BANKS * shard * partition.n_nodes :][: 2 * N_BANKS * n_nodes]
    for index in range(len(sums)):
        sums[index] = 0
    start, stop = get_shard_range(partition, shard, 0)
    for row in range(start, stop):
        entry = N_BANKS * leaves.row_to_leaf[row] + (row & (N_BANKS - 1))
        add_rounded_pair(sums, entry, gradients.gradient_pairs, row, scales)


@kernel
def add_values(
    thread_pool: ThreadPool, partition: RowPartition, leaves: LeafBuffers, output: int
) -> None:
    run_tasks(thread_pool, partition.n_shards, bind_task(_add_values, (partition, leaves, output)))


@jitable
def _add_values(
    shard: int, thread: int, partition: RowPartition, leaves: LeafBuffers, output: int
) -> None:
    raw_predictions = leaves.raw_predictions[output * partition.n_rows :]
    for validation in range(2):
        start, stop = get_shard_range(partition, shard, validation)
        for row in range(start, stop):
            raw_predictions[row] += leaves.values[leaves.row_to_leaf[row]]


@dataclass(frozen=True)
class QuantileBuffers(Struct):
    """The working arrays of `find_quantiles`. An entry is one bucket of one node."""

    partition: RowPartition
    loss_context: LossContext
    gradients: GradientBuffers
    leaves: LeafBuffers
    n_entries: int
    histograms: Integers
    """Shape (n_shards, n_entries): the total weight in each entry."""
    is_selected: Array
    """Per entry: whether it may contain the quantile."""
    node_weights: Array
    """Each node's total weight, and its weight below the selected buckets."""
    rows: Array
    """Each row's entry. Later, from the start of each shard, its selected rows."""
    n_selected: Integers
    offsets: Integers
    """Shape (n_shards, n_nodes): the output position of each shard's next row in each leaf."""
    residuals: Floats
    weights: Integers

    @classmethod
    def allocate(
        cls,
        partition: RowPartition,
        loss_context: LossContext,
        gradients: GradientBuffers,
        leaves: LeafBuffers,
    ) -> "QuantileBuffers":
        """The arrays use no physical memory unless they are written to."""
        n_rows, n_nodes = partition.n_training_rows, partition.n_nodes
        n_entries = max(
            n_nodes, min(n_nodes * _MAX_BUCKETS, n_rows // partition.n_shards // _ROWS_PER_BUCKET)
        )
        return cls(
            partition=partition,
            loss_context=loss_context,
            gradients=gradients,
            leaves=leaves,
            n_entries=n_entries,
            histograms=np.empty((partition.n_shards, n_entries), np.int64),
            is_selected=np.empty(n_entries, np.uint8),
            node_weights=np.empty(n_nodes, _NODE_WEIGHTS),
            rows=np.empty(n_rows, np.uint32),
            n_selected=np.empty(partition.n_shards, np.int64),
            offsets=np.empty((partition.n_shards, n_nodes), np.int64),
            residuals=np.empty(n_rows),
            weights=np.empty(n_rows, np.int64),
        )


@kernel
def find_quantiles(
    thread_pool: ThreadPool,
    buffers: QuantileBuffers,
    n_nodes: int,
    output: int,
    quantile: float,
    scale: float,
) -> None:
    """Write each leaf's weighted `quantile` of the residuals to `leaves.values`.

    The stored hessians are the weights, and are quantized with `scale`.
    """
    partition, offsets = buffers.partition, buffers.offsets
    n_buckets = min(_MAX_BUCKETS, buffers.n_entries // n_nodes)
    buckets = (
        n_nodes,
        n_buckets,
        n_buckets / (_BUCKET_RANGE * _estimate_residual_scale(buffers, output)),
    )
    run_tasks(
        thread_pool,
        partition.n_shards,
        bind_task(_build_residual_histogram, (buffers, output, scale, buckets)),
    )
    for node in range(n_nodes):
        _choose_buckets(buffers, node, n_buckets, quantile)
    run_tasks(thread_pool, partition.n_shards, bind_task(_select_rows, (buffers, n_nodes)))
    total = 0
    for node in range(n_nodes):
        for position in range(node, len(offsets), partition.n_nodes):
            offsets[position], total = total, total + offsets[position]
    run_tasks(thread_pool, partition.n_shards, bind_task(_group_by_leaf, (buffers, output, scale)))
    run_tasks(
        thread_pool, partition.n_shards, bind_task(_select_quantiles, (buffers, n_nodes, quantile))
    )


@jitable
def _compute_residual(loss_context: LossContext, output: int, row: int) -> float:
    target = loss_context.targets[output * loss_context.target_stride + row]
    return target - loss_context.raw_predictions[output * loss_context.n_rows + row]


@jitable
def _estimate_residual_scale(buffers: QuantileBuffers, output: int) -> float:
    """Approximate the geometric mean of sampled residual magnitudes.

    A float's bit pattern is approximately linear in its logarithm.
    """
    bits = n_nonzero = 0
    for index in range(_SCALE_SAMPLE_ROWS):
        row = index * buffers.partition.n_training_rows // _SCALE_SAMPLE_ROWS
        magnitude = abs(_compute_residual(buffers.loss_context, output, row))
        bits += float_to_bits(magnitude) // _SCALE_SAMPLE_ROWS
        n_nonzero += magnitude > 0
    return float_from_bits(bits // n_nonzero * _SCALE_SAMPLE_ROWS) if n_nonzero else 1.0


@jitable
def _build_residual_histogram(
    shard: int,
    thread: int,
    buffers: QuantileBuffers,
    output: int,
    scale: float,
    buckets: tuple[int, int, float],
) -> None:
    n_nodes, n_buckets, buckets_per_unit = buckets
    histogram, entries = buffers.histograms[shard * buffers.n_entries :], buffers.rows
    for entry in range(n_nodes * n_buckets):
        histogram[entry] = 0
    start, stop = get_shard_range(buffers.partition, shard, 0)
    middle, last_bucket = n_buckets / 2, n_buckets - 1.0
    for row in range(start, stop):
        bucket = middle + _compute_residual(buffers.loss_context, output, row) * buckets_per_unit
        bucket = bucket if bucket < last_bucket else last_bucket
        bucket = bucket if bucket > 0 else 0.0
        entries[row] = buffers.leaves.row_to_leaf[row] * n_buckets + round_to_int(bucket)
    for row in range(start, stop):
        histogram[entries[row]] += round_to_int(
            buffers.gradients.gradient_pairs[2 * row + 1] * scale
        )


@jitable
def _get_weight_limits(total: int, quantile: float) -> tuple[float, float]:
    """Return the cumulative weight that reaches `quantile`, and the largest that is a tie."""
    return total * (quantile - QUANTILE_TOLERANCE), total * (quantile + QUANTILE_TOLERANCE)


@jitable
def _choose_buckets(buffers: QuantileBuffers, node: int, n_buckets: int, quantile: float) -> None:
    start, total = node * n_buckets, 0
    histogram, is_selected = buffers.histograms[start:], buffers.is_selected[start:]
    for position in range(buffers.n_entries, len(buffers.histograms), buffers.n_entries):
        for bucket in range(n_buckets):
            histogram[bucket] += histogram[position + bucket]
    for bucket in range(n_buckets):
        total += histogram[bucket]
    min_weight, max_weight = _get_weight_limits(total, quantile)
    weight_below = skipped = 0
    for bucket in range(n_buckets):
        weight_through = weight_below + histogram[bucket]
        is_selected[bucket] = (weight_through >= min_weight) & (weight_below <= max_weight)
        skipped = weight_through if weight_through < min_weight else skipped
        weight_below = weight_through
    buffers.node_weights[node].total, buffers.node_weights[node].skipped = total, skipped


@jitable
def _select_rows(shard: int, thread: int, buffers: QuantileBuffers, n_nodes: int) -> None:
    start, stop = get_shard_range(buffers.partition, shard, 0)
    rows, end = buffers.rows, start
    for row in range(start, stop):
        entry, rows[end] = rows[row], row
        end += buffers.is_selected[entry] != 0
    buffers.n_selected[shard] = end - start
    counts = buffers.offsets[shard * buffers.partition.n_nodes :]
    for node in range(n_nodes):
        counts[node] = 0
    for i in range(start, end):
        counts[buffers.leaves.row_to_leaf[rows[i]]] += 1


@jitable
def _group_by_leaf(
    shard: int, thread: int, buffers: QuantileBuffers, output: int, scale: float
) -> None:
    offsets = buffers.offsets[shard * buffers.partition.n_nodes :]
    start, _ = get_shard_range(buffers.partition, shard, 0)
    for i in range(start, start + buffers.n_selected[shard]):
        row = buffers.rows[i]
        leaf = buffers.leaves.row_to_leaf[row]
        position = offsets[leaf]
        offsets[leaf] = position + 1
        buffers.residuals[position] = _compute_residual(buffers.loss_context, output, row)
        buffers.weights[position] = round_to_int(
            buffers.gradients.gradient_pairs[2 * row + 1] * scale
        )


@jitable
def _select_quantiles(
    task: int, thread: int, buffers: QuantileBuffers, n_nodes: int, quantile: float
) -> None:
    for node in range(task, n_nodes, buffers.partition.n_shards):
        buffers.leaves.values[node] = _select_quantile(buffers, node, quantile)


@jitable
def _select_quantile(buffers: QuantileBuffers, node: int, quantile: float) -> float:
    """Weighted quickselect. If `quantile` falls between two residuals, return their midpoint."""
    ends = buffers.offsets[len(buffers.offsets) - buffers.partition.n_nodes :]
    start = ends[node - 1] if node else 0
    residuals, weights = buffers.residuals[start : ends[node]], buffers.weights[start:]
    n_candidates = 0
    for i in range(len(residuals)):
        residuals[n_candidates], weights[n_candidates] = residuals[i], weights[i]
        n_candidates += weights[i] > 0
    total, skipped = buffers.node_weights[node].total, buffers.node_weights[node].skipped
    min_weight, max_weight = _get_weight_limits(total, quantile)
    next_residual, pivot = np.inf, 0.0
    while n_candidates:
        pivot = residuals[hash_with_key(n_candidates, node) % n_candidates]
        weight_below = weight_through = skipped
        for i in range(n_candidates):
            weight_below += weights[i] * (residuals[i] < pivot)
            weight_through += weights[i] * (residuals[i] <= pivot)
        if weight_below and weight_below >= min_weight:
            side, next_residual = -1.0, pivot
        elif weight_through < min_weight:
            side, skipped = 1.0, weight_through
        else:
            if weight_through <= max_weight and weight_through < total:
                for i in range(n_candidates):
                    next_residual = (
                        residuals[i] if pivot < residuals[i] < next_residual else next_residual
                    )
                pivot = (pivot + next_residual) / 2
            break
        n_kept = 0
        for i in range(n_candidates):
            residual = residuals[i]
            residuals[n_kept], weights[n_kept] = residual, weights[i]
            n_kept += (residual - pivot) * side > 0
        n_candidates = n_kept
    return pivot
