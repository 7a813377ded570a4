"""Runs a sweep in a child process, so that a trial that kills its process fails alone.

The parent never loads JAX or the experiment, and so leaves the accelerator to the child.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple

from tformer.training.signals import stop_signals

_log = logging.getLogger(__name__)


class Link(NamedTuple):
    """The connection between a child process and its supervisor.

    Through `pipe`, the child sends the names of the trials that it is running. `crashes` has, for
    each trial, how earlier children died while they ran it.
    """

    pipe: Connection
    crashes: dict[str, list[str]]


_links: list[Link] = []


def is_child() -> bool:
    """Whether this process is supervised."""
    return bool(_links)


def link() -> Link:
    """The link from this child process to its supervisor."""
    return _links[0]


def supervise(main: Callable[[list[str]], int], argv: list[str]) -> int:
    """Runs `main(argv)` in a child, anew if that dies during a trial. Returns the exit status."""
    crashes: dict[str, list[str]] = {}
    while True:
        status, held = _run_child(main, argv, crashes)
        if not held or -status in stop_signals():
            return status if status >= 0 else 128 - status
        _log.warning("the process died (%s); a new one goes on", cause := _cause(status))
        for name in held:
            crashes.setdefault(name, []).append(cause)


def _run_child(main: Callable, argv: list[str], crashes: dict) -> tuple[int, list[str]]:
    """Runs one child, and returns its exit status and the trials that it was running last."""
    context, held = multiprocessing.get_context("spawn"), []
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(main, argv, Link(theirs, crashes)))
    child.start()
    theirs.close()
    # SIGTERM, because a terminal's Ctrl-C reaches the child too, and two would not let it save.
    before = {each: signal.signal(each, lambda *_: child.terminate()) for each in stop_signals()}
    with contextlib.suppress(EOFError):
        while True:
            held = ours.recv()
    child.join()
    for number, handler in before.items():
        signal.signal(number, handler)
    return child.exitcode or 0, held


def _serve(main: Callable[[list[str]], int], argv: list[str], link: Link) -> None:
    """The child's entry point: runs `main(argv)`, and exits if the supervisor dies."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _links.append(link)
    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.exit(main(argv))


def _cause(status: int) -> str:
    if status == -signal.SIGKILL:
        return "SIGKILL, as when the system runs out of memory"
    return f"exit status {status}" if status >= 0 else f"signal {signal.strsignal(-status)}"
