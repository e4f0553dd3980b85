"""Encode a single row or a small batch to the same features, without the overhead of `Table`."""

import itertools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, cast

import numpy as np

from briskboost.data.table import Table
from briskboost.features.derived import ArithmeticFeature, CrossFeature
from briskboost.features.encoders import CategoricalEncoder, DatetimeEncoder, DurationEncoder
from briskboost.features.imported import ImportedSchema
from briskboost.features.scalar_encoders import (
    NUMERIC_TYPES,
    UnsupportedValueError,
    make_code_lookup,
    make_scalar_encoder,
)
from briskboost.features.schema import Schema
from briskboost.utils.dtypes import Array, Floats

_DerivedEncoder = Callable[[Sequence[Any], list[float]], Sequence[float]]
"""Computes a derived feature from a row's values and its preceding features."""
_FALLBACK_ERRORS = UnsupportedValueError, ValueError, OverflowError, NotImplementedError

FLOAT_DTYPES = np.dtype(np.float64), np.dtype(np.float32)
# Up to these row counts, pure Python is faster than `Table` on numeric and on mixed columns.
_MAX_NUMERIC_ROWS, _MAX_MIXED_ROWS = 24, 200
# Up to these sizes, copying a frame of floats is faster than reading it by column.
_MAX_COPIED_ROWS, _MAX_COPIED_VALUES = 1 << 15, 1 << 22
_MIN_COPIED_POLARS_ROWS = 8  # Polars is slow to list its dtypes.
_MAX_DENSIFIED_VALUES = 1 << 17
_FRAME_TYPES = (
    ("pandas", "DataFrame"),
    ("polars", "DataFrame"),
    ("pyarrow", "Table"),
    ("pyarrow", "RecordBatch"),
)


def _find_frame_library(cls: type) -> str | None:
    for library, name in _FRAME_TYPES:
        if issubclass(cls, getattr(sys.modules.get(library), name, ())):
            return library
    return None


get_frame_library: Callable[[type], str | None] = cache(_find_frame_library)
"""Return the library of a dataframe class. A narwhals call costs as much as predicting a row."""


