"""The commands, compared with the equivalent pandas and estimator calls."""

import base64
import io
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import lightgbm
import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from sklearn import metrics

from briskboost import GradientBoostingClassifier, GradientBoostingRegressor, load, losses
from briskboost.cli.datasets import LabeledData
from briskboost.cli.leakage import detect_target_leakage
from briskboost.cli.main import main
from briskboost.cli.readers import csv as csv_reader

FEATURES = ["city", "zip", "area", "sold"]
TRAIN = "train houses.csv --target price --ignore id --ignore expensive --n-estimators 10"


def make_houses(n_rows=200):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": [f"{i:04}" for i in range(n_rows)],
            "city": rng.choice(["NA", "DE", "FR"], n_rows),
            "zip": rng.choice(["01234", "94110"], n_rows),
            "area": rng.uniform(20, 200, n_rows).round(1),
            "sold": pd.Timestamp(2024, 1, 1) + pd.to_timedelta(rng.integers(360, size=n_rows), "D"),
        }
    )
    signal = frame.area + 90 * (frame.city == "NA") + 70 * (frame.zip == "01234")
    frame["price"] = (signal + 9 * frame.sold.dt.month + rng.normal(0, 9, n_rows)).round(2)
    frame["expensive"] = np.where(frame.price > 250, "yes", "no")
    return frame


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = make_houses()
    frame.to_csv("houses.csv", index=False)
    return frame


@pytest.fixture
def run_cli(frame, capsys):
    def run_command(command, status=0):
        actual = main(shlex.split(command))
        out, err = capsys.readouterr()
        assert actual == status, err
        return SimpleNamespace(out=out, err=err)

    return run_command


@pytest.fixture
def model(frame):
    model = GradientBoostingRegressor(n_estimators=10).fit(frame[FEATURES], frame.price)
    model.save("m.brisk")
    return model


def parse_csv(text):
    options = pyarrow.csv.ConvertOptions(column_types={"id": "string"})
    return pyarrow.csv.read_csv(io.BytesIO(text.encode()), convert_options=options).to_pandas()


def parse_metric(out, metric):
    """Return the model's and the baseline's value of `metric` in the printed table."""
    return [float(value) for value in re.search(rf"^{metric} +(\S+) +(\S+)$", out, re.M).groups()]


def test_train_saves_same_model_as_estimator_fit_on_all_rows(run_cli, frame, model):
    result = run_cli(f"{TRAIN} --out cli.brisk")
    assert "Task: regression" in result.err
    assert "date: 'sold'" in result.err
    assert np.array_equal(load("cli.brisk").predict(frame), model.predict(frame))


def test_train_computes_metrics_on_held_out_rows(run_cli, frame):
    frame.assign(price=np.random.default_rng(1).normal(size=200)).to_csv("houses.csv", index=False)
    overfit = "--learning-rate 1 --set min_samples_leaf=1 --set l2-regularization=0"
    assert parse_metric(run_cli(f"{TRAIN} --out m.brisk {overfit}").out, "R2")[0] < 0
    assert parse_metric(run_cli("evaluate m.brisk houses.csv --target price").out, "R2")[0] > 0.8


def test_train_holds_out_whole_groups(run_cli, frame):
    noise = frame.assign(price=np.random.default_rng(1).normal(size=200))
    pd.concat([noise] * 4).to_csv("houses.csv", index=False)
    command = TRAIN.replace(
        "--ignore id", "--out m.brisk --learning-rate 1 --set min_samples_leaf=1"
    )
    # Without --group, duplicate rows are detected.
    assert parse_metric(run_cli(f"{command} --ignore id").out, "R2")[0] < 0
    result = run_cli(f"{command} --group id")
    assert parse_metric(result.out, "R2")[0] < 0 and "Holdout: groups" in result.err


