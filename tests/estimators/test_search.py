"""BoostingSearchCV matches scikit-learn's searches, with fewer fits."""

import time
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from briskboost import BoostingSearchCV
from briskboost.boosting import trainer
from tests.support.tables import assert_same_model, make_model, make_table

GRID = {"n_estimators": [3, 12, 6], "max_depth": [2, 3], "subsample": [0.7, 1.0]}


def assert_same_results(actual, expected):
    assert list(actual.cv_results_) == list(expected.cv_results_)
    for name, expected_values in expected.cv_results_.items():
        if not name.endswith("_time"):
            np.testing.assert_array_equal(actual.cv_results_[name], expected_values, err_msg=name)
    assert actual.best_params_ == expected.best_params_
    assert actual.best_score_ == expected.best_score_


def assert_matches_grid_search(model, grid, X, y, fit_params=None, **options):
    actual, expected = (
        search_class(model, grid, **({"cv": 2} | options)).fit(X, y, **(fit_params or {}))
        for search_class in (BoostingSearchCV, GridSearchCV)
    )
    assert_same_results(actual, expected)
    return actual, expected


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_results_match_grid_search(task):
    X, y = make_table(task, 400, missing=0.1)
    frame = pd.DataFrame(X).rename(columns=str)
    frame["low_cardinality"] = (X[:, 0] > 0).astype(str)
    frame["high_cardinality"] = (np.arange(400) % 50).astype(str)
    actual, expected = assert_matches_grid_search(
        make_model(task), GRID, frame, y, return_train_score=True
    )
    assert_same_model(actual.best_estimator_, expected.best_estimator_)
    assert actual.score(frame, y) == expected.score(frame, y)


@pytest.mark.parametrize(
    "grid",
    [
        {"max_bins": [4, 200], "min_samples_leaf": [1, 30], "random_state": [0, 1]},
        {"loss": ["poisson", "huber"], "monotonic_cst": [None, {0: 1}]},
        [{"n_iter_no_change": [1], "learning_rate": [1.5]}, {"categorical_features": [[1], None]}],
    ],
)
def test_fit_cache_separates_incompatible_candidates(grid):
    X, y = make_table(n_rows=300, n_unique_values=20)
    grids = [subgrid | {"n_estimators": [3, 9]} for subgrid in np.atleast_1d(grid)]
    assert_matches_grid_search(make_model(subsample=0.8), grids, X, np.exp(y))


def test_search_supports_weights_groups_and_multiple_metrics():
    X, y = make_table("binary", 300)
    fit_params = {"sample_weight": np.linspace(1, 3, 300), "groups": np.arange(300) % 7}
    scoring = {"scoring": ["roc_auc", "neg_log_loss"], "refit": "roc_auc"}
    assert_matches_grid_search(
        make_model("binary"), GRID, X, y, fit_params, cv=GroupKFold(2), **scoring
    )


def test_failed_candidate_scores_nan():
    with pytest.warns((FitFailedWarning, UserWarning)):
        actual, _ = assert_matches_grid_search(
            make_model(n_estimators=2), {"max_features": [2, 99]}, *make_table()
        )
    assert np.isnan(actual.cv_results_["mean_test_score"]).tolist() == [False, True]


@pytest.mark.parametrize("prefix", ["", "gradientboostingregressor__"])
def test_search_bins_once_per_fold_and_trains_only_max_n_estimators(prefix, monkeypatch):
    monkeypatch.setattr(trainer, "bin_rows", Mock(wraps=trainer.bin_rows))
    monkeypatch.setattr(trainer, "boost", Mock(wraps=trainer.boost))
    model = make_pipeline(StandardScaler(), make_model()) if prefix else make_model()
    grid = {prefix + name: values for name, values in GRID.items()}
    BoostingSearchCV(model, grid, cv=3, refit=False).fit(*make_table(n_rows=200))
    assert (trainer.bin_rows.call_count, trainer.boost.call_count) == (3, 3 * 4)


def test_fit_cache_misses_if_pipeline_output_changes():
    class Shift(FunctionTransformer):
        def fit(self, X, y=None):
            self.shift_ = 100 * len(shifts)
            shifts.append(self.shift_)
            return self

        def transform(self, X):
            return X + self.shift_

    shifts, grid = [], {"gradientboostingregressor__n_estimators": [4, 8]}
    assert_matches_grid_search(
        make_pipeline(Shift(), make_model()), grid, *make_table(n_rows=200, n_unique_values=4)
    )


def test_param_grid_accepts_functions():
    model = make_pipeline(FunctionTransformer(), make_model(n_estimators=3))
    assert_matches_grid_search(
        model, {"functiontransformer__func": [lambda X: X, lambda X: X**2]}, *make_table()
    )


def test_n_iter_matches_randomized_search():
    space = {"learning_rate": scipy.stats.loguniform(0.01, 1), "n_estimators": [3, 6]}
    actual, expected = (
        search_class(make_model(), space, n_iter=5, cv=2, random_state=3).fit(
            *make_table(n_rows=200)
        )
        for search_class in (BoostingSearchCV, RandomizedSearchCV)
    )
    assert_same_results(actual, expected)


def test_time_budget_stops_search(monkeypatch):
    def score_and_advance_clock(model, X, y):
        clock[0] += 1.0
        return model.score(X, y)

    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    space = {"learning_rate": scipy.stats.uniform(0.01, 1)}
    search = BoostingSearchCV(
        make_model(n_estimators=2), space, cv=2, scoring=score_and_advance_clock, time_budget=30
    )
    search.fit(*make_table(n_rows=100))
    assert 26 <= clock[0] <= 30
    assert len(search.cv_results_["params"]) == clock[0] / 2
