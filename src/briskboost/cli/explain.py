"""The `explain` command: the SHAP values of one row, of a sample, or of every row."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from briskboost.cli import terminal
from briskboost.cli.datasets import PredictionFile
from briskboost.cli.info import load_estimator
from briskboost.cli.options import ColumnRoles, FileOptions
from briskboost.cli.predict import OutputColumns, create_output_table, iterate_batches
from briskboost.cli.readers.cells import RowBatch
from briskboost.cli.writers import check_outputs, write_tables
from briskboost.estimators.base import create_predictor
from briskboost.explain.shap_values import compute_expected_values, compute_shap_values
from briskboost.plot.formatting import get_output_names

_MAX_SAMPLE_ROWS = 2000


def run_explain(
    model: Path,
    data: Path,
    out: Path | None,
    row: int | None,
    n_jobs: int | None,
    options: FileOptions,
    roles: ColumnRoles,
) -> None:
    check_outputs([out], [model, data])
    estimator = load_estimator(model, n_jobs)
    file = PredictionFile(estimator.model_, data, options, roles)
    predictor = create_predictor(file.model, estimator)
    names, output_names = file.features, get_output_names(file.model)
    expected_values = compute_expected_values(file.model)
    labels = file.model.classes if file.model.is_classifier else range(len(output_names))
    suffixes = [f"_{label}" for label in labels] if len(output_names) > 1 else [""]
    batches = iterate_batches(file, "Explained" if out else "Read", len(names) * len(output_names))
    if row:
        batches = iter([_select_row(batches, row, data)])
    elif not out:
        batches = iter([_sample_rows(batches)])
    totals, n_rows = np.zeros((len(names), len(output_names))), 0
    first_row_cells: list[Any] = []

    def generate_tables() -> Iterator[pa.Table]:
        nonlocal n_rows
        for batch, X in batches:
            values = np.atleast_3d(compute_shap_values(predictor, X))
            totals[:] += values[0] if row else np.abs(values).sum(axis=0)
            n_rows += len(X)
            first_row_cells[:] = [batch.get_cell(name, 0) for name in names]
            columns: OutputColumns = []
            for k, suffix in enumerate(suffixes):
                columns.append((f"expected_value{suffix}", np.full(len(X), expected_values[k])))
                columns += [(f"shap_{n}{suffix}", values[:, i, k]) for i, n in enumerate(names)]
            yield create_output_table(batch, roles, columns)

    if out:
        write_tables(out, generate_tables())
        terminal.print_status(f"Wrote {n_rows:,} rows to {out}.")
    else:
        deque(generate_tables(), maxlen=0)
    order = np.argsort(-np.abs(totals).sum(axis=1), kind="stable").tolist()
    if row:
        lines = [
            ["Column", "Value", *output_names],
            ["(expected)", "", *(f"{v:.4g}" for v in expected_values)],
        ]
        for i in order:
            cell = "" if first_row_cells[i] is None else f"{first_row_cells[i]!s:.40}"
            lines.append([names[i], cell, *(f"{v:+.4g}" for v in totals[i])])
        lines.append(["(sum)", "", *(f"{v:.4g}" for v in expected_values + totals.sum(axis=0))])
    else:
        print(f"The mean absolute SHAP value of each column, over {n_rows:,} rows:")
        means = [[names[i], *(f"{v:.4g}" for v in totals[i] / n_rows)] for i in order]
        lines = [["Column", *output_names], *means]
    terminal.print_table(lines, n_left_aligned=2 if row else 1)


def _select_row(
    batches: Iterator[tuple[RowBatch, pa.Table]], row: int, path: Path
) -> tuple[RowBatch, pa.Table]:
    """Return the row with the 1-based number `row`."""
    row_offset = 0
    for batch, X in batches:
        if (position := row - 1 - row_offset) < len(batch):
            return batch[position : position + 1], X[position : position + 1]
        row_offset += len(batch)
    raise ValueError(f"--row is {row:,}, but {path} has {row_offset:,} rows.")


def _sample_rows(batches: Iterator[tuple[RowBatch, pa.Table]]) -> tuple[RowBatch, pa.Table]:
    """Return a uniform sample in bounded memory: the rows with the smallest random keys."""
    rng, keys = np.random.default_rng(0), np.empty(0)
    reservoir: list[tuple[RowBatch, pa.Table]] = []
    for batch, X in batches:
        row_batches, tables = zip(*reservoir, (batch, X), strict=True)
        keys = np.append(keys, rng.random(len(batch)))
        mask = keys.argsort().argsort() < _MAX_SAMPLE_ROWS
        table = pa.concat_tables(tables, promote_options="permissive")
        reservoir = [(RowBatch.concatenate(row_batches).filter(mask), table.filter(mask))]
        keys = keys[mask]
    return reservoir[0]
