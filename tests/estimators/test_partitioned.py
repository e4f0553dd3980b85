"""Predictions for Dask collections and streams match those for the table in memory."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from briskboost import Batches, GradientBoostingRanker, GradientBoostingSurvival
from tests.support.partitions import make_heterogeneous_frame, split_into_partitions
from tests.support.tables import make_model, make_table

METHODS = "predict predict_proba predict_log_proba decision_function shap_values apply"


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def make_dask_frame(rows):
    partitions = split_into_partitions(rows)
    return dd.from_delayed(
        [dask.delayed(partition) for partition in partitions], meta=partitions[0]
    )


@pytest.mark.parametrize("method", METHODS.split())
def test_prediction_methods_accept_empty_partitions(method):
    X, y = make_heterogeneous_frame("multiclass")
    model = make_model("multiclass", n_estimators=2, max_depth=3)
    predict = getattr(model.fit(X, np.array([*"abcde"])[y]), method)
    lazy, expected = predict(make_dask_frame(X)), predict(X)
    assert isinstance(lazy, da.Array) and lazy.dtype == expected.dtype
    np.testing.assert_array_equal(lazy.compute(), expected)
    np.testing.assert_array_equal(predict(Batches(split_into_partitions(X))), expected)


def test_predict_is_lazy_and_unaffected_by_refit():
    X, y = make_table()
    model, computed_blocks = make_model(n_estimators=2).fit(X, y), []
    instrumented = da.from_array(X, (300, 4)).map_blocks(
        lambda x: computed_blocks.append(1) or x, meta=X[:0]
    )
    lazy, expected = model.predict(instrumented), model.predict(X)
    assert not computed_blocks and lazy.chunks == ((300, 300, 300, 100),)
    model.fit(X, -y)
    np.testing.assert_array_equal(lazy.compute(), expected)


def test_predict_accepts_offset_for_partitioned_input():
    X, y = make_table(n_rows=3000)
    frame, offset = pd.DataFrame(X).add_prefix("x"), np.sin(y)
    model = make_model(n_estimators=2).fit(frame, y, offset=offset)
    array_model = make_model(n_estimators=2).fit(X, y, offset=offset)
    frame_with_offset, array = frame.assign(shift=offset), da.from_array(X, (700, -1))
    for actual in (
        model.predict(make_dask_frame(frame_with_offset), offset="shift"),
        model.predict(Batches(split_into_partitions(frame_with_offset)), offset="shift"),
        array_model.predict(array, offset=offset),
        array_model.predict(array, offset=da.from_array(offset, 1000)),
    ):
        np.testing.assert_array_equal(np.asarray(actual), model.predict(frame, offset=offset))
    with pytest.raises(TypeError, match="the name of a column"):
        model.predict(make_dask_frame(frame), offset=offset)
    with pytest.raises(ValueError, match="needs one to predict"):
        array_model.predict(array)


def test_return_std_accepts_dask_array():
    X, y = make_table()
    model = make_model(loss="gaussian", n_estimators=2).fit(X, y)
    lazy = model.predict(da.from_array(X, (300, -1)), return_std=True)
    np.testing.assert_array_equal(dask.compute(*lazy), model.predict(X, return_std=True))


def test_interval_ranker_and_survival_predictions_accept_dask_array():
    X, y = make_table()
    lazy, relevance = da.from_array(X, ((0, 1, 999), 6)), np.digitize(y, [0, 1])
    for predict in (
        make_model(n_estimators=2, intervals=True).fit(X, y).predict_interval,
        GradientBoostingRanker(n_estimators=2)
        .fit(X, relevance, groups=np.arange(1000) % 50)
        .predict,
        GradientBoostingSurvival(n_estimators=2).fit(X, np.c_[np.exp(y), relevance > 0]).predict,
    ):
        np.testing.assert_array_equal(predict(lazy).compute(), predict(X))


def test_invalid_input_raises_before_compute(monkeypatch):
    X, y = make_heterogeneous_frame("regression")
    model = make_model(n_estimators=2).fit(X, y)
    with pytest.raises(ValueError, match="lacks columns"):
        model.predict(make_dask_frame(X.drop(columns="few")))
    with pytest.raises(TypeError, match="needs X in memory"):
        next(model.staged_predict(make_dask_frame(X)))
    monkeypatch.setattr("distributed.client._global_clients", {})
    with pytest.raises(ValueError, match=r"no dask\.distributed\.Client"):
        model.fit(make_dask_frame(X), y)
