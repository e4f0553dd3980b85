"""Version 2 of the file format. `save_version_2` records how its files were generated."""

import numpy as np
import pandas as pd

from tests.serialization.saved_models import load_and_check_predictions, save_with_predictions
from tests.support.tables import make_model

TEST_ROWS = {
    "a": [0.5, 2.0, None, 1.0, 7.0],
    "b": [1.0, 0.25, 1.0, 0.0, 6.0],
    "user": ["0", "3", "7", "unseen", None],
    "item": ["1", "1", "11", "2", "5"],
}


def save_version_2():
    rng = np.random.default_rng(0)
    (a, b), (user, item) = rng.lognormal(size=(2, 3000)), rng.integers(12, size=(2, 3000))
    y = np.sin(2 * np.log(a / b)) + rng.standard_normal((12, 12))[user, item]
    X = pd.DataFrame({"a": a, "b": b, "user": user.astype(str), "item": item.astype(str)})
    model = make_model(effort="fast", max_depth=2).fit(X, y)
    save_with_predictions(2, model, pd.DataFrame(TEST_ROWS), plan=str(model.plan_))


def test_version_2_file_gives_saved_predictions():
    model, expected = load_and_check_predictions(2, pd.DataFrame(TEST_ROWS))
    assert str(model.plan_) == expected["plan"]
    assert {"a / b", "user & item"} <= set(model.plan_.derived_features)
