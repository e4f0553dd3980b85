"""Evaluate a `Model` on one row, a small batch or a table in memory."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from briskboost.data.arguments import MAX_TARGET, read_offset, warn_if_index_permuted
from briskboost.data.matrix import RowSubset
from briskboost.data.named_rows import get_named_values, has_named_rows
from briskboost.data.table import Table, TableLike, list_to_array
from briskboost.features.column_checks import check_columns, has_string_names
from briskboost.features.row_encoder import FLOAT_DTYPES, RowEncoder, get_frame_library
from briskboost.losses import Gaussian
from briskboost.model.ensemble import Ensemble
from briskboost.model.model import Model
from briskboost.predictor.batch import iter_leaf_batches, predict_leaves, predict_raw
from briskboost.predictor.dispatch import (
    SMALL_BATCH_ROWS,
    PredictorCache,
    allow_compilation,
    get_predictor_cache,
)
from briskboost.predictor.traversal import CompactEnsemble, make_leaf_predictor, make_row_predictor
from briskboost.predictor.unseen import MIN_BATCH_ROWS, UnseenChecker
from briskboost.utils.dtypes import Array, Floats
from briskboost.utils.parallel import get_thread_count, thread_map

RowLike = Any
"""A dict of values by column name, or a 1-D array or a list of them in the columns' order."""
Accelerator = Callable[[Ensemble, RowSubset, int], Floats]
"""Computes raw predictions on another device, from the trees, the features and a thread count."""

_NO_PROBABILITIES = np.empty(0)
_PROBABILITIES_PER_TASK = 1 << 15


