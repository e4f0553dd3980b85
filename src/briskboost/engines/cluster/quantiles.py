"""Weighted quantiles of each leaf's residuals, by distributed radix select.

The residuals stay on the workers. The result's bits are found one digit at a time, from the total
weight of each possible digit. Weights are integers below 2**53, so their sums are exact.
"""

from collections.abc import Callable

import numpy as np

from briskboost.engines.gradients import QUANTILE_TOLERANCE
from briskboost.utils.dtypes import Array, Floats

_SIGN = np.uint64(1 << 63)
_MAX_NODES_FOR_BYTE_DIGITS = 512


class RadixSelectState:
    """One worker's residuals, and the keys that are still candidates."""

    def __init__(self, leaves: Array, residuals: Floats, weights: Floats) -> None:
        has_weight = weights > 0
        self._leaves = leaves[has_weight].astype(np.intp)
        self._residuals = residuals[has_weight] + 0.0
        bits = self._residuals.view(np.uint64)
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN)  # Same order as the floats.
        self._candidates = self._leaves, keys, weights[has_weight]

    def sum_digit_weights(self, prefixes: Array, shift: int, digit_bits: int) -> Floats:
        """Return the (n_nodes, n_digits) weights of the keys that match their leaf's prefix."""
        leaves, keys, weights = self._candidates
        if (
            shift + digit_bits < 64
            and not (matches := keys >> shift + digit_bits == prefixes[leaves]).all()
        ):
            leaves, keys, weights = self._candidates = (
                leaves[matches],
                keys[matches],
                weights[matches],
            )
        indices = (leaves << digit_bits) + (keys >> shift & (1 << digit_bits) - 1).astype(np.intp)
        return np.bincount(indices, weights, len(prefixes) << digit_bits).reshape(len(prefixes), -1)

    def find_min_above(self, lower_bounds: Floats) -> Floats:
        """Return each leaf's smallest residual above its lower bound, or infinity."""
        minima = np.full(len(lower_bounds), np.inf)
        above = self._residuals > lower_bounds[self._leaves]
        np.minimum.at(minima, self._leaves[above], self._residuals[above])
        return minima


def find_quantiles(n_nodes: int, quantile: float, request: Callable[..., Array]) -> Floats:
    """Return each leaf's weighted `quantile`.

    `request(combine, method, *arguments)` calls a method of every worker's `RadixSelectState`.
    """
    digit_bits, nodes = 8 if n_nodes <= _MAX_NODES_FOR_BYTE_DIGITS else 4, np.arange(n_nodes)
    prefixes, skipped = np.zeros(n_nodes, np.uint64), np.zeros(n_nodes)
    for shift in range(64 - digit_bits, -1, -digit_bits):
        weights = request(np.add, "sum_digit_weights", prefixes, shift, digit_bits)
        if shift + digit_bits == 64:
            total = weights.sum(axis=1)
            min_weight = np.maximum(total * (quantile - QUANTILE_TOLERANCE), 1)
        cumulative = skipped[:, None] + weights.cumsum(axis=1)
        digits = (cumulative >= min_weight[:, None]).argmax(axis=1)
        weight_through = cumulative[nodes, digits]
        prefixes = prefixes << digit_bits | digits.astype(np.uint64)
        skipped = weight_through - weights[nodes, digits]
    quantiles = np.where(prefixes & _SIGN, prefixes ^ _SIGN, ~prefixes).view(np.float64)
    quantiles[total == 0] = 0.0
    is_tie = (weight_through <= total * (quantile + QUANTILE_TOLERANCE)) & (weight_through < total)
    if is_tie.any():
        quantiles[is_tie] = (quantiles + request(np.minimum, "find_min_above", quantiles))[
            is_tie
        ] / 2
    return quantiles
