"""The library-independent representation that every importer returns, and their shared helpers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from briskboost.interop.importers.lightgbm_labels import PandasCategories
from briskboost.losses import LinkOnly, Loss, SeveralTargets
from briskboost.utils.dtypes import Array, Floats, Integers

MAX_COLUMNS, MAX_OUTPUTS = 1 << 24, 1 << 16
IDENTITY_LOSS = LinkOnly("identity", 1)
"""The loss for an objective that briskboost does not implement, and whose link is the identity."""


class UnsupportedModelError(ValueError):
    """The model is valid, but briskboost cannot reproduce its predictions."""


@dataclass(frozen=True)
class ImportedTree:
    """A tree as arrays of length `n_nodes`. The root is node 0; other nodes are in any order."""

    left: Integers
    """The index of the left child, or -1 for a leaf."""
    right: Integers
    column_index: Integers
    threshold: Floats
    """A float64 value goes left if it is less than or equal to the threshold."""
    missing_left: Array
    values: Floats
    """Shape (n_nodes, 1), or (n_nodes, n_outputs) for vector leaves."""
    gain: Floats
    cover: Floats
    category_codes: dict[int, Integers]
    """The category codes that each categorical split lists, by node index."""

    def __post_init__(self) -> None:
        arrays = (
            self.right,
            self.column_index,
            self.threshold,
            self.missing_left,
            self.gain,
            self.cover,
        )
        n_nodes = len(self.left)
        shapes = {array.shape for array in (self.left, *arrays)} | {self.values.shape[:-1]}
        if not n_nodes or shapes != {(n_nodes,)}:
            raise ValueError(f"a tree's arrays must have one nonzero length, got shapes {shapes}")


@dataclass(frozen=True)
class ImportedModel:
    """A model of XGBoost, LightGBM or scikit-learn, before conversion by `convert_model`."""

    library: str
    task: str
    loss: Loss
    names: list[Any] | None
    n_columns: int
    baseline_prediction: Floats
    trees: list[ImportedTree]
    """Ordered by boosting round, then by output."""
    labels: dict[int, list[Any]] = field(default_factory=dict)
    """The label of each code, by column index. Other categorical columns are read as codes."""
    n_labeled_columns: int = 0
    """The number of columns that had labels in training. A model file may omit some labels."""
    pandas_categories: PandasCategories | None = None
    """LightGBM's label lists, which are not yet assigned to columns."""
    missing_ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    """The closed range of values that are treated as missing, by column index."""
    listed_codes_go_left: bool = True
    """Whether the codes in `ImportedTree.category_codes` take the left branch."""
    unseen_is_missing: bool = True
    """If False, an unseen category takes the same branch as the unlisted codes."""
    covers_are_counts: bool = True
    classes: Array | None = None
    decision_threshold: float = 0.0
    """A binary or multilabel classifier predicts the positive class above this raw score."""

    def describe_column(self, column: int) -> str:
        return repr(self.names[column] if self.names else column)


def check_sizes(n_columns: int, n_outputs: int) -> None:
    """Bound the sizes that a model file declares, because memory is allocated from them."""
    if not (0 < n_columns <= MAX_COLUMNS and 0 < n_outputs <= MAX_OUTPUTS):
        raise UnsupportedModelError(
            f"The model has {n_columns:,} columns and {n_outputs:,} outputs. "
            f"The limits are {MAX_COLUMNS:,} and {MAX_OUTPUTS:,}."
        )


def broadcast_loss(loss: Loss, n_outputs: int) -> Loss:
    """Return `loss` if it has `n_outputs` outputs, or else a loss that applies it to each one."""
    if loss.n_outputs == n_outputs:
        return loss
    if isinstance(loss, LinkOnly):
        return LinkOnly(loss.link, n_outputs)
    return SeveralTargets([loss] * n_outputs)


def unpack_bitset(words: Array) -> Integers:
    """Return the indices of the set bits in a bitset of 32-bit `words`, least significant first."""
    return np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))


def widen_inclusive_thresholds(thresholds: Array) -> Floats:
    """Return the largest float64 that rounds to each of the float32 `thresholds`.

    `x <= result` is then equivalent to `float32(x) <= thresholds`, which is the test in a library
    that rounds its input to float32.
    """
    with np.errstate(over="ignore"):
        next_float32 = np.nextafter(thresholds, np.float32(np.inf))
        # Rounding overflows as if 2**128 were the next float32.
        bounds = np.array([thresholds, next_float32], np.float64).clip(-(2.0**128), 2.0**128)
        midpoint = bounds.mean(axis=0)
        widened = np.where(
            midpoint.astype(np.float32) == thresholds, midpoint, np.nextafter(midpoint, -np.inf)
        )
    return np.where(thresholds == np.inf, np.inf, widened)


def widen_exclusive_thresholds(thresholds: Array) -> Floats:
    """Return float64 values such that `x <= result` is equivalent to `float32(x) < thresholds`."""
    with np.errstate(over="ignore"):
        return widen_inclusive_thresholds(np.nextafter(thresholds, np.float32(-np.inf)))


def compute_rounding_range(number: float) -> tuple[float, float]:
    """Return the closed range of float64 values that round to the same float32 as `number`."""
    rounded = np.array(number, np.float32)
    lower_bound = -widen_inclusive_thresholds(-rounded)
    return float(lower_bound), float(widen_inclusive_thresholds(rounded))
