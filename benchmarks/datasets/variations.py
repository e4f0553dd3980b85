"""One synthetic table and one set of settings, with one factor varied at a time.

The table differs from those of `cases.py`: its columns are skewed and correlated, and its target
is a sum of Gaussian and step functions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy.sparse

from benchmarks.adapters.learners import TreeParams
from benchmarks.datasets.cases import Case

TEST_ROWS = 20_000
_N_TERMS = 12

Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class Variation:
    n_rows: int = 30_000
    n_columns: int = 25
    n_classes: int = 2
    """0 for regression."""
    transform_signal: Transform = np.asarray
    """Applied to `X` before the target is generated from it."""
    transform_input: Transform = np.array
    """Applied to `X` after the target is generated, so it changes only the learners' input."""
    has_weights: bool = False
    has_validation: bool = False
    settings: dict[str, Any] = field(default_factory=dict)

    def make_case(self, name: str) -> Case:
        rng, n_train_rows = np.random.default_rng(1), self.n_rows
        X = rng.standard_normal((n_train_rows + 2 * TEST_ROWS, self.n_columns), dtype=np.float32)
        X[:, 1::2] += 0.5 * X[:, :-1:2]
        X = self.transform_signal(X)
        y = _generate_targets(X, self.n_classes, rng)
        X[:, 2::3] = np.expm1(X[:, 2::3])
        train, test, validation = map(
            self.transform_input, np.split(X, [n_train_rows, n_train_rows + TEST_ROWS])
        )
        y_train, y_test, y_validation = np.split(y, [n_train_rows, n_train_rows + TEST_ROWS])
        task = {0: "regression", 2: "binary"}.get(self.n_classes, "multiclass")
        case = Case(name, task, self.n_classes, train, y_train, test, y_test)
        weights = None
        if self.has_weights:
            weights = rng.exponential(size=n_train_rows).astype(np.float32)
        return replace(
            case,
            text_columns=tuple(c for c in getattr(train, "columns", ()) if c.startswith("text")),
            weights=weights,
            validation=(validation, y_validation) if self.has_validation else None,
        )


def _generate_targets(X: Any, n_classes: int, rng: np.random.Generator) -> Any:
    terms = np.empty((_N_TERMS, len(X)), np.float32)
    for term_index, term in enumerate(terms):
        a, b, c = (X[:, j] for j in rng.integers(min(X.shape[1], 60), size=3))
        term[:] = 2 * np.exp(-np.square(a - rng.normal())) + np.tanh(b) * (c > rng.normal())
        term -= term.mean()
        term *= 2 / (1 + term_index) ** 0.5
    if n_classes > 2:
        scores = terms.T @ rng.standard_normal((_N_TERMS, n_classes))
        return np.argmax(scores + rng.gumbel(size=scores.shape), axis=1).astype(np.float32)
    score = X[:, 0] + terms.sum(axis=0) + rng.logistic(size=len(X))
    return (score > 0 if n_classes else score).astype(np.float32)


def _convert_to_pandas(X: Any) -> Any:
    import pandas as pd

    return pd.DataFrame({f"x{i}": column.astype(np.float64) for i, column in enumerate(X.T)})


def _convert_to_polars(X: Any) -> Any:
    import polars as pl

    return pl.DataFrame({f"x{i}": column.astype(np.float64) for i, column in enumerate(X.T)})


def _make_text_transform(n_categories: int) -> Transform:
    """Return a transform that turns five columns into text, whose order is uninformative."""

    def transform(X: Any) -> Any:
        frame = _convert_to_pandas(X[:, 5:])
        names = np.random.default_rng(2).permutation(n_categories).astype(str)
        for i in range(5):
            codes = np.clip((X[:, i] + 3) / 6 * n_categories, 0, n_categories - 1).astype(int)
            frame[f"text{i}"] = names[codes]
        return frame

    return transform


def _add_missing_values(X: Any) -> Any:
    return np.where(np.random.default_rng(len(X)).random(X.shape) < 0.2, np.nan, X)


def _make_tree_variation(n_trees: int = 100, **limits: int) -> Variation:
    return Variation(settings={"tree_params": TreeParams(**limits), "n_trees": n_trees})


VARIATIONS = {
    "base": Variation(),
    "float64": Variation(transform_input=lambda X: X.astype(np.float64)),
    "fortran": Variation(transform_input=np.asfortranarray),
    "fortran-float64": Variation(transform_input=lambda X: np.asfortranarray(X, np.float64)),
    "pandas": Variation(transform_input=_convert_to_pandas),
    "polars": Variation(transform_input=_convert_to_polars),
    "sparse": Variation(
        n_columns=500,
        transform_signal=lambda X: X * (X > 2),
        transform_input=scipy.sparse.csr_matrix,
    ),
    "regression": Variation(n_classes=0),
    "weights": Variation(has_weights=True),
    "missing": Variation(transform_input=_add_missing_values),
    "few-values": Variation(transform_signal=lambda X: np.clip(np.rint(X), -2, 2)),
    "two-values": Variation(n_columns=100, transform_signal=lambda X: (X > 0.5).astype(np.float32)),
    "20-levels": Variation(transform_input=_make_text_transform(20)),
    "5000-levels": Variation(transform_input=_make_text_transform(5000)),
    "monotone": Variation(settings={"monotone": True}),
    "interactions": Variation(settings={"n_groups": 3}),
    "half-the-rows": Variation(settings={"subsample": 0.5}),
    "half-the-columns": Variation(settings={"max_features": 0.5}),
    "early-stopping": Variation(has_validation=True),
    "5-classes": Variation(n_rows=10_000, n_classes=5),
    "100-classes": Variation(n_rows=10_000, n_classes=100, settings={"n_trees": 10}),
    "depth-3": _make_tree_variation(max_depth=3),
    "depth-12": _make_tree_variation(max_depth=12, n_trees=30),
    "255-leaves": _make_tree_variation(max_leaves=255, n_trees=30),
    "200-rows": Variation(n_rows=200, n_columns=10),
    "2000-rows": Variation(n_rows=2000, n_columns=10),
    "10000000-rows": Variation(n_rows=10_000_000, n_columns=10, settings={"n_trees": 20}),
    "5-columns": Variation(n_rows=100_000, n_columns=5),
    "5000-columns": Variation(n_rows=3000, n_columns=5000, settings={"n_trees": 10}),
}
