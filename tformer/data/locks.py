"""File locks that end with their process, even where the file system has no `flock`.

There, as on Lustre, `filelock` makes do with a marker file. A marker that is left behind by a
process on another host cannot be told from one that is held.
"""

import contextlib
import errno
import logging
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

from tformer.data.writing import writing
from tformer.errors import RunError

_SILENT_SECONDS = 2  # A longer wait for a lock is logged.
_markers: list[filelock.BaseFileLock] = []
_log = logging.getLogger(__name__)


class BusyError(RunError):
    """Another launch holds a lock. If that launch may have died, `cure` says what to delete."""

    def __init__(self, refusal: str, cure: str = "") -> None:
        super().__init__(refusal + cure)
        self.cure = cure


@contextlib.contextmanager
def locked(path: Path, refusal: str = "") -> Iterator[None]:
    """Holds the lock at `path`. If it is taken, waits, or with a `refusal` raises `BusyError`."""
    lock = filelock.FileLock(path)
    with writing(path):
        try:
            lock.acquire(timeout=0 if refusal else _SILENT_SECONDS)
        except filelock.Timeout:
            cure = f". If no other launch is running, delete {path}" if _is_marker(path) else ""
            if refusal:
                raise BusyError(refusal, cure) from None
            _log.info("Waiting for the launch that holds %s%s", path, cure)
            lock.acquire()
    with contextlib.ExitStack() as held:
        held.callback(lock.release)
        if _is_marker(path):
            held.enter_context(_released_on_signals(lock))
        yield


def _is_marker(path: Path) -> bool:
    """Whether the lock at `path` is a marker file, which can outlive its process.

    A marker names its owner, while a file for `flock` is empty. Without `flock`, any file that is
    left there counts as a marker.
    """
    try:
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_UN)  # Does nothing where `flock` works.
            return bool(file.read(1))
    except ImportError:  # Windows has locks of its own.
        return False
    except OSError as error:
        return error.errno == errno.ENOSYS


@contextlib.contextmanager
def _released_on_signals(lock: filelock.BaseFileLock) -> Iterator[None]:
    """Releases a marker lock on the signals that would end the process at once.

    A signal that already has a handler is left alone, because that handler lets the stack unwind.
    """
    # In a cluster JAX handles SIGTERM, where Python cannot see it.
    in_cluster = "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
    numbers = [signal.SIGHUP] if in_cluster else [signal.SIGHUP, signal.SIGTERM]
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [each for each in numbers if is_main and signal.getsignal(each) is signal.SIG_DFL]
    _markers.append(lock)
    for number in fatal:
        signal.signal(number, _release_and_die)
    try:
        yield
    finally:
        _markers.remove(lock)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _release_and_die(number: int, frame: object) -> None:
    for lock in _markers:
        lock.release(force=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
