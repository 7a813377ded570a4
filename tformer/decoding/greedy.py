"""Greedy search: one path, which takes the most probable token each time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tformer.decoding.drivers import StepFunction, run_search
from tformer.decoding.search import Hypotheses, Rows, as_ends, top_k


def greedy_search(
    step: StepFunction,
    state: Any,
    first_tokens: Int[Array, " batch"],
    *,
    end_id: int | Sequence[int],
    max_new_tokens: int,
    limits: Int[Array, " batch"] | None = None,
) -> Hypotheses:
    """Takes the most probable token each time. Arguments and result are those of `beam_search`.

    >>> def count(state, tokens, position):  # After token t, it predicts t + 1.
    ...     return jax.nn.log_softmax(20 * jax.nn.one_hot(tokens + 1, 5)), state
    >>> tformer.greedy_search(count, (), jnp.array([0]), end_id=4, max_new_tokens=2).tokens.tolist()
    [[1, 2]]
    """
    return run_search(Greedy(as_ends(end_id)), step, state, first_tokens, max_new_tokens, limits)


@dataclasses.dataclass(frozen=True)
class Greedy:
    """Greedy search, as a search whose one beam is also its best hypothesis."""

    ends: tuple[int, ...]
    beams = outputs = 1

    def choose(self, rows: Rows, log_probs: Float[Array, "batch vocab"]) -> Int[Array, " batch"]:
        """Each row's next token."""
        return top_k(log_probs, 1)[1][:, 0]

    def is_open(self, rows: Rows) -> Bool[Array, " batch"]:
        """Whether each row is still without its end token."""
        return ~rows.best.ended[:, 0]

    def extend(self, rows: Rows, log_probs: Float[Array, "batch 1 vocab"]) -> Rows:
        """Appends the token that `choose` picks to each row."""
        each, token = jnp.arange(len(log_probs)), self.choose(rows, log_probs[:, 0])
        ended, last = jnp.isin(token, jnp.array(self.ends)), token[:, None].astype(jnp.int32)
        tokens = rows.tokens.at[each, :, rows.position].set(jnp.where(ended[:, None], 0, last))
        totals = rows.log_probs + log_probs[each, :, token]
        best = Hypotheses(tokens, (rows.position + ~ended)[:, None], totals, ended[:, None])
        return Rows(
            rows.position + 1, rows.limits, tokens, rows.parents, last, totals, best, rows.keys
        )

    def stop(self, rows: Rows, stopped: Bool[Array, "batch 1"]) -> Rows:
        """A row whose one beam stops has ended."""
        best = dataclasses.replace(rows.best, ended=rows.best.ended | stopped)
        return dataclasses.replace(rows, best=best)
