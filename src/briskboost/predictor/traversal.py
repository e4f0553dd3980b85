"""Predict by traversing trees node by node.

`traverse_trees` needs no preprocessing. The interleaved kernels use a `CompactEnsemble` and run
ten traversals at once, with their node indices in registers: ten rows in one tree for a batch,
or one row in ten trees for single rows and small batches.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskboost.data.matrix import StridedMatrix
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.dispatch import bind_unchecked
from briskboost.jit.intrinsics import allocate_stack_int64, as_span, is_unordered, select_branchless
from briskboost.jit.spans import reinterpret_span
from briskboost.jit.structs import Struct
from briskboost.losses.links import compute_binary_probabilities
from briskboost.model.ensemble import BITSET_WORDS, Ensemble, is_in_bitset
from briskboost.predictor.vectorized.intrinsics import BLOCK_ROWS
from briskboost.utils.dtypes import Array, Floats, Integers, Record, make_record_dtype

_TRAVERSAL_BLOCK_ROWS = 128
_GROUP_SIZE = 10  # The number of interleaved traversals.
_INTERLEAVED_BLOCK_ROWS = 12 * _GROUP_SIZE

# The fields that most traversal steps need, in half the memory of a `TREE_NODE`. `left` is an index
# into the whole ensemble. A leaf is its own child, and a categorical split has a NaN threshold.
_COMPACT_NODE = make_record_dtype(threshold=np.float64, feature=np.uint32, left=np.int32)


@dataclass(frozen=True)
class EnsembleView(Struct):
    """The arrays of an `Ensemble`, as a kernel argument."""

    nodes: Array
    values: Floats
    bitsets: Integers
    tree_starts: Integers
    leaf_width: int
    baseline_prediction: Floats

    @classmethod
    def from_ensemble(cls, ensemble: Ensemble) -> "EnsembleView":
        requirements: Any = ["C_CONTIGUOUS", "ALIGNED"]
        return cls(
            np.require(ensemble.nodes, None, requirements),
            np.require(ensemble.values, None, requirements),
            np.require(ensemble.bitsets, None, requirements),
            np.require(ensemble.tree_starts, None, requirements),
            ensemble.leaf_width,
            np.array(ensemble.baseline_prediction, np.float64),
        )


@dataclass(frozen=True)
class PredictionTask(Struct):
    """A range of trees and its output. One of `raw_predictions` and `leaves` is empty."""

    tree_start: int
    tree_stop: int
    raw_predictions: Floats
    """Shape (n_rows, n_outputs)."""
    leaves: Array
    leaf_stride: int
    """The distance in `leaves` between consecutive trees."""


@jitable
def get_next_node(node: Record, value: float, bitsets: Integers, has_bitsets: bool) -> int:
    """Return the index, within its tree, of the child of `node` that `value` goes to."""
    goes_right = (value > node.threshold) | ((value != value) & (node.missing_left == 0))
    if has_bitsets and node.is_categorical and value == value:
        bitset = bitsets[int(node.threshold) * BITSET_WORDS :]
        goes_right = is_in_bitset(bitset, int(value) & 255)
    return node.left + goes_right


@jitable
def traverse_rows(
    trees: EnsembleView, tree: int, matrix: StridedMatrix, row_start: int, node_indices: Integers
) -> None:
    """Advance each row's entry of `node_indices` to a leaf, in place.

    All rows advance one depth at a time, so their reads overlap and no branch depends on the data.
    """
    nodes = trees.nodes[trees.tree_starts[tree] :]
    values = matrix.values[row_start * matrix.row_stride :]
    rows, positions, n_active = (
        allocate_stack_int64(BLOCK_ROWS),
        allocate_stack_int64(BLOCK_ROWS),
        len(node_indices),
    )
    for i in range(n_active):
        rows[i], positions[i] = i, node_indices[i]
    while n_active:
        # Compacting the active rows is slow, so rows at a leaf stay until half are at leaves.
        n_unfinished = n_active
        while 2 * n_unfinished > n_active:
            n_unfinished = 0
            for i in range(n_active):
                node = nodes[positions[i]]
                value = values[rows[i] * matrix.row_stride + node.feature * matrix.column_stride]
                child = get_next_node(node, value, trees.bitsets, True)
                positions[i] = position = select_branchless(node.left != 0, child, positions[i])
                n_unfinished += nodes[position].left != 0
        for i in range(n_active):
            node_indices[rows[i]] = positions[i]
        n_remaining = 0
        for i in range(n_active if n_unfinished else 0):
            rows[n_remaining], positions[n_remaining] = rows[i], positions[i]
            n_remaining += nodes[positions[i]].left != 0
        n_active = n_remaining


@jitable
def add_leaf_values(
    trees: EnsembleView, tree: int, leaves: Integers, totals: Floats, row_stride: int
) -> None:
    """Add the value of each row's leaf to `totals`, whose rows are `row_stride` apart."""
    leaf_width = trees.leaf_width
    values = trees.values[trees.tree_starts[tree] * leaf_width :]
    totals = totals[tree * leaf_width % len(trees.baseline_prediction) :]
    if leaf_width == 1:
        for i in range(len(leaves)):
            totals[i * row_stride] += values[leaves[i]]
        return
    for i in range(len(leaves)):
        for output in range(leaf_width):
            totals[i * row_stride + output] += values[leaves[i] * leaf_width + output]


