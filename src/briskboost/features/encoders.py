"""Encoders, which convert typed columns to features. A model stores one per column."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from briskboost.data import dates, integers
from briskboost.data.columns import (
    CategoricalColumn,
    CategoryLabel,
    Column,
    DatetimeColumn,
    DurationColumn,
    NumericColumn,
)
from briskboost.data.matrix import Feature, IdentityFeature
from briskboost.utils.dtypes import Array, Integers

MAX_CATEGORIES = 254
MAX_SMALL_CATEGORIES = 32
"""With more categories than this, the best subset overfits unless the search is regularized."""


def get_field_values(record: Any) -> dict[str, Any]:
    """Return a dataclass's fields for pickling, without its larger cached properties."""
    return {
        record_field.name: getattr(record, record_field.name) for record_field in fields(record)
    }


class Encoder(ABC):
    """Base class of encoders. Fields may come from a file, so constructors validate them."""

    __getstate__ = get_field_values

    @property
    def n_categories(self) -> list[int]:
        """The number of categories of each feature, or 0 for a numeric feature."""
        return [0]

    @property
    def needs_statistics(self) -> bool:
        return False

    @functools.cached_property
    def expected_type(self) -> str:
        """The `value_type` that an input column must have."""
        return self.make_null_column(0).value_type

    @abstractmethod
    def make_null_column(self, n_rows: int) -> Column:
        """Return a column of `n_rows` nulls, of the type that this encoder accepts."""

    @abstractmethod
    def make_features(self, column: Any) -> list[Feature]:
        """Return the lazily computed features of `column`."""


@dataclass(frozen=True)
class NumericEncoder(Encoder):
    """Encodes a numeric column as one feature."""

    origin: float = 0.0
    """Subtracted from integers that are too large for float64 to distinguish."""

    def __post_init__(self) -> None:
        if not (isinstance(self.origin, float) and np.isfinite(self.origin)):
            raise ValueError(f"origin must be a finite float, got {self.origin!r}")

    def make_null_column(self, n_rows: int) -> Column:
        return NumericColumn(np.full(n_rows, np.nan))

    def make_features(self, column: NumericColumn | CategoricalColumn) -> list[Feature]:
        numbers = column.to_numeric() if isinstance(column, CategoricalColumn) else column
        if self == IDENTITY_ENCODER and numbers.null_mask is None:
            return [IdentityFeature(numbers.values)]

        def compute_feature(rows: slice | Integers) -> Array:
            values = self.transform(numbers.values[rows])
            if numbers.null_mask is None:
                return values
            return np.where(numbers.null_mask[rows], np.nan, values)

        return [compute_feature]

    def transform(self, values: Array) -> Array:
        return integers.subtract_origin(values, self.origin) if self.origin else values


@dataclass(frozen=True)
class PiecewiseNumericEncoder(NumericEncoder):
    """Integers in several distant clusters, which no single `origin` keeps distinct."""

    segment_starts: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        starts = self.segment_starts
        if self.origin != 0.0 or set(map(type, starts)) != {float} or not np.isfinite(starts).all():
            raise ValueError("segment_starts must be finite floats, and origin must be 0")

    def transform(self, values: Array) -> Array:
        return integers.map_piecewise(values, self.segment_starts)


IDENTITY_ENCODER = NumericEncoder()
"""The encoder whose feature is the column, unchanged."""


@dataclass(frozen=True)
class DurationEncoder(Encoder):
    """Encodes a duration as seconds."""

    def make_null_column(self, n_rows: int) -> Column:
        return DurationColumn(np.full(n_rows, "NaT", "m8[s]"))

    def make_features(self, column: DurationColumn) -> list[Feature]:
        return [lambda rows: dates.to_seconds(column.values[rows])]


@dataclass(frozen=True)
class DatetimeEncoder(Encoder):
    """Encodes a datetime as epoch seconds, month, day of the month, weekday and hour."""

    zone: str | None

    def __post_init__(self) -> None:
        if self.zone is not None:
            dates.find_zone(self.zone)

    @property
    def n_categories(self) -> list[int]:
        return [0] * 5

    def make_null_column(self, n_rows: int) -> Column:
        return DatetimeColumn(np.full(n_rows, "NaT", "M8[s]"), self.zone)

    def make_features(self, column: DatetimeColumn) -> list[Feature]:
        parts = dates.compute_calendar_parts(column.values, self.zone)
        calendar_features = [part.__getitem__ for part in parts]
        return [lambda rows: dates.to_seconds(column.values[rows]), *calendar_features]


