"""Kernels that rank each query's rows, and sum a loss and its derivatives over their pairs."""

from dataclasses import dataclass

import numpy as np

from briskboost.jit.decorators import jitable, kernel
from briskboost.jit.intrinsics import add_reassociative, as_span
from briskboost.jit.math import exp, log
from briskboost.jit.structs import Struct
from briskboost.jit.thread_pool import ThreadPool, bind_task, run_tasks
from briskboost.utils.dtypes import Floats, Integers

_QUERIES_PER_TASK = 16
_MAX_COUNTING_ROWS = 128
_MIN_EXP_SCORE = 1e-130  # Far above where `exp` clips.
_FACTORS_PER_LOG = 512  # Each factor is at least 0.5, so their product is a normal float.
_N_BUFFERS = 6
_SCORES, _GAINS, _EXP_SCORES, _GRADIENTS, _HESSIANS, _LIKELIHOODS = range(_N_BUFFERS)


@dataclass(frozen=True)
class QueryGroups(Struct):
    """A ranking loss bound to the queries of a dataset."""

    pool: ThreadPool
    use_ndcg: bool
    top: int
    rows: Integers
    query_offsets: Integers
    relevances: Floats
    scales: Floats
    """For each query, its maximum NDCG if `use_ndcg`, or else the weight of each pair."""
    weight_fractions: Floats
    """Each query's fraction of the total weight."""
    discounts: Floats
    ranked: Integers
    """Positions in `rows`, sorted by descending score within each query."""
    buffer_stride: int
    buffers: Floats
    """Shape (n_threads, _N_BUFFERS, buffer_stride). See `_get_buffer`."""
    losses: Floats

    @classmethod
    def allocate(
        cls,
        pool: ThreadPool,
        rows: Integers,
        query_offsets: Integers,
        relevances: Floats,
        scales: Floats,
        weights: Floats,
        discounts: Floats,
        top: int,
    ) -> "QueryGroups":
        # The padding keeps threads on separate cache lines.
        buffer_stride = int(np.diff(query_offsets).max()) + 8
        return cls(
            pool=pool,
            use_ndcg=len(discounts) > 0,
            top=top,
            rows=rows,
            query_offsets=query_offsets,
            relevances=relevances,
            scales=scales,
            weight_fractions=weights / weights.sum(),
            discounts=discounts,
            ranked=np.arange(len(rows)),
            buffer_stride=buffer_stride,
            buffers=np.empty((pool.n_threads, _N_BUFFERS, buffer_stride)),
            losses=np.empty(len(scales)),
        )

    def mean(self, raw: Floats) -> float:
        return _evaluate_queries(self, raw[0], raw[0, :0], raw[0, :0])

    def derive(self, raw: Floats, gradients: Floats, hessians: Floats) -> float:
        return _evaluate_queries(self, raw[0], gradients[0], hessians[0])


@jitable
def _get_buffer(queries: QueryGroups, thread: int, buffer_index: int, n_rows: int) -> Floats:
    """Return a thread's buffer with a value per row of the current query, in ranked order."""
    return queries.buffers[(_N_BUFFERS * thread + buffer_index) * queries.buffer_stride :][:n_rows]


@kernel
def _evaluate_queries(
    queries: QueryGroups, raw: Floats, gradients: Floats, hessians: Floats
) -> float:
    """Return the mean loss, and fill `gradients` and `hessians` unless they are empty."""
    n_tasks = (len(queries.losses) + _QUERIES_PER_TASK - 1) // _QUERIES_PER_TASK
    job = bind_task(_evaluate_block, (queries, as_span(raw), as_span(gradients), as_span(hessians)))
    run_tasks(queries.pool, n_tasks, job)
    total = 0.0
    for query in range(len(queries.losses)):
        total += queries.weight_fractions[query] * queries.losses[query]
    return total


@jitable
def _evaluate_block(
    task: int, thread: int, queries: QueryGroups, raw: Floats, gradients: Floats, hessians: Floats
) -> None:
    query_start = task * _QUERIES_PER_TASK
    for query in range(query_start, min(query_start + _QUERIES_PER_TASK, len(queries.losses))):
        ranked = _rank_rows(queries, thread, query, raw)
        n_rows, scale = len(ranked), queries.scales[query]
        gains = _get_buffer(queries, thread, _GAINS, n_rows)
        if queries.use_ndcg:
            loss = scale
            for i in range(min(n_rows, queries.top)):
                loss -= gains[i] * queries.discounts[i]
            lambda_sum = _sum_pairs(queries, thread, n_rows) if len(gradients) else 0.0
            # Normalize, so that no query's gradients dominate.
            scale = log(1 + lambda_sum) / (log(2.0) * lambda_sum) if lambda_sum else 0.0
        else:
            loss = _sum_pairs(queries, thread, n_rows) * scale / n_rows
        queries.losses[query] = loss
        for i in range(n_rows if len(gradients) else 0):
            row = queries.rows[ranked[i]]
            gradients[row] = scale * _get_buffer(queries, thread, _GRADIENTS, n_rows)[i]
            hessians[row] = scale * _get_buffer(queries, thread, _HESSIANS, n_rows)[i]


