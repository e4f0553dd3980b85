"""The immutable result of a fit or an import."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np

from briskboost.features.schema import Schema, format_formulas
from briskboost.losses import Gaussian, Loss, SeveralTargets
from briskboost.losses.links import logits_to_probabilities
from briskboost.model.column_rates import ColumnRates
from briskboost.model.ensemble import Ensemble
from briskboost.model.plan import Member, Parameters, Plan, Validation
from briskboost.utils.dtypes import Array, Floats

TaskName = Literal["regression", "classification", "ranking", "survival"]


@dataclass(frozen=True)
class Calibration:
    """Converts the spread model's predictions to the half-widths of conformal intervals."""

    knots: Floats
    """Ascending predictions of the main model."""
    log_errors: Floats
    """The log of the mean absolute error near each of `knots`."""
    power: float
    """Widths are proportional to this power of the spread."""
    conformity_scores: Floats
    """Absolute errors divided by that power of their spread, sorted."""

    def __post_init__(self) -> None:
        arrays = self.knots, self.log_errors, self.conformity_scores
        if not all(
            array.ndim == 1 and array.dtype == np.float64 and len(array) for array in arrays
        ):
            raise ValueError("Calibration's arrays must be nonempty 1-D float64 arrays.")
        if len(self.knots) != len(self.log_errors) or not 0 < self.power <= 1:
            raise ValueError("Calibration needs one log error per knot, and a power in (0, 1].")

    def compute_spread_offset(self, predictions: Floats) -> Floats:
        """Return the offset that the spread model takes for these predictions."""
        return np.interp(predictions, self.knots, self.log_errors)

    def compute_half_widths(self, spreads: Floats, coverage: float) -> Floats:
        return spreads**self.power * compute_conformal_quantile(self.conformity_scores, coverage)


def compute_conformal_quantile(sorted_scores: Floats, coverage: float) -> float:
    """Return the bound on a new row's score, whose rank among `sorted_scores` is uniform.

    The bound is infinite if there are too few scores to guarantee `coverage`.
    """
    rank = math.ceil(coverage * (len(sorted_scores) + 1))
    return float(sorted_scores[rank - 1]) if rank <= len(sorted_scores) else math.inf


