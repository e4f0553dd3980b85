"""The plot of one tree, drawn from left to right so that long names fit.

Split conditions are expressed in the input columns' names, categories and dates.
"""

import calendar
import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from briskboost.data.integers import invert_piecewise
from briskboost.features.derived import CrossFeature, DerivedFeature, format_formula
from briskboost.features.encoders import (
    CategoricalEncoder,
    DatetimeEncoder,
    DurationEncoder,
    OrderedCategoricalEncoder,
    PiecewiseNumericEncoder,
)
from briskboost.features.schema import Schema
from briskboost.model.ensemble import Ensemble, is_in_bitset
from briskboost.plot.axes import (
    BLUE,
    GRAY,
    LITERAL_TEXT,
    RED,
    TEXT_COLOR,
    Axes,
    check_positive_integer,
    import_matplotlib,
    normalize_index,
    prepare_axes,
)
from briskboost.plot.estimator import FittedEstimator
from briskboost.plot.formatting import (
    format_column_name,
    format_datetime,
    format_duration,
    format_number,
    get_output_names,
    truncate_text,
)
from briskboost.utils.dtypes import Array, Floats, Integers, Record

_MAX_LISTED_CATEGORIES = 4
_INFINITE_THRESHOLD = 1e299
_MAX_LINE_LENGTH = 26
_INCHES_PER_DEPTH, _INCHES_PER_TERMINAL = 2.5, 0.48
_MAX_LISTED_VALUES = 3
_MAX_TERMINALS = 256


def format_split(node: Record, ensemble: Ensemble, schema: Schema) -> tuple[str, str]:
    """Return the feature's label, and the condition that sends a row to the left child."""
    feature, threshold = int(node["feature"]), float(node["threshold"])
    transformer_index = schema.transformer_indices[feature]
    transformer = schema.transformers[transformer_index]
    component = feature - int(schema.transformer_indices.searchsorted(transformer_index))
    names = [format_column_name(schema, i) for i in schema.feature_columns[feature]]
    feature_label = (
        format_formula(transformer, names) if isinstance(transformer, DerivedFeature) else names[0]
    )
    if isinstance(transformer, CategoricalEncoder) and schema.n_categories[feature]:
        codes = transformer.feature_table[component, :-2]
        if node["is_categorical"]:
            bitset = ensemble.bitsets[int(threshold)]
            goes_left = [not is_in_bitset(bitset, int(code)) for code in codes]
        else:
            goes_left = (codes <= threshold).tolist()
        return feature_label, _format_category_condition(transformer, goes_left)
    if isinstance(transformer, OrderedCategoricalEncoder):
        goes_left = (transformer.statistics[0, :-2] <= threshold).tolist()
        return feature_label, _format_category_condition(transformer, goes_left)
    if abs(threshold) > _INFINITE_THRESHOLD:
        return feature_label, "is not missing" if threshold > 0 else "is missing"
    if isinstance(transformer, DatetimeEncoder):
        return _format_date_split(feature_label, component, threshold, transformer.zone)
    if isinstance(transformer, DurationEncoder):
        return feature_label, f"≤ {format_duration(threshold)}"
    if isinstance(transformer, CategoricalEncoder | CrossFeature):
        index = component - getattr(transformer, "has_native_splits", 0)
        feature_label = _format_statistic(feature_label, index, len(transformer.statistics))
        return feature_label, f"≤ {format_number(threshold)}"
    if isinstance(transformer, PiecewiseNumericEncoder):
        return feature_label, f"≤ {invert_piecewise(threshold, transformer.segment_starts)}"
    if origin := getattr(transformer, "origin", 0):
        return feature_label, f"≤ {int(origin) + math.floor(threshold)}"
    # Always keep a decimal digit: a rounded threshold could equal a value that goes right.
    digits = max(6, len(f"{abs(threshold):.0f}") + 1) if abs(threshold) < 1e15 else 6
    return feature_label, f"≤ {threshold:.{digits}g}"


def _format_statistic(feature_label: str, index: int, n_statistics: int) -> str:
    if index == 0:
        return f"rows with this {feature_label}"
    suffix = f" {index}" if n_statistics > 2 else ""
    return f"target statistic{suffix} of {feature_label}"


