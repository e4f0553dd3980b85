"""The innermost histogram loops, as portable LLVM IR.

A histogram entry is two int64, or one if it is packed: see `engines.gradients`. Unpacked entries
are read as vectors, so their spans must be aligned.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from llvmlite import ir

from briskboost.jit.intrinsics import INT32, cgutils, emit_prefetch, intrinsic, types
from briskboost.jit.math import ROUNDING_OFFSET
from briskboost.jit.numba_internals.pipeline import add_loop_hint
from briskboost.jit.simd import emit_broadcast, emit_shuffle, emit_vector_address
from briskboost.jit.spans import INT64, emit_item_address

TILE_WIDTH = 16  # In int64 per bin. With 256 bins, a tile fills the L1 cache.
PREFETCH_DISTANCE = 24  # In rows. Covers the latency of main memory.
_PAIR, _FLOAT_PAIR = ir.VectorType(INT64, 2), ir.VectorType(ir.DoubleType(), 2)
_OFFSETS = _FLOAT_PAIR(ROUNDING_OFFSET)


def _pair_to_vector(builder: Any, pair: Any) -> Any:
    vector = ir.Constant(ir.VectorType(pair.type.element, 2), None)
    for position, part in enumerate(cgutils.unpack_tuple(builder, pair)):
        vector = builder.insert_element(vector, part, INT32(position))
    return vector


def _scale_with_offset(
    context: Any, builder: Any, gradient_pairs: Any, row: Any, scales: Any
) -> Any:
    float32_pair = ir.VectorType(ir.FloatType(), 2)
    address = emit_vector_address(
        context, builder, gradient_pairs, builder.add(row, row), float32_pair
    )
    scaled = builder.fmul(builder.fpext(builder.load(address, align=4), _FLOAT_PAIR), scales)
    return builder.bitcast(builder.fadd(scaled, _OFFSETS), _PAIR)


def _quantize_pair(context: Any, builder: Any, gradient_pairs: Any, row: Any, scales: Any) -> Any:
    """Emit `round_to_int` of a row's gradient and hessian times `scales`."""
    quantized = _scale_with_offset(context, builder, gradient_pairs, row, scales)
    return builder.sub(quantized, builder.bitcast(_OFFSETS, _PAIR))


def _add_to_entry(context: Any, builder: Any, entries: Any, index: Any, value: Any) -> None:
    offset = builder.mul(index, INT64(getattr(value.type, "count", 1)))
    entry = emit_vector_address(context, builder, entries, offset, value.type)
    builder.store(builder.add(builder.load(entry), value), entry)


