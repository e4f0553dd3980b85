"""Reference Shapley values, computed from the definition by enumerating all coalitions."""

import itertools
import math

import numpy as np

from briskboost.predictor.traversal import get_next_node


def compute_coalition_value(ensemble, features, coalition_mask):
    """Return the expected raw predictions of one row, given the features in `coalition_mask`."""
    covers = ensemble.nodes["count"] if ensemble.covers is None else ensemble.covers
    nodes, bitsets = ensemble.nodes.view(np.recarray), ensemble.bitsets.ravel()

    def compute_expectation(root, index):
        node = nodes[root + index]
        if not node.left:
            return ensemble.values[root + index]
        if coalition_mask[node.feature]:
            return compute_expectation(
                root, get_next_node(node, features[node.feature], bitsets, True)
            )
        left, right = covers[root + node.left :][:2]
        left_fraction = left / (left + right) if left + right else 0.5
        left_value = compute_expectation(root, node.left)
        right_value = compute_expectation(root, node.left + 1)
        return left_fraction * left_value + (1 - left_fraction) * right_value

    tree_expectations = [compute_expectation(root, 0) for root in ensemble.tree_starts[:-1]]
    return ensemble.baseline_prediction + np.reshape(
        tree_expectations, (-1, ensemble.n_outputs)
    ).sum(axis=0)


def compute_brute_force_shap(model, X, row):
    """Return the expected value, and the SHAP values and interactions of `X[row]` by column."""
    features = model._get_predictor().read_rows(X).take(slice(row, row + 1))[0]
    sources = model.model_.schema.transformer_indices.tolist()
    feature_groups = list(dict.fromkeys(sources))
    n_groups = len(feature_groups)
    coalition_values = {
        frozenset(coalition): compute_coalition_value(
            model.model_.ensemble,
            features,
            [feature_groups.index(source) in coalition for source in sources],
        )
        for coalition_size in range(n_groups + 1)
        for coalition in itertools.combinations(range(n_groups), coalition_size)
    }
    values = np.zeros((n_groups, model.model_.ensemble.n_outputs))
    interactions = np.zeros((n_groups, *values.shape))
    for coalition, base_value in coalition_values.items():
        excluded = set(range(n_groups)) - coalition
        for i in excluded:
            values[i] += (coalition_values[coalition | {i}] - base_value) / (
                n_groups * math.comb(n_groups - 1, len(coalition))
            )
        for i, j in itertools.permutations(excluded, 2):
            joint_effect = (
                coalition_values[coalition | {i, j}]
                - coalition_values[coalition | {i}]
                - coalition_values[coalition | {j}]
                + base_value
            )
            interactions[i, j] += joint_effect / (
                2 * (n_groups - 1) * math.comb(n_groups - 2, len(coalition))
            )
    interactions[range(n_groups), range(n_groups)] = values - interactions.sum(axis=1)
    column_weights = np.zeros((model.n_features_in_, n_groups))
    for index, source in enumerate(feature_groups):
        columns = list(model.model_.schema.feature_columns[sources.index(source)])
        # Without `medians`, a derived feature's value is divided equally among its columns.
        column_weights[columns, index] = 1 / len(columns)

    return (
        coalition_values[frozenset()],
        column_weights @ values,
        np.einsum("ai,bj,ijk->abk", column_weights, column_weights, interactions),
    )
