"""Warn when the nulls or unseen categories of a batch are more frequent than in training."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse

from briskboost.data.columns import CategoricalColumn
from briskboost.data.table import Table, describe_column
from briskboost.features.encoders import CategoricalEncoder, Encoder
from briskboost.features.schema import Schema
from briskboost.model.column_rates import (
    ColumnRates,
    count_nulls,
    locate_columns,
    sample_row_indices,
    select_rows,
)
from briskboost.utils.dtypes import Array, Floats, Integers

MIN_BATCH_ROWS = 10
_SCREENING_ROWS = 128
_SCREENING_MARGIN = 0.15  # Over three standard errors of a rate in _SCREENING_ROWS rows.
_MIN_RATE_INCREASE = 0.25
_MIN_TRAINING_RATE = 0.05  # Training rates are estimates, and a batch's rows are correlated.
_LOG_FALSE_POSITIVE_RATE = np.log(1e-6)
# The first axis of every array of rates in this module.
_RATE_NAMES = "nulls", "unseen categories", "nulls or unseen categories"
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep


class UnseenDataWarning(UserWarning):
    """A column has nulls or unseen categories that the training rows did not have.

    The parameter `on_unseen` of the estimators controls when it is emitted.
    """


class UnseenChecker:
    """Screens a sample of a batch's features, and reads only the flagged columns from X."""

    def __init__(self, schema: Schema, rates: ColumnRates) -> None:
        self._schema, self._is_strict, self._columns = schema, rates.is_strict, rates.columns
        nulls, unseen = rates.null_rates, rates.unseen_rates
        self._training_rates = expected = np.array([nulls, unseen, nulls + unseen])
        # A batch is reported only if its rate exceeds the threshold.
        self._thresholds = np.where(
            expected < 0.5, np.maximum(0.5, expected + _MIN_RATE_INCREASE), 2
        )
        self._screening_thresholds = self._thresholds - _SCREENING_MARGIN
        if self._is_strict:
            self._thresholds[0, nulls == 0] = self._thresholds[1] = 0
            self._screening_thresholds[self._thresholds == 0] = 0
        self._features, self._sentinels = self._columns, None
        if not schema.is_identity:
            self._features = schema.transformer_indices.searchsorted(self._columns)
            encoders = [schema.encoders[index] for index in self._columns]
            self._sentinels = np.array(list(map(_encode_sentinels, encoders))).reshape(-1, 2).T
            has_no_feature = np.array([not encoder.n_categories for encoder in encoders], bool)
            self._features[has_no_feature] = 0
            self._screening_thresholds[:, has_no_feature] = -1  # They are always read from X.
        self._min_screening_threshold = float(self._screening_thresholds.min(initial=1))

    def check_batch(self, features: Any, open_table: Callable[[], Table]) -> None:
        """Warn of each affected column. `features` is the encoding of `open_table()`."""
        if len(selected := self._screen_features(features)):
            self._check_columns(open_table(), selected)

    def _screen_features(self, features: Any) -> Any:
        """Return the indices in `_columns` that may exceed a threshold."""
        if issparse(features):
            return np.arange(len(self._columns)) if _has_nan(features.data) else ()
        row_count = features.shape[0]
        if row_count > _SCREENING_ROWS and not self._is_strict:
            features = features[sample_row_indices(row_count, _SCREENING_ROWS), :]
        elif row_count > _SCREENING_ROWS:
            return np.arange(len(self._columns))
        elif type(features) is not np.ndarray:
            features = features[:, :]
        if self._sentinels is None and not _has_nan(features):
            return ()
        values = features.take(self._features, axis=1)
        is_null = values != values
        if self._sentinels is None:
            exceeds = is_null.sum(axis=0) > self._screening_thresholds[0] * len(values)
            return exceeds.nonzero()[0]
        is_null |= values == self._sentinels[0]
        is_unseen = values == self._sentinels[1]
        is_either = is_null | is_unseen
        if np.count_nonzero(is_either) <= self._min_screening_threshold * len(values):
            return ()
        counts = np.array([is_null, is_unseen, is_either]).sum(axis=1)
        exceeds = (counts > self._screening_thresholds * len(values)).any(axis=0)
        return exceeds.nonzero()[0]

    def _check_columns(self, table: Table, selected: Integers) -> None:
        rows: Any = slice(None) if self._is_strict else sample_row_indices(len(table))
        row_count = len(table) if self._is_strict else len(rows)
        columns = self._columns[selected]
        positions = locate_columns(self._schema, table)[columns]
        counts = np.zeros((len(_RATE_NAMES), len(columns)))
        counts[0] = count_nulls(table, positions, rows)
        for i, (index, position) in enumerate(zip(columns, positions.tolist(), strict=True)):
            encoder = self._schema.encoders[index]
            if (
                isinstance(encoder, CategoricalEncoder)
                and encoder.categories
                and counts[0, i] < row_count
            ):
                column = select_rows(table.read_columns([position])[0], rows)
                counts[1, i] = _count_unseen(encoder, column)
        counts[2] = counts[0] + counts[1]
        rates, thresholds = counts / row_count, self._thresholds[:, selected]
        expected = self._training_rates[:, selected]
        is_new = (rates > 0) & (thresholds == 0)
        is_frequent = (
            (rates > thresholds) & (thresholds > 0) & _is_significant(rates, expected, row_count)
        )
        for i in np.flatnonzero((is_new | is_frequent).any(axis=0)).tolist():
            name = describe_column(self._schema.names or table.names, int(columns[i]))
            # No batch statistic is in the text, so warning filters merge repeats across batches.
            if is_new[:, i].any():
                description = " and ".join(
                    _RATE_NAMES[rate_index] for rate_index in np.flatnonzero(is_new[:, i])
                )
                _emit_warning(f"{name} has {description} that were not in the training rows.")
            else:
                rate_index = is_frequent[:, i].argmax()
                _emit_warning(
                    f"{name} has mostly {_RATE_NAMES[rate_index]}, "
                    f"against {expected[rate_index, i]:.0%} of rows in training. "
                    "The model uses this column, so predictions may be inaccurate."
                )


