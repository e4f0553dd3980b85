"""The estimator for binary, multiclass and multi-label classification."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from briskboost import losses
from briskboost.boosting.dataset import Dataset
from briskboost.data.table import TableLike
from briskboost.estimators.base import BaseGradientBoosting, TargetSpec
from briskboost.estimators.docstrings import ATTRIBUTES, PARAMETERS
from briskboost.estimators.labels import (
    EncodedLabels,
    check_class_count,
    convert_to_native_dtype,
    read_labels,
)
from briskboost.estimators.parameters import create_parameter_constraints
from briskboost.estimators.validation import FitArguments
from briskboost.features.schema import AnyTable
from briskboost.losses import Loss
from briskboost.predictor.predictor import Predictor, RowLike, squeeze_outputs
from briskboost.utils.dtypes import Array, Floats
from briskboost.utils.sklearn_private import StrOptions

CLASSIFICATION_LOSSES: dict[str, Callable[[], Loss]] = {
    "log_loss": losses.BinaryLogLoss,
    "exponential": losses.Exponential,
}
# A larger fraction of y_val outside classes_ indicates a different encoding, not a rare class.
_MAX_UNKNOWN_LABEL_FRACTION = 0.25


class GradientBoostingClassifier(ClassifierMixin, BaseGradientBoosting):
    __doc__ = f"""Gradient-boosted trees for classification.

`y` holds labels of two or more classes or, for multi-label, a column of 0 and 1 per label.
The named losses are "log_loss" and "exponential".

{PARAMETERS}
{ATTRIBUTES}\
classes_ : ndarray of shape (n_classes_,)
    The sorted labels. For multi-label, the indices of the columns of `y`.
n_classes_ : int
    The number of classes.
