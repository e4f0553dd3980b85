"""Null markers, bounds, stray quotes and invalid cells in the command line's input files."""

import io
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from openpyxl.cell.cell import ERROR_CODES

from briskboost import load
from briskboost.cli import datasets
from briskboost.cli.datasets import TrainingFile
from briskboost.cli.main import main
from briskboost.cli.options import ColumnRoles, FileOptions
from briskboost.cli.readers import csv as csv_reader

TRAIN = ["train", "data.csv", "--target=y", "--out=m.brisk", "--n-estimators=5", "--holdout=0"]
ROW_COUNT = 200


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    def run_command(*arguments, status=0):
        actual_status = main(arguments)
        output = capsys.readouterr()
        assert actual_status == status, output.err
        return output

    return run_command


@pytest.fixture
def read_file(tmp_path):
    def read_features(name="data.csv", **options):
        """Return the typed features and the warnings."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            file = TrainingFile(tmp_path / name, FileOptions(**options), ColumnRoles("y"), None)
        return file.data.X.to_pydict(), [str(warning.message) for warning in caught]

    return read_features


def write_csv(path="data.csv", **columns):
    frame = pd.DataFrame(columns)
    frame = frame.assign(y=columns.get("y", np.arange(len(frame))))
    frame.to_csv(path, index=False)
    return frame


@pytest.mark.parametrize("error_code", [*ERROR_CODES, "#SPILL!", "#NV"])
def test_spreadsheet_error_is_missing_in_text_column(read_file, error_code):
    frame = write_csv(x=["rent", error_code, "NA", "#1"], broken=[error_code] * 4)
    frame.to_excel("data.xlsx", index=False)
    frame.to_parquet("data.parquet")
    for name in ("data.csv", "data.xlsx", "data.parquet"):
        assert read_file(name)[0] == {"x": ["rent", None, "NA", "#1"]}


@pytest.mark.parametrize("null_count", [1, 150])
@pytest.mark.parametrize(
    ("template", "null_cell"),
    [
        *(("{} kW", cell) for cell in ("null kW", " kW", "NaN kW", "- kW", "n/a\u00a0kW")),
        *(("{} kW", "-999 kW"), ("{} l", "null l"), ("${}", "$NaN"), ("{} €", "€")),
        ("{}%", "NA%"),
    ],
)
def test_null_with_unit_is_missing(read_file, template, null_cell, null_count):
    write_csv(x=[null_cell] * null_count + [template.format(value) for value in range(1, 41)])
    expected = np.arange(1, 41) / (100 if "%" in template else 1)
    actual = read_file(missing=("-999",))[0]["x"]
    assert actual == [None] * null_count + expected.tolist()


def test_accounting_zero_is_not_read_as_missing(read_file):
    write_csv(x=["$5", "$6", "$7", "$ -"])
    with pytest.raises(ValueError, match=r"has '\$ -'"):
        read_file()


def test_saved_model_applies_missing_option_and_unit(run_cli):
    write_csv(x=[f"{value} kW" if value < 150 else "not measured" for value in range(ROW_COUNT)])
    run_cli(*TRAIN, "--missing=not measured")
    expected = load("m.brisk").predict(pd.DataFrame({"x": [np.nan]}))
    for cell, options in (("not measured", []), ("null kW", []), ("tbd", ["--missing=tbd"])):
        write_csv("new.csv", x=[cell])
        output = run_cli("predict", "m.brisk", "new.csv", *options)
        assert pd.read_csv(io.StringIO(output.out))["prediction"][0] == pytest.approx(expected[0])
    for command in ("evaluate", "explain"):
        assert run_cli(command, "m.brisk", "data.csv").err == ""


def test_file_metadata_holds_only_formats_and_options(run_cli):
    values = np.arange(ROW_COUNT)
    write_csv(name=[f"Person {i}" for i in values], x=[f"{i} kg" for i in values], w=values + 1)
    run_cli(*TRAIN, "--weight=w", "--missing=tbd")
    expected = {
        "target": "y",
        "spellings": {"x": ["kg", None], "y": ["", None]},
        "missing": ["tbd"],
    }
    assert load("m.brisk").model_.file_metadata == expected


@pytest.mark.parametrize("template", ["{}", "{} mg", "{}%"])
@pytest.mark.parametrize(
    ("lower_bound", "upper_bound"), [("<1", ">20"), ("< 1", ">=21"), ("≤0", "≥ 21")]
)
def test_bounded_scale_keeps_its_order(read_file, template, lower_bound, upper_bound):
    scale = [lower_bound, *range(1, 21), upper_bound]
    write_csv(x=[template.format(value) for value in scale] * 5)
    features, messages = read_file()
    assert (np.diff(np.float32(features["x"][:22])) > 0).all()
    assert ["a bound such as" in message for message in messages] == [True]


def test_bounds_are_scored_in_features_and_rejected_in_target(run_cli):
    scale = ["<0", *map(str, range(21)), ">20"] * 20
    write_csv(x=scale, y=[100.5 * (cell[0] in "<>") for cell in scale])
    run_cli(*TRAIN)
    write_csv("new.csv", x=["<0", "0", "20", ">20", "25+"])
    actual = pd.read_csv(io.StringIO(run_cli("predict", "m.brisk", "new.csv").out))["prediction"]
    assert (actual > 20).tolist() == [True, False, False, True, True]
    write_csv(x=range(len(scale)), y=scale)
    assert "column 'y' has '<0'" in run_cli(*TRAIN, status=1).err


@pytest.mark.parametrize("command", ["train", "out_of_core", "predict", "evaluate", "explain"])
def test_one_error_names_every_invalid_column(run_cli, monkeypatch, command):
    monkeypatch.setattr(csv_reader, "BATCH_BYTES", 512)
    monkeypatch.setattr(datasets, "_TYPE_INFERENCE_CELLS", 400)
    columns = {name: list(range(ROW_COUNT)) for name in "abc"} | {"d": ["2024-01-31"] * ROW_COUNT}
    write_csv(**columns)
    run_cli(*TRAIN)
    columns["a"][3:5], columns["c"][150], columns["d"][199] = ["tbd", "x"], "big", "2024-02-31"
    write_csv(**columns)
    arguments = {"train": TRAIN, "out_of_core": [*TRAIN, "--out-of-core"]}
    error = run_cli(*arguments.get(command, [command, "m.brisk", "data.csv"]), status=1).err
    expected = [("5", "a", "tbd"), ("152", "c", "big"), ("201", "d", "2024-02-31")]
    assert re.findall(r"row (\d+): column '(\w)' has '([^']+)'", error) == expected
    assert "(also 'x')" in error and error.count("--missing") == 1


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("column_index", [0, 1, 2])
def test_stray_quotes_that_merge_rows_are_reported(read_file, tmp_path, column_index, line_end):
    def write_with_quotes(last_row, last_column=column_index):
        rows = [["y", *"abc"], *([str(i), "red", "tall", "old"] for i in range(ROW_COUNT))]
        rows[10][column_index + 1] = '"open'
        rows[last_row][last_column + 1] = 'close"'
        (tmp_path / "data.csv").write_bytes(line_end.join(map(",".join, rows)).encode())

    write_with_quotes(109)
    with pytest.raises(ValueError, match=f"row 11 join 100 lines .* '{'abc'[column_index]}'"):
        read_file(separator=",")
    write_with_quotes(109, (column_index + 1) % 3)
    with pytest.raises(ValueError, match=r"row 11 has .* Quotes join 100 lines"):
        read_file(separator=",")
    write_with_quotes(11)
    assert "row 11 join 2 lines" in read_file(separator=",")[1][0]


def test_multiline_text_is_not_reported_as_merged_rows(read_file):
    cells = ["1 High St, Flat 2\nLeeds", "Rose Cottage\nYork", "Line, with, commas\n" * 50 + "End"]
    write_csv(x=cells)
    assert read_file(separator=",") == ({"x": cells}, [])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([f"{hour:02}.00.00" for hour in range(24)], "If it holds times"),
        ([f"{hour:02}.{minute:02}.00" for hour in range(24) for minute in (5, 10, 45)], "times"),
        ([f"{1970 + i}{'PASS' if i % 3 else 'FAIL'}" for i in range(44)], None),
        (["TRUE", "FALSE", "TRUE", "maybe"] * 10, None),
        ([f"{i}kg" for i in range(30)], "the format of '0kg' is not supported"),
    ],
)
def test_text_column_warning_is_consistent(read_file, cells, expected):
    write_csv(x=cells)
    features, messages = read_file()
    assert features["x"] == cells
    assert len(messages) == bool(expected)
    assert all(expected in message and "mostly" not in message for message in messages)
