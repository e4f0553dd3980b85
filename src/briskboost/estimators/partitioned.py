"""Predict a partition at a time: lazily for a Dask collection, and eagerly for a stream."""

import math
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from briskboost.data.streams import Stream, StreamedTable
from briskboost.estimators.validation import ROW_ARGUMENTS, FitArguments, find_named_arguments
from briskboost.predictor.predictor import Predictor
from briskboost.utils.dask_client import serialize_value
from briskboost.utils.dtypes import Array, Floats

PredictorMethod = Callable[..., Array]
"""Called as `method(predictor, X)`, or as `method(predictor, X, offset)`. It can be pickled."""


def predict_partitions(
    predictor: Predictor, method: PredictorMethod, X: Any, offset: Any = None
) -> Any:
    """Return the result of `method` for all of `X`. `offset` may also be the name of a column."""
    if not isinstance(X, Stream):
        return _predict_lazily(_RemoteMethod.from_predictor(predictor, method), X, offset)
    if isinstance(offset, str):
        offset = X.column(offset)
    if offset is not None and len(offset := np.asarray(offset)) != X.shape[0]:
        raise ValueError(f"offset must have a value for each of the {X.shape[0]} rows.")
    results = StreamedTable(X).map_partitions(partial(_call_method, predictor, method), offset)
    return np.concatenate(list(results))


def predict_raw_with_arguments(
    predictor: Predictor, arguments: FitArguments
) -> tuple[Floats, FitArguments]:
    """Return the raw predictions of a partitioned X, and `arguments` with the others in memory."""
    # The offset is added here, so it need not be partitioned as X is.
    without_offset = predictor.with_model(replace(predictor.model, has_offset=False))
    raw_predictions, arguments = _compute_with_arguments(without_offset, arguments)
    raw_offset = predictor.read_raw_offset(arguments.offset, len(raw_predictions))
    return raw_predictions + raw_offset, arguments


def _compute_with_arguments(
    predictor: Predictor, arguments: FitArguments
) -> tuple[Floats, FitArguments]:
    method = Predictor.predict_raw
    X, column_names = arguments.X, find_named_arguments(arguments)
    values = {field: getattr(arguments, field) for field in ROW_ARGUMENTS}
    lazy_values = {
        field: value for field, value in values.items() if hasattr(type(value), "__dask_graph__")
    }
    if isinstance(X, Stream):
        values |= {field: X.column(name) for field, name in column_names.items()}
        return predict_partitions(predictor, method, X), replace(arguments, **values)

    import dask

    from briskboost.data.dask import get_delayed_partitions, rechunk_by_rows

    if lazy_values and hasattr(X, "columns"):
        # Computed separately, a shuffle may order rows differently.
        X, *persisted = dask.persist(X, *lazy_values.values())
        lazy_values = dict(zip(lazy_values, persisted, strict=True))
    values |= {field: value.compute() for field, value in lazy_values.items()}
    remote = dask.delayed(
        _RemoteMethod.from_predictor(predictor, method), pure=False, traverse=False
    )
    partitions = get_delayed_partitions(rechunk_by_rows(X))
    results, columns = dask.compute(
        [remote.apply(partition, None) for partition in partitions],
        {
            field: [partition[name] for partition in partitions]
            for field, name in column_names.items()
        },
    )
    for field, series in columns.items():
        values[field] = np.concatenate(
            [partition for partition in series if len(partition)] or series
        )
    return np.concatenate(results), replace(arguments, **values)


def _call_method(predictor: Predictor, method: PredictorMethod, X: Any, offset: Any) -> Array:
    if offset is None:
        return method(predictor, X)
    return method(predictor, X, X[offset] if isinstance(offset, str) else offset)


class _RemoteMethod:
    """A predictor's method, serialized. A worker deserializes it once for all its partitions."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload

    @classmethod
    def from_predictor(cls, predictor: Predictor, method: PredictorMethod) -> "_RemoteMethod":
        n_jobs = predictor.n_jobs or 1  # Dask already runs a partition on each core.
        predictor = Predictor(
            predictor.model, n_jobs, predictor.accelerator, predictor.estimator_name
        )
        return cls(serialize_value((predictor, method)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _RemoteMethod, (self._payload,)

    @cached_property
    def _deserialized(self) -> tuple[Predictor, PredictorMethod]:
        return pickle.loads(self._payload)

    def apply(self, X: Any, offset: Any) -> Array:
        return _call_method(*self._deserialized, X, offset)


def _predict_lazily(method: _RemoteMethod, X: Any, offset: Any) -> Any:
    import dask
    import dask.array

    from briskboost.data.dask import get_delayed_partitions, rechunk_by_rows

    X, is_frame = rechunk_by_rows(X), hasattr(X, "columns")
    partitions = get_delayed_partitions(X)
    row_counts = [math.nan] * len(partitions) if is_frame else X.chunks[0]
    offsets, empty_offset = [offset] * len(partitions), offset
    if offset is not None and is_frame != isinstance(offset, str):
        # Computed apart from a frame, a series could come out of a shuffle in another order.
        expected = "the name of a column" if is_frame else "an array"
        raise TypeError(f"For this X, offset must be {expected}.")
    if offset is not None and not is_frame:
        offset = rechunk_by_rows(dask.array.asarray(offset))
        if not np.isnan([*row_counts, offset.shape[0]]).any():
            offset = offset.rechunk({0: row_counts})
        # Unoptimized, the two graphs share whatever tasks they have in common.
        partitions, offsets = (
            array.to_delayed(optimize_graph=False).ravel() for array in (X, offset)
        )
        empty_offset = np.empty((0, *offset.shape[1:]))
        if len(offsets) != len(partitions):
            raise ValueError("offset must be partitioned as X is.")
    # An empty input reveals the result's type, and any column that is missing.
    empty = method.apply(
        X._meta if is_frame else np.empty((0, *X.shape[1:]), X.dtype), empty_offset
    )
    remote = dask.delayed(method, pure=False, traverse=False)
    return dask.array.concatenate(
        [
            dask.array.from_delayed(
                remote.apply(partition, partition_offset), (n_rows, *empty.shape[1:]), meta=empty
            )
            for partition, partition_offset, n_rows in zip(
                partitions, offsets, row_counts, strict=True
            )
        ]
    )
