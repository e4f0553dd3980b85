"""The scale of the data, outliers and sample weights do not reduce accuracy."""

import math

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor

from briskboost.jit.math import exp, hash_with_key, log
from briskboost.losses import BinaryLogLoss, SquaredError
from tests.support.tables import (
    TASKS,
    assert_same_model,
    compute_raw_predictions,
    make_model,
    make_table,
)


def test_exp_and_log_match_the_standard_library():
    for x in np.random.default_rng(0).uniform(-700, 700, 2000):
        assert exp(x) == pytest.approx(math.exp(x), rel=1e-9, abs=0)
        assert log(math.exp(x)) == pytest.approx(x, abs=1e-8)
    assert 0 < exp(-math.inf) < 1e-300 and 1e300 < exp(math.inf) < math.inf


def test_keyed_hash_is_uniform_and_uncorrelated():
    rows = np.arange(100_000)
    draws = np.array([hash_with_key(hash_with_key(0, i), rows) for i in range(8)])
    assert np.abs(np.bincount((draws >> 28).ravel()) / 50_000 - 1).max() < 0.02
    assert np.abs(np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(9)).max() < 0.015


@pytest.mark.parametrize("loss", [SquaredError, BinaryLogLoss])
def test_derivatives_match_finite_differences(loss):
    for target in (0, 1):
        for raw in np.linspace(-6, 6, 25):
            low, middle, high = (loss.value(target, raw + step, 0) for step in (-0.01, 0, 0.01))
            expected = (high - low) / 0.02, (high - 2 * middle + low) / 1e-4
            assert loss.derivatives(target, raw, 0) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("n_rows", [800, 12_000])
@pytest.mark.parametrize(
    ("factor", "shift"), [(1e-60, 0), (1e-8, 0), (1e12, 0), (1e60, 0), (1, 1e9)]
)
def test_rescaling_the_target_rescales_the_predictions(factor, shift, n_rows):
    X, y = make_table(n_rows=n_rows)
    expected = make_model(n_estimators=20).fit(X, y).predict(X)
    scaled = make_model(n_estimators=20).fit(X, y * factor + shift).predict(X)
    np.testing.assert_allclose((scaled - shift) / factor, expected, atol=1e-5)


@pytest.mark.parametrize("factor", [1e-40, 1e300])
def test_feature_scale_does_not_change_predictions(factor):
    X, y = make_table()
    expected = make_model(n_estimators=20).fit(X, y).predict(X)
    assert np.array_equal(
        make_model(n_estimators=20).fit(X * factor, y).predict(X * factor), expected
    )


@pytest.mark.parametrize("n_rows", [2000, 30_000])
@pytest.mark.parametrize("outlier_field", ["target", "weight"])
def test_outliers_do_not_reduce_accuracy_on_other_rows(outlier_field, n_rows):
    X, y = make_table(n_rows=n_rows, n_unique_values=100)
    weights = np.ones(n_rows)
    X[:30, 0] = 9
    (y if outlier_field == "target" else weights)[:30] = 1e9
    parameters = {"learning_rate": 0.5, "max_leaf_nodes": 31, "min_samples_leaf": 20}
    model = make_model(n_estimators=100, l2_regularization=0, **parameters)
    reference = HistGradientBoostingRegressor(max_iter=100, early_stopping=False, **parameters)
    model.fit(X, y, weights if outlier_field == "weight" else None)
    # The reference model is fitted without the outliers.
    assert model.score(X[30:], y[30:]) > reference.fit(X[30:], y[30:]).score(X[30:], y[30:]) - 0.04


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("n_estimators", [10, None])
def test_zero_sample_weight_equals_row_removal(task, n_estimators):
    X, y = make_table(task)
    weights = np.random.default_rng(0).integers(3, size=len(y)).astype(float)
    has_weight = weights > 0
    with_zeros = make_model(task, n_estimators=n_estimators).fit(X, y, weights)
    deleted = make_model(task, n_estimators=n_estimators).fit(
        X[has_weight], y[has_weight], weights[has_weight]
    )
    assert_same_model(with_zeros, deleted)


@pytest.mark.parametrize("task", TASKS)
def test_integer_sample_weight_equals_row_repetition(task):
    X, y = make_table(task)
    repeats = np.random.default_rng(0).integers(1, 4, len(y))
    model = make_model(task, n_estimators=10, max_depth=3, min_samples_leaf=1)
    weighted = compute_raw_predictions(model.fit(X, y, repeats), X)
    repeated = compute_raw_predictions(model.fit(X.repeat(repeats, axis=0), y.repeat(repeats)), X)
    np.testing.assert_allclose(weighted, repeated, atol=1e-5)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("factor", [1e-6, 1e-60])
def test_tiny_uniform_sample_weight_equals_unweighted_fit(task, factor):
    X, y = make_table(task)
    model = make_model(task, n_estimators=10, max_depth=3)
    expected = compute_raw_predictions(model.fit(X, y), X)
    tiny = compute_raw_predictions(model.fit(X, y, np.full(len(y), factor)), X)
    np.testing.assert_allclose(tiny, expected, atol=1e-5)


@pytest.mark.parametrize("n_rows", [1, 2, 100])
def test_constant_target_is_predicted_exactly(n_rows):
    X = np.random.default_rng(0).random((n_rows, 3))
    model = make_model().fit(X, np.full(n_rows, 0.1))
    assert (model.predict(X) == 0.1).all() and not model.feature_importances_.any()


def test_constant_and_empty_columns_are_never_used():
    X, y = make_table()
    X[:, 1], X[:, 2] = 7, np.nan
    importances = make_model(n_estimators=20).fit(X, y).feature_importances_
    assert not importances[1:3].any() and importances.sum() == pytest.approx(1)


@pytest.mark.parametrize("step", ["newton", "gradient"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_separable_classes_stay_finite_without_regularization(step, n_classes):
    y = np.arange(90) % n_classes
    model = make_model(
        "binary", n_estimators=300, learning_rate=1.0, l2_regularization=0, step=step
    )
    probabilities = model.fit(y[:, None], y).predict_proba(y[:, None])
    assert probabilities[np.arange(90), y].min() > 0.999


def test_fit_raises_on_divergence():
    with pytest.raises(FloatingPointError, match="learning_rate"):
        make_model(n_estimators=500, learning_rate=50).fit(*make_table())
