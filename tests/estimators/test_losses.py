"""The losses through the estimators' API: fitting, saving, scoring and error messages."""

import itertools
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, metrics
from sklearn.base import clone
from sklearn.utils.class_weight import compute_sample_weight

from briskboost import GradientBoostingClassifier as Classifier
from briskboost import GradientBoostingRanker as Ranker
from briskboost import GradientBoostingRegressor as Regressor
from briskboost import GradientBoostingSurvival as Survival
from briskboost import load, losses
from tests.support.tables import assert_same_model, make_table

X, Y = make_table(n_rows=1200, n_unique_values=40)
POSITIVE_Y, MULTI_OUTPUT_Y = np.exp(Y), np.column_stack([Y, X[:, 0], -Y])
CLASSES, QUERIES = np.digitize(Y, [-0.5, 0.5]), np.arange(len(Y)) % 60
SURVIVAL_Y = np.column_stack([POSITIVE_Y.clip(max=2), POSITIVE_Y < 2])

MODELS = [
    (Regressor(loss="absolute_error"), Y),
    (Regressor(loss="huber"), MULTI_OUTPUT_Y),
    (Regressor(loss=losses.Quantile([0.1, 0.9]), vector_leaves=True), Y),
    (Regressor(loss="poisson", intervals=True), POSITIVE_Y),
    (
        Regressor(loss=losses.Tweedie(1.2), monotonic_cst={0: 1}, interaction_cst=[{0, 1}]),
        POSITIVE_Y,
    ),
    (Regressor(loss="gamma", line_search=True), POSITIVE_Y),
    (Regressor(loss="gaussian"), Y),
    (Regressor(vector_leaves=True), MULTI_OUTPUT_Y),
    (Classifier(loss="exponential", class_weight={False: 2}), Y > 0),
    (Classifier(vector_leaves=True, class_weight="balanced"), CLASSES),
    (Classifier(), MULTI_OUTPUT_Y > 0),
    *((Ranker(loss=loss), CLASSES) for loss in ("ndcg", "pairwise")),
    *(
        (Survival(loss=loss), SURVIVAL_Y)
        for loss in ("cox", "log_normal", "log_logistic", "weibull")
    ),
]


@pytest.mark.parametrize(("model", "y"), MODELS, ids=lambda value: str(getattr(value, "loss", "")))
def test_every_loss_supports_fit_save_and_warm_start(model, y, tmp_path):
    categories = [f"category {i % 100}" for i in range(len(X))]
    frame = pd.DataFrame(X).assign(high_cardinality=categories).rename(columns=str)
    offset = {"offset": X[:, 1:2].repeat(3, axis=1) / 9 if y is CLASSES else X[:, 1] / 9}
    fit_params = offset
    if isinstance(model, Ranker):
        offset = {"offset": X[:, 1] / 9}
        fit_params = offset | {"groups": QUERIES}
    model = clone(model).set_params(n_estimators=8, n_iter_no_change=8).fit(frame, y, **fit_params)
    assert model.validation_score_[-1] < model.validation_score_[0] or isinstance(model, Ranker)
    assert model.train_score_[-1] < model.train_score_[0]
    predictions = model.predict(frame, **offset)
    assert np.array_equal(list(model.staged_predict(frame, **offset))[-1], predictions)
    model.save(tmp_path / "model")
    for restored in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(restored.predict(frame, **offset), predictions)
        if model.intervals:
            bounds = (fitted.predict_interval(frame, **offset) for fitted in (restored, model))
            assert np.array_equal(*bounds)
        restored.set_params(warm_start=True, n_estimators=12).fit(frame, y, **fit_params)
    if model.n_estimators_ == 8:
        single_fit = model.set_params(n_estimators=12).fit(frame, y, **fit_params)
        np.testing.assert_allclose(restored.train_score_, single_fit.train_score_, rtol=1e-3)


@pytest.mark.parametrize(
    ("loss", "sklearn_params"),
    [
        ("absolute_error", {"loss": "absolute_error"}),
        (losses.Quantile(0.8), {"loss": "quantile", "quantile": 0.8}),
        ("gamma", {"loss": "gamma"}),
        ("poisson", {"loss": "poisson"}),
    ],
)
def test_training_loss_is_close_to_scikit_learn(loss, sklearn_params):
    parameters = {"max_depth": 3, "min_samples_leaf": 20, "l2_regularization": 1.0}
    reference = ensemble.HistGradientBoostingRegressor(
        max_iter=40, **parameters, **sklearn_params
    ).fit(X, POSITIVE_Y)
    model = Regressor(loss=loss, n_estimators=40, **parameters).fit(X, POSITIVE_Y)
    metric = {
        "absolute_error": metrics.mean_absolute_error,
        "quantile": partial(metrics.mean_pinball_loss, alpha=0.8),
        "gamma": metrics.mean_gamma_deviance,
        "poisson": metrics.mean_poisson_deviance,
    }[sklearn_params["loss"]]
    assert model.train_score_[-1] == pytest.approx(metric(POSITIVE_Y, model.predict(X)), rel=0.01)
    assert model.train_score_[-1] < 1.05 * metric(POSITIVE_Y, reference.predict(X))


