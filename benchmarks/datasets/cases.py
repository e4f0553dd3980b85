"""The synthetic and real datasets on which learners are compared."""

import json
import re
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Array = NDArray[np.float32]
Task = Literal["regression", "binary", "multiclass"]

DEFAULT_CASES = (
    "5000x20",
    "100000x100",
    "1000000x28",
    "20000x1000",
    "protein_structure",
    "letter",
    "flights_delay",
)
SYNTHETIC_TEST_ROWS = 50_000
WARMUP_COLUMNS = 20

# Suffixes of a case name, which select a dataframe with text columns, or a CSR matrix.
FRAME_SUFFIX, SPARSE_SUFFIX = ":frame", ":sparse"
TABLE_CASES = (
    f"adult{FRAME_SUFFIX}",
    f"flights_delay{FRAME_SUFFIX}",
    f"diabetes_readmission{FRAME_SUFFIX}",
    f"200000x20000{SPARSE_SUFFIX}",
)
SPARSE_DENSITY = 0.001


@dataclass(frozen=True)
class Case:
    """Training and test features (by default, a row-major float32 array) and their targets.

    Classes are numbered from 0.
    """

    name: str
    task: Task
    n_classes: int
    X: Any
    y: Array
    X_test: Any
    y_test: Array
    text_columns: tuple[str, ...] = ()
    """The columns of a dataframe that hold text."""
    _: KW_ONLY
    weights: Array | None = None
    validation: tuple[Any, Array] | None = None
    """Features and targets that are evaluated after every round, for early stopping."""

    def __post_init__(self) -> None:
        # All learners share this array, and hessboost avoids a copy only if it is read-only.
        if isinstance(self.X, np.ndarray):
            self.X.setflags(write=False)

    @property
    def is_sparse(self) -> bool:
        return scipy.sparse.issparse(self.X)

    @property
    def is_frame(self) -> bool:
        return hasattr(self.X, "columns")

    def make_warmup_case(self) -> "Case":
        """Return a subset that loads a learner's code but leaves it no buffers to reuse."""
        first_row_per_class = np.unique(self.y, return_index=True)[1][: self.n_classes]
        rows = np.union1d(np.arange(min(2000, len(self.y))), first_row_per_class)
        if self.is_frame:
            X = getattr(self.X, "iloc", self.X)[rows]
        else:
            X = self.X[rows, :WARMUP_COLUMNS].copy()
        y, weights = self.y[rows], None if self.weights is None else self.weights[rows]
        return replace(self, X=X, y=y, weights=weights, validation=self.validation and (X, y))


def parse_synthetic_shape(name: str) -> tuple[int, int] | None:
    """Return the shape in a name such as "5000x20", or None for a real dataset."""
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", name.removesuffix(SPARSE_SUFFIX))
    return (int(match[1]), int(match[2])) if match else None


def read_dataset_catalog(directory: Path | None) -> dict[str, dict[str, object]]:
    """Return the entries of datasets.json in `directory` whose task the learners support."""
    if directory is None:
        return {}
    catalog = json.loads((directory / "datasets.json").read_text(encoding="utf-8"))
    tasks = ("regression", "binary", "multiclass")
    return {name: metadata for name, metadata in catalog.items() if metadata["task"] in tasks}


def load_case(name: str, directory: Path | None) -> Case:
    if shape := parse_synthetic_shape(name):
        n_rows, n_columns = shape
        generate = _generate_sparse_data if name.endswith(SPARSE_SUFFIX) else generate_dense_data
        train = generate(n_rows, n_columns, seed=1)
        test = generate(SYNTHETIC_TEST_ROWS, n_columns, seed=2)
        return Case(name, "binary", 2, *train, *test)
    if directory is None:
        raise ValueError(f"The real dataset {name!r} requires a data directory, got None.")
    return _read_real_case(name, directory)


def generate_dense_data(n_rows: int, n_columns: int, seed: int) -> tuple[Array, Array]:
    """Return normal features, and noisy labels from linear, periodic and interaction terms."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns), dtype=np.float32)
    term_rng = np.random.default_rng(0)  # The same function for training and test rows.
    logits = np.zeros(n_rows, dtype=np.float32)
    for term_index in range(8):
        a, b, c, d, e = (X[:, j] for j in term_rng.integers(n_columns, size=5))
        term = 0.6 * a + np.sin(2 * b) + 0.7 * a * c + np.sign(d) * (np.abs(e) - 0.8)
        logits += term * (-0.8) ** term_index
    return X, (1.5 * logits + rng.logistic(size=n_rows) > 0).astype(np.float32)


def _generate_sparse_data(n_rows: int, n_columns: int, seed: int) -> tuple[Any, Array]:
    """Return bag-of-words-like data: a few columns are frequent, and those carry the signal."""
    rng, term_rng = np.random.default_rng(seed), np.random.default_rng(0)
    frequency = 1 / (np.arange(n_columns) + 50)
    n_nonzero = max(1, round(n_rows * n_columns * SPARSE_DENSITY))
    ranks = rng.choice(n_columns, n_nonzero, p=frequency / frequency.sum())
    columns_by_rank = term_rng.permutation(n_columns).astype(np.int32)
    coordinates = rng.integers(n_rows, size=n_nonzero, dtype=np.int32), columns_by_rank[ranks]
    X = scipy.sparse.csr_matrix(
        (rng.exponential(size=n_nonzero), coordinates), (n_rows, n_columns), np.float32
    )
    effects = np.zeros(n_columns)
    effects[columns_by_rank[:300]] = term_rng.standard_normal(min(300, n_columns))
    return X, (1.5 * (X.sqrt() @ effects) + rng.logistic(size=n_rows) > 0).astype(np.float32)


def _read_real_case(name: str, directory: Path) -> Case:
    """Read a real dataset, or its numeric columns, and split it 75/25 at random.

    Missing values are kept.
    """
    import pandas as pd

    metadata = read_dataset_catalog(directory)[name.removesuffix(FRAME_SUFFIX)]
    frame = pd.read_parquet(directory / f"{name.removesuffix(FRAME_SUFFIX)}.parquet")
    target = frame.pop(metadata["target"]).to_numpy()
    n_classes = 0
    if metadata["task"] != "regression":
        classes, target = np.unique(target, return_inverse=True)
        n_classes = len(classes)
    y = target.astype(np.float32)
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) * 3 // 4])
    if name.endswith(FRAME_SUFFIX):
        text_columns = tuple(metadata["categorical"])
        frame = frame.astype(dict.fromkeys(text_columns, "str"))
        parts = frame.iloc[train], y[train], frame.iloc[test], y[test]
        return Case(name, metadata["task"], n_classes, *parts, text_columns)
    numeric = frame.drop(columns=metadata["categorical"]).select_dtypes("number")
    X = np.ascontiguousarray(numeric.to_numpy(np.float32, na_value=np.nan))
    return Case(name, metadata["task"], n_classes, X[train], y[train], X[test], y[test])
