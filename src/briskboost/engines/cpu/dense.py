"""Memory layout of a dense dataset's bins for histogram building.

Low-cardinality features are combined in a *bundle*, as the digits of a mixed-radix number, so that
one histogram update covers all of them. A *feature block* is a range of features with at most 32
bundles. It is stored row-major, so that one cache line holds all of a row's bins in the block. A
thread accumulates one feature block of one node in its own buffer: see `histogram`.

The compact layout halves the memory: partitioning reads the feature blocks, so there is no
column-major copy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from briskboost.engines.cpu.histogram import accumulate_rows, get_bundle_stride
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import prefetch
from briskboost.jit.spans import get_item_bits
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Integers, allocate_aligned_int64
from briskboost.utils.parallel import make_even_slices, thread_map

_MIN_BLOCK_BUNDLES, _MAX_BLOCK_BUNDLES = 4, 32
_MIN_ROWS_PER_BIN = 16
_MIN_ROWS_PER_BUNDLED_BIN = 50  # With fewer, unbundling costs more than bundling saves.

_MIN_CHUNK_ROWS = 3000
_MAX_PACKED_BINS = 2048  # Per bundle. With more, checking for count overflow is too slow.
_BINS_PER_TASK = 1 << 20
_COPY_ROWS = 512

_COLUMN_PREFETCH_DISTANCE = 32


class FeatureBundles(NamedTuple):
    feature_offsets: Integers
    """Each feature block's first feature."""
    bundle_offsets: Integers
    """Each feature block's first bundle."""
    feature_to_bundle: Integers
    multipliers: Integers
    """The factor for a feature's bin in its bundle. Earlier features are higher digits."""
    bundle_sizes: Integers


