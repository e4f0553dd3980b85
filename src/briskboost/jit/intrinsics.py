"""Machine operations that have no Python syntax, as portable LLVM intrinsics.

Other packages import Numba's `intrinsic`, `types` and `cgutils` from this module.
"""

import os
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from briskboost.jit.spans import INT64, SpanType, emit_item_address

INT32 = ir.IntType(32)


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def _make_prefetch(cache_level: int) -> Any:
    @intrinsic
    def prefetch(typing_context: Any, span: Any, index: Any) -> Any:
        """Prefetch `span[index]` into the cache at `cache_level`. `index` may be out of bounds."""

        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            emit_prefetch(context, builder, arguments[0], arguments[1], cache_level)

        return types.none(span, types.intp), codegen

    return prefetch


prefetch, prefetch_l2 = _make_prefetch(1), _make_prefetch(2)


def emit_prefetch(context: Any, builder: Any, span: Any, index: Any, cache_level: int = 1) -> None:
    address = emit_item_address(context, builder, span, index, checked=False)
    address = builder.bitcast(address, cgutils.voidptr_t)
    is_write, locality, is_data = INT32(0), INT32(4 - cache_level), INT32(1)
    _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, is_write, locality, is_data)


@intrinsic(prefer_literal=True)
def allocate_stack_int64(typing_context: Any, length: Any) -> Any:
    """Return an int64 span of constant `length` on the stack, valid until the caller returns."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        buffer = cgutils.alloca_once(builder, ir.ArrayType(INT64, length.literal_value))
        data = builder.bitcast(buffer, INT64.as_pointer())
        return cgutils.make_anonymous_struct(builder, [data, INT64(length.literal_value)])

    return SpanType(types.int64)(length), codegen


@intrinsic
def as_span(typing_context: Any, array: Any) -> Any:
    """View a contiguous array argument as a span. This is faster than wrapping it in a struct."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array_struct = context.make_array(array)(context, builder, arguments[0])
        return cgutils.make_anonymous_struct(builder, [array_struct.data, array_struct.nitems])

    return SpanType(array.dtype)(array), codegen


@intrinsic
def span_from_address(typing_context: Any, address: Any, length: Any, prototype: Any) -> Any:
    """Return a span with the type of `prototype`, on memory that the caller keeps alive."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = builder.inttoptr(arguments[0], context.get_value_type(prototype).elements[0])
        return cgutils.make_anonymous_struct(builder, [data, arguments[1]])

    return prototype(types.intp, types.intp, prototype), codegen


@intrinsic
def is_unordered(typing_context: Any, first: Any, second: Any) -> Any:
    """Return whether either operand is NaN, hinted as unlikely. Comparing them computes this."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        has_nan = builder.fcmp_unordered("uno", *arguments)
        return _emit_call(builder, "llvm.expect.i1", has_nan.type, has_nan, cgutils.false_bit)

    return types.boolean(types.float64, types.float64), codegen


@intrinsic
def add_reassociative(typing_context: Any, total: Any, term: Any) -> Any:
    """Return `total + term`, allowing LLVM to reorder a loop's additions to vectorize it."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(*arguments, flags=("reassoc",))

    return types.float64(types.float64, types.float64), codegen


@intrinsic
def atomic_load(typing_context: Any, span: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(emit_item_address(context, builder, *arguments), "acquire", 8)

    return types.int64(span, types.intp), codegen


def _make_atomic_update(operation: str) -> Any:
    @intrinsic
    def update(typing_context: Any, span: Any, index: Any, operand: Any) -> Any:
        """Update `span[index]` atomically, and return its previous value."""

        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = emit_item_address(context, builder, *arguments[:2])
            return builder.atomic_rmw(operation, address, arguments[2], "acq_rel")

        return types.int64(span, types.intp, types.int64), codegen

    return update


atomic_add = _make_atomic_update("add")
atomic_exchange = _make_atomic_update("xchg")


@intrinsic
def pause_cpu(typing_context: Any) -> Any:
    """Signal to the processor that this is a spin-wait loop."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if builder.module.triple.startswith("x86"):
            _emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.none(), codegen


@intrinsic
def yield_thread(typing_context: Any) -> Any:
    """Yield the core to another runnable thread, if there is one."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit_call(builder, "SwitchToThread" if os.name == "nt" else "sched_yield", INT32)

    return types.none(), codegen


@intrinsic
def select_branchless(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select an integer by an unpredictable `condition`. On Intel, LLVM would emit a branch."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        selected = builder.select(*arguments)
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selected

    return types.intp(types.boolean, types.intp, types.intp), codegen
