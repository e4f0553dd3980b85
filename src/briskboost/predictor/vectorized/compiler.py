"""Compile trees into programs: branch-free instructions that all rows of a block execute together.

Each row has a one-byte state that starts at 0. A table maps its final state to a node.

- In an ordinary tree, a left child keeps its parent's state and a right child gets a new one. An
  instruction moves the rows that are in its source state, and pass its comparison, to its target.
- A tree with more than 256 leaves is divided into segments, each with its ancestor splits and its
  own program. One segment gives a row its leaf value, and the others -0.0, which changes no sum.
- For a very large tree, only the first splits are compiled. Rows traverse the remaining nodes.
- In a tree with few distinct conditions, such as a symmetric one, each condition sets one bit of
  the state. More than eight conditions use a second byte.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from briskboost.jit.structs import Struct
from briskboost.predictor.traversal import EnsembleView
from briskboost.predictor.vectorized.intrinsics import VECTOR_WIDTH
from briskboost.predictor.vectorized.quantize import (
    COMPARISON,
    BytePlanes,
    SplitConditions,
    build_byte_planes,
    compute_offsets,
    concatenate_ranges,
)
from briskboost.utils.dtypes import Array, Floats, Integers, make_record_dtype

_MAX_SPLITS = 255  # In one program.
_MAX_STATE_BITS = 16
_MAX_STATES_PER_NODE = 4
_INSTRUCTIONS_PER_DEPTH = 130  # They take as long as traversing one node.

_INSTRUCTION = make_record_dtype(
    plane=np.int32, mask=np.int8, minimum=np.int8, source=np.uint8, target=np.uint8
)
_PROGRAM = make_record_dtype(
    instruction_start=np.int64,
    high_byte_start=np.int64,  # The first instruction for the state's second byte.
    instruction_stop=np.int64,
    state_start=np.int64,
    uses_bits=np.uint8,
    has_masks=np.uint8,
    needs_traversal=np.uint8,
)


@dataclass(frozen=True)
class TreePrograms(Struct):
    """The compiled programs of all trees of an ensemble."""

    byte_planes: BytePlanes
    program_offsets: Integers
    """For each tree."""
    programs: Array
    instructions: Array
    state_nodes: Array
    """The node of each state of each program, or -1 if it is in another segment."""
    values: Floats
    """Those nodes' values. For vector leaves, shape (n_vectors, n_states, VECTOR_WIDTH)."""


class _SplitArrays(NamedTuple):
    """The ensemble's splits in node order, so parents precede their children."""

    tree: Integers
    left: Integers
    """The left child's node index within its tree."""
    children: Integers
    """The children's split indices, or -1 for a leaf. Shape (2, n_splits)."""
    tree_offsets: Integers
    """The index of each tree's first split."""


class _Transitions(NamedTuple):
    """State transitions. Each becomes one instruction for each comparison of its condition."""

    condition: Integers
    state_byte: Integers
    """Twice the program's index, plus 1 for its second byte."""
    source: Integers
    target: Integers


