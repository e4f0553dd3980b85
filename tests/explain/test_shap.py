import copy
import pickle
import tracemalloc
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.inspection import partial_dependence, permutation_importance

import briskboost
from briskboost.estimators import base
from briskboost.explain.shap_values import get_explainer
from briskboost.features.derived import ArithmeticFeature, CrossFeature
from briskboost.model.ensemble import TREE_NODE
from tests.support.frames import FRAME_FACTORIES, make_columns
from tests.support.manual import read_python_examples
from tests.support.shapley import compute_brute_force_shap
from tests.support.tables import (
    GROWTH_POLICY_PARAMS,
    TASKS,
    compute_raw_predictions,
    make_model,
    make_table,
)


def assert_matches_brute_force(model, X, rows=(0, 1, 2)):
    values, interactions = model.shap_values(X), model.shap_interaction_values(X)
    for row in rows:
        results = model.expected_value_, values[row], interactions[row]
        for actual, expected in zip(results, compute_brute_force_shap(model, X, row), strict=True):
            assert_allclose(np.reshape(actual, expected.shape), expected, atol=1e-12)
    assert np.abs(interactions[:, 0, 1:]).max() > 1e-4


def assert_additive(model, X, raw_predictions):
    values = model.shap_values(X)
    assert_allclose(model.expected_value_ + values.sum(axis=1), raw_predictions, atol=1e-10)
    assert_allclose(model.shap_interaction_values(X).sum(axis=2), values, atol=1e-10)


@pytest.mark.parametrize("shape", GROWTH_POLICY_PARAMS)
def test_shap_values_and_interactions_match_brute_force(shape):
    X, y = make_table(n_features=5, missing=0.2)
    assert_matches_brute_force(make_model(n_estimators=2, **shape).fit(X, y), X)


@pytest.mark.parametrize("vector_leaves", [False, True])
def test_shap_values_are_per_class(vector_leaves):
    X, y = make_table("multiclass", n_features=4)
    model = make_model("multiclass", n_estimators=2, max_depth=4, vector_leaves=vector_leaves)
    assert_matches_brute_force(model.fit(X, y), X, rows=[0])
    assert model.shap_values(X).shape == (1000, 4, 4)
    assert_additive(model, X, model.decision_function(X))


def test_features_of_one_column_form_one_group():
    columns, y = make_columns()
    X = pd.DataFrame(columns)[["few", "many", "moment", "float"]]
    model = make_model(n_estimators=3).fit(X, y)
    assert model.model_.ensemble.nodes["is_categorical"].any()
    X.loc[0, "few"], X.loc[1, "few"] = "unseen", None
    assert_matches_brute_force(model, X)


def test_derived_feature_is_attributed_to_its_columns(monkeypatch):
    a, b, c, d = np.random.default_rng(0).integers(1, 7, size=(4, 900))
    X = pd.DataFrame({"a": a, "b": b, "c": c.astype(str), "d": d.astype(str)})
    y = np.tanh(a / b) * (1 + (c + d) % 2) + c / 5
    derived = [
        ArithmeticFeature([0, 1], "/"),
        ArithmeticFeature([1, 0], "+", -0.5),
        CrossFeature.from_columns([2, 3]),
    ]
    learn_schema = base.learn_schema
    monkeypatch.setattr(
        base, "learn_schema", lambda *args: replace(learn_schema(*args), derived=derived)
    )
    model = make_model(n_estimators=2).fit(X, y)
    nodes = model.model_.ensemble.nodes
    used_columns = {
        model.model_.schema.feature_columns[i] for i in nodes["feature"][nodes["left"] > 0]
    }
    assert {(0, 1), (2, 3)} <= used_columns
    assert_matches_brute_force(model, X, rows=[0, 1])


@pytest.mark.parametrize("seed", range(3))
def test_shap_values_handle_zero_cover_nodes(seed):
    X, y = make_table(n_features=3, seed=seed)
    model = make_model(n_estimators=2).fit(X, y)
    rng, n_nodes = np.random.default_rng(seed), len(model.model_.ensemble.nodes)
    covers = rng.random(n_nodes) * (rng.random(n_nodes) < 0.6)
    model.model_ = replace(model.model_, ensemble=replace(model.model_.ensemble, covers=covers))
    assert_matches_brute_force(model, X, rows=range(6))
    assert_additive(model, X, model.predict(X))


def test_shap_values_handle_very_deep_tree():
    """The tree predicts 1 if all columns are positive, so by symmetry their values are equal."""
    depth, X = 700, np.ones((9, 700))
    model = make_model(n_estimators=1).fit(X, np.zeros(9))
    nodes, values = np.zeros(2 * depth + 1, TREE_NODE), np.zeros((2 * depth + 1, 1))
    nodes["left"][:-1:2], nodes["feature"][:-1:2] = np.arange(1, 2 * depth, 2), np.arange(depth)
    nodes["count"][::2], nodes["count"][1::2], values[-1] = 999, 1, 1
    tree_starts = np.array([0, len(nodes)])
    model.model_ = replace(
        model.model_,
        ensemble=replace(
            model.model_.ensemble, nodes=nodes, values=values, tree_starts=tree_starts
        ),
    )
    assert model.expected_value_ == pytest.approx(0.999**depth)
    X[1:, ::50] = np.random.default_rng(0).standard_normal((8, 14))
    actual = model.shap_values(X)
    assert_allclose(actual[0], (1 - 0.999**depth) / depth, rtol=1e-9)
    assert_allclose(actual.sum(axis=1) + model.expected_value_, model.predict(X), atol=1e-10)


