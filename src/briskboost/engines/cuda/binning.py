"""Bin thresholds and bin indices on the GPU. Both are identical to those of `binning.mapper`."""

from dataclasses import dataclass

import numpy as np
from numba import cuda

from briskboost.binning import mapper
from briskboost.binning.mapper import BinLimits
from briskboost.binning.thresholds import (
    BinThresholds,
    SortedColumns,
    ThresholdBuffers,
    find_column_thresholds,
    sample_rows,
    split_thresholds,
)
from briskboost.data.matrix import RowSubset, StridedMatrix
from briskboost.engines.cuda.block_reader import iter_device_blocks
from briskboost.engines.cuda.device import (
    allocate,
    copy_from_device,
    create_launcher,
    get_block_size,
    get_grid_size,
    upload,
    xp,
)
from briskboost.engines.cuda.workspace import ROW_ALIGNMENT
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Floats, Integers

MIN_FEATURES = 256
"""One GPU thread finds a feature's thresholds, so with fewer features the host is faster."""
_VALUES_PER_SORT = 1 << 25  # A sort needs several times the memory of its input.


def find_bin_thresholds(
    rows: RowSubset, weights: Floats | None, limits: BinLimits, n_threads: int
) -> BinThresholds:
    """Like `mapper.find_bin_thresholds`, but on the GPU for wide, unweighted data."""
    n_features = rows.X.shape[1]
    # Sums of weights depend on the order in which the host's sort leaves equal values.
    if weights is not None or n_features < MIN_FEATURES:
        return mapper.find_bin_thresholds(rows, weights, limits, n_threads)
    sample = sample_rows(len(rows), limits.max_bins)
    sampled = rows if isinstance(sample, slice) else rows.subset(sample)
    n_sampled = len(sampled)
    for start, block in iter_device_blocks(sampled, n_threads):
        if not start:
            values = xp.empty((n_features, n_sampled), block.values.dtype)
        row_major = block.values.ravel()[: block.n_rows * n_features].reshape(-1, n_features)
        values[:, start : start + block.n_rows] = row_major.T
    n_nonzero = allocate(n_features, np.int64)
    features_per_sort = max(1, _VALUES_PER_SORT // n_sampled)
    for start in range(0, n_features, features_per_sort):
        features = slice(start, start + features_per_sort)
        values[features].sort()
        n_nonzero[features] = (values[features] != 0).sum(axis=1)

    host_n_nonzero = copy_from_device(np.empty(n_features, np.int64), n_nonzero)
    max_feature_bins = limits.compute_max_bins(host_n_nonzero, n_sampled, len(rows))
    value_offsets = np.arange(n_features + 1) * n_sampled
    threshold_offsets = np.arange(n_features + 1) * limits.max_bins
    columns = SortedColumns(
        values.ravel(), allocate(0, np.float64), upload(value_offsets), n_nonzero
    )
    out = ThresholdBuffers(
        upload(max_feature_bins),
        upload(threshold_offsets),
        allocate(n_features, np.int64),
        allocate(n_features * limits.max_bins, np.float64),
    )
    create_launcher(_find_thresholds, 1, columns, out)(n_features)
    thresholds = copy_from_device(np.empty(n_features * limits.max_bins), out.values)
    n_thresholds = copy_from_device(np.empty(n_features, np.int64), out.n_thresholds)
    by_feature = split_thresholds(thresholds, threshold_offsets, n_thresholds)
    return BinThresholds.from_features(by_feature, limits.n_categories)


def _find_thresholds(columns: SortedColumns, out: ThresholdBuffers) -> None:
    """One single-thread block for each column, because the threads of a warp would diverge."""
    find_column_thresholds(columns, out, cuda.blockIdx.x)


@dataclass(frozen=True)
class _BinningArgs(Struct):
    bin_offsets: Integers
    thresholds: Floats
    row_stride: int
    bins: Array


def bin_rows(subsets: list[RowSubset], bin_thresholds: BinThresholds, n_threads: int) -> Array:
    """Return the bins of the concatenated `subsets`, in rows padded to ROW_ALIGNMENT bytes."""
    row_stride = -(-bin_thresholds.n_features // ROW_ALIGNMENT) * ROW_ALIGNMENT
    bins = xp.zeros(sum(map(len, subsets)) * row_stride, np.uint8)
    args = _BinningArgs(
        upload(bin_thresholds.bin_offsets), upload(bin_thresholds.thresholds), row_stride, bins
    )
    subset_start = 0
    for rows in subsets:
        for start, block in iter_device_blocks(rows, n_threads):
            launch = create_launcher(_bin_block, get_block_size(256), block, args)
            launch(get_grid_size(block.values.size), subset_start + start)
        subset_start += len(rows)
    return bins.reshape(-1, row_stride)


def _bin_block(block: StridedMatrix, args: _BinningArgs, row_start: int) -> None:
    n_features = len(args.bin_offsets) - 1
    for index in range(cuda.grid(1), block.n_rows * n_features, cuda.gridsize(1)):
        row, feature = index // n_features, index % n_features
        value = block.values[row * block.row_stride + feature * block.column_stride]
        start = args.bin_offsets[feature]
        missing_bin = n_candidates = args.bin_offsets[feature + 1] - start - 1
        bin = 0
        while n_candidates > 1:
            half = n_candidates >> 1
            bin += half * (value > args.thresholds[start + bin + half - 1])  # Avoids a branch.
            n_candidates -= half
        args.bins[(row_start + row) * args.row_stride + feature] = (
            bin if value == value else missing_bin
        )
