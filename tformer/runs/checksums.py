"""Checksums of a checkpoint's arrays, which are the same on any mesh and need no gather."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from tformer.data.cache import fingerprint
from tformer.devices.processes import is_first, summed

_AXES = 4  # A checksum has a number for each of this many axes.


def digest(checksums: Iterable[np.ndarray]) -> str:
    """An item's fingerprint, from the `checksum` of each of its arrays in every process."""
    return fingerprint(summed(sum(checksums, np.zeros(_AXES, np.uint32))).tolist())


def checksum(leaf: Any) -> np.ndarray:
    """This process's part of an array's checksum: a sum of its bits, weighted along each axis.

    Sums of integers do not depend on their order. So each shard is added up where it lies, and any
    mesh gives the same total.
    """
    totals, leaf = np.zeros(_AXES, np.uint32), _as_numbers(leaf)
    parts = [((), leaf)] * is_first()
    if isinstance(leaf, jax.Array):
        parts = [(x.index, x.data) for x in leaf.addressable_shards if x.replica_id == 0]
    for index, part in parts:
        if isinstance(part, jax.Array):  # It would keep the host's copy alive, unlike a new view.
            part = jax.make_array_from_single_device_arrays(part.shape, part.sharding, [part])
        values = np.atleast_1d(part)
        words = values.view(f"u{min(values.itemsize, 8)}")
        for axis, size in enumerate(words.shape):
            sums = words.sum(tuple({*range(words.ndim)} - {axis}), np.uint32)
            places = np.arange(size, dtype=np.uint32) + ((index and index[axis].start) or 0)
            totals[[axis % _AXES]] += sums @ ((2 * places + 1) * np.uint32(2654435761))
    return totals


def _crc32(leaf: Any) -> int | None:
    """The checksum of checkpoints whose notes name none. A cluster cannot take it by shard."""
    if jax.process_count() > 1:
        return None
    return zlib.crc32(np.ascontiguousarray(_as_numbers(leaf)).reshape(-1).view(np.uint8).data)


# By the name in a checkpoint's notes: each array's checksum, and an item's digest of those.
CHECKSUMS: dict[str, tuple[Callable, Callable]] = {
    "sums": (checksum, digest),
    "crc32": (_crc32, lambda checksums: fingerprint(sorted(checksums))),
}


def _as_numbers(leaf: Any) -> Any:
    is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf
