"""The estimator for right-censored event times."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from briskboost.data.arguments import convert_to_floats
from briskboost.data.table import TableLike
from briskboost.estimators.base import BaseGradientBoosting, TargetSpec
from briskboost.estimators.docstrings import ATTRIBUTES, PARAMETERS
from briskboost.estimators.parameters import create_parameter_constraints
from briskboost.estimators.validation import FitArguments
from briskboost.losses import AcceleratedFailureTime, Cox, LogLogistic, LogNormal, Loss, Weibull
from briskboost.utils.dtypes import Array


class GradientBoostingSurvival(BaseGradientBoosting):
    __doc__ = f"""Gradient-boosted trees for right-censored times.

`y` has two columns: time, and event. The event is 1 if it happened at that time, or 0 if it had
not happened by then. The named losses are "cox", "log_normal", "log_logistic" and "weibull".

{PARAMETERS}
{ATTRIBUTES}"""

    _task = "survival"
    _losses: ClassVar[dict[str, Callable[[], Loss]]] = {
        "cox": Cox,
        "log_normal": LogNormal,
        "log_logistic": LogLogistic,
        "weibull": Weibull,
    }
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = create_parameter_constraints(_losses)

    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return Harrell's concordance index.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        y : array-like
            The true targets, as in `fit`.
        sample_weight : array-like of shape (n_rows,), default=None
            The weights of the rows.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Returns
        -------
        float
            Among the pairs of rows whose order is known, the fraction that is predicted correctly.
        """
        from briskboost.losses.survival import compute_concordance_index

        arguments = FitArguments(X, y, sample_weight, offset)
        raw_predictions, arguments = self._predict_for_score(arguments, returns_raw=True)
        risks = raw_predictions[:, 0]
        if isinstance(self.model_.loss, AcceleratedFailureTime):
            risks = -risks
        targets = self._encode_targets(arguments, self._get_target_spec())
        return compute_concordance_index(targets, risks, arguments.weights)

    def _encode_targets(self, arguments: FitArguments, spec: TargetSpec) -> Array:
        """Return the times, with the sign bit set in censored rows."""
        y, name = arguments.y, f"y{arguments.suffix}"
        if fields := y.dtype.names:  # As in scikit-survival, the event is the boolean field.
            fields = sorted(fields, key=lambda field: y.dtype[field] == "?")
            y = np.column_stack([y[field] for field in fields])
        if y.shape[1:] != (2,):
            raise ValueError(
                f"{name} must have two columns, time and event; its shape is {y.shape}."
            )
        times, events = convert_to_floats(y[:, 0], name), convert_to_floats(y[:, 1], name)
        spec.loss.require(np.isin(events, (0, 1)), events, name, "events of 0 or 1 after the times")
        spec.loss.require(times >= 0, times, name, "times of zero or more")
        return np.copysign(times, events - 0.5)

    def _check_training_targets(self, targets: Array) -> None:
        if np.signbit(targets).all():
            raise ValueError("There is nothing to learn: every training row is censored.")