@pytest.mark.parametrize("task", TASKS)
def test_imported_model_matches_source_library(task):
    X, y = make_table(task, missing=0.1)
    X = pd.DataFrame(X, columns=list("abcdef"))
    X["f"] = pd.Categorical((X["f"] * 2).round().fillna(9).astype(int).astype(str))
    estimator_type = "Regressor" if task == "regression" else "Classifier"
    options = {"n_estimators": 4, "n_jobs": 1}

    booster = getattr(xgboost, "XGB" + estimator_type)(enable_categorical=True, **options).fit(X, y)
    model, data = briskboost.from_model(booster), xgboost.DMatrix(X, enable_categorical=True)
    expected = booster.get_booster().predict(data, pred_contribs=True)
    interactions = booster.get_booster().predict(data.slice(range(20)), pred_interactions=True)
    if task == "multiclass":
        expected, interactions = np.moveaxis(expected, 1, -1), np.moveaxis(interactions, 1, -1)
    assert_allclose(model.shap_values(X), expected[:, :-1], atol=1e-5)
    assert_allclose(model.expected_value_, expected[0, -1], atol=1e-5)
    assert_allclose(model.shap_interaction_values(X[:20]), interactions[:, :-1, :-1], atol=1e-5)

    booster = getattr(lightgbm, "LGBM" + estimator_type)(verbose=-1, **options).fit(X, y)
    model, expected = briskboost.from_model(booster), booster.predict(X, pred_contrib=True)
    if task == "multiclass":
        expected = expected.reshape(len(X), 4, -1).swapaxes(1, 2)
    assert_allclose(model.shap_values(X), expected[:, :-1], atol=1e-12)
    assert_allclose(model.expected_value_, expected[0, -1], atol=1e-12)


def test_paths_with_more_quadrature_points_than_lanes_match_shap():
    import shap

    X = 1.0 * (np.random.default_rng(0).random((2000, 40)) < 0.04)
    booster = lightgbm.LGBMRegressor(n_estimators=2, num_leaves=24, n_jobs=1, verbose=-1)
    model = briskboost.from_model(booster.fit(X, X.any(axis=1)))
    interactions = shap.TreeExplainer(booster).shap_interaction_values(X[:9])
    assert np.diff(get_explainer(model.model_).tables.quadrature_ranges).max() > 8
    assert_allclose(model.shap_interaction_values(X[:9]), interactions, atol=1e-8)


def test_expected_value_is_training_mean():
    X, y = make_table("binary")
    model = make_model("binary", n_estimators=5).fit(X, y)
    assert isinstance(model.expected_value_, float)
    assert model.expected_value_ == pytest.approx(model.decision_function(X).mean())


@pytest.mark.parametrize(("n_rows", "tolerance"), [(1000, 1e-9), (2500, 0.1)])
def test_expected_value_of_auto_fit_is_training_mean_despite_sampling(n_rows, tolerance):
    X, y = make_table(n_rows=n_rows)
    model = make_model("binary", effort="fast", n_jobs=1).fit(X, y > 1.5)
    assert model.expected_value_ == pytest.approx(model.decision_function(X).mean(), abs=tolerance)


def test_shap_values_exclude_offset():
    X, y = make_table()
    offset = np.random.default_rng(0).standard_normal(len(y))
    model = make_model(n_estimators=5).fit(X, y, offset=offset)
    assert_additive(model, X, model.predict(X, offset=offset) - offset)


def test_shap_values_are_additive_for_ranker_and_survival():
    X, y = make_table("multiclass", n_rows=200)
    ranker = briskboost.GradientBoostingRanker(n_estimators=2).fit(
        X, y, groups=np.arange(200) // 10
    )
    assert_additive(ranker, X, ranker.predict(X))
    times = np.column_stack([1.0 + y, np.ones(200)])
    survival = briskboost.GradientBoostingSurvival(n_estimators=2).fit(X, times)
    assert_additive(survival, X, np.log(survival.predict(X)))


def test_gaussian_shap_values_use_target_units():
    X, y = make_table()
    model = make_model(loss="gaussian", n_estimators=5).fit(X, 50 * y)
    mean, std = model.predict(X, return_std=True)
    assert_additive(model, X, np.column_stack([mean, np.log(std)]))


