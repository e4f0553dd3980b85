"""The tree grower, which decides what to split and delegates all per-row work to an engine."""

from dataclasses import dataclass, field

import numpy as np

from briskboost.engines import protocol
from briskboost.engines.base import Engine
from briskboost.engines.protocol import BufferSizes, SplitBatch, SplitParams
from briskboost.jit.decorators import bind_arguments
from briskboost.model.ensemble import BITSET_WORDS, TREE_NODE, Tree
from briskboost.tree.feature_sampler import FeatureSampler, sample_features
from briskboost.tree.leaves import (
    SUBTREE,
    LeafSolver,
    MonotonicState,
    enforce_monotonic_constraints,
)
from briskboost.tree.policies import schedule_from_queue, schedule_symmetric
from briskboost.tree.state import (
    COUNTERS,
    GROWER_NODE,
    GrowerState,
    initialize_root,
    request_leaf_assignment,
)
from briskboost.utils.dtypes import Floats, Integers

MAX_SYMMETRIC_DEPTH = 16
MAX_LEAF_NODES = 65_536
_SEARCHED_FEATURES_PER_CALL = 1 << 22


@dataclass(frozen=True)
class TreeParams:
    """The parameters that limit the structure of a tree."""

    max_depth: int | None
    max_leaf_nodes: int | None
    symmetric: bool
    max_features: int | float | str
    """A count, a fraction, "sqrt" or "log2" of the features that are not constant."""
    leaf_width: int = 1
    """1 for a tree per output, or else the number of outputs."""
    random_thresholds: bool = False
    """Whether to evaluate only one random threshold per feature."""
    interaction_groups: list[Integers] = field(default_factory=list)
    """If not empty, the split features on each path must all be in one of these groups."""


class TreeGrower:
    """Grows one tree at a time from an engine's gradients, reusing its buffers."""

    def __init__(
        self,
        engine: Engine,
        tree_params: TreeParams,
        split_params: SplitParams,
        learning_rate: float,
    ) -> None:
        self._engine = engine
        n_rows, n_features = engine.n_training_rows, engine.bin_thresholds.n_features
        max_depth = min(tree_params.max_depth or n_rows, n_rows)
        max_possible_leaves = max(
            1, min(n_rows // split_params.min_samples_leaf, 2 ** min(max_depth, 31))
        )
        max_leaves = min(tree_params.max_leaf_nodes or max_possible_leaves, max_possible_leaves)
        buffer_sizes = _compute_buffer_sizes(engine, tree_params, max_possible_leaves, max_leaves)
        engine.allocate_buffers(buffer_sizes)
        self._batch = SplitBatch.allocate(buffer_sizes, n_features)
        self._state = GrowerState(
            n_rows=n_rows,
            max_depth=max_depth,
            max_leaves=max_leaves,
            best_first=int(max_leaves < max_possible_leaves),
            symmetric=int(tree_params.symmetric),
            random_thresholds=int(tree_params.random_thresholds),
            speculative_rows=engine.speculative_rows,
            min_slot_rows=0 if tree_params.symmetric else engine.min_slot_rows,
            bin_thresholds=engine.bin_thresholds,
            features=engine.features,
            params=engine.params,
            batch=self._batch,
            counters=np.zeros(1, COUNTERS),
            nodes=np.zeros(buffer_sizes.n_nodes, GROWER_NODE),
            splits=np.zeros(buffer_sizes.n_nodes, protocol.SPLIT_INFO),
            queue=np.zeros(buffer_sizes.n_nodes, np.int32),
            free_slots=np.zeros(buffer_sizes.n_slots, np.int32),
            tree=np.zeros(2 * max_leaves, TREE_NODE),
            bitsets=np.zeros((max_leaves, BITSET_WORDS), np.int64),
        )
        self._values = np.zeros((2 * max_leaves, tree_params.leaf_width))
        self._solver = LeafSolver(engine, self._batch, split_params, learning_rate)
        self._find_splits = (
            engine.find_symmetric_split if tree_params.symmetric else engine.find_splits
        )
        policy = schedule_symmetric if tree_params.symmetric else schedule_from_queue
        self._initialize_root, self._schedule_batch, self._request_leaf_assignment = (
            bind_arguments(function, self._state)
            for function in (initialize_root, policy, request_leaf_assignment)
        )
        self._sample_features = self._enforce_monotonic_constraints = None
        groups = tree_params.interaction_groups
        sampler = FeatureSampler.from_params(
            engine.bin_thresholds.is_constant, tree_params.max_features, groups
        )
        if sampler.n_sampled_features < sampler.n_nonconstant or groups:
            self._sample_features = bind_arguments(sample_features, self._state, sampler)
        if engine.features["monotonic_cst"].any():
            subtrees = np.zeros(2 * max_leaves, SUBTREE)
            constraints = MonotonicState(
                self._state.tree, engine.features, subtrees, self._values, tree_params.leaf_width
            )
            self._enforce_monotonic_constraints = bind_arguments(
                enforce_monotonic_constraints, constraints
            )

    def grow(self, key: int) -> Tree:
        """Fit a tree to the engine's gradients. The result is valid until the next call."""
        self._initialize_root(key)
        while True:
            if self._sample_features:
                self._sample_features()
            self._find_splits(self._batch)
            if not self._schedule_batch():
                break
        n_nodes, n_bitsets = self._request_leaf_assignment()
        self._engine.assign_leaves(self._batch)
        return Tree(self._state.tree[:n_nodes], self._state.bitsets[:n_bitsets])

    def compute_leaf_values(self, tree: Tree, outputs: range) -> Floats:
        """Return the loss-minimizing leaf values as (n_nodes, n_outputs), zero for other nodes."""
        n_nodes = len(tree.nodes)
        for column, output in enumerate(outputs):
            self._values[:n_nodes, column] = self._solver.solve(n_nodes, output)
            if self._enforce_monotonic_constraints:
                self._enforce_monotonic_constraints(n_nodes, column)
        return self._values[:n_nodes]


def _compute_buffer_sizes(
    engine: Engine, tree_params: TreeParams, max_possible_leaves: int, max_leaves: int
) -> BufferSizes:
    # In best-first growth, speculative nodes can outnumber committed ones.
    # See `policies._expand_front`.
    n_nodes = 2 * min(max_possible_leaves, 4 * max_leaves)
    if tree_params.symmetric:
        return BufferSizes(max_leaves, n_nodes, n_slots=max_leaves, n_split_tasks=max_leaves + 1)
    n_split_tasks = min(
        max_leaves + 2, max(64, _SEARCHED_FEATURES_PER_CALL // engine.bin_thresholds.n_features)
    )
    return BufferSizes(
        max_leaves, n_nodes, min(max_leaves, engine.max_histogram_slots), n_split_tasks
    )