@intrinsic
def add_rounded_pair(
    typing: Any, entries: Any, index: Any, gradient_pairs: Any, row: Any, scales: Any
) -> Any:
    """Add a row's quantized gradient and hessian to an unpacked entry."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        entries, index, gradient_pairs, row, scales = arguments
        quantized = _quantize_pair(
            context, builder, gradient_pairs, row, _pair_to_vector(builder, scales)
        )
        _add_to_entry(context, builder, entries, index, quantized)

    return types.none(entries, types.intp, gradient_pairs, types.intp, scales), generate


def _make_scatter_add(entry_width: int) -> Any:
    @intrinsic
    def scatter_add(
        typing: Any, entries: Any, shape: Any, bins: Any, rows: Any, derivatives: Any
    ) -> Any:
        """Accumulate `rows` in the histograms of one tile of bundles.

        `shape` is (bundle_stride, n_bundles), `bins` is (bins, row_stride), and `derivatives` is
        (gradient_pairs, scales, shifts). Equivalent to:

            for row in rows:
                value = (round(gradient_pairs[row] * scales) << shifts) + a count of 1
                for bundle in range(n_bundles):
                    entries[bundle * bundle_stride + bins[row * row_stride + bundle]] += value

        There is an unrolled loop for each `n_bundles` that fits in TILE_WIDTH, in which a constant
        `bundle_stride` is folded into the address. The loop is bound by loads and stores, so bins
        are read four bytes at a time, and the rounding adds no time.

        PREFETCH_DISTANCE row indices past the end of `rows` must be safe to read.
        """

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            unpack = partial(cgutils.unpack_tuple, builder)
            entries, shape, bin_matrix, rows, derivatives = arguments
            (bundle_stride, n_tile_bundles), (bins, row_stride) = unpack(shape), unpack(bin_matrix)
            gradient_pairs, scales, shifts = unpack(derivatives)
            n_rows = builder.extract_value(rows, 1)
            bits = signature.args[2][0].item.bitwidth
            scales, shifts = _pair_to_vector(builder, scales), _pair_to_vector(builder, shifts)

            def load_item(span: Any, index: Any, checked: bool = True) -> Any:
                item = builder.load(emit_item_address(context, builder, span, index, checked))
                return builder.zext(item, INT64)

            def load_bins(row: Any, n_bundles: int) -> Iterator[Any]:
                start, bundle = builder.mul(row, row_stride), 0
                while bundle < n_bundles:
                    n_loaded = min(32 // bits, 1 << (n_bundles - bundle).bit_length() - 1)
                    address = emit_item_address(
                        context, builder, bins, builder.add(start, INT64(bundle))
                    )
                    address = builder.bitcast(address, ir.IntType(n_loaded * bits).as_pointer())
                    loaded_bins = builder.zext(builder.load(address, align=1), INT64)
                    for shift in range(0, n_loaded * bits, bits):
                        yield builder.and_(
                            builder.lshr(loaded_bins, INT64(shift)), INT64(2**bits - 1)
                        )
                    bundle += n_loaded

            def quantize_row(row: Any) -> Any:
                if entry_width == 2:
                    value = builder.shl(
                        _quantize_pair(context, builder, gradient_pairs, row, scales), shifts
                    )
                    return builder.add(value, _PAIR([0, 1]))
                # These shifts are large enough to discard the rounding offset.
                value = builder.shl(
                    _scale_with_offset(context, builder, gradient_pairs, row, scales), shifts
                )
                value = builder.add(value, emit_shuffle(builder, value, value, [1, 0]))
                return builder.add(builder.extract_element(value, INT32(0)), INT64(1))

            done = builder.append_basic_block()
            switch = builder.switch(n_tile_bundles, done)
            for n_bundles in range(1, TILE_WIDTH // entry_width + 1):
                builder.position_at_end(builder.append_basic_block())
                switch.add_case(INT64(n_bundles), builder.block)
                with cgutils.for_range(builder, n_rows) as loop:
                    prefetch_row = load_item(
                        rows, builder.add(loop.index, INT64(PREFETCH_DISTANCE)), checked=False
                    )
                    emit_prefetch(context, builder, bins, builder.mul(prefetch_row, row_stride))
                    emit_prefetch(
                        context, builder, gradient_pairs, builder.add(prefetch_row, prefetch_row)
                    )
                    row = load_item(rows, loop.index)
                    value = quantize_row(row)
                    for bundle, bin in enumerate(load_bins(row, n_bundles)):
                        index = builder.add(builder.mul(bundle_stride, INT64(bundle)), bin)
                        _add_to_entry(context, builder, entries, index, value)
                    last_block = builder.block
                add_loop_hint(last_block, "unroll.disable")
                builder.branch(done)
            builder.position_at_end(done)

        return types.none(entries, shape, bins, rows, derivatives), generate

    return scatter_add


scatter_add_packed, scatter_add_unpacked = _make_scatter_add(1), _make_scatter_add(2)


def _make_flush(entry_width: int) -> Any:
    @intrinsic
    def flush(typing: Any, entries: Any, histogram: Any, sibling: Any, bit_offsets: Any) -> Any:
        """Write the prefix sums of `entries` to `histogram`, and clear `entries`.

        They are also subtracted from `sibling`, unless it is empty. Only whole vectors are
        processed, and the number of processed entries is returned. `bit_offsets` locates the
        gradient and hessian in a packed entry, and the hessian in a `hessian_count`.
        """

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            entries, histogram, sibling, bit_offsets = arguments
            vector_type, per_vector = ir.VectorType(INT64, 4), 4 // entry_width
            get_address = partial(emit_vector_address, context, builder, llvm_type=vector_type)
            zero = vector_type(None)
            shifts = [
                emit_broadcast(builder, scalar, vector_type)
                for scalar in cgutils.unpack_tuple(builder, bit_offsets)
            ]
            distances = range(entry_width, 3)
            total, *previous_windows = (
                cgutils.alloca_once_value(builder, zero) for _ in [0, *distances]
            )
            n_vectors = builder.udiv(builder.extract_value(histogram, 1), INT64(2 * per_vector))
            subtracts = cgutils.is_not_null(builder, builder.extract_value(sibling, 1))
            with cgutils.for_range(builder, n_vectors) as loop:
                source = get_address(entries, builder.mul(loop.index, INT64(4)))
                window = builder.load(source, align=8)
                builder.store(zero, source, align=8)
                # Add the previous element to each, then the two before those. What remains to add
                # is the prefix sum four elements back, in the same lane of the previous vector.
                for distance, previous_window in zip(distances, previous_windows, strict=True):
                    positions = range(4 - distance, 8 - distance)
                    shifted = emit_shuffle(
                        builder, builder.load(previous_window), window, positions
                    )
                    builder.store(window, previous_window)
                    window = builder.add(window, shifted)
                totals = builder.add(builder.load(total), window)
                builder.store(totals, total)
                parts = [totals] if entry_width == 2 else _unpack_vector(builder, totals, *shifts)
                start = builder.mul(loop.index, INT64(2 * per_vector))
                offsets = [
                    builder.add(start, INT64(4 * part_index)) for part_index in range(len(parts))
                ]
                for offset, part in zip(offsets, parts, strict=True):
                    builder.store(part, get_address(histogram, offset), align=8)
                with builder.if_then(subtracts):
                    for offset, part in zip(offsets, parts, strict=True):
                        difference = builder.sub(
                            builder.load(get_address(sibling, offset), align=8), part
                        )
                        builder.store(difference, get_address(sibling, offset), align=8)
            return builder.mul(n_vectors, INT64(per_vector))

        return types.intp(entries, histogram, sibling, bit_offsets), generate

    return flush


def _unpack_vector(
    builder: Any, packed: Any, gradient_shift: Any, hessian_shift: Any, count_bits: Any
) -> Any:
    """Convert four packed entries to two vectors of two unpacked entries."""
    packed = emit_shuffle(
        builder, packed, packed, [0, 2, 1, 3]
    )  # Avoids cross-lane shuffles below.

    def mask_below(bit: Any) -> Any:
        return builder.and_(packed, builder.not_(builder.shl(packed.type(-1), bit)))

    hessians = builder.shl(builder.lshr(mask_below(gradient_shift), hessian_shift), count_bits)
    gradients = builder.ashr(packed, gradient_shift)
    hessian_counts = builder.or_(hessians, mask_below(hessian_shift))
    return [
        emit_shuffle(builder, gradients, hessian_counts, [i, i + 4, i + 2, i + 6]) for i in (0, 1)
    ]


flush_packed, flush_unpacked = _make_flush(1), _make_flush(2)
