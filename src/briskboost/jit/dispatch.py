"""Call a kernel whose run time is shorter than Numba's argument type dispatch."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from numba.extending import NativeValue, models, register_model, unbox

from briskboost.jit.decorators import compile_entry_point, get_numba_type
from briskboost.jit.spans import INT64
from briskboost.jit.structs import Struct, StructType, get_struct_address


class _AddressType(StructType):
    """A struct passed as an integer address, which saves an attribute lookup."""


@register_model(_AddressType)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, struct: _AddressType) -> None:
        super().__init__(manager, struct, INT64.as_pointer())


@unbox(_AddressType)
def _unbox_address(struct: _AddressType, address: Any, unboxer: Any) -> NativeValue:
    pointer = unboxer.pyapi.long_as_voidptr(address)
    return NativeValue(unboxer.builder.bitcast(pointer, INT64.as_pointer()))


@functools.cache
def _get_address_type(name: str, struct: StructType) -> _AddressType:
    return _AddressType(f"{name}At", tuple(struct.fields), tuple(struct.fields.values()))


def bind_unchecked(
    function: Callable[..., Any], struct: Struct, *example_arguments: Any
) -> Callable[..., Any]:
    """Bind `struct` as the first argument of the kernel `function`, without type checks.

    The caller must keep `struct` alive, and pass arguments of the types of `example_arguments`.
    """
    address_type = _get_address_type(type(struct).__name__, get_numba_type(struct))
    entry_point = compile_entry_point(
        function, (address_type, *map(numba.typeof, example_arguments))
    )
    return functools.partial(entry_point, get_struct_address(struct))
