"""Device memory, transfers and kernel launches.

numba-cuda compiles the kernels and CuPy launches them. Under NUMBA_ENABLE_CUDASIM=1 the same
kernels run as Python, on NumPy arrays.
"""

import functools
import importlib.metadata
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.core import config

from briskboost.data.gpu import GpuMatrix
from briskboost.jit.decorators import get_numba_type
from briskboost.jit.numba_internals.cache import load_or_compile
from briskboost.jit.structs import Struct, get_struct_memory
from briskboost.utils.dtypes import Array
from briskboost.utils.optional_imports import get_install_command

SIMULATED = bool(config.ENABLE_CUDASIM)
xp: Any = np
if not SIMULATED:
    if sys.version_info >= (3, 15):
        raise ImportError('device="cuda" needs Python 3.14: numba-cuda does not support 3.15.')
    try:
        import cupy as xp  # type: ignore[no-redef]

        _COMPILER_VERSION = importlib.metadata.version("numba-cuda")
    except ModuleNotFoundError as error:
        raise ImportError(
            f'device="cuda" needs {error.name}. With a driver older than CUDA 13, '
            f"replace cuda13 with cuda12. Run: {get_install_command('cuda13')}"
        ) from error

_LOADED_KERNELS: dict[tuple[Any, ...], Any] = {}
"""CuPy's functions, by kernel, argument types and device."""

BlockShape = int | tuple[int, int]


def get_block_size(n_threads: int, simulated: int = 2) -> int:
    """Return a block's size on one axis. The simulator starts a Python thread for each thread."""
    return simulated if SIMULATED else n_threads


@contextmanager
def using_gpu(X: Any = None) -> Iterator[None]:
    """Select the GPU that holds `X`, if any. Raise if there is no GPU or its memory runs out."""
    if SIMULATED:
        yield
        return
    try:
        xp.cuda.runtime.getDeviceCount()
    except xp.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(f'device="cuda" found no GPU that it can use: {error}') from error
    try:
        with xp.cuda.Device(X.device_id if isinstance(X, GpuMatrix) else None):
            yield
    except xp.cuda.memory.OutOfMemoryError as error:
        raise MemoryError(f"The GPU has too little free memory for this data. {error}") from error


def get_device_id() -> int:
    return 0 if SIMULATED else xp.cuda.runtime.getDevice()


def get_attribute(name: str, simulated: int) -> int:
    """Return an attribute of the current device, or `simulated` in the simulator."""
    return simulated if SIMULATED else _get_attributes(get_device_id())[name]


@functools.cache
def _get_attributes(device_id: int) -> dict[str, int]:
    return xp.cuda.Device(device_id).attributes


def get_free_bytes() -> int:
    if SIMULATED:
        return 1 << 20
    return xp.cuda.Device().mem_info[0] + xp.get_default_memory_pool().free_bytes()


def allocate(size: int, dtype: Any) -> Array:
    """Return an uninitialized device array. `dtype` may be a record type."""
    dtype = np.dtype(dtype)
    if dtype.names is None:
        return xp.empty(size, dtype)
    return view_as_records(xp.empty(size * dtype.itemsize, np.uint8), dtype)


