"""Compare every operation except fitting with the fastest peer, varying one factor per case."""

import argparse
import copy
import math
import os
import pickle
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import scipy.sparse

from benchmarks.adapters.learners import BRISKBOOST, Settings, TreeParams, get_threadpool_controller
from benchmarks.adapters.libraries import Library, fit_native_model, make_libraries
from benchmarks.datasets.cases import Case
from benchmarks.report import format_table
from benchmarks.training import count_usable_cores, parse_positive_int

_MIN_REPEATS, _MAX_REPEATS, _SECONDS_PER_COMPARISON = 3, 9, 0.1
_SECONDS_PER_REPEAT = 0.004
_PAUSE_SECONDS = 0.01  # Before a multithreaded job, since a peer's idle threads keep spinning.
_MAX_SLOWDOWN = 3  # A peer this many times slower than another is not run again.
_N_TEXT_COLUMNS = 4


@dataclass(frozen=True)
class ModelSpec:
    n_columns: int = 28
    n_trees: int = 100
    tree_params: TreeParams = TreeParams(max_depth=6)  # noqa: RUF009
    n_classes: int = 2
    """0 for regression."""
    missing: float = 0.0
    n_categories: int = 0
    """The number of categories in each text column, or 0 for no text columns."""
    density: float = 1.0
    n_train_rows: int = 2000
    max_bins: int = 255


@dataclass(frozen=True)
class Workload:
    model: ModelSpec = ModelSpec()
    n_rows: int = 5000
    container: str = "C float32"
    max_shap_rows: int = 200
    """The maximum number of rows for SHAP values."""


_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    "C float32": lambda X: X,
    "C float64": lambda X: X.astype(np.float64),
    "Fortran float32": np.asfortranarray,
    "Fortran float64": partial(np.asfortranarray, dtype=np.float64),
    "pandas": pd.DataFrame,
    "pandas by column": lambda X: pd.concat([pd.Series(column) for column in X.T], axis=1),
    "Polars": lambda X: pl.DataFrame(X, orient="row"),
    "CSR": scipy.sparse.csr_matrix,
    "categories": lambda X: X,
    "text": lambda X: X.astype(dict.fromkeys(X.columns[:_N_TEXT_COLUMNS], "str")),
}
_MODELS = {
    "regression": ModelSpec(n_classes=0),
    "5 columns": ModelSpec(n_columns=5),
    "5,000 columns": ModelSpec(n_columns=5000, n_trees=10, n_train_rows=300, max_bins=16),
    "depth 3": ModelSpec(tree_params=TreeParams(max_depth=3)),
    "depth 12": ModelSpec(tree_params=TreeParams(max_depth=12), n_trees=10, max_bins=32),
    "255 leaves": ModelSpec(tree_params=TreeParams(max_leaves=255), n_trees=20, max_bins=32),
    "3 trees": ModelSpec(n_trees=3),
    "10 trees": ModelSpec(n_trees=10),
    "1,000 trees": ModelSpec(n_trees=1000, n_train_rows=500, max_bins=32),
    "100 classes": ModelSpec(n_classes=100, n_trees=5, max_bins=16),
    "missing values": ModelSpec(missing=0.2),
}


def generate_workloads() -> Iterator[tuple[str, Workload]]:
    """Yield named workloads. Those that share a model are adjacent, for the cache."""
    for n_rows in (5000, 1, 10, 200, 100_000):
        yield "base", Workload(n_rows=n_rows, max_shap_rows=1000 if n_rows > 5000 else 200)
    for container in list(_CONTAINERS)[1:-2]:
        for n_rows in (1, 200, 5000):
            yield container, Workload(n_rows=n_rows, container=container, max_shap_rows=10)
    yield "pandas", Workload(n_rows=100_000, container="pandas", max_shap_rows=0)
    variants = {name: Workload(model, max_shap_rows=50) for name, model in _MODELS.items()}
    wide_model = ModelSpec(n_columns=500, n_train_rows=1000, max_bins=16)
    for container in ("Polars", "pandas by column"):
        variants[f"{container}, 500 columns"] = Workload(
            wide_model, 20_000, container, max_shap_rows=50
        )
    sparse_model = ModelSpec(
        n_columns=2000, density=0.01, n_trees=20, n_train_rows=1000, max_bins=16
    )
    variants["2,000 sparse columns"] = Workload(sparse_model, container="CSR", max_shap_rows=50)
    for n_categories, container in ((20, "categories"), (1000, "categories"), (1000, "text")):
        model = ModelSpec(n_categories=n_categories, n_trees=30)
        variants[f"{container}, {n_categories:,} categories"] = Workload(
            model, container=container, max_shap_rows=50
        )
    for name, workload in variants.items():
        yield name, workload
        yield name, replace(workload, n_rows=1)


