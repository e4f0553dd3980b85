"""Compare the CLI with a pandas and LightGBM script, each in a new process. Unix only."""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import briskboost
from benchmarks.report import format_table

BRISKBOOST_COMMAND = [sys.executable, "-m", "briskboost.cli"]
N_TREES = 100
WRITE_DATA_SCRIPT = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv
n, random = int(sys.argv[1]), np.random.default_rng(0)
X, codes = random.normal(size=(20, n)).round(4), random.integers(20, size=(3, n))
y = X[0] * X[1] + np.abs(X[2]) + codes[0] % 3 + random.normal(size=n)
columns = {"id": np.arange(n), "y": y.round(4)} | {f"x{i}": x for i, x in enumerate(X)}
columns |= {f"c{i}": np.char.add("label ", c.astype(str)) for i, c in enumerate(codes)}
table = pa.table(columns)
for name, copies in (("small.csv", 1), ("large.csv", 10)):
    pa.csv.write_csv(pa.concat_tables([table] * copies), name)
"""
# The script is given the column types, and uses pandas' fastest reader.
PEER_READ = """
import sys, lightgbm, pandas
frame = pandas.read_csv(sys.argv[1], engine="pyarrow")
X = frame.drop(columns=["id", "y"]).astype({f"c{i}": "category" for i in range(3)})
"""
PEER_TRAIN = f"""{PEER_READ}
settings = dict(objective="l2", max_depth=6, num_leaves=64, min_data_in_leaf=10, verbose=-1)
lightgbm.train(settings, lightgbm.Dataset(X, frame.y), {N_TREES}).save_model("peer.txt")
"""
PEER_PREDICT = f"""{PEER_READ}
predictions = lightgbm.Booster(model_file="peer.txt").predict(X)
frame[["id"]].assign(prediction=predictions).to_csv("peer.csv", index=False)
"""


def measure_command(command: list[str], directory: Path) -> tuple[float, float]:
    """Run `command`, and return its seconds and peak megabytes.

    This process holds no data, because a child would inherit its memory.
    """
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read())
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * bytes_per_unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    n_rows, python = arguments.rows, [sys.executable, "-c"]
    train = f"train small.csv --target y --ignore id --out m --holdout 0 --n-estimators {N_TREES}"
    jobs = {
        f"Train, {n_rows:,} rows": (
            [*BRISKBOOST_COMMAND, *train.split()],
            [*python, PEER_TRAIN, "small.csv"],
        )
    }
    for name, n_file_rows in (("small.csv", n_rows), ("large.csv", 10 * n_rows)):
        predict = f"predict m {name} --keep id --out briskboost.csv"
        predict_command = [*BRISKBOOST_COMMAND, *predict.split()]
        jobs[f"Predict, {n_file_rows:,} rows"] = predict_command, [*python, PEER_PREDICT, name]

    # The installed peers have compiled bytecode, which a checkout may lack.
    compileall.compile_dir(briskboost.__path__[0], quiet=1)
    with tempfile.TemporaryDirectory() as temporary:
        directory, lines = Path(temporary), []
        measure_command([*python, WRITE_DATA_SCRIPT, str(n_rows)], directory)
        for title, commands in jobs.items():
            is_large = "large.csv" in commands[0]
            if not is_large:
                measure_command(commands[0], directory)  # Compile first.
            repeats = 1 if is_large else arguments.repeats
            measurements = [
                [measure_command(command, directory) for command in commands]
                for _ in range(repeats)
            ]
            (seconds, memory), (peer_seconds, peer_memory) = map(
                min, zip(*measurements, strict=True)
            )
            times = f"{seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / seconds:.2f}x"
            lines.append([title, *times, f"{memory:.0f}", f"{peer_memory:.0f}"])
        help_seconds = min(
            measure_command([*BRISKBOOST_COMMAND, "--help"], directory)[0] for _ in range(5)
        )
    print(
        format_table(
            ["Job", "Seconds", "pandas + LightGBM", "Speed", "Peak MB", "Peer's peak MB"], lines
        )
    )
    print(f"briskboost --help: {help_seconds:.3f} s")


if __name__ == "__main__":
    main()
