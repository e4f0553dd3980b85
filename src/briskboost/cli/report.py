"""The `--report` page: one HTML file that needs no other file, script or network access."""

import base64
import functools
import io
import warnings
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from briskboost import plot
from briskboost.cli import terminal
from briskboost.cli.info import describe_columns, describe_model, describe_plan
from briskboost.cli.metrics import Evaluation
from briskboost.estimators.base import BaseGradientBoosting, create_predictor
from briskboost.explain.shap_values import compute_shap_values
from briskboost.model.model import Model
from briskboost.plot.axes import (
    BLUE,
    GRAY,
    LITERAL_TEXT,
    RED,
    TEXT_COLOR,
    Axes,
    import_matplotlib,
    prepare_axes,
)
from briskboost.plot.formatting import get_output_names, truncate_text
from briskboost.utils.atomic_write import write_atomically
from briskboost.utils.optional_imports import import_extra

_MAX_POINTS, _MAX_BINS, _MAX_CLASSES = 3000, 10, 12
_MAX_EFFECTS, _MAX_IMPORTANCES = 6, 15
_MAX_SHAP_ROWS, _CLASS_SELECTION_ROWS = 500, 100
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #30343a; background: white;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }}
h2 {{ margin: 2.5rem 0 0.3rem; border-bottom: 1px solid #dde0e4 }}
table {{ border-collapse: collapse; font-variant-numeric: tabular-nums }}
th, td {{ padding: 0.2rem 1.6rem 0.2rem 0; text-align: left; vertical-align: top }}
pre {{ overflow-x: auto }}
.warning {{ background: #fdf3e1; border-left: 4px solid #e0a030; padding: 0.5rem 0.8rem }}
.figures {{ display: grid; gap: 1.5rem; align-items: start;
           grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)) }}
figure {{ margin: 0 }}
figcaption {{ font-weight: 600 }}
img {{ width: 100% }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def _get_diagnostic_plots(
    model: Model, evaluation: Evaluation
) -> list[tuple[str, Callable[[Axes], None]]]:
    """Return a caption and a drawing function for each plot of predictions against targets."""
    if evaluation.y_pred.ndim == 1:
        return [
            ("True against predicted", functools.partial(_plot_predictions, evaluation, False)),
            ("Residuals", functools.partial(_plot_predictions, evaluation, True)),
        ]
    labels = [truncate_text(label, 20) for label in model.classes.tolist()]
    return [
        ("Reliability", functools.partial(_plot_reliability, evaluation, labels)),
        (
            "Rows by true and predicted class",
            functools.partial(_plot_confusion_matrix, evaluation, labels),
        ),
    ]


def _plot_predictions(evaluation: Evaluation, as_residuals: bool, ax: Axes) -> None:
    rows = np.random.default_rng(0).permutation(len(evaluation.y_true))[:_MAX_POINTS]
    x = evaluation.y_pred[rows]
    y = evaluation.y_true[rows] - x if as_residuals else evaluation.y_true[rows]
    prepare_axes(ax).scatter(x, y, s=11, color=BLUE, alpha=0.5, linewidths=0, rasterized=True)
    ax.axline((x[0], 0 if as_residuals else x[0]), slope=0 if as_residuals else 1, color=RED, lw=1)
    ax.set(xlabel="Predicted", ylabel="True minus predicted" if as_residuals else "True")


def _plot_reliability(evaluation: Evaluation, labels: list[str], ax: Axes) -> None:
    """Plot the calibration of the positive class or, if multiclass, of the predicted class."""
    is_binary = len(labels) == 2
    classes = np.ones_like(evaluation.y_true) if is_binary else evaluation.y_pred.argmax(axis=1)
    probabilities = evaluation.y_pred[np.arange(len(classes)), classes]
    edges = np.quantile(
        probabilities, np.linspace(0, 1, min(_MAX_BINS, len(probabilities) // 10 + 2) + 1)[1:-1]
    )
    bins, weights = np.searchsorted(edges, probabilities), evaluation.weights
    totals, *sums = (
        np.bincount(bins, weights * v) for v in (1, probabilities, classes == evaluation.y_true)
    )
    x, y = (bin_sums[totals > 0] / totals[totals > 0] for bin_sums in sums)
    prepare_axes(ax).plot([0, 1], [0, 1], color=GRAY, linewidth=1)
    ax.plot(x, y, color=BLUE, marker="o")
    subject = f"class {labels[1]}" if is_binary else "the predicted class"
    ax.set_xlabel(f"Probability of {subject}", **LITERAL_TEXT)
    ax.set_ylabel("Fraction of rows in which it was true")


def _plot_confusion_matrix(evaluation: Evaluation, labels: list[str], ax: Axes) -> None:
    """Plot the most frequent classes, and merge the others into one row and column."""
    class_counts = np.bincount(evaluation.y_true, minlength=len(labels))
    shown_classes = np.sort(np.argsort(-class_counts, kind="stable")[:_MAX_CLASSES])
    names = [labels[i] for i in shown_classes]
    if len(labels) > _MAX_CLASSES:
        names.append("others")
    positions = np.full(len(labels), len(shown_classes))
    positions[shown_classes] = range(len(shown_classes))
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(
        counts, (positions[evaluation.y_true], positions[evaluation.y_pred.argmax(axis=1)]), 1
    )
    ax.imshow(counts, cmap="Blues", aspect="auto", vmin=0)
    for (y, x), count in np.ndenumerate(counts):
        color = "white" if 2 * count > counts.max() else TEXT_COLOR
        ax.text(x, y, f"{count:,}", ha="center", va="center", color=color, fontsize="small")
    rotation_options: dict[str, Any] = (
        {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 35 else {}
    )
    ax.set_xticks(range(len(names)), names, **LITERAL_TEXT, **rotation_options)
    ax.set_yticks(range(len(names)), names, **LITERAL_TEXT)
    ax.set(xlabel="Predicted", ylabel="True")


def require_matplotlib() -> None:
    import_matplotlib("figure")


def write_report(
    path: Path,
    estimator: BaseGradientBoosting,
    source_name: str,
    target: str | None,
    evaluation: Evaluation,
    metrics_title: str,
    metrics: terminal.TableRows,
    warning_messages: Sequence[str],
) -> None:
    model, is_regression = estimator.model_, evaluation.y_pred.ndim == 1
    plan = "\n".join(describe_plan(model))
    body = [
        *(f'<p class="warning">{escape(message)}</p>' for message in warning_messages),
        _render_section(
            "Metrics",
            f"{metrics_title}. The constant ignores every column.",
            _render_table(metrics),
        ),
        _render_section(
            "Residuals" if is_regression else "Calibration",
            "On the same rows. The line marks a perfect model.",
            _render_grid(
                *(
                    _render_figure(name, draw)
                    for name, draw in _get_diagnostic_plots(model, evaluation)
                )
            ),
        ),
        _render_section(
            "Importance and learning curve", "", _render_grid(*_render_overview(estimator))
        ),
        _render_section(
            "Main effects",
            "The SHAP values of the most important columns. Each dot is a row.",
            _render_grid(*_render_effects(estimator, evaluation)),
        ),
        _render_section(
            "Model",
            "The model that was evaluated above.",
            _render_table(describe_model(estimator), has_header=False),
        ),
        f"<pre>{escape(plan)}</pre>" if plan else "",
        _render_section("Columns", "", _render_table(describe_columns(model))),
    ]
    page = _PAGE_TEMPLATE.format(
        title=escape(f"Predicting {target} ({source_name})"), body="\n".join(body)
    )
    write_atomically(path, [page.encode(errors="replace")])
    terminal.print_status(f"Wrote {path}.")


def _render_overview(estimator: BaseGradientBoosting) -> list[str]:
    height = 1.2 + 0.25 * min(estimator.n_features_in_, _MAX_IMPORTANCES + 1)
    figures = [_render_figure("Importance", lambda ax: plot.importance(estimator, ax=ax), height)]
    if np.isfinite(estimator.train_score_).any():
        figures.append(
            _render_figure("Learning curve", lambda ax: plot.learning_curve(estimator, ax=ax))
        )
    return figures


def _render_effects(estimator: BaseGradientBoosting, evaluation: Evaluation) -> list[str]:
    model = estimator.model_
    importances = model.compute_feature_importances()
    X, output_names = evaluation.sample.X, get_output_names(model)
    # If multiclass, show for each column the class with the largest absolute SHAP values.
    shap_totals = np.zeros((len(importances), 1))
    if evaluation.y_pred.ndim == 2 and len(output_names) > 1:
        shap_totals = np.abs(
            compute_shap_values(create_predictor(model, estimator), X[:_CLASS_SELECTION_ROWS])
        ).sum(axis=0)

    def render_effect(column: int) -> str:
        name, output = X.column_names[column], int(shap_totals[column].argmax())

        def draw(ax: Any) -> None:
            plot.dependence(estimator, X, name, output=output, max_rows=_MAX_SHAP_ROWS, ax=ax)
            ax.set_ylabel("SHAP value")

        return _render_figure(f"{name}, on the {output_names[output]}", draw, 3.4)

    top_columns = np.argsort(-importances, kind="stable")[:_MAX_EFFECTS].tolist()
    return [render_effect(column) for column in top_columns if importances[column] > 0]


def _render_section(title: str, description: str, content: str) -> str:
    return f"<h2>{title}</h2>\n<p>{escape(description)}</p>\n{content}"


def _render_table(rows: terminal.TableRows, has_header: bool = True) -> str:
    lines = []
    for index, row in enumerate(rows):
        tag = "th" if has_header and index == 0 else "td"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return "<table>\n" + "\n".join(lines) + "\n</table>"


def _render_grid(*figures: str) -> str:
    return '<div class="figures">\n' + "\n".join(figures) + "\n</div>"


def _render_figure(caption: str, draw: Callable[[Any], Any], height: float = 3.8) -> str:
    """Embed the plot as an image, which isolates it from the page. Text uses browser fonts."""
    figure = import_matplotlib("figure").Figure((6, height), layout="constrained")
    svg = io.BytesIO()
    rc_params = {"svg.fonttype": "none", "svg.hashsalt": "briskboost"}
    with import_extra("matplotlib", "plot").rc_context(rc_params), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
    encoded, text = base64.b64encode(svg.getvalue()).decode(), escape(caption)
    image = f'<img alt="{text}" src="data:image/svg+xml;base64,{encoded}">'
    return f"<figure><figcaption>{text}</figcaption>{image}</figure>"