def generate_data(model: ModelSpec, n_rows: int, seed: int) -> tuple[Any, Any]:
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, model.n_columns), np.float32)
    if model.density < 1:
        X *= rng.random(X.shape, np.float32) < model.density
    y = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3:20].sum(axis=1) / 3
    y += rng.normal(size=n_rows)
    if model.n_classes:
        y = (y.argsort().argsort() * model.n_classes // n_rows).astype(np.float32)
    if model.missing:
        X[rng.random(X.shape) < model.missing] = np.nan
    if model.n_categories:
        X = pd.DataFrame(X).add_prefix("x")
        names = [f"label {i}" for i in range(model.n_categories)]
        for name in X.columns[:_N_TEXT_COLUMNS]:
            codes = (X[name].rank(method="first").to_numpy(int) - 1) * model.n_categories // n_rows
            X[name] = pd.Categorical.from_codes(codes, names)
    return X, y


@lru_cache(1)
def fit_models(model: ModelSpec, n_threads: int) -> dict[str, tuple[Library, Any]]:
    X, y = generate_data(model, model.n_train_rows, seed=1)
    task: Any = {0: "regression", 2: "binary"}.get(model.n_classes, "multiclass")
    text_columns = tuple(X.columns[:_N_TEXT_COLUMNS]) if model.n_categories else ()
    case = Case("", task, model.n_classes, X, y, X, y, text_columns)
    # A low learning rate and small leaves keep the later trees at their full size.
    settings = Settings(
        model.tree_params, n_threads, model.n_trees, 0.02, model.max_bins, min_samples_leaf=2
    )
    return {
        name: (library, fit_native_model(name, case, settings))
        for name, library in make_libraries(not model.n_classes, n_threads).items()
        if model.n_categories <= library.max_categories
    }


Jobs = dict[str, Callable[[], Any]]
"""Jobs by library name."""


def make_jobs(workload: Workload, n_threads: int, directory: Path) -> dict[tuple[str, int], Jobs]:
    """Return the jobs to compare, by operation and number of rows."""
    X = generate_data(workload.model, workload.n_rows, seed=2)[0]
    container = _CONTAINERS[workload.container]
    n_shap_rows = min(workload.n_rows, workload.max_shap_rows)
    inputs = {
        batch_rows: container(X[:batch_rows])
        for batch_rows in (workload.n_rows, n_shap_rows)
        if batch_rows
    }
    jobs: dict[tuple[str, int], Jobs] = {}
    for name, (library, model) in fit_models(workload.model, n_threads).items():
        if workload.container == "CSR" and not library.supports_sparse:
            continue
        if name == BRISKBOOST and workload.container.startswith(("pandas", "Polars")):
            model = _copy_with_names(model, list(inputs[workload.n_rows].columns))
        needs_codes = workload.container == "text" and not library.supports_text
        for operation in ("predict", "staged", "apply", "shap"):
            batch_rows = n_shap_rows if operation == "shap" else workload.n_rows
            call = getattr(library, operation)
            if call and batch_rows:
                if needs_codes:
                    call = partial(_call_with_dtypes, call, dict(X.dtypes[:_N_TEXT_COLUMNS]))
                jobs.setdefault((operation, batch_rows), {})[name] = partial(
                    call, model, inputs[batch_rows]
                )
        if workload.n_rows == 5000 and workload.container in ("C float32", "categories"):
            path = str(directory / f"{name}.ubj")
            for key, job in _make_serialization_jobs(library, model, X, path).items():
                jobs.setdefault(key, {})[name] = job
    return jobs


def _copy_with_names(model: Any, names: list[Any]) -> Any:
    """Return a copy with column names, so that prediction has to check them."""
    model = copy.deepcopy(model)
    model.model_ = replace(model.model_, schema=replace(model.model_.schema, names=names))
    return model


def _call_with_dtypes(call: Callable[..., Any], dtypes: Any, model: Any, X: Any) -> Any:
    return call(model, X.astype(dtypes))


def _make_serialization_jobs(
    library: Library, model: Any, X: Any, path: str
) -> dict[tuple[str, int], Any]:
    library.save(model, path)
    return {
        ("save", 0): partial(library.save, model, path),
        ("load", 0): partial(library.load, path),
        ("load, predict", 1): lambda: library.predict(library.load(path), X[:1]),
        ("load, predict", len(X)): lambda: library.predict(library.load(path), X),
        ("pickle, unpickle", 0): lambda: pickle.loads(pickle.dumps(model)),
    }


def time_jobs(jobs: Jobs, n_threads: int, clock: Callable[[], float]) -> dict[str, float]:
    """Return each job's best time. Runs are interleaved, so background load affects all."""
    best, active_jobs = dict.fromkeys(jobs, math.inf), dict(jobs)
    deadline = math.inf
    for repeat in range(_MAX_REPEATS):
        if repeat >= _MIN_REPEATS and clock() > deadline:
            break
        for name, job in active_jobs.items():
            if n_threads > 1 and 0.001 < best[name] < math.inf:
                time.sleep(_PAUSE_SECONDS)
            start, n_calls = clock(), max(1, int(_SECONDS_PER_REPEAT / best[name]))
            for _ in range(n_calls):
                job()
            best[name] = min(best[name], (clock() - start) / n_calls)
        # The time budget starts after the first pass, which may include set-up.
        deadline = min(deadline, clock() + _SECONDS_PER_COMPARISON)
        limit = _MAX_SLOWDOWN * min(best[name] for name in best if name != BRISKBOOST)
        if repeat == 0:
            limit += 0.02
        active_jobs = {
            name: job
            for name, job in active_jobs.items()
            if name == BRISKBOOST or best[name] < limit
        }
    return best


class Measurement(NamedTuple):
    speed: float
    operation: str
    cells: list[str]


def measure_workloads(
    pattern: str, n_threads: int, clock: Callable[[], float], directory: Path
) -> Iterator[Measurement]:
    for title, workload in generate_workloads():
        if not re.search(pattern, title):
            continue
        for (operation, n_rows), jobs in make_jobs(workload, n_threads, directory).items():
            best = time_jobs(jobs, n_threads, clock)
            briskboost_seconds, peer = best.pop(BRISKBOOST), min(best, key=best.__getitem__)
            times = [f"{1000 * seconds:,.4f}" for seconds in (briskboost_seconds, best[peer])]
            yield Measurement(
                best[peer] / briskboost_seconds,
                operation,
                [title, f"{n_rows:,}" if n_rows else "", peer, *times],
            )


def format_summary(measurements: list[Measurement]) -> str:
    """Format a summary per operation. `measurements` must be sorted by speed."""
    table_rows = []
    for operation in sorted({measurement.operation for measurement in measurements}):
        selected = [
            measurement for measurement in measurements if measurement.operation == operation
        ]
        mean = geometric_mean(measurement.speed for measurement in selected)
        n_slower = sum(measurement.speed < 1 for measurement in selected)
        title, n_rows, peer, briskboost_ms, peer_ms = selected[0].cells
        rows_note = f"; rows: {n_rows}" if n_rows else ""
        case = f"{title}{rows_note} ({briskboost_ms} ms; {peer} {peer_ms} ms)"
        table_rows.append(
            [
                operation,
                f"{mean:.2f}",
                f"{n_slower} of {len(selected)}",
                f"{selected[0].speed:.2f}",
                case,
            ]
        )
    return format_table(
        ["Operation", "Geometric mean", "Slower cases", "Worst speed", "Worst case"], table_rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operations", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="PATTERN", help="the cases whose names match it")
    add(
        "--threads",
        type=parse_positive_int,
        default=count_usable_cores(),
        help="default: every usable core",
    )
    add("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)  # For hessboost's predictions.
    warnings.filterwarnings("ignore", "X has feature names")  # The peers were fitted on arrays.
    clock = time.process_time if args.cpu_time else time.perf_counter
    with (
        tempfile.TemporaryDirectory() as directory,
        get_threadpool_controller().limit(limits=args.threads),
    ):
        measurements = sorted(measure_workloads(args.only, args.threads, clock, Path(directory)))
    print(f"Speed is the fastest peer's time over briskboost's. Threads: {args.threads}.\n")
    header = ["Operation", "Case", "Rows", "Fastest peer", "briskboost, ms", "Peer, ms", "Speed"]
    print(
        format_table(
            header,
            (
                [measurement.operation, *measurement.cells, f"{measurement.speed:.2f}"]
                for measurement in measurements
            ),
        )
    )
    print(format_summary(measurements))


if __name__ == "__main__":
    main()
