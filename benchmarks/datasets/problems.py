"""For each loss: its dataset, each library's parameters for it, and its evaluation metric."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.special
import scipy.stats
from sklearn import metrics

from benchmarks.adapters.learners import BRISKBOOST
from benchmarks.datasets.cases import Case
from briskboost import losses
from briskboost.losses.survival import compute_concordance_index

_QUANTILES = [0.1, 0.5, 0.9]
_DELTA, _SCALE = 0.5, 1.5


@dataclass(frozen=True)
class LossCase(Case):
    """`auxiliary` is each row's exposure, query id or event flag, if the loss needs one."""

    problem: Any = None
    auxiliary: Any = None
    auxiliary_test: Any = None

    def make_warmup_case(self) -> "LossCase":
        return self


@dataclass(frozen=True)
class Problem:
    dataset: str
    n_splits: int
    metric: str
    evaluate: Callable[[LossCase, Any], float]
    """Lower is better, and the ratio of two values is meaningful."""
    options: dict[str, dict[str, Any]] = field(repr=False)
    """The parameters of each library that implements the loss."""
    task_type: str = "regression"
    power: float | None = None
    """The Tweedie power, for a loss with an exposure."""


@cache
def _read_dataset(name: str, directory: Path) -> tuple[Any, Any, Any]:
    """Return the features (with categories as codes), the target and the auxiliary column."""
    frame, auxiliary = pd.read_parquet(directory / f"{name}.parquet"), None
    match name:
        case "california_housing":
            y = frame.pop("median_house_value") / 1e5
        case "motor_claim_counts":
            y, auxiliary = frame.pop("nclaims"), frame.pop("expo")
        case "motor_claim_cost":
            y, auxiliary = frame.pop("ClaimAmount"), frame.pop("Exposure")
        case "web_ranking":
            y, auxiliary = frame.pop("relevance"), frame.pop("query")
        case "flchain":
            y, auxiliary = frame.pop("futime").clip(lower=1) / 365, frame.pop("death")
        case "letter":
            y = frame.pop("letter").astype("category").cat.codes
        case _:
            y = frame.filter(like="taxon_")
            frame = frame.drop(columns=y.columns)
    for column in frame.columns.difference(frame.select_dtypes("number").columns):
        frame[column] = frame[column].astype("category").cat.codes
    X = np.ascontiguousarray(frame.to_numpy(np.float32, na_value=np.nan))
    return X, y.to_numpy(np.float64), None if auxiliary is None else auxiliary.to_numpy(np.float64)


def load_split(problem: Problem, directory: Path, seed: int) -> LossCase:
    """Split the dataset: three quarters of the rows, or of the queries, are for training."""
    X, y, auxiliary = _read_dataset(problem.dataset, directory)
    if problem.task_type in ("labels", "binary"):
        y = 1.0 * (y > 0) if problem.task_type == "labels" else 1.0 * (y[:, 0] > 0)
    group_ids = auxiliary.astype(int) if problem.task_type == "ranking" else np.arange(len(y))
    is_test = np.random.default_rng(seed).permutation(group_ids.max() + 1)[group_ids] % 4 == 0
    task = "multiclass" if problem.task_type == "multiclass" else "regression"
    n_classes = int(y.max()) + 1 if task == "multiclass" else 0
    case = LossCase(
        problem.dataset,
        task,
        n_classes,
        X[~is_test],
        y[~is_test],
        X[is_test],
        y[is_test],
        (),
        problem,
    )
    return (
        case
        if auxiliary is None
        else replace(case, auxiliary=auxiliary[~is_test], auxiliary_test=auxiliary[is_test])
    )


def _make_pinball(*quantiles: float) -> Callable[[LossCase, Any], float]:
    def evaluate(case: LossCase, predicted: Any) -> float:
        errors = case.y_test[:, None] - predicted.reshape(len(predicted), -1)
        return np.maximum(errors * quantiles, errors * (np.array(quantiles) - 1)).mean()

    return evaluate


def _compute_huber(case: LossCase, predicted: Any) -> float:
    return scipy.special.huber(_DELTA, case.y_test - predicted).mean()


def _compute_deviance(case: LossCase, rates: Any) -> float:
    if case.auxiliary_test is None:
        return metrics.mean_gamma_deviance(case.y_test, rates)
    power = case.problem.power
    return metrics.mean_tweedie_deviance(case.y_test, rates * case.auxiliary_test, power=power)


def _compute_gaussian_perplexity(case: LossCase, predicted: Any) -> float:
    means, variances = predicted.T
    return np.exp(-scipy.stats.norm.logpdf(case.y_test, means, np.sqrt(variances)).mean())


def _compute_rmse(case: LossCase, predicted: Any) -> float:
    return np.sqrt(np.mean((case.y_test - predicted) ** 2))


def _compute_log_loss(case: LossCase, predicted: Any) -> float:
    if case.problem.task_type == "labels":
        return metrics.log_loss(case.y_test.ravel(), predicted.ravel())
    return metrics.log_loss(case.y_test, predicted / predicted.sum(axis=1, keepdims=True))


def _compute_inverse_ndcg(case: LossCase, scores: Any) -> float:
    queries = (case.auxiliary_test == query for query in np.unique(case.auxiliary_test))
    pairs = (([2 ** case.y_test[rows] - 1], [scores[rows]]) for rows in queries if rows.sum() > 1)
    return 1 / np.mean([metrics.ndcg_score(*pair, k=10) for pair in pairs])


def _compute_inverse_concordance(case: LossCase, risks: Any) -> float:
    return 1 / compute_concordance_index(np.copysign(case.y_test, case.auxiliary_test - 0.5), risks)


