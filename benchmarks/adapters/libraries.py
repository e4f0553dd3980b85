"""Each library's operations on a fitted model, through its native interface."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import bonsai
import catboost
import hessboost
import joblib
import lightgbm
import numpy as np
import xgboost

import briskboost
from benchmarks.adapters.learners import (
    BRISKBOOST,
    LEARNERS,
    Settings,
    build_catboost_params,
    build_xgboost_params,
)
from benchmarks.datasets.cases import Case

ModelOperation = Callable[[Any, Any], Any]
"""An operation that takes a model and `X`."""


@dataclass(frozen=True)
class Library:
    predict: ModelOperation
    save: Callable[[Any, str], Any]
    load: Callable[[str], Any]
    staged: ModelOperation | None = None
    apply: ModelOperation | None = None
    shap: ModelOperation | None = None
    supports_sparse: bool = True
    supports_text: bool = False
    max_categories: float = np.inf


def fit_native_model(name: str, case: Case, settings: Settings) -> Any:
    """Return the library's native model. Text columns must already be pandas categoricals."""
    if name == "catboost":
        params = build_catboost_params(case, settings)
        return catboost.CatBoost(params).fit(case.X, case.y, list(case.text_columns) or None)
    if name == "hessboost":
        data = hessboost.DMatrix(case.X, case.y)
        return hessboost.train(build_xgboost_params(case, settings), data, settings.n_trees)
    return LEARNERS[name](replace(case, text_columns=()), settings).__self__


def make_libraries(is_regression: bool, n_threads: int) -> dict[str, Library]:
    """Return each library's operations. `predict` returns values or probabilities."""
    method = "predict" if is_regression else "predict_proba"
    prediction_args = {"prediction_type": "RawFormulaVal" if is_regression else "Probability"}
    thread_args = {"thread_count": n_threads}

    def predict(model: Any, X: Any) -> Any:
        return model.predict(X) if is_regression else model.predict_proba(X)

    def predict_staged(model: Any, X: Any) -> None:
        _consume_stages(getattr(model, f"staged_{method}")(X))

    def make_matrix(X: Any) -> Any:
        return xgboost.DMatrix(X, nthread=n_threads, enable_categorical=True)

    def make_pool(model: Any, X: Any) -> Any:
        return catboost.Pool(X, cat_features=model.get_cat_feature_indices(), **thread_args)

    return {
        BRISKBOOST: Library(
            predict,
            lambda model, path: model.save(path),
            briskboost.load,
            predict_staged,
            lambda model, X: model.apply(X),
            lambda model, X: model.shap_values(X),
            supports_text=True,
        ),
        "xgboost": Library(
            lambda model, X: model.inplace_predict(X),
            xgboost.Booster.save_model,
            lambda path: xgboost.Booster({"nthread": n_threads}, model_file=path),
            apply=lambda model, X: model.predict(make_matrix(X), pred_leaf=True),
            shap=lambda model, X: model.predict(make_matrix(X), pred_contribs=True),
        ),
        "lightgbm": Library(
            lambda model, X: model.predict(X, num_threads=n_threads),
            lightgbm.Booster.save_model,
            lambda path: lightgbm.Booster(model_file=path),
            apply=lambda model, X: model.predict(X, pred_leaf=True, num_threads=n_threads),
            shap=lambda model, X: model.predict(X, pred_contrib=True, num_threads=n_threads),
        ),
        "catboost": Library(
            lambda model, X: model.predict(X, **prediction_args, **thread_args),
            catboost.CatBoost.save_model,
            lambda path: catboost.CatBoost().load_model(path),
            lambda model, X: _consume_stages(
                model.staged_predict(X, **prediction_args, **thread_args)
            ),
            lambda model, X: model.calc_leaf_indexes(X, **thread_args),
            lambda model, X: model.get_feature_importance(
                make_pool(model, X), "ShapValues", **thread_args
            ),
            supports_text=True,
        ),
        "sklearn": Library(
            predict,
            joblib.dump,
            joblib.load,
            predict_staged,
            supports_sparse=False,
            max_categories=255,
        ),
        "hessboost": Library(
            lambda model, X: model.predict(X),
            lambda model, path: model.save_model(path, format="binary"),
            hessboost.Booster,
            apply=lambda model, X: model.predict(X, pred_leaf=True),
            shap=lambda model, X: model.predict(X, pred_contribs=True),
        ),
        "bonsai": Library(
            lambda model, X: predict(model, _convert_to_array(X)),
            bonsai.Model.save,
            bonsai.load,
            lambda model, X: model.staged_predict(_convert_to_array(X)),
            lambda model, X: model.predict_leaf(_convert_to_array(X)),
            lambda model, X: model.pred_contribs(_convert_to_array(X)),
            supports_sparse=False,
            max_categories=0,
        ),
    }


def _convert_to_array(X: Any) -> Any:
    """bonsai converts any array itself, but not a dataframe."""
    return X if type(X) is np.ndarray else np.ascontiguousarray(X.to_numpy(), np.float32)


def _consume_stages(stages: Iterable[Any]) -> None:
    deque(stages, maxlen=0)
