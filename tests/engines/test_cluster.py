"""Tests that a fit on a Dask cluster is bit-identical to a fit on one machine."""

import os
import signal
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from distributed.core import Status

from briskboost.binning import thresholds
from briskboost.engines.cluster import engine, rpc
from briskboost.losses import Custom, Quantile
from briskboost.utils import dask_client
from briskboost.utils.dask_client import DaskContext
from tests.support.partitions import (
    assert_same_fit,
    make_heterogeneous_frame,
    make_heterogeneous_weights,
    split_into_partitions,
)
from tests.support.tables import make_model, make_table

pytestmark = pytest.mark.subprocess
EARLY_STOPPING = {"n_estimators": 8, "n_iter_no_change": 2, "learning_rate": 0.9}
N_WORKERS = 3


@pytest.fixture(scope="module")
def shared_client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        # The memory monitor would resume a worker that a test has paused.
        dask.config.set({"distributed.worker.memory.pause": False}),
        LocalCluster(n_workers=N_WORKERS, threads_per_worker=1, **options) as local,
        Client(local) as client,
    ):
        yield client


def _list_worker_keys(dask_worker):
    return [*dask_worker.data, *dask_worker.state.actors]


@pytest.fixture
def client(shared_client):
    """Yield the shared client, and check that the test leaks nothing on the workers."""
    yield shared_client
    deadline = time.monotonic() + 30
    while any((remaining := shared_client.run(_list_worker_keys, on_error="ignore")).values()):
        assert time.monotonic() < deadline, remaining
        time.sleep(0.02)


def to_dask_frame(rows):
    parts = split_into_partitions(rows)
    return dd.from_delayed([dask.delayed(part) for part in parts], meta=parts[0])


def limit_workers(monkeypatch, n_workers):
    get_all_workers = DaskContext.get_running_workers
    monkeypatch.setattr(
        DaskContext,
        "get_running_workers",
        lambda self: dict([*get_all_workers(self).items()][:n_workers]),
    )


@pytest.mark.parametrize(
    ("task", "n_workers", "options"),
    [
        ("regression", 1, {"subsample": 0.5, "sampling": "gradient", "max_leaf_nodes": 20}),
        ("binary", 2, {"symmetric": True, "class_weight": "balanced", "scoring": "roc_auc"}),
        ("multiclass", 3, {"subsample": 0.6, "max_features": 0.5, "max_depth": 3}),
        ("multiclass", 3, {"vector_leaves": True, "subsample": 0.5, "sampling": "gradient"}),
    ],
)
def test_irregular_partitions_match_local_fit(task, n_workers, options, client, monkeypatch):
    limit_workers(monkeypatch, n_workers)
    (X, y), weights = make_heterogeneous_frame(task), make_heterogeneous_weights()
    expected = make_model(task, **EARLY_STOPPING, **options).fit(X, y, weights)
    frame = to_dask_frame(X.assign(target=y, weight=weights))
    model = make_model(task, **EARLY_STOPPING, **options).fit(frame, "target", "weight")
    assert_same_fit(model, expected)


def test_large_array_with_chained_reduction_matches_local_fit(client, monkeypatch):
    """Covers sampled thresholds, packed histograms and several requests per depth."""
    monkeypatch.setattr(rpc, "FAN_OUT", 1)
    monkeypatch.setattr(thresholds, "SAMPLE_ROWS", 1000)
    monkeypatch.setattr(engine, "_MAX_RESULT_BYTES", 100_000)
    X, y = make_table(n_rows=21_000, missing=0.05)
    X, X_val, y, y_val = X[:20_000].astype(np.float32), X[20_000:], y[:20_000], y[20_000:]
    options = {"n_estimators": 4, "random_thresholds": True, "line_search": True}
    expected = make_model(**options).fit(X, y, X_val=X_val, y_val=y_val)
    lazy = da.from_array(X, ((1, 0, 15_000, 4999), (4, 2))), da.from_array(y, 7000)
    for validation in (X_val, da.from_array(X_val, (300, -1))):
        assert_same_fit(make_model(**options).fit(*lazy, X_val=validation, y_val=y_val), expected)


