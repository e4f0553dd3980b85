"""Write a file atomically."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception."""
    path = path.resolve()  # Write through a symbolic link instead of replacing it.
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        # Grant other users no more permissions than the file being replaced does.
        temporary_path.touch(
            path.stat().st_mode | 0o200 if path.exists() else 0o666, exist_ok=False
        )
        yield temporary_path
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, buffers: list[Any]) -> None:
    """Write `buffers` to `path`. After any failure, `path` is either complete or unchanged."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(buffers)
        file.flush()
        os.fsync(file.fileno())
