"""Results do not depend on the container of X, and columns are matched correctly."""

import copy
import datetime
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from briskboost.data import dates
from briskboost.data.table import Table
from tests.support.frames import FRAME_FACTORIES, make_columns
from tests.support.tables import (
    TASKS,
    assert_same_model,
    compute_raw_predictions,
    make_model,
    make_table,
)

LIBRARIES = [pd.DataFrame, pl.DataFrame, pa.table]


def make_exact_model(**parameters):
    """Return a one-round model whose leaves predict the mean target of their rows."""
    defaults = {"learning_rate": 1.0, "l2_regularization": 0, "min_samples_leaf": 1}
    return make_model(n_estimators=1, **defaults | parameters)


def make_read_only(X):
    X = X.copy()
    X.setflags(write=False)
    return X


def make_noncanonical_csr(X):
    """Store each entry, zeros included, as two halves in descending column order."""
    n_rows, n_columns = X.shape
    values = np.tile(X[:, ::-1] / 2, 2).ravel()
    indices = np.tile(np.arange(n_columns)[::-1], 2 * n_rows)
    return scipy.sparse.csr_matrix((values, indices, np.arange(n_rows + 1) * 2 * n_columns))


def to_column_dict(X):
    return {f"x{i}": column.copy() for i, column in enumerate(X.T)}


NUMERIC_CONTAINERS = [
    np.asfortranarray,
    make_read_only,
    lambda X: X.repeat(2, axis=1)[:, ::2],
    lambda X: X[::-1].copy()[::-1],
    lambda X: X.astype(np.float32),
    lambda X: X.astype(">f8"),
    lambda X: X.astype(object),
    lambda X: np.ma.array(np.where(np.isnan(X), 7, X), mask=np.isnan(X)),
    np.ndarray.tolist,
    scipy.sparse.csr_array,
    scipy.sparse.csc_matrix,
    scipy.sparse.coo_array,
    make_noncanonical_csr,
    *(lambda X, library=library: library(to_column_dict(X)) for library in LIBRARIES),
]


@pytest.mark.filterwarnings("ignore:X .* feature names")
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    arrays(
        np.float64,
        st.tuples(st.integers(1, 40), st.integers(1, 4)),
        elements=st.sampled_from([0, 0, 1, -2.5, 3, 1e6, np.nan, np.inf, -np.inf]),
        fill=st.nothing(),
    )
)
def test_fit_numeric_data_is_container_independent(X):
    y = np.random.default_rng(0).standard_normal(len(X))
    expected = make_exact_model().fit(X, y)
    for convert in NUMERIC_CONTAINERS:
        model = make_exact_model().fit(convert(X), y)
        assert np.array_equal(model.predict(X), expected.predict(X))
        assert np.array_equal(expected.predict(convert(X)), expected.predict(X))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("container", FRAME_FACTORIES)
def test_fit_mixed_columns_is_container_independent(container, task):
    columns, y = make_columns(task)
    frame, reference = FRAME_FACTORIES[container](columns), pa.table(columns)
    before = copy.deepcopy(frame)
    expected = make_model(task, n_estimators=8).fit(reference, y)
    model = make_model(task, n_estimators=8).fit(frame, y)
    assert_same_model(model, expected)
    assert np.array_equal(
        compute_raw_predictions(expected, frame), compute_raw_predictions(model, reference)
    )
    assert model.feature_names_in_.tolist() == list(columns)
    assert model.feature_importances_.shape == (len(columns),) and model.feature_importances_.all()
    assert model.predict(frame[:0]).shape == (0,)
    assert frame.equals(before)


