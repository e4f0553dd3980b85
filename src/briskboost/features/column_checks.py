"""Check that a table's columns match a fitted schema."""

import warnings
from typing import Any

from briskboost.features.schema import AnyTable, Schema


def check_columns(table: AnyTable, schema: Schema, estimator_name: str) -> None:
    """Check `table` against `schema`. Unless both have names, columns are matched by position."""
    if table.names is None or schema.names is None:
        if table.shape[1] != len(schema.encoders):
            raise ValueError(
                f"X has {table.shape[1]} features, but {estimator_name} is expecting "
                f"{len(schema.encoders)} features as input."
            )
        # The wording is scikit-learn's, which users may already filter.
        if has_string_names(schema.names):
            message = "X does not have valid feature names, but {} was fitted with feature names"
            warnings.warn(message.format(estimator_name), stacklevel=2)
        elif has_string_names(table.names):
            message = "X has feature names, but {} was fitted without feature names"
            warnings.warn(message.format(estimator_name), stacklevel=2)
    schema.check_unseen(table)


def has_string_names(names: list[Any] | None) -> bool:
    return names is not None and all(isinstance(name, str) for name in names)
