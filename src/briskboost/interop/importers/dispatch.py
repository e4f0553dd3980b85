"""Convert another library's model, given as an object or a path, to a `Model`."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from briskboost import losses
from briskboost.features.categories import drop_unused_labels
from briskboost.features.imported import format_column_name
from briskboost.interop.importers import ubjson
from briskboost.interop.importers.convert import convert_model
from briskboost.interop.importers.intermediate import (
    ImportedModel,
    UnsupportedModelError,
    broadcast_loss,
)
from briskboost.interop.importers.lightgbm import read_lightgbm
from briskboost.interop.importers.sklearn import read_gradient_boosting, read_hist_gradient_boosting
from briskboost.interop.importers.xgboost import read_xgboost
from briskboost.model.model import Model, TaskName
from briskboost.serialization.container import CONTENT_ERRORS, ModelFileError

ExternalModel = Any
"""A booster or estimator of XGBoost, LightGBM or scikit-learn, which need not be installed."""


def import_model(
    model: ExternalModel,
    categories: Mapping[str | int, Iterable[Any]] | None,
    missing: float | None,
    offset: bool,
) -> Model:
    """Convert `model`. `briskboost.from_model` documents the parameters."""
    if not isinstance(model, str | os.PathLike):
        imported = _read_object(model, missing, offset)
        return _create_model(imported, categories, missing, offset)
    data = Path(model).read_bytes()
    try:
        imported = _read_file(data, missing, offset)
        return _create_model(imported, categories, missing, offset)
    except UnsupportedModelError:
        raise
    except CONTENT_ERRORS as error:
        raise ModelFileError(
            f"{model} is corrupt, or is not a model of XGBoost or LightGBM: {error!r:.200}"
        ) from error


def _read_file(data: bytes, missing: float | None, offset: bool) -> ImportedModel:
    if data.startswith(b"tree"):
        return read_lightgbm(data.decode(), offset)
    if not data.startswith(b"{"):
        raise ValueError("it is neither XGBoost's JSON or UBJSON, nor LightGBM's text")
    is_binary = data[1:2].isalpha()  # The type of the first key's length.
    document = ubjson.loads(data) if is_binary else json.loads(data)
    return read_xgboost(document, missing, None, offset)


def _read_object(model: ExternalModel, missing: float | None, offset: bool) -> ImportedModel:
    # Classes are recognized by name, so that no library is imported only to rule it out.
    class_names = {(cls.__module__.split(".")[0], cls.__name__) for cls in type(model).__mro__}
    if isinstance(model, BaseEstimator):
        check_is_fitted(model)
    if ("xgboost", "XGBModel") in class_names or ("xgboost", "Booster") in class_names:
        is_wrapper = isinstance(model, BaseEstimator)
        booster = model.get_booster() if is_wrapper else model
        document = ubjson.loads(bytes(booster.save_raw("ubj")))
        missing = getattr(model, "missing", None) if missing is None else missing
        imported = read_xgboost(document, missing, is_wrapper, offset)
        return _adapt_to_wrapper(imported, model, class_names) if is_wrapper else imported
    if ("lightgbm", "LGBMModel") in class_names:
        if model.get_params().get("pred_early_stop"):
            raise UnsupportedModelError(
                "pred_early_stop=True cannot be imported, because it skips trees in predict. "
                "Import model.booster_ to predict with all trees."
            )
        imported = read_lightgbm(model.booster_.model_to_string(), offset)
        return _adapt_to_wrapper(imported, model, class_names)
    if ("lightgbm", "Booster") in class_names:
        return read_lightgbm(model.model_to_string(), offset)
    if ("sklearn", "BaseGradientBoosting") in class_names:
        return read_gradient_boosting(model)
    if ("sklearn", "BaseHistGradientBoosting") in class_names:
        return read_hist_gradient_boosting(model)
    raise TypeError(
        "from_model takes a booster of XGBoost, LightGBM or scikit-learn, or a path, "
        f"not a {type(model).__module__}.{type(model).__name__}."
    )


def _adapt_to_wrapper(
    imported: ImportedModel, wrapper: BaseEstimator, class_names: set[tuple[str, str]]
) -> ImportedModel:
    """Apply the task of a scikit-learn `wrapper`, which may differ from its objective's."""
    if is_classifier(wrapper):
        return _adapt_to_classifier(imported, wrapper)
    # XGBRanker accepts only ranking objectives.
    is_ranker = ("lightgbm", "LGBMRanker") in class_names
    if imported.task != "classification" or not (is_regressor(wrapper) or is_ranker):
        return imported
    if wrapper.objective == "multi:softmax":
        raise UnsupportedModelError(
            f"{type(wrapper).__name__} with objective='multi:softmax' predicts class indices. "
            "Import model.get_booster() to get a classifier."
        )
    loss = imported.loss
    if not isinstance(loss, losses.MulticlassLogLoss):
        loss = losses.LinkOnly("logit", loss.n_outputs)
    return replace(imported, task="regression", loss=loss)


