"""Every type of X that `fit` accepts gives equal results on every prediction path."""

import collections
import datetime
import enum
import sqlite3
import uuid
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from sklearn.metrics import r2_score

import briskboost
from briskboost import GradientBoostingRegressor

ROW_COUNT = 450  # Above every threshold between the small-batch and the table readers.
BRT = datetime.timezone(datetime.timedelta(hours=-3), "BRT")
Color = enum.Enum("Color", "RED GREEN BLUE GRAY")
TEXT = ["a", "", "ü", "a text longer than twelve bytes"]
DAYS = pd.date_range("1969-12-29", periods=4, freq="29h")
LARGE = [2**60 + step for step in range(4)]
DECIMALS = [Decimal(text) for text in ("0.10", "1.00", "2.50", "-3.25")]

ARROW_VALUES = [
    *(pa.array([0, 1, 2, 100], name) for name in ("int8", "uint16", "int64", "uint64")),
    *(pa.array(np.array([0.1, 1, 2.5, -3], name)) for name in ("f2", "f4", "f8")),
    *(pa.array(TEXT, name) for name in ("string", "large_string", "string_view")),
    *(pa.array(TEXT, name) for name in ("binary", "large_binary", "binary_view")),
    *(pa.array([-1, 0, 1, 40], "int32").cast("date32").cast(name) for name in ("date32", "date64")),
    *(pa.array(DAYS).cast(pa.timestamp(unit)) for unit in ("s", "ns")),
    *(pa.array(DAYS).cast(pa.timestamp("ms", zone)) for zone in ("Asia/Tokyo", "-03:00")),
    *(pa.array([0, 1, 2, 3], pa.duration(unit)) for unit in ("s", "ns")),
    pa.array([0, 1, 2, 3], pa.time32("s")),
    pa.array([0, 1500, 2500, 3500], pa.time64("ns")),
    pa.array([True, False, True, False]),
    pa.array(DECIMALS, pa.decimal128(5, 2)),
    pa.array(DECIMALS, pa.decimal32(5, 2)),
    pa.array(LARGE),
    pa.array([0, *LARGE[1:]]),
    pa.array([-1, 0, *LARGE[2:]]),
    pa.array([0, 2**64 - 3, 2**64 - 2, 2**64 - 1], "uint64"),
]
PANDAS_VALUES = [
    pd.array(TEXT, "string[python]"),
    pd.array(TEXT, "str"),
    pd.array(LARGE, "Int64"),
    pd.array([0.1, 1, 2.5, -3], "Float32"),
    pd.array([True, False, True, False], "boolean"),
    pd.arrays.SparseArray([0.0, 1, 2, 3]),
    DAYS.tz_localize(BRT).array,
    DAYS.tz_localize("Europe/Paris").array,
    *(
        pd.Categorical.from_codes(range(4), pd.Index(list(values), tupleize_cols=False))
        for values in (
            pd.interval_range(0, 4),
            pd.interval_range(0.0, 2.0, 4),
            pd.interval_range(DAYS[0], periods=4),
            pd.period_range("2020-01", periods=4, freq="M"),
            DAYS,
            DAYS.tz_localize(BRT),
            pd.to_timedelta([0, 1, 2, 3], "ns"),
            DECIMALS,
            LARGE,
            [0.1, 1, 2.5, -3],
            [(0, "a"), (0, "b"), (1, "a"), (1, "b")],
            [uuid.UUID(int=number) for number in range(4)],
            Color,
        )
    ),
]


def make_model(**parameters):
    return GradientBoostingRegressor(n_estimators=3, learning_rate=1.0, n_jobs=1, **parameters)


def draw_indices(seed, has_nulls):
    """Return indices into four values, with -1 for null, a float column, and a target."""
    random = np.random.default_rng(seed)
    indices, noise = random.integers(-has_nulls, 4, ROW_COUNT), random.normal(size=ROW_COUNT)
    return indices, noise, 10.0 * (indices % 2) + 3 * (indices < 0) + noise


def iterate_rows(X):
    if isinstance(X, pd.DataFrame):
        return ({name: X[name].iloc[i] for name in X} for i in range(len(X)))
    if isinstance(X, pl.DataFrame):
        return X.to_arrow().to_pylist()  # Unlike `iter_rows`, this keeps nanoseconds.
    return X.to_pylist() if isinstance(X, pa.Table | pa.RecordBatch) else X


