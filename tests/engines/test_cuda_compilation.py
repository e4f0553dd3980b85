"""Every variant of every CUDA kernel compiles to sm_90 machine code, without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core import config


@pytest.mark.subprocess
@pytest.mark.skipif(not config.ENABLE_CUDASIM, reason="test_cuda.py compiles for this GPU")
def test_kernels_compile_for_sm_90():
    """The simulator replaces the compiler when Numba is imported, hence the new process."""
    pytest.importorskip("numba_cuda")
    command = sys.executable, "-m", "pytest", Path(__file__).with_name("cuda_compilation_cases.py")
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    # The timeout is for CUDA's compiler, which does not terminate on some inputs.
    subprocess.run(command, check=True, env=environment, timeout=600)
