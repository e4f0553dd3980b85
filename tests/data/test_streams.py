"""Training from Parquet files and from batches gives the model that the whole table gives."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from sklearn.model_selection import TimeSeriesSplit

from briskboost import Batches, GradientBoostingRanker, Parquet
from briskboost.binning import thresholds
from briskboost.boosting import trainer
from briskboost.data import streams
from briskboost.features import target_encoding
from briskboost.tuning import folds
from tests.support.partitions import (
    assert_same_fit,
    make_heterogeneous_frame,
    make_heterogeneous_weights,
    split_into_partitions,
)
from tests.support.tables import TASKS, make_model, make_table

EARLY_STOPPING = {"n_estimators": 12, "n_iter_no_change": 2, "learning_rate": 0.7}


@pytest.mark.parametrize("task", TASKS)
def test_parquet_matches_in_memory_fit(task, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_VALUES_PER_BATCH", 5000)
    monkeypatch.setattr(target_encoding, "_KEYS_PER_PASS", 1)
    monkeypatch.setattr(thresholds, "SAMPLE_ROWS", 1000)
    X, y = make_heterogeneous_frame(task)
    X["other"], weights = X["many"].shift(), make_heterogeneous_weights()
    frame = X.assign(target=y, weight=weights).set_axis(np.arange(len(y)) ** 2)
    for i, part in enumerate(split_into_partitions(frame)):
        part.to_parquet(tmp_path / f"{i}.parquet", row_group_size=500)
    options = EARLY_STOPPING | {"max_bins": 16, "on_unseen": "raise"}
    model = make_model(task, **options).fit(Parquet(tmp_path), "target", "weight")
    assert_same_fit(model, make_model(task, **options).fit(X, y, weights))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.record_batch, np.asarray])
def test_batches_match_in_memory_fit(container):
    X, y = make_table(n_rows=3000, missing=0.1)
    X = pd.DataFrame(X.astype(np.float32)).add_prefix("x")
    weights = make_heterogeneous_weights()
    batches = Batches(
        zip(
            map(container, split_into_partitions(X)),
            split_into_partitions(y),
            split_into_partitions(weights),
            strict=True,
        )
    )
    model = make_model(n_estimators=5).fit(batches, batches.y, batches.sample_weight)
    X_full = X.to_numpy() if container is np.asarray else X
    assert_same_fit(model, make_model(n_estimators=5).fit(X_full, y, weights))


def test_batches_allow_reused_buffers():
    X, y = make_table(n_rows=900)

    def generate_batches():
        X_part, y_part = np.empty((300, 6)), np.empty(300)
        for start in (0, 300, 600):
            X_part[:], y_part[:] = X[start:][:300], y[start:][:300]
            yield X_part, y_part

    batches = Batches(generate_batches())
    model = make_model(n_estimators=3).fit(batches, batches.y)
    assert_same_fit(model, make_model(n_estimators=3).fit(X, y))


@pytest.mark.parametrize("options", [{"scoring": "r2"}, {"cv": TimeSeriesSplit(3)}])
def test_batches_support_scoring_and_cv(options):
    X, y = make_table(n_rows=3000)
    model = make_model(**EARLY_STOPPING, **options).fit(Batches(split_into_partitions(X)), y)
    assert_same_fit(model, make_model(**EARLY_STOPPING, **options).fit(X, y))


@pytest.mark.parametrize("read", [lambda X: X, lambda X: Batches([X[:7], X[7:]])])
def test_batches_support_x_val_and_warm_start(read):
    X, y = make_table(n_rows=3500)

    def fit(X_train, X_val):
        model = make_model(n_estimators=3, warm_start=True)
        for rounds in (3, 6):
            model.set_params(n_estimators=rounds)
            model.fit(X_train, y[:3000], X_val=X_val, y_val=y[3000:])
        return model

    assert_same_fit(fit(Batches(split_into_partitions(X)), read(X[3000:])), fit(X[:3000], X[3000:]))


def test_ranker_reads_groups_from_batch_column():
    X, y = make_table("multiclass", n_rows=3000)
    X, queries = pd.DataFrame(X).add_prefix("x"), np.arange(3000) % 200
    batches = Batches(split_into_partitions(X.assign(grade=y, query=queries)))
    model = GradientBoostingRanker(n_estimators=3).fit(batches, "grade", groups="query")
    assert_same_fit(model, GradientBoostingRanker(n_estimators=3).fit(X, y, groups=queries))


@pytest.mark.parametrize("trial_rows", [600, 80_000])
def test_auto_fit_on_batches_matches_in_memory_fit(trial_rows, monkeypatch):
    monkeypatch.setattr(folds, "_MAX_TRIAL_ROWS", trial_rows)
    (X, y), weights = make_heterogeneous_frame("regression"), make_heterogeneous_weights()
    X["a"], X["b"] = np.random.default_rng(0).standard_normal((2, len(y)))
    y = y + 4 * X["a"] * X["b"]
    options = {"effort": "fast", "learning_rate": 0.8, "validation_fraction": 0.2}
    options |= {"scoring": lambda model, X, y, sample_weight: -np.abs(model.predict(X) - y).mean()}
    model = make_model(**options).fit(Batches(split_into_partitions(X)), y, weights)
    assert model.plan_.derived_features
    assert_same_fit(model, make_model(**options).fit(X, y, weights))


def test_auto_fit_collects_bounded_row_count(monkeypatch):
    monkeypatch.setattr(folds, "MAX_COLLECTED_ROWS", 300)
    row_counts, original_init = [], streams.CollectedTable.__init__

    def record_row_count(self, table, row_indices):
        row_counts.append(len(row_indices))
        original_init(self, table, row_indices)

    monkeypatch.setattr(streams.CollectedTable, "__init__", record_row_count)
    X, y = make_table(n_rows=3000)
    model = make_model(effort="fast", learning_rate=0.8, cv=TimeSeriesSplit(3))
    model.fit(Batches(split_into_partitions(X)), y)
    assert row_counts == [600] and model.model_.ensemble.nodes["count"].max() > 600


def test_compact_layout_matches_in_memory_fit(monkeypatch, many_cores):
    monkeypatch.setattr(trainer, "COMPACT_LAYOUT_BYTES", 0)
    X, y = make_table(n_rows=3000, n_features=80, missing=0.02)
    X[:, ::2] = X[:, ::2] > 0  # Binary features are bundled.
    y += X[:, ::2] @ np.linspace(-1, 1, 40)
    options = EARLY_STOPPING | {"subsample": 0.7, "n_jobs": 2, "n_estimators": 4}
    model = make_model(**options).fit(Batches(split_into_partitions(X)), y)
    assert_same_fit(model, make_model(**options).fit(X, y))


def test_fit_on_batches_does_not_load_full_table(monkeypatch):
    monkeypatch.setattr(thresholds, "SAMPLE_ROWS", 1000)
    X, y = make_table(n_rows=100_000, n_features=64)
    batches, model = Batches(np.split(X, 50)), make_model(n_estimators=1, max_bins=16, n_jobs=1)
    model.fit(X[:100], y[:100])
    tracemalloc.start()
    model.fit(batches, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert X.size < peak < X.nbytes / 2


def test_parquet_reads_hive_partition_columns(tmp_path):
    X, y = make_table(n_rows=600)
    frame = pd.DataFrame({"x": X[:, 0], "y": y + np.repeat([0, 5], 300)})
    frame["site"] = np.repeat(["a", "b"], 300)
    pq.write_to_dataset(pa.table(frame), tmp_path, partition_cols=["site"])
    model = make_model(n_estimators=3).fit(Parquet(tmp_path), "y")
    assert_same_fit(model, make_model(n_estimators=3).fit(frame[["x", "site"]], frame["y"]))
    subset_model = make_model(n_estimators=1).fit(Parquet(tmp_path, ["y", "site"]), "y")
    assert subset_model.feature_names_in_.tolist() == ["site"]


def test_parquet_rejects_mismatched_or_modified_files(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0], "y": [0.0, 1.0]})
    first, second = tmp_path / "a.parquet", tmp_path / "b.parquet"
    frame.to_parquet(first)
    frame.assign(z=1).to_parquet(second)
    for paths in ([first, second], [second, first]):
        with pytest.raises(ValueError, match=r"a\.parquet has no column 'z'"):
            Parquet(paths)
    files = Parquet(second)
    frame.assign(z="other").to_parquet(second)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        make_model(n_estimators=1).fit(files, "y")


_FRAME = pd.DataFrame({"x": [1.0, 2.0], "y": [0.0, 1.0]})


@pytest.mark.parametrize(
    ("batches", "y", "options", "message"),
    [
        ([_FRAME, _FRAME.assign(x=["a", "b"])], "y", {}, "'x' holds numbers in one partition"),
        ([_FRAME, _FRAME.assign(z=1)], "y", {}, "differ in their columns"),
        ([np.eye(2), np.ones((2, 3))], np.arange(4), {}, "differ in their columns"),
        ([_FRAME], "price", {}, "y is 'price', which is not a column of X"),
        ([_FRAME[["y"]]], "y", {}, "no column left"),
        ([_FRAME], [1, 2, 3], {}, "inconsistent numbers of samples"),
        ([(_FRAME, [1])], None, {}, "2 rows of X, but not of y"),
        ([(_FRAME, [1, 2]), _FRAME], None, {}, "must all be"),
        ([_FRAME[:0]], "y", {}, "no rows"),
        ([scipy.sparse.eye_array(2).tocsr()], [0, 1], {}, "sparse"),
        ([_FRAME], "y", {"intervals": True}, "intervals=True needs X in memory"),
        ([_FRAME], "y", {"device": "cuda"}, "needs X in memory"),
    ],
)
def test_fit_rejects_invalid_batches(batches, y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_model(n_estimators=1, **options).fit(Batches(batches), y)
