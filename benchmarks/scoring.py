"""Prediction speed against the peers: batches, single rows, and without AVX-512.

python -m benchmarks.scoring [--data DIRECTORY]
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import catboost
import hessboost
import joblib
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import xgboost

import briskboost
from benchmarks.adapters.learners import (
    BRISKBOOST,
    LEARNERS,
    TREE_PARAMS,
    Predictor,
    Settings,
    TreeParams,
    build_catboost_params,
    build_estimator_params,
    build_lightgbm_params,
    build_xgboost_params,
)
from benchmarks.datasets.cases import FRAME_SUFFIX, Case, load_case
from benchmarks.report import format_table

PAUSE_SECONDS = 0.03  # A peer's idle threads spin for a while.
SECONDS_PER_TIMING = 1.0
DEPTH_6 = TREE_PARAMS["depth6"]
LEAVES_63 = TREE_PARAMS["leaves63"]
LEAVES_255 = TreeParams(max_leaves=255)
HASWELL_SCRIPT = """
import briskboost, numpy as np, sys, timeit
model, X = briskboost.load("model").set_params(n_jobs=int(sys.argv[1])), np.load("X.npy")
np.save("raw.npy", model.decision_function(X))
print(min(timeit.repeat(lambda: model.predict_proba(X), number=1, repeat=7)))
"""


@dataclass(frozen=True)
class PredictorPair:
    """A peer's probability function, and a briskboost model with the same or similar trees."""

    peer: Predictor
    model: Any
    has_same_trees: bool = True


PairFactory = Callable[[int], PredictorPair]
"""Takes `n_trees`, and returns the pair for one model's first `n_trees` trees."""


def train_xgboost(case: Case, settings: Settings) -> PairFactory:
    data = xgboost.QuantileDMatrix(
        case.X, case.y, max_bin=settings.max_bins, enable_categorical=True
    )
    model = xgboost.train(build_xgboost_params(case, settings), data, settings.n_trees)

    def make_pair(n_trees: int) -> PredictorPair:
        truncated = model[:n_trees]
        truncated.set_param({"nthread": settings.n_threads})
        return PredictorPair(truncated.inplace_predict, briskboost.from_model(truncated))

    return make_pair


def train_lightgbm(case: Case, settings: Settings) -> PairFactory:
    params = build_lightgbm_params(case, settings)
    model = lightgbm.train(
        params, lightgbm.Dataset(case.X, case.y, params=params), settings.n_trees
    )

    def make_pair(n_trees: int) -> PredictorPair:
        truncated = lightgbm.Booster(model_str=model.model_to_string(n_trees))
        predict = partial(truncated.predict, num_threads=settings.n_threads)
        return PredictorPair(predict, briskboost.from_model(truncated))

    return make_pair


def train_hessboost(case: Case, settings: Settings) -> PairFactory:
    def make_pair(n_trees: int) -> PredictorPair:
        data = hessboost.DMatrix(case.X, label=case.y)
        model = hessboost.train(build_xgboost_params(case, settings), data, n_trees)
        with tempfile.TemporaryDirectory() as directory:
            model.save_model(path := Path(directory, "model.json"), format="xgboost-json")
            return PredictorPair(model.predict, briskboost.from_model(path))

    return make_pair


def train_catboost(case: Case, settings: Settings) -> PairFactory:
    model = catboost.CatBoost(build_catboost_params(case, settings)).fit(case.X, case.y)

    def make_pair(n_trees: int) -> PredictorPair:
        truncated = model.copy()
        truncated.shrink(n_trees)
        params = build_estimator_params(settings) | {"symmetric": True, "min_samples_leaf": 1}
        briskboost_model = briskboost.GradientBoostingClassifier(n_estimators=n_trees, **params)
        predict = partial(
            truncated.predict, prediction_type="Probability", thread_count=settings.n_threads
        )
        return PredictorPair(predict, briskboost_model.fit(case.X, case.y), has_same_trees=False)

    return make_pair


