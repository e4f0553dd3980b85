"""The `predict` command: write a prediction for each row, one batch at a time."""

import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from briskboost import losses
from briskboost.cli import terminal
from briskboost.cli.datasets import PredictionFile
from briskboost.cli.info import load_estimator
from briskboost.cli.options import ColumnRoles, FileOptions
from briskboost.cli.readers.cells import BATCH_CELLS, RowBatch
from briskboost.cli.writers import check_outputs, write_tables
from briskboost.estimators.base import create_predictor
from briskboost.predictor.predictor import Predictor
from briskboost.utils.dtypes import Array

OutputColumns = list[tuple[str, Array]]


def run_predict(
    model: Path,
    data: Path,
    out: Path | None,
    interval: float | None,
    n_jobs: int | None,
    options: FileOptions,
    roles: ColumnRoles,
) -> None:
    check_outputs([out], [model, data])
    estimator = load_estimator(model, n_jobs)
    if interval is not None and estimator.model_.intervals is None:
        raise ValueError("--interval needs a regression model trained with --set intervals=true.")
    file, n_rows = PredictionFile(estimator.model_, data, options, roles), 0
    predictor = create_predictor(file.model, estimator)
    # A row counter would overwrite predictions that are printed to the terminal.
    progress_label = "Predicted" if out or not sys.stdout.isatty() else ""

    def generate_tables() -> Iterator[pa.Table]:
        nonlocal n_rows
        for batch, X in iterate_batches(file, progress_label, file.model.loss.n_outputs):
            n_rows += len(batch)
            yield create_output_table(batch, roles, _predict_columns(predictor, X, interval))

    write_tables(out, generate_tables())
    if out:
        terminal.print_status(f"Wrote {n_rows:,} rows to {out}.")


def iterate_batches(
    file: PredictionFile, progress_label: str, values_per_row: int
) -> Iterator[tuple[RowBatch, pa.Table]]:
    """Yield `file`'s batches, sliced so that each yields about `BATCH_CELLS` output values."""
    batch_rows = BATCH_CELLS // values_per_row + 1
    for batch, X in file.iterate_batches(progress_label):
        for start in range(0, len(batch), batch_rows):
            yield batch[start : start + batch_rows], X[start : start + batch_rows]


def _predict_columns(predictor: Predictor, X: pa.Table, interval: float | None) -> OutputColumns:
    model = predictor.model
    if model.is_classifier:
        probabilities = predictor.predict_proba(X)
        columns = [
            (f"probability_{c}", p) for c, p in zip(model.classes, probabilities.T, strict=True)
        ]
        if model.is_multilabel:
            return columns
        return [("prediction", model.classes[probabilities.argmax(axis=1)]), *columns]
    if isinstance(model.loss, losses.Gaussian):
        columns = list(zip(("prediction", "std"), predictor.predict_mean_and_std(X).T, strict=True))
    elif (values := predictor.predict(X)).ndim == 1:
        columns = [("prediction", values)]
    else:
        labels = getattr(model.loss, "levels", range(values.shape[1]))
        columns = [(f"prediction_{label}", v) for label, v in zip(labels, values.T, strict=True)]
    if interval is not None:
        columns += zip(
            ("lower", "upper"), predictor.predict_interval(X, coverage=interval).T, strict=True
        )
    return columns


def create_output_table(batch: RowBatch, roles: ColumnRoles, columns: OutputColumns) -> pa.Table:
    """Return the `roles.keep` columns of `batch`, followed by `columns`."""
    table = batch.table.select(list(dict.fromkeys(roles.keep)))
    if duplicates := set(roles.keep).intersection(name for name, _ in columns):
        raise ValueError(
            f"Column {duplicates.pop()!r} cannot be kept: the output has one of that name."
        )
    names, values = zip(*columns, strict=True)
    return pa.table([*table.columns, *values], [*table.column_names, *names])
