"""The CPU kernels that read the raw predictions: gradients, row sampling and losses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from briskboost.engines.cpu.partition import (
    BLOCK_ROWS,
    IN_BAG,
    OUT_OF_BAG,
    RowPartition,
    get_node_range,
    get_shard_range,
)
from briskboost.engines.gradients import (
    PROBABILITY_ONE,
    LossContext,
    SamplingRates,
    TargetData,
    compute_sampling_probability,
    compute_weighted_derivatives,
    compute_weighted_loss,
    count_loss_terms,
    draw_sample_weight,
    is_underflow,
    quantize_magnitude,
    quantize_square,
)
from briskboost.jit.decorators import bind_arguments, jitable, kernel
from briskboost.jit.intrinsics import add_reassociative
from briskboost.jit.math import HASH_RANGE, exp, hash_with_key, log
from briskboost.jit.structs import Struct
from briskboost.jit.thread_pool import ThreadPool, bind_task, run_tasks
from briskboost.losses import ArrayLoss, Loss, PointwiseLoss
from briskboost.utils.dtypes import Array, Floats, Integers

PARTIAL_SUM_STRIDE = 8  # One cache line per shard, to avoid false sharing.


@dataclass(frozen=True)
class GradientBuffers(Struct):
    """The stored derivatives, and the row sampling settings."""

    gradient_pairs: Array
    """Shape (n_training_rows, 2), float32: gradient and hessian, or zeros if out of bag."""
    partial_sums: Integers
    """Shape (n_shards, PARTIAL_SUM_STRIDE): each shard's part of a reduction."""
    sample_threshold: int
    """A row is in the bag if its hash is below this."""
    by_gradient: bool
    """If set, a row is in the bag if a derivative is nonzero after `subsample_gradients`."""


@kernel
def compute_gradients(
    thread_pool: ThreadPool,
    partition: RowPartition,
    loss_context: LossContext,
    gradients: GradientBuffers,
    output: int,
    factors: tuple[float, float],
    accumulate: bool,
    newton: bool,
    key: int,
) -> tuple[float, float]:
    """See `Engine._compute_output_gradients`."""
    arguments = output, factors, accumulate, newton, key
    run_tasks(
        thread_pool,
        partition.n_shards,
        bind_task(_compute_output_gradients, (partition, loss_context, gradients, arguments)),
    )
    sums = gradients.partial_sums
    for index in range(PARTIAL_SUM_STRIDE, len(sums)):
        if sums[index] > sums[index % PARTIAL_SUM_STRIDE]:
            sums[index % PARTIAL_SUM_STRIDE] = sums[index]
    return np.int32(sums[0]).view(np.float32), np.int32(sums[1]).view(np.float32)


@jitable(vector_width=16)
def _compute_output_gradients(
    shard: int,
    thread: int,
    partition: RowPartition,
    loss_context: LossContext,
    gradients: GradientBuffers,
    arguments: tuple[int, tuple[float, float], bool, bool, int],
) -> None:
    output, factors, accumulate, newton, key = arguments
    start, stop = get_shard_range(partition, shard, 0)
    gradient_pairs, parameter = gradients.gradient_pairs, loss_context.parameters[output]
    previous_factor = np.float32(accumulate)  # A branch here would prevent vectorization.
    max_gradient = max_hessian = np.int32(0)
    for row in range(start, stop):
        gradient, hessian = compute_weighted_derivatives(
            loss_context, output, row, parameter, factors, newton
        )
        gradient = gradient + previous_factor * gradient_pairs[2 * row]
        hessian = hessian + previous_factor * gradient_pairs[2 * row + 1]
        gradient_pairs[2 * row], gradient_pairs[2 * row + 1] = gradient, hessian
        max_gradient = _update_max_bits(max_gradient, gradient)
        max_hessian = _update_max_bits(max_hessian, hessian)
    gradients.partial_sums[shard * PARTIAL_SUM_STRIDE] = max_gradient
    gradients.partial_sums[shard * PARTIAL_SUM_STRIDE + 1] = max_hessian
    if gradients.sample_threshold < HASH_RANGE:
        for row in range(start, stop):
            is_sampled = np.float32(hash_with_key(key, row) < gradients.sample_threshold)
            gradient_pairs[2 * row] *= is_sampled
            gradient_pairs[2 * row + 1] *= is_sampled


