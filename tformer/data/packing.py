"""Several examples in one row, so that hardly any position is padding."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

_WINDOW = 50_000  # Pairs packed together: more fill rows hardly better, and cost time per pair.


def pack(lengths: Int[np.ndarray, "pairs 2"], room: tuple[int, int]) -> Iterator[list[int]]:
    """Groups pairs, by index, into rows whose sources and targets fit `room`. Each must fit alone.

    A row starts with the longest pair left. It is closed by one pair, or else two, that fill both
    sides exactly; until that is possible it takes a pair of the commonest shape that fits.
    An example with no source is a pair whose source has length 0.
    """
    order = np.random.RandomState(0).permutation(len(lengths))
    windows = np.array_split(order, -(-len(order) // _WINDOW)) if len(order) else []
    return (row for window in windows for row in _pack_window(lengths, window, room))


def _pack_window(lengths: np.ndarray, window: np.ndarray, room: tuple[int, int]) -> list[list[int]]:
    waiting: dict[tuple[int, int], list[int]] = {}
    for index, (source, target) in zip(window.tolist(), lengths[window].tolist(), strict=True):
        waiting.setdefault((source, target), []).append(index)
    shapes = sorted(waiting, key=sum, reverse=True)
    sources, targets = np.array(shapes).T
    counts = np.zeros((room[0] + 1, room[1] + 1), np.int64)
    counts[sources, targets] = [len(waiting[shape]) for shape in shapes]

    def next_shape(source_room: int, target_room: int) -> tuple[int, int] | None:
        if counts[source_room, target_room]:
            return source_room, target_room
        fits = (sources <= source_room) & (targets <= target_room)
        source, target = sources[fits], targets[fits]
        stock = counts[source, target]
        if not stock.any():
            return None
        closing = stock * counts[source_room - source, target_room - target]
        best = (closing if closing.any() else stock).argmax()
        return int(source[best]), int(target[best])

    rows = []
    for first in shapes:
        while waiting[first]:
            row, (source_room, target_room) = [], room
            shape: tuple[int, int] | None = first
            while shape:
                row.append(waiting[shape].pop())
                counts[shape] -= 1
                source_room, target_room = source_room - shape[0], target_room - shape[1]
                shape = next_shape(source_room, target_room)
            rows.append(row)
    return rows
