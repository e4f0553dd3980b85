"""Compiles a kernel to a GPU's machine code with numba-cuda."""

import functools
import re
from typing import Any
from unittest import mock

import numba
import numpy as np
from cuda.core import Program, ProgramOptions
from numba import cuda

from briskboost.engines.cuda.callees import rebind_callees, translate_function_fields
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Floats, Integers

_MAX_BLOCK_THREADS = 1024


def compile_ptx(kernel: Any, arguments: tuple[Any, ...], capability: tuple[int, int]) -> str:
    """Compile `kernel` for the types of `arguments`: structs, then ints and floats."""
    # numba-cuda 0.30 reads this attribute as it loads its compiler, and NumPy 2.5 has removed it.
    with mock.patch.object(np, "row_stack", lambda rows: np.vstack(rows), create=True):
        ptx, _ = cuda.compile(
            rebind_callees(kernel, _make_device_function, cuda),
            numba.void(*map(_get_argument_type, arguments)),
            device=False,
            abi="numba",
            cc=capability,
            launch_bounds=(_MAX_BLOCK_THREADS, 1),  # Limits the registers of a thread.
        )
    return ptx


def assemble_ptx(ptx: str, capability: tuple[int, int]) -> tuple[str, bytes]:
    """Return the kernel's symbol and cubin. An older driver could not assemble `ptx` itself."""
    program = Program(ptx, "ptx", ProgramOptions(arch="sm_{}{}".format(*capability)))
    return re.findall(r"\.entry (\S+?)\(", ptx)[0], bytes(program.compile("cubin").code)


def _get_argument_type(value: Any) -> Any:
    """Return the type of an argument. A struct's functions become device functions."""
    if isinstance(value, Struct):
        value = translate_function_fields(value, _make_device_function)
    return numba.typeof(value)


@functools.cache
def _make_device_function(function: Any) -> Any:
    """Return the device function that has the source of `function`."""
    # numba-cuda lets a function return a view only if it is inlined.
    returns_view = function.__annotations__.get("return") in (Array, Floats, Integers)
    decorate = cuda.jit(device=True, inline="always" if returns_view else "never")
    return decorate(
        functools.wraps(function)(rebind_callees(function, _make_device_function, cuda))
    )
