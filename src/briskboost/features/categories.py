"""Select the category labels that a model stores, and those that get native splits."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from briskboost.data.partitioned import PartitionedTable, make_row_mask
from briskboost.data.table import Table
from briskboost.features.derived import CrossFeature
from briskboost.features.encoders import (
    MAX_CATEGORIES,
    MAX_SMALL_CATEGORIES,
    CategoricalEncoder,
    DatetimeEncoder,
    DurationEncoder,
    OrderedCategoricalEncoder,
    fit_encoder,
    make_categorical_encoder,
)
from briskboost.features.schema import AnyTable, Schema
from briskboost.features.target_encoding import count_units, read_category_keys
from briskboost.utils.dtypes import Array, Integers

_MIN_FREQUENT_ROWS = 10
_MIN_FREQUENT_COVERAGE = 0.1  # The fraction of rows that justifies the cost of another feature.


def select_large_categories(
    schema: Schema,
    table: AnyTable,
    rows: slice | Integers,
    unit_ids: Integers | None,
    counts: Integers | None,
    keeps_rare_labels: bool,
) -> Schema:
    """Encode each large column's frequent categories, and drop those with one row.

    Such a label, typically an id or free text, may be private and gives a training row no
    statistic. Rows with equal `unit_ids` count as one; `counts` instead gives each row's number of
    observations.
    """
    encoders: list[Any] = list(schema.encoders)
    for column, keys in read_category_keys(replace(schema, derived=[]), table):
        encoder, codes = encoders[column], keys[rows]
        row_counts = np.bincount(codes, counts, encoder.n_codes)
        unit_counts = (
            count_units(codes, unit_ids, len(row_counts)) if counts is None else row_counts
        )
        is_shared = unit_counts[:-2] > 1  # The last two codes are unseen and null.
        frequent_codes = _encode_frequent_categories(
            row_counts[:-2] * is_shared, float(row_counts.sum())
        )
        encoder = replace(encoder, frequent_codes=frequent_codes)
        keeps_all = keeps_rare_labels or is_shared.all()
        encoders[column] = encoder if keeps_all else encoder.select_categories(is_shared)
    return replace(schema, encoders=encoders)


def _encode_frequent_categories(row_counts: Array, n_rows: float) -> Array | None:
    """Return `frequent_codes`: one feature per MAX_CATEGORIES, most frequent first."""
    frequent = np.argsort(-row_counts, kind="stable")[
        : np.count_nonzero(row_counts >= _MIN_FREQUENT_ROWS)
    ]
    features = []
    for start in range(0, len(frequent), MAX_CATEGORIES):
        members = frequent[start : start + MAX_CATEGORIES]
        if start and row_counts[members].sum() < _MIN_FREQUENT_COVERAGE * n_rows:
            break
        # Engines regularize a feature with more than MAX_SMALL_CATEGORIES codes, used or not.
        codes = np.full(len(row_counts) + 1, max(len(members), MAX_SMALL_CATEGORIES + 1), np.uint8)
        codes[members] = np.arange(len(members))
        features.append(codes)
    return np.array(features) if features else None


def encode_ordered_categories(schema: Schema, table: AnyTable, columns: list[int]) -> Schema:
    """Return a schema that encodes the categorical ones of `columns` by their declared order."""
    encoders = list(schema.encoders)
    for column in columns:
        encoder, read = encoders[column], partial(Table.read_category_order, index=column)
        if not isinstance(encoder, CategoricalEncoder | DatetimeEncoder | DurationEncoder):
            continue
        orders = list(table.map(read)) if isinstance(table, PartitionedTable) else [read(table)]
        if not isinstance(encoder, CategoricalEncoder):  # Dates and durations are read by value.
            if any(order != sorted(order) for order in orders):
                raise ValueError(
                    f"{table.describe_column(column)} is in monotonic_cst, but its categories "
                    "are not in the order of their values. Convert them to text."
                )
            continue
        if not orders[0] or orders.count(orders[0]) < len(orders):
            raise ValueError(
                f"{table.describe_column(column)} is in monotonic_cst, but it is a category "
                "that has no order. Make it an ordered categorical, with the same order in every "
                "partition."
            )
        label_to_rank = {label: rank for rank, label in enumerate(orders[0])}
        ranks = np.array(
            [[*map(label_to_rank.get, encoder.categories), np.nan, np.nan]], np.float32
        )
        encoders[column] = OrderedCategoricalEncoder(
            encoder.categories, False, ranks, None, encoder.label_type
        )
    return replace(schema, encoders=encoders)


def find_unused_categories(schema: Schema, used_features: Integers) -> list[int]:
    """Return the categorical columns that none of `used_features` is computed from."""
    if schema.is_identity or schema.had_nulls is not None:
        return []
    used = set(schema.find_columns(used_features).tolist())
    return [
        column
        for column, encoder in enumerate(schema.encoders)
        if isinstance(encoder, CategoricalEncoder) and column not in used
    ]


def drop_unused_labels(schema: Schema, used_features: Integers) -> Schema:
    """Return a schema with the same features, but no label or statistic of an unused column."""
    columns = find_unused_categories(schema, used_features)
    if not columns:
        return schema
    encoders: list[Any] = list(schema.encoders)
    for column in columns:
        encoders[column] = encoders[column].select_categories(
            np.zeros(len(encoders[column].categories), bool)
        )
    derived = list(schema.derived)
    for index, feature in enumerate(derived):
        if isinstance(feature, CrossFeature) and not set(columns).isdisjoint(feature.columns):
            statistics = feature.statistics[:, -1:]
            derived[index] = replace(feature, keys=feature.keys[:0], statistics=statistics)
    return replace(schema, encoders=encoders, derived=derived)


def relearn_labels(schema: Schema, table: AnyTable, rows: slice | Integers) -> Schema:
    """Return a schema without derived features, whose encoders have all labels of `rows`."""
    columns = [
        i for i, encoder in enumerate(schema.encoders) if isinstance(encoder, CategoricalEncoder)
    ]
    read, mask = partial(_read_labels, schema, columns), make_row_mask(rows, len(table))
    encoders = list(schema.encoders)
    if columns:
        parts = (
            table.map(read, mask) if isinstance(table, PartitionedTable) else [read(table, mask)]
        )
        for column, labels in zip(columns, zip(*parts, strict=True), strict=True):
            encoders[column] = make_categorical_encoder(set().union(*labels))
    return replace(schema, encoders=encoders, derived=[])


def _read_labels(schema: Schema, columns: list[int], table: Table, mask: Array | None) -> list[Any]:
    values, rows = schema.read_columns(table), slice(None) if mask is None else mask
    encoders: list[Any] = [fit_encoder(values[column], rows, True) for column in columns]
    return [encoder.categories for encoder in encoders]