def _compute_log_normal_perplexity(case: LossCase, medians: Any) -> float:
    noise = scipy.stats.norm(np.log(medians), _SCALE)
    times = np.log(case.y_test)
    return np.exp(-np.where(case.auxiliary_test, noise.logpdf(times), noise.logsf(times)).mean())


def _build_options(
    loss: Any, xgboost: Any = None, lightgbm: Any = None, **other_libraries: Any
) -> Any:
    """Each argument is a library's name for the loss, or a tuple of that and other parameters."""
    loss_parameters = {"xgboost": "objective", "lightgbm": "objective", "catboost": "loss_function"}
    options = {}
    specs = {BRISKBOOST: loss, "xgboost": xgboost, "lightgbm": lightgbm} | other_libraries
    for name, spec in specs.items():
        if spec is not None:
            loss_name, extra_params = spec if isinstance(spec, tuple) else (spec, {})
            options[name] = {loss_parameters.get(name, "loss"): loss_name, **extra_params}
    return options


def _build_min_weight(hessian: float) -> dict[str, float]:
    """XGBoost bounds a leaf's hessian sum, not its row count: use about that of 20 rows."""
    return {"min_child_weight": 20 * hessian}


_HOUSING, _RIVER = "california_housing", "river_water_quality"
_VECTOR, _XGBOOST_VECTOR = {"vector_leaves": True}, {"multi_strategy": "multi_output_tree"}
_AFT = {"aft_loss_distribution": "normal", "aft_loss_distribution_scale": _SCALE}

# fmt: off
PROBLEMS = {
    "absolute_error": Problem(_HOUSING, 3, "pinball", _make_pinball(0.5), _build_options(
        "absolute_error", "reg:absoluteerror", "l1", catboost="MAE", sklearn="absolute_error")),
    "huber": Problem(_HOUSING, 3, "Huber", _compute_huber, _build_options(
        losses.Huber(_DELTA), None, ("huber", {"alpha": _DELTA}),
        catboost=(f"Huber:delta={_DELTA}", {"leaf_estimation_method": "Gradient"}))),
    "quantile": Problem(_HOUSING, 3, "pinball", _make_pinball(0.9), _build_options(
        losses.Quantile(0.9), ("reg:quantileerror", {"quantile_alpha": 0.9}),
        ("quantile", {"alpha": 0.9}), catboost="Quantile:alpha=0.9",
        sklearn=("quantile", {"quantile": 0.9}))),
    "quantiles": Problem(_HOUSING, 3, "pinball", _make_pinball(*_QUANTILES), _build_options(
        losses.Quantile(_QUANTILES), ("reg:quantileerror", {"quantile_alpha": _QUANTILES}),
        catboost="MultiQuantile:alpha=0.1,0.5,0.9")),
    "poisson": Problem("motor_claim_counts", 1, "deviance", _compute_deviance, _build_options(
        "poisson", ("count:poisson", _build_min_weight(0.25)), "poisson", catboost="Poisson",
        sklearn="poisson"), power=1),
    "gamma": Problem(_HOUSING, 3, "deviance", _compute_deviance, _build_options(
        "gamma", "reg:gamma", "gamma", sklearn="gamma")),
    "tweedie": Problem("motor_claim_cost", 5, "deviance", _compute_deviance, _build_options(
        "tweedie", ("reg:tweedie", _build_min_weight(15)), "tweedie",
        catboost="Tweedie:variance_power=1.5"), power=1.5),
    "gaussian": Problem(_HOUSING, 3, "1 / likelihood", _compute_gaussian_perplexity,
        _build_options("gaussian", catboost="RMSEWithUncertainty")),
    "targets": Problem(_RIVER, 5, "RMSE", _compute_rmse, _build_options(
        ("squared_error", _VECTOR), ("reg:squarederror", _XGBOOST_VECTOR), catboost="MultiRMSE")),
    "labels": Problem(_RIVER, 5, "log loss", _compute_log_loss, _build_options(
        ("log_loss", _VECTOR), ("binary:logistic", _XGBOOST_VECTOR | _build_min_weight(0.2)),
        catboost="MultiLogloss"), "labels"),
    "exponential": Problem(_RIVER, 5, "log loss", _compute_log_loss, _build_options(
        "exponential", sklearn="exponential"), "binary"),
    "classes": Problem("letter", 1, "log loss", _compute_log_loss, _build_options(
        ("log_loss", _VECTOR), ("multi:softprob", _XGBOOST_VECTOR), catboost="MultiClass"),
        "multiclass"),
    "ndcg": Problem("web_ranking", 8, "1 / NDCG@10", _compute_inverse_ndcg, _build_options(
        "ndcg", ("rank:ndcg", _build_min_weight(0.05)), "lambdarank", catboost="LambdaMart"),
        "ranking"),
    "pairwise": Problem("web_ranking", 8, "1 / NDCG@10", _compute_inverse_ndcg, _build_options(
        "pairwise", ("rank:pairwise", _build_min_weight(0.05)), catboost="PairLogit"), "ranking"),
    # CatBoost's Cox loss ends in NaN on some splits.
    "cox": Problem("flchain", 5, "1 / concordance", _compute_inverse_concordance, _build_options(
        "cox", ("survival:cox", _build_min_weight(0.27))), "cox"),
    "log_normal": Problem("flchain", 5, "1 / likelihood", _compute_log_normal_perplexity,
        _build_options(
            losses.LogNormal(_SCALE), ("survival:aft", _AFT | _build_min_weight(0.25)),
            catboost=f"SurvivalAft:dist=Normal;scale={_SCALE}"), "aft"),
}
# fmt: on
