"""Reads a feature matrix into device memory, one block of rows at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from scipy.sparse import issparse

from briskboost.data.gpu import GpuMatrix, cast_to_float
from briskboost.data.matrix import RowSubset, StridedMatrix
from briskboost.engines.cuda import device
from briskboost.engines.cuda.device import xp
from briskboost.utils.dtypes import Array

_VALUES_PER_BLOCK = 1 << 24
_VALUES_PER_TASK = 1 << 20


def iter_device_blocks(rows: RowSubset, n_threads: int) -> Iterator[tuple[int, StridedMatrix]]:
    """Yield each block's first row index and its row-major values, valid until the next block."""
    if issparse(rows.X):
        raise ValueError('device="cuda" does not support sparse input.')
    n_features = rows.X.shape[1]
    block_rows = max(1, min(len(rows), _VALUES_PER_BLOCK // n_features))
    # An array on another GPU, such as validation rows, is read through the host.
    if isinstance(rows.X, GpuMatrix) and rows.X.device_id == device.get_device_id():
        rows = RowSubset(rows.X.array, rows.indices)
        for start in range(0, len(rows), block_rows):
            block = xp.ascontiguousarray(cast_to_float(rows.take(slice(start, start + block_rows))))
            yield start, StridedMatrix(block, len(block), n_features, 1)
        return

    n_buffers, dtype = 2 if len(rows) > block_rows else 1, rows.take(slice(0, 1)).dtype
    pinned = device.allocate_pinned((n_buffers, block_rows, n_features), dtype)
    values = device.allocate(block_rows * n_features, dtype)
    task_rows = max(1, _VALUES_PER_TASK // n_features)

    def copy_rows(block_start: int, block: Array, offset: int) -> None:
        target = block[offset : offset + task_rows]
        target[:] = rows.take(slice(block_start + offset, block_start + offset + len(target)))

    # The copy overlaps the previous transfer. On one thread it would take several times longer.
    with ThreadPoolExecutor(n_threads) as pool:
        for start in range(0, len(rows), block_rows):
            block = pinned[start // block_rows % 2, : len(rows) - start]
            map_tasks = pool.map if len(block) > task_rows else map  # One task needs no thread.
            list(map_tasks(partial(copy_rows, start, block), range(0, len(block), task_rows)))
            device.synchronize()
            device.copy_to_device(values, block)
            yield start, StridedMatrix(values, len(block), n_features, 1)
    device.synchronize()
