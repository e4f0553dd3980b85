"""Survival losses (accelerated failure time and Cox), and Harrell's concordance index.

A target is a time, with its sign bit set if it is right-censored: the event came later, if ever.
"""

import math
from dataclasses import dataclass

import numpy as np

from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import add_reassociative, as_span
from briskboost.jit.math import exp, log
from briskboost.jit.structs import Struct
from briskboost.jit.thread_pool import ThreadPool
from briskboost.losses.base import (
    MAX_LOG_STEP,
    MIN_HESSIAN,
    ArrayLoss,
    BoundLoss,
    Loss,
    PointwiseLoss,
    check_positive,
)
from briskboost.utils.dtypes import Array, Floats, Integers

_LOG_SCALE_BOUNDS = -5.0, 3.0
_MIN_LOG_RISK = -300.0  # Relative to the maximum. A sum of risks is then safe to square.
_SQRT_TAU = math.sqrt(math.tau)


class AcceleratedFailureTime(PointwiseLoss):
    """Base class of accelerated failure time losses: `log(time) = raw + scale * noise`.

    The loss is the negative log-likelihood of the log time: of its density for an event, and of its
    survival function for a censored row. `inverse_link` returns the median time.

    Parameters
    ----------
    scale : float, optional
        The scale of the noise. The default is its maximum likelihood estimate without features.

    Attributes
    ----------
    median_noise : float
        The median of the noise distribution.
    """

    task = "survival"
    link = "log"
    min_hessian = MIN_HESSIAN
    median_noise = 0.0

    def __init__(self, scale: float | None = None) -> None:
        self.scale = check_positive(scale, f"{type(self).__name__}'s scale")
        self._unit = self.scale or 1.0
        self.max_step = MAX_LOG_STEP * self._unit

    @property
    def parameters(self) -> Floats:
        return np.array([self._unit])

    def check_targets(self, targets: Array, name: str) -> None:
        self.require(targets != 0, np.abs(targets), name, "positive times")

    def adapted_to(self, targets: Array, weights: Floats | None, offset: Floats | None) -> Loss:
        from scipy.optimize import minimize_scalar

        def compute_profile_loss(log_scale: float) -> float:
            loss = type(self)(math.exp(log_scale))
            raw = loss.best_constant(targets, weights, offset) + (0 if offset is None else offset.T)
            return float(np.average(loss.evaluate(targets, raw)[0], weights=weights))

        if self.scale:
            return self
        result = minimize_scalar(
            compute_profile_loss, bounds=_LOG_SCALE_BOUNDS, options={"xatol": 0.02}
        )
        return type(self)(math.exp(result.x))

    def penalty_unit(self, targets: Array, weights: Floats | None) -> float:
        return min(1.0, self._unit**-2)

    def inverse_link(self, raw: Floats) -> Floats:
        return super().inverse_link(raw + self.median_noise * self._unit)


@jitable
def _standardize_residual(target: float, raw: float, scale: float) -> float:
    return (log(abs(target)) - raw) * (1 / scale)


@jitable
def _compute_scaled_tail(z: float) -> float:
    """Return P(Z > |z|) * exp(z**2 / 2) for a normal Z, to seven digits.

    This is erfcc from Numerical Recipes.
    """
    t = 1 / (1 + abs(z) * 0.125**0.5)
    high_terms = 0.27886807 + t * (
        -1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277))
    )
    low_terms = 1.00002368 + t * (
        0.37409196 + t * (0.09678418 + t * (-0.18628806 + t * high_terms))
    )
    return 0.5 * t * exp(t * low_terms - 1.26551223)


class LogNormal(AcceleratedFailureTime):
    """The accelerated failure time loss with normal noise.

    Parameters
    ----------
    scale : float, optional
        The scale of the noise. The default is its maximum likelihood estimate without features.
    """

    @staticmethod
    @jitable
    def value(target: float, raw: float, scale: float) -> float:
        z = _standardize_residual(target, raw, scale)
        exponent, tail = 0.5 * z * z, _compute_scaled_tail(z)
        censored = (exponent if z > 0 else 0.0) - log(tail if z > 0 else 1 - tail * exp(-exponent))
        return exponent + log(scale * _SQRT_TAU) if target > 0 else censored

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, scale: float) -> tuple[float, float]:
        z = _standardize_residual(target, raw, scale)
        density, tail = exp(-0.5 * z * z), _compute_scaled_tail(z)
        hazard = (1.0 if z > 0 else density) / (_SQRT_TAU * (tail if z > 0 else 1 - tail * density))
        gradient = z if target > 0 else hazard
        hessian = 1.0 if (target > 0) | (z > 100) else hazard * (hazard - z)
        return gradient * (-1 / scale), hessian * (1 / (scale * scale))


