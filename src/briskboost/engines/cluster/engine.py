"""The cluster engine: workers build histograms, and the client searches their sums.

Every sum is either of integers, or of the same blocks in the same order as on one machine, so the
model is identical to a single machine's.
"""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from briskboost.binning.thresholds import BinThresholds
from briskboost.engines.base import Engine
from briskboost.engines.cluster import quantiles
from briskboost.engines.cluster.rpc import (
    MethodCall,
    RpcRequest,
    concatenate_columns,
    join_blocks,
    send_request,
    unpack_blocks,
)
from briskboost.engines.cluster.worker import (
    ClusterBins,
    WorkerAssignment,
    WorkerConfig,
    assign_workers,
)
from briskboost.engines.cpu import splitter
from briskboost.engines.cpu.splitter import SplitFinder
from briskboost.engines.gradients import SamplingRates, TargetData
from briskboost.engines.protocol import BufferSizes, SplitBatch, SplitParams
from briskboost.jit.decorators import bind_arguments
from briskboost.jit.thread_pool import ThreadPool, start_thread_pool
from briskboost.losses import Loss
from briskboost.utils.dask_client import POLL_SECONDS, DaskContext, serialize_value
from briskboost.utils.dtypes import Array, Floats

_VALUES_PER_CALL = 3_000_000  # Rows times features that a thread accumulates in a round trip.
_HISTOGRAM_POOL_BYTES = 1 << 30
_MAX_RESULT_BYTES = 32 << 20


@contextmanager
def start_engine(
    bins: ClusterBins,
    bin_thresholds: BinThresholds,
    targets: TargetData,
    loss: Loss,
    split_params: SplitParams,
) -> Iterator[Engine]:
    """Start an engine on the current workers. Its calls raise `WorkerLostError` if one is lost."""
    assignments = assign_workers(bins, targets.n_training_rows)
    futures = [assignment.future for assignment in assignments]
    try:
        bins.cluster.wait(
            futures, workers=[assignment.address.worker for assignment in assignments]
        )
        with start_thread_pool(1) as thread_pool:
            engine = ClusterEngine(
                bins.cluster, assignments, bin_thresholds, targets, loss, split_params, thread_pool
            )
            yield engine
        if loss.keeps_total:  # The raw predictions are read after the workers are released.
            engine.get_raw_predictions()
    finally:
        bins.cluster.release(futures)


