"""Decorators that compile Python functions to machine code.

A `kernel` is called from Python; a `jitable` function is called from kernels. Neither may allocate:
they use memory that Python owns, so there is no reference counting to compile or contend for.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, cast, overload

import numba
from numba.core import config, types

from briskboost.jit.numba_internals.compiler import create_dispatcher, register_jitable


class _DisabledKernel:
    """Raises on use, not on import. Kernels call LLVM intrinsics, so Python cannot run them."""

    def compile(self, *arguments: Any) -> NoReturn:
        raise RuntimeError(
            "briskboost requires Numba's compiler, but NUMBA_DISABLE_JIT is set. Unset it."
        )

    __call__ = compile


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on first use, cache it on disk, and release the GIL while it runs."""
    return cast(Function, _DisabledKernel() if config.DISABLE_JIT else create_dispatcher(function))


@overload
def jitable[Function: Callable[..., Any]](function: Function) -> Function: ...


@overload
def jitable[Function: Callable[..., Any]](
    *, inline: bool = False, contract: bool = False, vector_width: int = 0
) -> Callable[[Function], Function]: ...


def jitable(
    function: Any = None, *, inline: bool = False, contract: bool = False, vector_width: int = 0
) -> Any:
    """Make `function` callable from kernels. It remains a Python function for other callers.

    Parameters
    ----------
    function : callable, optional
        If omitted, return a decorator with the other options.
    inline : bool, default=False
        Always inline it. Required between a scalar function and a loop that must be vectorized.
    contract : bool, default=False
        Allow `a * b + c` to become a fused multiply-add, which can change the last bit.
    vector_width : int, default=0
        The vectorization factor of its loops, or 0 for LLVM's choice. Several vectors per
        iteration let the instructions of a long dependency chain overlap.
    """
    if function is None:
        return functools.partial(
            jitable, inline=inline, contract=contract, vector_width=vector_width
        )
    if vector_width:
        function.vector_width = vector_width  # Read by `KernelPipeline`.
    register_jitable(function, inline, contract)
    return function


def compile_user_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` lazily with Numba's default pipeline, which supports allocation."""
    return numba.njit(function)


def bind_arguments(function: Callable[..., Any], *bound: Any) -> Callable[..., Any]:
    """Like `functools.partial` for a kernel. The remaining arguments must never change type.

    This skips Numba's type dispatch on every call, which is too slow for small trees.
    """
    entry_point = None

    def call_kernel(*remaining: Any) -> Any:
        nonlocal entry_point
        if entry_point is None:
            argument_types = tuple(map(get_numba_type, bound + remaining))
            entry_point = compile_entry_point(function, argument_types)
        return entry_point(*bound, *remaining)

    return call_kernel


def get_numba_type(value: Any) -> Any:
    """Like `numba.typeof`, but faster for a value that declares its type, as a struct does."""
    return getattr(value, "_numba_type_", None) or numba.typeof(value)


@functools.cache
def compile_entry_point(function: Any, argument_types: tuple[types.Type, ...]) -> Any:
    """Return a kernel's machine code for `argument_types`. It does not check its arguments."""
    return function.compile(argument_types)
