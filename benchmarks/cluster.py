"""Training on a local Dask cluster, and from Parquet. Markdown goes to stdout.

speed:   two one-thread workers, against xgboost.dask, lightgbm.dask and local two-thread training
traffic: the bytes and round trips of a tree
memory:  the peak of a whole process that trains from Parquet (Linux only)
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.adapters.learners import (
    TREE_PARAMS,
    Predictor,
    Settings,
    build_estimator_params,
    build_lightgbm_params,
    build_xgboost_params,
    fit_briskboost,
)
from benchmarks.datasets.cases import Case, generate_dense_data, load_case
from benchmarks.measurement import read_status_megabytes, time_fits
from benchmarks.report import format_table
from benchmarks.training import parse_positive_int

N_COLUMNS, N_WORKERS, N_PARTITIONS = 28, 2, 8
ROWS_PER_FILE = 1_000_000
DEFAULT_ROWS = {"speed": 4_000_000, "traffic": 200_000, "memory": 30_000_000}
DEFAULT_TREES = {"speed": 100, "traffic": 10, "memory": 5}
BRISKBOOST_ON_DASK = "briskboost on Dask"


@contextmanager
def _start_cluster() -> Iterator[Any]:
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
    with (
        LocalCluster(n_workers=N_WORKERS, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _scatter_case(client: Any, case: Case) -> tuple[Any, Any]:
    """Return X and y as Dask arrays, with the same number of partitions on each worker."""
    import dask.array as da
    import numpy as np

    workers = sorted(client.nthreads())

    def scatter_array(array: Any) -> Any:
        parts = []
        for i, part in enumerate(np.array_split(array, N_PARTITIONS)):
            future = client.scatter(
                part, workers=[workers[i * N_WORKERS // N_PARTITIONS]], hash=False
            )
            parts.append(da.from_delayed(future, part.shape, part.dtype))
        return da.concatenate(parts)

    return scatter_array(case.X), scatter_array(case.y)


def _fit_briskboost_on_dask(
    client: Any, data: Any, case: Case, settings: Settings, **extra_params: Any
) -> Predictor:
    from briskboost import GradientBoostingClassifier

    params = (
        build_estimator_params(settings)
        | {"n_estimators": settings.n_trees, "verbose": 0}
        | extra_params
    )
    return GradientBoostingClassifier(**params).fit(*data).predict_proba


def _fit_xgboost(client: Any, data: Any, case: Case, settings: Settings) -> Predictor:
    from xgboost import collective, dask

    matrix = dask.DaskQuantileDMatrix(client, *data, max_bin=settings.max_bins)
    params = build_xgboost_params(case, settings) | {"nthread": 1}
    loopback_config = collective.Config(tracker_host_ip="127.0.0.1")
    result = dask.train(client, params, matrix, settings.n_trees, coll_cfg=loopback_config)
    return result["booster"].inplace_predict


def _fit_lightgbm(
    client: Any, data: Any, case: Case, settings: Settings, **extra_params: Any
) -> Predictor:
    from lightgbm.dask import DaskLGBMClassifier

    params = build_lightgbm_params(case, settings) | extra_params
    del params["num_threads"]  # lightgbm.dask uses each worker's thread count.
    model = DaskLGBMClassifier(client=client, n_estimators=settings.n_trees, **params)
    return model.fit(*data).to_local().predict_proba


def measure_speed(args: argparse.Namespace) -> str:
    case = load_case(f"{args.rows}x{N_COLUMNS}", None)
    settings = Settings(TREE_PARAMS[args.shape], N_WORKERS, args.trees)
    with _start_cluster() as client:
        distributed_data = _scatter_case(client, case)

        def wrap_dask_fit(fit: Any) -> Any:
            """Wrap `fit` to use data that was scattered before timing, except in a warm-up."""
            return lambda fit_case, settings: fit(
                client,
                distributed_data if fit_case is case else _scatter_case(client, fit_case),
                fit_case,
                settings,
            )

        fits = {
            BRISKBOOST_ON_DASK: wrap_dask_fit(_fit_briskboost_on_dask),
            "briskboost, two threads": fit_briskboost,
            "xgboost.dask": wrap_dask_fit(_fit_xgboost),
            "lightgbm.dask": wrap_dask_fit(_fit_lightgbm),
        }
        names = list(fits)[:2] if args.without_peers else list(fits)
        progress = partial(print, file=sys.stderr, flush=True)
        results = time_fits(case, settings, names, args.repeats, progress, fits)
        failures = []
        if not args.without_peers:
            from lightgbm.basic import LightGBMError

            name = "lightgbm.dask, quantized"
            fits[name] = wrap_dask_fit(partial(_fit_lightgbm, use_quantized_grad=True))
            try:
                results |= time_fits(case, settings, [name], args.repeats, progress, fits)
            except LightGBMError as error:  # As LightGBM 4.7 does on 4,000,000 rows.
                progress(str(error))
                failures.append([name, "failed", "", ""])
    briskboost_seconds = results[BRISKBOOST_ON_DASK].seconds
    return format_table(
        ["Learner", "Seconds", "Over briskboost on Dask", "Test loss"],
        [
            [
                name,
                f"{result.seconds:.2f}",
                f"{result.seconds / briskboost_seconds:.2f}",
                f"{result.loss:.5f}",
            ]
            for name, result in results.items()
        ]
        + failures,
    )


def measure_traffic(args: argparse.Namespace) -> str:
    """Measure the traffic between the client and one worker, excluding Dask's headers."""
    from briskboost.engines.cluster import engine

    calls: list[tuple[int, int]] = []
    round_offsets: list[int] = []
    send_request = engine.send_request

    async def count_bytes(rpc: Any, call: Any) -> Any:
        result = await send_request(rpc, call)
        n_contributors = len(call.recipients) if call.combine is engine.join_blocks else 1
        calls.append((len(call.calls), result.nbytes // n_contributors))
        return result

    case, lines = load_case(f"{args.rows}x{N_COLUMNS}", None), []
    with _start_cluster() as client, mock.patch.object(engine, "send_request", count_bytes):
        data = _scatter_case(client, case)
        for name, tree_params in TREE_PARAMS.items():
            round_offsets.clear()
            settings = Settings(tree_params, N_WORKERS, args.trees + 1)
            _fit_briskboost_on_dask(
                client, data, case, settings, callbacks=[lambda _: round_offsets.append(len(calls))]
            )
            measured_calls = calls[round_offsets[0] : round_offsets[-1]]
            sent, received = (
                sum(byte_counts) / args.trees / 1e3
                for byte_counts in zip(*measured_calls, strict=True)
            )
            lines.append(
                [name, f"{len(measured_calls) / args.trees:.1f}", f"{sent:.0f}", f"{received:.0f}"]
            )
    return format_table(["Per tree", "Round trips", "kB to a worker", "kB from a worker"], lines)


def measure_memory(args: argparse.Namespace) -> str:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with tempfile.TemporaryDirectory(dir=args.directory) as directory:
        for start in range(0, args.rows, ROWS_PER_FILE):
            X, y = generate_dense_data(min(ROWS_PER_FILE, args.rows - start), N_COLUMNS, seed=start)
            columns = {f"x{i}": column for i, column in enumerate(X.T)} | {"y": y}
            path = Path(directory, f"{start:012}.parquet")
            pq.write_table(pa.table(columns), path, use_dictionary=False)
        lines = []
        for estimator_suffix in ("Classifier", "Regressor"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                lines.append(
                    pool.submit(_train_from_parquet, directory, estimator_suffix, args).result()
                )
    header = ["From Parquet", "Peak MB of the process", "Seconds to the first tree", "Per tree"]
    return format_table(header, lines)


def _train_from_parquet(
    directory: str, estimator_suffix: str, args: argparse.Namespace
) -> list[str]:
    import briskboost

    times = [time.perf_counter()]
    model = getattr(briskboost, f"GradientBoosting{estimator_suffix}")(
        **build_estimator_params(Settings(TREE_PARAMS[args.shape], 0)),
        n_estimators=args.trees + 1,
        callbacks=[lambda _: times.append(time.perf_counter())],
        verbose=0,
    )
    model.fit(briskboost.Parquet(directory), "y")
    first_tree_seconds, seconds_per_tree = times[1] - times[0], (times[-1] - times[1]) / args.trees
    return [
        estimator_suffix,
        f"{read_status_megabytes('VmHWM'):.0f}",
        f"{first_tree_seconds:.1f}",
        f"{seconds_per_tree:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cluster",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parts = {"speed": measure_speed, "traffic": measure_traffic, "memory": measure_memory}
    add = parser.add_argument
    add("part", choices=parts)
    add("--rows", type=parse_positive_int, help=f"default: {DEFAULT_ROWS}")
    add("--trees", type=parse_positive_int, help=f"default: {DEFAULT_TREES}")
    add("--shape", choices=TREE_PARAMS, default="depth6", help="for speed and memory")
    add("--repeats", type=parse_positive_int, default=1, help="for speed; default: %(default)s")
    add("--without-peers", action="store_true", help="for speed")
    add("--folder", dest="directory", type=Path, help="for memory's files; default: TMPDIR")
    args = parser.parse_args()
    args.rows = args.rows or DEFAULT_ROWS[args.part]
    args.trees = args.trees or DEFAULT_TREES[args.part]
    result = parts[args.part](args)
    print(f"## {args.part.title()}: {args.rows:,} x {N_COLUMNS}, {args.trees} trees\n\n{result}")


if __name__ == "__main__":
    main()
