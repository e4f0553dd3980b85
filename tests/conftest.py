import os
import shutil

import joblib
import pytest

if not shutil.which("nvidia-smi"):
    os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")


@pytest.fixture
def many_cores(monkeypatch):
    """Let `n_jobs` exceed this machine's cores."""
    monkeypatch.setattr(joblib, "cpu_count", lambda: 16)
