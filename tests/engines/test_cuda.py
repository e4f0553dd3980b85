"""The CUDA engine computes the same histograms, trees and predictions as the CPU engine.

These tests use a GPU if there is one. Otherwise Numba's simulator runs the same kernels as Python,
on far fewer rows.
"""

import gc
import os
import sys
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numba.core import config

from briskboost.binning.mapper import BinLimits, find_bin_thresholds
from briskboost.data.gpu import GpuMatrix
from briskboost.data.matrix import RowSubset
from briskboost.engines import gradients
from briskboost.engines.cpu.engine import CpuEngine
from briskboost.losses import BinaryLogLoss, Custom, MulticlassLogLoss, Quantile
from briskboost.predictor.batch import predict_raw
from tests.engines.test_engine import (
    MultiOutputSquaredError,
    NarrowHuber,
    Pinball,
    SquaredErrorOnArrays,
)
from tests.support.tables import compute_raw_predictions, make_model, make_table, train_ensemble

SIMULATED = config.ENABLE_CUDASIM
if not SIMULATED:
    pytest.importorskip("cupy")

from briskboost.engines.cuda import binning, device, predictor  # noqa: E402
from briskboost.engines.cuda.block_reader import iter_device_blocks  # noqa: E402
from briskboost.engines.cuda.engine import CudaEngine  # noqa: E402

# The 32-bit halves of the sums wrap around by design.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
N_ROWS, MAX_DEPTH, N_ROUNDS = (300, 3, 2) if SIMULATED else (200_000, 7, 5)
N_UNIQUE_VALUES = 12 if SIMULATED else None
if os.environ.get("UNDER_COMPUTE_SANITIZER"):
    N_ROWS, MAX_DEPTH, N_ROUNDS = 12_000, 4, 2
    device.xp.cuda.set_allocator(None)  # Without the pool, each array's bounds can be checked.


@pytest.fixture(autouse=True)
def shorten_switch_interval():
    """The simulator waits for its threads in a busy loop."""
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(original_interval)


def make_data(task="regression", n_features=4):
    return make_table(task, N_ROWS, n_features, n_unique_values=N_UNIQUE_VALUES, missing=0.05)


def assert_devices_agree(X, y, loss=None, **options):
    defaults = {
        "n_rounds": N_ROUNDS,
        "learning_rate": 0.3,
        "l2": 1.0,
        "max_depth": MAX_DEPTH,
        "min_samples_leaf": 5,
    }
    options = defaults | {"n_validation_rows": N_ROWS // 10} | options
    expected, expected_scores = train_ensemble(X, y, loss, n_threads=2, **options)
    actual, scores = train_ensemble(X, y, loss, device="cuda", **options)
    assert expected.nodes["left"].any()
    for field in ("feature", "threshold", "missing_left", "left", "count", "is_categorical"):
        np.testing.assert_array_equal(actual.nodes[field], expected.nodes[field])
    np.testing.assert_array_equal(actual.bitsets, expected.bitsets)
    np.testing.assert_allclose(actual.values, expected.values, rtol=1e-6, atol=1e-9)
    assert scores == pytest.approx(expected_scores)
    host_predictions = predict_raw(actual, RowSubset(X), 1)
    np.testing.assert_array_equal(predictor.predict_raw(actual, RowSubset(X), 2), host_predictions)
    return actual


@pytest.mark.parametrize(
    ("is_packed", "task"), [(False, "binary"), (True, "binary"), (True, "regression")]
)
def test_histograms_equal_cpu(is_packed, task, monkeypatch):
    monkeypatch.setattr(gradients, "_MIN_ROWS_FOR_PACKING", 0 if is_packed else np.inf)
    histograms_by_engine = {CpuEngine: [], CudaEngine: []}

    def read_histograms(engine, slots):
        sizes = 2 * np.diff(engine.bin_thresholds.bin_offsets)
        if isinstance(engine, CpuEngine):
            return engine.split_finder.histogram_pool.reshape(-1, sizes.sum())[slots]
        device_pool = engine.workspace.histogram_pool
        pool = device.copy_from_device(np.empty(device_pool.size, np.int64), device_pool)
        pool = pool.reshape(-1, 2 * engine.max_feature_bins, len(sizes))[slots]
        return np.hstack([pool[:, :size, feature] for feature, size in enumerate(sizes)])

    for engine_class, histograms in histograms_by_engine.items():

        def find_splits(engine, batch, original=engine_class.find_splits, histograms=histograms):
            original(engine, batch)
            slots = batch.split_tasks["slot"][: batch.task_counts["n_split_tasks"][0]]
            histograms.append(read_histograms(engine, slots[slots >= 0]))
            assert bool(engine.params["packed_hessian_bits"][0]) == is_packed

        monkeypatch.setattr(engine_class, "find_splits", find_splits)
    # Make the CPU engine cache the histograms of small nodes too.
    monkeypatch.setattr(CpuEngine, "min_slot_rows", property(lambda _: 0, lambda *_: None))
    X, y = make_data(task, n_features=35)
    weighted = {"loss": BinaryLogLoss(), "weights": np.linspace(1, 3, len(y))}
    assert_devices_agree(X, y, n_rounds=1, **weighted if task == "binary" else {})
    on_cpu, on_gpu = (np.vstack(histograms) for histograms in histograms_by_engine.values())
    assert len(on_cpu) >= 5
    np.testing.assert_array_equal(on_gpu, on_cpu)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_depth": None, "max_leaf_nodes": 2**MAX_DEPTH - 2},
        {"symmetric": True},
        {"subsample": 0.6, "max_features": 2, "l1": 0.5},
        {"subsample": 0.5, "sample_by_gradient": True, "random_thresholds": True},
        {"monotonic_cst": np.array([1, -1, 0, 1])},
        {"interaction_groups": [np.array([0, 1]), np.array([2, 3])]},
    ],
    ids=str,
)
def test_growth_options_match_cpu(options):
    assert_devices_agree(*make_data(), **options)


