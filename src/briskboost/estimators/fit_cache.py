"""Cache the bins of fits on the same rows, and reuse a longer fit's rounds in shorter ones."""

from dataclasses import replace
from typing import Any, NamedTuple

import joblib

from briskboost.boosting.callbacks import TrainingMonitor
from briskboost.boosting.config import FitConfig, TrainingConfig
from briskboost.boosting.dataset import Split
from briskboost.boosting.fit_data import EncodedSplit, FitData, encode_split
from briskboost.boosting.trainer import Trainer, TrainingResult
from briskboost.data.partitioned import PartitionedTable
from briskboost.data.table import TableLike
from briskboost.losses import Loss
from briskboost.model.ensemble import Ensemble, EnsembleBuilder

_TREE_PARAMETERS = {
    "n_estimators",
    "learning_rate",
    "subsample",
    "sampling",
    "max_depth",
    "max_leaf_nodes",
    "symmetric",
    "random_thresholds",
    "max_features",
    "l1_regularization",
    "l2_regularization",
    "min_split_gain",
    "step",
    "line_search",
    "vector_leaves",
}
"""The parameters that do not affect the features or the bins."""


class CacheKey(NamedTuple):
    """Candidates with equal `bins` can share those, and with equal `trees`, their first rounds."""

    bins: str
    trees: str
    path: str = ""
    """The estimator's parameter path within a pipeline. Empty if it is not nested."""

    @classmethod
    def from_candidate(cls, candidate: dict[str, Any]) -> "CacheKey":
        """A search's candidates hold its grid's own objects, so these are compared by identity."""
        bins_key, trees_key = [], []
        for name, value in sorted(candidate.items()):
            item = name, repr(value) if isinstance(value, str | int | float | None) else id(value)
            parameter = name.split("__")[-1]
            if parameter not in _TREE_PARAMETERS:
                bins_key.append(item)
            if parameter != "n_estimators":
                trees_key.append(item)
        return cls(str(bins_key), str(trees_key))


class FitCache:
    """Keeps the latest encoded split and the latest ensemble. Every fit must get the same rows."""

    def __init__(self) -> None:
        self._split: tuple[Any, EncodedSplit] | None = None
        self._ensemble: tuple[str, Ensemble, TrainingMonitor] | None = None

    def encode_split(
        self,
        key: CacheKey,
        config: FitConfig,
        X: TableLike,
        data: FitData,
        split: Split,
        loss: Loss,
        seed: int,
    ) -> EncodedSplit:
        """Return `split` encoded, from the cache if possible. `X` is the argument of `fit`."""
        is_partitioned = isinstance(X, PartitionedTable)  # Its bins do not outlive the fit.
        if config.n_estimators is None or callable(config.scoring) or is_partitioned:
            return encode_split(data, split, data.schema, loss, seed)
        # A pipeline's earlier steps may give other rows each time, even with the same parameters.
        split_key = key.bins, key.path, joblib.hash(X) if key.path else None
        if self._split is None or self._split[0] != split_key:
            self._split = self._ensemble = None
            self._split = split_key, encode_split(data, split, data.schema, loss, seed)
        encoded = self._split[1]
        if config.n_iter_no_change or encoded.trainer.loss.keeps_total:
            return encoded  # Such a model is not a prefix of a longer one.
        return replace(encoded, trainer=_CachedTrainer(self, encoded.trainer, key.trees))

    def train(
        self, trainer: Trainer, key: str, config: TrainingConfig, monitor: TrainingMonitor
    ) -> Ensemble:
        n_rounds = monitor.max_rounds
        if self._ensemble is not None:
            cached_key, ensemble, cached_monitor = self._ensemble
            if cached_key == key and ensemble.n_rounds >= n_rounds:
                monitor.train_scores += cached_monitor.train_scores[:n_rounds]
                monitor.validation_scores += cached_monitor.validation_scores[:n_rounds]
                return EnsembleBuilder(ensemble).build_ensemble(n_rounds)
        self._ensemble = key, trainer.train(config, monitor).ensemble, monitor
        return self._ensemble[1]


class _CachedTrainer(Trainer):
    """Trains through a `FitCache`. Its fits are always new, and need no raw predictions."""

    def __init__(self, cache: FitCache, trainer: Trainer, key: str) -> None:
        super().__init__(trainer.loss, trainer.training, trainer.validation)
        self._cache, self._trainer, self._key = cache, trainer, key

    def train(
        self,
        config: TrainingConfig,
        monitor: TrainingMonitor,
        start: Ensemble | None = None,
        returns_raw: bool = False,
    ) -> TrainingResult:
        return TrainingResult(self._cache.train(self._trainer, self._key, config, monitor), None)
