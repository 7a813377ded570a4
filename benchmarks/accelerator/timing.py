"""Times work that a device does asynchronously."""

import statistics
import timeit
from collections.abc import Callable


def seconds_each(repeat: Callable[[int], object], seconds: float) -> float:
    """The median over three rounds of about that many `seconds`, after one that compiles.

    `repeat(count)` does the work so many times, and then waits for the device.
    """
    repeat(1)
    count = max(1, round(seconds / timeit.timeit(lambda: repeat(1), number=1)))
    return statistics.median(timeit.repeat(lambda: repeat(count), number=1, repeat=3)) / count
