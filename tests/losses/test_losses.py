"""Each loss against formulas from SciPy and scikit-learn, finite differences and brute force."""

import lightgbm
import numpy as np
import pytest
import scipy.optimize
from scipy import special, stats
from sklearn import metrics

from briskboost import losses
from briskboost.jit.thread_pool import start_thread_pool
from tests.support.tables import (
    assert_same_trees,
    get_leaf_values_and_masks,
    make_table,
    predict_ensemble,
    train_ensemble,
)


def make_deviance(power):
    return {
        1: lambda y, raw: special.kl_div(y, np.exp(raw)),
        1.5: lambda y, raw: 2 * (np.sqrt(y) - np.exp(raw / 2)) ** 2 / np.exp(raw / 2),
        2: lambda y, raw: -stats.expon.logpdf(y, scale=np.exp(raw)) - np.log(y) - 1,
    }[power]


def make_aft_loss(noise):
    def negative_log_likelihood(y, raw):
        times, distribution = np.log(np.abs(y)), noise(raw, 0.7)
        return -np.where(y > 0, distribution.logpdf(times), distribution.logsf(times))

    return negative_log_likelihood


def make_censored_times(y):
    return np.exp(y) * np.where(np.arange(len(y)) % 3, 1, -1)


def make_labels(y):
    return (y > 0.3).astype(np.int16)


# The loss, a function that makes its targets from normal samples, and a reference formula.
POINTWISE = {
    "squared": (losses.SquaredError(), np.copy, lambda y, raw: (y - raw) ** 2 / 2),
    "absolute": (losses.AbsoluteError(), np.copy, lambda y, raw: np.abs(y - raw) / 2),
    "quantile": (losses.Quantile(0.8), np.copy, lambda y, r: np.maximum(4 * (y - r), r - y) / 5),
    "huber": (losses.Huber(0.3), np.copy, lambda y, raw: special.huber(0.3, y - raw)),
    "poisson": (losses.Poisson(), lambda y: np.floor(np.exp(y + 1)), make_deviance(1)),
    "gamma": (losses.Gamma(), np.exp, make_deviance(2)),
    "tweedie": (losses.Tweedie(), lambda y: np.maximum(y + 1.5, 0), make_deviance(1.5)),
    "log": (losses.BinaryLogLoss(), make_labels, lambda y, raw: np.logaddexp(0, raw) - y * raw),
    "exponential": (losses.Exponential(), make_labels, lambda y, raw: np.exp(-(2 * y - 1) * raw)),
    "log_normal": (losses.LogNormal(0.7), make_censored_times, make_aft_loss(stats.norm)),
    "log_logistic": (losses.LogLogistic(0.7), make_censored_times, make_aft_loss(stats.logistic)),
    "weibull": (losses.Weibull(0.7), make_censored_times, make_aft_loss(stats.gumbel_l)),
}
parametrize_pointwise_losses = pytest.mark.parametrize(
    ("loss", "make_targets", "reference"), POINTWISE.values(), ids=POINTWISE
)


def find_min_value(total_loss):
    options = {"bounds": (-8, 8), "method": "bounded", "options": {"xatol": 1e-9}}
    return scipy.optimize.minimize_scalar(total_loss, **options).fun


