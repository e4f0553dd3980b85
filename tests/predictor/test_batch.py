"""Compare every prediction strategy with a NumPy reference, on random ensembles of every shape."""

import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

from briskboost import GradientBoostingRegressor
from briskboost.data.matrix import RowSubset
from briskboost.data.table import Table
from briskboost.features.encoders import NumericEncoder
from briskboost.features.imported import ImportedSchema, MissingRangeEncoder
from briskboost.model.ensemble import TREE_NODE, Ensemble, EnsembleBuilder, Tree
from briskboost.predictor import batch, block_reader, dispatch
from briskboost.predictor.staged import iter_raw_stages
from briskboost.predictor.traversal import (
    CompactEnsemble,
    EnsembleView,
    make_leaf_predictor,
    make_row_predictor,
)
from briskboost.predictor.vectorized.compiler import compile_trees
from briskboost.serialization.records import check_ensemble

# Feature 0 has more thresholds than a byte can index. Feature 3 also has numeric splits.
N_CATEGORIES = np.array([0, 0, 0, 6, 40, 254, 0])
EDGE_VALUES = [-np.inf, -1e308, -1.0, -5e-324, -0.0, 0.0, 5e-324, 0.1, 1.0, 1e308, np.inf]
THRESHOLDS = [np.linspace(-3, 3, 901), EDGE_VALUES, [0.5], [0.0, 2.5]]


def make_random_condition(rng):
    feature, missing_left = rng.choice([0, 0, 0, 1, 2, 3, 3, 4, 5]), rng.integers(2)
    if feature < 3 or (feature == 3 and rng.random() < 0.3):
        return feature, missing_left, rng.choice(THRESHOLDS[feature]), None
    goes_right = np.full(256, rng.random() < 0.5)
    goes_right[: N_CATEGORIES[feature]] = rng.random(N_CATEGORIES[feature]) < rng.choice(
        [0, 0.1, 0.5, 1]
    )
    return feature, missing_left, 0, np.packbits(goes_right, bitorder="little").view(np.int64)


def make_random_tree(rng, shape, size):
    """`size` is the depth of a symmetric tree, or the number of splits of another tree."""
    nodes, bitsets, leaves = [(0,) * 7], [], [0]

    def split_leaf(leaf, condition):
        feature, missing_left, threshold, bitset = condition
        if bitset is not None:
            threshold = len(bitsets)
            bitsets.append(bitset)
        nodes[leaf] = threshold, 0, 0, feature, len(nodes), missing_left, bitset is not None
        leaves.remove(leaf)
        leaves.extend([len(nodes), len(nodes) + 1])
        nodes.extend([(0,) * 7] * 2)

    for _ in range(size):
        condition = make_random_condition(rng)
        if shape == "symmetric":  # Some nodes are not split at this depth.
            for leaf in [leaf for leaf in leaves if len(leaves) < 4 or rng.random() < 0.9]:
                split_leaf(leaf, condition)
        else:
            n_candidates = len(leaves) if shape == "random" else min(2, len(leaves))
            split_leaf(leaves[-1 - rng.integers(n_candidates)], condition)
    return Tree(np.array(nodes, TREE_NODE), np.array(bitsets, np.int64).reshape(-1, 4))


SHAPES = [
    *[("symmetric", depth) for depth in (1, 3, 6, 8, 9, 11)],
    *[("random", n_splits) for n_splits in (0, 1, 30, 254, 255, 256, 600, 2500)],
    *[("chain", n_splits) for n_splits in (40, 300)],
    *[("random", 9)] * 45,
]


