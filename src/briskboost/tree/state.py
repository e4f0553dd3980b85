"""The state of a tree under construction, and the operations that growth policies share.

A node is *searched* for its best split, *expanded* into two children, and *committed* to the tree.
Best-first growth may expand a node speculatively, to save an engine call, and never commit it.
"""

from dataclasses import dataclass

import numpy as np

from briskboost.binning.thresholds import BinThresholds
from briskboost.engines.protocol import NONE, SplitBatch
from briskboost.engines.splitting.gain import (
    LeafBounds,
    evaluate_leaf,
    score_bounded_split,
    unpack_count,
    unpack_hessian,
)
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.math import hash_with_key
from briskboost.jit.structs import Struct
from briskboost.model.ensemble import BITSET_WORDS
from briskboost.utils.dtypes import Array, Integers, Record, make_record_dtype

GROWER_NODE = make_record_dtype(
    parent=np.int32,
    left=np.int32,  # NONE until expanded. The right child follows it.
    position=np.int32,  # In the finished tree; NONE until its parent is committed.
    depth=np.int32,
    n_rows=np.int32,
    slot=np.int32,
    is_partitioned=np.int32,  # Whether its rows have been partitioned between its children.
    key=np.int64,  # A hash of the path from the root, for random draws.
    gain=np.float64,
    lower_bound=np.float64,  # Monotonic constraints bound the leaf values in its subtree.
    upper_bound=np.float64,
)

COUNTERS = make_record_dtype(
    n_nodes=np.int64,
    n_tree_nodes=np.int64,
    queue_head=np.int64,
    queue_tail=np.int64,
    n_bitsets=np.int64,
    symmetric_depth=np.int64,
    n_free_slots=np.int64,
    n_allocated_slots=np.int64,
)

_ROUNDING_NOISE = 1e-12  # Gains below this fraction of the node's score are treated as zero.


@dataclass(frozen=True)
class GrowerState(Struct):
    """The tree grower's parameters and arrays, as a kernel argument."""

    n_rows: int
    max_depth: int
    max_leaves: int
    best_first: int
    symmetric: int
    random_thresholds: int
    speculative_rows: int
    min_slot_rows: int
    bin_thresholds: BinThresholds
    features: Array
    params: Array
    batch: SplitBatch
    counters: Array
    nodes: Array
    splits: Array
    """Each node's best split."""
    queue: Array
    """Nodes waiting to be committed, in order."""
    free_slots: Array
    tree: Array
    bitsets: Integers


@kernel
def initialize_root(state: GrowerState, key: int) -> None:
    """Start a tree, and fill the batch with the tasks for its root."""
    counters = state.counters[0]
    counters.n_nodes = counters.queue_head = counters.queue_tail = counters.symmetric_depth = 0
    counters.n_free_slots = counters.n_allocated_slots = counters.n_bitsets = 0
    counters.n_tree_nodes = 1
    clear_batch(state.batch)
    root = _add_node(state, NONE, 0, state.n_rows, key)  # An upper bound if subsampling.
    state.nodes[root].lower_bound, state.nodes[root].upper_bound = -np.inf, np.inf
    _add_leaf(state, root, 0)
    _request_histogram(state, root, NONE)


@jitable
def clear_batch(batch: SplitBatch) -> None:
    task_counts = batch.task_counts[0]
    task_counts.n_partition_tasks = task_counts.n_histogram_tasks = task_counts.n_split_tasks = 0


@jitable
def read_split(state: GrowerState, task_index: int) -> float:
    """Store the result of a split task, and return its gain."""
    index, params = state.batch.split_tasks[task_index].node, state.params[0]
    split, node = state.batch.splits[task_index], state.nodes[index]
    state.splits[index], node.gain = split, 0.0
    if split.split_key == 0:
        return 0.0
    bounds = _get_leaf_bounds(state, index)
    sums = (split.gradient, split.hessian_count)
    left = (split.left_gradient, split.left_hessian_count)
    _, parent_score = evaluate_leaf(sums, bounds, params)
    gain = score_bounded_split(left, sums, bounds, params) - parent_score
    node.gain = gain if gain > _ROUNDING_NOISE * abs(parent_score) else 0.0
    if split.missing_left == NONE:  # At prediction, missing values go to the larger child.
        is_left_larger = 2 * unpack_hessian(split.left_hessian_count, params) > unpack_hessian(
            split.hessian_count, params
        )
        state.splits[index].missing_left = is_left_larger
    return node.gain


