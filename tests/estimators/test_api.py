"""Metadata routing, parameter hints, `n_jobs` of the interval model, and the version."""

import inspect
import tomllib
from pathlib import Path

import lightgbm
import numpy as np
import pytest
import sklearn
import xgboost
from sklearn import ensemble
from sklearn.callback._testing.callbacks import RecordingCallback
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import briskboost
from briskboost import BoostingSearchCV, GradientBoostingRanker
from briskboost.estimators.parameters import _correct_spelling, describe_unknown_parameters
from briskboost.predictor import predictor
from tests.support.tables import assert_same_model, make_model, make_table

PARAMETER_NAMES = list(make_model().get_params())


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.usefixtures("metadata_routing")
@pytest.mark.parametrize("task", ["regression", "binary"])
def test_pipeline_routes_metadata_without_requests(task):
    X, y = make_table(task, n_rows=200)
    weights, offset = 1.0 + np.arange(200) % 3, X[:, 0]
    metadata = {"sample_weight": weights, "offset": offset, "y_val": y, "offset_val": offset}
    pipeline = make_pipeline(StandardScaler(), make_model(task, n_estimators=3, n_jobs=1))
    pipeline.fit(X, y, X_val=X, **metadata)
    scaled = pipeline[0].transform(X)
    expected = make_model(task, n_estimators=3, n_jobs=1).fit(scaled, y, X_val=scaled, **metadata)
    assert_same_model(pipeline[-1], expected)
    np.testing.assert_array_equal(pipeline[-1].validation_score_, expected.validation_score_)
    assert pipeline.score(X, y, offset=offset) == expected.score(scaled, y, offset=offset)


@pytest.mark.usefixtures("metadata_routing")
def test_cross_validate_routes_groups_to_ranker():
    X, y = make_table("multiclass", n_rows=200)
    ranker, groups = GradientBoostingRanker(n_estimators=3, n_jobs=1), np.arange(200) // 10
    results = cross_validate(ranker, X, y, cv=GroupKFold(2), params={"groups": groups})
    assert results["test_score"].min() > 0.5


@pytest.mark.usefixtures("metadata_routing")
def test_explicit_request_overrides_auto_request():
    model = make_model().set_fit_request(sample_weight=False, X_val=False)
    routing = sklearn.utils.metadata_routing.get_routing_for_object(model)
    assert routing.consumes("fit", ["sample_weight", "X_val", "y_val"]) == {"y_val"}


def record_search_events(search):
    recorder = RecordingCallback()
    search.set_callbacks(recorder).fit(*make_table(n_rows=100))
    contexts = [(event["name"], event["context"]) for event in recorder.record]
    return sorted(
        (name, context.task_name, context.task_id, context.max_subtasks or 0)
        for name, context in contexts
    )


@pytest.mark.parametrize("options", [{}, {"refit": False}, {"n_jobs": 2}])
def test_search_callbacks_match_grid_search(options):
    arguments = make_model(n_jobs=1), {"n_estimators": [1, 2], "max_depth": [1, 2]}
    expected = record_search_events(
        GridSearchCV(*arguments, cv=2, refit=options.get("refit", True))
    )
    assert record_search_events(BoostingSearchCV(*arguments, cv=2, **options)) == expected


def test_search_callbacks_number_tasks_across_batches():
    search = BoostingSearchCV(make_model(n_jobs=1), {"n_estimators": [1, 2, 3]}, time_budget=600)
    events = [event for event in record_search_events(search) if event[1].startswith("candidate")]
    assert [event[2] for event in events] == [*range(15)] * 2


def test_set_params_applies_n_jobs_to_interval_model(monkeypatch):
    X, y = make_table(n_rows=200)
    model, requested = make_model(n_estimators=2, intervals=True, n_jobs=2).fit(X, y), []
    monkeypatch.setattr(predictor, "get_thread_count", lambda n_jobs: requested.append(n_jobs) or 1)
    model.set_params(n_jobs=1).predict_interval(X)
    assert requested == [1, 1]


def test_version_matches_project_file():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    assert briskboost.__version__ == project["project"]["version"]


@pytest.mark.parametrize(
    "name",
    [
        *("subsample_freq", "subsample_for_bin", "min_samples_split", "colsample_bylevel"),
        *("min_depth", "min_features", "max_samples", "n_features", "l3_regularization"),
        *("min_impurity_decrease", "min_weight_fraction_leaf", "random_strength", "max_cat_bins"),
    ],
)
def test_parameter_without_equivalent_has_no_hint(name):
    assert (
        describe_unknown_parameters([name], PARAMETER_NAMES) == f"{name!r} is not a parameter here."
    )


@pytest.mark.parametrize("name", ["learningRate", "learning_rat", "learnign_rate", "learning_rote"])
def test_misspelled_parameter_has_hint(name):
    assert describe_unknown_parameters([name], PARAMETER_NAMES).endswith(": use learning_rate.")


def test_hint_states_value_conversion():
    with pytest.raises(TypeError, match="not the query sizes, use groups"):
        GradientBoostingRanker().fit([[0]], [0], group=[1])


def test_other_libraries_parameters_are_not_misspellings():
    names = {*xgboost.XGBRegressor().get_params()}
    names.update(*lightgbm.basic._ConfigAliases._get_all_param_aliases().values())
    for name in ("GradientBoosting", "HistGradientBoosting", "RandomForest"):
        names.update(inspect.signature(getattr(ensemble, f"{name}Regressor")).parameters)
    corrections = {_correct_spelling(name, PARAMETER_NAMES) for name in names - {*PARAMETER_NAMES}}
    assert corrections == {None, "max_bins", "categorical_features"}