def _format_date_split(
    name: str, component: int, threshold: float, zone: str | None
) -> tuple[str, str]:
    floor_threshold = math.floor(threshold)
    if component == 0:
        return name, f"≤ {format_datetime(threshold, zone)}"
    if component == 1:
        return f"month of {name}", f"≤ {calendar.month_name[floor_threshold]}"
    if component == 2:
        return f"day of the month of {name}", f"≤ {floor_threshold}"
    if component == 3:
        suffix = f" to {calendar.day_name[floor_threshold]}" if floor_threshold > 0 else ""
        return f"weekday of {name}", f"is Monday{suffix}"
    return f"time of day of {name}", f"≤ {floor_threshold:02}:{int(threshold % 1 * 60):02}"


def _format_category_condition(transformer: CategoricalEncoder, goes_left: list[bool]) -> str:
    """Return the condition for going left, by listing the side that has fewer categories."""
    lists_left_side = 2 * sum(goes_left) <= len(goes_left)
    categories = [
        category
        for category, left in zip(transformer.categories, goes_left, strict=True)
        if left == lists_left_side
    ]
    if not categories:
        return "is missing or unseen" if lists_left_side else "is a known category"
    names = [truncate_text(category, 20) for category in categories[:_MAX_LISTED_CATEGORIES]]
    if len(categories) > _MAX_LISTED_CATEGORIES:
        names[-1] = f"{len(categories) - _MAX_LISTED_CATEGORIES + 1} more"
    listed = f"{', '.join(names[:-1])} or {names[-1]}" if len(names) > 1 else names[0]
    return f"is {listed}" if lists_left_side else f"is not {listed}"


@dataclass
class _TreeLayout:
    """The coordinates of the drawn nodes. Terminal nodes (leaves or truncated) are 1 apart in y."""

    coordinates: dict[int, tuple[int, float]] = field(default_factory=dict)
    terminals: set[int] = field(default_factory=set)

    @classmethod
    def from_nodes(cls, nodes: Array, max_depth: int) -> "_TreeLayout":
        layout, stack, splits = cls(), [(0, 0)], []
        while stack:
            node, depth = stack.pop()
            left = int(nodes["left"][node])
            if left and depth < max_depth:
                splits.append((node, depth, left))
                stack += [(left + 1, depth + 1), (left, depth + 1)]
            else:
                layout.coordinates[node] = depth, len(layout.terminals)
                layout.terminals.add(node)
        for node, depth, left in reversed(splits):
            layout.coordinates[node] = (
                depth,
                (layout.coordinates[left][1] + layout.coordinates[left + 1][1]) / 2,
            )
        return layout


def tree(
    model: FittedEstimator, index: int = 0, *, max_depth: int = 4, ax: Axes | None = None
) -> Axes:
    """Plot the splits of one tree, and the values that its leaves add to the raw prediction.

    Parameters
    ----------
    model : estimator
        A fitted or imported briskboost estimator.
    index : int, default=0
        The index of the tree. A negative value counts from the end.
    max_depth : int, default=4
        The maximum depth to draw. A deeper subtree is shown as its number of leaves and their
        mean value.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a new figure.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If more than 256 branches would be drawn.
    """
    fitted = model.model_
    check_positive_integer(max_depth, "max_depth")
    ensemble, names = fitted.ensemble, get_output_names(fitted)
    index = normalize_index(index, ensemble.n_trees, "index")
    nodes = ensemble.get_tree(index)
    layout = _TreeLayout.from_nodes(nodes, max_depth)
    n_leaves, means = _summarize_subtrees(ensemble, index)
    first_output = index * ensemble.leaf_width % len(names)
    means *= fitted.output_scales[first_output:][: ensemble.leaf_width]
    n_depths = max(2, *(x + 1 for x, _ in layout.coordinates.values()))
    n_terminals = len(layout.terminals)
    if n_terminals > _MAX_TERMINALS:
        raise ValueError(
            f"max_depth={max_depth} gives {n_terminals:,} branches, but the limit is "
            f"{_MAX_TERMINALS}. Lower max_depth."
        )
    figure_size = _INCHES_PER_DEPTH * n_depths, _INCHES_PER_TERMINAL * n_terminals + 1.0
    has_user_axes, ax = ax is not None, prepare_axes(ax, *figure_size)
    font_size = 8.5 * (
        min(1.0, *(np.divide(ax.bbox.size, figure_size) / ax.figure.dpi)) if has_user_axes else 1.0
    )
    max_magnitude = np.abs(means[list(layout.terminals)]).max() or 1.0
    for node, (x, y) in layout.coordinates.items():
        record = nodes[node]
        box = {"boxstyle": "round,pad=0.4", "fc": "#eef0f3", "ec": GRAY, "lw": 0.8}
        if node in layout.terminals:
            text = (
                _format_leaf_values(means[node], names)
                + "\n"
                + _format_counts(record["count"], n_leaves[node])
            )
            box |= {
                "fc": _compute_fill_color(means[node] / max_magnitude),
                "ls": "--" if record["left"] else "-",
            }
        else:
            parts = format_split(record, ensemble, fitted.schema)
            text = "\n".join(textwrap.fill(part, _MAX_LINE_LENGTH) for part in parts)
            _draw_edges(ax, layout, node, record, font_size)
        ax.text(
            x,
            y,
            text.strip(),
            va="center",
            color=TEXT_COLOR,
            size=font_size,
            bbox=box,
            **LITERAL_TEXT,
        )
    output_name = names[first_output] if ensemble.leaf_width == 1 else "raw scores"
    title = f"What tree {index} adds to the {output_name}\nMissing values follow the dots"
    ax.set_title(title, loc="left", size=font_size + 1.5, **LITERAL_TEXT)
    ax.set(xlim=(-0.05, n_depths - 0.1), ylim=(n_terminals - 0.4, -0.6))
    ax.set_axis_off()
    return ax


