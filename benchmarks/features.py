"""Compare training with the peers' for each interface and feature, lowest speed-up first."""

import argparse
import sys
from dataclasses import replace
from functools import partial

from benchmarks.adapters.learners import LEARNERS, TREE_PARAMS, Settings, is_supported
from benchmarks.datasets.variations import VARIATIONS
from benchmarks.measurement import time_fits
from benchmarks.report import CaseResults, format_ranking_table
from benchmarks.training import count_usable_cores, make_subset_parser, parse_positive_int


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        type=make_subset_parser(VARIATIONS),
        default=list(VARIATIONS),
        help=", ".join(VARIATIONS),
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
    add("--repeats", type=parse_positive_int, default=3, help="default: %(default)s")
    args = parser.parse_args()
    results: dict[str, CaseResults] = {}
    for name in args.only:
        case = VARIATIONS[name].make_case(name)
        settings = replace(
            Settings(TREE_PARAMS["depth6"], args.threads), **VARIATIONS[name].settings
        )
        supported = [learner for learner in args.learners if is_supported(learner, case, settings)]
        progress = partial(print, f"[{name}]", file=sys.stderr, flush=True)
        results[name] = time_fits(case, settings, supported, args.repeats, progress)
    print(format_ranking_table(results), end="")


if __name__ == "__main__":
    main()