def test_train_metrics_match_scikit_learn(run_cli, frame):
    frame = frame.assign(w=np.arange(200) % 3)
    frame[:150].to_csv("a.csv", index=False)
    (test := frame[150:]).to_csv("b.csv", index=False)
    common = "a.csv --test b.csv --weight w --ignore id --n-estimators 3 --out m.brisk"
    out = run_cli(f"train {common} --target expensive --ignore price").out
    model, weighted = load("m.brisk"), {"sample_weight": test.w}
    probabilities, labels = model.predict_proba(test)[:, 1], model.predict(test)
    prior = np.average(frame.expensive[:150] == "yes", weights=frame.w[:150])
    expected = [
        metrics.log_loss(test.expensive, p, **weighted) for p in (probabilities, [prior] * 50)
    ]
    assert parse_metric(out, "Log loss") == pytest.approx(expected, 1e-3)
    for name, score, predicted in (
        ("Accuracy", metrics.accuracy_score, labels),
        ("Balanced accuracy", metrics.balanced_accuracy_score, labels),
        ("ROC AUC", metrics.roc_auc_score, probabilities),
    ):
        assert parse_metric(out, name)[0] == pytest.approx(
            score(test.expensive, predicted, **weighted), 1e-3
        )
    out = run_cli(f"train {common} --target price --ignore expensive").out
    for name, score in (
        ("RMSE", metrics.root_mean_squared_error),
        ("MAE", metrics.mean_absolute_error),
        ("R2", metrics.r2_score),
    ):
        expected = score(test.price, load("m.brisk").predict(test), **weighted)
        assert parse_metric(out, name)[0] == pytest.approx(expected, 1e-3)


def test_train_warns_only_for_leaking_column(run_cli):
    err = run_cli("train houses.csv --target expensive --n-estimators 2 --out m.brisk").err
    assert re.findall(r"Column '(\w+)' alone explains", err) == ["price"]


@pytest.mark.parametrize(("n_rows", "n_positive"), [(30, 15), (1000, 8), (1000, 15), (1000, 300)])
def test_detect_target_leakage_handles_small_data_and_rare_classes(n_rows, n_positive):
    rng = np.random.default_rng(0)
    y = rng.permutation(n_rows) < n_positive
    leaks = {
        "score": y + rng.random(n_rows),
        "flag": 1 - y,
        "closed": pyarrow.array(np.arange(n_rows).astype("M8[s]"), mask=~y),
        "verdict": np.where(y | (rng.random(n_rows) < 0.03), "likely", "unlikely"),
    }
    non_leaks = {
        "id": np.arange(n_rows).astype(str),
        "hint": y + rng.normal(size=n_rows),
        "noise": rng.random(n_rows),
        "constant": np.ones(n_rows),
    }
    X = pyarrow.table(leaks | non_leaks)
    for task, target, expected in (
        ("classification", y, list(leaks)),
        ("regression", np.exp(9 * non_leaks["noise"]), ["noise"]),
    ):
        messages = detect_target_leakage(LabeledData(X, target), task)
        assert [message.split("'")[1] for message in messages] == expected


