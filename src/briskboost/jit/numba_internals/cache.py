"""The on-disk cache of compiled code."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
from numba.core import caching, config
from numba.core.runtime import _nrt_python  # type: ignore[attr-defined]

EXTERNAL_MARKER = "External"
"""Marks the name of a type that holds code from outside the package, which is never cached."""


KERNEL_PACKAGES = (
    "binning",
    "data",
    "engines",
    "explain",
    "features",
    "jit",
    "losses",
    "model",
    "predictor",
    "tree",
    "utils",
)
"""The packages that define kernels, or functions and constants that a kernel can inline."""

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def hash_sources(packages: tuple[str, ...] = KERNEL_PACKAGES) -> str:
    """Return a digest of the source files in `packages`, which are relative to `briskboost`."""
    root = Path(__file__).parents[2]
    sources = sorted(path for package in packages for path in (root / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def load_or_compile(function: Callable[..., Any], key: Any, compile_code: Callable[[], Any]) -> Any:
    """Return the cached code for `function` and `key`, or cache the result of `compile_code()`."""
    if EXTERNAL_MARKER in str(key):
        return compile_code()
    code = None
    with contextlib.suppress(RuntimeError, OSError):
        code = PackageCache(function)._cache_file.load(key)
    if code is None:
        code = compile_code()
        with contextlib.suppress(RuntimeError, OSError):
            PackageCache(function)._cache_file.save(key, code)
    return code


@functools.cache
def _add_runtime_symbols() -> None:
    """Register the symbols that cached code needs. Numba would load its whole compiler instead."""
    for name, address in _nrt_python.c_helpers.items():
        llvmlite.binding.add_symbol(name if name[0] == "_" else f"NRT_{name}", address)


def _compute_checksum(file_name: str, payload: bytes) -> bytes:
    """Hash `payload` with the sources and its file name. Corrupt machine code would segfault."""
    return hashlib.sha256((hash_sources() + file_name).encode() + payload).digest()


class _CacheFiles(caching.IndexDataCacheFile):
    """Stores one file per key.

    With Numba's shared index, processes that concurrently compile different overloads of a kernel
    can load each other's code.
    """

    def save(self, key: Any, data: Any) -> None:
        name, payload = self._get_file_name(key), self._dump(data)
        with self._open_for_write(self._data_path(name)) as file:
            file.write(_compute_checksum(name, payload) + payload)

    def load(self, key: Any) -> Any:
        """Return the entry for `key`, or None if its file is stale or corrupt."""
        name = self._get_file_name(key)
        content = Path(self._data_path(name)).read_bytes()
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if checksum == _compute_checksum(name, payload) else None

    def _get_file_name(self, key: Any) -> str:
        digest = hashlib.sha256(repr((key, self._version)).encode()).hexdigest()
        return self._data_name(int(digest[:15], 16))


def _make_stub_module(descriptor: Any) -> Any:
    """Return an LLVM module with empty definitions of a kernel's entry points.

    It replaces the bitcode, which is slow to load and only needed by compiled callers, of which
    kernels have none. Numba resolves only the functions that this module defines.
    """
    names = descriptor.llvm_func_name, descriptor.llvm_cpython_wrapper_name
    stubs = (f'define void @"{name}"() {{ ret void }}' for name in names)
    return llvmlite.binding.parse_assembly("\n".join(stubs))


class PackageCache(caching.FunctionCache):
    """Numba's disk cache, but invalidated by any change to KERNEL_PACKAGES, and faster to load."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheFiles(self._cache_path, self._impl.filename_base, None)

    def _index_key(self, signature: Any, code_generator: Any) -> Any:
        return str(signature), code_generator.magic_tuple(), config.BOUNDSCHECK

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        _add_runtime_symbols()
        if EXTERNAL_MARKER in str(signature):
            return None
        with contextlib.suppress(OSError):
            return self._load_overload(signature, target_context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk must not fail a fit.
            if EXTERNAL_MARKER not in str(signature):
                compiled.library._shared_module = _make_stub_module(compiled.fndesc)
                self._save_overload(signature, compiled)
