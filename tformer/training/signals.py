"""Lets the loop finish its step and save when it is asked to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils

from tformer.runs.stopping import stop_signals


@contextlib.contextmanager
def deferred_signals(start: int) -> Iterator[Callable[[int], bool]]:
    """Holds the stop signals back until the block has ended, and yields `should_stop(step)`.

    A second Ctrl-C ends the process at once. Only the main thread can handle signals. In a cluster
    JAX handles SIGTERM: whichever process gets it, all are told of the same step.
    """
    received: list[int] = []
    in_cluster = jax.distributed.is_initialized()

    def note(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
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
        yield should_stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # The earlier handler ignored it.
