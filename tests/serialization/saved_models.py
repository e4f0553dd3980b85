"""Write and check the models in files/, one for each version of the file format.

Each must always load, and predict what it did when it was saved. Do not regenerate them.
"""

import json
from pathlib import Path

import numpy as np

from briskboost import load
from tests.support.tables import compute_raw_predictions


def get_model_path(version):
    return Path(__file__).parent / "files" / f"version_{version}.brisk"


def save_with_predictions(version, model, X, **other_results):
    """Save `model` and, in a JSON file next to it, its raw predictions for `X`."""
    path = get_model_path(version)
    model.save(path)
    results = {"raw": compute_raw_predictions(model, X).tolist()} | other_results
    path.with_suffix(".json").write_text(json.dumps(results) + "\n")


def load_and_check_predictions(version, X):
    """Return the saved model and its saved results, after comparing its predictions for `X`."""
    path = get_model_path(version)
    assert int.from_bytes(path.read_bytes()[8:16], "little") == version
    model, expected = load(path), json.loads(path.with_suffix(".json").read_text())
    actual = compute_raw_predictions(model, X)
    np.testing.assert_allclose(actual, expected["raw"], rtol=0, atol=1e-12)
    return model, expected
