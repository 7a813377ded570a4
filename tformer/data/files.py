"""Text in, whole files out."""

import codecs
import contextlib
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import webencodings
from xopen import xopen

from tformer.errors import InputError

COMPRESSIONS = (".gz", ".xz", ".bz2", ".zst")
MOST_CHARACTERS = 10_000_000  # In one line, cell or JSON value; a long novel has a third of that.


def read_text(path: str | Path, encoding: str, *, corpus: bool = False) -> Iterator[str]:
    """A file's text in blocks, compressed or not; "-" is stdin. A `corpus` may hold no NUL."""
    codec, line = webencodings.Encoding(encoding, codecs.lookup(encoding)), 1
    advice = "the file is binary, or needs its encoding named, as in --data.encoding="
    try:
        with xopen(path, "rb", threads=0) as file:
            # `read` would wait until a pipe had filled the chunk.
            chunks = iter(lambda: file.read1(1 << 16), b"")  # type: ignore[attr-defined]
            for text in webencodings.iter_decode(chunks, codec, errors="strict")[0]:
                if corpus and "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise ValueError(f"a NUL character; {advice}utf-16-le")
                yield text
                line += text.count("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{_name(path)}, line {line}: the bytes are not {error.encoding}; {advice}cp1252"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {_name(path)}: {error.strerror or error}") from None
    except Exception as error:  # Each decompressor has error classes of its own.
        raise InputError(f"cannot read {_name(path)}, line {line}: {error}") from None


def read_lines(path: str | Path, encoding: str, *, corpus: bool = False) -> Iterator[str]:
    """The lines of `read_text`. Only LF and CRLF end a line."""
    number, pending = 1, ""
    for text in read_text(path, encoding, corpus=corpus):
        first, *others = text.split("\n")
        if len(pending) + len(first) > MOST_CHARACTERS:
            raise InputError(
                f"{_name(path)}, line {number}: a line may have at most {MOST_CHARACTERS:,} "
                "characters"
            )
        *lines, pending = pending + first, *others
        yield from (line.removesuffix("\r") for line in lines)
        number += len(lines)
    if corpus and number == 1 and pending.count("\r") > 1:
        raise InputError(f"{path} ends its lines with CR alone: save it with LF or CRLF")
    if pending:
        yield pending


def zip_lines(
    first: str | Path, second: str | Path, encoding: str, *, corpus: bool = False
) -> Iterator[tuple[str, str]]:
    """Two line-aligned files, side by side. Blank lines past the other file's end are ignored."""
    files = (read_lines(path, encoding, corpus=corpus) for path in (first, second))
    counts, unmatched = [0, 0], False
    for one, other in itertools.zip_longest(*files):
        counts = [counts[0] + (one is not None), counts[1] + (other is not None)]
        if one is not None and other is not None:
            yield one, other
        elif (one or other or "").strip():
            unmatched = True
    if unmatched:
        raise InputError(
            f"{first} has {counts[0]} lines and {second} has {counts[1]}: they must be line-aligned"
        )


def _name(path: str | Path) -> str | Path:
    return "stdin" if path == "-" else path


def check_replaceable(path: Any, mark: str) -> None:
    """Refuses to replace a file, local or not, that lacks the pattern by which ours are known."""
    contents = path.read_bytes() if path.is_file() else b""
    if contents and not re.search(mark.encode(), contents):
        raise InputError(f"{path} exists, and tformer did not write it: choose another --output")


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
