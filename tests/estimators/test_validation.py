"""Early stopping with `scoring`, `cv` and `groups`, and the coverage of prediction intervals."""

import numpy as np
import pytest
import sklearn
from sklearn import metrics
from sklearn.model_selection import GroupKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from briskboost import GradientBoostingRanker, load
from tests.support.tables import assert_same_model, make_model, make_table


@pytest.mark.parametrize(
    ("task", "scoring", "metric"),
    [
        (
            "binary",
            "roc_auc",
            lambda y, proba, **kwargs: metrics.roc_auc_score(y, proba[:, 1], **kwargs),
        ),
        (
            "multiclass",
            "f1_macro",
            lambda y, proba, **kwargs: metrics.f1_score(
                y, proba.argmax(1), average="macro", **kwargs
            ),
        ),
        ("regression", metrics.make_scorer(metrics.r2_score), metrics.r2_score),
    ],
)
def test_scoring_controls_early_stopping(task, scoring, metric):
    X, y = make_table(task)
    weights = np.linspace(1, 3, 300)
    validation = {"X_val": X[700:], "y_val": y[700:], "sample_weight_val": weights}
    model = make_model(task, n_estimators=500, scoring=scoring, n_iter_no_change=3).fit(
        X[:700], y[:700], **validation
    )
    stages = getattr(model, "staged_predict_proba", model.staged_predict)(X[700:])
    expected = [metric(y[700:], stage, sample_weight=weights) for stage in stages]
    np.testing.assert_allclose(model.validation_score_[:-3], expected)
    assert model.n_estimators_ == 1 + model.validation_score_.argmax()


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("cv", [TimeSeriesSplit(4), GroupKFold(4)])
def test_cv_selects_holdout_inside_pipeline(cv, routing, tmp_path):
    X, y = make_table()
    groups = np.arange(1000) % 37 if isinstance(cv, GroupKFold) else None
    stopping = {"n_estimators": 500, "n_iter_no_change": 2}
    model = make_model(cv=cv, scoring="neg_mean_absolute_error", **stopping)
    with sklearn.config_context(enable_metadata_routing=routing):
        step = model.set_fit_request(groups=True) if routing else model
        fit_params = {"groups" if routing else "gradientboostingregressor__groups": groups}
        make_pipeline(FunctionTransformer(np.negative), step).fit(X, y, **fit_params)
    *_, (train, test) = cv.split(X, y, groups)
    expected = make_model(scoring=model.scoring, **stopping)
    assert_same_model(model, expected.fit(-X[train], y[train], X_val=-X[test], y_val=y[test]))
    model.save(tmp_path / "model")
    assert_same_model(load(tmp_path / "model"), model)


def test_holdout_does_not_split_groups():
    X, y = make_table()
    X[:, 0], group_sizes = np.arange(1000) // 20, []

    def record_group_sizes(model, X_val, y_val):
        group_sizes.append(np.unique(X_val[:, 0], return_counts=True)[1].tolist())
        return model.score(X_val, y_val)

    make_model(n_estimators=1, n_iter_no_change=1, scoring=record_group_sizes).fit(
        X, y, groups=X[:, 0]
    )
    assert group_sizes == [[20] * 5]


@pytest.mark.parametrize(
    ("parameters", "fit_params", "message"),
    [
        ({"n_estimators": 5, "cv": 3}, {}, "cv would be ignored"),
        ({"n_estimators": 5, "scoring": "r2"}, {}, "scoring would be ignored"),
        ({"n_estimators": 5}, {"groups": np.arange(1000)}, "groups would be ignored"),
        ({"cv": 3}, {"groups": np.arange(1000)}, "would ignore groups"),
        ({"cv": 3, "validation_fraction": 0.2}, {}, "because cv"),
        ({"cv": [([0, 1, 2], [2, 3])]}, {}, "separate rows"),
        ({"scoring": "nonsense"}, {}, "nonsense"),
        ({"scoring": lambda model, X, y: np.nan}, {}, "NaN"),
        ({"scoring": lambda model, X, y: model.predict(X + 1).sum()}, {}, "only on the X"),
        ({"intervals": True}, {"groups": np.arange(1000) % 9}, "10 groups"),
    ],
)
def test_ignored_or_invalid_validation_settings_raise(parameters, fit_params, message):
    with pytest.raises(ValueError, match=message):
        make_model(**parameters).fit(*make_table(), **fit_params)


def test_predict_interval_has_nominal_coverage_and_adaptive_width():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (26_000, 3))
    y = 3 * X[:, 0] + np.exp(1.5 * X[:, 1]) * rng.standard_normal(len(X))
    model = make_model(intervals=True, effort="fast").fit(X[:6000], y[:6000])
    assert_same_model(model, make_model(effort="fast").fit(X[:6000], y[:6000]))
    X, y = X[6000:], y[6000:]
    for coverage in (0.5, 0.9):
        lower, upper = model.predict_interval(X, coverage).T
        assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(coverage, abs=0.02)
    assert np.mean(upper - lower) < 0.95 * 2 * np.quantile(np.abs(y - model.predict(X)), 0.9)
    assert np.corrcoef(upper - lower, np.exp(1.5 * X[:, 1]))[0, 1] > 0.9
    assert np.isinf(model.predict_interval(X[:1], 0.99999)).all()
    with pytest.raises(ValueError, match="coverage"):
        model.predict_interval(X, 90)


def compute_mean_ndcg(y, scores, groups):
    queries = groups == np.unique(groups)[:, None]
    return np.mean([metrics.ndcg_score([y[rows]], [scores[rows]]) for rows in queries])


@pytest.mark.parametrize(
    "scoring",
    [
        metrics.make_scorer(compute_mean_ndcg),
        lambda model, X, y, groups: compute_mean_ndcg(y, model.predict(X), groups),
    ],
)
def test_ranker_scoring_receives_validation_groups(scoring):
    X, y = make_table("multiclass", n_rows=300)
    queries = np.array(list("abcdef"))[np.arange(300) // 50]
    model = GradientBoostingRanker(n_estimators=2, scoring=scoring)
    validation = {"X_val": X[200:], "y_val": y[200:], "groups_val": queries[200:]}
    model.fit(X[:200], y[:200], groups=queries[:200], **validation)
    expected = compute_mean_ndcg(y[200:], model.predict(X[200:]), queries[200:])
    assert model.validation_score_[-1] == pytest.approx(expected)

    model.set_params(n_iter_no_change=5, cv=[(np.arange(200), np.arange(200, 300))])
    assert model.fit(X, y, groups=queries).validation_score_[-1] == pytest.approx(expected)
