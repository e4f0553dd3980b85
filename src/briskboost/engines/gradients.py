"""Per-row losses and derivatives, their quantization, and gradient-based sampling.

Gradients are quantized to integers, so that their sums are exact and independent of order. A
histogram entry is two int64: the gradient sum, and `hessian_count`, which has the hessian sum in
its high bits and the row count in its low bits. Each tree gets new scales, of one of two kinds:

- Full precision: the largest scales at which the sum over all rows cannot overflow an entry.
- Packed: small enough that the gradient, hessian and count of PACKED_ROWS rows fit in one int64,
  which is faster to accumulate. Used only on large data, and only if almost no row underflows to
  zero: otherwise one outlying target or weight would reduce all other gradients to noise.

Leaf values never come from histograms. Their sums are recomputed at full precision.

Gradient-based sampling is minimal variance sampling (Ibragimov and Gusev, 2019). A row is drawn
with probability proportional to the magnitude of its derivatives, which are then divided by that
probability. Sums over the sample estimate sums over all rows with minimum variance.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from briskboost.engines.protocol import SplitParams
from briskboost.jit.decorators import jitable
from briskboost.jit.math import hash_with_key
from briskboost.jit.structs import Struct
from briskboost.losses import Loss, PointwiseLoss
from briskboost.utils.dtypes import Array, Floats

PACKED_ROWS = 4096
PACKED_COUNT_BITS = 13
_PACKED_ROW_BITS = 26  # For one row's gradient and hessian together.
_FULL_PRECISION_BITS = 50  # `int_to_float` is exact up to 51 bits.
_STATS_RESOLUTION = 2.0**29
_MIN_ROWS_FOR_PACKING = 10_000
_MAX_UNDERFLOW_FRACTION = 0.01
_MIN_MAGNITUDE = 1e-28  # Keeps the scales of the statistics pass within float32.

MAX_ROWS = 2**31 - 1
QUANTILE_TOLERANCE = 1e-12
"""A quantile within this fraction of a leaf's weight of a row boundary is treated as a tie."""

PROBABILITY_ONE = 1 << 20
"""Probabilities are fixed-point integers, so that their sums are independent of order."""
_HESSIAN_WEIGHT = 0.3  # Without it, rows with small gradients would get very large weights.
_MIN_SAMPLE_SIZE_RATIO = 0.98
_MAX_ITERATIONS = 10


@dataclass(frozen=True)
class TargetData:
    """Targets, weights and initial raw predictions: training rows, then validation rows."""

    n_training_rows: int
    values: Array
    weights: Floats | None
    raw_predictions: Floats
    """Shape (n_outputs, n_rows). An engine copies it."""

    @cached_property
    def total_weights(self) -> tuple[float, float]:
        """The total training weight, and the total validation weight (NaN without such rows)."""
        n_rows, weights = self.n_training_rows, self.weights
        if weights is None:
            return n_rows, len(self.values) - n_rows or math.nan
        return float(weights[:n_rows].sum()), float(weights[n_rows:].sum()) or math.nan


@dataclass(frozen=True)
class LossContext(Struct):
    """A pointwise loss and the arrays that it reads, as a kernel argument."""

    value: Callable[..., Any]
    derivatives: Callable[[float, float, float], tuple[float, float]]
    parameters: Floats
    n_rows: int
    targets: Array
    target_stride: int
    """Offset between consecutive outputs' targets: 0 if all outputs have the same targets."""
    raw_predictions: Floats
    weighted: bool
    weights: Floats
    softmax: bool
    normalizers: Floats
    """For softmax, each row's log-sum-exp of the raw predictions."""

    @classmethod
    def from_loss(
        cls, loss: PointwiseLoss, targets: TargetData, to_device: Callable[[Array], Array]
    ) -> "LossContext":
        """`to_device` converts an array to a contiguous one in the engine's memory."""
        n_rows, weights = len(targets.values), targets.weights
        return cls(
            loss.value,
            loss.derivatives,
            to_device(loss.parameters),
            n_rows,
            to_device(targets.values.T),
            n_rows if targets.values.ndim == 2 else 0,
            to_device(targets.raw_predictions),
            weights is not None,
            to_device(np.empty(0) if weights is None else weights),
            loss.softmax,
            to_device(np.empty(n_rows if loss.softmax else 0)),
        )


