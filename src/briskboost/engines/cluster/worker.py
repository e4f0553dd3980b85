"""The worker side of the cluster engine: a CPU engine for one shard, without split finding.

Each worker gets one range of the training rows and one of the validation rows. The ranges are
balanced regardless of the input partitions, and aligned like a single machine's thread shards.
"""

import asyncio
import pickle
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from briskboost.binning.thresholds import BinThresholds
from briskboost.engines.cluster.quantiles import RadixSelectState
from briskboost.engines.cluster.rpc import ActorAddress, RpcRequest, pack_blocks, send_request
from briskboost.engines.cpu.engine import CpuEngine, choose_thread_count
from briskboost.engines.cpu.partition import BLOCK_ROWS, compute_shard_offsets
from briskboost.engines.gradients import GradientQuantizer, TargetData
from briskboost.engines.protocol import HISTOGRAM_TASK, NONE, BufferSizes, SplitBatch, SplitParams
from briskboost.jit.math import shift_hash_key
from briskboost.jit.thread_pool import ThreadPool, start_thread_pool
from briskboost.losses import Loss
from briskboost.utils.dask_client import DaskContext
from briskboost.utils.dtypes import Array, Floats, Integers
from briskboost.utils.parallel import get_thread_count


@dataclass(frozen=True)
class BinnedPartition:
    """The bins of one partition's rows in one dataset: element `item` of `future`'s result."""

    future: Any
    item: int
    n_rows: int


@dataclass(frozen=True)
class ClusterBins:
    cluster: DaskContext
    partitions: list[BinnedPartition]
    """The training rows' partitions in order, then the validation rows'."""


@dataclass(frozen=True)
class WorkerAssignment:
    """A worker's actor and its row ranges."""

    future: Any
    address: ActorAddress
    n_threads: int
    training: slice
    validation: slice

    def select_targets(self, all_targets: TargetData) -> TargetData:
        """Return this worker's targets. Constant raw predictions are reduced to one column."""

        def select_rows(values: Any) -> Any:
            return np.concatenate([values[self.training], values[self.validation]])

        return TargetData(
            self.training.stop - self.training.start,
            select_rows(all_targets.values),
            None if all_targets.weights is None else select_rows(all_targets.weights),
            select_rows(all_targets.raw_predictions.T).T
            if all_targets.raw_predictions.strides[1]
            else all_targets.raw_predictions[:, :1].copy(),
        )


