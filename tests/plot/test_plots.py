"""The functions of `briskboost.plot`, checked by the artists that they draw."""

import re
from dataclasses import replace

import lightgbm
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

import briskboost
from briskboost import plot
from briskboost.estimators import base
from briskboost.features.derived import ArithmeticFeature, CrossFeature
from tests.support.frames import FRAME_FACTORIES, make_columns
from tests.support.tables import make_model, make_table

DAYS = pd.date_range("2024-01-01", periods=280)


def create_axes():
    return Figure().subplots()


def get_texts(ax):
    """Return the visible texts after a layout, which raises on invalid math text."""
    ax.figure.draw_without_rendering()
    return [text.get_text() for text in ax.figure.findobj(plt.Text) if text.get_visible()]


def fit_root_condition(X, y):
    model = make_model(n_estimators=1, max_depth=1).fit(pd.DataFrame(X), y)
    return get_root_condition(model)


def get_root_condition(model):
    boxes = plot.tree(model, max_depth=1, ax=create_axes()).texts
    return next(box for box in boxes if box.get_position()[0] == 0).get_text().replace("\n", " ")


@pytest.fixture(scope="module")
def model_and_data():
    columns, y = make_columns(n_rows=300)
    columns["few"] = [category and f"category {ord(category)}" for category in columns["few"]]
    X = pd.DataFrame(columns)
    return make_model(n_estimators=8).fit(X, y), X


def test_plots_do_not_parse_user_text_as_math():
    name, category, label = r"$\no{$ name", r"$\no{$ category", r"$\no{$ class"
    X = pd.DataFrame({name: [category, "other"] * 50})
    model = make_model("binary", n_estimators=2).fit(X, [label, "!"] * 50)
    for ax, expected_texts in [
        (plot.importance(model), [name]),
        (plot.shap_summary(model, X), [name, label]),
        (plot.waterfall(model, X), [name, category, label]),
        (plot.dependence(model, X, name), [name, category, label]),
        (plot.tree(model), [name, label]),
    ]:
        assert all(text in " ".join(get_texts(ax)) for text in expected_texts)
        plt.close(ax.figure)


def test_learning_curve_plots_scores_and_marks_best_round():
    X, y = make_table()
    model = make_model(n_estimators=9).fit(X, y)
    ax = create_axes()
    assert plot.learning_curve(model, ax=ax) is ax
    assert [line.get_ydata().tolist() for line in ax.lines] == [model.train_score_.tolist()]
    model.model_ = replace(model.model_, validation_scores=np.array([np.nan, 3, 1, 2]))
    assert "Best: 1 at round 3" in get_texts(plot.learning_curve(model, ax=create_axes()))
    model.scoring = "r2"
    assert "Best: 3 at round 2" in get_texts(plot.learning_curve(model, ax=create_axes()))


def test_importance_sorts_columns_and_sums_the_rest(model_and_data):
    model, X = model_and_data
    ax = plot.importance(model, max_columns=3, ax=create_axes())
    importances = pd.Series(model.feature_importances_, X.columns).sort_values(ascending=False)
    assert_allclose(
        [bar.get_width() for bar in ax.patches], [*importances[:3], importances[3:].sum()]
    )
    assert [t.get_text() for t in ax.get_yticklabels()] == [
        *importances.index[:3],
        "7 other columns",
    ]


def test_shap_summary_plots_every_value_at_its_column(model_and_data):
    model, X = model_and_data
    ax = plot.shap_summary(model, X[X.columns[::-1]], ax=create_axes())
    dots = np.concatenate([collection.get_offsets() for collection in ax.collections])
    values = pd.DataFrame(model.shap_values(X), columns=X.columns)
    for line, label in enumerate(ax.get_yticklabels()):
        actual = dots[dots[:, 1].round() == line, 0]
        assert_allclose(np.sort(actual), np.sort(values[label.get_text()]))
    ax = plot.shap_summary(model, X, max_rows=7, max_columns=2, ax=create_axes())
    assert sum(len(collection.get_offsets()) for collection in ax.collections) == 14


