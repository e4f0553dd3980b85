"""The schema: a model's input columns, and the conversion of a table to its features."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import scipy.sparse

from briskboost.data.columns import (
    CategoricalColumn,
    DatetimeColumn,
    DurationColumn,
    NumericColumn,
    normalize_label,
)
from briskboost.data.integers import sample_integers, sample_rows
from briskboost.data.matrix import Feature, LazyFeatureMatrix
from briskboost.data.partitioned import PartitionedMatrix, PartitionedTable, make_row_mask
from briskboost.data.table import Name, Table, map_names_to_indices
from briskboost.features.derived import (
    ArithmeticFeature,
    CrossFeature,
    DerivedFeature,
    combine_codes,
    format_formula,
)
from briskboost.features.encoders import (
    IDENTITY_ENCODER,
    CategoricalEncoder,
    Encoder,
    NumericEncoder,
    fit_encoder,
    fit_numeric_encoder,
    get_field_values,
    lookup_values,
)
from briskboost.utils.dtypes import Array, Floats, Integers

AnyTable = Table | PartitionedTable

_INPUT_ENCODER_TYPES = {ArithmeticFeature: NumericEncoder, CrossFeature: CategoricalEncoder}


@dataclass(frozen=True)
class Schema:
    """The names and encoders of the input columns, and the features derived from them."""

    names: list[Name] | None
    encoders: list[Encoder]
    had_nulls: Array | None
    """Whether each column had nulls in training. None unless `on_unseen="raise"`."""
    derived: list[DerivedFeature] = field(default_factory=list)
    """These features come after those of `encoders`."""

    def __post_init__(self) -> None:
        n_columns = len(self.encoders)
        encoder_types = set(map(type, self.encoders))
        if not (n_columns and all(issubclass(cls, Encoder) for cls in encoder_types)):
            raise ValueError("encoders must be a non-empty list of Encoder objects")
        if self.names is not None and not len(set(self.names)) == len(self.names) == n_columns:
            raise ValueError(f"names must be {n_columns} distinct column names")
        if self.had_nulls is not None and self.had_nulls.shape != (n_columns,):
            raise ValueError(
                f"had_nulls must have shape ({n_columns},), got {self.had_nulls.shape}"
            )
        for derived in self.derived:
            self._check_derived_feature(derived)

    def _check_derived_feature(self, derived: DerivedFeature) -> None:
        columns, encoder_type = derived.columns, _INPUT_ENCODER_TYPES[type(derived)]
        if not all(type(i) is int and 0 <= i < len(self.encoders) for i in columns):
            raise ValueError(f"a derived feature's columns are out of range: {columns!r}")
        if not (columns and all(isinstance(self.encoders[i], encoder_type) for i in columns)):
            raise ValueError(f"a derived feature's columns have the wrong type: {columns!r}")
        if encoder_type is CategoricalEncoder and math.prod(self.get_code_counts(columns)) >= 2**62:
            raise ValueError("a cross feature must have fewer than 2**62 category combinations")

    __getstate__ = get_field_values

    @classmethod
    def from_table(
        cls, table: AnyTable, rows: slice | Integers, categorical: Collection[int], strict: bool
    ) -> "Schema":
        """Fit a schema to `rows`, without statistics. `categorical` holds column indices."""
        if isinstance(table, PartitionedTable):
            fit_schema = partial(cls.from_table, categorical=categorical, strict=strict)
            return cls(table.names, *_fit_by_partition(fit_schema, table, rows))
        indices = range(table.shape[1])
        encoders: list[Encoder] = [IDENTITY_ENCODER] * len(indices)
        if categorical or table.float_matrix is None:
            for i, column in enumerate(table.read_columns(indices)):
                if i in categorical and isinstance(column, DatetimeColumn | DurationColumn):
                    raise TypeError(
                        f"{table.describe_column(i)} holds {column.value_type}, not categories."
                    )
                if (
                    i not in categorical
                    and isinstance(column, CategoricalColumn)
                    and column.undeclared_type
                ):
                    raise TypeError(
                        f"{table.describe_column(i)} holds {column.undeclared_type} objects. "
                        "Convert it to numbers, text or dates, or name it in categorical_features."
                    )
                encoders[i] = fit_encoder(column, rows, i in categorical)
        return cls(table.names, encoders, _has_nulls(table, indices, rows) if strict else None)

    @cached_property
    def n_categories(self) -> Integers:
        """The number of categories of each feature, or 0 for a numeric feature."""
        if self.is_identity:
            return np.zeros(len(self.encoders), np.int64)
        counts = [n for encoder in self.encoders for n in encoder.n_categories]
        n_derived = sum(derived.n_features for derived in self.derived)
        return np.array(counts + [0] * n_derived, np.int64)

    @cached_property
    def feature_columns(self) -> list[tuple[int, ...]]:
        """The input columns of each feature: one, unless the feature is derived."""
        columns: list[tuple[int, ...]] = [
            (i,) for i, encoder in enumerate(self.encoders) for _ in encoder.n_categories
        ]
        for derived in self.derived:
            columns += [tuple(derived.columns)] * derived.n_features
        return columns

    @property
    def transformers(self) -> list[Encoder | DerivedFeature]:
        """The encoders, then the derived features: the order of their output features."""
        return [*self.encoders, *self.derived]

    @cached_property
    def transformer_indices(self) -> Integers:
        """The index in `transformers` of each feature."""
        feature_counts = [len(encoder.n_categories) for encoder in self.encoders]
        feature_counts += [derived.n_features for derived in self.derived]
        return np.repeat(np.arange(len(feature_counts)), feature_counts)

    def get_code_counts(self, column_indices: Sequence[int]) -> list[int]:
        """Return `n_codes` of the encoder of each categorical column in `column_indices`."""
        return [self.get_categorical_encoder(i).n_codes for i in column_indices]

    @cached_property
    def is_identity(self) -> bool:
        """Whether the features are the input columns, unchanged."""
        return not self.derived and self.has_identity_encoders

    @cached_property
    def has_identity_encoders(self) -> bool:
        """Whether every encoder is `IDENTITY_ENCODER`. There may be derived features."""
        first = self.encoders[0]  # `count` compares by identity first, which is faster.
        return first == IDENTITY_ENCODER and self.encoders.count(first) == len(self.encoders)

    @property
    def needs_statistics(self) -> bool:
        if any(isinstance(derived, CrossFeature) for derived in self.derived):
            return True
        return not self.is_identity and any(encoder.needs_statistics for encoder in self.encoders)

    def transform(self, table: AnyTable) -> Any:
        """Return the features of `table` as a matrix for `RowSubset`."""
        if isinstance(table, PartitionedTable):
            return PartitionedMatrix(table, len(self.n_categories), self.transform)
        in_order = self.names is None or table.names in (None, self.names)
        if self.is_identity and in_order and table.float_matrix is not None:
            return table.float_matrix
        if scipy.sparse.issparse(table.matrix) and self.has_identity_encoders:
            return self._append_derived_features(table.matrix)
        return LazyFeatureMatrix.from_groups(
            self.make_features(self.read_columns(table)), len(table)
        )

    def encode_columns(self, table: AnyTable) -> Any:
        """Return a matrix for `RowSubset` with one number, timestamp or code per column."""
        if isinstance(table, PartitionedTable):
            return PartitionedMatrix(table, len(self.encoders), self.encode_columns)
        if self.is_identity:
            return self.transform(table)
        values = [
            encoder.compute_codes(column).__getitem__
            if isinstance(encoder, CategoricalEncoder)
            else encoder.make_features(column)[0]
            for encoder, column in zip(self.encoders, self.read_columns(table), strict=True)
        ]
        return LazyFeatureMatrix(values, len(table))

    def has_same_statistics(self, other: "Schema", features: Integers) -> bool:
        """Return whether the target statistics behind these features of `other` are unchanged."""
        transformers, other_transformers = self.transformers, other.transformers
        return all(
            np.array_equal(
                getattr(transformers[i], "statistics", 0),
                getattr(other_transformers[i], "statistics", 0),
                equal_nan=True,
            )
            for i in set(other.transformer_indices[features].tolist())
        )

    def check_unseen(self, table: AnyTable) -> None:
        """If `had_nulls` is set, raise on a category or null that training did not have."""
        if self.had_nulls is None:
            return
        if isinstance(table, PartitionedTable):
            list(table.map(self.check_unseen))
            return
        indices = self.locate_columns(table)
        reason = "was not seen in training, and on_unseen='raise'."
        has_unseen_nulls = _has_nulls(table, indices, slice(None)) > self.had_nulls
        if has_unseen_nulls.any():
            index = indices[int(has_unseen_nulls.argmax())]
            raise ValueError(f"{table.describe_column(index)} has a null, which {reason}")
        columns = [] if self.is_identity else self.read_columns(table)
        for index, encoder, column in zip(indices, self.encoders, columns, strict=False):
            if isinstance(encoder, CategoricalEncoder):
                labels, code_map = encoder.map_codes(column)
                unseen_codes = labels.codes[code_map[labels.codes] == len(encoder.categories)]
                if len(unseen_codes):
                    raise ValueError(
                        f"{table.describe_column(index)} has the category "
                        f"{labels.categories[unseen_codes[0]]!r}, which {reason}"
                    )

    def find_columns(self, features: Integers) -> Integers:
        """Return the ascending indices of the columns that `features` are computed from."""
        if self.is_identity:
            return features
        columns = {column for i in features.tolist() for column in self.feature_columns[i]}
        return np.array(sorted(columns), np.int64)

    def sum_by_column(self, feature_values: Floats) -> Floats:
        """Sum by column, dividing each derived feature among its columns."""
        totals = np.zeros(len(self.encoders))
        for feature in np.flatnonzero(feature_values):
            columns = self.feature_columns[feature]
            transformer = (
                self.transformers[self.transformer_indices[feature]] if len(columns) > 1 else None
            )
            fractions = np.full(len(columns), 1 / len(columns))
            if isinstance(transformer, ArithmeticFeature):
                fractions[:] = transformer.first_importance, 1 - transformer.first_importance
            totals[list(columns)] += feature_values[feature] * fractions
        return totals

    def get_categorical_encoder(self, index: int) -> CategoricalEncoder:
        return cast(CategoricalEncoder, self.encoders[index])

    def locate_columns(self, table: Table) -> Sequence[int]:
        """Return the index in `table` of each schema column, by name if both have names."""
        if self.names is None or table.names is None:
            return range(len(self.encoders))
        name_to_index = map_names_to_indices(table.names)
        if missing := [name for name in self.names if name not in name_to_index]:
            listed = ", ".join(map(repr, missing[:10]))
            if len(missing) > 10:
                listed += ", ..."
            raise ValueError(f"X lacks columns that the model was fitted with: {listed}.")
        return [name_to_index[name] for name in self.names]

    def read_columns(self, table: Table) -> list[Any]:
        """Return the schema's columns from `table`, checked against their encoders' types."""
        indices = self.locate_columns(table)
        columns = table.read_columns(indices)
        for i, (encoder, column) in enumerate(zip(self.encoders, columns, strict=True)):
            # An all-null column has an arbitrary type, both here and in training.
            was_null = isinstance(encoder, CategoricalEncoder) and not (
                encoder.categories or encoder.label_type
            )
            has_expected_type = column.value_type == encoder.expected_type
            if has_expected_type or (was_null and isinstance(column, CategoricalColumn)):
                continue
            if not (was_null or column.is_null().all()):
                raise TypeError(
                    f"{table.describe_column(indices[i])} holds {column.value_type}, "
                    f"but it held {encoder.expected_type} in training."
                )
            columns[i] = encoder.make_null_column(len(table))
        return columns

    def make_features(
        self, columns: list[Any], skipped: Collection[int] = ()
    ) -> list[list[Feature]]:
        """Return the features of each of `transformers`, or [] for the indices in `skipped`."""
        features = [
            [] if index in skipped else encoder.make_features(columns[index])
            for index, encoder in enumerate(self.encoders)
        ]
        for derived in self.derived:
            if isinstance(derived, ArithmeticFeature):
                features.append(derived.make_features([features[i][0] for i in derived.columns]))
            elif len(features) in skipped:
                features.append([])
            else:
                codes = derived.lookup_codes(self.compute_cross_keys(derived.columns, columns))
                features.append([partial(lookup_values, row, codes) for row in derived.statistics])
        return features

    def _append_derived_features(self, matrix: Any) -> Any:
        """Return the sparse `matrix` with the arithmetic features appended as columns."""
        parts = [matrix]
        for derived in cast(list[ArithmeticFeature], self.derived):
            operands = [column.__getitem__ for column in matrix[:, derived.columns].toarray().T]
            (feature,) = derived.make_features(operands)
            parts.append(scipy.sparse.csr_array(feature(slice(None))[:, None]))
        return scipy.sparse.hstack(parts, format="csr")

    def compute_cross_keys(self, column_indices: list[int], columns: list[Any]) -> Integers:
        """Return each row's key in the cross of the categorical columns at `column_indices`."""
        codes = [self.get_categorical_encoder(i).compute_codes(columns[i]) for i in column_indices]
        return combine_codes(codes, self.get_code_counts(column_indices))


