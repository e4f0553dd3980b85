"""The base class of the estimators: their parameters, `fit`, and the methods that they share."""

import copy
import functools
import inspect
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted

from briskboost.boosting.callbacks import Callback, TrainingMonitor, open_progress_display
from briskboost.boosting.checkpoint import CheckpointStore
from briskboost.boosting.config import FitConfig, TrainingConfig
from briskboost.boosting.constraints import find_monotonic_columns
from briskboost.boosting.dataset import Dataset, Split
from briskboost.boosting.fit_data import EncodedSplit, FitData, encode_split
from briskboost.boosting.node_counts import recompute_node_counts
from briskboost.data.arguments import read_offset
from briskboost.data.matrix import RowSubset
from briskboost.data.table import Table, TableLike
from briskboost.estimators import warm_start
from briskboost.estimators.fit_cache import CacheKey, FitCache
from briskboost.estimators.parameters import (
    check_holdout_parameters,
    check_parameter_combinations,
    choose_seed,
    describe_unknown_parameters,
    suggest_parameter_names,
)
from briskboost.estimators.partitioned import (
    PredictorMethod,
    predict_partitions,
    predict_raw_with_arguments,
)
from briskboost.estimators.scorer import create_scorer
from briskboost.estimators.validation import (
    FitArguments,
    check_cluster_loss,
    check_input_supported,
    check_validation_targets,
    drop_zero_weight_rows,
    find_last_split,
    is_partitioned,
    learn_schema,
    open_inputs,
)
from briskboost.features.categories import (
    drop_unused_labels,
    encode_ordered_categories,
    select_large_categories,
)
from briskboost.features.column_checks import check_columns, has_string_names
from briskboost.features.schema import AnyTable
from briskboost.losses import Gaussian, LinkOnly, Loss
from briskboost.model.column_rates import TrainingProfile
from briskboost.model.ensemble import Ensemble
from briskboost.model.model import Model, TaskName
from briskboost.model.plan import Plan, Validation
from briskboost.predictor.predictor import Predictor, RowLike, squeeze_outputs
from briskboost.serialization.model_file import strip_user_code, write_model
from briskboost.tuning.validation import (
    EarlyStoppingConfig,
    choose_automatic_splits,
    choose_early_stopping,
    choose_rounds_without_holdout,
    compute_holdout_digest,
    create_splitter,
    describe_validation,
    detect_structure,
    split_holdout,
)
from briskboost.utils.dtypes import Array, Floats, Integers
from briskboost.utils.sklearn_private import validate_parameter_constraints

_CONFIG_FIELDS = [field.name for field in fields(FitConfig)]


class TargetSpec(NamedTuple):
    """What is needed to encode and check `y` and `offset`."""

    loss: Loss
    classes: Array
    has_offset: bool


class FitInputs(NamedTuple):
    """The validated inputs of one call to `fit`."""

    config: FitConfig
    arguments: FitArguments
    data: FitData
    untrained: Model
    """The fields of the result that are known before training. It has no trees."""
    previous: Model | None
    """The model that `warm_start` continues."""


