"""Evaluate a formula that cannot be traced, and differentiate it by finite differences."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from briskboost.jit.decorators import compile_user_function
from briskboost.utils.dtypes import Array, Floats

_RELATIVE_STEP = 1e-4  # The fourth root of float64's epsilon, optimal for a second difference.


def make_evaluator(formula: Any, derivatives: Any, raw_scale: float) -> Callable[..., Floats]:
    """Return a function like `PointwiseLoss.evaluate`.

    `raw_scale` is the magnitude of a large change in a raw prediction.
    """
    compute_values = _vectorize(formula, ()) if formula else lambda targets, raw: 0 * raw
    compute_derivatives = derivatives and _vectorize(derivatives, (2,))
    step = _RELATIVE_STEP * raw_scale

    def evaluate(targets: Array, raw: Any, values_only: bool = False) -> Floats:
        targets, raw = targets.astype(np.float64), raw + np.zeros(len(targets))
        results = np.zeros((3, len(targets)))
        with np.errstate(all="ignore"):
            results[0] = compute_values(targets, raw)
            if compute_derivatives and not values_only:
                results[1:] = compute_derivatives(targets, raw)
            elif not values_only:
                upper_values = compute_values(targets, raw + step)
                lower_values = compute_values(targets, raw - step)
                results[1] = (upper_values - lower_values) / (2 * step)
                results[2] = (upper_values + lower_values - 2 * results[0]) / step**2
        results[2] = np.nan_to_num(results[2], posinf=0).clip(min=0)
        return results

    return evaluate


def _vectorize(function: Any, shape: tuple[int, ...]) -> Callable[[Floats, Floats], Floats]:
    """Apply `function` to rows by the fastest strategy that works: arrays, Numba or a loop."""

    def call_on_arrays(targets: Floats, raw: Floats) -> Floats:
        results = function(targets.copy(), raw.copy())
        return np.array(np.broadcast_arrays(*results) if shape else results, np.float64)

    def call_compiled(targets: Floats, raw: Floats) -> Floats:
        return np.array(loop(targets, raw)).T

    def call_per_row(targets: Floats, raw: Floats) -> Floats:
        return np.array(list(map(function, targets, raw)), np.float64).T

    python_function = getattr(function, "py_func", function)
    scalar = compile_user_function(python_function) if inspect.isfunction(python_function) else None
    loop = compile_user_function(lambda y, raw: [scalar(y[i], raw[i]) for i in range(len(y))])  # type: ignore[misc]
    strategies = [call_on_arrays, call_compiled, call_per_row]

    def call_with_fallback(targets: Floats, raw: Floats) -> Floats:
        while True:
            try:
                results = strategies[0](targets, raw)
                if results.shape != (*shape, len(targets)):
                    expected = "a gradient and a hessian" if shape else "one number"
                    raise ValueError(f"{function!r} must return {expected} for each row.")
                return results
            except Exception:
                if len(strategies) == 1:
                    raise
                strategies.pop(0)

    return call_with_fallback
