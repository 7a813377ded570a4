"""What all searches share: their state, and the conditions on which a row stops."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tformer.errors import InputError

_CHUNK = 64


@struct.dataclass
class Hypotheses:
    """The best sequence for each row: `tokens[i, :lengths[i]]`, which leaves out the end token.

    `ended` is False where the limit cut it. `scores` are log-probabilities, of the end token too,
    divided by the length penalty if the search has one.
    """

    tokens: Int[Array, "batch max_new_tokens"]
    lengths: Int[Array, " batch"]
    scores: Float[Array, " batch"]
    ended: Bool[Array, " batch"]


@struct.dataclass
class Rows:
    """Searches under way, each at its own `position`. Beams stand most probable first.

    `parents` names the beam of the step before that each beam continues. `best` is each row's
    n-best list, so its arrays start with [batch, outputs]. An empty entry scores minus infinity.
    """

    position: Int[Array, " batch"]
    limits: Int[Array, " batch"]  # The most tokens to choose, the end token included.
    tokens: Int[Array, "batch beams capacity"]
    parents: Int[Array, "batch beams"]
    last: Int[Array, "batch beams"]
    log_probs: Float[Array, "batch beams"]
    best: Hypotheses
    keys: Array | None


class Search(Protocol):
    """A way to choose tokens."""

    @property
    def beams(self) -> int:
        """The number of unfinished hypotheses that a row keeps."""

    @property
    def outputs(self) -> int:
        """The length of a row's n-best list."""

    def is_open(self, rows: Rows) -> Bool[Array, " batch"]:
        """Whether a further token could still improve on `rows.best`."""

    def extend(self, rows: Rows, log_probs: Float[Array, "batch beams vocab"]) -> Rows:
        """Extends every row by one token."""

    def stop(self, rows: Rows, stopped: Bool[Array, "batch beams"]) -> Rows:
        """Ends these beams as they are, without an end token."""


def as_ends(end_id: int | Sequence[int]) -> tuple[int, ...]:
    """One end token or several, as a search keeps them."""
    return tuple(np.ravel(end_id).tolist())


def start(
    search: Search, first_tokens: Array, limits: Array, capacity: int, keys: Array | None = None
) -> Rows:
    """Rows that have chosen nothing yet, and can hold `capacity` tokens."""
    if capacity < 1:
        raise InputError(f"max_new_tokens must be at least 1, not {capacity}")
    zeros = jnp.zeros((len(first_tokens), search.beams, capacity), jnp.int32)
    nothing = jnp.full(zeros.shape[:2], -jnp.inf, jnp.float32)
    empty = Hypotheses(zeros, zeros[..., 0], nothing, zeros[..., 0] > 0)
    return Rows(
        position=zeros[:, 0, 0],
        limits=jnp.asarray(limits, jnp.int32),
        tokens=zeros,
        parents=zeros[..., 0],
        last=zeros[..., 0] + jnp.asarray(first_tokens, jnp.int32)[:, None],
        log_probs=nothing.at[:, 0].set(0),  # All beams start alike, so one alone is extended.
        best=jax.tree.map(lambda x: x[:, : search.outputs], empty),
        keys=keys,
    )


def unfinished(search: Search, rows: Rows) -> Bool[Array, " batch"]:
    """Which rows want another token."""
    return (rows.position < rows.limits) & search.is_open(rows)


def going(search: Search, rows: Rows) -> Bool[Array, " batch"]:
    """Which rows want another token, and have the capacity for it."""
    return unfinished(search, rows) & (rows.position < rows.tokens.shape[-1])


def advance(search: Search, rows: Rows, log_probs: Float[Array, "batch beams vocab"]) -> Rows:
    """Extends the rows that are going, and leaves the others as they are."""
    return where(going(search, rows), search.extend(rows, log_probs.astype(jnp.float32)), rows)


def where(chosen: Bool[Array, " batch"], new: Any, old: Any) -> Any:
    """`jnp.where` for trees of arrays, which takes each row from `new` or from `old`."""
    return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(chosen, new, old), new, old)


def top_k(x: Float[Array, "batch n"], k: int) -> tuple[Array, ...]:
    """`jax.lax.top_k`. In a long row it looks only at the k chunks whose maxima are largest."""
    if x.shape[-1] <= 4 * k * _CHUNK:
        # Without the barrier XLA merges later slices into `top_k`, and then sorts all candidates.
        # Each result has its own: one around both aborts the compiler on a mesh.
        return tuple(map(jax.lax.optimization_barrier, jax.lax.top_k(x, k)))
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[-1] % _CHUNK)), constant_values=-jnp.inf)
    chunks, each = padded.reshape(len(x), -1, _CHUNK), jnp.arange(len(x))[:, None]
    best = top_k(chunks.max(-1), k)[1].sort()  # In order, so that the first of equal values wins.
    values, at = top_k(chunks[each, best].reshape(len(x), -1), k)
    return values, best[each, at // _CHUNK] * _CHUNK + at % _CHUNK
