"""Shards a step's batch over the devices. Each process loads only the rows of its own devices."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tformer.errors import ConfigError
from tformer.kernels.mesh import ROWS


@struct.dataclass
class DeviceBatch:
    """A batch on the devices: the first `rows` of each array, padded to shard evenly."""

    arrays: Mapping[str, Any]
    rows: int = struct.field(pytree_node=False)

    @property
    def batch(self) -> Any:
        """The arrays without the rows of padding."""
        return jax.tree.map(lambda x: x[: self.rows], self.arrays)


class Feeder:
    """Called with a step, puts the task's batch for that step on the devices.

    Transfers are asynchronous: a batch travels while the step before it computes.
    """

    def __init__(self, batch: Callable[..., Mapping[str, Any]], mesh: Mesh, first: int) -> None:
        self._batch, self._sharding = batch, NamedSharding(mesh, PartitionSpec(ROWS))
        self._shards = mesh.shape["data"] * mesh.shape["fsdp"]
        in_parts = jax.process_count() > 1 and "rows" in inspect.signature(batch).parameters
        self._rows = _count_rows(batch(first)) if in_parts else None

    def __call__(self, step: int) -> DeviceBatch:
        whole = None if self._rows else self._batch(step)
        rows = self._rows or _count_rows(whole)
        padded = rows + -rows % self._shards
        indices = self._sharding.addressable_devices_indices_map((padded,)).values()
        ranges = [range(padded)[index[0]] for index in indices]  # type: ignore[index]
        own = slice(min(each.start for each in ranges), max(each.stop for each in ranges))

        def to_devices(part: np.ndarray) -> jax.Array:
            filled = np.zeros((padded, *part.shape[1:]), part.dtype)
            filled[own][: len(part)] = part
            return jax.make_array_from_callback(filled.shape, self._sharding, filled.__getitem__)

        if whole is None:
            return DeviceBatch(jax.tree.map(to_devices, self._batch(step, rows=own)), rows)
        return DeviceBatch(jax.tree.map(lambda x: to_devices(np.asarray(x)[own]), whole), rows)


def _count_rows(batch: Any) -> int:
    leading = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batch)}
    if len(leading) != 1 or leading <= {(), (0,)}:
        shapes = jax.tree.map(np.shape, batch)
        raise ConfigError(f"the arrays of a task's batch must share a first axis of rows: {shapes}")
    return leading.pop()[0]
