"""Validate the arguments of `fit` and `score`, and open an X that is not in memory.

The features of Parquet files, batches and Dask collections are not loaded. Their targets,
weights, offsets and groups are loaded.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.utils.validation import check_consistent_length, column_or_1d

from briskboost.boosting.config import FitConfig
from briskboost.boosting.dataset import Dataset
from briskboost.data.arguments import check_not_masked, find_column_indices, warn_if_index_permuted
from briskboost.data.dataframes import take_rows
from briskboost.data.gpu import copy_to_host
from briskboost.data.named_rows import import_arrow_table
from briskboost.data.partitioned import PartitionedTable
from briskboost.data.streams import Stream, StreamedTable
from briskboost.data.table import Table, list_to_array, map_names_to_indices
from briskboost.engines.gradients import MAX_ROWS
from briskboost.estimators.labels import EncodedLabels
from briskboost.features.schema import AnyTable, Schema
from briskboost.losses import Loss, PointwiseLoss
from briskboost.model.model import TaskName
from briskboost.utils.dtypes import Array, Integers
from briskboost.utils.sklearn_private import check_sample_weight

MAX_COLUMNS = 1 << 24  # Only a sparse X can be wider, and even its empty columns take memory.
ROW_ARGUMENTS = {"y": "y", "weights": "sample_weight", "offset": "offset", "groups": "groups"}
"""The fields of `FitArguments` with one value per row, and their parameter names."""


@dataclass(frozen=True)
class FitArguments:
    """The arguments that describe some rows. Their names end in `suffix`."""

    X: Any
    y: Any
    weights: Any = None
    offset: Any = None
    groups: Any = None
    suffix: str = ""
    y_names: list[Any] | None = None
    labels: EncodedLabels | None = None
    y_val: Any = None
    """The validation targets as they were given, whose labels `class_weight` may name."""

    def __post_init__(self) -> None:
        # An Arrow stream can be read only once, and a fit reads X again for `scoring`.
        object.__setattr__(self, "X", import_arrow_table(self.X))

    def validate(self, n_rows: int, estimator_name: str) -> "FitArguments":
        """Return a copy with y, the weights and the groups as arrays of `n_rows` rows."""
        if self.y is None:
            raise ValueError(f"{estimator_name} requires y to be passed, but the target y is None.")
        row_arguments = {
            "sample_weight": self.weights,
            "offset": self.offset,
            "groups": self.groups,
        }
        warn_if_index_permuted(self.suffix, X=self.X, y=self.y, **row_arguments)
        original_y, weights, groups = map(
            copy_to_host, (import_arrow_table(self.y), self.weights, self.groups)
        )
        if isinstance(original_y, list | tuple):
            original_y = list_to_array(original_y)
        y, y_names = np.asarray(original_y), None
        if y.ndim != 2 or y.shape[1] < 2:
            y = y if _is_valid_1d_target(y) else column_or_1d(original_y, warn=True)
        elif nw.dependencies.is_into_dataframe(original_y):
            y_names = nw.from_native(original_y).columns
        if y.dtype.kind in "mM":
            raise TypeError(f"y{self.suffix} holds {y.dtype}. Convert it to numbers.")
        for name, values in (("y", original_y), ("sample_weight", weights), ("groups", groups)):
            check_not_masked(values, name + self.suffix)
        if groups is not None:
            groups = column_or_1d(groups)
        if y.shape != (n_rows,) or groups is not None:
            check_consistent_length(range(n_rows), y, groups)
        if weights is not None:
            weights = check_sample_weight(weights, y, dtype=np.float64, ensure_non_negative=True)
        return replace(self, y=y, weights=weights, groups=groups, y_names=y_names)

    def check_complete(self, task: TaskName) -> None:
        """Raise if these validation arguments lack X or y, or have groups that would be ignored."""
        if self.X is None or self.y is None:
            raise ValueError("X_val and y_val must be given together.")
        if self.groups is not None and task != "ranking":
            raise ValueError("groups_val would be ignored: only a ranker reads it.")

    @property
    def X_in_memory(self) -> Any:
        """For splitters and scorers. Of a partitioned table, they get rows without columns."""
        return np.empty((len(self.X), 0)) if isinstance(self.X, PartitionedTable) else self.X

    def open_table(self, n_jobs: int | None) -> AnyTable:
        X = self.X
        check_table_shape(X, f"X{self.suffix}")
        return X if isinstance(X, PartitionedTable) else Table(X, n_jobs, min_rows=1)

    def take(self, rows: Integers) -> "FitArguments":
        offset = None if self.offset is None else np.asarray(copy_to_host(self.offset))
        arrays = self.X_in_memory, self.y, self.weights, offset, self.groups
        X, y, weights, offset, groups = (
            None if array is None else take_rows(array, rows) for array in arrays
        )
        return FitArguments(X, y, weights, offset, groups, self.suffix)


def check_table_shape(X: Any, name: str) -> None:
    limits = {"rows": MAX_ROWS, "columns": MAX_COLUMNS}
    for length, (unit, limit) in zip(getattr(X, "shape", ()), limits.items(), strict=False):
        if length > limit:
            raise ValueError(f"{name} has {length:,} {unit}, and the limit is {limit:,}.")


def _is_valid_1d_target(y: Array) -> bool:
    """Such a `y` skips scikit-learn's checks, which would convert a series a second time."""
    if y.dtype.names:
        return True
    return y.ndim == 1 and len(y) > 0 and (y.dtype.kind in "biuf" or isinstance(y[0], str))


