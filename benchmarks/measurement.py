"""Measurement of fit time, test loss and peak memory."""

import ctypes
import gc
import math
import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.adapters.learners import LEARNERS, Learner, Predictor, Settings
from benchmarks.datasets.cases import Case, load_case

# Idle worker threads spin for a while after a fit, which would slow the next learner.
PAUSE_SECONDS = 0.25
# If `repeats` is not set, repeat for about this long per learner, within these bounds.
SECONDS_PER_LEARNER = 3.0
MIN_REPEATS, MAX_REPEATS = 2, 7


@dataclass
class Result:
    seconds: float = math.inf
    loss: float = math.nan
    megabytes: float | None = None


def time_fits(
    case: Case,
    settings: Settings,
    learners: Sequence[str],
    repeats: int | None,
    progress: Callable[[str], None],
    fits: Mapping[str, Learner] = LEARNERS,
    evaluate: Callable[[Case, Predictor], float] | None = None,
) -> dict[str, Result]:
    """Return each learner's best time. Runs are interleaved, so background load affects all."""
    for name in learners:
        _warm_up(fits[name], case, settings)
    results = {name: Result() for name in learners}
    total_seconds = 0.0
    for repeat in range(repeats or MAX_REPEATS):
        if (
            not repeats
            and repeat >= MIN_REPEATS
            and total_seconds > SECONDS_PER_LEARNER * len(learners)
        ):
            break
        for name, result in results.items():
            gc.collect()
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            predict = fits[name](case, settings)
            seconds = time.perf_counter() - start
            total_seconds += seconds
            result.seconds = min(result.seconds, seconds)
            if repeat == 0:
                result.loss = (evaluate or compute_test_loss)(case, predict)
            del predict  # Otherwise freeing this model would be timed with the next fit.
            progress(f"{name}: {seconds:.3f} s, loss {result.loss:.5f}")
    return results


def compute_test_loss(case: Case, predict: Predictor) -> float:
    """Return the RMSE or the log loss on the test rows."""
    predicted = np.asarray(predict(case.X_test), dtype=np.float64)
    if case.task == "regression":
        return float(np.sqrt(np.mean((predicted - case.y_test) ** 2)))
    if predicted.ndim == 1:
        predicted = np.column_stack([1 - predicted, predicted])
    true_class_probabilities = predicted[np.arange(len(predicted)), case.y_test.astype(np.intp)]
    return float(-np.mean(np.log(np.maximum(true_class_probabilities, 1e-15))))


def measure_peak_megabytes(
    learner: str, case_name: str, directory: Path | None, settings: Settings
) -> float:
    """Return the peak resident memory of a fit, above that of its input. Linux only.

    It runs in a new process, where no earlier fit has left freed memory to reuse.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(
            _measure_peak_megabytes_in_process, learner, case_name, directory, settings
        ).result()


def _measure_peak_megabytes_in_process(
    learner: str, case_name: str, directory: Path | None, settings: Settings
) -> float:
    case = load_case(case_name, directory)
    _warm_up(LEARNERS[learner], case, settings)
    # Return freed pages and reset the high-water mark, so that loading the data hides nothing.
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    baseline_megabytes = read_status_megabytes("VmRSS")
    LEARNERS[learner](case, settings)
    return max(read_status_megabytes("VmHWM") - baseline_megabytes, 0.0)


def read_status_megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    kibibytes = next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
    return kibibytes * 1024 / 1e6


def _warm_up(fit: Learner, case: Case, settings: Settings) -> None:
    """Import, compile and start threads before anything is measured."""
    fit(case.make_warmup_case(), replace(settings, n_trees=3))
