"""Single rows and small batches match large batches bitwise, for every input type."""

import collections
import copy
import datetime
import decimal
import os
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import joblib
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.special
import xgboost
from sklearn.exceptions import NotFittedError

import briskboost
from briskboost import losses
from briskboost.data.columns import NumericColumn
from briskboost.data.dataframes import get_float_view
from briskboost.data.table import Table
from briskboost.estimators import base
from briskboost.features.derived import ArithmeticFeature, CrossFeature
from briskboost.features.row_encoder import RowEncoder
from briskboost.losses.links import logits_to_probabilities
from briskboost.model.ensemble import Ensemble, EnsembleBuilder
from briskboost.model.model import Model
from briskboost.utils.parallel import get_thread_count
from tests.predictor.test_batch import make_random_tree
from tests.support.frames import FRAME_FACTORIES, PARIS_TIME_ZONE, make_columns
from tests.support.tables import make_model, make_table


def make_small_model(task="regression", **parameters):
    return make_model(task, n_estimators=12, n_jobs=1, min_samples_leaf=3, **parameters)


def to_records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def make_edge_case_columns(seed):
    columns, y = make_columns(n_rows=300, seed=seed)
    rng = np.random.default_rng(seed)
    timestamps = [
        datetime.datetime(1969, 12, 31, 23, 59, 59, 5),
        datetime.datetime(2024, 2, 29, 1, 7),
    ]
    ambiguous = [
        datetime.datetime(2024, 10, 27, 2, 30, fold=fold, tzinfo=PARIS_TIME_ZONE) for fold in (0, 1)
    ]
    columns["moment"][:2], columns["zoned"][:2] = timestamps, ambiguous
    columns["float"][:4] = 0.0, float(np.float32(0.1)), 1e308, float("inf")
    columns["huge"] = (2**60 + rng.integers(5000, size=300)).tolist()
    columns["store"] = rng.integers(7 + seed, size=300).tolist()
    if seed:
        columns["many"][1] = "new"
    return columns, y


@pytest.fixture(scope="module")
def mixed_model():
    """Return a model with every type of column and derived feature, and unseen rows."""
    derived = [
        *(ArithmeticFeature([1, 0], operation, -2.5) for operation in "+*/"),
        ArithmeticFeature([10, 3], "+"),
        CrossFeature.from_columns([4, 5, 11]),
    ]
    learn_schema, (columns, y) = base.learn_schema, make_edge_case_columns(0)
    columns["few"] = [category if category != "一" else "é" for category in columns["few"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            base, "learn_schema", lambda *args: replace(learn_schema(*args), derived=derived)
        )
        model = make_small_model(categorical_features=["store"]).fit(pa.table(columns), y)
    return model, make_edge_case_columns(1)[0]


def compute_features(model, X):
    return model.model_.schema.transform(Table(X))[:, :]


def test_predict_row_of_dict_matches_table(mixed_model):
    model, columns = mixed_model
    row_encoder, rows, table = (
        RowEncoder(model.model_.schema),
        to_records(columns),
        pa.table(columns),
    )
    np.testing.assert_array_equal(
        [row_encoder.encode_mapping(row)[0] for row in rows], compute_features(model, table)
    )
    expected = model.predict(table).tolist()
    assert [model.predict_row(dict(reversed(row.items()), extra=[])) for row in rows] == expected
    assert [model.predict_row(list(row.values())) for row in rows] == expected
    frame = pd.DataFrame(columns)[:30].iloc[:, ::-1]
    assert [model.predict_row(row) for _, row in frame.iterrows()] == expected[:30]
    assert [model.predict_row(row) for row in frame.itertuples()] == expected[:30]
    assert model.predict_row(types.MappingProxyType(rows[0])) == expected[0]


@pytest.mark.parametrize("container", FRAME_FACTORIES)
def test_small_frame_matches_large_frame(mixed_model, container):
    model, columns = mixed_model
    frame, row_encoder = FRAME_FACTORIES[container](columns), RowEncoder(model.model_.schema)
    features, expected = compute_features(model, frame), model.predict(frame)
    for row_slice in (slice(0, 1), slice(1, 2), slice(2, 26), slice(95, 250)):
        np.testing.assert_array_equal(
            row_encoder.encode_frame(frame[row_slice]), features[row_slice]
        )
        assert np.array_equal(model.predict(frame[row_slice]), expected[row_slice])


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.table])
def test_small_frame_keeps_nanoseconds_and_ignores_extra_columns(container):
    ticks = np.arange(240) * 7
    frame = pd.DataFrame({"at": ticks.view("M8[ns]"), "for": ticks.view("m8[ns]"), "x": ticks % 3})
    model = make_small_model().fit(frame, ticks)
    expected = model.predict(frame)
    assert len(set(expected[::12])) > 3
    reordered = frame.iloc[::12, ::-1].reset_index(drop=True).assign(other=[[1]] * 20)
    assert np.array_equal(model.predict(container(reordered)), expected[::12])


