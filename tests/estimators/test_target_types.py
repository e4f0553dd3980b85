"""Every `y` that `fit` accepts works with `predict`, `predict_row`, `score` and `save`."""

import json
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client
from sklearn.metrics import accuracy_score, r2_score

import briskboost
from briskboost import GradientBoostingClassifier as Classifier
from briskboost import GradientBoostingRanker as Ranker
from briskboost import GradientBoostingRegressor as Regressor
from briskboost import GradientBoostingSurvival as Survival
from briskboost import losses

ROW_COUNT = 120
X = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 3)), columns=list("abc"))
QUERIES = np.arange(ROW_COUNT) // 10
TARGETS = {
    "count": lambda signal: np.round(np.exp(signal)).astype(np.int64) + 1,
    "positive": np.exp,
    "positive_2d": lambda signal: np.exp(np.c_[signal, -signal]),
    "bool": lambda signal: signal > 0,
    "int": lambda signal: np.digitize(signal, [-0.5, 0.5]),
    "float": lambda signal: 2.0 * (signal > 0) - 1,
    "text": lambda signal: np.array(["low", "mid", "high"])[np.digitize(signal, [-0.5, 0.5])],
    "multilabel": lambda signal: np.c_[signal > 0, signal > 1],
    "censored": lambda signal: np.c_[np.exp(signal), QUERIES > 2],
}
CASES = [
    *((Regressor, loss, target) for loss in Regressor._losses for target in ("count", "positive")),
    (Regressor, "squared_error", "bool"),
    (Regressor, "poisson", "positive_2d"),
    (Regressor, losses.Quantile(0.9), "positive"),
    (Regressor, losses.Quantile([0.1, 0.5, 0.9]), "positive"),
    *((Classifier, None, target) for target in ("bool", "int", "float", "text", "multilabel")),
    (Classifier, "exponential", "bool"),
    *((Ranker, loss, "int") for loss in Ranker._losses),
    *((Survival, loss, "censored") for loss in Survival._losses),
]
parametrize_cases = pytest.mark.parametrize(("estimator_class", "loss", "target"), CASES, ids=str)


def make_target(target, seed):
    return TARGETS[target](X["a"].to_numpy() + np.random.default_rng(seed).normal(0, 0.3, len(X)))


def generate_containers(y):
    """Yield the values of `y` in each container and dtype."""
    yield from (y.tolist(), tuple(y.tolist()), y.astype(object), np.ma.masked_array(y))
    pandas = pd.Series(y) if y.ndim == 1 else pd.DataFrame(y).add_prefix("y")
    yield from (pandas, pandas.astype(object), pandas.astype("category"), pl.from_pandas(pandas))
    yield pandas.astype({"b": "boolean", "i": "Int64", "f": "Float64", "U": "string"}[y.dtype.kind])
    yield pandas.astype(pd.ArrowDtype(pa.from_numpy_dtype(y.dtype)))
    yield from (da.from_array(y, 50), dd.from_pandas(pandas, npartitions=2))
    if y.ndim == 2:
        yield pa.table(pandas)
        return
    yield from (pa.array(y), pa.chunked_array([y[:50], y[50:]]), pa.array(y).dictionary_encode())
    yield from (np.fromiter(y, object), pd.Index(y), pd.Categorical(y), y[:, None])
    yield from (pandas.to_frame("y"), pl.DataFrame({"y": y}), pa.table({"y": y}))
    if y.dtype.kind == "U":
        yield y.astype(np.dtypes.StringDType())
        yield from (pl.Series(y, dtype=pl.Categorical), pl.Series(y, dtype=pl.Enum(np.unique(y))))
        yield pa.array(y.tolist(), pa.string_view())
    elif y.dtype.kind == "f":
        yield from (y.astype(np.longdouble), y.astype(">f8"))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@parametrize_cases
def test_every_target_container_gives_same_results(estimator_class, loss, target, tmp_path):
    y = make_target(target, seed=CASES.index((estimator_class, loss, target)))
    arguments = {"groups": QUERIES} if estimator_class is Ranker else {}
    model = estimator_class(loss=loss, n_estimators=3, n_jobs=1).fit(X, y, **arguments)
    predictions, score = model.predict(X).tolist(), model.score(X, y, **arguments)
    containers = list(generate_containers(y))
    if target == "positive":
        containers.append([Decimal(value) for value in y])
    if target == "censored":
        containers.append(np.rec.fromarrays([y[:, 1] > 0, y[:, 0]]))
    for container in containers:
        model.fit(X, container, **arguments).save(tmp_path / "model.brisk")
        for fitted in (model, briskboost.load(tmp_path / "model.brisk")):
            assert fitted.predict(X).tolist() == predictions
            assert fitted.score(X, container, **arguments) == pytest.approx(score, rel=1e-12)
            for row in (X.iloc[0].to_dict(), X.to_numpy()[0]):
                actual = fitted.predict_row(row)
                assert type(actual) is type(predictions[0])
                assert json.dumps(actual) == json.dumps(predictions[0])


