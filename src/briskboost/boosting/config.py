"""The user's parameters, and their conversion to the configuration of one model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from briskboost.boosting.constraints import compute_constraints_digest, convert_constraints
from briskboost.boosting.dataset import Dataset
from briskboost.engines.protocol import SplitParams
from briskboost.features.schema import Schema
from briskboost.losses import Loss, PointwiseLoss
from briskboost.tree.grower import TreeParams
from briskboost.utils.dtypes import Integers
from briskboost.utils.parallel import get_thread_count

DEFAULT_MAX_DEPTH = 6
EARLY_STOPPING_PARAMETERS = "n_iter_no_change", "validation_fraction", "cv", "scoring"
_DEFAULTS: dict[str, Any] = {
    "learning_rate": 0.1,
    "subsample": 1.0,
    "min_samples_leaf": 10,
    "max_features": 1.0,
    "l1_regularization": 0.0,
    "l2_regularization": 1.0,
    "min_split_gain": 0.0,
    "max_bins": 255,
}


@dataclass(frozen=True, kw_only=True)
class FitConfig:
    """The validated parameters that control training and tuning. None means unset.

    The fields have the names and meanings of docs/parameters.md.
    """

    n_estimators: int | None
    effort: str | None
    learning_rate: float | None
    subsample: float | None
    sampling: str | None
    max_depth: int | None
    max_leaf_nodes: int | None
    symmetric: bool | None
    random_thresholds: bool | None
    min_samples_leaf: int | None
    max_features: int | float | str | None
    l1_regularization: float | None
    l2_regularization: float | None
    min_split_gain: float | None
    max_bins: int | None
    step: str
    line_search: bool
    vector_leaves: bool | None
    monotonic_cst: Any
    interaction_cst: Any
    intervals: bool
    on_unseen: str
    n_iter_no_change: int | None
    validation_fraction: float | None
    scoring: str | Callable[..., float] | None
    cv: Any
    time_column: str | int | bool | None
    warm_start: bool
    n_jobs: int | None
    device: str

    @property
    def is_automatic(self) -> bool:
        return self.n_estimators is None and not self.warm_start

    @property
    def stops_early(self) -> bool:
        return self.n_estimators is None or self.n_iter_no_change is not None

    @property
    def has_early_stopping_parameter(self) -> bool:
        return any(getattr(self, name) is not None for name in EARLY_STOPPING_PARAMETERS)

    def get_set_parameters(self) -> dict[str, Any]:
        """Return the parameters that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class TrainingConfig:
    """The configuration of one model, in which every parameter has a value."""

    learning_rate: float
    max_bins: int
    tree_params: TreeParams
    split_params: SplitParams
    seed: int
    n_threads: int
    device: str = "cpu"
    n_categories: Integers | None = None
    """The number of categories of each feature: 0 if it is numeric."""

    @property
    def constraints_digest(self) -> str | None:
        """A digest of the constraints, independent of their notation. None if unconstrained."""
        return compute_constraints_digest(
            self.split_params.monotonic_cst, self.tree_params.interaction_groups
        )


def create_training_config(
    config: FitConfig, schema: Schema, loss: Loss, training: Dataset, seed: int
) -> TrainingConfig:
    """Apply the defaults to `config`, and convert its constraints from columns to features."""
    if config.line_search and not (isinstance(loss, PointwiseLoss) and not loss.softmax):
        raise ValueError(f"line_search cannot be used with {loss!r}, whose leaves interact.")
    if config.sampling == "gradient" and config.subsample is None:
        raise ValueError(
            "sampling would be ignored: set subsample to the fraction of rows to draw."
        )
    if config.vector_leaves and loss.n_outputs == 1:
        raise ValueError("vector_leaves would be ignored, because the model has one output.")
    values, weights = _DEFAULTS | config.get_set_parameters(), training.weights
    # Weights of 1 or more count as repeated rows. Smaller ones scale the penalties down with them.
    weight_unit = 1.0 if weights is None else min(1.0, float(np.median(weights)))
    split_params = SplitParams(
        newton=config.step == "newton",
        min_samples_leaf=int(values["min_samples_leaf"]),
        l1=float(values["l1_regularization"]),
        l2=float(values["l2_regularization"]),
        min_split_gain=float(values["min_split_gain"]),
        subsample=float(values["subsample"]),
        sample_by_gradient=config.sampling == "gradient" and values["subsample"] < 1,
        weight_unit=weight_unit * loss.penalty_unit(training.targets, weights),
        weights_are_counts=training.counts is not None,
        line_search=bool(config.line_search),
    )
    tree_params = _create_tree_params(config, values["max_features"], schema, loss)
    if config.monotonic_cst is not None or config.interaction_cst is not None:
        directions, groups = convert_constraints(
            schema, loss, bool(config.vector_leaves), config.monotonic_cst, config.interaction_cst
        )
        split_params = replace(split_params, monotonic_cst=directions)
        tree_params = replace(tree_params, interaction_groups=groups)
    return TrainingConfig(
        learning_rate=float(values["learning_rate"]),
        max_bins=int(values["max_bins"]),
        tree_params=tree_params,
        split_params=split_params,
        seed=seed,
        device=config.device,
        n_threads=get_thread_count(config.n_jobs),
        n_categories=schema.n_categories,
    )


def _create_tree_params(
    config: FitConfig, max_features: int | float | str, schema: Schema, loss: Loss
) -> TreeParams:
    n_features = len(schema.n_categories)
    if isinstance(max_features, Integral) and int(max_features) > n_features:
        raise ValueError(f"max_features is {max_features}, but X has {n_features} feature(s).")
    max_depth, max_leaf_nodes = config.max_depth, config.max_leaf_nodes
    if max_depth is None and max_leaf_nodes is None:
        max_depth = DEFAULT_MAX_DEPTH
    return TreeParams(
        max_depth=max_depth and int(max_depth),
        max_leaf_nodes=max_leaf_nodes and int(max_leaf_nodes),
        symmetric=bool(config.symmetric),
        random_thresholds=bool(config.random_thresholds),
        max_features=max_features,
        leaf_width=loss.n_outputs if config.vector_leaves else 1,
    )