@pytest.mark.parametrize("loss", [Quantile([0.1, 0.5]), "poisson"], ids=str)
def test_warm_start_with_other_losses_matches_local_fit(loss, client):
    X, y = make_table(n_rows=3000)
    y = np.exp(y).round(1)

    def fit(X):
        model = make_model(loss=loss, n_estimators=2, max_depth=3, warm_start=True)
        return model.fit(X, y, offset=y / 50).set_params(n_estimators=3).fit(X, y, offset=y / 50)

    expected = fit(X)
    assert_same_fit(fit(da.from_array(X, (1100, -1))), expected)


def test_auto_fit_matches_local_fit(client):
    X, y = make_heterogeneous_frame("regression")
    model = make_model(effort="fast", learning_rate=1.0, max_depth=3).fit(to_dask_frame(X), y)
    assert_same_fit(model, make_model(**model.get_params()).fit(X, y))


def test_custom_loss_matches_local_fit_and_read_error_propagates(client, monkeypatch):
    limit_workers(monkeypatch, 1)  # Each worker would compile the loss.
    X, y = make_table(n_rows=3000)
    lazy = da.from_array(X, (1100, -1))
    model = make_model(
        loss=Custom(lambda y, raw_predictions: (y - raw_predictions) ** 2), n_estimators=2
    )
    assert_same_fit(model.fit(lazy, y), make_model(**model.get_params()).fit(X, y))

    def fail_to_read(block):
        raise OSError("simulated read failure")

    with pytest.raises(OSError, match="simulated read failure"):
        model.fit(lazy.map_blocks(fail_to_read, meta=X), y)


def test_worker_actor_error_propagates(client, monkeypatch):
    monkeypatch.setattr(rpc, "FAN_OUT", 1)
    monkeypatch.setattr(
        engine.ClusterEngine, "_fill_root", lambda self: self._enqueue_call("absent")
    )
    X, y = make_table(n_rows=3000)
    with pytest.raises(AttributeError, match="absent"):
        make_model(n_estimators=2).fit(da.from_array(X, (1100, -1)), y)


def test_targets_stay_aligned_after_shuffle(client):
    x = np.arange(3000) % 10
    frame = pd.DataFrame({"x": x, "y": 2.0 * x})
    shuffled = to_dask_frame(frame).map_partitions(lambda part: part.sample(frac=1), meta=frame[:0])
    model = make_model(n_estimators=1, learning_rate=1, l2_regularization=0)
    assert model.fit(shuffled[["x"]], shuffled["y"]).train_score_[-1] < 1e-9


def test_nondeterministic_row_order_raises(client):
    X, y = make_table(n_rows=3000)
    nondeterministic = da.from_array(X, (1100, -1)).map_blocks(
        lambda rows: np.random.default_rng().permutation(rows), meta=X[:0]
    )
    model = make_model(loss="poisson", n_estimators=2, n_iter_no_change=1)  # It reads X again.
    with pytest.raises(ValueError, match="in another order"):
        model.fit(nondeterministic, np.exp(y))


def test_cluster_without_workers_times_out(client, monkeypatch):
    def remove_all_workers(progress):
        monkeypatch.setattr(client, "scheduler_info", lambda n_workers: {"workers": {}})
        raise dask_client.WorkerLostError

    monkeypatch.setattr(dask_client, "NO_WORKER_TIMEOUT_SECONDS", 0.1)
    X, y = make_table(n_rows=3000)
    with pytest.raises(ConnectionError, match="has had no running worker"):
        make_model(n_estimators=2, callbacks=[remove_all_workers]).fit(
            da.from_array(X, (1100, -1)), y
        )