@pytest.mark.parametrize("symmetric", [False, True])
def test_categorical_features_match_cpu(symmetric):
    X, y = make_data()
    X[:, :3] = (X[:, :3] * 3 // 1 + 6).clip(0, 11)
    assert_devices_agree(X, y, n_categories=[12, 100, 11, 0], symmetric=symmetric)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"symmetric": True},
        {"random_thresholds": True, "max_features": 3},
        {"monotonic_cst": np.array([0, 0, 0, 1]), "max_depth": None, "max_leaf_nodes": 6},
    ],
    ids=str,
)
def test_high_cardinality_features_match_cpu(options):
    """Feature 1 is noise, which fails the F-test. Feature 2 interacts with feature 3."""
    rng, n_rows = np.random.default_rng(0), max(N_ROWS, 800)
    n_categories = [40, 70, 36] if SIMULATED else [254, 200, 70]
    X = np.column_stack(
        [*(rng.integers(n, size=n_rows) for n in n_categories), np.arange(n_rows) % 2]
    )
    effects = rng.standard_normal(max(n_categories))
    y = effects[X[:, 0]] + (2 * X[:, 3] - 1) * (3 + 2 * effects[X[:, 2]])
    y, X = y + 0.1 * rng.standard_normal(n_rows), X.astype(float)
    X[rng.random(n_rows) < 0.05, 0] = np.nan
    ensemble = assert_devices_agree(X, y, n_categories=[*n_categories, 0], **options)
    assert ensemble.nodes["is_categorical"].any()


@pytest.mark.parametrize("n_rows", [1, 33])
@pytest.mark.parametrize(("n_classes", "leaf_width"), [(2, 1), (3, 1), (20, 1), (20, 20)])
def test_prediction_matches_cpu_across_tree_tiles(n_rows, n_classes, leaf_width):
    X, y = make_table(n_rows=400, missing=0.05)
    y = y.argsort().argsort() * n_classes // len(y)
    loss = MulticlassLogLoss(n_classes) if n_classes > 2 else BinaryLogLoss()
    n_rounds = 140 // (loss.n_outputs // leaf_width)
    ensemble = train_ensemble(
        X, y, loss, n_rounds=n_rounds, learning_rate=0.05, max_depth=2, leaf_width=leaf_width
    )
    assert ensemble.n_trees > predictor.TILE_TREES
    rows = RowSubset(X[:n_rows])
    np.testing.assert_array_equal(
        predictor.predict_raw(ensemble, rows, 1), predict_raw(ensemble, rows, 1)
    )


