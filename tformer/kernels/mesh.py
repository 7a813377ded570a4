"""The little that array code must know of a mesh. Outside one, these functions change nothing."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

AXES = ("data", "fsdp", "tensor")
ROWS = AXES[:2]  # The axes over which a batch's rows are spread.


def shards(*axes: str) -> int:
    """How many devices lie along these axes of the current mesh, if that is one of tformer's."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.axis_names != AXES or set(mesh.axis_types) != {AxisType.Auto}:
        return 1
    return math.prod(mesh.shape[axis] for axis in axes)


def by_rows(x: Array) -> Array:
    """Shards the first axis over the data-parallel devices. Under `jit`, XLA pads it if need be."""
    if shards(*AXES) == 1 or len(x) == 1 or not isinstance(x, jax.core.Tracer):
        return x
    return jax.lax.with_sharding_constraint(x, P(ROWS))


def from_host(batch: Any) -> Any:
    """`by_rows` for the arrays of a batch that `jit` was given from the host.

    XLA would otherwise shard the arguments themselves, which fails if the rows do not divide.
    """
    return jax.tree.map(by_rows, replicated(batch))


def spread(vectors: Any) -> Any:
    """`by_rows` for each array of [..., length, features] that is a batch."""
    return jax.tree.map(lambda x: by_rows(x) if x.ndim > 2 else x, vectors)


def replicated(tree: Any) -> Any:
    """Replicates the arrays on every device, so that every process can read them."""
    return tree if shards(*AXES) == 1 else jax.lax.with_sharding_constraint(tree, P())


def on_each_device(function: Callable, in_specs: Any, out_specs: Any) -> Callable:
    """Runs a kernel that XLA cannot split by itself on each device's own part."""
    if shards(*AXES) == 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def padded(x: Array, multiple: int, axis: int = 0) -> Array:
    """Pads `axis` with zeros at its end, until its length is a multiple of `multiple`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths) if widths[axis][1] else x
