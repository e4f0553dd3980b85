"""The automatic fit: try several tree configurations on held-out rows, and average the best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from briskboost.boosting.callbacks import Callback, Progress, TrainingMonitor
from briskboost.boosting.config import FitConfig
from briskboost.boosting.constraints import find_monotonic_columns
from briskboost.boosting.dataset import Dataset, Split
from briskboost.boosting.fit_data import EncodedSplit, FitData, encode_split
from briskboost.boosting.trainer import Trainer
from briskboost.data.gpu import GpuMatrix
from briskboost.features.schema import Schema
from briskboost.losses import Loss
from briskboost.model.ensemble import Ensemble
from briskboost.model.plan import Member, Parameters, Validation
from briskboost.tuning import date_features, feature_search, search_space
from briskboost.tuning.ensemble_selection import (
    FoldResult,
    find_best_round,
    fit_ensemble_weights,
    merge_ensembles,
)
from briskboost.tuning.folds import Splits, collect_partitioned_rows
from briskboost.tuning.validation import describe_validation
from briskboost.utils.parallel import get_thread_count

_REGIME_CHANGE_RATIO = 0.25

DateParts = tuple[str, ...] | None
"""The features of each date that trees may read. None if the rows are not in time order."""


@dataclass(frozen=True)
class AutoFitResult:
    members: list[Member]
    ensemble: Ensemble
    split: EncodedSplit
    """Its schema has the features of every member."""
    monitor: TrainingMonitor
    """The monitor of the trial whose member has the largest weight."""


@dataclass(frozen=True)
class Trial:
    """One set of tree parameters, stopped early on each split."""

    tree_params: Parameters
    parameters: Parameters
    splits: list[EncodedSplit]
    folds: list[FoldResult]
    n_rounds: int
    loss: float
    date_parts: DateParts

    @property
    def relative_loss(self) -> float:
        """The validation loss over the baseline prediction's. NaN if the loss has no formula."""
        if math.isnan(self.folds[0].trainer.loss.score_factor):
            return math.nan
        loss = baseline_loss = 0.0
        for fold in self.folds:
            increments = fold.predict_increments(self.n_rounds, n_threads=1)
            loss += fold.compute_validation_loss(increments, uses_scorer=False)
            baseline_loss += fold.compute_validation_loss(0 * increments, uses_scorer=False)
        return loss / baseline_loss if baseline_loss > 0 else math.nan


WeightedTrials = list[tuple[float, Trial]]


class _EarlyExit(Exception):
    """A callback has ended the fit."""


