"""Block-wide reductions, and 64-bit atomic sums in shared memory."""

import numpy as np
from numba import cuda

from briskboost.jit.math import float_from_bits, float_to_bits
from briskboost.utils.dtypes import Array

MAX_BLOCK_SIZE = 256
REDUCE_BYTES = 8 * MAX_BLOCK_SIZE
"""The dynamic shared memory that `reduce_block` needs."""
_LOW_HALF_MASK = 0xFFFFFFFF


def reduce_block(value: float, use_max: bool) -> float:
    """Return the block's sum or maximum of `value`, in a fixed order. NaN propagates.

    The block size must be a power of two.
    """
    values = cuda.shared.array(0, np.float64)
    thread, stride = cuda.threadIdx.x, cuda.blockDim.x >> 1
    cuda.syncthreads()
    values[thread] = value
    while stride:
        cuda.syncthreads()
        if thread < stride:
            left, right = values[thread], values[thread + stride]
            values[thread] = select_max(left, right) if use_max else left + right
        stride >>= 1
    cuda.syncthreads()
    return values[0]


def reduce_max_split_key(split_key: int) -> int:
    """Return the block's largest `split_key`. Keys are ordered as the floats with their bits."""
    return float_to_bits(reduce_block(float_from_bits(split_key), True))


def select_max(left: float, right: float) -> float:
    """Return the larger value, or NaN if either is NaN."""
    return right if right > left or right != right else left


def split_int64(value: int) -> tuple[np.uint32, np.uint32]:
    """Return the low and the high 32 bits of `value`."""
    return np.uint32(value & _LOW_HALF_MASK), np.uint32((value >> 32) & _LOW_HALF_MASK)


def add_split_int64(
    sums: Array, index: int, stride: int, halves: tuple[np.uint32, np.uint32]
) -> None:
    """Atomically add `halves` to the int64 stored in `sums[index]` and `sums[index + stride]`.

    Shared memory has fast atomics for 32 bits only. Small values seldom need the second atomic.
    """
    low, high = halves
    carry = cuda.atomic.add(sums, np.uint32(index), low) > np.uint32(~low)
    high = np.uint32(high + np.uint32(carry))
    if high:
        cuda.atomic.add(sums, np.uint64(np.uint32(index)) + np.uint32(stride), high)


def load_split_int64(sums: Array, index: int, stride: int) -> int:
    return np.int64(sums[index]) + (np.int64(sums[index + stride]) << 32)
