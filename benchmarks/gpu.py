"""Check and time the CUDA engine, and the CPU engine on many cores.

python -m benchmarks.gpu [tests] [memcheck] [racecheck] [speed] [threads]
"""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

from benchmarks.adapters.learners import (
    BRISKBOOST,
    LEARNERS,
    TREE_PARAMS,
    Learner,
    Predictor,
    Settings,
    TreeParams,
    fit_py_boost,
)
from benchmarks.datasets.cases import Case, load_case
from benchmarks.measurement import time_fits
from benchmarks.report import format_results_table

DEPTH_8 = TREE_PARAMS["depth8"]
SPEED_CASES = {
    "10000000x28": DEPTH_8,
    "100000x50": DEPTH_8,
    "500000x2000": DEPTH_8,
    "1000000x28": TreeParams(max_leaves=255),
}
THREAD_CASES = ("1000000x28", "100000x100")
THREAD_COUNTS = (1, 2, 4, 8, 16)
PYTEST = sys.executable, "-m", "pytest", "-q", "-n", "8", "tests/engines/test_cuda.py"

print_progress = partial(print, file=sys.stderr, flush=True)


def run_tests() -> None:
    subprocess.run(PYTEST, check=True)


def run_sanitizer(tool: str) -> None:
    options = "--tool", tool, "--target-processes", "all", "--error-exitcode", "1"
    # cuda-bindings queries the driver for functions that it may lack. CuPy raises on real failures.
    api_options = "--report-api-errors", "no"
    selection = "-k", "not out_of_memory and not auto_fit"
    environment = os.environ | {"UNDER_COMPUTE_SANITIZER": "1"}
    command = ["compute-sanitizer", *options, *api_options, *PYTEST, *selection]
    subprocess.run(command, check=True, env=environment)


def measure_speed() -> None:
    """Time briskboost and each peer that is installed."""
    LEARNERS["py-boost"] = fit_py_boost
    learners = [BRISKBOOST, "bonsai"] if find_spec("bonsai") else [BRISKBOOST]
    for name, tree_params in SPEED_CASES.items():
        case, settings = (
            load_case(name, None),
            Settings(tree_params, THREAD_COUNTS[-1], device="cuda"),
        )
        device_learners = {
            f"{learner}, from GPU memory": _bind_device_input(learner, case) for learner in learners
        }
        LEARNERS.update(device_learners)
        results = time_fits(case, settings, [*device_learners, *learners], 3, print_progress)
        if tree_params.max_depth and find_spec("py_boost"):
            results |= time_fits(case, settings, ["py-boost"], 1, print_progress)
        on_cpu = time_fits(case, replace(settings, device="cpu"), [BRISKBOOST], 1, print_progress)
        results[f"{BRISKBOOST}, on the CPU"] = on_cpu[BRISKBOOST]
        print(format_results_table(f"{name}, {tree_params}", results), flush=True)


def _bind_device_input(learner: str, case: Case) -> Learner:
    """Return `learner` with `case.X` uploaded in advance. The warm-up fit's data is unchanged."""
    import cupy

    device_case = replace(case, X=cupy.asarray(case.X))

    def fit(fit_case: Case, settings: Settings) -> Predictor:
        return LEARNERS[learner](device_case if fit_case is case else fit_case, settings)

    return fit


def measure_thread_scaling() -> None:
    print("| Case | Threads | briskboost, s | LightGBM, s |\n|---|--:|--:|--:|")
    for name in THREAD_CASES:
        case = load_case(name, None)
        for n_threads in THREAD_COUNTS:
            settings = Settings(TREE_PARAMS["depth6"], n_threads)
            repeats = 2 if n_threads > 4 else 1
            results = time_fits(case, settings, [BRISKBOOST, "lightgbm"], repeats, print_progress)
            seconds = " | ".join(f"{result.seconds:.2f}" for result in results.values())
            print(f"| {name} | {n_threads} | {seconds} |", flush=True)


if __name__ == "__main__":
    checks = {tool: partial(run_sanitizer, tool) for tool in ("memcheck", "racecheck")}
    commands = {
        "tests": run_tests,
        **checks,
        "speed": measure_speed,
        "threads": measure_thread_scaling,
    }
    for command_name in sys.argv[1:] or commands:
        commands[command_name]()