@parametrize_pointwise_losses
def test_evaluate_matches_reference_and_finite_differences(loss, make_targets, reference):
    y, raw = np.random.default_rng(0).standard_normal((2, 200)) * [[1], [2]]
    y, step = make_targets(y), 1e-4
    values, gradients, hessians = loss.evaluate(y, raw)
    below, center, above = (reference(y, raw + shift) for shift in (-step, 0, step))
    np.testing.assert_allclose(values, center, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(gradients, (above - below) / (2 * step), rtol=1e-5, atol=1e-6)
    if not loss.leaves_are_quantiles:
        np.testing.assert_allclose(hessians, (above + below - 2 * center) / step**2, 1e-4, 1e-4)


@parametrize_pointwise_losses
def test_evaluate_has_no_nan_at_extreme_raw_predictions(loss, make_targets, reference):
    raw = np.repeat([-1e300, -1e8, -800, -40, 0, 40, 800, 1e8, 1e300], 12)
    results = loss.evaluate(make_targets(np.tile(np.linspace(-3, 3, 12), 9)), raw)
    assert not np.isnan(results).any() and (results[2] >= 0).all()
    assert not np.isnan(loss.inverse_link(raw[:, None])).any()


@parametrize_pointwise_losses
@pytest.mark.parametrize("with_offset", [False, True])
def test_baseline_and_leaves_minimize_loss(loss, make_targets, reference, with_offset):
    X, y = make_table(n_rows=600)
    rng, y = np.random.default_rng(1), make_targets(y)
    weights, offset = rng.uniform(0.5, 2, 600), with_offset * rng.uniform(0, 1.5, 600)
    options = {"offset": offset[:, None] if with_offset else None, "min_samples_leaf": 250}
    model = train_ensemble(X, y, loss, weights, line_search=True, **options)
    baseline, leaves = model.baseline_prediction[0], get_leaf_values_and_masks(model, X)
    assert len(leaves) == 2
    for raw_prediction, rows in [
        (baseline, slice(None)),
        *((baseline + v[0], rows) for v, rows in leaves),
    ]:

        def total_loss(raw, rows=rows):
            return reference(y[rows], raw + offset[rows]) @ weights[rows]

        assert total_loss(raw_prediction) <= find_min_value(total_loss) + 1e-5


@pytest.mark.parametrize("power", [1.1, 1.9])
def test_tweedie_matches_sklearn_deviance(power):
    y, raw = np.random.default_rng(0).standard_normal((2, 200))
    expected = metrics.mean_tweedie_deviance(y.clip(0), np.exp(raw), power=power)
    assert 2 * losses.Tweedie(power).evaluate(y.clip(0), raw)[0].mean() == pytest.approx(expected)


@pytest.mark.parametrize("loss", [losses.Poisson(), losses.Tweedie()], ids=repr)
def test_adapted_to_rejects_all_zero_targets(loss):
    with pytest.raises(ValueError, match="every training row has 0"):
        loss.adapted_to(np.zeros(9), None, None)


TARGET_TRANSFORMS = {
    "ties": np.round,
    "mostly zero": lambda y: y * (np.abs(y) > 1.5),
    "heavy tails": lambda y: np.sinh(20 * y),
    "tiny": lambda y: y * 1e-310,
    "two far clusters": lambda y: y + 1e6 * (np.arange(len(y)) % 2),
}


@pytest.mark.parametrize("transform", TARGET_TRANSFORMS.values(), ids=TARGET_TRANSFORMS)
@pytest.mark.parametrize(("quantile", "depth"), [(0.5, 2), (0.875, 5), (0.5, 11), (1e-13, 3)])
def test_quantile_leaves_match_numpy(transform, quantile, depth):
    X, y = make_table(n_rows=4000)
    y = transform(y)
    model = train_ensemble(X, y, losses.Quantile(quantile), max_depth=depth, n_threads=2)
    for value, rows in get_leaf_values_and_masks(model, X):
        expected = np.quantile(
            y[rows] - model.baseline_prediction, quantile, method="averaged_inverted_cdf"
        )
        assert value[0] == pytest.approx(expected, rel=1e-9, abs=1e-320)


def test_multiclass_best_constant_accounts_for_offset():
    y, offset = make_table("multiclass")[1], np.random.default_rng(0).normal(3, 2, (1000, 4))
    constant = losses.MulticlassLogLoss(4).best_constant(y, None, offset)
    gradient = special.softmax(offset + constant, axis=1) - np.eye(4)[y]
    np.testing.assert_allclose(gradient.mean(axis=0), 0, atol=1e-8)


def test_scale_defaults_to_maximum_likelihood_estimate():
    times = np.exp(np.random.default_rng(0).normal(5, 0.3, 2000))
    targets = np.where(times > 160, -160, times)
    data = stats.CensoredData.right_censored(np.log(np.abs(targets)), targets < 0)
    scale = losses.LogNormal().adapted_to(targets, None, None).scale
    assert scale == pytest.approx(stats.norm.fit(data)[1], rel=0.02)


def evaluate_array_loss(loss, targets, raw, weights=None):
    """Return the mean loss, the gradients and the hessians of an `ArrayLoss`."""
    raw = np.atleast_2d(raw)
    gradients, hessians = np.empty((2, *raw.shape))
    with start_thread_pool(1) as pool:
        bound = loss.bind(targets, weights, pool)
        assert bound.derive(raw, gradients, hessians) == pytest.approx(bound.mean(raw))
        return bound.mean(raw), gradients.ravel(), hessians.ravel()


def compute_finite_differences(total_loss, raw, step=1e-4):
    steps = step * np.eye(raw.size).reshape(-1, *raw.shape)
    above, below = (
        np.array([total_loss(raw + sign * perturbation) for perturbation in steps])
        for sign in (1, -1)
    )
    return (above - below) / (2 * step), (above + below - 2 * total_loss(raw)) / step**2


def test_gaussian_matches_scipy():
    y, *raw = np.random.default_rng(0).standard_normal((3, 30))
    raw, loss = np.array(raw), losses.Gaussian(2.0)

    def total_loss(raw):
        return -stats.norm.logpdf(y, 2 * raw[0], 2 * np.exp(raw[1])).sum()

    mean, gradients, hessians = evaluate_array_loss(loss, y, raw)
    expected_gradients, expected_hessians = compute_finite_differences(total_loss, raw)
    expected_hessians[30:] = (
        expected_hessians[30:] + 2
    ) / 2  # The mean of the observed and expected hessians.
    assert mean == pytest.approx(total_loss(raw) / 30)
    np.testing.assert_allclose(
        [gradients, hessians], [expected_gradients, expected_hessians], rtol=1e-4, atol=1e-4
    )
    baseline = loss.inverse_link(loss.best_constant(y, None)[None])[0]
    np.testing.assert_allclose(baseline, stats.norm.fit(y))


def test_cox_matches_reference_with_ties_and_weights():
    rng = np.random.default_rng(0)
    times, events, raw = (
        rng.integers(8, size=40),
        rng.random(40) < 0.6,
        rng.normal(size=40),
    )
    targets = np.copysign(times, events - 0.5)

    def total_loss(raw):
        return sum(special.logsumexp(raw[times >= times[i]]) - raw[i] for i in events.nonzero()[0])

    mean, *derivatives = evaluate_array_loss(losses.Cox(), targets, raw)
    assert mean == pytest.approx(total_loss(raw) / 40)
    np.testing.assert_allclose(derivatives, compute_finite_differences(total_loss, raw), atol=1e-4)
    repeats = rng.integers(1, 4, 40)
    weighted = evaluate_array_loss(losses.Cox(), targets, raw, 1.0 * repeats)
    repeated = evaluate_array_loss(losses.Cox(), targets.repeat(repeats), raw.repeat(repeats))
    assert weighted[0] == pytest.approx(repeated[0])
    np.testing.assert_allclose(np.repeat(weighted[1:], repeats, axis=1), repeated[1:], atol=1e-9)


def make_queries(n_rows, n_queries):
    X, y = make_table(n_rows=n_rows)
    queries = np.random.default_rng(1).integers(n_queries, size=n_rows)
    return X, np.column_stack([np.digitize(y, [0, 0.7, 1.5]), queries]).astype(float)


def test_pairwise_matches_reference():
    X, targets = make_queries(60, 4)
    raw, (relevances, queries) = X[:, 0].copy(), targets.T

    def total_loss(raw):
        pair_losses = np.logaddexp(0, raw - raw[:, None])
        query_masks = [np.outer(queries == query, queries == query) for query in range(4)]
        return sum(
            pair_losses[mask & (relevances[:, None] > relevances)].mean() * mask.trace()
            for mask in query_masks
        )

    mean, *derivatives = evaluate_array_loss(losses.Pairwise(), targets, raw)
    assert mean == pytest.approx(total_loss(raw) / 60)
    np.testing.assert_allclose(derivatives, compute_finite_differences(total_loss, raw), atol=1e-4)


@pytest.mark.parametrize(("n_rows", "score_scale"), [(1300, 0.01), (1300, 3), (90, 2000)])
def test_pairwise_is_accurate_for_long_queries_and_large_gaps(n_rows, score_scale):
    X, targets = make_queries(n_rows, 1)
    raw, relevances = score_scale * X[:, 0], targets[:, 0]
    score_gaps, is_pair = raw - raw[:, None], relevances[:, None] > relevances
    lambdas = special.expit(score_gaps) * is_pair * n_rows / is_pair.sum()
    mean, gradients, _ = evaluate_array_loss(losses.Pairwise(), targets, raw)
    assert mean == pytest.approx(np.logaddexp(0, score_gaps)[is_pair].mean())
    np.testing.assert_allclose(gradients, lambdas.sum(axis=0) - lambdas.sum(axis=1), atol=1e-7)


@pytest.mark.parametrize("n_rows", [300, 900])
def test_lambdamart_matches_sklearn_ndcg_and_lightgbm_leaves(n_rows):
    X, targets = make_queries(n_rows, 5)
    targets = targets[np.argsort(targets[:, 1])]
    raw, (relevances, queries) = X[:, 0].copy(), targets.T
    mean, gradients, hessians = evaluate_array_loss(losses.LambdaMART(10), targets, raw)
    rows = [queries == query for query in range(5)]
    scores = [metrics.ndcg_score([2 ** relevances[mask] - 1], [raw[mask]], k=10) for mask in rows]
    assert 1 - mean == pytest.approx(np.mean(scores))

    options = {"objective": "lambdarank", "lambdarank_truncation_level": 10, "verbosity": -1}
    data = lightgbm.Dataset(X, relevances, group=np.sum(rows, axis=1), init_score=raw)
    booster = lightgbm.train(options | {"learning_rate": 1, "num_threads": 1}, data, 1)
    leaves = booster.predict(X, pred_leaf=True).ravel()
    steps = -np.bincount(leaves, gradients) / np.bincount(leaves, hessians)
    np.testing.assert_allclose(steps[leaves], booster.predict(X), atol=1e-3)


def make_array_loss_cases(n_rows):
    X, targets = make_queries(n_rows, n_rows // 20)
    y = make_table(n_rows=n_rows)[1]
    ranking = [(losses.LambdaMART(), targets), (losses.Pairwise(), targets)]
    return X, [*ranking, (losses.Cox(), make_censored_times(y)), (losses.Gaussian(), y)]


def test_array_losses_have_no_nan_at_extreme_raw_predictions():
    for loss, targets in make_array_loss_cases(90)[1]:
        raw = np.tile([-1e100, -1e8, -800, -40, 0, 40, 800, 1e8, 1e100], (loss.n_outputs, 10))
        assert not np.isnan(np.hstack(evaluate_array_loss(loss, targets, raw))).any()


def test_array_losses_are_independent_of_thread_count():
    X, cases = make_array_loss_cases(12_000)
    for loss, targets in cases:
        options = {"n_rounds": 3, "learning_rate": 0.3, "n_validation_rows": 1000, "l2": 1.0}
        (expected, scores), (actual, actual_scores) = (
            train_ensemble(X, targets, loss, n_threads=n, **options) for n in (1, 3)
        )
        assert_same_trees(expected, actual)
        assert scores == actual_scores and predict_ensemble(expected, X).std() > 0.1


@pytest.mark.parametrize(
    ("loss_class", "value"),
    [
        *((losses.Quantile, value) for value in (0, 1.5, [], [0.9, 0.1], [0.5, 0.5], np.nan)),
        *((losses.Tweedie, value) for value in (1, 2)),
        (losses.Huber, 0),
        (losses.Gaussian, np.inf),
        (losses.Weibull, -1),
        (losses.LambdaMART, 0),
    ],
)
def test_constructor_rejects_invalid_parameter(loss_class, value):
    with pytest.raises(ValueError, match=loss_class.__name__):
        loss_class(value)


@pytest.mark.parametrize("power", [1.5, 1.9])
def test_tweedie_specialization_uses_current_power(power):
    y, changed = np.arange(4.0), losses.Tweedie(1.5)
    changed.power = power
    actual = changed.adapted_to(y, None, None).evaluate(y, y)
    np.testing.assert_allclose(actual, losses.Tweedie(power).evaluate(y, y), rtol=1e-6)
