"""Lets the loop finish its step and save when it is asked to stop."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

_log = logging.getLogger(__name__)


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, SIGTERM, and a closed terminal's SIGHUP unless that is ignored, as under `nohup`."""
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none.
    heeds_hangup = hangup and signal.getsignal(hangup) is not signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([hangup] if hangup and heeds_hangup else [])]


@contextlib.contextmanager
def deferred_signals(start: int) -> Iterator[Callable[[int], bool]]:
    """Holds the stop signals back until the block has ended, and yields `should_stop(step)`.

    A second Ctrl-C ends the process at once. Only the main thread can handle signals. In a cluster
    JAX handles SIGTERM: whichever process gets it, all are told of the same step.
    """
    import jax  # A sweep's supervisor imports this module, and must leave the devices alone.
    from jax.experimental import multihost_utils

    received: list[int] = []
    in_cluster = jax.distributed.is_initialized()

    def note(number: int, frame: object) -> None:
        if in_cluster:
            signal.raise_signal(signal.SIGTERM)
        else:
            received.append(number)

    def should_stop(step: int) -> bool:
        if in_cluster and multihost_utils.reached_preemption_sync_point(step):
            received.append(signal.SIGTERM)
        return bool(received)

    # JAX's step counter has stood at 0, so a SIGTERM during start-up has chosen step 1 to stop at.
    if start:
        should_stop(1)
        should_stop(start)
    handled = [each for each in stop_signals() if not (in_cluster and each == signal.SIGTERM)]
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in handled if is_main}
    try:
        with _answering_ctrl_c() if is_main else contextlib.nullcontext():
            yield should_stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # The earlier handler ignored it.


@contextlib.contextmanager
def _answering_ctrl_c() -> Iterator[None]:
    """Answers a Ctrl-C at once, and ends the process at a second one.

    Python's handlers wait until XLA has finished compiling. But the signal's number is written to
    the wakeup file right away, and a thread can read it there.
    """

    def listen() -> None:
        numbers = (number for (number,) in iter(lambda: ours.recv(1), b""))
        if signal.SIGINT in numbers:
            _log.info("Stopping once this step is saved. Another Ctrl-C stops without saving")
        if signal.SIGINT in numbers:
            os._exit(128 + signal.SIGINT)

    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    before, listener = signal.set_wakeup_fd(theirs.fileno()), threading.Thread(target=listen)
    listener.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        theirs.close()
        listener.join()
        ours.close()