@parametrize_cases
def test_score_of_partitioned_table_matches_in_memory(estimator_class, loss, target, tmp_path):
    y, rng = make_target(target, seed=0), np.random.default_rng(1)
    arguments = {"y": y, "sample_weight": 1.0 + QUERIES % 3}
    if target not in ("int", "text"):
        arguments["offset"] = rng.normal(0, 0.1, ROW_COUNT)
    if estimator_class is Ranker:
        arguments["groups"] = QUERIES
    model = estimator_class(loss=loss, n_estimators=3, n_jobs=1).fit(X, **arguments)
    expected = model.score(X, **arguments)
    columns = {name: values for name, values in arguments.items() if values.ndim == 1}
    names, frame = arguments | {name: name for name in columns}, X.assign(**columns)
    frame.to_parquet(tmp_path / "data.parquet")
    lazy_frame = dd.from_pandas(frame, npartitions=3)
    for table in (
        lazy_frame,
        briskboost.Parquet(tmp_path / "data.parquet"),
        briskboost.Batches([frame[:7], frame[7:]]),
    ):
        assert model.score(table, **arguments) == model.score(table, **names) == expected
    series = arguments | {name: lazy_frame[name] for name in columns}
    assert model.score(lazy_frame, **series) == expected
    lazy_arguments = {name: da.from_array(values, 70) for name, values in arguments.items()}
    model.fit(X.to_numpy(), **arguments)
    assert model.score(da.from_array(X.to_numpy(), (50, 2)), **lazy_arguments) == expected


def test_score_keeps_shuffled_rows_aligned_on_cluster():
    frame = X.assign(y=make_target("text", seed=0))
    lazy_frame = dd.from_pandas(frame, npartitions=6).shuffle("b")
    options = {"processes": False, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    model = Classifier(n_estimators=3, n_jobs=1).fit(X, frame["y"])
    with Client(n_workers=2, threads_per_worker=1, protocol="tcp://", **options):
        assert model.score(lazy_frame, "y") == model.score(X, frame["y"])
        assert model.score(lazy_frame[list(X)], lazy_frame["y"]) == model.score(X, frame["y"])
    with pytest.raises(ValueError, match="y is 'label', which is not a column of X"):
        model.score(lazy_frame, "label")


@pytest.mark.parametrize("target", ["bool", "text", "multilabel", "positive", "positive_2d"])
def test_score_matches_scikit_learn_metric(target):
    is_regression = target.startswith("positive")
    estimator_class, metric = (
        (Regressor, r2_score) if is_regression else (Classifier, accuracy_score)
    )
    model = estimator_class(n_estimators=9, n_jobs=1).fit(X, make_target(target, seed=0))
    y, weights = make_target(target, seed=1), QUERIES % 3
    if target == "text":
        y[:30] = "new"
    expected = metric(y, model.predict(X), sample_weight=weights)
    assert model.score(X, y, weights) == pytest.approx(expected)


def test_score_rejects_labels_of_another_type():
    y = make_target("int", seed=0)
    with pytest.raises(ValueError, match="type differs"):
        Classifier(n_estimators=1, n_jobs=1).fit(X, y).score(X, y.astype(str))


@pytest.mark.parametrize(
    ("estimator_class", "target", "scoring"),
    [(Classifier, "bool", "f1"), (Classifier, "int", "accuracy"), (Regressor, "positive", "r2")],
)
def test_scoring_accepts_object_dtype_target(estimator_class, target, scoring):
    model = estimator_class(n_estimators=3, n_iter_no_change=3, scoring=scoring, n_jobs=1)
    y = make_target(target, seed=0)
    expected = model.fit(X, y).validation_score_
    np.testing.assert_array_equal(model.fit(X, y.astype(object)).validation_score_, expected)


@parametrize_cases
def test_shap_values_sum_to_documented_raw_score(estimator_class, loss, target):
    arguments = {"groups": QUERIES} if estimator_class is Ranker else {}
    model = estimator_class(loss=loss, n_estimators=3, n_jobs=1)
    model.fit(X, make_target(target, seed=0), **arguments)
    total = model.expected_value_ + model.shap_values(X).sum(axis=1)
    expected = getattr(model, "decision_function", model.predict)(X)
    if estimator_class is Survival or loss in ("poisson", "gamma", "tweedie"):
        expected = np.log(expected)
    elif loss == "gaussian":
        expected = np.c_[expected, np.log(model.predict(X, return_std=True)[1])]
    elif isinstance(loss, losses.Quantile) and total.ndim == 2:
        total.sort(axis=1)
    np.testing.assert_allclose(total, expected, atol=1e-9)
