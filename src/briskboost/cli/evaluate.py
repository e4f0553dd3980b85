"""The `evaluate` command: compare a model's predictions with the true values."""

from dataclasses import replace
from pathlib import Path

from briskboost.cli import terminal
from briskboost.cli.datasets import PredictionFile
from briskboost.cli.info import FileMetadata, load_estimator
from briskboost.cli.metrics import Evaluation
from briskboost.cli.options import ColumnRoles, FileOptions
from briskboost.cli.report import require_matplotlib, write_report
from briskboost.cli.writers import check_outputs
from briskboost.estimators.base import create_predictor


def run_evaluate(
    model: Path,
    data: Path,
    report: Path | None,
    n_jobs: int | None,
    options: FileOptions,
    roles: ColumnRoles,
) -> None:
    check_outputs([report], [model, data])
    if report:
        require_matplotlib()
    estimator = load_estimator(model, n_jobs)
    roles = replace(roles, target=roles.target or FileMetadata.from_model(estimator.model_).target)
    if roles.target is None:
        raise ValueError(
            f"{model} does not store its target's name. Name the column with --target."
        )
    file = PredictionFile(estimator.model_, data, options, roles)
    evaluation = Evaluation.from_batches(
        create_predictor(file.model, estimator), file.iterate_labeled_batches()
    )
    title = f"On the {len(evaluation.y_true):,} rows of {data.name}"
    metrics = evaluation.tabulate_metrics(file.model)
    print(f"{terminal.sanitize_line(title)}:")
    terminal.print_table(metrics)
    if report:
        estimator.model_ = file.model  # The plots need the file's column names.
        write_report(report, estimator, model.name, roles.target, evaluation, title, metrics, [])