def test_small_frame_accepts_dates_outside_datetime_range():
    days = (np.arange(240) * 25_000).astype("M8[D]")
    model = make_small_model().fit(pa.table({"day": days}), np.arange(240))
    for frame in (
        pa.table({"day": days}),
        pl.DataFrame({"day": days}),
        pd.DataFrame({"day": days}),
    ):
        assert np.array_equal(model.predict(frame[235:]), model.predict(frame)[235:])


@pytest.mark.parametrize(
    ("column", "uncommon", "common"),
    [
        ("few", b"a", "a"),
        ("few", np.str_("b"), "b"),
        ("few", pd.NA, None),
        ("float", np.float16(2.5), 2.5),
        ("float", pd.NaT, np.nan),
        ("store", decimal.Decimal(3), 3),
        ("store", np.float32(3), np.uint8(3)),
        ("moment", np.datetime64("2024-01-05T06"), pd.Timestamp("2024-01-05 06:00")),
        ("duration", datetime.time(0, 0, 3), pd.Timedelta(seconds=3)),
    ],
)
def test_uncommon_value_types_give_same_features(mixed_model, column, uncommon, common):
    predictor, row = mixed_model[0]._get_predictor(), to_records(mixed_model[1])[5]
    np.testing.assert_array_equal(
        *(predictor.encode_row(row | {column: value}) for value in (uncommon, common))
    )


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("float", "1.5"),
        ("float", [1.5]),
        ("float", np.array([1.5])),
        ("float", np.timedelta64(5, "s")),
        ("float", 1j),
        ("few", 3),
        ("store", "3"),
        ("moment", "2024-01-01"),
        ("moment", datetime.datetime(2024, 1, 1, tzinfo=PARIS_TIME_ZONE)),
        ("zoned", datetime.datetime(2024, 1, 1)),
        ("duration", 3.0),
    ],
)
def test_predict_row_type_error_names_column(mixed_model, column, value):
    model, columns = mixed_model
    with pytest.raises(TypeError, match=f"Column '{column}'"):
        model.predict_row(to_records(columns)[5] | {column: value})


def test_predict_row_rejects_malformed_rows(mixed_model):
    X, y = make_table()
    model = make_small_model().fit(X, y)
    for row in (X[0, :5], X[:1], X[:6, :1], [], 3.0, "text", None):
        with pytest.raises(ValueError, match="1-D array or list of 6 values"):
            model.predict_row(row)
    with pytest.raises(TypeError, match="without column names"):
        model.predict_row(dict(enumerate(X[0])))
    with pytest.raises(TypeError, match="Column 0 holds text"):
        model.predict_row(X[0].astype(str))
    for row in ({"float": 1.0}, {}):
        with pytest.raises(ValueError, match=r"lacks columns.*'integer'"):
            copy.deepcopy(mixed_model[0]).predict_row(row)  # The copy has predicted no row yet.
    row = to_records(mixed_model[1])[5]
    del row["integer"]
    with pytest.raises(ValueError, match=r"lacks columns.*'integer'"):
        mixed_model[0].predict_row(collections.defaultdict(int, row))
    with pytest.raises(NotFittedError):
        make_small_model().predict_row(X[0])


def test_on_unseen_raise_applies_to_single_rows():
    frame = pd.DataFrame({"a": [1.0, 2.0] * 20, "b": ["x", "y", None, "y"] * 10})
    model = make_small_model(on_unseen="raise").fit(frame, frame["a"])
    assert model.predict_row({"a": 1.0, "b": None}) == model.predict(frame)[2]
    for row, message in [({"a": None, "b": "x"}, "a null"), ({"a": 1.0, "b": "z"}, "category 'z'")]:
        with pytest.raises(ValueError, match=message):
            model.predict_row(row)
        with pytest.raises(ValueError, match=message):
            model.predict(pd.DataFrame([row]))
    array_model = make_small_model(on_unseen="raise").fit(frame[["a"]].to_numpy(), frame["a"])
    with pytest.raises(ValueError, match="a null"):
        array_model.predict_row(np.array([np.nan]))


