"""Ambiguous or extreme input produces either the correct model or an error."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from lightgbm import LGBMRegressor
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold

from briskboost import load
from tests.support.tables import assert_same_model, make_model, make_table


@pytest.mark.parametrize("rate", [0.3, 1.0])
@pytest.mark.parametrize("rare_class", [False, True])
def test_log_loss_does_not_diverge(rate, rare_class):
    X, y = load_digits(return_X_y=True)
    y = np.random.default_rng(0).random(len(y)) < 0.01 if rare_class else y
    model = make_model("binary", n_estimators=40, learning_rate=rate, l2_regularization=0).fit(X, y)
    assert model.train_score_.max() == model.train_score_[0] > 10 * model.train_score_[-1]


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_validation_outlier_does_not_rescale_predictions(loss):
    X, y = make_table()
    y = np.append(np.exp(y[:-1] / 3), 1e9)
    predicted = make_model(loss=loss, cv=KFold(5)).fit(X, y).predict(X)
    assert np.median(predicted) == pytest.approx(np.median(y), rel=0.2)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_log_link_outliers_do_not_reduce_accuracy_on_other_rows(loss):
    X, y = make_table(n_rows=2000)
    y = np.append(np.exp(y[:-3] / 3), [1e9] * 3)
    estimator = make_model(loss=loss, n_estimators=300, max_leaf_nodes=31, min_samples_leaf=20)
    reference = LGBMRegressor(objective=loss, n_estimators=300, verbose=-1, n_jobs=1)
    errors = [np.median(np.abs(model.fit(X, y).predict(X) - y)) for model in (estimator, reference)]
    assert errors[0] < min(1.1 * errors[1], 0.2)


@pytest.mark.parametrize("unit", [1e-60, 1e30])
def test_poisson_rejects_extreme_target_scale(unit):
    X, y = make_table()
    with pytest.raises(ValueError, match="unit"):
        make_model(loss="poisson").fit(X, np.exp(y) * unit)


@pytest.mark.parametrize(
    ("task", "y", "message"),
    [
        ("regression", np.ma.masked_equal([1.0, -9999, 2], -9999), "masked"),
        ("regression", np.array([1, "NaT", 2], "m8[s]"), "timedelta"),
        ("binary", ["a", np.nan, "b"], "missing labels"),
        ("binary", ["a", 1, "b"], "mixed types"),
    ],
)
def test_fit_rejects_missing_targets(task, y, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model(task).fit(np.eye(3), y)


def test_column_references_are_unambiguous():
    X, y = make_table(n_features=3, n_unique_values=4)
    with pytest.raises(ValueError, match="name and may be another's position"):
        make_model(monotonic_cst={1: 1}).fit(pd.DataFrame(X, columns=[1, 2, 3]), y)
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(ValueError, match="twice"):
        make_model(monotonic_cst={"a": 1, 0: -1}).fit(frame, y)
    with pytest.raises(ValueError, match="y_val has columns"):
        make_model().fit(X, frame, X_val=X, y_val=frame[list("cba")])
    mask = pd.Series([True, False, False], index=list("cba"))
    by_mask, by_name = (make_model(categorical_features=c).fit(frame, y) for c in (mask, ["c"]))
    assert_same_model(by_mask, by_name)


def test_save_supports_categorical_features_as_set(tmp_path):
    X, y = make_table(n_unique_values=4)
    model = make_model(n_estimators=3, categorical_features={1}).fit(X, y)
    model.save(tmp_path / "model")
    assert np.array_equal(load(tmp_path / "model").predict(X), model.predict(X))


def test_float_categories_match_in_float32_and_float64():
    X = np.resize([0.1, 0.2, 0.3, 0.7], (200, 1))
    model = make_model(n_estimators=10, categorical_features=[0]).fit(X, X[:, 0])
    assert np.array_equal(model.predict(X.astype(np.float32)), model.predict(X))


def test_fit_rejects_sparse_integers_beyond_float64():
    with pytest.raises(ValueError, match="too large"):
        make_model().fit(scipy.sparse.csr_array(2**54 + np.eye(2, dtype=np.int64)), [0, 1])


def test_warm_start_rejects_validation_on_training_rows():
    X, y = make_table()
    model = make_model(n_estimators=5, warm_start=True).fit(X, y)
    with pytest.raises(ValueError, match="may have been fitted"):
        model.set_params(n_estimators=None).fit(X, y)
    with pytest.raises(ValueError, match="may have been fitted"):
        make_model(warm_start=True).fit(X, y).fit(X[::-1], y[::-1])


def test_holdout_supports_small_group_count():
    X, y = make_table(n_rows=300)
    for seed in range(8):
        model = make_model(n_estimators=5, n_iter_no_change=2, random_state=seed)
        model.fit(X, y, groups=np.arange(300) % 5)
        assert model.model_.ensemble.nodes["count"][0] == 240


def test_scoring_rejects_scorer_without_sample_weight():
    X, y = make_table()
    with pytest.raises(ValueError, match="takes no sample_weight"):
        make_model(scoring="neg_max_error").fit(X, y, np.linspace(1, 2, len(y)))


def test_classes_exclude_zero_weight_labels():
    X, y = make_table("multiclass")
    has_weight = y < 2
    weighted = make_model("binary", n_estimators=5).fit(X, y, 1.0 * has_weight)
    assert weighted.classes_.tolist() == [0, 1]
    assert_same_model(
        weighted,
        make_model("binary", n_estimators=5).fit(
            X[has_weight], y[has_weight], np.ones(has_weight.sum())
        ),
    )