class RowEncoder:
    """Each `encode_` method returns features, or None if `Table` is required or faster."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.is_passthrough = schema.is_identity and schema.had_nulls is None
        """Whether a float array is its own feature matrix."""
        self._derived_encoders = _make_derived_encoders(schema)
        self._get_values_by_name = _make_item_getter(schema.names or [0])
        self._last_order: tuple[list[Any] | None, Sequence[int]] = None, []
        # An imported model rejects labels for a column of codes, and the reverse.
        self._is_imported = isinstance(schema, ImportedSchema)
        self._can_copy_floats = self.is_passthrough and not self._is_imported
        """Whether the floats of any container are the features."""

    @cached_property
    def _scalar_encoders(self) -> list[Callable[[Any], Sequence[float]]]:
        encoders, had_nulls = self._schema.encoders, self._schema.had_nulls
        null_flags = [None] * len(encoders) if had_nulls is None else had_nulls.tolist()
        # A wide model repeats the same encoder, so each is converted only once.
        keys = list(zip(map(id, encoders), null_flags, strict=True))
        distinct = dict(zip(keys, encoders, strict=True))
        converted = {key: make_scalar_encoder(encoder, key[1]) for key, encoder in distinct.items()}
        return [converted[key] for key in keys]

    @cached_property
    def _is_all_numeric(self) -> bool:
        return self._schema.had_nulls is None and self._schema.has_identity_encoders

    @cached_property
    def _temporal_columns(self) -> list[int]:
        return self._find_columns(DatetimeEncoder | DurationEncoder)

    @cached_property
    def _labeled_columns(self) -> set[int]:
        return set(self._find_columns(CategoricalEncoder)).difference(
            getattr(self._schema, "coded_columns", ())
        )

    def _find_columns(self, encoder_type: Any) -> list[int]:
        return [
            i
            for i, encoder in enumerate(self._schema.encoders)
            if isinstance(encoder, encoder_type)
        ]

    def encode_array(self, rows: Array) -> Array | None:
        """Encode a 2-D array that has the schema's columns, in order."""
        if self.is_passthrough and rows.dtype in FLOAT_DTYPES:
            return rows
        kind = rows.dtype.kind
        if kind not in "biufOU" or (self._is_imported and (kind != "f" or self._labeled_columns)):
            return None
        return self._encode_rows(rows.tolist())

    def encode_sparse(self, rows: Any) -> Array | None:
        """Encode a CSR matrix that has the schema's columns, in order."""
        n_rows, n_columns = shape = rows.shape
        if (
            not (self._can_copy_floats and rows.dtype in FLOAT_DTYPES)
            or n_rows * n_columns > _MAX_DENSIFIED_VALUES
        ):
            return None
        try:  # Unlike SciPy's `toarray`, this checks the indices.
            row_indices = np.arange(n_rows).repeat(rows.indptr[1:] - rows.indptr[:-1])
            flat_indices = np.ravel_multi_index((row_indices, rows.indices), shape)
            features = np.zeros(n_rows * n_columns)
            features[flat_indices] = rows.data
        except ValueError:
            return None
        return features.reshape(shape) if (flat_indices[1:] > flat_indices[:-1]).all() else None

    def encode_mapping(self, row: Mapping[Any, Any]) -> Floats | None:
        try:
            values = self._get_values_by_name(row)
        except KeyError:
            values = _make_item_getter(self._locate_names(list(row)))(list(row.values()))
        return self._encode_rows((values,))

    def encode_frame(self, frame: Any) -> Array | None:
        """Encode a dataframe whose class `get_frame_library` recognizes."""
        (n_rows, n_columns), library = frame.shape, get_frame_library(type(frame))
        if not 0 < n_rows <= _MAX_COPIED_ROWS:
            return None
        names, schema = _get_column_names(frame, library), self._schema
        may_copy = self._can_copy_floats and n_rows * n_columns <= _MAX_COPIED_VALUES
        floats = (
            _to_float_array(frame, library, n_rows) if may_copy and names == schema.names else None
        )
        if floats is not None:
            return floats
        if n_rows > (_MAX_NUMERIC_ROWS if schema.is_identity else _MAX_MIXED_ROWS):
            return None
        if schema.names is None or not names or len(set(names)) < len(names):
            return None
        indices, read = self._locate_names(names), self._read_arrow_rows
        if library != "pyarrow":
            read = self._read_pandas_rows if library == "pandas" else self._read_polars_rows
        try:
            return self._encode_rows(read(frame, indices))
        except _FALLBACK_ERRORS:
            return None

    def locate_columns(self, X: Any) -> Sequence[int]:
        """Return the index in `X` of each schema column. `X` must have been encoded already."""
        library = get_frame_library(type(X))
        if library and (names := _get_column_names(X, library)) != self._schema.names:
            return self._locate_names(names)
        return range(len(self._schema.encoders))

    def _locate_names(self, names: list[Any]) -> Sequence[int]:
        last_names, indices = self._last_order
        if names != last_names:
            indices = self._schema.locate_columns(Table.from_row(dict.fromkeys(names)))
            self._last_order = names, indices
        return indices

    def _read_pandas_rows(self, frame: Any, indices: Sequence[int]) -> list[Sequence[Any]]:
        if self._is_imported:
            dtypes = frame.dtypes.tolist()
            self._require_labeled([_is_categorical_dtype(dtypes[i]) for i in indices])
        return list(map(_make_item_getter(indices), frame.to_numpy(object).tolist()))

    def _read_arrow_rows(self, frame: Any, indices: Sequence[int]) -> list[Sequence[Any]]:
        columns = [frame.column(i) for i in indices]
        if self._is_imported:
            self._require_labeled([_is_categorical_dtype(column.type) for column in columns])
        return list(zip(*(column.to_pylist() for column in columns), strict=True))

    def _read_polars_rows(self, frame: Any, indices: Sequence[int]) -> list[Sequence[Any]]:
        for i in self._temporal_columns:  # Python's own types would drop nanoseconds.
            if getattr(frame.to_series(indices[i]).dtype, "time_unit", "") == "ns":
                raise UnsupportedValueError
        try:
            if len(indices) < frame.width:
                return frame[:, list(indices)].rows()
            return list(map(_make_item_getter(indices), frame.rows()))
        except sys.modules["polars"].exceptions.PanicException:  # A date beyond the year 262,000.
            raise UnsupportedValueError from None

    def _require_labeled(self, is_categorical: list[bool]) -> None:
        if not self._labeled_columns.issuperset(
            itertools.compress(itertools.count(), is_categorical)
        ):
            raise UnsupportedValueError

    def _encode_rows(self, rows: Sequence[Sequence[Any]]) -> Floats | None:
        all_features: list[float] = []
        try:
            for values in rows:
                if self._is_all_numeric and NUMERIC_TYPES.issuperset(map(type, values)):
                    features = list(values)
                else:
                    features = []
                    for column_features in map(operator.call, self._scalar_encoders, values):
                        features += column_features
                for derive in self._derived_encoders:
                    features += derive(values, features)
                all_features += features
            return np.fromiter(all_features, np.float64, len(all_features)).reshape(len(rows), -1)
        except _FALLBACK_ERRORS:
            return None


