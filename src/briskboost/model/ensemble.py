"""The tree ensemble: a baseline prediction plus a sum of trees."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from briskboost.jit.decorators import jitable
from briskboost.utils.dtypes import Array, Floats, Integers, make_record_dtype

# A tree is an array of nodes, root first. The children of a node are at `left` and `left + 1`.
# A leaf has `left == 0`.
TREE_NODE = make_record_dtype(
    threshold=np.float64,  # Values <= threshold go left.
    gain=np.float64,
    count=np.int32,  # The number of training rows.
    feature=np.int32,
    left=np.int32,
    missing_left=np.uint8,
    # If set, the feature holds category codes, and `threshold` is the index of a bitset.
    is_categorical=np.uint8,
)

BITSET_WORDS = 4
"""A bitset has one bit for each category code from 0 to 255, set if the category goes right."""


@jitable
def is_in_bitset(bitset: Integers, code: int) -> bool:
    return (bitset[code >> 6] >> (code & 63)) & 1 == 1


class Tree(NamedTuple):
    """The nodes of one tree, and the bitsets of its categorical splits."""

    nodes: Array
    bitsets: Integers


@dataclass(frozen=True)
class Ensemble:
    """All trees of a model, concatenated. The trees of a round cover the outputs in order."""

    baseline_prediction: Floats
    """The raw prediction before the first tree. Shape (n_outputs,)."""
    nodes: Array
    values: Floats
    """Leaf values, with the learning rate applied.
    Shape (n_nodes, 1), or (n_nodes, n_outputs) for vector leaves."""
    bitsets: Integers
    """Shape (n_bitsets, BITSET_WORDS)."""
    tree_starts: Integers
    """Tree i is `nodes[tree_starts[i] : tree_starts[i + 1]]`."""
    covers: Floats | None = None
    """Each node's training weight, if an imported model does not measure it by `count`."""

    @classmethod
    def from_baseline(cls, baseline_prediction: Floats, leaf_width: int = 1) -> "Ensemble":
        """Return an ensemble without trees."""
        bitsets = np.empty((0, BITSET_WORDS), np.int64)
        nodes, values = np.empty(0, TREE_NODE), np.empty((0, leaf_width))
        return cls(baseline_prediction, nodes, values, bitsets, np.zeros(1, np.int64))

    @property
    def n_outputs(self) -> int:
        return len(self.baseline_prediction)

    @property
    def leaf_width(self) -> int:
        """The number of values in a leaf: 1, or `n_outputs` for vector leaves."""
        return self.values.shape[1]

    @property
    def trees_per_round(self) -> int:
        return self.n_outputs // self.leaf_width

    @property
    def n_trees(self) -> int:
        return len(self.tree_starts) - 1

    @property
    def n_rounds(self) -> int:
        return self.n_trees // self.trees_per_round

    def get_tree(self, index: int) -> Array:
        """Return a view of the nodes of tree `index`."""
        return self.nodes[self.tree_starts[index] : self.tree_starts[index + 1]]

    def get_left_children(self) -> Integers:
        """Return the index in `nodes` of each node's left child, or of the root for a leaf."""
        starts = self.tree_starts
        return starts[:-1].repeat(starts[1:] - starts[:-1]) + self.nodes["left"]

    def find_used_features(self) -> Integers:
        """Return the ascending indices of the features that any split tests."""
        return np.flatnonzero(np.bincount(self.nodes["feature"][self.nodes["left"] > 0]))

    def compute_feature_gains(self, n_features: int) -> Floats:
        """Return the total reduction in training loss from the splits on each feature."""
        splits = self.nodes[self.nodes["left"] > 0]
        gains = np.bincount(splits["feature"], splits["gain"].clip(min=0), n_features)
        return gains.astype(np.float64)


class EnsembleBuilder:
    """Appends trees to buffers that grow in place, so the model is never in memory twice."""

    def __init__(self, initial: Ensemble) -> None:
        self._initial = initial
        self._nodes = bytearray(initial.nodes.tobytes())
        self._values = bytearray(initial.values.tobytes())
        self._bitsets = bytearray(initial.bitsets.tobytes())
        self._tree_starts: list[int] = initial.tree_starts.tolist()
        self._n_bitsets = len(initial.bitsets)

    def add(self, tree: Tree, values: Floats) -> None:
        """Append `tree`, whose nodes have `values` of shape (n_nodes, leaf_width)."""
        nodes = tree.nodes
        if len(tree.bitsets):
            nodes = nodes.copy()
            nodes["threshold"][nodes["is_categorical"] > 0] += self._n_bitsets
            self._bitsets += tree.bitsets.tobytes()
            self._n_bitsets += len(tree.bitsets)
        self._nodes += nodes.tobytes()
        self._values += values.tobytes()
        self._tree_starts.append(self._tree_starts[-1] + len(nodes))

    def build_ensemble(self, n_rounds: int) -> Ensemble:
        """Return the first `n_rounds` rounds. No tree can be added afterwards."""
        initial = self._initial
        tree_starts = np.array(self._tree_starts[: n_rounds * initial.trees_per_round + 1])
        n_nodes = tree_starts[-1]
        nodes = np.frombuffer(self._nodes, TREE_NODE)[:n_nodes]
        values = np.frombuffer(self._values).reshape(-1, initial.leaf_width)[:n_nodes]
        n_bitsets = np.count_nonzero(nodes["is_categorical"])
        bitsets = np.frombuffer(self._bitsets, np.int64).reshape(-1, BITSET_WORDS)[:n_bitsets]
        return Ensemble(initial.baseline_prediction, nodes, values, bitsets, tree_starts)