"""

    # Jedi searches the bases depth first, and would find the mixin's `object.__init__`.
    __init__ = BaseGradientBoosting.__init__

    _task = "classification"
    _losses = CLASSIFICATION_LOSSES
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = create_parameter_constraints(
        _losses, class_weight=[dict, StrOptions({"balanced"}), None]
    )

    @property
    def classes_(self) -> Array:
        """The sorted labels."""
        return self.model_.classes

    @classes_.setter
    def classes_(self, classes: ArrayLike) -> None:
        self.model_ = replace(self.model_, classes=np.asarray(classes))

    @property
    def n_classes_(self) -> int:
        """The number of classes."""
        return len(self.classes_)

    def predict_proba(self, X: TableLike, *, offset: ArrayLike | None = None) -> Floats:
        """Predict the probability of each class.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            In the order of `classes_`.
        """
        return self._call_predictor(Predictor.predict_proba, X, offset)

    def predict_proba_row(self, row: RowLike, *, offset: ArrayLike | None = None) -> Floats:
        """Predict the probability of each class for one row, in microseconds.

        Parameters
        ----------
        row : dict, list or ndarray of shape (n_columns,)
            The values by column name, or in the order of the columns.
        offset : float or array-like of shape (n_outputs,), default=None
            Added to the raw prediction. Required if, and only if, `fit` had an offset.

        Returns
        -------
        ndarray of shape (n_classes,)
            In the order of `classes_`.
        """
        return (self._predictor or self._get_predictor()).predict_proba_row(row, offset)

    def predict_log_proba(self, X: TableLike, *, offset: ArrayLike | None = None) -> Floats:
        """Predict the log of the probability of each class.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            In the order of `classes_`.
        """
        return np.log(self.predict_proba(X, offset=offset))

    def decision_function(self, X: TableLike, *, offset: ArrayLike | None = None) -> Floats:
        """Return the raw predictions, before they are converted to probabilities.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            For two classes, that of the second. For more, or for multi-label, that of each.
        """
        return self._call_predictor(Predictor.predict_decision, X, offset)

    def staged_predict_proba(
        self, X: TableLike, *, offset: ArrayLike | None = None
    ) -> Iterator[Floats]:
        """Predict the probability of each class after every round.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Yields
        ------
        ndarray of shape (n_rows, n_classes)
            What `predict_proba` gives with the rounds so far.
        """
        return self._predict_staged(X, offset, self.model_.convert_to_probabilities)

    def staged_decision_function(
        self, X: TableLike, *, offset: ArrayLike | None = None
    ) -> Iterator[Floats]:
        """Compute the raw predictions after every round.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Yields
        ------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            What `decision_function` gives with the rounds so far.
        """
        return self._predict_staged(X, offset, squeeze_outputs)

    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return the accuracy.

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
            The weighted fraction of rows whose labels are all predicted correctly.
        """
        predictions, arguments = self._predict_for_score(FitArguments(X, y, sample_weight, offset))
        if arguments.y.shape != predictions.shape:
            raise ValueError(
                f"y has shape {arguments.y.shape}, but the predictions have shape "
                f"{predictions.shape}."
            )
        if labels := self._read_labels(arguments).labels:
            if isinstance(labels.classes[0], str) != isinstance(self.classes_[0], str):
                raise ValueError(
                    f"y has the label {labels.classes.item(0)!r}, whose type differs from that "
                    f"of classes_, which has {self.classes_.item(0)!r}."
                )
            predicted = read_labels(predictions, "The prediction", self.n_jobs)
            is_correct = predicted.find_codes(labels.classes) == labels.codes
        else:
            targets = self._encode_targets(arguments, self._get_target_spec())
            is_correct = (predictions == targets).all(axis=1)
        return float(np.average(is_correct, weights=arguments.weights))

    def _accepts_loss(self, loss: Loss) -> bool:
        return isinstance(loss, losses.Custom) or super()._accepts_loss(loss)

    def _read_labels(self, arguments: FitArguments) -> FitArguments:
        y, weights, name = arguments.y, arguments.weights, f"y{arguments.suffix}"
        if y.ndim == 2:
            check_class_count(y.shape[1], name)
            return arguments
        if weights is not None and not weights.all():
            # A row of zero weight counts as deleted, so its label must not create a class.
            y = y[np.where(weights > 0, np.arange(len(weights)), weights.argmax())]
        return replace(arguments, labels=read_labels(y, name, self.n_jobs))

    def _find_classes(self, arguments: FitArguments) -> Array:
        labels = arguments.labels
        return convert_to_native_dtype(
            labels.classes if labels else np.arange(arguments.y.shape[1])
        )

    def _choose_loss(self, arguments: FitArguments, classes: Array) -> Loss:
        loss, n_classes = super()._choose_loss(arguments, classes), len(classes)
        if isinstance(loss, losses.Custom):
            if loss.chosen_link not in (None, "logit"):
                raise ValueError(f"A classifier needs the logit link, but the loss is {loss!r}.")
            loss = losses.Custom(loss.formula, loss.derivatives, "logit")
        if n_classes == 1:
            raise ValueError(f"y has only one class, {classes.tolist()[0]!r}.")
        if arguments.y.ndim == 2:
            return losses.SeveralTargets([loss] * arguments.y.shape[1])
        if n_classes > 2 and self.loss in (None, "log_loss"):
            return losses.MulticlassLogLoss(n_classes)
        if max(2, loss.n_outputs) != n_classes:
            raise ValueError(
                f"{loss!r} is for {max(2, loss.n_outputs)} classes, but y has {n_classes}."
            )
        return loss

    def _encode_targets(self, arguments: FitArguments, spec: TargetSpec) -> Array:
        y, name = arguments.y, f"y{arguments.suffix}"
        if arguments.labels:
            return arguments.labels.require_codes(spec.classes, name)
        if len(invalid := y[(y != 0) & (y != 1)]):
            raise ValueError(f"A {name} of several columns holds 0 and 1, not {invalid[0]}.")
        return y.astype(np.int16)

    def _create_dataset(
        self, table: AnyTable, arguments: FitArguments, training: FitArguments, spec: TargetSpec
    ) -> Dataset:
        """Exclude the validation rows whose class is absent from the training rows."""
        if arguments is training or not arguments.labels:
            return super()._create_dataset(table, arguments, training, spec)
        codes = arguments.labels.find_codes(spec.classes)
        is_unknown = codes < 0
        unknown_count = np.count_nonzero(is_unknown)
        max_count = min(max(1, _MAX_UNKNOWN_LABEL_FRACTION * len(codes)), len(codes) - 1)
        if not 0 < unknown_count <= max_count:
            return super()._create_dataset(table, arguments, training, spec)
        label = arguments.labels.classes.item(arguments.labels.codes[is_unknown.argmax()])
        warnings.warn(
            f"{unknown_count:,} row(s) of y_val have a label that is not in y, such as {label!r}. "
            "They are excluded from the validation score.",
            stacklevel=2,
        )
        arguments = replace(arguments, labels=EncodedLabels(spec.classes, codes.clip(min=0)))
        dataset = super()._create_dataset(table, arguments, training, spec)
        return dataset.subset(np.flatnonzero(~is_unknown[dataset.get_table_indices()]))

    def _compute_weights(
        self, arguments: FitArguments, targets: Array, training: FitArguments, spec: TargetSpec
    ) -> Floats | None:
        if self.class_weight is None:
            return arguments.weights
        if isinstance(spec.loss, losses.SeveralTargets):
            raise ValueError("class_weight cannot be used with several labels for each row.")
        weights = self._compute_class_weights(training, spec)[targets]
        return weights if arguments.weights is None else weights * arguments.weights

    def _compute_class_weights(self, training: FitArguments, spec: TargetSpec) -> Floats:
        if not isinstance(self.class_weight, dict):
            codes = self._encode_targets(training, spec)
            totals = np.bincount(codes, training.weights, len(spec.classes))
            return totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
        labels = spec.classes.tolist()
        unweighted = [label for label in labels if label not in self.class_weight]
        for label, weight in self.class_weight.items():
            # As in scikit-learn: if every class has a weight, an extra label is not a misspelling.
            if (
                unweighted
                and label not in labels
                and label not in np.ravel(training.y_val).tolist()
            ):
                raise ValueError(
                    f"class_weight has the label {label!r}, which is not in y, and has no weight "
                    f"for {unweighted[0]!r}. To allow an absent label, give every class a weight."
                )
            if not 0 <= weight < np.inf:
                raise ValueError(f"class_weight has {weight!r}: weights are finite, and 0 or more.")
        return np.array([self.class_weight.get(label, 1) for label in labels], np.float64)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags
