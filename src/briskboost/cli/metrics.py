"""The metrics of a model's predictions, and of a constant baseline."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from sklearn import metrics

from briskboost import losses
from briskboost.cli import terminal
from briskboost.cli.datasets import LabeledData
from briskboost.cli.readers.base import format_list
from briskboost.model.model import Model
from briskboost.predictor.predictor import Predictor
from briskboost.utils.dtypes import Array, Floats

_MIN_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Evaluation:
    """A model's predictions for labeled rows, with their targets and weights."""

    y_true: Array
    """Regression targets, or indices into `classes_`."""
    y_pred: Floats
    """Predictions of shape (n_rows,), or probabilities of shape (n_rows, n_classes)."""
    weights: Floats
    sample: LabeledData
    """The first batch, for plots."""

    @classmethod
    def from_batches(cls, predictor: Predictor, batches: Iterable[LabeledData]) -> "Evaluation":
        model = predictor.model
        predict = predictor.predict_proba if model.is_classifier else predictor.predict
        is_multi_output = model.loss.n_outputs > 1 and not isinstance(
            model.loss, losses.Gaussian | losses.MulticlassLogLoss
        )
        if is_multi_output or model.task not in ("regression", "classification"):
            raise ValueError(
                "Only a model that predicts one number or one class can be evaluated here, "
                f"and this one is for {model.task} with {model.loss!r}."
            )
        parts = []
        for batch in batches:
            y_pred = predict(batch.X)
            weights = np.ones(len(batch)) if batch.weights is None else batch.weights
            parts.append((_encode_targets(model, batch.y), y_pred, weights))
            if len(parts) == 1:
                sample = batch
        y_true, y_pred, weights = map(np.concatenate, zip(*parts, strict=True))
        if (weights < 0).any() or not weights.any():
            raise ValueError("The weights must be non-negative, and not all zero.")
        return cls(y_true, y_pred, weights, sample)

    def tabulate_metrics(
        self, model: Model, training: LabeledData | None = None
    ) -> terminal.TableRows:
        """Return the metrics of the model and of a constant baseline.

        The constant is the mean or the class frequencies of `training`, or else of these rows.
        """
        y_true, weights = self.y_true, self.weights
        prior_y = _encode_targets(model, training.y) if training else y_true
        prior_weights = training.weights if training else weights
        if self.y_pred.ndim == 1:
            constant = np.average(prior_y, weights=prior_weights)
            compute_metrics = _compute_regression_metrics
        else:
            totals = np.bincount(prior_y, prior_weights, self.y_pred.shape[1])
            constant, compute_metrics = totals / totals.sum(), _compute_classification_metrics
        scores = compute_metrics(y_true, self.y_pred, weights)
        baseline_scores = compute_metrics(
            y_true, np.broadcast_to(constant, self.y_pred.shape), weights
        )
        rows = [
            (name, _format_metric(name, scores[name]), _format_metric(name, baseline_scores[name]))
            for name in scores
        ]
        return [("Metric", "Model", "Constant"), *rows]


def _format_metric(metric: str, value: float) -> str:
    if metric not in ("RMSE", "MAE", "Log loss"):  # The others are unitless, and near 1.
        return f"{value:z.4f}"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:#.4g}"


def _encode_targets(model: Model, y: Array) -> Array:
    """Return `y` as float64, or as class indices for a classifier."""
    if not model.is_classifier:
        return y.astype(np.float64)
    classes = model.classes.tolist()
    class_indices = {label: code for code, label in enumerate(classes)}
    try:
        return np.fromiter(map(class_indices.__getitem__, y.tolist()), np.int64, len(y))
    except KeyError as error:
        raise ValueError(
            f"The rows to evaluate on have the class {error.args[0]!r:.60}, "
            f"but the training rows had only {format_list(classes)}."
        ) from None


def _compute_regression_metrics(
    y_true: Floats, y_score: Floats, weights: Floats
) -> dict[str, float]:
    scores = {
        "RMSE": metrics.root_mean_squared_error(y_true, y_score, sample_weight=weights),
        "MAE": metrics.mean_absolute_error(y_true, y_score, sample_weight=weights),
    }
    if np.ptp(y_true):
        scores["R2"] = metrics.r2_score(y_true, y_score, sample_weight=weights)
    return scores


def _compute_classification_metrics(
    y_true: Array, y_score: Floats, weights: Floats
) -> dict[str, float]:
    n_classes, y_pred = y_score.shape[1], y_score.argmax(axis=1)
    with warnings.catch_warnings(action="ignore"):  # A class may be absent from these rows.
        scores = {
            "Log loss": metrics.log_loss(
                y_true,
                y_score.clip(_MIN_PROBABILITY),
                sample_weight=weights,
                labels=np.arange(n_classes),
            ),
            "Accuracy": metrics.accuracy_score(y_true, y_pred, sample_weight=weights),
            "Balanced accuracy": metrics.balanced_accuracy_score(
                y_true, y_pred, sample_weight=weights
            ),
        }
    if n_classes == np.count_nonzero(np.bincount(y_true, weights)) == 2:
        scores["ROC AUC"] = metrics.roc_auc_score(y_true, y_score[:, 1], sample_weight=weights)
    return scores
