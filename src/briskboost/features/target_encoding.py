"""Target encoding: represent each category by its row count and its mean target.

A row's own target must not enter its features, or trees would learn from the leak. So a training
row gets the statistics of the other folds, and any other row gets those of all folds.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from briskboost.data.matrix import LazyFeatureMatrix
from briskboost.data.partitioned import PartitionedMatrix, PartitionedTable
from briskboost.data.table import Table
from briskboost.features.derived import CrossFeature
from briskboost.features.encoders import CategoricalEncoder, lookup_values
from briskboost.features.schema import AnyTable, Schema
from briskboost.utils.dtypes import Array, Floats, Integers

N_FOLDS = 5
PRIOR_ROWS = 10.0
"""The maximum weight, in rows, with which a category's mean is shrunk toward the global mean."""
_MAX_TARGET_COLUMNS = 8
_MIN_PRIOR_ROWS = 0.01
_OUTLIER_THRESHOLD, _SKEWED_FRACTION = 20.0, 0.005

_KEYS_PER_PASS = 1 << 26


def encode_class_targets(classes: Array, n_classes: int) -> Floats:
    """Return targets to average: one-hot classes, randomly projected if there are many."""
    if n_classes > _MAX_TARGET_COLUMNS:
        return np.random.default_rng(0).standard_normal((n_classes, _MAX_TARGET_COLUMNS))[classes]
    one_hot = np.eye(n_classes)
    return (one_hot[:, 1:] if n_classes == 2 else one_hot)[classes]


def project_targets(targets: Floats) -> Floats:
    """Return `targets`, randomly projected to _MAX_TARGET_COLUMNS if they have more."""
    if targets.shape[1] <= _MAX_TARGET_COLUMNS:
        return targets
    projection = np.random.default_rng(0).standard_normal((targets.shape[1], _MAX_TARGET_COLUMNS))
    return np.einsum("ij,jk->ik", targets, projection)  # BLAS would round differently by thread.


def encode_continuous_target(y: Floats) -> Floats:
    """Return scale-free targets to average. Shape (n_rows, 1), or (n_rows, 2) if `y` is skewed.

    Outliers are compressed logarithmically, which keeps their order. The mean of a skewed target
    still cannot separate its small values, so its ranks are a second column.
    """
    deviations = y - np.median(y)
    scale = np.median(np.abs(deviations[deviations != 0])) if deviations.any() else 1.0
    is_outlier = np.abs(deviations) > _OUTLIER_THRESHOLD * scale
    scaled = deviations.clip(-_OUTLIER_THRESHOLD * scale, _OUTLIER_THRESHOLD * scale) / scale
    scaled[is_outlier] *= (
        1 + np.log(np.abs(deviations[is_outlier])) - np.log(_OUTLIER_THRESHOLD * scale)
    )
    if is_outlier.mean() < _SKEWED_FRACTION:
        return scaled[:, None]
    return np.column_stack([scaled, np.sort(y).searchsorted(y) / len(scaled)])


def count_units(codes: Array, unit_ids: Integers | None, n_codes: int) -> Integers:
    """Return how many rows have each code. Rows with equal `unit_ids` count once."""
    if unit_ids is not None:
        pairs = np.sort(unit_ids * n_codes + codes)
        codes = pairs[np.append(True, pairs[1:] != pairs[:-1])] % n_codes
    return np.bincount(codes, minlength=n_codes)


