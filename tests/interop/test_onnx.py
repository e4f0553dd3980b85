"""ONNX Runtime reproduces briskboost's predictions from the unencoded input columns."""

import datetime
import os
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes
from sklearn.exceptions import NotFittedError

from briskboost import GradientBoostingRanker, GradientBoostingSurvival, from_model, losses
from briskboost.data import dates
from briskboost.estimators import base
from briskboost.features.derived import ArithmeticFeature, CrossFeature
from briskboost.interop.onnx.features import add_calendar_features
from briskboost.interop.onnx.graph import OnnxGraphBuilder
from briskboost.model.ensemble import Ensemble
from tests.interop.test_importers import (
    insert_missing,
    make_categorical_reference,
    make_categorical_table,
    make_reference,
)
from tests.support.edges import find_threshold_rows, make_threshold_matrix
from tests.support.frames import make_columns
from tests.support.tables import GROWTH_POLICY_PARAMS, make_model, make_table

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx") / "model.onnx"


def create_session(model):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options)


def convert_input(column, onnx_type):
    """Convert `column` to the input type `onnx_type`, as docs/serving.md describes."""
    if onnx_type == "tensor(string)":
        return column.to_numpy(object)
    if onnx_type == "tensor(int64)":
        return column.to_numpy(np.int64, na_value=-(2**63))
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz)
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    return column.astype(float).to_numpy()


def run_onnx(model, X, path, **extra_inputs):
    model.to_onnx(path)
    session = create_session(str(path))
    if isinstance(X, np.ndarray):
        feed = {"X": X.astype(float)}
    else:
        pairs = zip(X, session.get_inputs(), strict=False)
        feed = {
            value_info.name: convert_input(X[name], value_info.type) for name, value_info in pairs
        }
    names = [value_info.name for value_info in session.get_outputs()]
    return dict(zip(names, session.run(None, feed | extra_inputs), strict=True))


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-7 * np.abs(expected).max())


def assert_onnx_matches(model, X, path, **offset):
    outputs = run_onnx(model, X, path, **offset)
    if hasattr(model, "predict_proba"):
        assert_close(outputs["probabilities"], model.predict_proba(X, **offset))
        assert outputs["label"].tolist() == model.predict(X, **offset).tolist()
    else:
        assert_close(outputs["prediction"], model.predict(X, **offset))
    return outputs


def patch_derived_features(monkeypatch, *derived):
    learn = base.learn_schema
    monkeypatch.setattr(base, "learn_schema", lambda *a: replace(learn(*a), derived=[*derived]))


def assert_splits_on(model, features):
    nodes = model.model_.ensemble.nodes
    assert set(features) <= set(nodes["feature"][nodes["left"] > 0])


@pytest.mark.parametrize("shape", GROWTH_POLICY_PARAMS)
def test_to_onnx_matches_on_real_data_and_thresholds(shape, path):
    X, y = load_diabetes(return_X_y=True)
    X = insert_missing(X)
    model = make_model(n_estimators=8, **shape).fit(X, y)
    non_finite_rows = [
        insert_missing(X[:, ::-1], missing_value)[:, ::-1]
        for missing_value in (np.nan, np.inf, -np.inf)
    ]
    assert_onnx_matches(
        model, np.vstack([X, make_threshold_matrix(model, X), *non_finite_rows]), path
    )
    assert_onnx_matches(model, X[:1], path)


@pytest.mark.parametrize(
    ("task", "parameters"),
    [("regression", {}), ("binary", {}), ("multiclass", {"vector_leaves": True})],
)
def test_to_onnx_matches_on_all_column_types(task, parameters, path):
    def make_frame(seed):
        columns, y = make_columns(task, seed=seed)
        return pd.DataFrame(columns).astype({"date": "M8[s]"}), y

    X, y = make_frame(0)
    y = y if task == "regression" else np.array(["a", "b", "ç", "d"])[y]
    model = make_model(task, n_estimators=30, categorical_features=["decimal"], **parameters)
    assert model.fit(X, y).feature_importances_.all()
    new_X = make_frame(1)[0]
    new_X.loc[::5, ["few", "many", "decimal"]] = "unseen", "unseen", 77
    new_X[["moment", "zoned"]] += pd.Timedelta(days=400, seconds=0.25)
    assert_onnx_matches(model, pd.concat([X, new_X]), path)