def check_validation_targets(validation: FitArguments, training: FitArguments) -> None:
    if validation.y.shape[1:] != training.y.shape[1:]:
        raise ValueError(f"y_val has shape {validation.y.shape}, but y has {training.y.shape}.")
    if validation.y_names and training.y_names and validation.y_names != training.y_names:
        raise ValueError(f"y_val has columns {validation.y_names}, but y has {training.y_names}.")


def drop_zero_weight_rows(dataset: Dataset, weights_name: str) -> Dataset:
    """Return the rows of positive weight."""
    weights = dataset.weights
    if weights is None or weights.all():
        return dataset
    if not weights.any():
        raise ValueError(f"Every {weights_name} is zero.")
    return dataset.subset(weights.nonzero()[0])


def learn_schema(dataset: Dataset, categorical_features: Any, on_unseen: str) -> Schema:
    table, categorical = dataset.rows.X, []
    if categorical_features is not None:
        index_by_name = map_names_to_indices(table.names)
        categorical = find_column_indices(
            index_by_name, table.shape[1], categorical_features, "categorical_features"
        )
    return Schema.from_table(
        table, dataset.row_selection, set(categorical), strict=on_unseen == "raise"
    )


def find_last_split(
    cv: Any, arguments: FitArguments, is_classification: bool
) -> tuple[Integers, Integers] | None:
    """Return the row indices of the last split of `cv`, where a time splitter has the latest."""
    if cv is None:
        return None
    from sklearn.model_selection import check_cv

    if arguments.groups is not None and isinstance(cv, Integral):
        raise ValueError(f"cv={cv} would ignore groups. Use a splitter such as GroupKFold.")
    splitter = check_cv(cv, arguments.y, classifier=is_classification)
    splits = deque(splitter.split(arguments.X_in_memory, arguments.y, arguments.groups), maxlen=1)
    if not splits:
        raise ValueError("cv yielded no splits.")
    indices, (training, validation) = np.arange(len(arguments.y)), splits[0]
    return indices[training], indices[validation]


def _is_partitioned(cls: type) -> bool:
    return issubclass(cls, Stream) or hasattr(cls, "__dask_graph__")


is_partitioned: Callable[[type], bool] = cache(_is_partitioned)
"""Takes the type of X. It is cached, so that it does not slow down small predictions."""


