"""The Gaussian negative log-likelihood, which fits a mean and a standard deviation per row."""

from dataclasses import dataclass

import numpy as np

from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import add_reassociative, as_span
from briskboost.jit.math import exp
from briskboost.jit.structs import Struct
from briskboost.jit.thread_pool import ThreadPool, bind_task, run_tasks
from briskboost.losses.base import ArrayLoss, BoundLoss, Loss, check_positive
from briskboost.losses.numerics import compute_mean
from briskboost.losses.regression import subtract_offset
from briskboost.utils.dtypes import Array, Floats

LOG_STD_LIMIT = 15.0  # Without noise, the likelihood is unbounded as the standard deviation falls.
_ROWS_PER_TASK = 2048


class Gaussian(ArrayLoss):
    """The negative log-likelihood of a normal distribution.

    The two raw predictions are the mean and the log of the standard deviation, in units of `scale`.

    Parameters
    ----------
    scale : float, optional
        The unit of the targets. The default is their standard deviation, which makes regularization
        independent of their unit.
    """

    n_outputs = 2
    can_be_monotone = False

    def __init__(self, scale: float | None = None) -> None:
        self.scale = check_positive(scale, "Gaussian's scale")

    @property
    def unit(self) -> float:
        """`scale`, or 1 if it is unset."""
        return self.scale or 1.0

    def adapted_to(self, targets: Array, weights: Floats | None, offset: Floats | None) -> Loss:
        _, std = _compute_mean_and_std(subtract_offset(targets, offset), weights)
        return Gaussian(self.scale or std or 1.0)

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        mean, std = _compute_mean_and_std(subtract_offset(targets / self.unit, offset), weights)
        return np.array([mean, np.log(std) if std else -LOG_STD_LIMIT])

    def raw_offset(self, offset: Floats) -> Floats:
        if offset.shape[1] > 1:
            raise ValueError(f"{self!r} takes an offset for the mean only.")
        return offset * [1 / self.unit, 0]

    def inverse_link(self, raw: Floats) -> Floats:
        log_std = raw[:, 1].clip(-LOG_STD_LIMIT, LOG_STD_LIMIT)
        return self.unit * np.column_stack([raw[:, 0], np.exp(log_std)])

    def bind(self, targets: Array, weights: Floats | None, pool: ThreadPool) -> BoundLoss:
        weights = np.ones(len(targets)) if weights is None else weights
        log_normalizer = float(np.log(self.unit * np.sqrt(2 * np.pi)))
        task_losses = np.empty(-(-len(targets) // _ROWS_PER_TASK))
        return _GaussianState(
            pool, targets / self.unit, weights / weights.sum(), log_normalizer, task_losses
        )


def _compute_mean_and_std(values: Floats, weights: Floats | None) -> tuple[float, float]:
    mean = compute_mean(values, weights)
    return mean, float(np.sqrt(np.average((values - mean) ** 2, weights=weights)))


@dataclass(frozen=True)
class _GaussianState(Struct):
    pool: ThreadPool
    targets: Floats
    weight_fractions: Floats
    """Each row's fraction of the total weight."""
    log_normalizer: float
    task_losses: Floats
    """Each task's contribution to the mean loss."""

    def mean(self, raw: Floats) -> float:
        empty = raw[:, :0]
        return self.derive(raw, empty, empty)

    def derive(self, raw: Floats, gradients: Floats, hessians: Floats) -> float:
        return _evaluate_rows(self, *((array[0], array[1]) for array in (raw, gradients, hessians)))


_Pair = tuple[Floats, Floats]
"""The arrays for the mean and for the log of the standard deviation."""


@kernel
def _evaluate_rows(state: _GaussianState, raw: _Pair, gradients: _Pair, hessians: _Pair) -> float:
    pairs = _as_spans(raw), _as_spans(gradients), _as_spans(hessians)
    run_tasks(state.pool, len(state.task_losses), bind_task(_evaluate_block, (state, pairs)))
    total = state.log_normalizer
    for task in range(len(state.task_losses)):
        total += state.task_losses[task]
    return total


@jitable
def _as_spans(pair: _Pair) -> _Pair:
    return as_span(pair[0]), as_span(pair[1])


@jitable
def _evaluate_block(
    task: int, thread: int, state: _GaussianState, pairs: tuple[_Pair, _Pair, _Pair]
) -> None:
    (means, log_stds), gradients, hessians = pairs
    row_start, total = task * _ROWS_PER_TASK, 0.0
    for row in range(row_start, min(row_start + _ROWS_PER_TASK, len(means))):
        log_std = log_stds[row]
        log_std = LOG_STD_LIMIT if log_std > LOG_STD_LIMIT else log_std
        log_std = -LOG_STD_LIMIT if log_std < -LOG_STD_LIMIT else log_std
        error, precision = means[row] - state.targets[row], exp(-2 * log_std)
        squared_z = error * error * precision
        total = add_reassociative(total, state.weight_fractions[row] * (0.5 * squared_z + log_std))
        if len(gradients[0]):
            gradients[0][row], hessians[0][row] = error * precision, precision
            # The observed hessian is 2 * squared_z, and the expected hessian is 2. Either can give
            # a huge step, in opposite directions. With their mean, the step is always below 1.
            gradients[1][row], hessians[1][row] = 1 - squared_z, 1 + squared_z
    state.task_losses[task] = total
