"""User-defined losses, from a formula or from its derivatives."""

import contextlib
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle
import numpy as np

from briskboost.jit.thread_pool import ThreadPool
from briskboost.losses import autodiff, base
from briskboost.losses.base import ArrayLoss, BoundLoss, Loss, PointwiseLoss
from briskboost.losses.finite_differences import make_evaluator
from briskboost.losses.links import TRAINABLE_LINKS
from briskboost.losses.numerics import compute_median_deviation
from briskboost.utils.dtypes import Array, Floats

Formula = Callable[[Any, Any], Any]

_MIN_HESSIAN_RATIO = 0.01  # Newton steps require min(hessian) / max(hessian) above this.
_MAX_STEPS = {"identity": math.inf, "log": base.MAX_LOG_STEP, "logit": 10.0}


class Custom(Loss):
    """A user-defined loss. At least one of `formula` and `derivatives` is required.

    Parameters
    ----------
    formula : callable, optional
        `formula(y, raw)` returns the loss of one row, from its target and raw prediction. Without
        it, scores are NaN.
    derivatives : callable, optional
        `derivatives(y, raw)` returns the gradient and the hessian with respect to `raw`. Without
        it, `formula` is differentiated.
    link : {"identity", "log", "logit"}, optional
        The function that maps a prediction to a raw prediction. The default is "logit" in a
        classifier and "identity" in a regressor.
    """

    def __init__(
        self,
        formula: Formula | None = None,
        derivatives: Formula | None = None,
        link: str | None = None,
    ) -> None:
        functions = [function for function in (formula, derivatives) if function is not None]
        if not (functions and all(map(callable, functions))):
            raise TypeError(
                "Custom needs a formula, derivatives or both, as functions of (y, raw)."
            )
        self.formula, self.derivatives, self.chosen_link = formula, derivatives, link
        self.link = base.check_choice(TRAINABLE_LINKS, link or "identity", "link")
        self.score_factor = 1.0 if formula else math.nan

    def adapted_to(self, targets: Array, weights: Floats | None, offset: Floats | None) -> Loss:
        # The derivatives at the baseline prediction determine which steps are safe.
        residual_scale = (
            compute_median_deviation(targets, weights) if self.link == "identity" else 1.0
        )
        loss: _TracedLoss | _ArrayCustomLoss
        try:
            loss = _TracedLoss(self)
        except Exception:  # An error in the formula itself is raised again on numeric inputs.
            loss = _ArrayCustomLoss(
                self, make_evaluator(self.formula, self.derivatives, residual_scale)
            )
        try:
            baseline = loss.best_constant(targets, weights, offset)[0]
        except ValueError:  # If a target caused the error, report it.
            fallback_baseline = float(np.median(targets)) if self.link == "identity" else 0.0
            self._check_finite(loss.evaluate(targets, fallback_baseline), targets)
            raise
        raw = baseline + (np.zeros(len(targets)) if offset is None else offset[:, 0])
        results = loss.evaluate(targets, raw)
        self._check_finite(results, targets)
        _, gradients, hessians = results
        loss.gradient_scale = float(np.average(np.abs(gradients), weights=weights)) or 1.0
        if self.link == "identity":
            # Scale like squared error, so that regularization is independent of the unit.
            residual_scale = float(np.average(np.abs(targets - raw), weights=weights)) or 1.0
            loss.hessian_scale = loss.gradient_scale / residual_scale
            use_newton = hessians.min() > _MIN_HESSIAN_RATIO * max(
                hessians.max(), loss.hessian_scale
            )
        else:
            loss.min_hessian, use_newton = base.MIN_HESSIAN, hessians.min() > 0
        loss.max_step = _MAX_STEPS[self.link] if use_newton else residual_scale
        loss.splits_by_hessian, loss.needs_line_search = bool(use_newton), not use_newton
        return loss

    def _check_finite(self, results: Floats, targets: Array) -> None:
        is_finite = np.asarray(np.isfinite(results).all(axis=0))
        self.require(is_finite, targets, "y", "a finite loss and gradient")

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        return self.adapted_to(targets, weights, offset).best_constant(targets, weights, offset)

    def __repr__(self) -> str:
        function = self.formula or self.derivatives
        return f"Custom({getattr(function, '__name__', '...')}, link={self.link!r})"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        code = cloudpickle.dumps((self.formula, self.derivatives))  # pickle rejects lambdas.
        return _unpickle, (code, self.chosen_link)


