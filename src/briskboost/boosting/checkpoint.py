"""The resumable state of a model in training, and the checkpoint files that store it."""

import os
import time
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from briskboost.binning.thresholds import BinThresholds
from briskboost.boosting.callbacks import TrainingMonitor
from briskboost.engines.base import Engine
from briskboost.engines.protocol import PARTITION_TASK, BufferSizes, SplitBatch
from briskboost.jit.numba_internals.cache import hash_sources
from briskboost.model.ensemble import Ensemble, EnsembleBuilder, Tree
from briskboost.serialization.container import read_container, write_container
from briskboost.serialization.records import ensemble_from_arrays, ensemble_to_arrays
from briskboost.utils.dtypes import Array, Floats, Integers

_MIN_SAVE_INTERVAL_SECONDS = 5.0
_TRAIN_TO_SAVE_TIME_RATIO = 50  # Saving takes at most 2% of the time, whatever the model's size.


class CheckpointStore:
    """The directory in which a fit saves its unfinished models."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory).absolute()
        self._directory.mkdir(parents=True, exist_ok=True)
        if not os.access(self._directory, os.W_OK):
            raise PermissionError(f"The checkpoint directory {directory} is not writable.")
        self._registered_paths: set[Path] = set()

    def register_path(self, training_inputs: Any) -> Path:
        """Return the path of a model's checkpoint, and register it for `clear`.

        The file name is a hash of `training_inputs`, which are all the values that determine the
        trees, and of the library's source. A different fit therefore cannot resume from the file.
        """
        key = joblib.hash((hash_sources((".",)), training_inputs), "sha1")
        path = self._directory / f"{key}.checkpoint"
        self._registered_paths.add(path)
        return path

    def clear(self) -> None:
        """Delete the registered files, and no others."""
        for path in self._registered_paths:
            path.unlink(missing_ok=True)


class TrainingState:
    """The trees and losses of a model in training.

    The state outlives its engine and, with a checkpoint file, its process.
    """

    def __init__(self, initial_ensemble: Ensemble, monitor: TrainingMonitor) -> None:
        self.initial_ensemble, self._monitor = initial_ensemble, monitor
        self._n_initial_rounds = initial_ensemble.n_rounds
        self.is_finished = initial_ensemble.n_rounds >= monitor.max_rounds
        self._builder = EnsembleBuilder(initial_ensemble)
        self._losses: list[tuple[float, float]] = []
        """The training and the validation loss after each new round."""
        self._n_reported_rounds: int | None = None
        """How many of `_losses` the monitor has recorded. None before the first engine starts."""
        self._checkpoint_path: Path | None = None
        self._next_save_time = 0.0

    @property
    def n_rounds(self) -> int:
        return self._n_initial_rounds + len(self._losses)

    def add_tree(self, tree: Tree, leaf_values: Floats) -> None:
        self._builder.add(tree, leaf_values)

    def end_round(self, engine: Engine) -> None:
        """Record the round's losses, update `is_finished`, and save a checkpoint if one is due."""
        self._losses.append(engine.end_round())
        self._report_next_round(engine)
        if self._checkpoint_path and (self.is_finished or time.monotonic() >= self._next_save_time):
            self.save_checkpoint()

    def build_final_ensemble(self) -> Ensemble:
        """Return the ensemble without the rounds that early stopping discards."""
        return self._builder.build_ensemble(self._monitor.rounds_to_keep)

    def replay_rounds(self, engine: Engine) -> None:
        """Apply the completed rounds to a new `engine`, and report any unreported ones."""
        _, validation_loss = engine.end_round()
        if self._n_reported_rounds is None:
            self._monitor.record_initial_loss(
                validation_loss, engine.get_validation_raw_predictions
            )
            self._n_reported_rounds = 0
        ensemble = self._build_current_ensemble()
        self._builder = EnsembleBuilder(ensemble)  # Discards the trees of an interrupted round.
        for index in range(len(self._losses)):
            if self.is_finished and index >= self._n_reported_rounds:
                break
            _replay_round(engine, ensemble, self._n_initial_rounds + index)
            if index == self._n_reported_rounds:
                self._report_next_round(engine)
        if self._losses:
            engine.end_round()

    def attach_checkpoint(self, path: Path, n_categories: Integers) -> None:
        """Load the rounds in `path`, if it exists, and save later rounds to it."""

        def restore_state(content: dict[str, Any]) -> None:
            ensemble = ensemble_from_arrays(content["ensemble"], n_categories)
            losses = content["losses"].reshape(ensemble.n_rounds - self._n_initial_rounds, 2)
            self._builder = EnsembleBuilder(ensemble)
            self._losses = list(map(tuple, losses.tolist()))

        if self._checkpoint_path is None and path.exists():
            read_container(path, {}, restore_state)
        self._checkpoint_path = path
        self._next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL_SECONDS

    def save_checkpoint(self) -> None:
        """Write the completed rounds to the checkpoint file, if one is attached."""
        if not (self._checkpoint_path and self._losses):
            return
        start_time = time.monotonic()
        content = {
            "ensemble": ensemble_to_arrays(self._build_current_ensemble()),
            "losses": np.array(self._losses),
        }
        write_container(self._checkpoint_path, content, {})
        end_time = time.monotonic()
        self._next_save_time = end_time + max(
            _MIN_SAVE_INTERVAL_SECONDS, _TRAIN_TO_SAVE_TIME_RATIO * (end_time - start_time)
        )

    def _report_next_round(self, engine: Engine) -> None:
        assert self._n_reported_rounds is not None
        train_loss, validation_loss = self._losses[self._n_reported_rounds]
        should_stop = self._monitor.record_round(
            train_loss, validation_loss, engine.get_validation_raw_predictions
        )
        self._n_reported_rounds += 1
        n_rounds = self._n_initial_rounds + self._n_reported_rounds
        self.is_finished = should_stop or n_rounds >= self._monitor.max_rounds

    def _build_current_ensemble(self) -> Ensemble:
        """Return the completed rounds. The builder cannot grow while the result is referenced."""
        return self._builder.build_ensemble(self.n_rounds)


