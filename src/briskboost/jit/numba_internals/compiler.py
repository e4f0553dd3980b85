"""Compile kernels and jitable functions with `KernelPipeline`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numba
from numba.core import compiler, types
from numba.core.registry import cpu_target
from numba.extending import lower_builtin

from briskboost.jit.numba_internals.cache import PackageCache
from briskboost.jit.numba_internals.pipeline import KernelPipeline
from briskboost.jit.numba_internals.templates import register_call_typing

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True, "no_rewrites": True}


def create_dispatcher(function: Callable[..., Any]) -> Any:
    """Return a Numba dispatcher for `function` that releases the GIL and caches code on disk."""
    dispatcher = numba.njit(nogil=True, pipeline_class=KernelPipeline, **_OPTIONS)(function)  # type: ignore[call-overload]
    # Numba raises if no cache directory is writable. Each process then compiles the kernel.
    with contextlib.suppress(RuntimeError):
        dispatcher._cache = PackageCache(function)
    return dispatcher


def register_jitable(function: Callable[..., Any], inline: bool, contract: bool) -> None:
    """Register the typing and lowering of calls to `function`. See `jitable` for the options."""

    @functools.cache
    def compile_overload(argument_types: tuple[types.Type, ...]) -> Any:
        flags = compiler.Flags()
        options = {"nopython": True, "fastmath": {"contract"} if contract else False, **_OPTIONS}
        cpu_target.options.parse_as_flags(flags, options)
        # The calling loop is vectorized only if a scalar function is inlined, whatever its length.
        is_scalar = all(isinstance(numba_type, types.Number) for numba_type in argument_types)
        flags.forceinline = inline or (is_scalar and types.float64 in argument_types)
        flags.no_compile = flags.no_cpython_wrapper = True
        typing, target = cpu_target.typing_context, cpu_target.target_context
        return compiler.compile_extra(
            typing, target, function, argument_types, None, flags, {}, pipeline_class=KernelPipeline
        )

    def resolve_call(*argument_types: Any) -> Any:
        # A parameter annotated as `int` is always intp, so that all callers share one overload.
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        normalized_types = tuple(
            types.intp if function.__annotations__.get(name) is int else types.unliteral(numba_type)
            for name, numba_type in zip(names, argument_types, strict=True)
        )
        return compile_overload(normalized_types).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        overload = compile_overload(signature.args)
        context.add_linking_libs([overload.library])
        return context.call_internal(builder, overload.fndesc, signature, arguments)

    register_call_typing(function, resolve_call)
