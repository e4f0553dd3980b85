"""The estimator for numeric targets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from briskboost import losses
from briskboost.boosting.dataset import Dataset
from briskboost.boosting.total_matching import match_target_total
from briskboost.data.arguments import convert_to_floats
from briskboost.data.table import TableLike
from briskboost.estimators.base import BaseGradientBoosting, FitInputs, TargetSpec
from briskboost.estimators.conformal import fit_interval_model
from briskboost.estimators.docstrings import ATTRIBUTES, PARAMETERS
from briskboost.estimators.parameters import create_parameter_constraints
from briskboost.estimators.validation import FitArguments
from briskboost.model.model import Model
from briskboost.predictor.predictor import Predictor
from briskboost.utils.dtypes import Array, Floats
from briskboost.utils.parallel import get_thread_count


class GradientBoostingRegressor(RegressorMixin, BaseGradientBoosting):
    __doc__ = f"""Gradient-boosted trees for regression.

`y` holds one numeric target, or one in each column. The named losses are "squared_error",
"absolute_error", "huber", "poisson", "gamma", "tweedie" and "gaussian". For quantiles, pass a
`briskboost.losses.Quantile`.

{PARAMETERS}
{ATTRIBUTES}"""

    # Jedi searches the bases depth first, and would find the mixin's `object.__init__`.
    __init__ = BaseGradientBoosting.__init__

    _task = "regression"
    _losses: ClassVar[dict[str, Callable[[], losses.Loss]]] = {
        "squared_error": losses.SquaredError,
        "absolute_error": losses.AbsoluteError,
        "huber": losses.Huber,
        "poisson": losses.Poisson,
        "gamma": losses.Gamma,
        "tweedie": losses.Tweedie,
        "gaussian": losses.Gaussian,
    }
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = create_parameter_constraints(
        _losses, intervals=["boolean"]
    )

    def predict(
        self, X: TableLike, *, offset: ArrayLike | None = None, return_std: bool = False
    ) -> Any:
        """Predict each row of `X`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.
        return_std : bool, default=False
            With the Gaussian loss, also return the standard deviations.

        Returns
        -------
        predictions : ndarray of shape (n_rows,) or (n_rows, n_outputs)
            It has a column for each of several targets or quantiles.
        std : ndarray of shape (n_rows,)
            Only if `return_std` is True.
        """
        if not return_std:
            return self._call_predictor(Predictor.predict, X, offset)
        result = self._call_predictor(Predictor.predict_mean_and_std, X, offset)
        return result[:, 0], result[:, 1]

    def predict_interval(
        self, X: TableLike, coverage: float = 0.9, *, offset: ArrayLike | None = None
    ) -> Floats:
        """Predict conformal intervals. The model must be fitted with `intervals=True`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        coverage : float, default=0.9
            The fraction of new rows whose target is within its interval.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Returns
        -------
        ndarray of shape (n_rows, 2)
            The lower and upper bounds.
        """
        method = partial(Predictor.predict_interval, coverage=coverage)
        return self._call_predictor(method, X, offset)

    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return the coefficient of determination.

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
            R squared. For several quantiles, that of the one nearest to the median.
        """
        from sklearn.metrics import r2_score

        predictions, arguments = self._predict_for_score(FitArguments(X, y, sample_weight, offset))
        targets, loss = self._encode_targets(arguments, self._get_target_spec()), self.model_.loss
        if predictions.ndim > targets.ndim and isinstance(loss, losses.Quantile):
            predictions = predictions[:, np.abs(np.subtract(loss.levels, 0.5)).argmin()]
        return r2_score(targets, predictions, sample_weight=arguments.weights)

    def _choose_loss(self, arguments: FitArguments, classes: Array) -> losses.Loss:
        loss = super()._choose_loss(arguments, classes)
        if arguments.y.ndim == 2:
            loss = losses.SeveralTargets([loss] * arguments.y.shape[1])
        if self.intervals and loss.n_outputs > 1 and not isinstance(loss, losses.Gaussian):
            raise ValueError(
                f"intervals=True needs one prediction per row, but the loss is {loss!r}."
            )
        return loss

    def _encode_targets(self, arguments: FitArguments, spec: TargetSpec) -> Array:
        return convert_to_floats(arguments.y, f"y{arguments.suffix}", allows_2d=True)

    def _finalize_model(
        self, model: Model, inputs: FitInputs, training: Dataset, raw_predictions: Floats | None
    ) -> Model:
        all_rows = inputs.data.training
        if model.loss.keeps_total:
            n_threads = get_thread_count(self.n_jobs)
            model = match_target_total(model, all_rows, training, raw_predictions, n_threads)
        if self.intervals:
            arguments = inputs.arguments.take(all_rows.get_table_indices())
            n_rounds = None if inputs.config.is_automatic else model.ensemble.n_rounds
            intervals = fit_interval_model(
                self, n_rounds, GradientBoostingRegressor(), arguments, all_rows, model.seed
            )
            model = replace(model, intervals=intervals)
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
