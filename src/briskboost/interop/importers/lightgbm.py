"""Parse LightGBM's text model format."""

import json
import re
from typing import Any

import numpy as np

from briskboost import losses
from briskboost.interop.importers.intermediate import (
    IDENTITY_LOSS,
    ImportedModel,
    ImportedTree,
    UnsupportedModelError,
    check_sizes,
    unpack_bitset,
)
from briskboost.interop.importers.lightgbm_labels import PandasCategories
from briskboost.utils.dtypes import Array, Floats

_ZERO_THRESHOLD = float(np.float32(1e-35))
"""LightGBM treats a value as zero if its magnitude is at most this."""
_DECISION_THRESHOLD = 1.5 * 2.0**-53
"""LightGBM compares float64 probabilities, and its sigmoid rounds to 0.5 up to this raw score."""
_CATEGORICAL_MASK, _DEFAULT_LEFT_MASK = 1, 2  # Flags in bits 0 and 1 of `decision_type`.
_MISSING_NONE, _MISSING_ZERO, _MISSING_NAN = range(3)  # The values of bits 2 and 3.

_OBJECTIVES: dict[str, tuple[str, losses.Loss]] = {
    "regression": ("regression", losses.SquaredError()),
    "regression_l1": ("regression", losses.AbsoluteError()),
    "huber": ("regression", IDENTITY_LOSS),
    "fair": ("regression", IDENTITY_LOSS),
    "quantile": ("regression", IDENTITY_LOSS),
    "mape": ("regression", IDENTITY_LOSS),
    "poisson": ("regression", losses.Poisson()),
    "gamma": ("regression", losses.Gamma()),
    "tweedie": ("regression", losses.LinkOnly("log", 1)),
    "cross_entropy": ("regression", losses.LinkOnly("logit", 1)),
    "cross_entropy_lambda": ("regression", losses.LinkOnly("log_expm1", 1)),
    "binary": ("classification", losses.BinaryLogLoss()),
    "lambdarank": ("ranking", losses.LambdaMART()),
    "rank_xendcg": ("ranking", IDENTITY_LOSS),
}


def read_lightgbm(text: str, has_offset: bool) -> ImportedModel:
    """Parse the model in `text`. `has_offset` is whether it was trained with `init_score`."""
    body, end_marker, footer = text.replace("\r\n", "\n").partition("\nend of trees\n")
    if not (
        end_marker and re.search(r"^(end of parameters|pandas_categorical:)", footer, re.MULTILINE)
    ):
        raise ValueError("truncated LightGBM model: the end of the trees or parameters is missing")
    header, *blocks = map(_parse_fields, re.split(r"\nTree=\d+\n", body))
    if "tree_sizes" in header and len(header["tree_sizes"].split()) != len(blocks):
        raise ValueError(f"tree_sizes does not match the number of trees, {len(blocks)}")
    names, n_outputs = header["feature_names"].split(" "), int(header["num_tree_per_iteration"])
    n_columns = int(header["max_feature_idx"]) + 1
    check_sizes(n_columns, n_outputs)
    task, loss, scale = _parse_objective(header.get("objective", "custom"), n_outputs)
    if has_offset and scale != 1:
        raise UnsupportedModelError(
            f"offset=True cannot be imported with sigmoid={scale:g}, which also scales init_score."
        )
    if "average_output" in header:  # A random forest.
        scale /= len(blocks) // n_outputs
    trees = [_read_tree(block, scale) for block in blocks]
    is_unnamed = names == [f"Column_{i}" for i in range(len(names))]
    labels_match = re.search(r"^pandas_categorical:(.*)", footer, re.MULTILINE)
    label_lists = [list(labels) for labels in (labels_match and json.loads(labels_match[1])) or []]
    return ImportedModel(
        "LightGBM",
        task,
        loss,
        None if is_unnamed else names,
        n_columns,
        np.zeros(n_outputs),
        trees,
        pandas_categories=PandasCategories(
            label_lists, _find_categorical_columns(header, footer), _read_code_ranges(header)
        ),
        missing_ranges=dict.fromkeys(
            _find_zero_as_missing_columns(blocks), (-_ZERO_THRESHOLD, _ZERO_THRESHOLD)
        ),
        decision_threshold=_DECISION_THRESHOLD,
    )


def _parse_fields(block: str) -> dict[str, str]:
    return dict(line.partition("=")[::2] for line in block.split("\n"))


def _parse_array(block: dict[str, str], name: str, dtype: Any = np.int64) -> Array:
    return np.array(block[name].split(), dtype)


def _parse_objective(description: str, n_outputs: int) -> tuple[str, losses.Loss, float]:
    """Return the task, the loss, and the factor that scales raw scores before the inverse link."""
    name, *tokens = description.split()
    options = dict(token.partition(":")[::2] for token in tokens)
    scale = float(options.get("sigmoid", 1))
    if name == "multiclass":
        return "classification", losses.MulticlassLogLoss(n_outputs), scale
    if name == "multiclassova":
        return "classification", losses.LinkOnly("logit", n_outputs), scale
    if name == "custom":
        return "regression", losses.LinkOnly("identity", n_outputs), scale
    if name not in _OBJECTIVES:
        raise UnsupportedModelError(f"LightGBM's objective {description!r} cannot be imported.")
    if "sqrt" in options:
        return "regression", losses.LinkOnly("signed_sqrt", 1), scale
    return *_OBJECTIVES[name], scale


