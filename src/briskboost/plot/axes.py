"""Shared plotting utilities: axes, colors, text options and argument validation."""

from typing import TYPE_CHECKING, Any

from briskboost.utils.optional_imports import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

BLUE, RED, GRAY, TEXT_COLOR = "#2a6fbb", "#d1495b", "#9aa0a6", "#30343a"
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Options for text that may contain user data, where matplotlib would parse `$...$` as math."""


def import_matplotlib(module: str) -> Any:
    return import_extra(f"matplotlib.{module}", "plot")


def prepare_axes(ax: Axes | None, width: float = 7.5, height: float = 4.2) -> Axes:
    """Style and return `ax`. If it is None, create axes of `width` by `height` inches."""
    if ax is None:
        _, ax = import_matplotlib("pyplot").subplots(figsize=(width, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def prepare_row_axes(ax: Axes | None, labels: list[str]) -> Axes:
    """Return axes with a y tick for each label. The first is at the top, where y is 0."""
    ax = prepare_axes(ax, height=1.2 + 0.33 * len(labels))
    ax.set_yticks(range(len(labels)), labels, **LITERAL_TEXT)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)
    ax.tick_params(axis="y", length=0)
    return ax


def check_positive_integer(value: Any, name: str) -> None:
    if not (hasattr(value, "__index__") and value > 0):
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def normalize_index(index: Any, length: int, name: str) -> int:
    """Validate the parameter `name` as an index, and resolve it if it is negative."""
    if not (hasattr(index, "__index__") and -length <= index < length):
        raise ValueError(f"{name} must be an integer below {length}, not {index!r}.")
    return int(index) % length
