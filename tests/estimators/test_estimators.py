"""Fitting, early stopping, warm starts, labels, errors and progress output of the estimators."""

import copy
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss, mean_squared_error

from briskboost.boosting import callbacks
from briskboost.tuning.holdout import split_rows
from tests.support.tables import (
    TASKS,
    assert_same_model,
    compute_raw_predictions,
    make_model,
    make_table,
)


def compute_staged_losses(model, X, y, weights=None):
    if hasattr(model, "classes_"):
        metric, stages = log_loss, model.staged_predict_proba(X)
    else:
        metric, stages = mean_squared_error, model.staged_predict(X)
    return [metric(y, predictions, sample_weight=weights) for predictions in stages]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("growth_params", [{}, {"max_leaf_nodes": 20}, {"symmetric": True}])
@pytest.mark.parametrize("subsample", [1.0, 0.5])
def test_recorded_scores_match_staged_predictions(task, growth_params, subsample):
    X, y = make_table(task, 7000, missing=0.1)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    training = X[:6000], y[:6000], weights[:6000]
    validation = X[6000:], y[6000:], weights[6000:]
    model = make_model(task, n_estimators=6, subsample=subsample, **growth_params)
    model.fit(*training, X_val=validation[0], y_val=validation[1], sample_weight_val=validation[2])
    np.testing.assert_allclose(
        model.train_score_, compute_staged_losses(model, *training), rtol=1e-7
    )
    np.testing.assert_allclose(
        model.validation_score_, compute_staged_losses(model, *validation), rtol=1e-7
    )
    assert np.array_equal(list(model.staged_predict(X))[-1], model.predict(X))
    assert model.n_estimators_ == 6


@pytest.mark.parametrize("task", TASKS)
def test_early_stopping_keeps_best_round(task):
    X, y = make_table(task, 600)
    model = make_model(task, n_estimators=500, learning_rate=0.3, n_iter_no_change=7)
    model.fit(X[:400], y[:400], X_val=X[400:], y_val=y[400:])
    assert model.n_estimators_ == model.validation_score_.argmin() + 1
    assert len(model.validation_score_) == model.n_estimators_ + 7
    expected = make_model(task, n_estimators=model.n_estimators_, learning_rate=0.3)
    assert_same_model(model, expected.fit(X[:400], y[:400]))


@pytest.mark.parametrize("task", TASKS)
def test_early_stopping_holds_rows_out(task):
    X, y = make_table(task, 2000)
    model = make_model(task, n_estimators=2000, n_iter_no_change=30).fit(X, y)
    assert model.model_.ensemble.nodes["count"][0] == 1800
    assert 10 < model.n_estimators_ == model.validation_score_.argmin() + 1 < 1000


def test_split_rows_stratifies_and_keeps_singletons_in_training():
    strata = np.repeat([0, 1, *range(2, 30)], [900, 100] + [1] * 28)
    for seed in range(20):
        training_rows, validation_rows = split_rows(strata, 0.2, seed)
        assert np.array_equal(
            np.sort(np.append(training_rows, validation_rows)), np.arange(len(strata))
        )
        assert np.bincount(strata[validation_rows]).tolist() == [180, 20]


@pytest.mark.parametrize("task", TASKS)
def test_warm_start_matches_single_fit(task):
    X, y = make_table(task, missing=0.1)
    parameters = {"subsample": 0.8, "max_features": 0.5}
    actual = make_model(task, n_estimators=7, warm_start=True, **parameters).fit(X, y)
    actual.set_params(n_estimators=15).fit(X, y).fit(X, y)
    expected = make_model(task, n_estimators=15, **parameters).fit(X, y)
    np.testing.assert_allclose(
        compute_raw_predictions(actual, X), compute_raw_predictions(expected, X), atol=1e-6
    )
    np.testing.assert_allclose(actual.train_score_, expected.train_score_, rtol=1e-6)
    with pytest.raises(ValueError, match="15 rounds already"):
        actual.set_params(n_estimators=3).fit(X, y)


def test_warm_start_after_early_stopping_on_same_data_keeps_model():
    X, y = make_table()
    model = make_model(warm_start=True, random_state=None).fit(X, y)
    expected = copy.deepcopy(model)
    assert_same_model(model.fit(X, y), expected)


