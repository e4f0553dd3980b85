"""Kernels for gradients, row sampling and losses.

Each is a grid-stride loop over the rows. Each block writes its results to `partial_results`.
"""

import numpy as np
from numba import cuda

from briskboost.engines.cuda.reduce import reduce_block, select_max
from briskboost.engines.cuda.workspace import DeviceDataset
from briskboost.engines.gradients import (
    PROBABILITY_ONE,
    LossContext,
    compute_sampling_probability,
    compute_weighted_derivatives,
    compute_weighted_loss,
    count_loss_terms,
    draw_sample_weight,
    is_underflow,
    quantize_magnitude,
    quantize_square,
)
from briskboost.jit.math import HASH_RANGE, exp, hash_with_key, log


def _write_partial_result(dataset: DeviceDataset, index: int, value: float, use_max: bool) -> None:
    result = reduce_block(np.float64(value), use_max)
    if cuda.threadIdx.x == 0:
        dataset.partial_results[index * cuda.gridDim.x + cuda.blockIdx.x] = result


def fill_root(dataset: DeviceDataset, sample_key: int) -> None:
    """Write the in-bag rows to `row_indices`. If rows are sampled, count them in `n_sampled`."""
    for row in range(cuda.grid(1), dataset.n_training_rows, cuda.gridsize(1)):
        if dataset.sample_by_gradient:
            is_sampled = (
                dataset.gradient_pairs[2 * row] != 0 or dataset.gradient_pairs[2 * row + 1] != 0
            )
        else:
            is_sampled = hash_with_key(sample_key, row) < dataset.sample_threshold
        if dataset.sample_threshold == HASH_RANGE and not dataset.sample_by_gradient:
            dataset.row_indices[row] = row
        elif is_sampled:
            dataset.row_indices[cuda.atomic.add(dataset.n_sampled, 0, 1)] = row


def compute_gradients(
    dataset: DeviceDataset,
    loss_context: LossContext,
    output: int,
    gradient_factor: float,
    hessian_factor: float,
    accumulate: int,
    newton: int,
    sample_key: int,
) -> None:
    """See `Engine._compute_output_gradients`."""
    pairs, parameter = dataset.gradient_pairs, loss_context.parameters[output]
    factors = gradient_factor, hessian_factor
    max_gradient = max_hessian = np.float32(0)
    for row in range(cuda.grid(1), dataset.n_training_rows, cuda.gridsize(1)):
        gradient, hessian = compute_weighted_derivatives(
            loss_context, output, row, parameter, factors, newton > 0
        )
        if accumulate:
            gradient, hessian = gradient + pairs[2 * row], hessian + pairs[2 * row + 1]
        max_gradient = select_max(max_gradient, abs(gradient))
        max_hessian = select_max(max_hessian, abs(hessian))
        in_bag = np.float32(hash_with_key(sample_key, row) < dataset.sample_threshold)
        pairs[2 * row], pairs[2 * row + 1] = gradient * in_bag, hessian * in_bag
    _write_partial_result(dataset, 0, max_gradient, True)
    _write_partial_result(dataset, 1, max_hessian, True)


def compute_gradient_stats(
    dataset: DeviceDataset,
    gradient_scale: float,
    hessian_scale: float,
    min_gradient: float,
    min_hessian: float,
) -> None:
    """See `Engine._compute_gradient_stats`."""
    gradient_total = hessian_total = n_underflows = np.int64(0)
    for row in range(cuda.grid(1), dataset.n_training_rows, cuda.gridsize(1)):
        gradient, hessian = dataset.gradient_pairs[2 * row], dataset.gradient_pairs[2 * row + 1]
        gradient_total += quantize_magnitude(gradient, gradient_scale)
        hessian_total += quantize_magnitude(hessian, hessian_scale)
        n_underflows += is_underflow(gradient, min_gradient) | is_underflow(hessian, min_hessian)
    _write_partial_result(dataset, 0, gradient_total, False)
    _write_partial_result(dataset, 1, hessian_total, False)
    _write_partial_result(dataset, 2, n_underflows, False)


def sum_squares(dataset: DeviceDataset, scale: float) -> None:
    total = np.int64(0)
    for row in range(cuda.grid(1), dataset.n_training_rows, cuda.gridsize(1)):
        total += quantize_square(dataset.gradient_pairs[2 * row], scale)
    _write_partial_result(dataset, 0, total, False)


def sum_probabilities(dataset: DeviceDataset, gradient_rate: float, hessian_rate: float) -> None:
    total = n_certain = np.int64(0)
    for row in range(cuda.grid(1), dataset.n_training_rows, cuda.gridsize(1)):
        gradient, hessian = dataset.gradient_pairs[2 * row], dataset.gradient_pairs[2 * row + 1]
        probability = compute_sampling_probability(gradient, hessian, (gradient_rate, hessian_rate))
        total += probability
        n_certain += probability == PROBABILITY_ONE
    _write_partial_result(dataset, 0, total, False)
    _write_partial_result(dataset, 1, n_certain, False)


def subsample_gradients(
    dataset: DeviceDataset, gradient_rate: float, hessian_rate: float, sample_key: int
) -> None:
    pairs = dataset.gradient_pairs
    for row in range(cuda.grid(1), dataset.n_training_rows, cuda.gridsize(1)):
        gradient, hessian = pairs[2 * row], pairs[2 * row + 1]
        probability = compute_sampling_probability(gradient, hessian, (gradient_rate, hessian_rate))
        weight = draw_sample_weight(probability, sample_key, row)
        pairs[2 * row], pairs[2 * row + 1] = gradient * weight, hessian * weight


def sum_losses(dataset: DeviceDataset, loss_context: LossContext) -> None:
    """Update the softmax normalizers, if any, and sum the training and validation losses."""
    training_loss = validation_loss = 0.0
    for row in range(cuda.grid(1), dataset.n_rows, cuda.gridsize(1)):
        if loss_context.softmax:
            max_prediction, total = -np.inf, 0.0
            for index in range(row, len(loss_context.raw_predictions), dataset.n_rows):
                max_prediction = select_max(max_prediction, loss_context.raw_predictions[index])
            for index in range(row, len(loss_context.raw_predictions), dataset.n_rows):
                total += exp(loss_context.raw_predictions[index] - max_prediction)
            loss_context.normalizers[row] = max_prediction + log(total)
        for output in range(count_loss_terms(loss_context)):
            loss = compute_weighted_loss(loss_context, output, row)
            is_training = row < dataset.n_training_rows
            training_loss += loss if is_training else 0.0
            validation_loss += 0.0 if is_training else loss
    _write_partial_result(dataset, 0, training_loss, False)
    _write_partial_result(dataset, 1, validation_loss, False)
