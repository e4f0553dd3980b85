"""The automatic fit: accuracy, overfitting, derived features, and the user's parameters."""

import operator
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import TimeSeriesSplit

from briskboost import GradientBoostingRanker, GradientBoostingSurvival, load
from briskboost.engines.cpu.engine import CpuEngine
from briskboost.losses import Quantile
from briskboost.serialization.records import check_ensemble
from briskboost.tuning import folds
from briskboost.tuning.ensemble_selection import choose_weights, merge_ensembles
from briskboost.tuning.holdout import split_rows
from tests.support.tables import (
    assert_same_model,
    compute_raw_predictions,
    make_model,
    make_table,
    predict_ensemble,
    train_ensemble,
)


def make_ratio_table(n_rows=1500, seed=0):
    """Return a target that depends on a / b, which trees need many splits to approximate."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(np.exp(generator.standard_normal((n_rows, 3))), columns=["a", "b", "c"])
    return frame, np.sin(2 * np.log(frame.a / frame.b)) + 0.1 * generator.standard_normal(n_rows)


@pytest.fixture(scope="module")
def ratio_model():
    return make_model().fit(*make_ratio_table())


def test_auto_fit_selects_ratio_that_reduces_error(ratio_model):
    X, y = make_ratio_table(seed=1)
    fixed_model = make_model(n_estimators=300).fit(*make_ratio_table())
    assert "a / b" in ratio_model.plan_.derived_features
    errors = [mean_squared_error(y, model.predict(X)) for model in (ratio_model, fixed_model)]
    assert errors[0] < 0.6 * errors[1]
    assert not hasattr(fixed_model, "plan_")


def test_derived_features_are_explained_by_input_column_and_saved(ratio_model, tmp_path):
    X, _ = make_ratio_table(50, seed=1)
    assert ratio_model.feature_importances_[:2].sum() > 0.9
    shap_totals = ratio_model.shap_values(X).sum(axis=1) + ratio_model.expected_value_
    np.testing.assert_allclose(shap_totals, ratio_model.predict(X), atol=1e-9)
    ratio_model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X), ratio_model.predict(X))
    assert loaded.plan_ == ratio_model.plan_
    rounds = [member.parameters["n_estimators"] for member in loaded.plan_.members]
    assert sum(rounds) == loaded.n_estimators_
    assert loaded.plan_.members[0].uses_derived_features
    assert "a / b" in str(loaded.plan_)


def test_auto_fit_is_independent_of_container_and_n_jobs(ratio_model):
    X, y = make_ratio_table()
    sparse = scipy.sparse.csr_array(X.to_numpy())
    model = make_model(n_jobs=1).fit(sparse, y)
    assert_same_model(model, ratio_model)
    np.testing.assert_array_equal(model.predict(sparse), ratio_model.predict(X))


@pytest.mark.parametrize("sign", [1, -1])
def test_derived_ratio_is_continuous_beyond_the_training_denominators(sign):
    X, _ = make_ratio_table(2000)
    y = 100 * X.a / (X.a + X.b)
    model = make_model().fit(X.assign(b=sign * X.b), y)
    assert any("/" in formula for formula in model.plan_.derived_features)
    rows = pd.DataFrame({"a": 2.0, "b": sign * np.array([1e-9, 0, -1e-9, -5]), "c": 1.0})
    assert model.predict(rows) == pytest.approx([100] * 4, abs=8)
    assert [model.predict_row(row) for row in rows.to_dict("records")] == list(model.predict(rows))


@pytest.mark.parametrize("operation", [operator.mul, operator.truediv, operator.sub])
def test_derived_feature_contributions_match_operand_shapley_values(operation):
    generator = np.random.default_rng(0)
    if operation is operator.truediv:
        # The denominator has the larger effect. With uniform operands, binning a / b loses more
        # precision than binning a and b, so the ratio would not be selected.
        a, b = generator.normal(10, 0.5, 3000), generator.normal(1.5, 0.2, 3000)
    else:
        a, b = generator.normal(size=3000), generator.uniform(1, 2, 3000)
    model = make_model().fit(np.column_stack([a, b]), operation(a, b))
    assert model.plan_.derived_features
    grid = operation(a[:300, None], b[:300])
    first = (grid.diagonal() - grid.mean(axis=0) + grid.mean(axis=1) - grid.mean()) / 2
    expected = np.column_stack([first, grid.diagonal() - grid.mean() - first])
    actual = model.shap_values(np.column_stack([a, b])[:300])
    assert np.abs(actual - expected).mean() < 0.1 * np.abs(expected).mean(axis=0).max()
    assert model.feature_importances_.argmax() == np.abs(expected).mean(axis=0).argmax()


@pytest.mark.parametrize("scoring", ["roc_auc", "average_precision", "accuracy"])
def test_scale_free_scoring_keeps_probabilities_calibrated(scoring):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(4000, 5))
    probabilities = np.where(X[:, 0] > 1, 0.85, 0.1)
    model = make_model("binary", scoring=scoring).fit(X, generator.random(4000) < probabilities)
    assert model.predict_proba(X[X[:, 0] > 1.1])[:, 1].mean() == pytest.approx(0.85, abs=0.08)


def test_auto_fit_selects_cross_feature_of_two_categorical_columns():
    generator = np.random.default_rng(0)
    codes = generator.integers(40, size=(24_000, 2))
    y = generator.standard_normal((40, 40))[*codes.T] + 0.3 * generator.standard_normal(len(codes))
    X = pd.DataFrame(codes.astype(str), columns=["user", "item"])
    model = make_model(effort="fast").fit(X[:20_000], y[:20_000])
    assert model.plan_.derived_features == ["user & item"]
    assert model.score(X[20_000:], y[20_000:]) > 0.8
    assert np.isfinite(model.predict(pd.DataFrame({"user": ["new", None], "item": "1"}))).all()


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize("n_rows", [20, 100, 500])
def test_auto_fit_does_not_overfit_noise_or_rare_classes(n_rows, effort):
    generator = np.random.default_rng(n_rows)
    X, X_test = generator.standard_normal((n_rows, 8)), generator.standard_normal((3000, 8))
    y = generator.standard_normal(n_rows)
    assert make_model(effort=effort).fit(X, y).predict(X_test).var() < 0.25
    for n_positive in (2, n_rows // 2):
        labels, y_test = (
            np.arange(n_rows) < n_positive,
            np.arange(3000) < 3000 * n_positive / n_rows,
        )
        probabilities = make_model("binary", effort=effort).fit(X, labels).predict_proba(X_test)
        assert log_loss(y_test, probabilities) < 1.25 * log_loss(
            y_test, np.full(3000, labels.mean())
        )


def test_auto_fit_learns_rare_nonzero_targets():
    X, _ = make_table(n_rows=300)
    X[:, 0] = np.arange(300) < 5
    assert make_model().fit(X, 100 * X[:, 0]).predict(X[:5]) == pytest.approx(100, abs=5)


def test_auto_fit_learns_constant_target_with_offset():
    X, _ = make_table()
    exposure = np.log(np.random.default_rng(0).exponential(np.exp(-X[:, 0])))
    model = make_model(loss="poisson", effort="fast").fit(X, np.ones(len(X)), offset=exposure)
    assert np.std(np.log(model.predict(X, offset=0 * exposure)) - X[:, 0]) < 0.5


def test_auto_fit_recovers_probabilities_from_small_count_table():
    probabilities = np.random.default_rng(0).random(12)
    X, counts = (
        np.tile(np.arange(12), 2)[:, None],
        10_000 * np.append(1 - probabilities, probabilities),
    )
    model = make_model("binary", min_samples_leaf=1).fit(X, np.arange(24) // 12, counts)
    np.testing.assert_allclose(model.predict_proba(X[:12])[:, 1], probabilities, atol=0.01)


def test_auto_fit_separates_distinct_values_in_small_table():
    generator = np.random.default_rng(0)
    x, lookup = generator.integers(200, size=1800), generator.standard_normal(200)
    assert make_model().fit(x[:, None], lookup[x]).score(x[:, None], lookup[x]) > 0.99


def test_gaussian_std_is_not_underestimated():
    generator, covered = np.random.default_rng(0), []
    for _ in range(4):
        X = generator.standard_normal((1300, 5))
        y = 3 * X[:, 0] + generator.standard_normal(1300)
        model = make_model(loss="gaussian").fit(X[:300], y[:300])
        mean, std = model.predict(X[300:], return_std=True)
        covered.append(np.abs(y[300:] - mean) < 1.645 * std)
    assert np.mean(covered) > 0.82


def test_auto_fit_satisfies_monotonic_and_interaction_constraints():
    X, y = make_ratio_table()
    model = make_model(monotonic_cst={"a": 1}, interaction_cst=[["a", "b"]]).fit(X, y + X.c * X.a)
    assert not any("a" in name or "c" in name for name in model.plan_.derived_features)
    X = X[:100]
    assert (model.predict(X.assign(a=X.a * 1.3)) >= model.predict(X)).all()
    effect_of_c = model.predict(X.assign(c=3.0)) - model.predict(X.assign(c=0.5))
    assert effect_of_c.mean() > 1
    assert np.ptp(effect_of_c) < 1e-9


@pytest.mark.parametrize(
    "user_params",
    [
        {"max_depth": 2, "learning_rate": 0.3},
        {"max_leaf_nodes": 4, "subsample": 0.9, "max_bins": 8},
        {"symmetric": True, "max_depth": 2, "min_samples_leaf": 100},
        {"random_thresholds": True, "max_leaf_nodes": 4, "sampling": "uniform"},
    ],
    ids=str,
)
def test_user_parameters_override_presets(user_params):
    model = make_model(**user_params).fit(*make_table(n_rows=600))
    assert np.diff(model.model_.ensemble.tree_starts).max() <= 7
    assert model.model_.ensemble.nodes["count"].min() >= user_params.get("min_samples_leaf", 1)
    for member in model.plan_.members:
        assert all(
            member.parameters.get(name, value) == value for name, value in user_params.items()
        )


def test_effort_with_n_estimators_raises():
    with pytest.raises(ValueError, match="effort would be ignored"):
        make_model(n_estimators=5, effort="best").fit(*make_table())


@pytest.mark.parametrize("loss", ["absolute_error", "poisson", "gaussian", Quantile([0.5])])
def test_auto_fit_supports_losses_with_weights_and_offset(loss):
    X, y = make_table(n_rows=1200)
    offset, weights = np.linspace(0, 1, 1200), np.linspace(1, 2, 1200)
    y = np.exp(y / 2 + offset) if loss == "poisson" else y + offset
    model = make_model(loss=loss, effort="fast")
    model.fit(X[::2], y[::2], weights[::2], offset=offset[::2])
    assert model.score(X[1::2], y[1::2], offset=offset[1::2]) > 0.6


def test_auto_fit_supports_ranking_survival_and_multiclass():
    X, y = make_table(n_rows=900)
    relevance, queries = np.digitize(y, [0, 1]), np.arange(900) // 10
    ranker = GradientBoostingRanker(effort="fast").fit(
        X[:600], relevance[:600], groups=queries[:600]
    )
    assert ranker.score(X[600:], relevance[600:], groups=queries[600:]) > 0.9
    times = np.column_stack([np.exp(y), np.arange(900) % 4 > 0])
    survival = GradientBoostingSurvival(effort="fast").fit(X[:600], times[:600])
    assert survival.score(X[600:], times[600:]) > 0.75
    classifier = make_model("multiclass", effort="fast").fit(X[:600], relevance[:600])
    assert classifier.score(X[600:], relevance[600:]) > 0.65


def test_poisson_total_is_matched_with_one_nonzero_target():
    X, _ = make_table(n_rows=100)
    model = make_model(loss="poisson", effort="fast").fit(X, np.arange(100) == 0)
    assert model.predict(X).sum() == pytest.approx(1)


def test_cv_validates_trials_and_members_train_on_all_rows():
    X, y = make_table()
    validation_targets = set()

    def record_and_score(model, X_val, y_val):
        validation_targets.add(tuple(y_val))
        return -np.abs(model.predict(X_val) - y_val).mean()

    model = make_model(
        cv=TimeSeriesSplit(4), scoring=record_and_score, subsample=1.0, effort="fast"
    ).fit(X, y)
    assert validation_targets == {tuple(y[800:])}
    assert model.model_.ensemble.nodes["count"][0] == len(y)


def test_large_table_subsamples_trials_and_stops_members_early(monkeypatch):
    monkeypatch.setattr(folds, "_MAX_TRIAL_ROWS", 1000)
    monkeypatch.setattr(folds, "_EARLY_STOPPING_ROWS", 300)
    X, y = make_table(n_rows=4000)
    model = make_model(subsample=1.0, effort="fast").fit(X[:3000], y[:3000])
    assert model.model_.ensemble.nodes["count"][0] == 2700
    assert model.score(X[3000:], y[3000:]) > 0.75


@pytest.mark.parametrize("stage", ["trial", "member"])
def test_callback_stops_all_stages_of_auto_fit(stage):
    X, y = make_table()
    history = []

    def stop_at_round_12(progress):
        history.append(progress)
        return (
            progress.stage.startswith(stage)
            and progress.n_rounds == 12
            and progress.validation_score > 0
        )

    model = make_model(callbacks=[stop_at_round_12]).fit(X, y)
    assert history[-1].n_rounds == 12
    assert sum(progress.stage.startswith(stage) for progress in history) == 12
    assert model.score(X, y) > 0.5


def test_warm_start_extends_auto_fit_model():
    X, y = make_table("multiclass", 600)
    model = make_model("multiclass", effort="fast").fit(X, y)
    expected, n_rounds = compute_raw_predictions(model, X), model.n_estimators_
    model.set_params(effort=None, warm_start=True, n_estimators=n_rounds + 3).fit(X, y)
    stages = list(model.staged_decision_function(X))
    assert len(stages) == len(model.train_score_) == n_rounds + 3
    np.testing.assert_array_equal(stages[n_rounds - 1], expected)


def test_merge_ensembles_predicts_weighted_sum():
    X, y = make_table(n_unique_values=8)
    X[:, :2] = (X[:, :2] + 2) * 2
    n_categories = np.array([8, 8, 0, 0, 0, 0])
    ensembles = [
        train_ensemble(X, y, n_rounds=n, learning_rate=0.3, max_depth=n, n_categories=n_categories)
        for n in (5, 2, 3)
    ]
    merged, baseline = merge_ensembles(ensembles, [0.5, 0.2, 0.1]), ensembles[0].baseline_prediction
    check_ensemble(merged, n_categories)
    increments = np.array([predict_ensemble(ensemble, X) - baseline for ensemble in ensembles])
    np.testing.assert_allclose(predict_ensemble(merged, X), baseline + [0.5, 0.2, 0.1] @ increments)


def test_choose_weights_finds_optimal_weights():
    expected = np.array([0.5, 0.0, 0.25])
    np.testing.assert_array_equal(
        choose_weights(lambda w: ((w - expected) ** 2).sum(), 3, 4), expected
    )


def test_split_rows_folds_partition_the_rows():
    held_out = [split_rows(np.arange(103) % 3, 0.2, 7, fold)[1] for fold in range(5)]
    np.testing.assert_array_equal(np.sort(np.concatenate(held_out)), np.arange(103))


def test_gradient_sampling_matches_subsample_and_keeps_large_gradients():
    X, y = make_table(n_rows=20_000)
    y += 30 * (X[:, 0] > 3)  # A few rows that a small uniform sample would miss.
    by_gradient = train_ensemble(X, y, subsample=0.05, sample_by_gradient=True, max_depth=1)
    assert by_gradient.nodes["count"][0] == pytest.approx(1000, rel=0.1)
    unsampled = train_ensemble(X, y, max_depth=1)
    np.testing.assert_allclose(
        predict_ensemble(by_gradient, X), predict_ensemble(unsampled, X), atol=1e-5
    )
    two_threads = train_ensemble(
        X, y, subsample=0.05, sample_by_gradient=True, max_depth=1, n_threads=2
    )
    np.testing.assert_array_equal(two_threads.nodes["count"], by_gradient.nodes["count"])


def test_random_thresholds_are_uniformly_distributed():
    X = np.arange(100.0)[:, None]
    model = train_ensemble(
        X,
        1.0 * (X[:, 0] > 50),
        n_rounds=400,
        learning_rate=1e-6,
        max_depth=1,
        random_thresholds=True,
    )
    counts, _ = np.histogram(model.nodes["threshold"][model.tree_starts[:-1]], 4, (0, 99))
    assert counts == pytest.approx([100] * 4, abs=30)


def test_trial_releases_its_engine(monkeypatch):
    engines, live_engine_counts, original_init = weakref.WeakSet(), [], CpuEngine.__init__

    def record_engine(engine, *args):
        live_engine_counts.append(len(engines))
        engines.add(engine)
        original_init(engine, *args)

    monkeypatch.setattr(CpuEngine, "__init__", record_engine)
    make_model(effort="fast").fit(*make_table(n_rows=100))
    assert len(live_engine_counts) > 5 and max(live_engine_counts) == 0
