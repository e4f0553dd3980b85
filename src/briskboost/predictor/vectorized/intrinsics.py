"""SIMD intrinsics for a block of rows, in portable LLVM IR that is lowered to any register width.

Byte spans are read as consecutive planes, each with one byte for every row of the block.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from briskboost.jit.intrinsics import INT32, cgutils, intrinsic, types
from briskboost.jit.simd import emit_broadcast, emit_vector_address
from briskboost.jit.spans import INT64, emit_item_address

BLOCK_ROWS = 256  # One byte for each row fills half of the AVX2 registers.
VECTOR_WIDTH = 4  # The number of float64 values in an AVX2 register.
_N_ACCUMULATORS = 16
_BYTE_VECTOR = ir.VectorType(ir.IntType(8), 64)


def _make_program_intrinsic(update: Callable[..., Any], is_masked: bool) -> Any:
    @intrinsic
    def run_instructions(typing_context: Any, instructions: Any, planes: Any, states: Any) -> Any:
        """Compute the following, where `states` and `planes[i]` are whole planes:

            states[:] = 0
            for instruction in instructions:
                passes = planes[instruction.plane] & instruction.mask >= instruction.minimum
                states[:] = update(states, passes, instruction.source, instruction.target)

        The states stay in registers, so an instruction finishes one chunk before the next.
        """

        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            records, planes, states = arguments
            chunk_starts = [
                INT64(row_start) for row_start in range(0, BLOCK_ROWS, _BYTE_VECTOR.count)
            ]
            chunks = [
                cgutils.alloca_once_value(builder, ir.Constant(_BYTE_VECTOR, None))
                for _ in chunk_starts
            ]
            with cgutils.for_range(builder, builder.extract_value(records, 1)) as loop:
                instruction = emit_item_address(context, builder, records, loop.index)

                def load_field(name: str, field_type: Any = _BYTE_VECTOR.element) -> Any:
                    offset = instructions.item.offset(name)
                    return builder.load(
                        cgutils.get_record_member(builder, instruction, offset, field_type)
                    )

                plane = builder.mul(
                    builder.zext(load_field("plane", INT32), INT64), INT64(BLOCK_ROWS)
                )
                names = "mask", "minimum", "source", "target"
                mask, minimum, source, target = (
                    emit_broadcast(builder, load_field(name), _BYTE_VECTOR) for name in names
                )
                for row_start, chunk in zip(chunk_starts, chunks, strict=True):
                    address = emit_vector_address(
                        context, builder, planes, builder.add(plane, row_start), _BYTE_VECTOR
                    )
                    values = builder.load(address, align=1)
                    values = builder.and_(values, mask) if is_masked else values
                    passes = builder.icmp_signed(">=", values, minimum)
                    builder.store(
                        update(builder, builder.load(chunk), passes, source, target), chunk
                    )
            for row_start, chunk in zip(chunk_starts, chunks, strict=True):
                address = emit_vector_address(context, builder, states, row_start, _BYTE_VECTOR)
                builder.store(builder.load(chunk), address, align=1)

        return types.none(instructions, planes, states), codegen

    return run_instructions


def _move_state(builder: Any, states: Any, passes: Any, source: Any, target: Any) -> Any:
    """`states` depends on the previous instruction, so as few operations as possible use it."""
    moved = builder.select(passes, target, source)
    return builder.select(builder.icmp_signed("==", states, source), moved, states)


def _set_bit(builder: Any, states: Any, passes: Any, source: Any, target: Any) -> Any:
    return builder.or_(states, builder.and_(builder.sext(passes, _BYTE_VECTOR), target))


move_states = _make_program_intrinsic(_move_state, is_masked=False)
move_states_masked = _make_program_intrinsic(_move_state, is_masked=True)
set_bits = _make_program_intrinsic(_set_bit, is_masked=False)
set_bits_masked = _make_program_intrinsic(_set_bit, is_masked=True)


def _make_gather_add(vector_width: int, n_accumulators: int) -> Any:
    item_type = (
        ir.DoubleType() if vector_width == 1 else ir.VectorType(ir.DoubleType(), vector_width)
    )

    @intrinsic
    def gather_add(
        typing_context: Any,
        totals: Any,
        stride: Any,
        n_rows: Any,
        items: Any,
        starts: Any,
        indices: Any,
    ) -> Any:
        """Compute the following for scalar or vector items, with `n_rows` rounded up in the block:

            for row in range(n_rows):
                for i, start in enumerate(starts):
                    totals[row * stride] += items[start + indices[i * BLOCK_ROWS + row]]

        Several rows' totals stay in registers, so an addition takes about a cycle. A gather
        instruction takes longer than that on most processors.
        """

        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            totals, stride, n_rows, items, starts, indices = arguments

            def get_address(span: Any, index: Any) -> Any:
                return emit_vector_address(context, builder, span, index, item_type)

            accumulators = [cgutils.alloca_once(builder, item_type) for _ in range(n_accumulators)]
            row_loop = cgutils.for_range_slice(builder, INT64(0), n_rows, INT64(n_accumulators))
            with row_loop as (row_start, _):
                rows = [builder.add(row_start, INT64(i)) for i in range(n_accumulators)]
                targets = [get_address(totals, builder.mul(row, stride)) for row in rows]
                for total, target in zip(accumulators, targets, strict=True):
                    builder.store(builder.load(target, align=8), total)
                with cgutils.for_range(builder, builder.extract_value(starts, 1)) as loop:
                    start = builder.load(emit_item_address(context, builder, starts, loop.index))
                    start = builder.mul(start, INT64(vector_width))
                    block = builder.add(builder.mul(loop.index, INT64(BLOCK_ROWS)), row_start)
                    table = get_address(items, start)
                    for i, total in enumerate(accumulators):
                        if i % 4 == 0:  # Loads have a lower throughput than shifts.
                            packed = emit_item_address(
                                context, builder, indices, builder.add(block, INT64(i))
                            )
                            packed = builder.load(
                                builder.bitcast(packed, INT32.as_pointer()), align=1
                            )
                        index = builder.and_(builder.lshr(packed, INT32(i % 4 * 8)), INT32(255))
                        index = builder.zext(index, INT64)
                        # Called only for its bounds check.
                        get_address(
                            items, builder.add(start, builder.mul(index, INT64(vector_width)))
                        )
                        term = builder.load(builder.gep(table, [index]), align=8)
                        builder.store(builder.fadd(builder.load(total), term), total)
                for total, target in zip(accumulators, targets, strict=True):
                    builder.store(builder.load(total), target, align=8)

        return types.none(totals, types.intp, types.intp, items, starts, indices), codegen

    return gather_add


gather_add_scalars = _make_gather_add(1, _N_ACCUMULATORS)
gather_add_vectors = _make_gather_add(VECTOR_WIDTH, _N_ACCUMULATORS // 2)
