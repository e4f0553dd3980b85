"""The cases of test_cuda_compilation.py, which runs them in a process without the simulator."""

import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy.special

from briskboost import losses
from briskboost.binning.mapper import BinLimits
from briskboost.data.matrix import RowSubset
from briskboost.jit import structs
from tests.engines.test_engine import MultiOutputSquaredError
from tests.support.tables import make_table, train_ensemble

# The engine then allocates with NumPy, as it does in the simulator.
sys.modules["cupy"] = np
from briskboost.engines.cuda import binning, compiler, device, predictor  # noqa: E402
from briskboost.engines.cuda.engine import CudaEngine  # noqa: E402

del sys.modules["cupy"]

CAPABILITY = 9, 0
LOSS_KERNELS = ["compute_gradients", "sum_losses"]
SPLIT_KERNELS = [
    "evaluate_features",
    "evaluate_categorical_features",
    "evaluate_symmetric_features",
]


class EngineReady(Exception):
    """Ends a fit when all its launchers exist."""


@pytest.fixture
def launchers(monkeypatch):
    """Record each kernel and its structs by the kernel's name. Launches do nothing."""
    recorded = {}

    def record_launcher(kernel, block_shape, arguments, shared_bytes):
        recorded[kernel.__name__] = kernel, arguments
        return lambda *scalars: None

    simulator = SimpleNamespace(create_simulated_launcher=record_launcher)
    monkeypatch.setitem(sys.modules, "briskboost.engines.cuda.simulator", simulator)
    monkeypatch.setattr(device, "SIMULATED", True)
    # numba-cuda queries the driver for a device function's compute capability.
    gpu = SimpleNamespace(compute_capability=CAPABILITY)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)
    return recorded


def start_fit(X, y, loss=None, **options):
    def stop_fit(engine):
        raise EngineReady

    with pytest.MonkeyPatch.context() as patch, pytest.raises(EngineReady):
        patch.setattr(CudaEngine, "end_round", stop_fit)
        train_ensemble(X, y, loss, device="cuda", **options)


def assert_compiles(launchers, names):
    for name in names:
        kernel, arguments = launchers[name]
        parameters = list(inspect.signature(kernel).parameters.values())[len(arguments) :]
        scalars = tuple(parameter.annotation() for parameter in parameters)
        # The structs hold NumPy arrays, which must get the types of arrays on a GPU.
        with mock.patch.object(structs, "_get_span_type", structs._get_array_type):
            ptx = compiler.compile_ptx(kernel, arguments + scalars, CAPABILITY)
        symbol, cubin = compiler.assemble_ptx(ptx, CAPABILITY)
        assert name in symbol
        assert cubin.startswith(b"\x7fELF")


def test_all_training_kernels_compile(launchers):
    start_fit(*make_table(n_rows=100))
    assert {*LOSS_KERNELS, *SPLIT_KERNELS, "build_histograms"} <= set(launchers)
    assert_compiles(launchers, launchers)


def test_split_kernels_compile_with_monotone_constraints(launchers):
    start_fit(*make_table(n_rows=100, n_features=2), monotonic_cst=np.array([1, 0]))
    assert_compiles(launchers, SPLIT_KERNELS)


def test_fill_root_compiles_with_gradient_sampling(launchers):
    start_fit(*make_table(n_rows=100), subsample=0.5, sample_by_gradient=True)
    assert_compiles(launchers, ["fill_root"])


def test_build_histograms_compiles_with_small_tiles(launchers, monkeypatch):
    monkeypatch.setattr(device, "get_attribute", lambda name, simulated: 1 << 16)
    start_fit(*make_table(n_rows=300))
    assert not launchers["build_histograms"][1][0].has_full_tiles
    assert_compiles(launchers, ["build_histograms"])


def compute_custom_loss(y, raw_prediction):
    """Use each `math` function that a traced formula can call."""
    error = raw_prediction - y
    periodic = np.sin(error) + np.cos(error) + np.arctan(error) + scipy.special.erf(error)
    return np.sqrt(1 + error**2) + 0.01 * periodic + np.abs(error) ** 3 + scipy.special.gammaln(y)


@pytest.mark.parametrize(
    ("task", "loss", "is_weighted"),
    [
        ("binary", losses.BinaryLogLoss(), False),
        ("binary", losses.BinaryLogLoss(), True),
        ("binary", losses.Exponential(), False),
        ("multiclass", losses.MulticlassLogLoss(4), False),
        ("multi_output", MultiOutputSquaredError(), False),
        ("positive", losses.Poisson(), False),
        ("positive", losses.Gamma(), False),
        ("positive", losses.Tweedie(), False),
        ("positive", losses.Huber(), False),
        ("positive", losses.Quantile([0.2, 0.7]), False),
        ("positive", losses.Weibull(), False),
        ("positive", losses.LogNormal(), False),
        ("positive", losses.LogLogistic(), False),
        ("positive", losses.Custom(compute_custom_loss), False),
    ],
    ids=str,
)
def test_loss_kernels_compile(launchers, task, loss, is_weighted):
    X, y = make_table(task if task in ("binary", "multiclass") else "regression", n_rows=100)
    y = {"positive": np.exp(y), "multi_output": np.column_stack([y, -y, y * y])}.get(task, y)
    start_fit(X, y, loss, weights=np.linspace(1, 2, len(y)) if is_weighted else None)
    assert_compiles(launchers, LOSS_KERNELS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_categories", [0, 4])
def test_prediction_kernel_compiles(launchers, dtype, n_categories):
    X = np.arange(100, dtype=dtype)[:, None] % 4
    ensemble = train_ensemble(X, X[:, 0].astype(float), n_categories=[n_categories])
    assert bool(len(ensemble.bitsets)) == bool(n_categories)
    predictor.predict_raw(ensemble, RowSubset(X), 1)
    assert_compiles(launchers, ["_predict_block"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_binning_kernels_compile(launchers, dtype, monkeypatch):
    monkeypatch.setattr(binning, "MIN_FEATURES", 0)
    monkeypatch.setattr(binning, "allocate", np.zeros)  # No kernel runs to write `n_thresholds`.
    rows = RowSubset(make_table(n_rows=100)[0].astype(dtype))
    binning.bin_rows([rows], binning.find_bin_thresholds(rows, None, BinLimits(16), 1), 1)
    assert_compiles(launchers, ["_find_thresholds", "_bin_block"])
