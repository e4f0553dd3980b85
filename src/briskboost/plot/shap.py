"""Plots of SHAP values: summary, waterfall and dependence."""

from typing import Any

import numpy as np
from scipy.sparse import issparse

from briskboost.data import dates
from briskboost.data.columns import (
    CategoricalColumn,
    Column,
    DatetimeColumn,
    DurationColumn,
    NumericColumn,
)
from briskboost.data.matrix import RowSubset
from briskboost.data.table import TableLike
from briskboost.explain.shap_values import compute_expected_values, explain_features
from briskboost.features.encoders import CategoricalEncoder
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
    prepare_row_axes,
)
from briskboost.plot.estimator import FittedEstimator
from briskboost.plot.formatting import (
    MISSING_LABEL,
    choose_time_unit,
    find_column,
    format_column_name,
    format_number,
    format_value,
    get_output_names,
    truncate_text,
)
from briskboost.plot.overview import select_top_columns
from briskboost.predictor.predictor import Predictor
from briskboost.utils.dtypes import Array, Floats, Integers

_MAX_SHAP_VALUES = 1 << 25
_SCATTER_OPTIONS: dict[str, Any] = {"s": 11, "linewidths": 0, "rasterized": True}
_CATEGORY_COLOR = "#4f9d8a"
_MAX_CATEGORIES = 20


