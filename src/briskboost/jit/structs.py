"""Structs of arrays and constants, passed to a kernel as a single address.

Numba spends about a microsecond on each array argument, and a small tree needs dozens of calls.
"""

import functools
import hashlib
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import mviewbuf
from numba.core import cgutils, types
from numba.extending import NativeValue, lower_getattr_generic, models, register_model, unbox

from briskboost.jit.decorators import get_numba_type
from briskboost.jit.numba_internals.cache import EXTERNAL_MARKER
from briskboost.jit.numba_internals.templates import register_field_typing
from briskboost.jit.spans import INT64, SpanType
from briskboost.utils.dtypes import Integers


class Struct:
    """Base class of the frozen dataclasses that kernels take as arguments.

    A field is a contiguous array (flat inside kernels), an int, a float, another struct or a
    `jitable` function. Kernels read fields by name, and may write to the arrays. A bool or a
    function is part of the struct's type, so kernels are compiled for each distinct value.
    """

    def __post_init__(self) -> None:
        fields = dict(vars(self))
        field_types, slots = zip(*map(_encode_field, fields.values()), strict=True)
        memory = np.array(slots, np.int64)
        struct_type = _get_struct_type(type(self).__name__, tuple(fields), field_types)
        vars(self).update(
            _memory=memory, _address=get_array_address(memory), _numba_type_=struct_type
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has new addresses.
        return type(self), tuple(get_struct_fields(self).values())


def get_struct_fields(struct: Struct) -> dict[str, Any]:
    return {name: value for name, value in vars(struct).items() if name[0] != "_"}


def get_struct_address(struct: Struct) -> int:
    """Return the address that kernels receive for `struct`."""
    return vars(struct)["_address"]


def get_struct_memory(struct: Struct) -> Integers:
    """Return the encoded fields at `get_struct_address(struct)`, such as to copy them to a GPU."""
    return vars(struct)["_memory"]


def get_array_address(array: Any) -> int:
    """Return `array.ctypes.data`, five times faster."""
    return mviewbuf.memoryview_get_buffer(array, True)


def _encode_field(value: Any) -> tuple[Any, tuple[int, int]]:
    """Return the Numba type of a field, and the two int64 slots that store it."""
    if isinstance(value, np.ndarray):
        if not (value.flags.c_contiguous and value.flags.aligned):
            raise ValueError(
                f"Struct arrays must be C-contiguous and aligned, got strides {value.strides}."
            )
        return _get_span_type(value.dtype), (get_array_address(value), value.size)
    if hasattr(getattr(value, "data", None), "ptr"):  # A device array.
        return _get_array_type(value.dtype), (value.data.ptr, value.size)
    if isinstance(value, Struct):
        return get_numba_type(value), (get_struct_address(value), 0)
    if isinstance(value, float):
        return types.float64, (int(np.float64(value).view(np.int64)), 0)
    if isinstance(value, bool):
        return types.BooleanLiteral(value), (0, 0)
    if callable(value):
        return value, (0, 0)
    return types.int64, (value.__index__(), 0)


@functools.cache
def _get_span_type(dtype: np.dtype[Any]) -> SpanType:
    return SpanType(numba.from_dtype(dtype))


@functools.cache
def _get_array_type(dtype: np.dtype[Any]) -> Any:
    return types.Array(numba.from_dtype(dtype), 1, "C")


class StructType(types.Type):
    def __init__(self, name: str, names: tuple[str, ...], field_types: tuple[Any, ...]) -> None:
        self.fields = dict(zip(names, field_types, strict=True))
        type_names = [
            str(field_type)
            if isinstance(field_type, types.Type)
            else _get_function_name(field_type)
            for field_type in field_types
        ]
        if any(EXTERNAL_MARKER in type_name for type_name in type_names):
            name = EXTERNAL_MARKER + name
        # The name is part of every symbol, so it is shortened to a digest.
        # The class distinguishes a jitable function from its CUDA device function.
        class_names = [type(field_type).__name__ for field_type in field_types]
        digest = hashlib.sha256(str((names, type_names, class_names)).encode()).hexdigest()[:16]
        super().__init__(f"{name}_{digest}")


def _get_function_name(function: Any) -> str:
    """Identify `function` by name only if it is in this package, whose sources are hashed.

    External code can change while its name stays the same.
    """
    if (function.__module__ or "").partition(".")[0] == __name__.partition(".")[0]:
        return f"{function.__module__}.{function.__qualname__}"
    return f"{EXTERNAL_MARKER}{id(function)}"


_get_struct_type = functools.cache(StructType)


@register_model(StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, struct: StructType) -> None:
        super().__init__(manager, struct, INT64.as_pointer())


@unbox(StructType)
def _unbox_struct(struct: StructType, instance: Any, unboxer: Any) -> NativeValue:
    address = unboxer.pyapi.object_getattr_string(instance, "_address")
    pointer = unboxer.pyapi.long_as_voidptr(address)
    unboxer.pyapi.decref(address)
    return NativeValue(unboxer.builder.bitcast(pointer, INT64.as_pointer()))


def _resolve_field(typing_context: Any, struct: StructType, name: str) -> Any:
    field_type = struct.fields.get(name)
    if field_type is None or isinstance(field_type, types.Type):
        return types.unliteral(field_type)
    return typing_context.resolve_value_type(field_type)


register_field_typing(StructType, _resolve_field)


def _assume_global(builder: Any, pointer: Any) -> None:
    """Declare that `pointer` is in global memory, for which a GPU has faster instructions.

    With an address space cast, the CUDA 13.0 compiler hangs on a selection between two arrays.
    """
    function_type = ir.FunctionType(cgutils.bool_t, [cgutils.voidptr_t])
    is_global = cgutils.get_or_insert_function(
        builder.module, function_type, "llvm.nvvm.isspacep.global"
    )
    builder.assume(builder.call(is_global, [builder.bitcast(pointer, cgutils.voidptr_t)]))


@lower_getattr_generic(StructType)
def _lower_getattr(context: Any, builder: Any, struct: StructType, memory: Any, name: str) -> Any:
    field_type = struct.fields[name]
    if not isinstance(field_type, types.Type):
        return context.get_dummy_value()
    if isinstance(field_type, types.BooleanLiteral):
        return cgutils.true_bit if field_type.literal_value else cgutils.false_bit

    def load_slot(slot: int, llvm_type: Any) -> Any:
        address = builder.gep(memory, [INT64(2 * list(struct.fields).index(name) + slot)])
        value = builder.load(builder.bitcast(address, llvm_type.as_pointer()))
        # Fields are immutable, so a loop need not reload them after each store.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    if isinstance(field_type, types.Array):
        array, item_type = (
            context.make_array(field_type)(context, builder),
            context.get_data_type(field_type.dtype),
        )
        data = load_slot(0, item_type.as_pointer())
        # CUDA 13.0 miscompiles this for records.
        if not isinstance(field_type.dtype, types.Record):
            _assume_global(builder, data)
        stride = INT64(context.get_abi_sizeof(item_type))
        layout = {"shape": [load_slot(1, INT64)], "strides": [stride], "itemsize": stride}
        context.populate_array(array, data=data, meminfo=None, **layout)
        return array._getvalue()
    value_type = context.get_value_type(field_type)
    if isinstance(field_type, SpanType):
        members = [
            load_slot(slot, member_type) for slot, member_type in enumerate(value_type.elements)
        ]
        return cgutils.make_anonymous_struct(builder, members)
    return load_slot(0, value_type)