def test_prediction_uploads_an_ensemble_once_and_frees_it():
    X, y = make_table(n_rows=20)
    ensemble = train_ensemble(X, y)
    uploaded = weakref.ref(predictor.upload_ensemble(ensemble))
    predictor.predict_raw(ensemble, RowSubset(X), 1)
    assert predictor.upload_ensemble(ensemble) is uploaded()
    del ensemble
    gc.collect()
    assert uploaded() is None


@pytest.mark.skipif(SIMULATED, reason="needs memory on a real GPU")
def test_array_on_another_gpu_gives_the_same_model():
    X, y = make_table(n_rows=N_ROWS)
    model = make_model(n_estimators=3, device="cuda")
    expected = model.fit(X, y).predict(X)
    with device.xp.cuda.Device(device.xp.cuda.runtime.getDeviceCount() - 1):
        X_device = device.xp.asarray(X)
    np.testing.assert_array_equal(model.fit(X_device, y).predict(X_device), expected)
    # With one GPU, this takes the path for an array that is not on the fit's device.
    matrix = GpuMatrix(X_device, 1)
    matrix.device_id = -1
    ((_, block),) = iter_device_blocks(RowSubset(matrix), 2)
    np.testing.assert_array_equal(block.values.get().reshape(X.shape), X)


@pytest.mark.parametrize(
    ("task", "loss", "options"),
    [
        ("binary", BinaryLogLoss(), {}),
        ("binary", BinaryLogLoss(), {"newton": False}),
        ("multiclass", MulticlassLogLoss(4), {"max_depth": MAX_DEPTH - 1}),
        ("multiclass", MulticlassLogLoss(4), {"leaf_width": 4}),
        ("regression", Pinball(), {"subsample": 0.8}),
        ("regression", Pinball(), {"weights": 1.0 + np.arange(N_ROWS) % 3}),
        ("regression", NarrowHuber(), {"n_rounds": 1}),
    ],
)
def test_losses_match_cpu(task, loss, options):
    assert_devices_agree(*make_data(task), loss, **options)


@pytest.mark.parametrize(
    "loss",
    [
        "poisson",
        "gamma",
        "tweedie",
        "huber",
        Quantile([0.2, 0.7]),
        Custom(
            lambda y, raw_prediction: (
                np.log(np.cosh(raw_prediction - y)) + 0.1 * (raw_prediction - y) ** 2
            )
        ),
    ],
    ids=str,
)
def test_pointwise_losses_with_offset_match_cpu(loss):
    X, y = make_data()
    offset = np.linspace(0, 1, len(y))
    model = make_model(loss=loss, n_estimators=N_ROUNDS, max_depth=MAX_DEPTH - 1)
    on_cpu, on_gpu = (
        model.set_params(device=name).fit(X, np.exp(y), offset=offset).predict(X, offset=offset)
        for name in ("cpu", "cuda")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-5)


