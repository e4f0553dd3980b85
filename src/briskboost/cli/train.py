"""The `train` command: fit a model to a file, and evaluate it on held-out rows."""

import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from briskboost.boosting.checkpoint import CheckpointStore
from briskboost.cli import terminal
from briskboost.cli.datasets import LabeledData, PredictionFile, TrainingFile
from briskboost.cli.leakage import detect_target_leakage
from briskboost.cli.metrics import Evaluation
from briskboost.cli.options import ColumnRoles, FileOptions
from briskboost.cli.readers.base import format_list
from briskboost.cli.readers.factory import open_reader
from briskboost.cli.report import require_matplotlib, write_report
from briskboost.cli.writers import check_outputs
from briskboost.estimators.base import BaseGradientBoosting, create_predictor, split_table
from briskboost.estimators.classifier import CLASSIFICATION_LOSSES, GradientBoostingClassifier
from briskboost.estimators.regressor import GradientBoostingRegressor
from briskboost.estimators.validation import FitArguments
from briskboost.utils.sklearn_private import validate_estimator_parameters

_DEFAULT_HOLDOUT = 0.2
_MIN_HOLDOUT_ROWS = 5
_MAX_LIKELY_CLASSES = 20
_STYLE_LABELS = {",": "decimal comma", "day-first": "day first", "month-first": "month first"}


def run_train(
    data: Path,
    out: Path,
    report: Path | None,
    test: Path | None,
    holdout: float | None,
    task: str | None,
    parameters: dict[str, Any],
    options: FileOptions,
    roles: ColumnRoles,
    out_of_core: bool,
    checkpoint: Path | None,
) -> None:
    check_outputs([out, report], [data, test])
    if report:
        require_matplotlib()
    if task is None and "loss" in parameters:
        is_classification_loss = parameters["loss"] in list(CLASSIFICATION_LOSSES)
        task = "classification" if is_classification_loss else "regression"
    checkpoints = CheckpointStore(checkpoint) if checkpoint else None
    file = TrainingFile(data, options, roles, task, out_of_core)
    _print_column_types(file)
    task, dataset = _choose_task(file, task)
    validate_estimator_parameters(_create_estimator(task, parameters))
    leakage_warnings = list(detect_target_leakage(dataset, task))
    for message in leakage_warnings:
        warnings.warn(message, stacklevel=1)

    def fit_model(
        rows: LabeledData, validation_data: LabeledData | None = None
    ) -> BaseGradientBoosting:
        estimator = _fit_estimator(
            _create_estimator(task, parameters), rows, validation_data, checkpoints
        )
        estimator.model_ = file.metadata.add_to_model(estimator.model_)
        return estimator

    if test:
        test_roles = ColumnRoles(file.roles.target, file.roles.weight)
        required_columns = [*file.features, *test_roles.non_features]
        # Report a missing column before the fit, which may take long.
        open_reader(test, options, required_columns).find_columns(required_columns)
        training, evaluated_estimator = dataset, fit_model(dataset)
        test_file = PredictionFile(evaluated_estimator.model_, test, options, test_roles)
        evaluation = Evaluation.from_batches(
            create_predictor(test_file.model, evaluated_estimator),
            test_file.iterate_labeled_batches(),
        )
        title = f"On the {len(evaluation.y_true):,} rows of {test.name}"
    elif parts := _split_holdout(dataset, _create_estimator(task, parameters), holdout):
        training, held_out = parts
        evaluated_estimator = fit_model(training, held_out if report else None)
        evaluation = Evaluation.from_batches(
            create_predictor(evaluated_estimator.model_, evaluated_estimator),
            held_out.iterate_batches(),
        )
        title = f"On {len(held_out):,} held-out rows, after a fit on the other {len(training):,}"
    elif report:
        raise ValueError("A report needs rows to evaluate on. Give --test, or a larger --holdout.")
    else:
        _save_model(fit_model(dataset), out, len(dataset), checkpoints)
        return
    metrics = evaluation.tabulate_metrics(evaluated_estimator.model_, training)
    print(f"{terminal.sanitize_line(title)}:")
    terminal.print_table(metrics)
    _save_model(evaluated_estimator if test else fit_model(dataset), out, len(dataset), checkpoints)
    if report:
        write_report(
            report,
            evaluated_estimator,
            data.name,
            file.roles.target,
            evaluation,
            title,
            metrics,
            leakage_warnings,
        )


def _print_column_types(file: TrainingFile) -> None:
    names_by_type = defaultdict(list)
    for name in file.features:
        column = file.columns[name]
        details = [column.unit and f"in {column.unit}", _STYLE_LABELS.get(column.style or "")]
        names_by_type[", ".join(filter(None, [column.column_type, *details]))].append(name)
    n_rows, n_columns = file.data.X.shape
    terminal.print_status(f"Read {n_rows:,} rows and {n_columns:,} columns to predict from:")
    for type_label, names in names_by_type.items():
        terminal.print_status(f"  {type_label}: {format_list(names, 20)}")


