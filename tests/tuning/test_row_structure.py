"""Validation follows the rows' structure: copies, counts, subjects, blocks and time order."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.signal import lfilter
from scipy.special import expit
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import KFold

from briskboost import Batches, load
from briskboost.cli.main import main
from briskboost.estimators.base import split_table
from briskboost.estimators.validation import FitArguments
from tests.support.tables import assert_same_model, make_model


def make_independent_rows(row_count, seed=0, intercept=0.0):
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(row_count, 6))
    return X, 1 * (generator.random(row_count) < expit(intercept + X[:, 0] - X[:, 1]))


def make_subjects(subject_count, rows_per_subject, seed=0):
    """Each subject has three attributes and a random effect, which new subjects do not share."""
    generator = np.random.default_rng(seed)
    ids = np.arange(subject_count).repeat(rows_per_subject)
    attributes = generator.normal(size=(subject_count, 3))
    X = np.column_stack([attributes[ids], generator.normal(size=(len(ids), 2))])
    effects = 0.5 * attributes[:, 0] + generator.normal(size=subject_count)
    return X, effects[ids] + 0.5 * X[:, 3] + 0.3 * generator.normal(size=len(ids)), ids


def make_series(row_count=1500, seed=0):
    """The noise is autocorrelated, so neighbors predict it and nothing else does."""
    generator = np.random.default_rng(seed)
    slow = lfilter([0.2], [1, -0.98], generator.normal(size=(3, row_count)))
    dates = pd.date_range("2020-01-01", periods=row_count, freq="D")
    X = pd.DataFrame(
        {"date": dates, "a": slow[0], "b": slow[1], "x": generator.normal(size=row_count)}
    )
    return X, X["x"].to_numpy() + slow[2] + 2 * (dates.day_of_week > 4)


def compute_holdout_indices(X, y, task="regression", weights=None, **parameters):
    """Return the holdout method, and the training and the validation rows' indices."""
    validation, parts = split_table(
        make_model(task, **parameters), FitArguments(X, y, weights), 0.2
    )
    return validation.method, parts[0][0], parts[1][0]


def make_copy_indices(y, pattern):
    rows, generator = np.arange(len(y)), np.random.default_rng(1)
    if pattern == "adjacent":
        return rows.repeat(2)
    if pattern == "concatenated":
        return np.tile(rows, 3)
    if pattern == "bootstrap":
        return generator.choice(rows, 2 * len(rows))
    return generator.permutation(np.append(rows, generator.choice(rows[y == 1], len(rows))))


@pytest.mark.parametrize("pattern", ["adjacent", "concatenated", "bootstrap", "oversampled"])
@pytest.mark.parametrize("decimals", [8, 1])
def test_holdout_does_not_split_copies(pattern, decimals):
    X, y = make_independent_rows(600, intercept=-3)
    rows = make_copy_indices(y, pattern)
    method, training, validation = compute_holdout_indices(
        X.round(decimals)[rows], y[rows], "binary"
    )
    assert method == "copies"
    assert not set(rows[training]) & set(rows[validation])


def test_fit_on_copies_matches_fit_on_distinct_rows():
    X, y = make_independent_rows(800)
    X_test, y_test = make_independent_rows(4000, seed=1)
    models = [make_model("binary").fit(X.repeat(n, axis=0), y.repeat(n)) for n in (1, 3)]
    expected, actual = (log_loss(y_test, model.predict_proba(X_test)) for model in models)
    assert actual < 1.03 * expected


@pytest.mark.parametrize("is_noisy", [False, True])
@pytest.mark.parametrize("column_count", [2, 5, 7])
def test_random_collisions_are_not_copies(column_count, is_noisy):
    generator = np.random.default_rng(0)
    X = generator.integers(3, size=(3000, column_count))
    y = (X.sum(axis=1) + is_noisy * generator.integers(3, size=3000)) > column_count
    assert compute_holdout_indices(X, y, "binary")[0] == "random"


