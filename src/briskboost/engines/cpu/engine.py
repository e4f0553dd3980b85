"""The CPU engine: it allocates the buffers, and runs each pass over the rows as one kernel."""

from dataclasses import replace

import numpy as np

from briskboost.binning.mapper import SparseBins
from briskboost.binning.thresholds import BinThresholds
from briskboost.engines.base import Engine
from briskboost.engines.cpu import gradients, leaves, splitter
from briskboost.engines.cpu.dense import DenseLayout
from briskboost.engines.cpu.partition import BLOCK_ROWS, RowPartition
from briskboost.engines.cpu.sparse import SparseLayout
from briskboost.engines.cpu.splitter import SplitFinder
from briskboost.engines.gradients import SamplingRates, TargetData
from briskboost.engines.protocol import BufferSizes, SplitBatch, SplitParams
from briskboost.jit.decorators import bind_arguments
from briskboost.jit.thread_pool import ThreadPool
from briskboost.losses import Loss
from briskboost.utils.dtypes import Array, Floats, allocate_aligned_int64

_MIN_VALUES_PER_THREAD = 20_000  # Rows times features. With fewer, another thread is slower.
_VALUES_PER_CALL = 30_000
_ROWS_PER_SHARD = 1000
_HISTOGRAM_POOL_BYTES = 256 << 20


