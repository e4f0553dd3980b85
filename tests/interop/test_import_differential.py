"""Compare imported models with their libraries on random parameters and random tables.

Set BRISKBOOST_IMPORT_SEEDS to test more seeds than the default.
"""

import os
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from sklearn.base import is_classifier

from briskboost import from_model
from tests.interop.test_importers import make_reference, save_and_load

SEED_COUNT = int(os.environ.get("BRISKBOOST_IMPORT_SEEDS", "12"))
ROW_COUNT = 240
OBJECTIVES = {
    "xgboost": {
        "regression": [
            *("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror", "reg:normal"),
            *("reg:squaredlogerror", "reg:squaredlog1perror", "reg:quantileerror", "reg:gamma"),
            *("reg:expectileerror", "reg:logistic", "reg:tweedie", "count:poisson"),
            "survival:cox",
        ],
        "binary": ["binary:logistic", "binary:logitraw", "binary:hinge", "reg:logistic"],
        "multiclass": ["multi:softprob", "multi:softmax"],
    },
    "lightgbm": {
        "regression": [
            *("l2", "l1", "huber", "fair", "quantile", "mape", "poisson", "gamma", "tweedie"),
            *("cross_entropy", "cross_entropy_lambda"),
        ],
        "binary": ["binary", "cross_entropy"],
        "multiclass": ["multiclass", "multiclassova"],
    },
    "histogram": {
        "regression": ["squared_error", "absolute_error", "poisson", "gamma", "quantile"],
        "binary": ["log_loss"],
        "multiclass": ["log_loss"],
    },
    "exact": {
        "regression": ["squared_error", "absolute_error", "huber", "quantile"],
        "binary": ["log_loss", "exponential"],
        "multiclass": ["log_loss"],
    },
}
PARAMETER_CHOICES = {
    "xgboost": {
        "max_depth": [1, 3, 6],
        "learning_rate": [0.1, 0.5],
        "tree_method": ["hist", "hist", "approx"],
        "max_bin": [4, 256],
        "max_cat_to_onehot": [1, 4, 100],
        "num_parallel_tree": [1, 1, 3],
        "subsample": [0.6, 1.0],
        "min_child_weight": [0, 1],
        "base_score": [None, None, 0.3, 1e-8, 1 - 1e-7],
        "missing": [np.nan, np.nan, 0.0, 2.0],
        "rate_drop": [None, None, 0.5],
    },
    "lightgbm": {
        "num_leaves": [2, 7, 31],
        "boosting_type": ["gbdt", "dart", "rf"],
        "subsample": [0.7],
        "subsample_freq": [1],
        "max_bin": [4, 255],
        "min_child_samples": [1, 20],
        "min_data_per_group": [1, 20],
        "max_cat_to_onehot": [1, 4],
        "zero_as_missing": [False, False, True],
        "use_missing": [True, True, False],
        "reg_sqrt": [False, True],
        "sigmoid": [1.0, 0.4],
        "boost_from_average": [True, False],
        "extra_trees": [False, True],
    },
    "histogram": {
        "max_leaf_nodes": [2, 7, 31],
        "min_samples_leaf": [1, 20],
        "max_bins": [60, 255],
        "max_features": [0.5, 1.0],
        "early_stopping": [False, True],
    },
    "exact": {
        "max_depth": [1, 3, 6],
        "subsample": [0.6, 1.0],
        "init": [None, "zero"],
        "ccp_alpha": [0.0, 1e-3],
    },
}


def choose_item(generator, items):
    return items[generator.integers(len(items))]


def draw_parameters(generator, library, task):
    choices = PARAMETER_CHOICES[library]
    parameters = {name: choose_item(generator, values) for name, values in choices.items()}
    objective = choose_item(generator, OBJECTIVES[library][task])
    parameters["objective" if library in ("xgboost", "lightgbm") else "loss"] = objective
    if objective in ("reg:quantileerror", "reg:expectileerror"):
        alphas = choose_item(generator, [0.3, [0.4, 0.5, 0.6], [0.0, 1.0], [0.5, 0.5]])
        parameters[objective[4:].replace("error", "_alpha")] = alphas
    if library == "histogram" and objective == "quantile":
        parameters["quantile"] = 0.7
    if library == "xgboost":
        parameters["enable_categorical"] = True
        if parameters["tree_method"] == "hist" and parameters["rate_drop"] is None:
            strategies = ["one_output_per_tree", "multi_output_tree"]
            parameters["multi_strategy"] = choose_item(generator, strategies)
    return parameters | {"random_state": 0}


def draw_numerical_column(generator, supports_nulls):
    """Return a column whose values often lie on thresholds, and its effect on the target."""
    effect = generator.normal(size=2 * ROW_COUNT)
    values = choose_item(
        generator,
        [
            effect,
            effect.astype(np.float32),
            effect.round(1),
            effect.clip(0),
            effect * 1e-30,
            effect * 1e30,
            1 + effect * 1e-7,
            (effect * 3).astype(np.int8),
            2**25 + (effect * 5).astype(np.int64),
            effect > 0,
            np.zeros_like(effect),
        ],
    )
    if supports_nulls and values.dtype.kind == "f":
        # The start index decides whether the training rows have nulls, or only the test rows.
        is_null = generator.random(len(values)) < choose_item(generator, [0, 0.2])
        is_null[: choose_item(generator, [0, ROW_COUNT])] = False
        values, effect = np.where(is_null, np.nan, values), np.where(is_null, 2, effect)
    return values, effect


