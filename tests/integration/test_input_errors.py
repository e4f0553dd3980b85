"""Outliers, invalid values and degenerate tables give a correct model or a clear error."""

import lightgbm
import numpy as np
import polars as pl
import pytest

from tests.support.frames import make_columns
from tests.support.tables import make_model, make_table


@pytest.mark.parametrize("outlier_field", ["targets", "weight"])
@pytest.mark.parametrize("n_rows", [3000, 20_000])
def test_outliers_leave_accuracy_on_other_rows_close_to_lightgbm(outlier_field, n_rows):
    X, y = make_table(n_rows=n_rows + 2000, n_unique_values=100)
    (X, X_test), (y, y_test) = np.split(X, [n_rows]), np.split(1 + y, [n_rows])
    weights = None
    if outlier_field == "targets":
        X[:5, 0], y[:5] = 9, 1e9
    else:
        weights = np.append(1e9, np.ones(n_rows - 1))
    shared_params = {"n_estimators": 100, "learning_rate": 0.3}
    briskboost_model = make_model(
        max_leaf_nodes=31, min_samples_leaf=5, l2_regularization=0, **shared_params
    )
    lightgbm_model = lightgbm.LGBMRegressor(
        min_child_samples=5, n_jobs=1, verbose=-1, **shared_params
    )
    briskboost_score, lightgbm_score = (
        model.fit(X, y, weights).score(X_test, y_test)
        for model in (briskboost_model, lightgbm_model)
    )
    assert briskboost_score > max(0.6, lightgbm_score - 0.02)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf, None])
@pytest.mark.parametrize("task", ["regression", "binary"])
def test_fit_rejects_non_finite_targets_and_weights(task, invalid_value):
    X, y = make_table(task, 100)
    with pytest.raises(ValueError, match=r"\by\b"):
        make_model(task).fit(X, [invalid_value, *y[1:]])
    with pytest.raises(ValueError, match="sample_weight"):
        make_model(task).fit(X, y, [invalid_value, *np.ones(99)])


def test_fit_on_single_row_predicts_its_target():
    X = pl.DataFrame(make_columns()[0])
    assert (make_model().fit(X[:1], [4.0]).predict(X) == 4).all()


def test_fit_on_constant_target_with_many_categories_predicts_constant():
    X = pl.DataFrame(make_columns()[0])
    assert (make_model().fit(X, np.full(len(X), 0.1)).predict(X) == 0.1).all()


def test_constant_text_column_has_zero_importance():
    X, y = make_table()
    model = make_model(n_estimators=5).fit(pl.DataFrame(X).with_columns(same=pl.lit("a")), y)
    assert model.feature_importances_[-1] == 0


@pytest.mark.parametrize("n_estimators", [20, None])
def test_class_with_single_row_gets_small_probability(n_estimators):
    X, y = make_table("binary")
    y[0] = 2
    model = make_model("binary", n_estimators=n_estimators).fit(X, y)
    probabilities = model.predict_proba(X)
    assert probabilities.shape == (len(y), 3) and 0 < probabilities[:, 2].mean() < 0.01
    assert model.score(X, y) > 0.85
