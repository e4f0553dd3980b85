"""Text labels for columns, outputs, numbers, dates and durations."""

from typing import Any

import numpy as np

from briskboost import losses
from briskboost.data import dates
from briskboost.data.columns import CategoricalColumn, Column, DatetimeColumn, DurationColumn
from briskboost.features.schema import Schema
from briskboost.model.model import Model
from briskboost.plot.axes import normalize_index

MISSING_LABEL = "missing"


def truncate_text(text: Any, max_length: int = 32) -> str:
    """Return `text` on one line, truncated in the middle, as names often differ at their ends."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    return line if len(line) <= max_length else f"{line[: max_length - 11]}…{line[-10:]}"


def format_column_name(schema: Schema, column: int) -> str:
    name = schema.names[column] if schema.names else column
    return truncate_text(name) if isinstance(name, str) else f"column {name}"


def find_column(schema: Schema, column: str | int) -> int:
    """Return the index of `column`, which is a name or else a position."""
    if schema.names and column in schema.names:
        return schema.names.index(column)
    if isinstance(column, str):
        raise ValueError(f"The model has no column named {column!r}.")
    return normalize_index(column, len(schema.encoders), "column")


def format_number(value: float, digits: int = 4, sign: str = "-") -> str:
    if 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:{sign}.0f}" if abs(value) < 1e4 else f"{value:{sign},.0f}"
    return f"{value:{sign}.{digits}g}"


def format_datetime(seconds: float, zone: str | None) -> str:
    if zone is not None and abs(seconds) < 6e10:  # Within the years that `datetime` can hold.
        offset = dates.to_local_time(seconds, dates.find_zone(zone)).utcoffset()
        seconds += offset.total_seconds() if offset else 0
    text = str(np.datetime64(int(seconds // 1), "s"))
    return text.removesuffix("T00:00:00").removesuffix(":00").replace("T", " ")


def choose_time_unit(seconds: float) -> tuple[str, int]:
    """Return the name and the length in seconds of a suitable unit for a duration."""
    units = ("days", 86_400), ("hours", 3600), ("minutes", 60)
    return next((unit for unit in units if abs(seconds) >= 2 * unit[1]), ("seconds", 1))


def format_duration(seconds: float) -> str:
    name, unit_seconds = choose_time_unit(seconds)
    return f"{format_number(seconds / unit_seconds)} {name}"


def format_value(column: Column, row: int) -> str:
    if column.is_null()[row]:
        return MISSING_LABEL
    if isinstance(column, CategoricalColumn):
        return truncate_text(column.categories[column.codes[row]], 24)
    if isinstance(column, DatetimeColumn | DurationColumn):
        seconds = dates.to_seconds(column.values[row : row + 1]).item()
        return (
            format_datetime(seconds, column.zone)
            if isinstance(column, DatetimeColumn)
            else format_duration(seconds)
        )
    value = column.values[row].item()
    return format_number(value) if isinstance(value, float) else str(value)


def get_output_names(model: Model) -> list[str]:
    """Return a description of each raw prediction."""
    loss, n_outputs = model.loss, model.loss.n_outputs
    classes = [truncate_text(label) for label in model.classes]
    if model.is_multilabel:
        return [f"log-odds of label {i}" for i in range(n_outputs)]
    if classes and n_outputs > 1:
        return [f"score of class {label}" for label in classes]
    if classes:
        return [f"{'log-odds' if loss.link == 'logit' else 'score'} of class {classes[-1]}"]
    if isinstance(loss, losses.Gaussian):
        return ["mean", "log of the standard deviation"]
    if isinstance(loss, losses.Quantile):
        return [f"quantile {quantile:g}" for quantile in np.ravel(loss.levels)]
    link_names = {"identity": "prediction", "log": "log of the prediction", "logit": "log-odds"}
    name = link_names.get(loss.link, "raw score")
    return [name] if n_outputs == 1 else [f"{name}, output {i}" for i in range(n_outputs)]
