"""The parameters that an automatic fit tries, and its shrinkage. See docs/parameters.md."""

import math
from dataclasses import dataclass

import numpy as np

from briskboost.boosting.dataset import Dataset
from briskboost.losses import Gaussian, Loss, MulticlassLogLoss, Quantile
from briskboost.model.plan import Parameters

# No preset is best on every table, and averaging cancels their different errors.
TREE_PRESETS: dict[str, Parameters] = {
    "symmetric": {
        "symmetric": True,
        "max_depth": 6,
        "min_samples_leaf": 1,
        "max_features": 0.4,
        "l2_regularization": 3.0,
    },
    "best first": {
        "max_leaf_nodes": 31,
        "min_samples_leaf": 5,
        "max_features": 0.3,
        "l2_regularization": 1.0,
    },
    "random": {
        "random_thresholds": True,
        "max_leaf_nodes": 127,
        "min_samples_leaf": 2,
        "max_features": 0.5,
        "l2_regularization": 1.0,
    },
}


@dataclass(frozen=True)
class EffortPreset:
    tree_presets: tuple[str, ...]
    """The first also evaluates derived features."""
    max_folds: int
    """Small tables get several folds, since one holdout would be too noisy."""
    n_candidates: int
    n_derived: int
    """The maximum numbers of derived features that are tried, and that are kept."""
    trial_learning_rate: float
    trial_rounds: int
    n_selections: int
    """The steps of ensemble selection, and so the maximum number of members."""
    member_rounds: int
    """A member's learning rate is lowered until it has about this many rounds."""
    max_member_rounds: int


EFFORT_PRESETS = {
    "fast": EffortPreset(("symmetric",), 1, 32, 8, 0.3, 80, 1, 100, 200),
    "balanced": EffortPreset(tuple(TREE_PRESETS), 2, 56, 14, 0.17, 180, 4, 300, 600),
    "best": EffortPreset(tuple(TREE_PRESETS), 4, 96, 24, 0.12, 400, 8, 700, 1600),
}
MIN_ROWS_FOR_TRIALS = 6
_MIN_GAIN, _NOISE_FACTOR = 0.005, 1.5
_SAMPLING: Parameters = {"subsample": 0.6, "sampling": "gradient"}
_SIZE_PARAMETERS = "max_depth", "max_leaf_nodes"
_MAX_SYMMETRIC_DEPTH = 10
_TRIAL_BINS, _MEMBER_BINS = 127, 255
_NO_CHANGE_TOTAL_STEP = 3.0  # In units of 1 / learning_rate rounds.
_MIN_N_ITER_NO_CHANGE = 20
_MEMBER_ROUNDS_FACTOR = 1.6  # Smaller steps and averaging both delay overfitting.
_MIN_LEARNING_RATE, _MAX_LEARNING_RATE = 0.02, 0.35
_ROWS_PER_TREE, _MIN_SUBSAMPLE = 150_000, 0.4
_SHRINKAGE_ROWS, _SHRINKAGE_INFORMATIVE_ROWS, _SIGNIFICANT_LOSS_RATIO = 20, 5, 0.3
_TINY_TABLE_ODDS = 10.0
_LARGE_TABLE_ROWS = 300_000
_L2_CLASSES = 4.0
_SCREENING_ROUNDS = 30
_ROWS_PER_LEAF = 20
_SMALL_TABLE_MAX_ROUNDS = 300  # The limit is the larger of this and n_rows / 2.
_MAX_ROUNDS = 10_000


