"""Beam search with the paper's length penalty (section 6.1)."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tformer.decoding.hypotheses import Hypotheses, StepFunction, no_hypotheses, row_limits
from tformer.errors import InputError


@struct.dataclass
class _Beams:
    """The unfinished hypotheses, most probable first, and the best finished one."""

    position: Int[Array, ""]
    tokens: Int[Array, "batch beams max_new_tokens"]
    last: Int[Array, "batch beams"]
    log_probs: Float[Array, "batch beams"]
    state: Any
    best: Hypotheses


def beam_search(
    step: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    *,
    end_id: int,
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None = None,
    beam_size: int = 4,
    length_penalty: float = 0.6,
) -> Hypotheses:
    """Searches for the highest log-probability / ((5 + length) / 6)^length_penalty.

    `step(state, tokens, position)` is first given `first_tokens`, which like any prompt in `state`
    count towards neither the length nor the score. `limits` lowers `max_new_tokens` row by row.
    A row stops only when no beam can overtake its best hypothesis.
    """
    if beam_size < 1 or length_penalty < 0:
        raise InputError("beam_size must be at least 1, and length_penalty at least 0")
    batch = len(first_tokens)
    rows, most = jnp.arange(batch), row_limits(batch, max_new_tokens, limits)

    def score(log_probs: Array, length: Array) -> Array:
        return (log_probs / ((5 + length) / 6) ** length_penalty).astype(jnp.float32)

    def active(beams: _Beams) -> Bool[Array, " batch"]:
        # A log-probability can only fall, and the penalty is largest at the limit.
        return (beams.position < most) & (score(beams.log_probs[:, 0], most) > beams.best.scores)

    def extend(beams: _Beams) -> _Beams:
        position, going = beams.position, active(beams)
        next_log_probs, state = step(beams.state, beams.last, position)
        totals = beams.log_probs[..., None] + next_log_probs.astype(jnp.float32)
        vocab = totals.shape[-1]
        continuing = jnp.where(jnp.arange(vocab)[None, None] == end_id, -jnp.inf, totals)
        # Without the barrier XLA merges later slices into top_k, and then sorts all candidates.
        top = jax.lax.top_k(continuing.reshape(batch, -1), beam_size)
        log_probs, chosen = jax.lax.optimization_barrier(top)
        parents, last = (rows[:, None], chosen // vocab), chosen % vocab
        tokens = beams.tokens[parents].at[..., position].set(last)

        # An ending counts only if it is probable enough to have had a place in the beam.
        endings = jnp.where(totals[..., end_id] >= log_probs[:, -1:], totals[..., end_id], -jnp.inf)
        ending = Hypotheses(
            tokens=beams.tokens[rows, endings.argmax(-1)],
            lengths=jnp.full(batch, position),
            scores=score(endings.max(-1), position + 1),
            ended=jnp.ones(batch, bool),
        )
        cut = Hypotheses(
            tokens[:, 0], ending.lengths + 1, score(log_probs[:, 0], position + 1), ~ending.ended
        )
        best = _better(_better(beams.best, ending, going), cut, going & (position + 1 == most))
        state = jax.tree.map(lambda leaf: leaf[parents], state)
        return _Beams(position + 1, tokens, last, log_probs, state, best)

    def tile(leaf: Array) -> Array:
        return jnp.repeat(jnp.asarray(leaf)[:, None], beam_size, axis=1)

    best = no_hypotheses(batch, max_new_tokens, -jnp.inf)
    start = _Beams(
        position=jnp.int32(0),
        tokens=tile(best.tokens),
        last=tile(first_tokens).astype(jnp.int32),
        # All beams start alike, so only the first may be extended.
        log_probs=tile(best.scores).at[:, 0].set(0),
        state=jax.tree.map(tile, state),
        best=best,
    )
    return jax.lax.while_loop(lambda beams: active(beams).any(), extend, start).best


def _better(best: Hypotheses, rival: Hypotheses, allowed: Bool[Array, " batch"]) -> Hypotheses:
    wins = allowed & (rival.scores > best.scores)
    return jax.tree.map(jax.vmap(jnp.where), Hypotheses(wins, wins, wins, wins), rival, best)
