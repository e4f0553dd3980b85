"""The validated data of a fit, and the encoding of one split of it as features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from briskboost.boosting.callbacks import Scorer
from briskboost.boosting.checkpoint import CheckpointStore
from briskboost.boosting.config import FitConfig, TrainingConfig, create_training_config
from briskboost.boosting.dataset import Dataset, Split
from briskboost.boosting.trainer import Trainer
from briskboost.data.matrix import RowSubset
from briskboost.data.partitioned import collect_features
from briskboost.data.streams import CollectedTable
from briskboost.features.schema import Schema
from briskboost.features.target_encoding import (
    TargetEncodingFolds,
    encode_class_targets,
    encode_continuous_target,
    fit_statistics,
    project_targets,
)
from briskboost.losses import Loss, SeveralTargets
from briskboost.model.model import TaskName
from briskboost.model.plan import INDEPENDENT_ROWS, Validation
from briskboost.utils.dtypes import Array, Floats, Integers


@dataclass(frozen=True)
class FitData:
    """The validated inputs of a fit.

    The datasets hold the rows of positive weight. Their X is a table, not yet features.
    """

    task: TaskName
    loss: Loss
    """Not yet adapted to the data."""
    n_classes: int
    schema: Schema
    """It has no target statistics or derived features of this fit yet."""
    training: Dataset
    validation: Dataset | None
    groups: Array | None
    """The argument `groups`, for every row of the table."""
    sample_weight: Floats | None
    """The argument `sample_weight`, for every row of the table. It excludes class weights."""
    cv_split: tuple[Integers, Integers] | None = None
    """The training and validation rows of the table in the last split of `cv`."""
    structure: Validation = INDEPENDENT_ROWS
    """The dependence that was detected between the rows of `training`."""
    create_scorer: Callable[[Dataset, Loss], Scorer] | None = None
    """Binds `scoring` to a validation dataset and the adapted loss."""
    checkpoints: CheckpointStore | None = None

    @property
    def is_classification(self) -> bool:
        return self.task == "classification"

    def compute_strata(self) -> Array:
        """Return the stratum of each training row, which a holdout represents in proportion."""
        targets = self.training.targets
        if self.task == "survival":
            return np.signbit(targets).astype(np.int8)
        if self.is_classification and not isinstance(self.loss, SeveralTargets):
            return targets
        return np.zeros(len(targets), np.int8)

    def summarize_targets(self, targets: Array) -> Floats:
        """Return the low-dimensional targets that target encoding averages per category."""
        if self.task == "regression":
            columns = [encode_continuous_target(column) for column in np.atleast_2d(targets.T)]
            return project_targets(np.hstack(columns))
        if self.task == "ranking":
            return encode_continuous_target(targets[:, 0])
        if self.task == "survival":
            return np.column_stack([encode_continuous_target(np.abs(targets)), np.signbit(targets)])
        if isinstance(self.loss, SeveralTargets):
            return project_targets(targets.astype(np.float64))
        return encode_class_targets(targets, self.n_classes)


@dataclass(frozen=True)
class EncodedSplit:
    """One split of the rows as features, on which any number of models can be trained."""

    schema: Schema
    """With the target statistics of the training rows."""
    training: Dataset
    """The training rows before encoding."""
    trainer: Trainer
    scorer: Scorer | None

    def create_training_config(self, config: FitConfig, seed: int) -> TrainingConfig:
        trainer = self.trainer
        return create_training_config(config, self.schema, trainer.loss, trainer.training, seed)


def encode_split(
    data: FitData, split: Split, schema: Schema, loss: Loss, seed: int
) -> EncodedSplit:
    """Encode `split` by `schema`, with target statistics from its training rows only."""
    training, validation = split
    table = training.rows.X
    if schema.needs_statistics:
        targets = data.summarize_targets(training.targets)
        folds = TargetEncodingFolds.from_targets(targets, training.weights, seed, training.unit_ids)
        schema, X = fit_statistics(schema, table, training.row_selection, folds)
    else:
        X = schema.transform(table)
    encoded_validation = scorer = None
    if validation:
        X_val = X if validation.rows.X is table else schema.transform(validation.rows.X)
        encoded_validation = _replace_matrix(validation, X_val)
        scorer = data.create_scorer(validation, loss) if data.create_scorer else None
    trainer = Trainer(loss, _replace_matrix(training, X), encoded_validation, data.checkpoints)
    return EncodedSplit(schema, training, trainer, scorer)


def _replace_matrix(dataset: Dataset, X: Any) -> Dataset:
    rows = RowSubset(X, dataset.rows.indices)
    if isinstance(dataset.rows.X, CollectedTable):
        rows = RowSubset(collect_features(rows))
    return replace(dataset, rows=rows)
