"""Gradient boosting: gradient descent on the raw predictions, in which each step is a tree.

The engine holds the binned rows and their current raw predictions. The grower chooses a tree's
splits from the engine's histograms. The state collects the trees, and decides when to stop.
"""

from briskboost.boosting.checkpoint import TrainingState
from briskboost.engines.base import Engine
from briskboost.jit.math import hash_with_key
from briskboost.tree.grower import TreeGrower

_TREE_SALT = 0x5BD1E995  # Makes feature sampling independent of row sampling.


def boost(
    state: TrainingState, engine: Engine, grower: TreeGrower, learning_rate: float, seed: int
) -> None:
    """Add rounds of trees to `state` until it is finished.

    A new model starts from the baseline prediction: the constant that minimizes the loss. A round
    adds one tree for each output, or a single tree if its leaves hold a value for every output.
    """
    n_outputs, leaf_width = state.initial_ensemble.n_outputs, state.initial_ensemble.leaf_width
    while not state.is_finished:
        # Random keys depend only on the seed and the round, so a resumed fit grows the same trees.
        round_key = hash_with_key(seed, state.n_rounds)
        for first_output in range(0, n_outputs, leaf_width):
            outputs = range(first_output, first_output + leaf_width)

            # Compute the gradient and hessian of the loss at each row's raw prediction.
            engine.compute_gradients(outputs, sample_key=round_key)

            # Fit a regression tree to the negative gradients.
            tree = grower.grow(key=hash_with_key(round_key ^ _TREE_SALT, first_output))

            # Find the step that minimizes the loss in each leaf, and shrink it.
            leaf_values = learning_rate * grower.compute_leaf_values(tree, outputs)

            # Update the raw predictions, and append the tree to the ensemble.
            engine.add_tree(outputs, leaf_values)
            state.add_tree(tree, leaf_values)

        # Record the losses, call the callbacks, and check for early stopping.
        state.end_round(engine)
