"""Training and validation datasets, and the binning of streamed and distributed rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import joblib
import numpy as np

from briskboost.binning.mapper import bin_rows
from briskboost.binning.thresholds import BinThresholds, sample_rows
from briskboost.data.matrix import RowSubset
from briskboost.data.partitioned import (
    PartitionedMatrix,
    collect_features,
    make_row_mask,
    map_row_subset,
)
from briskboost.data.streams import CollectedTable
from briskboost.engines.gradients import TargetData
from briskboost.losses import Loss
from briskboost.model.ensemble import Ensemble
from briskboost.predictor.batch import predict_raw
from briskboost.utils.dtypes import Array, Floats, Integers

if TYPE_CHECKING:
    from briskboost.engines.cluster.worker import ClusterBins


@dataclass(frozen=True)
class Dataset:
    """Rows with their targets and weights."""

    rows: RowSubset
    targets: Array
    weights: Floats | None
    offset: Floats | None = None
    """Shape (n_rows, 1) or (n_rows, n_outputs)."""
    unit_ids: Integers | None = None
    """Rows with equal ids leak each other's targets: they are copies, or of one subject."""
    block_ids: Integers | None = None
    """The block of each row, if neighboring rows are dependent."""
    times: Floats | None = None
    """The time of each row, if the model will predict later rows."""
    counts: Integers | None = None
    """The number of independent observations in each row, if the table is aggregated."""

    @property
    def row_selection(self) -> slice | Integers:
        """Selects these rows from `rows.X`."""
        return slice(None) if self.rows.indices is None else self.rows.indices

    def get_table_indices(self) -> Integers:
        """Return the index of each row in the table that was passed to `fit`."""
        if isinstance(self.rows.X, CollectedTable):
            return self.rows.X.row_indices[self.row_selection]
        return np.arange(len(self.rows)) if self.rows.indices is None else self.rows.indices

    def compute_raw_offset(self, loss: Loss) -> Floats | None:
        """Return `offset` as a term of the raw predictions, or None."""
        return None if self.offset is None else loss.raw_offset(self.offset)

    def subset(self, indices: Integers) -> "Dataset":
        optional = self.weights, self.offset, self.unit_ids, self.block_ids, self.times, self.counts
        arrays: list[Any] = [None if array is None else array[indices] for array in optional]
        return Dataset(self.rows.subset(indices), self.targets[indices], *arrays)


Split = tuple[Dataset, Dataset | None]
"""Training rows, and any validation rows."""


def get_cluster(rows: RowSubset) -> Any:
    """Return the cluster that stores `rows`, or None."""
    return getattr(rows.X.table, "cluster", None) if isinstance(rows.X, PartitionedMatrix) else None


def predict_row_subset(ensemble: Ensemble, rows: RowSubset, n_threads: int) -> Floats:
    """Return the raw predictions of `rows`, which may be partitioned."""
    n_threads = 1 if get_cluster(rows) else n_threads
    return map_row_subset(partial(predict_raw, ensemble, n_threads=n_threads), rows)


def create_target_data(
    loss: Loss,
    datasets: list[Dataset],
    initial_ensemble: Ensemble,
    predict_rows: Callable[[Ensemble, RowSubset], Floats],
) -> TargetData:
    """Concatenate the targets, weights and initial raw predictions of `datasets` for an engine.

    The first dataset holds the training rows.
    """
    weights = None
    if any(dataset.weights is not None for dataset in datasets):
        weights = np.concatenate(
            [
                np.ones(len(dataset.rows)) if dataset.weights is None else dataset.weights
                for dataset in datasets
            ]
        )
    if len(datasets) > 1:
        targets = np.concatenate([dataset.targets for dataset in datasets])
    else:
        targets = np.ascontiguousarray(datasets[0].targets)
    if initial_ensemble.n_rounds:
        predictions = [predict_rows(initial_ensemble, dataset.rows) for dataset in datasets]
        raw_predictions = np.concatenate(predictions).T
    else:
        shape = initial_ensemble.n_outputs, len(targets)
        raw_predictions = np.broadcast_to(initial_ensemble.baseline_prediction[:, None], shape)
    if datasets[0].offset is not None:
        offsets = np.concatenate([dataset.compute_raw_offset(loss) for dataset in datasets])
        raw_predictions = raw_predictions + offsets.T
    return TargetData(len(datasets[0].rows), targets, weights, raw_predictions)


