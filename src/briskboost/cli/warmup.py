"""Compile the kernels of the usual fits into Numba's cache."""

import time

import numpy as np
import pyarrow as pa

import briskboost
from briskboost.cli import terminal
from briskboost.estimators.base import BaseGradientBoosting
from briskboost.utils.dtypes import Array

_N_ROWS = 600
_BATCH_ROWS = 10_000


def run_warmup() -> None:
    """Fit each task with and without categories, as a fit compiles only the kernels it uses."""
    rng = np.random.default_rng(0)
    numeric = pa.table(list(rng.random((3, _N_ROWS))), ["a", "b", "c"])
    mixed = numeric.append_column("low_cardinality", [rng.integers(4, size=_N_ROWS).astype(str)])
    mixed = mixed.append_column("high_cardinality", [rng.integers(60, size=_N_ROWS).astype(str)])
    y = (numeric["a"].to_numpy() + rng.random(_N_ROWS)) / 2
    tasks: dict[str, tuple[type[BaseGradientBoosting], Array]] = {
        "Regression": (briskboost.GradientBoostingRegressor, y),
        "Binary classification": (briskboost.GradientBoostingClassifier, y > 0.5),
        "Multiclass classification": (briskboost.GradientBoostingClassifier, (3 * y).astype(int)),
    }
    for name, (estimator_class, target) in tasks.items():
        start = time.perf_counter()
        for X in (numeric, mixed):
            for n_estimators in (3, None):
                model = estimator_class(n_estimators=n_estimators, verbose=0).fit(X, target)
                model.predict(X)
                model.predict(X[:1])
                model.shap_values(X if n_estimators else X[:1])
        for dtype in (np.float32, np.float64):
            batch = rng.random((_BATCH_ROWS, 3)).astype(dtype)
            model = estimator_class(n_estimators=50, verbose=0).fit(batch[:_N_ROWS], target)
            getattr(model, "predict_proba", model.predict)(batch)
            model.predict_row(batch[0])
        terminal.print_status(f"{name}: ready in {time.perf_counter() - start:.1f} s.")
