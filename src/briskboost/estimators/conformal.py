"""Fit conformal prediction intervals, whose width depends on the row.

1. Get an out-of-fold error for every row.
2. On half of the rows, fit a model of the absolute error: the spread.
3. On the other half, record the errors divided by their spreads: the conformity scores.
"""

from dataclasses import replace

import numpy as np
from sklearn.base import clone

from briskboost.boosting.config import EARLY_STOPPING_PARAMETERS
from briskboost.boosting.dataset import Dataset
from briskboost.data.arguments import encode_groups
from briskboost.estimators.base import BaseGradientBoosting
from briskboost.estimators.validation import FitArguments
from briskboost.model.model import Calibration, IntervalModel, compute_conformal_quantile
from briskboost.utils.dtypes import Array, Floats

_N_FOLDS, _N_PERIODS = 5, 4
_MIN_ROWS = 100
_MAX_CALIBRATION_ROWS = 20_000
_ROWS_PER_KNOT, _MAX_KNOTS = 100, 20
_MIN_RELATIVE_ERROR = 1e-3  # Relative to the mean error.
_POWERS = 0.5, 0.75, 1.0
_DEFAULT_COVERAGE = 0.9
_SPREAD_PARAMETERS = {
    "loss": "gamma",
    "learning_rate": 0.05,
    "max_depth": 4,
    "min_samples_leaf": 30,
}
_SPREAD_EARLY_STOPPING = {"n_estimators": 2000, "n_iter_no_change": 30}


def fit_interval_model(
    estimator: BaseGradientBoosting,
    n_rounds: int | None,
    spread_estimator: BaseGradientBoosting,
    arguments: FitArguments,
    dataset: Dataset,
    seed: int,
) -> IntervalModel:
    """Fit the intervals of `estimator`, which trained `n_rounds`, or None if it is automatic.

    `spread_estimator` is an unfitted regressor with default parameters. `dataset` has the rows of
    `arguments`, and the dependence that was detected between them.
    """
    if dataset.counts is not None:  # Coverage is a fraction of the observations.
        n_rows = min(int(dataset.counts.sum()), 2 * _MAX_CALIBRATION_ROWS)
        sampled_counts = np.random.default_rng(seed).multinomial(
            n_rows, dataset.counts / dataset.counts.sum()
        )
        rows = np.arange(len(sampled_counts)).repeat(
            dataset.counts if n_rows == dataset.counts.sum() else sampled_counts
        )
        arguments = replace(arguments.take(rows), weights=None)
        dataset = replace(dataset.subset(rows), unit_ids=None)
    times = dataset.times if arguments.groups is None else None
    if arguments.groups is not None:
        groups = encode_groups(arguments.groups, "groups")
    elif dataset.block_ids is not None:
        groups = dataset.block_ids
    elif dataset.unit_ids is not None:
        groups = dataset.unit_ids
    else:
        groups = np.arange(len(arguments.y))
    distinct, groups = np.unique(groups if times is None else times, return_inverse=True)
    if len(groups) < _MIN_ROWS or len(distinct) <= (2 * _N_FOLDS if times is None else 4):
        raise ValueError(
            f"intervals=True needs {_MIN_ROWS} rows, with more than {2 * _N_FOLDS} groups or "
            f"4 distinct times if any. Got {len(groups)} rows and {len(distinct)} groups or times."
        )
    if times is None:
        sort_keys = np.random.default_rng(seed).permutation(len(distinct))[groups]
        splits = [
            (sort_keys % _N_FOLDS != fold, sort_keys % _N_FOLDS == fold) for fold in range(_N_FOLDS)
        ]
    else:
        # Each period is predicted from the earlier ones, and the latest rows calibrate.
        sort_keys, periods = -groups, groups * _N_PERIODS // len(distinct)
        splits = [(periods < fold, periods == fold) for fold in range(1, _N_PERIODS)]
    predictions = _predict_out_of_fold(estimator, n_rounds, arguments, splits)
    if times is not None:
        rows = np.flatnonzero(periods)
        arguments, sort_keys, predictions = arguments.take(rows), sort_keys[rows], predictions[rows]
    errors = np.abs(arguments.y.astype(np.float64) - predictions)
    clipped_errors = np.maximum(
        errors, _MIN_RELATIVE_ERROR * errors.mean() or np.finfo(np.float32).tiny
    )

    order = np.argsort(sort_keys, kind="stable")
    boundary = sort_keys[order[min(len(order) // 2, _MAX_CALIBRATION_ROWS)]]
    boundary = max(boundary, sort_keys.min() + 1)
    calibration_rows = np.flatnonzero(sort_keys < boundary)
    spread_rows = np.flatnonzero(sort_keys >= boundary)
    n_knots = min(_MAX_KNOTS, 1 + len(spread_rows) // _ROWS_PER_KNOT)
    knot_rows = np.array_split(spread_rows[np.argsort(predictions[spread_rows])], n_knots)
    knots = np.array([predictions[rows].mean() for rows in knot_rows])
    log_errors = np.log([clipped_errors[rows].mean() for rows in knot_rows])
    offset = np.interp(predictions, knots, log_errors)

    inherited = {name: getattr(estimator, name) for name in ("categorical_features", "n_jobs")}
    spread_estimator.set_params(
        **_SPREAD_PARAMETERS, **_SPREAD_EARLY_STOPPING, **inherited, random_state=seed, verbose=0
    )
    spread_estimator.fit(
        arguments.take(spread_rows).X, clipped_errors[spread_rows], offset=offset[spread_rows]
    )
    # Only the main model warns of unseen values.
    spread_estimator.model_ = replace(spread_estimator.model_, column_rates=None)
    spreads = spread_estimator.predict(
        arguments.take(calibration_rows).X, offset=offset[calibration_rows]
    )

    def compute_scores(power: float) -> Floats:
        return np.sort(errors[calibration_rows] / spreads**power)

    # The spread is itself uncertain, so a power of 1 does not always give the narrowest intervals.
    power = min(
        _POWERS,
        key=lambda power: (
            np.mean(spreads**power)
            * compute_conformal_quantile(compute_scores(power), _DEFAULT_COVERAGE)
        ),
    )
    calibration = Calibration(knots, log_errors, power, compute_scores(power))
    return IntervalModel(
        spread_estimator.model_, spread_estimator.get_params(deep=False), calibration
    )


def _predict_out_of_fold(
    estimator: BaseGradientBoosting,
    n_rounds: int | None,
    arguments: FitArguments,
    splits: list[tuple[Array, Array]],
) -> Floats:
    fold_estimator = clone(estimator).set_params(cv=None)  # Its splits may be of all the rows.
    if n_rounds is not None:
        fold_estimator.set_params(**dict.fromkeys(EARLY_STOPPING_PARAMETERS), n_estimators=n_rounds)
        fold_estimator.set_params(time_column=None)
    fold_estimator.set_params(
        intervals=False, warm_start=False, on_unseen="neutral", callbacks=None
    )
    predictions = np.empty(len(arguments.y))
    for masks in splits:
        training, validation = (arguments.take(np.flatnonzero(mask)) for mask in masks)
        groups = training.groups if n_rounds is None else None
        fold_estimator.fit(
            training.X, training.y, training.weights, offset=training.offset, groups=groups
        )
        # A fold of whole groups may have only unseen ids, which must not give a warning.
        fold_estimator.model_ = replace(fold_estimator.model_, column_rates=None)
        predictions[masks[1]] = fold_estimator.predict(validation.X, offset=validation.offset)
    return predictions
