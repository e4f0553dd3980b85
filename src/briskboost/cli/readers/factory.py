"""Select the reader for a data file by its suffix."""

from collections.abc import Collection
from pathlib import Path

from briskboost.cli.options import FileOptions
from briskboost.cli.readers.base import FileReader
from briskboost.cli.readers.csv import CsvReader
from briskboost.cli.readers.excel import ExcelReader
from briskboost.cli.readers.parquet import PARQUET_SUFFIXES, ParquetDirectoryReader, ParquetReader

_UNSUPPORTED_SUFFIXES = {
    *(".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".feather"),
    *(".zip", ".xz", ".7z"),
}


def open_reader(path: Path, options: FileOptions, expected_names: Collection[str]) -> FileReader:
    """Return a reader for `path`, which is always a local path and never a URL or a glob pattern.

    `expected_names` holds some of the column names, which identify the header row.
    """
    suffix = path.suffix.lower()
    if path.is_dir() and any(child.suffix.lower() in PARQUET_SUFFIXES for child in path.rglob("*")):
        return ParquetDirectoryReader(path)
    if not path.is_file():
        reason = "is not a regular file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {reason}.")
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{path}: {suffix} files are not read. Give a CSV, Parquet or xlsx file.")
    if suffix in PARQUET_SUFFIXES:
        return ParquetReader(path)
    if suffix in (".xlsx", ".xlsm"):
        return ExcelReader(path, options, expected_names)
    return CsvReader(path, options, expected_names)
