"""Ranking losses. Targets have two columns: the relevance and the query index.

Both losses sum a logistic loss of the score difference over the pairs of rows in a query that
differ in relevance. They differ in the weight of a pair.
"""

from numbers import Integral

import numpy as np

from briskboost.jit.thread_pool import ThreadPool
from briskboost.losses.base import MIN_HESSIAN, ArrayLoss, BoundLoss
from briskboost.losses.ranking_kernels import QueryGroups
from briskboost.utils.dtypes import Array, Floats, Integers

MAX_RELEVANCE = 31


class RankingLoss(ArrayLoss):
    """Base class of ranking losses.

    Targets have shape (n_rows, 2): the relevance and the query index of each row.
    """

    task = "ranking"
    min_hessian = MIN_HESSIAN

    def best_constant(
        self, targets: Array, weights: Floats | None, offset: Floats | None = None
    ) -> Floats:
        return np.zeros(1)  # The loss depends only on score differences.


class LambdaMART(RankingLoss):
    """The LambdaMART loss, which weights a pair by the change in NDCG if its rows were swapped.

    The reported loss is 1 - NDCG@`top`.

    Parameters
    ----------
    top : int, default=30
        The truncation position. Only pairs with a row in the first `top` positions contribute.
    """

    top: int

    def __init__(self, top: int = 30) -> None:
        if not (isinstance(top, Integral) and 1 <= top < 2**31):
            raise ValueError(f"LambdaMART's top must be a positive integer, not {top!r}.")
        self.top = int(top)

    def check_targets(self, targets: Array, name: str) -> None:
        relevances = targets[:, 0]
        is_valid = (relevances >= 0) & (relevances <= MAX_RELEVANCE)
        self.require(is_valid, relevances, name, f"relevances from 0 to {MAX_RELEVANCE}")

    def bind(self, targets: Array, weights: Floats | None, pool: ThreadPool) -> BoundLoss:
        rows, query_offsets = _group_by_query(targets[:, 1])
        gains, query_sizes = np.exp2(targets[rows, 0]) - 1, np.diff(query_offsets)
        queries = np.repeat(np.arange(len(query_sizes)), query_sizes)
        positions = np.arange(len(rows)) - query_offsets[queries]
        discounts = 1 / np.log2(np.arange(query_sizes.max()) + 2)
        sorted_gains = gains[np.lexsort((-gains, queries))]
        ideal_dcg = np.bincount(
            queries, sorted_gains * discounts[positions] * (positions < self.top)
        )
        gains /= np.where(ideal_dcg > 0, ideal_dcg, 1)[queries]
        # Every order is optimal for a query without relevant rows.
        max_ndcg = (ideal_dcg > 0).astype(float)
        query_weights = (
            np.ones(len(query_sizes)) if weights is None else weights[rows[query_offsets[:-1]]]
        )
        return QueryGroups.allocate(
            pool, rows, query_offsets, gains, max_ndcg, query_weights, discounts, self.top
        )


class Pairwise(RankingLoss):
    """The pairwise logistic loss of RankNet.

    All pairs in a query have the same weight, and their weights sum to its number of rows.
    """

    def bind(self, targets: Array, weights: Floats | None, pool: ThreadPool) -> BoundLoss:
        rows, query_offsets = _group_by_query(targets[:, 1])
        query_sizes = np.diff(query_offsets)
        distinct, relevance_codes = np.unique(targets[rows, 0], return_inverse=True)
        group_ids = (
            np.repeat(np.arange(len(query_sizes)), query_sizes) * len(distinct) + relevance_codes
        )
        group_ids, group_sizes = np.unique(group_ids, return_counts=True)
        n_tied_pairs = np.bincount(group_ids // len(distinct), group_sizes**2.0)
        pair_weights = query_sizes / np.maximum((query_sizes**2.0 - n_tied_pairs) / 2, 1)
        query_weights = query_sizes * (
            1.0 if weights is None else weights[rows[query_offsets[:-1]]]
        )
        relevances = targets[rows, 0]
        return QueryGroups.allocate(
            pool,
            rows,
            query_offsets,
            relevances,
            pair_weights,
            query_weights,
            np.empty(0),
            len(rows),
        )


def _group_by_query(queries: Array) -> tuple[Integers, Integers]:
    """Return the row indices sorted by query, and the offset of each query in them.

    Rows are shuffled within a query, because tied scores keep this order and data is often sorted
    by relevance.
    """
    rows = np.random.default_rng(0).permutation(len(queries))
    # NumPy radix-sorts small integers.
    compact_queries = queries.astype(np.min_scalar_type(int(queries.max())))
    rows = rows[np.argsort(compact_queries[rows], kind="stable")]
    return rows, np.flatnonzero(np.diff(queries[rows], prepend=-1, append=-1))
