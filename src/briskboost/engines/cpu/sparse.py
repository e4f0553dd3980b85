"""Histograms and columns of a sparse dataset, in time proportional to its stored values.

Zeros are never visited: their bin gets the node's totals minus the other bins. For one-hot and
other mutually exclusive features this has the benefit of exclusive feature bundling, without its
conflicts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from briskboost.binning.mapper import SparseBins
from briskboost.engines.gradients import MAX_ROWS
from briskboost.jit.decorators import jitable
from briskboost.jit.math import round_to_int
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Integers, Record


@dataclass(frozen=True)
class SparseLayout(Struct):
    """The sparse counterpart of `DenseLayout`, whose functions document this interface."""

    accumulate_rows: Callable[..., tuple[int, int]]
    merge_buffers: Callable[..., None]
    extract_histogram: Callable[..., Integers]
    get_column: Callable[..., Array]
    use_packing: int
    n_feature_blocks: int
    feature_offsets: Integers
    bundle_indices: Integers
    bin_offsets: Integers
    buffer_offsets: Integers
    buffer_size: int
    min_chunk_rows: int
    n_rows: int
    zero_bins: Integers
    row_offsets: Integers
    """Shape (n_feature_blocks, n_rows + 1): each row's offset in `buffer_indices`."""
    buffer_indices: Array
    column_offsets: Integers
    column_rows: Array
    column_bins: Array
    column: Array
    """The bins of the current split feature. Each shard writes only its own rows."""

    @classmethod
    def from_bins(
        cls, bins: SparseBins, bin_offsets: Integers, n_feature_blocks: int
    ) -> "SparseLayout":
        stored = bins.stored
        feature_offsets = np.searchsorted(
            bin_offsets, np.linspace(0, bin_offsets[-1], n_feature_blocks + 1)
        )
        feature_offsets = np.unique(feature_offsets)
        buffer_offsets = bin_offsets[:-1] - np.repeat(
            bin_offsets[feature_offsets[:-1]], np.diff(feature_offsets)
        )
        buffer_indices = (
            np.repeat(buffer_offsets.astype(np.uint32), np.diff(stored.indptr)) + stored.data
        )
        index_matrix = type(stored)((buffer_indices, stored.indices, stored.indptr), stored.shape)
        feature_blocks = [
            index_matrix[:, start:stop].tocsr() for start, stop in pairwise(feature_offsets)
        ]
        block_offsets = stored.indptr[feature_offsets[:-1], None].astype(np.int64)
        return cls(
            _accumulate_rows,
            _merge_buffers,
            _extract_histogram,
            _get_column,
            use_packing=0,
            n_feature_blocks=len(feature_blocks),
            feature_offsets=feature_offsets,
            bundle_indices=np.arange(len(buffer_offsets)),
            bin_offsets=bin_offsets,
            buffer_offsets=buffer_offsets,
            buffer_size=np.diff(bin_offsets[feature_offsets]).max(),
            min_chunk_rows=MAX_ROWS,  # The buffers are too large to merge.
            n_rows=stored.shape[0],
            zero_bins=bins.zero_bins,
            row_offsets=block_offsets + [feature_block.indptr for feature_block in feature_blocks],
            buffer_indices=np.concatenate([feature_block.data for feature_block in feature_blocks]),
            column_offsets=stored.indptr.astype(np.int64),
            column_rows=stored.indices.astype(np.int32, copy=False),
            column_bins=stored.data,
            column=np.empty(stored.shape[0], stored.dtype),
        )


@jitable
def _accumulate_rows(
    layout: SparseLayout,
    rows: Array,
    feature_block: int,
    unpacked: Integers,
    packed: Integers,
    flush_counts: tuple[int, int],
    gradient_pairs: Array,
    params: Record,
) -> tuple[int, int]:
    row_offsets = layout.row_offsets[feature_block * (layout.n_rows + 1) :]
    total_gradient = total_hessian_count = 0
    for i in range(len(rows)):
        row = rows[i]
        gradient = round_to_int(gradient_pairs[2 * row] * params.gradient_scale)
        hessian_count = (
            round_to_int(gradient_pairs[2 * row + 1] * params.hessian_scale) << params.count_bits
        ) + 1
        total_gradient += gradient
        total_hessian_count += hessian_count
        for entry in range(row_offsets[row], row_offsets[row + 1]):
            offset = 2 * layout.buffer_indices[entry]
            unpacked[offset] += gradient
            unpacked[offset + 1] += hessian_count
    return total_gradient, total_hessian_count


@jitable
def _merge_buffers(layout: SparseLayout, feature: int, source: Integers, target: Integers) -> None:
    """Never called: see `min_chunk_rows`."""


@jitable
def _extract_histogram(
    layout: SparseLayout,
    feature: int,
    buffer: Integers,
    entry_width: int,
    totals: tuple[int, int],
    scratch: Integers,
) -> Integers:
    histogram = buffer[2 * layout.buffer_offsets[feature] :]
    gradient, hessian_count = totals
    for bin in range(layout.bin_offsets[feature + 1] - layout.bin_offsets[feature]):
        gradient = gradient - histogram[2 * bin]
        hessian_count = hessian_count - histogram[2 * bin + 1]
    histogram[2 * layout.zero_bins[feature]] += gradient
    histogram[2 * layout.zero_bins[feature] + 1] += hessian_count
    return histogram


@jitable
def _get_column(
    layout: SparseLayout, feature: int, rows: Array, shard_ranges: tuple[int, ...]
) -> Array:
    column, zero_bin = layout.column, layout.zero_bins[feature]
    start, stop, validation_start, validation_stop = shard_ranges
    if 16 * len(rows) > stop - start:  # A contiguous fill is much faster than a scatter.
        for row in range(start, stop):
            column[row] = zero_bin
        for row in range(validation_start, validation_stop):
            column[row] = zero_bin
    else:
        for i in range(len(rows)):
            column[rows[i]] = zero_bin
    for entry in range(layout.column_offsets[feature], layout.column_offsets[feature + 1]):
        row = layout.column_rows[entry]
        if start <= row < stop or validation_start <= row < validation_stop:
            column[row] = layout.column_bins[entry]
    return column
