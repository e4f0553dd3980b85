"""Histogram accumulation for dense data, which takes most of the training time.

Rows are accumulated in per-thread buffers, which are then flushed into cumulative histograms. The
loops are blocked over rows and tiled over bundles, so that the entries in use stay in the L1 cache.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from briskboost.engines.cpu.histogram_intrinsics import (
    PREFETCH_DISTANCE,
    TILE_WIDTH,
    flush_packed,
    flush_unpacked,
    scatter_add_packed,
    scatter_add_unpacked,
)
from briskboost.engines.gradients import PACKED_COUNT_BITS, PACKED_ROWS
from briskboost.jit.decorators import jitable
from briskboost.jit.intrinsics import prefetch, prefetch_l2
from briskboost.jit.spans import get_item_bits
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Integers, Record, allocate_aligned_int64

_PREFETCH_CHUNK_ROWS = 16
_CACHED_BINS = 4 << 20

SAFE_COUNT = PACKED_ROWS // 4
"""A packed entry with a lower count cannot overflow before the next check."""
COUNT_LIMIT = 1 << PACKED_COUNT_BITS
"""A count that no packed entry reaches."""
_ROWS_BETWEEN_CHECKS = PACKED_ROWS - SAFE_COUNT
_BLOCK_ROWS = _ROWS_BETWEEN_CHECKS // 3  # Two blocks fit in the L2 cache.


@dataclass(frozen=True)
class HistogramBuffers(Struct):
    """Accumulation buffers, each for one feature block's histograms. All zero between uses."""

    buffer_size: int
    unpacked: Integers
    """Two int64 per entry. One buffer per thread, then one per row chunk of a large node."""
    packed: Integers
    """One int64 per entry. One buffer per thread."""
    scratch_size: int
    scratch: Integers
    """One feature's histogram per thread."""

    @classmethod
    def allocate(
        cls, buffer_size: int, max_feature_bins: int, n_threads: int, n_chunks: int
    ) -> "HistogramBuffers":
        unpacked = allocate_aligned_int64(2 * buffer_size * (n_threads + n_chunks))
        packed = allocate_aligned_int64(buffer_size * n_threads)
        scratch_size = 2 * max_feature_bins + 8  # Padded by a cache line against false sharing.
        return cls(
            buffer_size,
            unpacked,
            packed,
            scratch_size,
            allocate_aligned_int64(scratch_size * n_threads),
        )


@jitable
def get_gradient_shift(params: Record) -> int:
    """Return the bit offset of the gradient in a packed entry."""
    return PACKED_COUNT_BITS + params.packed_hessian_bits + PACKED_COUNT_BITS - 1


@jitable
def unpack_entry(entry: int, params: Record) -> tuple[int, int]:
    """Return the gradient sum and `hessian_count` of a packed entry."""
    shift = get_gradient_shift(params)
    hessian = (entry & ((1 << shift) - 1)) >> PACKED_COUNT_BITS
    return entry >> shift, (hessian << params.count_bits) + (entry & (COUNT_LIMIT - 1))


@jitable
def flush_histogram(
    entries: Integers, entry_width: int, histogram: Integers, sibling: Integers, params: Record
) -> None:
    """Write the prefix sums of a feature's `entries` to `histogram`, and clear `entries`.

    Each entry is `entry_width` int64. `sibling` is either empty, or the parent's cumulative
    histogram, from which `histogram` is subtracted in place.
    """
    bit_offsets = get_gradient_shift(params), PACKED_COUNT_BITS, params.count_bits
    if entry_width == 1:
        n_flushed = flush_packed(entries, histogram, sibling, bit_offsets)
    else:
        n_flushed = flush_unpacked(entries, histogram, sibling, bit_offsets)
    gradient, hessian_count = (
        (histogram[2 * n_flushed - 2], histogram[2 * n_flushed - 1]) if n_flushed else (0, 0)
    )
    for bin in range(n_flushed, len(histogram) >> 1):
        first, last = entry_width * bin, entry_width * bin + entry_width - 1
        entry = (
            unpack_entry(entries[first], params)
            if entry_width == 1
            else (entries[first], entries[last])
        )
        entries[first] = entries[last] = 0
        gradient, hessian_count = gradient + entry[0], hessian_count + entry[1]
        histogram[2 * bin], histogram[2 * bin + 1] = gradient, hessian_count
        if len(sibling):
            sibling[2 * bin] -= gradient
            sibling[2 * bin + 1] -= hessian_count


@jitable
def get_bundle_stride(bits: int) -> int:
    """Return the number of entries between consecutive bundles, for bins of `bits` bits."""
    # The extra cache line maps different features' low bins to different cache sets.
    return (1 << bits) + 8


