"""Compute the raw predictions after each round from the rows' leaf indices."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from briskboost.jit.decorators import bind_arguments, kernel
from briskboost.jit.intrinsics import as_span
from briskboost.model.ensemble import Ensemble
from briskboost.predictor.batch import tile_baseline
from briskboost.predictor.dispatch import get_predictor_cache
from briskboost.predictor.traversal import EnsembleView, add_leaf_values
from briskboost.utils.dtypes import Array, Floats
from briskboost.utils.weak_cache import WeakIdCache

_VALUES_PER_CHUNK = 1 << 15  # A chunk should still be in the CPU cache for the inverse link.
_BOUND_KERNELS: WeakIdCache[Callable[..., None]] = WeakIdCache()


def iter_raw_stages(
    ensemble: Ensemble, n_rows: int, leaf_batches: Iterable[Array]
) -> Iterator[Floats]:
    """Yield raw predictions in chunks of shape (n_chunk_rounds, n_rows, n_outputs).

    `leaf_batches` has the format of `iter_leaf_batches`.
    """
    raw_predictions = tile_baseline(ensemble, n_rows)
    trees_per_round, tree_start = ensemble.trees_per_round, 0
    chunk_trees = (_VALUES_PER_CHUNK // (raw_predictions.size + 1) + 1) * trees_per_round
    accumulate_stages = _BOUND_KERNELS.get_by_id(id(ensemble)) or _BOUND_KERNELS.put(
        ensemble, bind_arguments(_accumulate_stages, get_predictor_cache(ensemble).ensemble_view)
    )
    for leaves in leaf_batches:
        for start in range(0, len(leaves), chunk_trees):
            chunk = leaves[start : start + chunk_trees]
            stages = np.empty((len(chunk) // trees_per_round, *raw_predictions.shape))
            accumulate_stages(tree_start, chunk, raw_predictions, stages)
            tree_start += len(chunk)
            yield stages


@kernel
def _accumulate_stages(
    trees: EnsembleView, tree_start: int, leaves: Array, raw_predictions: Floats, stages: Floats
) -> None:
    """Add the trees to `raw_predictions`, and copy that to `stages` after each round."""
    (n_rows, n_outputs), tree = raw_predictions.shape, tree_start
    leaf_indices, totals, stage = as_span(leaves), as_span(raw_predictions), as_span(stages)
    for _ in range(stages.shape[0]):
        for _ in range(n_outputs // trees.leaf_width):
            add_leaf_values(trees, tree, leaf_indices[:n_rows], totals, n_outputs)
            leaf_indices, tree = leaf_indices[n_rows:], tree + 1
        for i in range(len(totals)):
            stage[i] = totals[i]
        stage = stage[len(totals) :]
