"""Token ids in `.npy` and `.bin` files, which are mapped into memory and never read whole."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tformer.data.cache import cached_json, file_fingerprint, fingerprint
from tformer.data.readers.files import COMPRESSIONS
from tformer.errors import InputError

_RAW = {"bin": "<u2", "uint16": "<u2", "uint32": "<u4", "int64": "<i8"}
ID_FORMATS = ("npy", *_RAW)

# llm.c's files open with 256 int32s: one of these numbers, a version, and the count of ids.
_HEADERS = {20240520: "<u2", 20240801: "<u4"}
_HEADER_BYTES = 1024
_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class MappedIds:
    """Memory-mapped arrays of token ids, indexed as one. No id in them is above `largest`."""

    arrays: Sequence[np.ndarray]
    largest: int

    def __len__(self) -> int:
        return sum(map(len, self.arrays))

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        starts = np.cumsum([0, *map(len, self.arrays)])
        owners, found = starts.searchsorted(indices, "right") - 1, np.empty(indices.shape, np.int32)
        for owner in np.unique(owners):
            found[owners == owner] = self.arrays[owner][indices[owners == owner] - starts[owner]]
        return found

    def between(self, start: int, stop: int) -> "MappedIds":
        """The ids from `start` up to `stop`, as views that copy nothing."""
        offsets = itertools.accumulate(map(len, self.arrays), initial=0)
        pairs = zip(self.arrays, offsets, strict=False)
        parts = (x[max(0, start - at) : max(0, stop - at)] for x, at in pairs)
        return MappedIds([x for x in parts if len(x)], self.largest)

    def chunks(self, length: int) -> Iterator[np.ndarray]:
        """All of the ids, at most `length` at a time."""
        return (x[at : at + length] for x in self.arrays for at in range(0, len(x), length))


def map_ids(formats: dict[Path, str]) -> MappedIds:
    """Maps files of ids, each in its format. Each is scanned once for its least and largest id."""
    arrays, largest = [], 0
    for path, kind in formats.items():
        array = _mapped(path, kind)
        key = fingerprint(file_fingerprint(path), kind)
        least, most = cached_json("ids", key, lambda path=path, x=array: _extremes(path, x))  # type: ignore[misc]
        if least < 0:
            raise InputError(f"{path} has the id {least}: token ids are 0 or more, with no padding")
        arrays.append(np.asarray(array).reshape(-1))
        largest = max(largest, most)
    return MappedIds(arrays, largest)


def _mapped(path: Path, kind: str) -> np.memmap:
    if path.suffix.lower() in COMPRESSIONS:
        raise InputError(f"token ids are mapped into memory, so unpack {path} first")
    try:
        array = np.lib.format.open_memmap(path, "r") if kind == "npy" else _raw(path, kind)
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"cannot read {path} as token ids: {error}") from None
    if array.dtype.kind not in "iu" or not array.size or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else ", in Fortran's order"
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}{order}: token ids are integers, "
            "one after the other or row by row"
        )
    return array


def _raw(path: Path, kind: str) -> np.memmap:
    """Maps a file of raw ids. llm.c's have a header; nanoGPT's have none, and 16-bit ids."""
    magic, _, count = np.resize(np.fromfile(path, "<i4", 3), 3).tolist()
    if magic in _HEADERS:
        return np.memmap(path, _HEADERS[magic], "r", _HEADER_BYTES, count)
    array = np.memmap(path, _RAW[kind], "r")
    low, high = array[:4096:2], array[1:4096:2]
    if kind in ("bin", "uint32") and len(array) >= 64 and int(high.max()) * 16 < low.max():
        wider = "int64" if kind == "uint32" or not array[2:4096:4].any() else "uint32"
        raise InputError(
            f"every second id in {path} is near 0, as if they were wider than {array.dtype}: pass "
            f"--data.format={wider}, or save them as .npy"
        )
    return array


def _extremes(path: Path, array: np.memmap) -> tuple[int, int]:
    """The least and the largest id in a file.

    It reads the file in parts, because pages that were touched through the map would stay resident.
    """
    found = []
    for at in range(0, array.size, _AT_ONCE):
        count, offset = min(_AT_ONCE, array.size - at), array.offset + at * array.itemsize
        part = np.fromfile(path, array.dtype, count, offset=offset)
        found += [int(part.min()), int(part.max())]
    return min(found), max(found)