def test_predict_preserves_row_order_across_batches(run_cli, frame, model, monkeypatch):
    monkeypatch.setattr(csv_reader, "BATCH_BYTES", 512)
    other = frame[frame.columns[::-1]].rename(columns=str.upper)
    other.to_csv("new.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    actual = parse_csv(run_cli("predict m.brisk new.csv --keep id").out)
    assert list(actual.id) == list(frame.id)
    assert list(parse_csv(run_cli("predict m.brisk new.csv --keep CITY").out)) == [
        "CITY",
        "prediction",
    ]
    assert np.array_equal(actual.prediction, model.predict(frame))
    for name, reader in (("p.parquet", pd.read_parquet), ("p.tsv.gz", pd.read_table)):
        run_cli(f"predict m.brisk new.csv --keep id --out {name}")
        assert np.allclose(reader(name).prediction, actual.prediction)


def test_predict_applies_model_column_types(run_cli, frame, model):
    rows = frame[:30].assign(city="NA", zip="01234", area=np.nan)
    rows.assign(zip=1234).to_csv("new.csv", index=False)
    rows.assign(zip=1234).to_parquet("new.parquet")
    for name in ("new.csv", "new.parquet"):
        result = run_cli(f"predict m.brisk {name}")
        assert np.array_equal(parse_csv(result.out).prediction, model.predict(rows))
        assert result.err.endswith(f"Warning: {name} has no values in 'area'.\n")
        assert result.err.count("Warning") == result.err.count("'area'")
    rows.assign(city="Oz").to_csv("new.csv", index=False)
    assert (
        "30 value(s) that the model does not know, such as 'Oz'"
        in run_cli("predict m.brisk new.csv").err
    )


def test_predict_applies_stored_units_and_date_order(run_cli, frame):
    frame["area"] = frame.area.round().astype(int).astype(str) + "%"
    frame.to_csv("houses.csv", index=False, date_format="%d/%m/%Y")
    run_cli(f"{TRAIN} --out m.brisk")
    assert parse_metric(run_cli("evaluate m.brisk houses.csv").out, "R2")[0] > 0.5
    row = frame[:1].assign(area=0.81, sold=pd.Timestamp(2024, 12, 1))
    for area in ("81%", "0.81"):
        row.assign(area=area, sold="01/12/2024").to_csv("new.csv", index=False)
        result = run_cli("predict m.brisk new.csv")
        assert np.array_equal(parse_csv(result.out).prediction, load("m.brisk").predict(row))
        assert result.err == ""
    row.assign(area=81).to_csv("new.csv", index=False)
    assert "'81', but was in % in training" in run_cli("predict m.brisk new.csv", 1).err


def test_predict_keeps_empty_line_in_single_column_file(run_cli, frame):
    rows = lightgbm.Dataset(frame[["area"]], frame.price)
    lightgbm.train({"verbose": -1, "num_threads": 1}, rows, 1).save_model("booster.txt")
    Path("new.csv").write_text("area\n1\n\n3\n")
    assert len(parse_csv(run_cli("predict booster.txt new.csv").out)) == 3


def test_predict_keeps_blank_rows_and_skips_empty_lines(run_cli, frame, model, monkeypatch):
    monkeypatch.setattr(csv_reader, "BATCH_BYTES", 512)
    rows = frame[FEATURES].copy()
    rows.loc[[0, 90, 91, 199]] = None
    text = rows.to_csv(index=False, lineterminator="\n")
    for content in (text, "Title\n\n" + text.replace("\n", "\r\r\n"), text.replace("\n", "\n \n")):
        Path("new.csv").write_bytes(content.encode())
        result = run_cli("predict m.brisk new.csv")
        assert np.array_equal(parse_csv(result.out).prediction, model.predict(rows))
        assert "Predicted 4 blank row(s)" in result.err
    rows.to_excel("new.xlsx", index=False)  # A sheet ends at its last value.
    actual = parse_csv(run_cli("predict m.brisk new.xlsx").out)
    assert np.array_equal(actual.prediction, model.predict(rows)[:-1])


def test_predict_uses_column_order_for_model_without_names(run_cli, frame):
    X = frame[["area", "price"]].to_numpy()
    model = GradientBoostingClassifier(n_estimators=3).fit(X, X[:, 1] > 200)
    model.save("m.brisk")
    frame[["area", "id", "price"]].assign(y=X[:, 1] > 200).to_csv("new.csv", index=False)
    assert "takes 2 columns in order" in run_cli("predict m.brisk new.csv", 1).err
    actual = parse_csv(run_cli("predict m.brisk new.csv --keep id --ignore y").out)
    assert np.array_equal(actual.probability_True, model.predict_proba(X)[:, 1])
    assert (
        parse_metric(run_cli("evaluate m.brisk new.csv --target y --ignore id").out, "ROC AUC")[0]
        > 0.9
    )
    for first_row in ("1.5,2", "NA,2", ",2", "1,5;2,5"):  # As a header, it would be lost.
        Path("new.csv").write_text(f"{first_row}\n" * 3)
        separator = ";" if ";" in first_row else ","
        err = run_cli(f"predict m.brisk new.csv --separator {separator}", 1).err
        assert "needs a row of column names" in err


def test_predict_and_export_accept_lightgbm_model(run_cli, frame):
    frame = frame.rename(columns={"area": "floor area"})
    frame.to_csv("houses.csv", index=False)
    X = frame[["floor area", "zip"]].astype({"zip": "category"})
    booster = lightgbm.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1).fit(X, frame.price)
    booster.booster_.save_model("booster.txt")
    run_cli("export booster.txt --out m.brisk")
    for name in ("booster.txt", "m.brisk"):
        assert np.allclose(
            parse_csv(run_cli(f"predict {name} houses.csv").out).prediction, booster.predict(X)
        )
    assert re.search(r"zip +category of 2", run_cli("info booster.txt").out)


