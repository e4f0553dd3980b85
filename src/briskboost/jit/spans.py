"""The span: a flat array inside a kernel, represented as a pointer and a length.

A span supports only indexing, slicing and `len`. Numba's arrays test every index for wraparound,
which prevents vectorization, and take far longer to compile. Bounds are checked only with
NUMBA_BOUNDSCHECK=1.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model

from briskboost.jit.numba_internals.templates import register_call_typing

INT64 = ir.IntType(64)


class SpanType(types.Type):
    def __init__(self, item: types.Type) -> None:
        self.item = item
        super().__init__(f"Span[{item}]")


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: SpanType) -> None:
        super().__init__(manager, span, [("data", types.CPointer(span.item)), ("size", types.intp)])


def emit_item_address(
    context: Any, builder: Any, span: Any, index: Any, checked: bool = True
) -> Any:
    """Emit a pointer to `span[index]`. If `checked` is False, `index` may be out of bounds."""
    if checked and context.enable_boundscheck:
        is_out_of_bounds = builder.icmp_unsigned(">=", index, builder.extract_value(span, 1))
        with cgutils.if_unlikely(builder, is_out_of_bounds):
            context.call_conv.return_user_exc(builder, IndexError, ("span index out of range",))
    return builder.gep(builder.extract_value(span, 0), [index], inbounds=checked)


def _resolve_len(span: Any) -> Any:
    if isinstance(span, SpanType):
        return types.intp(span)


def _resolve_getitem(span: Any, index: Any) -> Any:
    if isinstance(span, SpanType):
        if isinstance(index, types.SliceType):
            return span(span, types.slice2_type)
        return span.item(span, types.intp)


def _resolve_setitem(span: Any, index: Any, value: Any) -> Any:
    if isinstance(span, SpanType):
        return types.none(span, types.intp, span.item)


register_call_typing(len, _resolve_len)
register_call_typing(operator.getitem, _resolve_getitem)
register_call_typing(operator.setitem, _resolve_setitem)


@lower_builtin(len, SpanType)
def _lower_len(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _lower_getitem(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    address = emit_item_address(context, builder, *arguments)
    return context.unpack_value(builder, signature.return_type, address)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _lower_setitem(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span, index, value = arguments
    context.pack_value(
        builder, signature.args[2], value, emit_item_address(context, builder, span, index)
    )
    return context.get_dummy_value()


@lower_builtin(operator.getitem, SpanType, types.SliceType)
def _lower_slice(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span, bounds = arguments
    start, stop = (builder.extract_value(bounds, field) for field in (0, 1))
    length = builder.extract_value(span, 1)
    stop = builder.select(builder.icmp_signed("<", stop, length), stop, length)
    span = builder.insert_value(span, emit_item_address(context, builder, span, start, False), 0)
    return builder.insert_value(span, builder.sub(stop, start), 1)


@intrinsic
def get_item_bits(typing_context: Any, span: Any) -> Any:
    """Return the bit width of a span's integers, as a compile-time constant."""
    return types.intp(span), lambda *_: INT64(span.item.bitwidth)


@intrinsic
def reinterpret_span(typing_context: Any, span: Any, prototype: Any) -> Any:
    """View the memory of `span` with the item type of `prototype`."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data, length = cgutils.unpack_tuple(builder, arguments[0], 2)
        data = builder.bitcast(data, context.get_value_type(prototype).elements[0])
        length = builder.udiv(
            builder.mul(length, INT64(span.item.bitwidth)), INT64(prototype.item.bitwidth)
        )
        return cgutils.make_anonymous_struct(builder, [data, length])

    return prototype(span, prototype), codegen
