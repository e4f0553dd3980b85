"""Choose the splits that an automatic fit runs its trials on, and the one for its members."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from briskboost.boosting.dataset import Dataset, Split
from briskboost.data.matrix import RowSubset
from briskboost.data.partitioned import PartitionedTable
from briskboost.data.streams import CollectedTable
from briskboost.tuning.holdout import HoldoutSplitter

_VALIDATION_FRACTION = 0.2
_MAX_FOLDS, _MAX_TIME_FOLDS = 5, 2
_TARGET_VALIDATION_ROWS = 2000
_SMALL_TABLE_ROWS = 500
_MAX_TRIAL_ROWS = 80_000
_EARLY_STOPPING_ROWS = 10_000
_OUTLIER_DISTANCE = 100.0
MAX_COLLECTED_ROWS = 200_000


class Splits(NamedTuple):
    trials: list[Split]
    """Empty if no row can be held out."""
    members: Split
    interleaved: Split | None = None
    """Under time order, a split that can detect a change within the latest rows."""


def choose_splits(
    splitter: HoldoutSplitter, validation: Dataset | None, fraction: float | None, max_folds: int
) -> Splits:
    """Return the splits of an automatic fit.

    Trials on a large table use a subsample, which cannot estimate the rounds for all rows, so
    its members stop early on a small holdout. `validation` is the user's own validation set.
    """
    n_rows = len(splitter.dataset.rows)
    final_split: Split = splitter.dataset, validation
    if n_rows > 2 * _MAX_TRIAL_ROWS:
        # Under time order the holdout would be the latest rows, which members need most.
        if validation is None and splitter.method != "time":
            final_split = splitter.split(fraction or _EARLY_STOPPING_ROWS / n_rows)
        splitter = splitter.subsample(_MAX_TRIAL_ROWS / n_rows)
    if validation:
        return Splits([(splitter.dataset, validation)], final_split)
    fraction = fraction or _VALIDATION_FRACTION
    n_folds = _choose_fold_count(splitter, n_rows, fraction, max_folds)
    splits = [splitter.split(fraction, fold) for fold in range(n_folds)]
    interleaved = splitter.split_periods() if splitter.method == "time" else None
    return Splits([split for split in splits if split[1]], final_split, interleaved)


def _choose_fold_count(
    splitter: HoldoutSplitter, n_rows: int, fraction: float, max_folds: int
) -> int:
    """Return more folds for fewer independent rows or groups, where one holdout is too noisy."""
    if splitter.method == "time":
        return 1 if fraction > _VALIDATION_FRACTION else min(max_folds, _MAX_TIME_FOLDS)
    n_independent = splitter.n_independent
    if n_independent <= _SMALL_TABLE_ROWS:
        max_folds = max(max_folds, min(_MAX_FOLDS, _MAX_TRIAL_ROWS // n_rows))
    return max(1, min(max_folds, round(_TARGET_VALIDATION_ROWS / (fraction * n_independent))))


def drop_outliers(split: Split, dataset: Dataset) -> Split:
    """Drop validation rows with extreme targets, which would dominate every trial's loss."""
    training, validation = split
    if validation is None:
        return split
    targets = dataset.targets.reshape(len(dataset.rows), -1)
    is_inlier = np.ones(len(validation.rows), bool)
    validation_targets = validation.targets.reshape(len(is_inlier), -1)
    for column, values in zip(targets.T, validation_targets.T, strict=True):
        median = np.median(column)
        if len(distances := np.abs(column[column != median] - median)):
            limit = _OUTLIER_DISTANCE * np.quantile(distances, 0.99, method="lower")
            is_inlier &= np.abs(values - median) <= limit
    if is_inlier.all() or not is_inlier.any():
        return split
    return training, validation.subset(np.flatnonzero(is_inlier))


def collect_partitioned_rows(splits: list[Split]) -> list[Split]:
    """Return `splits`, which all have validation rows, with any partitioned rows in memory."""
    datasets = [dataset for split in splits for dataset in split if dataset]
    if not isinstance(datasets[0].rows.X, PartitionedTable):
        return splits
    datasets = list(map(_limit_rows, datasets))
    for table in dict.fromkeys(dataset.rows.X for dataset in datasets):
        table_indices = {
            i: dataset.get_table_indices()
            for i, dataset in enumerate(datasets)
            if dataset.rows.X is table
        }
        collected = CollectedTable(table, np.unique(np.concatenate(list(table_indices.values()))))
        for i, indices in table_indices.items():
            rows = RowSubset(collected, collected.row_indices.searchsorted(indices))
            datasets[i] = replace(datasets[i], rows=rows)
    return list(zip(datasets[::2], datasets[1::2], strict=True))


def _limit_rows(dataset: Dataset) -> Dataset:
    """Subsample to `MAX_COLLECTED_ROWS`, which a trial exceeds only with `cv` or `X_val`."""
    if len(dataset.rows) <= MAX_COLLECTED_ROWS:
        return dataset
    indices = np.random.default_rng(0).choice(len(dataset.rows), MAX_COLLECTED_ROWS, replace=False)
    return dataset.subset(np.sort(indices))
