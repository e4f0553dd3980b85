"""An interrupted fit resumes from its checkpoint, and matches an uninterrupted fit."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

from briskboost import Batches, ModelFileError
from briskboost.tree.grower import TreeGrower
from tests.support.partitions import (
    assert_same_fit,
    make_heterogeneous_frame,
    make_heterogeneous_weights,
    split_into_partitions,
)
from tests.support.tables import make_model, make_table


@pytest.fixture
def grown_trees(monkeypatch):
    """Record the key of each new tree, and raise KeyboardInterrupt after `limit` trees."""

    class TreeLog(list):
        limit = None

    trees, original_grow = TreeLog(), TreeGrower.grow

    def record_and_grow(self, key):
        if len(trees) == trees.limit:
            trees.clear()
            trees.limit = None
            raise KeyboardInterrupt
        trees.append(key)
        return original_grow(self, key)

    monkeypatch.setattr(TreeGrower, "grow", record_and_grow)
    return trees


def interrupt_fit(grown_trees, n_trees, model, *args, **kwargs):
    grown_trees.clear()
    grown_trees.limit = n_trees
    with pytest.raises(KeyboardInterrupt):
        model.fit(*args, **kwargs)


@pytest.mark.parametrize(
    ("task", "options", "trees_per_round"),
    [
        ("regression", {"subsample": 0.5, "sampling": "gradient", "max_leaf_nodes": 20}, 1),
        ("regression", {"line_search": True, "n_iter_no_change": 3, "scoring": "r2"}, 1),
        ("binary", {"symmetric": True, "n_iter_no_change": 5, "learning_rate": 2.0}, 1),
        ("multiclass", {"subsample": 0.6, "max_features": 0.5}, 5),
        ("multiclass", {"vector_leaves": True, "random_thresholds": True}, 1),
    ],
)
def test_resumed_fit_matches_uninterrupted_fit(
    task, options, trees_per_round, grown_trees, tmp_path
):
    data = *make_heterogeneous_frame(task), make_heterogeneous_weights()
    expected_progress, resumed_progress = [], []
    expected = make_model(
        task, n_estimators=9, callbacks=[expected_progress.append], **options
    ).fit(*data)
    n_trees, model = len(grown_trees), make_model(task, n_estimators=9, **options)
    interrupt_fit(grown_trees, 5 * trees_per_round - 1, model, *data, checkpoint=tmp_path)
    model.set_params(callbacks=[resumed_progress.append]).fit(*data, checkpoint=tmp_path)
    assert len(grown_trees) == n_trees - 4 * trees_per_round
    assert_same_fit(model, expected)
    assert resumed_progress == expected_progress and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "convert_table", [scipy.sparse.csr_array, lambda X: Batches(split_into_partitions(X))]
)
def test_checkpoint_resumes_sparse_and_streamed_input_with_offset(
    convert_table, grown_trees, tmp_path
):
    X, y = make_table(n_rows=3000, missing=0.005)
    X[np.abs(X) < 1.8] = 0
    offset, model = np.sin(y), make_model(n_estimators=6)
    interrupt_fit(grown_trees, 4, model, convert_table(X), y, offset=offset, checkpoint=tmp_path)
    model.fit(convert_table(X), y, offset=offset, checkpoint=tmp_path)
    assert len(grown_trees) == 2
    assert_same_fit(model, make_model(n_estimators=6).fit(X, y, offset=offset))


def test_checkpoint_resumes_auto_fit(grown_trees, tmp_path):
    data, options = make_table(), {"effort": "fast", "learning_rate": 0.8}
    expected = make_model(**options).fit(*data)
    model = make_model(**options)
    interrupt_fit(grown_trees, len(grown_trees) - 3, model, *data, checkpoint=tmp_path)
    model.fit(*data, checkpoint=tmp_path)
    assert len(grown_trees) == 3 and not list(tmp_path.iterdir())
    assert_same_fit(model, expected)


@pytest.mark.parametrize("change", ["X", "y", "parameter"])
def test_checkpoint_is_ignored_after_data_or_parameters_change(change, grown_trees, tmp_path):
    X, y = make_table()
    interrupt_fit(grown_trees, 3, make_model(n_estimators=5), X, y, checkpoint=tmp_path)
    if change != "parameter":
        swapped = X if change == "X" else y
        swapped[[0, 1]] = swapped[[1, 0]]
    model = make_model(n_estimators=5, max_depth=3 if change == "parameter" else None)
    model.fit(X, y, checkpoint=tmp_path)
    assert len(grown_trees) == 5 and len(list(tmp_path.iterdir())) == 1


def test_checkpoint_rejects_missing_random_state_and_truncated_file(grown_trees, tmp_path):
    X, y = make_table()
    with pytest.raises(ValueError, match="checkpoint needs a random_state"):
        make_model(n_estimators=5, random_state=None).fit(X, y, checkpoint=tmp_path)
    interrupt_fit(grown_trees, 3, make_model(n_estimators=5), X, y, checkpoint=tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ModelFileError, match="checksum"):
        make_model(n_estimators=5).fit(X, y, checkpoint=tmp_path)


_KILLED_FIT_SCRIPT = """
import os, sys
from briskboost.boosting import checkpoint
from tests.support.tables import make_model, make_table

checkpoint._MIN_SAVE_INTERVAL_SECONDS = checkpoint._TRAIN_TO_SAVE_TIME_RATIO = 0
exit_process = lambda progress: progress.n_rounds == 5 and os._exit(9)
make_model(n_estimators=8, callbacks=[exit_process]).fit(*make_table(), checkpoint=sys.argv[1])
"""


@pytest.mark.subprocess
def test_checkpoint_resumes_after_process_is_killed(grown_trees, tmp_path):
    expected = make_model(n_estimators=8).fit(*make_table())
    command = [sys.executable, "-c", _KILLED_FIT_SCRIPT, tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == 9
    model = make_model(n_estimators=8).fit(*make_table(), checkpoint=tmp_path)
    assert len(grown_trees) == 8 + 4
    assert_same_fit(model, expected)
