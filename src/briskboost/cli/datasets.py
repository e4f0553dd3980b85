"""Data files as typed tables.

`TrainingFile` infers the column types, and `PredictionFile` applies those of a model.
"""

import warnings
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from briskboost.cli import terminal
from briskboost.cli.info import FileMetadata, get_column_type
from briskboost.cli.options import ColumnRoles, FileOptions
from briskboost.cli.readers.base import UNNAMED_PREFIX, FileReader, format_list
from briskboost.cli.readers.cells import (
    NULL_MARKERS,
    NUMERIC_NULL_MARKERS,
    SPREADSHEET_ERRORS,
    Cells,
    RowBatch,
    find_first_true,
    is_text,
    trim_cells,
)
from briskboost.cli.readers.converter import ColumnSpec, ColumnType, TypeConverter, describe_cell
from briskboost.cli.readers.factory import open_reader
from briskboost.cli.readers.parsers import DECIMAL_MARKS, find_near_duplicates, parse_numbers
from briskboost.cli.readers.type_inference import get_declared_type, infer_column_type
from briskboost.data.partitioned import make_row_mask
from briskboost.data.streams import Batches, Stream
from briskboost.model.model import Model
from briskboost.utils.dtypes import Array, Floats, Integers

_PANDAS_INDEX_PREFIX = "__index_level_"
_TYPE_INFERENCE_CELLS = 4_000_000
_MIN_ROWS_FOR_EMPTY_WARNING = 10


class SpooledStream(Stream):
    """The rows of a stream of Arrow tables that `row_mask` selects, or all of them.

    It holds typed rows that are spooled to a temporary file, because they do not fit in memory.
    """

    def __init__(self, stream: Stream, row_mask: Array | None = None) -> None:
        self._stream, self._row_mask, self.names = stream, row_mask, stream.names
        self.shape = stream.shape[0] if row_mask is None else int(row_mask.sum()), stream.shape[1]

    def take(self, rows: Integers) -> "SpooledStream":
        rows = rows if self._row_mask is None else np.flatnonzero(self._row_mask)[rows]
        return SpooledStream(self._stream, make_row_mask(rows, self._stream.shape[0]))

    def batches(self, columns: list[Any] | None = None) -> Iterator[pa.Table]:
        start = 0
        for batch in self._stream.batches(columns):
            rows, start = slice(start, start + len(batch)), start + len(batch)
            if self._row_mask is None:
                yield batch
            elif self._row_mask[rows].any():
                yield batch.filter(self._row_mask[rows])


@dataclass(frozen=True)
class LabeledData:
    """Features with their targets, weights and groups."""

    X: Any
    """An Arrow table or a `SpooledStream`."""
    y: Array
    weights: Floats | None = None
    groups: Array | None = None

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Integers) -> "LabeledData":
        return self._replace_features(self.X.take(rows), rows)

    def iterate_batches(self) -> Iterator["LabeledData"]:
        """Yield consecutive in-memory batches."""
        start = 0
        for X in self.X.batches() if isinstance(self.X, SpooledStream) else [self.X]:
            yield self._replace_features(X, slice(start, start + len(X)))
            start += len(X)

    def sample(self, max_rows: int) -> "LabeledData":
        """Return an in-memory random sample of at most `max_rows` rows."""
        subset = self
        if len(self) > max_rows:
            subset = self.take(np.sort(np.random.default_rng(0).choice(len(self), max_rows, False)))
        tables = [batch.X for batch in subset.iterate_batches()]
        return subset._replace_features(
            pa.concat_tables(tables, promote_options="permissive"), slice(None)
        )

    def _replace_features(self, X: Any, rows: slice | Integers) -> "LabeledData":
        """Return `X` with the targets, weights and groups of `rows`."""
        y, weights, groups = (
            None if part is None else part[rows] for part in (self.y, self.weights, self.groups)
        )
        assert y is not None
        return LabeledData(X, y, weights, groups)


def _to_numpy(cells: Cells) -> Array:
    return np.asarray(cells.cast(pa.float64()) if pa.types.is_decimal(cells.type) else cells)


