"""What a decoder keeps from step to step: the KV cache, and the state of any other layer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int


@struct.dataclass
class KeyValues:
    """One attention's keys and values. The keys are stored as Kᵀ, which the scores need."""

    key: Float[Array, "rows kv_heads d_k capacity"]
    value: Float[Array, "rows kv_heads capacity d_v"]

    def write(self, new: "KeyValues", start: Array, is_real: Array | None) -> "KeyValues":
        """For one row, a copy with `new` from index `start` on. Padding is left out."""
        if is_real is None:  # One slice is much faster than an index for each token.
            put = jax.lax.dynamic_update_slice_in_dim
            key = put(self.key, new.key, start, -1)
            return KeyValues(key, put(self.value, new.value, start, -2))
        indices = jnp.where(is_real, start + is_real.cumsum() - 1, self.key.shape[-1])
        key = self.key.at[..., indices].set(new.key, mode="drop")
        return KeyValues(key, self.value.at[:, indices].set(new.value, mode="drop"))


@struct.dataclass
class Memory:
    """The encoder's output, as the keys and values of each cross-attention, by its path."""

    keys_values: dict[str, KeyValues]
    segment_ids: Int[Array, "batch source_length"] | None


@struct.dataclass
class Cache:
    """A pytree whose arrays all have rows on their first axis. Its dicts go by the layers' paths.

    `position` counts the tokens that each row has read, padding apart. The token at position p
    has index p in a KV cache. During a step, the layers write into a copy of the dicts.

    In a beam search each beam is a row, but the beams of one input share its `memory`. They may
    share its `keys_values` too, which then hold the tokens of all beams, step after step, and are
    never moved when beams overtake each other. `ancestors` marks the entries that are a beam's own.
    """

    position: Int[Array, " rows"]
    capacity: int = struct.field(pytree_node=False)
    keys_values: dict[str, KeyValues] = dataclasses.field(default_factory=dict)
    states: dict[str, Any] = dataclasses.field(default_factory=dict)
    memory: Memory | None = None
    side_input: Any = None
    ancestors: Bool[Array, "rows capacity*beams"] | None = None

    @property
    def sharing_beams(self) -> int:
        """How many rows share each row of `keys_values`."""
        return 1 if self.ancestors is None else self.ancestors.shape[-1] // self.capacity

    def extend(
        self, path: str, new: KeyValues, is_real: Int[Array, "rows n"] | None, shareable: bool
    ) -> KeyValues:
        """Adds to one attention's KV cache, and returns all of it.

        Keys and values that are not `shareable` among beams are state like any other.
        """
        store, start = self.keys_values if shareable else self.states, self.position
        if path not in store:
            rows, heads, d_k, _ = new.key.shape
            key = jnp.zeros((rows, heads, d_k, self.capacity), new.key.dtype)
            value = jnp.zeros((rows, heads, self.capacity, new.value.shape[-1]), new.value.dtype)
            store[path] = KeyValues(key, value)
        if shareable and (beams := self.sharing_beams) > 1:  # Each beam brings one token.
            key, value = (
                x.reshape(-1, beams, *x.shape[1:]) for x in (new.key[..., 0], new.value[:, :, 0])
            )
            new = KeyValues(jnp.moveaxis(key, 1, -1), jnp.moveaxis(value, 1, -2))
            start = start[::beams] * beams
        store[path] = jax.vmap(KeyValues.write)(store[path], new, start, is_real)
        return store[path]

    def for_beams(self, beams: int, share: bool) -> "Cache":
        """The cache with `beams` copies of each row, which `share` its keys and values or not."""
        own = dataclasses.replace(self, memory=None, keys_values={} if share else self.keys_values)
        own = jax.tree.map(lambda x: x.repeat(beams, 0), own)
        if not share:
            return dataclasses.replace(own, memory=self.memory)
        shared = {
            path: KeyValues(each.key.repeat(beams, -1), each.value.repeat(beams, -2))
            for path, each in self.keys_values.items()
        }
        of_first_beam = jnp.arange(self.capacity * beams) % beams == 0
        ancestors = jnp.broadcast_to(of_first_beam, (len(own.position), len(of_first_beam)))
        return dataclasses.replace(own, memory=self.memory, keys_values=shared, ancestors=ancestors)

    def reordered(self, parents: Int[Array, " rows"]) -> "Cache":
        """The cache in which each row goes on from the row `parents` names, of the same input."""
        own = ["states", "keys_values" if self.ancestors is None else "ancestors"]
        moved = {name: jax.tree.map(lambda x: x[parents], getattr(self, name)) for name in own}
        return dataclasses.replace(self, **moved)

    def opened(self) -> "Cache":
        """The copy that the layers write into during a step."""
        ancestors, beams = self.ancestors, self.sharing_beams
        if ancestors is not None:
            index, first = jnp.arange(ancestors.shape[-1])[None], self.position[:, None] * beams
            beam = jnp.arange(len(first))[:, None] % beams
            ancestors = jnp.where(index < first, ancestors, index == first + beam)
        return dataclasses.replace(
            self, keys_values={**self.keys_values}, states={**self.states}, ancestors=ancestors
        )
