"""Library-specific conventions that an import reproduces: objectives, ties, nulls and labels."""

import json

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost as xgb
from numpy.testing import assert_allclose, assert_array_equal

from briskboost import from_model, losses
from tests.interop.test_importers import (
    DATASETS,
    assert_predictions_match,
    make_categorical_reference,
    make_reference,
    save_and_load,
)
from tests.interop.test_onnx import assert_onnx_matches, run_onnx

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

ROW_COUNT = 400


@pytest.mark.parametrize(
    ("library", "task", "parameters"),
    [
        ("xgboost", "binary", {"objective": "binary:logitraw"}),
        ("xgboost", "binary", {"objective": "binary:hinge"}),
        ("xgboost", "multilabel", {"objective": "binary:logitraw"}),
        ("xgboost", "multilabel", {"objective": "binary:hinge"}),
        ("xgboost", "regression", {"objective": "binary:hinge"}),
        ("xgboost", "regression", {"objective": "reg:squaredlog1perror"}),
        ("xgboost", "regression", {"objective": "reg:normal"}),
        ("xgboost", "regression", {"objective": "reg:expectileerror", "expectile_alpha": 0.8}),
        *(
            ("xgboost", "regression", {"objective": f"reg:{name}error", f"{name}_alpha": alphas})
            for name in ("quantile", "expectile")
            for alphas in ([0.0, 0.5, 1.0], [0.5, 0.5, 0.51], [1.0])
        ),
        ("lightgbm", "regression", {"reg_sqrt": True}),
        ("lightgbm", "regression", {"objective": "cross_entropy_lambda"}),
    ],
)
def test_import_reproduces_objective_transform(library, task, parameters, tmp_path):
    X, target = DATASETS["regression"]
    y = {
        "binary": target > 150,
        "multilabel": np.column_stack([target > 100, target > 200, X[:, 0] > 0]).astype(int),
        "regression": (target - 150) if "reg_sqrt" in parameters else (target > 150) * 1.0,
    }[task]
    reference = make_reference(library, task, **parameters).fit(X, y)
    model = save_and_load(from_model(reference), tmp_path)
    assert_predictions_match(model, reference, X)
    assert_array_equal(model.predict_row(X[0]), model.predict(X)[0])
    assert_array_equal(list(model.staged_predict(X))[-1], model.predict(X))
    assert_onnx_matches(model, X, tmp_path / "model.onnx")


def test_custom_loss_rejects_import_only_link():
    with pytest.raises(ValueError, match="link must be one of 'identity', 'log', 'logit', not"):
        losses.Custom(lambda y, raw: (y - raw) ** 2, link="step")


@pytest.mark.parametrize("base_score", [1e-9, 0.3, 1 - 1e-5, 1 - 1e-7])
@pytest.mark.parametrize(
    "objective",
    [
        "binary:logistic",
        "reg:logistic",
        "count:poisson",
        "reg:tweedie",
        "reg:gamma",
        "survival:cox",
    ],
)
def test_xgboost_intercept_matches_margin(objective, base_score):
    X, y = DATASETS["regression"]
    parameters = {"objective": objective, "base_score": base_score, "nthread": 1}
    booster = xgb.train(parameters, xgb.DMatrix(X, y / 400), 0)
    expected = booster.inplace_predict(X[:1], predict_type="margin")
    assert_allclose(
        from_model(booster).model_.ensemble.baseline_prediction, expected, rtol=1e-6, atol=1e-7
    )


@pytest.mark.parametrize(
    ("objective", "version", "expected"),
    [
        ("reg:logistic", [3, 1, 3], 1e-9),
        ("reg:logistic", [3, 2, 0], 1e-6),
        ("count:poisson", [3, 4, 1], 1e-9),
        ("count:poisson", [3, 5, 0], 1e-6),
    ],
)
def test_xgboost_base_score_clamp_follows_saved_version(objective, version, expected, tmp_path):
    """The expected values are the predictions of those releases."""
    X, y = DATASETS["regression"]
    booster = xgb.train({"objective": objective, "base_score": 1e-9}, xgb.DMatrix(X, y / 400), 0)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(json.loads(booster.save_raw("json")) | {"version": version}))
    assert_allclose(from_model(path).predict(X[:1]), expected, rtol=1e-5)


