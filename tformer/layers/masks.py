"""Who may attend to whom. A mask is boolean, and True means "may attend"."""

import functools

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from tformer.errors import InputError


def causal_mask(
    queries: int, keys: int | None = None, *, offset: int | Array = 0
) -> Bool[Array, "q k"]:
    """Lets query i see the keys up to and including i + offset."""
    keys = queries if keys is None else keys
    return jnp.arange(queries)[:, None] + offset >= jnp.arange(keys)[None, :]


def segment_mask(
    query_ids: Int[Array, "... q"], key_ids: Int[Array, "... k"]
) -> Bool[Array, "... q k"]:
    """Lets a query see the keys of its own segment. Segment 0 is padding, which sees nothing."""
    query_ids, key_ids = jnp.asarray(query_ids)[..., :, None], jnp.asarray(key_ids)[..., None, :]
    query_ids, key_ids = jnp.broadcast_arrays(query_ids, key_ids)
    return (query_ids == key_ids) & (key_ids != 0)


def boolean(mask: Bool[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """Refuses other dtypes: in a float mask, some libraries attend at 0 and others at 1."""
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise InputError(
            f"mask must be boolean, with True for 'may attend', not {mask.dtype}: "
            "pass mask.astype(bool) for ones and zeros, or bias= for values to add to the scores"
        )
    return mask


@struct.dataclass
class Visibility:
    """Who may attend, kept as a description until an attention needs the dense mask."""

    causal: bool = struct.field(pytree_node=False, default=False)
    query_ids: Int[Array, "... q"] | None = None
    key_ids: Int[Array, "... k"] | None = None
    mask: Bool[Array, "... q k"] | None = None
    window: int | None = struct.field(pytree_node=False, default=None)
    offset: int | Array = 0

    def dense(self, queries: int, keys: int) -> Bool[Array, "... q k"] | None:
        """Where all conditions hold, or None if there are none. Missing ids count as segment 1."""
        masks = [] if self.mask is None else [jnp.atleast_2d(boolean(self.mask))]
        if self.causal:
            masks.append(causal_mask(queries, keys, offset=self.offset))
        if self.window is not None:
            distance = jnp.arange(queries)[:, None] + self.offset - jnp.arange(keys)[None, :]
            masks.append(jnp.abs(distance) < self.window)
        if self.query_ids is not None or self.key_ids is not None:
            query_ids = jnp.ones(queries, int) if self.query_ids is None else self.query_ids
            key_ids = jnp.ones(keys, int) if self.key_ids is None else self.key_ids
            masks.append(segment_mask(query_ids, key_ids))
        return functools.reduce(jnp.logical_and, jnp.broadcast_arrays(*masks)) if masks else None
