"""Validate the arguments that accompany a table: targets, offsets, groups and lists of columns."""

import warnings
from collections.abc import Hashable, Mapping
from numbers import Integral
from typing import Any

import narwhals as nw
import numpy as np
from sklearn.utils import check_array

from briskboost.data.gpu import copy_to_host
from briskboost.utils.dtypes import Array, Floats, Integers

MAX_TARGET = 1e100  # Sums of squares must stay within float64.


def check_not_masked(values: Any, name: str) -> None:
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries.")


def convert_to_floats(values: Any, name: str, allows_2d: bool = False) -> Floats:
    check_not_masked(values, name)
    if type(values) is np.ndarray and values.ndim in (1, 2) and values.dtype.kind in "biuf":
        floats = np.asarray(values, np.float64)
        if floats.ndim <= 1 + allows_2d and floats.size and np.abs(floats).max() <= MAX_TARGET:
            return floats  # check_array takes as long as several small trees.
    floats = check_array(
        values, ensure_2d=False, dtype=np.float64, ensure_min_samples=0, input_name=name
    )
    if floats.ndim > 1 and not allows_2d:
        raise ValueError(f"{name} must have one column, but its shape is {floats.shape}.")
    if np.abs(floats).max(initial=0) > MAX_TARGET:
        raise ValueError(f"{name} has values beyond the limit of {MAX_TARGET:g}.")
    return floats


def read_offset(offset: Any, n_rows: int, n_outputs: int, name: str) -> Floats:
    """Return `offset` as floats of shape (n_rows, 1) or (n_rows, n_outputs)."""
    offset = copy_to_host(offset)
    if np.ndim(offset) == 0 or len(offset) != n_rows:
        raise ValueError(f"{name} must have a value for each of the {n_rows} rows.")
    offset = convert_to_floats(offset, name, allows_2d=True)
    offset = offset[:, None] if offset.ndim == 1 else offset
    if offset.shape[1] not in (1, n_outputs):
        raise ValueError(f"{name} has {offset.shape[1]} columns, for {n_outputs} output(s).")
    return offset


def encode_groups(groups: Array, name: str) -> Integers:
    """Return a code from 0 for each id in `groups`."""
    try:
        if (groups == groups).all():
            return np.unique(groups, return_inverse=True)[1]
    except TypeError:
        pass
    raise ValueError(f"{name} has missing ids, or ids of mixed types.")


def warn_if_index_permuted(suffix: str = "", /, **arguments: Any) -> None:
    """Warn if two pandas `arguments` have the same index labels in a different order.

    This is not an error: after `reset_index` on one, their rows may still be paired correctly.
    """
    pandas = nw.dependencies.get_pandas()
    types = () if pandas is None else (pandas.Series, pandas.DataFrame)
    indexes = [(name, value.index) for name, value in arguments.items() if isinstance(value, types)]
    for name, index in indexes[1:]:
        first_name, first_index = indexes[0]
        if len(index) != len(first_index) or index.equals(first_index):
            continue
        codes, _ = first_index.append(index).factorize(use_na_sentinel=False)
        first_codes, other_codes = codes.reshape(2, -1)
        is_permuted = np.array_equal(np.sort(first_codes), np.sort(other_codes))
        if is_permuted and (first_codes != other_codes).any():
            first_name, name = first_name + suffix, name + suffix
            warnings.warn(
                f"The index of {name} is a permutation of the index of {first_name}, but rows are "
                f"paired by position. Pass {name}.loc[{first_name}.index] to pair them by label, "
                f"or {name}.to_numpy() if the positions are correct.",
                stacklevel=3,
            )


def find_column_indices(
    index_by_name: Mapping[Any, int], n_columns: int, columns: Any, parameter: str
) -> list[int]:
    """Return the indices of `columns`, which are names, indices or a mask."""
    if nw.dependencies.is_pandas_series(columns) and columns.dtype == bool and index_by_name:
        columns = columns.index[columns]  # A labeled mask is matched by its labels.
    columns = list(columns)
    if columns and all(isinstance(value, bool | np.bool_) for value in columns):
        if len(columns) != n_columns:
            raise ValueError(f"{parameter} is a mask of {len(columns)}; X has {n_columns} columns.")
        return np.flatnonzero(columns).tolist()
    indices = []
    for column in columns:
        named_index = index_by_name.get(column) if isinstance(column, Hashable) else None
        if isinstance(column, Integral) and named_index not in (None, column):
            raise ValueError(
                f"{parameter} has {column!r}, which is one column's name and may be another's "
                "position. Use strings as the column names of X."
            )
        if isinstance(column, Integral) and 0 <= int(column) < n_columns:
            indices.append(int(column))
        elif named_index is not None:
            indices.append(named_index)
        else:
            raise ValueError(f"{parameter} has {column!r}, which is not a column of X.")
    return indices