def compile_trees(trees: EnsembleView) -> TreePrograms:
    nodes, roots = trees.nodes, trees.tree_starts[:-1]
    n_trees = len(roots)
    is_split, n_splits = nodes["left"] > 0, np.diff(trees.tree_starts) // 2
    split_nodes, tree = nodes[is_split], np.repeat(np.arange(n_trees), n_splits)
    split_index = np.where(is_split, np.cumsum(is_split) - 1, -1)
    children = split_index[roots[tree] + split_nodes["left"] + np.arange(2)[:, None]]
    splits = _SplitArrays(tree, split_nodes["left"], children, compute_offsets(n_splits))
    byte_planes, conditions = build_byte_planes(split_nodes, trees.bitsets)

    # Give each distinct (tree, condition) pair a bit, and select the trees that use these bits.
    n_conditions = max(len(conditions.comparison_offsets) - 1, 1)
    pair_keys, split_pair = np.unique(
        tree * n_conditions + conditions.split_condition, return_inverse=True
    )
    pair_tree, pair_condition = np.divmod(pair_keys, n_conditions)
    n_bits = np.bincount(pair_tree, minlength=n_trees)
    pair_bit = np.arange(len(pair_keys)) - compute_offsets(n_bits)[pair_tree]
    n_bit_states = 1 << np.minimum(n_bits, _MAX_STATE_BITS)
    uses_bits = (n_bits < n_splits) & (n_bits <= _MAX_STATE_BITS)
    uses_bits &= n_bit_states <= _MAX_STATES_PER_NODE * (2 * n_splits + 1)

    # Copy each split of the other trees into the programs that contain it.
    first_segment, n_copies, n_segments = _segment_trees(splits, ~uses_bits)
    program_offsets = compute_offsets(n_segments)
    program_tree = np.repeat(np.arange(n_trees), n_segments)
    first_program = first_segment + program_offsets[tree]
    program = concatenate_ranges(first_program, n_copies)
    split = np.repeat(np.arange(len(tree)), n_copies)
    order = program.argsort(kind="stable")
    program, split = program[order], split[order]
    n_transitions = np.bincount(program, minlength=len(program_tree))
    state_offsets = compute_offsets(
        np.where(uses_bits[program_tree], n_bit_states[program_tree], n_transitions + 1)
    )
    state_nodes = np.full(state_offsets[-1], -1, np.int32)
    state_nodes[state_offsets[program_offsets[:-1][n_splits == 0]]] = 0

    # Find each copy's children in the same program, if they are in it, and assign states.
    copy_offsets, inverse_order = compute_offsets(n_copies), np.empty_like(order)
    inverse_order[order] = np.arange(len(order))
    child = children[:, split]
    copy_index = program - first_program[child]
    is_in_program = (child >= 0) & (copy_index >= 0) & (copy_index < n_copies[child])
    unsorted_copy = np.where(is_in_program, copy_offsets[child] + copy_index, 0)
    child_copy = np.where(is_in_program, inverse_order[unsorted_copy], -1)
    right_states = np.arange(len(order)) - compute_offsets(n_transitions)[program] + 1
    states = _assign_states(child_copy, right_states)
    is_terminal = ((child < 0) | (n_copies[child] == 0)) & (program == first_program[split])
    for side, mask in enumerate(is_terminal):
        state_nodes[(state_offsets[program] + states[side])[mask]] = splits.left[split[mask]] + side
    moves = _Transitions(conditions.split_condition[split], 2 * program, states[0], states[1])

    # For the trees that use bits, find the leaf of every possible state.
    bit_trees = np.flatnonzero(uses_bits)
    bit_states = concatenate_ranges(np.zeros_like(bit_trees), n_bit_states[bit_trees])
    state_tree = np.repeat(bit_trees, n_bit_states[bit_trees])
    state_nodes[state_offsets[program_offsets[state_tree]] + bit_states] = _decode_bit_states(
        splits, pair_bit[split_pair], splits.tree_offsets[state_tree], bit_states
    )
    pairs = uses_bits[pair_tree]
    bit = pair_bit[pairs]
    state_byte = 2 * program_offsets[pair_tree[pairs]] + bit // 8
    bit_updates = _Transitions(pair_condition[pairs], state_byte, np.zeros_like(bit), 1 << bit % 8)

    transitions = _Transitions(*map(np.append, moves, bit_updates))
    instructions, offsets = _emit_instructions(conditions, transitions, 2 * len(program_tree))
    programs = np.zeros(len(program_tree), _PROGRAM)
    programs["instruction_start"] = offsets[:-1:2]
    programs["high_byte_start"] = offsets[1::2]
    programs["instruction_stop"] = offsets[2::2]
    programs["state_start"] = state_offsets[:-1]
    programs["uses_bits"] = uses_bits[program_tree]
    needs_traversal = ~uses_bits & (n_splits > _MAX_SPLITS) & (n_segments == 1)
    programs["needs_traversal"] = needs_traversal[program_tree]
    programs["has_masks"] = (
        np.bincount(tree, split_nodes["is_categorical"], n_trees)[program_tree] > 0
    )
    values = trees.values[np.repeat(roots[program_tree], np.diff(state_offsets)) + state_nodes]
    values[state_nodes < 0] = -0.0
    return TreePrograms(
        byte_planes, program_offsets, programs, instructions, state_nodes, _pack_vectors(values)
    )