def select_labeled_rows(
    reader: FileReader, batch: RowBatch, table: pa.Table, roles: ColumnRoles
) -> LabeledData:
    """Return the rows of `table` that have a target. Raise on other nulls or infinities."""
    has_target = pc.invert(table[roles.target].is_null(nan_is_null=True))
    batch, table = batch.filter(has_target), table.filter(has_target)
    for name in filter(None, (roles.target, roles.weight, roles.group)):
        is_invalid = table[name].is_null(nan_is_null=True)
        if pa.types.is_floating(table[name].type):
            is_invalid = pc.or_kleene(is_invalid, pc.is_inf(table[name]))
        if (position := find_first_true(is_invalid)) >= 0:
            raise ValueError(f"{describe_cell(reader, batch, name, position)}, but needs a value.")
    y, weights, groups = (
        _to_numpy(table[name]) if name else None
        for name in (roles.target, roles.weight, roles.group)
    )
    assert y is not None
    return LabeledData(table, y, weights, groups)


def check_labeled_count(
    reader: FileReader, target: str | None, n_rows: int, n_labeled: int
) -> None:
    """Raise if no row has a target, and warn if some rows have none."""
    if not n_labeled:
        raise ValueError(f"{reader.path} has no value in column {target!r}.")
    if n_labeled < n_rows:
        skipped_rows = f"{n_rows - n_labeled:,} row(s) of {reader.path}"
        warnings.warn(f"Skipped {skipped_rows} with no value for {target!r}.", stacklevel=1)