@jitable
def expand_node(state: GrowerState, index: int, search_children: bool) -> None:
    """Create a node's children, and request the histograms of those that might be split."""
    node, split, params = state.nodes[index], state.splits[index], state.params[0]
    left_count = unpack_count(split.left_hessian_count, params)
    n_rows = unpack_count(split.hessian_count, params)
    depth = node.depth + 1
    node.left = _add_node(state, index, depth, left_count, hash_with_key(node.key, 1))
    _add_node(state, index, depth, n_rows - left_count, hash_with_key(node.key, 2))
    _propagate_bounds(state, index)
    small = node.left + (2 * left_count > n_rows)
    large = node.left + (2 * left_count <= n_rows)
    if not (search_children and can_split(state, large, 1)):
        release_slot(state, node.slot)
        return
    node.is_partitioned = 1
    request_partition(state, index, node.left, node.left + 1)
    if node.slot == NONE:
        _request_histogram(state, large, NONE)
        if can_split(state, small, 1):
            _request_histogram(state, small, NONE)
    else:
        state.nodes[large].slot = node.slot
        _request_histogram(state, small, large)


@jitable
def _get_leaf_bounds(state: GrowerState, index: int) -> LeafBounds:
    monotonic_cst = state.features[state.splits[index].feature].monotonic_cst
    return monotonic_cst, state.nodes[index].lower_bound, state.nodes[index].upper_bound


@jitable
def _propagate_bounds(state: GrowerState, index: int) -> None:
    """Below a constrained split, bound both children by the midpoint of their values."""
    split, params, bounds = state.splits[index], state.params[0], _get_leaf_bounds(state, index)
    monotonic_cst, lower_bound, upper_bound = bounds
    left_value, _ = evaluate_leaf((split.left_gradient, split.left_hessian_count), bounds, params)
    right_sums = (
        split.gradient - split.left_gradient,
        split.hessian_count - split.left_hessian_count,
    )
    right_value, _ = evaluate_leaf(right_sums, bounds, params)
    for side in range(2):
        child, sign = state.nodes[state.nodes[index].left + side], monotonic_cst * (2 * side - 1)
        child.lower_bound = (left_value + right_value) / 2 if sign > 0 else lower_bound
        child.upper_bound = (left_value + right_value) / 2 if sign < 0 else upper_bound


@jitable
def commit_split(state: GrowerState, index: int) -> None:
    """Add an expanded node's split to the tree."""
    node, split, counters = state.nodes[index], state.splits[index], state.counters[0]
    tree_node = state.tree[node.position]
    tree_node.feature = split.feature
    tree_node.missing_left = split.missing_left
    tree_node.left = counters.n_tree_nodes
    tree_node.threshold = state.bin_thresholds.thresholds[
        state.bin_thresholds.bin_offsets[split.feature] + split.bin
    ]
    tree_node.is_categorical = state.features[split.feature].is_categorical
    if tree_node.is_categorical:
        tree_node.threshold = counters.n_bitsets
        _copy_bitset(split, state.bitsets[counters.n_bitsets * BITSET_WORDS :])
        counters.n_bitsets += 1
    tree_node.gain = node.gain * state.params[0].gain_unit
    tree_node.count = unpack_count(split.hessian_count, state.params[0])
    for side in range(2):
        _add_leaf(state, node.left + side, counters.n_tree_nodes + side)
    counters.n_tree_nodes += 2


@kernel
def request_leaf_assignment(state: GrowerState) -> tuple[int, int]:
    """Request the partition of all rows into leaves. Return the tree's node and bitset counts."""
    nodes = state.nodes
    clear_batch(state.batch)
    for index in range(state.counters[0].n_nodes):
        node = nodes[index]
        if node.position == NONE:  # Its parent was expanded but never committed.
            node.position = nodes[node.parent].position
        if not node.is_partitioned and (index == 0 or nodes[node.parent].is_partitioned):
            left = state.tree[node.position].left
            request_partition(
                state, index, left or node.position, left + 1 if left else node.position
            )
    return state.counters[0].n_tree_nodes, state.counters[0].n_bitsets