class ShapSample:
    """The SHAP values of the row at index `row`, or else of at most `max_rows` random rows."""

    def __init__(
        self, estimator: FittedEstimator, X: TableLike, max_rows: int, row: int | None = None
    ) -> None:
        check_positive_integer(max_rows, "max_rows")
        self._model = model = estimator.model_
        predictor = Predictor(model, estimator.n_jobs, estimator_name=type(estimator).__name__)
        self._table = predictor.read_table(X)
        n_rows, n_columns = len(self._table), model.n_columns
        if not n_rows:
            raise ValueError("X has no rows to plot.")
        self.rows: Integers
        if row is None:
            row_limit = max(1, _MAX_SHAP_VALUES // (n_columns * model.loss.n_outputs))
            n_sampled = min(n_rows, max_rows, row_limit)
            self.rows = np.sort(np.random.default_rng(0).choice(n_rows, n_sampled, replace=False))
        else:
            self.rows = np.array([normalize_index(row, n_rows, "row")])
        rows = RowSubset(model.schema.transform(self._table), self.rows)
        self.values = explain_features(model, rows, estimator.n_jobs)
        """Shape (n_rows, n_columns, n_outputs)."""

    def select_output(
        self, output: int | None, class_scores: Floats | None = None
    ) -> tuple[int, str]:
        """Return the index and the name of `output`.

        None selects the first output or, for a classifier, the argmax of `class_scores`, which
        defaults to the sum of the absolute SHAP values.
        """
        if output is None:
            if class_scores is None:
                class_scores = np.abs(self.values).sum(axis=(0, 1))
            output = int(class_scores.argmax()) if self._model.is_classifier else 0
        names = get_output_names(self._model)
        output = normalize_index(output, len(names), "output")
        return output, names[output]

    def read_column(self, index: int) -> Column:
        """Return the sampled rows of the model's column `index`, in the model's type for it."""
        schema = self._model.schema
        position, encoder = schema.locate_columns(self._table)[index], schema.encoders[index]
        if issparse(self._table.matrix):
            return NumericColumn(self._table.matrix[self.rows][:, [position]].toarray()[:, 0])
        [column] = self._table.read_columns([position])
        if column.is_null().all():
            return encoder.make_null_column(len(self.rows))
        if isinstance(encoder, CategoricalEncoder) and isinstance(column, NumericColumn):
            column = column.to_categorical()
        elif isinstance(column, CategoricalColumn) and not isinstance(encoder, CategoricalEncoder):
            column = column.to_numeric()
        parts: dict[str, Any] = {
            name: part[self.rows] if isinstance(part, np.ndarray) else part
            for name, part in vars(column).items()
        }
        return type(column)(**parts)


def shap_summary(
    model: FittedEstimator,
    X: TableLike,
    *,
    output: int | None = None,
    max_columns: int = 15,
    max_rows: int = 2000,
    ax: Axes | None = None,
) -> Axes:
    """Plot a dot for each row's SHAP value, in the columns with the largest mean magnitude.

    A dot's color shows the rank of the row's value in that column.

    Parameters
    ----------
    model : estimator
        A fitted or imported briskboost estimator.
    X : array-like, sparse matrix or dataframe of shape (n_samples, n_features)
        The rows to explain.
    output : int, default=None
        The index of the raw prediction to explain, such as a class's index in `classes_`.
        None selects the class with the largest absolute SHAP values, or else the first output.
    max_columns : int, default=15
        The maximum number of columns to plot.
    max_rows : int, default=2000
        The maximum number of rows to plot. A larger `X` is sampled with a fixed seed.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a new figure.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    check_positive_integer(max_columns, "max_columns")
    sample = ShapSample(model, X, max_rows)
    output, output_name = sample.select_output(output)
    values = sample.values[:, :, output]
    top_columns = np.argsort(-np.abs(values).mean(axis=0), kind="stable")[:max_columns].tolist()
    ax = prepare_row_axes(ax, [format_column_name(model.model_.schema, i) for i in top_columns])
    ax.axvline(0, color=GRAY, linewidth=1, zorder=0)
    ax.grid(axis="y", linestyle=":", alpha=0.5)
    colormap = import_matplotlib("colors").LinearSegmentedColormap.from_list(
        "", [BLUE, "#a98bc4", RED]
    )
    legend_handles, span = {}, np.ptp(values)
    for position, index in enumerate(top_columns):
        column, x = sample.read_column(index), values[:, index]
        y, nulls = position + _compute_jitter(x, span), column.is_null()
        if nulls.any():
            legend_handles["Missing"] = ax.scatter(
                x[nulls], y[nulls], color=GRAY, zorder=2, **_SCATTER_OPTIONS
            )
        x, y = x[~nulls], y[~nulls]
        if isinstance(column, CategoricalColumn):
            legend_handles["Category"] = ax.scatter(x, y, color=_CATEGORY_COLOR, **_SCATTER_OPTIONS)
        else:
            ax.scatter(
                x, y, color=colormap(_normalize_ranks(column.values[~nulls])), **_SCATTER_OPTIONS
            )
    mappable = import_matplotlib("cm").ScalarMappable(cmap=colormap)
    bar = ax.figure.colorbar(mappable, ax=ax, aspect=30, fraction=0.03, pad=0.02)
    bar.set_ticks([0, 1], labels=["Low", "High"])
    bar.set_label("Value in the column", labelpad=-16)
    bar.outline.set_visible(False)
    if legend_handles:
        ax.legend(
            legend_handles.values(),
            legend_handles,
            frameon=False,
            markerscale=2,
            handletextpad=0,
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=2,
        )
    ax.set_xlabel(f"SHAP value ({output_name})", **LITERAL_TEXT)
    return ax


def _normalize_ranks(values: Array) -> Floats:
    """Return ranks scaled to [0, 1], so that outliers do not dominate the color range."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return np.full(len(values), 0.5)
    midranks = counts.cumsum() - counts / 2
    return ((midranks - midranks[0]) / np.ptp(midranks))[inverse]


def _compute_jitter(values: Floats, span: float) -> Floats:
    """Return random offsets whose amplitude grows with the local density of `values`."""
    bins = ((values - values.min()) / (span or 1) * 120).astype(np.int64)
    neighbor_counts = np.bincount(bins)[bins] - 1
    amplitudes = 0.4 * np.sqrt(neighbor_counts / neighbor_counts.max(initial=8))
    return amplitudes * np.random.default_rng(0).uniform(-1, 1, len(values))


def waterfall(
    model: FittedEstimator,
    X: TableLike,
    row: int = 0,
    *,
    output: int | None = None,
    max_columns: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """Plot one row's SHAP values as bars that lead from `expected_value_` to its raw prediction.

    Parameters
    ----------
    model : estimator
        A fitted or imported briskboost estimator.
    X : array-like, sparse matrix or dataframe of shape (n_samples, n_features)
        The table that contains the row.
    row : int, default=0
        The position of the row in `X`. A negative value counts from the end.
    output : int, default=None
        The index of the raw prediction to explain, such as a class's index in `classes_`.
        None selects the predicted class, or else the first output.
    max_columns : int, default=12
        The maximum number of columns with their own bar. The rest are summed in one bar.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a new figure.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    check_positive_integer(max_columns, "max_columns")
    sample, expected_values = ShapSample(model, X, 1, row), compute_expected_values(model.model_)
    raw_predictions = expected_values + sample.values[0].sum(axis=0)
    output, output_name = sample.select_output(output, raw_predictions)
    labels, contributions = select_top_columns(
        model.model_,
        sample.values[0, :, output],
        max_columns,
        lambda index: f" = {format_value(sample.read_column(index), 0)}",
    )
    start, score = expected_values[output], raw_predictions[output]
    ends = start + np.cumsum([0, *contributions])
    ax = prepare_row_axes(ax, ["Expected value", *labels, "This row"])
    positions = np.arange(len(contributions) + 2)
    colors = [RED if contribution > 0 else BLUE for contribution in contributions]
    ax.barh(positions[1:-1], contributions, 0.62, left=ends[:-1], color=colors)
    ax.vlines(ends, positions[:-1], positions[1:], color=GRAY, linewidth=0.8, zorder=0)
    ax.scatter([start, score], [0, positions[-1]], color=TEXT_COLOR, marker="D", s=28)
    label_positions = start, *np.maximum(ends[:-1], ends[1:]), score
    texts = (
        format_number(start),
        *(format_number(s, 3, "+") for s in contributions),
        format_number(score),
    )
    for position, (x, text, color) in enumerate(
        zip(label_positions, texts, [TEXT_COLOR, *colors, TEXT_COLOR], strict=True)
    ):
        ax.annotate(
            text, (x, position), (6, 0), textcoords="offset points", va="center", color=color
        )
    for label in ax.get_yticklabels()[:: len(contributions) + 1]:
        label.set_fontweight("bold")
    span = np.ptp(ends) or 1.0
    ax.set_xlim(ends.min() - 0.04 * span, ends.max() + 0.18 * span)
    suffix = ", before the offset" if model.model_.has_offset else ""
    ax.set_xlabel(output_name[0].upper() + output_name[1:] + suffix, **LITERAL_TEXT)
    return ax


def dependence(
    model: FittedEstimator,
    X: TableLike,
    column: str | int,
    *,
    output: int | None = None,
    max_rows: int = 2000,
    ax: Axes | None = None,
) -> Axes:
    """Plot the SHAP values of one column against the column's values.

    For a categorical column, the 20 most frequent categories are shown separately.

    Parameters
    ----------
    model : estimator
        A fitted or imported briskboost estimator.
    X : array-like, sparse matrix or dataframe of shape (n_samples, n_features)
        The rows to explain.
    column : str or int
        The name of the column, or else its position.
    output : int, default=None
        The index of the raw prediction to explain, such as a class's index in `classes_`.
        None selects the class with the largest absolute SHAP values, or else the first output.
    max_rows : int, default=2000
        The maximum number of rows to plot. A larger `X` is sampled with a fixed seed.
    ax : matplotlib.axes.Axes, default=None
        The axes to draw on. None creates a new figure.

    Returns
    -------
    ax : matplotlib.axes.Axes
        The axes that were drawn on.
    """
    sample = ShapSample(model, X, max_rows)
    index = find_column(model.model_.schema, column)
    output, output_name = sample.select_output(output)
    name = format_column_name(model.model_.schema, index)
    shap_values = sample.values[:, index, output]
    column_data = sample.read_column(index)
    if isinstance(column_data, NumericColumn) and column_data.values.dtype == bool:
        column_data = CategoricalColumn(column_data.values.astype(np.int8), ["False", "True"])
    ax = prepare_axes(ax)
    ax.axhline(0, color=GRAY, linewidth=1, zorder=0)
    if isinstance(column_data, CategoricalColumn):
        _plot_categorical_dependence(ax, column_data, shap_values)
    else:
        name += _plot_numeric_dependence(ax, column_data, shap_values)
    ax.set_xlabel(name, **LITERAL_TEXT)
    ax.set_ylabel(f"SHAP value ({output_name})", **LITERAL_TEXT)
    return ax


def _plot_categorical_dependence(ax: Axes, column: CategoricalColumn, shap_values: Floats) -> None:
    """Plot the most frequent categories, sorted by mean SHAP value."""
    codes, counts = np.unique(column.codes[column.codes >= 0], return_counts=True)
    top_codes = codes[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]].tolist()
    top_codes.sort(key=lambda code: shap_values[column.codes == code].mean())
    groups = [
        (truncate_text(column.categories[code], 24), column.codes == code) for code in top_codes
    ]
    groups.append(("other categories", ~np.isin(column.codes, [-1, *top_codes])))
    groups.append((MISSING_LABEL, column.is_null()))
    groups = [(label, rows) for label, rows in groups if rows.any()]
    for position, (_, rows) in enumerate(groups):
        x = position + 0.8 * _compute_jitter(shap_values[rows], np.ptp(shap_values))
        ax.scatter(
            x,
            shap_values[rows],
            color=BLUE if position < len(top_codes) else GRAY,
            alpha=0.6,
            **_SCATTER_OPTIONS,
        )
        ax.hlines(
            shap_values[rows].mean(),
            position - 0.4,
            position + 0.4,
            color=TEXT_COLOR,
            linewidth=1.2,
        )
    labels = [label for label, _ in groups]
    is_crowded = len(labels) * (max(map(len, labels)) + 2) > 70
    rotation_options: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(
        range(len(labels)), labels, **LITERAL_TEXT, **(rotation_options if is_crowded else {})
    )


def _plot_numeric_dependence(
    ax: Axes, column: NumericColumn | DatetimeColumn | DurationColumn, shap_values: Floats
) -> str:
    """Draw a scatter plot, and return the unit suffix for the x label."""
    is_present, x, unit_suffix = ~column.is_null(), column.values, ""
    if isinstance(column, DurationColumn):
        x = dates.to_seconds(x)
        unit, unit_seconds = choose_time_unit(np.abs(x[is_present]).max(initial=0))
        x, unit_suffix = x / unit_seconds, f" ({unit})"
    if isinstance(column, DatetimeColumn):
        mdates, zone = import_matplotlib("dates"), dates.find_zone(column.zone or "UTC")
        ax.xaxis_date(zone)
        ax.xaxis.set_major_locator(locator := mdates.AutoDateLocator(zone))
        ax.xaxis.set_major_formatter(mdates.ConciseDateFormatter(locator, zone))
    else:
        x = x.astype(np.float64)
    is_finite = is_present & np.isfinite(x)
    ax.scatter(x[is_finite], shap_values[is_finite], color=BLUE, alpha=0.6, **_SCATTER_OPTIONS)
    if not is_finite.all():  # Values with no x coordinate are drawn in the margin.
        label = "Missing" if (is_finite == is_present).all() else "Missing or infinite"
        ax.margins(x=0.08)
        marker_options: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "alpha": 0.7}
        ax.plot(
            np.full((~is_finite).sum(), 0.02),
            shap_values[~is_finite],
            "_",
            color=GRAY,
            label=label,
            **marker_options,
        )
        ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), handletextpad=0)
    return unit_suffix
