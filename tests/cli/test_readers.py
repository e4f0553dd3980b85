"""Reading files into typed columns. These tests fit no model."""

import datetime as dt
import gzip
import re
import warnings

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from briskboost.cli.datasets import TrainingFile
from briskboost.cli.options import ColumnRoles, FileOptions
from briskboost.cli.readers import csv as csv_reader
from briskboost.cli.readers.factory import open_reader
from briskboost.cli.readers.parsers import parse_numbers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLEAN_CSV = (
    "city,area,sold,y\n"
    "Zürich,1234.5,2024-01-15,1\n"
    '"Rome, NY",4.25,2024-02-03,2\n'
    "Oslo,,2024-11-23,3\n"
)
EXPECTED = {
    "city": ["Zürich", "Rome, NY", "Oslo"],
    "area": [1234.5, 4.25, None],
    "sold": [dt.datetime(2024, 1, 15), dt.datetime(2024, 2, 3), dt.datetime(2024, 11, 23)],
}
GERMAN_CSV = (
    "city;area;sold;y\nZürich;1.234,5;15.01.2024;1\n"
    "Rome, NY;4,25;03.02.2024;2\nOslo;;23.11.2024;3\n"
)


@pytest.fixture
def read_dataset(tmp_path):
    def read_content(content, name="data.csv", roles=None, **options):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return TrainingFile(path, FileOptions(**options), roles or ColumnRoles("y"), None).data

    return read_content


@pytest.fixture
def read_column(read_dataset):
    def parse_cells(*cells, separator=",", **options):
        lines = [f'"{cell}"{separator}{i}' for i, cell in enumerate(cells)]
        return read_dataset("\n".join([f"x{separator}y", *lines]), **options).X["x"].to_pylist()

    return parse_cells


CSV_VARIANTS = {
    "clean": CLEAN_CSV,
    "BOM and CRLF": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "semicolons and decimal commas": GERMAN_CSV,
    "semicolons below a title": "Sales, 2024\n\n" + GERMAN_CSV,
    "a padded title": "Sales,,,\n,,,\n" + CLEAN_CSV,
    "a title that is a name": "Y\n" + CLEAN_CSV,
    "a title of two lines": '"Sales\n2024",,,\n' + CLEAN_CSV,
    "blank rows": CLEAN_CSV.replace("\nOslo", "\n\n,,,\n  \nOslo") + ",,,\n\n",
    "spaces": CLEAN_CSV.replace("Oslo,,", " Oslo , ,").replace("area", " area "),
    "the target in capitals": CLEAN_CSV.replace(",y", ",Y"),
    "combining accents": CLEAN_CSV.replace("ü", "u\u0308"),
    "thousands": CLEAN_CSV.replace("1234.5", '"1,234.5"'),
    "months by name": CLEAN_CSV.replace("2024-01-15", "15 Jan 2024"),
    "totals": CLEAN_CSV + "Total,1238.75,,6\n",
    "a row without a target": CLEAN_CSV + "Bern,1,2024-01-01,NA\n",
    "an index": "".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN_CSV.splitlines(True))),
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
}


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variants_equal_clean_file(read_dataset, text):
    dataset = read_dataset(text)
    assert dataset.X.to_pydict() == EXPECTED
    assert dataset.y.tolist() == [1, 2, 3]


def test_all_file_formats_yield_equal_tables(read_dataset, tmp_path):
    frame = pd.DataFrame(EXPECTED | {"y": [1, 2, 3]})
    frame.to_excel(tmp_path / "a.xlsx", index=False, startrow=2, startcol=1)
    frame.astype({"city": "category"}).to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.tsv.bz2", sep="\t", index=False)
    for name in ("a.xlsx", "a.parquet", "a.tsv.bz2"):
        assert read_dataset(None, name).X.to_pydict() == EXPECTED
    assert read_dataset(gzip.compress(CLEAN_CSV.encode()), "A.CSV.GZ").X.to_pydict() == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_encoding_option(read_dataset, encoding):
    with pytest.raises(ValueError, match=r"not utf-8 text\. Give --encoding"):
        read_dataset(CLEAN_CSV.encode(encoding))
    assert read_dataset(CLEAN_CSV.encode(encoding), encoding=encoding).X.to_pydict() == EXPECTED


