"""Propose derived features, based on the columns that a model tests together.

Trees need many splits to approximate a difference or a ratio of two numbers, or to find the
informative category pairs of two high-cardinality columns. A derived feature needs one split.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import issparse

from briskboost.data.matrix import RowSubset
from briskboost.features.derived import ArithmeticFeature, CrossFeature, DerivedFeature
from briskboost.features.encoders import MAX_SMALL_CATEGORIES, CategoricalEncoder, NumericEncoder
from briskboost.features.schema import Schema
from briskboost.model.ensemble import Ensemble
from briskboost.utils.dtypes import Floats

_ANCESTOR_DEPTH = 2
_SPREAD_SAMPLE_ROWS = 2000
_MAX_SIMILAR_SPREAD_RATIO = 3.0
_MIN_RELATIVE_GAIN = 0.1
_DENOMINATOR_MARGIN = 1e-3  # The sample may omit the smallest denominators.


def propose_features(
    ensemble: Ensemble,
    schema: Schema,
    rows: RowSubset,
    excluded_columns: Collection[int],
    n_features: int,
) -> list[DerivedFeature]:
    """Return features of the column pairs with the highest joint gain. `rows` holds features."""
    proposals: list[DerivedFeature] = []
    samples: dict[int, _ColumnSample] = {}
    for columns in _rank_column_pairs(ensemble, schema):
        encoders = [schema.encoders[column] for column in columns]
        if _estimate_feature_count(proposals) >= n_features:
            break
        if set(columns).intersection(excluded_columns):
            continue
        if all(isinstance(encoder, CategoricalEncoder) for encoder in encoders):
            if np.prod(schema.get_code_counts(columns), dtype=float) > 4 * MAX_SMALL_CATEGORIES:
                proposals.append(CrossFeature.from_columns(columns))
        elif all(isinstance(encoder, NumericEncoder) for encoder in encoders):
            for column in set(columns).difference(samples):
                samples[column] = _sample_feature(rows, schema.feature_columns.index((column,)))
            proposals += _propose_arithmetic(columns, [samples[column] for column in columns])
    return proposals


def _estimate_feature_count(proposals: list[DerivedFeature]) -> int:
    """Estimate the number of features: a cross feature has a count and a mean."""
    return sum(2 if isinstance(feature, CrossFeature) else 1 for feature in proposals)


def select_features(ensemble: Ensemble, schema: Schema, max_features: int) -> list[DerivedFeature]:
    """Return the derived features of `schema` that have a high gain in `ensemble`."""
    gains = ensemble.compute_feature_gains(len(schema.n_categories))
    feature_counts = [feature.n_features for feature in schema.derived]
    derived_gains = np.add.reduceat(
        gains[-sum(feature_counts) :], np.cumsum(feature_counts) - feature_counts
    )
    n_useful = np.count_nonzero(derived_gains > _MIN_RELATIVE_GAIN * gains.mean())
    ranked = np.argsort(-derived_gains, kind="stable")[:n_useful]
    arithmetic = [i for i in ranked if isinstance(schema.derived[i], ArithmeticFeature)]
    crosses = [i for i in ranked if isinstance(schema.derived[i], CrossFeature)]
    # Arithmetic features are correlated, so a few suffice. Cross features are not.
    max_arithmetic = min(max_features, max(4, len(schema.encoders)))
    selected = arithmetic[:max_arithmetic] + crosses[: 2 * max_features]
    return [schema.derived[index] for index in sorted(selected)]


def _rank_column_pairs(ensemble: Ensemble, schema: Schema) -> Iterator[list[int]]:
    """Yield column pairs, ranked by the gain of splits on one just below splits on the other."""
    nodes, n_columns = ensemble.nodes, len(schema.encoders)
    node_columns = np.array([columns[0] for columns in schema.feature_columns])[nodes["feature"]]
    splits = np.flatnonzero(nodes["left"])
    parents, left_children = np.arange(len(nodes)), ensemble.get_left_children()[splits]
    for side in range(2):
        parents[left_children + side] = splits
    gains: Counter[int] = Counter()
    ancestors = splits
    for _ in range(_ANCESTOR_DEPTH):
        ancestors = parents[ancestors]
        low, high = np.sort([node_columns[splits], node_columns[ancestors]], axis=0)
        pairs, inverse = np.unique(low * n_columns + high, return_inverse=True)
        totals = np.bincount(inverse, nodes["gain"][splits])
        gains.update(dict(zip(pairs.tolist(), totals, strict=True)))
    for pair, _ in gains.most_common():
        first, second = divmod(pair, n_columns)
        if first != second:
            yield [first, second]


class _ColumnSample(NamedTuple):
    values: Floats
    finite_values: Floats
    spread: float
    median: float


def _sample_feature(rows: RowSubset, feature: int) -> _ColumnSample:
    block = rows.take(
        slice(None, None, len(rows) // _SPREAD_SAMPLE_ROWS + 1), slice(feature, feature + 1)
    )
    values = np.asarray(block.toarray() if issparse(block) else block, np.float64).ravel()
    finite = values[np.isfinite(values)]
    spread = _compute_spread(finite)
    return _ColumnSample(values, finite, spread, float(np.median(finite)) if spread else np.nan)


def _compute_spread(values: Floats) -> float:
    """Return the interdecile range, which is zero for a column that is mostly one value."""
    if len(np.unique(values)) < 3:
        return 0.0
    low, high = np.quantile(values, [0.1, 0.9], method="nearest").tolist()
    return high - low if 1e-100 < high - low < 1e100 else 0.0


def _propose_arithmetic(columns: list[int], samples: list[_ColumnSample]) -> list[DerivedFeature]:
    """Return the sum, difference, product and ratio of two columns with these sampled values."""
    spreads = [sample.spread for sample in samples]
    if not all(spreads):
        return []
    # Columns of similar spread may share a unit, so their unscaled difference is meaningful.
    ratio = spreads[0] / spreads[1]
    is_similar = 1 / _MAX_SIMILAR_SPREAD_RATIO < ratio < _MAX_SIMILAR_SPREAD_RATIO
    factor = 1.0 if is_similar else float(f"{ratio:.2g}")
    features = [
        ArithmeticFeature(columns, "+", factor),
        ArithmeticFeature(columns, "+", -factor),
        ArithmeticFeature(columns, "*"),
    ]
    # A ratio has a pole, so its denominator must keep one sign.
    for order in (columns, columns[::-1]):
        denominators = samples[columns.index(order[1])].finite_values
        if denominators.min() >= 0 or denominators.max() <= 0:
            sign = 1.0 if denominators.min() >= 0 else -1.0
            # If this is zero, an infinite ratio is missing, and its direction is learned.
            min_denominator = float(np.abs(denominators).min())
            features.append(
                ArithmeticFeature(order, "/", sign, min_denominator * _DENOMINATOR_MARGIN)
            )
            break
    proposals: list[DerivedFeature] = []
    for feature in features:
        first, second = (samples[columns.index(column)] for column in feature.columns)
        feature = replace(feature, medians=[first.median, second.median])
        fractions = feature.compute_first_fraction(first.values, second.values)
        importance = np.abs(fractions) / (np.abs(fractions) + np.abs(1 - fractions))
        proposals.append(replace(feature, first_importance=float(importance.mean())))
    return proposals