def test_exponential_loss_matches_scikit_learn():
    parameters = {"loss": "exponential", "n_estimators": 5, "max_depth": 2, "min_samples_leaf": 20}
    reference = ensemble.GradientBoostingClassifier(**parameters).fit(X, Y > 0)
    model = Classifier(step="gradient", l2_regularization=0, **parameters).fit(X, Y > 0)
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
@pytest.mark.parametrize("n_estimators", [30, None])
def test_predictions_sum_to_target_total(loss, n_estimators):
    rng = np.random.default_rng(0)
    exposure, weights = rng.uniform(0.1, 2, (2, len(Y)))
    y = rng.poisson(0.1 * exposure * POSITIVE_Y) * rng.gamma(1, 100, len(Y))
    model = Regressor(loss=loss, n_estimators=n_estimators).fit(
        X, y, weights, offset=np.log(exposure)
    )
    predictions = model.predict(X, offset=np.log(exposure))
    assert predictions @ weights == pytest.approx(y @ weights)
    np.testing.assert_allclose(predictions, exposure * model.predict(X, offset=0 * exposure))


@pytest.mark.parametrize(
    "loss", ["absolute_error", "huber", "gamma", "gaussian", "poisson", "tweedie"]
)
def test_predictions_scale_with_target(loss):
    scales = [2.0**-40, 2.0**40]
    model = Regressor(loss=loss, n_estimators=5, max_depth=3)
    predictions = [model.fit(X, scale * POSITIVE_Y).predict(X) / scale for scale in scales]
    np.testing.assert_allclose(*predictions, rtol=1e-4)
    assert predictions[0].std() > 0.1


def test_gaussian_loss_learns_standard_deviation():
    X = np.random.default_rng(0).uniform(-1, 1, (8000, 2))
    true_std = 1000 * np.exp(X[:, 1])
    y = np.random.default_rng(1).normal(5000 * X[:, 0], true_std)
    means, stds = Regressor(loss="gaussian", max_depth=2).fit(X, y).predict(X, return_std=True)
    assert np.abs(means - 5000 * X[:, 0]).mean() < 150 and np.abs(stds / true_std - 1).mean() < 0.1


@pytest.mark.parametrize(
    ("estimator_class", "y"), [(Regressor, MULTI_OUTPUT_Y), (Classifier, MULTI_OUTPUT_Y > 0)]
)
def test_multi_output_fit_matches_single_output_fits(estimator_class, y):
    model = estimator_class(n_estimators=5)
    method = "predict" if estimator_class is Regressor else "decision_function"
    expected = [getattr(model.fit(X, column), method)(X) for column in y.T]
    np.testing.assert_allclose(getattr(model.fit(X, y), method)(X).T, expected, atol=1e-5)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 3.0, 2: 0.5}])
def test_class_weight_matches_sample_weight(class_weight):
    weighted = Classifier(n_estimators=3).fit(
        X, CLASSES, compute_sample_weight(class_weight, CLASSES)
    )
    assert_same_model(
        Classifier(n_estimators=3, class_weight=class_weight).fit(X, CLASSES), weighted
    )


def test_ranker_score_matches_ndcg():
    model = Ranker(n_estimators=3).fit(X, CLASSES, groups=QUERIES.astype(str), offset=0 * Y)
    scores = model.predict(X, offset=Y / 99)  # The offset breaks ties.
    gains, scores = (values.reshape(-1, 60).T for values in (2**CLASSES - 1, scores))
    actual = model.score(X, CLASSES, groups=QUERIES, offset=Y / 99, top=5)
    assert actual == pytest.approx(metrics.ndcg_score(gains, scores, k=5)) and actual > 0.7


