"""The interface of a fitted estimator that the plots use."""

from collections.abc import Callable
from typing import Protocol

from briskboost.model.model import Model


class FittedEstimator(Protocol):
    """Any of the four estimators. `model_` raises `NotFittedError` before `fit`."""

    n_jobs: int | None
    scoring: str | Callable[..., float] | None

    @property
    def model_(self) -> Model: ...
