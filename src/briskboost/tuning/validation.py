"""Choose the validation rows of a fit, by `cv`, `groups`, `time_column` and the rows' structure."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from briskboost.boosting.config import FitConfig
from briskboost.boosting.dataset import Dataset, Split
from briskboost.boosting.fit_data import FitData
from briskboost.data.arguments import encode_groups, find_column_indices
from briskboost.data.table import map_names_to_indices
from briskboost.features.encoders import CategoricalEncoder
from briskboost.features.schema import Schema
from briskboost.model.plan import Validation
from briskboost.tuning.column_values import ColumnValues
from briskboost.tuning.folds import Splits, choose_splits, drop_outliers
from briskboost.tuning.holdout import HoldoutSplitter
from briskboost.tuning.search_space import MIN_ROWS_FOR_TRIALS, get_effort_preset
from briskboost.tuning.structure import (
    detect_blocks,
    detect_duplicates,
    detect_subjects,
    detect_time_order,
    merge_copies,
)

_MIN_ROWS_TO_HOLD_OUT = 50
_DEFAULT_VALIDATION_FRACTION = 0.1
_DEFAULT_MAX_ROUNDS, _DEFAULT_N_ITER_NO_CHANGE = 2000, 30
_ROUNDS_WITHOUT_HOLDOUT = 100


@dataclass(frozen=True)
class EarlyStoppingConfig:
    """The round limit, early stopping and holdout fraction of a single model's fit."""

    max_rounds: int
    n_iter_no_change: int | None = None
    holdout_fraction: float | None = None


def choose_early_stopping(
    config: FitConfig, n_rows: int, has_validation: bool
) -> EarlyStoppingConfig:
    if config.n_estimators is not None and not config.stops_early:
        return EarlyStoppingConfig(int(config.n_estimators))
    is_requested = has_validation or config.has_early_stopping_parameter
    if n_rows < _MIN_ROWS_TO_HOLD_OUT and not is_requested:
        return choose_rounds_without_holdout(config, n_rows)
    return EarlyStoppingConfig(
        int(config.n_estimators or _DEFAULT_MAX_ROUNDS),
        config.n_iter_no_change or _DEFAULT_N_ITER_NO_CHANGE,
        None if has_validation else config.validation_fraction or _DEFAULT_VALIDATION_FRACTION,
    )


def choose_rounds_without_holdout(config: FitConfig, n_rows: int) -> EarlyStoppingConfig:
    """Return a fixed number of rounds, or raise if the user requested early stopping."""
    if config.has_early_stopping_parameter:
        raise ValueError(
            f"None of the {n_rows} rows can be held out for early stopping. "
            "Raise validation_fraction, or give X_val and y_val."
        )
    return EarlyStoppingConfig(_ROUNDS_WITHOUT_HOLDOUT)


def detect_structure(config: FitConfig, data: FitData, schema: Schema) -> FitData:
    """Return `data` with the dependence between its rows, if this fit depends on it."""
    dataset = data.training
    time_column = _resolve_time_column(config.time_column, schema)
    has_user_split = config.cv is not None or data.groups is not None or data.validation
    needs_holdout = config.stops_early and not has_user_split
    needs_calibration = config.intervals and data.groups is None
    if not (
        needs_holdout or needs_calibration or schema.needs_statistics or time_column is not None
    ):
        return data
    values = ColumnValues.from_table(dataset.rows, schema)
    weights = None if data.sample_weight is None else data.sample_weight[dataset.row_selection]
    dataset, structure = detect_duplicates(dataset, values, weights, data.is_classification)
    detects_order = config.time_column is None and (needs_holdout or needs_calibration)
    order = None
    if detects_order or time_column is not None:
        order = detect_time_order(dataset, values, time_column)
    if dataset.counts is None:
        if detects_order and not order:
            order = detect_blocks(dataset, values, data.is_classification)
        if schema.needs_statistics or not order:
            dataset, structure = detect_subjects(dataset, values) or (dataset, structure)
    if order:
        dataset, structure = replace(order[0], unit_ids=dataset.unit_ids), order[1]
    return replace(data, training=dataset, structure=structure)


def _resolve_time_column(time_column: str | int | bool | None, schema: Schema) -> int | None:
    if time_column is None or time_column is False:
        return None
    index_by_name, n_columns = map_names_to_indices(schema.names), len(schema.encoders)
    (column,) = find_column_indices(index_by_name, n_columns, [time_column], "time_column")
    if isinstance(schema.encoders[column], CategoricalEncoder):
        raise TypeError(
            f"time_column={time_column!r} holds categories. Convert it to dates or numbers."
        )
    return column


def describe_validation(data: FitData) -> Validation:
    """Return the holdout method. The user's arguments override the detected structure."""
    if data.validation:
        return Validation("X_val", "X_val and y_val were given.")
    if data.cv_split is not None:
        return Validation("cv", "cv was given.")
    if data.groups is not None:
        return Validation("groups", "groups was given.")
    return data.structure


def create_splitter(data: FitData, seed: int) -> HoldoutSplitter:
    dataset, method = data.training, describe_validation(data).method
    group_ids = dataset.unit_ids if dataset.block_ids is None else dataset.block_ids
    if data.groups is not None:
        group_ids = encode_groups(data.groups, "groups")[dataset.get_table_indices()]
    return HoldoutSplitter(dataset, method, data.compute_strata(), group_ids, seed)


def split_holdout(data: FitData, fraction: float, seed: int) -> Split:
    """Split by `cv` or, without it, hold out about `fraction` of the rows."""
    if data.cv_split is None:
        return create_splitter(data, seed).split(fraction)
    dataset = data.training
    indices = dataset.get_table_indices()
    is_training, is_validation = (np.isin(indices, rows) for rows in data.cv_split)
    if not (is_training.any() and is_validation.any()) or (is_training & is_validation).any():
        raise ValueError("The last split of cv must have separate rows, with weight, on each side.")
    training, validation = np.flatnonzero(is_training), np.flatnonzero(is_validation)
    return dataset.subset(training), dataset.subset(validation)


def choose_automatic_splits(config: FitConfig, data: FitData, seed: int) -> Splits:
    """Return the splits for an automatic fit's trials, which may be none, and for its members."""
    if describe_validation(data).method == "copies":
        data = replace(data, training=merge_copies(data.training))
    dataset = data.training
    if data.cv_split is not None:
        splits = Splits([split_holdout(data, 0, seed)], (dataset, data.validation))
    else:
        splitter = create_splitter(data, seed)
        is_tiny = (
            splitter.method not in ("groups", "blocks")
            and splitter.n_independent < MIN_ROWS_FOR_TRIALS
        )
        if is_tiny and not (data.validation or config.has_early_stopping_parameter):
            return Splits([], (dataset, None))
        max_folds = get_effort_preset(config.effort).max_folds
        splits = choose_splits(splitter, data.validation, config.validation_fraction, max_folds)
    if data.task != "regression" or data.validation:
        return splits
    trials = [drop_outliers(split, dataset) for split in splits.trials]
    interleaved = splits.interleaved and drop_outliers(splits.interleaved, dataset)
    return Splits(trials, drop_outliers(splits.members, dataset), interleaved)


def compute_holdout_digest(holdout: Dataset) -> str:
    """Return a digest that is equal if the same rows, with the same targets, are held out."""
    arrays = holdout.get_table_indices(), holdout.targets
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
