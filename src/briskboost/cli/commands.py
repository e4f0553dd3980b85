"""The commands and their options. Each command imports lazily, so that --help is fast."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from briskboost.cli.options import ColumnRoles, FileOptions

CommandFunction = Callable[..., None]
_PATH: dict[str, Any] = {"type": click.Path(path_type=Path), "metavar": "FILE"}
_DIRECTORY: dict[str, Any] = _PATH | {"metavar": "DIRECTORY"}
_FRACTION = click.FloatRange(0, 1, max_open=True)
_MODEL = click.argument("model", type=click.Path(path_type=Path))
_DATA = click.argument("data", type=click.Path(path_type=Path))
_REPORT = click.option("--report", **_PATH, help="Also write one self-contained HTML page.")
_N_JOBS = click.option("--n-jobs", type=int, metavar="N", help="Threads.  [default: all cores]")
_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t"}


def _make_column_option(name: str, help: str, **attributes: Any) -> Any:
    return click.option(name, metavar="COLUMN", help=help, **attributes)


_WEIGHT = _make_column_option("--weight", "The rows' weights.")
_KEEP = _make_column_option("--keep", "Copy the column to the output. Repeatable.", multiple=True)
_IGNORE = _make_column_option("--ignore", "Exclude the column. Repeatable.", multiple=True)


def _parse_separator(context: Any, parameter: Any, text: str | None) -> str | None:
    text = text and _SEPARATOR_ALIASES.get(text, text)
    if text is not None and (len(text.encode()) != 1 or text in '"\r\n'):
        raise click.BadParameter("expected one character, or the word tab.")
    return text


def _parse_parameters(context: Any, parameter: Any, pairs: Sequence[str]) -> dict[str, Any]:
    parameters = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE, as in max_depth=4.")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        parameters[name.replace("-", "_")] = value
    return parameters


def _add_file_options(command: CommandFunction) -> CommandFunction:
    """Add the options of a data file. They reach the command as `options` and `roles`."""

    @click.option(
        "--separator", metavar="CHAR", callback=_parse_separator, help="The CSV delimiter."
    )
    @click.option("--encoding", default="utf-8", metavar="NAME", help="Such as cp1252 or utf-16.")
    @click.option("--sheet", metavar="NAME", help="Of an xlsx file.  [default: the first]")
    @click.option("--decimal", type=click.Choice(".,"), help="The decimal mark.")
    @click.option("--dates", type=click.Choice(["day-first", "month-first"]), help="For 1/2/24.")
    @click.option("--missing", metavar="TEXT", multiple=True, help="Read as missing. Repeatable.")
    @functools.wraps(command)
    def collect_options(**arguments: Any) -> None:
        for key, record_type in (("options", FileOptions), ("roles", ColumnRoles)):
            names = [
                field.name for field in dataclasses.fields(record_type) if field.name in arguments
            ]
            arguments[key] = record_type(**{name: arguments.pop(name) for name in names})
        command(**arguments)

    return collect_options


class _Command(click.Command):
    """A command that first calls the setup function in `context.obj`, if there is one."""

    def invoke(self, context: click.Context) -> Any:
        if context.obj:  # Not reached for --help, which therefore skips the setup.
            context.obj()
        return super().invoke(context)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="briskboost")
def briskboost() -> None:
    """Gradient-boosted trees, from a CSV, TSV, Parquet or xlsx file.

    \b
      briskboost train houses.csv --target price --out price.brisk
      briskboost predict price.brisk new.csv --keep id --out prices.csv

    A MODEL is a file of briskboost, XGBoost or LightGBM.
    """


@briskboost.command(cls=_Command)
@_DATA
@_make_column_option("--target", "The column to predict.", required=True)
@click.option("--out", **_PATH, required=True, help="Where to save the model.")
@_REPORT
@click.option("--task", type=click.Choice(["regression", "classification"]), help="Or inferred.")
@_IGNORE
@_make_column_option("--categorical", "Read its numbers as categories. Repeatable.", multiple=True)
@_WEIGHT
@_make_column_option("--group", "Ids whose rows are held out together.")
@click.option("--time", "time_column", metavar="COLUMN", help="Hold out its latest rows.")
@click.option(
    "--holdout", type=_FRACTION, metavar="FRACTION", help="Rows to evaluate on.  [default: 0.2]"
)
@click.option("--test", **_PATH, help="Evaluate on this file instead.")
@click.option("--effort", type=click.Choice(["fast", "balanced", "best"]), help="Of the search.")
@click.option("--n-estimators", type=int, metavar="N", help="Exactly this many rounds.")
@click.option("--learning-rate", type=float, metavar="RATE", help="Multiplies each tree.")
@click.option("--max-depth", type=int, metavar="N", help="Of each tree.")
@click.option("--loss", metavar="NAME", help="Such as absolute_error or poisson.")
@click.option("--random-state", type=int, metavar="N", help="The seed.  [default: 0]")
@_N_JOBS
@click.option("--out-of-core", is_flag=True, help="For data larger than memory.")
@click.option("--checkpoint", **_DIRECTORY, help="Save progress, and resume.")
@click.option(
    "--set",
    "parameters",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_parameters,
    help="Any parameter of the estimator, as JSON or a word. Repeatable.",
)
@_add_file_options
def train(parameters: dict[str, Any], **arguments: Any) -> None:
    """Fit a model, and evaluate it on held-out rows."""
    from briskboost.cli.train import run_train

    names = "effort n_estimators learning_rate max_depth loss random_state n_jobs time_column"
    for name in names.split():
        value = arguments.pop(name)
        if value is not None and parameters.setdefault(name, value) != value:
            raise click.UsageError(f"{name} is set twice.")
    if arguments["test"] and arguments["holdout"] is not None:
        raise click.UsageError("--holdout would be ignored, because --test is set.")
    run_train(parameters=parameters, **arguments)


@briskboost.command(cls=_Command)
@_MODEL
@_DATA
@click.option("--out", **_PATH, help="CSV, TSV or Parquet.  [default: CSV on standard output]")
@_KEEP
@_IGNORE
@click.option(
    "--interval", type=_FRACTION, metavar="FRACTION", help="Add bounds with this coverage."
)
@_N_JOBS
@_add_file_options
def predict(**arguments: Any) -> None:
    """Write a prediction for each row of a file of any size."""
    from briskboost.cli.predict import run_predict

    run_predict(**arguments)


@briskboost.command(cls=_Command)
@_MODEL
@_DATA
@_make_column_option("--target", "The true values.  [default: as in training]")
@_REPORT
@_WEIGHT
@_IGNORE
@_N_JOBS
@_add_file_options
def evaluate(**arguments: Any) -> None:
    """Compare a model's predictions with the true values."""
    from briskboost.cli.evaluate import run_evaluate

    run_evaluate(**arguments)