@pytest.mark.parametrize(("loss", "sign"), [("cox", 1), ("weibull", -1)])
def test_survival_score_matches_concordance_index(loss, sign):
    y = np.rec.fromarrays([X[:150, 5] < 1, POSITIVE_Y[:150].round() + 1], names="event,time")
    model = Survival(loss=loss, n_estimators=2).fit(X[:150], y)
    rows = zip(y.event, y.time, sign * model.predict(X[:150]), strict=True)
    concordances = [
        (1 + np.sign(risk - other_risk)) / 2
        for (event, time, risk), (other_event, other_time, other_risk) in itertools.permutations(
            rows, 2
        )
        if event and (time < other_time or (time == other_time and not other_event))
    ]
    assert (
        model.score(X[:150], y) == pytest.approx(np.mean(concordances))
        and np.mean(concordances) > 0.7
    )


def replace_first_value(value, y):
    y = np.array(y, float)
    y.flat[0] = value
    return y


@pytest.mark.parametrize(
    ("model", "y", "fit_params", "message"),
    [
        (Regressor(loss="poisson"), replace_first_value(-2, POSITIVE_Y), {}, r"Poisson.*y has -2"),
        (Regressor(loss="tweedie"), replace_first_value(-2, POSITIVE_Y), {}, r"Tweedie.*y has -2"),
        (Regressor(loss="gamma"), POSITIVE_Y, {"X_val": X, "y_val": 0 * Y}, r"Gamma.*y_val has 0"),
        (Regressor(loss="poisson"), 0 * Y, {}, "positive target"),
        (Survival(), replace_first_value(-3, SURVIVAL_Y), {}, r"Cox.*y has -3"),
        (Survival(loss="weibull"), replace_first_value(0, SURVIVAL_Y), {}, r"Weibull.*y has 0"),
        (Survival(), SURVIVAL_Y[:, ::-1], {}, "events of 0 or 1"),
        (Survival(), SURVIVAL_Y * [1, 0], {}, "censored"),
        (Survival(), POSITIVE_Y, {}, "two columns"),
        (Ranker(), replace_first_value(-1, CLASSES), {"groups": QUERIES}, r"LambdaMART.*y has -1"),
        (Ranker(), CLASSES, {}, "needs groups"),
        (Ranker(), CLASSES, {"groups": replace_first_value(np.nan, QUERIES)}, "missing ids"),
        (Ranker(), CLASSES, {"groups": np.arange(len(Y))}, "no order to learn"),
        (Ranker(), CLASSES, {"groups": QUERIES, "sample_weight": POSITIVE_Y}, "within a query"),
        (Classifier(loss="exponential"), CLASSES, {}, "for 2 classes"),
        (Classifier(loss=losses.Poisson()), CLASSES, {}, "for regression"),
        (Classifier(), np.column_stack([CLASSES] * 2), {}, "0 and 1"),
        (Classifier(class_weight={7: 1}), CLASSES, {}, "label 7"),
        (Classifier(class_weight={0: -1}), CLASSES, {}, "class_weight"),
        (Classifier(class_weight="balanced"), MULTI_OUTPUT_Y > 0, {}, "several labels"),
        (Classifier(line_search=True), CLASSES, {}, "line_search"),
        (Classifier(intervals=True), CLASSES, {}, "intervals"),
        (Classifier(), CLASSES, {"offset": Y}, "each class"),
        (Regressor(class_weight="balanced"), Y, {}, "class_weight"),
        (Regressor(vector_leaves=True), Y, {}, "one output"),
        (Regressor(loss="gaussian"), MULTI_OUTPUT_Y, {}, "takes one target"),
        (Regressor(intervals=True), MULTI_OUTPUT_Y, {}, "one prediction"),
        (Regressor(), Y, {"offset": Y[1:]}, "each of the 1200 rows"),
        (Regressor(), Y, {"offset": replace_first_value(np.inf, Y)}, "offset"),
        (Regressor(), Y, {"offset": Y, "X_val": X, "y_val": Y}, "offset_val"),
    ],
)
def test_fit_rejects_invalid_inputs(model, y, fit_params, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, **fit_params)


def test_predict_and_warm_start_reject_incompatible_arguments():
    model = Regressor(n_estimators=1, warm_start=True).fit(X, POSITIVE_Y)
    for call, message in [
        (lambda: model.predict(X, offset=Y), "without an offset"),
        (lambda: clone(model).fit(X, Y, offset=Y).predict(X), "needs one"),
        (lambda: model.predict(X, return_std=True), "gaussian"),
        (lambda: model.predict_interval(X), "intervals=True"),
        (lambda: model.set_params(monotonic_cst={0: 1}).fit(X, POSITIVE_Y), "change monotonic"),
        (lambda: model.set_params(loss="gamma").fit(X, POSITIVE_Y), "cannot change the loss"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
