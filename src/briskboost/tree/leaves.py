"""Leaf values: minimize each leaf's loss, then enforce the monotonic constraints.

The split search already respects the constraints, but only for Newton steps on quantized sums, so
they are enforced again on the final values.
"""

from dataclasses import dataclass

import numpy as np

from briskboost.engines.base import Engine
from briskboost.engines.protocol import SplitBatch, SplitParams
from briskboost.engines.splitting.gain import clip, compute_leaf_value
from briskboost.jit.decorators import bind_arguments, kernel
from briskboost.jit.structs import Struct
from briskboost.losses import PointwiseLoss
from briskboost.utils.dtypes import Array, Floats, Integers, make_record_dtype

_MAX_SEARCH_STEPS = 60
# A line search stops when its updates are this small relative to the tree's largest value. The
# error after a Newton step is much smaller than the step, but after a bisection it is not.
_NEWTON_TOLERANCE, _BISECTION_TOLERANCE = 1e-2, 1e-4

SUBTREE = make_record_dtype(mean=np.float64, min_value=np.float64, max_value=np.float64)


@dataclass(frozen=True)
class _LeafSolverState(Struct):
    l1: float
    l2: float
    max_step: float
    max_shrunk_step: float
    sums: Integers
    values: Floats
    updates: Floats
    lower_bounds: Floats
    upper_bounds: Floats
    """The line search brackets the optimum between `lower_bounds` and `upper_bounds`."""


class LeafSolver:
    """Computes leaf values by a Newton step, a quantile or a line search, as the loss requires."""

    def __init__(
        self, engine: Engine, batch: SplitBatch, split_params: SplitParams, learning_rate: float
    ) -> None:
        self._engine, self._batch = engine, batch
        loss, unit = engine.loss, split_params.weight_unit
        max_nodes = len(batch.leaf_sums)
        self._state = _LeafSolverState(
            l1=split_params.l1 * unit,
            l2=split_params.l2 * unit,
            max_step=float(loss.max_step),
            max_shrunk_step=loss.max_move / learning_rate,
            sums=batch.leaf_sums,
            values=np.zeros(max_nodes),
            updates=np.zeros(max_nodes),
            lower_bounds=np.zeros(max_nodes),
            upper_bounds=np.zeros(max_nodes),
        )
        self._newton_kernel = bind_arguments(_take_newton_step, self._state)
        self._search_kernel = bind_arguments(_take_line_search_step, self._state)
        # Not a bound method: that reference cycle would keep the engine alive after the fit.
        self._method = LeafSolver._solve_newton_step
        if isinstance(loss, PointwiseLoss):
            self._quantiles = loss.parameters.tolist()
            if loss.leaves_are_quantiles:
                self._method = LeafSolver._solve_quantiles
            elif loss.needs_line_search or split_params.line_search:
                self._method = LeafSolver._solve_line_search

    def solve(self, n_nodes: int, output: int) -> Floats:
        return self._method(self, n_nodes, output)

    def _solve_newton_step(self, n_nodes: int, output: int) -> Floats:
        """Take one Newton step, which is exact for squared error."""
        self._newton_kernel(n_nodes, self._engine.sum_leaves(self._batch, n_nodes, output))
        return self._state.values[:n_nodes]

    def _solve_quantiles(self, n_nodes: int, output: int) -> Floats:
        return self._engine.compute_leaf_quantiles(n_nodes, output, self._quantiles[output])

    def _solve_line_search(self, n_nodes: int, output: int) -> Floats:
        """Iterate Newton steps in all leaves at once, applying each to the raw predictions."""
        state, outputs = self._state, range(output, output + 1)
        values, updates = state.values[:n_nodes], state.updates[:n_nodes]
        values[:], state.lower_bounds[:n_nodes], state.upper_bounds[:n_nodes] = 0, -np.inf, np.inf
        self._engine.begin_line_search(output)
        for _ in range(_MAX_SEARCH_STEPS):
            if self._search_kernel(n_nodes, self._engine.sum_leaves(self._batch, n_nodes, output)):
                break
            self._engine.add_tree(outputs, updates[:, None])
            values += updates
        self._engine.end_line_search(output, values)
        return values + updates


