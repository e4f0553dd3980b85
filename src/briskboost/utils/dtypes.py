"""Array type aliases, and constructors of record dtypes and aligned arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Record = Any  # One item of a structured array; its fields read as attributes.


def make_record_dtype(**fields: Any) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


def allocate_aligned_int64(length: int, allocate: Callable[..., Array] = np.zeros) -> Integers:
    """Allocate an int64 array that starts on a cache line, so no vector store spans two lines."""
    memory = allocate(length + 8, np.int64)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + length]
