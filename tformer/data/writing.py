"""Writes files whole or not at all, and names the file when that fails."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tformer.errors import InputError, WriteError


@contextlib.contextmanager
def writing(name: object) -> Iterator[None]:
    """Turns an `OSError` in the block into a `WriteError` that names what was being written.

    The system's own error for a full disk names no file.
    """
    try:
        yield
    except (WriteError, BrokenPipeError):
        raise
    except OSError as error:
        raise WriteError(f"cannot write {name}: {error.strerror or error}") from error


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file that takes the place of `path` only once it is complete and on the disk."""
    path = path.expanduser().resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    with writing(path):
        try:
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                if path.exists():
                    shutil.copymode(path, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def check_replaceable(path: Any, mark: str) -> None:
    """Refuses to replace a local or remote file that tformer did not write.

    `mark` is a regular expression that is found in every such file of tformer's.
    """
    contents = path.read_bytes() if path.is_file() else b""
    if contents and not re.search(mark.encode(), contents):
        raise InputError(f"{path} exists, and tformer did not write it: choose another --output")
