"""Runs kernels as Python on NumPy arrays, in Numba's simulator (NUMBA_ENABLE_CUDASIM=1)."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.simulator.kernel import _get_kernel_context

from briskboost.engines.cuda.callees import rebind_callees, translate_function_fields
from briskboost.jit.structs import Struct


class _SharedMemory:
    def array(self, shape: Any, dtype: Any) -> Any:
        """Allocate atomically. Numba checks and then stores, so threads can get distinct arrays."""
        shared = _get_kernel_context().shared
        if shape == 0:
            return shared.array(0, np.dtype(dtype))
        caller = sys._getframe(1)
        key = caller.f_code.co_filename, caller.f_lineno
        return shared._allocations.setdefault(key, np.empty(shape, dtype))


class _CudaNamespace:
    """The running kernel's `cuda`. Numba swaps that global on each call, which threads race on."""

    shared = _SharedMemory()

    def __getattr__(self, name: str) -> Any:
        return getattr(_get_kernel_context(), name)


@functools.cache
def _make_simulated_function(function: Any) -> Any:
    return rebind_callees(function, _make_simulated_function, _CudaNamespace())


def create_simulated_launcher(
    kernel: Any, block_shape: Any, structs: tuple[Struct, ...], shared_bytes: int
) -> Callable[..., None]:
    """Return the simulator's equivalent of `device.create_launcher`."""
    structs = tuple(
        translate_function_fields(struct, _make_simulated_function) for struct in structs
    )
    simulated = cuda.jit(_make_simulated_function(kernel))

    def launch(n_blocks: int, *scalars: float) -> None:
        if n_blocks:
            typed = (np.float64(value) if isinstance(value, float) else value for value in scalars)
            simulated[int(n_blocks), block_shape, 0, shared_bytes](*structs, *typed)

    return launch