@pytest.mark.parametrize("container", ["pandas nullable", "polars categories", "arrow"])
def test_waterfall_ends_at_prediction_and_labels_values(container):
    columns, y = make_columns()
    X = FRAME_FACTORIES[container](columns)
    model, row = make_model(n_estimators=5).fit(X, y), 4
    ax = plot.waterfall(model, X, row, ax=create_axes())
    assert ax.patches[0].get_x() == pytest.approx(model.expected_value_)
    assert ax.patches[-1].get_x() + ax.patches[-1].get_width() == pytest.approx(
        model.predict(X)[row]
    )
    labels = [label.get_text() for label in ax.get_yticklabels()]
    for name in ("integer", "many", "date"):
        assert f"{name} = {columns[name][row] or 'missing'}" in labels
    assert f"zoned = {columns['zoned'][row]:%Y-%m-%d %H:%M}".removesuffix(" 00:00") in labels


def test_waterfall_defaults_to_predicted_class():
    X, y = make_table("multiclass")
    model = make_model("multiclass", n_estimators=5).fit(X, np.array(list("wxyz"))[y])
    for row in (0, 1, -1):
        ax = plot.waterfall(model, X, row, ax=create_axes())
        assert ax.get_xlabel() == f"Score of class {model.predict(X)[row]}"
    assert plot.waterfall(model, X, output=2, ax=create_axes()).get_xlabel() == "Score of class y"


def test_dependence_plots_every_row_for_every_column_type(model_and_data):
    model, X = model_and_data
    for name, values in zip(X, model.shap_values(X).T, strict=True):
        ax = plot.dependence(model, X, name, ax=create_axes())
        dots = [
            collection.get_offsets()[:, 1]
            for collection in ax.collections
            if collection.get_rasterized()
        ]
        margin_values = [line.get_ydata() for line in ax.lines[1:]]
        assert_allclose(np.sort(np.concatenate(dots + margin_values)), np.sort(values))
        assert ax.get_xlabel().startswith(name)
    assert "2024" in " ".join(get_texts(plot.dependence(model, X, "zoned", ax=create_axes())))


@pytest.mark.parametrize("name", ["float", "many", "date", "duration"])
def test_dependence_labels_all_null_column_as_missing(model_and_data, name):
    model, X = model_and_data
    ax = plot.dependence(model, X[:5].assign(**{name: None}), name, ax=create_axes())
    assert "missing" in map(str.lower, get_texts(ax))


def test_dependence_accepts_sparse_input():
    X, y = make_table(n_rows=200)
    model = make_model(n_estimators=3).fit(sparse := scipy.sparse.csr_array(X * (X > 0)), y)
    ax = plot.dependence(model, sparse, 2, ax=create_axes())
    expected = np.c_[X[:, 2].clip(0), model.shap_values(sparse)[:, 2]]
    assert_allclose(ax.collections[0].get_offsets(), expected)
    assert ax.get_xlabel() == "column 2"


def test_tree_formats_splits_with_input_values():
    indices, hours = np.arange(280), DAYS[0] + pd.to_timedelta(np.arange(280), "h")
    assert fit_root_condition({"n": 10_000_001 + indices % 2}, indices % 2) == "n ≤ 10000001.5"
    assert fit_root_condition({"n": 2**60 + indices % 2}, indices % 2) == f"n ≤ {2**60}"
    assert (
        fit_root_condition({"n": np.where(indices % 2, np.nan, indices)}, indices % 2)
        == "n is not missing"
    )
    assert (
        fit_root_condition({"d": DAYS}, DAYS.day_of_week > 4) == "weekday of d is Monday to Friday"
    )
    assert fit_root_condition({"d": DAYS}, DAYS.day > 9) == "day of the month of d ≤ 9"
    assert fit_root_condition({"d": hours}, hours.hour > 8) == "time of day of d ≤ 08:30"
    assert fit_root_condition({"d": DAYS[:200]}, indices[:200] > 40) == "d ≤ 2024-02-10 12:00"
    assert fit_root_condition({"t": DAYS[:200] - DAYS[0]}, indices[:200] > 40) == "t ≤ 40.5 days"
    categories = np.array(list("abcde"))[indices % 5]
    assert fit_root_condition({"c": categories}, np.isin(categories, ["b", "d"])) == "c is b or d"
    assert (
        fit_root_condition({"c": categories}, ~np.isin(categories, ["b", "d"])) == "c is not b or d"
    )
    high_cardinality = (indices % 40).astype(str)
    assert fit_root_condition({"c": high_cardinality}, indices % 2).startswith(
        "target statistic of c ≤"
    )


