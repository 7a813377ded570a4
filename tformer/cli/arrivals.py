"""Batches input rows: in large parts from a file, and from a pipe as far as they have arrived."""

import os
import queue
import sys
import threading
import time
from collections.abc import Iterable, Iterator

from tformer.data.readers.columns import Example

_MOST_ROWS, _CHARACTERS_IN_A_PART = 10_000, 2_000_000  # So that memory stays bounded.
_PAUSE, _LONGEST_WAIT = 0.02, 1.0  # Seconds: for the next row, and for a part to fill.


def in_parts(rows: Iterable[Example], *names: str) -> Iterator[tuple[int, list[Example]]]:
    """Yields the rows in parts, each with the index of its first row. `names` are their files.

    A person at a terminal, or a program that writes a line and waits, gets a part of one row.
    """
    files = (sys.stdin.fileno() if name == "-" and sys.stdin else name for name in names)
    is_live = not all(map(os.path.isfile, files))
    arrived = queue.Queue[Example | Exception | None](256)
    threading.Thread(target=_read, args=(rows, arrived), daemon=True).start()
    first, has_ended = 0, False
    while not has_ended:
        part, characters, deadline = list[Example](), 0, 0.0
        while len(part) < _MOST_ROWS and characters < _CHARACTERS_IN_A_PART:
            patience = max(0, min(_PAUSE, deadline - time.monotonic()))
            try:
                row = arrived.get(timeout=patience if is_live and part else None)
            except queue.Empty:
                break
            if isinstance(row, Exception):
                raise row
            if row is None:
                has_ended = True
                break
            part.append(row)
            characters += sum(map(len, row))
            deadline = deadline or time.monotonic() + _LONGEST_WAIT
        if part:
            yield first, part
        first += len(part)


def _read(rows: Iterable[Example], arrived: queue.Queue) -> None:
    """Puts each row in the queue, and then None, or the error that ended the reading."""
    try:
        for row in rows:
            arrived.put(row)
        arrived.put(None)
    except Exception as error:
        arrived.put(error)
