"""Encode class labels as codes. `np.unique` on all rows would take longer than a GPU fit."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets

from briskboost.utils.dtypes import Array
from briskboost.utils.parallel import get_thread_count, thread_map

MAX_CLASSES = 1000
_ROWS_PER_TASK = 1 << 19
_SAMPLE_ROWS = 4 * MAX_CLASSES
_MAX_LINEAR_SCAN_CLASSES = 8


class EncodedLabels(NamedTuple):
    """The labels `classes[codes]`. The classes are sorted, and each is in use."""

    classes: Array
    codes: Array

    def find_codes(self, classes: Array) -> Array:
        """Return each label's index in `classes`, or -1 if it is not there."""
        labels, code_by_label = self.classes.tolist(), _map_labels_to_codes(classes)
        if labels == classes.tolist():
            return self.codes
        return np.array([code_by_label.get(label, -1) for label in labels], np.int16)[self.codes]

    def require_codes(self, classes: Array, name: str) -> Array:
        """Return each label's index in `classes`, and raise if one is not there."""
        codes = self.find_codes(classes)
        if codes[row := codes.argmin()] < 0:
            label = self.classes.item(self.codes[row])
            raise ValueError(f"{name} has the label {label!r}, which is not in classes_.")
        return codes


def read_labels(y: Array, name: str, n_jobs: int | None) -> EncodedLabels:
    """Encode `y`. If a sample has every class, or too many classes, one pass is enough."""
    chunks = np.array_split(y, len(y) // _ROWS_PER_TASK + 1)

    def encode_rows(sample: Array) -> EncodedLabels:
        classes = _find_classes(sample, name)
        codes = thread_map(partial(_encode_labels, classes), chunks, get_thread_count(n_jobs))
        return EncodedLabels(classes, np.concatenate(codes))

    sampled = encode_rows(y[:: len(y) // _SAMPLE_ROWS + 1])
    unmatched = y[sampled.codes < 0]
    return encode_rows(np.concatenate([sampled.classes, unmatched])) if len(unmatched) else sampled


def check_class_count(n_classes: int, name: str) -> None:
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"{name} has at least {n_classes:,} classes, and the limit is {MAX_CLASSES:,}. "
            "If it is a quantity, use GradientBoostingRegressor."
        )


def _find_classes(y: Array, name: str) -> Array:
    try:
        # Sorting many objects takes far longer than hashing them.
        classes = np.unique(np.fromiter(dict.fromkeys(y), object) if y.dtype == object else y)
    except TypeError as error:
        raise ValueError(f"{name} has missing labels, or labels of mixed types.") from error
    if not all(map(_is_discrete, labels := classes.tolist())):
        assert_all_finite(classes, input_name=name)
        # Numbers of object dtype are accepted, as a numeric array is. The labels are doubled
        # because scikit-learn warns about a target with no repeats.
        check_classification_targets(np.array(labels * 2))
    check_class_count(len(classes), name)
    return classes


def convert_to_native_dtype(classes: Array) -> Array:
    """Return `classes` in a dtype that scikit-learn's metrics and the model file accept."""
    if classes.dtype.type is np.longdouble:
        return classes.astype(np.float64)
    if classes.dtype != object:
        return classes
    labels = [label.item() if isinstance(label, np.generic) else label for label in classes]
    is_numeric = set(map(type, labels)) <= {bool, int, float}
    if is_numeric and (numbers := np.array(labels)).tolist() == labels:
        return numbers
    return np.fromiter(labels, object)


def _is_discrete(label: object) -> bool:
    return isinstance(label, int | str) or (isinstance(label, float) and label.is_integer())


def _encode_labels(classes: Array, y: Array) -> Array:
    """Return each label's index in `classes`, or -1."""
    if y.dtype == object:
        codes_found = map(_map_labels_to_codes(classes).get, y.tolist(), itertools.repeat(-1))
        return np.fromiter(codes_found, np.int16, len(y))
    if len(classes) > _MAX_LINEAR_SCAN_CLASSES:
        indices = np.searchsorted(classes[:-1], y).astype(np.int16)
        return np.where(classes[indices] == y, indices, -1)
    codes = np.full(len(y), -1, np.int16)
    for code, label in enumerate(classes):
        codes += (y == label) * np.int16(code + 1)
    return codes


def _map_labels_to_codes(classes: Array) -> dict[object, int]:
    return dict(zip(classes.tolist(), itertools.count()))
