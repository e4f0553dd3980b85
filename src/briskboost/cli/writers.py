"""Output files: path validation, and atomic writing of CSV, TSV and Parquet."""

import itertools
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from briskboost.cli.readers.cells import Cells, is_text
from briskboost.cli.readers.csv import COMPRESSIONS
from briskboost.cli.readers.parquet import PARQUET_SUFFIXES
from briskboost.utils.atomic_write import replace_atomically

_FORMULA_PATTERN = r"^(\s*[=+\-@].|[\t\r])"
_NUMBER_PATTERN = r"^[+-]?[\d.,]+([eE][+-]?\d+)?%?$"


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Raise if an output is not writable or would overwrite an input. Call before any work."""
    reserved_paths = [path for path in inputs if path]
    for path in filter(None, outputs):
        for other in reserved_paths:
            both_exist = path.exists() and other.exists()
            if path.resolve() == other.resolve() or (both_exist and path.samefile(other)):
                raise ValueError(f"Writing {path} would overwrite {other}. Choose another name.")
            if other.resolve() in path.resolve().parents:
                raise ValueError(
                    f"{path} would become part of the data in {other}. Put it elsewhere."
                )
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} cannot be written: it is not a regular file.")
        directory = path.resolve().parent
        if not directory.is_dir():
            raise ValueError(f"{path} cannot be written: its directory does not exist.")
        if not all(os.access(item, os.W_OK) for item in (directory, path) if item.exists()):
            raise ValueError(f"{path} cannot be written: permission is denied.")
        reserved_paths.append(path)


def write_tables(path: Path | None, tables: Iterable[pa.Table]) -> None:
    """Concatenate `tables` in the format of `path`'s suffix, or as CSV on standard output."""
    suffixes = [part.lower() for part in path.suffixes[-2:]] if path else []
    suffix = suffixes[-1] if suffixes else ""
    if suffix in (".xlsx", ".xls", ".json", ".zip", ".xz"):
        raise ValueError(f"{path}: {suffix} files are not written. Use .csv, .tsv or .parquet.")
    tables = iter(tables)
    if suffix not in PARQUET_SUFFIXES:
        tables = map(_escape_table, tables)
    first_table = next(tables)
    with ExitStack() as stack:
        if path is None:
            sink = sys.stdout.buffer
        else:
            file = pa.OSFile(str(stack.enter_context(replace_atomically(path))), "wb")
            sink = stack.enter_context(pa.output_stream(file, COMPRESSIONS.get(suffix)))
        if suffix in PARQUET_SUFFIXES:
            from pyarrow.parquet import ParquetWriter

            writer = ParquetWriter(sink, first_table.schema)
        else:
            write_options = pa.csv.WriteOptions(delimiter="\t" if ".tsv" in suffixes else ",")
            writer = pa.csv.CSVWriter(sink, first_table.schema, write_options=write_options)
        with writer:
            for table in itertools.chain([first_table], tables):
                writer.write_table(table)


def _escape_table(table: pa.Table) -> pa.Table:
    columns = [
        _escape_formulas(cells) if is_text(cells) else cells for cells in table.itercolumns()
    ]
    return pa.table(columns, _escape_formulas(pa.array(table.column_names)).to_pylist())


def _escape_formulas(cells: Cells) -> Cells:
    """Prefix an apostrophe to text such as =1+1, which a spreadsheet runs even if quoted."""
    is_formula = pc.match_substring_regex(cells, f"(?s){_FORMULA_PATTERN}")
    if not pc.any(is_formula).as_py():
        return cells
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, _NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)