def test_path_is_not_expanded_as_glob(read_dataset):
    read_dataset(GERMAN_CSV.replace("Oslo", "Bern"), "a1.csv")
    assert read_dataset(CLEAN_CSV, "a[1].csv").X.to_pydict() == EXPECTED
    with pytest.raises(ValueError, match="does not exist"):
        read_dataset(None, "a*.csv")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "NA", "?", "#N/A", "2"], [1.5, None, None, None, 2]),
        (["81%", "7.5%", "0", "NA"], [0.81, 0.075, 0, None]),
        (["NA", "DE", "FR"], ["NA", "DE", "FR"]),
        (["01234", "94110", "10001"], ["01234", "94110", "10001"]),
        (["007", "12", "3456"], [7, 12, 3456]),
        (["$1,200.50", "-$3", "$4", "5"], [1200.5, -3, 4, 5]),
        (["12 kg", "3.5 kg"], [12, 3.5]),
        (["1\u00a0234,5", "\u22122"], [1234.5, -2]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["TRUE", "false"], [1, 0]),
        (["9007199254740993", "1"], [9007199254740993, 1]),
        (["2013FAIL", "2012PASS"], ["2013FAIL", "2012PASS"]),
        (["1.2.10", "1.3.11"], ["1.2.10", "1.3.11"]),
        (["3/13/20", "11/1/18"], [dt.datetime(2020, 3, 13), dt.datetime(2018, 11, 1)]),
        (["13/3/2020 1:05 PM", "NA"], [dt.datetime(2020, 3, 13, 13, 5), None]),
        (["2024-01-01T12:00:00+02:00", ""], [dt.datetime(2024, 1, 1, 10, tzinfo=dt.UTC), None]),
        (["13/1/2024 1:00 -0530"], [dt.datetime(2024, 1, 13, 6, 30, tzinfo=dt.UTC)]),
        (["2 days 01:00:00", "-1 days +23:00:00"], [dt.timedelta(hours=h) for h in (49, -1)]),
        (["12:30 AM", "13:00:30"], [dt.timedelta(minutes=30), dt.timedelta(hours=13, seconds=30)]),
    ],
)
def test_cells_parse_to_expected_values(read_column, cells, expected):
    assert read_column(*cells) == expected


def test_one_leading_zero_outside_sample_keeps_column_as_text(read_column):
    cells = [str(10_000 + i) for i in range(9000)]
    cells[4002] = "01234"
    assert read_column(*cells) == cells


@pytest.mark.parametrize("n_rows", [3, 9000])
@pytest.mark.parametrize(
    ("valid_cell", "invalid_cell"),
    [
        ("1.5", "about 2"),
        ("81%", "79"),
        ("1.5 M", "900"),
        ("2024-01-15", "2024-02-31"),
        ("2024-01-15T10:00Z", "2024-01-15 10:00"),
    ],
)
def test_invalid_cell_raises_with_row_and_column(read_column, n_rows, valid_cell, invalid_cell):
    cells = [valid_cell] * n_rows
    cells[-2] = invalid_cell
    with pytest.raises(ValueError, match=f"row {n_rows:,}: column 'x' has '{invalid_cell}'"):
        read_column(*cells)
    assert read_column(*cells, missing=(invalid_cell,))[-2] is None
    assert read_column(*cells, roles=ColumnRoles("y", categorical=("X",))) == cells


def test_frequent_placeholder_raises_and_mixed_column_warns(read_column):
    numbers = list(map(str, range(100)))
    for placeholder_count in (30, 300):
        with pytest.raises(ValueError, match="'unknown'"):
            read_column(*numbers, *["unknown"] * placeholder_count)
    with pytest.warns(UserWarning, match="mostly numbers, but is read as text"):
        assert read_column(*numbers, *(f"PC{i}" for i in range(30)))[0] == "0"


