"""A division-free upper bound on a feature's split score, used to skip most full scans.

With L2 added to each child's hessian, a split scores at most
G^2 / H + (G_left - H_left G / H)^2 H / (H_left H_right). L1 and leaf bounds only lower that.
"""

from typing import Any

from llvmlite import ir

from briskboost.engines.splitting.gain import unpack_hessian
from briskboost.engines.splitting.numerical import find_valid_bin_range, get_missing_sums
from briskboost.jit.decorators import jitable
from briskboost.jit.intrinsics import cgutils, intrinsic, types
from briskboost.jit.math import ROUNDING_OFFSET, int_to_float
from briskboost.jit.simd import emit_broadcast, emit_shuffle, emit_vector_address
from briskboost.jit.spans import INT64
from briskboost.utils.dtypes import Integers, Record

_VECTOR_WIDTH = 8
_MIN_BINS = 32  # With fewer, the full scan is as fast.
_ROUNDING_MARGIN = 1e-9


@jitable
def can_exceed_gain(score: float, histogram: Integers, params: Record) -> bool:
    """Return False only if no split of the cumulative `histogram` reaches `score`."""
    if len(histogram) < 2 * _MIN_BINS:
        return True
    gradient = int_to_float(histogram[len(histogram) - 2])
    hessian = int_to_float(unpack_hessian(histogram[len(histogram) - 1], params)) + 2 * params.l2
    mean = gradient / hessian
    threshold = (score * (1 - _ROUNDING_MARGIN) - gradient * mean) / hessian
    if not threshold > 0:
        return True
    missing_gradient, missing_hessian_count = get_missing_sums(histogram)
    for missing_left in range(1 + (missing_hessian_count > 0)):
        extra_gradient = missing_left * missing_gradient
        extra_hessian_count = missing_left * missing_hessian_count
        start, stop = find_valid_bin_range(histogram, extra_hessian_count, params)
        extra_hessian = int_to_float(unpack_hessian(extra_hessian_count, params)) + params.l2
        integers = (extra_gradient, params.count_bits)
        floats = (extra_hessian, hessian, mean, threshold)
        if start < stop and (
            stop - start < _VECTOR_WIDTH
            or _has_bin_above_threshold(histogram[2 * start : 2 * stop], integers, floats)
        ):
            return True
    return False


@intrinsic
def _has_bin_above_threshold(typing: Any, histogram: Any, integers: Any, floats: Any) -> Any:
    """Return whether any of the (at least _VECTOR_WIDTH) bins satisfies

        (left_gradient - mean * left_hessian) ** 2
            > threshold * left_hessian * (hessian - left_hessian)

    with the extra gradient and hessian added to the left child. Auto-vectorized, this loop would
    spend a third of its time on shuffles that preserve the order of the bins.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        histogram, integers, floats = arguments
        int_vector, float_vector = (
            ir.VectorType(element_type, _VECTOR_WIDTH) for element_type in (INT64, ir.DoubleType())
        )
        extra_gradient, count_bits = (
            emit_broadcast(builder, scalar, int_vector)
            for scalar in cgutils.unpack_tuple(builder, integers)
        )
        extra_hessian, hessian, mean, threshold = (
            emit_broadcast(builder, scalar, float_vector)
            for scalar in cgutils.unpack_tuple(builder, floats)
        )
        offset, fused = float_vector(ROUNDING_OFFSET), {"flags": ("contract",)}
        offset_bits = builder.bitcast(offset, int_vector)
        gradient_bits = builder.add(offset_bits, extra_gradient)
        scaled_threshold = builder.fmul(threshold, hessian)

        def to_float(integers: Any, bits: Any) -> Any:
            return builder.fsub(builder.bitcast(builder.add(integers, bits), float_vector), offset)

        def subtract_product(total: Any, factor: Any, other_factor: Any) -> Any:
            return builder.fsub(total, builder.fmul(factor, other_factor, **fused), **fused)

        signs = cgutils.alloca_once_value(builder, int_vector(None))
        length = builder.extract_value(histogram, 1)
        last = builder.sub(length, INT64(2 * _VECTOR_WIDTH))  # The last two vectors may overlap.
        with cgutils.for_range_slice(builder, INT64(0), length, INT64(2 * _VECTOR_WIDTH)) as (
            index,
            _,
        ):
            index = builder.select(builder.icmp_signed("<", index, last), index, last)
            low, high = [
                builder.load(
                    emit_vector_address(context, builder, histogram, position, int_vector), align=8
                )
                for position in (index, builder.add(index, INT64(_VECTOR_WIDTH)))
            ]
            even_indices = [
                i + half for i in range(0, _VECTOR_WIDTH, 2) for half in (0, _VECTOR_WIDTH)
            ]
            gradients, hessian_counts = (
                emit_shuffle(builder, low, high, [i + k for i in even_indices]) for k in (0, 1)
            )
            left = to_float(builder.lshr(hessian_counts, count_bits), offset_bits)
            left = builder.fadd(left, extra_hessian)
            excess = subtract_product(to_float(gradients, gradient_bits), mean, left)
            margin = subtract_product(
                builder.fmul(left, subtract_product(scaled_threshold, threshold, left)),
                excess,
                excess,
            )
            builder.store(
                builder.or_(builder.load(signs), builder.bitcast(margin, int_vector)), signs
            )
        negative = builder.icmp_signed("<", builder.load(signs), int_vector(None))
        return cgutils.is_not_null(builder, builder.bitcast(negative, ir.IntType(_VECTOR_WIDTH)))

    return types.boolean(histogram, integers, floats), generate