def make_tied_data():
    """The rows with X == 1 have equal class counts, so their raw score is 0."""
    X = np.repeat([[0.0], [1.0], [2.0]], 20, axis=0)
    return X, np.array([0] * 20 + [0, 1] * 10 + [1] * 20)


@pytest.mark.parametrize(
    ("library", "parameters", "tied_label"),
    [
        ("exact", {}, 1),
        ("exact", {"loss": "exponential"}, 1),
        ("histogram", {}, 0),
        ("lightgbm", {"n_rounds": 2}, 0),
        ("xgboost", {}, 0),
        ("xgboost", {"objective": "binary:hinge", "base_score": 0, "n_rounds": 1}, 0),
    ],
)
def test_zero_raw_score_follows_library_tie_rule(library, parameters, tied_label, tmp_path):
    X, y = make_tied_data()
    reference = make_reference(library, "binary", **parameters).fit(X, y)
    model, expected = save_and_load(from_model(reference), tmp_path), reference.predict(X)
    assert abs(model.decision_function(X)[20]) < 1e-7 and expected[20] == tied_label
    assert_predictions_match(model, reference, X)
    for _ in range(2):  # The second call takes the single-row fast path.
        assert model.predict_row(X[20]) == model.predict(X[20:21])[0] == tied_label
    assert model.predict_row([1.0]) == tied_label
    assert all(labels[20] == tied_label for labels in model.staged_predict(X))
    assert_array_equal(run_onnx(model, X, tmp_path / "model.onnx")["label"], expected)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_raw_score_that_rounds_to_half_probability_predicts_negative_class(library):
    X, y = make_tied_data()
    epsilon = np.finfo(np.float32 if library == "xgboost" else np.float64).eps
    labels = []
    for multiple in (0.2, 0.7, 0.8, 2):
        # With one round, the raw score of the rows with X == 2 is the leaf value.
        parameters = {"learning_rate": float(multiple * epsilon / 2), "reg_lambda": 0}
        reference = make_reference(library, "binary", 1, **parameters).fit(X, y)
        assert_array_equal(from_model(reference).predict(X), reference.predict(X))
        labels.append(reference.predict(X)[-1])
    assert labels == [0, 0, 1, 1]


def test_refit_resets_decision_threshold():
    X, y = make_tied_data()
    model = from_model(make_reference("exact", "binary").fit(X, y)).set_params(n_jobs=1)
    assert model.fit(X[20:40], y[20:40]).predict(X[20:21]) == 0


def make_nullable_labels(labels, effects):
    codes = np.arange(ROW_COUNT) % len(labels)
    return [labels[code] for code in codes], np.array(effects, float)[codes]


@pytest.mark.parametrize("labels", [["a", "b", "c", None], [5, 7, 9, None]])
@pytest.mark.parametrize("container", ["pandas", "polars", "array"])
def test_histogram_booster_none_category(container, labels, tmp_path):
    def make_table(values):
        if container == "polars":
            return pl.DataFrame({"label": values})
        X = pd.DataFrame({"label": pd.Series(values, dtype=object)})
        return X if container == "pandas" else X.to_numpy()

    values, y = make_nullable_labels(labels, [0, 1, 2, 10])
    reference = make_reference("histogram", categorical_features=[0]).fit(make_table(values), y)
    model = save_and_load(from_model(reference), tmp_path)
    X = make_table([*values, labels[0] * 4])  # The last label is unseen.
    assert_predictions_match(model, reference, X)
    assert_allclose(model.predict_row([None]), reference.predict(X)[3])
    if container == "pandas":
        assert_onnx_matches(model, X, tmp_path / "model.onnx")


def test_histogram_booster_that_separates_none_from_nan_raises():
    values, y = make_nullable_labels(["a", "b", None, np.nan], [0, 1, 10, -10])
    X = pd.DataFrame({"label": pd.Series(values, dtype=object)})
    reference = make_reference("histogram", categorical_features=[0])
    with pytest.raises(ValueError, match="'label' had both None and NaN"):
        from_model(reference.fit(X, y))
    reference.set_params(max_leaf_nodes=2).fit(X, np.abs(y) == 10)
    assert_predictions_match(from_model(reference), reference, X)


