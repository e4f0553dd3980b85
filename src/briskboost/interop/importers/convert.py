"""Convert an `ImportedModel` to a schema and an ensemble with the same predictions."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from briskboost.data.columns import CategoricalColumn, CategoryLabel, column_from_codes
from briskboost.features.encoders import CategoricalEncoder, Encoder, NumericEncoder
from briskboost.features.imported import (
    MAX_GROUPS,
    GroupedCategoricalEncoder,
    ImportedSchema,
    MissingRangeEncoder,
)
from briskboost.interop.importers.intermediate import (
    MAX_COLUMNS,
    ImportedModel,
    ImportedTree,
    UnsupportedModelError,
)
from briskboost.model.ensemble import BITSET_WORDS, TREE_NODE, Ensemble
from briskboost.serialization.records import check_ensemble
from briskboost.utils.dtypes import Array, Integers, Record

_EMPTY_RANGE = np.nan, np.nan  # No value is inside this range.


class CategoricalSplit(NamedTuple):
    unseen_go_right: bool
    exceptions: Integers
    """The indices of the categories that take the opposite branch from an unseen category."""


@dataclass(frozen=True)
class CategoricalEncoding:
    encoder: CategoricalEncoder
    features: Integers
    """For each split, the index of the encoder's output feature that it tests."""
    bitsets: Integers


def _encode_splits(
    categories: list[CategoryLabel], splits: list[CategoricalSplit]
) -> CategoricalEncoding:
    """Return an encoder for one column's `categories`, and a bitset for each of its `splits`."""
    if len(categories) > MAX_GROUPS:  # Drop the categories that every split treats as unseen.
        used_indices = np.unique(np.concatenate([[0], *(split.exceptions for split in splits)]))
        categories = [categories[i] for i in used_indices]
        splits = [
            CategoricalSplit(unseen_go_right, used_indices.searchsorted(exceptions))
            for unseen_go_right, exceptions in splits
        ]
    order = sorted(range(len(categories)), key=categories.__getitem__)
    categories, sorted_codes = [categories[i] for i in order], np.argsort(order)
    splits = [
        CategoricalSplit(unseen_go_right, sorted_codes[exceptions])
        for unseen_go_right, exceptions in splits
    ]

    if len(categories) <= MAX_GROUPS:
        groupings, features = [np.arange(len(categories) + 1)], np.zeros(len(splits), np.int64)
        encoder = CategoricalEncoder(
            categories, True, np.empty((0, len(categories) + 2), np.float32)
        )
    else:
        groupings, features = _group_categories(len(categories) + 1, splits)
        null_codes = np.full(len(groupings), np.nan, np.float32)
        encoder = GroupedCategoricalEncoder(
            categories, False, np.column_stack([groupings, null_codes])
        )
    goes_right = np.empty((len(splits), 64 * BITSET_WORDS), bool)
    for bits, feature, split in zip(goes_right, features, splits, strict=True):
        bits[:] = split.unseen_go_right
        bits[groupings[feature][split.exceptions]] = not split.unseen_go_right
    words = np.packbits(goes_right, axis=1, bitorder="little").view("<i8")
    return CategoricalEncoding(encoder, features, words.astype(np.int64))


def _group_categories(n_codes: int, splits: list[CategoricalSplit]) -> tuple[list[Array], Integers]:
    """Return groupings of the category codes, and the index of the grouping for each split.

    A grouping has at most `MAX_GROUPS` groups, so that it fits a bitset. A split can use a grouping
    if it divides no group. Each split refines the last grouping; if that exceeds the limit, a new
    grouping is started.
    """
    groupings, grouping_indices = [np.zeros(n_codes, np.uint8)], np.empty(len(splits), np.int64)
    grouping_cache: dict[bytes, int] = {}
    for index, split in enumerate(splits):
        if (key := split.exceptions.tobytes()) not in grouping_cache:
            is_exception = np.zeros(n_codes, np.uint8)
            is_exception[split.exceptions] = 1
            refined_keys = groupings[-1] * np.int16(2) + is_exception
            group_ids = np.cumsum(np.bincount(refined_keys) > 0) - 1
            if group_ids[-1] < MAX_GROUPS:
                groupings[-1] = group_ids[refined_keys].astype(np.uint8)
            else:
                groupings.append(is_exception)
            grouping_cache[key] = len(groupings) - 1
        grouping_indices[index] = grouping_cache[key]
    return groupings, grouping_indices


