"""Encode a table as the library that trained an imported model would."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse

from briskboost.data.columns import CategoricalColumn, Column, NumericColumn
from briskboost.data.matrix import Feature
from briskboost.data.table import Table
from briskboost.features.encoders import (
    IDENTITY_ENCODER,
    MAX_CATEGORIES,
    CategoricalEncoder,
    Encoder,
)
from briskboost.features.schema import Schema
from briskboost.utils.dtypes import Array, Floats, Integers

MAX_GROUPS = MAX_CATEGORIES
_LIBRARIES = "XGBoost", "LightGBM", "scikit-learn"


def format_column_name(label: Any, library: str) -> str:
    """Return the feature name that `library` saves for a dataframe's column label."""
    if library == "XGBoost" and isinstance(label, tuple):  # A label of a MultiIndex.
        return " ".join(map(str, label))
    return str(label).replace(" ", "_") if library == "LightGBM" else str(label)


@dataclass(frozen=True)
class MissingRangeEncoder(Encoder):
    """A numeric encoder for which values in [lower_bound, upper_bound] are missing."""

    lower_bound: float
    upper_bound: float

    def __post_init__(self) -> None:
        if not (
            isinstance(self.lower_bound, float) and self.lower_bound <= float(self.upper_bound)
        ):
            raise ValueError(
                "lower_bound must be a float of at most upper_bound, "
                f"got {self.lower_bound!r} and {self.upper_bound!r}"
            )

    def make_null_column(self, n_rows: int) -> Column:
        return IDENTITY_ENCODER.make_null_column(n_rows)

    def make_features(self, column: NumericColumn | CategoricalColumn) -> list[Feature]:
        (read_values,) = IDENTITY_ENCODER.make_features(column)

        def compute_feature(rows: slice | Integers) -> Array:
            values = np.asarray(read_values(rows), np.float64)
            return np.where(
                (values >= self.lower_bound) & (values <= self.upper_bound), np.nan, values
            )

        return [compute_feature]


