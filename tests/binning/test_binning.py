import numpy as np
import pytest

from briskboost.binning.mapper import BinLimits, bin_rows, find_bin_thresholds
from briskboost.data.matrix import RowSubset
from tests.support.tables import make_model, make_table


def compute_thresholds(values, max_bins):
    return find_bin_thresholds(RowSubset(values[:, None]), None, BinLimits(max_bins), 1).thresholds[
        :-2
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("max_bins", [2, 17, 255, 256, 5000])
def test_bin_rows_matches_searchsorted(max_bins, dtype):
    rng = np.random.default_rng(max_bins)
    X = rng.standard_normal((6000, 5)).astype(dtype)
    X[:, 1], X[:, 2], X[:, 3] = X[:, 1].round(), 3, np.nan
    X[rng.random(X.shape) < 0.05] = np.nan
    X[:4, 0] = -np.inf, np.inf, 0.0, -0.0
    bin_thresholds = find_bin_thresholds(RowSubset(X), None, BinLimits(max_bins), 2)
    for feature, bins in enumerate(bin_rows([RowSubset(X)], bin_thresholds, 2)):
        start, stop = bin_thresholds.bin_offsets[feature : feature + 2]
        thresholds = bin_thresholds.thresholds[start : stop - 1]
        assert len(thresholds) <= max_bins
        assert np.array_equal(bins, np.searchsorted(thresholds, X[:, feature]))


def test_bins_have_equal_row_counts():
    values = np.random.default_rng(0).lognormal(size=10_000)
    bin_counts = np.bincount(np.searchsorted(compute_thresholds(values, 100), values))
    assert (bin_counts == 100).all()


@pytest.mark.parametrize("frequent_value", [-9, 0, 9])
def test_frequent_value_does_not_exhaust_bins(frequent_value):
    values = np.append(
        np.full(9000, frequent_value), np.random.default_rng(0).standard_normal(1000)
    )
    thresholds = compute_thresholds(values, 100)
    bin_counts = np.bincount(np.searchsorted(thresholds, values))
    assert len(bin_counts) >= 98 and np.sort(bin_counts)[-2] <= 20 and bin_counts.max() <= 9010


def test_thresholds_separate_adjacent_floats_and_infinities():
    largest = np.finfo(float).max
    values = [-np.inf, -largest, 0, 5e-324, 1, np.nextafter(1, 2), 20180131, 20180132, largest]
    X = np.repeat([*values, np.inf, np.nan], 10)[:, None]
    y = np.repeat(np.arange(11.0), 10)
    model = make_model(n_estimators=1, learning_rate=1.0, max_depth=10, l2_regularization=0)
    np.testing.assert_allclose(model.fit(X, y).predict(X), y, atol=1e-6)


@pytest.mark.parametrize("n_rows", [3000, 15_000])
def test_max_bins_above_255_gives_finer_splits(n_rows):
    x = np.arange(n_rows)[:, None] % 1000
    y = x[:, 0] == 501
    model = make_model(n_estimators=1, learning_rate=1.0, max_depth=2, min_samples_leaf=1)
    assert model.fit(x, y).score(x, y) < 0.5
    assert model.set_params(max_bins=65_535, l2_regularization=0).fit(x, y).score(x, y) > 0.999


def test_fit_is_independent_of_memory_layout():
    X, y = make_table(n_rows=700, missing=0.1)
    expected = make_model(n_estimators=5).fit(X, y).predict(X)
    read_only = X.copy()
    read_only.flags.writeable = False
    unaligned = np.zeros(X.nbytes + 1, np.uint8)[1:].view(float).reshape(X.shape)
    unaligned[:] = X
    layouts = [
        np.asfortranarray(X),
        X.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3],
        X[::-1, ::-1].copy()[::-1, ::-1],
        X.astype(">f8"),
        X.tolist(),
        read_only,
        unaligned,
    ]
    for layout in layouts:
        assert np.array_equal(make_model(n_estimators=5).fit(layout, y).predict(layout), expected)