class TrainingFile:
    """A file to train on. `data` holds its labeled rows, and `columns` their inferred types."""

    def __init__(
        self,
        path: Path,
        options: FileOptions,
        roles: ColumnRoles,
        task: str | None,
        out_of_core: bool = False,
    ) -> None:
        self.reader = reader = open_reader(path, options, [*roles.non_features, *roles.categorical])
        self._options, self._task = options, task
        self.roles = roles = self._resolve_role_names(roles)
        unnamed = {
            name for name in reader.names if name.startswith((UNNAMED_PREFIX, _PANDAS_INDEX_PREFIX))
        }
        if len(set(roles.non_features)) < len(roles.non_features):
            raise ValueError("A column can be only one of target, weight, group and ignored.")
        required_columns = [name for name in reader.names if name not in roles.ignore]
        batches = self._read_batches(required_columns)
        batch = RowBatch.concatenate(
            list(_select_inference_batches(batches, options.missing) if out_of_core else batches)
        )
        batches.close()
        names = [name for name in reader.names if name not in roles.non_features]
        markers = [*SPREADSHEET_ERRORS, *options.missing]
        empty = {name for name in names if _is_blank(batch.table[name], markers)}
        if dropped := [name for name in names if (name in empty) != (name in unnamed)]:
            warnings.warn(
                f"Dropped columns with no name or no values: {format_list(dropped)}.", stacklevel=1
            )
        self.features = [name for name in names if name not in empty and name not in unnamed]
        if not self.features:
            raise ValueError(f"{path} has no column to predict {roles.target!r} from.")
        used = [*self.features, *(name for name in roles.non_features if name not in roles.ignore)]
        self.columns = {
            name: ColumnSpec(
                self._choose_column_type(name, batch.table[name]),
                allows_bounds=name not in roles.non_features,
            )
            for name in used
        }
        converter = TypeConverter(reader, options, self.columns, training=True)
        table = converter.convert(batch, self._read_batches(used) if out_of_core else ())
        for name in used:
            if is_text(table[name]) and (pair := find_near_duplicates(table[name])):
                message = f"Column {name!r} has both {pair[0]!r:.60} and {pair[1]!r:.60}"
                warnings.warn(f"{message}, which are treated as distinct.", stacklevel=1)
        if out_of_core:
            self.data = self._spool(converter.convert_batches(self._read_batches(used)))
        else:
            (self.data,) = self._iterate_labeled([(batch, table)])

    def _read_batches(self, names: list[str]) -> Generator[RowBatch, None, None]:
        with terminal.show_row_progress("Read") as advance:
            for batch in self.reader.read_batches(names):
                yield batch
                advance(len(batch))

    def _iterate_labeled(
        self, typed_batches: Iterable[tuple[RowBatch, pa.Table]]
    ) -> Iterator[LabeledData]:
        n_rows = n_labeled = 0
        for batch, table in typed_batches:
            labeled = select_labeled_rows(
                self.reader, batch, self._mask_null_labels(table), self.roles
            )
            n_rows, n_labeled = n_rows + len(batch), n_labeled + len(labeled)
            yield replace(labeled, X=labeled.X.select(self.features))
        check_labeled_count(self.reader, self.roles.target, n_rows, n_labeled)

    def _spool(self, typed_batches: Iterable[tuple[RowBatch, pa.Table]]) -> LabeledData:
        """Write the features to a temporary file, and keep the other arrays in memory."""
        row_arrays = []

        def generate_tables() -> Iterator[pa.Table]:
            for batch in filter(len, self._iterate_labeled(typed_batches)):
                row_arrays.append((batch.y, batch.weights, batch.groups))
                yield batch.X

        X = SpooledStream(Batches(generate_tables()))
        columns = zip(*row_arrays, strict=True)
        concatenated: list[Any] = [
            None if parts[0] is None else np.concatenate(parts) for parts in columns
        ]
        return LabeledData(X, *concatenated)

    @property
    def metadata(self) -> FileMetadata:
        column_formats = {
            name: [column.unit, column.style]
            for name, column in self.columns.items()
            if column.column_type in ("number", "date") and name != self.roles.weight
        }
        return FileMetadata(self.roles.target, column_formats, list(self._options.missing))

    def _resolve_role_names(self, roles: ColumnRoles) -> ColumnRoles:
        """Return `roles` with each name as it is written in the file's header."""

        def resolve(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(dict.fromkeys(map(resolve, value)))
            return value and self.reader.names[self.reader.find_columns([value])[0]]

        return ColumnRoles(**{role: resolve(value) for role, value in vars(roles).items()})

    def _choose_column_type(self, name: str, cells: Cells) -> ColumnType:
        roles, is_target = self.roles, name == self.roles.target
        if name == roles.weight or (is_target and self._task == "regression"):
            return "number"
        if name == roles.group or name in roles.categorical:
            return "text"
        if self.reader.has_types:
            if is_text(cells) and infer_column_type(name, cells, self._options.missing) == "number":
                message = f"Column {name!r} looks like numbers, but is stored as text"
                warnings.warn(f"{message}, and so is read as categories.", stacklevel=1)
            return get_declared_type(cells)
        if is_target and pc.any(pc.match_substring_regex(cells[:99], "(?i)true|false")).as_py():
            return "text"  # Predictions then have the same spelling as the labels.
        return infer_column_type(name, cells, self._options.missing)

    def _mask_null_labels(self, table: pa.Table) -> pa.Table:
        """Set null markers in a text target to null: `?` may be a category, but not a class."""
        name = self.roles.target
        if not is_text(table[name]):
            return table
        labels = trim_cells(table[name], NULL_MARKERS)
        for marker in sorted(NUMERIC_NULL_MARKERS.intersection(labels.unique().to_pylist())):
            hint = f"If it means no value, give --missing={marker}"
            warnings.warn(f"{marker!r} is taken as a class of {name!r}. {hint}", stacklevel=1)
        return table.set_column(table.column_names.index(name), name, labels)


def _select_inference_batches(
    batches: Iterator[RowBatch], missing: Collection[str]
) -> Iterator[RowBatch]:
    """Yield the leading batches, and each later one that has a column's first values."""
    n_cells, blank_columns = 0, None
    for batch in batches:
        names = batch.table.column_names if blank_columns is None else blank_columns
        blank_columns = [
            name
            for name in names
            if _is_blank(batch.table[name], [*NUMERIC_NULL_MARKERS, *missing])
        ]
        if n_cells < _TYPE_INFERENCE_CELLS or blank_columns != names:
            yield batch
        n_cells += len(batch) * batch.table.num_columns
        if n_cells >= _TYPE_INFERENCE_CELLS and not blank_columns:
            return


def _is_blank(cells: Cells, markers: Collection[str]) -> bool:
    """Return whether every cell is null, whitespace or one of `markers`."""
    parts = (trim_cells(part, markers) if is_text(part) else part for part in (cells[:100], cells))
    return all(part.null_count == len(part) for part in parts)  # The prefix usually decides.


class PredictionFile:
    """A file that is read in batches, with a model's column types."""

    def __init__(self, model: Model, path: Path, options: FileOptions, roles: ColumnRoles) -> None:
        schema, metadata, self._roles = model.schema, FileMetadata.from_model(model), roles
        options = replace(options, missing=(*metadata.missing, *options.missing))
        names = list(map(str, schema.names or ()))
        self.reader = reader = open_reader(
            path, options, [*names, *roles.non_features, *roles.keep]
        )
        reader.keeps_every_row = roles.target is None
        self.features = names or self._get_positional_features(len(schema.encoders))
        if self.features != schema.names:  # Arrow's names are text, and the model's must match.
            model = replace(model, schema=replace(schema, names=list(self.features)))
        self.model = model
        """The model to predict with: its columns have the names of `features`."""
        positions = reader.find_columns(self.features)
        if duplicates := [i for i, count in Counter(positions).items() if count > 1]:
            raise ValueError(
                f"{path} has only {reader.names[duplicates[0]]!r} for two of the model's columns."
            )
        if used := set(positions) & set(reader.find_columns(roles.non_features)):
            raise ValueError(f"Column {reader.names[min(used)]!r} is one that the model reads.")
        self._used_features = [
            self.features[i] for i in np.flatnonzero(model.compute_feature_importances())
        ]
        self._columns = {
            name: metadata.create_column_spec(
                name, get_column_type(encoder), getattr(encoder, "categories", []), is_feature=True
            )
            for name, encoder in zip(self.features, schema.encoders, strict=True)
        }
        if roles.target:
            classes = model.classes.tolist()
            target_type: ColumnType = (
                "text" if classes and isinstance(classes[0], str) else "number"
            )
            self._columns[roles.target] = metadata.create_column_spec(
                metadata.target or "", target_type, classes, is_feature=False
            )
        if roles.weight:
            self._columns[roles.weight] = ColumnSpec("number")
        self._converter = TypeConverter(reader, options, self._columns, training=False)

    def _get_positional_features(self, n_columns: int) -> list[str]:
        """Return the feature columns in file order, for a model that was fitted on an array."""
        names, path = self.reader.names, self.reader.path
        non_features = self.reader.find_columns([*self._roles.non_features, *self._roles.keep])
        features = [name for i, name in enumerate(names) if i not in non_features]
        if len(features) != n_columns:
            raise ValueError(
                f"The model has no column names, and takes {n_columns} columns in order, but "
                f"{path} has {len(features)}. Name any others with --ignore."
            )
        cells = pa.chunked_array([features])
        has_number = any(len(parse_numbers(cells, mark).drop_null()) for mark in DECIMAL_MARKS)
        if has_number and features != list(map(str, range(n_columns))):
            raise ValueError(f"{path} starts with numbers, but needs a row of column names.")
        return features

    def iterate_batches(self, progress_label: str) -> Iterator[tuple[RowBatch, pa.Table]]:
        """Yield each batch's unconverted cells, and its columns converted to the model's types."""
        required_columns = [*self._columns, *self._roles.keep]
        n_rows, empty = 0, self._used_features
        with terminal.show_row_progress(progress_label) as advance:
            typed_batches = self._converter.convert_batches(
                self.reader.read_batches(required_columns)
            )
            for batch, table in _prefetch(typed_batches):
                n_rows += len(batch)
                empty = [name for name in empty if table[name].null_count == len(table)]
                yield batch, table
                advance(len(batch))
        # A column is empty if, for example, its formulas were never calculated.
        if empty and n_rows >= _MIN_ROWS_FOR_EMPTY_WARNING:
            warnings.warn(
                f"{self.reader.path} has no values in {format_list(empty)}.", stacklevel=1
            )
        for name in self._used_features:
            if (matcher := self._columns[name].category_matcher) and matcher.n_unseen:
                warnings.warn(
                    f"Column {name!r} has {matcher.n_unseen:,} value(s) that the model does not "
                    f"know, such as {matcher.unseen_example!r:.60}.",
                    stacklevel=1,
                )

    def iterate_labeled_batches(self) -> Iterator[LabeledData]:
        """Yield the rows that have a target, in non-empty batches."""
        n_rows = n_labeled = 0
        for batch, table in self.iterate_batches("Evaluated"):
            labeled = select_labeled_rows(self.reader, batch, table, self._roles)
            n_rows, n_labeled = n_rows + len(batch), n_labeled + len(labeled)
            if len(labeled):
                yield replace(labeled, X=labeled.X.select(self.features))
        check_labeled_count(self.reader, self._roles.target, n_rows, n_labeled)


def _prefetch(items: Iterator[Any]) -> Iterator[Any]:
    """Yield `items`, while a background thread computes the next one."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item
