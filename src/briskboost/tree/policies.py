"""Growth policies, which choose the nodes to split next.

Each reads the results of the last batch and fills the next one. It returns False when the tree is
complete.
"""

from briskboost.engines.protocol import NONE
from briskboost.engines.splitting.gain import is_valid_leaf, unpack_hessian
from briskboost.jit.decorators import jitable, kernel
from briskboost.tree.state import (
    GrowerState,
    can_split,
    clear_batch,
    commit_split,
    expand_node,
    read_split,
    release_slot,
    request_split,
)

_ROWS_PER_SEARCH = 500  # A split search costs about as much as accumulating this many rows.


@kernel
def schedule_from_queue(state: GrowerState) -> bool:
    """Grow depth-wise if the queue is FIFO, or best-first if it is ordered by gain."""
    batch, counters, nodes = state.batch, state.counters[0], state.nodes
    for task_index in range(batch.task_counts[0].n_split_tasks):
        gain, index = read_split(state, task_index), batch.split_tasks[task_index].node
        if gain <= state.params[0].min_gain or not can_split(state, index, 2):
            release_slot(state, nodes[index].slot)
            nodes[index].slot = NONE
    if counters.n_nodes == 1:
        _enqueue_node(state, 0)
    clear_batch(batch)

    while not batch.task_counts[0].n_histogram_tasks:
        if counters.queue_head == counters.queue_tail:
            return False
        head = state.queue[counters.queue_head]
        if nodes[head].left == NONE:
            _expand_front(state, _count_remaining_splits(state))
        else:
            counters.queue_head += 1
            commit_split(state, head)
            for side in range(2):
                _enqueue_node(state, nodes[head].left + side)
    return True


@jitable
def _enqueue_node(state: GrowerState, index: int) -> None:
    counters, queue, gain = state.counters[0], state.queue, state.nodes[index].gain
    if gain > state.params[0].min_gain:
        position = counters.queue_tail
        counters.queue_tail += 1
        while state.best_first and position > counters.queue_head:
            if state.nodes[queue[position - 1]].gain >= gain:
                break
            queue[position] = queue[position - 1]
            position -= 1
        queue[position] = index
    # A node whose queue position exceeds the number of remaining splits is never committed.
    if counters.queue_tail - counters.queue_head > _count_remaining_splits(state):
        counters.queue_tail -= 1
        if state.nodes[queue[counters.queue_tail]].left == NONE:
            release_slot(state, state.nodes[queue[counters.queue_tail]].slot)


@jitable
def _count_remaining_splits(state: GrowerState) -> int:
    return state.max_leaves - (state.counters[0].n_tree_nodes + 1) // 2


@jitable
def _expand_front(state: GrowerState, n_remaining_splits: int) -> None:
    """Expand the head of the queue, and speculatively the nodes after it.

    In best-first growth, only the head is certain to be committed. The next nodes probably will be,
    so they are included while that costs less than a separate engine call. Speculation does not
    change the tree.
    """
    batch, counters = state.batch, state.counters[0]
    front = state.queue[counters.queue_head : counters.queue_tail]
    if state.best_first:
        has_capacity = counters.n_nodes < 4 * state.max_leaves
        front = front[: max(1, n_remaining_splits // 2) if has_capacity else 1]
    for position in range(len(front)):
        node = state.nodes[front[position]]
        if batch.task_counts[0].n_split_tasks + 2 > len(batch.split_tasks):
            break
        # The probability of wasted work grows with the queue position.
        expected_waste = (node.n_rows + _ROWS_PER_SEARCH) * 2 * position // n_remaining_splits
        if node.left == NONE and not (state.best_first and expected_waste > state.speculative_rows):
            expand_node(state, front[position], n_remaining_splits > 1)


@kernel
def schedule_symmetric(state: GrowerState) -> bool:
    """Apply one split to all nodes at a depth. A node that it does not improve is deferred."""
    batch, counters, params = state.batch, state.counters[0], state.params[0]
    n_pending, gain = batch.task_counts[0].n_split_tasks, 0.0
    _unify_missing_direction(state)
    for task_index in range(n_pending):
        split = batch.splits[task_index]
        state.queue[task_index] = batch.split_tasks[task_index].node
        left, right = split.left_hessian_count, split.hessian_count - split.left_hessian_count
        if not (is_valid_leaf(left, params) and is_valid_leaf(right, params)):
            split.split_key = 0
        gain += read_split(state, task_index)
    if gain <= params.min_gain:
        return False
    counters.symmetric_depth += 1
    can_grow_deeper = counters.symmetric_depth < state.max_depth
    clear_batch(batch)
    for position in range(n_pending):
        index = state.queue[position]
        if state.nodes[index].gain:
            expand_node(state, index, can_grow_deeper)
            commit_split(state, index)
        elif can_grow_deeper:
            request_split(state, index)
    return batch.task_counts[0].n_split_tasks > 0


@jitable
def _unify_missing_direction(state: GrowerState) -> None:
    """Send missing values to the same side in all nodes at a depth.

    That is the learned side or, without missing values, the side with the larger hessian sum.
    """
    splits, params = state.batch.splits[: state.batch.task_counts[0].n_split_tasks], state.params[0]
    learned, left_excess = NONE, 0
    for index in range(len(splits)):
        split = splits[index]
        learned = max(learned, split.missing_left)
        left_hessian = unpack_hessian(split.left_hessian_count, params)
        left_excess += 2 * left_hessian - unpack_hessian(split.hessian_count, params)
    for index in range(len(splits)):
        splits[index].missing_left = left_excess > 0 if learned == NONE else learned
