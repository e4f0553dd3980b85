"""Classify rows with equal features: duplicates, aggregated counts, or random collisions."""

import math

import numpy as np

from briskboost.tuning.column_values import (
    ColumnValues,
    compute_collision_rate,
    factorize,
    hash_array_rows,
)
from briskboost.utils.dtypes import Array, Floats, Integers

_MIN_REPEAT_FRACTION = 0.005
# Fewer copies, of all rows or of one oversampled class, do not bias validation.
_MIN_COPY_FRACTION, _MIN_CLASS_COPY_FRACTION, _MIN_CLASS_COPIES = 0.1, 0.4, 10
_MAX_MEAN_COPIES = 20  # More than this indicates a small set of possible rows.
_MAX_RELATIVE_CONFLICTS = 0.2
_MAX_SAMPLE_VALUES, _MIN_SAMPLE_ROWS, _MAX_COLUMNS = 1 << 17, 256, 2048
_MAX_REPEATED_COMBINATIONS, _MIN_MIXED_CELLS = 0.1, 20
_MIN_MEAN_COUNT, _ASSUMED_MEAN_COUNT, _MAX_MEAN_COUNT = 5, 100, 1e6
_MIN_COMPLETE_COMBINATIONS = 6
_MAX_NORMALIZED_ROWS = 1000


def find_equal_rows(values: ColumnValues) -> Integers | None:
    """Return an id for each row, shared by rows with equal features. None if almost all differ."""
    hashes = values.hash_rows()
    sorted_hashes = np.sort(hashes)
    n_repeats = np.count_nonzero(sorted_hashes[1:] == sorted_hashes[:-1])
    return factorize(hashes) if n_repeats > _MIN_REPEAT_FRACTION * len(hashes) else None


def has_copies(
    values: ColumnValues, row_ids: Integers, targets: Array, is_classification: bool
) -> bool:
    """Return whether rows with equal `row_ids` are copies of one observation, not collisions.

    Copies share their target, and are more frequent than the columns' frequencies explain.
    """
    cluster_sizes = np.bincount(row_ids)
    # A very large cluster is a default row, such as all zeros.
    max_cluster_size = max(_MAX_MEAN_COPIES, len(row_ids) // 10)
    is_candidate = (cluster_sizes > 1) & (cluster_sizes <= max_cluster_size)
    if not is_candidate.any() or np.median(cluster_sizes) > _MAX_MEAN_COPIES:
        return False
    target_codes = factorize(hash_array_rows(targets))
    copies_by_class = np.bincount(target_codes, (is_candidate * (1 - 1 / cluster_sizes))[row_ids])
    n_copies, class_sizes = float(copies_by_class.sum()), np.bincount(target_codes)
    min_copies = np.maximum(_MIN_CLASS_COPIES, _MIN_CLASS_COPY_FRACTION * class_sizes)
    is_oversampled = copies_by_class > min_copies
    has_oversampled_class = is_classification and is_oversampled.any()
    if n_copies <= _MIN_COPY_FRACTION * len(row_ids) and not has_oversampled_class:
        return False
    modal_size = np.bincount(cluster_sizes[is_candidate]).argmax()
    conflict_rate = _find_mixed_targets(row_ids, target_codes)[cluster_sizes == modal_size].mean()
    if conflict_rate > _MAX_RELATIVE_CONFLICTS * (1 - compute_collision_rate(target_codes)):
        return False
    return n_copies / len(row_ids) > 1.5 * _estimate_random_repeat_rate(values, len(cluster_sizes))


def _estimate_random_repeat_rate(values: ColumnValues, n_distinct: int) -> float:
    """Return the fraction of rows that would repeat an earlier one if columns were independent."""
    columns = values.sample_columns(_MAX_COLUMNS)
    n_rows = max(_MIN_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // len(columns))
    sample = values.select_rows(values.sample_rows(n_rows)).read_columns(columns)
    rates = [max(compute_collision_rate(factorize(column)), 1 / n_distinct) for column in sample]
    expected_matches = max(len(values) * math.prod(rates), 1e-9)
    return 1 + math.expm1(-expected_matches) / expected_matches


def is_aggregated(row_ids: Integers, targets: Array, weights: Floats) -> bool:
    """Return whether `weights` are the frequencies of independent observations of each row.

    Such a table has one row for each combination of features and target, so its cells of equal
    features hold several targets. Other weights are importances, or count copies.
    """
    target_codes = factorize(hash_array_rows(targets))
    n_cells, n_targets = row_ids.max() + 1, target_codes.max() + 1
    if weights.min() == weights.max() or 2 * n_targets > len(row_ids):
        return False
    _, repeats = np.unique(row_ids * n_targets + target_codes, return_counts=True)
    n_repeated = len(row_ids) - len(repeats)
    is_distinct = n_repeated <= _MAX_REPEATED_COMBINATIONS * (len(repeats) - n_cells)
    # Concatenated batches repeat each combination equally, unlike raw rows.
    n_complete = np.count_nonzero(repeats == repeats.max())
    min_complete = max(_MIN_COMPLETE_COMBINATIONS, len(repeats) / 3)
    is_batched = repeats.max() > 1 and n_complete >= min_complete
    if not (is_distinct or is_batched):
        return False
    is_mixed = _find_mixed_targets(row_ids, target_codes)
    mixed_fraction = weights[is_mixed[row_ids]].sum() / weights.sum()
    return bool(mixed_fraction >= (0.2 if is_mixed.sum() >= _MIN_MIXED_CELLS else 0.5))


def convert_to_counts(weights: Floats) -> Integers | None:
    """Return the observations in each row of an aggregated table, or None if unknown.

    Normalized frequencies have lost their total. A short table of them is assumed to summarize
    many rows, and a long one to hold soft labels.
    """
    mean = weights.mean()
    if mean >= _MIN_MEAN_COUNT or (weights == np.floor(weights)).all():
        return np.ceil(weights / max(1, mean / _MAX_MEAN_COUNT)).astype(np.int64)
    if len(weights) <= _MAX_NORMALIZED_ROWS:
        return np.ceil(weights / mean * _ASSUMED_MEAN_COUNT).astype(np.int64)
    return None


def _find_mixed_targets(row_ids: Integers, target_codes: Integers) -> Array:
    """Return, for each id, whether its rows have different targets."""
    reference_codes = np.empty(row_ids.max() + 1, np.int64)
    reference_codes[row_ids] = target_codes
    return np.bincount(row_ids, reference_codes[row_ids] != target_codes) > 0
