"""Version 3 of the file format. `save_version_3` records how its files were generated."""

import numpy as np
import pandas as pd
import pytest

from briskboost import UnseenDataWarning, load
from briskboost.features.encoders import OrderedCategoricalEncoder, PiecewiseNumericEncoder
from tests.serialization.saved_models import (
    get_model_path,
    load_and_check_predictions,
    save_with_predictions,
)
from tests.support.tables import make_model

GRADES = ["low", "medium", "high"]
# No single origin keeps the consecutive ids of both clusters distinct in float64.
ID_CLUSTERS = np.array([-(2**62), 2**62])
TEST_ROWS = pd.DataFrame(
    {
        "a": [0.5, 2.0, None, 1.0, 7.0, 3.0],
        "b": [1.0, -0.25, 1.0, 0.0, 6.0, 0.5],  # Denominators that are not positive are clipped.
        "user": ["0", "3", "single 1", "unseen", None, "41"],
        "grade": ["low", "high", "medium", None, "unseen", "high"],
        "id": ID_CLUSTERS.repeat(3) + np.array([0, 1, 2, 1, 2, 3]),
        "unused": ["constant"] * 6,
    }
)


def save_version_3():
    rng, n_rows = np.random.default_rng(0), 3000
    a, b = rng.lognormal(size=(2, n_rows))
    user, grade, id_cluster, id_offset = (rng.integers(n, size=n_rows) for n in (80, 3, 2, 4))
    y = 2 * np.sin(2 * np.log(a / b)) + rng.standard_normal(80)[user] + grade + id_offset % 2
    X = pd.DataFrame(
        {
            "a": a,
            "b": b,
            "user": [f"single {i}" if i < 30 else str(code) for i, code in enumerate(user)],
            "grade": pd.Categorical.from_codes(grade, GRADES, ordered=True),
            "id": ID_CLUSTERS[id_cluster] + id_offset,
            "unused": "constant",
        }
    )
    X.loc[::10, "a"] = np.nan
    parameters = {"max_depth": 2, "symmetric": False, "learning_rate": 0.5, "n_jobs": 1}
    model = make_model(effort="fast", monotonic_cst={"grade": 1}, **parameters)
    model.fit(X, y + rng.standard_normal(n_rows))
    importances = model.feature_importances_.tolist()
    save_with_predictions(3, model, TEST_ROWS, plan=str(model.plan_), importances=importances)


def test_version_3_file_gives_saved_predictions():
    model, expected = load_and_check_predictions(3, TEST_ROWS)
    assert str(model.plan_) == expected["plan"]
    assert model.plan_.validation.method == "random"
    np.testing.assert_allclose(model.feature_importances_, expected["importances"], rtol=1e-12)


def test_version_3_predictions_cover_new_records():
    model = load(get_model_path(3)).model_
    _, _, user, grade, identifier, unused = model.schema.encoders
    assert user.frequent_codes is not None and user.label_type == "text"
    assert len(user.categories) == 80 and not unused.categories  # The others were pruned.
    assert isinstance(grade, OrderedCategoricalEncoder)
    assert isinstance(identifier, PiecewiseNumericEncoder) and len(identifier.segment_starts) == 2
    ratio = next(feature for feature in model.schema.derived if feature.operation == "/")
    assert ratio.min_second > 0 and ratio.medians and ratio.first_importance != 0.5

    # A record affects the predictions only if a tree tests its feature.
    feature_columns = model.schema.feature_columns
    used_features = model.ensemble.find_used_features()
    frequent_feature = feature_columns.index((3,)) - 1  # The last feature of "user".
    first_derived_feature = len(feature_columns) - len(model.schema.derived)
    ratio_feature = first_derived_feature + model.schema.derived.index(ratio)
    assert {frequent_feature, ratio_feature} <= set(used_features.tolist())
    assert model.schema.find_columns(used_features).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("a", np.nan, "nulls, against 10%"), ("user", "unseen", "unseen categories, against 1%")],
)
def test_version_3_column_rates_appear_in_warning(column, value, message):
    batch = TEST_ROWS.iloc[[0] * 100].assign(**{column: value})
    with pytest.warns(UnseenDataWarning, match=message):
        load(get_model_path(3)).predict(batch)
