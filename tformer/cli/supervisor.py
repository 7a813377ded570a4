"""Runs a sweep in child processes, so that a trial that kills its process fails alone.

The parent never loads JAX or the experiment, and so leaves the accelerators to the children.
"""

import dataclasses
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from tformer.cli.output import show
from tformer.cli.shares import Share, shares_of_machine
from tformer.training.signals import stop_signals

_log = logging.getLogger(__name__)


class Link(NamedTuple):
    """The connection between a child process and its supervisor.

    Through `pipe`, the child sends a list of the trials that it is running, or the text of its
    report. `crashes` has, for each trial, how earlier children died while they ran it. `share` is
    this worker's part of the machine. Only the child that `is_first` may restart or retry anything.
    """

    pipe: Connection
    crashes: dict[str, list[str]]
    share: Share
    is_first: bool


_links: list[Link] = []


def is_child() -> bool:
    """Whether this process is supervised."""
    return bool(_links)


def link() -> Link:
    """The link from this child process to its supervisor."""
    return _links[0]


@dataclasses.dataclass
class _Child:
    process: BaseProcess
    share: Share
    held: list[str] = dataclasses.field(default_factory=list)


def supervise(main: Callable[[list[str]], int], argv: list[str], workers: int = 1) -> int:
    """Runs `main(argv)` in each worker, anew if one dies during a trial. Returns the exit status.

    The others start once the first has a trial, so that a mistake is reported once. The report that
    is printed is that of the last to finish.
    """
    context, waiting = multiprocessing.get_context("spawn"), shares_of_machine(workers)
    children, crashes = dict[Any, _Child](), dict[str, list[str]]()
    statuses, report = list[int](), ""

    def start(share: Share, is_first: bool = False) -> None:
        ours, theirs = context.Pipe(duplex=False)
        link = Link(theirs, crashes, share, is_first)
        (process := context.Process(target=_serve, args=(main, argv, link))).start()
        children[ours] = _Child(process, share)
        theirs.close()

    def stop(*_: object) -> None:
        # SIGTERM, because a terminal's Ctrl-C reaches a child too, and two would not let it save.
        waiting.clear()
        for child in [*children.values()]:
            child.process.terminate()

    start(waiting.pop(0), is_first=True)
    before = {each: signal.signal(each, stop) for each in stop_signals()}
    while children:
        pipe: Any = wait([*children])[0]
        try:
            message = pipe.recv()
        except EOFError:
            children[pipe].process.join()
            status = (child := children.pop(pipe)).process.exitcode or 0
            if not child.held or -status in stop_signals():
                statuses.append(status if status >= 0 else 128 - status)
                continue
            _log.warning("the process died (%s); a new one goes on", cause := _cause(status))
            for name in child.held:
                crashes.setdefault(name, []).append(cause)
            start(child.share)
            continue
        if isinstance(message, str):
            report = message
        else:
            children[pipe].held = message
            while waiting:
                start(waiting.pop(0))
    for number, handler in before.items():
        signal.signal(number, handler)
    if report:
        show(report)
    return max(statuses)


def _serve(main: Callable[[list[str]], int], argv: list[str], link: Link) -> None:
    """The child's entry point: runs `main(argv)`, and exits if the supervisor dies."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _links.append(link)
    link.share.take()
    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.exit(main(argv))


def _cause(status: int) -> str:
    if status == -signal.SIGKILL:
        return "SIGKILL, as when the system runs out of memory"
    return f"exit status {status}" if status >= 0 else f"signal {signal.strsignal(-status)}"
