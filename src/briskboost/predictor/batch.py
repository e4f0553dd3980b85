"""Batch prediction of raw predictions and leaf indices, with the fastest strategy.

Every strategy adds the same float64 values in tree order, so a row's result does not depend on
the strategy, the other rows, the number of threads or the processor.
"""

from collections.abc import Iterator

import numpy as np

from briskboost.data.matrix import RowSubset, StridedMatrix
from briskboost.model.ensemble import Ensemble
from briskboost.predictor.block_reader import BlockReader
from briskboost.predictor.dispatch import get_predictor_cache, plan_prediction
from briskboost.predictor.traversal import PredictionTask, traverse_interleaved, traverse_trees
from briskboost.utils.dtypes import Array, Floats
from briskboost.utils.parallel import thread_map

_LEAVES_PER_BATCH = 1 << 23
_MIN_TREES_PER_BATCH = 16  # With fewer, rereading a large input would take most of the time.
_NO_PREDICTIONS, _NO_LEAVES = np.empty(0), np.empty(0, np.int32)


def predict_raw(ensemble: Ensemble, rows: RowSubset, n_threads: int) -> Floats:
    """Return the raw predictions, of shape (n_rows, n_outputs)."""
    raw_predictions = tile_baseline(ensemble, len(rows))
    _evaluate_trees(ensemble, range(ensemble.n_trees), rows, raw_predictions, None, n_threads)
    return raw_predictions


def add_rounds(
    ensemble: Ensemble, rounds: range, rows: RowSubset, raw_predictions: Floats, n_threads: int
) -> None:
    """Add the trees of consecutive `rounds` to `raw_predictions`, in tree order."""
    expected_shape = len(rows), ensemble.n_outputs
    if raw_predictions.shape != expected_shape or raw_predictions.dtype != np.float64:
        raise ValueError(
            f"raw_predictions must be float64 of shape {expected_shape}, "
            f"got {raw_predictions.dtype} of shape {raw_predictions.shape}."
        )
    tree_range = _get_tree_range(ensemble, rounds)
    _evaluate_trees(ensemble, tree_range, rows, raw_predictions, None, n_threads)


def predict_leaves(ensemble: Ensemble, rows: RowSubset, n_threads: int) -> Array:
    """Return each row's leaf index in each tree, of shape (n_rows, n_trees) in Fortran order."""
    return _find_leaves(ensemble, range(ensemble.n_trees), rows, n_threads).T


def iter_leaf_batches(ensemble: Ensemble, rows: RowSubset, n_threads: int) -> Iterator[Array]:
    """Yield leaf indices of shape (n_batch_trees, n_rows), for batches of whole rounds.

    `rows` is read once for each batch.
    """
    rounds = range(ensemble.n_rounds)
    batch_trees = max(_LEAVES_PER_BATCH // max(len(rows), 1), _MIN_TREES_PER_BATCH)
    batch_rounds = max(batch_trees // ensemble.trees_per_round, 1)
    for start in rounds[::batch_rounds]:
        tree_range = _get_tree_range(ensemble, rounds[start : start + batch_rounds])
        yield _find_leaves(ensemble, tree_range, rows, n_threads)


def tile_baseline(ensemble: Ensemble, n_rows: int) -> Floats:
    """Return the raw predictions before the first tree, of shape (n_rows, n_outputs)."""
    raw_predictions = np.empty((n_rows, ensemble.n_outputs))
    raw_predictions[:] = ensemble.baseline_prediction
    return raw_predictions


def _find_leaves(ensemble: Ensemble, tree_range: range, rows: RowSubset, n_threads: int) -> Array:
    leaves = np.empty((len(tree_range), len(rows)), np.int32)
    _evaluate_trees(ensemble, tree_range, rows, None, leaves, n_threads)
    return leaves


def _get_tree_range(ensemble: Ensemble, rounds: range) -> range:
    if rounds and not 0 <= rounds.start < rounds.stop <= ensemble.n_rounds:
        raise ValueError(f"rounds must be within range({ensemble.n_rounds}), got {rounds}.")
    return range(rounds.start * ensemble.trees_per_round, rounds.stop * ensemble.trees_per_round)


def _evaluate_trees(
    ensemble: Ensemble,
    tree_range: range,
    rows: RowSubset,
    raw_predictions: Floats | None,
    leaves: Array | None,
    n_threads: int,
) -> None:
    """Add the leaf values to `raw_predictions` or, if that is None, write indices to `leaves`."""
    if not (tree_range and len(rows)):
        return
    cache = get_predictor_cache(ensemble)
    cache.check_feature_count(rows.X.shape[1])
    reader = BlockReader.from_rows(rows)
    if reader.is_sparse or reader.is_wide_frame:
        cache, used_features = cache.drop_unused_features(ensemble)
        reader = reader.select_columns(used_features)
    vectorized, is_interleaved, n_threads, task_rows = plan_prediction(
        cache, reader, len(tree_range), n_threads
    )

    def run_task(start: int) -> None:
        row_slice = slice(start, start + task_rows)
        block = reader.read_block(row_slice, dense=vectorized is None)
        task = PredictionTask(
            tree_range.start,
            tree_range.stop,
            _NO_PREDICTIONS if raw_predictions is None else raw_predictions[row_slice],
            _NO_LEAVES if leaves is None else leaves.reshape(-1)[start:],
            len(rows),
        )
        if vectorized is not None:
            vectorized.predict_block(block, task, reader.fill_value)
        elif is_interleaved:
            traverse_interleaved(
                StridedMatrix.from_array(block), cache.get_compact_ensemble(), task
            )
        else:
            traverse_trees(StridedMatrix.from_array(block), cache.ensemble_view, task)

    thread_map(run_task, range(0, len(rows), task_rows), n_threads)