def test_to_onnx_matches_with_derived_features(path, monkeypatch):
    generator = np.random.default_rng(0)
    a, b = generator.integers(-9, 9, (2, 2000)) / 4
    c, d = generator.integers([40, 5], size=(2000, 2)).T
    X = pd.DataFrame({"a": a, "b": b, "c": c.astype(str), "d": d, "unused": 0.0})
    X[:100] = X[:100].mask(generator.random((100, 5)) < 0.3)
    y = np.sin(a * b) + np.tanh(a / (b + 1e-3)) + (a - b / 3 > 0) + c * d % 3
    arithmetic_features = (
        ArithmeticFeature([0, 1], "+", -1 / 3),
        ArithmeticFeature([0, 1], "*"),
        ArithmeticFeature([0, 1], "/"),
    )
    patch_derived_features(monkeypatch, *arithmetic_features, CrossFeature.from_columns([2, 3]))
    model = make_model(n_estimators=20, categorical_features=["d"]).fit(X[:600], y[:600])
    first_derived = model.model_.schema.feature_columns.index((0, 1))
    assert_splits_on(
        model, [first_derived, first_derived + 1, first_derived + 2, first_derived + 4]
    )
    # With these values of b, each derived feature equals a.
    threshold_rows = []
    for feature, b in ((first_derived, 0.0), (first_derived + 1, 1.0), (first_derived + 2, 1.0)):
        rows, _, values = find_threshold_rows(
            model.model_.ensemble, X, model.apply(X), {feature: 0}
        )
        threshold_rows.append(X.iloc[rows].assign(a=values, b=b))
    assert_onnx_matches(model, pd.concat([X, X.assign(a=np.inf, d=9), *threshold_rows]), path)


def test_auto_fit_model_supports_to_onnx_and_shap_values(path):
    generator = np.random.default_rng(0)
    (a, b), (c, d) = generator.normal(size=(2, 1200)), generator.integers(6, size=(2, 1200))
    X = pd.DataFrame({"a": a, "b": b, "c": c.astype(str), "d": d.astype(str)})
    model = make_model(n_jobs=1).fit(
        X, 3 * np.sin(3 * (a - b)) + (c + d) % 3 + generator.random(1200)
    )
    assert model.model_.schema.derived
    assert_onnx_matches(model, X := X[:50], path)
    assert_close(model.expected_value_ + model.shap_values(X).sum(axis=1), model.predict(X))


def test_to_onnx_matches_with_derived_features_of_matrix(path, monkeypatch):
    X, y = make_table(missing=0.1)
    patch_derived_features(monkeypatch, ArithmeticFeature([0, 5], "*"))
    model = make_model(n_estimators=9).fit(X, y)
    assert_splits_on(model, [6])
    assert_onnx_matches(model, X, path)


@pytest.mark.parametrize("zone", [None, "Europe/Paris", "Australia/Lord_Howe", "UTC-03:30"])
def test_add_calendar_features_matches_numpy_implementation(zone):
    graph = OnnxGraphBuilder()
    parts = add_calendar_features(graph.add_input("t", float, 1), zone)
    graph.add_output("parts", graph.concatenate_columns(parts), float, 4)
    generator = np.random.default_rng(0)
    half_hours = 1_704_067_200 + 1800 * np.arange(366 * 48)
    leap_days = np.array(["1900-03", "2000-03", "2100-03", "2400-03"], "M8[s]").view(np.int64)
    centuries = (
        generator.integers(-6 * 10**10, 25 * 10**10, 1000),
        generator.integers(-4e9, 4e9, 1000),
    )
    seconds = np.concatenate([half_hours, half_hours - 1, leap_days, leap_days - 1, *centuries])
    timestamps = np.append(seconds.astype("M8[s]"), np.datetime64("NaT", "s"))
    (actual,) = create_session(graph.to_bytes()).run(
        None, {"t": dates.to_seconds(timestamps)[:, None]}
    )
    np.testing.assert_array_equal(actual.T, dates.compute_calendar_parts(timestamps, zone))


def test_to_onnx_matches_on_null_like_categories_and_large_integers(path):
    codes = np.random.default_rng(0).integers(4, size=(5, 400))
    X = pd.DataFrame(
        {
            "prediction": np.array(["", "None", "x", None], object)[codes[0]],
            "": np.array([0.1, 0.0, np.inf, 1 / 3])[codes[1]],
            "ids": pd.array([2**62, 2**62 + 1, -5, None], "Int64")[codes[2]],
            "ticks": pd.array([-(2**60), 1 - 2**60, 2 - 2**60, None], "Int64")[codes[3]],
            "empty": None,
        }
    )
    model = make_model(n_estimators=20, categorical_features=["", "ids"])
    assert model.fit(X, np.sin(codes[:4] * 2).sum(axis=0)).feature_importances_[:4].all()
    X[""] = np.where(codes[4] == 0, X[""].replace(0.0, -0.0).astype(np.float32), X[""])
    with_null_strings = X.assign(prediction=X["prediction"].fillna("<NA>"))
    assert_close(run_onnx(model, with_null_strings, path)["prediction_"], model.predict(X))


@pytest.mark.parametrize(
    "loss",
    ["poisson", "gaussian", losses.Quantile([0.49, 0.5, 0.51]), losses.LinkOnly("logit", 1)],
    ids=str,
)
def test_to_onnx_matches_regression_links_and_offsets(loss, path):
    X, y = make_table()
    offset, is_saved = X[:, 1] / 9, isinstance(loss, losses.LinkOnly)
    model = make_model(n_estimators=4, loss=None if is_saved else loss)
    model.fit(X, np.abs(y), offset=offset)
    model.model_ = replace(model.model_, loss=loss if is_saved else model.model_.loss)
    if isinstance(loss, losses.Quantile):
        offset = X[:, :3].copy()  # This offset makes the quantiles cross.
    outputs = assert_onnx_matches(model, X, path, offset=offset)
    if loss == "gaussian":
        assert_close(outputs["std"], model.predict(X, offset=offset, return_std=True)[1])


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_to_onnx_matches_targets_outside_float32_range(unit, path):
    X, y = make_table()
    assert_onnx_matches(make_model(n_estimators=3).fit(X, np.column_stack([y, -y]) * unit), X, path)


