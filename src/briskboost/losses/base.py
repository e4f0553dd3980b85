"""Base classes of the losses."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np
import scipy  # `scipy.special` takes 50 ms to import, so it loads on first use.

from briskboost.jit.thread_pool import ThreadPool, start_thread_pool
from briskboost.losses.links import INVERSE_LINKS
from briskboost.losses.numerics import (
    compute_quantile,
    evaluate_pointwise,
    find_minimum,
    make_gradient_sum,
)
from briskboost.utils.dtypes import Array, Floats

MAX_LOG_STEP = 2.0
"""On a log scale, a Newton step grows exponentially with the distance to the minimum."""
MIN_HESSIAN = 1e-3


class Loss(ABC):
    """Base class of differentiable losses of the targets and the raw predictions.

    Raw predictions are the model's outputs before the inverse link. To define a loss, use `Custom`,
    or subclass `PointwiseLoss` or `ArrayLoss`.

    Attributes
    ----------
    task : {"regression", "classification", "ranking", "survival"}
        The type of estimator that accepts this loss.
    n_outputs : int
        The number of raw predictions per row.
    link : {"identity", "log", "logit"}
        The function that maps a prediction to a raw prediction.
    keeps_total : bool
        Whether the predictions on the training rows should sum to the sum of their targets.
    can_be_monotone : bool
        False if monotonic raw predictions do not imply monotonic predictions.
    constant_hessian : bool
        Whether the hessian is always 1.
    splits_by_hessian : bool
        False if the hessian is often zero. Training then always uses `step="gradient"`.
    min_hessian : float
        The minimum hessian sum in each child of a split. A Newton step divides by it.
    max_step : float
        The maximum absolute Newton step of a leaf, which prevents overshooting.
    max_move : float
        Like `max_step`, but after the learning rate, for steps that are safe only when shrunk.
    score_factor : float
        The factor that converts the mean loss to the reported score.
    """

    task: str = "regression"
    n_outputs: int = 1
    link: str = "identity"
    keeps_total: bool = False
    can_be_monotone: bool = True
    constant_hessian: bool = False
    splits_by_hessian: bool = True
    min_hessian: float = 0.0
    max_step: float = math.inf
    max_move: float = math.inf
    score_factor: float = 1.0

    def check_targets(self, targets: Array, name: str) -> None:  # noqa: B027
        """Raise ValueError if a target is outside the domain of the loss.

        Parameters
        ----------
        targets : ndarray of shape (n_rows,) or (n_rows, n_columns)
            The targets to check.
        name : str
            The name of the argument, for the error message.
        """

    def adapted_to(self, targets: Array, weights: Floats | None, offset: Floats | None) -> "Loss":
        """Return the loss to train with, with any unset parameters estimated from the data.

        Parameters
        ----------
        targets : ndarray of shape (n_rows,) or (n_rows, n_columns)
            The training targets.
        weights : ndarray of shape (n_rows,) or None
            The sample weights.
        offset : ndarray of shape (n_rows, n_outputs) or None
            The offset of the raw predictions.

        Returns
        -------
        Loss
            This loss, or a new one. This loss is not modified.
        """
        return self

    @abstractmethod
    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        """Compute the baseline prediction: the constant that minimizes the loss.

        Parameters
        ----------
        targets : ndarray of shape (n_rows,) or (n_rows, n_columns)
            The training targets.
        weights : ndarray of shape (n_rows,) or None
            The sample weights.
        offset : ndarray of shape (n_rows, n_outputs), optional
            The offset to which the constant is added.

        Returns
        -------
        ndarray of shape (n_outputs,)
            The raw prediction for each output.
        """

    def mean(self, targets: Array, raw: Floats, weights: Floats | None) -> float:
        """Compute the weighted mean loss.

        Parameters
        ----------
        targets : ndarray of shape (n_rows,) or (n_rows, n_columns)
            The targets.
        raw : ndarray of shape (n_outputs, n_rows)
            The raw predictions.
        weights : ndarray of shape (n_rows,) or None
            The sample weights.

        Returns
        -------
        float
            The mean loss, before `score_factor`.
        """
        raise NotImplementedError(f"{self!r} has no formula.")

    def inverse_link(self, raw: Floats) -> Floats:
        """Convert raw predictions to predictions.

        Parameters
        ----------
        raw : ndarray of shape (n_rows, n_outputs)
            The raw predictions.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            The predictions.
        """
        return INVERSE_LINKS[self.link](raw)

    def raw_offset(self, offset: Floats) -> Floats:
        """Convert the user's offset to an offset of the raw predictions.

        Parameters
        ----------
        offset : ndarray of shape (n_rows, 1) or (n_rows, n_outputs)
            The offset passed to `fit` or `predict`.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            The values to add to the raw predictions.
        """
        return np.broadcast_to(offset, (len(offset), self.n_outputs))

    def penalty_unit(self, targets: Array, weights: Floats | None) -> float:
        """Return the hessian of a typical row, by which regularization is scaled.

        Parameters
        ----------
        targets : ndarray of shape (n_rows,) or (n_rows, n_columns)
            The training targets.
        weights : ndarray of shape (n_rows,) or None
            The sample weights.

        Returns
        -------
        float
            1, unless the unit of the targets can make the hessian far from 1.
        """
        return 1.0

    def gradient_size(self, targets: Array, raw: Floats) -> float:
        """Estimate the gradients' magnitude, so that engines can keep them in float32's range.

        Parameters
        ----------
        targets : ndarray of shape (n_rows,) or (n_rows, n_columns)
            The training targets.
        raw : ndarray of shape (n_rows, n_outputs)
            The initial raw predictions.

        Returns
        -------
        float
            The order of magnitude of the gradients.
        """
        return 1.0

    def require(self, allowed: Array, targets: Array, name: str, rule: str) -> None:
        """Raise ValueError, naming the first invalid target, unless all of `allowed` is True.

        Parameters
        ----------
        allowed : ndarray of bool
            Whether each target is valid.
        targets : ndarray
            The targets, with the shape of `allowed`.
        name : str
            The name of the argument, for the error message.
        rule : str
            A description of valid targets, such as "positive targets".
        """
        if not allowed.all():
            raise ValueError(f"{self!r} needs {rule}, but {name} has {targets[~allowed][0] + 0:g}.")

    def __repr__(self) -> str:
        params = {name: getattr(self, name, None) for name in _get_parameter_names(type(self))}
        arguments = (f"{name}={value!r}" for name, value in params.items() if value is not None)
        return f"{type(self).__name__}({', '.join(arguments)})"


@functools.lru_cache
def _get_parameter_names(cls: type) -> list[str]:
    return list(inspect.signature(cls).parameters)


class PointwiseLoss(Loss):
    """Base class of losses that sum a function of one target and one raw prediction.

    `value` and `derivatives` are scalar functions, which each engine compiles for its hardware.
    Targets of shape (n_rows, n_outputs) have a column per output. Engines apply the weights.

    Attributes
    ----------
    softmax : bool
        Whether the outputs are the inputs of a softmax. If so, the scalar functions receive one
        class at a time: its 0 or 1 indicator and its log-probability. `value` receives only the
        true class.
    needs_line_search : bool
        Whether one Newton step can be far from a leaf's optimal value.
    leaves_are_quantiles : bool
        Whether a leaf's optimal value is the quantile of its residuals given by `parameters`.
    """

    softmax: bool = False
    needs_line_search: bool = False
    leaves_are_quantiles: bool = False

    @property
    def parameters(self) -> Floats:
        """The third argument of the scalar functions, as an array of shape (n_outputs,)."""
        return np.zeros(self.n_outputs)

    @staticmethod
    @abstractmethod
    def value(target: float, raw: float, parameter: float) -> float:
        """Compute the loss of one row and output.

        Parameters
        ----------
        target : float
            The target.
        raw : float
            The raw prediction.
        parameter : float
            The output's item of `parameters`.

        Returns
        -------
        float
            The unweighted loss.
        """

    @staticmethod
    @abstractmethod
    def derivatives(target: float, raw: float, parameter: float) -> tuple[float, float]:
        """Compute the first and second derivative of `value` with respect to `raw`.

        Parameters
        ----------
        target : float
            The target.
        raw : float
            The raw prediction.
        parameter : float
            The output's item of `parameters`.

        Returns
        -------
        gradient, hessian : float
            The unweighted derivatives.
        """

    def evaluate(self, targets: Array, raw: Floats | float, output: int = 0) -> Floats:
        """Evaluate `value` and `derivatives` on every row, for one output.

        Parameters
        ----------
        targets : ndarray of shape (n_rows,)
            The targets.
        raw : ndarray of shape (n_rows,) or float
            The raw predictions.
        output : int, default=0
            The index of the output.

        Returns
        -------
        ndarray of shape (3, n_rows)
            The losses, gradients and hessians.
        """
        return evaluate_pointwise(
            self.value, self.derivatives, self.parameters[output], targets, raw
        )

    def mean(self, targets: Array, raw: Floats, weights: Floats | None) -> float:
        if self.softmax:
            log_probabilities = raw[targets, np.arange(len(targets))] - scipy.special.logsumexp(
                raw, axis=0
            )
            targets, raw = np.ones(len(log_probabilities)), log_probabilities[None]
        columns = np.broadcast_to(targets.T, raw.shape)
        values = sum(self.evaluate(columns[k], raw[k], k)[0] for k in range(len(raw)))
        return float(np.average(values, weights=weights))

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        # A numerical search. Subclasses override it if there is a closed form.

        def find_output_constant(output: int) -> float:
            output_targets = targets if targets.ndim == 1 else targets[:, output]
            output_offset = 0.0 if offset is None else offset[:, output]
            gradient_sum = make_gradient_sum(
                self.derivatives, self.parameters[output], output_targets, output_offset, weights
            )
            return find_best_constant(self, gradient_sum, output_targets, weights, output_offset)

        return np.array([find_output_constant(output) for output in range(self.n_outputs)])


class BoundLoss(Protocol):
    """A loss bound to the targets and weights of a dataset, as `ArrayLoss.bind` returns."""

    def mean(self, raw: Floats) -> float:
        """Compute the weighted mean loss.

        Parameters
        ----------
        raw : ndarray of shape (n_outputs, n_rows)
            The raw predictions.

        Returns
        -------
        float
            The mean loss.
        """

    def derive(self, raw: Floats, gradients: Floats, hessians: Floats) -> float | None:
        """Compute the derivatives of the total loss, each divided by its row's weight.

        Parameters
        ----------
        raw : ndarray of shape (n_outputs, n_rows)
            The raw predictions.
        gradients : ndarray of shape (n_outputs, n_rows)
            Output array for the first derivatives.
        hessians : ndarray of shape (n_outputs, n_rows)
            Output array for the second derivatives.

        Returns
        -------
        float or None
            The mean loss if it is a by-product, which saves a call to `mean`.
        """


class ArrayLoss(Loss):
    """Base class of losses that couple rows or outputs, and compute derivatives on arrays.

    Subclasses implement `bind` and `best_constant`. See `Cox` for an example.
    """

    @abstractmethod
    def bind(self, targets: Array, weights: Floats | None, pool: ThreadPool) -> BoundLoss:
        """Bind the loss to a dataset. Called once for training, and once for any validation set.

        Parameters
        ----------
        targets : ndarray of shape (n_rows,) or (n_rows, n_columns)
            The targets.
        weights : ndarray of shape (n_rows,) or None
            The sample weights.
        pool : ThreadPool
            The fit's threads, for the built-in kernels. Other losses can ignore it.

        Returns
        -------
        BoundLoss
            An object that computes the mean loss and the derivatives.
        """

    def mean(self, targets: Array, raw: Floats, weights: Floats | None) -> float:
        with start_thread_pool(1) as pool:
            return self.bind(targets, weights, pool).mean(np.ascontiguousarray(raw, np.float64))


class LinkOnly(Loss):
    """The link of a custom loss or an imported objective. It can predict, but not train.

    Parameters
    ----------
    link : str
        The name of the link, such as "identity", "log" or "logit".
    n_outputs : int
        The number of raw predictions per row.
    """

    def __init__(self, link: str, n_outputs: int) -> None:
        self.link, self.n_outputs = check_choice(INVERSE_LINKS, link, "link"), n_outputs

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        raise NotImplementedError("LinkOnly has no loss function, so it cannot be trained.")


def find_best_constant(
    loss: Loss, gradient_sum: Any, targets: Array, weights: Floats | None, offset: Floats | float
) -> float:
    """Return the constant, to be added to `offset`, at which `gradient_sum(constant)` is zero."""
    initial_value, step_size = -float(np.mean(offset)), 1.0
    if loss.link == "identity":
        initial_value = compute_quantile(targets - offset, 0.5, weights)
        step_size = float(np.abs(targets - offset - initial_value).mean()) or 1.0
    elif loss.link == "log":
        initial_value += math.log(np.abs(targets).mean() or 1.0)
    constant = find_minimum(gradient_sum, initial_value, step_size)
    if constant is None:
        raise ValueError(f"No constant prediction minimizes {loss!r} on these targets.")
    return constant


def check_choice(choices: Any, choice: str, name: str) -> str:
    if choice not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {choice!r}.")
    return choice


def check_positive(number: float | None, name: str) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {number!r}.")
    return number and float(number)
