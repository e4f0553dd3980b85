"""Draw the README's chart from the first table under "Defaults" in docs/benchmarks.md.

python -m benchmarks.chart
"""

import re
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
CHART_PATH = DOCS_DIRECTORY / "accuracy-and-time.svg"
# The chart has no background, so these colors contrast equally with white and black.
BRISKBOOST_COLOR, PEER_COLOR, TEXT_COLOR = "#2f7de1", "#c2610c", "#737b86"
STYLE = {
    "font.size": 11,
    "svg.hashsalt": "briskboost",  # The same table gives the same file.
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], TEXT_COLOR),
    **dict.fromkeys(["xtick.color", "ytick.color", "grid.color"], TEXT_COLOR),
}


class Point(NamedTuple):
    name: str
    """briskboost's `effort` values are in backticks."""
    time: float
    loss: float


def read_points() -> list[Point]:
    """Parse the benchmark table. The reference learner is the first point."""
    section = (DOCS_DIRECTORY / "benchmarks.md").read_text("utf-8").split("\n## Defaults\n")[1]
    lines = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    (reference_header, *names), _, *rows = (line.strip("| ").split(" | ") for line in lines)
    figures = {title: cells for title, *cells in rows}
    times, losses = (
        map(float, figures[f"{measure}, geometric mean"]) for measure in ("Fit time", "Loss")
    )
    return [
        Point(reference_header.removeprefix("Over "), 1.0, 1.0),
        *map(Point, names, times, losses),
    ]


def format_description(points: list[Point]) -> str:
    """Return the SVG's description, for screen readers and for detecting a stale chart."""
    return "; ".join(f"{name.strip('`')}: time {time}, loss {loss}" for name, time, loss in points)


def draw_chart(points: list[Point]) -> Figure:
    figure = Figure(figsize=(7.2, 3.4), layout="constrained")
    ax = figure.subplots()
    briskboost_points = [point for point in points if point.name.startswith("`")]
    ax.plot(
        [point.time for point in briskboost_points],
        [point.loss for point in briskboost_points],
        color=BRISKBOOST_COLOR,
        linewidth=1.5,
    )
    for point in points:
        name, marker, color, label_offset = point.name, "s", PEER_COLOR, (0, 8)
        if point in briskboost_points:
            name, marker, color, label_offset = name.strip("`"), "o", BRISKBOOST_COLOR, (0, -18)
            name = "briskboost (default)" if name == "balanced" else name
        ax.plot(point.time, point.loss, marker, color=color, markersize=8)
        label_style = {"textcoords": "offset points", "ha": "right" if "(" in name else "center"}
        ax.annotate(
            name, (point.time, point.loss), label_offset, color=color, weight="bold", **label_style
        )
    ax.set_xscale("log")
    ax.margins(x=0.12, y=0.18)
    low, high = ax.get_xlim()
    ticks = [step * 10.0**power for power in range(-4, 3) for step in (1, 2, 5)]
    ax.set_xticks([tick for tick in ticks if low <= tick <= high])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.yaxis.set_major_formatter(lambda loss, _: f"{loss - 1:+.0%}".replace("+0%", "0%"))
    ax.grid(alpha=0.2)
    ax.set_xlabel(f"Fit time against {points[0].name} (left is faster)")
    ax.set_ylabel(f"Test loss against {points[0].name}\n(lower is more accurate)")
    return figure


def main() -> None:
    points = read_points()
    metadata = {"Description": format_description(points), "Date": None, "Creator": None}
    with matplotlib.rc_context(STYLE):
        draw_chart(points).savefig(CHART_PATH, transparent=True, metadata=metadata)


if __name__ == "__main__":
    main()
