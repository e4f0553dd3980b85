"""The cost of ten times the rows, columns, categories, classes or trees.

python -m benchmarks.scaling

Each ratio is the large case over the small one, so 10 is linear. An automatic fit chooses its own
number of rounds, so its times are also given per round: all rounds trained for the fit time, and
the rounds kept for the prediction time.

Memory is the peak that NumPy and Python allocate above the input, measured in a separate run.
Kernels allocate nothing. The peak includes memory that is reserved but never written.
"""

import argparse
import gc
import sys
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.report import format_table
from briskboost import GradientBoostingClassifier, GradientBoostingRegressor

SCALE_FACTOR = 10
MIN_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class ProblemSize:
    n_rows: int
    n_columns: int = 10
    n_trees: int | None = None
    """None for an automatic fit."""
    n_categories: int = 0
    """If not 0, X is a dataframe whose odd columns are text with this many categories."""
    n_classes: int = 0
    """0 for regression."""
    n_fits: int = 1
    """The number of `warm_start` fits that add the trees."""


# Each case's title, the field that is scaled, and the small size.
CASES = [
    ("Rows", "n_rows", ProblemSize(100_000, n_trees=30)),
    ("Rows, with text", "n_rows", ProblemSize(50_000, n_trees=30, n_categories=1000)),
    ("Columns", "n_columns", ProblemSize(1000, 500, n_trees=10)),
    ("Columns, with text", "n_columns", ProblemSize(1000, 500, n_trees=3, n_categories=50)),
    ("Categories", "n_categories", ProblemSize(300_000, 4, n_trees=20, n_categories=10_000)),
    ("Classes", "n_classes", ProblemSize(10_000, n_trees=2, n_classes=100)),
    ("Trees", "n_trees", ProblemSize(2000, n_trees=300)),
    ("Trees, in ten warm starts", "n_trees", ProblemSize(2000, n_trees=300, n_fits=10)),
    ("Rows", "n_rows", ProblemSize(5000)),
    ("Columns", "n_columns", ProblemSize(500, 20)),
    ("Columns, with text", "n_columns", ProblemSize(500, 10, n_categories=50)),
    ("Categories", "n_categories", ProblemSize(30_000, 4, n_categories=2000)),
    ("Classes", "n_classes", ProblemSize(2000, n_classes=10)),
]


def make_data(size: ProblemSize) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X: Any = rng.random((size.n_rows, size.n_columns))
    y = X[:, 0] + X[:, 1] * X[:, 2] + np.sin(6 * X[:, 3]) + 0.2 * rng.normal(size=size.n_rows)
    if size.n_classes:
        y = y.argsort().argsort() * size.n_classes // size.n_rows
    if size.n_categories:
        categories = np.array([f"label {i}" for i in rng.permutation(size.n_categories)], object)
        X = pd.DataFrame(
            {
                f"x{i}": categories[(values * size.n_categories).astype(int)] if i % 2 else values
                for i, values in enumerate(X.T)
            }
        )
    return X, y


def fit_model(size: ProblemSize, X: Any, y: Any, n_jobs: int | None) -> tuple[Any, int]:
    """Return the model, and the number of rounds that were trained for it."""
    estimator_class = GradientBoostingClassifier if size.n_classes else GradientBoostingRegressor
    if size.n_trees is None:
        progress_reports: list[Any] = []
        model = estimator_class(n_jobs=n_jobs, verbose=0, callbacks=[progress_reports.append])
        return model.fit(X, y), len(progress_reports)
    model = estimator_class(n_jobs=n_jobs, verbose=0, warm_start=size.n_fits > 1)
    for fit_index in range(1, size.n_fits + 1):
        model.set_params(n_estimators=size.n_trees * fit_index // size.n_fits).fit(X, y)
    return model, size.n_trees


def time_call(function: Callable[[], Any], clock: Callable[[], float]) -> tuple[float, Any]:
    """Return the best time of `function`, and its result."""
    times: list[float] = []
    while sum(times) < MIN_TIMING_SECONDS:
        start = clock()
        result = function()
        times.append(clock() - start)
    return min(times), result


def measure_peak_megabytes(function: Callable[[], Any]) -> float:
    gc.collect()
    tracemalloc.start()
    function()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def measure_costs(size: ProblemSize, n_jobs: int | None) -> dict[str, float]:
    X, y = make_data(size)
    # A single thread's CPU time is not affected by other processes.
    clock = time.process_time if n_jobs == 1 else time.perf_counter
    # This fit also compiles the kernels that the case needs.
    model, n_trained_rounds = fit_model(size, X, y, n_jobs)
    model.predict(X)
    costs = {
        "Fit, s": time_call(lambda: fit_model(size, X, y, n_jobs), clock)[0],
        "Fit, MB": measure_peak_megabytes(lambda: fit_model(size, X, y, n_jobs)),
        "Predict, s": time_call(lambda: model.predict(X), clock)[0],
        "Predict, MB": measure_peak_megabytes(lambda: model.predict(X)),
    }
    if size.n_trees is None:
        costs["Fit, ms a round"] = 1000 * costs["Fit, s"] / n_trained_rounds
        costs["Predict, ms a round"] = 1000 * costs["Predict, s"] / model.n_estimators_
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, help="by default, every core")
    parser.add_argument("--only", default="", help="the cases whose name starts with this")
    parser.add_argument("--shrink", type=int, default=1, help="divide the rows by this")
    options = parser.parse_args()
    for title, is_automatic in (("Literal", False), ("Automatic", True)):
        header, lines = [], []
        for name, field, small in CASES:
            if (small.n_trees is None) != is_automatic or not name.startswith(options.only):
                continue
            small = replace(small, n_rows=small.n_rows // options.shrink)
            small_value = getattr(small, field)
            sizes = small, replace(small, **{field: SCALE_FACTOR * small_value})
            small_costs, large_costs = (measure_costs(size, options.threads) for size in sizes)
            cells = [
                f"{large_costs[cost]:.3g} (**{large_costs[cost] / small_costs[cost]:.1f}x**)"
                for cost in small_costs
            ]
            header = ["Scaled dimension", *small_costs]
            lines.append([f"{name}: {small_value:,} to {SCALE_FACTOR * small_value:,}", *cells])
            print(*lines[-1], file=sys.stderr)
        if lines:
            print(f"### {title} fits\n\n{format_table(header, lines)}", flush=True)


if __name__ == "__main__":
    main()
