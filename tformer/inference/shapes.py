"""Rounds sizes up, so that inputs of any size need only a handful of compilations."""

_SMALL_BATCH = 8


def padded_length(length: int, least: int = 16) -> int:
    """The next power of two."""
    return max(least, 1 << (length - 1).bit_length())


def continuous_batch(count: int, batch_size: int) -> int:
    """`batch_size`, or a quarter as often as needed for `count` lines to nearly fill it.

    Each step reads all the weights, so a batch that is too small costs more than some idle rows.
    """
    while batch_size > max(1, count * 4 // 3):
        batch_size = max(1, batch_size // 4)
    return batch_size


def padded_batch(count: int, batch_size: int) -> int:
    """A small batch if `count` rows fit one, and else a whole one."""
    return min(batch_size, _SMALL_BATCH) if count <= _SMALL_BATCH else batch_size