class ClusterEngine(Engine):
    def __init__(
        self,
        cluster: DaskContext,
        assignments: list[WorkerAssignment],
        bin_thresholds: BinThresholds,
        targets: TargetData,
        loss: Loss,
        split_params: SplitParams,
        thread_pool: ThreadPool,
    ) -> None:
        super().__init__(bin_thresholds, targets, loss, split_params)
        self._cluster, self._assignments, self._thread_pool = cluster, assignments, thread_pool
        self._targets, self._split_params = targets, split_params
        self._slot_stride = 2 * int(bin_thresholds.bin_offsets[-1])
        self.max_histogram_slots = _HISTOGRAM_POOL_BYTES // (8 * self._slot_stride)
        n_threads = sum(assignment.n_threads for assignment in assignments)
        self.speculative_rows = n_threads * _VALUES_PER_CALL // bin_thresholds.n_features
        self._pending_calls: list[MethodCall] = []
        self._raw_predictions: Floats | None = None

    def allocate_buffers(self, buffer_sizes: BufferSizes) -> None:
        slot_stride, bin_thresholds = self._slot_stride, self.bin_thresholds
        self._tasks_per_request = n_tasks = max(
            1, min(buffer_sizes.n_split_tasks, _MAX_RESULT_BYTES // (8 * slot_stride))
        )
        finder = SplitFinder.allocate(self, self._thread_pool, buffer_sizes.n_slots)
        symmetric_buffers = splitter.SymmetricSplitBuffers.allocate(finder)
        self._search_kernel = bind_arguments(splitter.evaluate_histograms, finder)
        self._symmetric_kernel = bind_arguments(
            splitter.find_symmetric_split, finder, symmetric_buffers
        )
        worker_sizes = replace(buffer_sizes, n_slots=n_tasks, n_split_tasks=n_tasks)
        config = WorkerConfig(
            bin_thresholds, self.loss, self._split_params, self._quantizer, worker_sizes
        )

        async def start_worker(assignment: WorkerAssignment) -> None:
            arguments = (
                config,
                assignment.select_targets(self._targets),
                assignment.training.start,
                assignment.n_threads,
            )
            await send_request(
                self._cluster.client.rpc,
                RpcRequest(serialize_value([("start", arguments)]), np.add, [assignment.address]),
            )

        async def start_all() -> None:
            await asyncio.gather(*map(start_worker, self._assignments))

        self._wait_for_result(start_all())

    def _enqueue_call(self, method: str, *arguments: Any) -> None:
        """Queue a call that every worker runs before the next request."""
        self._pending_calls.append((method, arguments))

    def _request(
        self, combine: Callable[[Array, Array], Array], method: str, *arguments: Any
    ) -> Any:
        """Send the pending calls and this one to every worker. Reduce the results by `combine`."""
        calls, self._pending_calls = [*self._pending_calls, (method, arguments)], []
        request = RpcRequest(
            serialize_value(calls),
            combine,
            [assignment.address for assignment in self._assignments],
        )
        return self._wait_for_result(send_request(self._cluster.client.rpc, request))

    def _wait_for_result(self, awaitable: Awaitable[Any]) -> Any:
        """Poll the scheduler while waiting: a powered-off machine closes no connections."""
        loop = self._cluster.client.loop.asyncio_loop
        future: Any = asyncio.run_coroutine_threadsafe(awaitable, loop)  # type: ignore[arg-type]
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self._cluster.check_connected(
                    [assignment.address.worker for assignment in self._assignments]
                )
            return future.result()
        finally:
            future.cancel()

    def compute_gradients(self, outputs: range, sample_key: int) -> None:
        self._enqueue_call("set_sample_key", sample_key)
        super().compute_gradients(outputs, sample_key)

    def find_splits(self, batch: SplitBatch) -> None:
        task_counts = batch.task_counts[0]
        partition_tasks = batch.partition_tasks[: task_counts["n_partition_tasks"]].copy()
        histogram_tasks = batch.histogram_tasks[: task_counts["n_histogram_tasks"]]
        if not len(histogram_tasks):
            self._enqueue_call("build_histograms", self.params.copy(), partition_tasks, (), ())
        for start in range(0, len(histogram_tasks), self._tasks_per_request):
            chunk = histogram_tasks[start : start + self._tasks_per_request]
            histograms = self._request(
                np.add,
                "build_histograms",
                self.params,
                partition_tasks,
                chunk["node"],
                chunk["depth"],
            )
            self._search_kernel(batch, np.array(histograms), start, len(chunk))
            partition_tasks = partition_tasks[:0]

    def find_symmetric_split(self, batch: SplitBatch) -> None:
        self.find_splits(batch)
        self._symmetric_kernel(batch)

    def assign_leaves(self, batch: SplitBatch) -> None:
        self._enqueue_call(
            "run_leaf_assignment",
            batch.partition_tasks[: batch.task_counts[0]["n_partition_tasks"]].copy(),
        )

    def compute_leaf_quantiles(self, n_nodes: int, output: int, quantile: float) -> Floats:
        self._enqueue_call("start_radix_select", output, self._leaf_scales[1])
        return quantiles.find_quantiles(
            n_nodes,
            quantile,
            lambda combine, *arguments: self._request(combine, "call_radix_select", *arguments),
        )

    def begin_line_search(self, output: int) -> None:
        self._enqueue_call("begin_line_search", output)

    def end_line_search(self, output: int, added_values: Floats) -> None:
        self._enqueue_call("end_line_search", output, added_values.copy())
        self._stored_output = None

    def end_round(self) -> tuple[float, float]:
        blocks = unpack_blocks(self._request(join_blocks, "compute_block_losses"))
        training, validation = (
            float(block_losses.cumsum()[-1]) for block_losses in blocks
        )  # Sequential sum.
        weights = self._targets.total_weights
        return training / weights[0], validation / weights[1]

    def get_raw_predictions(self) -> Floats:
        if self._raw_predictions is None:
            self._raw_predictions = concatenate_columns(
                self._request(concatenate_columns, "copy_raw_predictions", False),
                self.get_validation_raw_predictions(),
            )
        return self._raw_predictions

    def get_validation_raw_predictions(self) -> Floats:
        return self._request(concatenate_columns, "copy_raw_predictions", True)

    def _fill_root(self) -> None:
        self._enqueue_call("_fill_root")

    def _compute_output_gradients(
        self, output: int, coefficient: float, accumulate: bool, newton: bool
    ) -> tuple[float, float]:
        return tuple(
            self._request(
                np.maximum, "_compute_output_gradients", output, coefficient, accumulate, newton
            ).tolist()
        )

    def _compute_gradient_stats(
        self, stats_params: tuple[float, float, float, float]
    ) -> tuple[int, int, int]:
        return tuple(self._request(np.add, "_compute_gradient_stats", stats_params).tolist())

    def _sum_squares(self, scale: float) -> int:
        return int(self._request(np.add, "_sum_squares", scale))

    def _sum_probabilities(self, rates: SamplingRates) -> tuple[int, int]:
        return tuple(self._request(np.add, "_sum_probabilities", rates).tolist())

    def _subsample_gradients(self, rates: SamplingRates) -> None:
        self._enqueue_call("_subsample_gradients", rates)

    def _sum_leaves(self, batch: SplitBatch, n_nodes: int, scales: tuple[float, float]) -> None:
        batch.leaf_sums[:n_nodes] = self._request(np.add, "compute_leaf_sums", n_nodes, scales)

    def _add_values(self, output: int, values: Floats) -> None:
        self._enqueue_call("_add_values", output, values.copy())
        self._raw_predictions = None