@dataclass(frozen=True)
class TargetEncodingFolds:
    """The fold assignment and centered targets of the training rows."""

    fold_indices: Array
    weights: Floats
    deviations: Floats
    """Each target minus its mean, times the row's weight. Shape (n_targets, n_rows)."""
    sums_of_squares: Floats
    """Each target's weighted sum of squared deviations."""
    unit_ids: Integers | None

    @classmethod
    def from_targets(
        cls, targets: Floats, weights: Floats | None, seed: int, unit_ids: Integers | None = None
    ) -> "TargetEncodingFolds":
        """Assign a random fold to each row, and the same one to rows with equal `unit_ids`.

        `targets` has shape (n_rows, n_targets).
        """
        weights = np.ones(len(targets)) if weights is None else weights / np.median(weights)
        centered = (targets - np.average(targets, axis=0, weights=weights)).T
        deviations = np.ascontiguousarray(centered * weights)
        random = np.random.default_rng([seed, N_FOLDS])
        if unit_ids is None:
            fold_indices = random.integers(N_FOLDS, size=len(targets))
        else:
            fold_indices = (random.permutation(unit_ids.max() + 1) % N_FOLDS)[unit_ids]
        return cls(fold_indices, weights, deviations, (deviations * centered).sum(axis=1), unit_ids)

    def compute_statistics(self, codes: Array, n_codes: int) -> Array:
        """Return the statistics for each fold's rows, then for new rows.

        The shape is (1 + n_targets, N_FOLDS + 1, n_codes), and the first statistic is the count.
        For new rows, a code without training rows gets zeros.
        """
        flat_indices = self.fold_indices * n_codes + codes

        def sum_out_of_fold(values: Floats) -> Floats:
            """Return per-code sums that leave out each fold in turn, then the full sums."""
            by_fold = np.bincount(flat_indices, values, N_FOLDS * n_codes).reshape(N_FOLDS, n_codes)
            # Subtracting a fold from the total would leak its targets through rounding error.
            totals = np.zeros((N_FOLDS + 1, n_codes))
            for fold, fold_sums in enumerate(by_fold):
                totals[:fold] += fold_sums
                totals[fold + 1 :] += fold_sums
            return totals

        statistics = np.empty((1 + len(self.deviations), N_FOLDS + 1, n_codes), np.float32)
        statistics[0] = count_units(codes, self.unit_ids, n_codes)
        n_degrees_within = len(codes) - np.count_nonzero(statistics[0, N_FOLDS])
        statistics[0, :N_FOLDS] -= 1  # A new row is not in its category's count either.
        weights = sum_out_of_fold(self.weights)
        for index, deviations in enumerate(self.deviations):
            totals, sum_of_squares = sum_out_of_fold(deviations), self.sums_of_squares[index]
            explained = (totals[-1] ** 2 / np.maximum(weights[-1], 1e-300)).sum()
            prior = PRIOR_ROWS
            if 2 * n_degrees_within >= len(codes):
                within = (sum_of_squares - explained) * len(codes) / n_degrees_within
                prior = _choose_prior(within, sum_of_squares - within)
            np.divide(totals, weights + prior, out=statistics[1 + index])
        return statistics

    def expand_fold_indices(self, rows: slice | Integers, n_rows: int) -> Array:
        """Return the fold of each table row, or N_FOLDS outside the training `rows`."""
        fold_indices = np.full(n_rows, N_FOLDS, np.int8)
        fold_indices[rows] = self.fold_indices
        return fold_indices


def _choose_prior(variance_within: float, variance_between: float) -> float:
    """Shrink less if the category explains most of the target's variance.

    Otherwise the shrinkage, which varies with a category's rows, would hide the means' order.
    """
    if variance_between <= max(variance_within, 0):
        return PRIOR_ROWS
    return max(_MIN_PRIOR_ROWS, PRIOR_ROWS * variance_within / variance_between)