@pytest.mark.parametrize("sort_key", ["none", "target", "category", "grid"])
@pytest.mark.parametrize("task", ["regression", "binary"])
def test_independent_rows_are_split_at_random(task, sort_key):
    X, labels = make_independent_rows(2000)
    X[:, :2] = (2 * X[:, :2]).round()
    y = labels if task == "binary" else X[:, 0] + X[:, 1] + X[:, 2]
    keys = {"none": [X[:, 5]], "target": [y], "category": [X[:, 0]], "grid": [X[:, 1], X[:, 0]]}
    order = np.lexsort(keys[sort_key])
    assert compute_holdout_indices(X[order], y[order], task)[0] == "random"


@pytest.mark.parametrize(
    ("subject_count", "rows_per_subject", "is_shuffled"),
    [(300, 4, False), (300, 4, True), (40, 40, False), (40, 40, True), (30, 100, False)],
)
def test_holdout_does_not_split_subjects(subject_count, rows_per_subject, is_shuffled):
    X, y, ids = make_subjects(subject_count, rows_per_subject)
    order = np.random.default_rng(0).permutation(len(y)) if is_shuffled else np.arange(len(y))
    method, training, validation = compute_holdout_indices(X[order], y[order])
    assert method == ("subjects" if is_shuffled else "blocks")
    assert not set(ids[order][training]) & set(ids[order][validation])


def test_shuffled_subjects_are_detected_from_coarse_attributes():
    X, y, ids = make_subjects(300, 5)
    X = np.column_stack(
        [(8 * X[:, :3]).round(), np.random.default_rng(0).integers(20, size=300)[ids]]
    )
    order = np.random.default_rng(0).permutation(len(y))
    assert compute_holdout_indices(X[order], y[order])[0] == "subjects"


def test_id_column_does_not_leak_a_target_that_a_join_repeats():
    X, y, ids = make_subjects(400, 4)
    order = np.random.default_rng(0).permutation(len(y))
    table = pd.DataFrame(X).add_prefix("x").assign(customer=ids.astype(str)).iloc[order]
    model = make_model(n_estimators=30).fit(table, y[::4][ids][order])
    assert model.feature_importances_[-1] == 0


def test_structure_does_not_depend_on_the_container():
    X, y, _ = make_subjects(100, 3)
    X, y = np.tile(X * (X > -0.5), (2, 1)), np.tile(y, 2)
    expected = make_model(effort="fast").fit(X, y)
    assert expected.plan_.validation.method != "random"
    for table in (scipy.sparse.csr_array(X), Batches(np.array_split(X, 3))):
        assert_same_model(make_model(effort="fast").fit(table, y), expected)


@pytest.mark.parametrize("order", ["ascending", "descending", "by_id", "approximate", "named"])
def test_latest_rows_are_held_out(order):
    X, y = make_series()
    generator, rows = np.random.default_rng(0), np.arange(len(y))
    rows = {
        "ascending": rows,
        "descending": rows[::-1],
        "by_id": np.argsort(rows % 200, kind="stable"),
        "approximate": np.argsort(rows + 20 * generator.normal(size=len(y))),
        "named": generator.permutation(rows),
    }[order]
    time_column = "date" if order == "named" else None
    method, training, validation = compute_holdout_indices(
        X.iloc[rows], y[rows], time_column=time_column
    )
    assert method == "time"
    assert rows[training].max() + 1 == rows[validation].min() == 1200


def test_time_order_is_not_assumed_when_shuffled_or_disabled():
    X, y = make_series()
    rows = np.random.default_rng(0).permutation(len(y))
    assert compute_holdout_indices(X.iloc[rows], y[rows])[0] == "random"
    assert compute_holdout_indices(X, y, time_column=False)[0] == "random"
    assert compute_holdout_indices(X.drop(columns="date"), y)[0] == "blocks"