@jitable
def _update_max_bits(maximum: np.int32, value: np.float32) -> np.int32:
    """Compare magnitudes by their bit patterns, which vectorizes and propagates NaN."""
    bits = np.float32(abs(value)).view(np.int32)
    return bits if bits > maximum else maximum


@kernel
def compute_gradient_stats(
    thread_pool: ThreadPool,
    partition: RowPartition,
    gradients: GradientBuffers,
    stats_params: tuple[float, float, float, float],
) -> tuple[int, int, int]:
    run_tasks(
        thread_pool,
        partition.n_shards,
        bind_task(_compute_gradient_stats, (partition, gradients, stats_params)),
    )
    sums = reduce_partial_sums(gradients)
    return sums[0], sums[1], sums[2]


@jitable
def reduce_partial_sums(gradients: GradientBuffers) -> Integers:
    sums = gradients.partial_sums
    for index in range(PARTIAL_SUM_STRIDE, len(sums)):
        sums[index % PARTIAL_SUM_STRIDE] += sums[index]
    return sums


@jitable
def _compute_gradient_stats(
    shard: int,
    thread: int,
    partition: RowPartition,
    gradients: GradientBuffers,
    stats_params: tuple[float, float, float, float],
) -> None:
    gradient_scale, hessian_scale, min_gradient, min_hessian = stats_params
    start, stop = get_shard_range(partition, shard, 0)
    gradient_total = hessian_total = n_underflows = 0
    for row in range(start, stop):
        gradient, hessian = gradients.gradient_pairs[2 * row], gradients.gradient_pairs[2 * row + 1]
        gradient_total += quantize_magnitude(gradient, gradient_scale)
        hessian_total += quantize_magnitude(hessian, hessian_scale)
        n_underflows += is_underflow(gradient, min_gradient) | is_underflow(hessian, min_hessian)
    sums = gradients.partial_sums[shard * PARTIAL_SUM_STRIDE :]
    sums[0], sums[1], sums[2] = gradient_total, hessian_total, n_underflows


@kernel
def fill_root(
    thread_pool: ThreadPool, partition: RowPartition, gradients: GradientBuffers, key: int
) -> None:
    """Put all rows in node 0, with the in-bag rows first in each shard."""
    run_tasks(thread_pool, partition.n_shards, bind_task(_fill_root, (partition, gradients, key)))


@jitable
def _fill_root(
    shard: int, thread: int, partition: RowPartition, gradients: GradientBuffers, key: int
) -> None:
    start, stop = get_shard_range(partition, shard, 0)
    validation_start, validation_stop = get_shard_range(partition, shard, 1)
    offset = start + validation_start - partition.n_training_rows
    order, n_rows = partition.order[offset:], stop - start
    n_sampled, back = 0, n_rows - 1
    if gradients.by_gradient or gradients.sample_threshold < HASH_RANGE:
        for row in range(start, stop):
            order[n_sampled] = order[back] = row
            if gradients.by_gradient:
                sampled = (gradients.gradient_pairs[2 * row] != 0) | (
                    gradients.gradient_pairs[2 * row + 1] != 0
                )
            else:
                sampled = hash_with_key(key, row) < gradients.sample_threshold
            n_sampled += sampled
            back -= 1 - sampled
    else:
        n_sampled = n_rows
        for i in range(n_rows):
            order[i] = start + i
    for i in range(validation_stop - validation_start):
        order[n_rows + i] = validation_start + i
    in_bag = get_node_range(partition, shard, 0, IN_BAG)
    out_of_bag = get_node_range(partition, shard, 0, OUT_OF_BAG)
    in_bag.start = offset
    in_bag.stop = out_of_bag.start = offset + n_sampled
    out_of_bag.stop = offset + n_rows + validation_stop - validation_start


@kernel
def sum_squares(
    thread_pool: ThreadPool, partition: RowPartition, gradients: GradientBuffers, scale: float
) -> int:
    run_tasks(
        thread_pool, partition.n_shards, bind_task(_sum_squares, (partition, gradients, scale))
    )
    return reduce_partial_sums(gradients)[0]