@pytest.mark.parametrize("labels", [[-5, 2**60], [False, True], [1.0, 2.0], ["", "一"]])
def test_to_onnx_preserves_class_label_type(labels, path):
    X, y = make_table("binary")
    model = make_model("binary", n_estimators=3).fit(X, np.array(labels)[y])
    assert type(assert_onnx_matches(model, X, path)["label"].tolist()[0]) is type(labels[0])


def test_to_onnx_matches_classification_ranking_and_survival_losses(path):
    X, y = make_table("multiclass")
    offset = X[:, :4].copy()
    model = make_model("multiclass", n_estimators=3, vector_leaves=False)
    assert_onnx_matches(model.fit(X, y, offset=offset), X, path, offset=offset)
    assert_onnx_matches(model.fit(X, 1 * np.column_stack([y > 0, y == 2, y > 2])), X, path)
    model.fit(X, y > 1)
    model.model_ = replace(model.model_, loss=losses.Exponential())
    assert_onnx_matches(model, X, path)

    fitted_model = make_model(n_estimators=3).fit(X, y)
    for estimator_class, loss in (
        (GradientBoostingRanker, losses.Pairwise()),
        (GradientBoostingSurvival, losses.Cox()),
        (GradientBoostingSurvival, losses.Weibull(2.0)),
    ):
        model = estimator_class()  # Not fitted, to avoid compiling these losses.
        model.model_ = replace(fitted_model.model_, task=model._task, loss=loss)
        assert_onnx_matches(model, X, path)


def test_to_onnx_matches_models_without_splits(path):
    X, y = make_table()
    model = make_model(n_estimators=2, min_samples_leaf=900).fit(X, y + 5)
    assert_onnx_matches(model, X, path)
    model.model_ = replace(model.model_, ensemble=Ensemble.from_baseline(np.array([3.0])))
    assert_onnx_matches(model, X, path)


@pytest.mark.parametrize("library", ["xgboost", "lightgbm", "histogram"])
def test_to_onnx_matches_imported_models(library, path):
    X, y = make_categorical_table(200 if library == "histogram" else 700)
    model = from_model(make_categorical_reference(library).fit(X, y))
    renamed = X["large"].cat.rename_categories({"category 0": "new"})
    assert_onnx_matches(model, X.assign(many=renamed), path)

    X, y = load_diabetes(return_X_y=True)
    X = insert_missing(X, 0)
    parameters = {"xgboost": {"missing": 0}, "lightgbm": {"zero_as_missing": True}, "histogram": {}}
    model = from_model(make_reference(library, **parameters[library]).fit(X, y))
    assert_onnx_matches(model, np.vstack([X, make_threshold_matrix(model, X)]), path)


def test_on_unseen_raise_fails_onnx_run(path):
    X, y = pd.DataFrame({"town": ["a", "b"] * 50, "size": np.arange(100.0)}), np.arange(100)
    model = make_model(n_estimators=2, on_unseen="raise").fit(X, y)
    assert_onnx_matches(model, X, path)
    for change, message in (
        ({"town": "c"}, "'town' has an unseen category"),
        ({"town": None}, "'town' has a null"),
        ({"size": np.nan}, "'size' has a null"),
    ):
        with pytest.raises(Exception, match=message):
            run_onnx(model, X.assign(**change), path)


def test_failed_to_onnx_preserves_existing_file(tmp_path, monkeypatch):
    class Squared(losses.SquaredError):
        def inverse_link(self, raw):
            return raw**2

    def raise_disk_full(descriptor):
        raise OSError("No space left")

    path, (X, y) = tmp_path / "model.onnx", make_table()
    path.write_bytes(b"old")
    with pytest.raises(NotFittedError):
        make_model().to_onnx(path)
    with pytest.raises(ValueError, match=r"Squared.*inverse_link"):
        make_model(n_estimators=1, loss=Squared()).fit(X, y).to_onnx(path)
    model = make_model("binary", n_estimators=1).fit(X, y > 0)
    classes, model.classes_ = model.classes_, np.array([datetime.date.min, datetime.date.max])
    with pytest.raises(ValueError, match="text or numbers"):
        model.to_onnx(path)
    model.classes_ = classes
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.to_onnx(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_consecutive_categorical_splits_are_not_merged(path):
    """ONNX Runtime merges equality tests that lead to equal leaves."""
    X = pd.DataFrame({"category": [*"abcdef", None] * 60})
    y = np.tile([[0.0, 0], [0, 1], [0, 3], [0, 9], [0, 27], [0, 81], [0, 243]], (60, 1))
    model = make_model(n_estimators=2, vector_leaves=True, max_depth=6).fit(X, y)
    assert_onnx_matches(model, X, path)
