"""Reads a file as text or as lines, however it was compressed, encoded and ended."""

import codecs
import contextlib
import functools
import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import webencodings
from xopen import xopen

from tformer.errors import InputError

COMPRESSIONS = (".gz", ".xz", ".bz2", ".zst")
MOST_CHARACTERS = 10_000_000  # In one line, cell or JSON value; a long novel has a third of that.

# Logs each warning only once, because a file is read several times.
warn_once = functools.cache(logging.getLogger(__name__).warning)


def read_text(path: str | Path, encoding: str, *, corpus: bool = False) -> Iterator[str]:
    """A file's text in blocks, with LF for each line's end. The path "-" is stdin.

    With `corpus`, a NUL character is refused, as a sign of a binary file or a wrong encoding.
    """
    blocks, head = _decoded(path, encoding, corpus), ""
    for block in blocks:
        head += block
        if "\n" in block or len(head) > MOST_CHARACTERS // 10:
            break
    lone_cr, held = "\n" if _ends_lines_with_cr(head) else "\r", ""
    for block in itertools.chain([head], blocks):
        text = held + block
        end = max(len(text.rstrip("\r")), len(text) - 2)  # An LF may follow in the next block.
        text, held = text[:end], text[end:]
        yield _without_crlf(text).replace("\r", lone_cr)
    if held:
        yield "\n"


def _without_crlf(text: str) -> str:
    """Turns CRLF into LF, and also the CR CR LF that Python's `csv` may write on Windows."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n")


def _ends_lines_with_cr(head: str) -> bool:
    """Whether a file that starts with `head` ends its lines with CR alone, as on an old Mac.

    Such a file may still have an LF at its end, or a few inside cells.
    """
    inside = _without_crlf(head).rstrip("\n")
    is_one_line_with_a_stray_cr = head.count("\r") == 1 and head.endswith("\n")
    return inside.count("\r") > 10 * inside.count("\n") and not is_one_line_with_a_stray_cr


def _decoded(path: str | Path, encoding: str, corpus: bool) -> Iterator[str]:
    """A file's text in blocks, decompressed and decoded. A byte-order mark overrides `encoding`."""
    codec, line = webencodings.Encoding(encoding, codecs.lookup(encoding)), 1
    decoder = webencodings.IncrementalDecoder(codec, errors="strict")
    advice = (
        "the file is binary, or needs its encoding named, as in --data.encoding={}. That applies "
        "to every file without a byte-order mark, so if others are UTF-8, save this one so too"
    )
    try:
        with xopen(path, "rb", threads=0) as file:
            # `read` would wait until a pipe had filled the chunk, and the decoder for a third byte.
            for chunk in iter(lambda: file.read1(1 << 16), b""):  # type: ignore[attr-defined]
                is_short_line = not decoder.encoding and len(chunk) < 3 and chunk.endswith(b"\n")
                text = decoder.decode(chunk, final=is_short_line)
                if corpus and "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise ValueError(f"a NUL character; {advice.format('utf-16-le')}")
                yield text
                line += text.count("\n")
            yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise InputError(
            f"{_name(path)}, line {line}: the bytes are not {error.encoding}; "
            + advice.format("cp1252")
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {_name(path)}: {error.strerror or error}") from None
    except Exception as error:  # Each decompressor has error classes of its own.
        raise InputError(f"cannot read {_name(path)}, line {line}: {error}") from None


def read_lines(path: str | Path, encoding: str, *, corpus: bool = False) -> Iterator[str]:
    """The lines of `read_text`. U+2028, U+0085 and a stray CR do not end one."""
    number, pending = 1, ""
    for text in read_text(path, encoding, corpus=corpus):
        first, *others = text.split("\n")
        if len(pending) + len(first) > MOST_CHARACTERS:
            raise InputError(
                f"{_name(path)}, line {number}: a line may have at most {MOST_CHARACTERS:,} "
                "characters"
            )
        *lines, pending = pending + first, *others
        yield from lines
        number += len(lines)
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


@contextlib.contextmanager
def seekable(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file for random access. A compressed one is first unpacked into a temporary file."""
    if path.suffix.lower() not in COMPRESSIONS:
        with path.open("rb") as file:
            yield file
        return
    with xopen(path, "rb", threads=0) as packed, tempfile.TemporaryFile() as file:
        shutil.copyfileobj(packed, file)
        file.seek(0)
        yield file