class LogLogistic(AcceleratedFailureTime):
    """The accelerated failure time loss with logistic noise, which has heavier tails than normal.

    Parameters
    ----------
    scale : float, optional
        The scale of the noise. The default is its maximum likelihood estimate without features.
    """

    @staticmethod
    @jitable
    def value(target: float, raw: float, scale: float) -> float:
        z = _standardize_residual(target, raw, scale)
        censored = log(1 + exp(-abs(z))) + (z if z > 0 else 0.0)
        return 2 * censored - z + log(scale) if target > 0 else censored

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, scale: float) -> tuple[float, float]:
        cdf = 1 / (1 + exp(-_standardize_residual(target, raw, scale)))
        event = 1.0 if target > 0 else 0.0
        gradient, hessian = (1 + event) * cdf - event, (1 + event) * cdf * (1 - cdf)
        return gradient * (-1 / scale), hessian * (1 / (scale * scale))


class Weibull(AcceleratedFailureTime):
    """The accelerated failure time loss with extreme-value noise. Its hazards are proportional.

    Parameters
    ----------
    scale : float, optional
        The scale of the noise. The default is its maximum likelihood estimate without features.
    """

    median_noise = math.log(math.log(2))

    @staticmethod
    @jitable
    def value(target: float, raw: float, scale: float) -> float:
        z = _standardize_residual(target, raw, scale)
        return exp(z) + (log(scale) - z if target > 0 else 0.0)

    @staticmethod
    @jitable
    def derivatives(target: float, raw: float, scale: float) -> tuple[float, float]:
        hazard = exp(_standardize_residual(target, raw, scale))
        gradient = hazard - 1 if target > 0 else hazard
        return gradient * (-1 / scale), hazard * (1 / (scale * scale))


class Cox(ArrayLoss):
    """The negative log partial likelihood of the Cox proportional hazards model.

    Tied times use Breslow's method. The raw prediction is the log of the relative risk.
    """

    task = "survival"
    link = "log"
    min_hessian = MIN_HESSIAN
    max_step = MAX_LOG_STEP

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        return np.zeros(1)  # The loss depends only on ratios of risks.

    def bind(self, targets: Array, weights: Floats | None, pool: ThreadPool) -> BoundLoss:
        events = 1.0 - np.signbit(targets)
        weights = np.ones(len(targets)) if weights is None else np.ascontiguousarray(weights)
        _, time_indices = np.unique(np.abs(targets), return_inverse=True)
        periods = np.cumsum(np.bincount(time_indices, events) > 0, dtype=np.int64)[time_indices]
        period_events: Array = np.bincount(periods, weights * events)
        risks, at_risk = np.empty(len(targets)), np.empty(len(period_events))
        hazards = np.empty((len(period_events), 2))
        total_weight = float(weights.sum())
        return _RiskSets(
            periods, events, weights, total_weight, period_events, risks, at_risk, hazards
        )


@dataclass(frozen=True)
class _RiskSets(Struct):
    """The Cox loss bound to a dataset.

    Each distinct event time starts a period. The cumulative sums over periods are single-threaded.
    """

    periods: Integers
    """The last period in which each row is at risk."""
    events: Floats
    weights: Floats
    total_weight: float
    period_events: Floats
    """The weight of the events that start each period."""
    risks: Floats
    at_risk: Floats
    """The weighted sum of the risks of the rows at risk in each period."""
    hazards: Floats
    """Shape (n_periods, 2): cumulative sums of `period_events` over `at_risk` and its square."""

    def mean(self, raw: Floats) -> float:
        return _compute_cox_loss(self, raw[0], raw.max())

    def derive(self, raw: Floats, gradients: Floats, hessians: Floats) -> float:
        mean = self.mean(raw)
        _compute_cox_derivatives(self, gradients[0], hessians[0])
        return mean