class AutomaticFit:
    """Chooses the parameters that `config` leaves unset. `loss` is adapted to `data`."""

    def __init__(
        self,
        config: FitConfig,
        data: FitData,
        loss: Loss,
        seed: int,
        callbacks: Sequence[Callback],
    ) -> None:
        self._config, self._data, self._loss = config, data, loss
        self._seed, self._callbacks = seed, callbacks
        self._effort = search_space.get_effort_preset(config.effort)
        self._selector = search_space.ParameterSelector(
            self._effort, config.get_set_parameters(), loss
        )
        # All models have one baseline prediction, so that the trees of any of them can be summed.
        self._baseline_prediction = Trainer(loss, data.training, None).baseline_prediction
        has_override = config.cv is not None or data.groups is not None
        self._predicts_later_rows = data.structure.method == "time" and not has_override
        self._has_regime_change = self._is_stopped = False
        self._n_models_trained = 0
        self._fallback: tuple[float, AutoFitResult] | None = None
        """The best single model so far and its loss, for when a callback ends the fit."""

    @property
    def validation(self) -> Validation:
        """The holdout method of `run`, and the evidence for it."""
        method, evidence = describe_validation(self._data)
        if self._has_regime_change:
            evidence += " The target changes over time, so periods throughout were held out."
        return Validation(method, evidence)

    def run(self, splits: Splits) -> AutoFitResult:
        """Run the trials, and train the members."""
        interleaved = splits.interleaved and collect_partitioned_rows([splits.interleaved])[0]
        trial_splits = collect_partitioned_rows(splits.trials)
        try:
            selected = self._select_trials(trial_splits, splits.members[0], interleaved)
            return self._train_members(selected, splits.members)
        except _EarlyExit:
            assert self._fallback
            return self._fallback[1]

    def _select_trials(
        self, splits: list[Split], training: Dataset, interleaved: Split | None
    ) -> WeightedTrials:
        """Return the trials of positive weight, those with derived features first."""
        schema = self._data.schema
        first_params, *other_params = self._selector.list_tree_params(
            _count_observations(training), training.counts is not None
        )
        encoded = self._encode_splits(schema, splits)
        candidates: Sequence[DateParts] = [None]
        if self._predicts_later_rows and date_features.has_dates(schema):
            candidates = date_features.CANDIDATE_DATE_PARTS
        date_trials = [self._run_trial(first_params, encoded, parts) for parts in candidates]
        if interleaved:
            all_parts = date_features.DATE_PARTS if date_trials[0].date_parts else None
            encoded = self._encode_splits(schema, [interleaved])
            trial = self._run_trial(first_params, encoded, all_parts)
            forward_trial = min(date_trials, key=lambda trial: trial.loss)
            # A forward split cannot evaluate a change that occurs within its validation period.
            if 0 <= trial.relative_loss < _REGIME_CHANGE_RATIO * forward_trial.relative_loss:
                date_trials, splits, self._has_regime_change = [trial], [interleaved], True
        trials = [min(date_trials, key=lambda trial: trial.loss)]
        date_parts = trials[0].date_parts
        if derived_schema := self._search_derived_features(trials[0], splits[0]):
            encoded = self._encode_splits(derived_schema, splits)
            trial = self._run_trial(first_params, encoded, date_parts)
            if self._is_improvement(trial, trials[0], splits):
                trials.insert(0, trial)
        other_trials = [
            self._run_trial(tree_params, trials[0].splits, date_parts)
            for tree_params in other_params
        ]
        trials = [trials[0], *other_trials, *trials[1:]]
        weights, validation_loss, baseline_loss = fit_ensemble_weights(
            [(trial.folds, trial.n_rounds) for trial in trials],
            search_space.choose_selection_count(self._effort, len(training.rows)),
            get_thread_count(self._config.n_jobs),
            self._data.is_classification,
        )
        if training.offset is None:  # With an offset, even equal targets are informative.
            weights *= search_space.compute_shrinkage(training, validation_loss, baseline_loss)
        weighted_trials = zip(weights.tolist(), trials, strict=True)
        selected = [(weight, trial) for weight, trial in weighted_trials if weight]
        if not selected:
            return [(0.0, replace(trials[-1], n_rounds=1))]
        return self._average_date_candidates(selected, date_trials)

    def _is_improvement(self, trial: Trial, baseline: Trial, splits: list[Split]) -> bool:
        """Return whether `trial` has a significantly lower loss than `baseline`."""
        if self._predicts_later_rows:
            return date_features.is_better_in_every_period(trial.folds, baseline.folds)
        n_rows = sum(_count_observations(validation) for _, validation in splits if validation)
        return baseline.loss - trial.loss > search_space.compute_min_gain(n_rows) * abs(trial.loss)

    def _average_date_candidates(
        self, selected: WeightedTrials, date_trials: list[Trial]
    ) -> WeightedTrials:
        """Give equal weight to each choice of date features that validation cannot reject."""
        best = min(date_trials, key=lambda trial: trial.loss)
        _, top_trial = max(selected, key=lambda pair: pair[0])
        alternatives = [
            trial
            if top_trial.tree_params == trial.tree_params
            else self._run_trial(top_trial.tree_params, trial.splits, trial.date_parts)
            for trial in date_trials
            if trial is not best
            and trial.loss - best.loss <= date_features.MAX_EXCESS_LOSS * abs(best.loss)
        ]
        total_weight = sum(weight for weight, _ in selected)
        combined = [*selected, *((total_weight, trial) for trial in alternatives)]
        return [(weight / (1 + len(alternatives)), trial) for weight, trial in combined]

    def _search_derived_features(self, trial: Trial, split: Split) -> Schema | None:
        """Run a short screening trial with many candidate features, and select by gain."""
        schema, fold = self._data.schema, trial.folds[0]
        rows = fold.trainer.training.rows
        if isinstance(rows.X, GpuMatrix):
            return None  # They are computed on the host, and the table must stay on the device.
        proposed = feature_search.propose_features(
            fold.ensemble,
            trial.splits[0].schema,
            rows,
            find_monotonic_columns(schema, self._config.monotonic_cst),
            self._effort.n_candidates,
        )
        if not proposed:
            return None
        encoded = self._encode_splits(replace(schema, derived=proposed), [split])
        parameters = search_space.shorten_for_screening(trial.parameters)
        screening = self._run_trial(parameters, encoded, trial.date_parts)
        if screening.loss >= min(fold.monitor.validation_losses[: parameters["n_estimators"]]):
            return None
        selected = feature_search.select_features(
            screening.folds[0].ensemble, encoded[0].schema, self._effort.n_derived
        )
        return replace(schema, derived=selected) if selected else None

    def _encode_splits(self, schema: Schema, splits: list[Split]) -> list[EncodedSplit]:
        return [encode_split(self._data, split, schema, self._loss, self._seed) for split in splits]

    def _encode_member_split(self, trial: Trial, split: Split) -> EncodedSplit:
        schema = replace(self._data.schema, derived=trial.splits[0].schema.derived)
        return self._encode_splits(schema, [split])[0]

    def _run_trial(
        self, tree_params: Parameters, splits: list[EncodedSplit], date_parts: DateParts
    ) -> Trial:
        parameters = self._selector.choose_trial_parameters() | tree_params
        if date_parts and "instant" in date_parts and "max_features" in tree_params:
            # Where the instant is not sampled, trees attribute a trend to other columns.
            parameters["max_features"] = 1.0
        folds = [self._train_model(parameters, split, date_parts, "trial") for split in splits]
        n_rounds, loss = find_best_round(folds)
        return Trial(tree_params, parameters, splits, folds, n_rounds, loss, date_parts)

    def _train_members(self, selected: WeightedTrials, split: Split) -> AutoFitResult:
        members, ensembles, n_rows = [], [], _count_observations(split[0])
        weights = [weight for weight, _ in selected]
        # Derived features come last, so the first member's schema covers the others too.
        first_encoded = encoded = self._encode_member_split(selected[0][1], split)
        for index, (weight, trial) in enumerate(selected):
            if encoded.schema.derived and not trial.splits[0].schema.derived:
                encoded.trainer.engine_factory.release_bins()
                encoded = self._encode_member_split(trial, split)
            parameters = self._selector.choose_member_parameters(
                trial.parameters,
                trial.n_rounds,
                n_rows,
                row_ratio=n_rows / _count_observations(trial.splits[0].training),
                stops_early=split[1] is not None,
                is_scaled_up=sum(weights) > 1.01,
            )
            stage = f"member {index + 1} of {len(selected)}"
            fold = self._train_model(parameters, encoded, trial.date_parts, stage, trial)
            ensembles.append(fold.ensemble)
            members.append(
                _create_member(weight, parameters, encoded, trial.date_parts, fold.ensemble)
            )
        _, top_trial = max(selected, key=lambda pair: pair[0])
        ensemble = merge_ensembles(ensembles, weights)
        return AutoFitResult(members, ensemble, first_encoded, top_trial.folds[0].monitor)

    def _train_model(
        self,
        parameters: Parameters,
        split: EncodedSplit,
        date_parts: DateParts,
        stage: str,
        trial: Trial | None = None,
    ) -> FoldResult:
        """Train with `parameters`. For a member, `trial` is the one that it derives from."""
        self._n_models_trained += 1
        trainer, max_rounds = split.trainer, parameters["n_estimators"]
        training_config = split.create_training_config(
            replace(self._config, **parameters), self._seed + self._n_models_trained
        )
        if date_parts:
            training_config = date_features.restrict_dates(
                training_config, split.schema, date_parts
            )

        def report_progress(progress: Progress) -> bool:
            score = progress.validation_score
            if score is None and trial:
                score = trial.folds[0].monitor.best_validation_score
            progress = replace(progress, stage=stage, validation_score=score)
            # The list makes `any` call every callback.
            self._is_stopped = any([callback(progress) for callback in self._callbacks])
            return self._is_stopped

        n_iter_no_change = None
        if trainer.validation:
            n_iter_no_change = self._config.n_iter_no_change or (
                search_space.choose_n_iter_no_change(parameters["learning_rate"], max_rounds)
            )
        callbacks = [report_progress] if self._callbacks else []
        monitor = TrainingMonitor(
            max_rounds, n_iter_no_change, self._loss.score_factor, callbacks, [], [], split.scorer
        )
        leaf_width = training_config.tree_params.leaf_width
        start = Ensemble.from_baseline(self._baseline_prediction, leaf_width)
        ensemble = trainer.train(training_config, monitor, start).ensemble
        loss = min(monitor.validation_losses) if trainer.validation else math.inf
        if self._fallback is None or loss < self._fallback[0]:
            member = _create_member(1.0, parameters, split, date_parts, ensemble)
            self._fallback = loss, AutoFitResult([member], ensemble, split, monitor)
        if self._is_stopped:
            raise _EarlyExit
        return FoldResult(trainer, monitor, ensemble)


def _create_member(
    weight: float,
    parameters: Parameters,
    split: EncodedSplit,
    date_parts: DateParts,
    ensemble: Ensemble,
) -> Member:
    parameters = parameters | {"n_estimators": ensemble.n_rounds}
    part_names = list(date_parts) if date_parts else None
    return Member(weight, parameters, bool(split.schema.derived), part_names)


def _count_observations(dataset: Dataset) -> int:
    """Return the number of observations that the rows of `dataset` stand for."""
    return len(dataset.rows) if dataset.counts is None else int(dataset.counts.sum())
