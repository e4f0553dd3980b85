"""The CUDA engine. Each batch of split tasks takes four launches and one synchronization."""

from collections.abc import Callable
from typing import Any

import numpy as np

from briskboost.binning.thresholds import BinThresholds
from briskboost.engines.base import Engine
from briskboost.engines.cuda import (
    categorical,
    device,
    gradients,
    histogram,
    leaves,
    partition,
    splitter,
)
from briskboost.engines.cuda.device import (
    allocate,
    copy_from_device,
    copy_to_device,
    create_launcher,
    get_block_size,
    upload,
    xp,
)
from briskboost.engines.cuda.reduce import MAX_BLOCK_SIZE, REDUCE_BYTES
from briskboost.engines.cuda.scheduler import (
    NODE_RANGE,
    ChunkScheduler,
    record_final_splits,
    schedule_jobs,
)
from briskboost.engines.cuda.workspace import JOB, N_PARTIAL_RESULTS, DeviceDataset, DeviceWorkspace
from briskboost.engines.gradients import QUANTILE_TOLERANCE, LossContext, SamplingRates, TargetData
from briskboost.engines.protocol import (
    PARTITION_TASK,
    SPLIT_INFO,
    SPLIT_TASK,
    BufferSizes,
    SplitBatch,
    SplitParams,
)
from briskboost.jit.decorators import bind_arguments
from briskboost.jit.math import HASH_RANGE
from briskboost.jit.structs import Struct
from briskboost.losses import PointwiseLoss
from briskboost.utils.dtypes import Array, Floats

_SPECULATIVE_VALUES = 20_000_000  # `speculative_rows` times the number of features.
_WORDS_CLEARED_PER_BLOCK, _MAX_BLOCKS_PER_SLOT = 4096, 64
# Features per block of `evaluate_features`. The smaller spreads a small batch over the whole GPU.
_FEATURE_GROUP_SIZES = 8, 32


