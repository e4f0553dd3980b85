"""One adapter per library for `datasets/problems.py`, with the settings of `learners.py`.

With an exposure they predict a rate. briskboost gets an offset; the peers get rates and weights,
which is the same loss, and lets each library fit its own baseline prediction.
"""

from typing import Any

import numpy as np

from benchmarks.adapters import learners
from benchmarks.adapters.learners import BRISKBOOST, Predictor, Settings
from benchmarks.datasets.problems import LossCase

_CLASSIFICATION_TASK_TYPES = "binary", "labels", "multiclass"


def _get_peer_target(case: LossCase) -> tuple[Any, Any]:
    """Return the target and the sample weights in the form that the peers expect."""
    if power := case.problem.power:
        return case.y / case.auxiliary, case.auxiliary ** (2 - power)
    if case.problem.task_type == "cox":
        return np.copysign(case.y, case.auxiliary - 0.5), None
    return case.y, None


def fit_briskboost(case: LossCase, settings: Settings) -> Predictor:
    import briskboost

    task_type, X, y = case.problem.task_type, case.X, case.y
    params = learners.build_estimator_params(settings) | case.problem.options[BRISKBOOST]
    params |= {"n_estimators": settings.n_trees, "n_jobs": settings.n_threads}
    if task_type in _CLASSIFICATION_TASK_TYPES:
        return briskboost.GradientBoostingClassifier(**params).fit(X, y).predict_proba
    if task_type == "ranking":
        return briskboost.GradientBoostingRanker(**params).fit(X, y, groups=case.auxiliary).predict
    if task_type in ("cox", "aft"):
        times_and_events = np.c_[y, case.auxiliary]
        return briskboost.GradientBoostingSurvival(**params).fit(X, times_and_events).predict
    model = briskboost.GradientBoostingRegressor(**params)
    if case.problem.power:
        model.fit(X, y, offset=np.log(case.auxiliary))
        return lambda X_new: model.predict(X_new, offset=np.zeros(len(X_new)))
    model.fit(X, y)
    if params["loss"] == "gaussian":
        return lambda X_new: np.column_stack(model.predict(X_new, return_std=True)) ** [1, 2]
    return model.predict


def fit_xgboost(case: LossCase, settings: Settings) -> Predictor:
    import xgboost

    y, weights = _get_peer_target(case)
    labels = {"label": y, "weight": weights}
    if case.problem.task_type == "ranking":
        labels["qid"] = case.auxiliary
    elif case.problem.task_type == "aft":
        labels = {"label_lower_bound": y, "label_upper_bound": np.where(case.auxiliary, y, np.inf)}
    data = xgboost.QuantileDMatrix(
        case.X, max_bin=settings.max_bins, nthread=settings.n_threads, **labels
    )
    params = learners.build_xgboost_params(case, settings) | case.problem.options["xgboost"]
    return xgboost.train(params, data, settings.n_trees).inplace_predict


def fit_lightgbm(case: LossCase, settings: Settings) -> Predictor:
    import lightgbm

    y, weights = _get_peer_target(case)
    group_sizes = (
        np.unique(case.auxiliary, return_counts=True)[1]
        if case.problem.task_type == "ranking"
        else None
    )
    params = learners.build_lightgbm_params(case, settings) | case.problem.options["lightgbm"]
    data = lightgbm.Dataset(case.X, y, weight=weights, group=group_sizes, params=params)
    return lightgbm.train(params, data, settings.n_trees, keep_training_booster=True).predict


def fit_catboost(case: LossCase, settings: Settings) -> Predictor:
    import catboost

    task_type, (y, weights) = case.problem.task_type, _get_peer_target(case)
    params = learners.build_catboost_params(case, settings) | case.problem.options["catboost"]
    del params["boost_from_average"]  # Enabled by default for the losses that support it.
    prediction_types = {"labels": "Probability", "multiclass": "Probability", "aft": "Exponent"}
    prediction_type = prediction_types.get(task_type, "RawFormulaVal")
    if params["loss_function"] == "RMSEWithUncertainty":
        prediction_type = "RMSEWithUncertainty"
    mean_rate = 1.0
    if case.problem.power:  # CatBoost's baseline is a rate of 1.
        mean_rate, prediction_type = np.average(y, weights=weights), "Exponent"
        y = y / mean_rate
    if task_type == "aft":
        y = np.c_[y, np.where(case.auxiliary, y, -1)]
    queries = case.auxiliary.astype(int) if task_type == "ranking" else None
    data = catboost.Pool(
        case.X, y, weight=weights, group_id=queries, thread_count=settings.n_threads
    )
    model = catboost.CatBoost(params).fit(data)
    return lambda X_new: mean_rate * model.predict(X_new, prediction_type=prediction_type)


def fit_sklearn(case: LossCase, settings: Settings) -> Predictor:
    from sklearn import ensemble

    params = learners.build_estimator_params(settings) | case.problem.options["sklearn"]
    if case.problem.task_type == "binary":  # Only the older booster has the exponential loss.
        del params["max_bins"], params["l2_regularization"]
        model = ensemble.GradientBoostingClassifier(n_estimators=settings.n_trees, **params)
        return model.set_params(random_state=0).fit(case.X, case.y).predict_proba
    params |= {"max_iter": settings.n_trees, "early_stopping": False, "random_state": 0}
    with learners.get_threadpool_controller().limit(limits=settings.n_threads, user_api="openmp"):
        model = ensemble.HistGradientBoostingRegressor(**params)
        return model.fit(case.X, *_get_peer_target(case)).predict


LOSS_LEARNERS: dict[str, Any] = {
    BRISKBOOST: fit_briskboost,
    "xgboost": fit_xgboost,
    "lightgbm": fit_lightgbm,
    "catboost": fit_catboost,
    "sklearn": fit_sklearn,
}