@briskboost.command(cls=_Command)
@_MODEL
@_DATA
@click.option("--out", **_PATH, help="Write every row's SHAP values: CSV, TSV or Parquet.")
@click.option("--row", type=click.IntRange(1), metavar="N", help="Only the Nth row of data.")
@_KEEP
@_IGNORE
@_N_JOBS
@_add_file_options
def explain(**arguments: Any) -> None:
    """Show each column's contribution to the predictions (SHAP values)."""
    from briskboost.cli.explain import run_explain

    if arguments["roles"].keep and not arguments["out"]:
        raise click.UsageError("--keep would be ignored, because there is no --out.")
    run_explain(**arguments)


@briskboost.command(cls=_Command)
@_MODEL
@click.option("--out", **_PATH, required=True, help="A name that ends in .onnx or .brisk.")
def export(model: Path, out: Path) -> None:
    """Convert a model to ONNX, or another library's to briskboost's format."""
    from briskboost.cli.info import run_export

    run_export(model, out)


@briskboost.command(cls=_Command)
@_MODEL
def info(model: Path) -> None:
    """Describe a model and the columns that it reads."""
    from briskboost.cli.info import run_info

    run_info(model)


@briskboost.command(cls=_Command)
def warmup() -> None:
    """Compile the usual kernels into the cache, so that a first fit is fast."""
    from briskboost.cli.warmup import run_warmup

    run_warmup()
