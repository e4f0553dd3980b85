"""The engine interface used by the boosting loop and the tree grower, and its shared logic."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from briskboost.binning.thresholds import BinThresholds
from briskboost.engines.gradients import (
    GradientQuantizer,
    SamplingRates,
    TargetData,
    find_sampling_rates,
)
from briskboost.engines.protocol import FEATURE_INFO, BufferSizes, SplitBatch, SplitParams
from briskboost.engines.splitting.gain import (
    QUANTIZED_PARAMS,
    score_bounded_split,
    score_unbounded_split,
)
from briskboost.engines.splitting.numerical import (
    find_numerical_or_categorical_split,
    find_numerical_split,
)
from briskboost.features.encoders import MAX_SMALL_CATEGORIES
from briskboost.jit.math import HASH_RANGE, hash_with_key
from briskboost.losses import Loss
from briskboost.utils.dtypes import Floats


class Engine(ABC):
    """Stores the rows. Subclasses implement the passes over them, with additive results."""

    max_histogram_slots: int
    """Maximum number of histograms in the pool."""

    speculative_rows: int
    """Number of rows whose processing time equals the overhead of one engine call."""

    min_slot_rows = 0
    """Smaller nodes get no slot: building both children's histograms is faster than caching."""

    def __init__(
        self,
        bin_thresholds: BinThresholds,
        targets: TargetData,
        loss: Loss,
        split_params: SplitParams,
    ) -> None:
        self.bin_thresholds, self.loss = bin_thresholds, loss
        self.n_training_rows = n_rows = targets.n_training_rows
        self.params = np.zeros(1, QUANTIZED_PARAMS)
        self.features = np.zeros(bin_thresholds.n_features, FEATURE_INFO)
        self.features["is_categorical"] = bin_thresholds.is_categorical
        self.features["monotonic_cst"] = (
            0 if split_params.monotonic_cst is None else split_params.monotonic_cst
        )
        self.max_feature_bins = int(np.diff(bin_thresholds.bin_offsets).max())
        n_categories = np.diff(bin_thresholds.bin_offsets)[bin_thresholds.is_categorical > 0] - 2
        self._has_large_categories = bool((n_categories > MAX_SMALL_CATEGORIES).any())
        # Selecting the functions here avoids compiling code that this dataset does not need.
        self.find_feature_split = (
            find_numerical_or_categorical_split
            if bin_thresholds.is_categorical.any()
            else find_numerical_split
        )
        self.score_split = (
            score_bounded_split if self.features["monotonic_cst"].any() else score_unbounded_split
        )
        self._newton = split_params.newton and loss.splits_by_hessian
        self._sample_key = 0
        self._stored_output: int | None = None
        self._by_gradient, self._subsample = split_params.sample_by_gradient, split_params.subsample
        self._sample_threshold = (
            HASH_RANGE if self._by_gradient else round(self._subsample * HASH_RANGE)
        )
        weights = targets.weights
        gradient_size = loss.gradient_size(
            targets.values[:n_rows], targets.raw_predictions[:, :n_rows].T
        )
        training_weights = None if weights is None else weights[:n_rows]
        self._quantizer = GradientQuantizer(
            loss, split_params, self._newton, n_rows, training_weights, gradient_size
        )

    def compute_gradients(self, outputs: range, sample_key: int) -> None:
        """Start a tree: compute the gradients, and put the rows that `sample_key` draws in node 0.

        A multi-output tree is fitted to one random projection of the outputs' gradients.
        """
        self._sample_key = sample_key
        projection = [(outputs[0], 1.0)]
        if len(outputs) > 1:
            magnitude = 1 / math.sqrt(len(outputs))
            projection = [
                (k, magnitude if hash_with_key(~sample_key, k) & 1 else -magnitude) for k in outputs
            ]
        stats = self._prepare_gradients(projection, self._newton, subsample=self._by_gradient)
        self._fill_root()
        self._quantizer.write_params(self.params, *stats)
        if self._has_large_categories:
            self._quantizer.write_gradient_variance(self.params, stats[1], self._sum_squares)

    def sum_leaves(self, batch: SplitBatch, n_nodes: int, output: int) -> tuple[float, float]:
        """Fill `batch.leaf_sums`, and return the quantization steps of gradient and hessian."""
        if self._stored_output != output:
            self._prepare_gradients([(output, 1.0)], newton=True)
        scales, quantizer = self._leaf_scales, self._quantizer
        self._sum_leaves(batch, n_nodes, scales)
        return quantizer.gradient_unit / scales[0], quantizer.hessian_unit / scales[1]

    def add_tree(self, outputs: range, values: Floats) -> None:
        """Add each row's leaf value to its raw predictions. `values` is (n_nodes, n_outputs)."""
        for column, output in enumerate(outputs):
            self._add_values(output, values[:, column])
        self._stored_output = None

    def reset_root(self) -> None:
        """Put the rows in node 0 without computing gradients, to replay an existing tree."""
        self._fill_root()

    def begin_line_search(self, output: int) -> None:  # noqa: B027
        """Mark the state that `end_line_search` restores for `output`."""

    def end_line_search(self, output: int, added_values: Floats) -> None:
        """Undo the line search's updates. Subtraction leaves rounding errors, unlike a replay."""
        self.add_tree(range(output, output + 1), -added_values[:, None])

    def get_validation_raw_predictions(self) -> Floats:
        """Return the validation rows' columns of `get_raw_predictions()`."""
        return self.get_raw_predictions()[:, self.n_training_rows :]

    def _prepare_gradients(
        self, projection: Sequence[tuple[int, float]], newton: bool, subsample: bool = False
    ) -> tuple[int, int, int]:
        """Store the rows' derivatives, and return their `_compute_gradient_stats`."""
        for index, (output, coefficient) in enumerate(projection):
            max_magnitudes = self._compute_output_gradients(output, coefficient, index > 0, newton)
        stats_params = self._quantizer.plan_gradient_stats(*max_magnitudes)
        stats = self._compute_gradient_stats(stats_params)
        if subsample:
            totals = stats[0] / stats_params[0], stats[1] / stats_params[1]
            rates = find_sampling_rates(
                totals, self._subsample * self.n_training_rows, self._sum_probabilities
            )
            self._subsample_gradients(rates)
            # A derivative divided by its sampling probability is at most 1 / rate.
            max_magnitudes = (
                max(max_magnitudes[0], 1.001 / rates[0]),
                max(max_magnitudes[1], 1.001 / rates[1]),
            )
            stats = self._compute_gradient_stats(
                self._quantizer.plan_gradient_stats(*max_magnitudes)
            )
        self._leaf_scales = self._quantizer.compute_leaf_scales(*stats[:2])
        is_exact = len(projection) == 1 and (newton or self.loss.constant_hessian)
        self._stored_output = output if is_exact and not subsample else None
        return stats

    @abstractmethod
    def allocate_buffers(self, buffer_sizes: BufferSizes) -> None:
        """Allocate the buffers for the largest tree. Called once, before any other method."""

    @abstractmethod
    def find_splits(self, batch: SplitBatch) -> None:
        """Run the partition tasks, the histogram tasks, then the split tasks that those name."""

    @abstractmethod
    def find_symmetric_split(self, batch: SplitBatch) -> None:
        """Like `find_splits`, but give all nodes the one split with the highest total gain."""

    @abstractmethod
    def assign_leaves(self, batch: SplitBatch) -> None:
        """Finish a tree: run the partition tasks that assign every row to its leaf."""

    @abstractmethod
    def compute_leaf_quantiles(self, n_nodes: int, output: int, quantile: float) -> Floats:
        """Return the weighted `quantile` of each leaf's residuals, and zero for other nodes."""

    @abstractmethod
    def end_round(self) -> tuple[float, float]:
        """Return the mean training loss and mean validation loss (NaN without validation rows).

        State that couples outputs or rows, such as softmax normalizers, is updated only here, so
        all trees of a round see the same gradients. Call it before the first round too.
        """

    @abstractmethod
    def get_raw_predictions(self) -> Floats:
        """Return the raw predictions, of shape (n_outputs, n_rows)."""

    @abstractmethod
    def _fill_root(self) -> None: ...

    @abstractmethod
    def _compute_output_gradients(
        self, output: int, coefficient: float, accumulate: bool, newton: bool
    ) -> tuple[float, float]:
        """Store or add `coefficient` times an output's derivatives. Return the max magnitudes.

        Out-of-bag rows get zeros. If `newton` is False, each hessian is the row's weight.
        """

    @abstractmethod
    def _compute_gradient_stats(
        self, stats_params: tuple[float, float, float, float]
    ) -> tuple[int, int, int]:
        """Return the sums of the quantized gradient and hessian magnitudes, and `n_underflows`.

        `stats_params` comes from `GradientQuantizer.plan_gradient_stats`.
        """

    @abstractmethod
    def _sum_squares(self, scale: float) -> int:
        """Sum `gradients.quantize_square` of the stored gradients."""

    @abstractmethod
    def _sum_probabilities(self, rates: SamplingRates) -> tuple[int, int]:
        """See `gradients.find_sampling_rates`."""

    @abstractmethod
    def _subsample_gradients(self, rates: SamplingRates) -> None:
        """Multiply each row's stored derivatives by its `gradients.draw_sample_weight`."""

    @abstractmethod
    def _sum_leaves(self, batch: SplitBatch, n_nodes: int, scales: tuple[float, float]) -> None: ...

    @abstractmethod
    def _add_values(self, output: int, values: Floats) -> None: ...