def make_random_ensemble(seed, n_outputs, leaf_width, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    builder = EnsembleBuilder(Ensemble.from_baseline(rng.normal(size=n_outputs), leaf_width))
    for index in rng.permutation(len(shapes)):
        tree = make_random_tree(rng, *shapes[index])
        builder.add(tree, rng.lognormal(0, 5, (len(tree.nodes), leaf_width)))
    ensemble = builder.build_ensemble(len(shapes) // (n_outputs // leaf_width))
    check_ensemble(ensemble, N_CATEGORIES)
    return ensemble


def make_random_rows(seed, n_rows):
    """Return thresholds, their adjacent floats, zeros and missing values."""
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.integers(n + 2, size=n_rows) for n in N_CATEGORIES]).astype(float)
    for feature in range(3):
        thresholds = rng.choice(THRESHOLDS[feature], n_rows)
        X[:, feature] = np.nextafter(
            thresholds, np.choose(rng.integers(3, size=n_rows), [-9, thresholds, 9])
        )
    X[rng.random(X.shape) < 0.1] = np.nan
    X[rng.random(X.shape) < 0.2] = 0
    return X


def predict_reference(ensemble, X):
    """Return the leaf indices, and the raw predictions after each round."""
    goes_right_by_code = np.unpackbits(ensemble.bitsets.view(np.uint8), axis=1, bitorder="little")
    raw_predictions, leaves, stages = np.tile(ensemble.baseline_prediction, (len(X), 1)), [], []
    for index in range(ensemble.n_trees):
        nodes, node_indices = ensemble.get_tree(index), np.zeros(len(X), int)
        while len(rows := np.flatnonzero(nodes["left"][node_indices])):
            node = nodes[node_indices[rows]]
            values = X[rows, node["feature"]].astype(float)
            goes_right = np.where(
                np.isnan(values), node["missing_left"] == 0, values > node["threshold"]
            )
            is_category = (node["is_categorical"] > 0) & ~np.isnan(values)
            goes_right[is_category] = goes_right_by_code[
                node["threshold"][is_category].astype(int), values[is_category].astype(int)
            ]
            node_indices[rows] = node["left"] + goes_right
        output_start = index % ensemble.trees_per_round
        values = ensemble.values[ensemble.tree_starts[index] + node_indices]
        raw_predictions[:, output_start : output_start + ensemble.leaf_width] += values
        leaves.append(node_indices)
        stages.append(raw_predictions.copy())
    trees_per_round = ensemble.trees_per_round
    return np.column_stack(leaves), stages[trees_per_round - 1 :: trees_per_round]


@pytest.fixture(autouse=True)
def enable_compilation():
    dispatch.allow_compilation()


@pytest.fixture(params=["traversal", "interleaved", "vectorized"])
def strategy(request, monkeypatch):
    monkeypatch.setattr(
        dispatch, "_PROGRAM_COST", -np.inf if request.param == "vectorized" else np.inf
    )
    monkeypatch.setattr(
        dispatch.PredictorCache, "should_interleave", lambda *_: request.param == "interleaved"
    )
    monkeypatch.setattr(dispatch, "_QUANTIZE_COST", 0)
    monkeypatch.setattr(block_reader, "_MAX_BLOCK_VALUES", 4000)
    monkeypatch.setattr(block_reader, "_SPARSE_READ_COST", 0)
    monkeypatch.setattr(batch, "_LEAVES_PER_BATCH", 20_000)


@pytest.mark.parametrize(("n_outputs", "leaf_width"), [(1, 1), (3, 1), (2, 2), (4, 4), (9, 9)])
def test_every_strategy_matches_reference_bitwise(strategy, n_outputs, leaf_width):
    ensemble, X = (
        make_random_ensemble(n_outputs, n_outputs, leaf_width),
        make_random_rows(n_outputs, 1101),
    )
    leaves, stages = predict_reference(ensemble, X)
    even_rows = np.arange(0, len(X), 2)
    for table in (X, np.asfortranarray(X), scipy.sparse.csr_array(X)):
        for n_threads in (1, 3):
            assert np.array_equal(
                batch.predict_raw(ensemble, RowSubset(table), n_threads), stages[-1]
            )
        assert np.array_equal(batch.predict_leaves(ensemble, RowSubset(table), 1), leaves)
        staged = iter_raw_stages(
            ensemble, len(X), batch.iter_leaf_batches(ensemble, RowSubset(table), 1)
        )
        assert np.array_equal(np.concatenate(list(staged)), stages)
        raw_predictions = stages[2][even_rows]
        batch.add_rounds(ensemble, range(3, 11), RowSubset(table, even_rows), raw_predictions, 1)
        assert np.array_equal(raw_predictions, stages[10][even_rows])
    raw_predictions = np.empty_like(stages[-1])
    compact = CompactEnsemble.from_view(EnsembleView.from_ensemble(ensemble), X.shape[1])
    make_row_predictor(compact, np.float64)(raw_predictions, X)
    assert np.array_equal(raw_predictions, stages[-1])
    actual_leaves = np.empty(leaves.shape[::-1], np.int32)
    make_leaf_predictor(compact, np.float64)(actual_leaves, X)
    assert np.array_equal(actual_leaves.T, leaves)


