"""What all searches share: their state, one move, and the loop over a fixed batch."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tformer.errors import InputError

# step(state, last tokens [batch, beams], how many tokens were chosen so far)
#     -> (log-probabilities of the next token [batch, beams, vocab], new state)
# Each array in the state has leading [batch, beams] axes; a search is given it with [batch] alone.
StepFunction = Callable[[Any, Array, Array], tuple[Array, Any]]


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

    `lineage` is, for each beam and position, the beam that its ancestor was at that step.
    """

    position: Int[Array, " batch"]
    limits: Int[Array, " batch"]  # The most tokens to choose, the end token included.
    tokens: Int[Array, "batch beams room"]
    lineage: Int[Array, "batch beams room"]
    last: Int[Array, "batch beams"]
    log_probs: Float[Array, "batch beams"]
    best: Hypotheses
    keys: Array | None


class Search(Protocol):
    """A way to choose tokens."""

    @property
    def beams(self) -> int:
        """Hypotheses for a row."""

    def is_open(self, rows: Rows) -> Bool[Array, " batch"]:
        """Whether a further token could still improve on `rows.best`."""

    def extend(self, rows: Rows, log_probs: Float[Array, "batch beams vocab"]) -> Rows:
        """Every row one token further."""


def as_ends(end_id: int | Sequence[int]) -> tuple[int, ...]:
    """One end token or several, as a search keeps them."""
    return tuple(np.ravel(end_id).tolist())


def start(
    first_tokens: Array, limits: Array, beams: int, room: int, keys: Array | None = None
) -> Rows:
    """With `room` for that many tokens."""
    if room < 1:
        raise InputError(f"max_new_tokens must be at least 1, not {room}")
    zeros = jnp.zeros((len(first_tokens), beams, room), jnp.int32)
    nothing = jnp.full(zeros.shape[:2], -jnp.inf, jnp.float32)
    return Rows(
        position=zeros[:, 0, 0],
        limits=jnp.asarray(limits, jnp.int32),
        tokens=zeros,
        lineage=jax.lax.broadcasted_iota(jnp.int32, zeros.shape, 1),
        last=zeros[..., 0] + jnp.asarray(first_tokens, jnp.int32)[:, None],
        log_probs=nothing.at[:, 0].set(0),  # All beams start alike, so one alone is extended.
        best=Hypotheses(zeros[:, 0], zeros[:, 0, 0], nothing[:, 0], zeros[:, 0, 0] > 0),
        keys=keys,
    )


def unfinished(search: Search, rows: Rows) -> Bool[Array, " batch"]:
    """Which rows want another token."""
    return (rows.position < rows.limits) & search.is_open(rows)


def going(search: Search, rows: Rows) -> Bool[Array, " batch"]:
    """Which also have room for it."""
    return unfinished(search, rows) & (rows.position < rows.tokens.shape[-1])


def advance(search: Search, rows: Rows, log_probs: Float[Array, "batch beams vocab"]) -> Rows:
    """Extends the rows that are going, and leaves the others as they are."""
    return where(going(search, rows), search.extend(rows, log_probs.astype(jnp.float32)), rows)


def where(chosen: Bool[Array, " batch"], new: Any, old: Any) -> Any:
    """Row by row, in trees of arrays."""
    return jax.tree.map(lambda new, old: jax.vmap(jnp.where)(chosen, new, old), new, old)


def top_k(x: Array, k: int) -> tuple[Array, ...]:
    """Without the barrier XLA merges later slices into `top_k`, and then sorts all candidates."""
    return jax.lax.optimization_barrier(tuple(jax.lax.top_k(x, k)))


def run_search(
    search: Search,
    step: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None,
    keys: Array | None = None,
) -> Hypotheses:
    """Steps until no row is going. Each beam takes its parent's `state` along."""

    def move(carry: tuple) -> tuple:
        position, rows, state = carry
        log_probs, state = step(state, rows.last, position)
        rows = advance(search, rows, log_probs)
        if search.beams > 1:
            parents = jnp.arange(len(first_tokens))[:, None], rows.lineage[..., position]
            state = jax.tree.map(lambda leaf: leaf[parents], state)
        return position + 1, rows, state

    most = jnp.full(len(first_tokens), max_new_tokens)
    most = most if limits is None else jnp.minimum(jnp.asarray(limits), most)
    rows = start(first_tokens, most, search.beams, max_new_tokens, keys)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, None].repeat(search.beams, 1), state)
    carry = jnp.int32(0), rows, state
    return jax.lax.while_loop(lambda carry: going(search, carry[1]).any(), move, carry)[1].best