def assign_workers(bins: ClusterBins, n_training_rows: int) -> list[WorkerAssignment]:
    """Divide the rows among the workers, and start a `WorkerActor` on each."""
    cluster = bins.cluster
    offsets = np.cumsum([0, *(partition.n_rows for partition in bins.partitions)]).tolist()
    workers = list(cluster.get_running_workers().items())[: -(-n_training_rows // BLOCK_ROWS)]
    training = compute_shard_offsets(n_training_rows, len(workers)).tolist()
    validation = (
        n_training_rows + compute_shard_offsets(offsets[-1] - n_training_rows, len(workers))
    ).tolist()
    assignments = []
    for i, (worker, n_threads) in enumerate(workers):
        row_ranges = slice(*training[i : i + 2]), slice(*validation[i : i + 2])
        futures: list[Any] = []
        sources: list[tuple[int, int, slice]] = []
        for row_range in row_ranges:
            for partition, start, stop in zip(bins.partitions, offsets, offsets[1:], strict=False):
                overlap_start, overlap_stop = max(start, row_range.start), min(stop, row_range.stop)
                if overlap_start < overlap_stop:
                    rows = slice(overlap_start - start, overlap_stop - start)
                    sources.append((len(futures), partition.item, rows))
                    futures.append(partition.future)
        future = cluster.submit(WorkerActor, sources, *futures, actor=True, workers=[worker])
        assignments.append(
            WorkerAssignment(future, ActorAddress(worker, future.key), n_threads, *row_ranges)
        )
    return assignments


@dataclass(frozen=True)
class WorkerConfig:
    """The configuration shared by all workers."""

    bin_thresholds: BinThresholds
    loss: Loss
    split_params: SplitParams
    quantizer: GradientQuantizer
    buffer_sizes: BufferSizes


class WorkerActor:
    """A Dask actor. It is destroyed, with its threads, when the client releases its future."""

    def __init__(self, sources: list[tuple[int, int, slice]], *partitions: list[Array]) -> None:
        """Concatenate the bins given by `sources`, each a (partition, dataset, rows) triple."""
        from distributed import get_worker

        parts = [partitions[partition][dataset][:, rows] for partition, dataset, rows in sources]
        self._bins = np.empty((len(parts[0]), sum(p.shape[1] for p in parts)), parts[0].dtype)
        np.concatenate(parts, axis=1, out=self._bins)
        self._rpc, self._stack = get_worker().rpc, ExitStack()
        weakref.finalize(self, self._stack.close)

    async def handle_request(self, request: RpcRequest) -> Array:
        return await send_request(
            self._rpc, request, [asyncio.to_thread(self._run_calls, request.calls)]
        )

    def _run_calls(self, calls: bytes) -> Array:
        for name, arguments in pickle.loads(calls):
            result = getattr(self if name == "start" else self._engine, name)(*arguments)
        return np.asarray(0 if result is None else result)

    def start(
        self, config: WorkerConfig, targets: TargetData, row_offset: int, n_threads: int
    ) -> None:
        n_threads = choose_thread_count(
            targets.n_training_rows, len(self._bins), get_thread_count(n_threads)
        )
        thread_pool = self._stack.enter_context(start_thread_pool(n_threads))
        self._engine = _WorkerEngine(self._bins, config, targets, row_offset, thread_pool)


class _WorkerEngine(CpuEngine):
    def __init__(
        self,
        bins: Array,
        config: WorkerConfig,
        targets: TargetData,
        row_offset: int,
        thread_pool: ThreadPool,
    ) -> None:
        raw_predictions = np.broadcast_to(
            targets.raw_predictions, (len(targets.raw_predictions), len(targets.values))
        )
        bin_thresholds = config.bin_thresholds
        targets = replace(targets, raw_predictions=raw_predictions)
        super().__init__(
            bins, bin_thresholds, targets, config.loss, config.split_params, thread_pool
        )
        self._quantizer, self._row_offset = config.quantizer, row_offset
        self.allocate_buffers(config.buffer_sizes)
        self._batch = SplitBatch.allocate(config.buffer_sizes, bin_thresholds.n_features)

    def set_sample_key(self, sample_key: int) -> None:
        self._sample_key = shift_hash_key(sample_key, self._row_offset)

    def build_histograms(
        self, params: Array, partition_tasks: Array, nodes: Array, depths: Array
    ) -> Integers:
        """Partition the rows, and return the histograms of `nodes`: flat (n_nodes, n_bins, 2)."""
        self.params[:] = params
        histogram_tasks = np.full(len(nodes), NONE, HISTOGRAM_TASK)
        histogram_tasks["node"] = nodes
        histogram_tasks["depth"] = depths
        histogram_tasks["slot"] = np.arange(len(nodes))
        self.find_splits(self._batch.set_tasks(partition_tasks, histogram_tasks))
        return self.split_finder.histogram_pool[
            : 2 * len(nodes) * self.bin_thresholds.bin_offsets[-1]
        ]

    def run_leaf_assignment(self, partition_tasks: Array) -> None:
        self.assign_leaves(self._batch.set_tasks(partition_tasks))

    def compute_leaf_sums(self, n_nodes: int, scales: tuple[float, float]) -> Integers:
        self._sum_leaves(self._batch, n_nodes, scales)
        return self._batch.leaf_sums[:n_nodes]

    def start_radix_select(self, output: int, scale: float) -> None:
        n_rows, targets = self.n_training_rows, self._targets
        target_values = targets.values if targets.values.ndim == 1 else targets.values[:, output]
        weights = np.rint(self.gradient_buffers.gradient_pairs[:, 1].astype(np.float64) * scale)
        residuals = target_values[:n_rows] - targets.raw_predictions[output, :n_rows]
        self._radix_select = RadixSelectState(self._leaves.row_to_leaf[:n_rows], residuals, weights)

    def call_radix_select(self, method: str, *arguments: Any) -> Array:
        return getattr(self._radix_select, method)(*arguments)

    def compute_block_losses(self) -> Floats:
        self.end_round()
        row_counts = self.n_training_rows, len(self._targets.values) - self.n_training_rows
        losses_and_counts = zip(self._block_losses, row_counts, strict=True)
        return pack_blocks(
            *(sums[: n_rows // BLOCK_ROWS + 1] for sums, n_rows in losses_and_counts)
        )

    def copy_raw_predictions(self, validation: bool) -> Floats:
        parts = np.split(self.get_raw_predictions(), [self.n_training_rows], axis=1)
        return parts[validation].copy()
