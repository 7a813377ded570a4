"""Writes scalars for TensorBoard.

tensorboardX's own writer has a thread, which dies when the disk is full and leaves its callers
waiting for ever. Here a row is in the file, or has failed, when the call returns.
"""

import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from tformer.data.writing import writing


class Board:
    """An event file for a launch. It hides what earlier launches logged from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._file = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        with writing(folder):
            folder.mkdir(exist_ok=True)
        restart = Event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        self._append([Event(file_version="brain.Event:2"), restart])

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        """Logs each value under its tag."""
        self._append([Event(step=step, summary=summary.scalar(*x)) for x in scalars.items()])

    def _append(self, events: list[Event]) -> None:
        """A record is a length and the data, each followed by its checksum."""
        with writing(self._file), self._file.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                data = event.SerializeToString()
                for part in (struct.pack("<Q", len(data)), data):
                    file.write(part + struct.pack("<I", masked_crc32c(part)))
