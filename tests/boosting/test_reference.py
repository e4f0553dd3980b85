"""The training loss matches the docs' NumPy implementation and scikit-learn's estimators."""

import numpy as np
import pytest
from sklearn import ensemble
from sklearn.metrics import log_loss, mean_squared_error

from tests.support.manual import read_python_examples
from tests.support.tables import make_model, make_table

COMMON_PARAMS = {"n_estimators": 100, "learning_rate": 0.1, "min_samples_leaf": 1}
# (n_rows, depth, seed). The largest table uses packed histogram bins.
CASES = [(500, 3, 0), (2000, 5, 1), (12_000, 3, 2)]


def fit_model(task, X, y, depth):
    model = make_model(task, max_depth=depth, l2_regularization=0, step="gradient", **COMMON_PARAMS)
    return model.fit(X, y)


def compute_reference_stages(X, y, loss, depth):
    namespace = {}
    exec(read_python_examples("how-it-works")[0], namespace)
    return namespace["boost"](X, y, namespace[loss], 100, 0.1, depth)


@pytest.mark.parametrize(("n_rows", "depth", "seed"), CASES)
def test_regressor_train_score_matches_docs_and_scikit_learn(n_rows, depth, seed):
    X, y = make_table("regression", n_rows, 4, seed, n_unique_values=255)
    model = fit_model("regression", X, y, depth)
    expected = [
        mean_squared_error(y, raw) for raw in compute_reference_stages(X, y, "squared_error", depth)
    ]
    reference = ensemble.GradientBoostingRegressor(
        max_depth=depth, random_state=0, **COMMON_PARAMS
    ).fit(X, y)
    np.testing.assert_allclose(model.train_score_, expected, rtol=0.005)
    np.testing.assert_allclose(model.train_score_, reference.train_score_, rtol=0.005)


@pytest.mark.parametrize(("n_rows", "depth", "seed"), CASES)
def test_binary_train_score_matches_docs(n_rows, depth, seed):
    X, y = make_table("binary", n_rows, 4, seed, n_unique_values=255)
    stages = compute_reference_stages(X, y, "log_loss", depth)
    expected = [np.mean(np.logaddexp(0, raw) - y * raw) for raw in stages]
    np.testing.assert_allclose(fit_model("binary", X, y, depth).train_score_, expected, rtol=0.02)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize(("n_rows", "depth", "seed"), CASES)
def test_classifier_train_score_matches_scikit_learn(task, n_rows, depth, seed):
    X, y = make_table(task, n_rows, 4, seed, n_unique_values=255)
    reference = ensemble.GradientBoostingClassifier(
        max_depth=depth, random_state=0, **COMMON_PARAMS
    ).fit(X, y)
    expected = [log_loss(y, probabilities) for probabilities in reference.staged_predict_proba(X)]
    np.testing.assert_allclose(fit_model(task, X, y, depth).train_score_, expected, rtol=0.02)


@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.parametrize("n_rows", [3000, 30_000])
def test_newton_train_score_matches_hist_gradient_boosting(task, n_rows):
    X, y = make_table(task, n_rows, n_unique_values=50, missing=0.1)
    common_params = {"max_leaf_nodes": 15, "min_samples_leaf": 20, "l2_regularization": 2.0}
    model = make_model(task, n_estimators=30, **common_params).fit(X, y)
    if task == "regression":
        reference_class = ensemble.HistGradientBoostingRegressor
    else:
        reference_class = ensemble.HistGradientBoostingClassifier
    reference = reference_class(max_iter=30, early_stopping=False, **common_params).fit(X, y)
    if task == "regression":
        expected = [mean_squared_error(y, values) for values in reference.staged_predict(X)]
    else:
        expected = [log_loss(y, values) for values in reference.staged_predict_proba(X)]
    np.testing.assert_allclose(model.train_score_, expected, rtol=0.003)