def _encode_sentinels(encoder: Encoder) -> list[float]:
    """Return the first feature of a null and of an unseen category. Other values may equal them."""
    if not encoder.n_categories:
        return [np.nan, np.nan]
    if isinstance(encoder, CategoricalEncoder):
        null_and_unseen = CategoricalColumn(np.array([-1, 0]), ["\0"])
        return encoder.make_features(null_and_unseen)[0](slice(None)).tolist()
    return [encoder.make_features(encoder.make_null_column(1))[0](slice(None)).item(), np.nan]


def _has_nan(values: Array) -> bool:
    """`argmin` returns the first NaN, and has a fraction of the call overhead of a reduction."""
    return values.size > 0 and (minimum := values.item(values.argmin())) != minimum


def _count_unseen(encoder: CategoricalEncoder, column: Any) -> int:
    if isinstance(column, CategoricalColumn):  # Look up only the labels of the selected rows.
        used, codes = np.unique(column.codes[column.codes >= 0], return_inverse=True)
        column = CategoricalColumn(codes, [column.categories[code] for code in used.tolist()])
    return int(np.count_nonzero(encoder.compute_codes(column) == len(encoder.categories)))


def _is_significant(rates: Floats, expected: Floats, row_count: int) -> Array:
    """Test `rates` against binomial samples of `expected`, using the Chernoff bound."""
    rates, expected = rates.clip(1e-9, 1 - 1e-9), expected.clip(_MIN_TRAINING_RATE, 0.5)
    divergence = rates * np.log(rates / expected)
    divergence += (1 - rates) * np.log((1 - rates) / (1 - expected))
    return -row_count * divergence < _LOG_FALSE_POSITIVE_RATE


def _emit_warning(message: str) -> None:
    distributed = sys.modules.get("distributed")
    if distributed and hasattr(distributed.worker.thread_state, "execution_state"):
        distributed.warn(message, UnseenDataWarning)  # A worker forwards it to the clients.
    else:
        warnings.warn(message, UnseenDataWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
