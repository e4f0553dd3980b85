"""One adapter per library, which translates `Settings` into that library's parameters.

Peers run through their native interface, which skips the checks of their scikit-learn wrappers.
Each library is imported on first use, so only the ones compared need to be installed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.datasets.cases import Case


@dataclass(frozen=True)
class TreeParams:
    """A depth limit (depth-wise growth) or a leaf limit (best-first growth)."""

    max_depth: int | None = None
    max_leaves: int | None = None

    @property
    def leaf_limit(self) -> int:
        return self.max_leaves or 1 << (self.max_depth or 0)

    @property
    def depth_limit(self) -> int:
        """A finite depth limit, for libraries that require one. Unless set, it is never reached."""
        return self.max_depth or self.leaf_limit - 1


TREE_PARAMS = {
    "depth6": TreeParams(max_depth=6),
    "leaves63": TreeParams(max_leaves=63),
    "depth8": TreeParams(max_depth=8),
}


@dataclass(frozen=True)
class Settings:
    tree_params: TreeParams
    n_threads: int
    n_trees: int = 100
    learning_rate: float = 0.1
    max_bins: int = 255
    l2: float = 1.0
    min_samples_leaf: int = 20
    device: str = "cpu"
    subsample: float = 1.0
    max_features: float = 1.0
    monotone: bool = False
    """Whether predictions must be non-decreasing in the first column."""
    n_groups: int = 0
    """If not 0, a path may split only on columns whose indices are equal modulo `n_groups`."""

    def get_monotone_constraints(self, case: Case) -> list[int]:
        return [1] + [0] * (case.X.shape[1] - 1)

    def get_interaction_groups(self, case: Case) -> list[list[int]]:
        return [list(range(i, case.X.shape[1], self.n_groups)) for i in range(self.n_groups)]


EARLY_STOPPING_ROUNDS = 20


# Returns values, or probabilities: a column per class, or only that of class 1 if there are two.
Predictor = Callable[[Any], NDArray[Any]]
Learner = Callable[[Case, Settings], Predictor]


def is_supported(learner: str, case: Case, settings: Settings) -> bool:
    is_unsupported = {
        "sklearn": case.is_sparse or settings.subsample < 1,
        "bonsai": case.is_sparse or bool(case.text_columns),
        "catboost": settings.n_groups > 0,
    }
    return not is_unsupported.get(learner, False)


def _convert_text_to_categories(
    fit: Callable[..., Predictor], max_categories: int | None = None
) -> Any:
    """Wrap `fit` for a library that supports categoricals but not text.

    The conversion is timed with the fit. If `max_categories` is set, a column's less frequent
    categories become missing.
    """

    @wraps(fit)
    def fit_with_conversion(case: Case, settings: Settings, **options: Any) -> Predictor:
        if not case.text_columns:
            return fit(case, settings, **options)
        X = case.X.astype(dict.fromkeys(case.text_columns, "category"))
        for name in case.text_columns:
            if max_categories and len(X[name].cat.categories) > max_categories:
                X[name] = X[name].cat.set_categories(
                    X[name].value_counts().index[:max_categories].tolist()
                )
        categories = {name: X[name].cat.categories for name in case.text_columns}
        predict = fit(replace(case, X=X), settings, **options)
        return lambda X_new: predict(
            X_new.assign(
                **{
                    name: X_new[name].astype("category").cat.set_categories(categories[name])
                    for name in categories
                }
            )
        )

    return fit_with_conversion


def fit_briskboost(case: Case, settings: Settings) -> Predictor:
    from briskboost import GradientBoostingClassifier, GradientBoostingRegressor

    params = build_estimator_params(settings) | {
        "n_estimators": settings.n_trees,
        "n_jobs": settings.n_threads,
    }
    if settings.device != "cpu":
        params["device"] = settings.device
    if settings.subsample < 1:
        params["subsample"] = settings.subsample
    estimator_classes = GradientBoostingRegressor, GradientBoostingClassifier
    return _fit_estimator(*estimator_classes, params, case, settings)


def _fit_estimator(
    regressor: type, classifier: type, params: dict[str, Any], case: Case, settings: Settings
) -> Predictor:
    fit_args: dict[str, Any] = {"sample_weight": case.weights}
    if case.validation:
        params["n_iter_no_change"] = EARLY_STOPPING_ROUNDS
        fit_args["X_val"], fit_args["y_val"] = case.validation
    if settings.max_features < 1:
        params["max_features"] = settings.max_features
    if settings.monotone:
        params["monotonic_cst"] = settings.get_monotone_constraints(case)
    if settings.n_groups:
        params["interaction_cst"] = settings.get_interaction_groups(case)
    if case.task == "regression":
        return regressor(**params).fit(case.X, case.y, **fit_args).predict
    return classifier(**params).fit(case.X, case.y, **fit_args).predict_proba


@partial(_convert_text_to_categories, max_categories=255)
def fit_sklearn(case: Case, settings: Settings) -> Predictor:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    params = build_estimator_params(settings) | {
        "max_iter": settings.n_trees,
        "early_stopping": bool(case.validation),
        "random_state": 0,
    }
    with get_threadpool_controller().limit(limits=settings.n_threads, user_api="openmp"):
        estimator_classes = HistGradientBoostingRegressor, HistGradientBoostingClassifier
        return _fit_estimator(*estimator_classes, params, case, settings)


@_convert_text_to_categories
def fit_xgboost(case: Case, settings: Settings) -> Predictor:
    import xgboost

    # As in XGBoost's estimators. A DMatrix is about as fast but keeps a copy of the values.
    make_matrix = partial(
        xgboost.QuantileDMatrix, max_bin=settings.max_bins, nthread=settings.n_threads
    )
    data = make_matrix(case.X, case.y, weight=case.weights, enable_categorical=True)
    validation_data = case.validation and make_matrix(*case.validation, ref=data)
    return _train_booster(xgboost, data, validation_data, case, settings).inplace_predict


@_convert_text_to_categories
def fit_hessboost(case: Case, settings: Settings) -> Predictor:
    import hessboost

    X = case.X
    is_zero_copy = isinstance(X, np.ndarray) and X.dtype == np.float32 and X.flags.c_contiguous
    data = hessboost.DMatrix(X, case.y, weight=case.weights, copy=not is_zero_copy)
    validation_data = case.validation and hessboost.DMatrix(*case.validation)
    return _train_booster(hessboost, data, validation_data, case, settings).predict


def _train_booster(
    library: Any, data: Any, validation_data: Any, case: Case, settings: Settings
) -> Any:
    stopping_args = {}
    if validation_data is not None:
        stopping_args = {
            "evals": [(validation_data, "validation")],
            "early_stopping_rounds": EARLY_STOPPING_ROUNDS,
        }
    params = build_xgboost_params(case, settings)
    return library.train(params, data, settings.n_trees, verbose_eval=False, **stopping_args)


@_convert_text_to_categories
def fit_lightgbm(case: Case, settings: Settings, quantized: bool = False) -> Predictor:
    import lightgbm

    params = build_lightgbm_params(case, settings) | {"use_quantized_grad": quantized}
    data, validation_data = lightgbm.Dataset(case.X, case.y, weight=case.weights, params=params), []
    if case.validation:
        params |= {"metric": "", "early_stopping_round": EARLY_STOPPING_ROUNDS}
        validation_data = [data.create_valid(*case.validation)]
    # Otherwise train() ends by writing the model as text and parsing it back.
    return lightgbm.train(
        params, data, settings.n_trees, validation_data, keep_training_booster=True
    ).predict


def fit_catboost(case: Case, settings: Settings) -> Predictor:
    import catboost

    def fill_missing_text(X: Any) -> Any:
        return X.fillna(dict.fromkeys(case.text_columns, "missing")) if case.text_columns else X

    text_columns = list(case.text_columns) or None
    make_pool = partial(catboost.Pool, cat_features=text_columns, thread_count=settings.n_threads)
    data, stopping_args = make_pool(fill_missing_text(case.X), case.y, weight=case.weights), {}
    if case.validation:
        stopping_args = {
            "eval_set": make_pool(*case.validation),
            "early_stopping_rounds": EARLY_STOPPING_ROUNDS,
        }
    model = catboost.CatBoost(build_catboost_params(case, settings)).fit(data, **stopping_args)
    prediction_type = "RawFormulaVal" if case.task == "regression" else "Probability"
    return lambda X: model.predict(fill_missing_text(X), prediction_type=prediction_type)


def fit_bonsai(case: Case, settings: Settings) -> Predictor:
    import bonsai

    grower = "leafwise" if settings.tree_params.max_leaves else "depthwise"
    objectives = {"regression": "mse", "binary": "logloss", "multiclass": "softmax"}
    params = {
        "dispatch.objective_name": objectives[case.task],
        "dispatch.grower_name": f"cuda_{grower}" if settings.device == "cuda" else grower,
        "booster.n_iters": settings.n_trees,
        "booster.learning_rate": settings.learning_rate,
        "tree.max_depth": settings.tree_params.depth_limit,
        "tree.max_leaves": settings.tree_params.leaf_limit,
        "tree.lambda_l2": settings.l2,
        "tree.min_data_in_leaf": settings.min_samples_leaf,
        "tree.feature_fraction": settings.max_features,  # bonsai samples only per tree.
        # As in LightGBM and scikit-learn, so that the row limit applies first.
        "tree.min_child_hess": 1e-3,
        "bin_mapper.max_bin": settings.max_bins,
        "parallel.n_threads": settings.n_threads,
    }
    if case.task == "multiclass":
        params["objective.n_classes"] = case.n_classes
    if settings.subsample < 1:
        params |= {"dispatch.sampler_name": "bernoulli", "sampler.subsample": settings.subsample}
    if settings.monotone:
        params["tree.monotone_constraints"] = settings.get_monotone_constraints(case)
    if settings.n_groups:
        groups = settings.get_interaction_groups(case)
        params["tree.interaction_constraints"] = ["+".join(map(str, group)) for group in groups]
    if case.validation:
        params["booster.early_stopping_rounds"] = EARLY_STOPPING_ROUNDS

    def convert_input(X: Any) -> Any:
        is_on_gpu = hasattr(X, "__cuda_array_interface__")
        return X if is_on_gpu else np.ascontiguousarray(X, np.float32)

    X = convert_input(case.X)
    model = bonsai.train(params, X, case.y, case.validation, sample_weight=case.weights)
    predict = model.predict if case.task == "regression" else model.predict_proba
    return predict if X is case.X else lambda X_new: predict(convert_input(X_new))


def fit_py_boost(case: Case, settings: Settings) -> Predictor:
    from py_boost import GradientBoosting

    model = GradientBoosting(
        {"regression": "mse", "binary": "bce", "multiclass": "crossentropy"}[case.task],
        ntrees=settings.n_trees,
        lr=settings.learning_rate,
        max_depth=settings.tree_params.max_depth,
        lambda_l2=settings.l2,
        min_data_in_leaf=settings.min_samples_leaf,
        max_bin=settings.max_bins,
        quant_sample=200_000,  # As in the other libraries. The default is 10x that, and slower.
        verbose=settings.n_trees + 1,
    )
    case.X.setflags(write=True)  # py-boost does not write to X, but rejects a read-only array.
    model.fit(case.X, case.y)
    return lambda X: model.predict(X).squeeze()


def build_estimator_params(settings: Settings) -> dict[str, Any]:
    """Return the parameters that briskboost and scikit-learn share."""
    return {
        "learning_rate": settings.learning_rate,
        "max_depth": settings.tree_params.max_depth,
        "max_leaf_nodes": settings.tree_params.max_leaves,
        "min_samples_leaf": settings.min_samples_leaf,
        "l2_regularization": settings.l2,
        "max_bins": settings.max_bins,
    }


def build_xgboost_params(case: Case, settings: Settings) -> dict[str, Any]:
    """Return the parameters that XGBoost and hessboost share."""
    params: dict[str, Any] = {
        "tree_method": "hist",
        "eta": settings.learning_rate,
        "grow_policy": "lossguide" if settings.tree_params.max_leaves else "depthwise",
        "max_depth": settings.tree_params.max_depth or 0,
        "max_leaves": settings.tree_params.max_leaves or 0,
        "max_bin": settings.max_bins,
        "lambda": settings.l2,
        "nthread": settings.n_threads,
        "subsample": settings.subsample,
        "colsample_bynode": settings.max_features,
    }
    if settings.monotone:
        params["monotone_constraints"] = tuple(settings.get_monotone_constraints(case))
    if settings.n_groups:
        params["interaction_constraints"] = str(settings.get_interaction_groups(case))
    # These libraries bound a leaf's hessian sum, not its row count. Use the first round's
    # hessian sum of `min_samples_leaf` rows.
    if case.task == "regression":
        params["objective"], hessian = "reg:squarederror", 1.0
    elif case.task == "binary":
        probability = float(np.mean(case.y))
        params["objective"], hessian = "binary:logistic", probability * (1 - probability)
    else:
        probability = 1 / case.n_classes
        params["objective"], hessian = "multi:softprob", 2 * probability * (1 - probability)
        params["num_class"] = case.n_classes
    return params | {"min_child_weight": settings.min_samples_leaf * hessian}


def build_lightgbm_params(case: Case, settings: Settings) -> dict[str, Any]:
    monotone_constraints = settings.get_monotone_constraints(case) if settings.monotone else None
    # Row-wise or column-wise histograms are left to LightGBM, which times both.
    return {
        "objective": case.task,
        "num_class": case.n_classes if case.task == "multiclass" else 1,
        "metric": "None",
        "learning_rate": settings.learning_rate,
        "max_depth": settings.tree_params.max_depth or -1,
        "num_leaves": settings.tree_params.leaf_limit,
        "max_bin": settings.max_bins,
        "lambda_l2": settings.l2,
        "min_data_in_leaf": settings.min_samples_leaf,
        "bagging_fraction": settings.subsample,
        "bagging_freq": int(settings.subsample < 1),
        "feature_fraction_bynode": settings.max_features,
        "monotone_constraints": monotone_constraints,
        "interaction_constraints": settings.get_interaction_groups(case) or None,
        "num_threads": settings.n_threads,
        "verbosity": -1,
    }


def build_catboost_params(case: Case, settings: Settings) -> dict[str, Any]:
    losses = {"regression": "RMSE", "binary": "Logloss", "multiclass": "MultiClass"}
    params = {
        "loss_function": losses[case.task],
        "iterations": settings.n_trees,
        "learning_rate": settings.learning_rate,
        "depth": settings.tree_params.depth_limit,
        "border_count": settings.max_bins - 1,
        "l2_leaf_reg": settings.l2,
        "boosting_type": "Plain",
        "bootstrap_type": "No",
        "rsm": settings.max_features,
        "random_strength": 0,
        # One Newton step per leaf, as the others take; the default for log loss is up to ten.
        "leaf_estimation_iterations": 1,
        "leaf_estimation_backtracking": "No",
        "boost_from_average": case.task != "multiclass",
        "metric_period": settings.n_trees,
        "thread_count": settings.n_threads,
        "allow_writing_files": False,
        "logging_level": "Silent",
    }
    if settings.subsample < 1:
        params |= {"bootstrap_type": "Bernoulli", "subsample": settings.subsample}
    if settings.monotone:
        params["monotone_constraints"] = settings.get_monotone_constraints(case)
    if case.validation:
        params["metric_period"] = 1
    # Under a depth limit, keep CatBoost's symmetric trees: its fastest, but with no minimum
    # row count per leaf.
    if settings.tree_params.max_leaves:
        params |= {
            "grow_policy": "Lossguide",
            "max_leaves": settings.tree_params.max_leaves,
            "min_data_in_leaf": settings.min_samples_leaf,
        }
    return params


@cache
def get_threadpool_controller() -> Any:
    """Cached, because discovering the pools takes milliseconds that must not be timed."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


BRISKBOOST = "briskboost"
BIG_FOUR = ("xgboost", "lightgbm", "catboost", "sklearn")
LEARNERS: dict[str, Learner] = {
    BRISKBOOST: fit_briskboost,
    "xgboost": fit_xgboost,
    "lightgbm": fit_lightgbm,
    "catboost": fit_catboost,
    "sklearn": fit_sklearn,
    "lightgbm-quantized": partial(fit_lightgbm, quantized=True),
    "hessboost": fit_hessboost,
    "bonsai": fit_bonsai,
}