def _unpickle(code: bytes, link: str | None) -> Loss:
    with contextlib.suppress(ImportError, AttributeError):  # Prediction needs only the link.
        return Custom(*pickle.loads(code), link=link)  # type: ignore[misc]
    return base.LinkOnly(link or "identity", 1)


class _AdaptedLoss(Loss):
    """A custom loss with the step limits and scales that `Custom.adapted_to` sets."""

    gradient_scale = hessian_scale = 1.0
    needs_line_search = False

    def __init__(self, custom: Custom) -> None:
        self._name, self.link, self.score_factor = repr(custom), custom.link, custom.score_factor

    def gradient_size(self, targets: Array, raw: Floats) -> float:
        return self.gradient_scale

    def penalty_unit(self, targets: Array, weights: Floats | None) -> float:
        # With a line search, trees use row counts instead of hessians.
        return min(1.0, self.hessian_scale) if self.needs_line_search else self.hessian_scale

    def __repr__(self) -> str:
        return self._name


class _TracedLoss(_AdaptedLoss, PointwiseLoss):
    """A custom loss compiled to scalar functions, like a built-in loss."""

    value: Any = None
    derivatives: Any = None

    def __init__(self, custom: Custom) -> None:
        super().__init__(custom)
        (value,) = autodiff.trace(custom.formula) if custom.formula else [0.0]
        if custom.derivatives:
            gradient, hessian = autodiff.trace(custom.derivatives)
        else:
            gradient = autodiff.differentiate(value)
            hessian = autodiff.differentiate(gradient)
        self.constant_hessian = not isinstance(hessian, autodiff.Expression) and hessian == 1
        # The Newton step is undefined where the hessian is negative or infinite.
        hessian = autodiff.where((hessian > 0) * (hessian < math.inf), hessian, 0.0)
        self.value = autodiff.compile_source(autodiff.generate_source([value]))
        self.derivatives = autodiff.compile_source(autodiff.generate_source([gradient, hessian]))
        self._custom = custom

    def __reduce__(self) -> tuple[Any, ...]:
        """Exclude the compiled functions. Unpickling traces the formula again."""
        excluded = "value", "derivatives", "_custom"
        state = {name: value for name, value in vars(self).items() if name not in excluded}
        return _TracedLoss, (self._custom,), state


class _ArrayCustomLoss(_AdaptedLoss, ArrayLoss):
    """A custom loss that cannot be traced, and is evaluated on arrays."""

    def __init__(self, custom: Custom, evaluate: Callable[..., Floats]) -> None:
        super().__init__(custom)
        self.evaluate = evaluate

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        raw_offset = 0.0 if offset is None else offset[:, 0]

        def compute_mean_gradient(constant: float) -> float:
            return float(
                np.average(self.evaluate(targets, raw_offset + constant)[1], weights=weights)
            )

        return np.array(
            [base.find_best_constant(self, compute_mean_gradient, targets, weights, raw_offset)]
        )

    def bind(self, targets: Array, weights: Floats | None, pool: ThreadPool) -> BoundLoss:
        return _BoundCustomLoss(self, targets, weights)


@dataclass(frozen=True)
class _BoundCustomLoss:
    loss: _ArrayCustomLoss
    targets: Array
    weights: Floats | None

    def mean(self, raw: Floats) -> float:
        values = self.loss.evaluate(self.targets, raw[0], values_only=True)[0]
        return float(np.average(values, weights=self.weights))

    def derive(self, raw: Floats, gradients: Floats, hessians: Floats) -> float:
        values, gradients[0], hessians[0] = self.loss.evaluate(self.targets, raw[0])
        # Line search requires a compiled loss, so take gradient steps.
        if self.loss.needs_line_search:
            hessians[0] = self.loss.gradient_scale / self.loss.max_step
        return float(np.average(values, weights=self.weights))
