"""Run tree programs on blocks of rows. The results are bitwise identical to traversal."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskboost.data.matrix import StridedMatrix
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import allocate_stack_int64, prefetch
from briskboost.jit.structs import Struct
from briskboost.predictor.traversal import (
    EnsembleView,
    PredictionTask,
    add_leaf_values,
    store_leaf_indices,
    traverse_rows,
)
from briskboost.predictor.vectorized.compiler import TreePrograms, compile_trees
from briskboost.predictor.vectorized.intrinsics import (
    BLOCK_ROWS,
    VECTOR_WIDTH,
    gather_add_scalars,
    gather_add_vectors,
    move_states,
    move_states_masked,
    set_bits,
    set_bits_masked,
)
from briskboost.predictor.vectorized.quantize import BytePlanes, quantize_values
from briskboost.utils.dtypes import Array, Floats, Integers, Record, allocate_aligned_int64

_MAX_PENDING_PROGRAMS = 16  # Their states and leaf values fit in the L1 cache.
_MAX_POOLED_BUFFERS = 4
_FLOATS_PER_CACHE_LINE = 8


@dataclass(frozen=True)
class _BlockBuffers(Struct):
    """One thread's scratch memory for one block of rows."""

    planes: Array
    states: Array
    totals: Floats
    """Shape (BLOCK_ROWS, row_stride)."""
    row_stride: int
    values: Floats
    indices: Array

    @classmethod
    def allocate(cls, trees: EnsembleView, compiled: TreePrograms) -> "_BlockBuffers":
        padding = -trees.leaf_width % VECTOR_WIDTH if trees.leaf_width > 1 else 0
        row_stride = len(trees.baseline_prediction) + padding
        n_planes = len(compiled.byte_planes.planes)
        return cls(
            allocate_aligned_int64(n_planes * BLOCK_ROWS // 8, np.empty).view(np.int8),
            allocate_aligned_int64(_MAX_PENDING_PROGRAMS * BLOCK_ROWS // 8).view(np.uint8),
            np.zeros(BLOCK_ROWS * row_stride),
            row_stride,
            np.empty(BLOCK_ROWS),
            np.empty(BLOCK_ROWS, np.uint32),
        )


@dataclass(frozen=True)
class _CsrBlock(Struct):
    """The arrays of a CSR matrix, and the range of quantizers of each column."""

    values: Floats
    columns: Integers
    row_offsets: Integers
    quantizer_offsets: Integers
    fill_value: float
    """The value of the entries that are not stored."""

    @classmethod
    def from_csr(cls, block: Any, compiled: TreePrograms, fill_value: float) -> "_CsrBlock":
        features = compiled.byte_planes.quantizers["feature"]
        return cls(
            block.data.astype(np.float64, copy=False),
            block.indices.astype(np.int64, copy=False),
            block.indptr.astype(np.int64, copy=False),
            np.searchsorted(features, np.arange(block.shape[1] + 1)),
            fill_value,
        )


class VectorizedPredictor:
    """Predicts with tree programs. Buffers are pooled: allocation costs as much as one block."""

    def __init__(self, trees: EnsembleView) -> None:
        self._trees, self._compiled = trees, compile_trees(trees)
        self.n_quantized_features = len(self._compiled.byte_planes.quantizers)
        self.instructions_per_tree = len(self._compiled.instructions) / (len(trees.tree_starts) - 1)
        self._buffer_pool: deque[_BlockBuffers] = deque(maxlen=_MAX_POOLED_BUFFERS)

    def predict_block(self, block: Any, task: PredictionTask, fill_value: float) -> None:
        """Run `task` on a 2-D array, or on a CSR matrix whose absent entries are `fill_value`."""
        trees, compiled = self._trees, self._compiled
        try:
            buffers = self._buffer_pool.pop()
        except IndexError:
            buffers = _BlockBuffers.allocate(trees, compiled)
        if isinstance(block, np.ndarray):
            _predict_dense(StridedMatrix.from_array(block), trees, compiled, buffers, task)
        else:
            csr = _CsrBlock.from_csr(block, compiled, fill_value)
            n_dense_rows = BLOCK_ROWS if compiled.programs["needs_traversal"].any() else 0
            dense = StridedMatrix.from_array(np.full((n_dense_rows, block.shape[1]), fill_value))
            _predict_sparse(csr, dense, trees, compiled, buffers, task)
        self._buffer_pool.append(buffers)


@kernel
def _predict_dense(
    matrix: StridedMatrix,
    trees: EnsembleView,
    compiled: TreePrograms,
    buffers: _BlockBuffers,
    task: PredictionTask,
) -> None:
    scratch, layout, stride = (
        allocate_stack_int64(BLOCK_ROWS),
        compiled.byte_planes,
        matrix.row_stride,
    )
    for start in range(0, matrix.n_rows, BLOCK_ROWS):
        values, leaves = buffers.values[: matrix.n_rows - start], scratch[: matrix.n_rows - start]
        for index in range(len(layout.quantizers)):
            quantizer = layout.quantizers[index]
            column = matrix.values[start * stride + quantizer.feature * matrix.column_stride :]
            for i in range(len(values)):
                values[i] = column[i * stride]
            for i in range(
                BLOCK_ROWS, 2 * BLOCK_ROWS if stride == 1 else 0, _FLOATS_PER_CACHE_LINE
            ):
                prefetch(column, i)  # The hardware prefetcher cannot track this many columns.
            quantize_values(layout, quantizer, values, buffers.indices, buffers.planes)
        _run_programs(trees, compiled, buffers, task, start, leaves, (matrix, start))


@kernel
def _predict_sparse(
    csr: _CsrBlock,
    dense: StridedMatrix,
    trees: EnsembleView,
    compiled: TreePrograms,
    buffers: _BlockBuffers,
    task: PredictionTask,
) -> None:
    """`dense` receives each block's values if any tree needs traversal, and is empty otherwise."""
    scratch, layout = allocate_stack_int64(BLOCK_ROWS), compiled.byte_planes
    for start in range(0, len(csr.row_offsets) - 1, BLOCK_ROWS):
        leaves = scratch[: len(csr.row_offsets) - 1 - start]
        _fill_planes(layout, buffers, csr.fill_value)
        for row in range(len(leaves)):
            for entry in range(csr.row_offsets[start + row], csr.row_offsets[start + row + 1]):
                column, value = csr.columns[entry], csr.values[entry]
                for i in range(csr.quantizer_offsets[column], csr.quantizer_offsets[column + 1]):
                    values, out = csr.values[entry : entry + 1], buffers.planes[row:]
                    quantize_values(layout, layout.quantizers[i], values, buffers.indices, out)
                if dense.n_rows:
                    dense.values[row * dense.row_stride + column] = value
        _run_programs(trees, compiled, buffers, task, start, leaves, (dense, 0))
        for row in range(len(leaves) if dense.n_rows else 0):
            for entry in range(csr.row_offsets[start + row], csr.row_offsets[start + row + 1]):
                dense.values[row * dense.row_stride + csr.columns[entry]] = csr.fill_value


@jitable
def _fill_planes(layout: BytePlanes, buffers: _BlockBuffers, value: float) -> None:
    """Fill the planes as if every feature of every row were `value`."""
    buffers.values[0] = value
    for index in range(len(layout.quantizers)):
        quantizer = layout.quantizers[index]
        quantize_values(layout, quantizer, buffers.values[:1], buffers.indices, buffers.planes)
    for start in range(0, len(buffers.planes), BLOCK_ROWS):
        byte = buffers.planes[start]
        for row in range(BLOCK_ROWS):
            buffers.planes[start + row] = byte


@jitable
def _run_programs(
    trees: EnsembleView,
    compiled: TreePrograms,
    buffers: _BlockBuffers,
    task: PredictionTask,
    row_start: int,
    leaves: Integers,
    features: tuple[StridedMatrix, int],
) -> None:
    """Evaluate the trees of `task` on one quantized block.

    `leaves` is scratch, with one item for each row. `features` is the unquantized matrix, for
    traversal, and the block's first row in it.
    """
    n_outputs, n_rows = len(trees.baseline_prediction), len(leaves)
    leaf_width, adds_values = trees.leaf_width, len(task.raw_predictions) > 0
    trees_per_round, state_starts = (
        n_outputs // leaf_width,
        allocate_stack_int64(_MAX_PENDING_PROGRAMS),
    )
    if adds_values:
        source = task.raw_predictions[row_start * n_outputs :]
        _copy_rows(source, n_outputs, buffers.totals, buffers.row_stride, n_rows)
    for output in range(trees_per_round):
        n_pending = 0
        for tree in range(task.tree_start + output, task.tree_stop, trees_per_round):
            segments = compiled.programs[
                compiled.program_offsets[tree] : compiled.program_offsets[tree + 1]
            ]
            needs_leaves = (
                segments[0].needs_traversal
                or segments[0].high_byte_start < segments[0].instruction_stop
                or not adds_values
            )
            for segment in range(len(segments)):
                if needs_leaves or n_pending == _MAX_PENDING_PROGRAMS:
                    pending = state_starts[:n_pending]
                    _add_pending_values(compiled, pending, buffers, output, leaf_width, n_rows)
                    n_pending = 0
                program = segments[segment]
                low_byte = compiled.instructions[
                    program.instruction_start : program.high_byte_start
                ]
                _run_instructions(low_byte, program, buffers, n_pending)
                if needs_leaves:
                    _decode_states(compiled, program, buffers, leaves, segment == 0)
                else:
                    state_starts[n_pending] = program.state_start
                    n_pending += 1
            if needs_leaves:
                if segments[0].needs_traversal:
                    traverse_rows(trees, tree, features[0], features[1], leaves)
                if adds_values:
                    add_leaf_values(trees, tree, leaves, buffers.totals, buffers.row_stride)
                else:
                    store_leaf_indices(tree, leaves, task, row_start)
        _add_pending_values(compiled, state_starts[:n_pending], buffers, output, leaf_width, n_rows)
    if adds_values:
        target = task.raw_predictions[row_start * n_outputs :]
        _copy_rows(buffers.totals, buffers.row_stride, target, n_outputs, n_rows)


@jitable
def _copy_rows(
    source: Floats, source_stride: int, target: Floats, target_stride: int, n_rows: int
) -> None:
    n_columns = target_stride if target_stride < source_stride else source_stride
    for row in range(n_rows):
        for column in range(n_columns):
            target[row * target_stride + column] = source[row * source_stride + column]


@jitable
def _run_instructions(
    instructions: Array, program: Record, buffers: _BlockBuffers, slot: int
) -> None:
    """Write each row's final state to plane `slot` of `buffers.states`."""
    planes, states = buffers.planes, buffers.states[slot * BLOCK_ROWS :]
    if program.uses_bits and program.has_masks:
        set_bits_masked(instructions, planes, states)
    elif program.uses_bits:
        set_bits(instructions, planes, states)
    elif program.has_masks:
        move_states_masked(instructions, planes, states)
    else:
        move_states(instructions, planes, states)


@jitable
def _add_pending_values(
    compiled: TreePrograms,
    state_starts: Integers,
    buffers: _BlockBuffers,
    output: int,
    leaf_width: int,
    n_rows: int,
) -> None:
    """Add the leaf values of the programs whose states are in `buffers.states` to the totals."""
    if not len(state_starts):
        return
    stride, states = buffers.row_stride, buffers.states
    if leaf_width == 1:
        totals = buffers.totals[output:]
        gather_add_scalars(totals, stride, n_rows, compiled.values, state_starts, states)
        return
    for start in range(0, leaf_width, VECTOR_WIDTH):
        values = compiled.values[start * len(compiled.state_nodes) :]
        gather_add_vectors(buffers.totals[start:], stride, n_rows, values, state_starts, states)


@jitable
def _decode_states(
    compiled: TreePrograms,
    program: Record,
    buffers: _BlockBuffers,
    node_indices: Integers,
    is_first_segment: bool,
) -> None:
    """Map the states in slot 0 to `node_indices`. All segments of a tree but one give -1."""
    state_nodes, states = compiled.state_nodes[program.state_start :], buffers.states
    if is_first_segment and program.high_byte_start == program.instruction_stop:
        for i in range(len(node_indices)):
            node_indices[i] = state_nodes[states[i]]
        return
    high_byte = compiled.instructions[program.high_byte_start : program.instruction_stop]
    _run_instructions(high_byte, program, buffers, 1)
    for i in range(len(node_indices)):
        node = state_nodes[states[i] + (states[BLOCK_ROWS + i] << 8)]
        previous = -1 if is_first_segment else node_indices[i]
        node_indices[i] = node if node > previous else previous
