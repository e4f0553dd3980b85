"""Choose which features of a date a model may read, when later rows will be predicted."""

from dataclasses import replace

import numpy as np

from briskboost.boosting.config import TrainingConfig
from briskboost.features.encoders import DatetimeEncoder
from briskboost.features.schema import Schema
from briskboost.tuning.ensemble_selection import FoldResult

DATE_PARTS = "instant", "month", "day", "weekday", "hour"
CANDIDATE_DATE_PARTS = (
    ("month", "day", "weekday", "hour"),
    DATE_PARTS,
    ("weekday", "hour"),
)
"""The instant extrapolates the latest mean, which helps only if that mean persists. The
month and day model yearly seasonality, but in a short history they only identify the instant."""
MAX_EXCESS_LOSS = 0.5
"""A candidate with this much more validation loss than the best one is rejected."""
_MIN_RELATIVE_GAIN = 0.1


def is_better_in_every_period(folds: list[FoldResult], other_folds: list[FoldResult]) -> bool:
    """Return whether `folds` have much less loss than `other_folds` in every validation period.

    Rows of one period are dependent, so the row count does not measure significance.
    """
    losses = np.array([min(fold.monitor.validation_losses) for fold in folds])
    other_losses = np.array([min(fold.monitor.validation_losses) for fold in other_folds])
    return bool((other_losses - losses > _MIN_RELATIVE_GAIN * np.abs(losses)).all())


def has_dates(schema: Schema) -> bool:
    return any(isinstance(encoder, DatetimeEncoder) for encoder in schema.encoders)


def restrict_dates(
    config: TrainingConfig, schema: Schema, parts: tuple[str, ...]
) -> TrainingConfig:
    """Return `config` under which trees read only these `parts` of each date."""
    date_columns = [
        i for i, encoder in enumerate(schema.encoders) if isinstance(encoder, DatetimeEncoder)
    ]
    offsets = [i for i, part in enumerate(DATE_PARTS) if part not in parts]
    excluded = np.add.outer(schema.transformer_indices.searchsorted(date_columns), offsets).ravel()
    if not len(excluded):
        return config
    groups = config.tree_params.interaction_groups or [np.arange(len(schema.n_categories))]
    allowed = [np.setdiff1d(group, excluded) for group in groups]
    if not any(map(len, allowed)):  # The only column is a monotone date.
        return config
    return replace(config, tree_params=replace(config.tree_params, interaction_groups=allowed))