def _has_nulls(table: Table, indices: Sequence[int], rows: slice | Integers) -> Array:
    if scipy.sparse.issparse(table.matrix):
        matrix = table.matrix[rows]
        return np.isin(indices, matrix.indices[np.isnan(matrix.data)])
    return np.array([column.is_null()[rows].any() for column in table.read_columns(indices)])


@dataclass(frozen=True)
class _ColumnSummary:
    """One column of one partition."""

    encoder: Encoder
    has_values: bool = True
    """False for an all-null column, whose type is arbitrary."""
    is_stringified: bool = False
    integer_sample: Array | None = None


def _fit_by_partition(
    fit_schema: Callable[..., Any], table: PartitionedTable, rows: slice | Integers
) -> tuple[list[Encoder], Array | None]:
    """Return the `encoders` and `had_nulls` that `fit_schema` finds on the whole table."""
    masks = (
        make_row_mask(selection, len(table)) for selection in (rows, sample_rows(rows, len(table)))
    )
    results = list(filter(None, table.map(partial(_summarize_partition, fit_schema), *masks)))
    columns = zip(*(summaries for summaries, _ in results), strict=True)
    encoders = [
        _merge_encoders(summaries, table.describe_column(i)) for i, summaries in enumerate(columns)
    ]
    null_flags = [had_nulls for _, had_nulls in results if had_nulls is not None]
    return encoders, np.any(null_flags, axis=0) if null_flags else None


