"""Tests of the tree grower, mostly against an exhaustive search over all splits."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from briskboost.engines.cpu import engine
from tests.support.tables import assert_same_model, make_model, make_table


@dataclass
class BruteForce:
    X: np.ndarray
    gradients: np.ndarray
    hessians: np.ndarray
    min_samples_leaf: int
    l1_regularization: float
    l2_regularization: float
    min_split_gain: float

    def compute_value(self, rows):
        total = self.gradients[rows].sum()
        thresholded = np.sign(total) * max(abs(total) - self.l1_regularization, 0)
        return -thresholded / (self.hessians[rows].sum() + self.l2_regularization)

    def compute_score(self, rows):
        return self.compute_value(rows) ** 2 * (self.hessians[rows].sum() + self.l2_regularization)

    def iter_conditions(self):
        for column in self.X.T:
            for missing_left in (False, True):
                for threshold in np.unique(column[~np.isnan(column)]):
                    yield (column <= threshold) | (np.isnan(column) & missing_left)

    def split_rows(self, rows, condition):
        sides = [rows & condition, rows & ~condition]
        if min(map(np.count_nonzero, sides)) < self.min_samples_leaf:
            return 0.0, [rows]
        gain = sum(map(self.compute_score, sides)) - self.compute_score(rows)
        return (gain, sides) if gain > 0 else (0.0, [rows])

    def grow_best_first(self, max_depth, max_leaves):
        def make_leaf(rows, depth):
            splits = [
                self.split_rows(rows, condition)
                for condition in self.iter_conditions()
                if depth < max_depth
            ]
            return (*max(splits, key=lambda split: split[0], default=(0.0, [])), rows, depth)

        leaves = [make_leaf(np.ones(len(self.X), bool), 0)]
        while len(leaves) < max_leaves:
            leaves.sort(key=lambda leaf: leaf[0])
            if leaves[-1][0] <= self.min_split_gain + 1e-9:
                break
            _, sides, _, depth = leaves.pop()
            leaves += [make_leaf(side, depth + 1) for side in sides]
        return [leaf[2] for leaf in leaves]

    def grow_symmetric(self, max_depth):
        leaves = [np.ones(len(self.X), bool)]
        for _ in range(max_depth):
            candidates = [
                [self.split_rows(rows, condition) for rows in leaves]
                for condition in self.iter_conditions()
            ]
            best = max(candidates, key=lambda candidate: sum(gain for gain, _ in candidate))
            if sum(gain for gain, _ in best) <= self.min_split_gain + 1e-9:
                break
            leaves = [side for _, sides in best for side in sides]
        return leaves


@pytest.mark.parametrize("policy", ["depth", "leaves", "both", "symmetric"])
@pytest.mark.parametrize("seed", range(12))
def test_tree_matches_brute_force(policy, seed, many_cores):
    rng = np.random.default_rng(seed)
    n_rows = [40, 300, 300, 14_000][seed % 4]
    X, y = make_table(
        "regression", n_rows, 5, seed, n_unique_values=7, missing=rng.choice([0, 0.2])
    )
    weights = rng.uniform(1, 3, n_rows) if seed % 3 == 0 and n_rows < 1000 else None
    regularization = {
        "min_samples_leaf": int(rng.choice([1, 5, n_rows // 10])),
        "l1_regularization": rng.choice([0, 0.7]),
        "l2_regularization": rng.choice([0, 3.0]),
        "min_split_gain": rng.choice([0, 0.5]),
    }
    tree_params = {
        "depth": {"max_depth": 4},
        "leaves": {"max_leaf_nodes": 13},
        "both": {"max_depth": 4, "max_leaf_nodes": 9},
        "symmetric": {"max_depth": 4, "symmetric": True},
    }[policy]
    model = make_model(n_estimators=1, learning_rate=1.0, **regularization, **tree_params).fit(
        X, y, weights
    )

    hessians = np.ones(n_rows) if weights is None else weights
    baseline = np.average(y, weights=weights)
    reference = BruteForce(X, (baseline - y) * hessians, hessians, **regularization)
    if policy == "symmetric":
        leaves = reference.grow_symmetric(4)
    else:
        leaves = reference.grow_best_first(
            tree_params.get("max_depth", 99), tree_params.get("max_leaf_nodes", 99)
        )
    expected = baseline + sum(reference.compute_value(rows) * rows for rows in leaves)
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-6)
    gain = sum(map(reference.compute_score, leaves)) - reference.compute_score(
        np.ones(n_rows, bool)
    )
    assert model.model_.ensemble.nodes["gain"].sum() == pytest.approx(gain, rel=1e-5)


@pytest.mark.parametrize("task", ["regression", "binary"])
@pytest.mark.parametrize(
    "tree_params", [{"max_depth": 12}, {"max_leaf_nodes": 200}, {"symmetric": True}]
)
def test_node_counts_match_leaf_assignments(task, tree_params):
    X, y = make_table(task, 12_000, missing=0.1)
    model = make_model(task, n_estimators=5, min_samples_leaf=17, **tree_params).fit(X, y)
    for index, leaves in enumerate(model.apply(X).reshape(len(X), -1).T):
        tree = model.model_.ensemble.get_tree(index)
        is_leaf = tree["left"] == 0
        assert np.array_equal(np.bincount(leaves), tree["count"] * is_leaf)
        assert tree["count"].min() >= 17
        assert is_leaf.sum() <= tree_params.get("max_leaf_nodes", np.inf)


def test_symmetric_tree_has_one_condition_per_depth():
    X, y = make_table(n_rows=3000, missing=0.02)
    model = make_model(n_estimators=20, max_depth=5, symmetric=True).fit(X, y)
    for index in range(20):
        tree = model.model_.ensemble.get_tree(index)
        conditions = tree[tree["left"] > 0][["feature", "threshold", "missing_left"]].tolist()
        assert 1 < len(set(conditions)) <= 5 < len(conditions)


@pytest.mark.parametrize("tree_params", [{"max_depth": 9}, {"max_leaf_nodes": 100}])
@pytest.mark.parametrize(("n_slots", "speculative_rows"), [(0, 0), (3, 10**9), (1000, 10**9)])
def test_pool_size_and_speculation_do_not_change_model(
    tree_params, n_slots, speculative_rows, monkeypatch
):
    X, y = make_table("binary", 5000, missing=0.1)
    model = {"n_estimators": 8, "max_features": 0.5, "min_samples_leaf": 2, **tree_params}
    expected = make_model("binary", **model).fit(X, y)
    original = engine.CpuEngine.__init__

    def init_with_limits(self, *arguments):
        original(self, *arguments)
        self.max_histogram_slots, self.speculative_rows = n_slots, speculative_rows

    monkeypatch.setattr(engine.CpuEngine, "__init__", init_with_limits)
    monkeypatch.setattr("briskboost.tree.grower._SEARCHED_FEATURES_PER_CALL", 1)
    assert_same_model(expected, make_model("binary", **model).fit(X, y))


@pytest.mark.parametrize("missing_target", [-1, 1, 9])
def test_missing_direction_is_learned(missing_target):
    x = np.repeat([-1, 1, np.nan], [50, 30, 20])
    y = np.nan_to_num(x, nan=missing_target)
    model = make_model(n_estimators=1, learning_rate=1.0, max_depth=1, l2_regularization=0)
    assert model.fit(x[:, None], y).predict([[np.nan]]) == pytest.approx(missing_target)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("majority_value", [-1, 1])
def test_unseen_missing_value_goes_to_larger_child(majority_value, symmetric):
    x = np.repeat([majority_value, -majority_value], [70, 30])[:, None]
    model = make_model(n_estimators=3, symmetric=symmetric).fit(x, x[:, 0])
    assert model.predict([[np.nan]]) == model.predict([[majority_value]])


def test_threshold_is_centered_in_empty_bins():
    X = np.column_stack([np.arange(100), np.abs(np.arange(100) - 49.5) < 30])
    y = np.where(X[:, 1], 100, X[:, 0] > 50)
    model = make_model(n_estimators=1, learning_rate=1.0, max_depth=2, l2_regularization=0)
    np.testing.assert_allclose(model.fit(X, y).predict([[45, 0], [55, 0]]), [0, 1], atol=1e-5)


@pytest.mark.parametrize("symmetric", [False, True])
def test_max_features_samples_uniformly(symmetric):
    X, y = make_table(n_rows=200, n_features=5)
    model = make_model(n_estimators=1000, learning_rate=1e-6, max_depth=1, max_features=1)
    nodes = model.set_params(symmetric=symmetric).fit(X, y).model_.ensemble.nodes
    counts = np.bincount(nodes["feature"][nodes["left"] > 0])
    assert counts.sum() == 1000 and counts.min() > 160


@pytest.mark.parametrize("max_features", [2, 0.4, "sqrt", "log2"])
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("symmetric", [False, True])
def test_constant_features_do_not_affect_max_features(max_features, container, symmetric):
    X, y = make_table(n_rows=300, missing=0.1)
    padded = np.insert(X, [0, 2, 3] * 10, np.tile([0, 7, np.nan], 10), axis=1)
    model = make_model(n_estimators=10, max_features=max_features, symmetric=symmetric)
    expected = model.fit(X, y).predict(X)
    assert np.array_equal(model.fit(container(padded), y).predict(padded), expected)


def test_constant_and_unique_categories_do_not_affect_max_features():
    X, y = make_table(n_rows=300)
    frame = pd.DataFrame(X).rename(columns=str)
    padded = frame.assign(id=[f"row{i}" for i in range(300)], country="NO", empty=None)
    model = make_model(n_estimators=10, max_features=2)
    expected = model.fit(frame, y).predict(frame)
    assert np.array_equal(model.fit(padded, y).predict(padded), expected)


@pytest.mark.parametrize("present_value", [1.0, "yes"])
def test_feature_with_one_value_and_nulls_is_sampled(present_value):
    X, _ = make_table(n_rows=300)
    y = (np.arange(300) % 2).astype(float)
    frame = pd.DataFrame(X).rename(columns=str).assign(flag=[present_value, None] * 150)
    assert make_model(n_estimators=50, max_features=2).fit(frame, y).score(frame, y) > 0.9


@pytest.mark.parametrize("options", [{"max_features": 2}, {"interaction_cst": "no_interactions"}])
def test_only_constant_features_predict_the_mean(options):
    X, y = np.ones((50, 3)), np.arange(50.0)
    assert make_model(n_estimators=2, **options).fit(X, y).predict(X) == pytest.approx(y.mean())


def test_subsample_draws_new_rows_per_tree():
    X, y = make_table(n_rows=10_000)
    ensemble = make_model(n_estimators=20, subsample=0.3).fit(X, y).model_.ensemble
    row_counts = ensemble.nodes["count"][ensemble.tree_starts[:-1]]
    assert np.abs(row_counts - 3000).max() < 200 and len(set(row_counts)) > 10


def test_out_of_bag_rows_do_not_affect_leaf_values():
    X = np.arange(200.0)[:, None]
    y = np.random.default_rng(0).standard_normal(200)
    unregularized = {"learning_rate": 1.0, "min_samples_leaf": 1, "l2_regularization": 0}
    model = make_model(n_estimators=1, subsample=0.5, max_depth=200, **unregularized).fit(X, y)
    n_sampled = model.model_.ensemble.nodes["count"][0]
    assert np.isclose(model.predict(X), y, rtol=0, atol=1e-6).sum() == n_sampled < 130
