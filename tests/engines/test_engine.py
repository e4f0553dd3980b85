"""Tests of categorical splits, leaf solvers and constraints, through `Trainer.train`."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

from briskboost.engines.cpu.engine import CpuEngine
from briskboost.jit.decorators import jitable
from briskboost.losses import ArrayLoss, BinaryLogLoss, MulticlassLogLoss, SquaredError
from tests.support.tables import (
    GROWTH_POLICY_PARAMS,
    assert_same_trees,
    get_leaf_values_and_masks,
    make_table,
    predict_ensemble,
    train_ensemble,
)


class Pinball(SquaredError):
    leaves_are_quantiles = True
    parameters = np.array([0.25])

    @staticmethod
    @jitable
    def derivatives(target, raw_prediction, parameter):
        return 1 - parameter if raw_prediction > target else -parameter, 1.0


class NarrowHuber(SquaredError):
    """The derivatives of the Huber loss with delta = 0.01."""

    constant_hessian, splits_by_hessian, needs_line_search, max_step = False, False, True, 0.01

    @staticmethod
    @jitable
    def derivatives(target, raw_prediction, parameter):
        return min(max(raw_prediction - target, -0.01), 0.01), 1.0 if abs(
            raw_prediction - target
        ) < 0.01 else 0.0


class MultiOutputSquaredError(SquaredError):
    n_outputs = 3

    def best_constant(self, targets, weights, offset):
        return targets.mean(axis=0)


class SquaredErrorOnArrays(ArrayLoss):
    best_constant, gradient_size = SquaredError.best_constant, SquaredError.gradient_size

    def bind(self, targets, weights, thread_pool):
        class Bound:
            def mean(self, raw_predictions):
                return np.average((raw_predictions[0] - targets) ** 2, weights=weights)

            def derive(self, raw_predictions, gradients, hessians):
                gradients[:], hessians[:] = raw_predictions - targets, 1

        return Bound()


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_categorical_split_matches_brute_force(seed, symmetric):
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.arange(2800) % 7)
    y = rng.standard_normal(7)[codes] + 0.1 * rng.standard_normal(len(codes))
    X = np.where(codes == 6, np.nan, codes * 40.0)[:, None]
    model = train_ensemble(X, y, n_categories=[254], max_depth=1, symmetric=symmetric)
    subsets = [np.array(sides)[codes] for sides in itertools.product([False, True], repeat=7)][1:-1]
    best = min(y[left].var() * left.sum() + y[~left].var() * (~left).sum() for left in subsets)
    assert ((predict_ensemble(model, X) - y) ** 2).sum() == pytest.approx(best)
    larger_leaf = max(
        get_leaf_values_and_masks(model, X), key=lambda leaf: (leaf[1] & (codes != 6)).sum()
    )
    if (larger_leaf[1] & (codes != 6)).sum() > 1200:
        assert (
            predict_ensemble(model, np.array([[1.0], [254.0]]))
            == model.baseline_prediction + larger_leaf[0]
        ).all()


@pytest.mark.parametrize("tree_params", GROWTH_POLICY_PARAMS)
def test_categorical_splits_agree_in_training_and_prediction(tree_params):
    X, y = make_table(n_rows=12_000, n_unique_values=100, missing=0.05)
    X[:, :3] = (X[:, :3] + 2) * 25 // 1
    X[-50:, 0] = 100
    single_threaded, history = train_ensemble(
        X, y, n_categories=[100] * 3 + [0] * 3, n_rounds=5, n_validation_rows=2000, **tree_params
    )
    assert single_threaded.nodes["is_categorical"].any()
    errors = (predict_ensemble(single_threaded, X) - y) ** 2
    assert history == pytest.approx((errors[:-2000].mean(), errors[-2000:].mean()))
    multithreaded, _ = train_ensemble(
        X,
        y,
        n_categories=[100] * 3 + [0] * 3,
        n_rounds=5,
        n_validation_rows=2000,
        n_threads=3,
        **tree_params,
    )
    assert_same_trees(single_threaded, multithreaded)


@pytest.mark.parametrize("tree_params", GROWTH_POLICY_PARAMS)
@pytest.mark.parametrize(("density", "threads"), [(0.03, 1), (0.08, 3), (0.5, 2)])
def test_sparse_input_matches_dense(tree_params, density, threads):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((12_000, 40)) * (rng.random((12_000, 40)) < density)
    X[:, 0], X[:, 1], X[:, 2] = rng.standard_normal(len(X)), 0, X[:, 2] > 0
    y = X @ rng.standard_normal(40)
    X[:300, 3] = np.nan
    sparse = scipy.sparse.csr_array(X)
    sparse.data[::50] = 0
    weights = rng.integers(1, 4, len(y)) * 1.0 if threads == 3 else None
    options = {
        "n_rounds": 4,
        "n_validation_rows": 1000,
        "subsample": 0.9,
        "min_samples_leaf": 20,
        **tree_params,
    }
    dense_model, dense_history = train_ensemble(sparse.toarray(), y, weights=weights, **options)
    model, history = train_ensemble(sparse, y, weights=weights, n_threads=threads, **options)
    assert_same_trees(model, dense_model)
    assert history == dense_history
    assert np.array_equal(
        predict_ensemble(model, sparse), predict_ensemble(model, sparse.toarray())
    )


@pytest.mark.parametrize("seed", range(6))
def test_quantile_leaves_minimize_pinball_loss(seed):
    rng = np.random.default_rng(seed)
    X, y = make_table(n_rows=[60, 12_000][seed % 2], seed=seed)
    y = y.round(1) if seed < 2 else y
    weights = rng.integers(1, 5, len(y)) * 1.0 if seed % 3 else np.ones(len(y))
    model = train_ensemble(X, y, Pinball(), weights=weights, max_depth=4, n_threads=3)
    for value, rows in get_leaf_values_and_masks(model, X):
        residuals = y[rows] - model.baseline_prediction
        errors = (
            residuals - np.append(np.sort(residuals)[:: 1 + len(residuals) // 200], value)[:, None]
        )
        losses = np.maximum(0.25 * errors, -0.75 * errors) @ weights[rows]
        assert losses[-1] <= losses.min() + 1e-9


def test_quantile_tie_returns_midpoint():
    model = train_ensemble(np.zeros((8, 1)), np.array([7.0, 0, 3, 1, 9, 8, 6, 5]), Pinball())
    assert model.baseline_prediction + model.values[0] == pytest.approx(2)


@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.05, 0.5)])
@pytest.mark.parametrize("task", ["regression", "binary"])
def test_line_search_minimizes_leaf_loss(task, l1, l2):
    X, y = make_table(task, 2000)
    loss = NarrowHuber() if task == "regression" else BinaryLogLoss()
    model = train_ensemble(
        X, y, loss, line_search=True, l1=l1, l2=l2, max_depth=2, min_samples_leaf=300
    )
    for value, rows in get_leaf_values_and_masks(model, X):

        def compute_total_loss(step, targets=y[rows]):
            raw_predictions = model.baseline_prediction[0] + step
            if task == "regression":
                losses = scipy.special.huber(0.01, raw_predictions - targets)
            else:
                losses = np.logaddexp(0, raw_predictions) - targets * raw_predictions
            return losses.sum() + l1 * abs(step) + l2 * step**2 / 2

        best = scipy.optimize.minimize_scalar(
            compute_total_loss, bounds=(-30, 30), method="bounded"
        )
        assert compute_total_loss(value[0]) <= best.fun + 1e-6


def test_vector_leaves_store_newton_step_per_output():
    X, y = make_table()
    targets = np.column_stack([y, X[:, 0] * 100, -y])
    model = train_ensemble(X, targets, MultiOutputSquaredError(), leaf_width=3)
    assert model.n_trees == 1
    for values, rows in get_leaf_values_and_masks(model, X):
        np.testing.assert_allclose(
            model.baseline_prediction + values, targets[rows].mean(axis=0), atol=1e-4
        )


def test_vector_leaves_learn_classes():
    X, y = make_table("multiclass", 3000)
    options = {
        "n_rounds": 150,
        "learning_rate": 0.1,
        "l2": 1.0,
        "n_validation_rows": 1000,
        "max_depth": 4,
    }
    _, (_, separate) = train_ensemble(X, y, MulticlassLogLoss(4), **options)
    model, (_, joint) = train_ensemble(X, y, MulticlassLogLoss(4), leaf_width=4, **options)
    probabilities = scipy.special.softmax(predict_ensemble(model, X[-1000:]), axis=1)[
        np.arange(1000), y[-1000:]
    ]
    assert -np.log(probabilities).mean() == pytest.approx(joint) and joint < 1.03 * separate


def test_array_loss_matches_pointwise_loss():
    X, y = make_table()
    options = {"n_rounds": 5, "n_validation_rows": 200, "weights": np.linspace(1, 2, len(y))}
    pointwise, history = train_ensemble(X, y, **options)
    on_arrays, array_history = train_ensemble(X, y, SquaredErrorOnArrays(), **options)
    assert_same_trees(pointwise, on_arrays)
    assert history == pytest.approx(array_history)


@pytest.mark.parametrize("tree_params", GROWTH_POLICY_PARAMS)
@pytest.mark.parametrize("loss", [SquaredError(), Pinball(), NarrowHuber()])
def test_monotonic_constraints_hold(loss, tree_params):
    X, y = make_table(n_rows=1500, n_features=4, missing=0.1)
    y += np.sin(4 * np.nan_to_num(X[:, 1]))
    monotonic_cst = np.array([1, -1, 0, 1])
    model = train_ensemble(
        X, y, loss, monotonic_cst=monotonic_cst, n_rounds=20, learning_rate=0.3, **tree_params
    )
    for feature in np.flatnonzero(monotonic_cst):
        grid = X[:60].repeat(100, axis=0)
        grid[:, feature] = np.tile(np.linspace(-3, 3, 100), 60)
        assert (
            np.diff(predict_ensemble(model, grid).reshape(60, 100)) * monotonic_cst[feature] >= 0
        ).all()


def test_monotonic_fit_matches_scikit_learn_accuracy():
    from sklearn.ensemble import HistGradientBoostingRegressor

    X, y = make_table(n_rows=3000, n_unique_values=50)
    monotonic_cst = np.array([1, -1, 1, 0, -1, 0])
    reference = HistGradientBoostingRegressor(
        monotonic_cst=monotonic_cst, early_stopping=False
    ).fit(X, y)
    options = {"max_depth": None, "max_leaf_nodes": 31, "min_samples_leaf": 20}
    model = train_ensemble(
        X, y, monotonic_cst=monotonic_cst, n_rounds=100, learning_rate=0.1, **options
    )
    assert np.std(predict_ensemble(model, X) - y) < 1.01 * np.std(reference.predict(X) - y)


@pytest.mark.parametrize("tree_params", GROWTH_POLICY_PARAMS)
@pytest.mark.parametrize("max_features", [6, 3])
def test_interaction_groups_restrict_path_features(tree_params, max_features):
    X, y = make_table(n_rows=2000)
    groups = [{0, 1}, {1, 2, 5}, {3}, {4}]
    options = {"interaction_groups": [np.array(sorted(group)) for group in groups], **tree_params}
    model = train_ensemble(
        X, y, n_rounds=40, learning_rate=0.3, max_features=max_features, **options
    )

    def collect_paths(tree, node):
        if not (left := tree["left"][node]):
            return [frozenset()]
        return [
            path | {tree["feature"][node]}
            for path in collect_paths(tree, left) + collect_paths(tree, left + 1)
        ]

    used_paths = {
        path for index in range(model.n_trees) for path in collect_paths(model.get_tree(index), 0)
    }
    assert all(any(path <= group for group in groups) for path in used_paths)
    assert frozenset({1, 2, 5}) in used_paths


def test_engine_is_freed_without_garbage_collection(monkeypatch):
    engines, allocate_buffers = [], CpuEngine.allocate_buffers

    def record_engine(engine, buffer_sizes):
        engines.append(weakref.ref(engine))
        allocate_buffers(engine, buffer_sizes)

    train_ensemble(*make_table())  # Compilation creates its own reference cycles.
    monkeypatch.setattr(CpuEngine, "allocate_buffers", record_engine)
    gc.disable()
    try:
        train_ensemble(*make_table())
        assert [engine() for engine in engines] == [None]
    finally:
        gc.enable()