def convert_model(model: ImportedModel) -> tuple[ImportedSchema, Ensemble]:
    """Return the schema and the validated ensemble that reproduce the predictions of `model`."""
    if len(model.labels) < model.n_labeled_columns:
        raise UnsupportedModelError(
            f"{model.n_labeled_columns} column(s) were categorical, but {model.library} saved "
            f"usable labels for only {len(model.labels)}. Pass categories={{column: labels}}."
        )
    ensemble, codes_by_node = _concatenate_trees(model)
    nodes = ensemble.nodes
    splits = np.flatnonzero(nodes["left"])
    columns = nodes["feature"][splits]
    if not all(0 <= i < model.n_columns for i in {*np.unique(columns), *model.labels}):
        raise ValueError(
            f"a split tests a column that does not exist (n_columns={model.n_columns})"
        )

    encoders: list[Encoder] = [NumericEncoder()] * model.n_columns
    for column, missing_range in model.missing_ranges.items():
        encoders[column] = MissingRangeEncoder(*missing_range)
    unlabeled_columns = sorted(
        set(nodes["feature"][list(codes_by_node)].tolist()) - set(model.labels)
    )
    splits_by_column: dict[int, list[int]] = defaultdict(list)
    for split in splits[np.isin(columns, [*unlabeled_columns, *model.labels])].tolist():
        splits_by_column[int(nodes["feature"][split])].append(split)

    n_features, bitsets = np.ones(model.n_columns, np.int64), [ensemble.bitsets]
    feature_in_column, n_bitsets = np.zeros(len(nodes), np.int64), 0
    for column in sorted([*unlabeled_columns, *model.labels]):
        node_indices = splits_by_column[column]
        missing_range = model.missing_ranges.get(column, _EMPTY_RANGE)
        code_lists = [codes_by_node.get(node) for node in node_indices]
        codes, categories = _resolve_categories(model, column, code_lists, missing_range)
        categorical_splits = [
            _convert_categorical_split(model, nodes[i], codes_by_node.get(i), codes, missing_range)
            for i in node_indices
        ]
        encoding = _encode_splits(categories, categorical_splits)
        if model.library == "scikit-learn":
            nodes["missing_left"][node_indices] = _route_nulls(
                model, column, nodes[node_indices], code_lists
            )
        encoders[column], n_features[column] = encoding.encoder, len(encoding.encoder.n_categories)
        feature_in_column[node_indices] = encoding.features
        nodes["is_categorical"][node_indices] = 1
        nodes["threshold"][node_indices] = n_bitsets + np.arange(len(node_indices))
        bitsets.append(encoding.bitsets)
        n_bitsets += len(node_indices)
    feature_offsets = np.cumsum(n_features) - n_features
    nodes["feature"][splits] = feature_offsets[columns] + feature_in_column[splits]

    # Order the bitsets by node index, as in a natively trained model.
    is_categorical = nodes["is_categorical"] > 0
    ordered_bitsets = np.concatenate(bitsets)[nodes["threshold"][is_categorical].astype(np.int64)]
    nodes["threshold"][is_categorical] = np.arange(n_bitsets)
    schema = ImportedSchema(model.names, encoders, None, [], model.library, unlabeled_columns)
    ensemble = replace(ensemble, bitsets=ordered_bitsets)
    check_ensemble(ensemble, schema.n_categories)
    return schema, ensemble


def _concatenate_trees(model: ImportedModel) -> tuple[Ensemble, dict[int, Integers]]:
    """Concatenate the trees into an ensemble whose `feature` field holds column indices.

    Also return the category codes of each categorical split, by node index in the ensemble.
    """
    empty_ensemble = Ensemble.from_baseline(model.baseline_prediction)
    if not model.trees:
        return empty_ensemble, {}
    if len({tree.values.shape[1] for tree in model.trees}) > 1:
        raise UnsupportedModelError(
            "A model that has both vector and scalar leaves cannot be imported."
        )
    orders = [_order_breadth_first(tree) for tree in model.trees]
    tree_offsets = np.cumsum([0, *map(len, orders)], dtype=np.int64)

    def concatenate_field(name: str) -> Array:
        pairs = zip(model.trees, orders, strict=True)
        return np.concatenate([getattr(tree, name)[order] for tree, order in pairs])

    is_split, covers = concatenate_field("left") >= 0, concatenate_field("cover")
    nodes = np.zeros(tree_offsets[-1], TREE_NODE)
    # In breadth-first order, the children of a tree's k-th split are nodes 2k + 1 and 2k + 2.
    n_earlier_splits: Integers = np.cumsum(is_split) - is_split
    tree_split_offsets = np.repeat(n_earlier_splits[tree_offsets[:-1]], np.diff(tree_offsets))
    nodes["left"] = np.where(is_split, 2 * (n_earlier_splits - tree_split_offsets) + 1, 0)
    nodes["feature"] = np.where(
        is_split, concatenate_field("column_index").clip(-1, MAX_COLUMNS), 0
    )
    for name in ("threshold", "missing_left", "gain"):
        nodes[name] = np.where(is_split, concatenate_field(name), 0)
    if model.covers_are_counts and (covers <= np.iinfo(np.int32).max).all():
        nodes["count"], stored_covers = covers, None
    else:
        stored_covers = covers
    codes_by_node = {
        tree_offset + new_index: tree.category_codes[node]
        for tree, order, tree_offset in zip(
            model.trees, orders, tree_offsets.tolist(), strict=False
        )
        if tree.category_codes
        for new_index, node in enumerate(order.tolist())
        if node in tree.category_codes and tree.left[node] >= 0
    }
    values = np.where(is_split[:, None], 0.0, concatenate_field("values"))
    ensemble = replace(
        empty_ensemble, nodes=nodes, values=values, tree_starts=tree_offsets, covers=stored_covers
    )
    return ensemble, codes_by_node


