"""Choose the weights of several models by their joint validation loss, and merge the models."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from briskboost.boosting.callbacks import TrainingMonitor
from briskboost.boosting.trainer import Trainer
from briskboost.model.ensemble import Ensemble
from briskboost.predictor.batch import add_rounds
from briskboost.utils.dtypes import Floats

_CANDIDATE_SCALES = [0.0, *(2 ** (exponent / 4) for exponent in range(-12, 13))]


def choose_weights(
    compute_loss: Callable[[Floats], float], n_models: int, n_selections: int
) -> Floats:
    """Select models greedily with replacement, to minimize the average's loss (Caruana, 2004).

    A step may also select no model, which shrinks all of them toward the baseline prediction.
    """
    counts, choices = np.zeros(n_models), np.eye(n_models + 1, n_models)
    for n_selected in range(1, n_selections + 1):
        counts = min(counts + choices, key=lambda candidate: compute_loss(candidate / n_selected))
    return counts / n_selections


def merge_ensembles(ensembles: Sequence[Ensemble], weights: Sequence[float]) -> Ensemble:
    """Return the weighted sum of ensembles that have the same baseline prediction.

    Their rounds are interleaved, so that any prefix of the sum is a sum of their prefixes.
    """
    trees_per_round = ensembles[0].trees_per_round
    relative_rounds = [
        (np.arange(ensemble.n_trees) // trees_per_round + 0.5) / ensemble.n_rounds
        for ensemble in ensembles
    ]
    order = np.argsort(np.concatenate(relative_rounds), kind="stable")
    node_counts = np.concatenate([np.diff(ensemble.tree_starts) for ensemble in ensembles])
    starts = np.append(0, np.cumsum(node_counts[order]))
    source_starts = (np.cumsum(node_counts) - node_counts)[order]
    # For each merged node, its index among the concatenated nodes.
    source_indices = np.repeat(source_starts - starts[:-1], node_counts[order])
    source_indices += np.arange(len(source_indices))

    nodes = np.concatenate([ensemble.nodes for ensemble in ensembles])[source_indices]
    values = np.concatenate(
        [weight * ensemble.values for weight, ensemble in zip(weights, ensembles, strict=True)]
    )
    bitsets = np.concatenate(
        [
            ensemble.bitsets[
                ensemble.nodes["threshold"][ensemble.nodes["is_categorical"] > 0].astype(int)
            ]
            for ensemble in ensembles
        ]
    )
    is_categorical = nodes["is_categorical"] > 0
    bitsets = bitsets[np.argsort(np.argsort(source_indices[is_categorical]))]
    nodes["threshold"][is_categorical] = np.arange(len(bitsets))
    node_weights = np.repeat(weights, [len(ensemble.nodes) for ensemble in ensembles])
    nodes["gain"] *= node_weights[source_indices]
    return Ensemble(
        ensembles[0].baseline_prediction, nodes, values[source_indices], bitsets, starts
    )


@dataclass(frozen=True)
class FoldResult:
    """One model, stopped early on one split."""

    trainer: Trainer
    monitor: TrainingMonitor
    ensemble: Ensemble

    def predict_increments(self, n_rounds: int, n_threads: int) -> Floats:
        """Return what the first `n_rounds` add to the validation rows' raw predictions."""
        assert self.trainer.validation
        rows, ensemble = self.trainer.validation.rows, self.ensemble
        increments = np.zeros((len(rows), ensemble.n_outputs))
        add_rounds(ensemble, range(min(n_rounds, ensemble.n_rounds)), rows, increments, n_threads)
        return increments

    def compute_validation_loss(self, increments: Floats, uses_scorer: bool) -> float:
        """Return the validation loss, or any scorer's negated score, with `increments`."""
        loss, validation = self.trainer.loss, self.trainer.validation
        assert validation
        raw_predictions = self.ensemble.baseline_prediction + increments
        if (offset := validation.compute_raw_offset(loss)) is not None:
            raw_predictions = raw_predictions + offset
        raw_predictions = np.ascontiguousarray(raw_predictions.T)
        if uses_scorer and self.monitor.scorer:
            return -self.monitor.scorer(raw_predictions)
        return loss.mean(validation.targets, raw_predictions, validation.weights)


def find_best_round(folds: list[FoldResult]) -> tuple[int, float]:
    """Return the number of rounds that is best for all `folds` together, and its mean loss."""
    curves = [np.array(fold.monitor.validation_losses) for fold in folds]
    total = np.zeros(max(map(len, curves)))
    for curve in curves:
        # Extrapolate a stopped fold's loss with its slope since its minimum.
        slope = (curve[-1] - curve.min()) / (len(curve) - curve.argmin())
        total += np.append(curve, curve[-1] + slope * np.arange(1, len(total) - len(curve) + 1))
    return int(total.argmin()) + 1, float(total.min()) / len(folds)


def fit_ensemble_weights(
    trials: list[tuple[list[FoldResult], int]],
    n_selections: int,
    n_threads: int,
    is_classification: bool,
) -> tuple[Floats, float, float]:
    """Return a weight for each trial, given its folds on the same splits and its rounds.

    Also return the validation loss with those weights, and with zero weights.
    """
    increments = [
        [fold.predict_increments(n_rounds, n_threads) for fold in folds]
        for folds, n_rounds in trials
    ]
    folds = trials[0][0]

    def combine_increments(weights: Floats, fold_index: int) -> Floats:
        weighted_trials = zip(weights, increments, strict=True)
        return np.sum([weight * trial[fold_index] for weight, trial in weighted_trials], axis=0)

    def compute_loss(weights: Floats, uses_scorer: bool = True) -> float:
        return sum(
            fold.compute_validation_loss(combine_increments(weights, index), uses_scorer)
            for index, fold in enumerate(folds)
        )

    weights = choose_weights(compute_loss, len(trials), n_selections)
    loss, uses_scorer = folds[0].trainer.loss, True
    if folds[0].monitor.scorer and weights.any() and not math.isnan(loss.score_factor):
        # A score of ranks or labels cannot determine the weights' sum, which sets the calibration.
        is_scale_free = math.isclose(compute_loss(weights), compute_loss(weights / 2), rel_tol=1e-6)
        if is_scale_free or is_classification:
            uses_scorer, mixture = False, weights / weights.sum()
            weights = mixture * min(
                _CANDIDATE_SCALES, key=lambda scale: compute_loss(scale * mixture, False)
            )
    return weights, compute_loss(weights, uses_scorer), compute_loss(0 * weights, uses_scorer)
