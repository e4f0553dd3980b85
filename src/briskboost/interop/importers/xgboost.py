"""Read XGBoost's model document, decoded from JSON or UBJSON."""

import itertools
import json
from typing import Any

import numpy as np

from briskboost import losses
from briskboost.interop.importers.intermediate import (
    IDENTITY_LOSS,
    ImportedModel,
    ImportedTree,
    UnsupportedModelError,
    broadcast_loss,
    check_sizes,
    compute_rounding_range,
    widen_exclusive_thresholds,
)
from briskboost.losses.links import MIN_EXPECTILE_GAP
from briskboost.utils.dtypes import Array, Floats

_LOG_LINK_LOSS = losses.LinkOnly("log", 1)
_OBJECTIVES: dict[str, tuple[str, losses.Loss]] = {
    "reg:squarederror": ("regression", losses.SquaredError()),
    "reg:linear": ("regression", losses.SquaredError()),
    "reg:absoluteerror": ("regression", losses.AbsoluteError()),
    "reg:squaredlogerror": ("regression", IDENTITY_LOSS),
    "reg:pseudohubererror": ("regression", IDENTITY_LOSS),
    "reg:quantileerror": ("regression", IDENTITY_LOSS),
    "reg:squaredlog1perror": ("regression", losses.LinkOnly("log1p", 1)),
    "reg:expectileerror": ("regression", losses.LinkOnly("expectiles", 1)),
    "reg:normal": ("regression", IDENTITY_LOSS),
    "reg:logistic": ("regression", losses.LinkOnly("logit", 1)),
    "count:poisson": ("regression", losses.Poisson()),
    "reg:gamma": ("regression", losses.Gamma()),
    "reg:tweedie": ("regression", _LOG_LINK_LOSS),
    "binary:logistic": ("classification", losses.BinaryLogLoss()),
    "binary:logitraw": ("regression", IDENTITY_LOSS),
    "binary:hinge": ("regression", losses.LinkOnly("step", 1)),
    "rank:ndcg": ("ranking", losses.LambdaMART()),
    "rank:map": ("ranking", IDENTITY_LOSS),
    "rank:pairwise": ("ranking", losses.Pairwise()),
    "survival:cox": ("survival", losses.Cox()),
    "survival:aft": ("survival", losses.LogNormal()),
}
# Keyed by XGBoost's type ID. UBJSON lacks these types, so large values are stored as negative.
_UNSIGNED_LABEL_DTYPES = {12: np.uint16, 14: np.uint32, 16: np.uint64}
_MIN_BASE_SCORE = np.float32(1e-6)
_CLAMPED_SINCE_VERSION = {
    "reg:logistic": (3, 2),
    "binary:logistic": (3, 2),
    "count:poisson": (3, 5),
    "reg:tweedie": (3, 5),
    "survival:cox": (3, 5),
}
"""The objectives that clamp base_score to `_MIN_BASE_SCORE` from the bounds of its domain."""
_DECISION_THRESHOLD = 1.5 * 2.0**-24
"""XGBoost tests probability > 0.5, and its float32 sigmoid rounds to 0.5 up to this raw score."""


