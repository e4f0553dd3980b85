"""Builds all histograms of a batch in one launch.

A block accumulates one *tile* of features over one chunk of rows, in shared memory. A thread reads
eight features of a row. All bins of a feature are in one memory bank, and each thread of a warp
starts at a different feature, so their atomics never conflict.

A histogram entry is four uint32, at a stride of the tile's width. At full precision they are the
halves of the gradient sum and of `hessian_count`. With packed scales, a row is three small integers
whose sums cannot overflow in a chunk, so no atomic has to wait for a carry.
"""

from typing import Any

import numpy as np
from numba import cuda

from briskboost.engines.cuda.reduce import add_split_int64, load_split_int64, split_int64
from briskboost.engines.cuda.scheduler import MAX_HISTOGRAM_CHUNK_ROWS
from briskboost.engines.cuda.workspace import (
    ROW_ALIGNMENT,
    DeviceDataset,
    DeviceWorkspace,
    find_job,
    is_single_chunk,
)
from briskboost.jit.math import round_to_int
from briskboost.utils.dtypes import Array

ENTRY_BYTES = 16
FULL_TILE_WORDS = ROW_ALIGNMENT // 8
_ROWS_IN_FLIGHT = 4  # A thread issues the loads of this many rows before it uses any of them.
_CHUNK_COUNT_BITS = MAX_HISTOGRAM_CHUNK_ROWS.bit_length()
_LOW_BITS = 12  # If the hessian is the count, its uint32 holds this many low bits of the gradient.

RotatedBins = tuple[Any, Any, Any, Any]
"""Eight bins, rotated to start at the thread's first feature, then the thread's `layout`."""


