"""Export a schema to ONNX: one input per column, and the nodes that compute the features."""

import bisect
import datetime
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from briskboost.data.columns import NumericColumn
from briskboost.data.dates import find_zone
from briskboost.data.integers import COARSE_STEP, MAX_EXACT_INTEGER, SEGMENT_WIDTH
from briskboost.features.derived import ArithmeticFeature, CrossFeature
from briskboost.features.encoders import (
    IDENTITY_ENCODER,
    CategoricalEncoder,
    DatetimeEncoder,
    DurationEncoder,
    Encoder,
    NumericEncoder,
    PiecewiseNumericEncoder,
)
from briskboost.features.imported import ImportedSchema, MissingRangeEncoder
from briskboost.features.schema import Schema
from briskboost.interop.onnx.graph import OnnxGraphBuilder, OnnxTensor
from briskboost.interop.onnx.trees import (
    CODE_OFFSET,
    NULL_CODE,
    add_step_function,
    add_tree_ensemble,
)
from briskboost.model.ensemble import Ensemble
from briskboost.utils.dtypes import Array, Floats

_SECONDS_PER_DAY = 86_400.0
_DAYS_IN_ERA = 146_097.0  # The Gregorian calendar repeats every 400 years.
_SECONDS_PER_ERA = _DAYS_IN_ERA * _SECONDS_PER_DAY
_MARCH_OF_YEAR_0 = -719_468.0
# No UTC offset changed before 1800. From 2100, time zones follow yearly rules, which repeat with
# the calendar. Both values are days since the Unix epoch.
_FIRST_DAY, _FIRST_REGULAR_DAY = -62_091, 47_482

_NULL_INTEGER = -(2**63)
_NULL_STRINGS = "", "None", "nan", "<NA>"
"""ONNX has no null string, and ONNX Runtime converts Python's null values to these strings."""


