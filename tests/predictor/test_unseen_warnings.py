"""Warnings for batches whose nulls or unseen categories are unlike those of the training rows."""

import pickle
import queue
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from distributed import Client

import briskboost
from briskboost import Batches, GradientBoostingRegressor, UnseenDataWarning
from briskboost.cli.main import main
from briskboost.serialization import container as model_container
from briskboost.serialization import model_file

pytestmark = pytest.mark.filterwarnings("error::briskboost.UnseenDataWarning")
CONTAINERS = {
    "pandas": lambda frame: frame,
    "reordered": lambda frame: frame[frame.columns[::-1]],
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=1),
    "batches": lambda frame: Batches([frame]),
}


def make_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    plan, city = rng.integers(4, size=row_count), rng.integers(50, size=row_count)
    day, income = rng.integers(300, size=row_count), rng.normal(size=row_count)
    X = pd.DataFrame(
        {
            "unused": 1.0,
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "plan": [f"plan {code}" for code in plan],
            "city": [f"city {code}" for code in city],
            "income": income,
        }
    )
    return X, plan + city / 10 + day / 100 + income


def fit_model(X, y, **parameters):
    return GradientBoostingRegressor(n_estimators=10, n_jobs=1, **parameters).fit(X, y)


def record_warnings(predict, X):
    with warnings.catch_warnings(record=True, action="always") as caught:
        np.asarray(predict(X))
    return [str(warning.message) for warning in caught if warning.category is UnseenDataWarning]


@pytest.fixture(scope="module")
def model():
    return fit_model(*make_data(2000))


@pytest.mark.parametrize("row_count", [10, 24, 150, 3000])
@pytest.mark.parametrize("container", CONTAINERS)
def test_warning_names_each_affected_column(model, container, row_count):
    X, convert = make_data(row_count, seed=1)[0], CONTAINERS[container]
    assert not record_warnings(model.predict, convert(X))
    X = X.assign(plan=X["plan"].str.upper(), city=X["city"].str.upper())
    X = X.assign(unused=np.nan, income=np.nan, date=pd.NaT)
    assert [text.split(",")[0] for text in record_warnings(model.predict, convert(X))] == [
        "Column 'date' has mostly nulls",
        "Column 'plan' has mostly unseen categories",
        "Column 'city' has mostly unseen categories",
        "Column 'income' has mostly nulls",
    ]


@pytest.mark.parametrize("row_count", [20, 3000])
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, scipy.sparse.csr_array])
def test_matrix_warning_names_column_index(convert, row_count):
    X = np.random.default_rng(0).normal(size=(3000, 3))
    model = fit_model(convert(X), X[:, 1])
    assert not record_warnings(model.predict, convert(X[:row_count]))
    X[np.arange(3000) % 5 > 0, 1] = np.nan
    for method in (model.predict, model.apply, model.shap_values):
        (message,) = record_warnings(method, convert(X[:row_count]))
        assert message.startswith("Column 1 has mostly nulls, against 0%")


def test_nulls_and_unseen_categories_count_together(model):
    X = make_data(900)[0].assign(plan=["plan 1", "other", None] * 300)
    (message,) = record_warnings(model.predict, X)
    assert "'plan' has mostly nulls or unseen categories" in message


@pytest.mark.parametrize("period", [3, 4, 8, 10])
def test_periodic_nulls_do_not_alias_with_sample(model, period):
    X = make_data(1024 * period)[0]
    X.loc[::period, "income"] = np.nan
    assert not record_warnings(model.predict, X)


@pytest.mark.parametrize("null_rate", [0.2, 0.45, 0.55, 0.95])
def test_training_distribution_never_warns(null_rate):
    X, y = make_data(5000)
    X[["plan", "income"]] = X[["plan", "income"]].mask(
        np.random.default_rng(1).random((5000, 2)) < null_rate
    )
    model = fit_model(X[:2000], y[:2000])
    for row_count in (10, 15, 40, 1000):
        for start in range(2000, 5000, row_count):
            assert not record_warnings(model.predict, X[start : start + row_count])


@pytest.mark.parametrize("id_count", [700, 1500, 3000, 20_000])
def test_id_column_warns_only_of_nulls(id_count):
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(4000) < 0.1, 0, rng.integers(id_count, size=4000))
    X = pd.DataFrame({"id": ids.astype(str)})
    model = fit_model(X[:2000], ids[:2000] == 0)
    assert model.feature_importances_[0] == 1
    assert not record_warnings(model.predict, X[2000:])
    assert len(record_warnings(model.predict, X[2000:].assign(id=None))) == 1