@dataclass(frozen=True)
class GroupedCategoricalEncoder(CategoricalEncoder):
    """Encodes a column with native splits and more categories than a bitset holds.

    Each row of `statistics` maps the categories to group indices, and trees split on subsets of
    groups.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        has_valid_groups = np.isin(self.statistics[:, :-1], np.arange(MAX_GROUPS)).all()
        if self.has_native_splits or not (
            has_valid_groups and np.isnan(self.statistics[:, -1]).all()
        ):
            raise ValueError(
                f"statistics must be group indices below {MAX_GROUPS}, and NaN for null"
            )

    @property
    def n_categories(self) -> list[int]:
        return [MAX_GROUPS] * len(self.statistics)


@dataclass(frozen=True)
class ImportedSchema(Schema):
    """The schema of a model that was trained by `library`."""

    library: str = "scikit-learn"
    coded_columns: list[int] = field(default_factory=list)
    """The categorical columns for which the model has only integer codes, and no labels."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.library not in _LIBRARIES:
            raise ValueError(f"library must be one of {_LIBRARIES}, got {self.library!r}")
        if not all(
            type(i) is int and isinstance(self.encoders[i], CategoricalEncoder)
            for i in self.coded_columns
        ):
            raise ValueError(
                f"coded_columns must be categorical columns, got {self.coded_columns!r}"
            )
        others = (encoder for encoder in self.encoders if encoder != IDENTITY_ENCODER)
        if self.derived or not all(
            isinstance(encoder, MissingRangeEncoder | CategoricalEncoder) for encoder in others
        ):
            raise ValueError("an imported model can have only numeric and categorical features")

    @property
    def needs_statistics(self) -> bool:
        return True

    def transform(self, table: Any) -> Any:
        is_sparse = scipy.sparse.issparse(table.matrix)
        if self.is_identity and not (is_sparse and self.library == "XGBoost"):
            return super().transform(table)
        if is_sparse or (isinstance(table.matrix, np.ndarray) and self.missing_ranges is not None):
            return ImportedFeatureMatrix(table.matrix, self)
        return super().transform(table)

    @functools.cached_property
    def missing_ranges(self) -> Floats | None:
        """Each column's missing range, shape (2, n_columns). None if any is categorical."""
        if self._labeled_columns or self.coded_columns:
            return None
        ranges = [
            (encoder.lower_bound, encoder.upper_bound)
            if isinstance(encoder, MissingRangeEncoder)
            else (np.nan, np.nan)
            for encoder in self.encoders
        ]
        return np.array(ranges).T.copy()

    def locate_columns(self, table: Table) -> Sequence[int]:
        if self.names is None or table.names is None or self.names == table.names:
            return range(len(self.encoders))
        names = (format_column_name(label, self.library) for label in table.column_labels)
        name_to_index = {name: i for i, name in enumerate(names)}
        if len(name_to_index) == len(table.names) and name_to_index.keys() >= set(self.names):
            return [name_to_index[str(name)] for name in self.names]
        return super().locate_columns(table)

    @functools.cached_property
    def _labeled_columns(self) -> set[int]:
        categories = {
            i for i, encoder in enumerate(self.encoders) if isinstance(encoder, CategoricalEncoder)
        }
        return categories - set(self.coded_columns)

    def read_columns(self, table: Table) -> list[Any]:
        """Also reject labels in place of codes, and the reverse, for XGBoost and LightGBM."""
        columns = super().read_columns(table)
        if self.library == "scikit-learn":
            return columns
        for i, (table_index, column) in enumerate(
            zip(self.locate_columns(table), columns, strict=True)
        ):
            if message := self._find_column_error(i, column, is_array=table.names is None):
                raise TypeError(f"{table.describe_column(table_index)} {message}")
        if self.library == "LightGBM" and table.names is None:
            return [_cast_integers_to_float32(column) for column in columns]
        return columns

    def _find_column_error(
        self, index: int, column: NumericColumn | CategoricalColumn, is_array: bool
    ) -> str:
        """Return why `column` is invalid as input column `index`, or "" if it is valid."""
        if index in self._labeled_columns:
            if is_array and isinstance(column, NumericColumn) and not column.is_null().all():
                return (
                    f"was a category with labels, and in an array {self.library} would read codes. "
                    "Pass the labels in a dataframe."
                )
        elif isinstance(column, CategoricalColumn) and not column.is_null().all():
            return (
                f"is a category, and the model from {self.library} has no labels for it. "
                "Pass numbers, or import it with categories={column: labels}."
            )
        elif (
            index in self.coded_columns
            and isinstance(column, NumericColumn)
            and column.values.dtype.kind == "f"
        ):
            fractional = column.values[column.values > np.floor(column.values)]
            if len(fractional):
                return f"holds category codes, but {fractional[0]} is not a whole number."
        return ""


def _cast_integers_to_float32(
    column: NumericColumn | CategoricalColumn,
) -> NumericColumn | CategoricalColumn:
    if isinstance(column, NumericColumn) and column.values.dtype.kind in "iu":
        return NumericColumn(column.values.astype(np.float32), column.null_mask)
    return column


@dataclass(frozen=True)
class ImportedFeatureMatrix:
    """The features of a dense or sparse float matrix, computed in dense blocks."""

    matrix: Any
    schema: ImportedSchema
    feature_indices: slice | Integers = field(default_factory=lambda: slice(None))
    """The schema's features to compute. Trees may use only a few columns of a wide matrix."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.schema.n_categories[self.feature_indices])

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, key: tuple[slice | Integers, slice]) -> Floats:
        (rows, columns), schema = key, self.schema
        if schema.missing_ranges is None:
            block = schema.transform(Table(self._densify(self.matrix[rows])))[:, :]
            return block[:, self.feature_indices][:, columns]
        block = self._densify(self.matrix[rows][:, self.feature_indices])
        if not schema.is_identity:
            lower_bound, upper_bound = schema.missing_ranges[:, self.feature_indices]
            block = np.where((block >= lower_bound) & (block <= upper_bound), np.nan, block)
        return block[:, columns]

    def _densify(self, block: Any) -> Array:
        if not scipy.sparse.issparse(block):
            return block
        stored = block.tocoo()
        fill_value = np.nan if self.schema.library == "XGBoost" else 0.0
        dense = np.full(stored.shape, fill_value, stored.dtype)
        dense[stored.row, stored.col] = stored.data
        return dense