def test_fit_inside_tasks_that_occupy_every_worker_thread(client):
    X, y = make_table(n_rows=3000)
    model = make_model(n_estimators=2)
    futures = [
        client.submit(lambda: model.fit(da.from_array(X, (1100, -1)), y), pure=False, workers=[key])
        for key in client.nthreads()
    ]
    expected = make_model(n_estimators=2).fit(X, y)
    for future in futures:
        assert_same_fit(future.result(timeout=300), expected)
    client.cancel(futures)


@pytest.mark.parametrize("stage", ["before_fit", "during_placement", "during_training"])
def test_paused_worker_does_not_block_fit(client, monkeypatch, stage):
    address, submit = min(client.nthreads()), DaskContext.submit

    def set_status(status):
        client.run(lambda dask_worker: setattr(dask_worker, "status", status), workers=[address])
        deadline = time.monotonic() + 30
        while client.scheduler_info(n_workers=-1)["workers"][address]["status"] != status.name:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def pause_and_submit(self, *arguments, **options):
        if options.get("actor"):
            set_status(Status.paused)
        return submit(self, *arguments, **options)

    X, y = make_table(n_rows=3000)
    model = make_model(n_estimators=3)
    monkeypatch.setattr(dask_client, "PAUSE_TIMEOUT_SECONDS", 0.1)
    if stage == "before_fit":
        set_status(Status.paused)
    elif stage == "during_placement":
        monkeypatch.setattr(DaskContext, "submit", pause_and_submit)
    else:
        model.set_params(callbacks=[lambda progress: set_status(Status.paused)])
    try:
        model.fit(da.from_array(X, (1100, -1)), y)
    finally:
        set_status(Status.running)
    assert_same_fit(model, make_model(n_estimators=3).fit(X, y))


def test_unsupported_inputs_raise(client):
    X, y = make_table(n_rows=300)
    lazy = da.from_array(X, (100, -1))
    with pytest.raises(ValueError, match=r"Gaussian.* cannot be trained on a Dask cluster"):
        make_model(loss="gaussian", n_estimators=1).fit(lazy, y)
    with pytest.raises(ValueError, match="X is empty"):
        make_model(n_estimators=1).fit(lazy[:0], y[:0])
    with pytest.raises(TypeError, match="X_val is a Dask collection, so X must be"):
        make_model(n_estimators=1).fit(X, y, X_val=lazy, y_val=y)


def test_checkpoint_resumes_with_different_worker_count(client, monkeypatch, tmp_path):
    X, y = make_table(n_rows=3000)
    lazy = da.from_array(X, (1100, -1))
    with pytest.raises(ZeroDivisionError):
        model = make_model(
            n_estimators=5, callbacks=[lambda progress: not 1 / (progress.n_rounds - 3)]
        )
        model.fit(lazy, y, checkpoint=tmp_path)
    assert list(tmp_path.iterdir())
    limit_workers(monkeypatch, 2)
    model = make_model(n_estimators=5).fit(lazy, y, checkpoint=tmp_path)
    assert_same_fit(model, make_model(n_estimators=5).fit(X, y))
    assert not list(tmp_path.iterdir())


def test_killed_worker_does_not_change_model(client, monkeypatch):
    (X, y), seen, expected_seen = make_heterogeneous_frame("multiclass"), [], []
    options = {"n_estimators": 5, "n_iter_no_change": 3, "subsample": 0.6, "max_depth": 3}
    expected = make_model("multiclass", **options, callbacks=[expected_seen.append]).fit(X, y)
    pids_to_kill = [min(client.run(os.getpid).values())]
    find_splits = engine.ClusterEngine.find_splits

    def kill_in_mid_round(self, batch):
        if (
            len(seen) == 2
            and batch.task_counts[0]["n_partition_tasks"]
            and self._stored_output == 2
            and pids_to_kill
        ):
            os.kill(pids_to_kill.pop(), signal.SIGKILL)
        find_splits(self, batch)

    monkeypatch.setattr(engine.ClusterEngine, "find_splits", kill_in_mid_round)
    model = make_model("multiclass", **options, callbacks=[seen.append]).fit(to_dask_frame(X), y)
    assert not pids_to_kill and seen == expected_seen
    assert_same_fit(model, expected)
