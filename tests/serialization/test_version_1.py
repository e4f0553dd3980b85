"""Version 1 of the file format. `save_version_1` records how its files were generated."""

import numpy as np
import pandas as pd

from tests.serialization.saved_models import load_and_check_predictions, save_with_predictions
from tests.support.frames import make_columns
from tests.support.tables import make_model


def make_test_rows():
    """Return literal rows, which do not depend on a random generator's implementation."""
    days = pd.Series(pd.date_range("2024-01-01", periods=12, freq="751h")).shift()
    return pd.DataFrame(
        {
            "float": [0.25, 1, 2.5, 4, 5.75, 7, 8, 9.5, 12, np.inf, -3, None],
            "integer": range(20180131, 20180155, 2),
            "boolean": [True, False, None] * 4,
            "decimal": np.arange(12) / 4,
            "few": [*"é一ab🙂", "unseen"] * 2,
            "many": [*(f"level {9 * i}" for i in range(11)), None],
            "date": days.dt.date,
            "moment": days,
            "zoned": days.dt.tz_localize("UTC"),
            "duration": pd.to_timedelta(np.arange(12) * 2.5 - 9, "s"),
        }
    )


def save_version_1():
    columns, y = make_columns("multiclass")
    model = make_model("multiclass", n_estimators=4, max_depth=4)
    model.fit(pd.DataFrame(columns), np.array(["a", "b", "ç", "d"])[y])
    X = make_test_rows()
    save_with_predictions(1, model, X, labels=model.predict(X).tolist())


def test_version_1_file_gives_saved_predictions():
    X = make_test_rows()
    model, expected = load_and_check_predictions(1, X)
    assert model.predict(X).tolist() == expected["labels"]
    assert model.feature_importances_.all()  # The predictions cover every column type.
