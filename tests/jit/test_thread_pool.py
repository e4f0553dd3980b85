import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from numba.core import config

from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.structs import Struct
from briskboost.jit.thread_pool import bind_task, run_tasks, start_thread_pool
from briskboost.utils.parallel import get_thread_count, thread_map
from tests.support.tables import (
    TASKS,
    assert_same_model,
    compute_raw_predictions,
    make_model,
    make_table,
)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("n_rows", "n_features"), [(40_000, 5), (14_000, 70), (900, 200)])
@pytest.mark.parametrize(
    "parameters",
    [
        {"n_iter_no_change": 3},
        {"max_leaf_nodes": 40, "subsample": 0.7, "max_features": 0.5},
        {"symmetric": True, "step": "gradient"},
    ],
)
def test_n_jobs_does_not_change_model(task, n_rows, n_features, parameters, many_cores):
    X, y = make_table(task, n_rows, n_features, missing=0.05)
    expected, *models = (
        make_model(task, n_estimators=3, n_jobs=n_jobs, **parameters).fit(X, y)
        for n_jobs in (1, 2, 7)
    )
    for actual in models:
        assert_same_model(expected, actual)
        assert np.array_equal(expected.train_score_, actual.train_score_)
        assert np.array_equal(expected.validation_score_, actual.validation_score_)


def test_fit_and_predict_are_thread_safe(many_cores):
    X, y = make_table("binary", 12_000)
    shared = make_model("binary", n_estimators=60, n_jobs=2).fit(X, y)
    expected, n_threads = compute_raw_predictions(shared, X), threading.active_count()

    def fit_and_predict(_):
        model = make_model("binary", n_estimators=60, n_jobs=2).fit(X, y)
        return compute_raw_predictions(model, X), compute_raw_predictions(shared, X)

    with ThreadPoolExecutor(4) as pool:
        assert (np.array(list(pool.map(fit_and_predict, range(8)))) == expected).all()
    assert threading.active_count() == n_threads


def test_get_thread_count_respects_core_and_environment_limits(many_cores, monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [get_thread_count(n) for n in (None, -1, -2, -99, 3, 99)] == [16, 16, 15, 1, 3, 16]
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert [get_thread_count(n) for n in (None, -1, 8)] == [4, 4, 8]


@dataclass(frozen=True)
class RunCounter(Struct):
    run_counts: np.ndarray


@jitable
def count_run(task, thread, counter):
    counter.run_counts[task] += 1


@kernel
def count_runs(pool, counter, n_tasks):
    run_tasks(pool, n_tasks, bind_task(count_run, (counter,)))


@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_run_tasks_runs_every_task_once(n_threads):
    counter, task_counts = (
        RunCounter(np.zeros(40, np.int64)),
        np.random.default_rng(0).integers(41, size=20_000),
    )
    with start_thread_pool(n_threads) as pool:
        for n_tasks in task_counts.tolist():
            count_runs(pool, counter, n_tasks)
    assert np.array_equal(counter.run_counts, (task_counts[:, None] > np.arange(40)).sum(axis=0))


@pytest.mark.skipif(not config.BOUNDSCHECK, reason="needs NUMBA_BOUNDSCHECK=1")
def test_run_tasks_raises_on_out_of_bounds_index():
    with start_thread_pool(2) as pool, pytest.raises(RuntimeError, match="task failed"):
        count_runs(pool, RunCounter(np.zeros(4, np.int64)), 5)


@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_thread_map_preserves_order_and_joins_threads(n_threads):
    n_active_threads = threading.active_count()
    assert thread_map(lambda i: i * i, range(300), n_threads) == [i * i for i in range(300)]
    assert threading.active_count() == n_active_threads


def test_thread_map_raises_error_of_lowest_index():
    second_has_failed, started = threading.Event(), []

    def raise_error(item):
        started.append(item)
        if item == 0:
            assert second_has_failed.wait(60)
        second_has_failed.set()
        raise IndexError(item)

    with pytest.raises(IndexError, match="0"):
        thread_map(raise_error, range(100), 2)
    assert sorted(started) == [0, 1]