def test_default_fit_forecasts_better_than_with_a_random_holdout():
    errors = {None: [], False: []}
    for seed in range(3):
        X, y = make_series(2000, seed)
        for time_column, seed_errors in errors.items():
            model = make_model(time_column=time_column).fit(X[:1500], y[:1500])
            seed_errors.append(root_mean_squared_error(y[1500:], model.predict(X[1500:])))
    assert np.mean(errors[None]) < 0.95 * np.mean(errors[False])


def test_validation_keeps_the_instant_for_a_mean_shift(tmp_path):
    X, y = make_series()
    y = y + 20 * (np.arange(1500) > 600)
    model = make_model(effort="fast").fit(X[:1300], y[:1300])
    assert all("instant" in member.date_parts for member in model.plan_.members)
    assert root_mean_squared_error(y[1300:], model.predict(X[1300:])) < 3
    model.save(tmp_path / "model")
    assert load(tmp_path / "model").plan_ == model.plan_
    assert "'date'" in model.plan_.validation.evidence


@pytest.mark.parametrize("change_row", [900, 1250])
@pytest.mark.parametrize("time_type", ["date", "number"])
def test_regime_change_within_the_validation_period_is_learned(change_row, time_type):
    X, _ = make_series(1700)
    is_late = np.arange(1700) > change_row
    y = np.where(is_late, 5 - X["x"], X["x"]) + 0.3 * np.random.default_rng(1).normal(size=1700)
    X = X[["date", "x"]] if time_type == "date" else X[["x"]].assign(date=np.arange(1700) / 7)
    model = make_model(time_column="date").fit(X[:1400], y[:1400])
    assert root_mean_squared_error(y[1400:], model.predict(X[1400:])) < 1


def test_integer_periods_of_a_panel_are_time():
    generator = np.random.default_rng(0)
    store, week = np.indices((30, 60)).reshape(2, -1)
    y = generator.normal(size=30)[store] + np.sin(week / 3) + 0.3 * generator.normal(size=1800)
    method, training, validation = compute_holdout_indices(
        pd.DataFrame({"store": store, "week": week}), y
    )
    assert method == "time" and week[training].max() < week[validation].min()


def test_function_of_a_sorted_column_is_split_at_random():
    x = np.linspace(0, 30, 1000)
    assert compute_holdout_indices(x[:, None], np.sin(3 * x))[0] == "random"


def test_recurring_products_with_attributes_are_split_at_random():
    X, y, ids = make_subjects(100, 15)
    table = pd.DataFrame(X).add_prefix("x").assign(product=ids.astype(str))
    assert compute_holdout_indices(table, y)[0] == "random"


def test_large_subjects_with_a_constant_target_are_detected():
    X, y, ids = make_subjects(40, 80)
    order = np.random.default_rng(0).permutation(len(y))
    assert compute_holdout_indices(X[order], (y[::80] > 0)[ids][order], "binary")[0] == "subjects"


def test_counts_in_batches_calibrate_intervals_by_observation():
    generator = np.random.default_rng(0)
    cell, y = np.tile(np.indices((10, 15)).reshape(2, -1), 2)
    counts = generator.poisson(1 + 300 * np.exp(-((y - 3 - cell) ** 2) / 4))
    model = make_model(intervals=True, effort="fast").fit(cell[:, None], y, counts)
    lower, upper = model.predict_interval(cell[:, None], coverage=0.8).T
    assert model.plan_.validation.method == "counts"
    assert np.average((lower <= y) & (y <= upper), weights=counts) == pytest.approx(0.8, abs=0.1)