class Predictor:
    """Computes the predictions of one model.

    Its caches are filled on first use, never change a result, and are not pickled. Threads can
    share one. `estimator_name` is the subject of errors and warnings about the columns of `X`.
    """

    def __init__(
        self,
        model: Model,
        n_jobs: int | None = None,
        accelerator: Accelerator | None = None,
        estimator_name: str = "Model",
    ) -> None:
        self.model, self.n_jobs, self.accelerator = model, n_jobs, accelerator
        self.estimator_name = estimator_name
        self._n_columns, self._n_outputs = model.n_columns, model.ensemble.n_outputs
        self._is_classifier = model.is_classifier
        self._is_strict = model.column_rates is not None and model.column_rates.is_strict
        # Kernels that are bound to the trees, by the dtype of the features.
        self._raw_kernels: dict[Any, Callable[[Floats, Array], float]] = {}
        self._leaf_kernels: dict[Any, Callable[..., Any]] = {}
        self._bound_trees: list[tuple[CompactEnsemble, PredictorCache]] = []
        """Racing threads may each append one. Kernels point into the first, so it must stay."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Predictor, (self.model, self.n_jobs, self.accelerator, self.estimator_name)

    def with_model(self, model: Model) -> "Predictor":
        """Return a predictor of `model` with the same settings."""
        return Predictor(model, self.n_jobs, self.accelerator, self.estimator_name)

    # Predictions for a table

    def predict_raw(self, X: TableLike, offset: ArrayLike | None = None) -> Floats:
        """Return the predictions before the inverse link, of shape (n_rows, n_outputs)."""
        if offset is not None and hasattr(offset, "iloc"):
            warn_if_index_permuted(X=X, offset=offset)
        features = self._route_input(X, allows_small_batch=self.accelerator is None)
        if not isinstance(features, RowSubset):
            raw_predictions = self._predict_small_batch(features)
            if offset is None and not self.model.has_offset:
                return raw_predictions
            return raw_predictions + self.read_raw_offset(offset, len(features))
        raw_offset = self.read_raw_offset(offset, len(features))
        predict_batch = self.accelerator or predict_raw
        raw_predictions = predict_batch(
            self.model.ensemble, features, get_thread_count(self.n_jobs)
        )
        if offset is not None:
            raw_predictions += raw_offset
        return raw_predictions

    def predict(self, X: TableLike, offset: ArrayLike | None = None) -> Array:
        if offset is None and (raw_prediction := self._predict_single_row(X, 2)) is not None:
            if self._is_classifier:
                classes = self.model.classes
                is_positive = raw_prediction > self.model.decision_threshold
                return (classes[1:] if is_positive else classes[:1]).copy()
            predictions = np.empty(1)
            predictions[0] = raw_prediction
            return predictions
        return self.model.convert_to_predictions(self.predict_raw(X, offset))

    def predict_proba(self, X: TableLike, offset: ArrayLike | None = None) -> Floats:
        if (
            offset is None
            and self._predict_single_row(X, 2, output := np.empty((1, 2))) is not None
        ):
            return output
        model, raw_predictions = self.model, self.predict_raw(X, offset)
        if raw_predictions.size <= _PROBABILITIES_PER_TASK:
            return model.convert_to_probabilities(raw_predictions)
        n_rows, n_outputs = raw_predictions.shape
        probabilities = np.empty((n_rows, len(model.classes)))
        block_rows = _PROBABILITIES_PER_TASK // n_outputs + 1

        def convert_block(start: int) -> None:
            block = slice(start, start + block_rows)
            probabilities[block] = model.convert_to_probabilities(raw_predictions[block])

        thread_map(convert_block, range(0, n_rows, block_rows), get_thread_count(self.n_jobs))
        return probabilities

    def predict_decision(self, X: TableLike, offset: ArrayLike | None = None) -> Floats:
        """Return `predict_raw`, without the last axis if the model has one output."""
        return squeeze_outputs(self.predict_raw(X, offset))

    def predict_mean_and_std(self, X: TableLike, offset: ArrayLike | None = None) -> Floats:
        """Return the parameters of a Gaussian model, of shape (n_rows, 2)."""
        raw_predictions = self.predict_raw(X, offset)
        if not isinstance(self.model.loss, Gaussian):
            raise ValueError("return_std needs a model fitted with loss='gaussian'.")
        return self.model.loss.inverse_link(raw_predictions)

    def predict_interval(
        self, X: TableLike, offset: ArrayLike | None = None, coverage: float = 0.9
    ) -> Floats:
        """Return the lower and upper bounds, of shape (n_rows, 2)."""
        if self.model.intervals is None:
            raise ValueError("predict_interval needs a model fitted with intervals=True.")
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, not {coverage!r}.")
        calibration, centers = self.model.intervals.calibration, self.predict(X, offset)
        spreads = self._spread_predictor.predict(X, calibration.compute_spread_offset(centers))
        half_widths = calibration.compute_half_widths(spreads, coverage)
        bounds = np.column_stack([centers - half_widths, centers + half_widths])
        return bounds.clip(min=0) if self.model.loss.link == "log" else bounds

    def predict_staged(
        self, X: TableLike, offset: ArrayLike | None, convert: Callable[[Floats], Array]
    ) -> Iterator[Array]:
        """Yield `convert(raw_predictions)` after each round. One call converts many rounds."""
        from briskboost.predictor.staged import iter_raw_stages

        ensemble, features = self.model.ensemble, self._route_input(X)
        if isinstance(features, RowSubset):
            leaves = iter_leaf_batches(ensemble, features, get_thread_count(self.n_jobs))
        else:
            leaves = iter([self._find_small_batch_leaves(features)])
        raw_offset = self.read_raw_offset(offset, len(features))

        def convert_stages(stages: Floats) -> Array:
            if offset is not None:
                stages += raw_offset
            results = convert(stages.reshape(-1, stages.shape[2]))
            return results.reshape(stages.shape[:2] + results.shape[1:])

        blocks = iter_raw_stages(ensemble, len(features), leaves)
        return itertools.chain.from_iterable(map(convert_stages, blocks))

    def predict_leaves(self, X: TableLike) -> Array:
        """Return shape (n_rows, n_rounds, trees per round), as `apply` documents."""
        ensemble, features = self.model.ensemble, self._route_input(X)
        if isinstance(features, RowSubset):
            leaves = predict_leaves(ensemble, features, get_thread_count(self.n_jobs))
        else:
            leaves = self._find_small_batch_leaves(features).T
        if ensemble.trees_per_round > 1:
            return leaves.reshape(len(leaves), ensemble.n_rounds, ensemble.trees_per_round)
        return leaves[:, :, None] if self._is_classifier else leaves

    # Predictions for one row

    def predict_row(self, row: RowLike, offset: ArrayLike | None = None) -> Any:
        """Return what `predict` gives for `row`, as a Python scalar or list."""
        model = self.model
        raw_prediction = self._predict_single_row(row, 1) if offset is None else None
        if raw_prediction is None:
            raw_predictions = self._predict_raw_row(row, offset)
            if raw_predictions.size > 1:
                return model.convert_to_predictions(raw_predictions).tolist()[0]
            if not self._is_classifier and model.task != "ranking":
                return model.loss.inverse_link(raw_predictions).item()
            raw_prediction = raw_predictions.item()
        if self._is_classifier:
            return model.classes.item(1 if raw_prediction > model.decision_threshold else 0)
        return raw_prediction

    def predict_proba_row(self, row: RowLike, offset: ArrayLike | None = None) -> Floats:
        if offset is None and self._predict_single_row(row, 1, output := np.empty(2)) is not None:
            return output
        return self.model.convert_to_probabilities(self._predict_raw_row(row, offset))[0]

    def _predict_single_row(
        self, X: Any, ndim: int, probabilities: Floats = _NO_PROBABILITIES
    ) -> float | None:
        """Return the raw prediction if `X` is one row of floats that needs no checks, else None.

        `probabilities`, if given, receives those of two classes. This is the fast path for the
        most common case: each call or allocation that it avoids costs as much as ten trees.
        """
        if type(X) is not np.ndarray or X.shape != self._single_row_shapes[ndim]:
            return None
        kernel = self._raw_kernels.get(X.dtype)
        if kernel is None:
            if X.dtype not in FLOAT_DTYPES:
                return None
            kernel = self._bind_kernel(self._raw_kernels, make_row_predictor, X.dtype)
        return kernel(probabilities, np.ascontiguousarray(X))

    def _predict_raw_row(self, row: RowLike, offset: Any) -> Floats:
        """Return shape (1, n_outputs)."""
        features = self.encode_row(row)
        if self._is_strict:
            self._unseen_checker.check_batch(features, partial(self._read_row_as_table, row))
        raw_predictions = self._predict_small_batch(features)
        if offset is None and not self.model.has_offset:
            return raw_predictions
        return raw_predictions + self.read_raw_offset(None if offset is None else [offset], 1)

    # Reading the input

    def _route_input(self, X: TableLike, allows_small_batch: bool = True) -> Array | RowSubset:
        """Return the features of `X`: an array for the small-batch kernels, or else `RowSubset`."""
        features = self.encode_small_batch(X) if allows_small_batch else None
        if features is not None and len(features) <= SMALL_BATCH_ROWS:
            return features
        allow_compilation()
        return self.read_rows(X) if features is None else RowSubset(features)

    def read_table(self, X: TableLike) -> Table:
        """Return `X` as a `Table` whose columns match the schema."""
        table = Table(X, self.n_jobs)
        check_columns(table, self.model.schema, self.estimator_name)
        return table

    def read_rows(self, X: TableLike) -> RowSubset:
        return RowSubset(self.encode_table(self.read_table(X)))

    def read_raw_offset(self, offset: Any, n_rows: int) -> Floats | float:
        """Check `offset`, and return what it adds to the raw predictions."""
        loss, has_offset = self.model.loss, self.model.has_offset
        if offset is None and has_offset:
            raise ValueError("The model was fitted with an offset, so it needs one to predict.")
        if offset is None:
            return 0.0
        if not has_offset:
            raise ValueError("The model was fitted without an offset, so it cannot take one.")
        if type(offset) in (list, np.ndarray) and 0 < n_rows <= SMALL_BATCH_ROWS:
            array = np.asarray(offset)  # The full validation is slower than the prediction.
            if (array.shape, array.dtype) == ((n_rows,), float) and abs(array).max() <= MAX_TARGET:
                return loss.raw_offset(array[:, None])
        return loss.raw_offset(read_offset(offset, n_rows, loss.n_outputs, "offset"))

    def encode_table(self, table: Table) -> Any:
        """Return the feature matrix of `table`, and warn if it has unseen values."""
        features = self.model.schema.transform(table)
        if self._needs_unseen_check(len(table)):
            self._unseen_checker.check_batch(features, lambda: table)
        return features

    def encode_small_batch(self, X: TableLike) -> Array | None:
        """Return shape (n_rows, n_features), or None if a `Table` is required or is faster."""
        features = self._encode_without_table(X)
        if features is not None and self._needs_unseen_check(len(features)):
            self._unseen_checker.check_batch(features, partial(Table, X))
        return features

    def encode_row(self, row: RowLike) -> Array:
        """Return shape (1, n_features)."""
        encoder, schema = self.row_encoder, self.model.schema
        is_floats = type(row) is np.ndarray and encoder.is_passthrough and row.dtype in FLOAT_DTYPES
        if is_floats and row.shape == (self._n_features,):
            return row[None]
        parsed = self._parse_row(row)
        features: Any = None
        if type(parsed) is dict:
            features = encoder.encode_mapping(parsed)
        elif type(parsed) is np.ndarray:
            features = encoder.encode_array(parsed)
        if features is not None:
            return features
        table = self._read_row_as_table(row)
        schema.check_unseen(table)
        features = schema.transform(table)[:1, :]
        return np.asarray(features.toarray() if issparse(features) else features, np.float64)

    def _encode_without_table(self, X: Any) -> Array | None:
        if type(X) is list and len(X) <= SMALL_BATCH_ROWS:
            if not X:
                return np.empty((0, self._n_features))
            if has_named_rows(X):
                return None
            X = list_to_array(X, self._needs_exact_integers)
        if type(X) is np.ndarray:
            encode, max_rows = self.row_encoder.encode_array, SMALL_BATCH_ROWS
        elif get_frame_library(type(X)):
            return self.row_encoder.encode_frame(X)
        elif issparse(X) and X.format == "csr":
            encode, max_rows = self.row_encoder.encode_sparse, X.shape[0]
        else:
            return None
        shape = X.shape
        if len(shape) != 2 or shape[1] != self._n_columns or not 0 < shape[0] <= max_rows:
            return None
        features = encode(X)
        if self._has_names and features is not None:  # This warns that X has no names.
            check_columns(Table(X), self.model.schema, self.estimator_name)
        return features

    def _read_row_as_table(self, row: RowLike) -> Table:
        parsed = self._parse_row(row)
        return Table.from_row(parsed) if type(parsed) is dict else Table(parsed)

    def _parse_row(self, row: RowLike) -> Any:
        """Return `row` as a dict, or as a matrix of shape (1, columns)."""
        if type(row) is not dict and type(row) is not list:
            if issparse(row) and row.shape in ((self._n_columns,), (1, self._n_columns)):
                # It stays sparse, because an imported model may read an absent entry as missing.
                return row.reshape((1, self._n_columns))
            if self.model.schema.names is not None:
                row = get_named_values(row) or row
            elif isinstance(row, np.void):
                row = [row[name] for name in row.dtype.names or ()]
        if type(row) is dict or isinstance(row, Mapping):
            if self.model.schema.names is None:
                raise TypeError(
                    "The model was fitted without column names: give an array or a list."
                )
            # Another mapping type may return a default for a missing key.
            return row if type(row) is dict else dict(row)
        if isinstance(row, list | tuple):
            rows = list_to_array([row], self._needs_exact_integers)
        else:
            rows = np.asanyarray(row)[None]
        if rows.shape != (1, self._n_columns):
            raise ValueError(
                f"A row is a dict, or a 1-D array or list of {self._n_columns} values, but this "
                f"{type(row).__name__} has shape {rows.shape[1:]}."
            )
        return rows

    def _needs_unseen_check(self, n_rows: int) -> bool:
        min_rows = 1 if self._is_strict else MIN_BATCH_ROWS
        return n_rows >= min_rows and self.model.column_rates is not None

    # Kernels for small batches

    def _predict_small_batch(self, features: Array) -> Floats:
        raw_predictions, kernels = np.empty((len(features), self._n_outputs)), self._raw_kernels
        dtype = features.dtype
        kernel = kernels.get(dtype) or self._bind_kernel(kernels, make_row_predictor, dtype)
        kernel(raw_predictions, np.ascontiguousarray(features))
        return raw_predictions

    def _find_small_batch_leaves(self, features: Array) -> Array:
        """Return shape (n_trees, n_rows)."""
        leaves = np.empty((self.model.ensemble.n_trees, len(features)), np.int32)
        kernels, dtype = self._leaf_kernels, features.dtype
        kernel = kernels.get(dtype) or self._bind_kernel(kernels, make_leaf_predictor, dtype)
        kernel(leaves, np.ascontiguousarray(features))
        return leaves

    def _bind_kernel(
        self,
        kernels: dict[Any, Any],
        create_kernel: Callable[[CompactEnsemble, Any], Any],
        dtype: Any,
    ) -> Callable[..., Any]:
        if not self._bound_trees:
            cache = get_predictor_cache(self.model.ensemble)
            cache.check_feature_count(self._n_features)
            trees = replace(cache.get_compact_ensemble(), n_features=self._n_features)
            self._bound_trees.append((trees, cache))
        kernels[dtype] = create_kernel(self._bound_trees[0][0], dtype)
        return kernels[dtype]

    # Caches

    @cached_property
    def row_encoder(self) -> RowEncoder:
        return RowEncoder(self.model.schema)

    @cached_property
    def _n_features(self) -> int:
        return len(self.model.schema.n_categories)

    @cached_property
    def _has_names(self) -> bool:
        return has_string_names(self.model.schema.names)

    @cached_property
    def _needs_exact_integers(self) -> bool:
        return not self.model.schema.has_identity_encoders

    @cached_property
    def _single_row_shapes(self) -> tuple[tuple[int, ...] | None, ...]:
        """The shape that `_predict_single_row` accepts, indexed by `ndim`."""
        model = self.model
        if model.task == "regression":
            has_trivial_link = model.has_link("identity")
        elif model.task == "classification":
            has_trivial_link = model.has_link("logit")
        else:
            has_trivial_link = model.task == "ranking"
        needs_checks = model.has_offset or self._is_strict or not self.row_encoder.is_passthrough
        if needs_checks or not has_trivial_link or self._n_outputs > 1:
            return None, None, None
        return None, (self._n_features,), None if self._has_names else (1, self._n_features)

    @cached_property
    def _unseen_checker(self) -> UnseenChecker:
        assert self.model.column_rates
        return UnseenChecker(self.model.schema, self.model.column_rates)

    @cached_property
    def _spread_predictor(self) -> "Predictor":
        assert self.model.intervals
        return self.with_model(self.model.intervals.spread_model)


def squeeze_outputs(values: Floats) -> Floats:
    """Drop the last axis, which is that of the outputs, if its length is 1."""
    return values[..., 0] if values.shape[-1] == 1 else values
