"""Convert an ensemble to and from the named arrays of a model file.

Kernels do not check bounds, so every index in a loaded ensemble is validated here.
"""

from typing import Any

import numpy as np

from briskboost.model.ensemble import BITSET_WORDS, TREE_NODE, Ensemble
from briskboost.utils.dtypes import Array, Integers

_BITSETS_KEY = "level_sets"
_IS_CATEGORICAL_KEY = "by_level"

# Each table maps an array's name in the file, which must not change, to its Python field.
_ENSEMBLE_FIELDS = {
    "constant": "baseline_prediction",
    "values": "values",
    _BITSETS_KEY: "bitsets",
    "tree_starts": "tree_starts",
    "covers": "covers",  # Omitted if None.
}
_NODE_FIELDS = {
    "threshold": "threshold",
    "gain": "gain",
    "count": "count",
    "feature": "feature",
    "left": "left",
    "missing_left": "missing_left",
    _IS_CATEGORICAL_KEY: "is_categorical",
}


def ensemble_to_arrays(ensemble: Ensemble) -> dict[str, Array]:
    """Return the arrays by name. Nodes are split by field, so their memory layout can change."""
    arrays = {key: getattr(ensemble, field) for key, field in _ENSEMBLE_FIELDS.items()}
    arrays |= {key: ensemble.nodes[field] for key, field in _NODE_FIELDS.items()}
    return {key: array for key, array in arrays.items() if array is not None}


def ensemble_from_arrays(arrays: dict[str, Array], n_categories: Integers) -> Ensemble:
    """Validate `arrays` and build an ensemble. `n_categories` has one entry for each feature."""

    def get_array(key: str, dtype: Any, *shape: int | None) -> Array:
        """Return `arrays[key]`. None in `shape` matches any length."""
        array = arrays[key]
        has_shape = array.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
        )
        if not has_shape or array.dtype != dtype:
            raise ValueError(
                f"{key} must be {np.dtype(dtype)} of shape {shape}, "
                f"got {array.dtype} of shape {array.shape}"
            )
        return array

    n_nodes = len(get_array("left", TREE_NODE["left"], None))
    nodes, node_fields = np.zeros(n_nodes, TREE_NODE), {}
    for key, field in _NODE_FIELDS.items():
        nodes[field] = node_fields[field] = get_array(key, TREE_NODE[field], n_nodes)
    ensemble = Ensemble(
        get_array("constant", np.float64, None),
        nodes,
        get_array("values", np.float64, n_nodes, None),
        get_array(_BITSETS_KEY, np.int64, None, BITSET_WORDS),
        get_array("tree_starts", np.int64, None),
        get_array("covers", np.float64, n_nodes) if "covers" in arrays else None,
    )
    if unknown := arrays.keys() - _ENSEMBLE_FIELDS.keys() - _NODE_FIELDS.keys():
        raise ValueError(f"the array {unknown.pop()!r:.80} is unknown")
    check_ensemble(ensemble, n_categories, node_fields)
    return ensemble


def check_ensemble(ensemble: Ensemble, n_categories: Integers, node_fields: Any = None) -> None:
    """Raise ValueError unless every traversal stays within the arrays and ends at a leaf.

    `node_fields` optionally maps each node field to a contiguous array, which is faster to read.
    """
    nodes = ensemble.nodes if node_fields is None else node_fields
    _check_outputs(ensemble, nodes["count"])
    _check_children(nodes["left"], ensemble.tree_starts)
    _check_splits(nodes, len(ensemble.bitsets), n_categories)


def _check_outputs(ensemble: Ensemble, row_counts: Array) -> None:
    n_outputs, leaf_width = ensemble.n_outputs, ensemble.leaf_width
    _require(
        n_outputs > 0 and leaf_width in (1, n_outputs),
        f"leaves have {leaf_width} values, but the model has {n_outputs} outputs",
    )
    _require(ensemble.n_trees % ensemble.trees_per_round == 0, "the last round is incomplete")
    _require(
        np.isfinite(ensemble.baseline_prediction).all() and np.isfinite(ensemble.values).all(),
        "a leaf value or the baseline prediction is not finite",
    )
    covers, message = ensemble.covers, "a node's count or cover is negative or not finite"
    _require(row_counts.min(initial=0) >= 0, message)
    _require(covers is None or (np.isfinite(covers) & (covers >= 0)).all(), message)


def _check_children(left: Array, tree_starts: Integers) -> None:
    n_nodes, roots, tree_stops = len(left), tree_starts[:-1], tree_starts[1:]
    spans_nodes = len(tree_starts) > 0 and tree_starts[0] == 0 and tree_starts[-1] == n_nodes
    _require(
        spans_nodes and (tree_stops > roots).all(),
        f"tree_starts must increase from 0 to the number of nodes, {n_nodes}",
    )
    splits = (left != 0).nonzero()[0]
    n_splits = np.diff(splits.searchsorted(tree_starts))
    left_children = roots.repeat(n_splits) + left[splits]
    is_valid = (left_children > splits) & (left_children < (tree_stops - 1).repeat(n_splits))
    _require(is_valid.all(), "a child is before its parent or outside its tree")
    is_reached = np.zeros(n_nodes, bool)
    is_reached[roots] = is_reached[left_children] = is_reached[1:][left_children] = True
    n_references = len(roots) + 2 * len(splits)
    _require(n_references == n_nodes and is_reached.all(), "a node has no parent, or two")


def _check_splits(nodes: Any, n_bitsets: int, n_categories: Integers) -> None:
    features, is_categorical = nodes["feature"], nodes["is_categorical"]
    _require(
        features.view(np.uint32).max(initial=0) < len(n_categories),
        f"a split's feature does not exist: the model has {len(n_categories)} features",
    )
    flags = nodes["missing_left"] | is_categorical
    _require(flags.max(initial=0) <= 1, "a node's flag is neither 0 nor 1")
    _require(not np.isnan(nodes["threshold"]).any(), "a threshold is NaN")
    categorical = is_categorical.view(bool).nonzero()[0]
    _require(n_categories[features[categorical]].all(), "a numeric feature has a categorical split")
    _require(
        np.array_equal(np.sort(nodes["threshold"][categorical]), np.arange(n_bitsets)),
        f"each of the {n_bitsets} bitsets must belong to exactly one categorical split",
    )


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)
