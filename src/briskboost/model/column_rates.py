"""Measure how often each column of the training rows is null or has an unseen category."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from briskboost.data.columns import CategoricalColumn, NumericColumn
from briskboost.data.matrix import RowSubset
from briskboost.data.partitioned import PartitionedTable, make_row_mask
from briskboost.data.table import Table
from briskboost.features.encoders import CategoricalEncoder, get_field_values
from briskboost.features.schema import Schema
from briskboost.model.ensemble import Ensemble
from briskboost.utils.dtypes import Array, Floats, Integers

SAMPLE_ROW_COUNT = 1024
_GOLDEN_RATIO = (1 + 5**0.5) / 2
# Unlike a fixed stride, this low-discrepancy sequence does not alias with periodic rows.
_SAMPLE_FRACTIONS = np.arange(SAMPLE_ROW_COUNT) * _GOLDEN_RATIO % 1


@dataclass(frozen=True)
class ColumnRates:
    """The baseline that batches are compared with. It holds no values from the table."""

    columns: Integers
    """The indices of the columns to check."""
    null_rates: Floats
    unseen_rates: Floats
    """The expected fraction of unseen categories among new rows of the training distribution."""
    is_strict: bool
    """Whether `on_unseen="warn"`. If so, a null rate is 0 only if no training row was null."""

    __getstate__ = get_field_values

    def __post_init__(self) -> None:
        if self.columns.ndim != 1 or self.columns.dtype != np.int64:
            raise ValueError("ColumnRates.columns must be a 1-D int64 array")
        for rates in (self.null_rates, self.unseen_rates):
            if rates.shape != self.columns.shape or not ((rates >= 0) & (rates <= 1)).all():
                raise ValueError("ColumnRates must have one rate in [0, 1] for each column")


class TrainingProfile:
    """Null and category counts. They are read before training, which releases Dask partitions."""

    def __init__(self, schema: Schema, rows: RowSubset, is_strict: bool) -> None:
        table, self._row_count, self._is_strict = rows.X, len(rows), is_strict
        sampled = rows.indices
        if not is_strict and len(rows) > SAMPLE_ROW_COUNT:
            sampled = rows.subset(np.unique(sample_row_indices(len(rows)))).indices
        encoders = () if schema.is_identity else schema.encoders
        self._encoders = {
            index: encoder
            for index, encoder in enumerate(encoders)
            if isinstance(encoder, CategoricalEncoder) and encoder.needs_statistics
        }
        count_partition = partial(_count_partition, schema, list(self._encoders))
        if isinstance(table, PartitionedTable):
            masks = (make_row_mask(indices, len(table)) for indices in (sampled, rows.indices))
            results = table.map(count_partition, *masks)
        else:
            results = iter([count_partition(table, sampled, rows.indices)])
        self._null_rates = np.zeros(len(schema.encoders))
        self._code_counts = {
            index: np.zeros(encoder.n_codes) for index, encoder in self._encoders.items()
        }
        for null_counts, code_counts in results:
            self._null_rates += null_counts
            for index, (codes, counts) in code_counts.items():
                np.add.at(self._code_counts[index], codes, counts)
        self._null_rates /= len(table if sampled is None else sampled)

    def compute_rates(self, schema: Schema, ensemble: Ensemble) -> ColumnRates:
        """Return the rates under the fitted `schema`, for the columns that `ensemble` reads."""
        columns = np.arange(len(schema.encoders), dtype=np.int64)
        if not self._is_strict:
            columns = schema.find_columns(ensemble.find_used_features())
        unseen_rates = np.zeros(len(schema.encoders))
        for index in self._encoders.keys() & set(columns.tolist()):
            if isinstance(encoder := schema.encoders[index], CategoricalEncoder):
                unseen_rates[index] = self._estimate_unseen_rate(index, encoder)
        return ColumnRates(
            columns, self._null_rates[columns], unseen_rates[columns], self._is_strict
        )

    def _estimate_unseen_rate(self, index: int, fitted: CategoricalEncoder) -> float:
        """Return the leave-one-out estimate of the fraction of rows with an unseen category."""
        labels, counts = self._encoders[index].categories, self._code_counts[index]
        codes = fitted.compute_codes(CategoricalColumn(np.arange(len(labels)), labels))
        label_counts, unseen_count = counts[: len(labels)], counts[len(labels)]
        # Without one of its two rows, a label would have one row and would not be stored.
        is_unseen = (codes == len(fitted.categories)) | (label_counts <= 2)
        return (unseen_count + label_counts[is_unseen].sum()) / self._row_count


def sample_row_indices(row_count: int, sample_size: int = SAMPLE_ROW_COUNT) -> Integers:
    """Return `sample_size` evenly distributed row indices, or all if there are no more."""
    if row_count <= sample_size:
        return np.arange(row_count)
    return (_SAMPLE_FRACTIONS[:sample_size] * row_count).astype(np.int64)


def select_rows(column: Any, rows: Array | slice) -> Any:
    """Return `rows` of a typed column."""
    if isinstance(column, CategoricalColumn):
        return replace(column, codes=column.codes[rows])
    if isinstance(column, NumericColumn) and column.null_mask is not None:
        return replace(column, values=column.values[rows], null_mask=column.null_mask[rows])
    return replace(column, values=column.values[rows])


def locate_columns(schema: Schema, table: Table) -> Integers:
    """Return the index in `table` of each column of `schema`."""
    positions = schema.locate_columns(table)
    # Converting a range element by element is slow for a wide sparse matrix.
    return np.arange(len(positions)) if isinstance(positions, range) else np.array(positions)


def count_nulls(table: Table, positions: Array, rows: Array | slice) -> Integers:
    """Return the number of nulls in `rows` for each column of `table` in `positions`."""
    if table.float_matrix is None:
        columns = table.read_columns(positions.tolist())
        return np.array(
            [np.count_nonzero(select_rows(column, rows).is_null()) for column in columns]
        )
    block = table.float_matrix[rows]
    if issparse(block):
        return np.bincount(block.indices[np.isnan(block.data)], minlength=table.shape[1])[positions]
    return np.isnan(block).sum(axis=0)[positions]


def _count_partition(
    schema: Schema,
    categorical_columns: list[int],
    table: Table,
    sampled: Array | None,
    rows: Array | None,
) -> tuple[Integers, dict[int, tuple[Integers, Integers]]]:
    """Return the null counts of `sampled`, and each categorical column's counts in `rows`."""
    positions, code_counts = locate_columns(schema, table), {}
    columns = schema.read_columns(table) if categorical_columns else []
    for index in categorical_columns:
        labels, codes = schema.get_categorical_encoder(index).map_codes(columns[index])
        label_codes = labels.codes if rows is None else labels.codes[rows]
        counts = np.bincount(label_codes[label_codes >= 0], minlength=len(labels.categories))
        code_counts[index] = codes[: len(counts)], counts
    return count_nulls(table, positions, slice(None) if sampled is None else sampled), code_counts
