"""Formatting of results as Markdown tables."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean

from benchmarks.adapters.learners import BIG_FOUR, BRISKBOOST
from benchmarks.measurement import Result

# The results of one case and one set of tree parameters, by learner.
CaseResults = Mapping[str, Result]


def format_results_table(title: str, row: CaseResults, unsupported: Sequence[str] = ()) -> str:
    header = ["Learner", "Seconds", "Test loss"]
    if any(result.megabytes is not None for result in row.values()):
        header.append("Peak MB above input")
    lines = []
    for name, result in row.items():
        memory = [] if result.megabytes is None else [f"{result.megabytes:.1f}"]
        lines.append([name, f"{result.seconds:.3f}", f"{result.loss:.5f}", *memory])
    lines += [[name, "not run on this input", *[""] * (len(header) - 2)] for name in unsupported]
    return f"### {title}\n\n{format_table(header, lines)}"


def format_summary_table(rows: Mapping[str, CaseResults]) -> str:
    """Format the ratios to the peers, their geometric means and worst cases. Empty if none."""
    ratios = {title: _compute_ratios(row) for title, row in rows.items()}
    columns = list(next(iter(ratios.values()), {}))
    columns = [column for column in columns if all(column in row for row in ratios.values())]
    if not columns:
        return ""
    lines = [[title, *(f"{row[c]:.3f}" for c in columns)] for title, row in ratios.items()]
    means, worst_cases = ["**Geometric mean**"], ["**Worst case**"]
    for column in columns:
        values = {title: row[column] for title, row in ratios.items()}
        select_worst = min if column.startswith("Speed") else max
        worst = select_worst(values, key=values.__getitem__)
        means.append(f"{geometric_mean(values.values()):.3f}")
        worst_cases.append(f"{values[worst]:.3f} ({worst})")
    return (
        f"### {BRISKBOOST} against its peers\n\n"
        "Speed is the peer's time over briskboost's: higher is better. "
        "The other ratios are briskboost's over the peer's: lower is better.\n\n"
        + format_table(["Case", *columns], [*lines, means, worst_cases])
    )


def format_ranking_table(rows: Mapping[str, CaseResults]) -> str:
    """Format each case's speed-up over its fastest peers, in ascending order."""
    lines = []
    for title, row in rows.items():
        peers = sorted(row.keys() - {BRISKBOOST}, key=lambda name: row[name].seconds)
        fastest = next(name for name in peers if name in BIG_FOUR), peers[0]
        speeds = [row[name].seconds / row[BRISKBOOST].seconds for name in fastest]
        cells = [f"{speed:.2f} ({name})" for speed, name in zip(speeds, fastest, strict=True)]
        losses = [
            row[BRISKBOOST].loss / row[name].loss for name in ("xgboost", "lightgbm") if name in row
        ]
        cells = [
            title,
            f"{row[BRISKBOOST].seconds:.3f}",
            *cells,
            ", ".join(f"{x:.3f}" for x in losses),
        ]
        lines.append((*speeds, cells))
    means = (f"**{geometric_mean(line[i] for line in lines):.2f}**" for i in range(2))
    header = ["Case", "briskboost, s", "Speed-up, big four", "Speed-up, all"]
    header.append("Loss over XGBoost's, LightGBM's")
    mean_row = ["**Geometric mean**", "", *means, ""]
    return format_table(header, [*(cells for *_, cells in sorted(lines)), mean_row])


def _compute_ratios(row: CaseResults) -> dict[str, float]:
    """Return the ratios that can be computed from the learners in `row`."""
    if BRISKBOOST not in row:
        return {}
    briskboost_result = row[BRISKBOOST]
    peers = [result for name, result in row.items() if name != BRISKBOOST]
    big_four = [row[name] for name in BIG_FOUR if name in row]
    ratios = {}
    for label, group in (("big four", big_four), ("all", peers)):
        if group:
            fastest = min(result.seconds for result in group)
            ratios[f"Speed, fastest of {label}"] = fastest / briskboost_result.seconds
    for name in ("xgboost", "lightgbm"):
        if name in row:
            ratios[f"Loss, {name}"] = briskboost_result.loss / row[name].loss
    sizes = [result.megabytes for result in big_four if result.megabytes is not None]
    if sizes and briskboost_result.megabytes is not None:
        # Under a megabyte, resident size is mostly the allocator's noise, and can be zero.
        ratios["Memory, lowest of big four"] = max(briskboost_result.megabytes, 1) / max(
            min(sizes), 1
        )
    return ratios


def format_table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    separator = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, separator, *lines))