def test_fit_accepts_object_rows_and_string_arrays():
    columns, y = make_columns()
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    expected = make_model(n_estimators=5).fit(pa.table(columns), y)
    assert_same_model(make_model(n_estimators=5).fit(rows, y), expected)
    assert_same_model(make_model(n_estimators=5).fit(np.array(rows), y), expected)
    for dtype in ("U", "S", "T"):
        X = np.array([["a"], ["b"], ["c"]], dtype)
        predicted = make_exact_model().fit(X, [1, 5, 2]).predict([["c"], ["b"]])
        np.testing.assert_allclose(predicted, [2, 5], atol=1e-6)


@pytest.mark.parametrize("dtype", [float, int])
def test_fit_does_not_modify_noncanonical_sparse_matrix(dtype):
    X, y = make_table(n_rows=100)
    matrix, before = make_noncanonical_csr(9 * X), make_noncanonical_csr(9 * X)
    matrix.data = before.data.astype(dtype)
    before.data = matrix.data.copy()
    make_model(n_estimators=2).fit(matrix, y).predict(matrix)
    for part in ("data", "indices", "indptr"):
        assert np.array_equal(getattr(matrix, part), getattr(before, part))


def test_x_val_accepts_different_container_than_x():
    X, y = make_table(n_features=30)
    X[np.abs(X) < 1.9] = 0
    containers = [np.array, scipy.sparse.csr_array, pd.DataFrame]
    scores = [
        make_model(n_estimators=3)
        .fit(convert_train(X), y, X_val=convert_validation(X), y_val=-y)
        .validation_score_
        for convert_train in containers
        for convert_validation in containers
    ]
    np.testing.assert_allclose(scores, scores[:1] * 9)


def test_fit_rejects_sparse_matrix_with_invalid_indices_or_categories():
    X, y = make_table(n_rows=100)
    matrix = scipy.sparse.csr_array(X)
    with pytest.raises(TypeError, match="sparse"):
        make_model(categorical_features=[0]).fit(matrix, y)
    matrix.indices[-1] = 10**6
    with pytest.raises(ValueError, match="indices"):
        make_model().fit(matrix, y)


