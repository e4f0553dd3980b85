"""Import optional dependencies."""

import importlib
import shlex
import sys
from typing import Any


def get_install_command(extra: str) -> str:
    """Return the command that installs `extra`.

    This interpreter's pip finds briskboost installed, from any source, and adds only the extra.
    """
    return shlex.join([sys.executable, "-m", "pip", "install", f"briskboost[{extra}]"])


def import_extra(module: str, extra: str) -> Any:
    """Import `module`. If it is missing, the error has the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}. Run: {get_install_command(extra)}", name=error.name
        ) from error