def read_xgboost(
    document: Any, missing: float | None, use_best_iteration: bool | None, has_offset: bool
) -> ImportedModel:
    """Read the model in `document`.

    `missing` is XGBoost's parameter of that name. `use_best_iteration` drops the rounds after
    `best_iteration`; None does so if a scikit-learn wrapper saved the file. `has_offset` is whether
    the model was trained with `base_margin`.
    """
    learner = document["learner"]
    booster, model_params = learner["gradient_booster"], learner["learner_model_param"]
    if booster["name"] not in ("gbtree", "dart"):
        raise UnsupportedModelError(f"XGBoost's booster {booster['name']!r} is not a tree booster.")
    model = booster.get("gbtree", booster)["model"]
    n_columns = int(model_params["num_feature"])
    n_outputs = max(int(model_params["num_class"]), int(model_params.get("num_target", 1)))
    check_sizes(n_columns, n_outputs)
    version = tuple(document["version"])
    task, loss = _parse_objective(learner["objective"], n_outputs, version)
    encodings = model.get("cats", {}).get("enc", [])

    if len(model["trees"]) != int(model["gbtree_model_param"]["num_trees"]):
        raise ValueError(f"num_trees does not match the number of trees, {len(model['trees'])}")
    weights = booster.get("weight_drop", model.get("weight_drop", np.ones(len(model["trees"]))))
    trees = list(itertools.starmap(_read_tree, zip(model["trees"], weights, strict=True)))
    attributes = learner.get("attributes", {})
    if use_best_iteration is None:
        use_best_iteration = "scikit_learn" in attributes
    n_rounds = int(attributes.get("best_iteration", -1)) + 1 if use_best_iteration else 0
    missing_range = (
        None if missing is None or np.isnan(missing) else compute_rounding_range(missing)
    )
    labeled_columns = {
        column for column, encoding in enumerate(encodings) if len(_read_label_buffer(encoding))
    }
    # Before 3.5.1, `missing` also masked the label whose code equals it.
    masked_columns = (
        i for i in range(n_columns) if i not in labeled_columns or version < (3, 5, 1)
    )
    return ImportedModel(
        "XGBoost",
        task,
        loss,
        learner.get("feature_names") or None,
        n_columns,
        # base_margin replaces base_score.
        np.zeros(n_outputs) if has_offset else _read_intercept(learner, loss, version),
        _order_trees(trees, model, n_outputs, n_rounds),
        labels=_read_labels(encodings, version),
        n_labeled_columns=len(labeled_columns),
        missing_ranges=dict.fromkeys(masked_columns, missing_range) if missing_range else {},
        listed_codes_go_left=False,
        unseen_is_missing=False,
        covers_are_counts=False,
        decision_threshold=_DECISION_THRESHOLD if loss.link == "logit" else 0.0,
    )


def _parse_objective(
    objective: dict[str, Any], n_outputs: int, version: tuple[int, ...]
) -> tuple[str, losses.Loss]:
    name = objective["name"]
    if name in ("multi:softprob", "multi:softmax") and n_outputs > 1:
        return "classification", losses.MulticlassLogLoss(n_outputs)
    if name == "reg:quantileerror" and version >= (3, 4):  # Since 3.4, each row is sorted.
        alphas = np.unique(json.loads(objective["quantile_loss_param"]["quantile_alpha"]))
        if len(alphas) == n_outputs and 0 < alphas[0] <= alphas[-1] < 1:
            return "regression", losses.Quantile(alphas.tolist())
        return "regression", losses.LinkOnly("quantiles", n_outputs)
    if name not in _OBJECTIVES:
        raise UnsupportedModelError(f"XGBoost's objective {name!r} cannot be imported.")
    task, loss = _OBJECTIVES[name]
    return task, broadcast_loss(loss, n_outputs)


def _read_intercept(learner: dict[str, Any], loss: losses.Loss, version: tuple[int, ...]) -> Floats:
    """Return the initial raw scores. base_score is a scalar or, since XGBoost 3.1, a vector."""
    base_score = json.loads(learner["learner_model_param"]["base_score"])
    scores = np.array(base_score, np.float32) + np.zeros(loss.n_outputs, np.float32)
    clamped_since = _CLAMPED_SINCE_VERSION.get(learner["objective"]["name"])
    if clamped_since and version >= clamped_since:
        scores = scores.clip(_MIN_BASE_SCORE, 1 - _MIN_BASE_SCORE if loss.link == "logit" else None)
    with np.errstate(all="ignore"):
        return _apply_link(loss.link, scores).astype(np.float64)


def _apply_link(link: str, scores: Array) -> Array:
    """Reproduce ProbToMargin in float32, whose rounding moves a logit near 1 by up to 0.06."""
    match link:
        case "log":
            return np.log(scores)
        case "log1p":
            return np.log1p(scores)
        case "logit":
            return -np.log(1 / scores - 1)
        case "expectiles":
            gaps = np.maximum(np.diff(scores) - MIN_EXPECTILE_GAP, MIN_EXPECTILE_GAP)
            return np.append(scores[0], gaps + np.log(-np.expm1(-gaps)))
    return scores


