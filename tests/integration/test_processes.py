"""Process-level behavior: forks, interrupts, the kernel cache and the example scripts."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import briskboost

pytestmark = pytest.mark.subprocess
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
TIMEOUT_SECONDS = 300
SETUP_SCRIPT = """
import numpy as np
from briskboost import GradientBoostingRegressor as Model
X = np.random.default_rng(0).random((20_000, 8))
def fit(**parameters):
    return Model(**{"n_estimators": 30, "n_jobs": 2, **parameters}).fit(X, X[:, 0]).predict(X)
"""


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def package_copy(tmp_path):
    """A copy of the package with no compiled kernels."""
    source, ignored = Path(briskboost.__file__).parent, shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "briskboost", ignore=ignored)


@posix_only
def test_fit_works_in_child_forked_after_fit():
    script = """
import os
before = fit()
if os.fork() == 0:
    os._exit(0 if (fit() == before).all() else 1)
print(os.wait()[1], (fit() == before).all())
"""
    assert run_python("-c", SETUP_SCRIPT + script).split() == ["0", "True"]


@posix_only
def test_sigint_stops_fit_and_its_threads():
    script = """
import signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
def report_start(progress):
    if progress.n_rounds == 5:
        print("fitting", flush=True)
try:
    fit(n_estimators=10**9, callbacks=[report_start])
except KeyboardInterrupt:
    print(threading.active_count(), len(fit()))
"""
    command = [sys.executable, "-c", SETUP_SCRIPT + script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "fitting\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=TIMEOUT_SECONDS)[0].split() == ["1", "20000"]
        finally:
            process.kill()


def test_fit_works_without_writable_cache_directory(package_copy):
    # Put files at the cache directories' paths, because permissions do not apply to root.
    for directory in [path.parent for path in package_copy.rglob("__init__.py")]:
        (directory / "__pycache__").touch()
    unwritable_path = str(package_copy / "__pycache__" / "home")
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], unwritable_path)
    script = "import briskboost; print(briskboost.__file__, fit().std() > 0.2)"
    output = run_python(
        "-c", SETUP_SCRIPT + script, PYTHONPATH=str(package_copy.parent), **environment
    )
    assert output.split() == [str(package_copy / "__init__.py"), "True"]
    assert not list(package_copy.parent.rglob("*.nbc"))


def test_kernel_cache_is_invalidated_by_source_change(package_copy):
    script = """
from briskboost.engines.cpu.gradients import compute_gradients
print(fit().std() > 0.2, len(compute_gradients.stats.cache_hits))
"""

    def run_fit():
        return run_python("-c", SETUP_SCRIPT + script, PYTHONPATH=str(package_copy.parent)).split()

    assert [run_fit(), run_fit()] == [["True", "0"], ["True", "1"]]
    loss_path = package_copy / "losses" / "regression.py"
    loss_path.write_text(
        loss_path.read_text().replace("return raw - target, 1.0", "return 0.0, 1.0")
    )
    assert run_fit() == ["False", "0"]


def test_corrupt_cache_files_are_recompiled_and_replaced(tmp_path):
    script = """
import numpy as np
from briskboost.binning.thresholds import SortedColumns, _fill_buffers, find_thresholds
columns = SortedColumns.from_dense(np.array([[1.0], [3.0]]), None)
print(*find_thresholds(columns, np.array([9]))[0], len(_fill_buffers.stats.cache_hits))
"""

    def run_kernel():
        return run_python("-c", script, NUMBA_CACHE_DIR=str(tmp_path)).split()

    assert run_kernel() == ["2.0", "0"]
    (path,) = tmp_path.rglob("*.nbc")
    content = path.read_bytes()
    middle = len(content) // 2
    flipped_bit = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    for corrupt_content in (b"", content[:middle], flipped_bit):
        path.write_bytes(corrupt_content)
        assert run_kernel() == ["2.0", "0"]
    assert run_kernel() == ["2.0", "1"]


def test_fit_and_predict_raise_when_jit_is_disabled(tmp_path):
    model = briskboost.GradientBoostingRegressor(n_estimators=1).fit([[0.0], [1.0]], [0.0, 1.0])
    model.save(tmp_path / "m.brisk")
    script = """
import sys, briskboost
for action in (fit, lambda: briskboost.load(sys.argv[1]).predict([[0.0]])):
    try:
        action()
    except RuntimeError as error:
        print(error)
"""
    output = run_python("-c", SETUP_SCRIPT + script, tmp_path / "m.brisk", NUMBA_DISABLE_JIT="1")
    assert output.count("NUMBA_DISABLE_JIT") == 2


def test_quickstart_example_is_accurate():
    output = run_python(EXAMPLES_DIRECTORY / "quickstart.py")
    assert float(re.search(r"accuracy: (\S+)", output)[1]) > 0.95


def test_grid_search_example_matches_scikit_learn_accuracy():
    output = run_python(EXAMPLES_DIRECTORY / "grid_search.py")
    assert float(re.search(r"MSE: (\S+)", output)[1]) <= 703


def test_cuda_device_raises_without_gpu():
    script = """
try:
    fit(device="cuda")
except (ImportError, RuntimeError) as error:
    print(error)
"""
    output = run_python(
        "-c", SETUP_SCRIPT + script, NUMBA_ENABLE_CUDASIM="0", CUDA_VISIBLE_DEVICES=""
    )
    assert re.match(r'device="cuda" (needs .* pip install|needs Python 3.14|found no GPU)', output)