def assign_random_trees(model, loss, **attributes):
    """Make `model` fitted without calling `fit`, which would compile kernels for each loss."""
    rng = np.random.default_rng(0)
    builder = EnsembleBuilder(Ensemble.from_baseline(rng.normal(size=loss.n_outputs)))
    for _ in range(9 * loss.n_outputs):
        tree = make_random_tree(rng, "random", 12)
        builder.add(tree, rng.normal(size=(len(tree.nodes), 1)))
    schema = make_small_model().fit(*make_table(n_rows=20)).model_.schema
    model.model_ = Model(model._task, schema, builder.build_ensemble(9), loss, **attributes)
    return model


@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize(
    ("estimator_type", "loss", "classes"),
    [
        ("Regressor", losses.SquaredError(), None),
        ("Regressor", losses.Poisson(), None),
        ("Regressor", losses.Gaussian(2.0), None),
        ("Regressor", losses.Quantile([0.1, 0.5, 0.9]), None),
        ("Classifier", losses.BinaryLogLoss(), ["no", "yes"]),
        ("Classifier", losses.MulticlassLogLoss(11), range(11)),
        ("Classifier", losses.SeveralTargets([losses.BinaryLogLoss()] * 2), range(2)),
        ("Ranker", losses.Pairwise(), None),
        ("Survival", losses.Weibull(0.5), None),
    ],
)
def test_single_row_matches_batch_for_every_estimator(estimator_type, loss, classes, has_offset):
    model = getattr(briskboost, f"GradientBoosting{estimator_type}")()
    assign_random_trees(model, loss, has_offset=has_offset, classes=np.array(classes))
    X = np.abs(make_table(n_rows=60, missing=0.1)[0]).astype(np.float32)
    offset = np.random.default_rng(0).normal(size=(60, 11) if loss.n_outputs == 11 else 60)

    def get_offset_kwargs(rows):
        return {"offset": offset[rows]} if has_offset else {}

    for name in ["predict", "predict_proba"] if estimator_type == "Classifier" else ["predict"]:
        predict, predict_row = getattr(model, name), getattr(model, f"{name}_row")
        expected = predict(X, **get_offset_kwargs(slice(None)))
        repeated = np.arange(20_000) % len(X)
        assert np.array_equal(
            predict(X[repeated], **get_offset_kwargs(repeated)), expected[repeated]
        )
        for table in (X, np.asfortranarray(X, np.float64), X.astype(">f8"), X.tolist()):
            actual = [predict_row(row, **get_offset_kwargs(i)) for i, row in enumerate(table)]
            assert np.array_equal(actual, expected)
            assert np.array_equal(
                predict(table[2:3], **get_offset_kwargs(slice(2, 3))), expected[2:3]
            )
            assert np.array_equal(
                predict(table[3:9], **get_offset_kwargs(slice(3, 9))), expected[3:9]
            )
        with pytest.raises(ValueError, match="offset"):
            predict_row(X[0], offset=None if has_offset else 1.0)
        with pytest.raises(ValueError, match="offset"):
            predict_row(X[0], offset=np.nan)
        staged = getattr(model, f"staged_{name}")
        stages = np.array(list(staged(X[repeated], **get_offset_kwargs(repeated))))
        assert len(stages) == 9 and np.array_equal(stages[-1], expected[repeated])
        for rows in (slice(2, 3), slice(3, 9), slice(0, 60), slice(0, 0)):
            if rows.stop or not has_offset:
                assert np.array_equal(
                    list(staged(X[rows], **get_offset_kwargs(rows))), stages[:, rows]
                )
    for rows in (slice(2, 3), slice(3, 9)):
        np.testing.assert_array_equal(model.apply(X[rows]), model.apply(X)[rows], strict=True)


def test_modifying_a_stage_does_not_affect_later_stages():
    X, y = make_table(n_rows=60)
    model, X = make_small_model().fit(X, y), X[np.arange(40_000) % 60]
    for stage in model.staged_predict(X):
        last, stage[:] = stage.copy(), 0
    assert np.array_equal(last, model.predict(X))