def test_export_onnx_matches_to_onnx(run_cli, model):
    run_cli("export m.brisk --out cli.onnx")
    model.to_onnx("expected.onnx")
    assert Path("cli.onnx").read_bytes() == Path("expected.onnx").read_bytes()


def test_predict_writes_interval_and_quantile_columns(run_cli, frame, model):
    model.set_params(intervals=True).fit(frame[FEATURES], frame.price).save("m.brisk")
    actual = parse_csv(run_cli("predict m.brisk houses.csv --interval 0.8").out)
    assert np.array_equal(actual[["lower", "upper"]], model.predict_interval(frame, 0.8))
    model.set_params(intervals=False, loss=losses.Quantile([0.1, 0.9]))
    model.fit(frame[FEATURES], frame.price).save("m.brisk")
    actual = parse_csv(run_cli("predict m.brisk houses.csv").out)
    assert np.array_equal(actual[["prediction_0.1", "prediction_0.9"]], model.predict(frame))


def test_explain_values_sum_to_prediction(run_cli, frame, model):
    out = run_cli("explain m.brisk houses.csv --out shap.csv").out
    values = pd.read_csv("shap.csv")
    assert np.allclose(values.sum(axis=1), model.predict(frame))
    assert out == run_cli("explain m.brisk houses.csv").out
    mean = float(re.search(r"^area +(\S+)", out, re.M)[1])
    assert mean == pytest.approx(values.shap_area.abs().mean(), 1e-3)
    last = run_cli("explain m.brisk houses.csv --row 200").out.split()[-1]
    assert float(last) == pytest.approx(model.predict(frame)[-1], 1e-3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nothing.csv --target price --out x", "nothing.csv does not exist"),
        ("train houses.csv --target prise --out x", "Is it 'price'?"),
        ("train houses.csv --target sold --out x", "holds dates"),
        ("train houses.csv --target id --out x", "differs in most rows"),
        ("train houses.csv --target city --task regression --out x", "a number is expected"),
        (f"{TRAIN} --out x --set num_leaves=4", "max_leaf_nodes"),
        (f"{TRAIN} --out x --max-depth 0", "max_depth"),
        (f"{TRAIN} --out x --holdout 0 --report y", "needs rows to evaluate on"),
        (f"{TRAIN} --out x --encoding klingon", "klingon"),
        (f"{TRAIN} --out x --report x", "would overwrite"),
        (f"{TRAIN} --out ./houses.csv", "would overwrite"),
        (f"{TRAIN} --out nowhere/x", "directory does not exist"),
        ("predict m.brisk houses.csv --out link.csv", "would overwrite"),
        ("predict m.brisk houses.csv --out m.brisk", "would overwrite"),
        ("predict m.brisk houses.csv --out x.xlsx", "not written"),
        ("predict m.brisk houses.csv --interval 0.9", "intervals=true"),
        ("predict m.brisk houses.csv --ignore area", "one that the model reads"),
        ("predict houses.csv m.brisk", "not a model file"),
        ("evaluate m.brisk houses.csv", "--target"),
        ("explain m.brisk houses.csv --row 201", "has 200 rows"),
        ("export m.brisk --out m.brisk", "would overwrite"),
        ("info absent.brisk", "absent.brisk: No such file"),
        ("train houses.csv", "Missing option '--target'"),
        ("frobnicate", "No such command"),
    ],
)
def test_error_is_one_line_and_modifies_no_file(model, capsys, command, message):
    Path("link.csv").hardlink_to("houses.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(shlex.split(command)) != 0
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("Error: ")
    assert message in last
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_predict_error_in_last_batch_preserves_existing_output(run_cli, frame, model, monkeypatch):
    monkeypatch.setattr(csv_reader, "BATCH_BYTES", 512)
    frame.assign(area=[*frame.area[:-1], "big"]).to_csv("houses.csv", index=False)
    Path("p.csv").write_text("old")
    assert "row 201: column 'area'" in run_cli("predict m.brisk houses.csv --out p.csv", 1).err
    assert Path("p.csv").read_text() == "old"
    assert len(list(Path().iterdir())) == 3


def test_predict_escapes_formulas_in_csv_but_not_parquet(run_cli, frame):
    labels = np.where(frame.expensive == "yes", "=1+1", "@A1")
    GradientBoostingClassifier(n_estimators=2).fit(frame[FEATURES], labels).save("m.brisk")
    cells = ["=SUM(A1)", "-2+3", "-2.5", "a=b"]
    frame[:4].assign(**{"+k": cells}).to_csv("new.csv", index=False)
    actual = parse_csv(run_cli("predict m.brisk new.csv --keep +k").out)
    assert list(actual["'+k"]) == ["'=SUM(A1)", "'-2+3", "-2.5", "a=b"]
    assert set(actual.prediction) <= {"'=1+1", "'@A1"}
    run_cli("predict m.brisk new.csv --keep +k --out p.parquet")
    assert list(pd.read_parquet("p.parquet")["+k"]) == cells


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.figures = set(), "", {}
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.figures[dict(attributes)["alt"]] = list(ElementTree.fromstring(svg).itertext())

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("target", ["price", "expensive"])
def test_report_has_all_figures_and_escapes_user_text(run_cli, frame, target):
    name, label = r'<script>"$\a_$ 面', "<b>$^$\x1b"
    frame = frame.assign(expensive=np.where(frame.price > 300, "top", frame.expensive)).replace(
        "yes", label
    )
    frame[["area", "city", target]].rename(columns={"area": name}).to_csv("a.csv", index=False)
    result = run_cli(f"train a.csv --target {target} --n-estimators 3 --out m --report r.html")
    assert "\x1b" not in result.err + run_cli("info m").out
    assert "Warning" not in result.err
    page = ReportParser("r.html")
    assert not page.tags & {"script", "b", "link", "a"}
    assert name in page.text
    assert name in page.figures["Importance"]
    assert "Validation" in page.figures["Learning curve"]
    assert ("Residuals" if target == "price" else "Reliability") in page.figures
    assert any(caption.startswith(name) for caption in page.figures)
    assert result.out.splitlines()[2].split()[-2] in page.text


@pytest.mark.subprocess
def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "briskboost.cli", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--target" in result.stdout
    assert "click" in result.stderr
    assert not re.search(r"\b(numpy|pyarrow|numba|sklearn|rich)\b", result.stderr)


@pytest.mark.subprocess
def test_closed_standard_output_reports_error():
    command = ["sh", "-c", '"$0" -m briskboost.cli --help >&-', sys.executable]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: standard output is closed")


@pytest.mark.subprocess
def test_process_exits_on_error_while_arrow_is_decoding(frame):
    Path("a.csv").write_text("x,y\n" + "1,2\n" * 99 + "3\n" + "1,2\n" * 12_000_000)
    command = [sys.executable, "-m", "briskboost.cli", "train", "a.csv", "--target=y", "--out=m"]
    command.append("--encoding=cp1252")  # Arrow decodes it ahead, in Python, on another thread.
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "row 101" in result.stderr


@pytest.mark.subprocess
def test_explain_prints_nanoseconds_without_importing_pandas(run_cli, frame):
    run_cli(f"{TRAIN} --out m")
    frame.assign(sold=frame.sold.dt.as_unit("ns") + pd.Timedelta(1, "ns")).to_parquet("a.parquet")
    command = [sys.executable, "-X", "importtime", "-m", "briskboost.cli", "explain", "m"]
    result = subprocess.run([*command, "a.parquet", "--row=1"], capture_output=True, text=True)
    assert "00:00:00.000000001" in result.stdout
    assert "sklearn.base" in result.stderr and "pandas.core" not in result.stderr


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("trained_on_dates", [True, False])
def test_predict_rejects_mismatch_of_serial_numbers_and_dates(
    run_cli, frame, capsys, suffix, trained_on_dates
):
    serial = frame.assign(sold=(frame.sold - pd.Timestamp(1899, 12, 30)).dt.days)
    old, new = (frame, serial) if trained_on_dates else (serial, frame)
    old.to_csv("houses.csv", index=False)
    run_cli(f"{TRAIN} --out m")
    getattr(new, f"to_{suffix}".replace("xlsx", "excel"))(f"new.{suffix}", index=False)
    assert main(["predict", "m", f"new.{suffix}"]) == 1
    out, err = capsys.readouterr()
    assert not out and re.search("'sold'.*(date|number)", err)