@pytest.mark.parametrize("container", ["pandas categories", "polars", "arrow chunks"])
def test_shap_values_follow_input_column_order(container):
    columns, y = make_columns()
    model = make_model(n_estimators=5).fit(pd.DataFrame(columns), y)
    values = model.shap_values(pd.DataFrame(columns))
    shuffled = FRAME_FACTORIES[container](
        {"id": list(range(len(y)))} | dict(reversed(columns.items()))
    )
    assert_array_equal(model.shap_values(shuffled), np.c_[np.zeros(len(y)), values[:, ::-1]])
    interactions = model.shap_interaction_values(shuffled)
    assert_allclose(interactions.sum(axis=2)[:, :0:-1], values, atol=1e-12)


def test_sparse_shap_values_match_dense():
    X, y = make_table(n_features=30)
    model = make_model(n_estimators=3, max_depth=3).fit(X := X * (X > 0.5), y)
    sparse = scipy.sparse.csr_array(X)
    assert_array_equal(model.shap_values(sparse), model.shap_values(X))
    assert_additive(model, sparse, model.predict(X))


def test_shap_values_are_independent_of_threads_and_other_rows(many_cores):
    X, y = make_table(n_rows=333, missing=0.1)
    model = make_model(n_estimators=5, n_jobs=1).fit(X, y)
    for explain in (model.shap_values, model.shap_interaction_values):
        model.n_jobs, expected = 1, explain(X)
        for n_jobs, rows in [(3, slice(None)), (7, slice(100)), (1, slice(332, None))]:
            model.n_jobs = n_jobs
            assert_array_equal(explain(X[rows]), expected[rows])
        assert explain(X[:0]).shape == (0, *expected.shape[1:])


def test_shap_working_memory_is_independent_of_row_count():
    X, y = make_table()
    model = make_model(n_estimators=1, n_jobs=1).fit(X, y)
    model.shap_values(X)
    X = np.tile(X, (600, 1))
    tracemalloc.start()
    result_bytes = model.shap_values(X).nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result_bytes < 16e6 < result_bytes


def test_shap_values_are_zero_without_splits():
    X, _ = make_table()
    model = make_model(n_estimators=2).fit(X, np.full(len(X), 3.0))
    assert model.expected_value_ == 3
    assert not model.shap_values(X).any()
    assert not model.shap_interaction_values(X).any()


def test_explainer_is_rebuilt_after_refit_and_copy(tmp_path):
    X, y = make_table()
    model = make_model(n_estimators=2)
    with pytest.raises(NotFittedError):
        model.shap_values(X)
    assert not hasattr(model, "expected_value_")
    expected = model.fit(X, y).shap_values(X)
    assert b"Explainer" not in pickle.dumps(model)
    model.save(tmp_path / "model")
    for restored in (copy.deepcopy(model), briskboost.load(tmp_path / "model")):
        assert_array_equal(restored.shap_values(X), expected)
    assert_additive(model.fit(X, y**2), X, model.predict(X))
    with pytest.raises(ValueError, match="X has 5 features"):
        model.shap_values(X[:, 1:])


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_sklearn_inspection_tools_accept_model(task):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(400), "noise": rng.random(400)})
    X["kind"] = rng.choice(["a", "b"], 400)
    y = X["x"] + (X["kind"] == "b")
    y = y if task == "regression" else y > 1.3
    model = make_model(task, n_estimators=30, learning_rate=0.3).fit(X, y)
    by_kind = partial_dependence(model, X, ["kind"], categorical_features=["kind"])["average"][0]
    assert np.diff(by_kind) == pytest.approx(1 if task == "regression" else 0.7, abs=0.07)
    by_x = partial_dependence(model, X, ["x"], grid_resolution=5)["average"][0]
    assert by_x[-1] > by_x[0] + 0.3
    importances = permutation_importance(model, X, y, n_repeats=2, random_state=0).importances_mean
    assert importances.argsort().tolist() == [1, 0, 2]
    assert_additive(model, X, compute_raw_predictions(model, X))


def test_shap_package_plots_accept_values():
    import matplotlib.pyplot as plt
    import shap

    plt.switch_backend("agg")
    plt.close("all")  # shap draws on the current figure, which another test may have left open.
    namespace = {}
    exec("".join(read_python_examples("explaining")[:2]), namespace)
    model, X, explanation = namespace["model"], namespace["X"], namespace["explanation"]
    classifier = make_model("multiclass", n_estimators=3).fit(X, namespace["y"] // 250)
    for draw in (
        lambda: shap.plots.beeswarm(explanation, show=False),
        lambda: shap.plots.scatter(explanation[:, "kind"], show=False),
        lambda: shap.plots.bar(explanation, show=False),
        lambda: shap.dependence_plot(
            "kind", namespace["values"], X, interaction_index="area", show=False
        ),
        lambda: shap.summary_plot(model.shap_interaction_values(X), X, show=False),
        lambda: shap.summary_plot(classifier.shap_values(X), X, plot_type="bar", show=False),
    ):
        plt.close("all")
        draw()
        texts = plt.gcf().findobj(plt.Text)
        assert "kind" in [text.get_text() for text in texts]
    plt.close("all")
