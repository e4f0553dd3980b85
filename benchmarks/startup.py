"""Start-up latency: compilation, imports, interrupting a fit, and the example's grid search."""

import compileall
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import briskboost

REPEATS, FIRST_FIT_REPEATS = 5, 3
EXAMPLE_PATH = Path(__file__).parents[1] / "examples" / "grid_search.py"
FIT_SCRIPT_TEMPLATE = """
import numpy as np, pandas, time
from briskboost import GradientBoostingClassifier, GradientBoostingRegressor
X = np.random.default_rng(0).random((5000, 20))
frame = pandas.DataFrame(X).rename(columns=str).assign(text=['a', 'b'] * 2500)
for _ in range(2):
    start = time.perf_counter()
    {}
    print(time.perf_counter() - start)
"""
FIRST_FITS = {
    "regressor": "GradientBoostingRegressor(n_estimators=100).fit(X, X[:, 0])",
    "classifier, three classes": "GradientBoostingClassifier().fit(X, X[:, 0] * 3 // 1)",
    "classifier, dataframe with text": "GradientBoostingClassifier().fit(frame, X[:, 0] > 0.5)",
}
SMALL_FIT_SCRIPT = """
import numpy as np, briskboost
X = np.random.default_rng(0).random((500, 10))
briskboost.GradientBoostingRegressor(n_estimators=100).fit(X, X[:, 0])
"""
LONG_FIT_SCRIPT = """
import numpy as np, briskboost, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
X = np.random.default_rng(0).random((3_000_000, 28), np.float32)
report_start = lambda progress: print(flush=True) if progress.n_rounds == 2 else None
try:
    model = briskboost.GradientBoostingRegressor(n_estimators=10**6, callbacks=[report_start])
    model.fit(X, X[:, 0])
except KeyboardInterrupt:
    print(flush=True)
"""


def run_python(script: str, **environment: str) -> tuple[float, str]:
    start, command = time.perf_counter(), [sys.executable, "-c", script]
    output = subprocess.check_output(command, env=os.environ | environment, text=True)
    return time.perf_counter() - start, output


def time_first_two_fits(fit: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        return list(
            map(
                float, run_python(FIT_SCRIPT_TEMPLATE.format(fit), NUMBA_CACHE_DIR=cache)[1].split()
            )
        )


def measure_interrupt_seconds() -> float:
    with subprocess.Popen(
        [sys.executable, "-c", LONG_FIT_SCRIPT], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        process.stdout.readline()
        start = time.perf_counter()
        process.send_signal(signal.SIGINT)
        process.stdout.readline()
        return time.perf_counter() - start


def main() -> None:
    # The installed peers have compiled bytecode, which a checkout may lack.
    compileall.compile_dir(briskboost.__path__[0], quiet=1)
    for name, fit in FIRST_FITS.items():
        first, second = min(time_first_two_fits(fit) for _ in range(FIRST_FIT_REPEATS))
        print(f"First fit, {name}: {first:.1f} s, of which compiling {first - second:.1f} s")
    measurements = [
        (run_python("import sklearn")[0], run_python(SMALL_FIT_SCRIPT)[0]) for _ in range(REPEATS)
    ]
    sklearn_seconds, briskboost_seconds = map(min, zip(*measurements, strict=True))
    extra_seconds = briskboost_seconds - sklearn_seconds
    print(f"Import and a small fit: {extra_seconds:.2f} s more than importing scikit-learn")
    print(f"Ctrl-C, 3,000,000 x 28: {measure_interrupt_seconds():.2f} s")

    example = EXAMPLE_PATH.read_text("utf-8")
    peer_example = example.replace(
        "GradientBoostingRegressor(random_state=42)",
        "__import__('lightgbm').LGBMRegressor(random_state=42, verbose=-1, n_jobs=1)",
    )
    measurements = [(run_python(example)[1], run_python(peer_example)[1]) for _ in range(REPEATS)]
    for name, outputs in zip(
        ("briskboost", "LightGBM"), zip(*measurements, strict=True), strict=True
    ):
        matches = [re.search(r"in (\S+) s.*MSE: (\S+)", output, re.DOTALL) for output in outputs]
        seconds, error = min(tuple(map(float, match.groups())) for match in matches if match)
        print(f"Grid search, {name}: {seconds} s, test MSE {error}")


if __name__ == "__main__":
    main()
