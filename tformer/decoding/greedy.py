"""Greedy search, and the loop that it shares with sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from tformer.decoding.hypotheses import Hypotheses, StepFunction, no_hypotheses, row_limits


def greedy_search(
    step: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    *,
    end_id: int,
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None = None,
) -> Hypotheses:
    """Takes the most probable token each time. The arguments are those of `beam_search`."""
    return follow_one_path(
        lambda log_probs, _: log_probs.argmax(-1),
        *(step, state, first_tokens, end_id, max_new_tokens, limits),
    )


def follow_one_path(
    choose: Callable[[Array, Array], Array],
    step: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    end_id: int,
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None,
) -> Hypotheses:
    """Extends each row by `choose(log_probs, position)`, until it ends or reaches its limit."""
    batch = len(first_tokens)
    most = row_limits(batch, max_new_tokens, limits)

    def active(position: Array, found: Hypotheses) -> Array:
        return ~found.ended & (position < most)

    def extend(carry: tuple) -> tuple:
        position, found, last, state = carry
        log_probs, state = step(state, last[:, None], position)
        log_probs = log_probs[:, 0].astype(jnp.float32)
        token, going = choose(log_probs, position).astype(jnp.int32), active(position, found)
        grows = going & (token != end_id)
        found = Hypotheses(
            tokens=found.tokens.at[:, position].set(jnp.where(grows, token, 0)),
            lengths=found.lengths + grows,
            scores=found.scores + jnp.where(going, log_probs[jnp.arange(batch), token], 0),
            ended=found.ended | (going & ~grows),
        )
        return position + 1, found, token, state

    state = jax.tree.map(lambda leaf: jnp.asarray(leaf)[:, None], state)
    found = no_hypotheses(batch, max_new_tokens, 0.0)
    start = (jnp.int32(0), found, jnp.asarray(first_tokens, jnp.int32), state)
    return jax.lax.while_loop(lambda carry: active(*carry[:2]).any(), extend, start)[1]