def view_as_records(memory: Array, dtype: np.dtype[Any]) -> Array:
    """CuPy has no record dtypes, so the result has only the attributes that a struct needs."""
    if SIMULATED:
        return memory.view(dtype).view(np.recarray)
    return SimpleNamespace(data=memory.data, dtype=dtype, size=memory.nbytes // dtype.itemsize)  # type: ignore[return-value]


def allocate_mapped(size: int, dtype: Any) -> tuple[Array, Array]:
    """Return host and device views of pinned memory. Call `synchronize` before the host reads."""
    host = allocate_pinned((size,), dtype)
    if SIMULATED:
        return host, host
    address = SimpleNamespace(ptr=host.ctypes.data, owner=host)  # Unified addressing.
    return host, SimpleNamespace(data=address, dtype=host.dtype, size=size)  # type: ignore[return-value]


def upload(host: Array) -> Array:
    """Return a flat copy of `host` on the device."""
    if host.ndim == 2 and host.strides[1] == 0:  # A broadcast column.
        return xp.repeat(upload(host[:, 0]), host.shape[1])
    device = allocate(host.size, host.dtype)
    copy_to_device(device, np.ascontiguousarray(host))
    return device


def copy_to_device(device: Any, host: Array) -> None:
    """Copy `host` to the start of `device`. Unless pinned, `host` is reusable on return."""
    if SIMULATED:
        device[: host.size] = host.ravel()
    else:
        device.data.copy_from_host_async(host.ctypes.data, host.nbytes)


def allocate_pinned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return page-locked host memory. After a copy from it, `synchronize` before modifying it."""
    if SIMULATED:
        return np.empty(shape, dtype)
    import cupyx

    return cupyx.empty_pinned(shape, dtype)


def synchronize() -> None:
    if not SIMULATED:
        xp.cuda.get_current_stream().synchronize()


def copy_from_device(host: Array, device: Any) -> Array:
    """Fill `host` from the start of `device`, synchronize, and return `host`."""
    if SIMULATED:
        host.ravel()[:] = device[: host.size]
    else:
        device.data.copy_to_host_async(host.ctypes.data, host.nbytes)
        synchronize()
    return host


def create_launcher(
    kernel: Any, block_shape: BlockShape, *structs: Struct, shared_bytes: int = 0
) -> Callable[..., None]:
    """Return `launch(n_blocks, *scalars)`, which runs `kernel(*structs, *scalars)`."""
    if SIMULATED:
        from briskboost.engines.cuda.simulator import create_simulated_launcher

        return create_simulated_launcher(kernel, block_shape, structs, shared_bytes)

    device_structs = tuple(upload(get_struct_memory(struct)) for struct in structs)
    block_dim = block_shape if isinstance(block_shape, tuple) else (block_shape,)
    function = None

    def launch(n_blocks: int, *scalars: float) -> None:
        nonlocal function
        if function is None:
            type_names = str([*map(get_numba_type, structs), *map(type, scalars)])
            key = kernel, type_names, get_device_id()
            if key not in _LOADED_KERNELS:
                _LOADED_KERNELS[key] = _load_kernel(
                    kernel, structs + scalars, type_names, shared_bytes
                )
            function = _LOADED_KERNELS[key]
        if n_blocks:
            function((n_blocks,), block_dim, device_structs + scalars, shared_mem=shared_bytes)

    return launch


def _load_kernel(
    kernel: Any, arguments: tuple[Any, ...], type_names: str, shared_bytes: int
) -> Any:
    """Return CuPy's function for `kernel` on the current device, compiled or from the cache."""
    capability = divmod(int(xp.cuda.Device().compute_capability), 10)

    def compile_kernel() -> tuple[str, bytes]:
        from briskboost.engines.cuda.compiler import assemble_ptx, compile_ptx

        return assemble_ptx(compile_ptx(kernel, arguments, capability), capability)

    symbol, cubin = load_or_compile(
        kernel, (type_names, capability, _COMPILER_VERSION), compile_kernel
    )
    with tempfile.TemporaryDirectory() as directory:  # CuPy loads a cubin only from a file.
        (path := Path(directory, "kernel.cubin")).write_bytes(cubin)
        function = xp.RawModule(path=str(path)).get_function(symbol)
    if shared_bytes:
        limit = get_attribute("MaxSharedMemoryPerBlockOptin", 0)
        function.max_dynamic_shared_size_bytes = limit - function.shared_size_bytes
    return function


def get_grid_size(n_items: int) -> int:
    """Return the number of 256-thread blocks for a grid-stride loop over `n_items`."""
    return min(-(-n_items // 256), 2 if SIMULATED else 8 * get_attribute("MultiProcessorCount", 0))