def test_small_sparse_batch_matches_dense():
    X, y = make_table(n_rows=100, missing=0.1)
    X[X < 0] = 0
    model, sparse = make_small_model().fit(X, y), scipy.sparse.csr_array(X)
    for method in (model.predict, model.apply, model.shap_values):
        assert np.array_equal(method(sparse[:9]), method(X)[:9])
    csr_arrays = sparse.data[:1].repeat(2) / 2, sparse.indices[:1].repeat(2), [0, 2]
    duplicated = scipy.sparse.csr_array(csr_arrays, shape=(1, X.shape[1]))
    assert np.array_equal(model.apply(duplicated), model.apply(duplicated.toarray()))
    for column in (-1, X.shape[1]):
        malformed = sparse[:2]
        malformed.indices[0] = column
        with pytest.raises(ValueError, match="ind"):
            model.predict(malformed)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, "Int64", "category"])
def test_copied_frame_features_match_table(dtype):
    frame = pd.DataFrame({"a": np.arange(50, dtype=np.float32) / 7, "b": np.arange(50) % 2})
    model, frame = make_small_model().fit(frame, frame["a"]), frame.astype({"b": dtype})
    row_encoder, expected = RowEncoder(model.model_.schema), compute_features(model, frame)
    np.testing.assert_array_equal(row_encoder.encode_frame(frame[:9]), expected[:9])
    if not isinstance(dtype, str):
        np.testing.assert_array_equal(row_encoder.encode_frame(frame), expected)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_copied_frame_rejects_dates_in_numeric_column(container):
    frame = pd.DataFrame({"a": np.arange(50.0), "b": np.arange(50.0)})
    model = make_small_model().fit(frame, frame["a"])
    with pytest.raises(TypeError, match="holds dates"):
        model.predict(container(frame.assign(b=np.arange(50).astype("M8[ms]"))))


def test_binary_probabilities_match_expit_at_extremes():
    logits = np.array([0, 1e-300, 0.3, 5, 40, 700, 1e300, np.inf])[:, None] * [1, -1]
    expected = scipy.special.expit(logits.reshape(-1, 1) * [-1, 1])
    np.testing.assert_allclose(logits_to_probabilities(logits.reshape(-1, 1)), expected, rtol=1e-15)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_frames_are_read_by_name_in_any_layout(dtype):
    X, y = make_table(n_rows=100, missing=0.1)
    frame = pd.DataFrame(X.astype(dtype), columns=list("abcdef"))
    model = make_small_model().fit(frame, y)
    expected = [model.predict_row(row) for row in X.astype(dtype)]
    fragmented = frame.assign(c=frame["c"].astype(float))
    assert np.shares_memory(get_float_view(frame), frame["f"])
    assert get_float_view(fragmented) is None
    for equivalent in (
        frame,
        fragmented,
        frame.iloc[:, ::-1].copy(),
        pl.from_pandas(frame),
        pa.table(frame),
    ):
        assert model.predict(equivalent).tolist() == expected
    assert model.predict(frame[::-2]).tolist() == expected[::-2]


def test_masked_values_are_missing_and_unnamed_arrays_warn():
    X, y = make_table(missing=0.2)
    model = make_small_model().fit(pd.DataFrame(X, columns=list("abcdef")), y)
    masked = np.ma.masked_array(np.nan_to_num(X), np.isnan(X))
    with pytest.warns(UserWarning, match="valid feature names"):
        expected = model.predict(X[:20])
    assert [model.predict_row(row) for row in masked[:20]] == expected.tolist()


@pytest.mark.parametrize("library", [xgboost.XGBRegressor, lightgbm.LGBMRegressor])
def test_imported_model_predict_row_matches_table(library):
    X, y = make_table(n_features=3, n_unique_values=8, missing=0.1)
    frame = pd.DataFrame({"a b": X[:, 0], "count": np.nan_to_num(2 * X[:, 1]).astype(int)})
    frame["kind"] = pd.Categorical(np.nan_to_num(2 * X[:, 2] + 4).astype(int) * 10)
    options = (
        {"enable_categorical": True, "missing": 0} if "XGB" in library.__name__ else {"verbose": -1}
    )
    model = briskboost.from_model(library(n_estimators=9, n_jobs=1, **options).fit(frame, y))
    expected = model.predict(frame)[:20]
    assert [model.predict_row(row) for row in frame[:20].to_dict("records")] == expected.tolist()
    assert np.array_equal(model.predict(frame[:20]), expected)
    recoded = frame[:2].astype({"count": "category"})
    for categorical_frame in (recoded, pa.table(recoded)):
        with pytest.raises(TypeError, match="no labels"):
            model.predict(categorical_frame)
    with pytest.raises(TypeError, match="would read codes"):
        model.predict_row(np.ones(3))


