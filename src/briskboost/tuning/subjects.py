"""Detect subjects in rows of any order, by attributes that repeat together.

A subject is an entity with several rows, such as a patient: a group, as in `GroupKFold`.
Trees can memorize a subject's target from its attributes, which does not help on a new subject.
"""

import math

import numpy as np

from briskboost.tuning.column_values import (
    ColumnValues,
    compute_collision_rate,
    factorize,
    hash_array_rows,
)
from briskboost.utils.dtypes import Array, Floats, Integers

_MAX_COLUMNS, _MAX_PAIRS = 32, 500
_MIN_SAMPLE_ROWS, _SAMPLE_PAIRS = 2000, 100
_MIN_PAIRS, _MIN_SUBJECTS = 30, 15
_MAX_MEAN_ROWS = 50  # An entity with more rows, such as a store, will recur in new rows.
_MAX_KEY_COLUMNS, _MAX_SEARCHES = 4, 3
_MIN_AGREEMENT, _MIN_EXCESS_AGREEMENT = 0.95, 0.1
_MAX_COLLISION_RATE = 0.1
_MAX_RANK_CORRELATION = 0.9
_MIN_REPEATED_FRACTION = 0.3
_MIN_INTRACLASS_CORRELATION = 0.3
_MAX_DIMENSIONS = 8
_MIN_CONSTANT_FRACTION = 0.999


def find_subjects(values: ColumnValues, targets: Array) -> tuple[list[int], Integers] | None:
    """Return the columns that identify a subject, and each row's subject id."""
    if len(values) < 2 * _MIN_PAIRS:
        return None
    columns = values.sample_columns(_MAX_COLUMNS)
    # If every subject has two rows, this sample has _SAMPLE_PAIRS pairs.
    rows = values.sample_rows(max(_MIN_SAMPLE_ROWS, math.isqrt(2 * _SAMPLE_PAIRS * len(values))))
    codes = np.array(
        [factorize(column) for column in values.select_rows(rows).read_columns(columns)]
    )
    # In random order, neighbors after a stable sort are random pairs of equal rows.
    codes = codes[:, np.random.default_rng(0).permutation(len(rows))]
    collision_rates = np.array([compute_collision_rate(column) for column in codes])
    first_keys = np.flatnonzero(collision_rates < _MAX_COLLISION_RATE).tolist()
    excess = {key: _measure_agreement(codes, codes[key], collision_rates) for key in first_keys}
    for key in first_keys:
        excess[key][key] = 0
    first_keys.sort(key=lambda key: -excess[key][collision_rates < _MAX_COLLISION_RATE].sum())
    for key in first_keys[:_MAX_SEARCHES]:
        if attributes := [columns[i] for i in _find_attributes(codes, key, collision_rates)]:
            attribute_values = values.read_columns(attributes)
            ids = factorize(hash_array_rows(attribute_values.T))
            has_id_column = any(
                values.is_categorical(columns[i]) and columns[i] in attributes
                for i in np.flatnonzero(collision_rates < 2 * compute_collision_rate(ids))
            )
            if _has_subject_effect(ids, attribute_values, targets, has_id_column):
                return attributes, ids
    return None


def _measure_agreement(codes: Integers, keys: Integers, collision_rates: Floats) -> Floats:
    """Return how often each column agrees in rows with equal `keys`: 0 if random, 1 always."""
    order = np.argsort(keys.astype(np.min_scalar_type(len(keys))), kind="stable")
    pair_starts = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
    if len(pair_starts) < _MIN_PAIRS:
        return np.zeros(len(codes))
    pair_starts = pair_starts[:: len(pair_starts) // _MAX_PAIRS + 1]
    agreement = (codes[:, order[pair_starts]] == codes[:, order[pair_starts + 1]]).mean(axis=1)
    return (agreement - collision_rates) / np.maximum(1 - collision_rates, 1e-9)


def _find_attributes(codes: Integers, first_key: int, collision_rates: Floats) -> list[int]:
    """Add columns to a key until it determines other columns, and return all of those."""
    key_columns, keys = [first_key], codes[first_key]
    for _ in range(_MAX_KEY_COLUMNS):
        agreement = _measure_agreement(codes, keys, collision_rates)
        agreement[key_columns] = 0
        determined = [
            column
            for column in np.flatnonzero(agreement >= _MIN_AGREEMENT).tolist()
            # A monotone function of the key, such as its logarithm, is no evidence.
            if np.abs(np.corrcoef(codes[column], codes[key_columns])[0, 1:]).max()
            < _MAX_RANK_CORRELATION
        ]
        if collision_rates[determined].prod() < _MAX_COLLISION_RATE:
            return sorted(key_columns + determined)
        agreement[agreement >= _MIN_AGREEMENT] = 0
        next_key = int(np.argmax(agreement * (1 - collision_rates)))
        if agreement[next_key] < _MIN_EXCESS_AGREEMENT:
            break
        key_columns.append(next_key)
        keys = factorize(keys * len(keys) + codes[next_key])
    return []


def _has_subject_effect(
    ids: Integers, attributes: Floats, targets: Array, has_id_column: bool
) -> bool:
    """Return whether `ids` are many subjects whose targets their `attributes` do not explain.

    Rows of one subject must be more similar than those of the subject with the nearest attributes.

    An id column, or many rows for each subject, shows that subjects will recur. They are then
    grouped only if the target is constant within each, as it is after a join.
    """
    subject_sizes = np.bincount(ids)
    if len(subject_sizes) < _MIN_SUBJECTS:
        return False
    is_usable = subject_sizes[ids] <= len(ids) // 5  # Not a default value, such as all nulls.
    if np.mean(is_usable & (subject_sizes[ids] > 1)) < _MIN_REPEATED_FRACTION:
        return False
    order = np.flatnonzero(is_usable)[np.argsort(ids[is_usable], kind="stable")]
    is_pair = ids[order[1:]] == ids[order[:-1]]
    first, second = order[:-1][is_pair], order[1:][is_pair]
    if has_id_column or np.median(subject_sizes) > _MAX_MEAN_ROWS:
        hashes = hash_array_rows(targets)
        if np.mean(hashes[first] == hashes[second]) < _MIN_CONSTANT_FRACTION:
            return False
    from scipy.spatial import KDTree

    stride = len(first) // (4 * _MAX_PAIRS) + 1
    first, second = first[::stride], second[::stride]
    _, first_rows = np.unique(ids, return_index=True)
    ranks = np.array([factorize(column[first_rows]) for column in attributes[:_MAX_DIMENSIONS]])
    points = ranks.T / np.maximum(ranks.max(axis=1), 1)
    _, nearest = KDTree(points).query(points[ids[first]], k=2)
    neighbors = first_rows[np.where(nearest[:, 0] == ids[first], nearest[:, 1], nearest[:, 0])]
    target = factorize(targets.reshape(len(ids), -1)[:, 0]).astype(np.float64)
    within, between = (np.mean((target[first] - target[rows]) ** 2) for rows in (second, neighbors))
    return bool(within < (1 - _MIN_INTRACLASS_CORRELATION) * between)
