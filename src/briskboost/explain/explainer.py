"""Compute SHAP values in batches of rows, and attribute them to input columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import issparse

from briskboost.data.matrix import RowSubset
from briskboost.explain.preprocessing import build_shap_tables
from briskboost.explain.tree_shap import ShapBuffers, compute_contributions
from briskboost.features.derived import ArithmeticFeature
from briskboost.features.schema import Schema
from briskboost.jit.simd import N_LANES
from briskboost.model.ensemble import Ensemble
from briskboost.predictor.dispatch import get_predictor_cache
from briskboost.utils.dtypes import Array, Floats, allocate_aligned_int64
from briskboost.utils.parallel import get_thread_count, thread_map

_MAX_BLOCK_ROWS = 128
_MIN_PARALLEL_COST = 1 << 19  # Rows times splits: about a millisecond.
# A batch of rows is one task. These limits bound its memory and the latency of Ctrl-C.
_MAX_BATCH_COST = 1 << 24
_MAX_BATCH_FLOATS = 1 << 19
_MAX_BLOCK_FLOATS = 1 << 22


class Explainer:
    """Computes the SHAP values of one ensemble.

    The players of the Shapley game are feature groups: all features of one column, one arithmetic
    feature, or all features of one category cross.
    """

    def __init__(self, ensemble: Ensemble, schema: Schema) -> None:
        self.ensemble, self.schema = ensemble, schema
        used_features, feature_to_source = ensemble.find_used_features(), schema.transformer_indices
        groups, used_groups = np.unique(feature_to_source[used_features], return_inverse=True)
        sources, first_features = schema.transformers, feature_to_source.searchsorted(groups)
        self._groups = [schema.feature_columns[i] for i in first_features.tolist()]
        self._derived: list[Any] = [
            sources[i] for i in groups[groups >= len(schema.encoders)].tolist()
        ]
        operands = [
            column
            for feature in self._derived
            if isinstance(feature, ArithmeticFeature)
            for column in feature.columns
        ]
        self._features = np.union1d(used_features, feature_to_source.searchsorted(operands))
        feature_to_index, feature_to_group = np.zeros((2, len(feature_to_source)), np.int64)
        feature_to_index[self._features] = np.arange(len(self._features))
        feature_to_group[used_features] = used_groups
        self._operand_indices = {
            column: feature_to_index[feature_to_source.searchsorted(column)] for column in operands
        }
        self.tables, self.expected_value = build_shap_tables(
            ensemble, feature_to_group, feature_to_index
        )
        self._n_points = min(N_LANES, int(np.diff(self.tables.quadrature_ranges).max(initial=0)))
        self._trees = get_predictor_cache(ensemble).ensemble_view
        self._buffer_pool: dict[int, ShapBuffers] = {}
        """Buffers for small batches, by `n_partners`. Allocation costs as much as ten trees."""
        self._columns = np.unique([column for group in self._groups for column in group])
        self._columns = self._columns.astype(np.intp)
        self._group_columns = [self._columns.searchsorted(group) for group in self._groups]
        self._direct_columns = self._columns.searchsorted(groups[groups < len(schema.encoders)])

    def explain(
        self,
        rows: RowSubset,
        interactions: bool,
        column_positions: Sequence[int],
        n_columns: int,
        n_jobs: int | None,
    ) -> Floats:
        """Return SHAP values of shape (n_rows, n_columns, n_outputs).

        With `interactions`, the shape is (n_rows, n_columns, n_columns, n_outputs).
        `column_positions` gives the index in the result of each of the schema's columns.
        """
        n_axes = 2 if interactions else 1
        n_groups, n_outputs = len(self._groups), self.ensemble.n_outputs
        result = np.zeros((len(rows), *[n_columns] * n_axes, n_outputs))
        if not (n_groups and len(rows)):
            return result
        shape, used_features = (*[n_groups] * n_axes, n_outputs), self._features
        columns = self._columns
        if not isinstance(column_positions, range):
            columns = np.take(column_positions, columns)
        targets = (columns[:, None], columns) if interactions else (columns,)

        def explain_batch(row_slice: slice, features: Array, block_rows: int) -> None:
            contributions = self._compute_contributions(features, shape, block_rows)
            fractions = self._compute_fractions(features)
            distribute = self._distribute_interactions if interactions else self._distribute_values
            by_column = distribute(contributions, fractions)
            result[row_slice, *targets] = by_column.transpose(-1, *range(n_axes + 1))

        if len(rows) <= N_LANES and type(rows.X) is np.ndarray:
            explain_batch(slice(None), rows.take(slice(None)).take(used_features, axis=1), N_LANES)
            return result
        if issparse(rows.X):  # Batches are made dense, so keep only the columns that trees read.
            rows, used_features = (
                RowSubset(rows.X[:, used_features], rows.indices),
                np.arange(len(used_features)),
            )
        cost = len(rows) * len(self.tables.splits) * self._trees.leaf_width
        is_parallel = len(rows) > N_LANES and cost > _MIN_PARALLEL_COST
        n_threads = get_thread_count(n_jobs) if is_parallel else 1
        block_rows, batch_rows = self._choose_batch_size(rows, math.prod(shape), n_threads)

        def read_batch(start: int) -> None:
            row_slice = slice(start, start + batch_rows)
            features = rows.take(row_slice)
            if issparse(features):
                features = features.toarray()
            explain_batch(row_slice, features[:, used_features], block_rows)

        thread_map(read_batch, range(0, len(rows), batch_rows), n_threads)
        return result

    def _choose_batch_size(
        self, rows: RowSubset, n_contributions: int, n_threads: int
    ) -> tuple[int, int]:
        """Return the rows in a block and in a batch. Neither affects the results."""
        row_floats, leaf_width = n_contributions + rows.X.shape[1], self._trees.leaf_width
        buffer_floats = 2 * self.tables.n_depths * (leaf_width + 1) * self._n_points
        max_block_rows = max(
            1, min(_MAX_BLOCK_ROWS, _MAX_BLOCK_FLOATS // (row_floats + buffer_floats))
        )
        thread_rows = math.ceil(len(rows) / n_threads)
        n_blocks = math.ceil(thread_rows / max_block_rows)
        block_rows = N_LANES * math.ceil(thread_rows / n_blocks / N_LANES)
        row_cost = len(self.tables.splits) * leaf_width
        batch_rows = max(
            1, min(thread_rows, _MAX_BATCH_FLOATS // row_floats, _MAX_BATCH_COST // row_cost)
        )
        return block_rows, block_rows * math.ceil(batch_rows / block_rows)

    def _compute_contributions(
        self, features: Array, shape: tuple[int, ...], block_rows: int
    ) -> Floats:
        """Return the contributions of the feature groups, of shape (*shape, n_rows)."""
        n_blocks, trees, tables = math.ceil(len(features) / block_rows), self._trees, self.tables
        padded = np.zeros((n_blocks * block_rows, features.shape[1]))
        padded[: len(features)] = features
        blocks = padded.reshape(n_blocks, block_rows, -1).swapaxes(1, 2).copy()
        contributions = allocate_aligned_int64(n_blocks * math.prod(shape) * block_rows).view(
            np.float64
        )
        n_partners = math.prod(shape[1:-1])
        buffers = self._buffer_pool.pop(n_partners, None) if block_rows == N_LANES else None
        buffers = buffers or ShapBuffers.allocate(
            tables.n_depths, block_rows, self._n_points, trees.leaf_width, n_partners
        )
        compute_contributions(trees, tables, buffers, blocks, contributions)
        if block_rows == N_LANES:
            self._buffer_pool[n_partners] = buffers
        by_row = contributions.reshape(n_blocks, -1, block_rows).swapaxes(0, 1).reshape(*shape, -1)
        return by_row[..., : len(features)]

    def _compute_fractions(self, features: Array) -> list[Sequence[Floats | float]]:
        """Return, for each derived group, each column's fraction of its contribution by row."""
        fractions: list[Sequence[Floats | float]] = []
        for feature in self._derived:
            if isinstance(feature, ArithmeticFeature):
                indices = [self._operand_indices[column] for column in feature.columns]
                first_fraction = feature.compute_first_fraction(
                    *features[:, indices].T.astype(np.float64)
                )
                fractions.append([first_fraction, 1 - first_fraction])
            else:
                fractions.append([1 / len(feature.columns)] * len(feature.columns))
        return fractions

    def _distribute_values(
        self, by_group: Floats, fractions: list[Sequence[Floats | float]]
    ) -> Floats:
        """Divide each group's value among its columns, along the first axis."""
        if not self._derived:
            return by_group
        n_direct = len(self._groups) - len(self._derived)
        by_column = np.zeros((len(self._columns), *by_group.shape[1:]))
        by_column[self._direct_columns] = by_group[:n_direct]
        for group, group_fractions in enumerate(fractions, n_direct):
            for index, fraction in zip(self._group_columns[group], group_fractions, strict=True):
                by_column[index] += fraction * by_group[group]
        return by_column

    def _distribute_interactions(
        self, contributions: Floats, fractions: list[Sequence[Floats | float]]
    ) -> Floats:
        """Symmetrize and distribute. The diagonal is the SHAP value minus all interactions."""
        diagonal = np.diag_indices(len(contributions))
        pairs = (contributions + contributions.swapaxes(0, 1)) / 2
        pairs[diagonal] = 0
        pairs[diagonal] = contributions[diagonal] - sum(pairs)
        return self._distribute_values(
            self._distribute_values(pairs, fractions).swapaxes(0, 1), fractions
        )