def _make_item_getter(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    return operator.itemgetter(*keys) if len(keys) > 1 else lambda row: (row[keys[0]],)


def _get_column_names(frame: Any, library: str | None) -> list[Any]:
    if library == "pandas":
        return frame.columns.tolist()
    return frame.columns if library == "polars" else frame.column_names


def _to_float_array(frame: Any, library: str | None, n_rows: int) -> Array | None:
    """Return `frame` as one float array, or None unless all its columns are numeric."""
    if library == "pandas":
        dtype = None
        if n_rows > _MAX_NUMERIC_ROWS:  # On fewer rows, converting is faster than this check.
            dtypes = frame.dtypes.tolist()
            if not all(
                isinstance(column_dtype, np.dtype) and column_dtype.kind in "biuf"
                for column_dtype in dtypes
            ):
                return None
            is_float32 = all(column_dtype == np.float32 for column_dtype in dtypes)
            dtype = np.float32 if is_float32 else np.float64
        values = frame.to_numpy(dtype)
    elif library == "polars" and n_rows >= _MIN_COPIED_POLARS_ROWS:
        # `to_numpy` would cast dates to floats.
        if not all(column_dtype.is_float() for column_dtype in frame.dtypes):
            return None
        values = frame.to_numpy()
    else:
        return None
    return values if values.dtype in FLOAT_DTYPES else None


def _is_categorical_dtype(dtype: Any) -> bool:
    """Whether this is a categorical type of pandas or of Arrow."""
    return hasattr(getattr(dtype, "pyarrow_dtype", dtype), "ordered")


def _make_derived_encoders(schema: Schema) -> list[_DerivedEncoder]:
    if not schema.derived:
        return []
    offsets = [0, *itertools.accumulate(len(encoder.n_categories) for encoder in schema.encoders)]
    return [
        _make_arithmetic_encoder(derived, offsets)
        if isinstance(derived, ArithmeticFeature)
        else _make_cross_encoder(derived, schema)
        for derived in schema.derived
    ]


def _make_arithmetic_encoder(
    derived: ArithmeticFeature, feature_offsets: list[int]
) -> _DerivedEncoder:
    first, second = (feature_offsets[column] for column in derived.columns)
    return lambda _, features: (derived.compute_scalar(features[first], features[second]),)


def _make_cross_encoder(derived: CrossFeature, schema: Schema) -> _DerivedEncoder:
    encoders = [cast(CategoricalEncoder, schema.encoders[column]) for column in derived.columns]
    digits = [
        (column, make_code_lookup(encoder, strict=False), encoder.n_codes)
        for column, encoder in zip(derived.columns, encoders, strict=True)
    ]
    keys, statistics = derived.keys, derived.statistics.T

    def derive(values: Sequence[Any], features: list[float]) -> Sequence[float]:
        key = 0
        for column, lookup_code, n_codes in digits:
            key = key * n_codes + lookup_code(values[column])
        index = keys.searchsorted(key)
        return statistics[index if index < len(keys) and keys[index] == key else -1].tolist()

    return derive
