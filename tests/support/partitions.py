"""A table whose partitions differ in size, classes, categories and missing values."""

from itertools import pairwise

import numpy as np
import pandas as pd

from tests.support.frames import make_columns
from tests.support.tables import assert_same_model

PARTITION_OFFSETS = [0, 0, 3, 700, 700, 701, 2100, 3000, 3000]


def make_heterogeneous_frame(task):
    """Return a frame sorted by target, and the target.

    One class, one category and one column's non-null values each occur in a single partition.
    """
    columns, y = make_columns(task, n_rows=PARTITION_OFFSETS[-1])
    frame = pd.DataFrame(columns).drop(columns=["decimal", "date", "boolean"])
    order = np.argsort(y, kind="stable")
    frame, y = frame.iloc[order].reset_index(drop=True), y[order]
    if task == "multiclass":
        y[-20:] = 4
    frame.loc[10:60, ["few", "many"]] = "rare"
    frame["late"] = frame["few"].where(frame.index >= 2100)
    frame["huge"] = 2**60 + np.arange(len(frame))[::-1] % 977
    return frame, y


def make_heterogeneous_weights():
    """Return sample weights that are all zero in one partition."""
    weights = np.random.default_rng(1).lognormal(size=PARTITION_OFFSETS[-1])
    weights[:3] = weights[::17] = 0
    return weights


def split_into_partitions(rows, offsets=PARTITION_OFFSETS):
    return [rows[start:stop] for start, stop in pairwise(offsets)]


def assert_same_fit(one, other):
    assert one.n_estimators_ and len(one.model_.ensemble.nodes) > 3 * one.n_estimators_
    assert_same_model(one, other)
    np.testing.assert_array_equal(one.train_score_, other.train_score_)
    np.testing.assert_array_equal(one.validation_score_, other.validation_score_)
    assert repr(one.model_.schema) == repr(other.model_.schema)
    assert one.model_.schema.has_same_statistics(
        other.model_.schema, np.arange(len(other.model_.schema.n_categories))
    )