class CudaEngine(Engine):
    """Trains on the current GPU. `bins` is the result of `cuda.binning.bin_rows`."""

    def __init__(
        self,
        bins: Array,
        bin_thresholds: BinThresholds,
        targets: TargetData,
        loss: PointwiseLoss,
        split_params: SplitParams,
    ) -> None:
        super().__init__(bin_thresholds, targets, loss, split_params)
        self._bins = bins
        self._loss_context = LossContext.from_loss(loss, targets, upload)
        self._total_weights = targets.total_weights
        self._slot_size = 2 * self.max_feature_bins * bin_thresholds.n_features
        self.max_histogram_slots = device.get_free_bytes() // 4 // (8 * self._slot_size)
        self._has_categorical = bool(bin_thresholds.is_categorical.any())
        self._n_multiprocessors = device.get_attribute("MultiProcessorCount", 2)
        self.speculative_rows = _SPECULATIVE_VALUES // bin_thresholds.n_features
        self._n_blocks = device.get_grid_size(len(bins))
        self._uses_feature_mask = False

    def allocate_buffers(self, buffer_sizes: BufferSizes) -> None:
        n_nodes = buffer_sizes.n_nodes
        self._dataset = self._allocate_dataset(n_nodes)
        self.workspace = self._allocate_workspace(buffer_sizes)
        self._scheduler = ChunkScheduler(
            n_training_rows=self.n_training_rows,
            chunks_per_wave=-(-self._n_multiprocessors // self.workspace.n_tiles),
            first_scratch_slot=buffer_sizes.n_slots,
            bin_offsets=self.bin_thresholds.bin_offsets,
            feature_bits=self._dataset.feature_bits,
            node_ranges=np.zeros(n_nodes, NODE_RANGE),
            packed_splits=np.zeros(n_nodes, np.int64),
            partition_tasks=np.zeros(n_nodes, PARTITION_TASK),
            jobs=np.zeros(n_nodes + buffer_sizes.n_split_tasks, JOB),
        )
        self._schedule_jobs = bind_arguments(schedule_jobs, self._scheduler)
        self._create_row_launchers(n_nodes)
        self._create_batch_launchers()

    def _allocate_dataset(self, n_nodes: int) -> DeviceDataset:
        n_training_rows, n_features = self.n_training_rows, self.bin_thresholds.n_features
        n_rows, row_stride = self._bins.shape
        host_view, device_view = device.allocate_mapped(
            N_PARTIAL_RESULTS * self._n_blocks, np.float64
        )
        self._partial_results = host_view.reshape(N_PARTIAL_RESULTS, -1)
        self._partial_results[:] = 0
        gradient_pairs = allocate(2 * n_training_rows, np.float32)
        training_bins = self._bins[:n_training_rows, :n_features]
        return DeviceDataset(
            n_training_rows=n_training_rows,
            n_rows=n_rows,
            bins=self._bins.ravel(),
            row_stride=row_stride,
            bins_by_feature=xp.ascontiguousarray(training_bins.T).ravel(),
            bin_offsets=upload(self.bin_thresholds.bin_offsets),
            gradient_pairs=gradient_pairs,
            gradient_pairs_int64=gradient_pairs.view(np.int64),
            sample_threshold=self._sample_threshold,
            sample_by_gradient=self._by_gradient,
            row_indices=allocate(2 * n_training_rows, np.uint32),
            n_sampled=allocate(1, np.int32),
            feature_bits=n_features.bit_length(),
            packed_splits=allocate(n_nodes, np.int64),
            partition_tasks=allocate(n_nodes, PARTITION_TASK),
            leaf_indices=allocate(n_rows, np.int32),
            leaf_sums=allocate(2 * n_nodes, np.int64),
            leaf_values=allocate(n_nodes, np.float64),
            partial_results=device_view,
        )

    def _allocate_workspace(self, buffer_sizes: BufferSizes) -> DeviceWorkspace:
        n_features, n_split_tasks = self.bin_thresholds.n_features, buffer_sizes.n_split_tasks
        shared_bytes = device.get_attribute("MaxSharedMemoryPerBlockOptin", 1 << 16)
        max_tile_words = shared_bytes // (histogram.ENTRY_BYTES * self.max_feature_bins * 8)
        tile_words = min(histogram.FULL_TILE_WORDS, 1 << (max_tile_words.bit_length() - 1))
        n_result_words = n_split_tasks * splitter.SPLIT_INFO_WORDS
        self._results, device_results = device.allocate_mapped(n_result_words, np.int64)
        # A result with no split leaves its other fields unchanged, and they must be in range.
        candidates = xp.zeros(
            (n_split_tasks + 1) * n_features * splitter.SPLIT_INFO_WORDS, np.int64
        )
        n_sort_states = n_features if self._has_categorical else 0
        n_slots = buffer_sizes.n_slots + n_split_tasks
        return DeviceWorkspace(
            self.score_split,
            params=upload(self.params),
            features=upload(self.features),
            max_feature_bins=self.max_feature_bins,
            bins_int64=self._bins.ravel().view(np.int64),
            tile_words=tile_words,
            has_full_tiles=tile_words == histogram.FULL_TILE_WORDS,
            n_tiles=-(-n_features // (8 * tile_words)),
            jobs=allocate(buffer_sizes.n_nodes + n_split_tasks, JOB),
            partition_tasks=allocate(buffer_sizes.n_nodes, PARTITION_TASK),
            partition_counters=xp.zeros(2 * n_split_tasks, np.int32),
            split_tasks=allocate(n_split_tasks, SPLIT_TASK),
            feature_mask=xp.ones(n_split_tasks * n_features, np.uint8),
            histogram_pool=allocate(n_slots * self._slot_size, np.int64),
            categorical_features=upload(np.flatnonzero(self.bin_thresholds.is_categorical)),
            sort_states=allocate(n_sort_states * categorical.SORT_STATE_SIZE, np.int64),
            candidates=device.view_as_records(candidates, SPLIT_INFO),
            candidates_int64=candidates,
            results=device_results,
        )

    def _create_row_launchers(self, n_nodes: int) -> None:
        dataset, loss_context, block_size = self._dataset, self._loss_context, get_block_size(256)
        self._launch_fill_root = create_launcher(gradients.fill_root, block_size, dataset)
        self._launch_gradients = _create_reduction_launcher(
            gradients.compute_gradients, dataset, loss_context
        )
        self._launch_stats = _create_reduction_launcher(gradients.compute_gradient_stats, dataset)
        self._launch_probabilities = _create_reduction_launcher(
            gradients.sum_probabilities, dataset
        )
        self._launch_squares = _create_reduction_launcher(gradients.sum_squares, dataset)
        self._launch_subsample = create_launcher(gradients.subsample_gradients, block_size, dataset)
        self._launch_losses = _create_reduction_launcher(
            gradients.sum_losses, dataset, loss_context
        )
        self._launch_assign_leaves = create_launcher(leaves.assign_leaves, block_size, dataset)
        leaf_bytes = histogram.ENTRY_BYTES * min(n_nodes, leaves.MAX_SHARED_NODES)
        self._launch_sum_leaves = create_launcher(
            leaves.sum_leaves, block_size, dataset, shared_bytes=leaf_bytes
        )
        self._launch_add_values = create_launcher(
            leaves.add_leaf_values, block_size, dataset, loss_context
        )

    def _create_batch_launchers(self) -> None:
        workspace, dataset = self.workspace, self._dataset
        n_features = self.bin_thresholds.n_features
        self._launch_partition = create_launcher(
            partition.partition_rows_and_clear_slots, get_block_size(256), workspace, dataset
        )
        self._launch_histograms = create_launcher(
            histogram.build_histograms,
            get_block_size(1024, simulated=4),
            workspace,
            dataset,
            shared_bytes=histogram.ENTRY_BYTES * self.max_feature_bins * 8 * workspace.tile_words,
        )
        self._evaluate_launchers = []  # The number of feature groups, and their launcher.
        for group_size in _FEATURE_GROUP_SIZES:
            n_lanes = get_block_size(group_size)
            n_segments = get_block_size(splitter.EVALUATE_BLOCK_SIZE // group_size, simulated=4)
            launch = create_launcher(
                splitter.evaluate_features, (n_lanes, n_segments), workspace, dataset
            )
            self._evaluate_launchers.append((-(-n_features // n_lanes), launch))
        self._launch_evaluate_categorical = _create_reduction_launcher(
            categorical.evaluate_categorical_features, workspace, dataset
        )
        self._launch_select = create_launcher(
            splitter.select_best_splits, get_block_size(32 if n_features < 128 else 256), workspace
        )
        self._launch_evaluate_symmetric = _create_reduction_launcher(
            splitter.evaluate_symmetric_features, workspace, dataset
        )
        self._launch_select_symmetric = _create_reduction_launcher(
            splitter.select_symmetric_split, workspace, dataset
        )

    def compute_gradients(self, outputs: range, sample_key: int) -> None:
        super().compute_gradients(outputs, sample_key)
        copy_to_device(self.workspace.params, self.params)

    def find_splits(self, batch: SplitBatch) -> None:
        n_split_tasks = self._launch_batch(batch)
        if self._has_categorical:
            n_partition_tasks, n_histogram_tasks, _ = batch.task_counts.item()
            n_blocks = 2 * n_histogram_tasks * len(self.workspace.categorical_features)
            self._launch_evaluate_categorical(n_blocks, n_partition_tasks)
        self._launch_select(n_split_tasks)
        self._read_splits(batch, n_split_tasks)

    def find_symmetric_split(self, batch: SplitBatch) -> None:
        n_split_tasks = self._launch_batch(batch)
        self._launch_evaluate_symmetric(self.bin_thresholds.n_features, n_split_tasks)
        self._launch_select_symmetric(n_split_tasks)
        self._read_splits(batch, n_split_tasks)

    def _launch_batch(self, batch: SplitBatch) -> int:
        """Launch the partition, histogram and evaluation kernels. Return `n_split_tasks`."""
        workspace = self.workspace
        n_partition_tasks, n_histogram_tasks, n_split_tasks = batch.task_counts.item()
        n_partition_chunks, n_histogram_chunks, chunk_rows = self._schedule_jobs(batch)
        n_jobs = n_partition_tasks + n_histogram_tasks
        copy_to_device(workspace.jobs, self._scheduler.jobs[:n_jobs])
        if self._has_categorical:
            copy_to_device(workspace.partition_tasks, batch.partition_tasks[:n_partition_tasks])
        blocks_per_slot = min(self._slot_size // _WORDS_CLEARED_PER_BLOCK + 1, _MAX_BLOCKS_PER_SLOT)
        n_blocks = n_partition_chunks + n_histogram_tasks * blocks_per_slot
        self._launch_partition(
            n_blocks, n_partition_tasks, n_partition_chunks, chunk_rows, blocks_per_slot
        )
        n_blocks = n_histogram_chunks * workspace.n_tiles
        self._launch_histograms(n_blocks, n_partition_tasks, n_histogram_tasks, chunk_rows)
        copy_to_device(workspace.split_tasks, batch.split_tasks[:n_split_tasks])
        feature_mask = batch.feature_mask[:n_split_tasks]
        self._uses_feature_mask = self._uses_feature_mask or not feature_mask.all()
        if self._uses_feature_mask:
            copy_to_device(workspace.feature_mask, feature_mask)
        n_groups, launch_evaluate = self._evaluate_launchers[0]
        if n_histogram_tasks * n_groups > 4 * self._n_multiprocessors:
            n_groups, launch_evaluate = self._evaluate_launchers[1]
        launch_evaluate(n_histogram_tasks * n_groups, n_partition_tasks)
        return n_split_tasks

    def _read_splits(self, batch: SplitBatch, n_split_tasks: int) -> None:
        splits_int64 = batch.splits[:n_split_tasks].view(np.int64)
        device.synchronize()
        splits_int64[:] = self._results[: len(splits_int64)]

    def assign_leaves(self, batch: SplitBatch) -> None:
        dataset, scheduler = self._dataset, self._scheduler
        n_splits = record_final_splits(scheduler, batch)
        copy_to_device(dataset.packed_splits, scheduler.packed_splits[:n_splits])
        if self._has_categorical:
            copy_to_device(dataset.partition_tasks, scheduler.partition_tasks[:n_splits])
        self._launch_assign_leaves(self._n_blocks)

    def compute_leaf_quantiles(self, n_nodes: int, output: int, quantile: float) -> Floats:
        """Sort the rows by leaf and residual, and search their cumulative weights."""
        dataset, context, n_rows = self._dataset, self._loss_context, self.n_training_rows
        targets = context.targets[output * context.target_stride :][:n_rows]
        residuals = targets - context.raw_predictions[output * context.n_rows :][:n_rows]
        order = xp.lexsort(xp.stack([residuals, dataset.leaf_indices[:n_rows]]))
        weights = xp.rint(dataset.gradient_pairs[1::2][order].astype(float) * self._leaf_scales[1])
        cumulative = xp.concatenate([xp.zeros(1), weights.cumsum()])  # Integers, so it is exact.
        edges = cumulative[xp.searchsorted(dataset.leaf_indices[order], xp.arange(n_nodes + 1))]
        offsets, totals = edges[:-1], xp.diff(edges)
        lower_weights = xp.ceil(totals * (quantile - QUANTILE_TOLERANCE)).clip(1, None)
        upper_weights = xp.minimum(xp.floor(totals * (quantile + QUANTILE_TOLERANCE)) + 1, totals)
        lower, upper = (
            residuals[
                order[(xp.searchsorted(cumulative, offsets + weight) - 1).clip(0, n_rows - 1)]
            ]
            for weight in (lower_weights, upper_weights)
        )
        return copy_from_device(np.empty(n_nodes), xp.where(totals > 0, (lower + upper) / 2, 0.0))

    def end_round(self) -> tuple[float, float]:
        self._launch_losses(self._n_blocks)
        training_loss, validation_loss, _ = self._read_partial_results().sum(axis=1).tolist()
        return training_loss / self._total_weights[0], validation_loss / self._total_weights[1]

    def get_raw_predictions(self) -> Floats:
        raw_predictions = np.empty((self.loss.n_outputs, self._dataset.n_rows))
        return copy_from_device(raw_predictions, self._loss_context.raw_predictions)

    def _read_partial_results(self) -> Floats:
        device.synchronize()
        return self._partial_results

    def _fill_root(self) -> None:
        n_sampled = np.zeros(1, np.int32)
        is_sampled = self._by_gradient or self._sample_threshold < HASH_RANGE
        if is_sampled:
            copy_to_device(self._dataset.n_sampled, n_sampled)
        self._launch_fill_root(self._n_blocks, self._sample_key)
        if is_sampled:
            copy_from_device(n_sampled, self._dataset.n_sampled)
        self._scheduler.node_ranges[0] = 0, n_sampled[0] if is_sampled else self.n_training_rows

    def _compute_output_gradients(
        self, output: int, coefficient: float, accumulate: bool, newton: bool
    ) -> tuple[float, float]:
        factors = self._quantizer.get_storage_factors(coefficient)
        self._launch_gradients(
            self._n_blocks, output, *factors, int(accumulate), int(newton), self._sample_key
        )
        max_gradients, max_hessians, _ = self._read_partial_results()
        return float(max_gradients.max()), float(max_hessians.max())

    def _compute_gradient_stats(
        self, stats_params: tuple[float, float, float, float]
    ) -> tuple[int, int, int]:
        self._launch_stats(self._n_blocks, *stats_params)
        return tuple(self._read_partial_results().astype(np.int64).sum(axis=1).tolist())

    def _sum_squares(self, scale: float) -> int:
        self._launch_squares(self._n_blocks, scale)
        return int(self._read_partial_results()[0].astype(np.int64).sum())

    def _sum_probabilities(self, rates: SamplingRates) -> tuple[int, int]:
        self._launch_probabilities(self._n_blocks, *rates)
        total, n_certain, _ = self._read_partial_results().astype(np.int64).sum(axis=1).tolist()
        return total, n_certain

    def _subsample_gradients(self, rates: SamplingRates) -> None:
        self._launch_subsample(self._n_blocks, *rates, self._sample_key)

    def _sum_leaves(self, batch: SplitBatch, n_nodes: int, scales: tuple[float, float]) -> None:
        leaf_sums = batch.leaf_sums[:n_nodes]
        leaf_sums[:] = 0
        copy_to_device(self._dataset.leaf_sums, leaf_sums)
        self._launch_sum_leaves(self._n_blocks, n_nodes, *scales)
        copy_from_device(leaf_sums, self._dataset.leaf_sums)

    def _add_values(self, output: int, values: Floats) -> None:
        copy_to_device(self._dataset.leaf_values, np.ascontiguousarray(values))
        self._launch_add_values(self._n_blocks, output)


def _create_reduction_launcher(kernel: Any, *structs: Struct) -> Callable[..., None]:
    """`create_launcher` for a kernel that calls `reduce_block`."""
    return create_launcher(
        kernel, get_block_size(MAX_BLOCK_SIZE), *structs, shared_bytes=REDUCE_BYTES
    )
