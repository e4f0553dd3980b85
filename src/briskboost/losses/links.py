"""Inverse link functions, which map raw predictions of shape (n_rows, n_outputs) to predictions."""

import math
from collections.abc import Callable

import numpy as np
import scipy  # `scipy.special` takes 50 ms to import, so it loads on first use.

from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import as_span
from briskboost.jit.math import MAX_EXPONENT
from briskboost.utils.dtypes import Floats

MIN_EXPECTILE_GAP = 1e-6
"""XGBoost adds this to the difference between consecutive expectiles."""
TRAINABLE_LINKS = "identity", "log", "logit"
"""The other links exist only to reproduce the predictions of imported models."""


def _accumulate_expectiles(raw: Floats) -> Floats:
    gaps = np.logaddexp(0.0, raw[:, 1:]) + MIN_EXPECTILE_GAP
    return np.hstack([raw[:, :1], gaps]).cumsum(axis=1)


INVERSE_LINKS: dict[str, Callable[[Floats], Floats]] = {
    "identity": lambda raw: raw,
    "log": lambda raw: np.exp(np.minimum(raw, MAX_EXPONENT)),
    "logit": lambda raw: scipy.special.expit(raw),
    "log1p": lambda raw: np.expm1(np.minimum(raw, MAX_EXPONENT)),
    "signed_sqrt": lambda raw: raw * np.abs(raw),
    "log_expm1": lambda raw: np.logaddexp(0.0, raw),
    "quantiles": lambda raw: np.sort(raw, axis=1),
    "expectiles": _accumulate_expectiles,
    "step": lambda raw: (raw > 0).astype(np.float64),
    # A binary classifier passes (-raw, raw), for which "step" would give (0, 0) at a tie.
    "binary_step": lambda raw: np.where(raw[:, -1:] > 0, [0.0, 1.0], [1.0, 0.0]),
}


@jitable
def compute_binary_probabilities(logit: float) -> tuple[float, float]:
    odds = math.exp(-abs(logit))
    larger, smaller = 1 / (1 + odds), odds / (1 + odds)
    return (smaller if logit > 0 else larger), (larger if logit > 0 else smaller)


def logits_to_probabilities(logits: Floats) -> Floats:
    """Convert logits of shape (n_rows, 1) to class probabilities of shape (n_rows, 2).

    This uses a kernel, because NumPy takes as long as predicting with 50 trees.
    """
    if len(logits) == 1:
        return np.array([compute_binary_probabilities(logits.item())])
    probabilities = np.empty((len(logits), 2))
    _fill_probabilities(np.ascontiguousarray(logits, np.float64), probabilities)
    return probabilities


@kernel
def _fill_probabilities(logit_array: Floats, probability_array: Floats) -> None:
    logits, probabilities = as_span(logit_array), as_span(probability_array)
    for row in range(len(logits)):
        probabilities[2 * row], probabilities[2 * row + 1] = compute_binary_probabilities(
            logits[row]
        )
