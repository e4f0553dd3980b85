"""Hold out rows for validation: at random, by whole units, the latest, or part of each count."""

from dataclasses import dataclass, replace

import numpy as np

from briskboost.boosting.dataset import Dataset, Split
from briskboost.utils.dtypes import Array, Integers

_N_PERIODS = 40


def split_rows(
    strata: Array, fraction: float, seed: int, fold: int = 0
) -> tuple[Integers, Integers]:
    """Return training and validation indices. Each stratum keeps at least one training row.

    Successive values of `fold` hold out different rows, as in cross-validation.
    """
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    # Systematic sampling: within a stratum the fraction is exact to one row.
    boundaries = (fold + np.arange(len(order) + 1)) * fraction + generator.random()
    is_held_out = np.diff(np.floor(boundaries)) > 0
    starts = np.flatnonzero(np.diff(strata[order], prepend=np.nan))
    is_held_out[starts[np.logical_and.reduceat(is_held_out, starts)]] = False
    return np.sort(order[~is_held_out]), np.sort(order[is_held_out])


@dataclass(frozen=True)
class HoldoutSplitter:
    """Splits `dataset` by `method`, which is that of a `Validation`."""

    dataset: Dataset
    method: str
    strata: Array
    """Classes that a random holdout represents in proportion."""
    group_ids: Integers | None
    """Rows with equal ids are all in training or all in validation."""
    seed: int

    @property
    def n_independent(self) -> int:
        """The number of observations or groups that a holdout draws from."""
        if self.method == "counts" and self.dataset.counts is not None:
            return int(self.dataset.counts.sum())
        return len(self.strata if self.group_ids is None else np.unique(self.group_ids))

    def split(self, fraction: float, fold: int = 0) -> Split:
        """Hold out about `fraction` of the rows. The validation part is None if it is empty."""
        if self.method == "counts":
            return self._split_counts(fraction, fold)
        split_indices = self._split_by_time if self.method == "time" else self._split_at_random
        training, validation = split_indices(fraction, fold)
        if not (len(training) and len(validation)):
            return self.dataset, None
        return self.dataset.subset(training), self.dataset.subset(validation)

    def split_periods(self) -> Split:
        """Hold out every fifth of many short periods, which spreads them over all times."""
        assert self.dataset.times is not None
        distinct_times, ranks = np.unique(self.dataset.times, return_inverse=True)
        n_periods = min(_N_PERIODS, len(distinct_times))
        is_held_out = (n_periods - ranks * n_periods // len(distinct_times)) % 5 == 2
        training, validation = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        return self.dataset.subset(training), self.dataset.subset(validation)

    def subsample(self, fraction: float) -> "HoldoutSplitter":
        """Return a splitter of about `fraction` of the rows, in whole groups."""
        rows, _ = self._split_at_random(1 - fraction, 0)
        group_ids = None if self.group_ids is None else self.group_ids[rows]
        dataset = self.dataset.subset(rows)
        return replace(self, dataset=dataset, strata=self.strata[rows], group_ids=group_ids)

    def _split_at_random(self, fraction: float, fold: int) -> tuple[Integers, Integers]:
        if self.group_ids is None:
            return split_rows(self.strata, fraction, self.seed, fold)
        _, first_rows, ids = np.unique(self.group_ids, return_index=True, return_inverse=True)
        strata = self.strata[first_rows]
        if self.method in ("groups", "blocks") or (strata[ids] != self.strata).any():
            strata = np.zeros(len(first_rows))
        fraction = max(fraction, 1 / len(first_rows))  # At least one group, unless that is all.
        is_held_out = np.isin(ids, split_rows(strata, fraction, self.seed, fold)[1])
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def _split_by_time(self, fraction: float, fold: int) -> tuple[Integers, Integers]:
        """Validate on the `fold`-th period from the end, and train on all earlier rows."""
        times = self.dataset.times
        assert times is not None
        distinct_times, counts = np.unique(times, return_counts=True)
        midpoints = (counts.cumsum() - counts / 2) / len(times)
        bounds = [1 - (fold + 1) * fraction, 1 - fold * fraction]
        start, stop = midpoints.searchsorted(bounds).tolist()
        start = max(1, min(stop - 1, start))
        ranks = distinct_times.searchsorted(times)
        return np.flatnonzero(ranks < start), np.flatnonzero((ranks >= start) & (ranks < stop))

    def _split_counts(self, fraction: float, fold: int) -> Split:
        """Hold out each counted observation independently, as if it had a row of its own."""
        dataset, counts = self.dataset, self.dataset.counts
        assert counts is not None and dataset.weights is not None
        validation_counts = np.random.default_rng([self.seed, fold]).binomial(counts, fraction)
        if not 0 < validation_counts.sum() < counts.sum():
            return dataset, None
        observation_weights = dataset.weights / counts

        def select_observations(new_counts: Integers) -> Dataset:
            weighted = replace(dataset, weights=observation_weights * new_counts, counts=new_counts)
            return weighted.subset(np.flatnonzero(new_counts))

        training_counts = counts - validation_counts
        return select_observations(training_counts), select_observations(validation_counts)
