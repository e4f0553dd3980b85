"""Categories are matched by value, and target statistics do not leak a row's own target."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, mean_squared_error

from briskboost.features.target_encoding import N_FOLDS, PRIOR_ROWS, TargetEncodingFolds
from tests.support.frames import make_columns
from tests.support.tables import (
    TASKS,
    assert_same_model,
    compute_raw_predictions,
    make_model,
    make_table,
)

EXACT = {"n_estimators": 1, "learning_rate": 1.0, "l2_regularization": 0, "min_samples_leaf": 1}


def compute_loss(model, X, y):
    if hasattr(model, "classes_"):
        return log_loss(y, model.predict_proba(X))
    return mean_squared_error(y, model.predict(X))


def make_categorical_data(n_categories, n_rows, seed=0):
    random = np.random.default_rng(seed)
    codes = random.integers(n_categories, size=n_rows)
    return (
        pl.DataFrame({"x": codes.astype(str)}),
        codes,
        random.standard_normal(n_categories)[codes],
    )


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text(), min_size=3, max_size=3, unique=True), st.permutations(range(3)))
def test_categories_are_matched_by_value_not_code(categories, order):
    X = pd.DataFrame({"x": pd.Categorical(categories * 4, [categories[i] for i in order])})
    model = make_model(**EXACT).fit(X, [3.0, -1.0, 8.0] * 4)
    for library in (pd.DataFrame, pl.DataFrame, pa.table):
        np.testing.assert_allclose(
            model.predict(library({"x": categories[::-1]})), [8, -1, 3], 1e-6
        )


def test_native_split_separates_any_category_subset():
    X, _, effects = make_categorical_data(12, 600)
    model = make_model(max_depth=1, **EXACT).fit(X, 1.0 * (effects > 0))
    np.testing.assert_allclose(model.predict(X), effects > 0, atol=1e-6)


@pytest.mark.parametrize(
    "categorical_features", [["x"], [0], [True], np.array(["x"]), pd.Index(["x"])]
)
def test_equal_integer_and_float_are_one_category(categorical_features):
    model = make_model(
        categorical_features=categorical_features, max_depth=1, on_unseen="raise", **EXACT
    )
    model.fit(pd.DataFrame({"x": [1, 2, 3]}), [0, 1, 0])
    for values in ([2.0, 3.0], np.uint8([2, 3]), pd.Categorical([2.0, 3.0], [3.0, 2.0])):
        assert model.predict(pd.DataFrame({"x": values})).round(6).tolist() == [1, 0]


def test_fit_accepts_float_and_interval_categories():
    X = np.array([[1.5], [2.0], [3.0], [np.nan]])
    model = make_model(categorical_features=[0], max_depth=1, **EXACT).fit(X, [0, 1, 0, 1])
    assert model.predict(X).round(6).tolist() == [0, 1, 0, 1]
    cut = pd.DataFrame({"x": pd.cut(X[:, 0], 3)})
    assert make_model(**EXACT).fit(cut, range(4)).score(cut[2:], [2, 3]) == pytest.approx(1)


@pytest.mark.parametrize("categorical_features", [["y"], [1], [-1], [True, False], [0.0], "x"])
def test_invalid_categorical_features_raises(categorical_features):
    with pytest.raises(ValueError, match="categorical_features"):
        make_model(categorical_features=categorical_features).fit(
            pd.DataFrame({"x": [1, 2]}), [0, 1]
        )


@pytest.mark.parametrize("majority", ["a", "b"])
def test_unseen_category_and_null_follow_majority_branch(majority):
    X = pl.DataFrame({"x": ["a", "b"] * 10 + [majority] * 20})
    model = make_model(**EXACT).fit(X, 1.0 * (X["x"] == "a").to_numpy())
    assert len(set(model.predict(pl.DataFrame({"x": [majority, "new", None]})))) == 1


def test_target_encoding_predicts_mean_for_unseen_category():
    X, _, y = make_categorical_data(300, 6000)
    predicted = make_model(n_estimators=50).fit(X, y).predict(pl.DataFrame({"x": ["new", None]}))
    assert predicted[0] == predicted[1] == pytest.approx(y.mean(), abs=0.2)


@pytest.mark.parametrize("n_categories", [3, 300])
def test_on_unseen_raise_rejects_unseen_categories_and_nulls(n_categories):
    X, codes, y = make_categorical_data(n_categories, 3000)
    X = X.with_columns(number=codes, nullable=np.where(codes, codes, np.nan))
    model = make_model(n_estimators=2, on_unseen="raise").fit(X, y)
    assert model.predict(X).shape == y.shape
    for change, message in [
        ({"x": pl.lit("new")}, "'x' has the category 'new'"),
        ({"x": None}, "'x' has a null"),
        ({"number": np.nan}, "'number' has a null"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(X.with_columns(**change))


@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_array])
def test_on_unseen_raise_rejects_nulls_in_numeric_matrix(convert):
    X = np.array([[np.nan, 0], [1, 2]])
    model = make_model(n_estimators=1, on_unseen="raise").fit(convert(X), [0, 1])
    assert len(model.predict(convert(X))) == 2
    with pytest.raises(ValueError, match="Column 1 has a null"):
        model.predict(convert(X[:, ::-1]))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("n_estimators", [40, None])
def test_unique_id_column_does_not_increase_loss(task, n_estimators):
    X, y = make_table(task, 3000)
    without_ids = pl.DataFrame(X)
    with_ids = without_ids.with_columns(id=np.arange(len(y)).astype(str))
    model = make_model(task, n_estimators=n_estimators)
    loss_without_ids, loss_with_ids = (
        compute_loss(model.fit(X[:2000], y[:2000]), X[2000:], y[2000:])
        for X in (without_ids, with_ids)
    )
    assert model.feature_importances_[-1] == 0
    # The automatic fit samples features, and an extra column changes its random draws.
    assert loss_with_ids < (1.01 if n_estimators else 1.05) * loss_without_ids


@pytest.mark.parametrize("n_categories", [100, 2000])
def test_target_encoding_does_not_leak_on_noise(n_categories):
    X, _, _ = make_categorical_data(n_categories, 8000)
    y = np.random.default_rng(1).standard_normal(len(X))
    model = make_model().fit(X[:6000], y[:6000])
    assert model.validation_score_.min() > 0.85
    assert compute_loss(model, X[6000:], y[6000:]) < 1.01 * y[6000:].var()


@pytest.mark.parametrize("n_classes", [None, 2, 3, 20])
def test_target_encoding_learns_high_cardinality_column(n_classes):
    X, codes, y = make_categorical_data(400, 10_000)
    if n_classes:
        y = codes % n_classes
    model = make_model("binary" if n_classes else "regression", n_estimators=30)
    assert model.fit(X[:8000], y[:8000]).score(X[8000:], y[8000:]) > 0.95


def test_target_encoding_is_robust_to_outliers():
    X, _, y = make_categorical_data(200, 6000)
    X, y = X.with_columns(flag=np.arange(6000) < 30), np.where(np.arange(6000) < 30, 1e9, y)
    model = make_model(n_estimators=60, learning_rate=0.5, l2_regularization=0)
    assert model.fit(X[:5000], y[:5000]).score(X[5000:], y[5000:]) > 0.85


def test_fit_supports_one_million_categories():
    ids = np.arange(1_100_000) % 1_000_000
    X, y = pl.DataFrame({"id": ids}).cast(pl.String), 1.0 * (ids < 100_000)
    model = make_model(**EXACT).fit(X, y)
    assert model.predict(pl.DataFrame({"id": ["7", "new"]})).round(3).tolist() == [1, 0]


def test_compute_statistics_matches_brute_force():
    random = np.random.default_rng(0)
    codes, targets = random.integers(7, size=60), random.random((60, 2))
    weights = random.uniform(0.5, 3, 60)
    folds = TargetEncodingFolds.from_targets(targets, weights, seed=0)
    statistics = folds.compute_statistics(codes, 8)
    code_statistics, row_statistics = (
        statistics[:, N_FOLDS],
        statistics[:, folds.fold_indices, codes],
    )
    weights /= np.median(weights)
    deviations = targets - np.average(targets, axis=0, weights=weights)

    def compute_shrunk_mean(rows):
        return weights[rows] @ deviations[rows] / (weights[rows].sum() + PRIOR_ROWS)

    assert len(set(folds.fold_indices)) == N_FOLDS and not code_statistics[:, 7].any()
    for row, code in enumerate(codes):
        in_category = codes == code
        np.testing.assert_allclose(
            code_statistics[:, code], [in_category.sum(), *compute_shrunk_mean(in_category)], 1e-6
        )
        out_of_fold = in_category & (folds.fold_indices != folds.fold_indices[row])
        np.testing.assert_allclose(
            row_statistics[:, row], [in_category.sum() - 1, *compute_shrunk_mean(out_of_fold)], 1e-6
        )


@pytest.mark.parametrize("task", TASKS)
def test_validation_rows_are_scored_as_new_rows(task):
    columns, y = make_columns(task)
    X = pl.DataFrame(columns)
    model = make_model(task, n_estimators=5).fit(X[:400], y[:400], X_val=X[400:], y_val=y[400:])
    assert model.validation_score_[-1] == pytest.approx(compute_loss(model, X[400:], y[400:]))


def test_target_statistics_exclude_validation_rows():
    X, _, y = make_categorical_data(100, 1000)
    model = make_model(n_estimators=5, n_iter_no_change=2, validation_fraction=0.2).fit(X, y)
    counts = model.model_.schema.encoders[0].statistics[0]
    assert counts.sum() == 800


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("n_estimators", [5, None])
def test_zero_sample_weight_removes_row_and_category(task, n_estimators):
    columns, y = make_columns(task)
    weights = np.random.default_rng(0).integers(3, size=len(y)) * (np.array(columns["few"]) != "a")
    X, has_weight = pd.DataFrame(columns), weights > 0
    with_zeros = make_model(task, n_estimators=n_estimators).fit(X, y, weights)
    deleted = make_model(task, n_estimators=n_estimators).fit(
        X[has_weight], y[has_weight], weights[has_weight]
    )
    assert_same_model(with_zeros, deleted)
    assert np.array_equal(
        compute_raw_predictions(with_zeros, X), compute_raw_predictions(deleted, X)
    )


@pytest.mark.parametrize(
    ("factor", "shift", "weight"), [(1e-8, 0, 1), (1e12, 0, 1), (1, 1e9, 1e-6)]
)
def test_target_statistics_are_scale_invariant(factor, shift, weight):
    X, _, y = make_categorical_data(100, 1000)
    expected = make_model(n_estimators=5).fit(X, y).predict(X)
    scaled = make_model(n_estimators=5).fit(X, y * factor + shift, np.full(len(y), weight))
    np.testing.assert_allclose((scaled.predict(X) - shift) / factor, expected, atol=1e-4)


def test_warm_start_keeps_statistics_or_raises():
    columns, y = make_columns()
    X = pl.DataFrame(columns)
    warm = make_model(n_estimators=4, warm_start=True).fit(X, y)
    warm.set_params(n_estimators=9).fit(X.select(X.columns[::-1]), y)
    cold = make_model(n_estimators=9).fit(X, y)
    np.testing.assert_allclose(warm.predict(X), cold.predict(X), atol=1e-6)
    with pytest.raises(ValueError, match="same training rows"):
        warm.set_params(n_estimators=12).fit(X[:300], y[:300])