@jitable(inline=True)
def compute_weighted_derivatives(
    loss_context: LossContext,
    output: int,
    row: int,
    parameter: float,
    factors: tuple[float, float],
    newton: bool,
) -> tuple[np.float32, np.float32]:
    """Return a row's stored gradient and hessian. Without `newton`, the hessian is its weight."""
    target = loss_context.targets[output * loss_context.target_stride + row]
    raw_prediction = loss_context.raw_predictions[output * loss_context.n_rows + row]
    if loss_context.softmax:
        target = 1.0 if target == output else 0.0
        raw_prediction = raw_prediction - loss_context.normalizers[row]
    gradient, hessian = loss_context.derivatives(target, raw_prediction, parameter)
    weight = loss_context.weights[row] if loss_context.weighted else 1.0
    gradient_factor, hessian_factor = factors
    hessian = hessian if newton else 1.0
    return np.float32(gradient * (weight * gradient_factor)), np.float32(
        hessian * (weight * hessian_factor)
    )


@jitable
def count_loss_terms(loss_context: LossContext) -> int:
    """Return the number of outputs for which `compute_weighted_loss` is defined."""
    return 1 if loss_context.softmax else len(loss_context.parameters)


@jitable(inline=True)
def compute_weighted_loss(loss_context: LossContext, output: int, row: int) -> float:
    target = loss_context.targets[output * loss_context.target_stride + row]
    raw_prediction = loss_context.raw_predictions[output * loss_context.n_rows + row]
    if loss_context.softmax:
        target, raw_prediction = (
            1.0,
            loss_context.raw_predictions[int(target) * loss_context.n_rows + row]
            - loss_context.normalizers[row],
        )
    weight = loss_context.weights[row] if loss_context.weighted else 1.0
    return weight * loss_context.value(target, raw_prediction, loss_context.parameters[output])


@jitable
def quantize_magnitude(value: float, scale: float) -> int:
    """Quantize `abs(value)`, rounding up so that a sum of the results is an exact upper bound."""
    return np.int32(abs(value) * np.float32(scale)) + 1


@jitable
def is_underflow(value: float, min_magnitude: float) -> bool:
    return (value != 0) & (abs(value) < np.float32(min_magnitude))


@jitable
def quantize_square(gradient: float, scale: float) -> int:
    """Return `(gradient * scale) ** 2`, which is at most 1, in fixed point."""
    scaled = gradient * scale
    return np.int32(scaled * scaled * _STATS_RESOLUTION + 0.5)


