"""Tests of the CPU histograms against NumPy, and of the gain bound against a full scan."""

from dataclasses import dataclass

import numpy as np
import pytest

from briskboost.binning.thresholds import BinThresholds
from briskboost.engines.cpu.engine import CpuEngine
from briskboost.engines.cpu.gain_bound import can_exceed_gain
from briskboost.engines.gradients import TargetData
from briskboost.engines.protocol import HISTOGRAM_TASK, NONE, BufferSizes, SplitBatch, SplitParams
from briskboost.engines.splitting.gain import QUANTIZED_PARAMS
from briskboost.jit.decorators import kernel
from briskboost.jit.structs import Struct
from briskboost.jit.thread_pool import start_thread_pool
from briskboost.losses import SquaredError
from tests.support.tables import make_table, train_ensemble


def draw_bins(n_rows, n_features, rng):
    """Draw constant, skewed, low-cardinality and uniform columns, with empty missing bins."""
    radices = rng.choice([1, 2, 3, 5, 7, 100, 255], n_features)
    fractions = rng.random((n_features, n_rows)) ** rng.choice([1, 50], (n_features, 1))
    bin_thresholds = BinThresholds.from_features(
        [np.arange(radix - 1.0) for radix in radices], None
    )
    return (fractions * radices[:, None]).astype(np.uint8), bin_thresholds


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("has_outliers", [False, True])
@pytest.mark.parametrize(
    ("n_rows", "n_features", "subsample"),
    [(12_000, 9, 0.01), (12_000, 40, 0.33), (12_000, 40, 0.35), (30_000, 3, 1), (150_000, 70, 0.4)],
)
def test_histogram_matches_exact_sums(n_rows, n_features, subsample, has_outliers, threads):
    rng = np.random.default_rng(n_features)
    bins, bin_thresholds = draw_bins(n_rows, n_features, rng)
    # Gradients near the maximum magnitude come closest to overflowing a packed entry.
    y, weights = 1 - rng.random(n_rows) ** 20, 1 - rng.random(n_rows) ** 20
    y[::20] *= 1e9 if has_outliers else 1
    targets = TargetData(n_rows, y, weights, np.zeros((1, n_rows)))
    split_params = SplitParams(True, 1, 0.0, 0.0, 0.0, 1.0, subsample)
    buffer_sizes = BufferSizes(2, 4, 1, 2)
    histogram_tasks = np.full(1, NONE, HISTOGRAM_TASK)
    histogram_tasks["node"] = histogram_tasks["depth"] = histogram_tasks["slot"] = 0
    with start_thread_pool(threads) as thread_pool:
        engine = CpuEngine(bins, bin_thresholds, targets, SquaredError(), split_params, thread_pool)
        engine.allocate_buffers(buffer_sizes)
        batch = SplitBatch.allocate(buffer_sizes, n_features)
        for key in range(2):  # The second pass checks that the buffers were cleared.
            engine.compute_gradients(range(1), key)
            engine.find_splits(batch.set_tasks(batch.partition_tasks[:0], histogram_tasks))

    params = engine.params[0]
    gradient_pairs = engine.gradient_buffers.gradient_pairs.astype(np.float64)
    assert (params["packed_hessian_bits"] == 0) == has_outliers
    entries = np.rint(gradient_pairs * [params["gradient_scale"], params["hessian_scale"]]).astype(
        np.int64
    )
    entries[:, 1] = (entries[:, 1] << params["count_bits"]) + (gradient_pairs[:, 1] > 0)
    for feature, histogram in enumerate(
        np.split(
            engine.split_finder.histogram_pool.reshape(-1, 2), bin_thresholds.bin_offsets[1:-1]
        )
    ):
        expected = np.zeros_like(histogram)
        for component in range(2):
            np.add.at(expected[:, component], bins[feature], entries[:, component])
        np.testing.assert_array_equal(histogram, expected.cumsum(axis=0))


@dataclass(frozen=True)
class FeatureHistogram(Struct):
    histogram: np.ndarray
    params: np.ndarray


@kernel
def passes_gain_bound(feature, score):
    return can_exceed_gain(score, feature.histogram, feature.params[0])


@pytest.mark.parametrize("seed", range(30))
def test_can_exceed_gain_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, rng.integers(32, 257))
    counts[-1] *= seed % 2  # Missing values.
    gradients, hessians = counts * rng.integers([[-1000], [1]], 1000, (2, len(counts)))
    params = np.zeros(1, QUANTIZED_PARAMS)
    params["count_bits"], params["min_count"], params["min_hessian"] = 12, 3, 1
    params["l2"] = l2 = 0.0 if seed % 3 else 500.5
    entries = np.array([gradients, hessians, counts])
    cumulative = entries.cumsum(axis=1)
    lefts = np.hstack([cumulative[:, :-1], cumulative[:, :-1] + entries[:, -1:]])
    sides = np.array([lefts, cumulative[:, -1:] - lefts])
    sides = sides[:, :, sides[:, 2].min(axis=0) >= 3]
    best = (sides[:, 0] ** 2 / (sides[:, 1] + l2)).sum(axis=0).max()

    feature = FeatureHistogram(
        np.column_stack([cumulative[0], (cumulative[1] << 12) + cumulative[2]]), params
    )
    assert passes_gain_bound(feature, best)
    assert not passes_gain_bound(feature, best * (1 + 1e-6))


@pytest.mark.parametrize("threads", [1, 4])
def test_tied_features_select_first(threads):
    X, y = make_table(n_rows=3000, n_features=20)
    nodes = train_ensemble(np.tile(X, 5), y, n_rounds=5, learning_rate=0.3, n_threads=threads).nodes
    assert nodes["feature"].max() < 20
