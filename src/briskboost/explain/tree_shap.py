"""Compute SHAP values and interactions as integrated derivatives of a probabilistic tree.

The players of the Shapley game are feature groups. Let each group be present with probability t.
At a split on a present group, a row follows its own branch. At other splits it follows both, in
the fractions that the training rows did. The tree's expected prediction is then linear in each
group's probability, and a group's Shapley value is the derivative with respect to its probability,
integrated over t from 0 to 1. An interaction is half the integral of a mixed second derivative.
Both are polynomials in t, so a few Gauss-Legendre points give the integral exactly.

A row at a split goes left with probability `left_fraction + presence * branch_delta`:

- `presence` is the probability that the split's group is present, given the path. It is t at the
  group's first split, and increases with each further one where the row follows its own branch.
- `branch_delta` is the effect of the group being present: `1 - left_fraction` or `-left_fraction`.
  It is 0 if the path left the row's branch at an earlier split on the group, which must be absent.

One depth-first pass finds every derivative. It propagates `path_probability`, the probability of
reaching a split, downward, and the mean of the leaves upward. Each split contributes to its group

    path_probability * presence_slope * branch_delta * (left mean - right mean).

Only `branch_delta` depends on the row, and only `presence` on t, so no control flow depends on
either. Interactions arise because `path_probability` depends on the groups of the ancestors.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from briskboost.explain.preprocessing import ShapTables, get_edge_fraction
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import as_span
from briskboost.jit.simd import N_LANES, broadcast_scalar, load_vector, multiply_add, store_vector
from briskboost.jit.structs import Struct
from briskboost.predictor.traversal import EnsembleView, get_next_node
from briskboost.utils.dtypes import Array, Floats, Integers, Record, allocate_aligned_int64


@dataclass(frozen=True)
class ShapBuffers(Struct):
    """Scratch arrays for one block of rows, with an entry for each depth of the current path."""

    n_rows: int
    is_single_vector: bool
    """Whether the rows fit in one SIMD vector. The kernel is then compiled without row loops."""
    has_interactions: bool
    depth_stride: int
    """The size of a (points, rows) array, with padding."""
    n_partners: int
    """The number of feature groups if `has_interactions`, otherwise 1."""
    presence: Floats  # (depths, points)
    presence_slope: Floats  # (depths, points): the derivative of `presence`.
    # (depths, sides, rows): 1 if the row takes this edge and the group's previous edges.
    branch_mask: Floats
    branch_delta: Floats  # (depths, rows)
    path_probability: Floats  # (depths, points, rows), multiplied by the quadrature weights.
    means: Floats  # (depths, sides, leaf_width, points, rows), of the children.
    # Only interactions read the last two.
    log_slope: Floats  # (depths, points, rows): the derivative of the edge's log probability.
    contribution: Floats  # (points, rows), of the current split.

    @classmethod
    def allocate(
        cls, n_depths: int, n_rows: int, n_points: int, leaf_width: int, n_partners: int
    ) -> "ShapBuffers":
        # Without padding, depths that are a page apart would map to the same cache sets.
        depth_stride = n_rows * n_points + N_LANES
        sizes = (
            N_LANES,  # presence
            N_LANES,  # presence_slope
            2 * n_rows,  # branch_mask
            n_rows,  # branch_delta
            depth_stride,  # path_probability
            2 * leaf_width * depth_stride,  # means
            depth_stride,  # log_slope
        )
        offsets = [0, *itertools.accumulate(n_depths * size for size in sizes)]
        storage = allocate_aligned_int64(offsets[-1] + depth_stride).view(np.float64)
        arrays = (storage[start:stop] for start, stop in itertools.pairwise([*offsets, None]))
        return cls(n_rows, n_rows == N_LANES, n_partners > 1, depth_stride, n_partners, *arrays)


@jitable(inline=True)
def _get_row_count(buffers: ShapBuffers) -> int:
    return N_LANES if buffers.is_single_vector else buffers.n_rows


@jitable
def _compute_log_slopes(splits: Array, edge: int, points: Floats, buffers: ShapBuffers) -> None:
    depth, fraction = splits[edge >> 1].depth, get_edge_fraction(splits, edge)
    taken_mask = buffers.branch_mask[(2 * depth + (edge & 1)) * buffers.n_rows :]
    other_mask = buffers.branch_mask[(2 * depth + 1 - (edge & 1)) * buffers.n_rows :]
    for point in range(len(points)):
        t, index = points[point], depth * N_LANES + point
        taken_slope = broadcast_scalar(
            buffers.presence_slope[index]
            * (1 - fraction)
            / (fraction + buffers.presence[index] * (1 - fraction))
        )
        # `fraction` cancels out of this expression, so it may be 0.
        other_slope = broadcast_scalar(-buffers.presence[index] / (t * (1 - t)))
        log_slope = buffers.log_slope[depth * buffers.depth_stride + point * buffers.n_rows :]
        for row in range(0, buffers.n_rows, N_LANES):
            store_vector(
                log_slope,
                row,
                load_vector(taken_mask, row) * taken_slope
                + load_vector(other_mask, row) * other_slope,
            )


@jitable
def _add_interactions(
    splits: Array,
    split: Record,
    n_points: int,
    by_partner: Floats,
    partner_stride: int,
    buffers: ShapBuffers,
) -> None:
    """Add the interactions between `split` and each ancestor of another group."""
    edge = split.edge
    while edge >= 0:
        ancestor = splits[edge >> 1]
        if ancestor.group != split.group:
            interactions = by_partner[ancestor.group * partner_stride :]
            for point in range(n_points):
                contribution = buffers.contribution[point * buffers.n_rows :]
                log_slope = buffers.log_slope[
                    ancestor.depth * buffers.depth_stride + point * buffers.n_rows :
                ]
                for row in range(0, buffers.n_rows, N_LANES):
                    total = multiply_add(
                        load_vector(contribution, row),
                        load_vector(log_slope, row),
                        load_vector(interactions, row),
                    )
                    store_vector(interactions, row, total)
        edge = ancestor.edge


@kernel
def compute_contributions(
    trees: EnsembleView, tables: ShapTables, buffers: ShapBuffers, blocks: Floats, results: Floats
) -> None:
    """Add the contributions for `blocks`, of shape (n_blocks, n_features, n_rows), to `results`.

    `results` has shape (n_blocks, n_groups, n_partners, n_outputs, n_rows), flattened. The diagonal
    of the (group, partner) axes holds SHAP values. An interaction is the mean of (i, j) and (j, i).
    """
    for block in range(blocks.shape[0]):
        features = as_span(blocks)[block * blocks.shape[1] * blocks.shape[2] :]
        contributions = as_span(results)[block * results.shape[0] // blocks.shape[0] :]
        for tree in range(len(trees.tree_starts) - 1):
            stop = tables.quadrature_ranges[2 * tree + 1]
            # Process at most LANES points at a time, so that a deep tree's buffers stay small.
            for point_start in range(tables.quadrature_ranges[2 * tree], stop, N_LANES):
                n_points = min(stop - point_start, N_LANES)
                _explain_tree(
                    tree, point_start, n_points, features, contributions, trees, tables, buffers
                )


@jitable
def _explain_tree(
    tree: int,
    point_start: int,
    n_points: int,
    features: Floats,
    contributions: Floats,
    trees: EnsembleView,
    tables: ShapTables,
    buffers: ShapBuffers,
) -> None:
    splits = tables.splits[tables.split_offsets[tree] : tables.split_offsets[tree + 1]]
    nodes = trees.nodes[trees.tree_starts[tree] :]
    values = trees.values[trees.tree_starts[tree] * trees.leaf_width :]
    contributions = contributions[
        tree * trees.leaf_width % len(trees.baseline_prediction) * _get_row_count(buffers) :
    ]
    points = tables.points[point_start:]
    for point in range(n_points):
        for row in range(0, _get_row_count(buffers), N_LANES):
            store_vector(
                buffers.path_probability,
                point * _get_row_count(buffers) + row,
                broadcast_scalar(tables.weights[point_start + point]),
            )
    for index in range(len(splits)):
        split = splits[index]
        if index:
            _propagate_down(splits, split.edge, n_points, buffers)
            if buffers.has_interactions:
                _compute_log_slopes(splits, split.edge, points[:n_points], buffers)
        node, depth, zero_fraction = (
            nodes[split.node],
            split.depth,
            broadcast_scalar(split.zero_fraction),
        )
        column = features[tables.feature_to_index[node.feature] * _get_row_count(buffers) :]
        _evaluate_split(splits, split, node, column, trees.bitsets, buffers)
        t = load_vector(points, 0)
        scale = broadcast_scalar(1.0) / multiply_add(broadcast_scalar(1.0) - t, zero_fraction, t)
        store_vector(buffers.presence, depth * N_LANES, t * scale)
        store_vector(buffers.presence_slope, depth * N_LANES, zero_fraction * scale * scale)
        next_depth = splits[index + 1].depth if index + 1 < len(splits) else 0
        finished = index
        for _ in range(depth + 1 - next_depth):
            _propagate_up(
                splits, splits[finished], nodes, values, n_points, contributions, trees, buffers
            )
            finished = splits[finished].edge >> 1


@jitable(inline=True)
def _evaluate_split(
    splits: Array,
    split: Record,
    node: Record,
    column: Floats,
    bitsets: Integers,
    buffers: ShapBuffers,
) -> None:
    """Compute each row's `branch_mask` and `branch_delta` at `split`."""
    n_rows, previous_edge, one = _get_row_count(buffers), split.previous_edge, broadcast_scalar(1.0)
    masks = buffers.branch_mask[2 * split.depth * n_rows :]
    branch_delta = buffers.branch_delta[split.depth * n_rows :]
    threshold, missing_left = broadcast_scalar(node.threshold), node.missing_left
    fraction = broadcast_scalar(split.left_fraction)
    if node.is_categorical:  # Convert each row's side to 0 or 1, to compare with 0.5.
        for row in range(n_rows):
            branch_delta[row] = get_next_node(node, column[row], bitsets, True) - node.left
        column, threshold = branch_delta, broadcast_scalar(0.5)
    previous_offset = (
        (2 * splits[previous_edge >> 1].depth + (previous_edge & 1)) * n_rows
        if previous_edge >= 0
        else 0
    )
    for row in range(0, n_rows, N_LANES):
        values = load_vector(column, row)
        on_path = (
            load_vector(buffers.branch_mask, previous_offset + row) if previous_edge >= 0 else one
        )
        left = on_path * (one - (values > threshold) if missing_left else values <= threshold)
        store_vector(masks, row, left)
        store_vector(masks, n_rows + row, on_path - left)
        store_vector(branch_delta, row, left - fraction * on_path)


