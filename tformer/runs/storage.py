"""The difference between a run folder on a disk and one in object storage, such as gs://."""

import os
from pathlib import Path
from typing import TypeAlias

from etils import epath
from etils.epath import backend

from tformer.data.writing import write_atomically, writing
from tformer.errors import ConfigError

StoragePath: TypeAlias = Path | epath.Path  # A path on a disk, or in object storage.


def storage_path(name: str | os.PathLike) -> StoragePath:
    """The absolute local path, or the gs:// address, that `name` means."""
    scheme, is_url, rest = (text := os.fspath(name)).partition("://")
    if is_url and (scheme != "gs" or not rest.strip("/")):
        raise ConfigError(f"a run folder is a local path or gs://BUCKET/PATH, not {text}")
    if not is_url:
        return Path(text).expanduser().resolve()
    # fsspec keeps each listing for good, and so would miss what other processes have written since.
    backend.fsspec_backend.fs(text).invalidate_cache()
    return epath.Path(text)


def write_whole(path: StoragePath, text: str) -> None:
    """Writes a file atomically: a reader sees the old contents or the new.

    In object storage, every write is atomic already.
    """
    if not isinstance(path, Path):
        with writing(path):
            path.write_bytes(text.encode())
        return
    with write_atomically(path) as file:
        file.write(text)
