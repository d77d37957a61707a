"""Writes a file so that a crash leaves either the old one or the whole new one."""

from __future__ import annotations

import contextlib
import functools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tensoryard._base import _errors


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file beside `path`, and renames it to `path` if the block succeeds.

    The file keeps the mode of the one that it replaces, and otherwise gets mode 0600.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise _errors.InvalidArgumentError(f"{path}: it exists, and is not a regular file")
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
