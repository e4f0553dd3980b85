"""Shift the baseline prediction so that the predictions sum to the targets.

Shrunken steps on a log scale underestimate the total, by about 20% for rare, large targets.
"""

from dataclasses import replace

import numpy as np

from briskboost.boosting.dataset import Dataset, predict_row_subset
from briskboost.data.matrix import RowSubset
from briskboost.losses.numerics import log_mean_exp
from briskboost.model.model import Model
from briskboost.utils.dtypes import Floats

_MAX_HOLDOUT_SHIFT = 0.2


def match_target_total(
    model: Model,
    all_rows: Dataset,
    training: Dataset,
    raw_predictions: Floats | None,
    n_threads: int,
) -> Model:
    """Return the shifted `model`. `raw_predictions` are those of `all_rows`, if available."""
    shift = _compute_log_ratio(model, all_rows, raw_predictions, n_threads)
    if training is not all_rows:
        # A held-out outlier, not in the training rows, must not shift all rows.
        training_shift = _compute_log_ratio(model, training, None, n_threads)
        shift = np.where(np.abs(shift - training_shift) < _MAX_HOLDOUT_SHIFT, shift, training_shift)
    baseline = model.ensemble.baseline_prediction
    ensemble = replace(model.ensemble, baseline_prediction=baseline + shift)
    return replace(model, ensemble=ensemble, unadjusted_baseline=baseline)


def _compute_log_ratio(
    model: Model, dataset: Dataset, raw_predictions: Floats | None, n_threads: int
) -> Floats:
    """Return the log of the targets' total over the predictions' total, for each output."""
    if raw_predictions is None:
        rows = RowSubset(model.schema.transform(dataset.rows.X), dataset.rows.indices)
        raw_predictions = predict_row_subset(model.ensemble, rows, n_threads).T
        if dataset.offset is not None:
            raw_predictions = raw_predictions + dataset.offset.T
    observed = np.average(dataset.targets, axis=0, weights=dataset.weights)
    return np.log(observed) - [log_mean_exp(output, dataset.weights) for output in raw_predictions]