def _order_breadth_first(tree: ImportedTree) -> Integers:
    """Return the reachable nodes' indices in breadth-first order, so that siblings are adjacent."""
    left, right, order = tree.left.tolist(), tree.right.tolist(), [0]
    for node in order:
        if left[node] >= 0:
            order += left[node], right[node]
            if len(order) > len(left) or left[node] >= len(left) or not 0 < right[node] < len(left):
                raise ValueError(f"node {node} is in a cycle, or has a child that does not exist")
    if len(set(order)) < len(order):
        raise ValueError("a node has two parents")
    return np.array(order)


def _resolve_categories(
    model: ImportedModel, column: int, code_lists: list[Any], missing_range: tuple[float, float]
) -> tuple[Integers, list[CategoryLabel]]:
    """Return the source library's codes for `column` in ascending order, and their categories."""
    name = model.describe_column(column)
    if column not in model.labels:
        if any(codes is None for codes in code_lists):
            raise UnsupportedModelError(
                f"Column {name} is split both as a number and as a category."
            )
        missing_codes = [
            code for code in np.floor(missing_range[1:]) if missing_range[0] <= code < 2**53
        ]
        codes = np.unique(np.concatenate([[0], *code_lists, missing_codes])).astype(np.int64)
        return codes, codes.tolist()
    saved_labels = model.labels[column]
    label_column = column_from_codes(np.arange(len(saved_labels)), saved_labels, categorical=True)
    if not isinstance(label_column, CategoricalColumn):
        raise UnsupportedModelError(
            f"Column {name} is a category of {label_column.value_type}, not text or numbers."
        )
    if len(set(label_column.categories)) < len(label_column.categories):
        raise UnsupportedModelError(f"Column {name} has two labels that would be read as one.")
    if any(codes is not None and (codes >= len(saved_labels)).any() for codes in code_lists):
        raise UnsupportedModelError(
            f"Column {name} is split on more categories than its {len(saved_labels)} labels. "
            "Pass the training labels as categories={column: labels}."
        )
    return np.flatnonzero(label_column.codes >= 0), label_column.categories


def _route_nulls(model: ImportedModel, column: int, nodes: Array, code_lists: list[Any]) -> Array:
    """Return `missing_left` for the `nodes` that split a categorical column of scikit-learn.

    Its OrdinalEncoder gives None an ordinary code and treats only NaN as missing. briskboost reads
    both as null, so a null follows None if the training data had None.
    """
    labels = model.labels[column]
    none_code = next((code for code, label in enumerate(labels) if label is None), None)
    if none_code is None:
        return nodes["missing_left"]
    none_goes_left = np.array([none_code in codes for codes in code_lists], bool)
    has_nan = labels[-1] != labels[-1]
    if has_nan and (none_goes_left != nodes["missing_left"]).any():
        raise UnsupportedModelError(
            f"Column {model.describe_column(column)} had both None and NaN in training, and the "
            "trees separate them, but briskboost reads both as null. Refit with only one of them."
        )
    return none_goes_left


def _convert_categorical_split(
    model: ImportedModel,
    node: Record,
    split_codes: Integers | None,
    codes: Integers,
    missing_range: tuple[float, float],
) -> CategoricalSplit:
    if split_codes is None:  # An ordered categorical column, whose codes are split numerically.
        goes_right = codes > node["threshold"]
    else:
        goes_right = np.isin(codes, split_codes) != model.listed_codes_go_left
    missing_go_right = not node["missing_left"]
    goes_right[(codes >= missing_range[0]) & (codes <= missing_range[1])] = missing_go_right
    unseen_is_unlisted = split_codes is not None and not model.unseen_is_missing
    unseen_go_right = model.listed_codes_go_left if unseen_is_unlisted else missing_go_right
    return CategoricalSplit(unseen_go_right, np.flatnonzero(goes_right != unseen_go_right))
