"""Fit bin thresholds to a feature matrix, and map its values to bin indices.

A sparse matrix gets the same thresholds and bins as its dense form, without being densified.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array, issparse

from briskboost.binning.thresholds import (
    BinThresholds,
    SortedColumns,
    find_thresholds,
    sample_rows,
    search_bins,
)
from briskboost.data.matrix import RowSubset, StridedMatrix
from briskboost.jit.decorators import kernel
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Floats, Integers
from briskboost.utils.parallel import make_even_slices, thread_map

_VALUES_PER_BINNING_TASK = 1 << 19
_VALUES_PER_SORT_TASK = 1 << 16
_MIN_COLUMNS_PER_SORT_TASK = 8
_BLOCK_ROWS = 256
_MAX_SPARSE_DENSITY = 0.1  # The fraction of nonzero values.
_MIN_SPARSE_BINS = 16


@dataclass(frozen=True)
class BinLimits:
    """The parameters that limit the number of bins of each feature."""

    max_bins: int
    min_samples_leaf: int = 1
    n_categories: Integers | None = None
    """The number of categories of each feature, or 0 for a numeric feature."""

    def compute_max_bins(self, n_nonzero: Integers, n_sampled: int, n_rows: int) -> Integers:
        """Return each column's bin limit, from its nonzero count in `n_sampled` of `n_rows`."""
        # A wide, sparse table would otherwise have as many bins as values. Bins much smaller
        # than a leaf cost time and add little accuracy.
        n_values = n_nonzero * n_rows // n_sampled
        n_bins = np.maximum(2 * n_values // self.min_samples_leaf + 1, _MIN_SPARSE_BINS)
        n_bins[n_nonzero > _MAX_SPARSE_DENSITY * n_sampled] = self.max_bins
        return np.minimum(n_bins, self.max_bins)


@dataclass(frozen=True)
class SparseBins:
    """The bin indices of a sparse matrix."""

    stored: Any
    """A CSC array of the stored values' bins. Shape (n_rows, n_features)."""
    zero_bins: Integers
    """For each feature, the bin that contains zero."""

    @property
    def nbytes(self) -> int:
        return self.stored.data.nbytes + self.stored.indices.nbytes


def find_bin_thresholds(
    rows: RowSubset, weights: Floats | None, limits: BinLimits, n_threads: int
) -> BinThresholds:
    """Compute the thresholds of every feature from a sample of `rows`."""
    sample = sample_rows(len(rows), limits.max_bins)
    n_sampled = len(rows) if isinstance(sample, slice) else len(sample)
    weights = None if weights is None else weights[sample]

    def fit_sorted(columns: SortedColumns) -> list[Floats | None]:
        max_bins = limits.compute_max_bins(columns.n_nonzero, n_sampled, len(rows))
        return find_thresholds(columns, max_bins)

    def fit_dense(columns: slice) -> list[Floats | None]:
        return fit_sorted(SortedColumns.from_dense(rows.take(sample, columns), weights))

    if issparse(rows.X):
        by_feature = fit_sorted(_sort_sparse_columns(rows.take(sample), weights))
    else:
        task_columns = max(_MIN_COLUMNS_PER_SORT_TASK, _VALUES_PER_SORT_TASK // n_sampled)
        tasks = make_even_slices(rows.X.shape[1], task_columns, n_threads)
        results = thread_map(fit_dense, tasks, n_threads)
        by_feature = [thresholds for result in results for thresholds in result]
    return BinThresholds.from_features(by_feature, limits.n_categories)


def _sort_sparse_columns(matrix: Any, weights: Floats | None) -> SortedColumns:
    """Sort each column. Its zeros become one entry with their total weight."""
    columns = matrix.tocsc(copy=True)
    columns.eliminate_zeros()
    n_rows, n_columns = columns.shape
    n_nonzero = np.diff(columns.indptr)
    weights = np.ones(n_rows) if weights is None else weights
    stored_weights = weights[columns.indices]
    column_indices = np.repeat(np.arange(n_columns), n_nonzero)
    nonzero_weights = np.bincount(column_indices, stored_weights, n_columns)
    zero_weights = np.maximum(weights.sum() - nonzero_weights, 0)
    has_zeros = n_nonzero < n_rows
    zero_positions = columns.indptr[:-1][has_zeros]
    values = np.insert(columns.data, zero_positions, 0)
    weights = np.insert(stored_weights, zero_positions, zero_weights[has_zeros])
    offsets = np.append(0, np.cumsum(n_nonzero + has_zeros))
    order = _argsort_columns(values, offsets)
    return SortedColumns(values[order], weights[order], offsets, n_nonzero.astype(np.int64))


def _argsort_columns(values: Array, offsets: Integers) -> Integers:
    """Argsort each column. There may be millions, so those of equal length share one call."""
    order, lengths = np.arange(len(values)), np.diff(offsets)
    by_length = lengths.argsort(kind="stable")
    for columns in np.split(by_length, np.flatnonzero(np.diff(lengths[by_length])) + 1):
        starts = offsets[columns, None]
        indices = starts + np.arange(lengths[columns[0]])
        order[indices] = starts + values[indices].argsort()
    return order


def bin_rows(
    subsets: list[RowSubset], bin_thresholds: BinThresholds, n_threads: int
) -> Array | SparseBins:
    """Return the bins of the concatenated `subsets`. Dense bins have shape (n_features, n_rows)."""
    X = subsets[0].X
    if issparse(X) and X.nnz < _MAX_SPARSE_DENSITY * X.shape[0] * X.shape[1]:
        return _bin_sparse([csr_array(rows.take(slice(None))) for rows in subsets], bin_thresholds)
    row_offsets = np.cumsum([0, *map(len, subsets)])
    n_rows, n_features = row_offsets[-1], bin_thresholds.n_features
    bins: Array = np.empty((n_features, n_rows), bin_thresholds.bin_dtype)
    task_rows = max(_BLOCK_ROWS, _VALUES_PER_BINNING_TASK // n_features)

    def run_task(task: tuple[int, slice]) -> None:
        index, row_slice = task
        block = StridedMatrix.from_array(subsets[index].take(row_slice))
        output = _BinningOutput(
            bins,
            n_rows,
            row_start=row_offsets[index] + row_slice.start,
            value_buffer=np.empty(_BLOCK_ROWS),
            search_buffer=np.empty(_BLOCK_ROWS, np.int64),
        )
        _bin_block(block, bin_thresholds, output)

    tasks = [
        (index, row_slice)
        for index, rows in enumerate(subsets)
        for row_slice in make_even_slices(len(rows), task_rows, n_threads)
    ]
    thread_map(run_task, tasks, n_threads)
    return bins


@dataclass(frozen=True)
class _BinningOutput(Struct):
    bins: Array
    n_rows: int
    row_start: int
    value_buffer: Floats
    search_buffer: Integers


@kernel
def _bin_block(block: StridedMatrix, bin_thresholds: BinThresholds, output: _BinningOutput) -> None:
    offsets = bin_thresholds.bin_offsets
    for start in range(0, block.n_rows, _BLOCK_ROWS):
        values = output.value_buffer[: block.n_rows - start]
        for feature in range(len(offsets) - 1):
            column = block.values[start * block.row_stride + feature * block.column_stride :]
            for i in range(len(values)):
                values[i] = column[i * block.row_stride]
            thresholds = bin_thresholds.thresholds[offsets[feature] : offsets[feature + 1]]
            bins = output.bins[feature * output.n_rows + output.row_start + start :]
            search_bins(values, thresholds, output.search_buffer, bins)


def _bin_sparse(matrices: list[Any], bin_thresholds: BinThresholds) -> SparseBins:
    stacked = matrices[0] if len(matrices) == 1 else scipy.sparse.vstack(matrices, format="csr")
    csc = scipy.sparse.csc_array(stacked)
    columns = _CscColumns(
        csc.data,
        offsets=csc.indptr.astype(np.int64),
        bins=np.empty(csc.nnz, bin_thresholds.bin_dtype),
        zero_bins=np.empty(bin_thresholds.n_features, np.int64),
        zero=np.zeros(1),
        search_buffer=np.empty(_BLOCK_ROWS, np.int64),
    )
    _bin_csc_columns(columns, bin_thresholds)
    stored = scipy.sparse.csc_array((columns.bins, csc.indices, csc.indptr), csc.shape)
    return SparseBins(stored, columns.zero_bins)


@dataclass(frozen=True)
class _CscColumns(Struct):
    values: Array
    offsets: Integers
    bins: Array
    zero_bins: Integers
    zero: Floats
    search_buffer: Integers


@kernel
def _bin_csc_columns(columns: _CscColumns, bin_thresholds: BinThresholds) -> None:
    offsets, scratch = bin_thresholds.bin_offsets, columns.search_buffer
    for feature in range(len(columns.zero_bins)):
        thresholds = bin_thresholds.thresholds[offsets[feature] : offsets[feature + 1]]
        search_bins(columns.zero, thresholds, scratch, columns.zero_bins[feature:])
        stop = columns.offsets[feature + 1]
        for start in range(columns.offsets[feature], stop, len(scratch)):
            values = columns.values[start:stop][: len(scratch)]
            search_bins(values, thresholds, scratch, columns.bins[start:])