def _read_tree(tree: dict[str, Any], weight: float) -> ImportedTree:
    def read_array(name: str, dtype: Any = np.int64) -> Array:
        return np.asarray(tree[name], dtype)

    left, right = read_array("left_children"), read_array("right_children")
    conditions = read_array("split_conditions", np.float32)
    values, leaf_size = conditions[:, None], int(tree["tree_param"]["size_leaf_vector"])
    if leaf_size > 1 and "leaf_weights" in tree:  # A leaf's `right` indexes its weights.
        leaf_weights = read_array("leaf_weights", np.float32).reshape(-1, leaf_size)
        values = leaf_weights[np.where(left < 0, right, 0)]
    elif leaf_size > 1:
        values = read_array("base_weights", np.float32).reshape(-1, leaf_size)
    category_codes, n_nodes = {}, len(left)
    if "categories" in tree:
        codes = read_array("categories")
        segments = (
            read_array(f"categories_{name}").tolist() for name in ("nodes", "segments", "sizes")
        )
        for node, start, length in zip(*segments, strict=True):
            if not 0 <= start <= start + length <= len(codes):
                raise ValueError(f"the categories segment of node {node} is out of bounds")
            category_codes[node] = codes[start : start + length]
        categorical_nodes = np.flatnonzero(read_array("split_type") * (left >= 0)).tolist()
        if set(categorical_nodes) - set(category_codes):
            raise ValueError("a categorical split is missing from categories_nodes")
    return ImportedTree(
        left,
        right,
        read_array("split_indices"),
        widen_exclusive_thresholds(conditions),
        read_array("default_left", bool),
        values.astype(np.float64) * float(np.float32(weight)),
        # Older versions save neither array for vector leaves.
        np.asarray(tree.get("loss_changes", np.zeros(n_nodes)), np.float32).astype(np.float64),
        np.asarray(tree.get("sum_hessian", np.zeros(n_nodes)), np.float32).astype(np.float64),
        category_codes,
    )


def _order_trees(
    trees: list[ImportedTree], model: dict[str, Any], n_outputs: int, n_rounds: int
) -> list[ImportedTree]:
    """Return the trees of the first `n_rounds` rounds (all if 0), with the outputs interleaved.

    XGBoost stores the `num_parallel_tree` trees of each output consecutively within a round.
    """
    output_indices = np.asarray(model["tree_info"], np.int64)
    if output_indices.shape != (len(trees),):
        raise ValueError(f"tree_info must have shape ({len(trees)},), got {output_indices.shape}")
    if trees and trees[0].values.shape[1] > 1:
        n_outputs = 1
    n_parallel_trees = int(model["gbtree_model_param"].get("num_parallel_tree", 1))
    round_offsets = model.get(
        "iteration_indptr", range(0, len(trees), n_outputs * n_parallel_trees)
    )
    if 0 < n_rounds < len(round_offsets):
        output_indices = output_indices[: round_offsets[n_rounds]]
    order = np.argsort(output_indices, kind="stable").reshape(n_outputs, -1).T
    if (output_indices[order] != np.arange(n_outputs)).any():
        raise ValueError("the outputs have different numbers of trees")
    return [trees[index] for index in order.ravel()]


def _read_label_buffer(encoding: dict[str, Any]) -> Array:
    """Return the numeric labels, or the bytes of text labels (`utf8_bytes` since XGBoost 3.5)."""
    values = np.asarray(encoding["utf8_bytes" if "utf8_bytes" in encoding else "values"])
    return values.astype(_UNSIGNED_LABEL_DTYPES.get(encoding.get("type", 0), values.dtype))


def _read_labels(encodings: list[dict[str, Any]], version: tuple[int, ...]) -> dict[int, list[Any]]:
    """Return the labels by column index. Text is stored as in Arrow: UTF-8 bytes and offsets."""
    labels: dict[int, list[Any]] = {}
    for column, encoding in enumerate(encodings):
        values = _read_label_buffer(encoding)
        if len(offsets := encoding.get("offsets", ())):
            text = values.astype(np.uint8).tobytes()
            if offsets[0] or offsets[-1] != len(text) or (np.diff(offsets) < 0).any():
                raise ValueError(f"the label offsets of column {column} are out of bounds")
            # Before 3.4, offsets count characters and not bytes, so only ASCII text can be decoded.
            if version >= (3, 4) or text.isascii():
                labels[column] = [
                    text[start:stop].decode() for start, stop in itertools.pairwise(offsets)
                ]
        elif len(values):
            labels[column] = values.tolist()
    return labels
