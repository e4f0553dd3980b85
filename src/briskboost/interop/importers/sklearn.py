"""Read scikit-learn's fitted gradient boosting estimators.

scikit-learn has no public API for their trees, so this module reads private attributes.
"""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor

from briskboost import losses
from briskboost.interop.importers.intermediate import (
    IDENTITY_LOSS,
    ImportedModel,
    ImportedTree,
    UnsupportedModelError,
    unpack_bitset,
    widen_inclusive_thresholds,
)
from briskboost.utils.dtypes import Array, Floats, Integers

_LOSSES: dict[str, losses.Loss] = {
    "squared_error": losses.SquaredError(),
    "absolute_error": losses.AbsoluteError(),
    "huber": IDENTITY_LOSS,
    "quantile": IDENTITY_LOSS,
    "poisson": losses.Poisson(),
    "gamma": losses.Gamma(),
    "log_loss": losses.BinaryLogLoss(),
    "exponential": losses.Exponential(),
}


def read_gradient_boosting(model: BaseEstimator) -> ImportedModel:
    """Read a `GradientBoostingRegressor` or `GradientBoostingClassifier`."""
    init = model.init_
    is_constant = isinstance(init, str | DummyRegressor | DummyClassifier)
    if not is_constant or getattr(init, "strategy", None) == "stratified":
        raise UnsupportedModelError(f"init={init!r} cannot be imported: it must be a constant.")
    baseline_prediction = model._raw_predict_init(np.zeros((1, model.n_features_in_), np.float32))[
        0
    ]
    trees = [
        _read_decision_tree(estimator.tree_, model.learning_rate)
        for estimator in model.estimators_.ravel()
    ]
    # `predict` tests raw >= 0. The threshold is not subnormal, because runtimes may flush those.
    threshold = -float(np.finfo(np.float64).smallest_normal)
    return _build_imported_model(
        model, baseline_prediction, trees, covers_are_counts=False, decision_threshold=threshold
    )


def read_hist_gradient_boosting(model: BaseEstimator) -> ImportedModel:
    """Read a `HistGradientBoostingRegressor` or `HistGradientBoostingClassifier`."""
    columns, labels = np.arange(model.n_features_in_), {}
    if model._preprocessor is not None:  # It moves the categorical columns to the front.
        columns = np.argsort(~model.is_categorical_, kind="stable")
        encoder = model._preprocessor.named_transformers_["encoder"]
        labels = dict(zip(columns.tolist(), map(list, encoder.categories_), strict=False))
    trees = [
        _read_tree_predictor(predictor, columns)
        for predictors in model._predictors
        for predictor in predictors
    ]
    return _build_imported_model(model, model._baseline_prediction.ravel(), trees, labels=labels)


def _build_imported_model(
    model: BaseEstimator, baseline_prediction: Floats, trees: list[ImportedTree], **fields: Any
) -> ImportedModel:
    if model.loss not in _LOSSES:
        raise UnsupportedModelError(f"scikit-learn's loss {model.loss!r} cannot be imported.")
    names = getattr(model, "feature_names_in_", None)
    return ImportedModel(
        "scikit-learn",
        "classification" if is_classifier(model) else "regression",
        losses.MulticlassLogLoss(len(baseline_prediction))
        if len(baseline_prediction) > 1
        else _LOSSES[model.loss],
        None if names is None else names.tolist(),
        model.n_features_in_,
        baseline_prediction.astype(np.float64),
        trees,
        classes=getattr(model, "classes_", None),
        **fields,
    )


def _read_decision_tree(tree: Any, learning_rate: float) -> ImportedTree:
    left, right, weights = tree.children_left, tree.children_right, tree.weighted_n_node_samples
    # scikit-learn compares float32 input with float64 thresholds, so round the thresholds down.
    thresholds = tree.threshold.astype(np.float32)
    thresholds = np.where(
        thresholds > tree.threshold, np.nextafter(thresholds, np.float32(-np.inf)), thresholds
    )
    weighted_impurity = weights * tree.impurity
    return ImportedTree(
        left,
        right,
        tree.feature,
        widen_inclusive_thresholds(thresholds),
        tree.missing_go_to_left > 0,
        tree.value[:, 0] * learning_rate,
        weighted_impurity - weighted_impurity[left] - weighted_impurity[right],
        weights,
        {},
    )


def _read_tree_predictor(predictor: Any, columns: Integers) -> ImportedTree:
    nodes: Array = predictor.nodes
    is_split = nodes["is_leaf"] == 0
    return ImportedTree(
        np.where(is_split, nodes["left"].astype(np.int64), -1),
        nodes["right"].astype(np.int64),
        columns[nodes["feature_idx"]],
        nodes["num_threshold"],
        nodes["missing_go_to_left"] > 0,
        nodes["value"][:, None],
        nodes["gain"],
        nodes["count"].astype(np.float64),
        {
            node: unpack_bitset(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
            for node in np.flatnonzero(is_split & (nodes["is_categorical"] > 0)).tolist()
        },
    )
