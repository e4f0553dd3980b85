"""Features computed from several columns. The automatic fit adds those that reduce the loss."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from briskboost.data.matrix import Feature
from briskboost.utils.dtypes import Array, Floats, Integers

_DAMPING = 0.05

_OPERATIONS = {"+": operator.add, "*": operator.mul, "/": operator.truediv}


@dataclass(frozen=True)
class ArithmeticFeature:
    """`first + factor * second`, or the same with `*` or `/`, of two numeric columns.

    Each step is rounded to float64. A result that is not finite counts as missing.
    """

    columns: list[int]
    operation: str
    factor: float = 1.0
    min_second: float | None = None
    """A lower bound on `factor * second`, which keeps a ratio on one side of its pole."""
    medians: list[float] | None = None
    """The medians of the two columns: the baseline of their Shapley values."""
    first_importance: float = 0.5
    """The first column's fraction of the feature's importance."""

    def __post_init__(self) -> None:
        if len(self.columns) != 2 or self.operation not in _OPERATIONS:
            raise ValueError(
                "an arithmetic feature needs two columns and the operation +, * or /, "
                f"got {self.columns!r} and {self.operation!r}"
            )
        if not (isinstance(self.factor, float) and math.isfinite(self.factor)):
            raise ValueError(f"factor must be a finite float, got {self.factor!r}")
        if not (self.min_second is None or self.min_second >= 0):
            raise ValueError(f"min_second must not be negative, got {self.min_second!r}")
        if self.medians is not None and np.isfinite(self.medians).tolist() != [True, True]:
            raise ValueError(f"medians must be two finite numbers, got {self.medians!r}")
        if not 0 <= self.first_importance <= 1:
            raise ValueError(f"first_importance must be in [0, 1], got {self.first_importance!r}")

    @property
    def n_features(self) -> int:
        return 1

    def _apply_operation(self, first: Any, second: Any, maximum: Any = np.maximum) -> Any:
        second = self.factor * second
        if self.min_second is not None:
            second = maximum(second, self.min_second)
        return _OPERATIONS[self.operation](first, second)

    def compute_first_fraction(self, first: Floats, second: Floats) -> Floats:
        """Return the first column's fraction of the feature's contribution in each row.

        It is that column's Shapley value in the formula, over both columns' total. Where those
        nearly cancel, it tends to the ratio of their magnitudes instead of diverging.
        """
        if self.medians is None:
            return np.full(len(first), 0.5)
        with np.errstate(all="ignore"):
            both, neither = (
                self._apply_operation(first, second),
                self._apply_operation(*np.array(self.medians)),
            )
            only_first = self._apply_operation(first, self.medians[1])
            only_second = self._apply_operation(self.medians[0], second)
            first_value = (only_first - neither + both - only_second) / 2
            second_value = both - neither - first_value
            magnitude = np.abs(first_value) + np.abs(second_value)
            value, total = first_value / magnitude, (both - neither) / magnitude
            fraction = (value * total + _DAMPING * np.abs(value)) / (total * total + _DAMPING)
        # A missing or infinite operand alone makes the feature missing.
        fallback = np.where(np.isfinite(second), 1.0, 0.0)
        fallback[np.isfinite(first) == np.isfinite(second)] = self.first_importance
        return np.where(np.isfinite(fraction), fraction, fallback)

    def compute_scalar(self, first: float, second: float) -> float:
        """Return the feature for one row, ten times as fast as NumPy would."""
        try:
            result = self._apply_operation(float(first), float(second), max)
        except ZeroDivisionError:
            return math.nan
        return result if math.isfinite(result) else math.nan

    def make_features(self, operands: list[Feature]) -> list[Feature]:
        def compute_feature(rows: slice | Integers) -> Array:
            first, second = (np.asarray(operand(rows), np.float64) for operand in operands)
            with np.errstate(all="ignore"):
                values = self._apply_operation(first, second)
            values[np.isinf(values)] = np.nan
            return values

        return [compute_feature]


@dataclass(frozen=True)
class CrossFeature:
    """The target statistics of the Cartesian product of several categorical columns."""

    columns: list[int]
    keys: Integers = field(repr=False)
    """The category combinations seen in training, sorted. See `combine_codes`."""
    statistics: Array = field(repr=False)
    """Shape (n_statistics, n_keys + 1). The last entry is for unseen combinations."""

    def __post_init__(self) -> None:
        keys, statistics = self.keys, self.statistics
        if keys.dtype != np.int64 or keys.ndim != 1 or (keys[1:] <= keys[:-1]).any():
            raise ValueError("keys must be a strictly increasing 1-D array of int64")
        if statistics.dtype != np.float32 or statistics.shape[1:] != (len(keys) + 1,):
            raise ValueError("statistics must be float32 of shape (n_statistics, len(keys) + 1)")

    @classmethod
    def from_columns(cls, columns: list[int], keys: Integers | None = None) -> "CrossFeature":
        """Return a cross feature that has no statistics yet."""
        keys = np.empty(0, np.int64) if keys is None else keys
        return cls(columns, keys, np.empty((0, len(keys) + 1), np.float32))

    @property
    def n_features(self) -> int:
        return len(self.statistics)

    def lookup_codes(self, keys: Integers) -> Integers:
        """Return the index of each key in `self.keys`, or `len(self.keys)` if it is unseen."""
        indices = np.searchsorted(self.keys, keys)
        is_seen = np.append(self.keys, -1)[indices] == keys
        return np.where(is_seen, indices, len(self.keys))


DerivedFeature = ArithmeticFeature | CrossFeature


def combine_codes(codes: list[Integers], n_codes: list[int]) -> Integers:
    """Return each row's `codes` as one mixed-radix integer, most significant first."""
    return np.asarray(np.ravel_multi_index(codes, n_codes), np.int64)


def format_formula(feature: DerivedFeature, names: Sequence[str]) -> str:
    """Return `feature` as an expression in `names`, the names of its input columns."""
    if isinstance(feature, CrossFeature):
        return " & ".join(names)
    (first, second), sign, factor = names, feature.operation, feature.factor
    if sign == "+" and factor < 0:
        sign, factor = "-", -factor
    operand = second if factor == 1 else f"({factor:g} * {second})"
    return f"{first} {sign} {operand}"