@jitable(inline=True)
def _propagate_down(splits: Array, edge: int, n_points: int, buffers: ShapBuffers) -> None:
    """Compute `path_probability` at the end of `edge`."""
    depth, fraction = splits[edge >> 1].depth, broadcast_scalar(get_edge_fraction(splits, edge))
    n_rows = _get_row_count(buffers)
    branch_deltas = buffers.branch_delta[depth * n_rows :]
    for point in range(n_points):
        presence = broadcast_scalar(
            buffers.presence[depth * N_LANES + point] * (1 - 2 * (edge & 1))
        )
        parent = buffers.path_probability[depth * buffers.depth_stride + point * n_rows :]
        child = parent[buffers.depth_stride :]
        for row in range(0, n_rows, N_LANES):
            store_vector(
                child,
                row,
                load_vector(parent, row)
                * multiply_add(presence, load_vector(branch_deltas, row), fraction),
            )


@jitable(inline=True)
def _propagate_up(
    splits: Array,
    split: Record,
    nodes: Array,
    values: Floats,
    n_points: int,
    contributions: Floats,
    trees: EnsembleView,
    buffers: ShapBuffers,
) -> None:
    """Add the contribution of `split`, and pass the mean of its leaves to its parent."""
    depth, fraction, leaf_width = (
        split.depth,
        broadcast_scalar(split.left_fraction),
        trees.leaf_width,
    )
    presence = buffers.presence[depth * N_LANES :]
    presence_slope = buffers.presence_slope[depth * N_LANES :]
    path_probability = buffers.path_probability[depth * buffers.depth_stride :]
    branch_deltas = buffers.branch_delta[depth * _get_row_count(buffers) :]
    child = nodes[split.node].left
    left_is_leaf, right_is_leaf = nodes[child].left == 0, nodes[child + 1].left == 0
    mean_slot = 2 * depth - 2 + (split.edge & 1) if depth else 0  # The root's mean is unused.
    partner = split.group if buffers.has_interactions else 0
    partner_stride = len(trees.baseline_prediction) * _get_row_count(buffers)
    for output in range(leaf_width):
        left_means = buffers.means[(2 * depth * leaf_width + output) * buffers.depth_stride :]
        right_means = left_means[leaf_width * buffers.depth_stride :]
        means = (
            buffers.means[(mean_slot * leaf_width + output) * buffers.depth_stride :]
            if depth
            else buffers.contribution
        )
        by_partner = contributions[
            split.group * buffers.n_partners * partner_stride + output * _get_row_count(buffers) :
        ]
        shap_values, offset = by_partner[partner * partner_stride :], 0
        left_value = broadcast_scalar(values[child * leaf_width + output])
        right_value = broadcast_scalar(values[(child + 1) * leaf_width + output])
        for point in range(n_points):
            point_presence, point_slope = (
                broadcast_scalar(presence[point]),
                broadcast_scalar(presence_slope[point]),
            )
            for row in range(0, _get_row_count(buffers), N_LANES):
                branch_delta = load_vector(branch_deltas, row)
                right = right_value if right_is_leaf else load_vector(right_means, offset)
                difference = (
                    left_value if left_is_leaf else load_vector(left_means, offset)
                ) - right
                left_probability = multiply_add(point_presence, branch_delta, fraction)
                store_vector(means, offset, multiply_add(left_probability, difference, right))
                contribution = load_vector(path_probability, offset) * point_slope * branch_delta
                store_vector(
                    shap_values,
                    row,
                    multiply_add(contribution, difference, load_vector(shap_values, row)),
                )
                if buffers.has_interactions:
                    store_vector(buffers.contribution, offset, contribution * difference)
                offset += N_LANES
        if buffers.has_interactions:
            _add_interactions(splits, split, n_points, by_partner, partner_stride, buffers)
