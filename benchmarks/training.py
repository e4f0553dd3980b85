"""Compare training with the peers'. Markdown goes to stdout and progress to stderr."""

import argparse
import os
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from benchmarks.adapters.learners import BRISKBOOST, LEARNERS, TREE_PARAMS, Settings, is_supported
from benchmarks.datasets.cases import (
    DEFAULT_CASES,
    FRAME_SUFFIX,
    TABLE_CASES,
    load_case,
    parse_synthetic_shape,
    read_dataset_catalog,
)
from benchmarks.measurement import measure_peak_megabytes, time_fits
from benchmarks.report import CaseResults, format_results_table, format_summary_table


def main() -> None:
    args = _parse_arguments()
    print(
        f"## Training: {args.trees} trees, {args.threads} threads, {BRISKBOOST} on {args.device}\n"
    )
    results: dict[str, CaseResults] = {}
    for case_name in args.cases:
        case = load_case(case_name, args.data)
        for params_name in args.shapes:
            title = f"{case_name}, {params_name}"
            progress = partial(print, f"[{title}]", file=sys.stderr, flush=True)
            settings = Settings(
                TREE_PARAMS[params_name], args.threads, args.trees, device=args.device
            )
            supported = [name for name in args.learners if is_supported(name, case, settings)]
            unsupported = [name for name in args.learners if name not in supported]
            results[title] = time_fits(case, settings, supported, args.repeats, progress)
            if args.memory:
                for learner, result in results[title].items():
                    result.megabytes = measure_peak_megabytes(
                        learner, case_name, args.data, settings
                    )
                    progress(f"{learner}: {result.megabytes:.1f} MB")
            print(format_results_table(title, results[title], unsupported), flush=True)
    print(format_summary_table(results), end="")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, metavar="DIRECTORY", help="holds datasets.json and NAME.parquet files")
    add(
        "--cases",
        type=_split_commas,
        default=DEFAULT_CASES,
        help="NAME, NAME:frame, ROWSxCOLUMNS or ROWSxCOLUMNS:sparse",
    )
    add(
        "--tables",
        dest="cases",
        action="store_const",
        const=TABLE_CASES,
        help="the dataframe and sparse cases",
    )
    add(
        "--shapes",
        type=make_subset_parser(TREE_PARAMS),
        default=["depth6", "leaves63"],
        help=", ".join(TREE_PARAMS),
    )
    add(
        "--learners",
        type=make_subset_parser(LEARNERS),
        default=list(LEARNERS),
        help=", ".join(LEARNERS),
    )
    add(
        "--threads",
        type=parse_positive_int,
        default=count_usable_cores(),
        help="default: every usable core",
    )
    add(
        "--repeats",
        type=parse_positive_int,
        help="default: more for fast cases, fewer for slow ones",
    )
    add("--trees", type=parse_positive_int, default=Settings.n_trees, help="default: %(default)s")
    add(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help=f"for {BRISKBOOST}; peers use the CPU",
    )
    add("--memory", action="store_true", help="also measure peak memory (Linux only)")
    args = parser.parse_args()

    # Validate now, so that a run does not fail after several minutes.
    if args.data and not (args.data / "datasets.json").is_file():
        parser.error(f"{args.data} holds no datasets.json")
    catalog = read_dataset_catalog(args.data)
    real_names = [
        name.removesuffix(FRAME_SUFFIX) for name in args.cases if not parse_synthetic_shape(name)
    ]
    if unknown := [name for name in real_names if name not in catalog]:
        hint = (
            f"choose from {', '.join(catalog)}" if args.data else "pass --data for real data sets"
        )
        parser.error(f"cannot load {', '.join(unknown)}: {hint}, or use ROWSxCOLUMNS")
    if args.memory and sys.platform != "linux":
        parser.error("--memory needs Linux")
    return args


def _split_commas(text: str) -> list[str]:
    return text.split(",")


def make_subset_parser(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = _split_commas(text)
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


if __name__ == "__main__":
    main()
