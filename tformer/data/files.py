"""Lines in, whole files out, and the folder for caches."""

import codecs
import contextlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import webencodings
from xopen import xopen

from tformer.errors import InputError

COMPRESSIONS = (".gz", ".xz", ".bz2", ".zst")
MAX_LINE_CHARACTERS = 1_000_000


def cache_folder(name: str) -> Path:
    """A folder that may be deleted at any time. It is not created here."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tformer" / name


def read_lines(path: str | Path, encoding: str) -> Iterator[str]:
    """The lines of a file, compressed or not; "-" is stdin. Only LF and CRLF end a line."""
    name, number, pending = "stdin" if path == "-" else path, 1, ""
    try:
        for text in _read_text(path, encoding):
            *lines, pending = (pending + text).split("\n")
            if max(map(len, [*lines, pending])) > MAX_LINE_CHARACTERS:
                raise ValueError(f"a line may have at most {MAX_LINE_CHARACTERS:,} characters")
            for line in lines:
                yield line.removesuffix("\r")
                number += 1
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{name}, line {number}: the bytes are not {error.encoding}; "
            "name the file's encoding, as in --data.encoding=cp1252"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None
    except Exception as error:  # Each decompressor has error classes of its own.
        raise InputError(f"cannot read {name}, line {number}: {error}") from None
    if pending:
        yield pending


def zip_lines(first: str | Path, second: str | Path, encoding: str) -> Iterator[tuple[str, str]]:
    """Two line-aligned files, side by side. Blank lines past the other file's end are ignored."""
    lines = itertools.zip_longest(read_lines(first, encoding), read_lines(second, encoding))
    counts, unmatched = [0, 0], False
    for one, other in lines:
        counts = [counts[0] + (one is not None), counts[1] + (other is not None)]
        if one is not None and other is not None:
            yield one, other
        elif (one or other or "").strip():
            unmatched = True
    if unmatched:
        raise InputError(
            f"{first} has {counts[0]} lines and {second} has {counts[1]}: they must be line-aligned"
        )


def _read_text(path: str | Path, encoding: str) -> Iterator[str]:
    codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
    with xopen(path, "rb", threads=0) as file:
        # Chunks end where lines do, so an error is met on its own line and a pipe is not awaited.
        chunks = iter(lambda: file.readline(1 << 16), b"")
        yield from webencodings.iter_decode(chunks, codec, errors="strict")[0]


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[TextIO]:
    """A UTF-8 file that takes the place of `path` only once it is complete and on the disk."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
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