@jitable
def request_partition(state: GrowerState, index: int, left: int, right: int) -> None:
    task_counts, split = state.batch.task_counts[0], state.splits[index]
    partition_task = state.batch.partition_tasks[task_counts.n_partition_tasks]
    partition_task.node = index
    partition_task.depth = state.nodes[index].depth
    partition_task.left = left
    partition_task.right = right
    partition_task.feature = split.feature
    partition_task.bin = split.bin
    partition_task.missing_left = split.missing_left
    partition_task.left_count = unpack_count(split.left_hessian_count, state.params[0])
    partition_task.is_categorical = state.features[split.feature].is_categorical
    _copy_bitset(split, partition_task.bitset)
    task_counts.n_partition_tasks += 1


@jitable
def _copy_bitset(split: Record, out: Integers) -> None:
    for word in range(BITSET_WORDS):
        out[word] = split.bitset[word]


@jitable
def request_split(state: GrowerState, index: int) -> int:
    batch, node = state.batch, state.nodes[index]
    task_index = batch.task_counts[0].n_split_tasks
    batch.task_counts[0].n_split_tasks += 1
    split_task = batch.split_tasks[task_index]
    split_task.node, split_task.slot = index, node.slot
    split_task.lower_bound, split_task.upper_bound = node.lower_bound, node.upper_bound
    split_task.threshold_key = hash_with_key(node.key, 0) | 1 if state.random_thresholds else 0
    return task_index


@jitable
def release_slot(state: GrowerState, slot: int) -> None:
    if slot != NONE:
        state.free_slots[state.counters[0].n_free_slots] = slot
        state.counters[0].n_free_slots += 1


@jitable
def _acquire_slot(state: GrowerState) -> int:
    """Return a free slot, or NONE: both children's histograms are then built from their rows."""
    counters = state.counters[0]
    if counters.n_free_slots:
        counters.n_free_slots -= 1
        return state.free_slots[counters.n_free_slots]
    if counters.n_allocated_slots == len(state.free_slots):
        return NONE
    counters.n_allocated_slots += 1
    return counters.n_allocated_slots - 1


@jitable
def can_split(state: GrowerState, index: int, n_splits: int) -> bool:
    """Return whether the row and depth limits allow `n_splits` more splits below this node."""
    node = state.nodes[index]
    has_min_rows = node.n_rows >= (n_splits + 1) * state.params[0].min_count
    return has_min_rows & (node.depth + n_splits <= state.max_depth)


@jitable
def _request_histogram(state: GrowerState, index: int, sibling: int) -> None:
    task_counts, node = state.batch.task_counts[0], state.nodes[index]
    histogram_task = state.batch.histogram_tasks[task_counts.n_histogram_tasks]
    task_counts.n_histogram_tasks += 1
    # Cache the histogram only if the node's children might need it for subtraction.
    if can_split(state, index, 2 - state.symmetric) and node.n_rows >= state.min_slot_rows:
        node.slot = _acquire_slot(state)
    histogram_task.node, histogram_task.depth, histogram_task.slot = index, node.depth, node.slot
    histogram_task.split_task = histogram_task.sibling_split_task = histogram_task.sibling_slot = (
        NONE
    )
    if can_split(state, index, 1):
        histogram_task.split_task = request_split(state, index)
    if sibling != NONE:
        histogram_task.sibling_split_task = request_split(state, sibling)
        histogram_task.sibling_slot = state.nodes[sibling].slot
    if state.symmetric:  # The split tasks run together, after all histogram tasks.
        histogram_task.split_task = histogram_task.sibling_split_task = NONE


@jitable
def _add_node(state: GrowerState, parent: int, depth: int, n_rows: int, key: int) -> int:
    index = state.counters[0].n_nodes
    state.counters[0].n_nodes += 1
    node = state.nodes[index]
    node.parent, node.depth, node.n_rows, node.key = parent, depth, n_rows, key
    node.left = node.position = node.slot = NONE
    node.is_partitioned, node.gain = 0, 0.0
    return index


@jitable
def _add_leaf(state: GrowerState, index: int, position: int) -> None:
    """Add a node to the tree as a leaf. `commit_split` may later turn it into a split."""
    state.nodes[index].position = position
    tree_node = state.tree[position]
    tree_node.left = tree_node.feature = tree_node.missing_left = tree_node.is_categorical = 0
    tree_node.threshold = tree_node.gain = 0.0
    tree_node.count = state.nodes[index].n_rows
