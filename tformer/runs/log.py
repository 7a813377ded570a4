"""Copies tformer's log into `log.txt`, whatever the user's own logging shows of it."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from tformer.errors import one_line
from tformer.runs.folder import RunFolder, StoragePath

_UPLOAD_SECONDS = 60


class RunLog(logging.Handler):
    """A handler that copies records into runs' `log.txt`, and passes them on as `logger` did.

    It holds the lines back until `keep_in` names a run.
    """

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._as_before = logging.Logger(logger.name, logger.getEffectiveLevel())
        for name in ("handlers", "parent", "propagate"):
            setattr(self._as_before, name, getattr(logger, name))
        self._lines: list[str] = []
        self._written: dict[StoragePath, int] = {}
        self._written_at = time.monotonic()

    def keep_in(self, run: RunFolder, command: str) -> None:
        """Starts writing to this run's log: the command, the lines so far, and all that follow."""
        if run.log_file not in self._written:
            _append(run.log_file, f"$ {command}\n")
            self._written[run.log_file] = 0
            self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= self._as_before.level:
            self._as_before.callHandlers(record)
        self._lines.append(f"{self.format(record)}\n")
        is_due = time.monotonic() - self._written_at > _UPLOAD_SECONDS
        if is_due or all(isinstance(file, Path) for file in self._written):
            self.flush()

    def end(self, note: str = "") -> None:
        """Writes the remaining lines, and then `note`, which goes to the files alone."""
        if note:
            self._lines.append(f"{note}\n")
        self.flush()
        self._written = {}

    def flush(self) -> None:
        for file, count in self._written.items():
            _append(file, "".join(self._lines[count:]))
            self._written[file] = len(self._lines)
        self._written_at = time.monotonic()


@contextlib.contextmanager
def recording_log() -> Iterator[RunLog]:
    """Within the block, the `tformer` logger's records from INFO up go through a `RunLog`."""
    logger = logging.getLogger("tformer")
    log, before = RunLog(logger), (logger.handlers, logger.propagate, logger.level)
    logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
    logger.handlers, logger.propagate = [log], False
    try:
        yield log
    except Exception as error:
        log.end(f"error: {one_line(error)}")
        raise
    finally:
        log.end()
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])


def _append(file: StoragePath, text: str) -> None:
    """Appends to a log. That quotes validation text, so on a disk only its owner can read it."""
    data = text.encode(errors="backslashreplace")
    with contextlib.suppress(OSError):  # A full disk is for the next checkpoint to report.
        if isinstance(file, Path):
            with open(file, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as opened:
                opened.write(data)
        else:  # Object storage cannot append.
            file.write_bytes((file.read_bytes() if file.exists() else b"") + data)
