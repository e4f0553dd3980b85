"""Export an ensemble as ONNX's TreeEnsembleRegressor operator.

Its successor, TreeEnsemble, has one output per leaf, so it would repeat a tree for each class.
"""

import numpy as np

from briskboost.interop.onnx.graph import OnnxTensor, check_model_size
from briskboost.model.ensemble import TREE_NODE, Ensemble
from briskboost.utils.dtypes import Array, Floats, Integers

NULL_CODE = 255
CODE_OFFSET = 1000
"""The offset added to a categorical feature's code, or to `NULL_CODE` for NaN.

ONNX Runtime merges equality tests against values up to 64 if they lead to equal leaves, and
compares vector leaves by their first value only. The offset prevents that merge.
"""
_MODES = np.array([b"LEAF", b"BRANCH_LEQ", b"BRANCH_EQ"])
_BYTES_PER_NODE, _BYTES_PER_VALUE = 26, 14  # Lower bounds on the serialized size.


def add_tree_ensemble(
    features: OnnxTensor, ensemble: Ensemble, n_categories: Integers
) -> OnnxTensor:
    """Add the nodes that compute the raw predictions, of shape (n_rows, n_outputs).

    `features` has one float64 column for each entry of `n_categories`.
    """
    if not ensemble.n_trees:
        leaf, zeros = np.zeros(1, TREE_NODE), np.zeros((1, ensemble.n_outputs))
        ensemble = Ensemble(
            ensemble.baseline_prediction, leaf, zeros, ensemble.bitsets, np.arange(2)
        )
    nodes, tree_offsets, leaf_size = ensemble.nodes, ensemble.tree_starts, ensemble.leaf_width
    tree_ids = np.repeat(np.arange(ensemble.n_trees), np.diff(tree_offsets))
    is_categorical, is_split = nodes["is_categorical"] > 0, nodes["left"] > 0
    leaves = np.flatnonzero(~is_split)

    # A categorical split becomes a chain of equality tests, one per category of its smaller branch.
    tested_codes, tested_go_right = _select_smaller_branches(
        nodes[is_categorical], ensemble.bitsets, n_categories
    )
    chain_lengths = np.ones(len(nodes), np.int64)
    chain_lengths[is_categorical] = tested_codes.sum(axis=1)
    check_model_size(
        int(chain_lengths.sum()) * _BYTES_PER_NODE + len(leaves) * leaf_size * _BYTES_PER_VALUE
    )
    chain_offsets = np.cumsum(chain_lengths) - chain_lengths
    chain_head_ids = chain_offsets - chain_offsets[tree_offsets[tree_ids]]
    true_is_right = np.zeros(len(nodes), bool)
    true_is_right[is_categorical] = tested_go_right
    left = tree_offsets[tree_ids] + nodes["left"]
    if_true = chain_head_ids[left + true_is_right] * is_split
    if_false = chain_head_ids[left + (is_split & ~true_is_right)] * is_split

    source_nodes = np.repeat(np.arange(len(nodes)), chain_lengths)
    chain_positions = np.arange(len(source_nodes)) - chain_offsets[source_nodes]
    node_ids = chain_head_ids[source_nodes] + chain_positions
    comparison_values = nodes["threshold"][source_nodes]
    comparison_values[is_categorical[source_nodes]] = CODE_OFFSET + np.nonzero(tested_codes)[1]

    # The operator accumulates in float64 but outputs float32, so scale the values into that range.
    values = ensemble.values[leaves]
    scale = 2.0 ** int(np.frexp(np.abs(values).max())[1] - 1)
    output_offsets = tree_ids[leaves] * leaf_size % ensemble.n_outputs
    output_indices = output_offsets[:, None] + np.arange(leaf_size)
    sums = features.apply(
        "TreeEnsembleRegressor",
        n_targets=ensemble.n_outputs,
        nodes_treeids=tree_ids[source_nodes],
        nodes_nodeids=node_ids,
        nodes_featureids=nodes["feature"][source_nodes],
        nodes_modes=_MODES[(is_split * (1 + is_categorical))[source_nodes]],
        nodes_values_as_tensor=features.graph.make_tensor(comparison_values),
        nodes_truenodeids=if_true[source_nodes],
        nodes_falsenodeids=np.where(
            chain_positions + 1 < chain_lengths[source_nodes], node_ids + 1, if_false[source_nodes]
        ),
        nodes_missing_value_tracks_true=(nodes["missing_left"] * ~is_categorical)[source_nodes],
        target_treeids=tree_ids[leaves].repeat(leaf_size),
        target_nodeids=chain_head_ids[leaves].repeat(leaf_size),
        target_ids=output_indices.ravel(),
        target_weights_as_tensor=features.graph.make_tensor(values.ravel() / scale),
    )
    return sums.cast(np.float64) * scale + ensemble.baseline_prediction


def _select_smaller_branches(
    splits: Array, bitsets: Integers, n_categories: Integers
) -> tuple[Array, Array]:
    """Return each split's mask of the codes in its smaller branch, and whether it is the right."""
    words = bitsets[splits["threshold"].astype(np.int64)].astype("<i8")
    goes_right = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)
    goes_right[:, NULL_CODE] = splits["missing_left"] == 0
    is_valid_code = np.arange(goes_right.shape[1]) <= n_categories[splits["feature"], None]
    is_valid_code[:, NULL_CODE] = True
    n_right = (goes_right & is_valid_code).sum(axis=1)
    n_left = (~goes_right & is_valid_code).sum(axis=1)
    is_right = np.where((n_right > 0) & (n_left > 0), n_right < n_left, n_right > 0)
    return is_valid_code & (goes_right == is_right[:, None]), is_right


def add_step_function(x: OnnxTensor, upper_bounds: Floats, values: Floats) -> OnnxTensor:
    """Return `values[i]` for the first `i` with `x <= upper_bounds[i]`, or else the last value.

    The lookup is a binary search, expressed as one tree.
    """
    n_splits = 2 ** len(upper_bounds).bit_length() - 1
    padded = np.append(upper_bounds, np.full(n_splits - len(upper_bounds), np.inf))
    nodes = np.zeros(2 * n_splits + 1, TREE_NODE)
    nodes["left"][:n_splits] = 2 * np.arange(n_splits) + 1
    for depth in range(n_splits.bit_length()):
        stride = (n_splits + 1) >> depth
        nodes["threshold"][2**depth - 1 : 2 ** (depth + 1) - 1] = padded[stride // 2 - 1 :: stride]
    leaf_values = np.zeros((len(nodes), 1))
    leaf_values[n_splits : n_splits + len(values), 0] = values
    empty_ensemble = Ensemble.from_baseline(np.zeros(1))
    search_tree = Ensemble(
        empty_ensemble.baseline_prediction,
        nodes,
        leaf_values,
        empty_ensemble.bitsets,
        np.array([0, len(nodes)]),
    )
    return add_tree_ensemble(x, search_tree, np.zeros(1, np.int64))
