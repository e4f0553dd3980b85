"""The process entry point: prints warnings and errors, and sets the exit status."""

import atexit
import contextlib
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Callable, Sequence

import click

from briskboost.cli import terminal
from briskboost.cli.commands import briskboost


def main(arguments: Sequence[str], setup: Callable[[], None] | None = None) -> int:
    """Run a command, and return its exit status. `setup` is called first, except for --help."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = terminal.make_warning_printer()
            argv = list(arguments) or ["--help"]
            with briskboost.make_context("briskboost", argv, obj=setup) as context:
                briskboost.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.ClickException as error:
        terminal.print_status(f"Error: {error.format_message()}")
        return error.exit_code
    except KeyboardInterrupt:
        terminal.print_status("Interrupted.")
        return 130
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("BRISKBOOST_TRACEBACK"):
            raise
        terminal.print_status(f"Error: {_format_error(error)}")
        return 1
    return 0


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    is_expected = isinstance(error, ValueError | TypeError | OSError | ImportError)
    return str(error) if is_expected else f"{type(error).__name__}: {error}"


class _PandasImportBlocker:
    """A `sys.meta_path` finder that makes `import pandas` fail."""

    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def _import_libraries() -> None:
    """Import the heavy dependencies, which takes most of a small job's time."""
    gc.disable()  # Imports allocate many objects, and none is garbage.
    sys.meta_path.insert(0, _PandasImportBlocker)
    # Unless its first attempt fails, Arrow imports pandas to check whether a list is a Series.
    importlib.import_module("pyarrow").array([])
    importlib.import_module("briskboost.estimators.conversion")
    sys.meta_path.remove(_PandasImportBlocker)
    gc.freeze()
    gc.enable()


def run() -> None:
    """Run the command in `sys.argv`. The process exits with its status."""
    if sys.stdout is None:
        sys.exit("Error: standard output is closed. To discard it, send it to the null device.")
    # Raise KeyboardInterrupt on SIGTERM, so that temporary files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = 1

    @atexit.register  # Before the libraries register theirs, so that it is the last to run.
    def exit_immediately() -> None:
        """Skip interpreter shutdown: it is slow, and hangs while Arrow is decoding ahead."""
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)

    status = main(sys.argv[1:], setup=_import_libraries)