@pytest.mark.parametrize(
    ("derived", "feature_label"),
    [
        (ArithmeticFeature([0, 1], "+", -1.0), "a - b"),
        (CrossFeature.from_columns([2, 3]), "target statistic of c & d"),
    ],
)
def test_tree_formats_derived_features(monkeypatch, derived, feature_label):
    a, b, c, d = np.random.default_rng(0).integers(6, size=(4, 900))
    learn_schema = base.learn_schema
    monkeypatch.setattr(
        base, "learn_schema", lambda *a: replace(learn_schema(*a), derived=[derived])
    )
    X = {"a": a, "b": b, "c": c.astype(str), "d": d.astype(str)}
    y = a > b if isinstance(derived, ArithmeticFeature) else (c + d) % 2
    assert fit_root_condition(X, y).startswith(f"{feature_label} ≤")


def test_tree_shows_leaf_mean_of_truncated_subtree():
    X, y = make_table()
    model = make_model(n_estimators=1, max_depth=4).fit(X, y)
    root, tree_predictions = (
        model.model_.ensemble.nodes[0],
        model.predict(X) - model.model_.ensemble.baseline_prediction,
    )
    left = X[:, root["feature"]] <= root["threshold"]
    actual_texts = get_texts(plot.tree(model, max_depth=1, ax=create_axes()))
    assert any(
        text.startswith(f"{tree_predictions[left].mean():+.3g}\n{left.sum()} rows")
        for text in actual_texts
    )


def test_tree_formats_imported_high_cardinality_split():
    codes = np.arange(6000) % 300
    X = pd.DataFrame({"c": pd.Categorical(np.char.add("L", codes.astype(str)))})
    options = {"min_data_per_group": 1, "max_cat_threshold": 300, "max_bin": 400, "cat_smooth": 1}
    booster = lightgbm.LGBMRegressor(n_estimators=6, n_jobs=1, verbose=-1, **options)
    model = briskboost.from_model(booster.fit(X, np.sin(codes)))
    negated, listed = re.fullmatch(
        r"c is (not )?(.*) or \d+ more", get_root_condition(model)
    ).groups()
    listed_rows = pd.DataFrame({"c": listed.split(", ")})
    nodes, leaves = model.model_.ensemble.get_tree(0), model.apply(listed_rows)[:, 0]
    parents = {left + side: i for i, left in enumerate(nodes["left"]) if left for side in (0, 1)}
    for node in leaves:
        while parents[node]:
            node = parents[node]
        assert node == (2 if negated else 1)
    with pytest.raises(ValueError, match="no scores by round"):
        plot.learning_curve(model)


def test_plots_accept_model_without_splits():
    X = np.zeros((30, 2))
    model = make_model(n_estimators=1).fit(X, np.ones(30))
    assert "0.0%" in get_texts(plot.importance(model, ax=create_axes()))
    assert "+0\n30 rows" in get_texts(plot.tree(model, ax=create_axes()))
    assert "column 0 = 0" in get_texts(plot.waterfall(model, X, ax=create_axes()))
    assert "column 1" in get_texts(plot.shap_summary(model, X, ax=create_axes()))


def test_invalid_arguments_raise_before_figure_is_created(model_and_data):
    model, X = model_and_data
    figures = plt.get_fignums()
    for message, draw in {
        "no column named 'absent'": lambda: plot.dependence(model, X, "absent"),
        "column must be an integer below 10": lambda: plot.dependence(model, X, 10),
        "row must be an integer below 300": lambda: plot.waterfall(model, X, 300),
        "output must be an integer below 1": lambda: plot.shap_summary(model, X, output=1),
        "index must be an integer below 8": lambda: plot.tree(model, 8),
        "max_columns must be a positive": lambda: plot.importance(model, max_columns=0),
        "no rows": lambda: plot.shap_summary(model, X[:0].astype({"decimal": float})),
    }.items():
        with pytest.raises(ValueError, match=message):
            draw()
    with pytest.raises(NotFittedError):
        plot.waterfall(make_model(), X)
    assert plt.get_fignums() == figures
