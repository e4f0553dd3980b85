"""SIMD support: emitters for LLVM vectors, and a vector of eight float64 for kernels.

Comparing two such vectors gives 1.0 or 0.0 in each lane, and 0.0 for NaN.
"""

import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model

from briskboost.jit.intrinsics import INT32
from briskboost.jit.numba_internals.templates import register_call_typing
from briskboost.jit.spans import INT64, emit_item_address

N_LANES = 8
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), N_LANES)


def emit_vector_address(context: Any, builder: Any, span: Any, index: Any, llvm_type: Any) -> Any:
    if isinstance(llvm_type, ir.VectorType):  # Bounds-check the last lane, if enabled.
        emit_item_address(context, builder, span, builder.add(index, INT64(llvm_type.count - 1)))
    return builder.bitcast(emit_item_address(context, builder, span, index), llvm_type.as_pointer())


def emit_broadcast(builder: Any, item: Any, llvm_type: Any) -> Any:
    first = builder.insert_element(ir.Constant(llvm_type, None), item, INT32(0))
    return emit_shuffle(builder, first, first, [0] * llvm_type.count)


def emit_shuffle(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    """Emit a vector of the items at `indices` in the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(list(indices)))


class _VectorType(types.Type):
    pass


_vector_type = _VectorType("Float64Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


def _register_operator(operation: Any, instruction: str, comparison: str = "") -> None:
    def resolve_call(*argument_types: Any) -> Any:
        if argument_types == (_vector_type, _vector_type):
            return _vector_type(_vector_type, _vector_type)

    @lower_builtin(operation, _VectorType, _VectorType)
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if comparison:
            mask = getattr(builder, instruction)(comparison, *arguments)
            return builder.select(
                mask, _LLVM_VECTOR([1.0] * N_LANES), _LLVM_VECTOR([0.0] * N_LANES)
            )
        return getattr(builder, instruction)(*arguments)

    register_call_typing(operation, resolve_call)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")
_register_operator(operator.gt, "fcmp_ordered", ">")
_register_operator(operator.le, "fcmp_ordered", "<=")


@intrinsic
def load_vector(typing_context: Any, span: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        span, index = arguments
        return builder.load(
            emit_vector_address(context, builder, span, index, _LLVM_VECTOR), align=8
        )

    return _vector_type(span, types.intp), codegen


@intrinsic
def store_vector(typing_context: Any, span: Any, index: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        span, index, vector = arguments
        builder.store(
            vector, emit_vector_address(context, builder, span, index, _LLVM_VECTOR), align=8
        )

    return types.none(span, types.intp, _vector_type), codegen


@intrinsic
def multiply_add(typing_context: Any, first: Any, second: Any, term: Any) -> Any:
    """Return `first * second + term`. Implicit fusion could differ between batch sizes."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR] * 3)
        name = f"llvm.fmuladd.v{N_LANES}f64"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, arguments)

    return _vector_type(_vector_type, _vector_type, _vector_type), codegen


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_broadcast(builder, arguments[0], _LLVM_VECTOR)

    return _vector_type(types.float64), codegen