def choose_thread_count(n_rows: int, n_features: int, n_threads: int) -> int:
    """Return how many of `n_threads` a dataset of this shape can use efficiently."""
    return max(1, min(n_threads, n_rows * n_features // _MIN_VALUES_PER_THREAD))


class CpuEngine(Engine):
    """An engine for dense or sparse bins in host memory."""

    def __init__(
        self,
        bins: Array | SparseBins | DenseLayout,
        bin_thresholds: BinThresholds,
        targets: TargetData,
        loss: Loss,
        split_params: SplitParams,
        thread_pool: ThreadPool,
    ) -> None:
        super().__init__(bin_thresholds, targets, loss, split_params)
        bins_bytes = 0 if isinstance(bins, DenseLayout) else bins.nbytes
        self.max_histogram_slots = max(_HISTOGRAM_POOL_BYTES, bins_bytes) // (
            16 * int(bin_thresholds.bin_offsets[-1])
        )
        self.speculative_rows = _VALUES_PER_CALL // bin_thresholds.n_features
        self._thread_pool = thread_pool
        self._targets = replace(
            targets, raw_predictions=np.array(targets.raw_predictions, order="C")
        )
        self._layout: DenseLayout | SparseLayout
        if isinstance(bins, SparseBins):
            self._layout = SparseLayout.from_bins(
                bins, bin_thresholds.bin_offsets, thread_pool.n_threads
            )
        elif isinstance(bins, DenseLayout):
            self._layout = bins
        else:
            self._layout = DenseLayout.from_bins(bins, self.n_training_rows, thread_pool.n_threads)
        if isinstance(self._layout, DenseLayout):
            # Accumulating one row costs about as much as caching one bin.
            self.min_slot_rows = int(bin_thresholds.bin_offsets[-1]) // bin_thresholds.n_features

    def allocate_buffers(self, buffer_sizes: BufferSizes) -> None:
        thread_pool = self._thread_pool
        n_rows = self.n_training_rows
        raw_predictions = self._targets.raw_predictions
        n_shards = max(1, min(thread_pool.n_threads, n_rows // _ROWS_PER_SHARD))
        partition = RowPartition.allocate(
            self._layout,
            self.bin_thresholds,
            n_rows,
            raw_predictions.shape[1],
            n_shards,
            buffer_sizes.n_nodes,
        )
        self.gradient_buffers = gradient_buffers = gradients.GradientBuffers(
            gradient_pairs=np.zeros((n_rows, 2), np.float32),
            partial_sums=allocate_aligned_int64(n_shards * gradients.PARTIAL_SUM_STRIDE),
            sample_threshold=self._sample_threshold,
            by_gradient=self._by_gradient,
        )
        self._leaves = leaves.LeafBuffers(
            row_to_leaf=np.empty(
                partition.n_rows, np.min_scalar_type(2 * buffer_sizes.n_leaves - 1)
            ),
            sums=allocate_aligned_int64(2 * leaves.N_BANKS * n_shards * buffer_sizes.n_nodes),
            values=np.empty(buffer_sizes.n_nodes),
            raw_predictions=raw_predictions,
        )
        self._block_losses = block_losses = np.zeros((2, partition.n_rows // BLOCK_ROWS + 1))
        loss_context, self._end_round = gradients.build_loss_context(
            self.loss, self._targets, partition, thread_pool, block_losses
        )
        self.split_finder = finder = SplitFinder.allocate(self, thread_pool, buffer_sizes.n_slots)
        builder = splitter.HistogramBuilder.allocate(
            finder, partition, gradient_buffers.gradient_pairs, buffer_sizes.n_split_tasks
        )
        quantile_buffers = leaves.QuantileBuffers.allocate(
            partition, loss_context, gradient_buffers, self._leaves
        )

        self._root_kernel = bind_arguments(
            gradients.fill_root, thread_pool, partition, gradient_buffers
        )
        self._gradients_kernel = bind_arguments(
            gradients.compute_gradients, thread_pool, partition, loss_context, gradient_buffers
        )
        self._stats_kernel = bind_arguments(
            gradients.compute_gradient_stats, thread_pool, partition, gradient_buffers
        )
        self._squares_kernel = bind_arguments(
            gradients.sum_squares, thread_pool, partition, gradient_buffers
        )
        self._probabilities_kernel = bind_arguments(
            gradients.sum_probabilities, thread_pool, partition, gradient_buffers
        )
        self._subsample_kernel = bind_arguments(
            gradients.subsample_gradients, thread_pool, partition, gradient_buffers
        )
        self._splits_kernel = bind_arguments(splitter.find_best_splits, builder)
        self._symmetric_kernel = bind_arguments(
            splitter.find_symmetric_split, finder, splitter.SymmetricSplitBuffers.allocate(finder)
        )
        self._assign_kernel = bind_arguments(
            leaves.assign_leaves, thread_pool, partition, self._leaves
        )
        self._sum_kernel = bind_arguments(
            leaves.sum_leaves, thread_pool, partition, gradient_buffers, self._leaves
        )
        self._quantile_kernel = bind_arguments(leaves.find_quantiles, thread_pool, quantile_buffers)
        self._add_kernel = bind_arguments(leaves.add_values, thread_pool, partition, self._leaves)

    def find_splits(self, batch: SplitBatch) -> None:
        self._splits_kernel(batch)

    def find_symmetric_split(self, batch: SplitBatch) -> None:
        self._splits_kernel(batch)
        self._symmetric_kernel(batch)

    def assign_leaves(self, batch: SplitBatch) -> None:
        self._assign_kernel(batch)

    def compute_leaf_quantiles(self, n_nodes: int, output: int, quantile: float) -> Floats:
        self._quantile_kernel(n_nodes, output, quantile, self._leaf_scales[1])
        return self._leaves.values[:n_nodes]

    def begin_line_search(self, output: int) -> None:
        self._saved_raw_predictions = self._targets.raw_predictions[output].copy()

    def end_line_search(self, output: int, added_values: Floats) -> None:
        self._targets.raw_predictions[output] = self._saved_raw_predictions
        self._stored_output = None
        del self._saved_raw_predictions

    def get_raw_predictions(self) -> Floats:
        return self._targets.raw_predictions

    def _fill_root(self) -> None:
        self._root_kernel(self._sample_key)

    def _compute_output_gradients(
        self, output: int, coefficient: float, accumulate: bool, newton: bool
    ) -> tuple[float, float]:
        return self._gradients_kernel(
            output,
            self._quantizer.get_storage_factors(coefficient),
            accumulate,
            newton,
            self._sample_key,
        )

    def _compute_gradient_stats(
        self, stats_params: tuple[float, float, float, float]
    ) -> tuple[int, int, int]:
        return self._stats_kernel(stats_params)

    def _sum_squares(self, scale: float) -> int:
        return self._squares_kernel(scale)

    def _sum_probabilities(self, rates: SamplingRates) -> tuple[int, int]:
        return self._probabilities_kernel(rates)

    def _subsample_gradients(self, rates: SamplingRates) -> None:
        self._subsample_kernel(rates, self._sample_key)

    def _sum_leaves(self, batch: SplitBatch, n_nodes: int, scales: tuple[float, float]) -> None:
        self._sum_kernel(batch, n_nodes, scales)

    def _add_values(self, output: int, values: Floats) -> None:
        self._leaves.values[: len(values)] = values
        self._add_kernel(output)

    def end_round(self) -> tuple[float, float]:
        return self._end_round()