def _read_tree(block: dict[str, str], scale: float) -> ImportedTree:
    """Parse one tree. LightGBM numbers splits and leaves separately; leaves are appended here."""
    if block.get("is_linear", "0") != "0":
        raise UnsupportedModelError(
            "LightGBM's linear_tree cannot be imported: only constant leaf values are supported."
        )
    values = _parse_array(block, "leaf_value", float)
    decision_types = _parse_array(block, "decision_type")
    n_splits = len(decision_types)
    if not len(values) == int(block["num_leaves"]) == n_splits + 1:
        raise ValueError(
            f"a tree has {n_splits} splits and {len(values)} leaf values, "
            f"but num_leaves={block['num_leaves']}"
        )

    def pad_leaves(split_values: Array, fill_value: Any = 0) -> Array:
        return np.append(split_values, np.full(len(values), fill_value, split_values.dtype))

    def read_children(name: str) -> Array:
        child = _parse_array(block, name)
        return pad_leaves(np.where(child < 0, n_splits + ~child, child), -1)

    saved_thresholds = _parse_array(block, "threshold", float)
    thresholds = _adjust_zero_thresholds(saved_thresholds)
    is_categorical = decision_types & _CATEGORICAL_MASK > 0
    reads_nan_as_zero = decision_types >> 2 == _MISSING_NONE
    missing_left = np.where(
        reads_nan_as_zero, thresholds >= 0, decision_types & _DEFAULT_LEFT_MASK > 0
    )
    category_codes = {}
    if is_categorical.any():
        word_offsets = _parse_array(block, "cat_boundaries")
        words = _parse_array(block, "cat_threshold")
        if word_offsets[0] or word_offsets[-1] != len(words) or (np.diff(word_offsets) < 0).any():
            raise ValueError(
                f"cat_boundaries is invalid for a cat_threshold of length {len(words)}"
            )
        for node in np.flatnonzero(is_categorical).tolist():
            index = int(saved_thresholds[node])
            category_codes[node] = unpack_bitset(
                words[word_offsets[index] : word_offsets[index + 1]]
            )
    counts = [
        _parse_array(block, f"{node_type}_count", float) for node_type in ("internal", "leaf")
    ]
    return ImportedTree(
        read_children("left_child"),
        read_children("right_child"),
        pad_leaves(_parse_array(block, "split_feature")),
        pad_leaves(thresholds),
        pad_leaves(missing_left & ~is_categorical),
        np.append(np.zeros(n_splits), values * scale)[:, None],
        pad_leaves(_parse_array(block, "split_gain", float)),
        np.concatenate(counts) if n_splits or len(counts[1]) else np.zeros(1),
        category_codes,
    )


def _adjust_zero_thresholds(thresholds: Floats) -> Floats:
    """Move each threshold in the range that LightGBM treats as zero to that range's boundary."""
    boundaries = np.where(thresholds < 0, np.nextafter(-_ZERO_THRESHOLD, -1), _ZERO_THRESHOLD)
    return np.where(np.abs(thresholds) <= _ZERO_THRESHOLD, boundaries, thresholds)


def _find_zero_as_missing_columns(blocks: list[dict[str, str]]) -> set[int]:
    columns: dict[int, set[int]] = {_MISSING_ZERO: set(), _MISSING_NAN: set()}
    for block in blocks:
        decision_types = _parse_array(block, "decision_type")
        features = _parse_array(block, "split_feature")
        is_numerical = decision_types & _CATEGORICAL_MASK == 0
        for missing_type, matching_columns in columns.items():
            is_match = is_numerical & (decision_types >> 2 == missing_type)
            matching_columns.update(features[is_match].tolist())
    if columns[_MISSING_ZERO] & columns[_MISSING_NAN]:
        raise UnsupportedModelError(
            "LightGBM's zero_as_missing must be the same for all of the trees."
        )
    return columns[_MISSING_ZERO]


def _find_categorical_columns(header: dict[str, str], footer: str) -> set[int]:
    # A numerical feature's entry is "[min:max]", and an unsplittable feature's is "none".
    entries = header["feature_infos"].split()
    columns = {i for i, entry in enumerate(entries) if entry[0] != "[" and entry != "none"}
    if declared := re.search(r"^\[categorical_feature: ([\d,]+)\]$", footer, re.MULTILINE):
        columns.update(map(int, declared[1].split(",")))
    return columns


def _read_code_ranges(header: dict[str, str]) -> dict[int, range]:
    """Return the range of training values of each column that may hold category codes."""
    code_ranges = {}
    for column, entry in enumerate(header["feature_infos"].split()):
        if re.fullmatch(r"\[\d{1,10}:\d{1,10}\]|(-1:)?[\d:]+", entry):  # The code -1 is NaN.
            codes = [int(code) for code in entry.strip("[]").split(":") if code != "-1"]
            code_ranges[column] = range(min(codes), max(codes) + 1)
    return code_ranges