def _adapt_to_classifier(imported: ImportedModel, wrapper: BaseEstimator) -> ImportedModel:
    loss, threshold = imported.loss, imported.decision_threshold
    if wrapper.objective == "binary:logitraw":
        # XGBClassifier.predict compares the raw score with 0.5, as if it were a probability.
        loss, threshold = broadcast_loss(losses.BinaryLogLoss(), loss.n_outputs), 0.5
    elif loss.link == "step" and loss.n_outputs == 1:
        loss = losses.LinkOnly("binary_step", 1)
    elif loss.link == "step":
        loss = losses.SeveralTargets([losses.LinkOnly("step", 1)] * loss.n_outputs)
    elif imported.task != "classification":
        if loss.link != "logit":
            raise UnsupportedModelError(
                f"The classifier's objective {wrapper.objective!r} gives no probabilities. "
                "Import its booster to get the raw scores."
            )
        loss = broadcast_loss(losses.BinaryLogLoss(), loss.n_outputs)
    classes = None if isinstance(loss, losses.SeveralTargets) else wrapper.classes_
    return replace(
        imported, task="classification", loss=loss, classes=classes, decision_threshold=threshold
    )


def _create_model(
    imported: ImportedModel,
    categories: Mapping[str | int, Iterable[Any]] | None,
    missing: float | None,
    offset: bool,
) -> Model:
    if missing is not None and imported.library != "XGBoost":
        raise UnsupportedModelError(
            f"missing would be ignored: {imported.library} has no such setting."
        )
    imported = replace(imported, labels=_resolve_labels(imported, categories or {}))
    full_schema, ensemble = convert_model(imported)
    schema = drop_unused_labels(full_schema, ensemble.find_used_features())
    model = Model(
        cast(TaskName, imported.task), schema, ensemble, imported.loss, has_offset=bool(offset)
    )
    if model.is_classifier:
        n_classes = max(2, model.loss.n_outputs)
        classes = np.arange(n_classes) if imported.classes is None else np.array(imported.classes)
        model = replace(model, classes=classes, decision_threshold=imported.decision_threshold)
    model.check_consistency()
    return model


def _resolve_labels(
    imported: ImportedModel, categories: Mapping[str | int, Iterable[Any]]
) -> dict[int, list[Any]]:
    """Return the labels by column index. `categories` overrides those that the model saved."""
    user_labels = {
        _find_column_index(imported, key): list(labels) for key, labels in categories.items()
    }
    if imported.pandas_categories is None:
        return imported.labels | user_labels
    labels = imported.pandas_categories.assign_labels(user_labels)
    if labels is None:
        raise UnsupportedModelError(
            f"LightGBM saved the labels of {len(imported.pandas_categories.label_lists)} pandas "
            "categorical column(s) without column names, and the assignment is ambiguous. "
            "Pass categories={column: X[column].cat.categories} for each of those columns."
        )
    return labels


def _find_column_index(imported: ImportedModel, column: str | int) -> int:
    names = imported.names or []
    for name in (column, format_column_name(column, imported.library)):
        if name in names:
            return names.index(name)
    if isinstance(column, int) and 0 <= column < imported.n_columns:
        return column
    raise UnsupportedModelError(f"categories has {column!r}, which is not a column of the model.")
