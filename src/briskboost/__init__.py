"""Fast gradient-boosted trees, all in Python."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from briskboost import losses, plot
    from briskboost.boosting.callbacks import Progress
    from briskboost.data.streams import Batches, Parquet
    from briskboost.estimators.classifier import GradientBoostingClassifier
    from briskboost.estimators.conversion import from_model, load
    from briskboost.estimators.ranker import GradientBoostingRanker
    from briskboost.estimators.regressor import GradientBoostingRegressor
    from briskboost.estimators.search import BoostingSearchCV
    from briskboost.estimators.survival import GradientBoostingSurvival
    from briskboost.predictor.unseen import UnseenDataWarning
    from briskboost.serialization.container import ModelFileError

    __version__: str

__all__ = [
    "Batches",
    "BoostingSearchCV",
    "GradientBoostingClassifier",
    "GradientBoostingRanker",
    "GradientBoostingRegressor",
    "GradientBoostingSurvival",
    "ModelFileError",
    "Parquet",
    "Progress",
    "UnseenDataWarning",
    "from_model",
    "load",
    "losses",
    "plot",
]

# Each name is imported on first use, so that `briskboost --help` need not wait for Numba.
_DEFINING_MODULES = {
    "Batches": "data.streams",
    "BoostingSearchCV": "estimators.search",
    "GradientBoostingClassifier": "estimators.classifier",
    "GradientBoostingRanker": "estimators.ranker",
    "GradientBoostingRegressor": "estimators.regressor",
    "GradientBoostingSurvival": "estimators.survival",
    "ModelFileError": "serialization.container",
    "Parquet": "data.streams",
    "Progress": "boosting.callbacks",
    "UnseenDataWarning": "predictor.unseen",
    "from_model": "estimators.conversion",
    "load": "estimators.conversion",
}


def __getattr__(name: str) -> Any:
    if name in _DEFINING_MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
