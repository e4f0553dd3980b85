"""An imported model reproduces its source library's predictions, or the import raises."""

import contextlib
import json
import pickle
import subprocess
import sys
from dataclasses import replace

import lightgbm as lgb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import xgboost as xgb
from sklearn import ensemble
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression

import briskboost
from briskboost import ModelFileError, from_model, load
from briskboost.data.table import Table
from briskboost.interop.importers.intermediate import (
    widen_exclusive_thresholds,
    widen_inclusive_thresholds,
)
from tests.support.edges import make_threshold_matrix

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

DATASETS = {
    "regression": load_diabetes(return_X_y=True),
    "binary": load_breast_cancer(return_X_y=True),
    "multiclass": load_wine(return_X_y=True),
}
LIBRARIES = "xgboost", "lightgbm", "histogram", "exact"
"""The last two are scikit-learn's HistGradientBoosting and GradientBoosting estimators."""


def make_reference(library, task="regression", n_rounds=6, **parameters):
    suffix = "Regressor" if task == "regression" else "Classifier"
    if library == "xgboost":
        return getattr(xgb, f"XGB{suffix}")(n_estimators=n_rounds, n_jobs=1, **parameters)
    if library == "lightgbm":
        return getattr(lgb, f"LGBM{suffix}")(
            n_estimators=n_rounds, n_jobs=1, verbose=-1, **parameters
        )
    if library == "histogram":
        return getattr(ensemble, f"HistGradientBoosting{suffix}")(max_iter=n_rounds, **parameters)
    return getattr(ensemble, f"GradientBoosting{suffix}")(n_estimators=n_rounds, **parameters)


def insert_missing(X, missing_value=np.nan):
    """Insert `missing_value` in even columns only, so odd columns have none in training."""
    is_missing = np.random.default_rng(0).random(X.shape) < 0.15
    return np.where(is_missing & (np.arange(X.shape[1]) % 2 == 0), missing_value, X)


def assert_close(actual, expected):
    tolerance = 2e-6 if expected.dtype == np.float32 else 1e-12
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_predictions_match(model, reference, X, reference_X=None):
    reference_input = X if reference_X is None else reference_X
    if hasattr(reference, "predict_proba"):
        assert_close(model.predict_proba(X), reference.predict_proba(reference_input))
        assert np.array_equal(model.predict(X), reference.predict(reference_input))
    else:
        assert_close(model.predict(X), reference.predict(reference_input))


def save_and_load(model, tmp_path):
    model.save(tmp_path / "model.brisk")
    return load(tmp_path / "model.brisk")


