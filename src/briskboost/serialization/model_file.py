"""The names in a model file, and the conversion between its content and a `Model`.

The strings in the tables below are the file format (docs/file-format.md). They never follow a
rename in Python.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from briskboost import losses
from briskboost.features.derived import ArithmeticFeature, CrossFeature
from briskboost.features.encoders import (
    CategoricalEncoder,
    DatetimeEncoder,
    DurationEncoder,
    NumericEncoder,
    OrderedCategoricalEncoder,
    PiecewiseNumericEncoder,
)
from briskboost.features.imported import (
    GroupedCategoricalEncoder,
    ImportedSchema,
    MissingRangeEncoder,
)
from briskboost.features.schema import Schema
from briskboost.losses import Loss
from briskboost.model.column_rates import ColumnRates
from briskboost.model.model import Calibration, IntervalModel, Model, TaskName
from briskboost.model.plan import Member, Parameters, Validation
from briskboost.serialization import container
from briskboost.serialization.container import RecordFormat
from briskboost.serialization.records import ensemble_from_arrays, ensemble_to_arrays

# Loading can instantiate no other class. Names and the order of fields are part of the file format.
RECORDS: container.RecordFormats = {
    losses.SquaredError: RecordFormat("SquaredError", ()),
    losses.AbsoluteError: RecordFormat("AbsoluteError", ()),
    losses.Huber: RecordFormat("Huber", ("delta",)),
    losses.Quantile: RecordFormat("Quantile", ("levels",)),
    losses.Poisson: RecordFormat("Poisson", ()),
    losses.Gamma: RecordFormat("Gamma", ()),
    losses.Tweedie: RecordFormat("Tweedie", ("power",)),
    losses.Gaussian: RecordFormat("Gaussian", ("scale",)),
    losses.BinaryLogLoss: RecordFormat("BinaryLogLoss", ()),
    losses.Exponential: RecordFormat("Exponential", ()),
    losses.MulticlassLogLoss: RecordFormat("MulticlassLogLoss", ("n_outputs",)),
    losses.SeveralTargets: RecordFormat("SeveralTargets", ("losses",)),
    losses.LambdaMART: RecordFormat("LambdaMART", ("top",)),
    losses.Pairwise: RecordFormat("Pairwise", ()),
    losses.Cox: RecordFormat("Cox", ()),
    losses.LogNormal: RecordFormat("LogNormal", ("scale",)),
    losses.LogLogistic: RecordFormat("LogLogistic", ("scale",)),
    losses.Weibull: RecordFormat("Weibull", ("scale",)),
    losses.LinkOnly: RecordFormat("LinkOnly", ("link", "n_outputs")),
    Calibration: RecordFormat.from_dataclass("Calibration", Calibration, 4),
    ColumnRates: RecordFormat.from_dataclass("ColumnRates", ColumnRates, 4),
    Schema: RecordFormat.from_dataclass("Schema", Schema, 4),
    NumericEncoder: RecordFormat.from_dataclass("Number", NumericEncoder, 1),
    PiecewiseNumericEncoder: RecordFormat.from_dataclass(
        "PiecewiseNumber", PiecewiseNumericEncoder, 2
    ),
    DurationEncoder: RecordFormat.from_dataclass("Duration", DurationEncoder, 0),
    DatetimeEncoder: RecordFormat.from_dataclass("Date", DatetimeEncoder, 1),
    CategoricalEncoder: RecordFormat.from_dataclass("Category", CategoricalEncoder, 5),
    OrderedCategoricalEncoder: RecordFormat.from_dataclass(
        "OrderedCategory", OrderedCategoricalEncoder, 5
    ),
    ArithmeticFeature: RecordFormat.from_dataclass("Arithmetic", ArithmeticFeature, 6),
    CrossFeature: RecordFormat.from_dataclass("Combination", CrossFeature, 3),
    ImportedSchema: RecordFormat.from_dataclass("ImportedSchema", ImportedSchema, 6),
    MissingRangeEncoder: RecordFormat.from_dataclass("NumberOrMissing", MissingRangeEncoder, 2),
    GroupedCategoricalEncoder: RecordFormat.from_dataclass(
        "GroupedCategory", GroupedCategoricalEncoder, 5
    ),
}

ESTIMATOR_NAMES: dict[TaskName, str] = {
    "regression": "GradientBoostingRegressor",
    "classification": "GradientBoostingClassifier",
    "ranking": "GradientBoostingRanker",
    "survival": "GradientBoostingSurvival",
}

# The name in the file, and the constructor's parameter.
PARAMETER_NAMES = {
    "callbacks": "callbacks",
    "categorical_features": "categorical_features",
    "class_weight": "class_weight",
    "cv": "cv",
    "device": "device",
    "effort": "effort",
    "interaction_cst": "interaction_cst",
    "intervals": "intervals",
    "l1_regularization": "l1_regularization",
    "l2_regularization": "l2_regularization",
    "learning_rate": "learning_rate",
    "line_search": "line_search",
    "loss": "loss",
    "max_bins": "max_bins",
    "max_depth": "max_depth",
    "max_features": "max_features",
    "max_leaf_nodes": "max_leaf_nodes",
    "min_samples_leaf": "min_samples_leaf",
    "min_split_gain": "min_split_gain",
    "monotonic_cst": "monotonic_cst",
    "n_estimators": "n_estimators",
    "n_iter_no_change": "n_iter_no_change",
    "n_jobs": "n_jobs",
    "on_unseen": "on_unseen",
    "random_state": "random_state",
    "random_thresholds": "random_thresholds",
    "sampling": "sampling",
    "scoring": "scoring",
    "step": "step",
    "subsample": "subsample",
    "symmetric": "symmetric",
    "time_column": "time_column",
    "validation_fraction": "validation_fraction",
    "vector_leaves": "vector_leaves",
    "verbose": "verbose",
    "warm_start": "warm_start",
}


class AttributeFormat(NamedTuple):
    """How a file stores one attribute. If `stored_type` allows None, it may be absent."""

    field: str
    """The field of `Model` or, for the last two attributes, of `IntervalModel`."""
    stored_type: Any
    task: TaskName | None = None
    """The only task whose files have it."""


ATTRIBUTES = {
    "_schema": AttributeFormat("schema", Schema),
    "_loss": AttributeFormat("loss", Loss),
    "_asked_loss": AttributeFormat("requested_loss", str | None),
    "_constraints": AttributeFormat("constraints_digest", str | None),
    "_held_out": AttributeFormat("holdout_digest", str | None),
    "_has_offset": AttributeFormat("has_offset", bool | None),
    "_unbalanced_constant": AttributeFormat("unadjusted_baseline", np.ndarray | None),
    "_seed": AttributeFormat("seed", int),
    "_file_notes": AttributeFormat("file_metadata", dict | None),
    "_column_rates": AttributeFormat("column_rates", ColumnRates | None),
    "train_score_": AttributeFormat("train_scores", np.ndarray),
    "validation_score_": AttributeFormat("validation_scores", np.ndarray),
    "_members": AttributeFormat("members", list | None),
    "_validation": AttributeFormat("validation", list | None),
    "classes_": AttributeFormat("classes", np.ndarray, "classification"),
    "_decision_threshold": AttributeFormat("decision_threshold", float | None, "classification"),
    "_spread_model": AttributeFormat("spread_model", dict | None, "regression"),
    "_calibration": AttributeFormat("calibration", Calibration | None, "regression"),
}

_TASKS = {name: task for task, name in ESTIMATOR_NAMES.items()}


def write_model(path: Path, model: Model, parameters: Parameters) -> None:
    """Write `model`, and the constructor `parameters` of its estimator."""
    container.write_container(path, encode_model(model, parameters), RECORDS)


def read_model[Result](path: Path, build: Callable[[Model, Parameters], Result]) -> Result:
    """Return `build(model, parameters)`. Its errors too are reported as `ModelFileError`."""
    return container.read_container(path, RECORDS, lambda content: build(*decode_model(content)))


def encode_model(model: Model, parameters: Parameters) -> dict[str, Any]:
    """Return the content of the file."""
    values = vars(model) | {"spread_model": None, "calibration": None}
    if intervals := model.intervals:
        values["spread_model"] = encode_model(intervals.spread_model, intervals.spread_parameters)
        values["calibration"] = intervals.calibration
    parameters = _make_serializable(parameters, model.seed)
    attributes = _select_attributes(model.task)
    return {
        "estimator": ESTIMATOR_NAMES[model.task],
        "parameters": {key: parameters[name] for key, name in PARAMETER_NAMES.items()},
        "attributes": {key: values[attribute.field] for key, attribute in attributes.items()},
        "ensemble": ensemble_to_arrays(model.ensemble),
    }


def decode_model(content: dict[str, Any]) -> tuple[Model, Parameters]:
    """Return the model and the parameters in `content`. An older file lacks some parameters."""
    task = _TASKS[content["estimator"]]
    attributes = _select_attributes(task)
    _check_keys(content["parameters"], PARAMETER_NAMES)
    _check_keys(content["attributes"], attributes)
    values: dict[str, Any] = {}
    for key, attribute in attributes.items():
        value = content["attributes"].get(key)
        if not isinstance(value, attribute.stored_type):
            raise ValueError(f"{key} is missing or has the wrong type")
        if value is not None:
            values[attribute.field] = value
    if members := values.pop("members", None):
        values["members"] = [Member(*member) for member in members]
    if validation := values.pop("validation", None):
        values["validation"] = Validation(*validation)
    intervals = _decode_intervals(values.pop("spread_model", None), values.pop("calibration", None))
    ensemble = ensemble_from_arrays(content["ensemble"], values["schema"].n_categories)
    model = Model(task=task, ensemble=ensemble, intervals=intervals, **values)
    model.check_consistency()
    return model, {PARAMETER_NAMES[key]: value for key, value in content["parameters"].items()}


def strip_user_code(loss: Loss) -> Loss:
    """Return a loss with the same predictions. A custom one is reduced to its link, if possible."""
    if isinstance(loss, losses.SeveralTargets):
        return losses.SeveralTargets([strip_user_code(output_loss) for output_loss in loss.losses])
    loss_class = type(loss)
    overrides_prediction = (
        loss_class.inverse_link is not Loss.inverse_link
        or loss_class.raw_offset is not Loss.raw_offset
    )
    if overrides_prediction or loss_class in RECORDS:
        return loss
    return losses.LinkOnly(loss.link, loss.n_outputs)


def _select_attributes(task: TaskName) -> dict[str, AttributeFormat]:
    return {key: value for key, value in ATTRIBUTES.items() if value.task in (None, task)}


def _check_keys(mapping: dict[str, Any], table: dict[str, Any]) -> None:
    if unknown := mapping.keys() - table.keys():
        raise ValueError(f"{unknown.pop()!r} is unknown; a newer briskboost may know it")


def _decode_intervals(
    spread_content: dict[str, Any] | None, calibration: Calibration | None
) -> IntervalModel | None:
    if spread_content is None and calibration is None:
        return None
    if spread_content is None or calibration is None:
        raise ValueError("_spread_model and _calibration must both be set or both be null.")
    spread_model, spread_parameters = decode_model(spread_content)
    if spread_model.task != "regression":
        raise ValueError(f"_spread_model must be for regression, not {spread_model.task}.")
    return IntervalModel(spread_model, spread_parameters, calibration)


def _make_serializable(parameters: Parameters, seed: int) -> Parameters:
    """Return `parameters` without code, and with containers that a file can hold."""
    serializable: Parameters = parameters | {"callbacks": None}
    if not isinstance(serializable["scoring"], str):
        serializable["scoring"] = None
    if not isinstance(serializable["cv"], int):
        serializable["cv"] = None
    if isinstance(serializable["loss"], Loss):
        serializable["loss"] = strip_user_code(serializable["loss"])
    if isinstance(serializable["interaction_cst"], list | tuple):
        serializable["interaction_cst"] = list(map(list, serializable["interaction_cst"]))
    if isinstance(serializable["categorical_features"], set | frozenset):
        serializable["categorical_features"] = list(serializable["categorical_features"])
    if hasattr(serializable["monotonic_cst"], "items"):
        serializable["monotonic_cst"] = dict(serializable["monotonic_cst"].items())
    if isinstance(serializable["random_state"], np.random.RandomState):
        serializable["random_state"] = seed
    return serializable
