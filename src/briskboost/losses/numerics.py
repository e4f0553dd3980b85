"""Numerical functions shared by several losses."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskboost.jit.decorators import kernel
from briskboost.jit.intrinsics import add_reassociative
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Floats

_MAX_BRACKET_STEPS = 60


def compute_mean(values: Floats, weights: Floats | None) -> float:
    # Centering on one of the values makes the mean of a constant array exact.
    return float(values[0] + np.average(values - values[0], weights=weights))


def compute_quantile(values: Floats, quantile: float, weights: Floats | None) -> float:
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))


def compute_median_deviation(values: Floats, weights: Floats | None) -> float:
    """Return the median of the nonzero absolute deviations from the median, or 1 if none."""
    distances = np.abs(values - compute_quantile(values, 0.5, weights))
    if not (is_nonzero := distances > 0).any():
        return 1.0
    return compute_quantile(
        distances[is_nonzero], 0.5, None if weights is None else weights[is_nonzero]
    )


def log_mean_exp(logs: Floats, weights: Floats | None) -> float:
    """Return `log(mean(exp(logs)))` without overflow, several times faster than SciPy."""
    if weights is not None:
        logs = np.where(weights > 0, logs, -np.inf)
    max_log = logs.max()
    return float(max_log + np.log(np.average(np.exp(logs - max_log), weights=weights)))


def find_minimum(
    compute_gradient: Callable[[float], Any], start: float, step_size: float
) -> float | None:
    """Bracket a zero of the gradient with doubling steps, and refine it by Brent's method.

    Return None if the gradient never changes sign.
    """
    from scipy.optimize import brentq

    compute_gradient = functools.cache(compute_gradient)  # brentq evaluates both endpoints again.
    tolerance, initial_gradient = 1e-12 * step_size, compute_gradient(start)
    if not initial_gradient:
        return start
    step_size = -math.copysign(step_size, initial_gradient)
    for _ in range(_MAX_BRACKET_STEPS):
        next_gradient = compute_gradient(start + step_size)
        if not math.isfinite(next_gradient):  # Outside the formula's domain.
            step_size /= 4
        elif next_gradient * math.copysign(1, initial_gradient) <= 0:
            return float(
                brentq(compute_gradient, start, start + step_size, xtol=tolerance, disp=False)
            )
        else:
            start, step_size = start + step_size, 2 * step_size
    return None


@dataclass(frozen=True)
class _EvaluateArgs(Struct):
    value: Callable[..., Any]
    derivatives: Callable[..., Any]
    parameter: float
    targets: Floats
    raw: Floats
    results: Floats


def evaluate_pointwise(
    value: Any, derivatives: Any, parameter: float, targets: Array, raw: Any
) -> Floats:
    """Apply scalar functions to rows. Return values, gradients and hessians: shape (3, n_rows)."""
    inputs, results = np.empty((2, len(targets))), np.empty((3, len(targets)))
    inputs[0], inputs[1] = targets, raw
    _evaluate_rows(
        _EvaluateArgs(value, derivatives, float(parameter), inputs[0], inputs[1], results)
    )
    return results


@kernel
def _evaluate_rows(args: _EvaluateArgs) -> None:
    n_rows, results = len(args.raw), args.results
    for row in range(n_rows):
        target, raw = args.targets[row], args.raw[row]
        results[row] = args.value(target, raw, args.parameter)
        results[n_rows + row], results[2 * n_rows + row] = args.derivatives(
            target, raw, args.parameter
        )


@dataclass(frozen=True)
class _GradientSumArgs(Struct):
    derivatives: Callable[..., Any]
    parameter: float
    targets: Floats
    offset: Floats
    weights: Floats


def make_gradient_sum(
    derivatives: Any, parameter: float, targets: Array, offset: Any, weights: Floats | None
) -> Callable[[float], float]:
    """Return the total loss's derivative as a function of a constant added to `offset`."""
    columns = np.empty((3, len(targets)))
    columns[0], columns[1], columns[2] = targets, offset, 1 if weights is None else weights
    return functools.partial(
        _sum_gradients, _GradientSumArgs(derivatives, float(parameter), *columns)
    )


@kernel
def _sum_gradients(args: _GradientSumArgs, constant: float) -> float:
    total = 0.0
    for row in range(len(args.targets)):
        raw = args.offset[row] + constant
        gradient, _ = args.derivatives(args.targets[row], raw, args.parameter)
        total = add_reassociative(total, args.weights[row] * gradient)
    return total