def test_warm_start_learns_from_new_data():
    X, y = make_table()
    model = make_model(n_estimators=20, warm_start=True).fit(X, y)
    assert model.set_params(n_estimators=80).fit(3 * X, -y).score(3 * X, -y) > 0.85


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes", "ünsure"]),
        np.array(["a", "b", "c"], object),
        np.array([-5, 10, 2**60]),
        np.array([3, 4, 5], object),
        np.array([1.0, 2.0]),
        np.array([False, True]),
    ],
)
def test_classifier_accepts_labels_of_any_dtype(labels):
    codes = np.arange(120) % len(labels)
    model = make_model("binary", n_estimators=20).fit(codes[:, None], labels[codes])
    assert np.array_equal(model.predict(codes[:, None]), labels[codes])
    assert np.array_equal(model.classes_, labels)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.zeros(2002), "only one class"),
        (np.arange(2002) // 2, "1,001 classes"),
        (np.linspace(0, 1, 2002), "continuous"),
        (np.array(["a", None] * 1001, object), "missing labels"),
        (np.array(["a", 1] * 1001, object), "mixed types"),
        (pd.array(["a", None] * 1001, "string"), "missing labels|NaN"),
        (np.array([1, np.nan] * 1001), "NaN"),
    ],
)
def test_invalid_labels_raise(y, message):
    with pytest.raises(ValueError, match=message):
        make_model("binary").fit(np.zeros((2002, 1)), y)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"learning_rate": 0}, "learning_rate"),
        ({"l2_regularization": np.nan}, "l2_regularization"),
        ({"loss": "log_loss"}, "loss"),
        ({"max_bins": 65_536}, "max_bins"),
        ({"max_features": 7}, "max_features"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"callbacks": [3]}, "callbacks"),
        ({"symmetric": True, "max_leaf_nodes": 8}, "max_leaf_nodes"),
        ({"symmetric": True, "max_depth": 17}, "max_depth"),
        ({"n_estimators": 5, "validation_fraction": 0.2}, "validation_fraction"),
        ({"validation_fraction": 1e-9}, "validation_fraction"),
    ],
)
def test_invalid_parameter_is_named_in_error(parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_model(**parameters).fit(*make_table())


def test_invalid_fit_argument_is_named_in_error():
    X, y = make_table("binary", 100)
    for arguments, message in [
        ({"X_val": X}, "X_val and y_val"),
        ({"X_val": X[:, 1:], "y_val": y}, "features"),
        ({"X_val": X, "y_val": y + 1}, "y_val has the label 2"),
        ({"sample_weight": -np.ones(100)}, "Negative"),
        ({"sample_weight": np.full(100, np.nan)}, "NaN"),
        ({"sample_weight": np.zeros(100)}, "zero"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_model("binary").fit(X, y, **arguments)


def test_unknown_parameter_error_suggests_equivalent():
    with pytest.raises(TypeError, match=r"num_leaves.*max_leaf_nodes"):
        make_model(num_leaves=31)
    with pytest.raises(TypeError, match="use n_estimators"):
        make_model(n_estimator=31)
    with pytest.raises(ValueError, match=r"reg_lambda.*l2_regularization"):
        make_model().set_params(reg_lambda=1)
    with pytest.raises(TypeError, match=r"eval_set.*X_val"):
        make_model().fit(*make_table(), eval_set=[])


@pytest.mark.parametrize("quantile_params", [{}, {"alpha": 0.9}, {"quantile": 0.9}])
def test_quantile_loss_name_error_suggests_quantile_class(quantile_params):
    with pytest.raises((TypeError, ValueError), match=r"parameter.*losses\.Quantile\(0\.9\)"):
        make_model(loss="quantile", **quantile_params).fit(*make_table())


def test_failed_fit_leaves_estimator_unchanged():
    X, y = make_table("binary")
    model = make_model("binary", n_estimators=5, callbacks=[lambda _: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    expected = model.set_params(callbacks=None).fit(X, y).predict(X)
    with pytest.raises(ZeroDivisionError):
        model.set_params(callbacks=[lambda _: 1 / 0]).fit(X[:, :2], y + 5)
    assert np.array_equal(model.predict(X), expected)


def test_callbacks_receive_every_round_and_can_stop_fit():
    history = []
    model = make_model(
        n_estimators=50, callbacks=[lambda progress: progress.n_rounds == 4, history.append]
    )
    model.fit(*make_table())
    assert [progress.train_score for progress in history] == model.train_score_.tolist()
    assert model.n_estimators_ == len(history) == 4 and history[0].validation_score is None


@pytest.mark.parametrize(
    ("is_terminal", "verbose", "is_long_fit", "expected"),
    [
        (False, None, True, ""),
        (False, True, False, "round 9/9"),
        (True, None, False, ""),
        (True, None, True, "1/9"),
        (True, False, True, ""),
        (True, True, False, "1/9"),
    ],
)
def test_progress_output_depends_on_verbose_and_terminal(
    is_terminal, verbose, is_long_fit, expected, capsys, monkeypatch
):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(callbacks, "_LONG_FIT_SECONDS", 0 if is_long_fit else 1e9)
    make_model(n_estimators=9, verbose=verbose).fit(*make_table())
    stdout, stderr = capsys.readouterr()
    assert not stdout and (expected in stderr if expected else not stderr)


@pytest.mark.parametrize("task", TASKS)
def test_model_can_be_pickled_and_predicts_empty_input(task):
    X, y = make_table(task)
    model = make_model(task, n_estimators=5).fit(X, y)
    assert np.array_equal(
        compute_raw_predictions(pickle.loads(pickle.dumps(model)), X),
        compute_raw_predictions(model, X),
    )
    assert model.predict(X[:0]).shape == (0,)


def test_random_state_determines_subsample():
    X, y = make_table()
    model, same_seed, other_seed = (
        make_model(n_estimators=5, subsample=0.5, random_state=seed).fit(X, y) for seed in (1, 1, 2)
    )
    assert_same_model(model, same_seed)
    assert not np.array_equal(model.predict(X), other_seed.predict(X))


def test_feature_importances_identify_informative_features():
    X = np.random.default_rng(0).standard_normal((2000, 5))
    importances = make_model(n_estimators=50).fit(X, 2 * X[:, 3] + X[:, 1]).feature_importances_
    np.testing.assert_allclose(importances, [0, 0.2, 0, 0.8, 0], atol=0.03)
