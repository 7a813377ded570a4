"""Finds the long passages that two texts, or two arrays of token ids, have in common."""

from collections.abc import Iterable, Iterator

import numpy as np

from tformer.data.readers.id_files import MappedIds

Units = str | MappedIds  # Characters, or token ids.

_WIDTH = 100  # The least length of a passage. Chance explains no match of so many units.
_MOST_REPEATS = 2  # What the known texts have more often is boilerplate or padding.
_AT_ONCE = 2**16
_BASE = 0x9E3779B97F4A7C15
_SIEVE_BITS = 22


class Passages:
    """The passages of some texts or arrays, by their hashes."""

    def __init__(self, known: Iterable[Units]) -> None:
        parts = [hashes for units in known for _, hashes in _hashes(units)]
        hashes, counts = np.unique(
            np.concatenate([np.zeros(0, np.uint64), *parts]), return_counts=True
        )
        self._hashes = hashes[counts <= _MOST_REPEATS]
        # Nearly every other passage fails this test of its first bits, far quicker than a search.
        self._sieve = np.zeros(2**_SIEVE_BITS, bool)
        self._sieve[self._hashes >> 64 - _SIEVE_BITS] = True

    def spans_in(self, units: Units) -> Iterator[tuple[int, int]]:
        """The start and the stop of each stretch that consists of these passages."""
        for offset, hashes in _hashes(units) if len(self._hashes) else ():
            starts = np.flatnonzero(self._sieve.take(hashes >> 64 - _SIEVE_BITS))
            nearest = self._hashes.take(self._hashes.searchsorted(hashes[starts]), mode="clip")
            starts = offset + starts[nearest == hashes[starts]]
            for run in np.split(starts, 1 + np.flatnonzero(np.diff(starts) > _WIDTH)):
                yield from [(int(run[0]), int(run[-1]) + _WIDTH)] if len(run) else ()


def _hashes(units: Units) -> Iterator[tuple[int, np.ndarray]]:
    """A polynomial hash of the passage at each place, in parts, each with its first place."""
    for offset in range(0, len(units) - _WIDTH + 1, _AT_ONCE):
        stop = offset + _AT_ONCE + _WIDTH - 1
        if isinstance(units, str):
            parts = [np.frombuffer(units[offset:stop].encode("utf-32-le"), "<u4")]
        else:
            parts = [*units.between(offset, stop).arrays]
        hashes, covered = np.concatenate(parts, dtype=np.uint64, casting="unsafe"), 1
        while covered < _WIDTH:
            step = min(covered, _WIDTH - covered)
            hashes = hashes[:-step] * np.uint64(pow(_BASE, step, 2**64)) + hashes[step:]
            covered += step
        yield offset, hashes