def _choose_task(file: TrainingFile, task: str | None) -> tuple[str, LabeledData]:
    """Return the task, and the data with its target cast for that task.

    If `task` is None, text or two distinct integers mean classification, and any other numbers
    mean regression.
    """
    dataset, name = file.data, file.roles.target
    column = file.columns[name or ""]
    if column.column_type not in ("number", "text"):
        raise ValueError(
            f"The target {name!r} holds {column.column_type}s, not numbers or classes."
        )
    y = dataset.y
    unique_values = (
        sorted(set(y.tolist())) if column.column_type == "text" else np.unique(y).tolist()
    )
    n_unique = len(unique_values)
    if n_unique == 1:
        raise ValueError(f"The target {name!r} is {unique_values[0]!r:.60} in every row.")
    is_integer = column.column_type == "number" and bool(((y % 1 == 0) & (np.abs(y) < 2**53)).all())
    is_classification = column.column_type == "text" or (is_integer and n_unique == 2)
    is_inferred = task is None
    task = task or ("classification" if is_classification else "regression")
    if task == "regression":
        may_be_classes = is_inferred and is_integer and n_unique <= _MAX_LIKELY_CLASSES
        hint = " If they are classes, give --task classification." if may_be_classes else ""
        unit_note = " (81% is 0.81)" if column.unit == "%" else ""
        minimum, maximum = unique_values[0], unique_values[-1]
        summary = f"{n_unique:,} distinct values from {minimum:g} to {maximum:g}"
        terminal.print_status(f"Task: regression. {name!r} has {summary}{unit_note}.{hint}")
        return task, replace(dataset, y=y.astype(np.float64))
    if column.column_type == "number" and not is_integer:
        raise ValueError(f"The target {name!r} has fractions. For classes, give --categorical too.")
    if is_inferred and n_unique > max(_MAX_LIKELY_CLASSES, len(y) // 2):
        raise ValueError(
            f"The target {name!r} is text that differs in most rows: "
            f"{format_list(unique_values, 3)}. If these are classes, give --task classification."
        )
    terminal.print_status(
        f"Task: classification. {name!r} has {n_unique:,} classes: {format_list(unique_values)}."
    )
    return task, replace(dataset, y=y.astype(np.int64)) if y.dtype.kind == "f" else dataset


def _create_estimator(task: str, parameters: dict[str, Any]) -> BaseGradientBoosting:
    if task == "regression":
        return GradientBoostingRegressor().set_params(**parameters)
    return GradientBoostingClassifier().set_params(**parameters)


def _split_holdout(
    dataset: LabeledData, estimator: BaseGradientBoosting, fraction: float | None
) -> tuple[LabeledData, LabeledData] | None:
    """Hold out rows as `estimator`'s validation would, so that the metrics are not inflated."""
    fraction = _DEFAULT_HOLDOUT if fraction is None else fraction
    fit_args = FitArguments(dataset.X, dataset.y, dataset.weights, groups=dataset.groups)
    if fraction and (split := split_table(estimator, fit_args, fraction)):
        validation, parts = split
        training, held_out = (
            replace(dataset.take(rows), weights=weights) for rows, weights in parts
        )
        if len(held_out) >= _MIN_HOLDOUT_ROWS:
            if validation.method != "random":
                terminal.print_status(f"Holdout: {validation}")
            return training, held_out
    if fraction:
        warnings.warn("Too few rows can be held out, so the model is not evaluated.", stacklevel=1)
    return None


def _fit_estimator(
    estimator: BaseGradientBoosting,
    rows: LabeledData,
    validation_data: LabeledData | None,
    checkpoints: CheckpointStore | None,
) -> BaseGradientBoosting:
    """Fit to `rows`. `validation_data` is scored each round only if it cannot affect the fit."""
    terminal.print_status(f"Fitting on {len(rows):,} rows.")
    stops_early = estimator.n_estimators is None or estimator.n_iter_no_change is not None
    fit_params: dict[str, Any] = {}
    if stops_early or estimator.intervals:
        fit_params = {"groups": rows.groups}
    else:
        # time_column only selects validation rows, and this fit holds out none.
        estimator.set_params(time_column=None)
        if validation_data and validation_data.groups is None:
            fit_params = {
                "X_val": validation_data.X,
                "y_val": validation_data.y,
                "sample_weight_val": validation_data.weights,
            }
    return estimator.fit(rows.X, rows.y, rows.weights, checkpoint=checkpoints, **fit_params)


def _save_model(
    estimator: BaseGradientBoosting, out: Path, n_rows: int, checkpoints: CheckpointStore | None
) -> None:
    estimator.save(out)
    if checkpoints:
        checkpoints.clear()
    terminal.print_status(f"Wrote {out}, fitted on all {n_rows:,} rows.")