@jitable
def _rank_rows(queries: QueryGroups, thread: int, query: int, raw: Floats) -> Integers:
    """Sort a query's rows by score, and copy their scores and gains to the thread's buffers."""
    start = queries.query_offsets[query]
    ranked = queries.ranked[start : queries.query_offsets[query + 1]]
    n_rows = len(ranked)
    scores = _get_buffer(queries, thread, _SCORES, n_rows)
    gains = _get_buffer(queries, thread, _GAINS, n_rows)
    if n_rows <= _MAX_COUNTING_ROWS:  # Ranking by counting has no branches to mispredict.
        for i in range(n_rows):
            scores[i] = raw[queries.rows[start + i]]
        for i in range(n_rows):
            position, score = 0, scores[i]
            for j in range(n_rows):
                position += (scores[j] > score) | ((scores[j] == score) & (j < i))
            ranked[position] = start + i
    for i in range(n_rows):
        scores[i] = raw[queries.rows[ranked[i]]]
    if n_rows > _MAX_COUNTING_ROWS:
        _sort_by_score(scores, ranked)
    for i in range(n_rows):
        gains[i] = queries.relevances[ranked[i]]
    return ranked


@jitable
def _sort_by_score(scores: Floats, ranked: Integers) -> None:
    """Shell sort, which is fast when the previous round's order is nearly sorted."""
    gap = len(scores)
    while gap > 1:
        gap = gap // 5 | 1
        for i in range(gap, len(scores)):
            score, item, j = scores[i], ranked[i], i
            while j >= gap and (scores[j - gap], item) < (score, ranked[j - gap]):
                scores[j], ranked[j] = scores[j - gap], ranked[j - gap]
                j -= gap
            scores[j], ranked[j] = score, item


@jitable
def _sum_pairs(queries: QueryGroups, thread: int, n_rows: int) -> float:
    """Sum each row's derivatives over its pairs. Return the lambda sum if `use_ndcg`, else loss.

    A pair's odds are the ratio of its `exp_scores`, which takes one exp per row, not per pair.
    """
    scores = _get_buffer(queries, thread, _SCORES, n_rows)
    gains = _get_buffer(queries, thread, _GAINS, n_rows)
    exp_scores = _get_buffer(queries, thread, _EXP_SCORES, n_rows)
    gradients = _get_buffer(queries, thread, _GRADIENTS, n_rows)
    hessians = _get_buffer(queries, thread, _HESSIANS, n_rows)
    # Multiplying probabilities saves a log for each pair.
    likelihoods = _get_buffer(queries, thread, _LIKELIHOODS, n_rows)
    for i in range(n_rows):
        gradients[i], hessians[i], exp_scores[i], likelihoods[i] = 0.0, 0.0, 0.0, 1.0
    total = 0.0
    # As in LightGBM, pairs with a smaller score difference have a larger weight.
    gap_offset = 0.01 if scores[0] != scores[n_rows - 1] else 1.0
    for i in range(min(n_rows, queries.top)):
        gradient = hessian = 0.0
        score, gain = scores[i], gains[i]
        if exp_scores[i] < _MIN_EXP_SCORE:
            for j in range(i, n_rows):
                exp_scores[j] = exp(scores[j] - score)
        exp_score, discount = exp_scores[i], queries.discounts[i] if queries.use_ndcg else 0.0
        for j in range(i + 1, n_rows):
            score_gap, inverse_sum = score - scores[j], 1 / (exp_score + exp_scores[j])
            p_ordered, p_swapped = exp_score * inverse_sum, exp_scores[j] * inverse_sum
            if queries.use_ndcg:
                weight = abs(gain - gains[j]) * (discount - queries.discounts[j])
                weight /= gap_offset + score_gap
            else:
                weight = 1.0 if gain != gains[j] else 0.0
                likelihoods[j] *= p_ordered if gain != gains[j] else 1.0
            pair_lambda = weight * (p_swapped if gain > gains[j] else -p_ordered)
            pair_hessian = weight * p_ordered * p_swapped
            gradients[j] += pair_lambda
            hessians[j] += pair_hessian
            gradient = add_reassociative(gradient, pair_lambda)
            hessian = add_reassociative(hessian, pair_hessian)
            inversion_gap = score_gap if gain < gains[j] else 0.0
            total = add_reassociative(
                total, 2 * abs(pair_lambda) if queries.use_ndcg else inversion_gap
            )
        gradients[i] -= gradient
        hessians[i] += hessian
        if not queries.use_ndcg and (n_rows - 1 - i) % _FACTORS_PER_LOG == 0:
            for j in range(n_rows):
                total, likelihoods[j] = add_reassociative(total, -log(likelihoods[j])), 1.0
    return total