@pytest.mark.parametrize(
    ("template", "column_type"),
    [
        *(
            (template, "date")
            for template in ("{}-01-24", "01.{}.2024", "Mon, {} Jan 2024", "19{}-01")
        ),
        *((template, "date") for template in ("{}. März 2024", "Jan {}th, 2024")),
        *((template, "number") for template in ("{}kg", "({},000)", "R${}", "EUR {}.50", "<{}")),
        *((template, None) for template in ("A{}", "{} Mill Road", "Rocky Horror {}", "AB-CD-{}")),
    ],
)
def test_unsupported_format_warns_when_read_as_text(read_column, template, column_type):
    cells = [template.format(number) for number in range(10, 32)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert read_column(*cells) == cells
    warned_types = [
        re.search(r"read as text\. If it holds (\w+)s", str(w.message))[1] for w in caught
    ]
    assert warned_types == ([column_type] if column_type else [])


def test_ambiguous_format_raises_unless_option_or_other_column_resolves_it(
    read_column, read_dataset
):
    with pytest.raises(ValueError, match=r"row 3: .*'01/02/2024'.*--dates"):
        read_column("01/01/2024", "01/02/2024")
    assert read_column("01/02/2024", dates="day-first") == [dt.datetime(2024, 2, 1)]
    for cell, separator in (("1,234", ","), ("1.234", ";")):
        with pytest.raises(ValueError, match="--decimal"):
            read_column("7", cell, separator=separator)
    assert read_column("1,234", decimal=",") == [1.234]
    assert read_column("1.234", decimal=",") == [1234]
    assert read_dataset("x\ty\n1.234\t0,5\n2\t1\n").X["x"].to_pylist() == [1234, 2]


@pytest.mark.parametrize(
    ("decimal_mark", "group_separator"), [(".", ","), (",", "."), (",", "\u202f"), (".", "")]
)
def test_parse_numbers_round_trips_formatted_floats(decimal_mark, group_separator):
    generator = np.random.default_rng(0)
    numbers = [
        float(f"{x:.3f}") for x in generator.normal(size=500) * 10 ** generator.uniform(0, 9, 500)
    ]
    cells = [f"{x:,.3f}".translate({44: group_separator, 46: decimal_mark}) for x in numbers]
    assert parse_numbers(pa.chunked_array([cells]), decimal_mark).to_pylist() == numbers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("x,y\n", "no rows"),
        ("x,y", "no rows"),
        ("T\n\nx,y\n1,2\n \n3,4,5\n", "row 6 has 3 cell"),
        ("x,y\n1,2\n \n\n3,4\nabc,5\n", "row 6: column 'x'"),
        ('y,x\n1,a\n2,"b\n3,c\n4,"d"\n', "quote in row 3"),
        ("x,x,y\n1,2,3\n", "several columns named 'x'"),
        ("x,z\n1,2\n", "no column 'y'. Its columns are 'x', 'z'"),
        ("y\n1\n2\n", "no column to predict"),
        ("x,y\n1,\n2,\n", "no value in column 'y'"),
        ("x,y\n1,2\n2,inf\n", "row 3: column 'y' has 'inf'"),
    ],
)
def test_malformed_file_raises_with_cause(read_dataset, text, message):
    with pytest.raises(ValueError, match=message):
        read_dataset(text)


def test_totals_row_is_detected_in_ignored_column_unless_label_repeats(read_dataset):
    text = "id,x,y\n1,2,3\n2,2,3\nTotal,4,6\n"
    assert len(read_dataset(text, roles=ColumnRoles("y", ignore=("id",)))) == 2
    assert len(read_dataset("firm,y\nTotal,1\nShell,2\nTotal,3\n")) == 3


def test_categories_that_differ_only_in_case_warn(read_column):
    with pytest.warns(UserWarning, match="both 'Oslo' and 'OSLO'"):
        read_column("Oslo", "Bern", "OSLO")


def test_class_named_na_is_kept_with_warning(read_dataset):
    text = "x,y\n1,NA\n2,DE\n3,?\n"
    with pytest.warns(UserWarning, match="'NA' is taken as a class"):
        assert read_dataset(text).y.tolist() == ["NA", "DE"]
    assert read_dataset(text, missing=("NA",)).y.tolist() == ["DE"]


def test_read_batches_yields_every_row_once_and_keeps_line_breaks(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "BATCH_BYTES", 256)
    frame = pd.DataFrame({"x": [f'a,"{i}"\nb' for i in range(300)], "y": range(300)})
    frame.to_csv(tmp_path / "a.csv", index=False)
    batches = list(open_reader(tmp_path / "a.csv", FileOptions(), ["y"]).read_batches(["x"]))
    assert len(batches) > 10
    assert [cell for batch in batches for cell in batch.table["x"].to_pylist()] == list(frame.x)
    assert np.concatenate([batch.row_numbers for batch in batches]).tolist() == list(range(2, 302))


def test_excel_reader_applies_number_formats(read_dataset, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Data")
    for row in (["zip", "share", "x", "y"], [1234, 0.81, 1.234, 1], [94110, 0.07, "#N/A", 2]):
        sheet.append(row)
    for row in (2, 3):
        sheet.cell(row, 1).number_format, sheet.cell(row, 2).number_format = "00000", "0%"
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="--sheet"):
        read_dataset(None, "a.xlsx")
    assert read_dataset(None, "a.xlsx", sheet="Data", decimal=",").X.to_pydict() == {
        "zip": ["01234", "94110"],
        "share": [0.81, 0.07],
        "x": [1.234, None],
    }


def test_parquet_reader_preserves_declared_types(read_dataset, tmp_path):
    table = pa.table(
        {"code": ["1", "2"], "x": [-999, 5], "y": [0.5, 1.5], "__index_level_0__": [7, 3]}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.warns(UserWarning, match="'code' looks like numbers"):
        X = read_dataset(None, "a.parquet", missing=("-999",)).X
    assert X.to_pydict() == {"code": ["1", "2"], "x": [None, 5]}
