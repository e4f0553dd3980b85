"""Kernels that assign rows to leaves, sum each leaf's gradients, and add the leaf values."""

import numpy as np
from numba import cuda

from briskboost.engines.cuda.partition import (
    LEAF_FLAG,
    is_right_of_split,
    unpack_feature,
    unpack_left_child,
)
from briskboost.engines.cuda.reduce import add_split_int64, load_split_int64, split_int64
from briskboost.engines.cuda.workspace import DeviceDataset
from briskboost.engines.gradients import LossContext
from briskboost.jit.math import round_to_int

MAX_SHARED_NODES = 2048
"""`sum_leaves` accumulates this many nodes in shared memory, and the others in global memory."""


def assign_leaves(dataset: DeviceDataset) -> None:
    """Traverse the tree for every row, including validation rows and out-of-bag rows."""
    for row in range(cuda.grid(1), dataset.n_rows, cuda.gridsize(1)):
        node, packed_split = np.uint32(0), np.int64(0)
        bins = dataset.bins[row * dataset.row_stride :]
        while not packed_split & LEAF_FLAG:
            packed_split = dataset.packed_splits[node]
            bin = np.int64(bins[unpack_feature(packed_split, dataset.feature_bits)])
            is_right = is_right_of_split(packed_split, bin, dataset.partition_tasks, node)
            node = np.uint32(unpack_left_child(packed_split, dataset.feature_bits) + is_right)
        dataset.leaf_indices[row] = node


def sum_leaves(
    dataset: DeviceDataset, n_nodes: int, gradient_scale: float, hessian_scale: float
) -> None:
    """Add each row's quantized gradient and hessian to `leaf_sums`, which must be zero."""
    shared_sums = cuda.shared.array(0, np.uint32)
    n_shared_sums = 2 * min(n_nodes, MAX_SHARED_NODES)
    for i in range(cuda.threadIdx.x, 2 * n_shared_sums, cuda.blockDim.x):
        shared_sums[i] = 0
    cuda.syncthreads()
    for row in range(cuda.grid(1), dataset.n_training_rows, cuda.gridsize(1)):
        for component in range(2):
            scale = hessian_scale if component else gradient_scale
            quantized = round_to_int(dataset.gradient_pairs[2 * row + component] * scale)
            index = 2 * dataset.leaf_indices[row] + component
            if index < n_shared_sums:
                add_split_int64(shared_sums, index, n_shared_sums, split_int64(quantized))
            else:
                cuda.atomic.add(dataset.leaf_sums, index, quantized)
    cuda.syncthreads()
    for index in range(cuda.threadIdx.x, n_shared_sums, cuda.blockDim.x):
        cuda.atomic.add(
            dataset.leaf_sums, index, load_split_int64(shared_sums, index, n_shared_sums)
        )


def add_leaf_values(dataset: DeviceDataset, loss_context: LossContext, output: int) -> None:
    for row in range(cuda.grid(1), dataset.n_rows, cuda.gridsize(1)):
        value = dataset.leaf_values[dataset.leaf_indices[row]]
        loss_context.raw_predictions[output * dataset.n_rows + row] += value