@jitable
def accumulate_rows(
    layout: Any,
    rows: Array,
    feature_block: int,
    unpacked: Integers,
    packed: Integers,
    flush_counts: tuple[int, int],
    gradient_pairs: Array,
    params: Record,
) -> tuple[int, int]:
    """Accumulate `rows` in a buffer. Return their totals if `extract_histogram` needs them.

    A bundle is flushed from `packed` to `unpacked` when an entry's count reaches a power of two:
    `flush_counts[0]` at the periodic checks, and `flush_counts[1]` after the last row.
    """
    bins = layout.feature_blocks[feature_block * layout.n_training_rows * layout.row_stride :]
    row_stride = layout.row_stride
    bundle_sizes = layout.bundle_sizes[
        layout.bundle_offsets[feature_block] : layout.bundle_offsets[feature_block + 1]
    ]
    bundle_stride = get_bundle_stride(get_item_bits(bins))
    use_packing = layout.use_packing * params.packed_hessian_bits > 0
    shifts = (
        (get_gradient_shift(params), PACKED_COUNT_BITS) if use_packing else (0, params.count_bits)
    )
    derivatives = gradient_pairs, (params.gradient_scale, params.hessian_scale), shifts
    n_tiles = -(-len(bundle_sizes) * (2 - use_packing) // TILE_WIDTH)
    chunk_rows, prefetches_per_chunk = _plan_prefetching(layout, rows, n_tiles)
    for i in range(min(len(rows), PREFETCH_DISTANCE)):
        prefetch(bins, rows[i] * row_stride)
        prefetch(gradient_pairs, 2 * rows[i])

    for block_start in range(0, max(1, len(rows)), _BLOCK_ROWS):
        prefetch_start = stop = block_start + _BLOCK_ROWS
        flush_count = COUNT_LIMIT if stop % _ROWS_BETWEEN_CHECKS else flush_counts[0]
        flush_count = flush_counts[1] if stop >= len(rows) else flush_count
        for tile in range(n_tiles):
            bundle = len(bundle_sizes) * tile // n_tiles
            bundle_stop = len(bundle_sizes) * (tile + 1) // n_tiles
            shape, tile_bins = (bundle_stride, bundle_stop - bundle), (bins[bundle:], row_stride)
            for start in range(block_start, min(stop, len(rows)), chunk_rows):
                chunk = rows[start : start + chunk_rows]
                if use_packing:
                    scatter_add_packed(
                        packed[bundle * bundle_stride :], shape, tile_bins, chunk, derivatives
                    )
                else:
                    scatter_add_unpacked(
                        unpacked[2 * bundle * bundle_stride :], shape, tile_bins, chunk, derivatives
                    )
                for i in range(
                    prefetch_start, min(prefetch_start + prefetches_per_chunk, len(rows))
                ):
                    prefetch_l2(bins, rows[i] * row_stride)
                    prefetch_l2(gradient_pairs, 2 * rows[i])
                prefetch_start += prefetches_per_chunk
            if use_packing and flush_count != COUNT_LIMIT:
                for index in range(bundle, bundle_stop):
                    entries = packed[index * bundle_stride :][: bundle_sizes[index]]
                    _unpack_if_full(
                        entries, flush_count, unpacked[2 * index * bundle_stride :], params
                    )
    return 0, 0


@jitable
def _plan_prefetching(layout: Any, rows: Array, n_tiles: int) -> tuple[int, int]:
    """Return the rows per chunk, and how many of the next block's to prefetch after each chunk.

    Without this, if `rows` are scattered over a large dataset, a block's first tile would stall on
    main memory while the other tiles left the memory bus idle.
    """
    if n_tiles > 1 and len(rows) > _BLOCK_ROWS and len(layout.feature_blocks) > _CACHED_BINS:
        row_span = abs(np.int64(rows[len(rows) - 1]) - np.int64(rows[0]))
        if 2 * row_span > 3 * len(rows):
            return _PREFETCH_CHUNK_ROWS, _PREFETCH_CHUNK_ROWS // n_tiles
    return _BLOCK_ROWS, 0


@jitable
def _unpack_if_full(packed: Integers, flush_count: int, unpacked: Integers, params: Record) -> None:
    combined_bits = 0
    for bin in range(len(packed)):
        combined_bits |= packed[bin]
    if combined_bits & (COUNT_LIMIT - 1) >= flush_count:
        for bin in range(len(packed)):
            gradient, hessian_count = unpack_entry(packed[bin], params)
            unpacked[2 * bin] += gradient
            unpacked[2 * bin + 1] += hessian_count
            packed[bin] = 0
