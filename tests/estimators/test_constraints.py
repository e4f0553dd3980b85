"""Monotonic and interaction constraints on input columns, and the order of quantiles."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from briskboost import GradientBoostingClassifier as Classifier
from briskboost import GradientBoostingRanker as Ranker
from briskboost import GradientBoostingRegressor as Regressor
from briskboost import GradientBoostingSurvival as Survival
from briskboost import load
from briskboost.losses import Custom, Quantile
from tests.support.tables import GROWTH_POLICY_PARAMS, make_model, make_table

MONOTONIC_CASES = [
    *((Regressor, loss, np.exp) for loss in ("absolute_error", "huber", "poisson", "gamma")),
    (Regressor, Quantile([0.1, 0.5, 0.9]), np.exp),
    (Regressor, Custom(lambda y, raw: abs(y - raw)), np.exp),
    (Regressor, "tweedie", lambda y: np.exp(np.column_stack([y, -y]))),
    (Classifier, "log_loss", lambda y: y > 0),
    (Classifier, "exponential", lambda y: y > 0),
    (Ranker, "ndcg", lambda y: np.digitize(y, [0, 1])),
    *((Survival, loss, lambda y: np.c_[np.exp(y), y < 1]) for loss in ("cox", "log_normal")),
]
hypothesis_settings = settings(max_examples=6, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 999)
growth_policies = st.sampled_from(GROWTH_POLICY_PARAMS)
learning_rates = st.sampled_from([0.1, 0.7])


@pytest.mark.parametrize(("estimator_class", "loss", "make_target"), MONOTONIC_CASES)
@hypothesis_settings
@given(
    seed=seeds,
    growth_params=growth_policies,
    learning_rate=learning_rates,
    missing=st.sampled_from([0, 0.2]),
)
def test_monotonic_cst_gives_monotonic_predictions(
    estimator_class, loss, make_target, seed, growth_params, learning_rate, missing
):
    X, y = make_table(n_rows=400, n_features=4, seed=seed, missing=missing)
    X, directions = pd.DataFrame(X, columns=list("abcd")), {"a": 1, "c": -1}
    model = estimator_class(
        loss=loss,
        n_estimators=10,
        learning_rate=learning_rate,
        monotonic_cst=directions,
        **growth_params,
    )
    model.fit(X, make_target(y), groups=np.arange(400) % 20 if estimator_class is Ranker else None)
    for column, direction in directions.items():
        grid = X.iloc[np.arange(40).repeat(50)].assign(**{column: [*np.linspace(-3, 3, 50)] * 40})
        scores = getattr(model, "decision_function", model.predict)(grid).reshape(40, 50, -1)
        assert (direction * np.diff(scores, axis=1) >= 0).all()


@hypothesis_settings
@given(
    seed=seeds,
    growth_params=growth_policies,
    learning_rate=learning_rates,
    vector_leaves=st.booleans(),
)
def test_quantiles_never_cross(seed, growth_params, learning_rate, vector_leaves):
    X, y = make_table(n_rows=300, seed=seed, missing=0.1)
    options = {"learning_rate": learning_rate, "vector_leaves": vector_leaves, **growth_params}
    model = Regressor(loss=Quantile([0.4, 0.45, 0.5]), n_estimators=20, **options).fit(X, y)
    assert (np.diff(list(model.staged_predict(make_table(missing=0.1)[0] * 2))) >= 0).all()


def make_frame(seed=0):
    X, y = make_table(n_rows=600, n_features=4, seed=seed)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta((X[:, 0] * 200).round(), "D")
    frame = pd.DataFrame(
        {"day": days, "kind": X[:, 1].round(2).astype(str), "a": X[:, 2], "b": X[:, 3]}
    )
    return frame, y * X[:, 2] + days.day_of_week * (1 + X[:, 3])


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
@hypothesis_settings
@given(seed=seeds, growth_params=growth_policies)
def test_interaction_cst_makes_groups_additive(loss, seed, growth_params):
    X, y = make_frame(seed)
    model = Regressor(
        loss=loss, n_estimators=15, interaction_cst=[["day", 2]], **growth_params
    ).fit(X, y)
    reversed_X, group_columns = X[::-1].reset_index(drop=True), ["day", "a"]
    swapped = X.assign(**reversed_X[group_columns]), reversed_X.assign(**X[group_columns])
    np.testing.assert_allclose(
        sum(map(model.predict, swapped)), model.predict(X) + model.predict(reversed_X), atol=1e-9
    )


@pytest.mark.parametrize(
    ("name", "max_features_per_path"), [("no_interactions", 1), ("pairwise", 2)]
)
def test_named_interaction_cst_limits_features_per_path(name, max_features_per_path):
    model = Regressor(n_estimators=9, max_depth=2 + max_features_per_path, interaction_cst=name)
    ensemble = model.fit(*make_table()).model_.ensemble

    def collect_path_features(tree, node):
        if not (left := tree["left"][node]):
            return [set()]
        child_paths = collect_path_features(tree, left) + collect_path_features(tree, left + 1)
        return [path | {tree["feature"][node]} for path in child_paths]

    paths = [path for i in range(9) for path in collect_path_features(ensemble.get_tree(i), 0)]
    assert max(map(len, paths)) == max_features_per_path


def test_monotonic_cst_on_date_excludes_calendar_features():
    X, y = make_frame()
    model = Regressor(n_estimators=20, monotonic_cst=[1, 0, 0, 0]).fit(X, y + X["day"].rank() / 99)
    differences = np.diff(
        model.predict(X.iloc[[0] * 900].assign(day=pd.date_range("2019", periods=900)))
    )
    assert (differences >= 0).all() and differences.any()


@pytest.mark.parametrize(
    ("task", "parameters", "message"),
    [
        ("multiclass", {"monotonic_cst": {"a": 1}}, "monotonic_cst cannot be"),
        ("regression", {"monotonic_cst": {"a": 1}, "loss": "gaussian"}, "monotonic_cst cannot be"),
        (
            "regression",
            {"monotonic_cst": {"a": 1}, "loss": Quantile([0.1, 0.9]), "vector_leaves": True},
            "vector_leaves",
        ),
        ("regression", {"monotonic_cst": {"kind": 1}}, "'kind' .* a category that has no order"),
        ("regression", {"monotonic_cst": {"c": 1}}, "'c', which is not a column"),
        ("regression", {"monotonic_cst": {"a": 2}}, "-1, 0 or 1"),
        ("regression", {"monotonic_cst": [1, 0]}, "2 entries"),
        ("regression", {"interaction_cst": [["a", 9]]}, "9, which is not a column"),
        ("regression", {"interaction_cst": ["a", "b"]}, "groups of columns"),
    ],
)
def test_invalid_constraints_raise(task, parameters, message):
    with pytest.raises(ValueError, match=message):
        make_model(task, **parameters).fit(make_frame()[0], make_table(task, 600)[1])


@pytest.mark.parametrize("container", ["pandas", "polars", "arrow", "pandas on arrow", "intervals"])
@pytest.mark.parametrize("parameters", [{"n_estimators": 30}, {"effort": "fast"}], ids=str)
def test_monotonic_cst_accepts_ordered_categorical(container, parameters, tmp_path):
    grades = ["low", "medium", "high", "extreme", "absent"]
    if container == "intervals":
        grades = pd.interval_range(8, 13)
    rng = np.random.default_rng(0)
    codes = np.append(np.arange(4), rng.integers(4, size=400))
    y = np.array([0, 2, 1, 3])[codes] + 0.1 * rng.normal(size=len(codes))
    X = pd.DataFrame({"grade": pd.Categorical.from_codes(codes, grades, ordered=True)})
    if container == "polars":
        X = pl.DataFrame({"grade": pl.Series(X["grade"].tolist(), dtype=pl.Enum(grades))})
    elif container == "arrow":
        X = pa.table(X)
    elif container == "pandas on arrow":
        X = pa.table(X).to_pandas(types_mapper=pd.ArrowDtype)
    model = make_model(monotonic_cst={"grade": 1}, **parameters).fit(X, y)
    model.save(tmp_path / "model")
    predictions = load(tmp_path / "model").predict(X)[:4]
    assert (np.diff(predictions) >= 0).all()
    np.testing.assert_allclose(predictions, [0, 1.5, 1.5, 3], atol=0.3)
    assert model.predict_row({"grade": grades[3]}) == predictions[3]
    assert b"absent" not in (tmp_path / "model").read_bytes()
    model.set_params(effort=None, warm_start=True, n_estimators=model.n_estimators_ + 5).fit(X, y)
    assert (np.diff(model.predict(X)[:4]) >= 0).all()


def test_monotonic_cst_rejects_unsorted_duration_categories():
    durations = pd.to_timedelta([2, 1, 3], "D")
    X = pd.DataFrame({"term": pd.Categorical.from_codes([0, 1, 2] * 20, durations, ordered=True)})
    with pytest.raises(ValueError, match="not in the order of their values"):
        make_model(n_estimators=2, monotonic_cst={"term": 1}).fit(X, np.arange(60) % 3)