def bundle_features(radices: Integers, n_rows: int, n_threads: int) -> FeatureBundles:
    """Group features into bundles and blocks. `radices` is each feature's highest bin plus 1."""
    max_bundle_size = min(256, n_rows // _MIN_ROWS_PER_BUNDLED_BIN)
    sizes = _assign_bundles(radices.tolist(), max_bundle_size, _MAX_BLOCK_BUNDLES).bundle_sizes
    n_feature_blocks = math.ceil(len(sizes) / _MAX_BLOCK_BUNDLES)
    # If histograms are large relative to the row count, parallelize over features, so that each
    # thread's histograms stay in its cache. Otherwise parallelize over rows, which reads each row's
    # gradient only once.
    if n_rows * len(sizes) < _MIN_ROWS_PER_BIN * sizes.sum() * n_threads:
        n_balanced_blocks = math.ceil(n_feature_blocks / n_threads) * n_threads
        n_feature_blocks = max(
            n_feature_blocks, min(n_balanced_blocks, len(sizes) // _MIN_BLOCK_BUNDLES)
        )
    return _assign_bundles(
        radices.tolist(), max_bundle_size, math.ceil(len(sizes) / n_feature_blocks)
    )


def _assign_bundles(
    radices: list[int], max_bundle_size: int, max_block_bundles: int
) -> FeatureBundles:
    """Assign each feature to the first bundle of the current feature block that it fits in."""
    feature_offsets, bundle_offsets, feature_to_bundle = [0], [0], []
    sizes: list[int] = []
    for feature, radix in enumerate(radices):
        open_bundles = range(bundle_offsets[-1], len(sizes)) if 2 * radix <= max_bundle_size else ()
        candidates = (i for i in open_bundles if sizes[i] * radix <= max_bundle_size)
        bundle = next(candidates, len(sizes))
        if bundle == len(sizes):
            if bundle - bundle_offsets[-1] == max_block_bundles:
                feature_offsets.append(feature)
                bundle_offsets.append(bundle)
            sizes.append(1)
        sizes[bundle] *= radix
        feature_to_bundle.append(bundle)
    remaining, multipliers = list(sizes), []
    for bundle, radix in zip(feature_to_bundle, radices, strict=True):
        remaining[bundle] //= radix
        multipliers.append(remaining[bundle])
    return FeatureBundles(
        feature_offsets=np.array([*feature_offsets, len(radices)]),
        bundle_offsets=np.array([*bundle_offsets, len(sizes)]),
        feature_to_bundle=np.array(feature_to_bundle),
        multipliers=np.array(multipliers),
        bundle_sizes=np.array(sizes),
    )


@dataclass(frozen=True)
class DenseLayout(Struct):
    """The bins of a dense dataset, and the functions through which kernels read them."""

    accumulate_rows: Callable[..., tuple[int, int]]
    merge_buffers: Callable[..., None]
    extract_histogram: Callable[..., Integers]
    get_column: Callable[..., Array]
    use_packing: int
    """Whether to use packed histogram entries when the scales allow."""
    n_feature_blocks: int
    buffer_size: int
    min_chunk_rows: int
    """Minimum number of rows for a chunk to get its own histogram buffer."""
    feature_offsets: Integers
    bundle_offsets: Integers
    bundle_indices: Integers
    """Each feature's bundle, relative to the start of its feature block."""
    multipliers: Integers
    radices: Integers
    is_last_in_bundle: Array
    bundle_sizes: Integers
    n_training_rows: int
    row_stride: int
    feature_blocks: Array
    """Shape (n_feature_blocks, n_training_rows, row_stride)."""
    n_rows: int
    columns: Array
    """Shape (n_features, n_rows), since partitioning reads one feature of many rows."""

    @classmethod
    def from_bins(cls, columns: Array, n_training_rows: int, n_threads: int) -> "DenseLayout":
        radices = columns[:, :n_training_rows].max(axis=1).astype(np.int64) + 1
        bundles = bundle_features(radices, n_training_rows, n_threads)
        block_bundle_counts = np.diff(bundles.bundle_offsets)
        # A power of two, so that no row straddles two cache lines.
        row_stride = 1 << (int(block_bundle_counts.max()) - 1).bit_length()
        n_values = len(block_bundle_counts) * n_training_rows * row_stride
        is_last_in_bundle = np.zeros(len(columns), np.uint8)
        last_features = {bundle: i for i, bundle in enumerate(bundles.feature_to_bundle.tolist())}
        is_last_in_bundle[list(last_features.values())] = 1
        block_starts = np.repeat(bundles.bundle_offsets[:-1], block_bundle_counts)
        layout = cls(
            accumulate_rows,
            _merge_buffers,
            _extract_histogram,
            _get_column,
            use_packing=int(bundles.bundle_sizes.mean() <= _MAX_PACKED_BINS),
            n_feature_blocks=len(block_bundle_counts),
            buffer_size=block_bundle_counts.max() * get_bundle_stride(8 * columns.itemsize),
            min_chunk_rows=_MIN_CHUNK_ROWS,
            feature_offsets=bundles.feature_offsets,
            bundle_offsets=bundles.bundle_offsets,
            bundle_indices=bundles.feature_to_bundle - block_starts[bundles.feature_to_bundle],
            multipliers=bundles.multipliers,
            radices=radices,
            is_last_in_bundle=is_last_in_bundle,
            bundle_sizes=bundles.bundle_sizes,
            n_training_rows=n_training_rows,
            row_stride=row_stride,
            feature_blocks=allocate_aligned_int64(n_values * columns.itemsize // 8 + 1).view(
                columns.dtype
            ),
            n_rows=columns.shape[1],
            columns=columns,
        )
        task_rows = max(_COPY_ROWS, _BINS_PER_TASK // len(columns))
        row_slices = make_even_slices(
            n_training_rows, task_rows, min(n_threads, -(-n_training_rows // task_rows))
        )
        thread_map(
            lambda rows: _fill_feature_blocks(layout, rows.start, rows.stop), row_slices, n_threads
        )
        return layout


@kernel
def _fill_feature_blocks(layout: DenseLayout, row_start: int, stop: int) -> None:
    row_stride = layout.row_stride
    for feature_block in range(layout.n_feature_blocks):
        for start in range(row_start, stop, _COPY_ROWS):
            for feature in range(
                layout.feature_offsets[feature_block], layout.feature_offsets[feature_block + 1]
            ):
                bins = layout.columns[feature * layout.n_rows :][start:stop][:_COPY_ROWS]
                bundle = layout.feature_blocks[
                    (feature_block * layout.n_training_rows + start) * row_stride
                    + layout.bundle_indices[feature] :
                ]
                multiplier = layout.multipliers[feature]
                for i in range(len(bins)):
                    bundle[i * row_stride] += bins[i] * multiplier


@jitable
def _get_column(
    layout: DenseLayout, feature: int, rows: Array, shard_ranges: tuple[int, ...]
) -> Array:
    """Return a feature's bins by row index, valid at least for `rows` (within `shard_ranges`)."""
    return layout.columns[feature * layout.n_rows :]


@jitable
def _merge_buffers(layout: DenseLayout, feature: int, source: Integers, target: Integers) -> None:
    """Add a feature's histogram from `source` to `target`, and clear it in `source`.

    The range of a bundle's first feature covers the whole bundle.
    """
    offset = (
        2 * layout.bundle_indices[feature] * get_bundle_stride(get_item_bits(layout.feature_blocks))
    )
    length = 2 * layout.multipliers[feature] * layout.radices[feature]
    _add_and_clear(source[offset:][:length], target[offset:])


@jitable
def _add_and_clear(source: Integers, target: Integers) -> None:
    for index in range(len(source)):
        target[index] += source[index]
        source[index] = 0


@jitable
def _extract_histogram(
    layout: DenseLayout,
    feature: int,
    buffer: Integers,
    entry_width: int,
    totals: tuple[int, int],
    scratch: Integers,
) -> Integers:
    """Return a feature's histogram from `buffer`, with `entry_width` int64 per bin.

    The features of a block must be extracted and flushed in order.
    """
    histogram = buffer[
        entry_width
        * layout.bundle_indices[feature]
        * get_bundle_stride(get_item_bits(layout.feature_blocks)) :
    ]
    if layout.is_last_in_bundle[feature]:
        return histogram
    # The feature is the bundle's highest remaining digit. Adding up its blocks of entries leaves
    # the joint histogram of the lower digits.
    length = entry_width * layout.multipliers[feature]
    for bin in range(layout.radices[feature]):
        block, even, odd = histogram[bin * length :][:length], 0, 0
        for i in range(length >> 1):
            even, odd = even + block[2 * i], odd + block[2 * i + 1]
        scratch[entry_width * bin] = even + (length & 1) * block[length - 1]
        scratch[entry_width * bin + entry_width - 1] += odd
        if bin:
            _add_and_clear(block, histogram)
    return scratch


def build_compact_layout(columns: Array, n_threads: int) -> DenseLayout:
    """Return a layout without a column-major copy of the bins.

    Its feature blocks include the validation rows, and `columns` holds only the split feature.
    """
    layout = DenseLayout.from_bins(columns, columns.shape[1], n_threads)
    return replace(layout, get_column=_get_column_compact, columns=np.empty_like(columns[0]))


@jitable
def _get_column_compact(
    layout: DenseLayout, feature: int, rows: Array, shard_ranges: tuple[int, ...]
) -> Array:
    feature_block, row_stride, column = 0, layout.row_stride, layout.columns
    while layout.feature_offsets[feature_block + 1] <= feature:
        feature_block += 1
    bundle = layout.feature_blocks[
        feature_block * layout.n_training_rows * row_stride + layout.bundle_indices[feature] :
    ]
    multiplier, radix = np.uint32(layout.multipliers[feature]), np.uint32(layout.radices[feature])
    is_bundled = multiplier > 1 or not _is_first_in_bundle(layout, feature_block, feature)
    for i in range(len(rows)):
        prefetch(bundle, rows[min(i + _COLUMN_PREFETCH_DISTANCE, len(rows) - 1)] * row_stride)
        digits = bundle[rows[i] * row_stride]
        column[rows[i]] = np.uint32(digits) // multiplier % radix if is_bundled else digits
    return column


@jitable
def _is_first_in_bundle(layout: DenseLayout, feature_block: int, feature: int) -> bool:
    """Return whether `feature` is the highest digit of its bundle."""
    bundle_size = layout.bundle_sizes[
        layout.bundle_offsets[feature_block] + layout.bundle_indices[feature]
    ]
    return bundle_size == layout.multipliers[feature] * layout.radices[feature]
