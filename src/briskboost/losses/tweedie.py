"""Losses for nonnegative targets whose variance is a power of their mean.

The raw prediction is the log of the mean, and the loss is half the deviance.
"""

import copy
import math

import numpy as np

from briskboost.jit.decorators import jitable
from briskboost.jit.math import exp, log
from briskboost.losses.base import MAX_LOG_STEP, MIN_HESSIAN, Loss, PointwiseLoss
from briskboost.losses.numerics import compute_quantile, log_mean_exp
from briskboost.utils.dtypes import Array, Floats

_MAX_TARGET = 1e18
_TWEEDIE_MAX_STEP = 0.5


def _compute_positive_median(targets: Array, weights: Floats | None) -> float:
    """Return the median of the positive targets, or 1 if there are none."""
    is_positive = targets > 0
    if not is_positive.any():
        return 1.0
    return compute_quantile(
        targets[is_positive], 0.5, None if weights is None else weights[is_positive]
    )


class _TweedieFamily(PointwiseLoss):
    power: float
    link = "log"
    keeps_total = True
    min_hessian = MIN_HESSIAN
    max_step = MAX_LOG_STEP
    score_factor = 2.0

    @property
    def parameters(self) -> Floats:
        return np.array([self.power])

    def check_targets(self, targets: Array, name: str) -> None:
        self.require(targets >= 0, targets, name, "targets of zero or more")
        # Engines store derivatives as float32, and these are proportional to the targets.
        if (max_target := targets.max()) and not 1 / _MAX_TARGET <= max_target <= _MAX_TARGET:
            raise ValueError(
                f"{self!r} cannot fit {name} in a unit where it reaches {max_target:g}."
            )

    def adapted_to(self, targets: Array, weights: Floats | None, offset: Floats | None) -> Loss:
        if not targets.any():
            raise ValueError(f"{self!r} needs a positive target, but every training row has 0.")
        return self

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        constant = np.log([np.average(targets, weights=weights)])
        if offset is not None:
            weighted_targets = targets if weights is None else weights * targets
            constant += log_mean_exp((1 - self.power) * offset[:, 0], weighted_targets)
            constant -= log_mean_exp((2 - self.power) * offset[:, 0], weights)
        return constant

    def penalty_unit(self, targets: Array, weights: Floats | None) -> float:
        # The hessian at the median positive target. Zero targets carry little information.
        return _compute_positive_median(targets, weights) ** (2 - self.power)


class Poisson(_TweedieFamily):
    """Half the Poisson deviance, for counts. The link is the log."""

    power = 1.0

    @staticmethod
    @jitable
    def value(target: float, raw: float, power: float) -> float:
        return exp(raw) + (target * (log(target) - raw - 1) if target > 0 else 0.0)

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, power: float) -> tuple[float, float]:
        mean = exp(raw)
        return mean - target, mean


class Gamma(_TweedieFamily):
    """Half the Gamma deviance, for positive targets with errors proportional to their mean.

    The link is the log.
    """

    power = 2.0
    keeps_total = False

    def check_targets(self, targets: Array, name: str) -> None:
        self.require(targets > 0, targets, name, "positive targets")

    @staticmethod
    @jitable
    def value(target: float, raw: float, power: float) -> float:
        return target * exp(-raw) + raw - log(target) - 1

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, power: float) -> tuple[float, float]:
        ratio = target * exp(-raw)
        return 1 - ratio, ratio


class Tweedie(_TweedieFamily):
    """Half the Tweedie deviance, for nonnegative targets that are often zero.

    The distribution is a compound Poisson-Gamma, and the link is the log.

    Parameters
    ----------
    power : float, default=1.5
        The variance is proportional to the mean raised to this power, which is strictly between 1
        (Poisson) and 2 (Gamma).
    """

    def __init__(self, power: float = 1.5) -> None:
        if not 1 < power < 2:
            raise ValueError(
                f"Tweedie's power must be between 1 (Poisson) and 2 (Gamma), not {power!r}."
            )
        self.power = float(power)

    def adapted_to(self, targets: Array, weights: Floats | None, offset: Floats | None) -> Loss:
        # The loss of an all-zero leaf has no minimum, so steps are limited. But if outliers raise
        # the mean far above the other targets, those need large steps down from the baseline.
        loss = copy.copy(super().adapted_to(targets, weights, offset))
        has_high_baseline = np.average(targets, weights=weights) > 10 * _compute_positive_median(
            targets, weights
        )
        loss.max_step = MAX_LOG_STEP if has_high_baseline else _TWEEDIE_MAX_STEP
        if type(self) is Tweedie and self.power == 1.5:
            vars(loss).update(value=_compute_sqrt_value, derivatives=_compute_sqrt_derivatives)
        return loss

    @staticmethod
    @jitable
    def value(target: float, raw: float, power: float) -> float:
        power_minus_one, two_minus_power = power - 1, 2 - power
        min_value = (
            exp(two_minus_power * log(target)) * (1 / (power_minus_one * two_minus_power))
            if target > 0
            else 0.0
        )
        return (
            exp(two_minus_power * raw) * (1 / two_minus_power)
            + target * exp(-power_minus_one * raw) * (1 / power_minus_one)
            - min_value
        )

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, power: float) -> tuple[float, float]:
        power_minus_one, two_minus_power = power - 1, 2 - power
        expected, observed = exp(two_minus_power * raw), target * exp(-power_minus_one * raw)
        return expected - observed, two_minus_power * expected + power_minus_one * observed


# At the default power of 1.5, the powers are square roots, which are three times faster.


@jitable
def _compute_sqrt_value(target: float, raw: float, power: float) -> float:
    sqrt_mean = exp(0.5 * raw)
    error = math.sqrt(target) - sqrt_mean
    return 2 * error * (error / sqrt_mean)


@jitable
def _compute_sqrt_derivatives(target: float, raw: float, power: float) -> tuple[float, float]:
    expected = exp(0.5 * raw)
    observed = target / expected
    return expected - observed, 0.5 * (expected + observed)
