"""Regression losses of the residual: squared error, Huber, quantile and absolute error."""

from collections.abc import Sequence

import numpy as np

from briskboost.jit.decorators import jitable
from briskboost.losses.base import Loss, PointwiseLoss, check_positive
from briskboost.losses.numerics import compute_mean, compute_median_deviation, compute_quantile
from briskboost.utils.dtypes import Array, Floats


def subtract_offset(targets: Array, offset: Floats | None) -> Floats:
    return targets if offset is None else targets - offset[:, 0]


class SquaredError(PointwiseLoss):
    """Half the squared error, whose negative gradient is the residual."""

    constant_hessian = True
    score_factor = 2.0

    @staticmethod
    @jitable
    def value(target: float, raw: float, parameter: float) -> float:
        return 0.5 * (raw - target) * (raw - target)

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, parameter: float) -> tuple[float, float]:
        return raw - target, 1.0

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        return np.array([compute_mean(subtract_offset(targets, offset), weights)])

    def gradient_size(self, targets: Array, raw: Floats) -> float:
        return float(np.abs(raw - targets.reshape(raw.shape)).max())


class Huber(PointwiseLoss):
    """The Huber loss: quadratic for residuals up to `delta`, and linear for outliers beyond it.

    Parameters
    ----------
    delta : float, optional
        The positive threshold. The default is the median absolute deviation of the targets.
    """

    splits_by_hessian = False
    needs_line_search = True

    def __init__(self, delta: float | None = None) -> None:
        self.delta = check_positive(delta, "Huber's delta")
        self.max_step = self.delta or np.nan

    def adapted_to(self, targets: Array, weights: Floats | None, offset: Floats | None) -> Loss:
        return Huber(
            self.delta or compute_median_deviation(subtract_offset(targets, offset), weights)
        )

    @property
    def parameters(self) -> Floats:
        return np.array([self.delta], np.float64)

    @staticmethod
    @jitable
    def value(target: float, raw: float, delta: float) -> float:
        absolute_error = abs(raw - target)
        return (
            0.5 * absolute_error * absolute_error
            if absolute_error <= delta
            else delta * (absolute_error - 0.5 * delta)
        )

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, delta: float) -> tuple[float, float]:
        error = raw - target
        is_quadratic = abs(error) <= delta
        return (
            error if is_quadratic else delta if error > 0 else -delta,
            1.0 if is_quadratic else 0.0,
        )

    def gradient_size(self, targets: Array, raw: Floats) -> float:
        return min(self.max_step, float(np.abs(raw[:, 0] - targets).max()))


class Quantile(PointwiseLoss):
    """The pinball loss, for one or several quantiles.

    Its hessian is zero, so each leaf's value is computed directly as a quantile of its residuals.

    Parameters
    ----------
    levels : float or sequence of float, default=0.5
        The quantiles to predict, strictly increasing and strictly between 0 and 1.
    """

    leaves_are_quantiles = True
    splits_by_hessian = False
    constant_hessian = True  # 1 instead of 0, so trees fit the gradients by least squares.

    def __init__(self, levels: float | Sequence[float] = 0.5) -> None:
        gaps = np.diff([0, *np.ravel(levels), 1])
        if np.ndim(levels) > 1 or len(gaps) < 2 or not (gaps > 0).all():
            raise ValueError(
                f"Quantile's levels must be increasing and between 0 and 1, not {levels!r}."
            )
        self.levels = np.asarray(levels, np.float64).tolist()
        self.n_outputs = len(gaps) - 1
        self.score_factor = 1 / self.n_outputs

    @property
    def parameters(self) -> Floats:
        return np.ravel(self.levels)

    @staticmethod
    @jitable
    def value(target: float, raw: float, quantile: float) -> float:
        return (target - raw) * (quantile if target > raw else quantile - 1)

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, quantile: float) -> tuple[float, float]:
        return -quantile if target > raw else 1 - quantile if target < raw else 0.0, 1.0

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        output_offsets = np.zeros(self.n_outputs) if offset is None else offset.T
        pairs = zip(output_offsets, self.parameters, strict=True)
        return np.array(
            [
                compute_quantile(targets - output_offset, quantile, weights)
                for output_offset, quantile in pairs
            ]
        )

    def inverse_link(self, raw: Floats) -> Floats:
        # Sorting removes quantile crossing, and never increases a row's total loss.
        return np.sort(raw, axis=1) if raw.shape[1] > 1 else raw


class AbsoluteError(Quantile):
    """The absolute error, which is minimized by the median."""

    def __init__(self) -> None:
        super().__init__(0.5)
        self.score_factor = 2.0