def collect_threshold_sample(rows: RowSubset, max_bins: int) -> RowSubset:
    """Return `rows` in a form that `find_bin_thresholds` can read.

    If they are partitioned, the rows that it samples are collected in one pass.
    """
    if not isinstance(rows.X, PartitionedMatrix):
        return rows
    selection = sample_rows(len(rows), max_bins)
    indices = np.arange(len(rows)) if isinstance(selection, slice) else selection
    values = collect_features(rows.subset(indices))
    return RowSubset(_SampledMatrix((len(rows), values.shape[1]), indices, values))


@dataclass(frozen=True)
class _SampledMatrix:
    """A matrix of `shape`, of which only the rows at `row_indices` are stored and readable."""

    shape: tuple[int, int]
    row_indices: Integers
    values: Array

    def __getitem__(self, key: tuple[slice | Integers, slice]) -> Array:
        rows, columns = key
        rows = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        sample_indices = self.row_indices.searchsorted(rows)
        assert (self.row_indices[sample_indices] == rows).all()
        return self.values[sample_indices, columns]


def bin_stream(subsets: list[RowSubset], thresholds: BinThresholds, n_threads: int) -> Array:
    """Return the result of `bin_rows`, with one partition of the table in memory at a time."""
    write_offsets = np.cumsum([0, *map(len, subsets)])
    bins: Array = np.empty((thresholds.n_features, write_offsets[-1]), thresholds.bin_dtype)
    for X, selections in _group_by_matrix(subsets):
        task = X.make_task(partial(_bin_subsets, thresholds, n_threads), selections)
        for blocks in X.table.map(*task):
            for index, block in enumerate(blocks):
                start, n_rows = write_offsets[index], block.shape[1]
                bins[:, start : start + n_rows] = block
                write_offsets[index] += n_rows
        write_offsets = write_offsets[len(selections) :]
    return bins


def bin_on_cluster(
    subsets: list[RowSubset], thresholds: BinThresholds, n_threads: int
) -> "ClusterBins":
    """Bin each partition on the worker that stores it, and then release the partition."""
    from briskboost.engines.cluster.worker import BinnedPartition, ClusterBins

    cluster, partitions = get_cluster(subsets[0]), []
    for X, selections in _group_by_matrix(subsets):
        table: Any = X.table
        function, *row_arrays = X.make_task(partial(_bin_subsets, thresholds, 1), selections)
        futures = table.submit(table.wrap_table_function(function), *row_arrays)
        table.release_partitions()
        for subset_index, row_indices in enumerate(selections):
            row_counts = table.count_rows(make_row_mask(row_indices, len(table)))
            partitions += [
                BinnedPartition(future, subset_index, n_rows)
                for future, n_rows in zip(futures, row_counts, strict=True)
            ]
    return ClusterBins(cluster, partitions)


def _group_by_matrix(
    subsets: list[RowSubset],
) -> Iterator[tuple[PartitionedMatrix, list[Integers | None]]]:
    """Yield each matrix with its subsets' indices, so that one pass bins the holdout rows too."""
    for _, group in groupby(subsets, lambda subset: id(subset.X)):
        matrix_subsets = list(group)
        yield matrix_subsets[0].X, [subset.indices for subset in matrix_subsets]


def _bin_subsets(thresholds: BinThresholds, n_threads: int, *subsets: RowSubset) -> list[Any]:
    return [bin_rows([subset], thresholds, n_threads) for subset in subsets]


def release_cluster_bins(bins: Any) -> None:
    """Free the workers' memory if `bins` is a `ClusterBins`."""
    if hasattr(bins, "partitions"):
        bins.cluster.release({partition.future for partition in bins.partitions})


def compute_bins_digest(bins: Any) -> Any:
    """Return a hash of `bins`, or a hash of each partition if it is a `ClusterBins`."""
    if not hasattr(bins, "partitions"):
        return joblib.hash(bins)
    futures = dict.fromkeys(partition.future for partition in bins.partitions)
    return bins.cluster.gather([bins.cluster.submit(joblib.hash, future) for future in futures])