@kernel
def _compute_cox_loss(risk_sets: _RiskSets, raw: Floats, max_raw: float) -> float:
    """Return the mean loss, and update `risks` and `at_risk`."""
    scores, at_risk, total = as_span(raw), risk_sets.at_risk, 0.0
    for row in range(len(scores)):
        log_risk = scores[row] - max_raw
        log_risk = _MIN_LOG_RISK if log_risk < _MIN_LOG_RISK else log_risk
        risk_sets.risks[row] = exp(log_risk)
        total = add_reassociative(total, -risk_sets.weights[row] * risk_sets.events[row] * log_risk)
    for period in range(len(at_risk)):
        at_risk[period] = 0.0
    for row in range(len(scores)):
        at_risk[risk_sets.periods[row]] += risk_sets.weights[row] * risk_sets.risks[row]
    suffix_sum = 0.0
    for period in range(len(at_risk) - 1, -1, -1):
        at_risk[period] = suffix_sum = suffix_sum + at_risk[period]
    for period in range(len(at_risk)):
        total = add_reassociative(total, risk_sets.period_events[period] * log(at_risk[period]))
    return total / risk_sets.total_weight


@kernel
def _compute_cox_derivatives(
    risk_sets: _RiskSets, gradient_array: Floats, hessian_array: Floats
) -> None:
    gradients, hessians = as_span(gradient_array), as_span(hessian_array)
    hazards = risk_sets.hazards
    hazard = squared_sum = 0.0
    for period in range(len(risk_sets.at_risk)):
        inverse_risk = 1 / risk_sets.at_risk[period]
        hazard += risk_sets.period_events[period] * inverse_risk
        squared_sum += risk_sets.period_events[period] * inverse_risk * inverse_risk
        hazards[2 * period], hazards[2 * period + 1] = hazard, squared_sum
    for row in range(len(gradients)):
        period, risk, weight = risk_sets.periods[row], risk_sets.risks[row], risk_sets.weights[row]
        unit_weight = weight if weight < 1 else 1.0  # A weight above 1 represents repeated rows.
        hessian = risk * (hazards[2 * period] - unit_weight * risk * hazards[2 * period + 1])
        gradients[row] = risk * hazards[2 * period] - risk_sets.events[row]
        hessians[row] = hessian if hessian > 0 else 0.0


def compute_concordance_index(
    targets: Floats, risks: Floats, weights: Floats | None = None
) -> float:
    """Compute Harrell's concordance index in O(n log n). Return NaN if no pair is comparable."""
    order = np.lexsort((np.signbit(targets), np.abs(targets)))[::-1]
    ranks = np.unique(risks, return_inverse=True)[1] + 1
    weights = np.ones(len(order)) if weights is None else weights
    concordant, comparable = _count_pairs(
        _ConcordanceState(targets[order], ranks[order], weights[order], np.zeros(len(order) + 1))
    )
    return concordant / comparable if comparable else np.nan


@dataclass(frozen=True)
class _ConcordanceState(Struct):
    """Rows by descending time. A censored row counts as later than events at the same time."""

    targets: Floats
    ranks: Integers
    weights: Floats
    later_weights: Floats
    """A Fenwick tree of the later rows' weights, by rank of risk."""


@kernel
def _count_pairs(state: _ConcordanceState) -> tuple[float, float]:
    """Return the total weights of the concordant pairs and of the comparable pairs."""
    concordant = comparable = total = 0.0
    n_inserted = 0
    for row in range(len(state.targets)):
        if np.signbit(state.targets[row]):
            continue
        while state.targets[n_inserted] != state.targets[row] or np.signbit(
            state.targets[n_inserted]
        ):
            rank = state.ranks[n_inserted]
            while rank < len(state.later_weights):
                state.later_weights[rank] += state.weights[n_inserted]
                rank += rank & -rank
            total, n_inserted = total + state.weights[n_inserted], n_inserted + 1
        rank = state.ranks[row]
        lower = _compute_prefix_sum(state, rank - 1)
        lower_or_tied = _compute_prefix_sum(state, rank)
        concordant += state.weights[row] * (lower + lower_or_tied) / 2
        comparable += state.weights[row] * total
    return concordant, comparable


@jitable
def _compute_prefix_sum(state: _ConcordanceState, rank: int) -> float:
    total = 0.0
    while rank:
        total, rank = total + state.later_weights[rank], rank & (rank - 1)
    return total
