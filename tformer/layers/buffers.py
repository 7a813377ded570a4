"""Parameters that a rule updates, in place of gradients: a layer's `buffers` and its `update`.

The rule needs statistics of the forward pass, but a task's loss returns only numbers, and may call
the model in any way. So the training step lays a `Tally` of zeros beside the buffers, and the layer
makes its statistics that tally's gradient. JAX then does the bookkeeping: it carries them out of
`scan` and `remat`, keeps them apart for each block, and sums them over a block's applications, the
micro-batches and the devices.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array

from tformer.config.model import Layer, ModelConfig
from tformer.config.sources import blaming
from tformer.errors import InputError
from tformer.layers.linear import Params

BUFFERS, TALLY = "buffers", "buffers_tally"  # Keys in a layer's parameters.


class Counts(NamedTuple):
    """How often a layer was applied, to how many real tokens, and the sums of its statistics."""

    applications: Array
    tokens: Array
    sums: dict[str, Array]


@dataclasses.dataclass(eq=False)
class Users:
    """Who uses some buffers, as a first trace of the loss finds out.

    Blocks of a pattern may share one stacked tree, and yet differ in their layer or their config.
    `counts` has the shapes that each such pair counts. `shape` is that of the first buffer, and
    `blocks` is its leading part, which a layer does not see.
    """

    shape: tuple[int, ...]
    blocks: tuple[int, ...] = ()
    counts: dict[tuple[Layer, ModelConfig], Counts] = dataclasses.field(default_factory=dict)


@struct.dataclass
class Tally:
    """The `Counts` of each of the `users`, in their order. It is empty until they are known."""

    counts: list[Counts]
    users: Users = struct.field(pytree_node=False)

    def note(self, layer: Layer, config: ModelConfig, buffers: Any, found: Counts, x: Any) -> Any:
        """Returns a layer's output `x`, whose backward pass adds what was `found` to the tally."""
        if self.counts:
            return _counted(x, self.counts[[*self.users.counts].index((layer, config))], found)
        own_axes = jax.tree.leaves(buffers)[0].ndim
        self.users.blocks = self.users.shape[: len(self.users.shape) - own_axes]
        self.users.counts[layer, config] = jax.eval_shape(lambda: found)
        return x


Tallies = dict[str, Tally]  # By the path of the layer's parameters.


def is_buffer(path: tuple) -> bool:
    """Whether the array at this path of a tree of parameters is among a layer's `buffers`."""
    return jax.tree_util.DictKey(BUFFERS) in path


def empty_tallies(params: Any, loss: Callable[[Tallies], Any]) -> Tallies:
    """A tally of zeros for the buffers of each layer that has an `update`, and that `loss` runs.

    `loss` must lay the tallies that it gets beside the buffers, by `with_tallies`.
    """
    found = Tallies()

    def note(path: str, own: Params) -> Params:
        found[path] = Tally([], Users(jax.tree.leaves(own[BUFFERS])[0].shape))
        return own

    _map_layers(note, params)
    jax.eval_shape(lambda: loss(found))

    def zeros(users: Users) -> Tally:
        shapes = [*users.counts.values()]
        return Tally(jax.tree.map(lambda x: jnp.zeros(users.blocks + x.shape), shapes), users)

    return {path: zeros(tally.users) for path, tally in found.items() if tally.users.counts}


def with_tallies(params: Any, tallies: Tallies) -> Any:
    """The parameters with each tally beside its buffers."""
    if not tallies:
        return params
    return _map_layers(lambda at, own: own | {TALLY: tallies[at]} if at in tallies else own, params)


def updated_buffers(params: Any, tallies: Tallies) -> Any:
    """The parameters with new buffers, from the `update` of each layer that a tally has counted."""

    def updated(path: str, own: Params) -> Params:
        if tally := tallies.get(path):
            for user, counts in zip(tally.users.counts, tally.counts, strict=True):
                update = functools.partial(_update_one, *user)
                for _ in tally.users.blocks:
                    update = jax.vmap(update)
                own = own | {BUFFERS: update(own, counts)}
        return own

    return _map_layers(updated, params)


def _update_one(layer: Layer, config: ModelConfig, params: Params, counts: Counts) -> Any:
    """One block's new buffers. They stay as they are if the block is another layer's."""
    assert layer.update
    tokens, old = jnp.where(counts.tokens > 0, counts.tokens, 1), params[BUFFERS]
    with blaming(f"the update of the layer {layer.name!r}"):
        new = layer.update(params, config, {name: x / tokens for name, x in counts.sums.items()})
    if (found := jax.tree.map(jnp.shape, new)) != (wanted := jax.tree.map(jnp.shape, old)):
        raise InputError(
            f"the update of the layer {layer.name!r} must return its buffers, {wanted}, not {found}"
        )
    was_applied = counts.applications > 0
    return jax.tree.map(lambda x, y: jnp.where(was_applied, x, y).astype(y.dtype), new, old)


def _map_layers(function: Callable[[str, Params], Params], tree: Any, path: str = "") -> Any:
    """Replaces each dict that holds buffers by `function(path, dict)`."""
    if not isinstance(tree, dict):
        return tree
    if jax.tree.leaves(tree.get(BUFFERS)):
        return function(path, tree)
    return {key: _map_layers(function, part, f"{path}/{key}") for key, part in tree.items()}


@jax.custom_vjp
def _counted(x: Any, zeros: Counts, found: Counts) -> Any:
    return x


def _forward(x: Any, zeros: Counts, found: Counts) -> tuple[Any, Counts]:
    return x, jax.tree.map(lambda found, zero: found.astype(zero.dtype), found, zeros)


_counted.defvjp(_forward, lambda found, gradient: (gradient, found, None))
