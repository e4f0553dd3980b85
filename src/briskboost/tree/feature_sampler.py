"""The features that each split task may use: interaction constraints, then random sampling."""

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from briskboost.engines.protocol import NONE
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.math import HASH_RANGE, hash_with_key
from briskboost.jit.structs import Struct
from briskboost.tree.state import GrowerState
from briskboost.utils.dtypes import Array, Integers


@dataclass(frozen=True)
class FeatureSampler(Struct):
    n_sampled_features: int
    n_nonconstant: int
    is_constant: Array
    group_offsets: Integers
    members: Integers
    """Group g is `members[group_offsets[g] : group_offsets[g + 1]]`. Empty if unconstrained."""
    used: Array

    @classmethod
    def from_params(
        cls, is_constant: Array, max_features: int | float | str, groups: list[Integers]
    ) -> "FeatureSampler":
        """Resolve `max_features` against the features that are not constant."""
        n_nonconstant = max(1, int(np.count_nonzero(is_constant == 0)))
        n_sampled_features = _count_sampled_features(max_features, n_nonconstant)
        offsets = np.cumsum([0, *map(len, groups)])
        members = np.concatenate([np.empty(0, np.int64), *groups])
        used = np.zeros(len(is_constant), np.uint8)
        return cls(n_sampled_features, n_nonconstant, is_constant, offsets, members, used)


def _count_sampled_features(max_features: int | float | str, n_features: int) -> int:
    if isinstance(max_features, str):
        return max(1, int({"sqrt": math.sqrt, "log2": math.log2}[max_features](n_features)))
    if isinstance(max_features, Integral):
        return min(int(max_features), n_features)
    return max(1, int(max_features * n_features))


@kernel
def sample_features(state: GrowerState, sampler: FeatureSampler) -> None:
    """Fill the batch's `feature_mask`."""
    batch, n_features = state.batch, len(sampler.used)
    # In a symmetric tree, all split tasks use the first one's mask.
    for task_index in range(1 if state.symmetric else batch.task_counts[0].n_split_tasks):
        node = batch.split_tasks[task_index].node
        feature_mask = batch.feature_mask[task_index * n_features :][:n_features]
        for feature in range(n_features):
            feature_mask[feature] = len(sampler.members) == 0
        if len(sampler.members):
            _allow_groups(feature_mask, sampler, _mark_path_features(state, node, sampler.used))
        key = hash_with_key(state.nodes[node].key, 3 + state.counters[0].symmetric_depth)
        _sample_mask(feature_mask, sampler, key)


@jitable
def _mark_path_features(state: GrowerState, index: int, used: Array) -> int:
    """Mark and count the split features of a node's ancestors, or of a whole symmetric tree."""
    for feature in range(len(used)):
        used[feature] = 0
    n_used = 0
    index = state.counters[0].n_nodes - 1 if state.symmetric else state.nodes[index].parent
    while index != NONE:
        if state.nodes[index].left != NONE:
            n_used += 1 - used[state.splits[index].feature]
            used[state.splits[index].feature] = 1
        index = index - 1 if state.symmetric else state.nodes[index].parent
    return n_used


@jitable
def _allow_groups(feature_mask: Array, sampler: FeatureSampler, n_used: int) -> None:
    """Allow the members of each group that contains every feature used so far."""
    for group in range(len(sampler.group_offsets) - 1):
        members = sampler.members[sampler.group_offsets[group] : sampler.group_offsets[group + 1]]
        n_used_in_group = 0
        for i in range(len(members)):
            n_used_in_group += sampler.used[members[i]]
        if n_used_in_group == n_used:
            for i in range(len(members)):
                feature_mask[members[i]] = 1


@jitable
def _sample_mask(feature_mask: Array, sampler: FeatureSampler, key: int) -> None:
    """Keep `n_sampled_features / n_nonconstant` of the allowed features (Knuth's Algorithm S).

    Constant features are dropped and not numbered, so they do not affect the draw.
    """
    n_remaining = 0
    for feature in range(len(feature_mask)):
        feature_mask[feature] *= 1 - sampler.is_constant[feature]
        n_remaining += feature_mask[feature]
    n_required = (
        sampler.n_sampled_features * n_remaining + sampler.n_nonconstant - 1
    ) // sampler.n_nonconstant
    nonconstant_index = 0
    for feature in range(len(feature_mask)):
        if feature_mask[feature]:
            drawn = hash_with_key(key, nonconstant_index) * n_remaining < n_required * HASH_RANGE
            feature_mask[feature] = drawn
            n_required -= drawn
            n_remaining -= 1
        nonconstant_index += 1 - sampler.is_constant[feature]
