"""How parameters are sharded for FSDP and tensor parallelism, by the ends of their paths.

The paths of an optimizer's state end alike, so it is sharded alike.
"""

import math
import re
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from tformer.kernels.mesh import AXES, shards

# The mesh axes of a parameter's last axes, by the end of its path. `tensor` splits the heads and
# the hidden units (Shoeybi et al., 2019), so each sub-layer needs one sum over devices.
_TABLE = {
    "(query|key|value|expand|gate)/kernel": ("fsdp", "tensor"),
    "(query|key|value|expand|gate)/bias": ("tensor",),
    "(output|contract)/kernel": ("tensor", "fsdp"),
    "embedding/(tokens|output)": ("tensor", "fsdp"),
}
_NNX = "(/value)?"  # An `nnx.State` holds each array under this further name.


def shardings(tree: Any, mesh: Mesh | AbstractMesh) -> Any:
    """A sharding for each array of parameters, gradients or optimizer state."""

    def of_leaf(path: tuple, leaf: Any) -> NamedSharding:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return NamedSharding(mesh, _spec(name, getattr(leaf, "shape", ()), dict(mesh.shape)))

    return jax.tree.map_with_path(of_leaf, tree)


def sharded_like_params(tree: Any) -> Any:
    """Constrains a tree to the parameters' sharding, whatever XLA would find convenient."""
    if shards(*AXES) == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, shardings(tree, jax.sharding.get_abstract_mesh()))


def current_specs(tree: Any) -> list[PartitionSpec]:
    """How each array of a tree like the parameters lies on the current mesh. Empty without one."""
    placed = shardings(tree, jax.sharding.get_abstract_mesh()) if shards(*AXES) > 1 else ()
    return [each.spec for each in jax.tree.leaves(placed)]


def with_shardings(tree: Any, mesh: Mesh | AbstractMesh) -> Any:
    """The tree's arrays as `ShapeDtypeStruct`s, each with its sharding on the mesh."""

    def of_leaf(leaf: Any, sharding: NamedSharding) -> Any:
        if not hasattr(leaf, "shape"):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(of_leaf, tree, shardings(tree, mesh))


def bytes_per_device(tree: Any, mesh: Mesh | AbstractMesh) -> int:
    """How many bytes of the tree each device holds, once it is sharded over the mesh."""
    leaves = jax.tree.leaves(with_shardings(tree, mesh))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _spec(path: str, shape: tuple[int, ...], sizes: dict[str, int]) -> PartitionSpec:
    """One array's partition: as in `_TABLE`, for each axis whose size divides evenly.

    A matrix that FSDP has not sharded by then is sharded along its longest axis that divides.
    """
    listed = next(
        (axes for end, axes in _TABLE.items() if re.search(f"(^|/){end}{_NNX}$", path)), ()
    )
    spec: list[tuple[str, ...]] = [()] * len(shape)
    # The first axis of a stacked array counts layers, and is never sharded.
    own_axes = range("blocks" in path.split("/"), len(shape))
    if len(listed) == 2 and len(own_axes) == 3 and shape[-3] % sizes["fsdp"] == 0:  # Whole experts.
        listed = ("fsdp", *(axis.replace("fsdp", "") for axis in listed))
    for index, axis in zip(range(len(shape))[::-1], listed[::-1], strict=False):
        spec[index] = (axis,) if axis and shape[index] % sizes[axis] == 0 else ()
    left = {
        index: shape[index] // math.prod(map(sizes.__getitem__, spec[index])) for index in own_axes
    }
    divisible = [index for index in own_axes if left[index] % sizes["fsdp"] == 0]
    if len(own_axes) > 1 and divisible and ("fsdp",) not in spec:
        spec[max(divisible, key=left.__getitem__)] += ("fsdp",)
    return PartitionSpec(*(axes or None for axes in spec))
