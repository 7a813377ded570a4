"""Arranges the devices as data × fsdp × tensor, and runs compiled code on them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from tformer.config.sections import MeshConfig
from tformer.errors import ConfigError
from tformer.kernels.mesh import AXES

_AUTO = (AxisType.Auto,) * len(AXES)


def mesh_shape(config: MeshConfig, devices: int) -> tuple[int, int, int]:
    """The sizes of the data, fsdp and tensor axes. Refuses a mesh that does not fit the devices."""
    model = config.fsdp * config.tensor
    if model * (data := config.data or max(1, devices // model)) != devices:
        tensor = math.gcd(config.tensor, devices)
        fsdp = math.gcd(config.fsdp, devices // tensor)
        raise ConfigError(
            f"a mesh of data={data} × fsdp={config.fsdp} × tensor={config.tensor} needs "
            f"{data * model} devices, and there are {devices}: use --mesh.data="
            f"{devices // (fsdp * tensor)} --mesh.fsdp={fsdp} --mesh.tensor={tensor}"
        )
    return data, config.fsdp, config.tensor


def make_mesh(config: MeshConfig) -> Mesh:
    """The mesh over the devices of all processes.

    The last axis, `tensor`, communicates most, so it joins the nearest devices.
    """
    shape, devices = mesh_shape(config, jax.device_count()), jax.devices()
    # `create_device_mesh` follows the torus of one TPU slice. Other devices are ordered by host.
    if len({getattr(each, "slice_index", 0) for each in devices}) == 1:
        devices = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)  # type: ignore[assignment]
    return mesh_of(devices, shape)


def without_idle_devices(mesh: Mesh, rows: int) -> Mesh:
    """The mesh without the replicas that a batch of so many rows would leave only padding."""
    data, fsdp, tensor = mesh.axis_sizes
    needed = math.ceil(rows / (fsdp * math.ceil(rows / (data * fsdp))))
    return mesh_of(mesh.devices[:needed], (needed, fsdp, tensor))


def mesh_of(devices: Any, shape: tuple[int, int, int]) -> Mesh:
    """These devices, in their order, as a mesh of that shape."""
    return Mesh(np.array(devices).reshape(shape), AXES, _AUTO)


def abstract_mesh(shape: tuple[int, int, int]) -> jax.sharding.AbstractMesh:
    """A mesh of this shape without devices, for estimating how arrays would be sharded."""
    return jax.sharding.AbstractMesh(shape, AXES, _AUTO)


def on_mesh_of_first_argument(function: Callable) -> Callable:
    """Decorates a function to run on the mesh that its first argument is sharded over, if any."""

    @functools.wraps(function)
    def call(first: Any, *arguments: Any, **keywords: Any) -> Any:
        placed = (x.sharding for x in jax.tree.leaves(first) if hasattr(x, "sharding"))
        mesh = getattr(next(placed, None), "mesh", None)
        if not isinstance(mesh, Mesh):
            return function(first, *arguments, **keywords)
        with jax.set_mesh(mesh):
            return function(first, *arguments, **keywords)

    return call
