"""The estimator for learning to rank."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from briskboost.data.arguments import convert_to_floats, encode_groups
from briskboost.data.table import TableLike
from briskboost.estimators.base import BaseGradientBoosting, TargetSpec
from briskboost.estimators.docstrings import ATTRIBUTES, PARAMETERS
from briskboost.estimators.parameters import create_parameter_constraints
from briskboost.estimators.validation import FitArguments
from briskboost.losses import LambdaMART, Loss, Pairwise
from briskboost.utils.dtypes import Array, Floats, Integers


class GradientBoostingRanker(BaseGradientBoosting):
    __doc__ = f"""Gradient-boosted trees for ranking the rows of each query.

Call `fit(X, relevance, groups=query_ids)`. The named losses are "ndcg" and "pairwise".

{PARAMETERS}
{ATTRIBUTES}"""

    _task = "ranking"
    _losses: ClassVar[dict[str, Callable[[], Loss]]] = {"ndcg": LambdaMART, "pairwise": Pairwise}
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = create_parameter_constraints(_losses)

    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        top: int = 10,
    ) -> float:
        """Return the mean NDCG of the queries.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
            The rows, in any container that `fit` accepts.
        y : array-like
            The true targets, as in `fit`.
        sample_weight : array-like of shape (n_rows,), default=None
            The weights of the rows.
        groups : array-like of shape (n_rows,)
            The query of each row.
        offset : array-like of shape (n_rows,) or (n_rows, n_outputs), default=None
            Added to the raw predictions. Required if, and only if, `fit` had an offset.
        top : int, default=10
            The number of highest-ranked rows of each query that count.

        Returns
        -------
        float
            Between 0 and 1.
        """
        arguments, ndcg = FitArguments(X, y, sample_weight, offset, groups), LambdaMART(top)
        scores, arguments = self._predict_for_score(arguments)
        targets = self._encode_targets(arguments, self._get_target_spec())
        ndcg.check_targets(targets, "y")
        if (weights := arguments.weights) is not None:
            scores, targets, weights = (array[weights > 0] for array in (scores, targets, weights))
        return 1 - ndcg.mean(targets, scores[None], weights)

    def _encode_targets(self, arguments: FitArguments, spec: TargetSpec) -> Array:
        suffix = arguments.suffix
        if arguments.groups is None:
            raise ValueError(f"A ranker needs groups{suffix}: the query of each row.")
        queries = encode_groups(arguments.groups, f"groups{suffix}")
        if arguments.weights is not None:
            has_weight = arguments.weights > 0
            if _varies_within_query(arguments.weights[has_weight], queries[has_weight]):
                raise ValueError(f"sample_weight{suffix} must be the same within a query.")
        return np.column_stack([convert_to_floats(arguments.y, f"y{suffix}"), queries])

    def _check_training_targets(self, targets: Array) -> None:
        if not _varies_within_query(targets[:, 0], targets[:, 1].astype(np.int64)):
            raise ValueError("There is no order to learn: no query has two different relevances.")


def _varies_within_query(values: Floats, queries: Integers) -> bool:
    """Return whether any query has two different values."""
    value_by_query = np.empty(queries.max(initial=0) + 1)
    value_by_query[queries] = values
    return bool((value_by_query[queries] != values).any())