def test_object_columns_keep_numeric_precision():
    X, y = make_table(n_features=1)
    X = X.astype(np.float32)
    model = make_small_model().fit(X, y)
    assert np.array_equal(compute_features(model, X.astype(object)), X)
    assert np.array_equal(
        compute_features(model, pd.DataFrame(X.astype(float)).astype("category")), X
    )


@pytest.mark.parametrize(
    "values",
    [[3, 0, 3, 9], [True, False], [2.0, np.nan, 1.0], [np.nan], [0.5, 1], [-1, 2], [np.inf]],
)
def test_numeric_column_converts_to_equal_categories(values):
    labels = NumericColumn(np.array(values)).to_categorical()
    assert labels.categories == sorted({value for value in values if value == value})
    np.testing.assert_array_equal(np.array([*labels.categories, np.nan])[labels.codes], values)


def test_predictor_cache_is_reset_by_refit_and_not_copied():
    X, y = make_table(n_rows=8000)
    model = make_small_model(warm_start=True).fit(X, y)
    pickled = pickle.dumps(model)
    before = model.predict(X), model.predict_row(X[0])
    assert pickle.dumps(model) == pickled
    copies = [copy.copy(model), copy.deepcopy(model), pickle.loads(pickled)]
    for refit in ({"n_estimators": 20}, {"warm_start": False, "max_depth": 2}):
        model.set_params(**refit).fit(X, y)
        assert model.predict_row(X[0]) == model.predict(X)[0] != before[1]
    for restored in copies:
        assert (restored.predict(X).tolist(), restored.predict_row(X[0])) == (
            before[0].tolist(),
            before[1],
        )


def test_model_is_thread_safe_from_first_call():
    X, y = make_table(n_rows=8000)
    model = make_small_model().fit(X, y)
    expected = copy.deepcopy(model).predict(X)

    def check_predictions(start):
        rows = [model.predict_row(row) for row in X[start::40]]
        return rows == expected[start::40].tolist() and np.array_equal(model.predict(X), expected)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check_predictions, range(16)))


def test_thread_count_caches_cpu_count(monkeypatch):
    calls = []
    monkeypatch.setattr(joblib, "cpu_count", lambda: calls.append(1) or 5)
    assert {get_thread_count(9) for _ in range(1000)} == {5}
    assert len(calls) < 100


@pytest.mark.subprocess
@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_forked_process_predicts_with_generic_cpu_and_read_only_cache(mixed_model, tmp_path):
    model, columns = mixed_model
    columns = {name: values * 30 for name, values in columns.items()}
    model.save(tmp_path / "model")
    (tmp_path / "rows").write_bytes(pickle.dumps((columns, model.predict(pa.table(columns)))))
    script = """
import os, pickle, numba.core.caching, numpy as np
def raise_read_only(self):
    raise OSError("read-only")
numba.core.caching._CacheLocator.ensure_cache_path = raise_read_only
import briskboost
model, (columns, expected) = briskboost.load("model"), pickle.load(open("rows", "rb"))
X = np.array(list(columns.values()), object).T
def check_predictions():
    return (model.predict(X) == expected).all() and model.predict_row(X[0]) == expected[0]
assert check_predictions()
assert "briskboost.predictor.vectorized.kernels" in __import__("sys").modules
if os.fork() == 0:
    os._exit(0 if check_predictions() else 1)
assert os.wait()[1] == 0
"""
    cache = tmp_path / "cache"
    environment = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(cache),
    }
    command = [sys.executable, "-W", "ignore", "-c", script]
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment, check=True, timeout=300)
    assert not cache.exists()


def test_polars_date_outside_datetime_range_matches_table():
    days = pl.Series([*range(300), 2**30], dtype=pl.Int32)
    X = pl.DataFrame({"day": days.cast(pl.Date)})
    model = make_small_model().fit(X[:300], np.arange(300.0))
    assert model.predict(X[300:]) == model.predict(X)[300]
