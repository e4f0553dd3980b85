"""Plots that need no data: the learning curve and the feature importances."""

from collections.abc import Callable
from typing import Any

import numpy as np

from briskboost.model.model import Model
from briskboost.plot.axes import (
    BLUE,
    GRAY,
    LITERAL_TEXT,
    RED,
    Axes,
    check_positive_integer,
    prepare_axes,
    prepare_row_axes,
)
from briskboost.plot.estimator import FittedEstimator
from briskboost.plot.formatting import format_column_name, format_number, truncate_text
from briskboost.utils.dtypes import Floats


def learning_curve(model: FittedEstimator, *, ax: Axes | None = None) -> Axes:
    """Plot `train_score_` and `validation_score_` by round, and mark the best round.

    Parameters
    ----------
    model : estimator
        A fitted or imported briskboost estimator.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a new figure.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    ValueError
        If the model has no scores by round, as is the case for an imported model.
    """
    training, validation = model.model_.train_scores, model.model_.validation_scores
    if not (np.isfinite(training).any() or np.isfinite(validation).any()):
        raise ValueError("The model has no scores by round. Imported models do not store them.")
    ax = prepare_axes(ax)
    ax.set(xlabel="Round", ylabel="Loss")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    ax.grid(axis="y", alpha=0.3)
    lines = _plot_curve(ax, training, BLUE, "Training")
    if np.isfinite(validation).any():
        validation_ax, best_round = ax, int(np.nanargmin(validation))
        if model.scoring is not None:  # A scorer has its own scale, and higher is better.
            validation_ax, best_round = ax.twinx(), int(np.nanargmax(validation))
            name = truncate_text(model.scoring) if isinstance(model.scoring, str) else "score"
            validation_ax.set_ylabel(f"Validation {name}", **LITERAL_TEXT)
            validation_ax.spines["top"].set_visible(False)
        lines += _plot_curve(validation_ax, validation, RED, "Validation")
        label = f"Best: {format_number(validation[best_round])} at round {best_round + 1}"
        lines.append(
            ax.axvline(best_round + 1, color=GRAY, linestyle="--", linewidth=1, label=label)
        )
    ax.legend(handles=lines, frameon=False, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def _plot_curve(ax: Axes, scores: Floats, color: str, label: str) -> list[Any]:
    rounds, marker = np.arange(1, len(scores) + 1), "." if len(scores) < 30 else None
    return ax.plot(rounds, scores, color=color, marker=marker, label=label)


def importance(model: FittedEstimator, *, max_columns: int = 15, ax: Axes | None = None) -> Axes:
    """Plot `feature_importances_` as horizontal bars, in descending order.

    Parameters
    ----------
    model : estimator
        A fitted or imported briskboost estimator.
    max_columns : int, default=15
        The maximum number of columns with their own bar. The rest are summed in one bar.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a new figure.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    check_positive_integer(max_columns, "max_columns")
    labels, importances = select_top_columns(
        model.model_, model.model_.compute_feature_importances(), max_columns
    )
    ax = prepare_row_axes(ax, labels)
    colors = [BLUE] * min(len(importances), max_columns) + [GRAY]
    bars = ax.barh(range(len(importances)), importances, 0.7, color=colors)
    ax.bar_label(bars, [f"{fraction:.1%}" for fraction in importances], padding=3, fontsize="small")
    ax.xaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    ax.locator_params(axis="x", steps=[1, 2, 5, 10])
    ax.set(xlabel="Fraction of the gain of all splits", xlim=(0, 1.12 * max(importances) or 1))
    return ax


def select_top_columns(
    model: Model,
    column_values: Floats,
    max_columns: int,
    format_suffix: Callable[[int], str] | None = None,
) -> tuple[list[str], list[float]]:
    """Return the labels and values of the top columns by magnitude, then the sum of the rest."""
    order = np.argsort(-np.abs(column_values), kind="stable")
    top, remaining = order[:max_columns].tolist(), order[max_columns:]
    labels = [
        format_column_name(model.schema, i) + (format_suffix(i) if format_suffix else "")
        for i in top
    ]
    values = column_values[top].tolist()
    if len(remaining):
        noun = "columns" if len(remaining) > 1 else "column"
        labels.append(f"{len(remaining):,} other {noun}")
        values.append(float(column_values[remaining].sum()))
    return labels, values
