"""What a decoder keeps from step to step: the KV cache, and the state of any other layer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tformer.layers.masks import MaskRule


@struct.dataclass
class KeyValues:
    """One attention's keys and values. The keys are stored as Kᵀ, which the scores need."""

    key: Float[Array, "rows kv_heads d_k capacity"]
    value: Float[Array, "rows kv_heads capacity d_v"]

    def write(self, new: "KeyValues", start: Array, is_real: Array | None) -> "KeyValues":
        """One row's keys and values, with `new` written from index `start` on, without padding."""
        if is_real is None:  # One slice is much faster than an index for each token.
            put = jax.lax.dynamic_update_slice_in_dim
            key = put(self.key, new.key, start, -1)
            return KeyValues(key, put(self.value, new.value, start, -2))
        return self._put(new, start + is_real.cumsum() - 1, is_real)

    def write_around(self, new: "KeyValues", start: Array, is_real: Array | None) -> "KeyValues":
        """`write` for a ring buffer, in which position p has the index p modulo its size."""
        size, count = self.key.shape[-1], new.key.shape[-1]
        if is_real is None and count == 1:
            return self.write(new, start % size, None)
        is_real = jnp.ones(count, bool) if is_real is None else is_real != 0
        counted = is_real.cumsum()
        return self._put(
            new, (start + counted - 1) % size, is_real & (counted > counted[-1] - size)
        )

    def _put(self, new: "KeyValues", indices: Array, is_kept: Array) -> "KeyValues":
        indices = jnp.where(is_kept, indices, self.key.shape[-1])
        key = self.key.at[..., indices].set(new.key, mode="drop")
        return KeyValues(key, self.value.at[:, indices].set(new.value, mode="drop"))


@struct.dataclass
class Memory:
    """The encoder's output, as the keys and values of each cross-attention, by its block's path.

    A decoder that keeps no cache gets the `output` itself instead.
    """

    keys_values: dict[str, KeyValues]
    segment_ids: Int[Array, "batch source_length"] | None
    output: Float[Array, "batch source_length d_model"] | None = None


@struct.dataclass
class Cache:
    """A decoder's state between steps. Arrays have rows first, and dicts go by the layers' paths.

    `position` counts the tokens that each row has read, padding apart. The token at position p
    has index p in a KV cache, but that of a sliding window is a ring buffer of the window's size.
    During a step, the layers write into a copy of the dicts.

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
        """The number of beams that share each row of `keys_values`."""
        return 1 if self.ancestors is None else self.ancestors.shape[-1] // self.capacity

    def ring_positions(self, rule: MaskRule) -> Int[Array, "rows keys"] | None:
        """For a window's ring buffer, the position of each key that `extend` returns in this step.

        A negative one marks an empty entry or padding. Where there is no ring, the result is None.
        """
        if not (size := self._ring_size(rule)):
            return None
        assert rule.query_indices is not None
        new = jnp.where(1 if rule.query_ids is None else rule.query_ids, rule.query_indices, -1)
        last = self.position[:, None] - 1
        last = jnp.maximum(last, new) if rule.queries == 1 else last
        in_ring = last - (last - jnp.arange(size)[None]) % size
        return in_ring if rule.queries == 1 else jnp.concatenate([in_ring, new], -1)

    def _ring_size(self, rule: MaskRule) -> int | None:
        return rule.window if rule.window and rule.window < self.capacity else None

    def extend(self, path: str, new: KeyValues, rule: MaskRule, shareable: bool) -> KeyValues:
        """Adds to one attention's KV cache, and returns the keys and values that `rule` is about.

        A ring buffer, and keys and values that are not `shareable` among beams, are state like any
        other.
        """
        ring, start, is_real = self._ring_size(rule), self.position, rule.query_ids
        store = self.keys_values if shareable and not ring else self.states
        if path not in store:
            (rows, heads, d_k, _), size = new.key.shape, ring or self.capacity
            key = jnp.zeros((rows, heads, d_k, size), new.key.dtype)
            value = jnp.zeros((rows, heads, size, new.value.shape[-1]), new.value.dtype)
            store[path] = KeyValues(key, value)
        if ring:
            old = store[path]
            store[path] = jax.vmap(KeyValues.write_around)(old, new, start, is_real)
            if rule.queries == 1:
                return store[path]
            # A later token of this step overwrites what an earlier one still sees.
            return KeyValues(jnp.append(old.key, new.key, -1), jnp.append(old.value, new.value, -2))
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
        """The cache after a step of beam search: row i goes on from row `parents[i]`."""
        own = ["states", "keys_values" if self.ancestors is None else "ancestors"]
        moved = {name: jax.tree.map(lambda x: x[parents], getattr(self, name)) for name in own}
        return dataclasses.replace(self, **moved)

    def opened(self) -> "Cache":
        """A copy of the cache for the layers to write into during one step."""
        ancestors, beams = self.ancestors, self.sharing_beams
        if ancestors is not None:
            index, first = jnp.arange(ancestors.shape[-1])[None], self.position[:, None] * beams
            beam = jnp.arange(len(first))[:, None] % beams
            ancestors = jnp.where(index < first, ancestors, index == first + beam)
        return dataclasses.replace(
            self, keys_values={**self.keys_values}, states={**self.states}, ancestors=ancestors
        )
