"""Assign the label lists in LightGBM's `pandas_categorical` to columns.

The model stores one list per pandas categorical column, in column order, without column indices.
By default those columns are the categorical features, but an ordered categorical is a numerical
feature, and `categorical_feature` may name integer columns or omit categorical ones.
"""

from dataclasses import dataclass
from typing import Any

ColumnLabels = dict[int, list[Any]]


@dataclass(frozen=True)
class PandasCategories:
    label_lists: list[list[Any]]
    categorical_columns: set[int]
    code_ranges: dict[int, range]
    """The range of training values of each column whose bounds are non-negative integers."""

    def assign_labels(self, user_labels: ColumnLabels) -> ColumnLabels | None:
        """Return the labels by column index, or None if the assignment is ambiguous.

        `user_labels` takes precedence, and may also label columns that were trained as integers.
        """
        if not self.label_lists:
            return user_labels
        user_columns = set(user_labels)
        matched = {column for column in user_columns if user_labels[column] in self.label_lists}
        inferred = self.categorical_columns - user_columns
        for columns in (matched | inferred, matched, user_columns | inferred, user_columns):
            if len(columns) == len(self.label_lists):
                assignment = dict(zip(sorted(columns), self.label_lists, strict=True))
                if all(self._is_reliable(*item, user_labels) for item in assignment.items()):
                    return assignment | user_labels
        return None

    def _is_reliable(self, column: int, labels: list[Any], user_labels: ColumnLabels) -> bool:
        if column in user_labels:
            return len(user_labels[column]) >= len(labels)
        codes = self.code_ranges.get(column, range(0))
        if codes.stop > len(labels):
            return False
        # Text labels on an integer column raise TypeError in `predict`, and labels that equal
        # their codes have no effect. Other numeric labels would silently change predictions.
        if labels == list(range(len(labels))) or any(isinstance(label, str) for label in labels):
            return True
        return not any(
            other_codes.stop <= len(labels) and len(other_codes) >= len(codes)
            for other, other_codes in self.code_ranges.items()
            if other not in self.categorical_columns and other not in user_labels
        )
