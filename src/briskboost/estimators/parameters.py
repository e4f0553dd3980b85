"""Check an estimator's parameters, and suggest the right name for an unknown one."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import numpy as np
from sklearn.utils import check_random_state

from briskboost.boosting.callbacks import Callback
from briskboost.boosting.config import DEFAULT_MAX_DEPTH, FitConfig
from briskboost.engines.gradients import MAX_ROWS
from briskboost.jit.math import HASH_RANGE
from briskboost.losses import Loss
from briskboost.model.model import TaskName
from briskboost.tree.grower import MAX_LEAF_NODES, MAX_SYMMETRIC_DEPTH
from briskboost.utils.sklearn_private import HasMethods, Interval, Options, StrOptions

# Jedi loses the signature under a decorator that uses PEP 695 type parameters.
_Method = TypeVar("_Method", bound=Callable[..., Any])

MAX_BINS = 65_535
_POSITIVE_INTEGER = Interval(Integral, 1, None, closed="left")
_PENALTY = Interval(Real, 0, None, closed="left")
_CONSTRAINTS: dict[str, list[Any]] = {
    "n_estimators": [_POSITIVE_INTEGER, None],
    "effort": [StrOptions({"fast", "balanced", "best"}), None],
    "learning_rate": [Interval(Real, 0, None, closed="neither"), None],
    "subsample": [Interval(Real, 0, 1, closed="right"), None],
    "sampling": [StrOptions({"uniform", "gradient"}), None],
    "max_depth": [_POSITIVE_INTEGER, None],
    "max_leaf_nodes": [Interval(Integral, 2, MAX_LEAF_NODES, closed="both"), None],
    "symmetric": ["boolean", None],
    "random_thresholds": ["boolean", None],
    "min_samples_leaf": [Interval(Integral, 1, MAX_ROWS, closed="both"), None],
    "max_features": [
        _POSITIVE_INTEGER,
        Interval(Real, 0, 1, closed="right"),
        StrOptions({"sqrt", "log2"}),
        None,
    ],
    "l1_regularization": [_PENALTY, None],
    "l2_regularization": [_PENALTY, None],
    "min_split_gain": [_PENALTY, None],
    "max_bins": [Interval(Integral, 2, MAX_BINS, closed="both"), None],
    "step": [StrOptions({"newton", "gradient"})],
    "line_search": ["boolean"],
    "vector_leaves": ["boolean", None],
    "monotonic_cst": [dict, "array-like", None],
    "interaction_cst": [list, tuple, StrOptions({"pairwise", "no_interactions"}), None],
    "class_weight": [None],
    "intervals": [Options(bool, {False})],
    "categorical_features": ["array-like", None],
    "on_unseen": [StrOptions({"neutral", "warn", "raise"})],
    "n_iter_no_change": [_POSITIVE_INTEGER, None],
    "validation_fraction": [Interval(Real, 0, 1, closed="neither"), None],
    "scoring": [str, callable, None],
    "cv": [Interval(Integral, 2, None, closed="left"), HasMethods(["split"]), list, None],
    "time_column": [str, Integral, None],
    "warm_start": ["boolean"],
    "n_jobs": [_POSITIVE_INTEGER, Interval(Integral, None, -1, closed="right"), None],
    "device": [StrOptions({"cpu", "cuda"})],
    "random_state": ["random_state"],
    "verbose": ["verbose", None],
    "callbacks": [list, tuple, None],
}

_QUANTILE_HINT = "loss=briskboost.losses.Quantile(0.9) for a quantile"
_MIN_MISSPELLING_LENGTH = 4
# Only parameters with the same meaning. A similar one, such as min_samples_split, gets no hint.
_FOREIGN_NAMES = {
    "loss": "objective loss_function",
    "n_estimators": "max_iter iterations num_iterations num_boost_round num_round num_trees",
    "learning_rate": "eta shrinkage_rate",
    "subsample": "bagging_fraction",
    "sampling": "sampling_method data_sample_strategy bootstrap_type",
    "random_thresholds": "extra_trees",
    "max_depth": "depth",
    "max_leaf_nodes": "num_leaves max_leaves",
    "symmetric or max_leaf_nodes": "grow_policy",
    "min_samples_leaf": "min_child_samples min_data_in_leaf",
    "max_features": "colsample_bynode feature_fraction_bynode rsm",
    "l1_regularization": "reg_alpha lambda_l1",
    "l2_regularization": "reg_lambda lambda_l2 l2_leaf_reg",
    "min_split_gain": "gamma min_split_loss min_gain_to_split",
    "max_bins": "max_bin border_count",
    "categorical_features": "cat_features categorical_feature enable_categorical",
    "on_unseen": "handle_unknown",
    "n_iter_no_change": "early_stopping early_stopping_rounds early_stopping_round od_wait",
    "monotonic_cst": "monotone_constraints",
    "interaction_cst": "interaction_constraints",
    "class_weight": "scale_pos_weight is_unbalance class_weights auto_class_weights",
    "vector_leaves": "multi_strategy",
    "scoring": "eval_metric metric",
    _QUANTILE_HINT: "quantile quantile_alpha",
    f"{_QUANTILE_HINT}, Huber(delta) for a Huber loss, or l1_regularization for XGBoost's": "alpha",
    "loss=briskboost.losses.Tweedie(power)": "tweedie_variance_power",
    "offset": "base_margin init_score baseline",
    "groups": "group qid group_id",
    "n_jobs": "nthread num_threads thread_count",
    "random_state": "seed random_seed",
    "verbose": "verbosity silent logging_level",
    "X_val and y_val": "eval_set evals valid_sets",
    "sample_weight_val": "eval_sample_weight sample_weight_eval_set",
    "callbacks": "monitor",
    "device": "devices device_type task_type",
}
_EQUIVALENTS = {
    foreign_name: equivalent
    for equivalent, names in _FOREIGN_NAMES.items()
    for foreign_name in names.split()
}
# For parameters whose value must be converted, not only renamed.
_CONVERSION_HINTS = {
    "group": "with a query id for each row, not the query sizes",
    "scale_pos_weight": "with {positive_label: weight}",
    "is_unbalance": "with the value 'balanced'",
    "class_weights": "with a dict by label",
    "enable_categorical": "text and categorical columns are detected; for numeric ones",
    "early_stopping": "with a number of rounds, not a boolean",
    "silent": "with 0 for no output",
    "monitor": "with a list of functions that take a Progress",
    "multi_strategy": "with True for 'multi_output_tree'",
    "devices": "with 'cpu' or 'cuda', not GPU ids",
}


class _LossOptions(StrOptions):
    def __str__(self) -> str:
        if "absolute_error" not in self.options:
            return super().__str__()
        return super().__str__() + " (for a quantile, give briskboost.losses.Quantile(0.9))"


def create_parameter_constraints(
    loss_names: Iterable[str], **overrides: list[Any]
) -> dict[str, list[Any]]:
    return _CONSTRAINTS | {"loss": [_LossOptions(set(loss_names)), Loss, None]} | overrides


def check_parameter_combinations(config: FitConfig, callbacks: Sequence[Callback] | None) -> None:
    """Raise for the errors that the constraints on single parameters cannot express."""
    _check_symmetric(config)
    if not all(map(callable, callbacks or ())):
        raise TypeError("Every item of callbacks must be callable.")
    if config.effort is not None and not config.is_automatic:
        raise ValueError("effort would be ignored, because n_estimators or warm_start is set.")


def _check_symmetric(config: FitConfig) -> None:
    if not config.symmetric:
        return
    if config.max_leaf_nodes is not None:
        raise ValueError("max_leaf_nodes would be ignored: symmetric trees are sized by max_depth.")
    if config.random_thresholds:
        raise ValueError("random_thresholds cannot be used with symmetric trees.")
    if (config.max_depth or DEFAULT_MAX_DEPTH) > MAX_SYMMETRIC_DEPTH:
        raise ValueError(f"max_depth is at most {MAX_SYMMETRIC_DEPTH} for symmetric trees.")


def check_holdout_parameters(
    config: FitConfig, task: TaskName, has_validation: bool, has_groups: bool
) -> None:
    """Raise if a parameter that selects or scores the held-out rows would have no effect."""
    splitters = [
        name for name in ("validation_fraction", "cv") if getattr(config, name) is not None
    ]
    if len(splitters) + has_validation > 1:
        override = "X_val" if has_validation else "cv"
        raise ValueError(f"{splitters[0]} would be ignored, because {override} was given.")
    ignored = list(splitters)
    if config.scoring is not None and not has_validation:
        ignored.append("scoring")
    if ignored and not config.stops_early:
        raise ValueError(
            f"{ignored[0]} would be ignored: set n_iter_no_change to stop early, "
            "or leave n_estimators unset."
        )
    holds_out = config.stops_early and not has_validation
    if config.time_column is True:
        raise ValueError(
            "time_column must be a column's name or position, None or False, not True."
        )
    uses_times = holds_out or config.intervals or config.is_automatic
    if config.time_column is not None and config.time_column is not False and not uses_times:
        raise ValueError("time_column would be ignored, because no rows are held out.")
    if has_groups and not (holds_out or config.intervals or task == "ranking"):
        raise ValueError("groups would be ignored, because no rows are held out.")


def choose_seed(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(HASH_RANGE, dtype=np.int64))


def describe_unknown_parameters(names: Iterable[str], valid_names: Collection[str]) -> str:
    """Return an error message for those `names` that are not `valid_names`. It may be empty."""
    messages = []
    for name in names:
        if name not in valid_names:
            equivalent = _EQUIVALENTS.get(name) or _correct_spelling(name, valid_names)
            conversion = f"{_CONVERSION_HINTS[name]}, " if name in _CONVERSION_HINTS else ""
            hint = f": {conversion}use {equivalent}" if equivalent else ""
            messages.append(f"{name!r} is not a parameter here{hint}.")
    return " ".join(messages)


def _correct_spelling(name: str, valid_names: Collection[str]) -> str | None:
    """Return the only valid name within one edit of `name`, if there is one.

    A looser match pairs different parameters, such as min_depth and max_depth.
    """
    if len(name) < _MIN_MISSPELLING_LENGTH:
        return None
    matches = [valid_name for valid_name in valid_names if _is_within_one_edit(name, valid_name)]
    return matches[0] if len(matches) == 1 else None


def _is_within_one_edit(first: str, second: str) -> bool:
    """Allow one insertion, deletion, substitution or transposition, besides case and `_`."""
    first, second = (name.lower().replace("_", "") for name in (first, second))
    for _ in range(2):  # Remove the common prefix, and then the common suffix.
        length = sum(itertools.takewhile(bool, map(str.__eq__, first, second)))
        first, second = first[length:][::-1], second[length:][::-1]
    return max(len(first), len(second)) <= 1 or (len(first) == 2 and first == second[::-1])


def suggest_parameter_names(method: _Method) -> _Method:  # noqa: UP047
    """Add suggestions to Python's error for an unexpected keyword. The signature stays as it is."""
    valid_names = inspect.signature(method).parameters

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if message := describe_unknown_parameters(kwargs, valid_names):
            raise TypeError(message)
        return method(*args, **kwargs)

    return cast(_Method, wrapper)
