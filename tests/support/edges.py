"""Test rows whose values are on, or adjacent to, a model's split thresholds."""

import numpy as np


def get_float_neighbors(values):
    """Return the values, their float32 roundings, the adjacent float32s and the midpoints.

    The two adjacent float64 values of every one of those are included too.
    """
    with np.errstate(over="ignore"):
        as_float64 = np.asarray(values, np.float64)
        as_float64 = as_float64[np.abs(as_float64) < 1e38]
    as_float32 = as_float64.astype(np.float32)
    adjacent = [
        np.nextafter(as_float32, np.float32(direction)).astype(np.float64)
        for direction in (-np.inf, np.inf)
    ]
    centers = np.concatenate(
        [as_float64, as_float32, *adjacent, *((neighbor + as_float32) / 2 for neighbor in adjacent)]
    )
    return np.unique([np.nextafter(centers, direction) for direction in (-np.inf, centers, np.inf)])


def find_threshold_rows(ensemble, X, leaves, columns=None):
    """For each numeric split, find a row of `X` that reaches it and values near its threshold.

    `leaves` is `apply(X)`, and `columns` maps the features to perturb to their column indices.
    Returns three arrays: the row indices, the column to change in each row, and its new value.
    """
    leaves, perturbations = leaves.reshape(len(X), -1), []
    for tree_index in range(ensemble.n_trees):
        nodes = ensemble.get_tree(tree_index)
        node_rows = np.zeros(len(nodes), int)
        node_rows[leaves[:, tree_index]] = np.arange(len(X))
        for node_index in np.flatnonzero(nodes["left"])[::-1]:
            node = nodes[node_index]
            node_rows[node_index] = node_rows[node["left"] : node["left"] + 2].max()
            column = node["feature"] if columns is None else columns.get(node["feature"])
            if column is not None and not node["is_categorical"]:
                perturbations += [
                    (node_rows[node_index], column, x)
                    for x in get_float_neighbors([node["threshold"]])
                ]
    return map(np.array, zip(*perturbations, strict=True))


def make_threshold_matrix(model, X):
    rows, columns, values = find_threshold_rows(model.model_.ensemble, X, model.apply(X))
    perturbed = X[rows].astype(np.float64)
    perturbed[np.arange(len(rows)), columns] = values
    return perturbed
