"""Prediction on the GPU."""

from dataclasses import dataclass

import numpy as np
from numba import cuda

from briskboost.data.matrix import RowSubset, StridedMatrix
from briskboost.engines.cuda import device
from briskboost.engines.cuda.block_reader import iter_device_blocks
from briskboost.engines.cuda.device import create_launcher, get_block_size, upload
from briskboost.jit.structs import Struct
from briskboost.model.ensemble import Ensemble
from briskboost.predictor.traversal import get_next_node
from briskboost.utils.dtypes import Array, Floats, Integers
from briskboost.utils.weak_cache import WeakIdCache

TILE_ROWS, TILE_TREES = 32, 128


@dataclass(frozen=True)
class DeviceEnsemble(Struct):
    """An `Ensemble` in device memory."""

    nodes: Array
    values: Floats
    bitsets: Integers
    has_bitsets: bool
    tree_starts: Integers
    leaf_width: int
    baseline_prediction: Floats


@dataclass(frozen=True)
class _DeviceOutput(Struct):
    raw_predictions: Floats


_DEVICE_ENSEMBLES: WeakIdCache[dict[int, DeviceEnsemble]] = WeakIdCache()
"""Each ensemble's copies by device id. They are freed with the ensemble."""


def upload_ensemble(ensemble: Ensemble) -> DeviceEnsemble:
    """Return the cached copy of `ensemble` on the current device."""
    copies = _DEVICE_ENSEMBLES.get_by_id(id(ensemble)) or _DEVICE_ENSEMBLES.put(ensemble, {})
    if (device_id := device.get_device_id()) not in copies:
        uploaded = DeviceEnsemble(
            upload(ensemble.nodes),
            upload(ensemble.values),
            upload(ensemble.bitsets),
            len(ensemble.bitsets) > 0,
            upload(ensemble.tree_starts),
            ensemble.leaf_width,
            upload(ensemble.baseline_prediction),
        )
        device.synchronize()  # Another thread may read the copy from its own stream.
        copies[device_id] = uploaded
    return copies[device_id]


def predict_raw(ensemble: Ensemble, rows: RowSubset, n_threads: int) -> Floats:
    """Return the same bits as `predictor.batch.predict_raw`."""
    raw_predictions = np.empty((len(rows), ensemble.n_outputs))
    with device.using_gpu(rows.X):
        device_ensemble = upload_ensemble(ensemble)
        out = _DeviceOutput(device.allocate(raw_predictions.size, np.float64))
        block_shape = get_block_size(TILE_ROWS, simulated=4), get_block_size(8)
        for start, block in iter_device_blocks(rows, n_threads):
            launch = create_launcher(_predict_block, block_shape, block, device_ensemble, out)
            launch(-(-block.n_rows // block_shape[0]), start)
        return device.copy_from_device(raw_predictions, out.raw_predictions)


def _predict_block(
    block: StridedMatrix, ensemble: DeviceEnsemble, out: _DeviceOutput, row_start: int
) -> None:
    """The x axis is over rows. The y axis is over a tile's trees, then over the outputs.

    Each output's leaf values are added in tree order.
    """
    leaves = cuda.shared.array((TILE_TREES, TILE_ROWS), np.uint32)
    n_outputs, leaf_width = len(ensemble.baseline_prediction), ensemble.leaf_width
    n_trees = len(ensemble.tree_starts) - 1
    lane, trees_per_round = cuda.threadIdx.x, n_outputs // leaf_width
    row = cuda.blockIdx.x * cuda.blockDim.x + lane
    # Threads past the last row only take part in the barriers.
    first_index = cuda.threadIdx.y if row < block.n_rows else max(n_outputs, TILE_TREES)
    raw_predictions = out.raw_predictions[(row_start + row) * n_outputs :]
    features = block.values[row * block.row_stride :]
    for output in range(first_index, n_outputs, cuda.blockDim.y):
        raw_predictions[output] = ensemble.baseline_prediction[output]
    for tile_start in range(0, n_trees, TILE_TREES):
        tree_starts = ensemble.tree_starts[tile_start:]
        n_tile_trees = min(n_trees - tile_start, TILE_TREES)
        for tree in range(first_index, n_tile_trees, cuda.blockDim.y):
            nodes, index = ensemble.nodes[tree_starts[tree] :], np.uint32(0)
            while nodes[index].left:
                value = features[np.uint32(nodes[index].feature)]
                child = get_next_node(nodes[index], value, ensemble.bitsets, ensemble.has_bitsets)
                index = np.uint32(child)
            leaves[tree, lane] = index
        cuda.syncthreads()
        for output in range(first_index, n_outputs, cuda.blockDim.y):
            total, values = raw_predictions[output], ensemble.values[output % leaf_width :]
            first_tree = (output // leaf_width - tile_start) % trees_per_round
            for tree in range(first_tree, n_tile_trees, trees_per_round):
                total += values[(tree_starts[tree] + np.int64(leaves[tree, lane])) * leaf_width]
            raw_predictions[output] = total
        cuda.syncthreads()