@pytest.mark.parametrize("null", [None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT", "s")])
@pytest.mark.parametrize("value", [1.5, "a", datetime.date(2020, 1, 1), datetime.time(3)])
def test_fit_treats_all_null_types_as_missing(null, value):
    model = make_exact_model().fit(np.array([[value], [null]], object), [0, 1])
    assert model.predict([[None], [value]]).round(6).tolist() == [1, 0]


@pytest.mark.parametrize("library", LIBRARIES)
def test_predict_matches_columns_by_name(library):
    columns, y = make_columns()
    model = make_model(n_estimators=5).fit(library(columns), y)
    expected = model.predict(library(columns))
    shuffled = {"extra": [[1]] * len(y)} | dict(reversed(columns.items()))
    assert np.array_equal(model.predict(library(shuffled)), expected)
    with pytest.raises(ValueError, match=r"lacks.*'few'"):
        model.predict(library({name: columns[name] for name in columns if name != "few"}))
    for name, replacement, message in [
        ("float", "few", "text, but it held numbers"),
        ("few", "integer", "numbers, but it held text"),
        ("moment", "zoned", "dates with a time zone, but it held dates without"),
        ("duration", "float", "numbers, but it held durations"),
    ]:
        with pytest.raises(TypeError, match=f"'{name}' holds {message}"):
            model.predict(library(columns | {name: columns[replacement]}))


def test_predict_matches_integer_column_names():
    X, y = make_table()
    model = make_model(n_estimators=5).fit(pd.DataFrame(X), y)
    assert np.array_equal(model.predict(pd.DataFrame(X).iloc[:, ::-1]), model.predict(X))
    assert not hasattr(model, "feature_names_in_")


def test_predict_warns_when_matching_columns_by_index():
    X, y = make_table()
    with pytest.warns(UserWarning, match="fitted with feature names"):
        make_model(n_estimators=1).fit(pl.DataFrame(to_column_dict(X)), y).predict(X)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        make_model(n_estimators=1).fit(X, y).predict(pl.DataFrame(to_column_dict(X)))


def test_column_conversion_error_names_the_column():
    model = make_exact_model().fit(pd.DataFrame({"age": [1, 2]}), [0, 1])
    for duplicated in (
        pd.DataFrame([[1, 2]], columns=["age"] * 2),
        pa.table([[1], [2]], ["age"] * 2),
    ):
        with pytest.raises(ValueError, match="'age'"):
            model.predict(duplicated)
    with pytest.raises(TypeError, match=r"'age'.*1\.5 and '\?'"):
        model.fit(pd.DataFrame({"age": [1.5, "?"]}), [0, 1])
    with pytest.raises(TypeError, match="collect"):
        model.predict(pl.LazyFrame({"age": [1]}))
    for library in LIBRARIES:
        with pytest.raises(TypeError, match="'age'"):
            model.fit(library({"age": [[1], [2]]}), [0, 1])


@pytest.mark.parametrize("library", LIBRARIES)
def test_all_null_column_accepts_any_dtype(library):
    columns, y = make_columns()
    model = make_model(n_estimators=5).fit(library(columns), y)
    first, *others = (
        model.predict(library({name: [null] for name in columns})) for null in (None, np.nan)
    )
    assert np.isfinite(first).all() and np.array_equal([first], others)
    model.fit(library(columns | {"few": [None] * len(y)}), y)
    assert model.feature_importances_[list(columns).index("few")] == 0
    assert model.score(library(columns), y) > 0


@pytest.mark.parametrize("low", [20180131, 2**53 - 1, 2**62 + 5, -(2**63), 20180131.0, 1e-320])
@pytest.mark.parametrize("library", [None, *LIBRARIES])
def test_fit_separates_adjacent_values(low, library):
    values = np.array([low, low + 1 if abs(low) > 1 else 2 * low])
    X = library({"x": values}) if library else values[:, None]
    assert make_exact_model().fit(X, [0, 1]).predict(X).round(6).tolist() == [0, 1]


def test_nullable_integers_keep_full_precision():
    values = [2**62, 2**62 + 1, None]
    for X in (pl.DataFrame({"x": values}), pa.table({"x": values})):
        assert make_exact_model().fit(X, [0, 1, 2]).predict(X).round(6).tolist() == [0, 1, 2]
    X = pd.DataFrame({"x": pd.array(values, "Int64")})
    assert make_exact_model().fit(X, [0, 1, 2]).predict(X).round(6).tolist() == [0, 1, 2]


def test_infinities_are_ordered_and_not_missing():
    X = pl.DataFrame({"x": [-np.inf, 0, 1, np.inf, None]})
    assert make_exact_model().fit(X, range(5)).predict(X).round(6).tolist() == [0, 1, 2, 3, 4]
    assert make_exact_model().fit(X[1:3], [1, 2]).predict(X[:4]).round(6).tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("zone", [None, "UTC", "-03:30", "Europe/Paris", "Australia/Lord_Howe"])
def test_compute_calendar_parts_matches_pandas(zone):
    instants = np.random.default_rng(0).integers(-(10**9), 2 * 10**9, 5000).astype("M8[s]")
    local = pd.DatetimeIndex(instants, tz="UTC").tz_convert(zone)
    expected = local.month, local.day, local.day_of_week, local.hour + local.minute / 60
    np.testing.assert_allclose(dates.compute_calendar_parts(instants, zone), expected, atol=1 / 60)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", datetime.timezone(datetime.timedelta(hours=9))])
def test_calendar_features_use_training_time_zone(zone):
    timestamps = pd.date_range("2020", periods=3000, freq="5h", tz=zone)
    weekend = timestamps.day_of_week >= 5
    model = make_model("binary", n_estimators=20).fit(timestamps[:2000].to_frame(), weekend[:2000])
    later = timestamps[2000:].tz_convert("America/Lima").as_unit("ns")
    assert np.array_equal(model.predict(later.to_frame()), weekend[2000:])


def test_fit_accepts_min_and_max_nanosecond_timestamps():
    X = pd.DataFrame({"x": [pd.Timestamp.min, pd.Timestamp.max, pd.NaT]})
    assert make_exact_model().fit(X, range(3)).predict(X).round(6).tolist() == [0, 1, 2]


def test_fit_does_not_copy_dataframe_to_float64():
    X = np.random.default_rng(0).integers(100, size=(200_000, 60), dtype=np.int8)
    frame, model = pd.DataFrame(X), make_model(n_estimators=2, n_jobs=1)
    model.fit(frame, X[:, 0])  # Compile the kernels before measuring.
    tracemalloc.start()
    model.fit(frame, X[:, 0]).predict(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.size * 8 * 0.6


@pytest.mark.subprocess
def test_fit_on_lists_imports_no_dataframe_library():
    script = (
        "import sys, sklearn.base\n"
        "libraries = {'pandas', 'polars', 'pyarrow'} - set(sys.modules)\n"
        "import briskboost\n"
        "X = [[1.0, 'a'], [2.0, 'b']]\n"
        "briskboost.GradientBoostingRegressor(n_estimators=1).fit(X, [0, 1]).predict(X)\n"
        "assert not libraries & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_float_dataframe_is_not_copied_and_matched_by_name(monkeypatch):
    X, y = make_table()
    frame = pd.DataFrame(X, columns=list("abcdef"))
    with monkeypatch.context() as patch:
        patch.setattr(Table, "read_columns", lambda *_: pytest.fail("read_columns was called."))
        model = make_model(n_estimators=3).fit(frame, y)
    assert_same_model(model, make_model(n_estimators=3).fit(X, y))
    reordered = pd.DataFrame(X[:, ::-1], columns=list("fedcba"))
    np.testing.assert_array_equal(model.predict(reordered), model.predict(frame))
    model.set_params(warm_start=True, n_estimators=5)
    assert_same_model(copy.deepcopy(model).fit(reordered, y), model.fit(frame, y))


@pytest.mark.parametrize("n_rows", [1000, 1001])
@pytest.mark.parametrize("has_arrow", [False, True])
def test_dataframe_readers_produce_identical_models(n_rows, has_arrow, monkeypatch):
    random = np.random.default_rng(0)
    small, large = (
        [None if code == 0 else f"category {code}" for code in random.integers(n, size=n_rows)]
        for n in (5, 60)
    )
    nullable = [None if code == 0 else code for code in random.integers(9, size=n_rows).tolist()]
    columns = {
        "small": small,
        "large": large,
        "nullable": nullable,
        "integer": random.integers(9, size=n_rows),
    }
    y = random.random(n_rows)
    expected = make_model(n_estimators=2).fit(pd.DataFrame(columns, dtype=object), y)
    dtypes = {"small": pl.Enum([f"category {code}" for code in range(9)]), "large": pl.Categorical}
    frames = [pl.DataFrame(columns), pl.DataFrame(columns).cast(dtypes)]
    if has_arrow:
        frames += [pd.DataFrame(columns), pd.DataFrame(columns).convert_dtypes(), pa.table(columns)]
    else:
        monkeypatch.setattr("narwhals.stable.v2.dependencies.get_pyarrow", lambda: None)
    for frame in frames:
        assert_same_model(make_model(n_estimators=2).fit(frame, y), expected)


def test_dict_input_error_suggests_dataframe():
    columns, y = {"a": [1.0, 2.0, 3.0]}, [1, 2, 3]
    with pytest.raises(TypeError, match="dataframe"):
        make_exact_model().fit(columns, y)
    with pytest.raises(TypeError, match=r"dataframe.*predict_row"):
        make_exact_model().fit(pd.DataFrame(columns), y).predict({"a": 1.0})
    assert Table(scipy.sparse.dok_array((3, 2))).shape == (3, 2)