def _summarize_partition(
    fit_schema: Callable[..., Any], table: Table, row_mask: Array | None, sample_mask: Array | None
) -> tuple[list[_ColumnSummary], Array | None] | None:
    """Summarize each column of a partition. The masks select training and sampled rows."""
    if row_mask is not None and not row_mask.any():
        return None
    rows = slice(None) if row_mask is None else row_mask
    schema = fit_schema(table, rows if row_mask is None else np.flatnonzero(row_mask))
    if table.matrix is not None:
        return list(map(_ColumnSummary, schema.encoders)), schema.had_nulls
    sample = slice(None) if sample_mask is None else np.flatnonzero(sample_mask)
    summaries = [
        _ColumnSummary(
            encoder,
            not column.is_null()[rows].all(),
            isinstance(column, CategoricalColumn) and column.is_stringified,
            sample_integers(column, sample) if isinstance(column, NumericColumn) else None,
        )
        for encoder, column in zip(
            schema.encoders, table.read_columns(range(table.shape[1])), strict=True
        )
    ]
    return summaries, schema.had_nulls


def _merge_encoders(summaries: Sequence[_ColumnSummary], description: str) -> Encoder:
    """Merge the encoders of a column's partitions, ignoring the all-null partitions."""
    non_null = [summary for summary in summaries if summary.has_values]
    encoders: list[Any] = [summary.encoder for summary in non_null or summaries[:1]]
    first = encoders[0]
    for other in encoders:
        if not _can_merge(first, other):
            raise TypeError(
                f"{description} holds {_describe_type(first)} in one partition, "
                f"and {_describe_type(other)} in another."
            )
    if isinstance(first, CategoricalEncoder):
        labels = [label for encoder in encoders for label in encoder.categories]
        if all(summary.is_stringified for summary in non_null):
            labels = list({normalize_label(label): label for label in reversed(labels)}.values())
        return fit_encoder(CategoricalColumn(np.arange(len(labels)), labels), slice(None), True)
    if isinstance(first, NumericEncoder):
        samples = (summary.integer_sample for summary in summaries)
        return fit_numeric_encoder([sample for sample in samples if sample is not None])
    return first


def _can_merge(first: Encoder, other: Encoder) -> bool:
    if isinstance(first, CategoricalEncoder) != isinstance(other, CategoricalEncoder):
        return False
    if first.expected_type != other.expected_type:
        return False
    return isinstance(first, CategoricalEncoder | NumericEncoder) or first == other


def _describe_type(encoder: Encoder) -> str:
    if isinstance(encoder, CategoricalEncoder):
        return f"categories of {encoder.expected_type}"
    return f"dates in {zone}" if (zone := getattr(encoder, "zone", None)) else encoder.expected_type


def format_formulas(schema: Schema) -> list[str]:
    """Return the expression of each derived feature of `schema`."""
    names = schema.names or [f"x{i}" for i in range(len(schema.encoders))]
    return [
        format_formula(derived, [str(names[i]) for i in derived.columns])
        for derived in schema.derived
    ]
