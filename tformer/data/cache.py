"""The cache folder, and the fingerprints that name what is in it."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from tformer.data.files import write_atomically

_REMEMBERED_BYTES = 10_000_000


def cache_folder(name: str) -> Path:
    """A folder that may be deleted at any time. It holds users' text, so only they can open it."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tformer"
    root.mkdir(0o700, parents=True, exist_ok=True)
    if root.stat().st_mode & 0o077:
        root.chmod(0o700)
    (root / name).mkdir(exist_ok=True)
    return root / name


def fingerprint(*parts: object) -> str:
    """A hash of JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_fingerprint(path: Path) -> str:
    """A hash of the contents. A large file is read again only if it may have changed."""

    def digest() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    status = path.stat()
    # A file written just now could change again within one tick of the file system's clock.
    if status.st_size < _REMEMBERED_BYTES or time.time() - status.st_ctime < 2:
        return digest()
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return cached_json("digests", fingerprint(str(path.resolve()), stamp), digest)


def cached_json(name: str, key: str, compute: Callable[[], Any]) -> Any:
    """What `compute` returns, as JSON gives it back. It is called once for each key."""
    path = cache_folder(name) / f"{key}.json"
    if not path.exists():
        value = compute()
        with write_atomically(path) as file:
            json.dump(value, file)
    return json.loads(path.read_bytes())


def cached_files(name: str, key: str, build: Callable[[Path], dict]) -> tuple[Path, dict]:
    """A folder that `build` has filled, and the summary that it returned.

    The folder gets its name only when it is whole, and is built again if a file has changed size.
    """
    folder = cache_folder(name) / key
    index = folder / "index.json"
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not index.exists() or json.loads(index.read_bytes())["sizes"] != _sizes(folder):
            draft = folder.with_suffix(".draft")
            for remains in (folder, draft):
                shutil.rmtree(remains, ignore_errors=True)
            draft.mkdir()
            summary = build(draft)
            contents = {"summary": summary, "sizes": _sizes(draft)}
            with write_atomically(draft / index.name) as file:
                json.dump(contents, file)
            draft.rename(folder)
        return folder, json.loads(index.read_bytes())["summary"]


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.suffix != ".json"}
