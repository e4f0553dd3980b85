"""Compute the bin thresholds of each feature. Trees can split only at these thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from briskboost.features.encoders import MAX_CATEGORIES
from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import select_branchless
from briskboost.jit.structs import Struct
from briskboost.utils.dtypes import Array, Floats, Integers

SAMPLE_ROWS = 100_000
_SAMPLE_ROWS_PER_BIN = 50
_CONSTANT = -1
"""The value of `ThresholdBuffers.n_thresholds` for a constant column."""


@dataclass(frozen=True)
class BinThresholds(Struct):
    """The bin thresholds of all features, concatenated.

    Feature f has the bins from `bin_offsets[f]` to `bin_offsets[f + 1]`. Its last bin is for
    missing values. Any other value goes to the first bin with `value <= threshold`. The last two
    thresholds of a feature are infinite.
    """

    bin_offsets: Integers
    thresholds: Floats
    is_categorical: Array
    """Whether a feature holds the codes of k categories. Its bins are 0 to k - 1, then one for
    categories not seen in training."""
    is_constant: Array
    """Whether a feature has one value in all sampled rows, or is missing in all of them."""

    @classmethod
    def from_features(
        cls, thresholds: Sequence[Floats | None], n_categories: Integers | None
    ) -> "BinThresholds":
        """Concatenate each feature's `thresholds`, which are None for a constant feature."""
        n_categories = np.zeros(len(thresholds), np.int64) if n_categories is None else n_categories
        if n_categories.max() > MAX_CATEGORIES:
            raise ValueError(
                f"A categorical feature can have at most {MAX_CATEGORIES} categories, "
                f"got {n_categories.max()}."
            )
        sentinels = np.full(2, np.inf)
        by_feature = [
            np.arange(n_codes) + 0.5 if n_codes or numeric is None else numeric
            for numeric, n_codes in zip(thresholds, n_categories, strict=True)
        ]
        bin_offsets = np.cumsum([0, *(len(edges) + len(sentinels) for edges in by_feature)])
        concatenated = np.concatenate([part for edges in by_feature for part in (edges, sentinels)])
        is_constant = np.array([edges is None for edges in thresholds], np.uint8)
        return cls(bin_offsets, concatenated, (n_categories > 0).astype(np.uint8), is_constant)

    @property
    def n_features(self) -> int:
        return len(self.bin_offsets) - 1

    @property
    def bin_dtype(self) -> type:
        return np.uint8 if np.diff(self.bin_offsets).max() <= 256 else np.uint16


@dataclass(frozen=True)
class SortedColumns(Struct):
    """Column c is `values[offsets[c] : offsets[c + 1]]`, ascending, with NaN last."""

    values: Array
    weights: Floats
    """Empty if all weights are 1."""
    offsets: Integers
    n_nonzero: Integers

    @classmethod
    def from_dense(cls, block: Array, weights: Floats | None) -> "SortedColumns":
        values = np.array(block.T, order="C")
        weights = np.empty(0) if weights is None else weights[np.argsort(values)]
        values.sort()
        n_nonzero = np.array([np.count_nonzero(column) for column in values != 0])
        return cls(values, weights, np.arange(len(values) + 1) * len(block), n_nonzero)


@dataclass(frozen=True)
class ThresholdBuffers(Struct):
    """The output of the threshold search. Column c's thresholds start at `values[offsets[c]]`."""

    max_bins: Integers
    offsets: Integers
    n_thresholds: Integers
    values: Floats


def sample_rows(n_rows: int, max_bins: int) -> slice | Integers:
    """Return the rows to compute thresholds from: a random one from each of many equal ranges."""
    n_sampled = max(SAMPLE_ROWS, _SAMPLE_ROWS_PER_BIN * max_bins)
    if n_rows <= n_sampled:
        return slice(None)
    bounds = np.arange(n_sampled + 1) * n_rows // n_sampled
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


def find_thresholds(columns: SortedColumns, max_bins: Integers) -> list[Floats | None]:
    """Give each distinct value a bin or, if that exceeds `max_bins`, find weighted quantiles."""
    offsets = np.append(0, np.cumsum(np.minimum(max_bins, np.diff(columns.offsets))))
    n_thresholds, values = np.empty(len(max_bins), np.int64), np.empty(offsets[-1])
    _fill_buffers(columns, ThresholdBuffers(max_bins, offsets, n_thresholds, values))
    return split_thresholds(values, offsets, n_thresholds)