@dataclass(frozen=True, eq=False)
class IntervalModel:
    """What `predict_interval` needs besides the main model."""

    spread_model: "Model"
    """Predicts the main model's absolute error."""
    spread_parameters: Parameters
    """The parameters that `spread_model` was fitted with, which the model file records."""
    calibration: Calibration


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A fitted model as immutable data. A `Predictor` evaluates it, and holds all caches."""

    task: TaskName
    schema: Schema
    """Encodes a table's columns as the features that the trees test."""
    ensemble: Ensemble
    loss: Loss
    """Defines the inverse link and the offset. A custom loss is reduced to its link."""
    classes: Array = field(default_factory=partial(np.empty, 0))
    """The sorted labels. Empty unless the task is classification."""
    decision_threshold: float = 0.0
    """Raw predictions above this give the positive class. Only an imported model's is nonzero."""
    has_offset: bool = False
    column_rates: ColumnRates | None = None
    """None if the model was imported or its file lacks them. There is then no UnseenDataWarning."""
    intervals: IntervalModel | None = None

    train_scores: Floats = field(default_factory=partial(np.empty, 0))
    validation_scores: Floats = field(default_factory=partial(np.empty, 0))
    members: list[Member] | None = None
    """Set by an automatic fit, as is `validation`."""
    validation: Validation | None = None

    # What warm_start needs to continue the fit.
    seed: int = 0
    requested_loss: str | None = None
    """The `repr` of the loss before it was adapted to the data."""
    constraints_digest: str | None = None
    holdout_digest: str | None = None
    unadjusted_baseline: Floats | None = None
    """The baseline prediction of training, if it was then shifted to match the targets' total."""

    file_metadata: dict[str, Any] | None = None
    """The command line's record of the training file: its target, and its value formats."""

    def __repr__(self) -> str:
        return f"Model(task={self.task!r}, loss={self.loss!r}, n_rounds={self.ensemble.n_rounds})"

    @property
    def is_classifier(self) -> bool:
        return self.task == "classification"

    @property
    def is_multilabel(self) -> bool:
        return self.is_classifier and isinstance(self.loss, SeveralTargets)

    @property
    def n_columns(self) -> int:
        return len(self.schema.encoders)

    @property
    def plan(self) -> Plan | None:
        """What an automatic fit chose. None after any other fit."""
        if not self.members:
            return None
        return Plan(list(self.members), format_formulas(self.schema), self.validation)

    @property
    def output_scales(self) -> Floats:
        """The factor from each raw output to the user's unit. A Gaussian's mean is standardized."""
        if isinstance(self.loss, Gaussian):
            return np.array([self.loss.scale or 1.0, 1.0])
        return np.ones(self.loss.n_outputs)

    def has_link(self, name: str) -> bool:
        """Return whether the loss has this link, and does not override `inverse_link`."""
        return self.loss.link == name and type(self.loss).inverse_link is Loss.inverse_link

    def compute_feature_importances(self) -> Floats:
        """Return each column's fraction of the total split gain, or zeros without splits."""
        gains = self.schema.sum_by_column(
            self.ensemble.compute_feature_gains(len(self.schema.n_categories))
        )
        return gains / (gains.sum() or 1.0)

    def convert_to_predictions(self, raw_predictions: Floats) -> Array:
        """Return what `predict` gives for `raw_predictions` of shape (n_rows, n_outputs)."""
        task = self.task
        if task == "classification":
            return self._convert_to_labels(raw_predictions)
        if task == "ranking":
            return raw_predictions[:, 0]
        predictions = self.loss.inverse_link(raw_predictions)
        if raw_predictions.shape[1] == 1 or task == "survival" or isinstance(self.loss, Gaussian):
            return predictions[:, 0]
        return predictions

    def convert_to_probabilities(self, raw_predictions: Floats) -> Floats:
        """Return shape (n_rows, n_classes) for `raw_predictions` of shape (n_rows, n_outputs)."""
        if raw_predictions.shape[1] > 1:
            return self.loss.inverse_link(raw_predictions)
        if self.has_link("logit"):
            return logits_to_probabilities(raw_predictions)
        return self.loss.inverse_link(raw_predictions * [-1.0, 1.0])

    def _convert_to_labels(self, raw_predictions: Floats) -> Array:
        if raw_predictions.shape[1] == 1:
            return self.classes.take(raw_predictions[:, 0] > self.decision_threshold)
        if self.is_multilabel:
            return (raw_predictions > self.decision_threshold).astype(int)
        return self.classes[raw_predictions.argmax(axis=1)]

    def check_consistency(self) -> None:
        """Raise ValueError if the fields, which may come from a file, contradict each other."""
        n_outputs = self.loss.n_outputs
        if n_outputs != self.ensemble.n_outputs:
            raise ValueError(
                f"The loss has {n_outputs} outputs, but the trees have {self.ensemble.n_outputs}."
            )
        baseline, unadjusted = self.ensemble.baseline_prediction, self.unadjusted_baseline
        if unadjusted is not None and (
            unadjusted.shape != baseline.shape or unadjusted.dtype != baseline.dtype
        ):
            raise ValueError("unadjusted_baseline differs from the baseline in shape or dtype.")
        for scores in (self.train_scores, self.validation_scores):
            if scores.ndim != 1 or scores.dtype != np.float64:
                raise ValueError("train_scores and validation_scores must be 1-D float64 arrays.")
        rates = self.column_rates
        if rates and ((rates.columns < 0) | (rates.columns >= self.n_columns)).any():
            raise ValueError(f"column_rates has a column index outside [0, {self.n_columns}).")
        if self.is_classifier and self.classes.shape != (max(2, n_outputs),):
            raise ValueError(f"classes has shape {self.classes.shape}, for {n_outputs} outputs.")
