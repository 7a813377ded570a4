"""Attention masks (section 3.2.3 of the paper). In a mask, True means "may attend"."""

import dataclasses
import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

MASK_SHAPES = (
    "call.mask has an axis for heads, [..., 1, queries, keys], and other masks have none: drop it "
    "by call.mask[..., 0, :, :], or add it by mask[..., None, :, :]"
)
_ALL = slice(None)


def causal_mask(
    queries: int, keys: int | None = None, *, offset: int | Array = 0
) -> Bool[Array, "q k"]:
    """The mask that lets query i attend to the keys up to and including i + `offset`.

    >>> tformer.causal_mask(2).tolist()
    [[True, False], [True, True]]
    """
    keys = queries if keys is None else keys
    return jnp.arange(queries)[:, None] + offset >= jnp.arange(keys)[None, :]


def segment_mask(
    query_ids: Int[Array, "... q"], key_ids: Int[Array, "... k"]
) -> Bool[Array, "... q k"]:
    """The mask that lets a query attend to its own segment. Segment 0 is padding.

    >>> tformer.segment_mask(jnp.array([1, 2]), jnp.array([1, 2, 0])).tolist()
    [[True, False, False], [False, True, False]]
    """
    query_ids, key_ids = jnp.asarray(query_ids)[..., :, None], jnp.asarray(key_ids)[..., None, :]
    query_ids, key_ids = jnp.broadcast_arrays(query_ids, key_ids)
    return (query_ids == key_ids) & (key_ids != 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskRule:
    """The conditions of a mask, kept apart for the kernels that never form all of it.

    Query i and key i are the same token, unless `query_indices` give each query's index in its
    sequence, as while decoding. `key_indices` do that for the ring buffer of a sliding window,
    in which a negative index marks an empty entry.
    """

    queries: int = 0
    keys: int = 0
    causal: bool = False
    window: int | None = None
    query_ids: Int[Array, "... q"] | None = None
    key_ids: Int[Array, "... k"] | None = None
    allowed: Bool[Array, "... q k"] | None = None
    query_indices: Int[Array, "... q"] | None = None
    key_indices: Int[Array, "... k"] | None = None

    def dense(
        self, queries: Array | slice = _ALL, keys: slice = _ALL
    ) -> Bool[Array, "... q k"] | None:
        """The mask as an array, for these queries and keys. It is None if there is no condition."""
        indices = jnp.arange(self.queries) if self.query_indices is None else self.query_indices
        of_keys = jnp.arange(self.keys) if self.key_indices is None else self.key_indices
        pairs = jnp.broadcast_arrays(indices[..., queries, None], of_keys[..., None, keys])
        distance = pairs[0] - pairs[1]
        masks = [distance >= 0] if self.causal else []
        if self.key_indices is not None:
            masks.append(pairs[1] >= 0)
        if self.window is not None:
            masks.append(jnp.abs(distance) < self.window)
        if self.allowed is not None:
            masks.append(self.allowed[..., queries, keys])
        if self.query_ids is not None or self.key_ids is not None:
            query_ids, key_ids = self.segment_ids()
            masks.append(segment_mask(query_ids[..., queries], key_ids[..., keys]))
        return functools.reduce(jnp.logical_and, jnp.broadcast_arrays(*masks)) if masks else None

    def segment_ids(self) -> tuple[Array, ...]:
        """The ids of the queries and of the keys. Unless both have ids, they only mark padding."""
        if self.query_ids is not None and self.key_ids is not None:
            return self.query_ids, self.key_ids
        given = (self.query_ids, self.queries), (self.key_ids, self.keys)
        return tuple(jnp.ones(n, int) if ids is None else (ids != 0) * 1 for ids, n in given)

    def reach(self, first: int, last: int) -> slice:
        """The keys that causality and the window leave to the queries from `first` to `last`."""
        if self.query_indices is not None:
            return _ALL
        start = max(0, first - self.window + 1) if self.window else None
        ahead = 1 if self.causal else self.window
        return slice(start, last + ahead if ahead else None)