def split_thresholds(
    values: Floats, offsets: Integers, n_thresholds: Integers
) -> list[Floats | None]:
    """Return each column's slice of `values`, or None for a constant column."""
    pairs = zip(offsets, n_thresholds, strict=False)
    return [None if n == _CONSTANT else values[start : start + n] for start, n in pairs]


@kernel
def _fill_buffers(columns: SortedColumns, out: ThresholdBuffers) -> None:
    for column in range(len(out.max_bins)):
        find_column_thresholds(columns, out, column)


@jitable
def find_column_thresholds(columns: SortedColumns, out: ThresholdBuffers, column: int) -> None:
    start, stop = columns.offsets[column], columns.offsets[column + 1]
    while stop > start and columns.values[stop - 1] != columns.values[stop - 1]:
        stop -= 1
    values, weights = columns.values[start:stop], columns.weights[start:stop]
    has_missing = stop < columns.offsets[column + 1]
    if stop == start or (values[0] == values[len(values) - 1] and not has_missing):
        out.n_thresholds[column] = _CONSTANT
        return
    out.n_thresholds[column] = _fill_thresholds(
        values, weights, out.max_bins[column], out.values[out.offsets[column] :]
    )


@jitable
def _fill_thresholds(values: Array, weights: Floats, max_bins: int, thresholds: Floats) -> int:
    """Write the thresholds of the sorted `values` to `thresholds`, and return their number."""
    n_values = len(values)
    # A heavy value, whose weight exceeds `bin_weight`, gets its own bin. The light values are
    # divided evenly among the other bins.
    bin_weight, previous_n_heavy = np.inf, -1
    while True:
        n_distinct = n_heavy = stop = 0
        total_light_weight = max_light_weight = 0.0
        while stop < n_values:
            weight, stop = _sum_equal_run(values, weights, stop)
            n_distinct += 1
            if weight > bin_weight:
                n_heavy += 1
            else:
                total_light_weight += weight
                max_light_weight = weight if weight > max_light_weight else max_light_weight
        if n_distinct <= max_bins or n_heavy <= previous_n_heavy or n_heavy >= max_bins:
            break
        bin_weight, previous_n_heavy = total_light_weight / (max_bins - n_heavy), n_heavy
        if max_light_weight <= bin_weight:
            break

    n_thresholds = start = 0
    cumulative_weight, target_weight = 0.0, bin_weight
    while start < n_values:
        weight, stop = _sum_equal_run(values, weights, start)
        weight = weight if weight < bin_weight else bin_weight
        # Start a bin before this value if that is closer to `target_weight` than after it.
        starts_bin = n_distinct <= max_bins or cumulative_weight + weight / 2 > target_weight
        if start and starts_bin and n_thresholds < max_bins - 1:
            thresholds[n_thresholds] = _compute_midpoint(values[start - 1], values[start])
            n_thresholds += 1
            target_weight += bin_weight
        cumulative_weight += weight
        start = stop
    return n_thresholds


@jitable
def _sum_equal_run(values: Array, weights: Floats, start: int) -> tuple[float, int]:
    """Return the total weight and the stop index of the run of equal values at `start`."""
    weight, stop = 0.0, start
    while stop < len(values) and values[stop] == values[start]:
        weight += weights[stop] if len(weights) > 0 else 1.0
        stop += 1
    return weight, stop


@jitable
def _compute_midpoint(low: float, high: float) -> float:
    """Return the midpoint, or `low` if it does not satisfy `low <= midpoint < high`."""
    midpoint = np.float64(low) * 0.5 + np.float64(high) * 0.5
    return midpoint if low <= midpoint < high else low


@jitable
def search_bins(values: Floats, thresholds: Floats, scratch: Integers, bins: Array) -> None:
    """Write each value's bin to `bins`. The binary searches are interleaved to overlap reads."""
    missing_bin = len(thresholds) - 1
    for i in range(len(values)):
        scratch[i] = 0
    n_candidates = missing_bin
    while n_candidates > 1:
        half = n_candidates >> 1
        for i in range(len(values)):
            low = scratch[i]
            scratch[i] = select_branchless(values[i] > thresholds[low + half - 1], low + half, low)
        n_candidates -= half
    for i in range(len(values)):
        bins[i] = scratch[i] if values[i] == values[i] else missing_bin
