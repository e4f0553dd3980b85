"""`help()` and editors show the parameters of the public classes and functions."""

import inspect
import re

import pytest

import briskboost

ESTIMATORS = [name for name in briskboost.__all__ if "Boosting" in name]


def assert_documents_parameters(function, docstring):
    for name in inspect.signature(function).parameters.keys() - {"self"}:
        assert re.search(rf"^\s*(\*\*{name}$|{name} : )", docstring, re.MULTILINE), (function, name)


@pytest.mark.parametrize("name", [*ESTIMATORS, "load", "from_model"])
def test_docstring_lists_every_parameter(name):
    function = getattr(briskboost, name)
    assert_documents_parameters(function, function.__doc__)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_public_method_docstrings_list_every_parameter(name):
    for method_name, method in inspect.getmembers(getattr(briskboost, name), inspect.isfunction):
        if method.__module__.startswith("briskboost") and not method_name.startswith("_"):
            assert_documents_parameters(method, method.__doc__)


@pytest.mark.parametrize(
    ("call", "expected"), [("(max_leaf", "max_leaf_nodes="), ("().fit(X_v", "X_val=")]
)
@pytest.mark.parametrize("task", ["Regressor", "Classifier", "Ranker", "Survival"])
def test_jedi_completes_parameters(task, call, expected):
    jedi = pytest.importorskip("jedi")
    source = f"import briskboost\nbriskboost.GradientBoosting{task}{call}"
    script = jedi.Script(source, environment=jedi.InterpreterEnvironment())
    assert expected in [completion.name for completion in script.complete()]