# Title, pair factory, tree parameters and target speed-up.
BATCH_CASES = [
    ("XGBoost, depth 6", train_xgboost, DEPTH_6, 4),
    ("LightGBM, 63 leaves", train_lightgbm, LEAVES_63, 10),
    ("XGBoost, 255 leaves", train_xgboost, LEAVES_255, 2),
    ("LightGBM, 255 leaves", train_lightgbm, LEAVES_255, 2),
    ("hessboost, depth 6", train_hessboost, DEPTH_6, 2),
    ("CatBoost, symmetric, depth 6", train_catboost, DEPTH_6, 2),
]


def time_pair(pair: PredictorPair, X: Any, n_threads: int) -> tuple[float, float]:
    """Return the peer's and briskboost's best times. Runs are interleaved, to share any load."""
    predict_briskboost = pair.model.set_params(n_jobs=n_threads).predict_proba
    predict_briskboost(X)
    peer_seconds, briskboost_seconds = [], []
    while sum(peer_seconds) < SECONDS_PER_TIMING and len(peer_seconds) < 7:
        expected, seconds = time_prediction(pair.peer, X)
        peer_seconds.append(seconds)
        for _ in range(2 if seconds > SECONDS_PER_TIMING / 2 else 1):
            actual, seconds = time_prediction(predict_briskboost, X)
            briskboost_seconds.append(seconds)
    if pair.has_same_trees:
        np.testing.assert_allclose(actual[:, 1], expected, atol=1e-5)
    return min(peer_seconds), min(briskboost_seconds)


def time_prediction(predict: Predictor, X: Any) -> tuple[Any, float]:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    return predict(X), time.perf_counter() - start


def time_pair_without_avx512(pair: PredictorPair, X: Any, n_threads: int) -> tuple[float, float]:
    # An empty feature list leaves only Haswell's own features.
    haswell_environment = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    with tempfile.TemporaryDirectory() as directory:
        pair.model.save(Path(directory, "model"))
        np.save(Path(directory, "X.npy"), X)
        command = [sys.executable, "-c", HASWELL_SCRIPT, str(n_threads)]
        seconds = json.loads(
            subprocess.check_output(command, cwd=directory, env=os.environ | haswell_environment)
        )
        if not np.array_equal(np.load(Path(directory, "raw.npy")), pair.model.decision_function(X)):
            raise AssertionError("the results differ without AVX-512")
    return time_pair(pair, X, n_threads)[0], seconds


def format_row(
    title: str,
    pair: PredictorPair,
    container: str,
    seconds: tuple[float, float],
    target_speedup: int,
) -> list[str]:
    ensemble = pair.model.model_.ensemble
    mean_leaves = (len(ensemble.nodes) / ensemble.n_trees + 1) / 2
    times = [f"{1000 * duration:.1f}" for duration in seconds]
    ratio = f"{seconds[0] / seconds[1]:.1f}"
    return [
        title,
        str(ensemble.n_trees),
        f"{mean_leaves:.0f}",
        container,
        *times,
        ratio,
        str(target_speedup),
    ]


def measure_batches(
    case: Case, X: Any, settings: Settings, tree_counts: list[int]
) -> Iterator[list[str]]:
    frame = pd.DataFrame(X)
    for title, train, tree_params, target_speedup in BATCH_CASES:
        make_pair = train(
            case, replace(settings, tree_params=tree_params, n_trees=max(tree_counts))
        )
        for pair in map(make_pair, tree_counts):
            for container, rows in (("array", X), ("pandas", frame)):
                yield format_row(
                    title,
                    pair,
                    container,
                    time_pair(pair, rows, settings.n_threads),
                    target_speedup,
                )
            if (train, tree_params) == (train_xgboost, DEPTH_6) and platform.machine() == "x86_64":
                seconds = time_pair_without_avx512(pair, X, settings.n_threads)
                yield format_row(title, pair, "array, as Haswell, same bits", seconds, 2)


def measure_categorical_batches(case: Case, n_rows: int, settings: Settings) -> Iterator[list[str]]:
    case = replace(case, X=case.X.astype(dict.fromkeys(case.text_columns, "category")))
    X = case.X.sample(n_rows, replace=True, random_state=0)
    for title, train, tree_params, target_speedup in BATCH_CASES[:2]:
        pair = train(case, replace(settings, tree_params=tree_params))(settings.n_trees)
        yield format_row(
            title,
            pair,
            f"{case.name}, categories",
            time_pair(pair, X, settings.n_threads),
            target_speedup,
        )


