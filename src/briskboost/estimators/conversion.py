"""Create a fitted estimator from a model file, or from another library's model."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from briskboost.estimators.base import DEFAULT_PARAMETERS, BaseGradientBoosting
from briskboost.estimators.classifier import GradientBoostingClassifier
from briskboost.estimators.ranker import GradientBoostingRanker
from briskboost.estimators.regressor import GradientBoostingRegressor
from briskboost.estimators.survival import GradientBoostingSurvival
from briskboost.losses import SeveralTargets
from briskboost.model.model import Model, TaskName
from briskboost.model.plan import Parameters
from briskboost.serialization.model_file import read_model
from briskboost.utils.sklearn_private import (
    get_parameter_constraints,
    validate_parameter_constraints,
)

ESTIMATOR_CLASSES: dict[TaskName, type[BaseGradientBoosting]] = {
    "regression": GradientBoostingRegressor,
    "classification": GradientBoostingClassifier,
    "ranking": GradientBoostingRanker,
    "survival": GradientBoostingSurvival,
}


def load(path: str | os.PathLike[str]) -> BaseGradientBoosting:
    """Load the estimator that `save` wrote. Nothing in the file is imported or executed.

    Parameters
    ----------
    path : str or path
        The model file.

    Returns
    -------
    estimator
        A fitted estimator of the class that was saved, with the same predictions.

    Raises
    ------
    ModelFileError
        If the file is truncated, edited, inconsistent or of a newer format version.
    """
    return read_model(Path(path), _restore_estimator)


def from_model(
    model: object,
    *,
    categories: Mapping[str | int, Iterable[Any]] | None = None,
    missing: float | None = None,
    offset: bool = False,
) -> BaseGradientBoosting:
    """Import a model of XGBoost, LightGBM or scikit-learn. docs/moving.md has the details.

    Parameters
    ----------
    model : booster, estimator, str or path
        A fitted model, or the path of a file that XGBoost or LightGBM saved.
    categories : dict, default=None
        For each column name or index, its labels in the order of their codes.
    missing : float, default=None
        The value that XGBoost reads as missing, which its files do not record.
    offset : bool, default=False
        Whether the model was trained with a `base_margin` or an `init_score`.

    Returns
    -------
    estimator
        A fitted estimator that predicts what `model` does.

    Raises
    ------
    ModelFileError
        If the file is corrupt.
    ValueError
        If the model uses a feature that cannot be imported.
    """
    from briskboost.interop.importers.dispatch import import_model

    imported = import_model(model, categories, missing, offset)
    loss = imported.loss.losses[0] if isinstance(imported.loss, SeveralTargets) else imported.loss
    n_estimators = imported.ensemble.n_rounds or None
    return _create_estimator(imported, {"loss": loss, "n_estimators": n_estimators})


def _create_estimator(model: Model, parameters: Parameters) -> BaseGradientBoosting:
    estimator = ESTIMATOR_CLASSES[model.task](**parameters)
    estimator.model_ = model
    return estimator


def _restore_estimator(model: Model, parameters: Parameters) -> BaseGradientBoosting:
    _check_parameters(model.task, parameters)
    if model.intervals:
        _check_parameters("regression", model.intervals.spread_parameters)
    return _create_estimator(model, parameters)


def _check_parameters(task: TaskName, parameters: Parameters) -> None:
    """Validation is slow, so only the parameters that differ from their defaults are checked."""
    changed = {
        name: value
        for name, value in parameters.items()
        if type(value) is not type(DEFAULT_PARAMETERS[name]) or value != DEFAULT_PARAMETERS[name]
    }
    estimator_class = ESTIMATOR_CLASSES[task]
    constraints = get_parameter_constraints(estimator_class)
    validate_parameter_constraints(constraints, changed, estimator_class.__name__)