def test_thresholds_of_any_scale_are_compared_exactly(strategy):
    rng = np.random.default_rng(0)
    ensemble = make_random_ensemble(0, 1, 1, [("random", 200)] * 4)
    numeric_nodes = np.flatnonzero(ensemble.nodes["is_categorical"] == 0)
    draws = rng.standard_normal(len(numeric_nodes))
    ulps = 1 + np.round(9 * draws) * 2.0**-52
    for scaled in (
        draws,
        np.exp(40 * draws),
        1e-320 * draws,
        1e29 * ulps,
        1e200 * draws,
        0 * draws,
    ):
        nodes = ensemble.nodes.copy()
        nodes["threshold"][numeric_nodes] = scaled
        X, changed = make_random_rows(0, 3000), replace(ensemble, nodes=nodes)
        thresholds = rng.choice(scaled, (len(X), 3))
        X[:, :3] = np.nextafter(
            thresholds,
            np.choose(rng.integers(3, size=thresholds.shape), [-np.inf, thresholds, np.inf]),
        )
        assert np.array_equal(
            batch.predict_leaves(changed, RowSubset(X), 1), predict_reference(changed, X)[0]
        )


@pytest.mark.parametrize(
    ("encoder", "missing_value"), [(NumericEncoder(), 0), (MissingRangeEncoder(1.0, 1.0), 1)]
)
def test_absent_sparse_entries_are_missing_for_xgboost_model(strategy, encoder, missing_value):
    ensemble, X = make_random_ensemble(1, 1, 1), make_random_rows(1, 700)
    schema = ImportedSchema(None, [encoder] * X.shape[1], None, [], "XGBoost", [])
    rows = RowSubset(schema.transform(Table(scipy.sparse.csr_array(X))))
    X[(X == 0) | (missing_value == X)] = np.nan
    assert np.array_equal(
        batch.predict_raw(ensemble, rows, 1), predict_reference(ensemble, X)[1][-1]
    )


def test_float32_rows_are_compared_with_float64_thresholds(strategy):
    ensemble = make_random_ensemble(0, 1, 1)
    with np.errstate(over="ignore"):
        X = make_random_rows(0, 700).astype(np.float32)
    assert np.array_equal(
        batch.predict_raw(ensemble, RowSubset(X), 1), predict_reference(ensemble, X)[1][-1]
    )


@pytest.mark.parametrize("shape", SHAPES[:16], ids=str)
def test_predict_raw_matches_reference_for_each_tree_shape(strategy, shape):
    for seed in range(3):
        ensemble, X = make_random_ensemble(seed, 1, 1, [shape]), make_random_rows(seed, 255 + seed)
        assert np.array_equal(
            batch.predict_raw(ensemble, RowSubset(X), 1), predict_reference(ensemble, X)[1][0]
        )


@pytest.mark.parametrize(
    ("shape", "expected_flags"),
    [
        (("symmetric", 6), [(1, 0)]),
        (("symmetric", 10), [(1, 0)]),
        (("random", 255), [(0, 0)]),
        (("random", 600), [(0, 0)] * 3),
        (("chain", 300), [(0, 1)]),
    ],
)
def test_compile_trees_selects_program_type_by_tree_shape(shape, expected_flags):
    programs = compile_trees(
        EnsembleView.from_ensemble(make_random_ensemble(0, 1, 1, [shape]))
    ).programs
    assert programs[["uses_bits", "needs_traversal"]].tolist() == expected_flags


