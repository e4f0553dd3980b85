"""The loss for multi-output regression and multi-label classification."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from briskboost.losses.base import Loss, PointwiseLoss
from briskboost.utils.dtypes import Array, Floats

_SHARED_ATTRIBUTES = (
    "value", "derivatives", "link", "keeps_total", "constant_hessian", "splits_by_hessian",
    "min_hessian", "max_move", "needs_line_search", "leaves_are_quantiles",
)  # fmt: skip


class SeveralTargets(PointwiseLoss):
    """The sum of one loss for each column of the targets.

    Estimators create it when `y` has several columns.

    Parameters
    ----------
    losses : list of Loss
        A single-output loss for each column. They have the same class, but may differ in their
        parameters.
    """

    task = "internal use"
    value: Any = None
    derivatives: Any = None

    def __init__(self, losses: list[Any]) -> None:
        self.losses, self.n_outputs = losses, len(losses)
        if any(loss.n_outputs > 1 for loss in losses):
            raise ValueError(f"{losses[0]!r} takes one target, but y has {len(losses)} columns.")
        # Settings that are safe for the most restrictive loss are safe for all.
        strictest = min(losses, key=lambda loss: loss.splits_by_hessian)
        vars(self).update({name: getattr(strictest, name, None) for name in _SHARED_ATTRIBUTES})
        self.max_step = max(loss.max_step for loss in losses)
        self.score_factor = strictest.score_factor / len(losses)

    def __repr__(self) -> str:
        return f"{self.n_outputs} of {self.losses[0]!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        return SeveralTargets, (self.losses,)

    @property
    def parameters(self) -> Floats:
        return np.concatenate([loss.parameters for loss in self.losses])

    def _iterate_columns(
        self, targets: Array, raw: Floats | None
    ) -> Iterator[tuple[Loss, Array, Any]]:
        for output, loss in enumerate(self.losses):
            yield loss, targets[:, output], None if raw is None else raw[:, output : output + 1]

    def check_targets(self, targets: Array, name: str) -> None:
        self.losses[0].check_targets(targets.ravel(), name)

    def adapted_to(self, targets: Array, weights: Floats | None, offset: Floats | None) -> Loss:
        losses = [
            loss.adapted_to(y, weights, y_offset)
            for loss, y, y_offset in self._iterate_columns(targets, offset)
        ]
        if not all(isinstance(loss, PointwiseLoss) for loss in losses):
            raise ValueError(f"{self.losses[0]!r} is not compiled, so it takes only one target.")
        return SeveralTargets(losses)

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        columns = self._iterate_columns(targets, offset)
        return np.concatenate(
            [loss.best_constant(y, weights, y_offset) for loss, y, y_offset in columns]
        )

    def inverse_link(self, raw: Floats) -> Floats:
        return self.losses[0].inverse_link(raw.reshape(-1, 1)).reshape(raw.shape)

    def penalty_unit(self, targets: Array, weights: Floats | None) -> float:
        return min(
            loss.penalty_unit(y, weights) for loss, y, _ in self._iterate_columns(targets, None)
        )

    def gradient_size(self, targets: Array, raw: Floats) -> float:
        return max(
            loss.gradient_size(y, y_raw) for loss, y, y_raw in self._iterate_columns(targets, raw)
        )
