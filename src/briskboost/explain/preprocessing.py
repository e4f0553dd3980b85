"""Precompute the per-tree tables for SHAP, which do not depend on the explained rows."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.special import roots_legendre

from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.simd import N_LANES
from briskboost.jit.structs import Struct
from briskboost.model.ensemble import Ensemble
from briskboost.utils.dtypes import Array, Floats, Integers, make_record_dtype

# A tree's splits are listed depth first, and numbered from its root. Edge `2 * split + side` leads
# to a split's left (0) or right (1) child.
_SHAP_SPLIT = make_record_dtype(
    left_fraction=np.float64,  # Of the training weight at this split.
    zero_fraction=np.float64,  # The product of the fractions of the group's ancestor edges.
    node=np.int32,  # The index within its tree.
    group=np.int32,  # The feature group.
    depth=np.int32,
    edge=np.int32,  # The incoming edge, or -1 at the root.
    previous_edge=np.int32,  # The nearest ancestor edge of the same group, or -1.
    n_groups=np.int32,  # The distinct groups on its path, including its own.
)
_STACK_ENTRY = make_record_dtype(path_probability=np.float64, node=np.int32, edge=np.int32)


@dataclass(frozen=True)
class ShapTables(Struct):
    """The splits and the quadrature rule of each tree."""

    splits: Array
    """The splits of all trees, concatenated."""
    split_offsets: Integers
    points: Floats
    weights: Floats
    quadrature_ranges: Integers
    """Each tree's start and stop in `points` and `weights`. Shape (n_trees, 2)."""
    n_depths: int
    feature_to_index: Integers
    """Each feature's index among the features that are read from the input."""


def build_shap_tables(
    ensemble: Ensemble, feature_to_group: Integers, feature_to_index: Integers
) -> tuple[ShapTables, Floats]:
    """Return the tables, and each output's mean raw prediction over the training rows."""
    n_trees, tree_sizes = ensemble.n_trees, np.diff(ensemble.tree_starts)
    covers = ensemble.nodes["count"] if ensemble.covers is None else ensemble.covers
    state = _PreprocessState(
        ensemble.nodes,
        np.ascontiguousarray(covers, np.float64),
        ensemble.values,
        ensemble.leaf_width,
        ensemble.tree_starts,
        feature_to_group,
        splits=np.empty((len(ensemble.nodes) - n_trees) // 2, _SHAP_SPLIT),
        split_offsets=(ensemble.tree_starts - np.arange(n_trees + 1)) // 2,
        max_groups=np.zeros(n_trees, np.int64),
        expected_values=ensemble.baseline_prediction.copy(),
        last_edges=np.full(feature_to_group.max() + 1, -1),
        stack=np.empty(tree_sizes.max(initial=0), _STACK_ENTRY),
    )
    _preprocess_trees(state)
    # With n feature groups on a path, the integrand has degree n - 1.
    orders, order_index = np.unique((state.max_groups + 1) // 2, return_inverse=True)
    padding = np.full((2, N_LANES), 0.5)  # Points are read a whole vector at a time.
    points, weights = np.hstack([*map(_compute_gauss_legendre, orders.tolist()), padding])
    stops = orders.cumsum()
    quadrature_ranges = np.column_stack([stops - orders, stops])[order_index]
    n_depths = int(state.splits["depth"].max(initial=0)) + 1
    splits, offsets = state.splits, state.split_offsets
    return ShapTables(
        splits, offsets, points, weights, quadrature_ranges, n_depths, feature_to_index
    ), state.expected_values


@functools.cache
def _compute_gauss_legendre(order: int) -> Floats:
    """Return points and weights that integrate a polynomial of degree < `2 * order` on [0, 1]."""
    if order == 0:  # A tree that is one leaf.
        return np.empty((2, 0))
    points, weights = roots_legendre(order)
    return np.array([points + 1, weights]) / 2


@dataclass(frozen=True)
class _PreprocessState(Struct):
    nodes: Array
    covers: Floats
    values: Floats
    leaf_width: int
    tree_starts: Integers
    feature_to_group: Integers
    splits: Array
    split_offsets: Integers
    max_groups: Integers
    expected_values: Floats
    last_edges: Integers
    """For each feature group, its last edge on the path to the current node."""
    stack: Array


@jitable
def get_edge_fraction(splits: Array, edge: int) -> float:
    left_fraction = splits[edge >> 1].left_fraction
    return 1 - left_fraction if edge & 1 else left_fraction


@kernel
def _preprocess_trees(state: _PreprocessState) -> None:
    stack, last_edges, leaf_width = state.stack, state.last_edges, state.leaf_width
    for tree in range(len(state.max_groups)):
        root, splits = state.tree_starts[tree], state.splits[state.split_offsets[tree] :]
        expected_values = state.expected_values[tree * leaf_width % len(state.expected_values) :]
        stack[0].path_probability, stack[0].node, stack[0].edge = 1.0, 0, -1
        stack_size, n_splits = 1, 0
        while stack_size:
            stack_size -= 1
            entry = stack[stack_size]
            path_probability, edge, node = (
                entry.path_probability,
                entry.edge,
                state.nodes[root + entry.node],
            )
            if node.left == 0:
                for output in range(leaf_width):
                    expected_values[output] += (
                        path_probability * state.values[(root + entry.node) * leaf_width + output]
                    )
                continue
            split = splits[n_splits]
            split.node, split.edge, split.depth, split.n_groups = entry.node, edge, 0, 0
            if edge >= 0:
                parent = splits[edge >> 1]
                _unwind_edges(splits, n_splits - 1, edge >> 1, last_edges)
                last_edges[parent.group] = edge
                split.depth, split.n_groups = parent.depth + 1, parent.n_groups
            split.group = state.feature_to_group[node.feature]
            split.previous_edge = previous_edge = last_edges[split.group]
            if previous_edge < 0:
                split.zero_fraction = 1.0
                split.n_groups += 1
            else:
                split.zero_fraction = splits[previous_edge >> 1].zero_fraction * get_edge_fraction(
                    splits, previous_edge
                )
            left, right = state.covers[root + node.left], state.covers[root + node.left + 1]
            split.left_fraction = left / (left + right) if left + right > 0 else 0.5
            state.max_groups[tree] = max(state.max_groups[tree], split.n_groups)
            for side in range(1, -1, -1):
                child = stack[stack_size]
                child.node, child.edge = node.left + side, 2 * n_splits + side
                child.path_probability = path_probability * get_edge_fraction(splits, child.edge)
                stack_size += 1
            n_splits += 1
        _unwind_edges(splits, n_splits - 1, -1, last_edges)


@jitable
def _unwind_edges(splits: Array, split_index: int, ancestor: int, last_edges: Integers) -> None:
    """Restore `last_edges` while moving up from `split_index` to `ancestor`."""
    while split_index != ancestor:
        last_edges[splits[split_index].group] = splits[split_index].previous_edge
        split_index = splits[split_index].edge >> 1
