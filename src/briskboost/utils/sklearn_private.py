"""Every private name of scikit-learn that the package uses. Any release may change them."""

import importlib
from collections.abc import Callable
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing as safe_indexing
from sklearn.utils._param_validation import (
    HasMethods,
    Interval,
    Options,
    StrOptions,
    validate_parameter_constraints,
)
from sklearn.utils.validation import _check_method_params as check_method_params
from sklearn.utils.validation import _check_sample_weight as check_sample_weight

__all__ = [
    "HasMethods",
    "Interval",
    "Options",
    "StrOptions",
    "check_method_params",
    "check_sample_weight",
    "get_metric_function",
    "get_parameter_constraints",
    "safe_indexing",
    "unwrap_multimetric_scorer",
    "validate_estimator_parameters",
    "validate_parameter_constraints",
]

# Only the search needs these, and sklearn.model_selection is slow to import.
_LAZY_NAMES = {
    "BaseSearchCV": ("sklearn.model_selection._search", "BaseSearchCV"),
    "fit_and_score": ("sklearn.model_selection._validation", "_fit_and_score"),
    "insert_error_scores": ("sklearn.model_selection._validation", "_insert_error_scores"),
    "warn_or_raise_about_fit_failures": (
        "sklearn.model_selection._validation",
        "_warn_or_raise_about_fit_failures",
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name, private_name = _LAZY_NAMES[name]
    return getattr(importlib.import_module(module_name), private_name)


def get_parameter_constraints(estimator_class: type[BaseEstimator]) -> dict[str, list[Any]]:
    return estimator_class._parameter_constraints


def validate_estimator_parameters(estimator: BaseEstimator) -> None:
    """Raise if a parameter violates its constraint, without fitting `estimator`."""
    estimator._validate_params()


def get_metric_function(scorer: Callable[..., float]) -> Callable[..., float]:
    """Return the metric that `make_scorer` wrapped, or `scorer` itself if it is a function."""
    return getattr(scorer, "_score_func", scorer)


def unwrap_multimetric_scorer(scorer: Any) -> Any:
    """Return the dict of scorers by name if `scorer` combines several, or else `scorer`."""
    from sklearn.metrics._scorer import _MultimetricScorer

    return scorer._scorers if isinstance(scorer, _MultimetricScorer) else scorer
