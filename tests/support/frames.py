"""A seeded table with every supported column type, in every supported container."""

import datetime
import decimal
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

PARIS_TIME_ZONE = zoneinfo.ZoneInfo("Europe/Paris")


def make_columns(task="regression", n_rows=600, seed=0):
    """Return lists of Python values, 10% of them None, and a target that depends on every list."""
    rng = np.random.default_rng(seed)
    start = datetime.datetime(2024, 1, 1)
    column_specs = {
        "float": (50, lambda i: i / 4),
        "integer": (20, lambda i: 20180131 + i),
        "boolean": (2, bool),
        "decimal": (30, lambda i: decimal.Decimal(i) / 10),
        "few": (5, lambda i: "é一ab🙂"[i]),
        "many": (90, "level {}".format),
        "date": (40, lambda i: start.date() + datetime.timedelta(9 * i)),
        "moment": (40, lambda i: start + datetime.timedelta(hours=31.5 * i)),
        "zoned": (
            40,
            lambda i: (start + datetime.timedelta(hours=200 * i)).replace(tzinfo=PARIS_TIME_ZONE),
        ),
        "duration": (20, lambda i: datetime.timedelta(seconds=1.5 * i - 9)),
    }
    columns, y = {}, np.zeros(n_rows)
    for name, (n_values, make_value) in column_specs.items():
        codes = rng.integers(n_values, size=n_rows)
        y += np.sin(2.0 * codes)
        columns[name] = [make_value(i) if rng.random() > 0.1 else None for i in codes.tolist()]
    if task != "regression":
        y = np.digitize(y, np.quantile(y, [0.6] if task == "binary" else [0.3, 0.5, 0.8]))
    return columns, y


def _make_pandas_categorical_frame(columns):
    frame = pa.table(columns).to_pandas()
    for name in ("few", "many"):
        categories = ["unused", *sorted(frame[name].dropna().unique(), reverse=True)]
        frame[name] = pd.Categorical(frame[name], categories, ordered=True)
    return frame.set_axis(frame.index[::-1])


def _make_polars_categorical_frame(columns):
    enum_dtype = pl.Enum([*"🙂b一aé", "unused"])
    return pl.DataFrame(columns).cast({"few": enum_dtype, "many": pl.Categorical})


def _make_chunked_arrow_table(columns):
    """Return an Arrow table of two chunks with different dictionaries."""
    table = pa.table(columns)
    chunks = []
    for chunk in (table[:100], table[100:]):
        for name in ("few", "many"):
            encoded = chunk[name].dictionary_encode()
            chunk = chunk.set_column(chunk.column_names.index(name), name, encoded)
        chunks.append(chunk)
    return pa.concat_tables(chunks)


FRAME_FACTORIES = {
    "pandas": pd.DataFrame,
    "pandas objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categories": _make_pandas_categorical_frame,
    "polars": pl.DataFrame,
    "polars categories": _make_polars_categorical_frame,
    "arrow": pa.table,
    "arrow chunks": _make_chunked_arrow_table,
}
