"""Input that exceeds a documented limit is rejected before any column is read."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from briskboost import GradientBoostingClassifier
from briskboost.estimators import base, labels
from tests.support.tables import make_model, make_table

N_IDS = 100_000


@pytest.fixture
def fail_on_schema_inference(monkeypatch):
    monkeypatch.setattr(base, "learn_schema", lambda *_: pytest.fail("The columns were read."))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.linspace(0, 1, N_IDS), "continuous"),
        (np.arange(N_IDS, dtype=float), "limit is 1,000"),
        (np.arange(N_IDS), "limit is 1,000"),
        (np.arange(N_IDS) // 50, "limit is 1,000"),
        (np.arange(N_IDS).astype(str), "limit is 1,000"),
        (np.arange(N_IDS).astype(object), "limit is 1,000"),
        (pd.Series(np.arange(N_IDS).astype(str)), "limit is 1,000"),
        (pd.Series(np.arange(N_IDS)).astype("category"), "limit is 1,000"),
    ],
)
def test_classifier_rejects_continuous_or_id_target_from_sample(
    y, message, fail_on_schema_inference, monkeypatch
):
    monkeypatch.setattr(labels, "_encode_labels", lambda *_: pytest.fail("Every label was read."))
    with pytest.raises(ValueError, match=message):
        GradientBoostingClassifier().fit(np.zeros((N_IDS, 1)), y)


def test_class_limit_counts_classes_outside_sample(fail_on_schema_inference):
    y = np.zeros(N_IDS, int)
    y[:1000] = np.arange(1, 1001)
    with pytest.raises(ValueError, match="1,001 classes"):
        GradientBoostingClassifier().fit(np.zeros((N_IDS, 1)), y)
    with pytest.raises(ValueError, match="1,001 classes"):
        GradientBoostingClassifier().fit(np.zeros((4, 1)), np.eye(4, 1001))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 1000), st.sampled_from([int, float, str, object]), st.integers(0, 99))
def test_label_encoding_matches_numpy_unique(n_classes, dtype, seed):
    y = (np.random.default_rng(seed).zipf(2, 9000) % n_classes * 3 - 5).astype(dtype)
    classes, codes = np.unique(y, return_inverse=True)
    encoded = labels.read_labels(y, "y", 1)
    np.testing.assert_array_equal(encoded.classes, classes, strict=True)
    np.testing.assert_array_equal(encoded.codes, codes)


@pytest.mark.parametrize(
    ("invalid_label", "message"), [(np.nan, "NaN"), (np.inf, "infinity"), (0.5, "continuous")]
)
def test_label_encoding_rejects_invalid_label_outside_sample(invalid_label, message):
    y = np.arange(N_IDS) % 2.0
    y[1] = invalid_label
    with pytest.raises(ValueError, match=message):
        labels.read_labels(y, "y", 1)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"max_bins": 65_536}, "65535"),
        ({"max_leaf_nodes": 65_537}, "65536"),
        ({"symmetric": True, "max_depth": 17}, "at most 16"),
        ({"min_samples_leaf": 2**31}, "2147483647"),
    ],
)
@pytest.mark.parametrize("n_estimators", [None, 1])
def test_fit_rejects_parameter_above_limit(
    parameters, message, n_estimators, fail_on_schema_inference
):
    with pytest.raises(ValueError, match=message):
        make_model(n_estimators=n_estimators, **parameters).fit(*make_table(n_rows=100))


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_leaf_nodes": 65_536},
        {"max_depth": 10**30},
        {"min_samples_leaf": 2**31 - 1},
    ],
)
def test_fit_accepts_parameter_at_limit(parameters):
    X, y = make_table(n_rows=100)
    assert make_model(n_estimators=1, **parameters).fit(X, y).score(X, y) > -1e-9


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.broadcast_to(0.0, (2**31, 1)), "2,147,483,648 rows"),
        (scipy.sparse.coo_array((2**31, 1)), "2,147,483,648 rows"),
        (scipy.sparse.csr_array((5, 2**24 + 1)), "16,777,217 columns"),
    ],
    ids=["rows", "sparse rows", "sparse columns"],
)
def test_fit_rejects_too_many_rows_or_columns(X, message, fail_on_schema_inference):
    with pytest.raises(ValueError, match=message):
        make_model().fit(X, np.broadcast_to(0.0, X.shape[0]))


def test_fit_rejects_too_many_validation_rows():
    X, y = make_table(n_rows=50, n_features=1)
    with pytest.raises(ValueError, match="X_val has 2,147,483,648 rows"):
        make_model().fit(X, y, X_val=np.broadcast_to(0.0, (2**31, 1)), y_val=y)


def test_pairwise_interaction_cst_rejects_too_many_columns():
    with pytest.raises(ValueError, match="'pairwise' is 1,000"):
        make_model(interaction_cst="pairwise").fit(*make_table(n_rows=20, n_features=1001))