def add_calendar_features(seconds: OnnxTensor, zone: str | None) -> list[OnnxTensor]:
    """Return the month, day of the month, weekday and hour, as `briskboost.data.dates` does.

    `seconds` is Unix time. The arithmetic is exact in float64, and propagates NaN.
    """
    local_seconds = seconds.apply("Floor")
    if zone is not None:
        regular_seconds = local_seconds - _FIRST_REGULAR_DAY * _SECONDS_PER_DAY
        n_eras = (regular_seconds // _SECONDS_PER_ERA).apply("Max", 0.0)
        wrapped_seconds = local_seconds - n_eras * _SECONDS_PER_ERA
        local_seconds += add_step_function(wrapped_seconds, *_find_offset_transitions(zone))
    days = local_seconds // _SECONDS_PER_DAY
    # If years start in March, a leap day is the last day of its year and of each longer cycle.
    day_of_era = (days - _MARCH_OF_YEAR_0) % _DAYS_IN_ERA
    day_of_century = (day_of_era * 4.0 + 3.0) % _DAYS_IN_ERA // 4.0
    day_of_year = (day_of_century * 4.0 + 3.0) % 1461.0 // 4.0
    scaled_day = day_of_year * 5.0 + 2.0  # Five months have 153 days.
    return [
        (scaled_day // 153.0 + 2.0) % 12.0 + 1.0,
        scaled_day % 153.0 // 5.0 + 1.0,
        (days + 3.0) % 7.0,
        (local_seconds % _SECONDS_PER_DAY / 3600.0).cast(np.float32).cast(np.float64),
    ]


@functools.cache
def _find_offset_transitions(zone_name: str) -> tuple[Floats, Floats]:
    """Return the last second before each UTC offset transition, and the offset of each interval."""
    zone, day_seconds = find_zone(zone_name), int(_SECONDS_PER_DAY)
    epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)

    def get_utc_offset(second: int) -> float:
        local = (epoch + datetime.timedelta(seconds=second)).astimezone(zone)
        return (local.utcoffset() or datetime.timedelta()).total_seconds()

    transitions, offsets = [], [get_utc_offset(_FIRST_DAY * day_seconds)]
    stop_day = int(_FIRST_REGULAR_DAY + _DAYS_IN_ERA)
    for start in range(_FIRST_DAY * day_seconds, stop_day * day_seconds, day_seconds):
        if (next_offset := get_utc_offset(start + day_seconds)) != offsets[-1]:
            seconds = range(start, start + day_seconds)
            index = bisect.bisect(seconds, False, key=lambda s: get_utc_offset(s) == next_offset)
            transitions.append(start + index - 1)
            offsets.append(next_offset)
    return np.array(transitions, np.float64), np.array(offsets)


class OnnxFeatureBuilder:
    """Adds a schema's inputs and features to a graph.

    Each column is a tensor of shape (n_rows, 1), created on first use.
    """

    def __init__(self, graph: OnnxGraphBuilder, schema: Schema) -> None:
        self._graph, self._schema, self._transformers = graph, schema, schema.transformers
        self._dtypes = [_select_input_dtype(encoder) for encoder in schema.encoders]
        self._get_column = functools.cache(self._read_column)
        self._get_codes = functools.cache(self._encode_categories)
        self._matrix: OnnxTensor | None = None
        if schema.names is None and set(self._dtypes) == {np.float64}:
            self._matrix = graph.add_input("X", np.float64, len(self._dtypes))
        else:
            names = schema.names or [f"x{i}" for i in range(len(self._dtypes))]
            self._inputs = list(map(graph.add_input, map(str, names), self._dtypes))

    def add_raw_predictions(self, ensemble: Ensemble) -> OnnxTensor:
        """Add the features, the trees and the input checks, and return the raw predictions."""
        schema = self._schema
        if self._matrix is not None and schema.is_identity:
            raw_predictions = add_tree_ensemble(self._matrix, ensemble, schema.n_categories)
        else:
            transformer_indices, nodes = schema.transformer_indices, ensemble.nodes.copy()
            used_transformers = np.unique(transformer_indices[np.append(nodes["feature"], 0)])
            used_features = np.flatnonzero(np.isin(transformer_indices, used_transformers))
            nodes["feature"] = used_features.searchsorted(nodes["feature"])
            blocks = [
                block for index in used_transformers.tolist() for block in self._add_features(index)
            ]
            features = self._graph.concatenate_columns(blocks)
            raw_predictions = add_tree_ensemble(
                features, replace(ensemble, nodes=nodes), schema.n_categories[used_features]
            )
        for i in range(len(schema.encoders)):
            for is_invalid, message in self._add_input_checks(i):
                # ONNX has no assert operator, but an out-of-range Gather index fails the run.
                name = f"Column {schema.names[i] if schema.names else i!r} has {message}"
                raw_predictions += self._graph.add_node(
                    "Gather", [0.0], is_invalid.cast(np.int64), name=name
                )
        return raw_predictions

    def _read_column(self, column_index: int) -> OnnxTensor:
        if self._matrix is None:
            return self._inputs[column_index].apply("Unsqueeze", [1])
        return self._matrix.select_columns([column_index])

    def _add_features(self, transformer_index: int) -> list[OnnxTensor]:
        """Return the features of the encoder or derived feature at `transformer_index`."""
        match self._transformers[transformer_index]:
            case NumericEncoder() | DurationEncoder():
                return [self._encode_numeric(transformer_index)]
            case MissingRangeEncoder(lower_bound, upper_bound):
                x = self._get_column(transformer_index)
                is_missing = x.apply("GreaterOrEqual", lower_bound).apply(
                    "And", x.apply("LessOrEqual", upper_bound)
                )
                return [is_missing.where(np.nan, x)]
            case DatetimeEncoder(zone):
                seconds = self._get_column(transformer_index)
                return [seconds, *add_calendar_features(seconds, zone)]
            case CategoricalEncoder() as encoder:
                table = encoder.feature_table.copy()
                is_categorical = np.array(encoder.n_categories) > 0
                table[is_categorical, -1] = NULL_CODE
                table[is_categorical] += CODE_OFFSET
                return [self._gather_features(table, self._get_codes(transformer_index))]
            case ArithmeticFeature([first, second], operation, factor, min_second):
                operator = {"+": "Add", "*": "Mul", "/": "Div"}[operation]
                operand = self._encode_numeric(second) * factor
                if min_second is not None:
                    operand = operand.apply("Less", min_second).where(min_second, operand)
                x = self._encode_numeric(first).apply(operator, operand)
                return [x.apply("IsInf").where(np.nan, x)]
            case CrossFeature(columns, keys, statistics):
                key = self._get_codes(columns[0])
                for i, n_codes in zip(
                    columns[1:], self._schema.get_code_counts(columns[1:]), strict=True
                ):
                    key = key * n_codes + self._get_codes(i)
                codes = _add_label_encoder(
                    key, dict(zip(keys, range(len(keys)), strict=True)), len(keys)
                )
                return [self._gather_features(statistics, codes)]
            case unknown:
                raise ValueError(f"{type(unknown).__name__} features cannot be exported to ONNX.")

    def _encode_numeric(self, column_index: int) -> OnnxTensor:
        """Return a numeric column as float64, with its encoder's mapping of large integers."""
        x, encoder = self._get_column(column_index), self._schema.encoders[column_index]
        if not isinstance(encoder, NumericEncoder) or self._dtypes[column_index] is np.float64:
            return x
        low_bits = x.apply("Mod", 2048)
        high, low = (x - low_bits).cast(np.float64), low_bits.cast(np.float64)
        if isinstance(encoder, PiecewiseNumericEncoder):
            mapped = x.cast(np.float64) // COARSE_STEP
            for start in encoder.segment_starts:
                mapped += (high - start + low).apply("Max", 0.0).apply("Min", SEGMENT_WIDTH)
        else:
            mapped = high - encoder.origin + low
        return self._add_null_mask(column_index).where(np.nan, mapped)

    def _encode_categories(self, column_index: int) -> OnnxTensor:
        """Return the category codes of a categorical column."""
        encoder: Any = self._schema.encoders[column_index]
        unseen_code, dtype = len(encoder.categories), self._dtypes[column_index]
        null_values = {object: _NULL_STRINGS, np.int64: [_NULL_INTEGER], np.float64: [np.nan]}
        codes: dict[Any, int] = dict.fromkeys(null_values[dtype], unseen_code + 1)
        categories = encoder.categories
        if dtype is np.float64:  # A category such as 0.1 also matches its float32 value.
            with np.errstate(over="ignore"):
                float64_values = np.array(categories, np.float64)
                candidates = np.append(float64_values, float64_values.astype(np.float32))
            candidate_codes = encoder.compute_codes(NumericColumn(candidates))
            is_known = candidate_codes < unseen_code
            codes.update(zip(candidates[is_known], candidate_codes[is_known], strict=True))
        else:
            codes.update(zip(categories, range(unseen_code), strict=True))
        return _add_label_encoder(self._get_column(column_index), codes, unseen_code, dtype)

    def _gather_features(self, table: Array, codes: OnnxTensor) -> OnnxTensor:
        return self._graph.add_node("Gather", table.T, codes.select_columns(0)).cast(np.float64)

    def _add_null_mask(self, column_index: int) -> OnnxTensor:
        if isinstance(encoder := self._schema.encoders[column_index], CategoricalEncoder):
            return self._get_codes(column_index).apply("Equal", encoder.n_codes - 1)
        x = self._get_column(column_index)
        if self._dtypes[column_index] is np.int64:
            return x.apply("Equal", _NULL_INTEGER)
        return x.apply("IsNaN")

    def _add_input_checks(self, column_index: int) -> list[tuple[OnnxTensor, str]]:
        """Return a row mask and a message for each condition on which `predict` raises."""
        schema, encoder, checks = self._schema, self._schema.encoders[column_index], []
        if schema.had_nulls is not None and not schema.had_nulls[column_index]:
            checks.append((self._add_null_mask(column_index), "a null, and on_unseen='raise'"))
        if schema.had_nulls is not None and isinstance(encoder, CategoricalEncoder):
            is_unseen = self._get_codes(column_index).apply("Equal", len(encoder.categories))
            checks.append((is_unseen, "an unseen category, and on_unseen='raise'"))
        if isinstance(schema, ImportedSchema) and column_index in schema.coded_columns:
            x = self._get_column(column_index)
            checks.append((x.apply("Greater", x.apply("Floor")), "a non-integer category code"))
        return checks


def _select_input_dtype(encoder: Encoder) -> Any:
    """Return object for text, int64 for integers that are inexact in float64, or else float64."""
    if encoder.expected_type == "text":
        return object
    numbers: list[Any] = [encoder.origin] if isinstance(encoder, NumericEncoder) else []
    if isinstance(encoder, PiecewiseNumericEncoder):
        numbers = [max(encoder.segment_starts)]
    if isinstance(encoder, CategoricalEncoder):
        numbers = [category for category in encoder.categories if type(category) is int]
    is_mapped = isinstance(encoder, NumericEncoder) and encoder != IDENTITY_ENCODER
    if not is_mapped and all(abs(number) <= MAX_EXACT_INTEGER for number in numbers):
        return np.float64
    all_integers = not isinstance(encoder, CategoricalEncoder) or len(numbers) == len(
        encoder.categories
    )
    if not (all_integers and all(abs(number) < 2**63 for number in numbers)):
        raise ValueError(
            "A column's values fit neither float64 nor int64, so it cannot be exported to ONNX."
        )
    return np.int64


def _add_label_encoder(
    x: OnnxTensor, codes: dict[Any, int], default: int, dtype: Any = np.int64
) -> OnnxTensor:
    """Map `x` through the dictionary `codes`. Keys that it lacks map to `default`."""
    return x.apply(
        "LabelEncoder",
        keys_tensor=x.graph.make_tensor(np.array(list(codes), dtype)),
        values_tensor=x.graph.make_tensor(np.array(list(codes.values()), np.int64)),
        default_tensor=x.graph.make_tensor([default]),
    )
