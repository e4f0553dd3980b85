"""Target leakage detection: find the columns that alone explain most of the target's variance."""

from collections.abc import Iterator

import numpy as np

from briskboost.cli.datasets import LabeledData
from briskboost.data.columns import CategoricalColumn, Column
from briskboost.data.table import Table
from briskboost.features.target_encoding import encode_class_targets
from briskboost.utils.dtypes import Floats, Integers

_MIN_EXPLAINED_VARIANCE = {"regression": 0.9, "classification": 2 / 3}
"""Lower for classes: a flag that is wrong in 1 row of 12 leaves 30% of the variance unexplained."""
_MIN_ROWS, _MAX_ROWS = 30, 10_000
_MAX_NEIGHBORS = 10
_MIN_CLASS_COUNT = 5


def detect_target_leakage(data: LabeledData, task: str) -> Iterator[str]:
    """Yield a warning message for each column that explains most of the target's variance."""
    if len(data) < _MIN_ROWS:
        return
    data = data.sample(_MAX_ROWS)
    unique_values, codes, counts = np.unique(data.y, return_inverse=True, return_counts=True)
    if len(unique_values) < 2:
        return
    if task == "classification":  # Weight classes equally, to detect leakage of a rare class.
        targets = encode_class_targets(codes, len(unique_values))
        weights = 1 / counts.clip(_MIN_CLASS_COUNT)[codes]
    else:  # Use ranks, so that outliers do not dominate.
        targets, weights = (counts.cumsum() - counts / 2)[codes, None], np.ones(len(codes))
    targets = targets - np.average(targets, axis=0, weights=weights)
    names = data.X.column_names
    for name, column in zip(names, Table(data.X).read_columns(range(len(names))), strict=True):
        order, starts, stops = _find_neighborhoods(column)
        explained = _compute_explained_variance(targets[order], weights[order], starts, stops)
        if explained >= _MIN_EXPLAINED_VARIANCE[task]:
            yield (
                f"Column {name!r} alone explains {explained:.0%} of the target. If it would not be "
                "known when a prediction is needed, exclude it with --ignore."
            )


def _find_neighborhoods(column: Column) -> tuple[Integers, Integers, Integers]:
    """Return the rows' sort order, and the start and stop in it of each sorted row's neighbors.

    The neighbors have the row's value or, if that is an infrequent number, the nearest values.
    """
    is_null = column.is_null()
    if isinstance(column, CategoricalColumn):
        values, n_neighbors = column.codes, 0
    else:
        values, n_neighbors = column.values, min(_MAX_NEIGHBORS, len(is_null) // _MIN_ROWS)
    keys = np.where(is_null, -1, np.unique(values, return_inverse=True)[1])
    order = np.argsort(keys, kind="stable")
    starts, stops = (keys[order].searchsorted(keys[order], side) for side in ("left", "right"))
    radii = np.where((stops - starts <= n_neighbors) & ~is_null[order], n_neighbors, 0)
    min_starts = np.where(is_null[order], 0, is_null.sum())  # Nulls are sorted first.
    return order, (starts - radii).clip(min_starts), (stops + radii).clip(max=len(keys))


def _compute_explained_variance(
    targets: Floats, weights: Floats, starts: Integers, stops: Integers
) -> float:
    """Return the R² of leave-one-out neighborhood means, so that a unique id explains nothing."""
    terms = weights[:, None] * np.column_stack([np.ones(len(weights)), targets])
    prefix_sums = np.vstack([np.zeros(terms.shape[1]), terms.cumsum(axis=0)])
    sums = prefix_sums[stops] - prefix_sums[starts] - terms
    has_neighbors = (stops - starts > 1)[:, None]
    means = np.divide(sums[:, 1:], sums[:, :1], np.zeros_like(targets), where=has_neighbors)
    residual_sum_squares = weights @ np.square(targets - means).sum(axis=1)
    total_sum_squares = weights @ np.square(targets).sum(axis=1)
    return float(1 - residual_sum_squares / total_sum_squares)