def build_histograms(
    workspace: DeviceWorkspace,
    dataset: DeviceDataset,
    n_partition_tasks: int,
    n_histogram_tasks: int,
    chunk_rows: int,
) -> None:
    """One block for each chunk and tile."""
    histogram = cuda.shared.array(0, np.uint32)
    thread, params, n_features = cuda.threadIdx.x, workspace.params[0], len(workspace.features)
    chunk, tile = cuda.blockIdx.x // workspace.n_tiles, cuda.blockIdx.x % workspace.n_tiles
    job_index = find_job(
        workspace.jobs[n_partition_tasks : n_partition_tasks + n_histogram_tasks], chunk
    )
    job = workspace.jobs[n_partition_tasks + job_index]
    tile_words = FULL_TILE_WORDS if workspace.has_full_tiles else workspace.tile_words
    n_lanes = 8 * tile_words  # A lane is one feature of the tile.
    for index in range(thread, 4 * workspace.max_feature_bins * n_lanes, cuda.blockDim.x):
        histogram[np.uint32(index)] = 0
    cuda.syncthreads()

    chunk_start = (chunk - job.first_chunk) * chunk_rows
    row_indices = dataset.row_indices[job.source + chunk_start :]
    n_rows = min(chunk_rows, job.n_rows - chunk_start)
    word, stride = thread & (tile_words - 1), cuda.blockDim.x // tile_words
    first_row, words_per_row = thread // tile_words, np.uint32(dataset.row_stride >> 3)
    bins_int64 = workspace.bins_int64[tile * tile_words + word :]
    layout = first_row & 7, 8 * word, n_lanes
    scales = params.gradient_scale, params.hessian_scale
    hessian_bits, slot_count_bits = params.packed_hessian_bits, params.count_bits
    count_bits = min(slot_count_bits, _CHUNK_COUNT_BITS)
    rows = cuda.local.array(_ROWS_IN_FLIGHT, np.uint32)
    bins = cuda.local.array(_ROWS_IN_FLIGHT, np.int64)
    pairs = cuda.local.array(_ROWS_IN_FLIGHT, np.int64)
    for start in range(first_row, n_rows, _ROWS_IN_FLIGHT * stride):
        for k in range(_ROWS_IN_FLIGHT):
            rows[k] = row_indices[min(np.uint32(start + k * stride), np.uint32(n_rows - 1))]
        for k in range(_ROWS_IN_FLIGHT):
            bins[k] = bins_int64[np.uint64(rows[k]) * words_per_row]
            pairs[k] = dataset.gradient_pairs_int64[rows[k]]
        n_remaining = np.uint32(n_rows - start)
        if hessian_bits:
            for k in range(_ROWS_IN_FLIGHT):
                gradient, hessian = _quantize_pair(pairs[k], scales)
                if hessian_bits == 1:
                    gradient, hessian = gradient >> _LOW_BITS, gradient & ((1 << _LOW_BITS) - 1)
                if np.uint32(k * stride) < n_remaining:
                    _add_packed(histogram, _rotate_bins(bins[k], layout), gradient, hessian)
        else:
            for k in range(_ROWS_IN_FLIGHT):
                gradient, hessian = _quantize_pair(pairs[k], scales)
                if np.uint32(k * stride) < n_remaining:
                    rotated = _rotate_bins(bins[k], layout)
                    _add_full_precision(histogram, rotated, gradient, (hessian << count_bits) + 1)
    cuda.syncthreads()

    slot_start = job.target * 2 * workspace.max_feature_bins * n_features
    slot = workspace.histogram_pool[slot_start + tile * n_lanes :]
    is_only_writer = is_single_chunk(job, chunk_rows)
    for index in range(thread, workspace.max_feature_bins * n_lanes, cuda.blockDim.x):
        bin, lane = np.int64(np.uint32(index) // np.uint32(n_lanes)), index & (n_lanes - 1)
        gradient, chunk_sum = _load_entry(
            histogram, 4 * bin * n_lanes + lane, n_lanes, hessian_bits, count_bits
        )
        offset = 2 * bin * n_features + lane
        count = chunk_sum & ((1 << count_bits) - 1)
        hessian_count = (chunk_sum >> count_bits << slot_count_bits) + count
        if tile * n_lanes + lane >= n_features:
            continue
        if is_only_writer:
            slot[offset], slot[offset + n_features] = gradient, hessian_count
        elif hessian_count:
            cuda.atomic.add(slot, offset, gradient)
            cuda.atomic.add(slot, offset + n_features, hessian_count)


def _quantize_pair(pair: int, scales: tuple[float, float]) -> tuple[int, int]:
    gradient, hessian = split_int64(pair)
    return (
        round_to_int(np.uint32(gradient).view(np.float32) * scales[0]),
        round_to_int(np.uint32(hessian).view(np.float32) * scales[1]),
    )


def _rotate_bins(bins: int, layout: tuple[int, int, int]) -> RotatedBins:
    """`layout` is the feature to start at among the eight, their first lane, and `n_lanes`."""
    start, first_lane, n_lanes = layout
    unsigned, shift = np.uint64(bins), 8 * start
    rotated = (unsigned >> np.uint64(shift)) | (unsigned << np.uint64(-shift & 63))
    return rotated, np.uint32(start), np.uint32(first_lane), np.uint32(n_lanes)


def _get_entry_index(rotated: RotatedBins, byte: int) -> int:
    bins, start, first_lane, n_lanes = rotated
    bin = np.uint32((bins >> np.uint64(8 * byte)) & np.uint64(255))
    return np.uint32(bin * np.uint32(4 * n_lanes) + np.uint32(first_lane + ((byte + start) & 7)))


def _add_packed(histogram: Array, rotated: RotatedBins, gradient: int, hessian: int) -> None:
    (gradient, _), (hessian, _), n_lanes = split_int64(gradient), split_int64(hessian), rotated[3]
    for byte in range(8):
        index = _get_entry_index(rotated, byte)
        cuda.atomic.add(histogram, index, gradient)
        cuda.atomic.add(histogram, index + n_lanes, hessian)
        cuda.atomic.add(histogram, index + n_lanes + n_lanes, np.uint32(1))


def _add_full_precision(
    histogram: Array, rotated: RotatedBins, gradient: int, hessian_count: int
) -> None:
    n_lanes = rotated[3]
    for byte in range(8):
        index = _get_entry_index(rotated, byte)
        add_split_int64(histogram, index, n_lanes, split_int64(gradient))
        add_split_int64(histogram, index + n_lanes + n_lanes, n_lanes, split_int64(hessian_count))


def _load_entry(
    histogram: Array, index: int, n_lanes: int, hessian_bits: int, count_bits: int
) -> tuple[int, int]:
    """Return an entry's gradient sum and `hessian_count`, whichever function accumulated them."""
    if not hessian_bits:
        gradient = load_split_int64(histogram, index, n_lanes)
        return gradient, load_split_int64(histogram, index + 2 * n_lanes, n_lanes)
    gradient = np.int64(np.int32(histogram[index]))
    hessian, count = np.int64(histogram[index + n_lanes]), np.int64(histogram[index + 2 * n_lanes])
    if hessian_bits == 1:
        gradient, hessian = (gradient << _LOW_BITS) + hessian, count
    return gradient, (hessian << count_bits) + count