def check_prediction_paths(X, y, path):
    model = make_model().fit(X, y)
    expected = model.predict(X)
    assert model.score(X, y) == r2_score(y, expected) > 0.9
    assert make_model(scoring="r2", n_iter_no_change=2).fit(X, y).validation_score_[-1] > 0.8
    model.save(path / "model.brisk")
    loaded = briskboost.load(path / "model.brisk")
    for row_count in (0, 1, 10, 30, 300, ROW_COUNT):
        assert_array_equal(loaded.predict(X[:row_count]), expected[:row_count])
    assert_array_equal([loaded.predict_row(row) for row in iterate_rows(X[:20])], expected[:20])
    return expected


@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize("index_type", [None, "int8", "uint32"])
@pytest.mark.parametrize("values", ARROW_VALUES, ids=lambda values: str(values.type))
def test_arrow_types_agree_on_all_paths(values, index_type, has_nulls, tmp_path):
    indices, noise, y = draw_indices(0, has_nulls)
    if index_type:
        codes = pa.array(indices.clip(0), index_type, mask=indices < 0)
        column = pa.DictionaryArray.from_arrays(codes, values)
    else:
        null = pa.nulls(1, values.type)
        column = pa.concat_arrays([values[i : i + 1] if i >= 0 else null for i in indices])
    table = pa.table({"value": pa.chunked_array([column[:7], column[7:]]), "noise": noise})
    expected = check_prediction_paths(table, y, tmp_path)
    batch = pa.record_batch({"value": column, "noise": noise})
    for X in (batch, table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert_array_equal(check_prediction_paths(X, y, tmp_path), expected)
    if not index_type:
        assert_array_equal(check_prediction_paths(pl.from_arrow(table), y, tmp_path), expected)


@pytest.mark.parametrize("has_nulls", [False, True])
@pytest.mark.parametrize("values", PANDAS_VALUES, ids=lambda values: f"{values.dtype}-{values[1]}")
def test_pandas_types_agree_on_all_paths(values, has_nulls, tmp_path):
    indices, noise, y = draw_indices(1, has_nulls)
    X = pd.DataFrame({"value": values.take(indices, allow_fill=True), "noise": noise})
    check_prediction_paths(X, y, tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        *(np.arange(4).astype(name) for name in ("u1", ">i4", "f2", "g", "M8[D]", "m8[ns]")),
        np.array(TEXT),
        np.array(TEXT, object),
        np.array([b"a", b"b", b"c", b"d"]),
        np.array([0, *LARGE[1:]]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_numpy_types_agree_on_all_paths(values, tmp_path):
    indices, noise, y = draw_indices(2, has_nulls=False)
    records = np.rec.fromarrays([values[indices], noise], names="value,noise")
    expected = check_prediction_paths(records, y, tmp_path)
    assert_array_equal(check_prediction_paths(np.asarray(records), y, tmp_path), expected)
    rows = [[value, float(other)] for value, other in zip(values[indices], noise, strict=True)]
    assert_array_equal(check_prediction_paths(rows, y, tmp_path), expected)
    check_prediction_paths(values[indices, None], y, tmp_path)
    indices, _, y = draw_indices(2, has_nulls=True)
    check_prediction_paths(np.ma.array(values[indices], mask=indices < 0)[:, None], y, tmp_path)


@pytest.mark.parametrize("container", [scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_sparse_types_agree_on_all_paths(container, tmp_path):
    indices, noise, y = draw_indices(2, has_nulls=True)
    check_prediction_paths(container(np.column_stack([indices, noise])), y, tmp_path)


@pytest.mark.parametrize("encode", [lambda a: a.cast("string_view"), pa.compute.run_end_encode])
def test_arrow_layouts_without_take_kernel_are_split(encode):
    indices, _, y = draw_indices(2, has_nulls=False)
    reference_table = pa.table({"value": np.array(TEXT)[indices]})
    X, expected = (
        pa.table({"value": encode(reference_table["value"])}),
        make_model().fit(reference_table, y),
    )
    model = make_model().fit(briskboost.Batches([X[:50], X[50:]]), y)
    assert_array_equal(model.predict(X), expected.predict(reference_table))
    search = briskboost.BoostingSearchCV(make_model(), {"max_depth": [2, 3]}, cv=2)
    assert search.fit(X.to_reader(), y).best_score_ > 0.9


class ArrowStream:
    def __init__(self, frame):
        self._reader = pa.table(frame).to_reader()

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


def query_rows(frame):
    connection = sqlite3.connect(":memory:")
    frame.to_sql("data", connection, index=False)
    connection.row_factory = sqlite3.Row
    rows = connection.execute("select * from data").fetchall()
    connection.close()
    return rows


ROW_CONTAINERS = {
    "recarray": lambda frame: frame.to_records(index=False),
    "struct_array": lambda frame: pa.record_batch(frame).to_struct_array(),
    "namedtuples": lambda frame: list(frame.itertuples(index=False)),
    "series": lambda frame: [row for _, row in frame.iterrows()],
    "dicts": lambda frame: frame.to_dict("records"),
    "sqlite_rows": query_rows,
}
NAMED_CONTAINERS = ROW_CONTAINERS | {
    "record_batch": pa.record_batch,
    "reader": lambda frame: pa.table(frame).to_reader(),
    "stream": ArrowStream,
}


def make_frame():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 2)), columns=["a", "b"])
    return X, 3 * X["a"] - X["b"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", NAMED_CONTAINERS)
def test_named_containers_are_matched_by_name(name):
    convert, (X, y) = NAMED_CONTAINERS[name], make_frame()
    options = {"n_iter_no_change": 2, "scoring": "r2", "random_state": 0}
    expected = make_model(**options).fit(X, y).predict(X)
    model = make_model(**options).fit(convert(X), y)
    assert list(model.feature_names_in_) == ["a", "b"]
    for row_count in (1, 5, ROW_COUNT):
        assert_array_equal(model.predict(convert(X[["b", "a"]][:row_count])), expected[:row_count])
    assert_array_equal(model.shap_values(convert(X[["b", "a"]])), model.shap_values(X)[:, ::-1])
    if name in ROW_CONTAINERS:
        assert model.predict_row(convert(X[["b", "a"]])[0]) == expected[0]
    with pytest.raises(ValueError, match=r"lacks columns.*'a'"):
        model.predict(convert(X.rename(columns={"a": "c"})))


@pytest.mark.parametrize("name", ["recarray", "record_batch", "dicts", "stream"])
def test_batches_read_named_containers(name):
    X, y = make_frame()
    parts = (NAMED_CONTAINERS[name](X.assign(y=y)[rows]) for rows in (slice(99), slice(99, None)))
    model = make_model().fit(briskboost.Batches(parts), "y")
    assert_array_equal(model.predict(X), make_model().fit(X, y).predict(X))


def test_rows_with_different_names_are_rejected():
    first, second = collections.namedtuple("A", "a b"), collections.namedtuple("B", "a c")
    with pytest.raises(ValueError, match=r"Row 1 of X has columns \['a', 'c'\]"):
        make_model().fit([first(0, 1), second(1, 0)], [0, 1])


@pytest.mark.parametrize("dtype", [pa.null(), pa.list_(pa.int8()), pa.string_view(), pa.date32()])
def test_empty_table_may_have_any_column_type(dtype):
    X, y = make_frame()
    model = make_model().fit(X.assign(b=np.where(X["b"] > 0, "p", "q")), y)
    table = pa.Table.from_batches([], pa.schema({"a": dtype, "b": dtype}))
    for empty in (table, table.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(table), []):
        assert model.predict(empty).shape == (0,)
        assert model.apply(empty).shape == (0, 3)
        assert model.shap_values(empty).shape == (0, 2)
        assert [stage.shape for stage in model.staged_predict(empty)] == [(0,)] * 3


UTC_INTERVALS = pd.interval_range(pd.Timestamp("2020", tz="UTC"), periods=4)
EQUAL_CATEGORIES = [
    (pd.interval_range(-2, 2), pd.interval_range(-2.0, 2.0)),
    (pd.interval_range(0, 4 * 10**16, 4), pd.interval_range(0.0, 4e16, 4)),
    (UTC_INTERVALS, UTC_INTERVALS.astype("interval[datetime64[ns, Asia/Tokyo], right]")),
    ([(i, "1.0") for i in range(4)], [(np.float64(i), "1.0") for i in range(4)]),
    ([frozenset([i, 8 + i]) for i in range(4)], [frozenset([8.0 + i, i]) for i in range(4)]),
    (DECIMALS, [value.normalize() for value in DECIMALS]),
    (DAYS.tz_localize("UTC"), DAYS.tz_localize("UTC").tz_convert(BRT).as_unit("ns")),
]


def make_categorical_frame(indices, categories):
    categories = pd.Index(list(categories), tupleize_cols=False)
    return pd.DataFrame({"value": pd.Categorical.from_codes(indices, categories)})


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("pair", EQUAL_CATEGORIES)
def test_equal_categories_match(pair, order):
    indices, _, y = draw_indices(3, has_nulls=True)
    X, other = (make_categorical_frame(indices, categories) for categories in pair[::order])
    assert list(pair[0]) == list(pair[1])
    model = make_model(on_unseen="raise").fit(X, y)
    expected = model.predict(X)
    assert_array_equal(model.predict(other), expected)
    assert_array_equal(model.predict(other.astype(object)), expected)
    assert_array_equal([model.predict_row(other.iloc[i]) for i in range(10)], expected[:10])


def test_interval_categories_keep_their_text_and_merge_across_batches():
    indices, _, y = draw_indices(3, has_nulls=False)
    integers, floats = (
        make_categorical_frame(indices, categories) for categories in EQUAL_CATEGORIES[0]
    )
    model = make_model(on_unseen="raise").fit(briskboost.Batches([floats[:99], integers[99:]]), y)
    assert_array_equal(
        model.predict(floats.astype(str)), make_model().fit(floats, y).predict(floats)
    )
    for unequal in (pd.Interval(0, 1, "left"), pd.Interval(0, 1.5)):
        with pytest.raises(ValueError, match="not seen"):
            model.predict_row({"value": unequal})


def test_period_column_must_be_declared_categorical():
    indices, _, y = draw_indices(3, has_nulls=False)
    X = pd.DataFrame({"month": pd.period_range("2020-01", periods=4, freq="M")[indices]})
    with pytest.raises(TypeError, match="'month' holds Period objects"):
        make_model().fit(X, y)
    assert make_model(categorical_features=["month"]).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("name", ["BRT", "CET", "UTC"])
@pytest.mark.parametrize("dtype", [None, object])
def test_named_fixed_offset_is_read_as_its_offset(name, dtype):
    times = pd.Series(pd.date_range("1969-06-01", periods=ROW_COUNT, freq="31h", tz="-03:00"))
    named = times.dt.tz_convert(datetime.timezone(datetime.timedelta(hours=-3), name))
    X, y = pd.DataFrame({"time": named.astype(dtype or named.dtype)}), times.dt.hour
    expected = make_model().fit(times.to_frame("time"), y).predict(X)
    assert_array_equal(make_model().fit(X, y).predict(X), expected)


def test_dates_before_1970_do_not_need_fromtimestamp(monkeypatch):
    class WindowsDatetime(datetime.datetime):
        @classmethod
        def fromtimestamp(cls, timestamp, tz=None):
            raise OSError(22, "Invalid argument")

    times = pd.date_range("1950", periods=ROW_COUNT, freq="31h", tz="America/New_York")
    module = type(datetime)("datetime")
    vars(module).update(vars(datetime), datetime=WindowsDatetime)
    monkeypatch.setattr("briskboost.data.dates.datetime", module)
    X = pd.DataFrame({"time": times})
    assert make_model().fit(X, times.hour).score(X, times.hour) > 0.99


@pytest.mark.parametrize("suffix", ["", "_val"])
@pytest.mark.parametrize("name", ["y", "sample_weight", "offset"])
def test_fit_warns_on_permuted_index(name, suffix):
    X, y = make_frame()
    arguments = {"X": X, "y": y, "sample_weight": y.abs(), "offset": y / 2}
    arguments |= {f"{key}_val": value for key, value in arguments.items()}
    arguments[name + suffix] = arguments[name + suffix].sort_values()
    with pytest.warns(UserWarning, match=f"index of {name}{suffix} is .* index of X{suffix},"):
        make_model().fit(**arguments)


def test_other_methods_warn_on_permuted_index():
    X, y = make_frame()
    model = make_model().fit(X, y, offset=y / 2)
    with pytest.warns(UserWarning, match="index of offset"):
        model.predict(X, offset=y[::-1])
    with pytest.warns(UserWarning, match="index of y"):
        model.score(X, y[::-1], offset=y)
    with pytest.warns(UserWarning, match="index of groups is .* index of y"):
        make_model(n_iter_no_change=2).fit(X.to_numpy(), y, groups=(y // 1)[::-1])


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(np.arange(ROW_COUNT) // 3),
        pd.Index([None, "a", 1.5] * 149 + [0, 1, 2]),
        pd.MultiIndex.from_product([range(45), list("abcdefghij")]),
        pd.date_range("2020", periods=ROW_COUNT, tz="UTC"),
        pd.CategoricalIndex(np.arange(ROW_COUNT) // 3),
    ],
)
def test_only_a_permuted_index_warns(index):
    X, y = (data.set_axis(index) for data in make_frame())
    with pytest.warns(UserWarning, match="permutation"):
        make_model().fit(X, y.iloc[::-1])
    with warnings.catch_warnings(action="error"):
        make_model().fit(X, y)
        make_model().fit(X, y.reset_index(drop=True))
