"""Choose a prediction strategy by estimated cost, and cache the tables of each strategy."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from briskboost.model.ensemble import Ensemble
from briskboost.predictor.block_reader import BlockReader, ColumnCopier
from briskboost.predictor.traversal import CompactEnsemble, EnsembleView
from briskboost.predictor.vectorized.intrinsics import BLOCK_ROWS
from briskboost.utils.dtypes import Integers
from briskboost.utils.weak_cache import WeakIdCache

if TYPE_CHECKING:
    from briskboost.predictor.vectorized.kernels import VectorizedPredictor

SMALL_BATCH_ROWS = 24
"""Vectorized prediction always costs a whole block, which equals traversing this many rows."""

# The unit of cost is one traversal of one tree by one row.
_PROGRAM_COST, _PROGRAM_COST_PER_NODE = 35_000, 5  # To compile the tree programs.
_READ_COST, _QUANTIZE_COST = 0.01, 0.12  # For one value.
_INTERLEAVED_COST = 0.4
_SCATTERED_READ_COST = 3  # If every node of a traversal reads a different memory page.
_VECTORIZED_COST, _VECTORIZED_COST_PER_INSTRUCTION = 0.03, 0.001
_THREAD_START_COST = 10_000
_MAX_TASK_COST = 1 << 19

_NAN_SAMPLE_ROWS = 8


class CompileBudget:
    """Defers JIT compilation of the faster kernels until `remaining_traversals` reaches 0.

    A first fit then does not wait for the compiler unless it makes many predictions.
    """

    remaining_traversals: float = 50_000_000
    """Rows times trees, for the whole process."""


def allow_compilation() -> None:
    """Stop deferring compilation. Called when the user requests predictions, which amortize it."""
    CompileBudget.remaining_traversals = 0


class PredictorCache:
    """The lazily built prediction tables of one ensemble."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble_view = EnsembleView.from_ensemble(ensemble)
        self.vectorized: VectorizedPredictor | None = None
        self._n_features = int(ensemble.nodes["feature"].max(initial=0)) + 1
        self._compact: CompactEnsemble | None = None
        self._traversal_cost = 0.0
        self._used_features_cache: tuple[PredictorCache, Integers] | None = None

    def check_feature_count(self, n_features: int) -> None:
        if n_features < self._n_features:  # Kernels do not check bounds.
            raise ValueError(
                f"The trees need {self._n_features} features, but the input has {n_features}."
            )

    def get_compact_ensemble(self) -> CompactEnsemble:
        if self._compact is None:
            self._compact = CompactEnsemble.from_view(self.ensemble_view, self._n_features)
        return self._compact

    def should_interleave(self, X: Any) -> bool:
        """Return whether interleaved traversal is likely faster. It is correct for any `X`."""
        if CompileBudget.remaining_traversals > 0 or len(self.ensemble_view.bitsets):
            return False
        is_dense = type(X) in (np.ndarray, ColumnCopier)
        return is_dense and not np.isnan(X[:_NAN_SAMPLE_ROWS, :]).any()

    def select_vectorized_predictor(
        self, n_rows: int, row_cost: float, is_sparse: bool, n_threads: int
    ) -> "VectorizedPredictor | None":
        """Return the vectorized predictor, or None if traversal at `row_cost` is faster.

        Tree programs are compiled once the traversals so far, including this one, cost as much.
        A model that predicts a few hundred rows once, as in a search, therefore never builds them.
        """
        if n_rows <= SMALL_BATCH_ROWS:
            return None
        if self.vectorized is None:
            cost = n_rows * row_cost
            self._traversal_cost += cost / _choose_thread_count(cost, n_threads)
            CompileBudget.remaining_traversals -= cost
            program_cost = _PROGRAM_COST + _PROGRAM_COST_PER_NODE * len(self.ensemble_view.nodes)
            if self._traversal_cost < program_cost or CompileBudget.remaining_traversals > 0:
                return None
            from briskboost.predictor.vectorized.kernels import VectorizedPredictor

            self.vectorized = VectorizedPredictor(self.ensemble_view)
        n_quantized = 0 if is_sparse else self.vectorized.n_quantized_features
        return self.vectorized if n_quantized * _QUANTIZE_COST < row_cost else None

    def drop_unused_features(self, ensemble: Ensemble) -> tuple["PredictorCache", Integers]:
        """Return a cache for input with only the features that the trees use, and their indices."""
        if self._used_features_cache is None:
            nodes = ensemble.nodes.copy()
            features, nodes["feature"] = np.unique(nodes["feature"], return_inverse=True)
            self._used_features_cache = PredictorCache(replace(ensemble, nodes=nodes)), features
        return self._used_features_cache


_CACHES: WeakIdCache[PredictorCache] = WeakIdCache()


def get_predictor_cache(ensemble: Ensemble) -> PredictorCache:
    """Return the cache of `ensemble`, which lives as long as `ensemble` does."""
    return _CACHES.get_by_id(id(ensemble)) or _CACHES.put(ensemble, PredictorCache(ensemble))


class PredictionPlan(NamedTuple):
    vectorized: "VectorizedPredictor | None"
    """None for traversal."""
    is_interleaved: bool
    n_threads: int
    task_rows: int


def plan_prediction(
    cache: PredictorCache, reader: BlockReader, n_trees: int, max_threads: int
) -> PredictionPlan:
    """Choose the strategy, the number of threads and the rows in each task."""
    n_rows, X = len(reader.rows), reader.rows.X
    is_interleaved = cache.should_interleave(X)
    row_cost = n_trees * (_INTERLEAVED_COST if is_interleaved else 1)
    row_cost *= _SCATTERED_READ_COST if reader.is_wide_column_major else 1
    is_sparse = reader.sparse_columns is not None
    vectorized = cache.select_vectorized_predictor(n_rows, row_cost, is_sparse, max_threads)
    if vectorized is not None:
        instruction_cost = vectorized.instructions_per_tree * _VECTORIZED_COST_PER_INSTRUCTION
        tree_cost = _VECTORIZED_COST + instruction_cost
        row_cost = n_trees * tree_cost + vectorized.n_quantized_features * _QUANTIZE_COST
    read_cost = 0 if reader.is_sparse else X.shape[1] * _READ_COST
    n_threads = _choose_thread_count(n_rows * (row_cost + read_cost), max_threads)
    max_rows = min(int(_MAX_TASK_COST / row_cost), reader.get_max_block_rows(vectorized is None))
    task_rows = _choose_task_rows(n_rows, max_rows, n_threads)
    return PredictionPlan(vectorized, is_interleaved, n_threads, task_rows)


def _choose_thread_count(cost: float, max_threads: int) -> int:
    """Minimize `n * _THREAD_START_COST + cost / n`, because threads start sequentially."""
    return max(1, min(max_threads, math.isqrt(int(cost / _THREAD_START_COST))))


def _choose_task_rows(n_rows: int, max_rows: int, n_threads: int) -> int:
    """Return a multiple of `BLOCK_ROWS` that gives each thread the same number of tasks."""
    n_tasks = -(-n_rows // (max(max_rows, 1) * n_threads)) * n_threads
    return -(-n_rows // (n_tasks * BLOCK_ROWS)) * BLOCK_ROWS
