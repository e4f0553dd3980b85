"""Detect an order in the rows: dates that ascend, or neighboring rows that are dependent."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from briskboost.features.encoders import DatetimeEncoder
from briskboost.tuning.column_values import ColumnValues, factorize
from briskboost.utils.dtypes import Array, Floats, Integers

_MIN_ROWS = 10
_MAX_REVERSAL_RATE = 0.35  # With three dates for each id, a third of the steps go backwards.
_MAX_P_VALUE = 1e-4
_MAX_COLUMNS, _MAX_PAIRS = 64, 3000
_MIN_Z_SCORE = 4.0
_MAX_TARGET_RATIO, _MAX_FEATURE_RATIO = 0.9, 0.75
_MAX_SORTED_REVERSAL_RATIO = 0.02
_MIN_PANEL_ROWS = 30
_MIN_ENTITY_ROWS = 10  # A category with this many rows will recur, as a store does.
_N_BLOCKS, _MIN_BLOCKS, _BLOCKS_PER_ENTITY = 40, 10, 5
_MAX_BOUNDARY_COLUMNS = 8


def find_time_column(values: ColumnValues) -> tuple[int, Floats] | None:
    """Return the index and the values of the date column that orders the rows most strictly."""
    columns = [
        i
        for i, encoder in enumerate(values.schema.encoders)
        if isinstance(encoder, DatetimeEncoder)
    ]
    if not columns or len(values) < _MIN_ROWS:
        return None
    dates = values.read_columns(columns)
    reversal_rates = [_compute_reversal_rate(times[np.isfinite(times)]) for times in dates]
    best = int(np.argmin(reversal_rates))
    return (columns[best], dates[best]) if reversal_rates[best] <= _MAX_REVERSAL_RATE else None


def _compute_reversal_rate(times: Floats) -> float:
    """Return the fraction of steps against the dominant direction, or 1 if not significant.

    Steps to the next row show an order within ids, and longer steps an approximate overall order.
    """
    if len(times) < _MIN_ROWS or not ((times > times.min()) & (times < times.max())).any():
        return 1.0
    rates = [1.0]
    for lag in (1, len(times) // 10):
        steps = times[lag:] - times[:-lag]
        n_reversed, n_dominant = sorted([np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)])
        is_sorted = lag == 1 and not n_reversed
        if is_sorted or betainc(n_dominant, n_reversed + 1, 0.5) < _MAX_P_VALUE:  # A sign test.
            rates.append(n_reversed / (n_reversed + n_dominant))
    return min(rates)


@dataclass(frozen=True)
class SerialDependence:
    columns: list[int]
    """The columns whose values are similar in neighboring rows."""
    block_ids: Integers
    is_sequence: bool
    """Whether the row index represents time."""
    time_column: int | None = None
    """In a panel, the integer column that counts periods within each id."""


def find_serial_dependence(
    values: ColumnValues, targets: Array, is_classification: bool
) -> SerialDependence | None:
    """Test whether neighbors are more similar than distant rows, in the target and in a feature.

    Trees can then recognize a held-out row's neighbors, and copy their targets.
    """
    n_rows = len(values)
    if n_rows < 3 * _MIN_ROWS:
        return None
    # A table that is sorted by its target has dependent targets, but independent rows.
    target = targets.reshape(n_rows, -1)[:, 0]
    is_sorted_by_target = (
        _is_contiguous(target) if is_classification else _is_sorted(np.diff(target))
    )
    if is_sorted_by_target and not is_classification:
        return None
    anchors = values.sample_rows(_MAX_PAIRS)
    anchors = anchors[anchors < n_rows - 1]
    target_ratios = [
        _compute_lag_ratio(
            column[_choose_triples(anchors, n_rows, n_rows // 20)], is_classification
        )
        for column in targets.reshape(n_rows, -1).T[:_MAX_BOUNDARY_COLUMNS]
    ]
    if not is_sorted_by_target and min(target_ratios) > _MAX_TARGET_RATIO:
        return None

    columns = values.sample_columns(_MAX_COLUMNS)
    pairs = _read_rows(values, columns, np.array([anchors, anchors + 1]))
    change_rates = (pairs[:, 0] != pairs[:, 1]).mean(axis=1)
    is_grouping = [
        values.is_categorical(column) and _is_contiguous(pair[0])
        for column, pair in zip(columns, pairs, strict=True)
    ]
    # Such a category, or a sorted class, explains its rows' similarity: compare within it.
    entities = [i for i in np.flatnonzero(is_grouping) if change_rates[i] * _MIN_ENTITY_ROWS <= 1]
    entity_rate = max(change_rates[entities], default=0)
    entity_rows = min(n_rows, int(1 / entity_rate)) if entity_rate else n_rows
    indices = _choose_triples(anchors, n_rows, min(n_rows // 20, entity_rows // 3))
    triples = _read_rows(values, columns, indices)
    is_comparable = (triples[entities] == triples[entities, :1]).all(axis=(0, 1))
    if is_sorted_by_target:
        is_comparable &= (target[indices] == target[indices[0]]).all(axis=0)
    elif entities:
        target_ratio = _compute_lag_ratio(target[indices[:, is_comparable]], is_classification)
        if target_ratio > _MAX_TARGET_RATIO:
            return None

    is_key = _find_sort_keys(pairs) | is_grouping
    is_counter = is_key & (change_rates > 0.5) & (pairs == np.floor(pairs)).all(axis=(1, 2))
    is_counter &= [not values.is_categorical(column) for column in columns]
    dependent = [
        i
        for i, column in enumerate(columns)
        # Any other sort key is an id or a function's argument, whose values must be trained on.
        if (is_counter[i] or not is_key[i])
        and _compute_lag_ratio(triples[i][:, is_comparable], values.is_categorical(column))
        <= _MAX_FEATURE_RATIO
    ]
    id_rates = change_rates[is_key & ~is_counter]
    if len(id_rates) == is_counter.sum() == 1 and id_rates[0] * _MIN_PANEL_ROWS <= 1:
        counter = int(is_counter.argmax())
        steps = np.diff(pairs[counter, 0])
        if steps.min() < 0 < steps.max():  # It restarts for each id.
            return SerialDependence(
                [columns[counter]], np.empty(0, np.int64), False, columns[counter]
            )
    if not dependent:
        return None
    block_rows = max(2, min(n_rows // _N_BLOCKS, entity_rows // _BLOCKS_PER_ENTITY))
    slowest = sorted(dependent, key=change_rates.__getitem__)[:_MAX_BOUNDARY_COLUMNS]
    block_ids = _split_into_blocks(values.read_columns([columns[i] for i in slowest]), block_rows)
    is_sequence = not (is_sorted_by_target or entities)
    return SerialDependence([columns[i] for i in dependent], block_ids, is_sequence)


def _choose_triples(anchors: Integers, n_rows: int, max_lag: int) -> Integers:
    """Return each anchor, its neighbor and a distant row. Random lags avoid any period."""
    max_lag = max(max_lag, _MIN_ROWS)
    lags = np.random.default_rng(0).integers(max_lag // 2, max_lag + 1, len(anchors))
    distant = np.where(anchors + lags < n_rows, anchors + lags, anchors - lags)
    return np.array([anchors, anchors + 1, distant])


def _read_rows(values: ColumnValues, columns: list[int], indices: Integers) -> Floats:
    """Return shape (n_columns, *indices.shape)."""
    distinct, inverse = np.unique(indices, return_inverse=True)
    return values.select_rows(distinct).read_columns(columns)[:, inverse.reshape(indices.shape)]


def _compute_lag_ratio(triples: Array, is_categorical: bool) -> float:
    """Return neighbors' mean squared rank distance over distant rows', or 1 if insignificant."""
    if triples.shape[1] < _MIN_ROWS:
        return 1.0
    anchor, *others = factorize(triples.ravel()).reshape(triples.shape).astype(np.float64)
    if is_categorical:
        near, far = ((anchor != row).astype(np.float64) for row in others)
    else:
        near, far = ((anchor - row) ** 2 for row in others)
    excess = far - near
    is_significant = excess.mean() * math.sqrt(len(excess)) > _MIN_Z_SCORE * excess.std()
    return float(near.mean() / far.mean()) if is_significant else 1.0


def _is_sorted(steps: Array) -> bool:
    n_increasing, n_decreasing = np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)
    return bool(
        min(n_increasing, n_decreasing)
        <= _MAX_SORTED_REVERSAL_RATIO * max(n_increasing, n_decreasing)
    )


def _is_contiguous(codes: Array) -> bool:
    """Return whether each value has one run of rows."""
    run_values = codes[np.append(True, codes[1:] != codes[:-1])]
    return len(np.unique(run_values)) == len(run_values)


def _find_sort_keys(pairs: Floats) -> Array:
    """Return a mask of the sort key columns. `pairs` has shape (n_columns, 2, n_pairs)."""
    steps = (pairs[:, 1] > pairs[:, 0]).astype(np.int64) - (pairs[:, 1] < pairs[:, 0])
    is_key = np.zeros(len(pairs), bool)
    while True:
        # A later key is sorted among the rows that are equal in the earlier ones.
        tied = steps[:, ~steps[is_key].any(axis=0)]
        is_next = np.array([_is_sorted(row) for row in tied]) & tied.any(axis=1)
        if not is_next.any():
            return is_key
        is_key |= is_next


def _split_into_blocks(columns: Floats, block_rows: int) -> Integers:
    """Return ids of blocks of about `block_rows`, split where slow-varying `columns` change.

    A subject's attributes change only between subjects, so no subject is divided.
    """
    changes = columns[:, 1:] != columns[:, :-1]
    surprisals = -np.log((changes.sum(axis=1) + 1) / (changes.shape[1] + 2))
    scores = np.zeros(changes.shape[1])
    for surprisal, is_changed in zip(surprisals, changes, strict=True):
        scores += surprisal * is_changed
    is_boundary = scores > math.log(2)  # A column that changes in most rows marks no boundary.
    starts = np.arange(block_rows // 2, changes.shape[1], block_rows)
    boundaries = np.array(
        [start + np.argmax(scores[start : start + block_rows]) for start in starts]
    )
    boundaries = boundaries[is_boundary[boundaries]]
    if len(boundaries) < _MIN_BLOCKS:
        boundaries = starts
    return np.searchsorted(boundaries, np.arange(columns.shape[1]))