@jitable
def store_leaf_indices(tree: int, leaves: Integers, task: PredictionTask, row_start: int) -> None:
    out = task.leaves[(tree - task.tree_start) * task.leaf_stride + row_start :]
    for i in range(len(leaves)):
        out[i] = leaves[i]


@kernel
def traverse_trees(matrix: StridedMatrix, trees: EnsembleView, task: PredictionTask) -> None:
    n_outputs, buffer = len(trees.baseline_prediction), allocate_stack_int64(_TRAVERSAL_BLOCK_ROWS)
    for start in range(0, matrix.n_rows, _TRAVERSAL_BLOCK_ROWS):
        leaves = buffer[: matrix.n_rows - start]
        for tree in range(task.tree_start, task.tree_stop):
            for i in range(len(leaves)):
                leaves[i] = 0
            traverse_rows(trees, tree, matrix, start, leaves)
            if len(task.raw_predictions):
                totals = task.raw_predictions[start * n_outputs :]
                add_leaf_values(trees, tree, leaves, totals, n_outputs)
            else:
                store_leaf_indices(tree, leaves, task, start)


@dataclass(frozen=True)
class CompactEnsemble(Struct):
    """An ensemble with 16-byte nodes, for interleaved traversal."""

    trees: EnsembleView
    n_features: int
    nodes: Array
    roots: Integers
    """Padded to a multiple of `_GROUP_SIZE` by repeating the last root."""
    max_depths: Integers
    """For each group of `_GROUP_SIZE` trees."""

    @classmethod
    def from_view(cls, trees: EnsembleView, n_features: int) -> "CompactEnsemble":
        roots = trees.tree_starts[:-1]
        roots = np.concatenate([roots, roots[-1:].repeat(-len(roots) % _GROUP_SIZE)])
        max_depths = np.zeros(len(roots) // _GROUP_SIZE, np.int64)
        nodes = np.zeros(len(trees.nodes), _COMPACT_NODE)
        compact = cls(trees, n_features, nodes, roots, max_depths)
        _fill_compact_nodes(compact)
        return compact


@kernel
def _fill_compact_nodes(compact: CompactEnsemble) -> None:
    """Fill `nodes` and `max_depths`. Until a node is visited, its `left` holds its depth."""
    trees, nodes = compact.trees, compact.nodes
    for tree in range(len(trees.tree_starts) - 1):
        root, max_depth = trees.tree_starts[tree], compact.max_depths[tree // _GROUP_SIZE]
        for index in range(root, trees.tree_starts[tree + 1]):
            source, target = trees.nodes[index], nodes[index]
            depth, target.feature = target.left, source.feature
            target.threshold, target.left = np.inf, index
            max_depth = depth if depth > max_depth else max_depth
            if source.left:
                target.threshold = np.nan if source.is_categorical else source.threshold
                target.left = root + source.left
                nodes[target.left].left = nodes[target.left + 1].left = depth + 1
        compact.max_depths[tree // _GROUP_SIZE] = max_depth


@kernel
def traverse_interleaved(
    matrix: StridedMatrix, compact: CompactEnsemble, task: PredictionTask
) -> None:
    """As `traverse_trees`, and over twice as fast unless NaN or categorical splits are common."""
    trees, roots = compact.trees, allocate_stack_int64(_GROUP_SIZE)
    buffer, offsets = (
        allocate_stack_int64(_INTERLEAVED_BLOCK_ROWS),
        allocate_stack_int64(_INTERLEAVED_BLOCK_ROWS),
    )
    n_outputs, values, stride = len(trees.baseline_prediction), matrix.values, matrix.column_stride
    for start in range(0, matrix.n_rows, _INTERLEAVED_BLOCK_ROWS):
        leaves = buffer[: matrix.n_rows - start]
        for i in range(_INTERLEAVED_BLOCK_ROWS):  # A short block is padded with its first row.
            offsets[i] = (start + (i if i < len(leaves) else 0)) * matrix.row_stride
        for tree in range(task.tree_start, task.tree_stop):
            root, depth = compact.roots[tree], compact.max_depths[tree // _GROUP_SIZE]
            for i in range(_GROUP_SIZE):
                roots[i] = root
            for row in range(0, len(leaves), _GROUP_SIZE):
                _traverse_group(compact, roots, depth, values, offsets[row:], stride, buffer[row:])
            for i in range(len(leaves)):
                leaves[i] -= root
            if len(task.raw_predictions):
                totals = task.raw_predictions[start * n_outputs :]
                add_leaf_values(trees, tree, leaves, totals, n_outputs)
            else:
                store_leaf_indices(tree, leaves, task, start)


def make_row_predictor(compact: CompactEnsemble, dtype: Any) -> Callable[[Floats, Array], float]:
    """Return a function of `(raw_predictions, features)` that fills `raw_predictions`.

    The function returns the last raw prediction, and validates nothing. Both arguments must be
    contiguous, 1-D or 2-D, and `features` must have `dtype`. For one row and one output,
    `raw_predictions` may be empty, or have length 2 to receive the two class probabilities.
    The caller must keep `compact` alive.
    """
    return bind_unchecked(_predict_rows, compact, np.empty((0, 0)), np.empty((0, 0), dtype))


def make_leaf_predictor(compact: CompactEnsemble, dtype: Any) -> Callable[[Array, Array], None]:
    """As `make_row_predictor`, but fill int32 leaf indices of shape (n_trees, n_rows)."""
    leaves, features = np.empty((0, 0), np.int32), np.empty((0, 0), dtype)
    return bind_unchecked(_predict_row_leaves, compact, leaves, features)


@kernel
def _predict_rows(compact: CompactEnsemble, raw_predictions: Floats, features: Array) -> float:
    """All rows traverse one group of trees while that group is in the CPU cache."""
    trees, values, totals = compact.trees, as_span(features), as_span(raw_predictions)
    n_trees, n_outputs = len(trees.tree_starts) - 1, len(trees.baseline_prediction)
    leaf_width = trees.leaf_width
    if not len(totals):
        totals = reinterpret_span(allocate_stack_int64(1), totals)
    n_rows, buffer = len(values) // compact.n_features, allocate_stack_int64(_GROUP_SIZE)
    for row in range(n_rows):
        for output in range(n_outputs):
            totals[row * n_outputs + output] = trees.baseline_prediction[output]
    group_offset = offset = 0  # The first output of the group, and of the current tree.
    for group in range(len(compact.max_depths)):
        leaves = buffer[: n_trees - group * _GROUP_SIZE]
        for row in range(n_rows):
            _traverse_tree_group(compact, group, values[row * compact.n_features :], buffer)
            row_totals, offset = totals[row * n_outputs :], group_offset
            if n_outputs == 1:
                total = row_totals[0]
                for i in range(len(leaves)):
                    total += trees.values[leaves[i]]
                row_totals[0] = total
                continue
            for i in range(len(leaves)):
                for output in range(leaf_width):
                    row_totals[offset + output] += trees.values[leaves[i] * leaf_width + output]
                offset = offset + leaf_width if offset + leaf_width < n_outputs else 0
        group_offset = offset
    last_prediction = totals[n_rows * n_outputs - 1]
    if len(totals) > n_rows * n_outputs:
        totals[0], totals[1] = compute_binary_probabilities(last_prediction)
    return last_prediction


@kernel
def _predict_row_leaves(compact: CompactEnsemble, result: Array, features: Array) -> None:
    values, out, leaves = as_span(features), as_span(result), allocate_stack_int64(_GROUP_SIZE)
    n_trees, n_rows = len(compact.trees.tree_starts) - 1, len(values) // compact.n_features
    for group in range(len(compact.max_depths)):
        tree_start = group * _GROUP_SIZE
        for row in range(n_rows):
            _traverse_tree_group(compact, group, values[row * compact.n_features :], leaves)
            for i in range(len(leaves[: n_trees - tree_start])):
                out[(tree_start + i) * n_rows + row] = leaves[i] - compact.roots[tree_start + i]


@jitable(inline=True)
def _traverse_tree_group(
    compact: CompactEnsemble, group: int, values: Array, leaves: Integers
) -> None:
    """Find the leaf of one row, `values`, in each tree of `group`."""
    roots, offsets = compact.roots[group * _GROUP_SIZE :], allocate_stack_int64(_GROUP_SIZE)
    for i in range(_GROUP_SIZE):
        offsets[i] = 0
    _traverse_group(compact, roots, compact.max_depths[group], values, offsets, 1, leaves)


@jitable(inline=True)
def _traverse_group(
    compact: CompactEnsemble,
    roots: Integers,
    max_depth: int,
    values: Array,
    offsets: Integers,
    stride: int,
    leaves: Integers,
) -> None:
    """Traversal i starts at `roots[i]`, and its feature f is `values[offsets[i] + f * stride]`."""
    positions, position_sum = allocate_stack_int64(_GROUP_SIZE), 0
    for i in range(_GROUP_SIZE):
        positions[i] = roots[i]
    for _ in range(max_depth):
        previous_sum, position_sum = position_sum, 0
        for i in range(_GROUP_SIZE):
            positions[i] = _get_next_compact_node(compact, positions[i], values, offsets[i], stride)
            position_sum += positions[i]
        if position_sum == previous_sum:  # Children follow their parents, so none has moved.
            break
    for i in range(_GROUP_SIZE):  # With only constant indices, `positions` can be in registers.
        leaves[i] = positions[i]


@jitable(inline=True)
def _get_next_compact_node(
    compact: CompactEnsemble, index: int, values: Array, offset: int, stride: int
) -> int:
    node = compact.nodes[index]
    value, left = np.float64(values[offset + node.feature * stride]), node.left
    if is_unordered(node.threshold, value):
        full_node = compact.trees.nodes[index]
        child = get_next_node(full_node, float(value), compact.trees.bitsets, True)
        side = child - full_node.left
        return left + (side if full_node.left else 0)
    return left + (not node.threshold >= value)