@jitable
def _sum_squares(
    shard: int, thread: int, partition: RowPartition, gradients: GradientBuffers, scale: float
) -> None:
    start, stop = get_shard_range(partition, shard, 0)
    total = 0
    for row in range(start, stop):
        total += quantize_square(gradients.gradient_pairs[2 * row], scale)
    gradients.partial_sums[shard * PARTIAL_SUM_STRIDE] = total


@kernel
def sum_probabilities(
    thread_pool: ThreadPool,
    partition: RowPartition,
    gradients: GradientBuffers,
    rates: SamplingRates,
) -> tuple[int, int]:
    run_tasks(
        thread_pool,
        partition.n_shards,
        bind_task(_sum_probabilities, (partition, gradients, rates)),
    )
    sums = reduce_partial_sums(gradients)
    return sums[0], sums[1]


@jitable
def _sum_probabilities(
    shard: int,
    thread: int,
    partition: RowPartition,
    gradients: GradientBuffers,
    rates: SamplingRates,
) -> None:
    start, stop = get_shard_range(partition, shard, 0)
    total = n_certain = 0
    for row in range(start, stop):
        probability = compute_sampling_probability(
            gradients.gradient_pairs[2 * row], gradients.gradient_pairs[2 * row + 1], rates
        )
        total += probability
        n_certain += probability == PROBABILITY_ONE
    sums = gradients.partial_sums[shard * PARTIAL_SUM_STRIDE :]
    sums[0], sums[1] = total, n_certain


@kernel
def subsample_gradients(
    thread_pool: ThreadPool,
    partition: RowPartition,
    gradients: GradientBuffers,
    rates: SamplingRates,
    key: int,
) -> None:
    run_tasks(
        thread_pool,
        partition.n_shards,
        bind_task(_subsample_gradients, (partition, gradients, rates, key)),
    )


@jitable
def _subsample_gradients(
    shard: int,
    thread: int,
    partition: RowPartition,
    gradients: GradientBuffers,
    rates: SamplingRates,
    key: int,
) -> None:
    start, stop = get_shard_range(partition, shard, 0)
    gradient_pairs = gradients.gradient_pairs
    for row in range(start, stop):
        weight = draw_sample_weight(
            compute_sampling_probability(
                gradient_pairs[2 * row], gradient_pairs[2 * row + 1], rates
            ),
            key,
            row,
        )
        gradient_pairs[2 * row] *= weight
        gradient_pairs[2 * row + 1] *= weight


EndRound = Callable[[], tuple[float, float]]
"""Updates the loss's state from the raw predictions. See `Engine.end_round`."""


@dataclass(frozen=True)
class _LossBuffers(Struct):
    block_losses: Floats
    """Shape (2, n_blocks): training rows, then validation rows."""
    scratch: Floats
    """Shape (n_shards, BLOCK_ROWS)."""


def build_loss_context(
    loss: Loss,
    targets: TargetData,
    partition: RowPartition,
    thread_pool: ThreadPool,
    block_losses: Floats,
) -> tuple[LossContext, EndRound]:
    if isinstance(loss, ArrayLoss):
        return _build_array_loss_context(loss, targets, thread_pool)
    assert isinstance(loss, PointwiseLoss)
    loss_context = LossContext.from_loss(loss, targets, np.ascontiguousarray)
    buffers = _LossBuffers(block_losses, np.empty((partition.n_shards, BLOCK_ROWS)))
    update_normalizers = bind_arguments(
        _update_normalizers, thread_pool, partition, loss_context, buffers
    )
    sum_losses = bind_arguments(_sum_losses, thread_pool, partition, loss_context, buffers)

    def end_round() -> tuple[float, float]:
        if loss_context.softmax:
            update_normalizers()
        training, validation = sum_losses()
        return training / targets.total_weights[0], validation / targets.total_weights[1]

    return loss_context, end_round


