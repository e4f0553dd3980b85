"""Convert constraints on the user's columns to constraints on the features that trees test."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from briskboost.data.arguments import find_column_indices
from briskboost.data.table import map_names_to_indices
from briskboost.features.schema import Schema
from briskboost.losses import Loss
from briskboost.utils.dtypes import Integers

MAX_PAIRWISE_COLUMNS = 1000  # Each pair is a group, and each split scans all groups.


def convert_constraints(
    schema: Schema, loss: Loss, has_vector_leaves: bool, monotonic_cst: Any, interaction_cst: Any
) -> tuple[Integers, list[Integers]]:
    """Return each feature's monotonic direction, and the groups of features that may interact."""
    feature_columns = schema.feature_columns
    columns = np.array([indices[0] for indices in feature_columns])
    # No feature is derived from a monotone column, so its first column sets the direction.
    directions = _parse_monotonic_cst(schema, monotonic_cst)[columns]
    if directions.any() and not loss.can_be_monotone:
        raise ValueError(f"monotonic_cst cannot be enforced with the outputs of {loss!r}.")
    if directions.any() and has_vector_leaves:
        raise ValueError("monotonic_cst cannot be enforced with vector_leaves.")
    # A date's month and weekday are periodic, so a monotone date keeps only its timestamp.
    is_usable = (directions == 0) | (np.diff(columns, prepend=-1) > 0)
    groups = _parse_interaction_cst(schema, interaction_cst)
    if not (groups or is_usable.all()):
        groups = [list(range(len(schema.encoders)))]
    features_by_column: list[list[int]] = [[] for _ in schema.encoders]
    for feature in np.flatnonzero(is_usable).tolist():
        features_by_column[feature_columns[feature][0]].append(feature)

    def find_group_features(group: set[int]) -> Integers:
        candidates = (feature for column in group for feature in features_by_column[column])
        return np.array(
            sorted(feature for feature in candidates if group.issuperset(feature_columns[feature])),
            np.int64,
        )

    return directions, [find_group_features(set(group)) for group in groups]


def find_monotonic_columns(schema: Schema, monotonic_cst: Any) -> list[int]:
    return np.flatnonzero(_parse_monotonic_cst(schema, monotonic_cst)).tolist()


def _parse_monotonic_cst(schema: Schema, constraint: Any) -> Integers:
    n_columns = len(schema.encoders)
    directions = np.zeros(n_columns, np.int64)
    if constraint is None:
        return directions
    if not isinstance(constraint, Mapping):
        if len(constraint) != n_columns:
            raise ValueError(
                f"monotonic_cst has {len(constraint)} entries; X has {n_columns} columns."
            )
        # A pandas Series is matched by its labels, not its order.
        constraint = dict(
            constraint.items() if hasattr(constraint, "items") else enumerate(constraint)
        )
    indices = find_column_indices(
        map_names_to_indices(schema.names), n_columns, constraint, "monotonic_cst"
    )
    if len(set(indices)) < len(indices):
        raise ValueError("monotonic_cst has one column twice: by name and by position.")
    for index, (column, direction) in zip(indices, constraint.items(), strict=True):
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst has {direction!r} for {column!r}: use -1, 0 or 1.")
        directions[index] = direction
    return directions


def _parse_interaction_cst(schema: Schema, constraint: Any) -> list[list[int]]:
    """Return groups of column indices. As in scikit-learn, unlisted columns form one more."""
    n_columns = len(schema.encoders)
    if constraint is None:
        return []
    if isinstance(constraint, str):
        group_size = 2 if constraint == "pairwise" else 1
        if group_size == 2 and n_columns > MAX_PAIRWISE_COLUMNS:
            raise ValueError(
                f"X has {n_columns:,} columns, and the limit for interaction_cst='pairwise' "
                f"is {MAX_PAIRWISE_COLUMNS:,}."
            )
        return list(map(list, itertools.combinations(range(n_columns), group_size)))
    if not all(isinstance(group, list | tuple | set | range | np.ndarray) for group in constraint):
        raise ValueError(
            f"interaction_cst must be a list of groups of columns, not {constraint!r}."
        )
    index_by_name = map_names_to_indices(schema.names)
    groups = [
        find_column_indices(index_by_name, n_columns, group, "interaction_cst")
        for group in constraint
    ]
    ungrouped = sorted(set(range(n_columns)).difference(*groups))
    return [group for group in [*groups, ungrouped] if group]


def compute_constraints_digest(
    directions: Integers | None, groups: Sequence[Integers]
) -> str | None:
    """Return a digest that is independent of the order of `groups`, or None if unconstrained."""
    if directions is None or not (directions.any() or groups):
        return None
    description = directions.tolist(), sorted(group.tolist() for group in groups)
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]