def test_cv_and_groups_override_the_detected_structure():
    X, y = make_series(300)
    by_cv = make_model(effort="fast", cv=KFold(3), time_column="date").fit(X, y)
    by_groups = make_model(effort="fast").fit(X, y, groups=np.arange(300) % 7)
    assert [model.plan_.validation.method for model in (by_cv, by_groups)] == ["cv", "groups"]
    assert by_cv.plan_.members[0].date_parts is by_groups.plan_.members[0].date_parts is None


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"time_column": "when"}, "not a column"),
        ({"time_column": "label"}, "holds categories"),
        ({"time_column": "constant"}, "two distinct values"),
        ({"time_column": True}, "not True"),
        ({"time_column": "date", "n_estimators": 5}, "would be ignored"),
    ],
)
def test_invalid_time_column_raises(parameters, message):
    X, y = make_series(100)
    with pytest.raises((TypeError, ValueError), match=message):
        make_model(**parameters).fit(X.assign(label="a", constant=1), y)


@pytest.mark.parametrize("has_dates", [False, True])
def test_intervals_cover_later_rows(has_dates):
    coverages = []
    for seed in range(3):
        X, y = make_series(2400, seed)
        X = X if has_dates else X.drop(columns="date")
        model = make_model(intervals=True, n_estimators=100).fit(X[:1800], y[:1800])
        lower, upper = model.predict_interval(X[1800:]).T
        coverages.append(np.mean((lower <= y[1800:]) & (y[1800:] <= upper)))
    assert np.mean(coverages) > 0.83


@pytest.mark.parametrize("cell_count", [6, 100])
def test_count_weights_match_the_raw_rows(cell_count):
    generator = np.random.default_rng(0)
    probabilities = generator.dirichlet([2, 2, 2], cell_count)
    counts = generator.multinomial(500, probabilities)
    X = pd.DataFrame({"cell": np.arange(cell_count).astype(str).repeat(3)})
    model = make_model("multiclass").fit(X, np.tile([0, 1, 2], cell_count), counts.ravel())
    assert model.plan_.validation.method == "counts"
    assert np.abs(model.predict_proba(X[::3]) - probabilities).mean() < 0.025


def test_integer_importance_weights_are_not_counts():
    X, y = make_independent_rows(1000)
    weights = np.random.default_rng(0).integers(1, 1000, 1000)
    assert compute_holdout_indices(X, y, "binary", weights)[0] == "random"
    assert compute_holdout_indices(X[:, :3].round(), y, "binary", weights)[0] == "random"


@pytest.mark.parametrize("row_count", [3, 5, 8, 14, 30])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_tiny_table_is_not_fitted_as_a_constant(row_count, is_weighted):
    x = np.arange(float(row_count))
    weights = np.linspace(1, 2, row_count) if is_weighted else None
    assert make_model().fit(x[:, None], x, weights).score(x[:, None], x) > 0.5
    labels = x >= row_count / 2
    assert make_model("binary").fit(x[:, None], labels, weights).score(x[:, None], labels) > 0.85


def run_train_command(tmp_path, capsys, table, *options):
    table.to_csv(tmp_path / "data.csv", index=False)
    paths = [str(tmp_path / "data.csv"), "--out", str(tmp_path / "model.brisk")]
    assert main(["train", *paths, "--target", "y", "--n-estimators", "50", *options]) == 0
    output = capsys.readouterr()
    return output.out + output.err


def test_command_metrics_are_not_inflated_by_copies(tmp_path, capsys):
    X, _ = make_independent_rows(300)
    table = pd.DataFrame(X).add_prefix("x").assign(y=["a", "b"] * 150)
    output = run_train_command(
        tmp_path, capsys, pd.concat([table.sample(frac=1, random_state=0)] * 3)
    )
    accuracy = next(line for line in output.splitlines() if line.startswith("Accuracy"))
    assert "copies" in output and float(accuracy.split()[1]) < 0.7


def test_command_holds_out_by_time_and_by_group(tmp_path, capsys):
    X, y = make_series(300)
    table = X.assign(y=y, site=np.arange(300) % 2).sample(frac=1, random_state=0)
    assert "time_column is 'date'" in run_train_command(tmp_path, capsys, table, "--time", "date")
    assert "On 150 held-out rows" in run_train_command(tmp_path, capsys, table, "--group", "site")