def test_mostly_null_column_warns_only_of_unseen_categories():
    X, y = make_data(2000)
    model = fit_model(X.assign(plan=X["plan"].where(y > np.quantile(y, 0.7))), y)
    assert not record_warnings(model.predict, X.assign(plan=None))
    assert len(record_warnings(model.predict, X.assign(plan="N/A"))) == 1


def test_rates_survive_save_and_pickle_and_are_optional(model, tmp_path):
    X, path = make_data(50)[0].assign(income=np.nan), tmp_path / "model.brisk"
    model.save(path)
    for restored in (briskboost.load(path), pickle.loads(pickle.dumps(model))):
        assert len(record_warnings(restored.predict, X)) == 1
    content = model_file.encode_model(model.model_, model.get_params())
    del content["attributes"]["_column_rates"]
    model_container.write_container(path, content, model_file.RECORDS)
    assert not record_warnings(briskboost.load(path).predict, X)


def test_streamed_fit_records_same_rates():
    X, y = make_data(3000)
    X.loc[:500, "income"], X.loc[:300, "city"] = np.nan, np.arange(301).astype(str)
    expected = fit_model(X, y).model_.column_rates
    actual = fit_model(Batches([X[:700], X[700:]]), y).model_.column_rates
    np.testing.assert_equal(vars(actual), vars(expected))
    assert expected.null_rates.max() == pytest.approx(1 / 6, abs=0.01)
    assert expected.unseen_rates.max() == 301 / 3000


def test_intervals_warn_once_and_not_during_fit():
    X, y = make_data(1000)
    model = GradientBoostingRegressor(effort="fast", intervals=True, n_jobs=1)
    model.fit(X, y, groups=X["city"])
    assert len(record_warnings(model.predict_interval, X.assign(income=np.nan))) == 1


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("plan", "other", "unseen categories"),
        ("city", "other", "unseen categories"),
        ("city", None, "nulls"),
        ("unused", np.nan, "nulls"),
        ("date", pd.NaT, "nulls"),
    ],
)
def test_on_unseen_warn_reports_single_value(model, column, value, expected):
    X, y = make_data(2000)
    X.loc[1234, "income"] = np.nan
    strict = fit_model(X, y, on_unseen="warn")
    assert not record_warnings(strict.predict, X)
    X.loc[1, column] = value
    messages = [f"Column {column!r} has {expected} that were not in the training rows."]
    for batch in (X, X[:2], X[1:2]):
        assert record_warnings(strict.predict, batch) == messages
        assert not record_warnings(model.predict, batch)
    for row in (X.iloc[1], X.iloc[1].to_dict(), X.iloc[1].tolist()):
        assert record_warnings(strict.predict_row, row) == messages


def test_on_unseen_warn_checks_float_rows_and_validation_data():
    X = np.random.default_rng(0).normal(size=(100, 2))
    model, row = fit_model(X, X[:, 0], on_unseen="warn"), np.array([0, np.nan])
    for _ in range(2):  # The second call could take the single-row fast path.
        assert len(record_warnings(model.predict_row, row)) == 1
    with pytest.warns(UnseenDataWarning, match="Column 1 has nulls"):
        model.fit(X, X[:, 0], X_val=row[None], y_val=[0])


def test_worker_forwards_warning_to_client(model):
    X = dd.from_pandas(make_data(100)[0].assign(income=np.nan), npartitions=2)
    options = {"processes": False, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    events = queue.SimpleQueue()
    with Client(n_workers=1, threads_per_worker=1, protocol="tcp://", **options) as client:
        client.subscribe_topic("warn", events.put)
        with pytest.warns(UnseenDataWarning, match="'income'"):
            model.predict(X).compute()
        assert "'income'" in pickle.loads(events.get(timeout=60)[1]["message"])


def test_cli_predict_prints_warning(model, tmp_path, capsys):
    X = make_data(100)[0]
    X.loc[10:, "income"] = np.nan
    X.to_csv(tmp_path / "data.csv", index=False)
    model.save(tmp_path / "model.brisk")
    assert main(["predict", str(tmp_path / "model.brisk"), str(tmp_path / "data.csv")]) == 0
    assert "Warning: Column 'income' has mostly nulls" in capsys.readouterr().err
