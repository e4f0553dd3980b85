"""Rebinds a function's callees, so that the CPU and the GPU can compile the same source."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import CellType, FunctionType
from typing import Any

from briskboost.jit.structs import Struct, get_struct_fields


def rebind_callees(function: Any, translate: Callable[[Any], Any], cuda_namespace: Any) -> Any:
    """Return a copy of `function` that calls `translate(callee)` for each function that it uses.

    In the copy, the global `cuda` is `cuda_namespace`.
    """

    def rebind(value: Any) -> Any:
        return translate(value) if inspect.isfunction(value) else value

    code, names = function.__code__, function.__globals__ | {"cuda": cuda_namespace}
    names |= {name: rebind(names[name]) for name in code.co_names if name in names}
    closure = tuple(CellType(rebind(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(code, names, argdefs=function.__defaults__, closure=closure)


def translate_function_fields(struct: Struct, translate: Callable[[Any], Any]) -> Struct:
    """Return a copy of `struct` with `translate(function)` for each field that is a function."""
    fields = get_struct_fields(struct)
    functions = {name: translate(value) for name, value in fields.items() if callable(value)}
    return replace(struct, **functions)  # type: ignore[type-var]
