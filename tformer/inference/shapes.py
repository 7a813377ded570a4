"""Rounds sizes up, so that inputs of any size need only a handful of compilations."""

_SMALL_BATCH = 8


def padded_length(length: int, least: int = 16) -> int:
    """`length` rounded up to a power of two, and to at least `least`."""
    return max(least, 1 << (length - 1).bit_length())


def continuous_batch(count: int, batch_size: int) -> int:
    """`batch_size`, divided by four as often as needed for `count` lines to nearly fill it.

    Each step reads all the weights, so a batch that is too small costs more than some idle rows.
    """
    while batch_size > max(1, count * 4 // 3):
        batch_size = max(1, batch_size // 4)
    return batch_size


def padded_batch(count: int, batch_size: int) -> int:
    """The batch size for `count` rows: a small one if they fit it, and else `batch_size`."""
    return min(batch_size, _SMALL_BATCH) if count <= _SMALL_BATCH else batch_size
