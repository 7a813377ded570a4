"""Who may attend to whom. A mask is boolean, and True means "may attend"."""

import functools

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from tformer.errors import InputError

_ALL = slice(None)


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


def checked_mask(mask: Bool[Array, "*shape"], queries: int, keys: int) -> Bool[Array, "*shape"]:
    """Only booleans pass: in a float mask, some libraries attend at 0 and others at 1."""
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise InputError(
            f"mask must be boolean, with True for 'may attend', not {mask.dtype}: "
            "pass mask.astype(bool) for ones and zeros, or bias= for values to add to the scores"
        )
    if any(n not in (1, size) for n, size in zip(mask.shape[::-1], (keys, queries), strict=False)):
        raise InputError(
            f"mask must be [..., {queries} queries, {keys} keys], not {mask.shape}: for a "
            "[batch, keys] mask of padding, pass mask[:, None, :]"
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

    def dense(
        self, queries: int, keys: int, rows: Array | slice = _ALL, columns: slice = _ALL
    ) -> Bool[Array, "... q k"] | None:
        """Where all conditions hold, or None if there are none. It can be asked for in parts."""
        behind = jnp.arange(queries)[rows, None] + self.offset - jnp.arange(keys)[None, columns]
        masks = [behind >= 0] if self.causal else []
        if self.window is not None:
            masks.append(jnp.abs(behind) < self.window)
        if self.mask is not None:
            mask = checked_mask(self.mask, queries, keys)
            whole = jnp.broadcast_to(mask, (*mask.shape[:-2], queries, keys))
            masks.append(whole[..., rows, columns])
        if self.query_ids is not None or self.key_ids is not None:
            query_ids, key_ids = self.segment_ids(queries, keys)
            masks.append(segment_mask(query_ids[..., rows], key_ids[..., columns]))
        return functools.reduce(jnp.logical_and, jnp.broadcast_arrays(*masks)) if masks else None

    def segment_ids(self, queries: int, keys: int) -> tuple[Array, ...]:
        """Those of the queries and of the keys. Without both, they only mark padding."""
        if self.query_ids is not None and self.key_ids is not None:
            return jnp.asarray(self.query_ids), jnp.asarray(self.key_ids)
        given = (self.query_ids, queries), (self.key_ids, keys)
        return tuple(jnp.ones(n, int) if x is None else (jnp.asarray(x) != 0) * 1 for x, n in given)

    def reach(self, first: int, last: int) -> slice:
        """The keys that causality and the window leave to the queries from `first` to `last`."""
        if not isinstance(self.offset, int):
            return _ALL
        start = max(0, first + self.offset - self.window + 1) if self.window else None
        ahead = 1 if self.causal else self.window
        return slice(start, last + self.offset + ahead if ahead else None)
