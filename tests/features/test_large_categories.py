"""Columns with many categories: native splits, statistics of skewed targets, and stored labels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import spearmanr

from briskboost import from_model, load
from tests.support.tables import make_model


def make_store_table(store_count, rows_per_store, seed=0):
    """Stores have equal sizes and mean targets, and differ only in the slope of `x`."""
    random = np.random.default_rng(seed)
    stores = random.permutation(np.arange(store_count).repeat(rows_per_store))
    x = random.normal(size=len(stores))
    slopes = np.random.default_rng(store_count).normal(size=store_count)
    return pd.DataFrame({"store": stores.astype(str), "x": x}), slopes[stores] * x


@pytest.mark.parametrize(
    ("store_count", "parameters", "min_score"),
    [
        (40, {}, 0.95),
        (40, {"effort": "fast"}, 0.9),
        (200, {"n_estimators": 200}, 0.9),
        (200, {"n_estimators": 200, "symmetric": True}, 0.85),
        (600, {"n_estimators": 300}, 0.85),
    ],
    ids=str,
)
def test_interaction_with_large_category_is_learned(store_count, parameters, min_score):
    model = make_model(**parameters).fit(*make_store_table(store_count, 100))
    assert model.score(*make_store_table(store_count, 20, seed=1)) > min_score


def test_classifier_learns_interaction_when_rows_are_sorted_by_category():
    X, logits = make_store_table(60, 150)
    y = np.random.default_rng(0).random(len(X)) < expit(4 * logits)
    order = np.argsort(X["store"].to_numpy(), kind="stable")
    model = make_model("binary").fit(X.iloc[order], y[order])
    X_test, test_logits = make_store_table(60, 30, seed=1)
    assert model.plan_.validation.method == "random"
    assert model.score(X_test, test_logits > 0) > 0.85


@pytest.mark.parametrize("symmetric", [False, True])
def test_irrelevant_large_category_rarely_gets_native_splits(symmetric):
    X, _ = make_store_table(200, 40)
    y = X["x"] + np.random.default_rng(5).normal(size=len(X))
    nodes = make_model(n_estimators=50, symmetric=symmetric).fit(X, y).model_.ensemble.nodes
    assert nodes["is_categorical"].sum() < 0.01 * np.count_nonzero(nodes["left"])


def test_frequent_category_features_agree_in_rows_batches_and_files(tmp_path):
    model = make_model(n_estimators=20).fit(*make_store_table(300, 30))
    X, _ = make_store_table(310, 2, seed=1)
    X.loc[:3, "store"] = None
    expected = model.predict(X)
    assert model.model_.ensemble.nodes["is_categorical"].any()
    assert [model.predict_row(row) for row in X.to_dict("records")] == expected.tolist()
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(load(tmp_path / "model").predict(X), expected)


@pytest.mark.parametrize(("product_count", "rows_per_product"), [(300, 30), (2000, 8)])
def test_log_normal_prices_are_learned_at_both_ends(product_count, rows_per_product):
    random = np.random.default_rng(0)
    prices = random.lognormal(3, 2, product_count)
    products = random.integers(product_count, size=product_count * rows_per_product)
    y = prices[products] * random.lognormal(0, 0.05, len(products))
    X = pd.DataFrame({"product": products.astype(str), "noise": random.random(len(y))})
    X_test = pd.DataFrame({"product": np.arange(product_count).astype(str), "noise": 0.5})
    assert make_model().fit(X, y).score(X_test, prices) > 0.85
    predictions = make_model(loss="gamma", n_estimators=200).fit(X, y).predict(X_test)
    is_cheap = prices < np.median(prices)
    assert spearmanr(predictions[is_cheap], prices[is_cheap]).statistic > 0.95


@pytest.mark.parametrize("copy_count", [1, 3])
@pytest.mark.parametrize("parameters", [{"n_estimators": 20}, {"effort": "fast"}], ids=str)
def test_model_keeps_no_label_that_one_row_had(tmp_path, parameters, copy_count):
    X, y = make_store_table(50, 20)
    X["store"] = X["store"].where(np.arange(1000) >= 200, [f"rare-{i}" for i in range(1000)])
    X["email"], X["z"] = [f"private-{i}" for i in range(1000)], np.sin(X["x"] * 1000)
    y = y + X["store"].str.len()
    rows = np.arange(1000).repeat(copy_count)
    model = make_model(**parameters).fit(X.iloc[rows], y.iloc[rows])
    model.save(tmp_path / "model")
    assert model.feature_importances_[0] > 0.5
    for content in ((tmp_path / "model").read_bytes(), pickle.dumps(model)):
        assert b"private-" not in content and b"rare-" not in content
    with pytest.raises(TypeError, match="'email' holds numbers"):
        load(tmp_path / "model").predict(X.assign(email=1.5))


@pytest.mark.parametrize("category_count", [5, 50])
def test_unused_column_has_no_labels_until_a_warm_start_needs_them(category_count):
    X, _ = make_store_table(category_count, 40)
    y = 10 * (X["x"] > 0) + X["store"].astype(int) % 2
    X["store"] = "store-" + X["store"]
    model = make_model(n_estimators=1, max_depth=1, warm_start=True).fit(X, y)
    assert b"store-" not in pickle.dumps(model)
    model.set_params(n_estimators=60).fit(X, y)
    expected = make_model(n_estimators=60, max_depth=1).fit(X, y)
    assert expected.feature_importances_[0] > 0
    np.testing.assert_allclose(model.predict(X), expected.predict(X), atol=1e-7)


def test_on_unseen_warn_keeps_labels_of_unused_columns():
    X, _ = make_store_table(5, 40)
    model = make_model(n_estimators=1, max_depth=1, on_unseen="warn").fit(X, X["x"])
    with pytest.warns(UserWarning, match="'store' has unseen categories"):
        model.predict_row({"store": "new", "x": 0.0})


@pytest.mark.parametrize("category_count", [20, 300])
def test_imported_model_keeps_no_label_of_an_unused_column(tmp_path, category_count):
    lightgbm = pytest.importorskip("lightgbm")
    X, _ = make_store_table(category_count, 5)
    X["store"] = ("store-" + X["store"]).astype("category")
    reference = lightgbm.LGBMRegressor(n_estimators=2, max_depth=1, n_jobs=1, verbose=-1)
    from_model(reference.fit(X, X["x"])).save(tmp_path / "model")
    assert b"store-" not in (tmp_path / "model").read_bytes()
    np.testing.assert_allclose(load(tmp_path / "model").predict(X), reference.predict(X))
