"""Seeded datasets, model factories and model assertions for the tests."""

from dataclasses import fields

import numpy as np

from briskboost import GradientBoostingClassifier, GradientBoostingRegressor
from briskboost.boosting.callbacks import TrainingMonitor
from briskboost.boosting.config import TrainingConfig
from briskboost.boosting.dataset import Dataset
from briskboost.boosting.trainer import Trainer
from briskboost.data.matrix import RowSubset
from briskboost.engines.protocol import SplitParams
from briskboost.losses import SquaredError
from briskboost.predictor import batch as scoring
from briskboost.tree.grower import TreeParams

GROWTH_POLICY_PARAMS = [{}, {"max_depth": None, "max_leaf_nodes": 20}, {"symmetric": True}]
TASKS = ["regression", "binary", "multiclass"]


def make_table(
    task="regression", n_rows=1000, n_features=6, seed=0, n_unique_values=None, missing=0.0
):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features))
    if n_unique_values:
        X = rng.integers(n_unique_values, size=X.shape) * (4 / n_unique_values) - 2
    signal = X @ rng.standard_normal(n_features) + np.sin(3 * X[:, 0]) * X[:, -1]
    y = signal / signal.std() + 0.4 * rng.standard_normal(n_rows)
    X[rng.random(X.shape) < missing] = np.nan
    if task != "regression":
        y = np.digitize(y, np.quantile(y, [0.6] if task == "binary" else [0.3, 0.5, 0.8]))
    return X, y


def make_model(task="regression", **parameters):
    estimator_class = (
        GradientBoostingRegressor if task == "regression" else GradientBoostingClassifier
    )
    return estimator_class(**parameters)


def compute_raw_predictions(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def assert_same_model(one, other):
    assert_same_trees(one.model_.ensemble, other.model_.ensemble)


def assert_same_trees(one, other):
    for field in one.nodes.dtype.names:
        np.testing.assert_array_equal(one.nodes[field], other.nodes[field])
    for attribute in ("baseline_prediction", "values", "bitsets"):
        np.testing.assert_array_equal(getattr(one, attribute), getattr(other, attribute))


def train_ensemble(
    X,
    y,
    loss=None,
    weights=None,
    n_rounds=1,
    learning_rate=1.0,
    n_validation_rows=0,
    n_threads=1,
    **options,
):
    """Train an `Ensemble` directly with `Trainer`, without an estimator.

    The last `n_validation_rows` rows are held out. If there are any, also return the final
    round's training and validation scores.
    """
    offset = options.pop("offset", None)
    dataset = Dataset(RowSubset(X), y, weights, offset)
    loss = loss or SquaredError()
    loss = loss.adapted_to(y, weights, dataset.compute_raw_offset(loss))

    def build_params(params_class, **defaults):
        names = [field.name for field in fields(params_class) if field.name in options]
        return params_class(**defaults | {name: options.pop(name) for name in names})

    if "n_categories" in options:
        options["n_categories"] = np.array(options["n_categories"])
    tree_defaults = {"max_depth": 5, "max_leaf_nodes": None, "symmetric": False}
    split_defaults = {"l1": 0.0, "l2": 0.0, "min_split_gain": 0.0, "weight_unit": 1.0}
    settings = TrainingConfig(
        learning_rate=learning_rate,
        tree_params=build_params(TreeParams, max_features=X.shape[1], **tree_defaults),
        split_params=build_params(SplitParams, newton=True, min_samples_leaf=1, **split_defaults),
        n_threads=n_threads,
        **{"max_bins": 255, "seed": 0} | options,
    )
    n_train_rows = len(y) - n_validation_rows
    validation = dataset.subset(np.arange(n_train_rows, len(y))) if n_validation_rows else None
    monitor = TrainingMonitor(n_rounds, None, loss.score_factor, [], [], [])
    trainer = Trainer(loss, dataset.subset(np.arange(n_train_rows)), validation)
    ensemble = trainer.train(settings, monitor).ensemble
    if not n_validation_rows:
        return ensemble
    return ensemble, (monitor.train_scores[-1], monitor.validation_scores[-1])


def predict_ensemble(ensemble, X):
    raw_predictions = scoring.predict_raw(ensemble, RowSubset(X), 1)
    return raw_predictions[:, 0] if ensemble.n_outputs == 1 else raw_predictions


def get_leaf_values_and_masks(ensemble, X):
    leaves = scoring.predict_leaves(ensemble, RowSubset(X), 1)[:, 0]
    return [(ensemble.values[leaf], leaves == leaf) for leaf in np.unique(leaves)]
