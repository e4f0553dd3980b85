"""A class that is absent from the training or the validation rows does not abort a fit."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import get_scorer, get_scorer_names, log_loss, roc_auc_score
from sklearn.utils.class_weight import compute_class_weight

from briskboost import GradientBoostingClassifier
from tests.support.tables import assert_same_model, make_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def make_classifier(**parameters):
    return GradientBoostingClassifier(n_estimators=3, n_iter_no_change=3, n_jobs=1, **parameters)


def score_log_loss(model, X, y):
    return -log_loss(y, model.predict_proba(X))


@pytest.mark.parametrize("class_count", [2, 3, 4, "multilabel"])
def test_every_scorer_allows_class_absent_from_validation(class_count):
    X, y = make_table("multiclass", n_rows=200)
    y = np.c_[y > 0, y > 1] if class_count == "multilabel" else y.clip(max=class_count - 1)
    rows = ~y[:, 1] if class_count == "multilabel" else y != 1
    reference = make_classifier().fit(X, y)
    supported_count = 0
    for scoring in [*get_scorer_names(), score_log_loss]:
        try:
            get_scorer(scoring)(reference, X, y)
        except (ValueError, TypeError):
            continue  # The metric does not support this task, even with every class.
        model = make_classifier(scoring=scoring).fit(X, y, X_val=X[rows], y_val=y[rows])
        assert np.isfinite(model.validation_score_).all(), scoring
        supported_count += 1
    assert supported_count > 20


def test_scores_without_class_match_scikit_learn():
    X, y = make_table("multiclass", n_rows=300)
    validation = {"X_val": X[y != 1], "y_val": y[y != 1]}
    model = make_classifier(scoring="neg_log_loss").fit(X, y, **validation)
    probabilities = model.predict_proba(validation["X_val"])
    expected = -log_loss(validation["y_val"], probabilities, labels=model.classes_)
    assert model.validation_score_.max() == pytest.approx(expected)
    model = make_classifier(scoring="roc_auc_ovr").fit(X, y, **validation)
    present = model.predict_proba(validation["X_val"])[:, [0, 2, 3]]
    present /= present.sum(axis=1, keepdims=True)
    expected = roc_auc_score(validation["y_val"], present, multi_class="ovr")
    assert model.validation_score_.max() == pytest.approx(expected, abs=1e-3)


def test_auc_of_one_class_falls_back_to_log_loss():
    X, y = make_table("binary", n_rows=200)
    with pytest.warns(UserWarning, match="lack a class"):
        model = make_classifier(scoring="roc_auc").fit(X, y, X_val=X[y == 0], y_val=y[y == 0])
    expected = np.log(model.predict_proba(X[y == 0])[:, 0]).mean()
    assert model.validation_score_.max() == pytest.approx(expected)


def test_scorer_for_another_task_raises():
    X, y = make_table("multiclass", n_rows=200)
    with pytest.raises(ValueError, match="multiclass"):
        make_classifier(scoring="f1").fit(X, y, X_val=X[y != 1], y_val=y[y != 1])


@pytest.mark.parametrize(
    ("task", "scoring"), [("binary", "roc_auc"), ("multiclass", "roc_auc_ovr")]
)
@pytest.mark.parametrize("row_count", [1, 3])
def test_automatic_fit_allows_rare_class(task, scoring, row_count):
    X, y = make_table(task, n_rows=100)
    y = y * (task == "multiclass")
    y[:row_count] = 9
    model = GradientBoostingClassifier(effort="fast", scoring=scoring, n_jobs=1).fit(X, y)
    assert model.classes_[-1] == 9


@pytest.mark.parametrize(
    "class_weight", [{0: 2}, {0: 2, 1: 1, 9: 5}, {0: 2, 9: 5}, {"0": 2, "1": 1}, {9: 5}]
)
def test_class_weight_accepts_same_labels_as_scikit_learn(class_weight):
    X, y = make_table("binary", n_rows=200)
    model = make_classifier(class_weight=class_weight)
    try:
        weights = compute_class_weight(class_weight, classes=np.arange(2), y=y)
    except ValueError:
        with pytest.raises(ValueError, match="class_weight has the label"):
            model.fit(X, y)
    else:
        assert_same_model(model.fit(X, y), make_classifier().fit(X, y, weights[y]))


@pytest.mark.parametrize(
    "parameters", [{}, {"scoring": "roc_auc_ovo"}, {"class_weight": "balanced"}]
)
def test_class_only_in_validation_is_excluded(parameters):
    X, y = make_table("multiclass", n_rows=300)
    y, model = np.array(list("abde"))[y], make_classifier(**parameters)
    expected = clone(model).fit(X[100:], y[100:], X_val=X[2:100], y_val=y[2:100])
    y[:2] = "c"
    with pytest.warns(UserWarning, match=r"2 row\(s\) of y_val.*'c'"):
        model.fit(X[100:], y[100:], X_val=X[:100], y_val=y[:100])
    np.testing.assert_array_equal(model.validation_score_, expected.validation_score_)


def test_class_weight_accepts_label_only_in_y_val():
    X, y = np.arange(60.0)[:, None], np.array(["a", "b"] * 29 + ["a", "rare"])
    model = GradientBoostingClassifier(n_estimators=2, class_weight={"rare": 5})
    with pytest.warns(UserWarning, match="not in y"):
        model.fit(X[:40], y[:40], X_val=X[40:], y_val=y[40:])
    assert model.classes_.tolist() == ["a", "b"]
