"""Terminal output. Results go to standard output; status, progress and errors to standard error."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

TableRows = Sequence[Sequence[str]]
"""A table, whose first row is its header."""


def sanitize_line(text: object) -> str:
    """Escape unprintable characters, so that a file's text emits no newline or control code."""
    return "".join(
        c if c.isprintable() else " " if c.isspace() else repr(c)[1:-1] for c in str(text)
    )


def print_status(text: str) -> None:
    print(sanitize_line(text).rstrip(), file=sys.stderr)


def make_warning_printer() -> Callable[..., None]:
    """Return a `warnings.showwarning` that prints a message once, even if each batch repeats it."""
    printed = set()

    def print_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if str(message) not in printed:
            printed.add(str(message))
            print_status(f"Warning: {message}")

    return print_warning


def print_table(rows: TableRows, n_left_aligned: int = 1) -> None:
    """Print aligned columns. No cell is truncated or wrapped, so that `grep` finds it."""
    from rich.cells import cell_len

    cells = [[sanitize_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            padded.append(cell + padding if index < n_left_aligned else padding + cell)
        print("  ".join(padded).rstrip())
    sys.stdout.flush()


@contextmanager
def show_row_progress(label: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a row counter, shown on a terminal if `label` is not empty."""
    if not (label and sys.stderr.isatty()):
        yield lambda n_rows: None
        return
    from rich import console, progress

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn(label + " {task.completed:,} rows"),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task("", total=None)
        yield lambda n_rows: display.advance(task, n_rows)
