"""The error for a missing extra has an install command that works without a source checkout."""

import shlex
import sys

import pytest

from briskboost import plot
from tests.support.tables import make_model, make_table


@pytest.mark.parametrize(("module", "extra"), [("matplotlib.pyplot", "plot"), ("onnx", "onnx")])
def test_import_extra_error_ends_with_install_command(module, extra, monkeypatch, tmp_path):
    model = make_model(n_estimators=1).fit(*make_table(n_rows=50))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"needs {module}") as exc_info:
        plot.importance(model) if extra == "plot" else model.to_onnx(tmp_path / "m.onnx")
    command = shlex.split(str(exc_info.value).partition("Run: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", f"briskboost[{extra}]"]