def _draw_edges(ax: Axes, layout: _TreeLayout, node: int, record: Any, font_size: float) -> None:
    x, y = layout.coordinates[node]
    for side, label in enumerate(["yes", "no"]):
        child_y, branch_x = layout.coordinates[record["left"] + side][1], x + 0.8
        ax.plot([x, branch_x, branch_x, x + 1], [y, y, child_y, child_y], color=GRAY, linewidth=0.9)
        if bool(record["missing_left"]) != bool(side):
            ax.plot(branch_x, child_y, "o", color=TEXT_COLOR, markersize=font_size / 2.5)
        ax.text(
            branch_x + 0.02,
            child_y - 0.04,
            label,
            color=TEXT_COLOR,
            size=font_size - 1,
            va="bottom",
        )


def _format_leaf_values(values: Floats, names: list[str]) -> str:
    if len(values) <= _MAX_LISTED_VALUES:
        return ", ".join(format_number(value, 3, "+") for value in values)
    name = names[values.argmax()].removeprefix("score of ")
    return f"most to {name}: {format_number(values.max(), 3, '+')}"


def _format_counts(n_rows: int, n_leaves: int) -> str:
    """Return a node's row and leaf counts. `n_rows` is 0 if an imported tree does not store it."""
    parts = []
    if n_rows:
        parts.append(f"{n_rows:,} rows" if n_rows > 1 else "1 row")
    if n_leaves > 1:
        parts.append(f"mean of {n_leaves:,} leaves")
    return ", ".join(parts)


def _compute_fill_color(values: Floats) -> Any:
    if len(values) > 1:
        return "white"
    color = np.array(import_matplotlib("colors").to_rgb(RED if values[0] > 0 else BLUE))
    return 1 - (0.08 + 0.42 * abs(values[0])) * (1 - color)


def _summarize_subtrees(ensemble: Ensemble, index: int) -> tuple[Integers, Floats]:
    """Return the number of leaves below each node, and their weighted mean value."""
    node_slice = slice(*ensemble.tree_starts[index : index + 2])
    left_children = ensemble.get_tree(index)["left"]
    n_leaves, means = np.ones(len(left_children), np.int64), ensemble.values[node_slice].copy()
    covers = (ensemble.nodes["count"] if ensemble.covers is None else ensemble.covers)[node_slice]
    for node in np.flatnonzero(left_children)[::-1]:
        children = slice(left_children[node], left_children[node] + 2)
        n_leaves[node] = n_leaves[children].sum()
        weights = covers[children] if covers[children].any() else None
        means[node] = np.average(means[children], axis=0, weights=weights)
    return n_leaves, means