def check_input_supported(
    config: FitConfig, X: Any, has_checkpoint: bool, random_state: Any
) -> None:
    description, on_gpu = _describe_partitioned_type(X), config.device == "cuda"
    if description and (on_gpu or config.intervals):
        option = 'device="cuda"' if on_gpu else "intervals=True"
        raise ValueError(f"{option} needs X in memory, but X is {description}.")
    if has_checkpoint and on_gpu:
        raise ValueError('checkpoint cannot be used with device="cuda".')
    if has_checkpoint and random_state is None:
        raise ValueError("checkpoint needs a random_state, so that a resumed fit is reproducible.")


def check_cluster_loss(loss: Loss, training: Dataset) -> None:
    if hasattr(training.rows.X, "cluster") and not isinstance(loss, PointwiseLoss):
        raise ValueError(f"The loss {loss!r} cannot be trained on a Dask cluster.")


def find_named_arguments(arguments: FitArguments) -> dict[str, str]:
    """Return the fields of `arguments` that name a column of its partitioned X, and the names."""
    X = arguments.X
    columns = (X.names if isinstance(X, Stream) else list(getattr(X, "columns", ()))) or []
    column_names = {
        field: value
        for field in ROW_ARGUMENTS
        if isinstance(value := getattr(arguments, field), str)
    }
    for field, name in column_names.items():
        if name not in columns:
            raise ValueError(
                f"{ROW_ARGUMENTS[field]}{arguments.suffix} is {name!r}, "
                f"which is not a column of X{arguments.suffix}."
            )
    return column_names


@contextmanager
def open_inputs(
    arguments: FitArguments, validation_arguments: FitArguments | None
) -> Iterator[tuple[FitArguments, FitArguments | None]]:
    """Wrap each partitioned X in a `PartitionedTable`. On exit, release all cluster memory."""
    with ExitStack() as stack:
        cluster = None
        if _is_dask(arguments.X):
            from briskboost.utils.dask_client import DaskContext

            cluster = stack.enter_context(closing(DaskContext()))
        if validation_arguments and _describe_partitioned_type(validation_arguments.X) not in (
            None,
            _describe_partitioned_type(arguments.X),
        ):
            raise TypeError(
                f"X_val is {_describe_partitioned_type(validation_arguments.X)}, "
                "so X must be that too."
            )
        arguments, validation_arguments = (
            _open_partitioned(arguments, cluster),
            validation_arguments and _open_partitioned(validation_arguments, cluster),
        )
        if (
            validation_arguments
            and validation_arguments.X is not None
            and isinstance(arguments.X, PartitionedTable)
        ):
            X = validation_arguments.X
            validation_arguments = replace(
                validation_arguments,
                X=X if isinstance(X, PartitionedTable) else arguments.X.wrap_in_memory(X),
            )
        yield arguments, validation_arguments


def _describe_partitioned_type(X: Any) -> str | None:
    if isinstance(X, Stream):
        return "Parquet or Batches"
    return "a Dask collection" if _is_dask(X) else None


def _is_dask(value: Any) -> bool:
    return is_partitioned(type(value)) and not isinstance(value, Stream)


def _open_partitioned(arguments: FitArguments, cluster: Any) -> FitArguments:
    X = arguments.X
    if not _describe_partitioned_type(X):
        return arguments
    row_arguments = {field: getattr(arguments, field) for field in ROW_ARGUMENTS}
    column_names = find_named_arguments(arguments)
    if column_names and len(set(column_names.values())) == X.shape[1]:
        raise ValueError(f"X{arguments.suffix} has no column left for features.")
    if isinstance(X, Stream):
        check_table_shape(X, f"X{arguments.suffix}")
        columns: dict[str, Any] = {field: X.column(name) for field, name in column_names.items()}
        return replace(arguments, X=StreamedTable(X, list(column_names.values())), **columns)

    from briskboost.data.dask import DaskTable

    row_arguments |= {field: X[name] for field, name in column_names.items()}
    table = DaskTable(cluster, X.drop(columns=list(column_names.values())) if column_names else X)
    lazy_values = {field: value for field, value in row_arguments.items() if _is_dask(value)}
    return replace(
        arguments,
        X=table,
        **dict(zip(lazy_values, table.open(list(lazy_values.values())), strict=True)),
    )