def fit_statistics(
    schema: Schema, table: AnyTable, rows: slice | Integers, folds: TargetEncodingFolds
) -> tuple[Schema, Any]:
    """Return a schema with the statistics of `rows`, and the out-of-fold features."""
    transformers: list[Any] = schema.transformers
    by_fold, cached_keys = {}, {}
    for index, keys in read_category_keys(schema, table):
        transformer, codes = transformers[index], keys[rows]
        if isinstance(table, Table):
            cached_keys[index] = keys
        if isinstance(transformer, CrossFeature):
            unique_keys, codes = np.unique(codes, return_inverse=True)
            transformer = CrossFeature.from_columns(
                transformer.columns, unique_keys.astype(np.int64)
            )
        by_fold[index] = folds.compute_statistics(codes, transformer.statistics.shape[1])
        # Rows whose labels were dropped share only their rarity, so they are treated as unseen.
        by_fold[index][:, :, _find_unseen_codes(schema, transformer)] = 0
        transformers[index] = replace(transformer, statistics=by_fold[index][:, N_FOLDS].copy())
    n_columns = len(schema.encoders)
    fold_indices = folds.expand_fold_indices(rows, len(table))
    schema = replace(schema, encoders=transformers[:n_columns], derived=transformers[n_columns:])
    make_matrix = functools.partial(_make_out_of_fold_features, schema, by_fold, cached_keys)
    if isinstance(table, PartitionedTable):
        return schema, PartitionedMatrix(
            table, len(schema.n_categories), make_matrix, (fold_indices,)
        )
    return schema, make_matrix(table, fold_indices)


def _find_unseen_codes(schema: Schema, transformer: CategoricalEncoder | CrossFeature) -> Integers:
    if isinstance(transformer, CategoricalEncoder):
        return np.array([len(transformer.categories)])
    n_codes = schema.get_code_counts(transformer.columns)
    digits = np.array(np.unravel_index(transformer.keys, n_codes)).T
    return np.flatnonzero((digits == np.subtract(n_codes, 2)).any(axis=1))


def read_category_keys(schema: Schema, table: AnyTable) -> Iterator[tuple[int, Array]]:
    """Yield the index of each transformer that needs statistics, and all rows' keys."""
    indices = [
        index
        for index, transformer in enumerate(schema.transformers)
        if isinstance(transformer, CrossFeature) or getattr(transformer, "needs_statistics", False)
    ]
    n_per_pass = max(1, _KEYS_PER_PASS // len(table))
    for start in range(0, len(indices), n_per_pass):
        group = indices[start : start + n_per_pass]
        read = functools.partial(_read_compact_keys, schema, group)
        partition_keys = (
            list(table.map(read)) if isinstance(table, PartitionedTable) else [read(table)]
        )
        yield from zip(group, map(np.concatenate, zip(*partition_keys, strict=True)), strict=True)


def _read_compact_keys(schema: Schema, indices: list[int], table: Table) -> list[Array]:
    columns = schema.read_columns(table)
    all_keys = (_compute_keys(schema, index, columns) for index in indices)
    return [keys.astype(np.min_scalar_type(-1 - keys.max())) for keys in all_keys]


def _make_out_of_fold_features(
    schema: Schema,
    by_fold: dict[int, Array],
    keys: dict[int, Array],
    table: Table,
    fold_indices: Array,
) -> LazyFeatureMatrix:
    """Like `Schema.transform`, but each row gets the statistics for its fold."""
    columns, transformers = schema.read_columns(table), schema.transformers
    features = schema.make_features(columns, skipped=by_fold)
    for index, statistics in by_fold.items():
        codes = keys[index] if keys else _compute_keys(schema, index, columns)
        if isinstance(transformer := transformers[index], CrossFeature):
            codes = transformer.lookup_codes(codes)
        flat_indices = fold_indices * np.int64(statistics.shape[2]) + codes
        flat_indices = flat_indices.astype(np.min_scalar_type(-statistics[0].size))
        features[index] = [
            functools.partial(lookup_values, statistic, flat_indices) for statistic in statistics
        ]
        if isinstance(transformer, CategoricalEncoder):
            frequent_tables = transformer.feature_table[len(statistics) :]
            features[index] += [
                functools.partial(lookup_values, row, codes) for row in frequent_tables
            ]
    return LazyFeatureMatrix.from_groups(features, len(table))


def _compute_keys(schema: Schema, index: int, columns: list[Any]) -> Integers:
    if index < len(schema.encoders):
        return schema.get_categorical_encoder(index).compute_codes(columns[index])
    return schema.compute_cross_keys(schema.derived[index - len(schema.encoders)].columns, columns)