@dataclass(frozen=True)
class ParameterSelector:
    """Chooses the parameters that are not in `user_params`."""

    effort: EffortPreset
    user_params: Parameters
    loss: Loss

    def list_tree_params(self, n_rows: int, has_counts: bool) -> list[Parameters]:
        """Return the effort's presets, without what the user's parameters set or exclude."""
        user_params, loss, tree_presets = self.user_params, self.loss, []
        max_leaves = max(8, n_rows // _ROWS_PER_LEAF)
        for name in self.effort.tree_presets:
            tree_params, excluded = _SAMPLING | TREE_PRESETS[name], set(user_params)
            if has_counts:  # A row is then many observations, which every tree needs.
                tree_params |= {"subsample": 1.0, "sampling": "uniform", "min_samples_leaf": 1}
            tree_params["min_samples_leaf"] = min(
                tree_params["min_samples_leaf"], max(1, n_rows // 5)
            )
            if "max_leaf_nodes" in tree_params:
                tree_params["max_leaf_nodes"] = min(tree_params["max_leaf_nodes"], max_leaves)
            if isinstance(loss, MulticlassLogLoss) and user_params.get("vector_leaves", True):
                tree_params["vector_leaves"] = True
                # A leaf's hessian in one class is a small part of the whole, as is its penalty.
                penalty = tree_params["l2_regularization"] * _L2_CLASSES / loss.n_outputs**2
                tree_params["l2_regularization"] = _round_to_two_digits(penalty)
            if excluded.intersection(_SIZE_PARAMETERS):
                excluded.update(_SIZE_PARAMETERS)
            if "subsample" in user_params:
                excluded.add("sampling")
            if user_params.get("symmetric"):
                excluded.update(["max_leaf_nodes", "random_thresholds"])
            is_too_deep = user_params.get("max_depth", 0) > _MAX_SYMMETRIC_DEPTH
            if (
                "max_leaf_nodes" in user_params
                or user_params.get("random_thresholds")
                or is_too_deep
            ):
                excluded.add("symmetric")
            tree_params = {
                name: value for name, value in tree_params.items() if name not in excluded
            }
            if tree_params not in tree_presets:
                tree_presets.append(tree_params)
        return tree_presets

    def choose_trial_parameters(self) -> Parameters:
        """Return few bins and rounds, since trials only compare presets and estimate rounds."""
        effort, user_params = self.effort, self.user_params
        rate = user_params.get("learning_rate", effort.trial_learning_rate)
        rounds_factor = max(1, effort.trial_learning_rate / rate)
        n_rounds = min(math.ceil(effort.trial_rounds * rounds_factor), _MAX_ROUNDS)
        max_bins = user_params.get("max_bins", _TRIAL_BINS)
        return {"learning_rate": rate, "n_estimators": n_rounds, "max_bins": max_bins}

    def choose_member_parameters(
        self,
        trial_params: Parameters,
        n_rounds: int,
        n_rows: int,
        row_ratio: float,
        stops_early: bool,
        is_scaled_up: bool,
    ) -> Parameters:
        """Extrapolate from a trial's best `n_rounds` to `row_ratio` times its rows."""
        effort, user_params, rate = self.effort, self.user_params, trial_params["learning_rate"]
        # The best product of learning rate and rounds hardly depends on the learning rate.
        total_step = rate * n_rounds * math.sqrt(row_ratio)
        # More rounds would make these losses overconfident.
        if type(self.loss) not in (Gaussian, Quantile) and not is_scaled_up:
            total_step *= _MEMBER_ROUNDS_FACTOR
        max_rounds = effort.max_member_rounds * (2 if stops_early else 1)
        max_rounds = min(max_rounds, max(_SMALL_TABLE_MAX_ROUNDS, n_rows // 2))
        max_rounds = min(
            _MAX_ROUNDS, max_rounds * trial_params["n_estimators"] // effort.trial_rounds
        )
        if "learning_rate" not in user_params:
            target_rate = min(max(total_step / effort.member_rounds, _MIN_LEARNING_RATE), rate / 2)
            rate = _round_to_two_digits(
                min(max(target_rate, total_step / max_rounds), _MAX_LEARNING_RATE)
            )
        if n_rows > _LARGE_TABLE_ROWS and "max_features" in trial_params:
            # With this many rows, feature sampling only costs time.
            trial_params = trial_params | {"max_features": 1.0}
        if trial_params.get("sampling") == "gradient":
            subsample = _round_to_two_digits(max(_ROWS_PER_TREE / n_rows, _MIN_SUBSAMPLE))
            trial_params = trial_params | {"subsample": min(trial_params["subsample"], subsample)}
        max_bins = user_params.get("max_bins", _MEMBER_BINS)
        n_rounds = max_rounds if stops_early else min(max_rounds, math.ceil(total_step / rate))
        return trial_params | {
            "learning_rate": rate,
            "n_estimators": n_rounds,
            "max_bins": max_bins,
        }


def get_effort_preset(effort: str | None) -> EffortPreset:
    return EFFORT_PRESETS[effort or "balanced"]


def shorten_for_screening(trial_params: Parameters) -> Parameters:
    return trial_params | {"n_estimators": min(trial_params["n_estimators"], _SCREENING_ROUNDS)}


def compute_min_gain(n_validation_rows: int) -> float:
    """Return the fraction of the loss that derived features must remove, to exceed the noise."""
    return max(_MIN_GAIN, _NOISE_FACTOR / math.sqrt(n_validation_rows))


def choose_selection_count(effort: EffortPreset, n_rows: int) -> int:
    """Return fewer steps for many rows, where a member costs more and has less variance."""
    return max(1, effort.n_selections // 4) if n_rows > _LARGE_TABLE_ROWS else effort.n_selections


def compute_shrinkage(dataset: Dataset, loss: float, baseline_loss: float) -> float:
    """Return a factor in [0, 1] for the ensemble weights.

    It falls as `dataset` has fewer rows, or fewer targets that differ from the median, because
    trials then overfit. It is 1 if `loss` is too far below `baseline_loss` to be noise; that needs
    two such targets, one in training and one in validation.
    """
    targets, counts = dataset.targets, dataset.counts
    is_informative = (targets != np.median(targets, axis=0)).reshape(len(targets), -1).any(axis=1)
    n_rows, n_informative = len(targets), int(is_informative.sum())
    if counts is not None:
        n_rows = int(counts.sum())
        n_informative = min(
            int(counts[is_informative].sum()), int(counts[~is_informative].sum()) or n_rows
        )
    elif dataset.unit_ids is not None:
        n_rows, n_informative = (
            len(np.unique(ids)) for ids in (dataset.unit_ids, dataset.unit_ids[is_informative])
        )
    if n_informative > 1 and 0 <= loss < _SIGNIFICANT_LOSS_RATIO * baseline_loss:
        return 1.0
    penalty = (_SHRINKAGE_INFORMATIVE_ROWS / max(n_informative, 0.1)) ** 2
    penalty += (_SHRINKAGE_ROWS / n_rows) ** 2
    if n_informative > 1 and 0 <= loss < baseline_loss and n_rows < _SHRINKAGE_ROWS:
        # The likelihood ratio of the baseline, which is small if the gain is significant.
        penalty = min(penalty, _TINY_TABLE_ODDS * (loss / baseline_loss) ** (n_informative / 2))
    return round(1 / (1 + penalty), 2)


def choose_n_iter_no_change(rate: float, max_rounds: int) -> int:
    return max(_MIN_N_ITER_NO_CHANGE, round(_NO_CHANGE_TOTAL_STEP / rate), max_rounds // 12)


def _round_to_two_digits(number: float) -> float:
    return float(f"{number:.2g}")
