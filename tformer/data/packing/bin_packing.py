"""Several examples in one row, so that hardly any position is padding."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

_WINDOW = 50_000  # Pairs packed at once. More would hardly fill rows better, and be slower.


def pack(lengths: Int[np.ndarray, "pairs 2"], widths: tuple[int, int]) -> Iterator[list[int]]:
    """Groups pairs, by index, into rows with these `widths` for sources and for targets.

    Each pair must fit a row alone. An example with no source is a pair whose source has length 0.

    A row starts with the longest pair left. It is closed by one pair, or else two, that fill both
    sides exactly; until that is possible it takes a pair of the commonest shape that fits.
    """
    order = np.random.RandomState(0).permutation(len(lengths))
    windows = np.array_split(order, -(-len(order) // _WINDOW)) if len(order) else []
    return (row for window in windows for row in _pack_window(lengths, window, widths))


def _pack_window(
    lengths: np.ndarray, window: np.ndarray, widths: tuple[int, int]
) -> list[list[int]]:
    waiting: dict[tuple[int, int], list[int]] = {}
    for index, (source, target) in zip(window.tolist(), lengths[window].tolist(), strict=True):
        waiting.setdefault((source, target), []).append(index)
    shapes = sorted(waiting, key=sum, reverse=True)
    sources, targets = np.array(shapes).T
    counts = np.zeros((widths[0] + 1, widths[1] + 1), np.int64)
    counts[sources, targets] = [len(waiting[shape]) for shape in shapes]

    def next_shape(source_left: int, target_left: int) -> tuple[int, int] | None:
        if counts[source_left, target_left]:
            return source_left, target_left
        fits = (sources <= source_left) & (targets <= target_left)
        source, target = sources[fits], targets[fits]
        stock = counts[source, target]
        if not stock.any():
            return None
        closing = stock * counts[source_left - source, target_left - target]
        best = (closing if closing.any() else stock).argmax()
        return int(source[best]), int(target[best])

    rows = []
    for first in shapes:
        while waiting[first]:
            row, (source_left, target_left) = [], widths
            shape: tuple[int, int] | None = first
            while shape:
                row.append(waiting[shape].pop())
                counts[shape] -= 1
                source_left, target_left = source_left - shape[0], target_left - shape[1]
                shape = next_shape(source_left, target_left)
            rows.append(row)
    return rows
