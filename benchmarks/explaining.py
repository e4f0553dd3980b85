"""Time SHAP values against XGBoost, LightGBM and CatBoost, each on a model that it fits."""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.adapters.learners import (
    BRISKBOOST,
    TREE_PARAMS,
    Settings,
    build_catboost_params,
    build_lightgbm_params,
    build_xgboost_params,
    fit_briskboost,
)
from benchmarks.datasets.cases import FRAME_SUFFIX, Case, load_case
from benchmarks.measurement import PAUSE_SECONDS
from benchmarks.report import format_table
from benchmarks.training import count_usable_cores, parse_positive_int
from briskboost import GradientBoostingClassifier, GradientBoostingRegressor, from_model

_SAME_TREES = f"{BRISKBOOST} on XGBoost's trees"
_PEERS = "xgboost", "lightgbm", "catboost"
_SECONDS_PER_JOB = 2.0
_DEFAULT_DATASETS = "adult", "california_housing"

# Takes `X`, and whether to compute interaction values.
Explain = Callable[[Any, bool], Any]


def _make_explainers(case: Case, settings: Settings) -> dict[str, Explain]:
    import catboost
    import lightgbm
    import xgboost

    n_threads = settings.n_threads
    make_pool = partial(catboost.Pool, thread_count=settings.n_threads)
    xgb = xgboost.train(
        build_xgboost_params(case, settings), xgboost.DMatrix(case.X, case.y), settings.n_trees
    )
    params = build_lightgbm_params(case, settings)
    lgb = lightgbm.train(params, lightgbm.Dataset(case.X, case.y, params=params), settings.n_trees)
    cat = catboost.CatBoost(build_catboost_params(case, settings)).fit(make_pool(case.X, case.y))

    def explain_briskboost(model: Any, X: Any, with_interactions: bool) -> Any:
        return model.shap_interaction_values(X) if with_interactions else model.shap_values(X)

    def explain_xgboost(X: Any, with_interactions: bool) -> Any:
        data = xgboost.DMatrix(X, nthread=n_threads)
        return xgb.predict(
            data, pred_contribs=not with_interactions, pred_interactions=with_interactions
        )

    def explain_catboost(X: Any, with_interactions: bool) -> Any:
        importance_type = "ShapInteractionValues" if with_interactions else "ShapValues"
        return cat.get_feature_importance(make_pool(X), importance_type, thread_count=n_threads)

    imported, X_sample = from_model(xgb).set_params(n_jobs=n_threads), case.X[:100]
    difference = np.abs(
        imported.shap_values(X_sample) - explain_xgboost(X_sample, False)[:, :-1]
    ).max()
    print(f"Largest difference from XGBoost's float32 values, on its trees: {difference:.1e}\n")
    return {
        BRISKBOOST: partial(explain_briskboost, fit_briskboost(case, settings).__self__),
        _SAME_TREES: partial(explain_briskboost, imported),
        "xgboost": explain_xgboost,
        "lightgbm": lambda X, _: lgb.predict(X, pred_contrib=True, num_threads=n_threads),
        "catboost": explain_catboost,
    }


def _time_jobs(jobs: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Return each job's best time. Runs are interleaved; a job over its time budget is skipped."""
    best, total_seconds = dict.fromkeys(jobs, math.inf), dict.fromkeys(jobs, 0.0)
    for _ in range(3):
        for name, job in jobs.items():
            time.sleep(PAUSE_SECONDS)
            for _ in range(repeats if total_seconds[name] < _SECONDS_PER_JOB else 0):
                start = time.perf_counter()
                job()
                seconds = time.perf_counter() - start
                best[name] = min(best[name], seconds)
                total_seconds[name] = total_seconds[name] + seconds
    return best


def _compare_with_peers(n_rows: int, settings: Settings) -> str:
    case = load_case(f"{max(n_rows, 1000)}x28", None)
    explainers, lines = _make_explainers(case, settings), []
    for batch_rows, with_interactions in (
        (n_rows, False),
        (1, False),
        (max(1, n_rows // 100), True),
    ):
        jobs = {
            name: partial(explain, case.X[:batch_rows], with_interactions)
            for name, explain in explainers.items()
        }
        if with_interactions:
            del jobs["lightgbm"]  # LightGBM has no interaction values.
        best = _time_jobs(jobs, 30 if batch_rows == 1 else 1)
        times = [f"{1000 * best[name]:,.2f}" if name in best else "" for name in explainers]
        ratios = [f"{best[peer] / best[BRISKBOOST]:.1f}" if peer in best else "" for peer in _PEERS]
        same_trees_ratio = f"{best['xgboost'] / best[_SAME_TREES]:.1f}"
        lines.append(
            [
                f"{'Interactions' if with_interactions else 'Values'}, {batch_rows:,}",
                *times,
                *ratios,
                same_trees_ratio,
            ]
        )
    speeds = [f"Speed, {peer}" for peer in (*_PEERS, "xgboost on the same trees")]
    return format_table(["Job, rows", *(f"{name}, ms" for name in explainers), *speeds], lines)


def _time_default_model(name: str, directory: Path, n_threads: int) -> list[str]:
    case = load_case(name + FRAME_SUFFIX, directory)
    estimator_class = (
        GradientBoostingRegressor if case.task == "regression" else GradientBoostingClassifier
    )
    model = estimator_class(n_jobs=n_threads).fit(case.X, case.y)
    jobs = {str(n_rows): partial(model.shap_values, case.X_test[:n_rows]) for n_rows in (1, 1000)}
    counts = model.model_.ensemble.n_trees, np.count_nonzero(model.model_.ensemble.nodes["left"])
    times = _time_jobs(jobs, 1).values()
    return [
        name,
        *(f"{count:,}" for count in counts),
        *(f"{1000 * seconds:,.1f}" for seconds in times),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.explaining", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIRECTORY", help="also time default models on its datasets")
    add("--sets", nargs="+", default=_DEFAULT_DATASETS, metavar="NAME", help="default: %(default)s")
    add("--rows", type=parse_positive_int, default=20_000, help="default: %(default)s")
    add("--trees", type=parse_positive_int, default=Settings.n_trees, help="default: %(default)s")
    add(
        "--threads",
        type=parse_positive_int,
        default=count_usable_cores(),
        help="default: every usable core",
    )
    args = parser.parse_args()
    print(f"### {args.trees} trees of depth 6, 28 columns\n")
    print(_compare_with_peers(args.rows, Settings(TREE_PARAMS["depth6"], args.threads, args.trees)))
    if args.data:
        lines = [_time_default_model(name, args.data, args.threads) for name in args.sets]
        header = ["Data", "Trees", "Splits", "1 row, ms", "1,000 rows, ms"]
        print(f"### Default models\n\n{format_table(header, lines)}", end="")


if __name__ == "__main__":
    main()
