"""Custom losses, traced or not, give the same models as the equivalent built-in losses."""

import math
import pickle
import sys
import types

import numba
import numpy as np
import pytest
from scipy import special

from briskboost import load, losses
from briskboost.jit.decorators import jitable
from briskboost.losses import Custom, autodiff
from tests.support.tables import get_leaf_values_and_masks, make_model, make_table, train_ensemble


def huber_formula(y, raw):
    if abs(y - raw) <= 0.5:
        return (y - raw) ** 2 / 2
    return 0.5 * (abs(y - raw) - 0.25)


@numba.njit
def softplus(x):
    return math.log1p(math.exp(x))


def untraceable_formula(y, raw):
    """Half the squared error, with a data-dependent loop that prevents tracing."""
    total = (y - raw) ** 2 / 2
    while total > 1e30:
        total /= 2
    return total


@pytest.mark.parametrize(
    "formula",
    [
        huber_formula,
        lambda y, raw: softplus(raw) - y * raw + math.lgamma(y + 9),
        lambda y, raw: (
            np.log(np.cosh(y - raw)) + np.sinh(raw) / (2 + np.sin(raw) * np.cos(y * raw))
        ),
        lambda y, raw: np.where((y > 0) & (raw > y), 3, 1) * np.abs(y - raw) ** 1.5,
        lambda y, raw: max(0, 1 - y * raw) ** 2 + min(raw, y) + np.clip(raw, -1, 1) ** 3,
        lambda y, raw: np.logaddexp(raw, y) * special.expit(raw) + 2**raw + (raw + 9) ** -2,
        lambda y, raw: math.sqrt(1 + raw * raw) + math.atan(raw) * special.erf(raw) + np.tanh(-raw),
        lambda y, raw: np.log2(9 + raw) * np.log10(9 - raw) + np.expm1(np.minimum(raw, np.sign(y))),
    ],
)
def test_traced_derivatives_match_finite_differences(formula):
    (value,) = autodiff.trace(formula)
    traced = autodiff.compile_source(
        autodiff.generate_source([value, value.derivative, value.derivative.derivative])
    )
    for y, raw in np.random.default_rng(0).standard_normal((30, 2)):
        below, center, above = (formula(y, raw + shift) for shift in (-1e-4, 0, 1e-4))
        expected = center, (above - below) / 2e-4, (above + below - 2 * center) / 1e-8
        assert traced(y, raw, 0.0) == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_trace_gives_correct_log_loss_gradient_at_zero():
    (value,) = autodiff.trace(lambda y, r: np.maximum(r, 0) - y * r + np.log1p(np.exp(-abs(r))))
    assert autodiff.compile_source(autodiff.generate_source([value.derivative]))(
        1.0, 0.0, 0.0
    ) == pytest.approx(-0.5)


@pytest.mark.parametrize(
    ("task", "name", "loss", "is_traced"),
    [
        ("regression", "squared_error", Custom(lambda y, raw: 1e-9 * (y - raw) ** 2), True),
        ("regression", "squared_error", Custom(None, lambda y, r: (r - y, np.ones_like(y))), True),
        ("regression", "gamma", Custom(lambda y, raw: y * math.exp(-raw) + raw, link="log"), True),
        ("binary", "log_loss", Custom(lambda y, raw: softplus(raw) - y * raw), True),
        ("regression", "squared_error", Custom(untraceable_formula), False),
        ("regression", "squared_error", Custom(lambda y, r: float(f"{(y - r) ** 2}")), False),
        ("binary", "log_loss", Custom(lambda y, r: -special.log_expit((2 * y - 1) * r)), False),
    ],
)
def test_custom_matches_built_in_loss(task, name, loss, is_traced):
    X, y = make_table(task, 400)
    y = np.exp(y / 4) if task == "regression" else y
    actual, expected = (
        make_model(task, loss=candidate, n_estimators=5).fit(X, y) for candidate in (loss, name)
    )
    method = "predict" if task == "regression" else "predict_proba"
    np.testing.assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X), atol=1e-4)
    assert isinstance(loss.adapted_to(y, None, None), losses.PointwiseLoss) == is_traced


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_custom_with_zero_hessian_has_optimal_leaves(unit):
    X, y = make_table()
    y *= unit
    model = train_ensemble(X, y, Custom(lambda y, raw: abs(y - raw)), max_depth=2)
    for value, rows in [(0, slice(None)), *get_leaf_values_and_masks(model, X)]:
        min_loss = np.abs(y[rows] - np.median(y[rows])).mean()
        assert np.abs(y[rows] - model.baseline_prediction - value).mean() == pytest.approx(
            min_loss, rel=1e-4
        )
    fitted = make_model(loss=Custom(lambda y, raw: abs(y - raw)), n_estimators=50).fit(X, y)
    assert fitted.train_score_[-1] < 0.3 * unit


def test_custom_model_predicts_without_formula_module(tmp_path, monkeypatch):
    module = types.ModuleType("users_losses")
    exec("import math\ndef gamma(y, raw): return y * math.exp(-raw) + raw", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    X, y = make_table()
    model = make_model(loss=Custom(module.gamma, link="log"), n_estimators=3).fit(X, np.exp(y))
    model.save(tmp_path / "model")
    pickled = pickle.dumps(model)
    monkeypatch.delitem(sys.modules, module.__name__)
    for restored in (load(tmp_path / "model"), pickle.loads(pickled)):
        assert np.array_equal(restored.predict(X), model.predict(X))
        with pytest.raises(ValueError, match="set loss again"):
            restored.fit(X, np.exp(y))


def test_custom_lambda_can_refit_after_pickling():
    X, y = make_table()
    model = make_model(loss=Custom(lambda y, raw: abs(y - raw)), n_estimators=3)
    restored = pickle.loads(pickle.dumps(model.fit(X, y)))
    assert np.array_equal(restored.fit(X, y).predict(X), model.predict(X))


def test_evaluate_does_not_share_code_between_same_named_losses():
    def make_constant_loss(shift):
        class ConstantLoss(losses.SquaredError):
            value = staticmethod(jitable(lambda y, raw, _: shift))

        return ConstantLoss()

    assert [make_constant_loss(shift).evaluate(np.zeros(1), 0.0)[0, 0] for shift in (1.0, 2.0)] == [
        1,
        2,
    ]


def test_custom_rejects_invalid_arguments_and_formulas():
    X, y = make_table()
    for loss, error, message in [
        (Custom(None, lambda y, raw: (raw - y, 1.0)), ValueError, "no formula for early stopping"),
        (Custom(lambda y, raw: np.exp(raw) + raw), ValueError, "No constant"),
        (
            Custom(lambda y, raw: special.log1p(y) + untraceable_formula(y, raw)),
            ValueError,
            "finite loss and gradient, but y has -2",
        ),
        (Custom(lambda y, raw: (np.sqrt(y) - raw) ** 2), ValueError, "but y has -"),
        (Custom(lambda y, raw: y.nonsense), AttributeError, "nonsense"),
    ]:
        with pytest.raises(error, match=message):
            make_model(loss=loss).fit(X, y)
    with pytest.raises(TypeError, match="formula"):
        Custom()
    with pytest.raises(ValueError, match="link"):
        Custom(huber_formula, link="probit")


def test_custom_unvectorizable_formula_prints_nothing(capfd):
    X, y = make_table(n_rows=100)
    train_ensemble(X, y, Custom(lambda y, raw: (y - raw) ** 2 + 0.125 * math.erf(raw)))
    assert capfd.readouterr() == ("", "")
