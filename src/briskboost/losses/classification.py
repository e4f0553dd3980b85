"""Classification losses. Targets are class indices, starting at 0."""

import numpy as np
import scipy

from briskboost.jit.decorators import jitable
from briskboost.jit.math import exp, log
from briskboost.losses.base import MIN_HESSIAN, PointwiseLoss
from briskboost.utils.dtypes import Array, Floats

_MIN_PROBABILITY = 1e-15  # Keeps the baseline of a class with zero weight finite.
_MAX_SCALING_ITERATIONS = 200
# A confidently misclassified row has a gradient of 1 and a hessian near 0. Without a limit, its
# Newton step misclassifies the rest of its leaf, and training diverges.
_MAX_MOVE = 3.0


def _compute_log_priors(targets: Array, weights: Floats | None, n_classes: int) -> Floats:
    if weights is None and n_classes == 2:  # Much faster than np.bincount.
        totals = np.array([len(targets) - (n_positive := np.count_nonzero(targets)), n_positive])
    else:
        totals = np.bincount(targets, weights, n_classes)
    return np.log(np.maximum(totals / totals.sum(), _MIN_PROBABILITY))


def _fit_intercepts(targets: Array, weights: Floats | None, offset: Floats) -> Floats:
    """Fit intercepts by iterative scaling, until each class's mean probability is its prior."""
    log_priors = _compute_log_priors(targets, weights, offset.shape[1])
    intercepts = log_priors - offset.mean(axis=0)
    for _ in range(_MAX_SCALING_ITERATIONS):
        mean_probabilities = np.average(
            scipy.special.softmax(offset + intercepts, axis=1), 0, weights
        )
        step = log_priors - np.log(np.maximum(mean_probabilities, _MIN_PROBABILITY))
        intercepts += step
        if np.abs(step).max() < 1e-9:
            break
    return intercepts


class BinaryLogLoss(PointwiseLoss):
    """The log loss for two classes. The raw prediction is the log-odds of class 1."""

    task = "classification"
    link = "logit"
    max_move = _MAX_MOVE
    min_hessian = MIN_HESSIAN

    @staticmethod
    @jitable
    def value(target: float, raw: float, parameter: float) -> float:
        return log(1 + exp(-abs(raw))) + (raw if raw > 0 else 0.0) - target * raw

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, parameter: float) -> tuple[float, float]:
        probability = 1 / (1 + exp(-raw))
        return probability - target, probability * (1 - probability)

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        if offset is not None:
            return np.diff(_fit_intercepts(targets, weights, offset * [0, 1]))
        return np.diff(_compute_log_priors(targets, weights, 2))


class Exponential(PointwiseLoss):
    """AdaBoost's exponential loss for two classes.

    The raw prediction is half the log-odds of class 1. The hessian is AdaBoost's row weight, which
    is largest for misclassified rows.
    """

    task = "classification"
    min_hessian = MIN_HESSIAN

    @staticmethod
    @jitable
    def value(target: float, raw: float, parameter: float) -> float:
        return exp((1 - 2 * target) * raw)

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, parameter: float) -> tuple[float, float]:
        sign = 1 - 2 * target
        weight = exp(sign * raw)
        return sign * weight, weight

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        if offset is not None:
            losses = self.evaluate(targets, offset[:, 0])[0]
            weights = losses if weights is None else weights * losses
        return np.diff(_compute_log_priors(targets, weights, 2)) / 2

    def inverse_link(self, raw: Floats) -> Floats:
        return scipy.special.expit(2 * raw)


class MulticlassLogLoss(PointwiseLoss):
    """The multinomial log loss. The softmax of the raw predictions gives the probabilities.

    Parameters
    ----------
    n_classes : int
        The number of classes, which is also the number of outputs.
    """

    task = "classification"
    softmax = True
    max_move = _MAX_MOVE
    can_be_monotone = False
    min_hessian = MIN_HESSIAN

    def __init__(self, n_classes: int) -> None:
        self.n_outputs = self.n_classes = n_classes

    @property
    def parameters(self) -> Floats:
        # Each class's tree assumes that the other outputs are fixed, so together they would
        # overshoot. This is Friedman's (2001) correction to the hessian.
        return np.full(self.n_outputs, self.n_outputs / (self.n_outputs - 1))

    @staticmethod
    @jitable
    def value(target: float, raw: float, parameter: float) -> float:
        return -target * raw

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, parameter: float) -> tuple[float, float]:
        probability = exp(raw)
        return probability - target, parameter * probability * abs(1 - probability)

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        log_priors = _compute_log_priors(targets, weights, self.n_outputs)
        if offset is not None:
            log_priors = _fit_intercepts(targets, weights, offset)
        return log_priors - log_priors.mean()

    def raw_offset(self, offset: Floats) -> Floats:
        if offset.shape[1] == 1:
            raise ValueError("offset would be ignored unless it has a column for each class.")
        return offset

    def inverse_link(self, raw: Floats) -> Floats:
        exponentials = np.exp(raw - raw.max(axis=1, keepdims=True))
        return exponentials / exponentials.sum(axis=1, keepdims=True)
