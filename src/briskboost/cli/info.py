"""The `info` and `export` commands, and the loading of model files and their metadata."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

import briskboost
from briskboost.cli import terminal
from briskboost.cli.readers.base import format_list
from briskboost.cli.readers.converter import ColumnSpec, ColumnType
from briskboost.cli.readers.parsers import CategoryMatcher
from briskboost.cli.writers import check_outputs
from briskboost.estimators.base import BaseGradientBoosting
from briskboost.features.encoders import (
    CategoricalEncoder,
    DatetimeEncoder,
    DurationEncoder,
    Encoder,
)
from briskboost.model.model import Model
from briskboost.serialization.container import MAGIC
from briskboost.utils.sklearn_private import validate_estimator_parameters


@dataclass(frozen=True)
class FileMetadata:
    """The properties of a model's training file that its schema does not store."""

    target: str | None = None
    column_formats: dict[str, list[str | None]] = field(default_factory=dict)
    """Each column's `ColumnSpec.unit` and `ColumnSpec.style`."""
    missing: list[str] = field(default_factory=list)
    """The values of `--missing`."""

    @classmethod
    def from_model(cls, model: Model) -> "FileMetadata":
        stored = model.file_metadata or {}
        return cls(stored.get("target"), stored.get("spellings", {}), stored.get("missing", []))

    def add_to_model(self, model: Model) -> Model:
        """Return a copy of `model` that stores this. The keys are part of the file format."""
        stored = {"target": self.target, "spellings": self.column_formats, "missing": self.missing}
        return replace(model, file_metadata=stored)

    def create_column_spec(
        self, name: str, column_type: ColumnType, categories: list[Any], is_feature: bool
    ) -> ColumnSpec:
        """Return a spec that reads the column `name` as it was read in training."""
        unit, style = self.column_formats.get(name, (None, None))
        matcher = CategoryMatcher(categories) if column_type == "text" else None
        return ColumnSpec(column_type, matcher, unit, style, allows_bounds=is_feature)


def load_estimator(path: Path, n_jobs: int | None = None) -> BaseGradientBoosting:
    """Load a model file of briskboost, XGBoost or LightGBM."""
    with path.open("rb") as file:
        header = file.read(len(MAGIC))
    if header != MAGIC and not header.startswith((b"{", b"tree")):
        raise ValueError(f"{path} is not a model file of briskboost, XGBoost or LightGBM.")
    estimator = briskboost.load(path) if header == MAGIC else briskboost.from_model(path)
    # The stored n_jobs and device describe the training machine, which may differ.
    validate_estimator_parameters(estimator.set_params(n_jobs=n_jobs, device="cpu"))
    return estimator


def get_column_type(encoder: Encoder) -> ColumnType:
    if isinstance(encoder, DatetimeEncoder | DurationEncoder):
        return "date" if isinstance(encoder, DatetimeEncoder) else "time"
    is_empty = isinstance(encoder, CategoricalEncoder) and not encoder.categories
    return "text" if is_empty or encoder.expected_type == "text" else "number"


def describe_task(model: Model) -> str:
    if not model.is_classifier:
        return model.task
    return (
        f"classification into {len(model.classes)} classes: {format_list(model.classes.tolist())}"
    )


def describe_model(estimator: BaseGradientBoosting) -> list[tuple[str, str]]:
    model, defaults = estimator.model_, type(estimator)().get_params()
    non_defaults = {k: v for k, v in estimator.get_params().items() if repr(v) != repr(defaults[k])}
    ensemble = model.ensemble
    n_trees, n_leaves = len(ensemble.tree_starts) - 1, (ensemble.nodes["left"] == 0).sum()
    properties = {
        "Target": FileMetadata.from_model(model).target,
        "Task": describe_task(model),
        "Loss": repr(model.loss),
        "Trees": f"{n_trees:,}, with {n_leaves:,} leaves",
        "Parameters": ", ".join(f"{name}={value!r}" for name, value in non_defaults.items()),
    }
    return [(name, text) for name, text in properties.items() if text]


def describe_plan(model: Model) -> list[str]:
    return str(model.plan or "").splitlines()


def describe_columns(model: Model) -> terminal.TableRows:
    """Return a table of the columns' types and importances, by descending importance."""
    schema, importances = model.schema, model.compute_feature_importances()
    column_formats = FileMetadata.from_model(model).column_formats
    rows = [("Column", "Type", "Importance")]
    for i in np.argsort(-importances, kind="stable").tolist():
        name, encoder = str(schema.names[i]) if schema.names else f"column {i}", schema.encoders[i]
        unit = column_formats.get(name, [""])[0]
        type_label = get_column_type(encoder) + (f" ({unit})" if unit else "")
        if isinstance(encoder, CategoricalEncoder):
            type_label = f"category of {len(encoder.categories):,}"
        rows.append((name, type_label, f"{importances[i]:.1%}"))
    return rows


def run_info(path: Path) -> None:
    estimator = load_estimator(path)
    model = estimator.model_
    terminal.print_table(describe_model(estimator), n_left_aligned=2)
    if plan := describe_plan(model):
        print("", *map(terminal.sanitize_line, plan), sep="\n")
    print()
    terminal.print_table(describe_columns(model), n_left_aligned=2)


def run_export(path: Path, out: Path) -> None:
    if out.suffix.lower() not in (".onnx", ".brisk"):
        raise ValueError(f"{out} must end in .onnx or .brisk, which selects the format.")
    check_outputs([out], [path])
    estimator = load_estimator(path)
    (estimator.to_onnx if out.suffix.lower() == ".onnx" else estimator.save)(out)
    terminal.print_status(f"Wrote {out}.")