@dataclass(frozen=True)
class CategoricalEncoder(Encoder):
    """Encodes a categorical column.

    Its features are the category's code if `has_native_splits`, then its `statistics`, then its
    `frequent_codes`. The code `len(categories)` is for unseen categories, and the next for null.
    """

    categories: list[CategoryLabel]
    """Sorted, so that codes depend on neither the container nor the order of the rows."""
    has_native_splits: bool
    """Whether trees split on subsets of the codes."""
    statistics: Array = field(repr=False)
    """Shape (n_statistics, n_codes)."""
    frequent_codes: Array | None = field(default=None, repr=False)
    """Shape (n_features, n_codes - 1), uint8: codes for native splits on a large column's frequent
    categories. In each feature, all other categories share the unseen category's code.
    """
    label_type: str | None = None
    """The column's `value_type`, "text" or "numbers", if `categories` may omit training labels."""

    def __post_init__(self) -> None:
        label_types = set(map(type, self.categories))
        if not (
            isinstance(self.categories, list)
            and (label_types <= {int, float} or label_types == {str})
        ):
            raise ValueError("categories must be a list of only strings or only numbers")
        if not isinstance(self.has_native_splits, bool):
            raise ValueError(f"has_native_splits must be a bool, got {self.has_native_splits!r}")
        if self.has_native_splits and len(self.categories) > MAX_CATEGORIES:
            raise ValueError(
                f"native splits support {MAX_CATEGORIES} categories, got {len(self.categories)}"
            )
        if self.statistics.dtype != np.float32 or self.statistics.shape[1:] != (self.n_codes,):
            raise ValueError(f"statistics must be float32 of shape (n_statistics, {self.n_codes})")
        if (codes := self.frequent_codes) is not None and not (
            codes.dtype == np.uint8
            and codes.shape[1:] == (self.n_codes - 1,)
            and ((codes <= codes[:, -1:]) & (codes[:, -1:] <= MAX_CATEGORIES)).all()
        ):
            raise ValueError(
                f"frequent_codes must hold a uint8 up to {MAX_CATEGORIES} for each category"
            )
        if self.label_type not in (None, "text", "numbers"):
            raise ValueError(f"label_type must be 'text' or 'numbers', got {self.label_type!r}")

    @functools.cached_property
    def expected_type(self) -> str:
        return self.label_type or self.make_null_column(0).value_type

    @property
    def n_codes(self) -> int:
        return len(self.categories) + 2

    @property
    def n_categories(self) -> list[int]:
        native = [len(self.categories)] if self.has_native_splits else []
        frequent = [] if self.frequent_codes is None else self.frequent_codes[:, -1].tolist()
        return native + [0] * len(self.statistics) + frequent

    @functools.cached_property
    def feature_table(self) -> Array:
        """Shape (n_features, n_codes). A categorical feature is NaN for null."""
        table = np.full((len(self.n_categories), self.n_codes), np.nan, np.float32)
        statistics_start = int(self.has_native_splits)
        frequent_start = statistics_start + len(self.statistics)
        table[statistics_start:frequent_start] = self.statistics
        if self.has_native_splits:
            table[0, :-1] = np.arange(self.n_codes - 1)
        if self.frequent_codes is not None:
            table[frequent_start:, :-1] = self.frequent_codes
        return table

    def select_categories(self, is_selected: Array) -> "CategoricalEncoder":
        """Return an encoder with the same features, to which the other categories are unseen."""
        code_mask = np.append(is_selected, [True, True])
        return replace(
            self,
            categories=list(itertools.compress(self.categories, is_selected.tolist())),
            statistics=self.statistics[:, code_mask],
            frequent_codes=None
            if self.frequent_codes is None
            else self.frequent_codes[:, code_mask[:-1]],
            label_type=self.expected_type if self.categories else self.label_type,
        )

    def make_null_column(self, n_rows: int) -> Column:
        return CategoricalColumn(np.full(n_rows, -1), self.categories[:1])

    @property
    def needs_statistics(self) -> bool:
        return not self.has_native_splits

    @functools.cached_property
    def label_to_code(self) -> dict[CategoryLabel, int]:
        return dict(zip(self.categories, itertools.count()))

    def map_codes(
        self, column: NumericColumn | CategoricalColumn
    ) -> tuple[CategoricalColumn, Integers]:
        """Return `column` as categorical, and an array that maps its codes to the encoder's."""
        labels = column.to_categorical() if isinstance(column, NumericColumn) else column
        unseen_code = len(self.categories)
        code_map = map(
            self.label_to_code.get,
            labels.match_categories(self.label_to_code),
            itertools.repeat(unseen_code),
        )
        return labels, np.array(
            [*code_map, unseen_code + 1]
        )  # The null code, -1, indexes the last.

    def compute_codes(self, column: NumericColumn | CategoricalColumn) -> Integers:
        labels, code_map = self.map_codes(column)
        return code_map[labels.codes]

    def make_features(self, column: NumericColumn | CategoricalColumn) -> list[Feature]:
        labels, code_map = self.map_codes(column)
        tables = self.feature_table[:, code_map]
        return [functools.partial(lookup_values, table, labels.codes) for table in tables]


@dataclass(frozen=True)
class OrderedCategoricalEncoder(CategoricalEncoder):
    """For a monotonic constraint: the only statistic is the rank, or NaN if unseen."""

    @property
    def needs_statistics(self) -> bool:
        return False


def lookup_values(table: Array, codes: Array, rows: slice | Integers) -> Array:
    return table.take(codes[rows])


def fit_encoder(column: Column, rows: slice | Integers, categorical: bool) -> Encoder:
    """Return an encoder fitted to `rows` of `column`, without target statistics."""
    if isinstance(column, DatetimeColumn):
        return DatetimeEncoder(column.zone)
    if isinstance(column, DurationColumn):
        return DurationEncoder()
    if isinstance(column, NumericColumn) and not categorical:
        return fit_numeric_encoder([integers.sample_integers(column, rows)])
    labels = column.to_categorical() if isinstance(column, NumericColumn) else column
    is_used = np.zeros(len(labels.categories) + 1, bool)
    is_used[labels.codes[rows]] = True
    return make_categorical_encoder(itertools.compress(labels.categories, is_used.tolist()))


def make_categorical_encoder(labels: Iterable[CategoryLabel]) -> CategoricalEncoder:
    """Return an encoder of these labels that has no statistics yet."""
    categories = sorted(dict.fromkeys(labels))
    no_statistics = np.empty((0, len(categories) + 2), np.float32)
    return CategoricalEncoder(categories, len(categories) <= MAX_SMALL_CATEGORIES, no_statistics)


def fit_numeric_encoder(integer_samples: list[Array]) -> NumericEncoder:
    origin, segment_starts = integers.choose_mapping(integer_samples)
    if segment_starts:
        return PiecewiseNumericEncoder(0.0, segment_starts)
    return NumericEncoder(origin) if origin else IDENTITY_ENCODER
