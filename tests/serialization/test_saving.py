"""`save` and `load` preserve a model exactly, and `load` rejects corrupt files."""

import contextlib
import copy
import hashlib
import json
import os
import pickle
import struct
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import NotFittedError

from briskboost import ModelFileError, load
from briskboost.serialization.model_file import PARAMETER_NAMES
from briskboost.serialization.records import ensemble_from_arrays, ensemble_to_arrays
from tests.support.frames import make_columns
from tests.support.tables import (
    TASKS,
    assert_same_model,
    compute_raw_predictions,
    make_model,
    make_table,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("models") / "model.brisk"


@pytest.fixture(scope="module")
def model_and_table():
    columns, y = make_columns("multiclass", 300)
    X = pl.DataFrame(columns)
    model = make_model("multiclass", n_estimators=3, max_depth=3)
    return model.fit(X, np.array(list("abcd"))[y]), X


def save_and_load(model, path):
    model.save(path)
    return load(path)


def save_and_split_file(model, path):
    """Return the JSON and the arrays' bytes, parsed as docs/file-format.md specifies."""
    model.save(path)
    data = path.read_bytes()
    end = 24 + int.from_bytes(data[16:24], "little")
    return data[24:end], data[end:-32]


def write_model_file(path, text, arrays, version=2):
    """Write a file with this content and a valid checksum."""
    data = b"\x89BRISK\r\n" + struct.pack("<QQ", version, len(text)) + text + arrays
    path.write_bytes(data + hashlib.sha256(data).digest())


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("growth_params", [{}, {"max_leaf_nodes": 9}, {"symmetric": True}])
def test_save_and_pickle_preserve_model_exactly(task, growth_params, path):
    columns, y = make_columns(task)
    X = pd.DataFrame(columns)
    model = make_model(task, n_estimators=20, n_iter_no_change=2, **growth_params).fit(X, y)
    for restored in (save_and_load(model, path), pickle.loads(pickle.dumps(model))):
        assert type(restored) is type(model) and restored.get_params() == model.get_params()
        assert_same_model(restored, model)
        assert (
            compute_raw_predictions(restored, X).tobytes()
            == compute_raw_predictions(model, X).tobytes()
        )
        for name in ("feature_importances_", "feature_names_in_", "validation_score_"):
            assert np.array_equal(getattr(restored, name), getattr(model, name))


def test_loaded_model_supports_warm_start(path):
    X, y = make_table(n_unique_values=5)
    model = make_model(n_estimators=3, warm_start=True, categorical_features=np.array([0]))
    restored = save_and_load(model.fit(X, y), path)
    assert_same_model(
        *(fitted.set_params(n_estimators=6).fit(X, y) for fitted in (model, restored))
    )


def test_save_omits_unserializable_parameters(path):
    X, y = make_table()
    model = make_model(n_estimators=np.int8(2), random_state=np.random.RandomState(0))
    restored = save_and_load(model.set_params(callbacks=[lambda _: None]).fit(X, y), path)
    assert restored.callbacks is None and np.array_equal(restored.predict(X), model.predict(X))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(strings=st.lists(st.text(), min_size=2, max_size=2, unique=True))
def test_save_preserves_unicode(strings, path):
    X, y = pd.DataFrame(dict.fromkeys(strings, strings * 20)), np.array(strings * 20, object)
    restored = save_and_load(
        make_model("binary", n_estimators=2, on_unseen="raise").fit(X, y), path
    )
    assert restored.feature_names_in_.tolist() == restored.predict(X[:2]).tolist() == strings


@pytest.mark.parametrize("labels", [["ü", "一二"], [-5, 2**60], [False, True], [1.0, 2.0]])
def test_save_preserves_label_dtype(labels, path):
    model = make_model("binary", n_estimators=1).fit([[0], [1]], labels)
    np.testing.assert_array_equal(save_and_load(model, path).classes_, model.classes_, strict=True)


def test_save_preserves_vector_leaves(model_and_table, path):
    model, X = pickle.loads(pickle.dumps(model_and_table))
    values = np.random.default_rng(0).random((len(model.model_.ensemble.nodes), 4))
    model.model_ = replace(model.model_, ensemble=replace(model.model_.ensemble, values=values))
    assert np.array_equal(save_and_load(model, path).predict_proba(X), model.predict_proba(X))


def test_load_rejects_truncated_edited_pickled_and_newer_files(model_and_table, path):
    text, arrays = save_and_split_file(model_and_table[0], path)
    file_bytes = path.read_bytes()
    for position in [*range(64), *range(64, len(file_bytes), 97), len(file_bytes) - 1]:
        edited = bytearray(file_bytes)
        edited[position] ^= 1
        for data in (file_bytes[:position], edited):
            path.write_bytes(data)
            with pytest.raises(ModelFileError, match=r"truncated|version"):
                load(path)
    path.write_bytes(pickle.dumps(model_and_table[0]))
    with pytest.raises(ModelFileError, match="not a briskboost model"):
        load(path)
    write_model_file(path, text, arrays, version=4)
    with pytest.raises(ModelFileError, match=r"version 4.*upgrade"):
        load(path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("left", 10**6, "outside its tree"),
        ("left", -1, "before its parent"),
        ("left", 2, "no parent, or two"),
        ("feature", 10**6, "feature does not exist"),
        ("feature", -1, "feature does not exist"),
        ("missing_left", 2, "flag"),
        ("threshold", np.nan, "NaN"),
        ("tree_starts", -1, "tree_starts must increase"),
        ("values", np.inf, "not finite"),
    ],
)
def test_ensemble_from_arrays_rejects_invalid_trees(model_and_table, name, value, message):
    model = model_and_table[0].model_
    arrays = {key: array.copy() for key, array in ensemble_to_arrays(model.ensemble).items()}
    arrays[name][0] = value
    with pytest.raises(ValueError, match=message):
        ensemble_from_arrays(arrays, model.schema.n_categories)


