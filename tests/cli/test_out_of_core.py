"""`train --out-of-core` and `--checkpoint` give the same results as the default `train`."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from briskboost import load
from briskboost.cli import datasets
from briskboost.cli.main import main
from briskboost.cli.readers import parquet as parquet_reader
from briskboost.tree.grower import TreeGrower
from tests.support.partitions import assert_same_fit, split_into_partitions
from tests.support.tables import make_table


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "_TYPE_INFERENCE_CELLS", 1)
    monkeypatch.setattr(parquet_reader, "BATCH_CELLS", 2000)
    X, y = make_table(n_rows=3000, n_features=3)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y, weight=np.abs(X[:, 0]))
    frame["late"] = frame.y.where(frame.index > 2500).round()
    frame["kind"] = np.where(X[:, 1] > 0, "up", "down")
    frame.loc[:400, "y"] = np.nan
    return frame


@pytest.fixture
def train(capsys):
    def run_train(data, options="", status=0):
        command = (
            f"train {data} --target y --weight weight --n-estimators 4 --out m.brisk {options}"
        )
        actual_status, (out, err) = main(shlex.split(command)), capsys.readouterr()
        assert actual_status == status, err
        return (out, err, load("m.brisk")) if status == 0 else err

    return run_train


@pytest.mark.parametrize("data", ["data.csv", "data.parquet", "directory"])
def test_out_of_core_matches_in_memory_training(data, frame, train):
    frame.to_csv("data.csv", index=False)
    frame.to_parquet("data.parquet")
    Path("directory").mkdir()
    for i, part in enumerate(split_into_partitions(frame)):
        part.to_parquet(f"directory/{i}.parquet")
    *output, model = train(data, "--out-of-core")
    *expected_output, expected = train(data)
    assert (
        output == expected_output
        and "Skipped 401" in output[1]
        and "late" in model.feature_names_in_
    )
    assert_same_fit(model, expected)


def test_output_inside_data_directory_is_rejected(frame, train):
    Path("directory").mkdir()
    frame.to_parquet("directory/0.parquet")
    assert "part of the data" in train("directory", "--out directory/0.parquet", status=1)


def test_checkpoint_resumes_final_fit_without_repeating_holdout_fit(frame, train, monkeypatch):
    frame.to_parquet("data.parquet")
    *_, expected = train("data.parquet")
    grown_keys, grow = [], TreeGrower.grow

    def fail_once(self, key):
        grown_keys.append(key)
        if len(grown_keys) == 7:
            raise OSError("simulated failure")
        return grow(self, key)

    monkeypatch.setattr(TreeGrower, "grow", fail_once)
    assert "simulated failure" in train("data.parquet", "--checkpoint saved", status=1)
    *_, model = train("data.parquet", "--checkpoint saved")
    assert len(grown_keys) == 8 + 1 and not list(Path("saved").iterdir())
    assert_same_fit(model, expected)