def _replay_round(engine: Engine, ensemble: Ensemble, round_index: int) -> None:
    """Add one round of `ensemble` to the engine's raw predictions.

    The result is bit-identical to the original round's, if the bin thresholds are the same.
    """
    leaf_width = ensemble.leaf_width
    for index in range(ensemble.trees_per_round):
        tree_index = round_index * ensemble.trees_per_round + index
        start, stop = ensemble.tree_starts[tree_index : tree_index + 2]
        inner_tasks, leaf_tasks = _create_partition_tasks(
            ensemble.nodes[start:stop], ensemble.bitsets, engine.bin_thresholds
        )
        sizes = BufferSizes(n_leaves=1, n_nodes=stop - start, n_slots=0, n_split_tasks=0)
        batch = SplitBatch.allocate(sizes, n_features=0)
        engine.reset_root()
        engine.find_splits(batch.set_tasks(inner_tasks))
        engine.assign_leaves(batch.set_tasks(leaf_tasks))
        outputs = range(index * leaf_width, (index + 1) * leaf_width)
        engine.add_tree(outputs, ensemble.values[start:stop])


def _create_partition_tasks(
    nodes: Array, bitsets: Integers, bin_thresholds: BinThresholds
) -> tuple[Array, Array]:
    """Return the partition tasks that reproduce the tree with these `nodes`.

    The first array partitions the nodes that have a split child, parents first. The second assigns
    the rows to their leaves.
    """
    tasks, indices = np.zeros(len(nodes), PARTITION_TASK), np.arange(len(nodes))
    is_split = nodes["left"] > 0
    tasks["node"], tasks["left"] = indices, np.where(is_split, nodes["left"], indices)
    tasks["right"] = tasks["left"] + is_split
    for name in ("feature", "missing_left", "is_categorical"):
        tasks[name] = nodes[name]
    has_split_child = is_split[tasks["left"]] | is_split[tasks["right"]]
    has_rows = indices == 0  # The root, and the children of each partitioned node.
    for index in indices[is_split]:
        node, task = nodes[index], tasks[index]
        children = slice(task["left"], task["left"] + 2)
        tasks["depth"][children], has_rows[children] = task["depth"] + 1, has_split_child[index]
        if node["is_categorical"]:
            task["bitset"] = bitsets[int(node["threshold"])]
        else:
            offsets, feature = bin_thresholds.bin_offsets, node["feature"]
            thresholds = bin_thresholds.thresholds[offsets[feature] : offsets[feature + 1]]
            task["bin"] = thresholds.searchsorted(node["threshold"])
    return tasks[has_split_child], tasks[has_rows & ~has_split_child]
