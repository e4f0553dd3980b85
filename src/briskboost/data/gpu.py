"""Input arrays that are in GPU memory."""

from typing import Any

import numpy as np

from briskboost.data.integers import require_exact_floats
from briskboost.utils.dtypes import Array

_DLPACK_CUDA_DEVICES = 2, 13  # kDLCUDA and kDLCUDAManaged.


def is_on_gpu(array: Any) -> bool:
    get_device = getattr(type(array), "__dlpack_device__", None)
    return get_device is not None and get_device(array)[0] in _DLPACK_CUDA_DEVICES


def copy_to_host(array: Any) -> Any:
    """Copy `array` to the host if it is on a GPU. Targets and weights are validated there."""
    return _to_cupy(array).get() if is_on_gpu(array) else array


def cast_to_float(block: Any) -> Any:
    return block if block.dtype in (np.float32, np.float64) else block.astype(np.float64)


class GpuMatrix:
    """A matrix that the CUDA engine reads in place. Indexing copies the result to the host."""

    def __init__(self, array: Any, min_rows: int) -> None:
        self.array = array = _to_cupy(array)
        self.shape, self.device_id = array.shape, array.device.id
        if array.ndim != 2 or array.dtype.kind not in "biuf":
            raise ValueError(f"X must be a 2-D array of numbers, not {array.ndim}-D {array.dtype}.")
        if len(array) < min_rows or not array.shape[1]:
            raise ValueError(f"X is empty: its shape is {array.shape}.")
        if array.dtype.kind in "iu":
            with array.device:
                require_exact_floats(array)

    def __getitem__(self, key: Any) -> Array:
        with self.array.device:
            return cast_to_float(self.array[key]).get()


def _to_cupy(array: Any) -> Any:
    import cupy

    with cupy.cuda.Device(array.__dlpack_device__()[1]):
        return cupy.from_dlpack(array)
