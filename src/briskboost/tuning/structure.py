"""Detect which rows depend on each other, so that validation does not reward memorizing them."""

from dataclasses import replace

import numpy as np

from briskboost.boosting.dataset import Dataset
from briskboost.model.plan import INDEPENDENT_ROWS, Validation
from briskboost.tuning.column_values import ColumnValues, hash_array_rows
from briskboost.tuning.duplicates import (
    convert_to_counts,
    find_equal_rows,
    has_copies,
    is_aggregated,
)
from briskboost.tuning.row_order import find_serial_dependence, find_time_column
from briskboost.tuning.subjects import find_subjects
from briskboost.utils.dtypes import Array, Floats, Integers


def detect_duplicates(
    dataset: Dataset, values: ColumnValues, weights: Floats | None, is_classification: bool
) -> tuple[Dataset, Validation]:
    """Return `dataset` with its copies or counts marked. `weights` exclude any class weights."""
    row_ids = find_equal_rows(values)
    if row_ids is None:
        return dataset, INDEPENDENT_ROWS
    n_distinct = row_ids.max() + 1
    if weights is not None and is_aggregated(row_ids, dataset.targets, weights):
        dataset = replace(dataset, unit_ids=row_ids, counts=convert_to_counts(weights))
        evidence = f"The weights are the targets' frequencies in {n_distinct:,} cells."
        return dataset, Validation("subjects" if dataset.counts is None else "counts", evidence)
    if has_copies(values, row_ids, dataset.targets, is_classification):
        evidence = f"The {len(values):,} rows are copies of {n_distinct:,} distinct rows."
        return replace(dataset, unit_ids=row_ids), Validation("copies", evidence)
    return dataset, INDEPENDENT_ROWS


def merge_copies(dataset: Dataset) -> Dataset:
    """Return one row for each set of copies, weighted by their count over the median count.

    Parameters that count rows then regularize as they would without the copies.
    """
    assert dataset.unit_ids is not None
    arrays = dataset.unit_ids, dataset.targets, dataset.offset
    keys = np.column_stack([array for array in arrays if array is not None])
    first_rows, inverse = _find_first_occurrences(hash_array_rows(keys))
    weights = np.bincount(inverse, dataset.weights) / np.median(np.bincount(inverse))
    is_uniform = (weights == 1).all()
    return replace(dataset.subset(first_rows), weights=None if is_uniform else weights)


def detect_time_order(
    dataset: Dataset, values: ColumnValues, time_column: int | None
) -> tuple[Dataset, Validation] | None:
    """Return `dataset` with the times of `time_column`, or of a date that orders the rows."""
    if time_column is not None:
        times, name = values.read_columns([time_column])[0], values.format_columns([time_column])
        if len(np.unique(times[np.isfinite(times)])) < 2:
            raise ValueError(f"time_column={name} must have at least two distinct values.")
        return replace(dataset, times=times), Validation("time", f"time_column is {name}.")
    if time_order := find_time_column(values):
        column, times = time_order
        evidence = f"The rows are in the order of column {values.format_columns([column])}."
        return replace(dataset, times=times), Validation("time", evidence)
    return None


def detect_subjects(dataset: Dataset, values: ColumnValues) -> tuple[Dataset, Validation] | None:
    """Return `dataset` with its subjects as units."""
    distinct_rows, inverse = _find_distinct_rows(dataset)
    subjects = find_subjects(values.select_rows(distinct_rows), dataset.targets[distinct_rows])
    if not subjects:
        return None
    columns, ids = subjects
    names = values.format_columns(columns)
    evidence = f"Columns {names} repeat together, and identify {ids.max() + 1:,} subjects."
    return replace(dataset, unit_ids=ids[inverse]), Validation("subjects", evidence)


def detect_blocks(
    dataset: Dataset, values: ColumnValues, is_classification: bool
) -> tuple[Dataset, Validation] | None:
    """Return `dataset` with blocks of dependent rows. A copy is in its original's block."""
    distinct_rows, inverse = _find_distinct_rows(dataset)
    targets = dataset.targets[distinct_rows]
    dependence = find_serial_dependence(
        values.select_rows(distinct_rows), targets, is_classification
    )
    if not dependence:
        return None
    names = values.format_columns(dependence.columns)
    if dependence.time_column is not None:
        periods = values.read_columns([dependence.time_column])[0]
        evidence = f"Column {names} counts periods within each id."
        return replace(dataset, times=periods), Validation("time", evidence)
    evidence = f"Neighboring rows are alike in the target and in column(s) {names}."
    times = inverse.astype(np.float64) if dependence.is_sequence else None
    dataset = replace(dataset, block_ids=dependence.block_ids[inverse], times=times)
    return dataset, Validation("blocks", evidence)


def _find_distinct_rows(dataset: Dataset) -> tuple[Integers, Integers]:
    if dataset.unit_ids is None:
        return np.arange(len(dataset.rows)), np.arange(len(dataset.rows))
    return _find_first_occurrences(dataset.unit_ids)


def _find_first_occurrences(ids: Array) -> tuple[Integers, Integers]:
    """Return the ascending rows where each id first occurs, and each row's index among those."""
    _, first_rows, codes = np.unique(ids, return_index=True, return_inverse=True)
    distinct_rows = np.sort(first_rows)
    return distinct_rows, distinct_rows.searchsorted(first_rows)[codes]