@kernel
def _take_newton_step(
    state: _LeafSolverState, n_nodes: int, quantization_steps: tuple[float, float]
) -> None:
    gradient_step, hessian_step = quantization_steps
    step_limit = state.max_step if state.max_step < state.max_shrunk_step else state.max_shrunk_step
    for node in range(n_nodes):
        gradient = state.sums[2 * node] * gradient_step
        regularized_hessian = state.sums[2 * node + 1] * hessian_step + state.l2
        value = compute_leaf_value(gradient, regularized_hessian, state.l1, -step_limit, step_limit)
        state.values[node] = value if regularized_hessian > 0 else 0.0


@kernel
def _take_line_search_step(
    state: _LeafSolverState, n_nodes: int, quantization_steps: tuple[float, float]
) -> bool:
    """Compute `updates` from the sums at `values`. Return whether all leaves have converged."""
    gradient_step, hessian_step = quantization_steps
    max_magnitude = max_scaled_update = 0.0
    for node in range(n_nodes):
        value, hessian = state.values[node], state.sums[2 * node + 1] * hessian_step
        gradient_at_zero = state.sums[2 * node] * gradient_step - hessian * value
        step_limit = state.max_step + 2 * abs(value)  # Steps grow where the loss is flat.
        regularized_hessian = hessian + state.l2
        candidate = compute_leaf_value(
            gradient_at_zero, regularized_hessian, state.l1, value - step_limit, value + step_limit
        )
        if not abs(candidate) < np.inf or not (regularized_hessian or gradient_at_zero):
            candidate = value
        if candidate > value:
            state.lower_bounds[node] = value
        elif candidate < value:
            state.upper_bounds[node] = value
        tolerance = (
            _NEWTON_TOLERANCE if abs(candidate - value) < step_limit / 2 else _BISECTION_TOLERANCE
        )
        if (
            candidate != value
            and not state.lower_bounds[node] < candidate < state.upper_bounds[node]
        ):
            candidate = (state.lower_bounds[node] + state.upper_bounds[node]) / 2
            tolerance = _BISECTION_TOLERANCE
        state.updates[node] = candidate - value
        max_magnitude = max(max_magnitude, abs(candidate))
        max_scaled_update = max(max_scaled_update, abs(candidate - value) / tolerance)
    return max_scaled_update <= max_magnitude


@dataclass(frozen=True)
class MonotonicState(Struct):
    tree: Array
    features: Array
    subtrees: Array
    values: Floats
    leaf_width: int


@kernel
def enforce_monotonic_constraints(state: MonotonicState, n_nodes: int, column: int) -> None:
    """Under each constrained split, clip the two subtrees to opposite sides of one boundary."""
    tree, subtrees = state.tree, state.subtrees
    values, leaf_width = state.values[column:], state.leaf_width
    for index in range(n_nodes - 1, -1, -1):  # Children come after their parents.
        subtree, left_child = subtrees[index], tree[index].left
        subtree.mean = subtree.min_value = subtree.max_value = values[index * leaf_width]
        if left_child:
            left, right = subtrees[left_child], subtrees[left_child + 1]
            subtree.mean = (
                left.mean
                + (right.mean - left.mean) * tree[left_child + 1].count / tree[index].count
            )
            subtree.min_value = min(left.min_value, right.min_value)
            subtree.max_value = max(left.max_value, right.max_value)

    # Top-down pass: each subtree's range of values is replaced by its bounds.
    for index in range(n_nodes):
        subtree, left_child = subtrees[index], tree[index].left
        if not left_child:
            values[index * leaf_width] = clip(
                values[index * leaf_width], subtree.min_value, subtree.max_value
            )
            continue
        monotonic_cst = state.features[tree[index].feature].monotonic_cst
        low = subtrees[left_child + (monotonic_cst < 0)]
        high = subtrees[left_child + (monotonic_cst >= 0)]
        # A boundary in this interval clips only values that violate the constraint.
        gap = min(low.max_value, high.min_value), max(low.max_value, high.min_value)
        boundary = clip(
            clip((low.mean + high.mean) / 2, *gap), subtree.min_value, subtree.max_value
        )
        low.min_value = subtree.min_value
        low.max_value = boundary if monotonic_cst else subtree.max_value
        high.min_value = boundary if monotonic_cst else subtree.min_value
        high.max_value = subtree.max_value
