"""Count the rows that reach each node of an ensemble."""

from dataclasses import replace

import numpy as np

from briskboost.data.matrix import RowSubset
from briskboost.data.partitioned import collect_features
from briskboost.model.ensemble import Ensemble
from briskboost.predictor.batch import predict_leaves

_MAX_SAMPLE_ROWS, _BLOCK_ROWS = 2048, 512


def recompute_node_counts(ensemble: Ensemble, rows: RowSubset, n_threads: int) -> Ensemble:
    """Return `ensemble` with the node counts of `rows`.

    Above `_MAX_SAMPLE_ROWS` rows, the counts are estimated from a uniform sample.
    """
    n_sampled = min(len(rows), _MAX_SAMPLE_ROWS)
    indices = np.sort(np.random.default_rng(0).choice(len(rows), n_sampled, replace=False))
    features = collect_features(rows.subset(indices))
    nodes, roots = ensemble.nodes.copy(), ensemble.tree_starts[:-1]
    counts = np.zeros(len(nodes), np.int64)
    for start in range(0, n_sampled, _BLOCK_ROWS):
        block = RowSubset(features[start : start + _BLOCK_ROWS])
        leaves = predict_leaves(ensemble, block, n_threads)
        counts += np.bincount((leaves + roots).ravel("K"), minlength=len(nodes))

    # Sum the leaves' counts into their ancestors, deepest splits first.
    left_children, frontier = ensemble.get_left_children(), roots
    splits_by_depth = []
    while len(splits := frontier[nodes["left"][frontier] > 0]):
        splits_by_depth.append(splits)
        frontier = np.append(left_children[splits], left_children[splits] + 1)
    for splits in reversed(splits_by_depth):
        counts[splits] = counts[left_children[splits]] + counts[left_children[splits] + 1]
    nodes["count"] = counts * len(rows) // n_sampled
    return replace(ensemble, nodes=nodes)
