"""Run the boosting loop on a CPU, GPU or cluster engine, and restart it if a worker is lost."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from briskboost.binning.mapper import BinLimits, bin_rows, find_bin_thresholds
from briskboost.binning.thresholds import BinThresholds
from briskboost.boosting.callbacks import TrainingMonitor
from briskboost.boosting.checkpoint import CheckpointStore, TrainingState
from briskboost.boosting.config import TrainingConfig
from briskboost.boosting.dataset import (
    Dataset,
    bin_on_cluster,
    bin_stream,
    collect_threshold_sample,
    compute_bins_digest,
    create_target_data,
    get_cluster,
    predict_row_subset,
    release_cluster_bins,
)
from briskboost.boosting.loop import boost
from briskboost.data.partitioned import PartitionedMatrix
from briskboost.engines.base import Engine
from briskboost.engines.cpu.dense import build_compact_layout
from briskboost.engines.cpu.engine import CpuEngine, choose_thread_count
from briskboost.jit.thread_pool import start_thread_pool
from briskboost.losses import Loss, PointwiseLoss
from briskboost.model.ensemble import Ensemble
from briskboost.serialization.records import ensemble_to_arrays
from briskboost.tree.grower import TreeGrower
from briskboost.utils.dask_client import WorkerLostError
from briskboost.utils.dtypes import Floats

COMPACT_LAYOUT_BYTES = 256 << 20
"""Streamed bins above this size use `build_compact_layout`: less memory, but slower training."""

_MAX_ATTEMPTS_PER_ROUND = 5


class TrainingResult(NamedTuple):
    ensemble: Ensemble
    raw_predictions: Floats | None
    """Of all rows after the last round, if requested. Shape (n_outputs, n_rows)."""


class Trainer:
    """Trains models on one train/validation split. All use the bins of the first `config`."""

    def __init__(
        self,
        loss: Loss,
        training: Dataset,
        validation: Dataset | None,
        checkpoints: CheckpointStore | None = None,
    ) -> None:
        self.loss, self.training, self.validation = loss, training, validation
        self._datasets = [training] if validation is None else [training, validation]
        self._checkpoints = checkpoints
        self.engine_factory = EngineFactory(
            loss, self._datasets, needs_digest=checkpoints is not None
        )

    @cached_property
    def baseline_prediction(self) -> Floats:
        """The constant raw prediction that minimizes the training loss."""
        loss, training = self.loss, self.training
        raw_offset = training.compute_raw_offset(loss)
        return loss.best_constant(training.targets, training.weights, raw_offset)

    def train(
        self,
        config: TrainingConfig,
        monitor: TrainingMonitor,
        start: Ensemble | None = None,
        returns_raw: bool = False,
    ) -> TrainingResult:
        """Train a new ensemble, or add rounds to `start`.

        If `returns_raw` is True, the result includes the final raw predictions.
        """
        initial_ensemble = start or Ensemble.from_baseline(
            self.baseline_prediction, config.tree_params.leaf_width
        )
        state = TrainingState(initial_ensemble, monitor)
        failures_by_round = Counter[int]()
        while True:
            try:
                raw_predictions = self._train_on_new_engine(state, config, returns_raw)
                return TrainingResult(state.build_final_ensemble(), raw_predictions)
            except BaseException as error:
                state.save_checkpoint()
                failures_by_round[state.n_rounds] += 1
                can_retry = failures_by_round[state.n_rounds] < _MAX_ATTEMPTS_PER_ROUND
                if not (isinstance(error, WorkerLostError) and can_retry):
                    raise

    def _train_on_new_engine(
        self, state: TrainingState, config: TrainingConfig, returns_raw: bool
    ) -> Floats | None:
        with self.engine_factory.start_engine(state.initial_ensemble, config) as engine:
            grower = TreeGrower(
                engine, config.tree_params, config.split_params, config.learning_rate
            )
            if self._checkpoints:
                inputs = self._collect_training_inputs(state.initial_ensemble, config, engine)
                path = self._checkpoints.register_path(inputs)
                state.attach_checkpoint(path, engine.features["is_categorical"])
            state.replay_rounds(engine)
            boost(state, engine, grower, config.learning_rate, config.seed)
        return engine.get_raw_predictions() if returns_raw else None

    def _collect_training_inputs(
        self, initial_ensemble: Ensemble, config: TrainingConfig, engine: Engine
    ) -> Any:
        """Return all the values that determine the trees, which identify a checkpoint."""
        # `repr` does not identify a custom loss, so its parameters and initial values are added.
        loss_parameters = [value for value in vars(self.loss).values() if isinstance(value, float)]
        initial_losses = engine.end_round()
        return (
            self.engine_factory.bins_digest,
            engine.bin_thresholds,
            [(dataset.targets, dataset.weights, dataset.offset) for dataset in self._datasets],
            (repr(self.loss), loss_parameters, initial_losses),
            ensemble_to_arrays(initial_ensemble),
            replace(config, n_threads=1),
        )


class EngineFactory:
    """Starts engines on `datasets`, which are binned once, with the first engine's `config`."""

    def __init__(self, loss: Loss, datasets: list[Dataset], needs_digest: bool) -> None:
        self._loss, self._datasets, self._needs_digest = loss, datasets, needs_digest
        self._cached_bins: tuple[Any, BinThresholds] | None = None
        self.bins_digest: Any = None
        """The hash of the bins before any engine changed their layout, if `needs_digest`."""

    def start_engine(
        self, ensemble: Ensemble, config: TrainingConfig
    ) -> AbstractContextManager[Engine]:
        """Return the context of an engine whose raw predictions are those of `ensemble`."""
        if config.device == "cuda":
            return self._start_cuda_engine(ensemble, config)
        if get_cluster(self._datasets[0].rows):
            return self._start_cluster_engine(ensemble, config)
        return self._start_cpu_engine(ensemble, config)

    def release_bins(self) -> None:
        """Free the cached bins, also on a cluster. A later engine bins the rows again."""
        if self._cached_bins:
            release_cluster_bins(self._cached_bins[0])
        self._cached_bins = None

    @contextmanager
    def _start_cpu_engine(self, ensemble: Ensemble, config: TrainingConfig) -> Iterator[Engine]:
        rows, loss = self._datasets[0].rows, self._loss
        n_threads = choose_thread_count(len(rows), rows.X.shape[1], config.n_threads)
        predict_rows = partial(predict_row_subset, n_threads=n_threads)
        targets = create_target_data(loss, self._datasets, ensemble, predict_rows)
        is_streamed = isinstance(rows.X, PartitionedMatrix)
        bins, thresholds = self._get_bins(
            bin_stream if is_streamed else bin_rows, config, n_threads
        )
        if is_streamed and isinstance(bins, np.ndarray) and bins.nbytes > COMPACT_LAYOUT_BYTES:
            bins = build_compact_layout(bins, n_threads)
            self._cached_bins = bins, thresholds
        with start_thread_pool(n_threads) as pool:
            yield CpuEngine(bins, thresholds, targets, loss, config.split_params, pool)

    @contextmanager
    def _start_cluster_engine(self, ensemble: Ensemble, config: TrainingConfig) -> Iterator[Engine]:
        from briskboost.engines.cluster.engine import start_engine

        loss, predict_rows = self._loss, partial(predict_row_subset, n_threads=1)
        targets = create_target_data(loss, self._datasets, ensemble, predict_rows)
        bins, thresholds = self._get_bins(bin_on_cluster, config, config.n_threads)
        with start_engine(bins, thresholds, targets, loss, config.split_params) as engine:
            yield engine

    @contextmanager
    def _start_cuda_engine(self, ensemble: Ensemble, config: TrainingConfig) -> Iterator[Engine]:
        loss, n_threads = self._loss, config.n_threads
        if not isinstance(loss, PointwiseLoss):
            raise ValueError(f'device="cuda" does not support the loss {loss!r}.')
        if config.max_bins > 255:
            raise ValueError('device="cuda" supports max_bins of at most 255.')
        from briskboost.engines.cuda import binning as cuda_binning
        from briskboost.engines.cuda import device, engine, predictor

        with device.using_gpu(self._datasets[0].rows.X):
            predict_rows = partial(predictor.predict_raw, n_threads=n_threads)
            targets = create_target_data(loss, self._datasets, ensemble, predict_rows)
            bins, thresholds = self._get_bins(
                cuda_binning.bin_rows, config, n_threads, cuda_binning.find_bin_thresholds
            )
            yield engine.CudaEngine(bins, thresholds, targets, loss, config.split_params)

    def _get_bins(
        self,
        bin_subsets: Callable[..., Any],
        config: TrainingConfig,
        n_threads: int,
        find_thresholds: Callable[..., BinThresholds] = find_bin_thresholds,
    ) -> tuple[Any, BinThresholds]:
        """Return the bins of all datasets and their thresholds, computed on the first call."""
        if self._cached_bins is None:
            training, min_samples_leaf = self._datasets[0], config.split_params.min_samples_leaf
            limits = BinLimits(config.max_bins, min_samples_leaf, config.n_categories)
            sample = collect_threshold_sample(training.rows, config.max_bins)
            thresholds = find_thresholds(sample, training.weights, limits, n_threads)
            bins = bin_subsets([dataset.rows for dataset in self._datasets], thresholds, n_threads)
            self._cached_bins = bins, thresholds
            self.bins_digest = compute_bins_digest(bins) if self._needs_digest else None
        return self._cached_bins