def test_multi_output_on_column_major_float32_matches_cpu():
    X, y = make_data()
    targets = np.column_stack([y, -2 * y, y * y])
    assert_devices_agree(
        np.asfortranarray(X, np.float32), targets, MultiOutputSquaredError(), leaf_width=3
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_find_bin_thresholds_equals_cpu(dtype, monkeypatch):
    monkeypatch.setattr(binning, "MIN_FEATURES", 0)
    X, _ = make_table(n_rows=N_ROWS, missing=0.05)
    X[:, 0], X[:, 1], X[:, 2] = X[:, 0].round(), X[:, 1].clip(0, None), X[:, 2] * (X[:, 2] > 2)
    X[:, 3], X[:2, 4], X[2:9, 4] = np.nan, (np.inf, -np.inf), -np.nan
    X, indices, limits = X.astype(dtype), np.flatnonzero(np.arange(N_ROWS) % 7), BinLimits(40, 500)
    expected = find_bin_thresholds(RowSubset(X, indices), None, limits, 1)
    for matrix in [X] if SIMULATED else [X, GpuMatrix(device.xp.asarray(X), 1)]:
        actual = binning.find_bin_thresholds(RowSubset(matrix, indices), None, limits, 2)
        np.testing.assert_array_equal(actual.bin_offsets, expected.bin_offsets)
        np.testing.assert_array_equal(actual.thresholds, expected.thresholds)
        assert np.flatnonzero(actual.is_constant).tolist() == [3]


def test_small_histogram_tiles_match_cpu(monkeypatch):
    """Older GPUs have 64 KB of shared memory for a block."""
    X, y = make_table(n_rows=max(N_ROWS, 400), n_features=20)
    allocate_buffers = CudaEngine.allocate_buffers

    def allocate_small_tiles(engine, buffer_sizes):
        with monkeypatch.context() as patch:
            patch.setattr(device, "get_attribute", lambda name, simulated: simulated or 2)
            allocate_buffers(engine, buffer_sizes)
        assert not engine.workspace.has_full_tiles

    monkeypatch.setattr(CudaEngine, "allocate_buffers", allocate_small_tiles)
    assert_devices_agree(X, y, n_rounds=1, max_depth=2)


def test_outlier_target_matches_cpu():
    X, y = make_data()
    y[3] = 1e9
    assert_devices_agree(X, y)


def test_training_without_histogram_cache_matches_cpu(monkeypatch):
    monkeypatch.setattr(device, "get_free_bytes", lambda: 0)
    assert_devices_agree(*make_data())


@pytest.mark.parametrize("task", ["regression", "binary"])
def test_fit_is_deterministic_and_matches_cpu(task):
    X, y = make_data(task)
    frame = pd.DataFrame(X).add_prefix("x").assign(category=np.where(y > 0, "a", "b")[::-1])
    first_fit, second_fit, on_cpu = (
        compute_raw_predictions(
            make_model(task, n_estimators=N_ROUNDS, max_depth=MAX_DEPTH, device=name).fit(frame, y),
            frame,
        )
        for name in ("cuda", "cuda", "cpu")
    )
    np.testing.assert_array_equal(first_fit, second_fit)
    np.testing.assert_allclose(first_fit, on_cpu, atol=1e-6)


@pytest.mark.skipif(SIMULATED, reason="needs memory on a real GPU")
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_input_on_the_gpu_gives_the_same_model(dtype):
    X, y = make_table("binary", N_ROWS)
    X, weights = (100 * X).astype(dtype), np.arange(N_ROWS) % 3
    model = make_model("binary", n_estimators=10, n_iter_no_change=3, device="cuda")
    expected = model.fit(X, y, weights).predict_proba(X)
    on_device = [device.xp.asarray(array) for array in (np.asfortranarray(X), y, weights)]
    np.testing.assert_array_equal(model.fit(*on_device).predict_proba(on_device[0]), expected)
    np.testing.assert_array_equal(
        model.set_params(device="cpu").predict_proba(on_device[0]), expected
    )


@pytest.mark.skipif(SIMULATED, reason="too slow in the simulator")
@pytest.mark.parametrize(
    ("task", "is_on_device"), [("regression", False), ("binary", False), ("binary", True)]
)
def test_auto_fit_score_matches_cpu(task, is_on_device):
    X, y = make_table(task, 6000)
    if task == "regression":  # Needs a derived feature, so X must be on the host.
        y = y + 3 * (X[:, 1] > X[:, 2])
    X_train = device.xp.asarray(X[:4000]) if is_on_device else X[:4000]
    on_cpu = make_model(task).fit(X[:4000], y[:4000]).score(X[4000:], y[4000:])
    on_gpu = make_model(task, device="cuda").fit(X_train, y[:4000]).score(X[4000:], y[4000:])
    assert on_gpu == pytest.approx(on_cpu, abs=0.01)


@pytest.mark.skipif(SIMULATED, reason="needs memory on a real GPU")
def test_fit_raises_when_out_of_memory():
    pool = device.xp.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 1000)
    try:
        with pytest.raises(MemoryError, match="GPU has too little"):
            make_model(n_estimators=1, device="cuda").fit(*make_table(n_rows=3_000_000))
    finally:
        pool.set_limit(size=0)


def test_fit_rejects_unsupported_options():
    X, y = make_table(n_rows=100)
    with pytest.raises(ValueError, match="max_bins"):
        make_model(device="cuda", max_bins=256).fit(X, y)
    with pytest.raises(ValueError, match="sparse"):
        make_model(device="cuda").fit(scipy.sparse.csr_array(X), y)
    with pytest.raises(ValueError, match="SquaredErrorOnArrays"):
        train_ensemble(X, y, SquaredErrorOnArrays(), device="cuda")
