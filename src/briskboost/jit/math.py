"""Scalar functions that use only arithmetic, so that loops over them are vectorized.

The C library's exp and log are not vectorized, and their last digits depend on the platform.
"""

import math

import numpy as np

from briskboost.jit.decorators import jitable

# The floats between 2**52 and 2**53 are exactly the integers, with consecutive bit patterns. Adding
# this offset therefore converts between int64 and float64, for which AVX2 has no instruction.
ROUNDING_OFFSET = 1.5 * 2.0**52
_OFFSET_BITS = int(np.float64(ROUNDING_OFFSET).view(np.int64))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_LOG_2 = math.log(2)
MAX_EXPONENT = 700.0

HASH_RANGE = 1 << 32
_HASH_STRIDE = 0x61C88647


@jitable
def float_to_bits(value: float) -> int:
    return np.float64(value).view(np.int64)


@jitable
def float_from_bits(bits: int) -> float:
    return np.int64(bits).view(np.float64)


@jitable
def round_to_int(value: float) -> int:
    """Round to the nearest integer. Exact for magnitudes below 2**51."""
    return float_to_bits(value + ROUNDING_OFFSET) - _OFFSET_BITS


@jitable
def int_to_float(integer: int) -> float:
    """Convert to float64. Exact for magnitudes below 2**51."""
    return float_from_bits(integer + _OFFSET_BITS) - ROUNDING_OFFSET


@jitable(contract=True)
def exp(x: float) -> float:
    """Return e**x to nine digits. `x` is clipped, so the result is never zero or infinite."""
    x = -MAX_EXPONENT if x < -MAX_EXPONENT else x
    x = MAX_EXPONENT if x > MAX_EXPONENT else x
    exponent = round_to_int(x * (1 / _LOG_2))
    remainder = x - int_to_float(exponent) * _LOG_2
    square = remainder * remainder
    high_terms = (1 / 24 + remainder * (1 / 120)) + square * (
        1 / 720 + remainder * (1 / 5040) + square * (1 / 40320)
    )
    series = (1 + remainder) + square * ((1 / 2 + remainder * (1 / 6)) + square * high_terms)
    return float_from_bits(float_to_bits(series) + (exponent << 52))


@jitable(contract=True)
def log(x: float) -> float:
    """Return the natural logarithm of a positive, normal float, to eight digits."""
    exponent = ((float_to_bits(x) - _SQRT_HALF_BITS + (1023 << 52)) >> 52) - 1023
    mantissa = float_from_bits(float_to_bits(x) - (exponent << 52))
    s = (mantissa - 1) / (mantissa + 1)
    square = s * s
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return int_to_float(exponent) * _LOG_2 + s * series


@jitable
def hash_with_key(key: int, value: int) -> int:
    """Return a pseudorandom integer below HASH_RANGE. `key` and `value` are below HASH_RANGE.

    Every random draw is a hash of its identifiers, so it does not depend on the thread.
    """
    mixed = (value * _HASH_STRIDE + key) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return mixed ^ (mixed >> 15)


def shift_hash_key(key: int, offset: int) -> int:
    """Return the key that hashes `value` as `key` hashes `offset + value`."""
    return (offset * _HASH_STRIDE + key) % HASH_RANGE