def _segment_trees(splits: _SplitArrays, is_selected: Array) -> tuple[Integers, Integers, Integers]:
    """Divide the selected trees into segments: depth-first ranges of splits, plus their ancestors.

    Return each split's first segment within its tree, the number of segments that contain each
    split, and the number of segments of each tree.
    """
    tree, n_splits = splits.tree, np.diff(splits.tree_offsets)
    splits_by_depth = [splits.tree_offsets[:-1][is_selected & (n_splits > _MAX_SPLITS)]]
    depth = np.zeros_like(n_splits)
    while len(splits_by_depth[-1]):
        depth[tree[splits_by_depth[-1]]] = len(splits_by_depth)
        children = splits.children[:, splits_by_depth[-1]]
        splits_by_depth.append(children[children >= 0])
    subtree_size, preorder = np.zeros((2, len(tree) + 1), np.int64)  # Leaves use the last item.
    for parents in reversed(splits_by_depth):
        subtree_size[parents] = 1 + subtree_size[splits.children[:, parents]].sum(axis=0)
    for parents in splits_by_depth:
        left, right = splits.children[:, parents]
        preorder[left] = preorder[parents] + 1
        preorder[right] = preorder[parents] + 1 + subtree_size[left]
    traversal_cost = _MAX_SPLITS + _INSTRUCTIONS_PER_DEPTH * (depth - 7)
    is_segmented = (depth > 0) & (depth <= _MAX_SPLITS // 2) & (n_splits <= traversal_cost)
    segment_size = np.where(is_segmented, _MAX_SPLITS - depth, len(tree) + 1)
    first_segment = preorder[:-1] // segment_size[tree]
    last_segment = (preorder + subtree_size - 1)[:-1] // segment_size[tree]
    is_within_limit = np.arange(len(tree)) - splits.tree_offsets[tree] < _MAX_SPLITS
    n_copies = np.where(
        is_segmented[tree], last_segment - first_segment + 1, is_selected[tree] & is_within_limit
    )
    return first_segment, n_copies, np.maximum(-(-n_splits // segment_size), 1)


def _assign_states(children: Integers, right_states: Integers) -> Integers:
    """Return each split's left and right states, of shape (2, n_splits). The left is inherited."""
    state, ancestor = np.zeros_like(right_states), np.arange(len(right_states))
    has_left, has_right = children >= 0
    state[children[1, has_right]] = right_states[has_right]
    pending = children[0, has_left]
    ancestor[pending] = np.flatnonzero(has_left)
    while len(pending):  # Pointer jumping: each pass doubles the distance to `ancestor`.
        ancestor[pending] = jumped = ancestor[ancestor[pending]]
        pending = pending[ancestor[jumped] != jumped]
    return np.array([state[ancestor], right_states])


def _decode_bit_states(
    splits: _SplitArrays, split_bit: Integers, root_splits: Integers, states: Integers
) -> Integers:
    """Return the leaf that each of `states` leads to from its entry of `root_splits`."""
    leaves, active, split = np.empty_like(root_splits), np.arange(len(states)), root_splits
    while len(active):
        side = states[active] >> split_bit[split] & 1
        leaves[active], split = splits.left[split] + side, splits.children[side, split]
        active, split = active[split >= 0], split[split >= 0]
    return leaves


def _emit_instructions(
    conditions: SplitConditions, transitions: _Transitions, n_state_bytes: int
) -> tuple[Array, Integers]:
    """Return one instruction for each comparison, and their offsets for each state byte."""
    order = transitions.state_byte.argsort(kind="stable")
    condition, offsets = transitions.condition[order], conditions.comparison_offsets
    n_comparisons = np.diff(offsets)[condition]
    comparisons = conditions.comparisons[concatenate_ranges(offsets[condition], n_comparisons)]
    instructions = np.empty(len(comparisons), _INSTRUCTION)
    for field in COMPARISON.names or ():
        instructions[field] = comparisons[field]
    transition = np.repeat(order, n_comparisons)
    instructions["source"] = transitions.source[transition]
    instructions["target"] = transitions.target[transition]
    n_instructions = np.bincount(transitions.state_byte[transition], minlength=n_state_bytes)
    return instructions, compute_offsets(n_instructions)


def _pack_vectors(values: Floats) -> Floats:
    """Pad vector leaves and reshape them to (n_vectors, n_states, VECTOR_WIDTH)."""
    if values.shape[1] == 1:
        return values
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % VECTOR_WIDTH)])
    return np.ascontiguousarray(padded.reshape(len(values), -1, VECTOR_WIDTH).swapaxes(0, 1))
