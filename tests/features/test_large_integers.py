"""Integers beyond 2^53 stay distinct, whatever other values their column has."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import briskboost
import briskboost.plot
from briskboost.data.integers import choose_mapping, invert_piecewise, map_piecewise

STEPS = range(8)
VALUE_SETS = {
    "zero": [0, *(2**60 + step for step in STEPS)],
    "negative": [0, *(-(2**60) + step for step in STEPS)],
    "large_outlier_below": [2**55, *(2**62 + step for step in STEPS)],
    "both_sides": [1 - 2**63, -999, -1, 0, *(2**60 + step for step in STEPS), 2**63 - 1],
    "adjacent_sentinels": [*STEPS, 2**63 - 2, 2**63 - 1],
    "clusters": [base + step for base in (-(2**61), -4, 2**60 - 4, 2**62) for step in STEPS],
    "at_2_53": [0, *(2**53 - 3 + step for step in STEPS)],
}


def make_model():
    return briskboost.GradientBoostingRegressor(
        n_estimators=20, learning_rate=1.0, min_samples_leaf=1, n_jobs=1
    )


def make_data(values, row_count=600):
    """The target alternates between adjacent values. Index -1 is a null."""
    indices = np.random.default_rng(0).integers(-1, len(values), row_count)
    column = pd.array([*values, None], "Int64")[indices]
    return pd.DataFrame({"id": column}), np.where(indices < 0, 2.0, indices % 2)


@pytest.mark.parametrize("name", VALUE_SETS)
def test_values_stay_distinct_in_tables_and_rows(name, tmp_path):
    X, y = make_data(VALUE_SETS[name])
    make_model().fit(X, y).save(tmp_path / "model.brisk")
    model = briskboost.load(tmp_path / "model.brisk")
    expected = model.predict(X)
    assert_allclose(expected, y, atol=0.1)
    assert_array_equal([model.predict_row([value]) for value in X["id"].array], expected)


@pytest.mark.parametrize("row_count", [600, 20_000])
@pytest.mark.parametrize("name", VALUE_SETS)
def test_partitions_give_the_same_encoder(name, row_count):
    X, y = make_data(VALUE_SETS[name], row_count)
    order = X["id"].rank(na_option="top").argsort()
    X, y = X.iloc[order], y[order]
    parts = (X[start : start + row_count // 6] for start in range(0, row_count, row_count // 6))
    model, expected = make_model().fit(briskboost.Batches(parts), y), make_model().fit(X, y)
    assert model.model_.schema.encoders == expected.model_.schema.encoders
    assert_array_equal(model.predict(X), expected.predict(X))


@pytest.mark.parametrize("name", VALUE_SETS)
def test_onnx_keeps_values_distinct(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X, y = make_data(VALUE_SETS[name])
    model = make_model().fit(X, y)
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {"id": X["id"].to_numpy(np.int64, na_value=-(2**63))})
    assert_allclose(actual, model.predict(X), atol=1e-5)


def test_tree_plot_shows_thresholds_as_column_values():
    pytest.importorskip("matplotlib")
    X = pd.DataFrame({"id": [-1, 0, 2**60, 2**60 + 1] * 50})
    model = make_model().fit(X, X["id"] > 2**60)
    labels = [text.get_text() for text in briskboost.plot.tree(model).texts]
    assert any(f"≤ {2**60}" in label for label in labels)


def test_large_sentinel_leaves_small_integers_unmapped():
    assert choose_mapping([np.array([*STEPS, 2**63 - 1])]) == (0.0, [])


def test_piecewise_map_is_monotonic_and_invertible():
    values = np.array(VALUE_SETS["clusters"])
    _, starts = choose_mapping([values])
    features = map_piecewise(values, starts)
    assert [invert_piecewise(feature, starts) for feature in features] == values.tolist()
    unseen = np.random.default_rng(0).integers(-(2**63), 2**63, 10_000)
    assert (np.diff(map_piecewise(np.sort(np.append(unseen, values)), starts)) >= 0).all()