def _build_array_loss_context(
    loss: ArrayLoss, targets: TargetData, thread_pool: ThreadPool
) -> tuple[LossContext, EndRound]:
    """Adapt an `ArrayLoss`, which computes its derivatives outside the kernels.

    The gradients are passed as the context's targets, and the hessians as its raw predictions.
    """
    n_training_rows, raw_predictions = targets.n_training_rows, targets.raw_predictions
    gradients, hessians = np.zeros_like(raw_predictions), np.zeros_like(raw_predictions)
    parts = (
        [slice(n_training_rows), slice(n_training_rows, None)]
        if raw_predictions.shape[1] > n_training_rows
        else [slice(n_training_rows)]
    )
    part_weights = [None if targets.weights is None else targets.weights[part] for part in parts]
    bound_losses = [
        loss.bind(targets.values[part], weights, thread_pool)
        for part, weights in zip(parts, part_weights, strict=True)
    ]

    def end_round() -> tuple[float, float]:
        training = bound_losses[0].derive(
            raw_predictions[:, :n_training_rows],
            gradients[:, :n_training_rows],
            hessians[:, :n_training_rows],
        )
        validation = (
            bound_losses[1].mean(raw_predictions[:, n_training_rows:])
            if len(bound_losses) > 1
            else np.nan
        )
        return bound_losses[0].mean(
            raw_predictions[:, :n_training_rows]
        ) if training is None else training, validation

    loss_context = LossContext(
        value=_pass_derivatives,
        derivatives=_pass_derivatives,
        parameters=np.zeros(len(raw_predictions)),
        n_rows=raw_predictions.shape[1],
        targets=gradients,
        target_stride=raw_predictions.shape[1],
        raw_predictions=hessians,
        weighted=targets.weights is not None,
        weights=np.empty(0) if targets.weights is None else targets.weights,
        softmax=False,
        normalizers=np.empty(0),
    )
    return loss_context, end_round


@jitable
def _pass_derivatives(gradient: float, hessian: float, parameter: float) -> tuple[float, float]:
    return gradient, hessian


@kernel
def _sum_losses(
    thread_pool: ThreadPool,
    partition: RowPartition,
    loss_context: LossContext,
    buffers: _LossBuffers,
) -> tuple[float, float]:
    run_tasks(
        thread_pool,
        partition.n_shards,
        bind_task(_sum_block_losses, (partition, loss_context, buffers)),
    )
    n_blocks = len(buffers.block_losses) // 2
    training = validation = 0.0
    for block in range(n_blocks):
        training += buffers.block_losses[block]
        validation += buffers.block_losses[n_blocks + block]
    return training, validation


@jitable(vector_width=16)
def _sum_block_losses(
    shard: int,
    thread: int,
    partition: RowPartition,
    loss_context: LossContext,
    buffers: _LossBuffers,
) -> None:
    for validation in range(2):
        start, stop = get_shard_range(partition, shard, validation)
        sums = buffers.block_losses[validation * (len(buffers.block_losses) // 2) :]
        for block_start in range(start, stop, BLOCK_ROWS):
            total = 0.0
            for output in range(count_loss_terms(loss_context)):
                for row in range(block_start, min(block_start + BLOCK_ROWS, stop)):
                    total = add_reassociative(
                        total, compute_weighted_loss(loss_context, output, row)
                    )
            sums[(block_start - validation * partition.n_training_rows) // BLOCK_ROWS] = total


@kernel
def _update_normalizers(
    thread_pool: ThreadPool,
    partition: RowPartition,
    loss_context: LossContext,
    buffers: _LossBuffers,
) -> None:
    run_tasks(
        thread_pool,
        partition.n_shards,
        bind_task(_update_shard_normalizers, (partition, loss_context, buffers.scratch)),
    )


@jitable(vector_width=16)
def _update_shard_normalizers(
    shard: int, thread: int, partition: RowPartition, loss_context: LossContext, scratch: Floats
) -> None:
    totals = scratch[shard * BLOCK_ROWS :]
    for validation in range(2):
        start, stop = get_shard_range(partition, shard, validation)
        for block_start in range(start, stop, BLOCK_ROWS):
            maxima = loss_context.normalizers[block_start:stop][:BLOCK_ROWS]
            for i in range(len(maxima)):
                maxima[i], totals[i] = -np.inf, 0.0
            for index in range(block_start, len(loss_context.raw_predictions), partition.n_rows):
                for i in range(len(maxima)):
                    raw_prediction, maximum = loss_context.raw_predictions[index + i], maxima[i]
                    maxima[i] = raw_prediction if raw_prediction > maximum else maximum
            for index in range(block_start, len(loss_context.raw_predictions), partition.n_rows):
                for i in range(len(maxima)):
                    totals[i] += exp(loss_context.raw_predictions[index + i] - maxima[i])
            for i in range(len(maxima)):
                maxima[i] += log(totals[i])