@pytest.mark.parametrize("cover", [-1.0, np.nan, np.inf])
def test_ensemble_from_arrays_preserves_and_validates_covers(model_and_table, cover):
    model = model_and_table[0].model_
    ensemble, n_categories = model.ensemble, model.schema.n_categories
    covers = np.arange(len(ensemble.nodes)) / 3
    arrays = ensemble_to_arrays(replace(ensemble, covers=covers))
    assert np.array_equal(ensemble_from_arrays(arrays, n_categories).covers, covers)
    covers[0] = cover
    with pytest.raises(ValueError, match="cover"):
        ensemble_from_arrays(arrays, n_categories)


@pytest.mark.parametrize("section", [b"attributes", b"ensemble"])
def test_load_rejects_unknown_keys(model_and_table, section, path):
    text, arrays = save_and_split_file(model_and_table[0], path)
    start = b'"%b",{"dict":[' % section
    write_model_file(path, text.replace(start, start + b'["new_key",1],'), arrays)
    with pytest.raises(ModelFileError, match="unknown"):
        load(path)


def test_save_preserves_file_metadata_with_model_keys(model_and_table, path):
    model, metadata = (
        copy.copy(model_and_table[0]),
        {"estimator": "none", "members": [{"rounds": 3}]},
    )
    model.model_ = replace(model.model_, file_metadata=metadata)
    assert save_and_load(model, path).model_.file_metadata == metadata


def test_parameter_table_lists_every_constructor_parameter():
    assert list(PARAMETER_NAMES.values()) == list(make_model().get_params())


def test_ensemble_from_arrays_rejects_missing_bitset(model_and_table):
    arrays = ensemble_to_arrays(model_and_table[0].model_.ensemble)
    arrays["level_sets"] = arrays["level_sets"][1:]  # The file's name for the bitsets.
    with pytest.raises(ValueError, match="bitsets must belong"):
        ensemble_from_arrays(arrays, model_and_table[0].model_.schema.n_categories)


def iter_json_entries(document):
    """Yield each (container, key) in `document`. Only the first 2 of a long list are visited."""
    keys = (
        list(document)
        if isinstance(document, dict)
        else range(len(document) if len(document) < 50 else 2)
    )
    for key in keys:
        yield document, key
        if isinstance(document[key], list | dict):
            yield from iter_json_entries(document[key])


def generate_mutated_files(text, arrays):
    rng = np.random.default_rng(0)
    replacements = [
        None,
        True,
        -1,
        0,
        1,
        2**31,
        10**400,
        0.5,
        np.nan,
        "",
        "<U99999999",
        [],
        {},
        [[1]],
    ]
    replacements += [
        {"array": "<f8", "shape": [0, 2**40]},
        {"array": "|O", "shape": [1]},
        {"objects": [1]},
        {"record": "Number", "fields": []},
        {"record": "Path", "fields": []},
    ]
    document = json.loads(text)
    for container, key in list(iter_json_entries(document)):
        original = container[key]
        for choice in rng.integers(len(replacements), size=3):
            container[key] = replacements[choice]
            yield json.dumps(document).encode(), arrays
        container[key] = original
    for position in rng.integers(len(arrays), size=600):
        yield text, arrays[:position] + rng.bytes(1) + arrays[position + 1 :]
    yield b"[" * 100_000, arrays


def test_mutated_file_is_rejected_or_predicts_safely(model_and_table, path):
    model, X = model_and_table
    n_rejected = n_predicted = 0
    for text, arrays in generate_mutated_files(*save_and_split_file(model, path)):
        write_model_file(path, text, arrays)
        tracemalloc.start()
        try:
            mutated = load(path)
        except ModelFileError:
            n_rejected += 1
            continue
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 1_000_000 + 20 * (len(text) + len(arrays))
        # Its columns may no longer be those of X.
        with contextlib.suppress(TypeError, ValueError), np.errstate(all="ignore"):
            assert len(mutated.predict(X[:20])) == 20 and len(mutated.feature_importances_) == 10
            n_predicted += 1
    assert n_rejected > 500 and n_predicted > 300


def test_failed_save_leaves_existing_file_intact(model_and_table, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left")

    path = tmp_path / "model.brisk"
    path.write_bytes(b"old")
    with pytest.raises(NotFittedError):
        make_model().save(path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model_and_table[0].save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_repeated_encoders_are_saved_in_full_and_loaded_as_one_object(path):
    X = np.random.default_rng(0).random((60, 300))
    model = make_model("regression", n_estimators=2).fit(X, X[:, 0])
    records = [{"record": "Number", "fields": [0.0]}] * 300
    records_json = json.dumps(records, separators=(",", ":"))
    model.model_ = replace(model.model_, file_metadata={"target": records_json})
    text, arrays = save_and_split_file(model, path)
    assert text.count(records_json.encode()) == 1
    loaded = load(path)
    assert (
        loaded.model_.file_metadata == model.model_.file_metadata and loaded.n_features_in_ == 300
    )
    assert len(set(map(id, loaded.model_.schema.encoders))) == 1
    assert np.array_equal(loaded.predict(X), model.predict(X))
    write_model_file(path, text.replace(records_json.encode(), b'{"repeat":0,"at":"0"}'), arrays)
    with pytest.raises(ModelFileError, match="unknown"):
        load(path)


def test_prediction_does_not_increase_pickle_size(model_and_table, path):
    model, X = save_and_load(model_and_table[0], path), model_and_table[1]
    pickle_size = len(pickle.dumps(model))
    model.predict(X)
    assert model.feature_importances_.any() and len(pickle.dumps(model)) == pickle_size