def make_rating_table(rating_labels, ordered):
    generator = np.random.default_rng(0)
    codes, store = generator.integers(5, size=ROW_COUNT), generator.integers(1, 5, ROW_COUNT)
    rating = pd.Categorical.from_codes(codes, rating_labels, ordered=ordered)
    return pd.DataFrame({"rating": rating, "store": store}), codes + 3 * (store % 2)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("labels", [[1, 2, 3, 4, 5], list("abcde")])
def test_lightgbm_labels_of_numerical_feature(labels, ordered):
    """The only label list belongs to `rating`, but the only categorical feature is `store`."""
    X, y = make_rating_table(labels, ordered)
    reference = make_categorical_reference("lightgbm").fit(X, y, categorical_feature=["store"])
    non_categorical_X = X.assign(rating=X["rating"].tolist())
    assert_predictions_match(
        from_model(reference, categories={"rating": labels}), reference, non_categorical_X, X
    )
    with pytest.raises((ValueError, TypeError), match=r"ambiguous|holds text"):
        from_model(reference).predict(non_categorical_X)


def test_lightgbm_labels_raise_if_codes_exceed_label_count():
    X, y = make_rating_table(list("abcde"), ordered=True)
    reference = make_categorical_reference("lightgbm").fit(
        X.assign(store=X["store"] * 9), y, categorical_feature=[1]
    )
    with pytest.raises(ValueError, match="ambiguous"):
        from_model(reference)


def test_lightgbm_infers_labels_that_categories_omits():
    X, y = make_rating_table([1, 2, 3, 4, 5], ordered=True)
    X["store"] = pd.Categorical(X["store"] * 10)
    X["is_open"] = np.arange(ROW_COUNT) % 2
    reference = make_categorical_reference("lightgbm").fit(X, y)
    assert_predictions_match(
        from_model(reference, categories={"rating": [1, 2, 3, 4, 5]}), reference, X
    )
    with pytest.raises(ValueError, match="ambiguous"):
        from_model(reference, categories={"store": [10, 20, 30, 40]})


def test_lightgbm_categories_overrides_saved_labels():
    X, y = make_rating_table(list("abcde"), ordered=False)
    reference = make_categorical_reference("lightgbm").fit(X, y)
    renamed = X.assign(rating=X["rating"].cat.rename_categories(str.upper))
    assert_predictions_match(
        from_model(reference, categories={"rating": "ABCDE"}), reference, renamed, X
    )


def test_lightgbm_offset_with_sigmoid_raises():
    with pytest.raises(ValueError, match=r"offset=True .*sigmoid=0\.5"):
        from_model(
            make_reference("lightgbm", "binary", sigmoid=0.5).fit(*DATASETS["binary"]), offset=True
        )


@pytest.mark.parametrize("row_count", [1, 5, ROW_COUNT])
def test_xgboost_matches_multiindex_columns(row_count, tmp_path):
    X, y = make_rating_table(list("abcde"), ordered=False)
    X.columns = pd.MultiIndex.from_tuples([("rating", "last"), ("store", 2)])
    reference = make_categorical_reference("xgboost").fit(X, y)
    model = save_and_load(from_model(reference, categories={("rating", "last"): "abcde"}), tmp_path)
    X = X[:row_count]
    assert_predictions_match(model, reference, X.iloc[:, ::-1], X)
    assert model.predict_row(X.iloc[0]) == model.predict(X)[0]


def test_ranker_with_classification_objective_predicts_probabilities(tmp_path):
    X, y = DATASETS["binary"]
    reference = lgb.LGBMRanker(objective="binary", n_estimators=4, n_jobs=1, verbose=-1)
    reference.fit(X, y, group=[len(y)])
    assert_predictions_match(save_and_load(from_model(reference), tmp_path), reference, X)


def test_xgboost_regressor_that_predicts_class_indices_raises():
    reference = make_reference("xgboost", objective="multi:softmax", num_class=3).fit(
        *DATASETS["multiclass"]
    )
    with pytest.raises(ValueError, match="multi:softmax"):
        from_model(reference)