def draw_categorical_column(generator, library):
    label_count = choose_item(generator, [2, 5, 50])
    numbers = generator.permutation(label_count)
    labels = choose_item(generator, [numbers, numbers * 7 - 9, [f"label {i}" for i in numbers]])
    codes = generator.integers(choose_item(generator, [-1, 0]), label_count, 2 * ROW_COUNT)
    is_ordered = library != "xgboost" and generator.random() < 0.3
    codes[:ROW_COUNT] = codes[:ROW_COUNT].clip(
        *choose_item(generator, [(-1, 99), (0, 99), (-1, 3)])
    )
    column = pd.Categorical.from_codes(codes, labels, ordered=is_ordered)
    return column, generator.normal(size=label_count + 1)[codes]


def draw_dataset(generator, library, task):
    """Return twice ROW_COUNT rows, the target of the first half, and the categorical columns."""
    containers = ["array", "sparse", "pandas", "pandas", "polars"]
    container = choose_item(generator, containers)
    if container == "sparse" and library in ("histogram", "exact"):
        container = "array"
    supports_categories = (container, library) == ("polars", "histogram") or (
        container == "pandas" and library != "exact"
    )
    columns, signal = {}, generator.normal(size=2 * ROW_COUNT) * 0.1
    for index in range(generator.integers(2, 7)):
        if supports_categories and generator.random() < 0.5:
            values, effect = draw_categorical_column(generator, library)
        else:
            values, effect = draw_numerical_column(generator, library != "exact")
        columns[f"column {index}"], signal = values, signal + effect
    frame = pd.DataFrame(columns)
    categorical = list(frame.select_dtypes("category"))
    if container == "polars":
        text = {name: frame[name].cat.rename_categories(str) for name in categorical}
        X = pl.from_pandas(frame.assign(**text))
    elif container == "pandas":
        X = frame
    else:
        X = frame.to_numpy(choose_item(generator, [np.float32, np.float64]))
        X = scipy.sparse.csr_matrix(X) if container == "sparse" else X
    y = (signal[:ROW_COUNT].argsort().argsort() + 0.5) / ROW_COUNT
    if task != "regression":
        y = (y * (2 if task == "binary" else 3)).astype(int)
    return X, y, categorical


def assert_same_predictions(model, reference, X):
    is_xgboost = type(reference).__name__.startswith("XGB")
    tolerance = 2e-5 if is_xgboost else 1e-11
    expected = reference.predict(X)
    if not is_classifier(reference):
        atol = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(model.predict(X), expected, rtol=0, atol=atol)
        np.testing.assert_allclose(model.predict(X[:3]), expected[:3], rtol=0, atol=atol)
        return
    is_decided = np.full(len(expected), True)
    if is_xgboost:  # It sums leaves in float32, so rounding decides a label this near to a tie.
        margins = reference.predict(X, output_margin=True)
        gaps = np.diff(np.sort(margins))[:, -1] if margins.ndim == 2 else np.abs(margins)
        is_decided = gaps > 1e-6
    probabilities = model.predict_proba(X)[is_decided], reference.predict_proba(X)[is_decided]
    np.testing.assert_allclose(*probabilities, rtol=0, atol=tolerance)
    np.testing.assert_array_equal(model.predict(X)[is_decided], expected[is_decided])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize("library", OBJECTIVES)
def test_import_matches_library_on_random_models(library, seed, tmp_path):
    generator = np.random.default_rng([seed, len(library)])
    task = choose_item(generator, ["regression", "regression", "binary", "multiclass"])
    X, y, categorical = draw_dataset(generator, library, task)
    reference = make_reference(library, task, 4, **draw_parameters(generator, library, task))
    fit_arguments, categories = {}, None
    if library == "lightgbm" and categorical and generator.random() < 0.5:
        candidates = [*categorical, *X.select_dtypes(bool)]
        selected = [name for name in candidates if generator.random() < 0.5]
        fit_arguments["categorical_feature"] = selected
    reference.fit(X[:ROW_COUNT], y, **fit_arguments)
    if library == "lightgbm" and categorical:
        categories = {name: X[name].cat.categories for name in categorical}
    model = from_model(reference, categories=categories).set_params(n_jobs=1)
    assert_same_predictions(save_and_load(model, tmp_path), reference, X)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_lightgbm_inferred_labels_are_correct_or_raise(seed):
    """Without `categories`, the import must not assign a label list to the wrong column."""
    generator = np.random.default_rng(seed)
    columns, y = {}, 0
    for name in "abcd":
        labels = choose_item(generator, [[1, 2, 3], [0, 1, 2], [9, 4], [2, 0, 1, 3], list("xyz")])
        codes = generator.integers(len(labels), size=ROW_COUNT)
        column = pd.Categorical.from_codes(codes, labels, ordered=generator.random() < 0.3)
        columns[name] = choose_item(generator, [column, codes, codes + 1])
        y = y + generator.normal(size=len(labels))[codes]
    X = pd.DataFrame(columns)
    selected = generator.permutation(list(X))[: X.select_dtypes("category").shape[1]].tolist()
    reference = make_reference("lightgbm", min_data_per_group=1)
    reference.fit(X, y, categorical_feature=choose_item(generator, ["auto", selected]))
    try:  # Python lists, unlike a categorical dtype, do not reveal which columns have labels.
        predictions = from_model(reference).predict(pd.DataFrame(X.to_dict("list")))
    except (ValueError, TypeError) as error:
        assert re.search("ambiguous|holds (text|numbers)|has no labels", str(error))
    else:
        np.testing.assert_allclose(predictions, reference.predict(X), rtol=0, atol=1e-12)