@pytest.mark.parametrize("task", DATASETS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_from_model_matches_reference_on_real_data_and_thresholds(library, task, tmp_path):
    X, y = DATASETS[task]
    X = X if library == "exact" else insert_missing(X)
    y = y if library == "xgboost" or task == "regression" else np.array(list("abc"))[y]
    reference = make_reference(library, task).fit(X, y)
    model = save_and_load(from_model(reference), tmp_path)
    threshold_rows = make_threshold_matrix(model, X)
    for rows in (X, threshold_rows, threshold_rows.astype(np.float32), X.round().clip(0, 9)):
        assert_predictions_match(model, reference, rows)
    if library != "exact":
        assert_predictions_match(model, reference, insert_missing(X[:, ::-1])[:, ::-1])
    assert model.n_estimators_ == 6 and model.feature_importances_.sum() == pytest.approx(1)


def test_widened_threshold_is_largest_float64_that_passes_float32_test():
    samples = np.random.default_rng(0).integers(2**32, size=5000).astype(np.uint32).view(np.float32)
    largest = np.finfo(np.float32).max
    thresholds = np.float32(
        [*samples[np.isfinite(samples)], 0, -0.0, 1e-45, -1e-45, 1, largest, -largest]
    )
    with np.errstate(over="ignore"):
        for widen, compare in (
            (widen_inclusive_thresholds, np.less_equal),
            (widen_exclusive_thresholds, np.less),
        ):
            widened = widen(thresholds)
            assert compare(widened.astype(np.float32), thresholds).all()
            assert not compare(np.nextafter(widened, np.inf).astype(np.float32), thresholds).any()


REGRESSION_CASES = [
    *(
        ("xgboost", {"objective": name})
        for name in [
            "reg:squaredlogerror",
            "reg:pseudohubererror",
            "reg:absoluteerror",
            "reg:logistic",
            "count:poisson",
            "reg:gamma",
            "reg:tweedie",
            "survival:cox",
            "binary:logistic",
            "binary:logitraw",
        ]
    ),
    ("xgboost", {"objective": "reg:quantileerror", "quantile_alpha": [0.49, 0.5, 0.51]}),
    ("xgboost", {"objective": "binary:logitraw", "base_score": 0.2}),
    ("xgboost", {"booster": "dart", "rate_drop": 0.5}),
    ("xgboost", {"num_parallel_tree": 3, "subsample": 0.7}),
    ("xgboost", {"tree_method": "exact", "gamma": 0.1}),  # Pruning leaves deleted nodes.
    ("xgboost", {"grow_policy": "lossguide", "max_leaves": 20}),
    ("xgboost", {"objective": lambda y, raw: (raw - y, np.ones(len(y)))}),
    *(
        ("lightgbm", {"objective": name})
        for name in [
            "l1",
            "huber",
            "fair",
            "quantile",
            "mape",
            "poisson",
            "gamma",
            "tweedie",
            "cross_entropy",
        ]
    ),
    ("lightgbm", {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0}),
    ("lightgbm", {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}),
    ("lightgbm", {"min_child_samples": 400}),  # One leaf.
    ("lightgbm", {"objective": lambda y, raw: (raw - y, np.ones(len(y)))}),
    *(("histogram", {"loss": name}) for name in ("absolute_error", "poisson", "gamma")),
    ("histogram", {"loss": "quantile", "quantile": 0.8}),
    *(("exact", {"loss": name}) for name in ("absolute_error", "huber", "quantile")),
    ("exact", {"init": "zero", "max_leaf_nodes": 9, "subsample": 0.5}),
]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(("library", "parameters"), REGRESSION_CASES)
def test_from_model_matches_regression_objectives_and_boosters(library, parameters, tmp_path):
    X, y = DATASETS["regression"]
    reference = make_reference(library, **parameters).fit(X, y / 400)
    assert_predictions_match(save_and_load(from_model(reference), tmp_path), reference, X)


@pytest.mark.parametrize(
    ("library", "task", "parameters"),
    [
        ("xgboost", "multiclass", {"multi_strategy": "multi_output_tree"}),
        ("xgboost", "multiclass", {"num_parallel_tree": 2, "subsample": 0.7}),
        ("xgboost", "multiclass", {"objective": "multi:softmax"}),
        ("xgboost", "binary", {"objective": "reg:logistic"}),
        ("lightgbm", "binary", {"sigmoid": 0.3}),
        ("lightgbm", "binary", {"objective": "cross_entropy"}),
        ("lightgbm", "multiclass", {"objective": "multiclassova", "sigmoid": 2}),
        ("exact", "binary", {"loss": "exponential"}),
    ],
)
def test_from_model_matches_classifier_variants(library, task, parameters, tmp_path):
    X, y = DATASETS[task]
    reference = make_reference(library, task, **parameters).fit(X, y)
    assert_predictions_match(save_and_load(from_model(reference), tmp_path), reference, X)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
@pytest.mark.parametrize("task", ["regression", "binary"])
def test_from_model_matches_multi_output_xgboost(task, strategy, tmp_path):
    X, y = DATASETS["regression"]
    Y = np.column_stack([y > 100, y > 200, X[:, 0] > 0]).astype(int)
    reference = make_reference("xgboost", task, multi_strategy=strategy).fit(X, Y)
    assert_predictions_match(save_and_load(from_model(reference), tmp_path), reference, X)


def test_from_model_matches_rankers_and_survival_models(tmp_path):
    X, y = DATASETS["regression"]
    for reference in (xgb.XGBRanker(n_jobs=1), lgb.LGBMRanker(n_jobs=1, verbose=-1)):
        reference.set_params(n_estimators=4).fit(X, (y // 100).astype(int), group=[221, 221])
        model = save_and_load(from_model(reference), tmp_path)
        assert isinstance(model, briskboost.GradientBoostingRanker)
        assert_predictions_match(model, reference, X)
    times = xgb.DMatrix(X, label_lower_bound=y, label_upper_bound=np.where(y > 250, np.inf, y))
    parameters = {"objective": "survival:aft", "aft_loss_distribution": "extreme", "nthread": 1}
    reference = xgb.train(parameters, times, 4)
    assert_close(
        save_and_load(from_model(reference), tmp_path).predict(X), reference.predict(times)
    )


def test_from_model_follows_library_best_iteration(tmp_path):
    X, y = DATASETS["multiclass"]
    validation_arguments = {"eval_set": [(X[::2] * 1.2, y[::2])]}
    reference = make_reference(
        "xgboost", "multiclass", 50, early_stopping_rounds=3, learning_rate=1
    )
    booster = reference.fit(X, y, verbose=False, **validation_arguments).get_booster()
    assert reference.best_iteration + 1 < booster.num_boosted_rounds()
    booster.save_model(tmp_path / "booster.json")
    reference.save_model(tmp_path / "wrapper.json")
    for source in (reference, tmp_path / "wrapper.json"):
        assert_predictions_match(from_model(source), reference, X)
    for source in (booster, tmp_path / "booster.json"):
        assert_close(from_model(source).predict_proba(X), booster.inplace_predict(X))

    training = lgb.Dataset(X, y)
    booster = lgb.train(
        {"verbose": -1, "num_threads": 1, "learning_rate": 1, "early_stopping_round": 3},
        training,
        valid_sets=[training.create_valid(X[::2] * 1.2, y[::2])],
        keep_training_booster=True,
    )
    assert booster.best_iteration < booster.current_iteration()
    assert_predictions_match(from_model(booster), booster, X)


@pytest.mark.parametrize(
    ("library", "parameters"),
    [
        ("xgboost", {}),
        ("xgboost", {"missing": 0.0}),
        ("xgboost", {"missing": -0.1}),
        ("lightgbm", {}),
        ("lightgbm", {"zero_as_missing": True}),
        ("lightgbm", {"use_missing": False}),
    ],
)
def test_from_model_reproduces_missing_value_rules(library, parameters, tmp_path):
    X, y = DATASETS["regression"]
    reference = make_reference(library, **parameters).fit(
        insert_missing(X, parameters.get("missing", 0.0)), y
    )
    model = save_and_load(from_model(reference), tmp_path)
    zero = float(np.float32(1e-35))
    tenth = float(np.float32(-0.1))
    missing_values = [
        np.nan,
        0,
        -0.0,
        1e-46,
        zero,
        -zero,
        zero * 1.01,
        -0.1,
        tenth + 3e-9,
        tenth + 4e-9,
    ]
    for missing_value in missing_values:
        assert_predictions_match(model, reference, insert_missing(X, missing_value))
        assert_predictions_match(
            model, reference, insert_missing(X[:, ::-1], missing_value)[:, ::-1]
        )
    sparse = scipy.sparse.csr_matrix(insert_missing(X, 0))
    sparse.data[::7], sparse.data[::11] = 0, np.nan
    assert_predictions_match(model, reference, sparse)
    assert_predictions_match(model, reference, sparse.astype(np.float32).tocsc())
    assert_predictions_match(
        model, reference, pd.DataFrame(insert_missing(X, parameters.get("missing", 0.0)))
    )


def test_imported_schema_selects_feature_subset_of_sparse_matrix():
    X, y = DATASETS["regression"]
    schema = from_model(make_reference("xgboost", missing=7).fit(X, y)).model_.schema
    sparse = scipy.sparse.csr_array(([7.0, 0.0, 2.0], [1, 4, 4], [0, 2, 3]), (2, 10))
    features = replace(schema.transform(Table(sparse)), feature_indices=np.array([1, 4]))
    assert features.shape == (2, 2)
    np.testing.assert_array_equal(features[:, :], [[np.nan, 0], [np.nan, 2]])


def test_from_model_reproduces_rounding_of_large_integers():
    X = 2**30 + np.arange(600)[:, None] * 16
    for library in LIBRARIES:
        reference = make_reference(library).fit(X.astype(float), np.sin(np.arange(600) / 20))
        assert_predictions_match(from_model(reference), reference, X)


def make_categorical_table(n_categories, n_rows=3000):
    generator = np.random.default_rng(n_categories)
    large_codes = generator.integers(n_categories, size=n_rows)
    small_codes = generator.integers(4, size=n_rows)
    x = generator.normal(size=n_rows)
    y = generator.normal(size=n_categories)[large_codes] + (small_codes % 2) * x + small_codes
    large_codes[generator.random(n_rows) < 0.1] = -1
    labels = [f"category {i}" for i in generator.permutation(n_categories)]
    X = {
        "a number": x,
        "large": pd.Categorical.from_codes(large_codes, labels),
        "small": pd.Categorical.from_codes(small_codes, [70, 2, 1, 5]),
    }
    return pd.DataFrame(X), y


def make_categorical_reference(library, **parameters):
    library_parameters = {
        "xgboost": {"enable_categorical": True},
        "lightgbm": {"min_data_per_group": 1, "cat_smooth": 1, "min_child_samples": 3},
        "histogram": {},
    }
    return make_reference(library, **library_parameters[library], **parameters)


@pytest.mark.parametrize(
    ("library", "n_categories"),
    [
        *((library, n) for library in ("xgboost", "lightgbm") for n in (3, 254, 255, 700)),
        ("histogram", 9),
        ("histogram", 255),
    ],
)
def test_from_model_matches_labeled_categories(library, n_categories, tmp_path):
    X, y = make_categorical_table(n_categories)
    reference = make_categorical_reference(library).fit(X, y)
    model = save_and_load(from_model(reference), tmp_path)
    assert model.model_.ensemble.nodes["is_categorical"].sum() > 10
    assert_predictions_match(model, reference, X)
    text = X.astype({"large": object, "small": int})
    assert_predictions_match(model, reference, text[text.columns[::-1]], X)
    assert_predictions_match(model, reference, pl.from_pandas(text), X)
    nulls = X.assign(small=X["small"].where(X["a number"] > 0))
    assert_predictions_match(model, reference, nulls)
    if library != "xgboost":  # XGBoost raises for an unseen label.
        renamed = X["large"].cat.rename_categories({"category 0": "new", "category 2": "newer"})
        assert_predictions_match(model, reference, X.assign(large=renamed))


@pytest.mark.parametrize("n_categories", [9, 700])
@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_from_model_matches_category_codes(library, n_categories, tmp_path):
    frame, y = make_categorical_table(n_categories)
    X = np.column_stack([frame["a number"], frame["large"].cat.codes, frame["small"].cat.codes])
    X[X == -1] = np.nan
    if library == "xgboost":
        reference = make_categorical_reference(
            library, feature_types=["q", "c", "c"], missing=2
        ).fit(X, y)
    else:
        reference = make_categorical_reference(library).fit(X, y, categorical_feature=[1, 2])
    model = save_and_load(from_model(reference), tmp_path)
    X[::3, 1] = np.resize([-1, n_categories, 5000, np.nan, 2**31, -7], len(X[::3]))
    assert_predictions_match(model, reference, X)
    assert_predictions_match(model, reference, scipy.sparse.csr_matrix(X))
    with pytest.raises(TypeError, match=r"Column 1 .*1\.5 is not a whole number"):
        model.predict(np.array([[0, 1.5, 1]]))


def test_predict_raises_if_labels_and_codes_are_swapped():
    X, y = make_categorical_table(9)
    X = X.drop(columns="large")
    codes = X.assign(small=X["small"].cat.codes)
    with pytest.raises(TypeError, match="would read codes"):
        from_model(make_categorical_reference("lightgbm").fit(X, y)).predict(codes.to_numpy())
    reference = make_categorical_reference("lightgbm").fit(codes, y, categorical_feature=["small"])
    with pytest.raises(TypeError, match=r"'small' is a category.*no labels"):
        from_model(reference).predict(X)
    assert_predictions_match(
        from_model(reference, categories={"small": X["small"].cat.categories}), reference, X, codes
    )
    with pytest.raises(ValueError, match="more categories than its 1 labels"):
        from_model(reference, categories={"small": [70]})
    with pytest.raises(ValueError, match="'typo', which is not a column"):
        from_model(reference, categories={"typo": []})


def test_lightgbm_ordered_categorical_requires_categories():
    X, y = make_categorical_table(9)
    X["small"] = X["small"].cat.as_ordered()
    reference = make_categorical_reference("lightgbm").fit(X, y)
    with pytest.raises(ValueError, match="assignment is ambiguous"):
        from_model(reference)
    model = from_model(
        reference, categories={name: X[name].cat.categories for name in ("large", "small")}
    )
    assert_predictions_match(model, reference, X)
    assert_predictions_match(
        model, reference, X.assign(small=X["small"].cat.rename_categories({70: 71}))
    )


def test_non_ascii_labels_import_or_require_categories():
    X = pd.DataFrame({"c": pd.Categorical(["éa", "bc", "z", "一"] * 30)})
    y = np.arange(120) % 4
    for library in ("lightgbm", "histogram", "xgboost"):
        reference = make_categorical_reference(library).fit(X, y)
        try:
            model = from_model(reference)
        except ValueError as error:
            assert library == "xgboost" and "categories=" in str(error)
            model = from_model(reference, categories={"c": X["c"].cat.categories})
        assert_predictions_match(model, reference, X)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int8", "int64", "float64"])
def test_from_model_matches_numeric_labels(dtype, tmp_path):
    labels = np.array([0, 1, 7, 0.1 if dtype == "float64" else np.iinfo(dtype).max], dtype)
    X, y = pd.DataFrame({0: pd.Categorical(np.tile(labels, 30))}), np.arange(120) % 4
    for library in ("lightgbm", "xgboost"):
        try:
            reference = make_categorical_reference(library).fit(X, y)
        except xgb.core.XGBoostError:
            pytest.skip("This XGBoost does not take such labels.")
        assert_predictions_match(from_model(reference), reference, X)
    reference.save_model(tmp_path / "model.json")
    assert_predictions_match(from_model(tmp_path / "model.json"), reference, X)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ({"offsets": [0, 1, 3], "values": [97, -61, -87]}, ["a", "é"]),
        ({"offsets": [0, 1, 3], "utf8_bytes": [97, 195, 169]}, ["a", "é"]),
        ({"type": 11, "values": [-1, 5]}, [-1, 5]),
        ({"type": 12, "values": [5, -1]}, [5, 2**16 - 1]),
        ({"type": 14, "values": [5, -1]}, [5, 2**32 - 1]),
    ],
)
def test_from_model_decodes_all_xgboost_label_encodings(encoding, labels, tmp_path):
    """The document is edited, so the test does not depend on the installed version."""
    X, y = pd.DataFrame({"c": pd.Categorical([0, 1] * 30)}), np.arange(60) % 2
    reference = make_categorical_reference("xgboost").fit(X, y)
    document = json.loads(reference.get_booster().save_raw("json")) | {"version": [3, 5, 0]}
    document["learner"]["gradient_booster"]["model"]["cats"]["enc"] = [encoding]
    (path := tmp_path / "model.json").write_text(json.dumps(document))
    assert_predictions_match(
        from_model(path), reference, pd.DataFrame({"c": pd.Categorical(labels * 30)}), X
    )


def test_xgboost_missing_parameter_matches_with_labeled_columns():
    X, y = make_categorical_table(9)
    X.loc[::7, "a number"] = 1
    reference = make_categorical_reference("xgboost", missing=1).fit(X, y)
    assert_predictions_match(from_model(reference), reference, X)


def test_xgboost_before_3_5_1_treats_labeled_code_as_missing(tmp_path):
    """Before 3.5.1, XGBoost read a DataFrame as every version reads an array of its codes."""
    X, y = make_categorical_table(9)
    booster = make_categorical_reference("xgboost", missing=1).fit(X, y).get_booster()
    document = json.loads(booster.save_raw("json")) | {"version": [3, 5, 0]}
    (path := tmp_path / "model.json").write_text(json.dumps(document))
    codes = X.assign(large=X["large"].cat.codes.replace(-1, np.nan), small=X["small"].cat.codes)
    expected = booster.inplace_predict(codes.to_numpy(), missing=1)
    assert_close(from_model(path, missing=1).predict(X), expected)


def test_offset_matches_base_margin_and_init_score():
    X, y = DATASETS["regression"]
    offset = X[:, 0] + 4
    reference = make_reference("xgboost", objective="count:poisson").fit(X, y, base_margin=offset)
    model = from_model(reference, offset=True)
    assert_close(model.predict(X, offset=offset), reference.predict(X, base_margin=offset))
    reference = make_reference("lightgbm", objective="poisson").fit(X, y, init_score=offset)
    model = from_model(reference, offset=True)
    assert_close(model.predict(X, offset=offset), reference.predict(X) * np.exp(offset))


@pytest.mark.parametrize(
    ("library", "task", "parameters", "name"),
    [
        ("xgboost", "regression", {"booster": "gblinear"}, "gblinear"),
        ("xgboost", "binary", {"objective": "reg:squarederror"}, "reg:squarederror"),
        ("lightgbm", "regression", {"linear_tree": True}, "linear_tree"),
        ("lightgbm", "binary", {"pred_early_stop": True}, "pred_early_stop"),
        ("lightgbm", "binary", {"objective": "cross_entropy_lambda"}, "cross_entropy_lambda"),
        ("exact", "regression", {"init": LinearRegression()}, "LinearRegression"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_unsupported_model_error_names_parameter(library, task, parameters, name):
    with pytest.raises(ValueError, match=name):
        from_model(make_reference(library, task, 2, **parameters).fit(*DATASETS[task]))


def test_shap_values_match_xgboost_pred_contribs():
    X, y = make_categorical_table(700)
    reference = make_categorical_reference("xgboost", max_depth=4).fit(X, y)
    rows = xgb.DMatrix(X[:50], enable_categorical=True)
    expected = reference.get_booster().predict(rows, pred_contribs=True)
    assert_close(from_model(reference).shap_values(X[:50]), expected[:, :-1])


def test_invalid_arguments_and_warm_start_raise():
    X, y = DATASETS["regression"]
    for library in LIBRARIES:
        with pytest.raises(NotFittedError):
            from_model(make_reference(library))
    with pytest.raises(TypeError, match="LinearRegression"):
        from_model(LinearRegression().fit(X, y))
    reference = make_reference("lightgbm").fit(X, y)
    with pytest.raises(ValueError, match="missing would be ignored"):
        from_model(reference, missing=0)
    model = from_model(reference).set_params(warm_start=True, n_estimators=9)
    with pytest.raises(ValueError, match=r"warm_start .*LightGBM"):
        model.fit(X, y)
    assert_predictions_match(pickle.loads(pickle.dumps(model)), reference, X)


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    """Return a fitted model for each file format, by the path it was saved to, and the table."""
    directory, (X, y) = tmp_path_factory.mktemp("models"), make_categorical_table(9, 300)
    models = {}
    for name in ("model.json", "model.ubj", "model.txt"):
        library = "lightgbm" if name.endswith("txt") else "xgboost"
        models[directory / name] = reference = make_categorical_reference(
            library, n_rounds=2, max_depth=2
        )
        getattr(reference.fit(X, y), "booster_", reference).save_model(directory / name)
    return models, X


def test_from_model_reads_all_file_formats(model_files):
    models, X = model_files
    for path, reference in models.items():
        assert_predictions_match(from_model(str(path)), reference, X)


@pytest.mark.subprocess
def test_from_model_reads_files_without_source_libraries(model_files):
    script = (
        "import sys; sys.modules.update(xgboost=None, lightgbm=None); import briskboost\n"
        "print(*(briskboost.from_model(path).n_estimators_ for path in sys.argv[1:]))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, *model_files[0]], text=True)
    assert output.split() == ["2"] * 3


@pytest.mark.filterwarnings("ignore:X has feature names")
def test_corrupt_file_raises_or_predicts_safely(model_files, tmp_path):
    models, X = model_files
    corrupt_path, generator = tmp_path / "edited", np.random.default_rng(0)
    for path in models:
        content = path.read_bytes()
        end = content.find(b"end of parameters") if path.suffix == ".txt" else len(content)
        for n_bytes in range(0, end, 37):
            corrupt_path.write_bytes(content[:n_bytes])
            with pytest.raises(ModelFileError, match="is corrupt"):
                from_model(corrupt_path)
        n_rejected = 0
        for offset in generator.integers(len(content.partition(b"end of trees")[0]), size=200):
            byte = bytes([generator.choice(list(b"0129- \0\xff"))])
            corrupt_path.write_bytes(content[:offset] + byte + content[offset + 1 :])
            try:
                model = from_model(corrupt_path)
            except ValueError as error:
                assert type(error) is not ValueError  # Only the documented subclasses are expected.
                n_rejected += 1
                continue
            # The corruption may change its columns.
            with contextlib.suppress(TypeError, ValueError):
                assert len(model.predict(X[:9])) == 9
        assert n_rejected > 50


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("left_children", 0, "two parents|cycle"),
        ("right_children", 99, "does not exist"),
        ("split_indices", 3, "column that does not exist"),
        ("sum_hessian", -1, "cover"),
    ],
)
def test_invalid_tree_raises_model_file_error(model_files, name, value, message, tmp_path):
    document = json.loads(next(iter(model_files[0])).read_text())
    document["learner"]["gradient_booster"]["model"]["trees"][0][name][0] = value
    (tmp_path / "edited.json").write_text(json.dumps(document))
    with pytest.raises(ModelFileError, match=message):
        from_model(tmp_path / "edited.json")
