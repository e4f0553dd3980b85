"""Evaluate an estimator's `scoring` on the validation rows' raw predictions during a fit."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import BaseEstimator

from briskboost.boosting.callbacks import Scorer
from briskboost.boosting.dataset import Dataset
from briskboost.data.table import TableLike
from briskboost.estimators.validation import FitArguments
from briskboost.losses import Loss
from briskboost.model.model import Model
from briskboost.predictor.predictor import Predictor
from briskboost.utils.dtypes import Array, Floats, Integers
from briskboost.utils.sklearn_private import get_metric_function

_UNAVAILABLE_MESSAGE = "During a fit, scoring can predict only on the X that it is given."

Scoring = str | Callable[..., float]
EstimatorFactory = Callable[[Predictor], BaseEstimator]
"""Returns a copy of the estimator that predicts with the given predictor."""


def create_scorer(
    scoring: Scoring,
    create_estimator: EstimatorFactory,
    untrained: Predictor,
    arguments: FitArguments,
    validation: Dataset,
    loss: Loss,
) -> Scorer:
    """Return a function that evaluates `scoring`. `validation` is a row subset of `arguments`."""
    model = replace(untrained.model, loss=loss)
    predictor = untrained.with_model(model)
    scorer = _ValidationScorer(scoring, create_estimator, predictor, arguments, validation)
    if model.is_classifier and _has_absent_class(model, validation.targets):
        return _AbsentClassScorer(scorer, model, validation)
    return scorer.evaluate


class _PrecomputedPredictor(Predictor):
    """Returns the raw predictions that training maintains for `X`, and evaluates no tree."""

    def __init__(
        self, model: Model, template: Predictor, X: TableLike, raw_predictions: Floats
    ) -> None:
        super().__init__(model, template.n_jobs, template.accelerator, template.estimator_name)
        self._X, self._raw_predictions = X, raw_predictions

    def predict_raw(self, X: TableLike, offset: ArrayLike | None = None) -> Floats:
        if X is not self._X:
            raise ValueError(_UNAVAILABLE_MESSAGE)
        return self._raw_predictions.copy()

    def _predict_single_row(self, *args: Any, **kwargs: Any) -> None:
        return None

    def _predict_raw_row(self, *args: Any, **kwargs: Any) -> Floats:
        raise ValueError(_UNAVAILABLE_MESSAGE)


class _ValidationScorer:
    """Calls a scikit-learn scorer on a copy of the estimator with a `_PrecomputedPredictor`."""

    def __init__(
        self,
        scoring: Scoring,
        create_estimator: EstimatorFactory,
        predictor: Predictor,
        arguments: FitArguments,
        validation: Dataset,
    ) -> None:
        from sklearn.metrics import get_scorer

        self.scoring, self._scorer = scoring, get_scorer(scoring)
        self._create_estimator, self._predictor = create_estimator, predictor
        rows = arguments.take(validation.get_table_indices())
        self._X, self._y = rows.X, rows.y
        if arguments.labels:  # scikit-learn's metrics reject numbers of object dtype.
            self._y = predictor.model.classes[validation.targets]
        elif rows.y.dtype == object:
            self._y = rows.y.astype(np.float64)
        self._options = {} if validation.weights is None else {"sample_weight": validation.weights}
        if predictor.model.task == "ranking" and self.has_parameter("groups"):
            self._options["groups"] = rows.groups

    def has_parameter(self, name: str) -> bool:
        return name in inspect.signature(get_metric_function(self._scorer)).parameters

    def evaluate(
        self, raw_predictions: Floats, classes: Integers | None = None, **options: Any
    ) -> float:
        """`raw_predictions` is (n_outputs, n_rows). `classes` restricts a multiclass model."""
        model, raw_predictions = self._predictor.model, raw_predictions[:, -len(self._y) :].T
        if classes is not None:
            model = replace(model, classes=model.classes[classes])
            raw_predictions = raw_predictions[:, classes]
            if len(classes) == 2:  # Two classes have one raw prediction r, and logits -r and r.
                raw_predictions = np.diff(raw_predictions) / 2
        predictor = _PrecomputedPredictor(model, self._predictor, self._X, raw_predictions)
        estimator = self._create_estimator(predictor)
        options |= self._options
        # Unless it routes metadata, scikit-learn passes a metric nothing but weights.
        routing = True if options.keys() - {"sample_weight"} else None
        try:
            with config_context(enable_metadata_routing=routing):
                return float(self._scorer(estimator, self._X, self._y, **options))
        except TypeError as error:
            if "sample_weight" not in str(error):
                raise
            raise ValueError(
                f"The rows have weights, but scoring={self.scoring!r} takes no sample_weight."
            ) from error


class _AbsentClassScorer:
    """Scores validation rows that lack a class, on which many metrics raise or return NaN.

    The first call selects the first variant that is defined: the metric unchanged, with `labels`,
    or over the classes that are present. If none is, the negative log loss replaces the metric.
    """

    def __init__(self, scorer: _ValidationScorer, model: Model, validation: Dataset) -> None:
        self._scoring, self._model, self._validation = scorer.scoring, model, validation
        self._variants: list[Scorer] = [scorer.evaluate]
        self._selected: Scorer | None = None
        present = np.unique(validation.targets)
        # With three or more classes left, the task and so the valid metrics are unchanged.
        self._allows_fallback = len(present) <= 2
        if not model.is_multilabel and scorer.has_parameter("labels"):
            self._variants.append(partial(scorer.evaluate, labels=model.classes))
        if not model.is_multilabel and len(present) > 1:
            self._variants.append(partial(scorer.evaluate, classes=present))

    def __call__(self, raw_predictions: Floats) -> float:
        self._selected = self._selected or self._select_variant(raw_predictions)
        return self._selected(raw_predictions)

    def _select_variant(self, raw_predictions: Floats) -> Scorer:
        for variant in self._variants:
            with (
                warnings.catch_warnings(action="ignore"),
                contextlib.suppress(ValueError, IndexError),
            ):
                if math.isfinite(variant(raw_predictions)):
                    return variant
        if not self._allows_fallback:
            return self._variants[0]  # The absent class is not the cause, so report the error.
        warnings.warn(
            f"scoring={self._scoring!r} is undefined on validation rows that lack a "
            "class, so they are scored by the negative log loss.",
            stacklevel=2,
        )
        return self._compute_log_likelihood

    def _compute_log_likelihood(self, raw_predictions: Floats) -> float:
        targets, weights = self._validation.targets, self._validation.weights
        probabilities = self._model.convert_to_probabilities(
            raw_predictions[:, -len(targets) :].T.copy()
        )
        if targets.ndim == 2:
            likelihoods = np.where(targets, probabilities, 1 - probabilities)
        else:
            likelihoods = np.take_along_axis(probabilities, targets[:, None], axis=1)
        return float(np.average(np.log(likelihoods.clip(min=1e-300)).mean(axis=1), weights=weights))


def _has_absent_class(model: Model, targets: Array) -> bool:
    if model.is_multilabel:
        return bool((targets == targets[0]).all(axis=0).any())
    return not np.bincount(targets, minlength=len(model.classes)).all()