def measure_microseconds(predict: Predictor, rows: list[Any]) -> float:
    """Return microseconds per call. Rows vary, so that no cache or branch predictor adapts."""
    predict(rows[0])
    call_seconds = timeit.timeit(partial(predict, rows[0]), number=3) / 3
    rows = rows[: max(10, int(0.02 / call_seconds))]
    seconds = min(timeit.repeat(lambda: list(map(predict, rows)), number=1, repeat=9))
    return seconds / len(rows) * 1e6


def measure_single_rows(case: Case, settings: Settings) -> Iterator[list[str]]:
    """Yield single-row latencies, for binary probabilities and for regression."""
    cases = case, replace(case, task="regression")
    X = case.X_test[:1000]
    frames = [pd.DataFrame(array).rename(columns="x{}".format) for array in (case.X, X)]
    params = build_estimator_params(settings) | {"n_estimators": settings.n_trees}
    estimator_classes = briskboost.GradientBoostingClassifier, briskboost.GradientBoostingRegressor
    classifier, regressor = (
        estimator_class(**params).fit(frames[0], case.y) for estimator_class in estimator_classes
    )
    row_methods = classifier.predict_proba_row, regressor.predict_row
    table_methods = classifier.predict_proba, regressor.predict
    small_frames = [frames[1][i : i + 1].copy() for i in range(100)]
    arrays = [row[None] for row in X]
    comparisons: dict[str, tuple[Any, list[Any]]] = {
        f"{BRISKBOOST} `predict_row`, array": (row_methods, list(X)),
        f"{BRISKBOOST} `predict_row`, dict": (row_methods, frames[1].to_dict("records")),
        f"{BRISKBOOST}, pandas": (table_methods, small_frames),
        f"{BRISKBOOST}, Polars": (table_methods, list(map(pl.from_pandas, small_frames))),
    }
    for name in (BRISKBOOST, "bonsai", "hessboost", "lightgbm", "xgboost", "catboost", "sklearn"):
        predictors = [LEARNERS[name](task_case, settings) for task_case in cases]
        comparisons[f"{name}, one-row array"] = predictors, arrays
        if name == "hessboost":
            row_predictors = [predict.__self__.predict_row for predict in predictors]
            comparisons["hessboost `predict_row`, array"] = row_predictors, list(X)
    for title, (predictors, rows) in comparisons.items():
        yield [title, *(f"{measure_microseconds(predict, rows):.1f}" for predict in predictors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a directory with adult.parquet, for categories")
    parser.add_argument("--rows", type=int, default=100_000, help="to predict")
    parser.add_argument("--training-rows", type=int, default=10_000)
    parser.add_argument("--trees", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--threads", type=int, default=joblib.cpu_count())
    options = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(options.threads)  # For hessboost's predictions.
    case = load_case(f"{options.training_rows}x28", None)
    X = load_case(f"{options.rows}x28", None).X
    # A low learning rate and small leaves keep the later trees at their full size.
    settings = Settings(
        DEPTH_6, options.threads, min(options.trees), learning_rate=0.02, min_samples_leaf=2
    )

    lines = list(measure_batches(case, X, settings, options.trees))
    if options.data:
        lines += measure_categorical_batches(
            load_case(f"adult{FRAME_SUFFIX}", options.data), options.rows, settings
        )
    header = [
        "Peer",
        "Trees",
        "Leaves",
        "Input",
        "Peer, ms",
        "briskboost, ms",
        "Speed-up",
        "Target",
    ]
    print(f"### Probabilities of {options.rows:,} rows, {options.threads} threads\n")
    print(format_table(header, lines), flush=True)
    print(f"### One row, {settings.n_trees} trees of depth 6, in microseconds\n")
    print(
        format_table(["Call", "Probabilities", "Regression"], measure_single_rows(case, settings))
    )


if __name__ == "__main__":
    main()
