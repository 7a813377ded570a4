"""The cache folder, and the fingerprints that name what is in it."""

import ast
import contextlib
import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tformer
from tformer.config.sources import syntax_tree
from tformer.data.locks import locked
from tformer.data.writing import write_atomically, writing
from tformer.errors import WriteError

_REMEMBERED_BYTES = 10_000_000  # The fingerprint of a file of this size or more is cached.
_INDEX = "index.json"
_PACKAGE = Path(tformer.__file__).parent
# The parts of tformer that no number of a run depends on.
_BYSTANDERS = ("__init__", "cli", "experiments", "explain", "planning", "reports", "runs", "sweeps")


class CachedFiles(NamedTuple):
    """A folder in the cache, what its builder returned, and a hash of its files."""

    folder: Path
    summary: dict
    digest: str


@contextlib.contextmanager
def caching() -> Iterator[None]:
    """Wraps a write to the cache, so that its error says how to move the cache."""
    try:
        yield
    except WriteError as error:
        advice = ". That is tformer's cache, which XDG_CACHE_HOME=FOLDER puts elsewhere"
        raise WriteError(str(error).removesuffix(advice) + advice) from error


def cache_folder(name: str) -> Path:
    """The cache's subfolder `name`, which may be deleted at any time.

    The cache holds the user's text, so only they can open it.
    """
    with caching(), writing(root := _root()):
        root.mkdir(0o700, parents=True, exist_ok=True)
        if root.stat().st_mode & 0o077:
            root.chmod(0o700)
        (root / name).mkdir(exist_ok=True)
    return root / name


def _root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tformer"


def fingerprint(*parts: object) -> str:
    """A hash of JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_fingerprint(path: Path) -> str:
    """A hash of a file's contents. A large file is read again only if it may have changed."""

    def digest() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    status = path.stat()
    # A file written just now could change again within one tick of the file system's clock.
    if status.st_size < _REMEMBERED_BYTES or time.time() - status.st_ctime < 2:
        return digest()
    stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _remembered("digests", fingerprint(str(path.resolve()), stamp), digest)


def package_digests() -> dict[str, str]:
    """A hash of the syntax of each file of tformer that computes, by its path in the package.

    A file that was saved after `import tformer` may differ from the code that runs, so it gets a
    hash that no other process has.
    """
    digests = {}
    for path in sorted(_PACKAGE.rglob("*.py")):
        name = path.relative_to(_PACKAGE).as_posix()
        # An editor's locks and backups have names that cannot be imported.
        if path.stem.isidentifier() and not name.startswith(_BYSTANDERS):
            is_later = path.stat().st_ctime_ns > tformer._IMPORTED_NS
            digest = _syntax_digest(path.read_text("utf-8"))
            digests[name] = fingerprint(digest, tformer._IMPORTED_NS)[:12] if is_later else digest
    return digests


@functools.cache
def _syntax_digest(source: str) -> str:
    def digest() -> str:
        return fingerprint(ast.unparse(syntax_tree(source)))[:12]

    return _remembered("syntax", fingerprint(source), digest)


@functools.cache
def _data_code() -> str:
    """A hash of the code that reads and tokenizes text. It is part of each cache entry's name."""
    return fingerprint([x for name, x in package_digests().items() if name.startswith("data/")])


def cached_json(name: str, key: str, compute: Callable[[], Any]) -> Any:
    """The result of `compute()` after a round trip through JSON, computed once for each key.

    Where the cache cannot be written, it is computed each time.
    """
    return _remembered(name, fingerprint(key, _data_code()), compute)


def _remembered(name: str, key: str, compute: Callable[[], Any]) -> Any:
    if (value := _read_entry(path := _root() / name / f"{key}.checked.json")) is None:
        value = json.loads(json.dumps(compute()))
        with contextlib.suppress(WriteError):
            cache_folder(name)
            _write_entry(path, value)
    return value


def cached_files(name: str, key: str, build: Callable[[Path], dict]) -> CachedFiles:
    """A folder that `build` has filled, and the summary that it returned.

    The folder gets its name only when it is whole, and is built again if a file has changed.
    """
    folder = cache_folder(name) / fingerprint(key, _data_code())
    if cached := _if_intact(folder):
        return cached
    with caching(), locked(folder.with_suffix(".lock")):
        if cached := _if_intact(folder):  # Another launch built it meanwhile.
            return cached
        draft = folder.with_suffix(".draft")
        for remains in (folder, draft):
            shutil.rmtree(remains, ignore_errors=True)
        try:
            with writing(draft):
                draft.mkdir()
                index = {"summary": build(draft), "digest": _digest(draft)}
                _write_entry(draft / _INDEX, index)
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return CachedFiles(folder, **json.loads(json.dumps(index)))


def _if_intact(folder: Path) -> CachedFiles | None:
    """The cache's entry in `folder`, or None if it is absent or its files have changed."""
    index = _read_entry(folder / _INDEX)
    with contextlib.suppress(FileNotFoundError):  # Another launch is making it anew.
        if index and index["digest"] == _digest(folder):
            return CachedFiles(folder, **index)
    return None


def _digest(folder: Path) -> str:
    paths = sorted(path for path in folder.iterdir() if path.name != _INDEX)
    return fingerprint([(path.name, file_fingerprint(path)) for path in paths])


def _write_entry(path: Path, value: Any) -> None:
    with write_atomically(path) as file:
        json.dump([fingerprint(value), value], file)


def _read_entry(path: Path) -> Any:
    """The value that `_write_entry` saved, or None if the file is absent or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        digest, value = json.loads(path.read_bytes())
        if digest == fingerprint(value):
            return value
    return None
