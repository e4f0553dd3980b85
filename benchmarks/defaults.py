"""Compare automatic fits with the peers' defaults, and BoostingSearchCV with GridSearchCV.

python -m benchmarks.defaults [accuracy] [large] [search] --data DIRECTORY
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.datasets import make_regression
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import GridSearchCV, train_test_split

import briskboost
from benchmarks.datasets.cases import load_case, read_dataset_catalog
from benchmarks.report import format_table

EFFORTS = "fast", "balanced", "best"
LEARNERS = "catboost", "lightgbm", "xgboost", "sklearn", *EFFORTS
SMALL_DATASET_ROWS = 10_000
GRID = {
    "n_estimators": [100, 200, 500],
    "learning_rate": [0.01, 0.05, 0.1],
    "max_depth": [3, 4, 5],
    "subsample": [0.8, 1.0],
}


def make_default_model(learner: str, is_regression: bool, X: Any) -> Any:
    estimator_suffix = "Regressor" if is_regression else "Classifier"
    if learner in EFFORTS:
        return getattr(briskboost, f"GradientBoosting{estimator_suffix}")(effort=learner)
    if learner == "sklearn":
        return getattr(ensemble, f"HistGradientBoosting{estimator_suffix}")(random_state=0)
    text_columns = list(X.select_dtypes("category")) if isinstance(X, pd.DataFrame) else []
    prefix, options = {
        "catboost": (
            "CatBoost",
            {"verbose": 0, "allow_writing_files": False, "cat_features": text_columns},
        ),
        "lightgbm": ("LGBM", {"verbose": -1}),
        "xgboost": ("XGB", {"enable_categorical": True}),
    }[learner]
    return getattr(__import__(learner), prefix + estimator_suffix)(**options)


def measure_fit(learner: str, is_regression: bool, split: Any) -> tuple[float, float]:
    """Return the test loss and the fit time in seconds."""
    X, X_test, y, y_test = split
    model = make_default_model(learner, is_regression, X)
    if learner == "catboost" and isinstance(X, pd.DataFrame):  # It rejects null categories.
        categorical = X.select_dtypes("category")
        X, X_test = (
            part.assign(
                **{name: part[name].astype(object).fillna("missing") for name in categorical}
            )
            for part in (X, X_test)
        )
    if learner == "sklearn" and isinstance(X, pd.DataFrame):  # Its limit is 255 categories.
        high_cardinality = [name for name in X.select_dtypes("category") if X[name].nunique() > 255]
        X, X_test = (
            part.assign(**{name: part[name].cat.codes for name in high_cardinality})
            for part in (X, X_test)
        )
    seconds = time_call(lambda: model.fit(X, y))
    if is_regression:
        return root_mean_squared_error(y_test, model.predict(X_test)), seconds
    return log_loss(y_test, model.predict_proba(X_test), labels=np.unique(y)), seconds


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def generate_splits(directory: Path, name: str, metadata: Any) -> Iterator[Any]:
    X = pd.read_parquet(directory / f"{name}.parquet")
    y, is_regression = X.pop(metadata["target"]), metadata["task"] == "regression"
    y = y.to_numpy(float) if is_regression else pd.factorize(y, sort=True)[0]
    X = X.astype({column: "str" if column in metadata["categorical"] else float for column in X})
    X = X.astype(dict.fromkeys(metadata["categorical"], "category"))
    for seed in range(3 if len(X) < SMALL_DATASET_ROWS else 1):
        strata = None if is_regression else y
        yield train_test_split(X, y, test_size=0.25, random_state=seed, stratify=strata)


def compare_accuracy(options: argparse.Namespace) -> None:
    """Print each learner's mean loss and minimum time. Runs are interleaved by dataset."""
    learners = options.learners.split(",")
    print(format_table(["Set", *(f"{learner}: loss, s" for learner in learners)], []), end="")
    results: list[list[tuple[float, float]]] = []
    for name, metadata in read_dataset_catalog(options.data).items():
        if options.only and name not in options.only.split(","):
            continue
        dataset_splits = list(generate_splits(options.data, name, metadata))
        is_regression = metadata["task"] == "regression"
        results.append([])
        for learner in learners:
            losses, times = zip(
                *(measure_fit(learner, is_regression, split) for split in dataset_splits),
                strict=True,
            )
            results[-1].append((mean(losses), min(times)))
        cells = (f"{loss:.5g}, {seconds:.2f}" for loss, seconds in results[-1])
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    ratios = np.array(results) / np.array(results)[:, :1]
    means = (
        f"{geometric_mean(loss):.3f}, {geometric_mean(seconds):.3f}"
        for loss, seconds in ratios.transpose(1, 2, 0)
    )
    print(f"| Geometric mean, over {learners[0]} | {' | '.join(means)} |\n")


def compare_large_fit(options: argparse.Namespace) -> None:
    case, lines = load_case("1000000x28", None), []
    for learner in options.learners.split(","):
        loss, seconds = measure_fit(learner, False, (case.X, case.X_test, case.y, case.y_test))
        lines.append([learner, f"{loss:.5f}", f"{seconds:.1f}"])
    print(format_table([case.name, "Test loss", "Seconds"], lines))


def compare_search(options: argparse.Namespace) -> None:
    X, y = make_regression(n_samples=500, n_features=10, n_informative=5, noise=20, random_state=42)
    X, _, y, _ = train_test_split(X, y, test_size=0.2, random_state=42)
    model, lines = briskboost.GradientBoostingRegressor(random_state=42), []
    for n_jobs in (None, -1):
        searchers = [
            search_class(model, GRID, cv=3, n_jobs=n_jobs)
            for search_class in (briskboost.BoostingSearchCV, GridSearchCV)
        ]
        boosting_seconds, grid_seconds = np.min(
            [
                [time_call(lambda searcher=searcher: searcher.fit(X, y)) for searcher in searchers]
                for _ in range(3)
            ],
            0,
        )
        is_identical = np.array_equal(
            *(searcher.cv_results_["mean_test_score"] for searcher in searchers)
        )
        ratio = boosting_seconds / grid_seconds
        lines.append(
            [
                str(n_jobs),
                f"{boosting_seconds:.2f}",
                f"{grid_seconds:.2f}",
                f"{ratio:.2f}",
                str(is_identical),
            ]
        )
    print(
        format_table(
            ["n_jobs", "BoostingSearchCV, s", "GridSearchCV, s", "Ratio", "Same scores"], lines
        )
    )


def warm_up() -> None:
    """Load briskboost's kernels before anything is timed."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((600, 3)), columns=["a", "b", "c"])
    for frame in (X, X.assign(text=rng.integers(4, size=600).astype(str))):
        for is_regression, y in ((True, X.a), (False, X.a > 0.5), (False, X.a * 3 // 1)):
            make_default_model("balanced", is_regression, frame).fit(frame, y).predict(frame)


if __name__ == "__main__":
    parts = {"accuracy": compare_accuracy, "large": compare_large_fit, "search": compare_search}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--only", help="data sets, separated by commas")
    parser.add_argument("--learners", default=",".join(LEARNERS))
    arguments = parser.parse_args()
    warm_up()
    for part_name in arguments.parts:
        parts[part_name](arguments)