class BaseGradientBoosting(AutoRequestMixin, BaseEstimator, ABC):
    """Base class of the four estimators. A subclass defines its task and encodes its targets."""

    _task: ClassVar[TaskName]
    _losses: ClassVar[dict[str, Callable[[], Loss]]]
    """The loss constructors by name. The first is the default."""
    _predictor: Predictor | None = None
    """All fitted state: it holds `model_`."""
    _fit_cache: tuple[FitCache, CacheKey] | None = None

    @suggest_parameter_names
    def __init__(
        self,
        *,
        loss: str | Loss | None = None,
        n_estimators: int | None = None,
        effort: str | None = None,
        learning_rate: float | None = None,
        subsample: float | None = None,
        sampling: str | None = None,
        max_depth: int | None = None,
        max_leaf_nodes: int | None = None,
        symmetric: bool | None = None,
        random_thresholds: bool | None = None,
        min_samples_leaf: int | None = None,
        max_features: int | float | str | None = None,
        l1_regularization: float | None = None,
        l2_regularization: float | None = None,
        min_split_gain: float | None = None,
        max_bins: int | None = None,
        step: str = "newton",
        line_search: bool = False,
        vector_leaves: bool | None = None,
        monotonic_cst: Any = None,
        interaction_cst: Any = None,
        class_weight: dict[Any, float] | str | None = None,
        intervals: bool = False,
        categorical_features: ArrayLike | None = None,
        on_unseen: str = "neutral",
        n_iter_no_change: int | None = None,
        validation_fraction: float | None = None,
        scoring: str | Callable[..., float] | None = None,
        cv: Any = None,
        time_column: str | int | bool | None = None,
        warm_start: bool = False,
        n_jobs: int | None = None,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
        verbose: int | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> None:
        self.loss = loss
        self.n_estimators = n_estimators
        self.effort = effort
        self.learning_rate = learning_rate
        self.subsample = subsample
        self.sampling = sampling
        self.max_depth = max_depth
        self.max_leaf_nodes = max_leaf_nodes
        self.symmetric = symmetric
        self.random_thresholds = random_thresholds
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.l1_regularization = l1_regularization
        self.l2_regularization = l2_regularization
        self.min_split_gain = min_split_gain
        self.max_bins = max_bins
        self.step = step
        self.line_search = line_search
        self.vector_leaves = vector_leaves
        self.monotonic_cst = monotonic_cst
        self.interaction_cst = interaction_cst
        self.class_weight = class_weight
        self.intervals = intervals
        self.categorical_features = categorical_features
        self.on_unseen = on_unseen
        self.n_iter_no_change = n_iter_no_change
        self.validation_fraction = validation_fraction
        self.scoring = scoring
        self.cv = cv
        self.time_column = time_column
        self.warm_start = warm_start
        self.n_jobs = n_jobs
        self.device = device
        self.random_state = random_state
        self.verbose = verbose
        self.callbacks = callbacks

    # Fitting

    @suggest_parameter_names
    def fit(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        X_val: TableLike | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
        offset_val: ArrayLike | None = None,
        groups_val: ArrayLike | None = None,
        checkpoint: str | os.PathLike[str] | CheckpointStore | None = None,
    ) -> Self:
        """Fit the model. If this fails or is interrupted, the estimator stays as it was.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            An array, a list of rows, a sparse matrix, or a pandas, Polars or Arrow table. For data
            beyond memory, a `Parquet`, a `Batches` or a Dask collection; `y`, `sample_weight`,
            `offset` and `groups` may then be names of its columns.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            The targets, as the class describes them.
        sample_weight : array-like of shape (n_rows,), default=None
            Nonnegative weights. A row of zero weight is ignored.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Prediction then requires an offset too.
        groups : array-like of shape (n_rows,), default=None
            A ranker's queries, or ids whose rows a holdout keeps together.
        X_val : table, default=None
            Rows that are scored after every round. Early stopping uses them instead of a holdout.
        y_val : array-like, default=None
            The targets of `X_val`.
        sample_weight_val : array-like, default=None
            The weights of `X_val`.
        offset_val : array-like, default=None
            The offset of `X_val`.
        groups_val : array-like, default=None
            Ranker only. The queries of `X_val`.
        checkpoint : str or path, default=None
            A directory to save progress in. The same fit resumes from it after an interruption.

        Returns
        -------
        self
            The fitted estimator.
        """
        arguments, validation_arguments = FitArguments(X, y, sample_weight, offset, groups), None
        validation_values = X_val, y_val, sample_weight_val, offset_val, groups_val
        if any(value is not None for value in validation_values):
            validation_arguments = FitArguments(*validation_values, suffix="_val")
        self._validate_params()
        config = self._create_config()
        check_parameter_combinations(config, self.callbacks)
        check_holdout_parameters(
            config, self._task, validation_arguments is not None, groups is not None
        )
        check_input_supported(config, arguments.X, checkpoint is not None, self.random_state)
        if checkpoint is None or isinstance(checkpoint, CheckpointStore):
            checkpoints = checkpoint  # A store that several fits share is cleared by its owner.
        else:
            checkpoints = CheckpointStore(checkpoint)
        with open_inputs(arguments, validation_arguments) as opened:
            model = self._fit_model(self._read_inputs(config, *opened, checkpoints))
        if checkpoints is not None and checkpoints is not checkpoint:
            checkpoints.clear()
        self.model_ = model
        return self

    def attach_fit_cache(self, cache: FitCache, key: CacheKey) -> None:
        """Make `fit` share bins and trees with other fits on the same rows.

        This is for `BoostingSearchCV`, and is not a stable interface.

        Parameters
        ----------
        cache : FitCache
            The cache that the fits share.
        key : CacheKey
            Identifies what this estimator has in common with the others.
        """
        self._fit_cache = cache, key

    def _fit_model(self, inputs: FitInputs) -> Model:
        data, previous = inputs.data, inputs.previous
        is_strict = self.on_unseen == "warn"
        if previous and previous.column_rates:
            is_strict = previous.column_rates.is_strict
        profile = TrainingProfile(data.schema, data.training.rows, is_strict)
        inputs = inputs._replace(data=_analyze_rows(inputs.config, data, previous))
        if inputs.config.is_automatic:
            model = self._fit_automatic(inputs)
        else:
            model = self._fit_literal(inputs)
        model = replace(model, column_rates=profile.compute_rates(model.schema, model.ensemble))
        if is_strict and data.validation and isinstance(data.validation.rows.X, Table):
            create_predictor(model, self).encode_table(data.validation.rows.X)  # It warns.
        return model

    def _fit_automatic(self, inputs: FitInputs) -> Model:
        from briskboost.tuning.auto_fit import AutomaticFit

        config, data, seed = inputs.config, inputs.data, choose_seed(self.random_state)
        splits = choose_automatic_splits(config, data, seed)
        if not splits.trials:
            n_rows = len(data.training.rows)
            stopping = choose_rounds_without_holdout(config, n_rows)
            # The literal default would leave a tiny table without any split.
            min_samples_leaf = config.min_samples_leaf or min(10, n_rows // 20 + 1)
            inputs = inputs._replace(config=replace(config, min_samples_leaf=min_samples_leaf))
            return self._fit_single_model(inputs, (data.training, None), stopping, seed)
        _check_early_stopping_metric(config, data.loss)
        loss = self._adapt_loss(data.loss, data.training)
        with open_progress_display(self.verbose) as display:
            auto_fit = AutomaticFit(config, data, loss, seed, [*(self.callbacks or ()), *display])
            result = auto_fit.run(splits)
        member_config = replace(config, **result.members[0].parameters)
        training_config = result.split.create_training_config(member_config, 0)
        model = _create_model(
            inputs, result.ensemble, loss, result.split, training_config, result.monitor
        )
        model = replace(model, seed=seed, members=result.members, validation=auto_fit.validation)
        return self._finalize_model(model, inputs, result.split.training, None)

    def _fit_literal(self, inputs: FitInputs) -> Model:
        config, data, previous = inputs.config, inputs.data, inputs.previous
        training, validation = data.training, data.validation
        stopping = choose_early_stopping(config, len(training.rows), validation is not None)
        if previous and stopping.holdout_fraction:
            seed = previous.seed  # Another seed would hold out rows that the model has seen.
        else:
            seed = choose_seed(self.random_state)
        holdout_digest = None
        if stopping.holdout_fraction:
            training, validation = split_holdout(data, stopping.holdout_fraction, seed)
            if validation is None:
                stopping = choose_rounds_without_holdout(config, len(training.rows))
            else:
                holdout_digest = compute_holdout_digest(validation)
        if previous:
            warm_start.check_same_holdout(previous, holdout_digest)
        if stopping.n_iter_no_change:
            _check_early_stopping_metric(config, data.loss)
        model = self._fit_single_model(inputs, (training, validation), stopping, seed)
        return replace(model, holdout_digest=holdout_digest)

    def _fit_single_model(
        self, inputs: FitInputs, split: Split, stopping: EarlyStoppingConfig, seed: int
    ) -> Model:
        config, data, previous = inputs.config, inputs.data, inputs.previous
        training, validation = split
        loss = self._adapt_loss(data.loss, training)
        if self._fit_cache and not self.callbacks:
            cache, key = self._fit_cache
            encoded = cache.encode_split(key, config, inputs.arguments.X, data, split, loss, seed)
        else:
            encoded = encode_split(data, split, data.schema, loss, seed)
        if previous and config.vector_leaves is None:
            config = replace(config, vector_leaves=previous.ensemble.leaf_width > 1)
        training_config, start = encoded.create_training_config(config, seed), None
        if previous:
            warm_start.check_compatible(
                previous, stopping.max_rounds, encoded.schema, training_config
            )
            start = warm_start.restore_ensemble(previous, encoded.schema)
        # With target statistics, the training rows' features differ from those of prediction.
        needs_raw_predictions = loss.keeps_total and not (
            validation or encoded.schema.needs_statistics
        )
        with open_progress_display(self.verbose) as display:
            monitor = TrainingMonitor(
                stopping.max_rounds,
                stopping.n_iter_no_change,
                loss.score_factor,
                [*(self.callbacks or ()), *display],
                *warm_start.get_score_history(previous),
                encoded.scorer,
            )
            result = encoded.trainer.train(training_config, monitor, start, needs_raw_predictions)
        model = _create_model(inputs, result.ensemble, loss, encoded, training_config, monitor)
        validation_scores = model.validation_scores if validation else np.empty(0)
        model = replace(model, seed=seed, validation_scores=validation_scores)
        return self._finalize_model(model, inputs, encoded.training, result.raw_predictions)

    def _adapt_loss(self, loss: Loss, training: Dataset) -> Loss:
        """Return the loss to train with, whose settings may be estimated from `training`."""
        self._check_training_targets(training.targets)
        adapted = loss.adapted_to(
            training.targets, training.weights, training.compute_raw_offset(loss)
        )
        check_cluster_loss(adapted, training)
        return adapted

    # Reading the arguments of fit

    def _create_config(self) -> FitConfig:
        return FitConfig(**{name: getattr(self, name) for name in _CONFIG_FIELDS})

    def _read_inputs(
        self,
        config: FitConfig,
        arguments: FitArguments,
        validation_arguments: FitArguments | None,
        checkpoints: CheckpointStore | None = None,
    ) -> FitInputs:
        previous = self._predictor.model if self.warm_start and self._predictor else None
        if validation_arguments:
            arguments = replace(arguments, y_val=validation_arguments.y)
        table, arguments = self._open_table(arguments)
        if isinstance(self.loss, Loss) and not self._accepts_loss(self.loss):
            raise ValueError(f"{self.loss!r} is a loss for {self.loss.task}, not {self._task}.")
        classes = previous.classes if previous else self._find_classes(arguments)
        loss = requested_loss = self._choose_loss(arguments, classes)
        if previous:
            check_columns(table, previous.schema, type(self).__name__)
            warm_start.check_same_loss(previous, loss)
            if isinstance(loss, Gaussian):  # Its trees are in units of the scale that it found.
                loss = previous.loss
        has_offset = previous.has_offset if previous else arguments.offset is not None
        spec = TargetSpec(loss, classes, has_offset)
        training = self._create_dataset(table, arguments, arguments, spec)
        if previous:
            schema = previous.schema
        else:
            schema = learn_schema(training, self.categorical_features, self.on_unseen)
        validation = None
        if validation_arguments:
            validation_arguments.check_complete(self._task)
            table, validation_arguments = self._open_table(validation_arguments)
            check_columns(table, schema, type(self).__name__)
            check_validation_targets(validation_arguments, arguments)
            validation = self._create_dataset(table, validation_arguments, arguments, spec)
        untrained = Model(
            self._task,
            schema,
            Ensemble.from_baseline(np.zeros(loss.n_outputs)),
            loss,
            classes,
            has_offset=has_offset,
            requested_loss=repr(requested_loss),
            file_metadata=previous.file_metadata if previous else None,
        )
        scorer_factory = None
        if self.scoring is not None:
            scorer_factory = functools.partial(
                create_scorer,
                self.scoring,
                self._copy_with_predictor,
                create_predictor(untrained, self),
                validation_arguments or arguments,
            )
        data = FitData(
            task=self._task,
            loss=loss,
            n_classes=len(classes),
            schema=schema,
            training=training,
            validation=validation,
            groups=arguments.groups,
            sample_weight=arguments.weights,
            cv_split=find_last_split(self.cv, arguments, untrained.is_classifier),
            create_scorer=scorer_factory,
            checkpoints=checkpoints,
        )
        return FitInputs(config, arguments, data, untrained, previous)

    def _open_table(self, arguments: FitArguments) -> tuple[AnyTable, FitArguments]:
        table = arguments.open_table(self.n_jobs)
        return table, self._read_labels(arguments.validate(len(table), type(self).__name__))

    def _create_dataset(
        self, table: AnyTable, arguments: FitArguments, training: FitArguments, spec: TargetSpec
    ) -> Dataset:
        """Return the rows of positive weight. `arguments` is `training`, or the validation set."""
        targets, offset = self._encode_targets(arguments, spec), arguments.offset
        offset_name = f"offset{arguments.suffix}"
        if (offset is not None) != spec.has_offset:
            raise ValueError(
                f"{offset_name} must be given if, and only if, the model has an offset."
            )
        if offset is not None:
            offset = read_offset(offset, len(table), spec.loss.n_outputs, offset_name)
        weights = self._compute_weights(arguments, targets, training, spec)
        dataset = drop_zero_weight_rows(
            Dataset(RowSubset(table), targets, weights, offset), f"sample_weight{arguments.suffix}"
        )
        spec.loss.check_targets(dataset.targets, f"y{arguments.suffix}")
        return dataset

    # Hooks that a subclass overrides for its task

    @abstractmethod
    def _encode_targets(self, arguments: FitArguments, spec: TargetSpec) -> Array:
        """Return `y` in the form that the loss takes."""

    def _read_labels(self, arguments: FitArguments) -> FitArguments:
        """A classifier reads its labels once, for both its classes and its targets."""
        return arguments

    def _find_classes(self, arguments: FitArguments) -> Array:
        return np.empty(0)

    def _accepts_loss(self, loss: Loss) -> bool:
        return loss.task == self._task or isinstance(loss, LinkOnly)

    def _choose_loss(self, arguments: FitArguments, classes: Array) -> Loss:
        loss = self.loss or next(iter(self._losses))
        if isinstance(loss, str):
            return self._losses[loss]()
        if isinstance(loss, LinkOnly):
            raise ValueError(
                "The loss's code was not saved with the model. To fit, set loss again."
            )
        return loss

    def _compute_weights(
        self, arguments: FitArguments, targets: Array, training: FitArguments, spec: TargetSpec
    ) -> Floats | None:
        return arguments.weights

    def _check_training_targets(self, targets: Array) -> None:
        """Raise if nothing can be learned from `targets`."""

    def _finalize_model(
        self, model: Model, inputs: FitInputs, training: Dataset, raw_predictions: Floats | None
    ) -> Model:
        """Post-process `model`. `raw_predictions` may be given if `training` is all the rows."""
        return model

    # Prediction

    def predict(self, X: TableLike, *, offset: ArrayLike | None = None) -> Array:
        """Predict each row of `X`.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Returns
        -------
        ndarray of shape (n_rows,)
            A classifier gives labels, or 0 and 1 of shape (n_rows, n_labels) for multi-label. A
            ranker gives scores: within a query, the highest comes first. A survival model gives
            the relative risk with the Cox loss, and otherwise the median time.
        """
        return self._call_predictor(Predictor.predict, X, offset)

    def predict_row(self, row: RowLike, *, offset: ArrayLike | None = None) -> Any:
        """Predict one row, in microseconds.

        Parameters
        ----------
        row : dict, list or ndarray of shape (n_columns,)
            The values by column name, or in the order of the columns.
        offset : float or array-like of shape (n_outputs,), default=None
            Added to the raw prediction. Required if, and only if, `fit` had an offset.

        Returns
        -------
        scalar or list
            What `predict` gives for that row.
        """
        return (self._predictor or self._get_predictor()).predict_row(row, offset)

    def staged_predict(self, X: TableLike, *, offset: ArrayLike | None = None) -> Iterator[Array]:
        """Predict each row of `X` after every round.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.

        Yields
        ------
        ndarray
            What `predict` gives with the rounds so far.
        """
        return self._predict_staged(X, offset, self.model_.convert_to_predictions)

    def apply(self, X: TableLike) -> Array:
        """Return the leaf that each row reaches in each tree.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_rows, n_rounds, n_trees_per_round)
            Node indices. Except in a classifier, the last axis is dropped if its length is 1.
        """
        return self._call_predictor(Predictor.predict_leaves, X)

    def shap_values(self, X: TableLike) -> Floats:
        """Return each column's exact contribution to each raw prediction.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_rows, n_columns) or (n_rows, n_columns, n_outputs)
            The columns are those of `X`, in its order. A row's values, `expected_value_` and any
            offset sum to its raw prediction.
        """
        from briskboost.explain.shap_values import compute_shap_values

        return self._call_predictor(compute_shap_values, X)

    def shap_interaction_values(self, X: TableLike) -> Floats:
        """Return the SHAP values split among pairs of columns.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_rows, n_columns, n_columns) or with a last axis of n_outputs
            Main effects are on the diagonal, and half of each interaction is on either side of it.
        """
        from briskboost.explain.shap_values import compute_shap_values

        return self._call_predictor(functools.partial(compute_shap_values, interactions=True), X)

    def _get_predictor(self) -> Predictor:
        """Return the predictor for the current `n_jobs` and `device`, or raise NotFittedError."""
        predictor = self._predictor
        if (
            predictor is None
            or predictor.n_jobs != self.n_jobs
            or predictor.accelerator is not _ACCELERATORS.get(self.device)
        ):
            predictor = self._predictor = create_predictor(self.model_, self)
        return predictor

    def _copy_with_predictor(self, predictor: Predictor) -> Self:
        estimator = copy.copy(self)
        estimator._predictor = predictor
        return estimator

    def _call_predictor(self, method: PredictorMethod, X: TableLike, offset: Any = None) -> Any:
        """Call `method` on `X` or, if that is not in memory, on each of its partitions."""
        predictor = self._get_predictor()
        if type(X) is not np.ndarray and is_partitioned(type(X)):
            return predict_partitions(predictor, method, X, offset)
        return method(predictor, X) if offset is None else method(predictor, X, offset)

    def _predict_staged(
        self, X: TableLike, offset: ArrayLike | None, convert: Callable[[Floats], Array]
    ) -> Iterator[Array]:
        predictor = self._get_predictor()
        if is_partitioned(type(X)):
            raise TypeError("This method needs X in memory. Call it on each partition.")
        return predictor.predict_staged(X, offset, convert)

    def _predict_for_score(
        self, arguments: FitArguments, returns_raw: bool = False
    ) -> tuple[Array, FitArguments]:
        """Return the predictions, and the arguments of `score` in memory, validated as in `fit`."""
        predictor = self._get_predictor()
        if is_partitioned(type(arguments.X)):
            predictions, arguments = predict_raw_with_arguments(predictor, arguments)
            if not returns_raw:
                predictions = predictor.model.convert_to_predictions(predictions)
        elif returns_raw:
            predictions = predictor.predict_raw(arguments.X, arguments.offset)
        else:
            predictions = self.predict(arguments.X, offset=arguments.offset)
        return predictions, arguments.validate(len(predictions), type(self).__name__)

    def _get_target_spec(self) -> TargetSpec:
        model = self.model_
        return TargetSpec(model.loss, model.classes, model.has_offset)

    # Persistence

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file of plain data, which `briskboost.load` reads.

        Parameters
        ----------
        path : str or path
            The file to write. An existing one is replaced atomically.
        """
        parameters = {name: getattr(self, name) for name in DEFAULT_PARAMETERS}
        write_model(Path(path), self.model_, parameters)

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX model that predicts from the raw columns.

        Parameters
        ----------
        path : str or path
            The file to write. docs/serving.md lists the model's inputs and outputs.
        """
        from briskboost.interop.onnx.export import write_onnx

        write_onnx(self.model_, Path(path))

    # Fitted attributes

    @property
    def model_(self) -> Model:
        """The fitted state as one immutable object."""
        if self._predictor is None:
            check_is_fitted(self)
        assert self._predictor
        return self._predictor.model

    @model_.setter
    def model_(self, model: Model) -> None:
        self._predictor = create_predictor(model, self)

    @property
    def n_estimators_(self) -> int:
        """The number of rounds that were kept."""
        return self.model_.ensemble.n_rounds

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return self.model_.n_columns

    @property
    def feature_names_in_(self) -> Array:
        """The column names, if all are strings."""
        names = self.model_.schema.names
        if not has_string_names(names):
            raise AttributeError("The model was not fitted on columns whose names are strings.")
        return np.array(names, object)

    @property
    def feature_importances_(self) -> Floats:
        """Each column's fraction of the total split gain. All zero if there are no splits."""
        return self.model_.compute_feature_importances()

    @property
    def expected_value_(self) -> float | Floats:
        """The mean raw prediction of the training rows without offsets, for each output."""
        from briskboost.explain.shap_values import compute_expected_values

        return squeeze_outputs(compute_expected_values(self.model_))[()]

    @property
    def train_score_(self) -> Floats:
        """The loss's score on the training rows after each round."""
        return self.model_.train_scores

    @property
    def validation_score_(self) -> Floats:
        """The score on the validation rows after each round. Empty without such rows."""
        return self.model_.validation_scores

    @property
    def plan_(self) -> Plan:
        """What an automatic fit chose."""
        plan = self._predictor.model.plan if self._predictor else None
        if plan is None:
            raise AttributeError("Only a model that was fitted automatically has a plan_.")
        return plan

    # scikit-learn's protocols

    def set_params(self, **parameters: Any) -> Self:
        """Set parameters of the estimator.

        Parameters
        ----------
        **parameters
            Any parameters of the constructor.

        Returns
        -------
        self
            The estimator.
        """
        if message := describe_unknown_parameters(parameters, self._get_param_names()):
            raise ValueError(message)
        return super().set_params(**parameters)

    def get_metadata_routing(self) -> Any:
        """Return the metadata that each method requests.

        Returns
        -------
        MetadataRequest
            With scikit-learn's auto-requests enabled, it includes offsets and validation data.
        """
        requests = super().get_metadata_routing()
        requests.fit.add_auto_request("X_val", "y_val", "sample_weight_val", "offset_val")
        for method in ("fit", "predict", "predict_proba", "decision_function", "score"):
            if "offset" in (request := getattr(requests, method)).requests:
                request.add_auto_request("offset")
        if self._task == "ranking":  # Its fit and score require the queries.
            requests.fit.add_auto_request("groups", "groups_val")
            requests.score.add_auto_request("groups")
        return requests

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:
        """scikit-learn reads the signature on each call, which takes as long as several trees."""
        return super()._get_param_names()

    def _validate_params(self) -> None:
        """Validate only the parameters that were set, because validation is slow."""
        changed = {
            name: value
            for name, value in self.get_params(deep=False).items()
            if name not in DEFAULT_PARAMETERS or value is not DEFAULT_PARAMETERS[name]
        }
        validate_parameter_constraints(self._parameter_constraints, changed, type(self).__name__)

    def __sklearn_is_fitted__(self) -> bool:
        return self._predictor is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        tags.input_tags.sparse = True
        return tags


DEFAULT_PARAMETERS = {
    name: parameter.default
    for name, parameter in inspect.signature(BaseGradientBoosting.__init__).parameters.items()
    if name != "self"
}


def _predict_on_gpu(ensemble: Ensemble, features: RowSubset, n_threads: int) -> Floats:
    from briskboost.engines.cuda.predictor import predict_raw

    return predict_raw(ensemble, features, n_threads)


_ACCELERATORS = {"cuda": _predict_on_gpu}


def create_predictor(model: Model, estimator: BaseGradientBoosting) -> Predictor:
    """Return a predictor of `model`, with the `n_jobs` and the `device` of `estimator`."""
    accelerator = _ACCELERATORS.get(estimator.device)
    return Predictor(model, estimator.n_jobs, accelerator, type(estimator).__name__)


def split_table(
    estimator: BaseGradientBoosting, arguments: FitArguments, fraction: float
) -> tuple[Validation, list[tuple[Integers, Floats | None]]] | None:
    """Return how an automatic fit would hold out `fraction` of a table, or None if it cannot.

    The training and the validation subset are each given as row indices and those rows' weights.
    """
    automatic: BaseGradientBoosting = clone(estimator)
    automatic.set_params(n_estimators=None, cv=None, class_weight=None, intervals=False)
    config = automatic._create_config()
    with open_inputs(arguments, None) as opened:
        data = automatic._read_inputs(config, *opened).data
        data = detect_structure(config, data, data.schema)
    splitter = create_splitter(data, choose_seed(automatic.random_state or 0))
    training, validation = splitter.split(fraction)
    if validation is None:
        return None
    subsets = [(subset.get_table_indices(), subset.weights) for subset in (training, validation)]
    return describe_validation(data), subsets


def _analyze_rows(config: FitConfig, data: FitData, previous: Model | None) -> FitData:
    """Detect the dependence between the rows, and choose the categories to encode by it."""
    schema, table, rows = data.schema, data.training.rows.X, data.training.row_selection
    if previous:
        schema = warm_start.relearn_schema(schema, table, rows)
    data = detect_structure(config, data, schema)
    if schema.needs_statistics:
        dataset, reports_unseen = data.training, config.on_unseen != "neutral"
        schema = select_large_categories(
            schema, table, rows, dataset.unit_ids, dataset.counts, reports_unseen
        )
    if config.monotonic_cst is not None:
        schema = encode_ordered_categories(
            schema, table, find_monotonic_columns(schema, config.monotonic_cst)
        )
    if previous:
        schema = warm_start.restore_unused_columns(previous, schema)
    return replace(data, schema=schema)


def _create_model(
    inputs: FitInputs,
    ensemble: Ensemble,
    loss: Loss,
    split: EncodedSplit,
    training_config: TrainingConfig,
    monitor: TrainingMonitor,
) -> Model:
    """Complete `inputs.untrained` with the results of training on `split`."""
    if training_config.split_params.sample_by_gradient:
        # Each tree's sample was biased to large gradients, so its counts would bias SHAP values.
        ensemble = recompute_node_counts(
            ensemble, split.trainer.training.rows, training_config.n_threads
        )
    schema = split.schema
    if inputs.config.on_unseen == "neutral":
        schema = drop_unused_labels(schema, ensemble.find_used_features())
    return replace(
        inputs.untrained,
        schema=schema,
        ensemble=ensemble,
        loss=strip_user_code(loss),
        constraints_digest=training_config.constraints_digest,
        train_scores=np.array(monitor.train_scores),
        validation_scores=np.array(monitor.validation_scores),
    )


def _check_early_stopping_metric(config: FitConfig, loss: Loss) -> None:
    if config.scoring is None and math.isnan(loss.score_factor):
        raise ValueError(
            f"{loss!r} has no formula for early stopping. Pass a formula, or set scoring, "
            "or set n_estimators alone."
        )