class GradientQuantizer:
    """Chooses each tree's scales from two passes over the rows: maxima, then statistics.

    Engines store each row's weighted derivatives as float32, in units of `gradient_unit` and
    `hessian_unit`. `plan_gradient_stats` sets the per-tree attributes.
    """

    def __init__(
        self,
        loss: Loss,
        split_params: SplitParams,
        newton: bool,
        n_rows: int,
        weights: Floats | None,
        gradient_size: float,
    ) -> None:
        self.hessian_unit = 1.0 if weights is None else float(weights.max())
        self.gradient_unit = (gradient_size or 1.0) * self.hessian_unit
        self._split_params = split_params
        self._n_rows = n_rows
        self._count_bits = n_rows.bit_length()
        unweighted = weights is None and not split_params.sample_by_gradient
        self._hessian_is_count = unweighted and (loss.constant_hessian or not newton)
        self._packed_hessian_bits = 1 if self._hessian_is_count else 12
        # A row of frequency weight w adds w times its squared gradient, not w * w times.
        self._variance_factor = 1.0
        if weights is not None and split_params.weights_are_counts:
            self._variance_factor = float(weights.sum() / np.square(weights).sum())
        self._min_hessian = loss.min_hessian if newton else 0.0

    def get_storage_factors(self, coefficient: float) -> tuple[float, float]:
        """Return the factors that convert weighted derivatives to one term of a projection."""
        return coefficient / self.gradient_unit, coefficient * coefficient / self.hessian_unit

    def plan_gradient_stats(
        self, max_gradient: float, max_hessian: float
    ) -> tuple[float, float, float, float]:
        """Return the statistics pass's two scales, then the two underflow limits of packing."""
        if not max_gradient + max_hessian < 1 / _MIN_MAGNITUDE:
            raise FloatingPointError("The gradients overflowed. Try a lower learning_rate.")
        max_gradient = max(max_gradient, _MIN_MAGNITUDE)
        max_hessian = max(max_hessian, _MIN_MAGNITUDE)
        bits = self._packed_hessian_bits
        self._packed_scales = (
            (2 ** (_PACKED_ROW_BITS - bits) - 1) / max_gradient,
            (2**bits - 1) / max_hessian,
        )
        self._stats_scales = _STATS_RESOLUTION / max_gradient, _STATS_RESOLUTION / max_hessian
        return *self._stats_scales, 0.5 / self._packed_scales[0], 0.5 / self._packed_scales[1]

    def compute_leaf_scales(self, gradient_total: int, hessian_total: int) -> tuple[float, float]:
        """Return the full-precision scales, given the totals of the statistics pass."""
        max_sum = 2.0**_FULL_PRECISION_BITS
        return max_sum * self._stats_scales[0] / gradient_total, max_sum * self._stats_scales[
            1
        ] / hessian_total

    def write_params(
        self, params: Array, gradient_total: int, hessian_total: int, n_underflows: int
    ) -> None:
        """Choose the scales, and write the split parameters to `params[0]` in quantized units."""
        gradient_scale, hessian_scale = self.compute_leaf_scales(gradient_total, hessian_total)
        hessian_scale *= min(1.0, 2.0 ** (62 - self._count_bits - _FULL_PRECISION_BITS))
        split_params = self._split_params
        n_sampled = split_params.subsample * self._n_rows
        use_packing = (
            self._n_rows >= _MIN_ROWS_FOR_PACKING
            and n_underflows <= _MAX_UNDERFLOW_FRACTION * n_sampled
        )
        if use_packing:
            gradient_scale = min(gradient_scale, self._packed_scales[0])
            hessian_scale = min(hessian_scale, self._packed_scales[1])
        if self._hessian_is_count:
            hessian_scale = 1.0
        gradient_step = self.gradient_unit / gradient_scale
        hessian_step = self.hessian_unit / hessian_scale
        gain_unit = gradient_step * (gradient_step / hessian_step)
        unit = split_params.weight_unit
        params[0] = (
            gradient_scale,
            hessian_scale,
            self._packed_hessian_bits if use_packing else 0,
            self._count_bits,
            split_params.min_samples_leaf,
            min(max(1, self._min_hessian * unit / hessian_step), 2**62),
            split_params.l1 * unit / gradient_step,
            min(split_params.l2 * unit / hessian_step, 1e100),
            split_params.min_split_gain * unit / max(gain_unit, 1e-300),
            gain_unit,
            0.0,
        )

    def write_gradient_variance(
        self, params: Array, hessian_total: int, sum_squares: Callable[[float], int]
    ) -> None:
        """Complete `write_params`. `sum_squares(scale)` sums `quantize_square` over the rows."""
        scale = self._stats_scales[0] / _STATS_RESOLUTION
        squares = (
            sum_squares(scale) / _STATS_RESOLUTION * (params["gradient_scale"][0] / scale) ** 2
        )
        hessian = hessian_total / self._stats_scales[1] * params["hessian_scale"][0]
        params["gradient_variance"] = self._variance_factor * squares / hessian


SamplingRates = tuple[float, float]
"""The factors that convert a gradient and a hessian to a sampling probability."""


@jitable
def compute_sampling_probability(
    gradient: np.float32, hessian: np.float32, rates: SamplingRates
) -> int:
    scaled_gradient, scaled_hessian = gradient * rates[0], hessian * rates[1]
    probability = (
        math.sqrt(scaled_gradient * scaled_gradient + scaled_hessian * scaled_hessian)
        * PROBABILITY_ONE
        + 1
    )
    return np.int32(probability if probability < PROBABILITY_ONE else PROBABILITY_ONE)


@jitable
def draw_sample_weight(probability: int, key: int, row: int) -> np.float32:
    """Return 1 / `probability` if `row` is drawn, and 0 otherwise."""
    drawn = (hash_with_key(key, row) & (PROBABILITY_ONE - 1)) < probability
    return np.float32(drawn) * (np.float32(PROBABILITY_ONE) / np.float32(probability))


def find_sampling_rates(
    totals: tuple[float, float],
    sample_size: float,
    sum_probabilities: Callable[[SamplingRates], tuple[int, int]],
) -> SamplingRates:
    """Return the rates that draw about `sample_size` rows.

    `totals` are the sums of the gradient and hessian magnitudes. `sum_probabilities` returns the
    sum of all sampling probabilities, and the number of rows with probability 1.
    """
    scale = sample_size / (1 + _HESSIAN_WEIGHT)
    for _ in range(_MAX_ITERATIONS):  # Newton's method, from below.
        rates = scale / totals[0], scale * _HESSIAN_WEIGHT / totals[1]
        total, n_certain = sum_probabilities(rates)
        if total / PROBABILITY_ONE >= _MIN_SAMPLE_SIZE_RATIO * sample_size:
            break
        scale *= (sample_size - n_certain) / (total / PROBABILITY_ONE - n_certain)
    return rates
