"""Compare each loss with the peers that have it, then check custom losses, intervals and totals."""

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.adapters.learners import BRISKBOOST, TREE_PARAMS, Settings
from benchmarks.adapters.loss_learners import LOSS_LEARNERS, fit_briskboost
from benchmarks.datasets.cases import FRAME_SUFFIX, load_case
from benchmarks.datasets.problems import PROBLEMS, LossCase, load_split
from benchmarks.measurement import time_fits
from benchmarks.report import format_table
from benchmarks.training import count_usable_cores, make_subset_parser, parse_positive_int
from briskboost import GradientBoostingRegressor
from briskboost.losses import Custom

_INTERVAL_DATASETS = "california_housing", "diamonds", "protein_structure", "bike_sharing"
_FORMULAS = {
    "poisson": Custom(lambda y, raw: math.exp(raw) - y * raw, link="log"),
    "gamma": Custom(lambda y, raw: y * np.exp(-raw) + raw, link="log"),
    "huber": Custom(lambda y, raw: (y - raw) ** 2 / 2 - max(abs(y - raw) - 0.5, 0) ** 2 / 2),
}
_print_progress = partial(print, file=sys.stderr, flush=True)


def _evaluate_predictor(case: LossCase, predict: Any) -> float:
    return float(case.problem.evaluate(case, np.asarray(predict(case.X_test), np.float64)))


def _fit_with_options(case: LossCase, settings: Settings, **options: Any) -> Any:
    problem = replace(
        case.problem, options={BRISKBOOST: case.problem.options[BRISKBOOST] | options}
    )
    return fit_briskboost(replace(case, problem=problem), settings)


def _compare_with_peers(
    names: list[str], directory: Path, settings: Settings
) -> Iterator[list[str]]:
    """Yield a table row per loss. Times are of the first split; test losses are means over all.

    CatBoost's trees are symmetric, which suits noisy data, so it is also compared with
    briskboost's symmetric trees.
    """
    for name in names:
        problem, progress = PROBLEMS[name], partial(_print_progress, f"[{name}]")
        cases = [load_split(problem, directory, seed) for seed in range(problem.n_splits)]
        results = time_fits(
            cases[0],
            settings,
            list(problem.options),
            2,
            progress,
            LOSS_LEARNERS,
            _evaluate_predictor,
        )
        for learner, result in results.items():
            other_losses = [
                _evaluate_predictor(case, LOSS_LEARNERS[learner](case, settings))
                for case in cases[1:]
            ]
            result.loss = float(np.mean([result.loss, *other_losses]))
        briskboost_result, symmetric = results.pop(BRISKBOOST), ""
        if "catboost" in results:
            losses = [
                _evaluate_predictor(case, _fit_with_options(case, settings, symmetric=True))
                for case in cases
            ]
            symmetric = f"{np.mean(losses) / results['catboost'].loss:.3f}"
        best = min(results, key=lambda peer: results[peer].loss)
        fastest = min(results, key=lambda peer: results[peer].seconds)
        yield [
            name,
            problem.dataset,
            problem.metric,
            f"{briskboost_result.loss:.5g}",
            f"{briskboost_result.loss / results[best].loss:.3f} ({best})",
            symmetric,
            f"{briskboost_result.seconds:.3f}",
            f"{results[fastest].seconds / briskboost_result.seconds:.2f} ({fastest})",
        ]


def _check_custom_losses(directory: Path, settings: Settings) -> Iterator[list[str]]:
    for name, loss in _FORMULAS.items():
        fits = {"built in": fit_briskboost, "formula": partial(_fit_with_options, loss=loss)}
        case = load_split(PROBLEMS[name], directory, 0)
        progress = partial(_print_progress, f"[custom {name}]")
        built_in, formula = time_fits(
            case, settings, list(fits), 5, progress, fits, _evaluate_predictor
        ).values()
        ratios = formula.seconds / built_in.seconds, formula.loss / built_in.loss
        yield [name, *(f"{ratio:.3f}" for ratio in ratios)]


def _check_intervals(directory: Path, settings: Settings) -> Iterator[list[str]]:
    """The constant-width interval is calibrated on the test rows, to the same coverage."""
    for name in _INTERVAL_DATASETS:
        case = load_case(name + FRAME_SUFFIX, directory)
        model = GradientBoostingRegressor(intervals=True, n_jobs=settings.n_threads, verbose=0)
        low, high = model.fit(case.X, case.y).predict_interval(case.X_test).T
        coverage = np.mean((low <= case.y_test) & (case.y_test <= high))
        constant_width = 2 * np.quantile(np.abs(case.y_test - model.predict(case.X_test)), coverage)
        yield [name, f"{coverage:.1%}", f"{np.mean(high - low) / constant_width:.3f}"]


def _check_totals(directory: Path, settings: Settings) -> Iterator[list[str]]:
    for name in ("poisson", "tweedie"):
        case = load_split(PROBLEMS[name], directory, 0)
        predicted = fit_briskboost(case, settings)(case.X) @ case.auxiliary
        yield [name, f"{predicted / case.y.sum():.5f}"]


_CHECKS = {
    "custom": (
        _check_custom_losses,
        ["Formula of", "Time over built-in", "Test loss over built-in"],
    ),
    "intervals": (
        _check_intervals,
        ["90% intervals on", "Coverage", "Mean width over a constant one"],
    ),
    "totals": (_check_totals, ["Loss", "Predicted total over observed"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.losses", description=__doc__)
    parts = [*PROBLEMS, *_CHECKS]
    parser.add_argument("--data", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument(
        "--only", type=make_subset_parser(parts), default=parts, help=", ".join(parts)
    )
    parser.add_argument("--threads", type=parse_positive_int, default=count_usable_cores())
    args = parser.parse_args()
    if not (args.data / "datasets.json").is_file():
        parser.error(f"{args.data} contains no datasets.json")
    settings = Settings(TREE_PARAMS["depth6"], args.threads)
    print(f"## Losses: {settings.n_trees} rounds of depth 6, {args.threads} threads\n")
    if names := [name for name in args.only if name in PROBLEMS]:
        header = ["Loss", "Data", "Metric", "briskboost", "Over the best peer's"]
        header += ["Symmetric, over CatBoost's", "Seconds", "Speed-up on the fastest peer"]
        print(format_table(header, _compare_with_peers(names, args.data, settings)), flush=True)
    for name, (check, header) in _CHECKS.items():
        if name in args.only:
            print(format_table(header, check(args.data, settings)), flush=True)


if __name__ == "__main__":
    main()
