"""Writes scalars for TensorBoard. A row is in the file, or has failed, when the call returns.

The format is spelt out here because the libraries that write it take seconds to import, and their
threads die when the disk is full. The numbers are those of the fields in `event.proto`.
"""

import re
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

import google_crc32c
import numpy as np

from tformer.data.writing import writing

_FILE_VERSION, _SUMMARY, _SESSION_LOG = 3, 5, 7
_STARTED = b"\x08\x01"  # A `SessionLog` whose status is START.


class Board:
    """A launch's TensorBoard event file.

    It makes TensorBoard hide what earlier launches logged from `first_step` on.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self.folder = folder
        self._file = folder / f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        with writing(folder):
            folder.mkdir(exist_ok=True)
        self._append(0, [_field(_FILE_VERSION, b"brain.Event:2")])
        self._append(first_step, [_field(_SESSION_LOG, _STARTED)])

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        """Logs each value under its tag."""
        self._append(step, [_field(_SUMMARY, _field(1, _scalar(*x))) for x in scalars.items()])

    def _append(self, step: int, contents: list[bytes]) -> None:
        """Writes an event for each of `contents`: its length and its bytes, each with a CRC."""
        when = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step)
        with writing(self._file), self._file.open("ab") as file:
            for event in (when + each for each in contents):
                for part in (struct.pack("<Q", len(event)), event):
                    crc = google_crc32c.value(part)
                    file.write(
                        part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
                    )


def _scalar(tag: str, value: float) -> bytes:
    """The protobuf message `Summary.Value` for one number."""
    name = re.sub(r"[^-/\w.]", "_", tag)  # TensorBoard takes no other characters.
    return _field(1, name.encode()) + b"\x15" + np.array(value, "<f4").tobytes()


def _field(number: int, data: bytes) -> bytes:
    """A length-delimited protobuf field."""
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
