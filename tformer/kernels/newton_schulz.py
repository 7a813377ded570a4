"""Muon's orthogonalisation of updates (Jordan et al., 2024)."""

import collections
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from tformer.kernels.mesh import AXES, on_each_device, padded, shards

_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def orthogonalized(stacks: Sequence[Float[Array, "... m n"]], specs: Sequence[P]) -> list[Array]:
    """Stacks of matrices of norm at most 1, with their singular values moved close to 1.

    On a mesh, where `specs` say how the stacks lie, matrices that are alike are dealt out to the
    devices together. So none is split while it is worked on, and none is computed twice.
    """
    if shards(*AXES) == 1:
        return [*map(_iterated, stacks)]
    groups, done = collections.defaultdict[tuple, list[int]](list), dict[int, Array]()
    for at, (x, spec) in enumerate(zip(stacks, specs, strict=True)):
        groups[x.shape[-2:], spec].append(at)
    for (_, spec), places in groups.items():
        together = on_each_device(functools.partial(_together, spec), spec, spec)
        done |= zip(places, together([stacks[at] for at in places]), strict=True)
    return [done[at] for at in range(len(stacks))]


def _together(spec: P, parts: list[Array]) -> list[Array]:
    """`_iterated` for a device's parts of some stacks."""
    flat = [x.reshape(-1, *x.shape[-2:]) for x in parts]
    # Where two axes of the mesh split one of a matrix, `fsdp` is the inner one, and so comes first.
    joined = _dealt_out(jnp.concatenate(flat), spec, ("fsdp", "tensor", "data"))
    found = jnp.split(joined, np.cumsum([*map(len, flat)])[:-1])
    return [new.reshape(old.shape) for new, old in zip(found, parts, strict=True)]


def _dealt_out(x: Float[Array, "matrices m n"], spec: P, axes: tuple[str, ...]) -> Array:
    """Along each of the mesh's `axes` in turn, trades parts of all matrices for all of a few."""
    if not axes:
        return _iterated(x)
    name, devices = axes[0], jax.lax.axis_size(axes[0])
    places = (at + 3 - len(spec) for at, names in enumerate(spec) if name in np.ravel(names))
    split = next(places, None)  # The axis of `x` that these devices split.
    if devices == 1 or (split is not None and split < 1):  # As with experts, it has whole ones.
        return _dealt_out(x, spec, axes[1:])
    even = padded(x, devices)
    if split is None:  # Each of these devices has the same.
        own = even.reshape(devices, -1, *x.shape[1:])[jax.lax.axis_index(name)]
        return jax.lax.all_gather(_dealt_out(own, spec, axes[1:]), name, tiled=True)[: len(x)]
    own = _dealt_out(jax.lax.all_to_all(even, name, 0, split, tiled=True), spec, axes[1:])
    return jax.lax.all_to_all(own, name, split, 0, tiled=True)[: len(x)]


def _iterated(x: Float[Array, "... m n"]) -> Float[Array, "... m n"]:
    """x ← (A + B xxᵀ + C (xxᵀ)²) x, on the side where xxᵀ is the smaller.

    optax iterates in a loop, which a CPU runs on one core.
    """
    is_tall = x.shape[-2] > x.shape[-1]
    diagonal = jnp.eye(min(x.shape[-2:]), dtype=jnp.float32)[(None,) * (x.ndim - 2)]
    for _ in range(_ITERATIONS):
        gram = x.mT @ x if is_tall else x @ x.mT
        factor = _B * gram.astype(jnp.float32) + _C * (gram @ gram).astype(jnp.float32)
        factor = (_A * diagonal + factor).astype(x.dtype)
        x = x @ factor if is_tall else factor @ x
    return x