def test_programs_are_compiled_lazily_and_freed_with_ensemble():
    ensemble, rows = (
        make_random_ensemble(0, 1, 1, [("random", 30)] * 20),
        RowSubset(make_random_rows(0, 500)),
    )
    is_compiled = []
    for _ in range(20):
        batch.predict_raw(ensemble, rows, 1)
        is_compiled.append(dispatch.get_predictor_cache(ensemble).vectorized is not None)
    assert (is_compiled[0], is_compiled[-1]) == (False, True)
    other = replace(
        ensemble, values=2 * ensemble.values, baseline_prediction=2 * ensemble.baseline_prediction
    )
    assert np.array_equal(
        batch.predict_raw(other, rows, 1), 2 * batch.predict_raw(ensemble, rows, 1)
    )
    ensemble_id = id(ensemble)
    del ensemble
    gc.collect()
    assert dispatch._CACHES.get_by_id(ensemble_id) is None


def test_predict_raw_working_memory_is_independent_of_row_count():
    ensemble, row = make_random_ensemble(0, 1, 1, [("random", 5)] * 10), make_random_rows(0, 1)
    rows = RowSubset(np.broadcast_to(row, (1_000_000, row.size)))
    batch.predict_raw(ensemble, rows, 1)
    tracemalloc.start()
    raw_predictions = batch.predict_raw(ensemble, rows, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - raw_predictions.nbytes < 500_000


def test_out_of_bounds_arguments_raise():
    ensemble, X = make_random_ensemble(0, 1, 1, [("random", 60)]), make_random_rows(0, 5)
    with pytest.raises(ValueError, match="feature"):
        batch.predict_raw(ensemble, RowSubset(X[:, :2]), 1)
    with pytest.raises(ValueError, match="rounds"):
        batch.add_rounds(ensemble, range(2), RowSubset(X), np.zeros((5, 1)), 1)
    with pytest.raises(ValueError, match="raw_predictions"):
        batch.add_rounds(ensemble, range(1), RowSubset(X), np.zeros((4, 1)), 1)


def test_wide_dataframe_predictions_match_array(strategy):
    rng = np.random.default_rng(0)
    values = rng.integers(-50, 50, (1500, 140)).astype(np.float64)
    dtypes = ["f8", "f4", "i8", "i4", "i2", "f2", "Int64", "O"]
    values[:, ::8][rng.random((1500, 18)) < 0.1] = np.nan
    columns = {
        f"x{i}": pd.Series(column).astype(dtypes[i % 8]) for i, column in enumerate(values.T)
    }
    mixed = pd.DataFrame(columns, copy=False)
    y = np.nan_to_num(values[:, :40]).sum(axis=1) + 100 * rng.normal(size=len(values))
    model = GradientBoostingRegressor(n_estimators=6, max_depth=4).fit(mixed, y)
    assert 20 < np.count_nonzero(model.feature_importances_) < 100
    names, ensemble = list(mixed.columns), model.model_.ensemble
    by_row = pd.DataFrame(values, columns=names, copy=False).assign(x1=mixed["x1"])
    frames = mixed, by_row, by_row[names[::-1]], pl.DataFrame(values, names, orient="row")
    leaves, stages = predict_reference(ensemble, values)
    for frame in frames:
        for rows in (slice(None), slice(7, None, 3), slice(None, None, -1)):
            assert np.array_equal(model.predict(frame[rows]), stages[-1][rows, 0])
        assert np.array_equal(model.apply(frame), leaves)
        subset = RowSubset(model._get_predictor().read_rows(frame).X, np.arange(5, 900, 2))
        assert np.array_equal(batch.predict_raw(ensemble, subset, 2), stages[-1][5:900:2])
